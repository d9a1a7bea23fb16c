"""A load in which stored bytes that several ranks need are fetched by one, and handed on.

Replicas need the same bytes. So do column shards, whose parts of a row are too small for requests
of their own. Each rank names the slabs of the stored tensors that it would have to fetch. In
rounds, the reader of a slab fetches and checks it, and the others get their elements of it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from math import prod
from typing import NamedTuple, cast

import numpy as np
import torch

from reshard.core import lazy, packing, torch_bridge
from reshard.core.boxes import Box, intersect, split
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import MemoryBlock, Piece, PieceTable, Read, Tick
from reshard.core.team import Team, attempt
from reshard.storage import engine
from reshard.storage.records import BLOCK_BYTES
from reshard.storage.tally import Tally
from reshard.training.layouts.local import Part
from reshard.training.transport import exchange, readers, transfer
from reshard.training.transport.exchange import RemoteBlock
from reshard.training.transport.transfer import Want

# The largest slab. They are smaller for a small state, so that each rank has a few to read, down
# to one checksummed block.
_SLAB_BYTES, _SLABS_EACH = 16 << 20, 8
# What a rank fetches in a round: one job for each thread of the copy engine.
_ROUND_BYTES = 64 << 20


class _Slab(NamedTuple):
    """A box of a stored tensor, in the dtype of its target. It is the same on every rank."""

    label: str
    box: Box
    dtype: torch.dtype
    #: Labels can be equal, as those of "a.b" and of "b" inside "a" are. These two tell them apart:
    #: how many other tensors have had the label, and where the slab's first block is stored.
    namesakes: int
    address: Hashable

    @property
    def nbytes(self) -> int:
        return self.box.volume * self.dtype.itemsize


def run(team: Team, wants: Sequence[Want], tick: Tick | None) -> None:
    """Collective."""
    unit = team.decide(
        lambda: sum(want.nbytes for want in wants if want.common),
        lambda totals: [_slab_bytes(max(totals), team.size)] * team.size,
    )
    share, tally = _Share(wants), Tally()
    turns = team.decide(
        lambda: share.needs(unit), partial(readers.choose, round_bytes=_ROUND_BYTES)
    )
    own = attempt(team, lambda: share.divide(turns, team.rank))
    exchange.run(team, transfer.batches(own), (), tick, tally)
    for number in range(turns.rounds):
        passed = attempt(team, partial(share.fetch, number, tally))
        exchange.run(team, transfer.batches(passed), share.offered, tick, tally)
    tally.settle(team)


def _slab_bytes(total: int, ranks: int) -> int:
    """A power of two."""
    each = total // (_SLABS_EACH * min(ranks, readers.CIRCLE))
    return min(max(1 << each.bit_length() >> 1, BLOCK_BYTES), _SLAB_BYTES)


class _Share:
    """One rank's steps."""

    def __init__(self, wants: Sequence[Want]) -> None:
        self._wants = wants
        self._needing: dict[_Slab, list[Want]] = {}
        #: By round: the slabs to read with their memory, and what to get from each reader.
        self._reading: dict[int, list[tuple[_Slab, np.ndarray]]] = {}
        self._getting: dict[int, dict[int, list[Want]]] = {}
        self.offered: list[LazyTensor] = []

    def needs(self, unit: int) -> np.ndarray:
        by_label: dict[str, dict[int, int]] = {}
        for want in (want for want in self._wants if want.common and want.nbytes):
            sources = by_label.setdefault(want.label, {})
            namesakes = sources.setdefault(id(want.source), len(sources))
            for box in _fetched(want, unit):
                slab = _Slab(want.label, box, want.part.view.dtype, namesakes, _address(want, box))
                self._needing.setdefault(slab, []).append(want)
        return readers.needs((slab, slab.nbytes) for slab in self._needing)

    def divide(self, turns: readers.Turns, rank: int) -> list[Want]:
        """Lay out the rounds. Returns what no other rank needs."""
        slabs, alone = list(self._needing), dict(self._needing)
        mine = [slabs[at] for at in turns.slab[turns.reader == rank].tolist()]
        rooms = [packing.room_for(slab.box.sizes, slab.dtype.itemsize) for slab in mine]
        most = np.bincount(turns.round[turns.reader == rank], rooms).max(initial=0)
        memory, arenas = np.empty(int(most), np.uint8), dict[int, packing.Arena]()
        for at, reader, number, round_ in np.stack(turns[:4], 1).tolist():
            slab, dtype = slabs[at], torch_bridge.numpy_dtype(slabs[at].dtype)
            piece = RemoteBlock(reader, number, dtype).piece(slab.box)
            if reader == rank:
                array = arenas.setdefault(round_, packing.Arena(memory)).take(slab.box.sizes, dtype)
                self._reading.setdefault(round_, []).append((slab, array))
                piece = Piece.of(slab.box, MemoryBlock(array))
                extent = tuple(map(sum, zip(*slab.box)))
                self.offered.append(LazyTensor(extent, dtype, [piece], slab.label))
            getting = self._getting.setdefault(round_, {}).setdefault(reader, [])
            getting += [_taken_from(piece, want) for want in alone.pop(slab)]
        own = [want for want in self._wants if not want.common]
        return own + [want.clip(_within(slab.box, want)) for slab in alone for want in alone[slab]]

    def fetch(self, round_: int, tally: Tally) -> list[Want]:
        """Read this rank's slabs of a round. Returns what it gets in that round."""
        reads: list[Read] = []
        for slab, array in self._reading.get(round_, ()):
            found = lazy.cover(cast(LazyTensor, self._needing[slab][0].source), slab.box)
            reads += lazy.reads(found, slab.box, array, slab.label)
        engine.copy(reads, None, tally)
        return _in_turn(self._getting.get(round_, {}).values())


