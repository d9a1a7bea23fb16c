"""Filling live memory from stored pieces: in place, through a ring of buffers, or from a peer."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch

from reshard.core import lazy, torch_bridge
from reshard.core.boxes import Box, intersect, split
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Piece, Read, Tick
from reshard.core.team import Team
from reshard.storage import engine
from reshard.storage.threads import thread_count
from reshard.training.layouts.local import Local, Part
from reshard.training.transport import devices, exchange
from reshard.training.transport.exchange import RemoteBlock
from reshard.training.transport.teams import attempt

# The unit in which ranks that need the same bytes divide the reading of them. It is smaller for a
# small state, so that each rank has a few, down to a size that is still worth a request.
_SHARE_BYTES, _LEAST_SHARE_BYTES = 16 << 20, 256 << 10
_SHARES_EACH = 4


class Want(NamedTuple):
    """A part of a live tensor, and the stored pieces that cover it."""

    part: Part
    found: list[Piece]
    label: str  # the stored tensor's name
    #: Whether the same label means the same values on every rank.
    common: bool = False

    @property
    def nbytes(self) -> int:
        return self.part.box.volume * self.part.view.element_size()

    def clip(self, box: Box) -> Want:
        if box == self.part.box:
            return self
        overlaps = ((piece, intersect(piece.box, box)) for piece in self.found)
        found = [piece.clip(common) for piece, common in overlaps if common]
        return self._replace(part=Part(box, self.part.view[box.slices(self.part.box)]), found=found)

    def reads(self, box: Box, out: np.ndarray) -> Iterator[Read]:
        return lazy.reads(self.clip(box).found, box, out, self.label)


def batches(wants: Sequence[Want]) -> Iterator[exchange.Batch]:
    """The reads of `wants`, for `exchange.run`."""
    direct: list[Read] = []
    staged: list[Want] = []
    from_peers: list[Want] = []
    for want in wants:
        box, view = want.part
        if torch_bridge.is_addressable(view):
            direct += lazy.reads(want.found, box, torch_bridge.to_numpy(view), want.label)
        elif exchange.is_elsewhere(want.found):
            from_peers.append(want)
        else:
            staged.append(want)
    yield direct
    if staged:
        threads = thread_count(any(engine.are_remote(want.found) for want in staged))
        yield partial(devices.on_threads, [(want.part, want.reads) for want in staged], threads)
    if from_peers:
        yield from devices.in_rounds([(want.part, want.reads) for want in from_peers])
    torch.autograd.graph.increment_version([want.part.view for want in wants])


def run_shared(team: Team, wants: Sequence[Want], tick: Tick | None) -> None:
    """Collective. What several ranks want alike, one of them reads and passes on."""
    unit = team.decide(
        lambda: sum(want.nbytes for want in wants if want.common),
        lambda totals: [_share_bytes(max(totals), team.size)] * team.size,
    )
    slabs = [
        want.clip(box)
        for want in wants
        for box in split(want.part.box, unit // want.part.view.element_size())
    ]
    keys: list[tuple[Hashable, int] | None] = [
        ((s.label, s.part.box, s.part.view.dtype), s.nbytes) if s.common else None for s in slabs
    ]
    readers = team.decide(lambda: keys, _choose_readers)
    own = [slab for number, slab in enumerate(slabs) if number not in readers]
    exchange.run(team, batches(own), (), tick)
    offered = attempt(team, lambda: [_offer(slab) for slab in slabs])
    passed: dict[int, list[Want]] = {}
    for number, (owner, theirs) in readers.items():
        slab, block = slabs[number], RemoteBlock(owner, theirs, offered[number].dtype)
        passed.setdefault(owner, []).append(slab._replace(found=[block.piece(slab.part.box)]))
    exchange.run(team, batches(_in_turn(passed.values())), offered, tick)


def _share_bytes(total: int, ranks: int) -> int:
    return min(max(total // (_SHARES_EACH * ranks), _LEAST_SHARE_BYTES), _SHARE_BYTES)


def _in_turn(by_reader: Iterable[list[Want]]) -> list[Want]:
    """[a, b, c] and [x, y] give [a, x, b, y, c], so that every reader is sending in every round."""
    return [want for turn in zip_longest(*by_reader) for want in turn if want]


def _offer(want: Want) -> LazyTensor:
    box, view = want.part
    extent = tuple(offset + size for offset, size in zip(*box))
    return Local(extent, view.dtype, (want.part,)).lazy(want.label)


def _choose_readers(
    wanted: list[list[tuple[Hashable, int] | None]],
) -> list[dict[int, tuple[int, int]]]:
    """For each rank, the slabs that it gets from another: that rank, and the slab's number there.

    Each reader gets a run of neighbours, which makes for few requests.
    """
    holders: dict[tuple[Hashable, int], dict[int, int]] = {}
    for rank, keys in enumerate(wanted):
        for number, key in enumerate(keys):
            if key is not None:
                holders.setdefault(key, {}).setdefault(rank, number)
    by_ranks: dict[tuple[int, ...], list[tuple[int, dict[int, int]]]] = {}
    for (_, nbytes), numbers in holders.items():
        by_ranks.setdefault(tuple(numbers), []).append((nbytes, numbers))
    answers: list[dict[int, tuple[int, int]]] = [{} for _ in wanted]
    for ranks, slabs in by_ranks.items():
        total, before = sum(nbytes for nbytes, _ in slabs), 0
        for nbytes, numbers in slabs:
            reader = ranks[(before + nbytes // 2) * len(ranks) // total]
            before += nbytes
            for rank in ranks:
                if rank != reader:
                    answers[rank][numbers[rank]] = reader, numbers[reader]
    return answers
