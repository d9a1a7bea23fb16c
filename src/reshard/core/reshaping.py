"""Reshaping a `LazyTensor` without reading it, by splitting and merging its dimensions."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from math import prod
from typing import Any

import numpy as np

from reshard.core import lazy, limits, pieces
from reshard.core.boxes import Box, Shape, flat_range, row_major
from reshard.core.errors import MismatchError
from reshard.core.lazy import Derived, LazyTensor
from reshard.core.pieces import Block, Indirect, Medium, Piece, Read, Tick


def resolved_shape(old: Shape, given: Sequence[Any]) -> Shape:
    """The sizes that were given to `reshape`, with a -1 worked out."""
    with suppress(TypeError):
        sizes = list(map(operator.index, given))
        if sizes.count(-1) == 1 and prod(sizes) < 0:
            sizes[sizes.index(-1)] = prod(old) // -prod(sizes)
        if (
            min(sizes, default=0) >= 0
            and prod(sizes) == prod(old)
            and len(sizes) <= limits.DIMENSIONS
        ):
            return tuple(sizes)
    raise MismatchError(f"A tensor of shape {old} cannot be reshaped to {tuple(given)}.")


def reshaped(tensor: LazyTensor, shape: Shape) -> LazyTensor:
    if shape == tensor.shape:
        return tensor
    if not all(shape):
        return LazyTensor(shape, tensor.dtype, (), lazy.label_of(tensor, ""))
    dims = [dim for dim, size in enumerate(tensor.shape) if size > 1]
    sizes = tuple(size for size in shape if size > 1)
    if sizes != tuple(tensor.shape[dim] for dim in dims):
        tensor, dims = _regrouped(lazy.rearranged(tensor, dims), sizes), list(range(len(sizes)))
    return lazy.rearranged(tensor, [dims.pop(0) if size > 1 else None for size in shape])


def _regrouped(tensor: LazyTensor, shape: Shape) -> LazyTensor:
    """[4, 6] to [4, 2, 3] only splits a dimension. To [8, 3], it first merges both into one."""
    groups = list(_groups(tensor.shape, shape))
    if any(len(old) > 1 for old, _ in groups):
        merged = _Merged(tensor, [old for old, _ in groups])
        tensor = lazy.over(merged, tuple(map(prod, merged.groups)), lazy.label_of(tensor, ""))
    for dim in reversed(range(len(groups))):
        tensor = lazy.split_dim(tensor, dim, groups[dim][1])
    return tensor


def _groups(old: Shape, new: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The shortest runs of dimensions that hold the same elements in both shapes."""
    while old:
        a = b = 1
        while (left := prod(old[:a])) != (right := prod(new[:b])):
            a, b = (a + 1, b) if left < right else (a, b + 1)
        yield old[:a], new[:b]
        old, new = old[a:], new[b:]


class _Merged(Derived, Indirect):
    """A block that is a tensor with each group of neighbouring dimensions taken as one.

    No piece can step along two dimensions of a block in turn. But the memory that a read fills
    can always be split, so a read of this block becomes reads of the tensor's own pieces.
    """

    __slots__ = ("dtype", "groups", "inputs")

    def __init__(self, tensor: LazyTensor, groups: Sequence[Shape]) -> None:
        self.inputs, self.groups, self.dtype = (tensor,), groups, tensor.dtype

    def on(self, inputs: Sequence[LazyTensor]) -> Block:
        return _Merged(inputs[0], self.groups)

    @property
    def medium(self) -> Medium:
        return _MERGED

    def boxes(self, hull: Box) -> Iterator[tuple[Box, Box]]:
        """The parts of a box of this block that are boxes of the tensor: as each of the two."""
        runs = [flat_range(group, at, at + size) for group, at, size in zip(self.groups, *hull)]
        for parts in product(*runs):
            starts = (
                sum(map(operator.mul, part.offsets, row_major(group)))
                for part, group in zip(parts, self.groups)
            )
            inner = Box(sum((p.offsets for p in parts), ()), sum((p.sizes for p in parts), ()))
            yield Box(tuple(starts), tuple(part.volume for part in parts)), inner

    def reads(self, piece: Piece, out: np.ndarray, label: str) -> Iterator[Read]:
        moving = [dim for dim, size in enumerate(piece.box.sizes) if size > 1]
        if strided := [dim for dim in moving if piece.axes[dim][1] != 1]:
            dim, start = strided[0], piece.box.offsets[strided[0]]
            for at in range(start, start + piece.box.sizes[dim]):
                box = piece.box.along(dim, at, 1)
                yield from self.reads(piece.clip(box), out[box.slices(piece.box)], label)
            return
        hull = piece.hull()
        out = out.transpose(sorted(range(out.ndim), key=piece.axes.__getitem__)).reshape(hull.sizes)
        for box, inner in self.boxes(hull):
            stored = lazy.cover(self.inputs[0], inner)
            found = [p._replace(casts=p.casts + piece.casts) for p in stored]
            yield from lazy.reads(found, inner, out[box.slices(hull)].reshape(inner.sizes), label)


class _OfMerged:
    def check(self, wanted: Sequence[tuple[Piece, str]]) -> None:
        pieces.check(
            (inner, label)
            for piece, label in wanted
            if isinstance(block := piece.block, _Merged)
            for _, box in block.boxes(piece.hull())
            for inner in lazy.cover(block.inputs[0], box)
        )

    def copy(self, wanted: Sequence[Read], tick: Tick | None) -> None:
        pieces.copy(
            (r for p, out, label in wanted for r in lazy.reads([p], p.box, out, label)), tick
        )


_MERGED = _OfMerged()