def _within(box: Box, want: Want) -> Box:
    return cast(Box, intersect(box, want.part.box))


def _taken_from(piece: Piece, want: Want) -> Want:
    box, (whole, view) = _within(piece.box, want), want.part
    return want._replace(part=Part(box, view[box.slices(whole)]), found=[piece.clip(box)])


def _in_turn(by_reader: Iterable[list[Want]]) -> list[Want]:
    """[a, b, c] and [x, y] give [a, x, b, y, c], so that every reader is sending in every round."""
    return [want for turn in zip_longest(*by_reader) for want in turn if want]


def _fetched(want: Want, unit: int) -> list[Box]:
    """Boxes of the stored tensor that hold the want, and what has to be fetched along with it."""
    source, box = cast(LazyTensor, want.source), want.part.box
    itemsize, order = want.part.view.element_size(), _storage_order(want.found[0], want.label)
    rows = _whole_rows(box, source.shape, order)
    stored = lazy.pieces_of(source)
    near = stored.overlapping(box) if isinstance(stored, PieceTable) else stored
    hulls = [
        piece.box if _is_fetched_whole(piece, want.label) else cast(Box, intersect(piece.box, rows))
        for piece in near
        if intersect(piece.box, box)
    ]
    # Only ranks that want the same rows would join the same hulls.
    inner = [_permuted(one, order) for one in hulls if intersect(one, rows) == one]
    outer = [_permuted(one, order) for one in hulls if intersect(one, rows) != one]
    cut = (
        one
        for hull in (*_joined(inner, unit // itemsize), *outer)
        for one in _cut(hull, unit, itemsize)
    )
    slabs = (_permuted(one, [order.index(dim) for dim in range(len(order))]) for one in cut)
    return [slab for slab in slabs if intersect(slab, box)]


def _cut(hull: Box, unit: int, itemsize: int) -> Iterator[Box]:
    """A cut inside a checksummed block has that block fetched twice, so such cuts are rare."""
    is_aligned = unit % (prod(hull.sizes[1:]) * itemsize) == 0
    return split(hull, (unit if is_aligned else _SLAB_BYTES) // itemsize)


def _address(want: Want, box: Box) -> Hashable:
    corner = Box(box.offsets, (1,) * len(box.sizes))
    (piece,) = lazy.cover(cast(LazyTensor, want.source), corner)
    if not isinstance(piece.block, engine.FileBlock):
        return None
    record, offset, _ = piece.block.locate(want.label)
    return record.source.address, record.start + offset


def _storage_order(piece: Piece, label: str) -> list[int]:
    """The tensor's dimensions, outermost first. A translation may have transposed them."""
    dims = range(len(piece.axes))
    if not isinstance(piece.block, engine.FileBlock):
        return list(dims)
    _, strides = piece.strided(piece.block.locate(label).strides)
    return sorted(dims, key=lambda dim: -abs(strides[dim]))


def _whole_rows(box: Box, shape: Sequence[int], order: list[int]) -> Box:
    """The box, made one run of the stored elements."""
    outermost = next((at for at, dim in enumerate(order) if box.sizes[dim] > 1), len(order))
    for dim in order[outermost + 1 :]:
        box = box.along(dim, 0, shape[dim])
    return box


def _is_fetched_whole(piece: Piece, label: str) -> bool:
    """Ranks that each read their own rows of a small chunk would all fetch the same blocks."""
    if not isinstance(piece.block, engine.FileBlock):
        return False
    record = piece.block.locate(label).record
    return record.running is not None and record.length <= _SLAB_BYTES


def _permuted(box: Box, order: Sequence[int]) -> Box:
    return Box(tuple(box.offsets[dim] for dim in order), tuple(box.sizes[dim] for dim in order))


def _joined(boxes: list[Box], limit: int) -> Iterator[Box]:
    """Boxes that follow each other in the first dimension become one, of up to `limit` elements."""
    run = None
    for box in sorted(boxes, key=lambda box: (box.offsets[1:], box.offsets)):
        follows = run and run.along(0, run.offsets[0] + run.sizes[0], box.sizes[0]) == box
        if run and follows and run.volume + box.volume <= limit:
            run = run.along(0, run.offsets[0], run.sizes[0] + box.sizes[0])
            continue
        yield from [run] if run else ()
        run = box
    yield from [run] if run else ()
