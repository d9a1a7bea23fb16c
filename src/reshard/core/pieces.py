"""Pieces: how a box of a tensor maps onto a stored block, and the requests to copy one.

A block is an array that lies somewhere: in a file, in memory, on another rank. Its medium knows
how to get at it. Everything above this module only edits pieces.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np

from reshard.core import dtypes
from reshard.core.boxes import Box, Shape, split

Axes = tuple[tuple[int, int], ...]
#: Told the number of bytes, each time that some more have been copied.
Tick = Callable[[int], None]

# A cast, or a copy from a device, needs passing memory. It takes this much of a tensor at a time.
_PART_BYTES = 16 << 20


class Medium(Protocol):
    def check(self, wanted: Sequence[tuple[Piece, str]]) -> None:
        """Raise if these labelled pieces are known to be unreadable, without reading their data."""

    def copy(self, reads: Sequence[Read], tick: Tick | None) -> None:
        """Carry out the reads."""


class Block(Protocol):
    @property
    def dtype(self) -> np.dtype: ...

    @property
    def medium(self) -> Medium: ...


class Piece(NamedTuple):
    box: Box  # in the tensor
    block: Block
    origin: Shape  # the index, in the block, of the box's first element
    axes: Axes  # for each dimension of the tensor: the block's dimension, and the step along it
    casts: tuple[np.dtype, ...] = ()  # applied in turn to the block's values

    @staticmethod
    def of(box: Box, block: Block) -> Piece:
        """A block that has exactly the shape of `box`."""
        origin, axes = _identity(len(box.sizes))
        return Piece(box, block, origin, axes)

    def index_of(self, position: Sequence[int]) -> Shape:
        """The index, in the block, of the tensor's element at `position`."""
        index = list(self.origin)
        for at, start, (dim, step) in zip(position, self.box.offsets, self.axes):
            if step:
                index[dim] += (at - start) * step
        return tuple(index)

    def clip(self, box: Box) -> Piece:
        """The part of this piece in `box`, which must lie inside it."""
        if box == self.box:
            return self
        return Piece(box, self.block, self.index_of(box.offsets), self.axes, self.casts)

    def hull(self) -> Box:
        """The smallest box of the block that holds all of this piece."""
        low, sizes = list(self.origin), [1] * len(self.origin)
        for size, (dim, step) in zip(self.box.sizes, self.axes):
            if step:
                low[dim] += min(step, 0) * (size - 1)
                sizes[dim] += abs(step) * (size - 1)
        return Box(tuple(low), tuple(sizes))

    def strided(self, strides: Sequence[int]) -> tuple[int, Shape]:
        """The offset and strides of this piece, given those of its block, in the same unit."""
        if (self.origin, self.axes) == _identity(len(strides)):
            return 0, tuple(strides)
        offset = 0
        for index, stride in zip(self.origin, strides):
            offset += index * stride
        return offset, tuple([strides[dim] * step if step else 0 for dim, step in self.axes])


@cache
def _identity(ndim: int) -> tuple[Shape, Axes]:
    return (0,) * ndim, tuple((dim, 1) for dim in range(ndim))


class PieceTable(Collection[Piece]):
    """The pieces of a tensor in files, too many to make before they are needed."""

    __slots__ = ()

    def overlapping(self, box: Box) -> Iterable[Piece]:
        """At least the pieces that meet `box`."""
        return self

    def __contains__(self, piece: object) -> bool:
        return any(piece == one for one in self)


class Read(NamedTuple):
    piece: Piece
    out: np.ndarray  # has the piece's sizes; another dtype means a cast
    label: str  # what errors call the tensor


class Indirect:
    """A block whose reads are, with no copy in between, reads of another tensor's pieces."""

    __slots__ = ()

    def reads(self, piece: Piece, out: np.ndarray, label: str) -> Iterator[Read]:
        raise NotImplementedError


def check(wanted: Iterable[tuple[Piece, str]]) -> None:
    groups: dict[Medium, list[tuple[Piece, str]]] = {}
    for want in wanted:
        groups.setdefault(want[0].block.medium, []).append(want)
    for medium, group in groups.items():
        medium.check(group)


def by_medium(reads: Iterable[Read]) -> dict[Medium, list[Read]]:
    found: dict[Medium, list[Read]] = {}
    for read in reads:
        found.setdefault(read.piece.block.medium, []).append(read)
    return found


def copy(reads: Iterable[Read], tick: Tick | None = None) -> None:
    for medium, group in by_medium(reads).items():
        medium.copy(group, tick)


def deliver(values: np.ndarray, out: np.ndarray, casts: Sequence[np.dtype], label: str) -> None:
    """The last step of any read that is not straight into memory: cast, then store."""
    np.copyto(dtypes.as_bits(out), dtypes.as_bits(converted(values, (*casts, out.dtype), label)))


def converted(values: np.ndarray, casts: Sequence[np.dtype], label: str) -> np.ndarray:
    for dtype in casts:
        values = dtypes.cast(values, dtype, label)
    return values


class MemoryBlock:
    """An array in this process's memory."""

    __slots__ = ("array", "dtype")

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.dtype = array, array.dtype

    @property
    def medium(self) -> Medium:
        return MEMORY

    def view(self, piece: Piece) -> np.ndarray:
        sizes, (start, axes) = piece.box.sizes, _identity(self.array.ndim)
        if piece.axes == axes:
            is_all = sizes == self.array.shape and piece.origin == start
            return self.array if is_all else self.array[Box(piece.origin, sizes).slices()]
        onwards: tuple = (*(slice(i, None) for i in piece.origin), ...)
        corner = dtypes.as_bits(self.array)[onwards]
        _, strides = piece.strided(self.array.strides)
        return np.lib.stride_tricks.as_strided(corner, piece.box.sizes, strides).view(self.dtype)


class _Memory:
    """The medium of blocks that offer `view(piece)`."""

    def check(self, wanted: Sequence[tuple[Piece, str]]) -> None:
        pass

    def copy(self, reads: Sequence[Read], tick: Tick | None) -> None:
        for piece, out, label in reads:
            if out.nbytes > _PART_BYTES:
                boxes = split(piece.box, _PART_BYTES // out.itemsize)
                parts = [Read(piece.clip(box), out[box.slices(piece.box)], label) for box in boxes]
                self.copy(parts, tick)
                continue
            deliver(piece.block.view(piece), out, piece.casts, label)  # type: ignore[attr-defined]
            if tick:
                tick(out.nbytes)


MEMORY = _Memory()
