"""Whether ranks saved the same thing, decided without reading their tensors wholesale."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from reshard.core import lazy, pieces
from reshard.core.boxes import Box, split
from reshard.core.dtypes import as_bits
from reshard.core.equality import all_same, same
from reshard.core.errors import MismatchError
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Block, Medium, Piece, Read, Tick
from reshard.core.subclasses import packed
from reshard.core.subclasses.packed import Packed
from reshard.storage.engine import FileBlock
from reshard.storage.stream import SLAB_BYTES, slabs

# Where checksums cannot tell, this much of each copy is compared on opening. It takes in all of
# a generator's state or a layer's running statistics.
_PROBE_BYTES = 64 << 10


def agreed(copies: Sequence[LazyTensor]) -> LazyTensor | None:
    """The one tensor that all of `copies` are, or None if they differ.

    Large copies that start alike and have no checksums are compared when they are read.
    """
    if len({(copy.shape, copy.dtype) for copy in copies}) > 1:
        return None
    # A tensor on the meta device, which ranks other than the first may keep, has no values.
    copies = [copy for copy in copies if lazy.pieces_of(copy)] or copies[:1]
    first = copies[0]
    if len(copies) == 1:
        return first
    if any(map(packed.shown_in, copies)):
        return _agreed_shards(copies)
    stamps = {_stamp(copy) for copy in copies}
    if None not in stamps:
        if len(stamps) == 1:
            return first
        if len({stamp[0] for stamp in stamps if stamp}) == 1 and _fills_its_records(first):
            return None
    probe = _probe(first)
    if any(_probe(copy) != probe for copy in copies[1:]):
        return None
    return first if len(probe) == first.nbytes else _compared_on_reading(copies)


def _agreed_shards(copies: Sequence[LazyTensor]) -> LazyTensor | None:
    """For a tensor subclass: each inner tensor of each shard has to agree."""
    cut, parts = [list(lazy.pieces_of(copy)) for copy in copies], []
    if len({tuple(map(_view, found)) for found in cut}) > 1:
        return None
    for alike in zip(*cut):
        shards = [piece.block for piece in alike if isinstance(piece.block, Packed)]
        if not shards:
            found = agreed([copy[alike[0].box.slices()] for copy in copies])
        elif len(shards) == len(alike) and all_same(
            (s.kind, [*s.inner], s.context) for s in shards
        ):
            inner = [agreed(own) for own in zip(*(shard.inputs for shard in shards))]
            tensors = [one for one in inner if one is not None]
            found = shards[0].on(tensors).whole() if len(tensors) == len(inner) else None
        else:
            found = None
        if found is None:
            return None
        parts.append((alike[0].box.offsets, found))
    return lazy.assemble(copies[0].shape, copies[0].dtype, parts, lazy.label_of(copies[0]))


def equal(a: object, b: object) -> bool:
    """Whether two values from files are known to be the same, types and bits included."""
    return same(a, b, exact=True, tensors=lambda x, y: agreed([x, y]) is x)


def _stamp(tensor: LazyTensor) -> tuple[Hashable, Hashable] | None:
    """How a tensor lies in its records, and their CRCs. None if a record has none."""
    layout, sums = [], []
    for piece in lazy.pieces_of(tensor):
        if not isinstance(piece.block, FileBlock):
            return None
        record, offset, strides = piece.block.locate(lazy.label_of(tensor))
        if record.crc is None:
            return None
        layout.append((_view(piece), record.length, offset, strides))
        sums.append(record.crc)
    return tuple(layout), tuple(sums)


def _view(piece: Piece) -> Hashable:
    return piece.box, piece.origin, piece.axes


def _fills_its_records(tensor: LazyTensor) -> bool:
    """Whether another CRC means other values, which it need not for a view of a larger storage."""
    return all(
        isinstance(block := piece.block, FileBlock)
        and block.locate("").record.length == piece.box.volume * tensor.dtype.itemsize
        for piece in lazy.pieces_of(tensor)
    )


def _probe(tensor: LazyTensor) -> bytes:
    return next((slab.tobytes() for slab in slabs(tensor, limit=_PROBE_BYTES)), b"")


def _compared_on_reading(copies: Sequence[LazyTensor]) -> LazyTensor | None:
    cut = [list(lazy.pieces_of(copy)) for copy in copies]
    if len({tuple(map(_view, parts)) for parts in cut}) > 1:
        return None
    first = copies[0]
    parts = [
        alike[0]._replace(block=_Copies(first.dtype, tuple(piece.block for piece in alike)))
        for alike in zip(*cut)
    ]
    return LazyTensor(first.shape, first.dtype, parts, lazy.label_of(first))


@dataclass(frozen=True)
class _Copies:
    """Blocks that should hold the same values."""

    dtype: np.dtype
    blocks: tuple[Block, ...]

    @property
    def medium(self) -> Medium:
        return _COMPARING


class _Comparing:
    def check(self, wanted: Sequence[tuple[Piece, str]]) -> None:
        pieces.check((one, label) for piece, label in wanted for one in _each_copy(piece))

    def copy(self, reads: Sequence[Read], tick: Tick | None) -> None:
        for piece, out, label in reads:
            for box in split(piece.box, SLAB_BYTES // piece.block.dtype.itemsize):
                first, *others = _each_copy(piece.clip(box))
                values = _values(first, box, label)
                for other in others:
                    if not np.array_equal(as_bits(values), as_bits(_values(other, box, label))):
                        raise MismatchError(
                            f"the ranks saved different values, at {box}.",
                            "Open one rank's file by itself to read what that rank held.",
                            label,
                        )
                pieces.deliver(values, out[box.slices(piece.box)], piece.casts, label)
            if tick:
                tick(out.nbytes)


_COMPARING = _Comparing()


def _each_copy(piece: Piece) -> list[Piece]:
    blocks = piece.block.blocks  # type: ignore[attr-defined]
    return [piece._replace(block=block, casts=()) for block in blocks]


def _values(piece: Piece, box: Box, label: str) -> np.ndarray:
    out = np.empty(box.sizes, piece.block.dtype)
    pieces.copy([Read(piece, out, label)])
    return out
