"""Carrying out reads when some of the blocks lie on other ranks. They travel in bounded rounds."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from reshard.core import lazy, packing, pieces
from reshard.core.boxes import Box, split
from reshard.core.errors import ReshardError, UnsupportedError
from reshard.core.lazy import LazyTensor
from reshard.core.packing import Arena
from reshard.core.pieces import Medium, MemoryBlock, Piece, Read, Tick
from reshard.core.team import Team, as_reshard_error
from reshard.storage import engine
from reshard.storage.tally import Tally
from reshard.training.transport.teams import Ranks, attempt

# What one rank receives in a round. It also holds one outgoing message, which is no larger.
_ROUND_BYTES = 32 << 20

#: Carries out reads that need no other rank. Any thread may call it.
Copy = Callable[[list[Read]], None]
#: Reads, or work that makes its own as it goes and hands them to a `Copy`.
Batch = list[Read] | Callable[[Copy], None]


@dataclass(frozen=True)
class RemoteBlock:
    """Tensor `number` of those that rank `owner` offers."""

    owner: int
    number: int
    dtype: np.dtype

    @property
    def medium(self) -> Medium:
        return _ELSEWHERE

    def piece(self, box: Box) -> Piece:
        return Piece.of(box, self)._replace(origin=box.offsets)


class _Elsewhere:
    def check(self, wanted: Sequence[tuple[Piece, str]]) -> None:
        pass

    def copy(self, reads: Sequence[Read], tick: Tick | None) -> None:
        raise UnsupportedError(
            f"{reads[0].label} lies on another rank, inside an object that has to be built whole.",
            "Pass the source on every rank.",
        )


_ELSEWHERE = _Elsewhere()


class _Ask(NamedTuple):
    read: Read
    block: RemoteBlock
    #: A piece may be transposed, strided or reshaped, so its owner sends the box around it.
    hull: Box
    nbytes: int  # in the message


#: What one rank asks of one other in a round: boxes of the tensors with these numbers.
_Order = list[tuple[int, Box]]


def run(
    team: Team,
    batches: Iterable[Batch],
    offered: Sequence[LazyTensor],
    tick: Tick | None = None,
) -> None:
    """Collective. A batch is complete before the next is asked for, and ranks' batches may differ.

    The checksums of records that the ranks read between them are checked at the end.
    """
    inbox: dict[int, np.ndarray] = {}
    rounds = _rounds(batches, inbox, tick, tally := Tally())
    while (orders := team.decide(lambda: next(rounds, None), _route)) is not None:
        attempt(team, lambda: _serve(cast(Ranks, team), orders, offered, inbox, tally))
    tally.settle(team)


def _rounds(
    batches: Iterable[Batch], inbox: dict[int, np.ndarray], tick: Tick | None, tally: Tally
) -> Iterator[dict[int, _Order]]:
    """The orders of each round. When it is resumed, `inbox` holds what they asked for."""
    memory = np.empty(2 * _ROUND_BYTES, np.uint8)  # pages that no round reaches cost nothing
    for batch in batches:
        if callable(batch):
            batch(lambda reads: engine.copy(reads, tick, tally))
            continue
        engine.copy([r for r in batch if r.piece.block.medium is not _ELSEWHERE], tick, tally)
        asks = (a for read in batch if read.piece.block.medium is _ELSEWHERE for a in _asks(read))
        for this_round in packing.batches(asks, lambda ask: ask.nbytes, _ROUND_BYTES):
            by_owner: dict[int, list[_Ask]] = {}
            for ask in this_round:
                by_owner.setdefault(ask.block.owner, []).append(ask)
            arena, arriving, orders = Arena(memory), [], {}
            for owner, theirs in by_owner.items():
                inbox[owner] = arena.free[: sum(ask.nbytes for ask in theirs)]
                arriving += [_from_message(ask, arena) for ask in theirs]
                orders[owner] = [(ask.block.number, ask.hull) for ask in theirs]
            yield orders
            inbox.clear()
            pieces.copy(arriving, tick)


def _asks(read: Read) -> Iterator[_Ask]:
    """The read, cut until each part fits a round."""
    piece, out, label = read
    block, hull = cast(RemoteBlock, piece.block), piece.hull()
    nbytes = packing.room_for(hull.sizes, block.dtype.itemsize)
    if nbytes <= _ROUND_BYTES:
        yield _Ask(read, block, hull, nbytes)
        return
    for box in split(piece.box, piece.box.volume * _ROUND_BYTES // nbytes):
        yield from _asks(Read(piece.clip(box), out[box.slices(piece.box)], label))


def _from_message(ask: _Ask, arena: Arena) -> Read:
    """The same read, from the next array of a message."""
    piece, out, label = ask.read
    block = MemoryBlock(arena.take(ask.hull.sizes, ask.block.dtype))
    origin = tuple(map(operator.sub, piece.origin, ask.hull.offsets))
    return Read(Piece(piece.box, block, origin, piece.axes, piece.casts), out, label)


def _route(asked: list[dict[int, _Order] | None]) -> Sequence[dict[int, _Order] | None]:
    """Each rank's orders by who asks, from each rank's orders by who is asked. None ends it."""
    if all(orders is None for orders in asked):
        return asked
    routed: list[dict[int, _Order]] = [{} for _ in asked]
    for rank, orders in enumerate(asked):
        for owner, order in (orders or {}).items():
            routed[owner][rank] = order
    return routed


def _serve(
    team: Ranks,
    orders: dict[int, _Order],
    offered: Sequence[LazyTensor],
    inbox: dict[int, np.ndarray],
    tally: Tally,
) -> None:
    failures = []
    lengths = {
        rank: sum(packing.room_for(box.sizes, offered[n].dtype.itemsize) for n, box in order)
        for rank, order in orders.items()
    }

    def messages() -> Iterator[tuple[int, np.ndarray]]:
        memory = np.empty(max(lengths.values(), default=0), np.uint8)
        for rank in sorted(orders, key=lambda rank: (rank - team.rank) % team.size):
            try:
                with as_reshard_error():
                    engine.copy(list(_reads(orders[rank], offered, Arena(memory))), None, tally)
            except ReshardError as error:  # the rank is waiting, so it still gets its message
                failures.append(error)
            yield rank, memory[: lengths[rank]]

    team.connect(inbox.keys() | orders.keys())
    team.swap(inbox, messages())
    if failures:
        raise failures[0]


def _reads(order: _Order, offered: Sequence[LazyTensor], arena: Arena) -> Iterator[Read]:
    for number, box in order:
        tensor = offered[number]
        out = arena.take(box.sizes, tensor.dtype)
        yield from lazy.reads(lazy.cover(tensor, box), box, out, lazy.label_of(tensor))
