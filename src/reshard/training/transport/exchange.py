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
from reshard.core.lazy import Derived, LazyTensor
from reshard.core.packing import Arena
from reshard.core.pieces import Medium, MemoryBlock, Piece, Read, Tick
from reshard.core.team import Team, as_reshard_error
from reshard.storage import engine, stream
from reshard.storage.stream import Region
from reshard.storage.tally import Tally
from reshard.training.transport.teams import Ranks, attempt

# What one rank receives in a round. What it prepares for one other rank is no larger.
_ROUND_BYTES = 32 << 20
# Smaller pieces share a message. A larger one has its own, and so need not be copied for it.
_SHARED_BYTES = 256 << 10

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


def is_elsewhere(found: Iterable[Piece]) -> bool:
    """Whether reading these pieces may take another rank."""
    return any(isinstance(block, RemoteBlock) for block in lazy.stored_blocks(found))


class _Ask(NamedTuple):
    """A piece of an offered tensor, and the dtype in which it travels."""

    piece: Piece
    dtype: np.dtype

    def room(self) -> int:
        return packing.room_for(self.piece.box.sizes, self.dtype.itemsize)

    def cost(self) -> int:
        """A piece may be transposed, strided or reshaped, so its owner reads the box around it."""
        return packing.room_for(self.piece.hull().sizes, self.piece.block.dtype.itemsize)


#: What one rank asks of one other in a round, message by message.
_Order = list[list[_Ask]]
#: The memory for each message that is to come, with its sender.
_Inbox = list[tuple[int, np.ndarray]]


def run(
    team: Team,
    batches: Iterable[Batch],
    offered: Sequence[LazyTensor],
    tick: Tick | None = None,
    tally: Tally | None = None,
) -> None:
    """Collective. A batch is complete before the next is asked for, and ranks' batches may differ.

    The checksums of records that the ranks read between them are checked at the end, or by
    whoever passes a `tally`.
    """
    counted = tally or Tally()
    receiver, buffer = _Receiver(tick, counted), stream.Buffer(counted)
    rounds = (orders for batch in batches for orders in receiver.rounds(batch))
    while (orders := team.decide(lambda: next(rounds, None), _route)) is not None:
        attempt(team, lambda: _serve(cast(Ranks, team), orders, offered, receiver.inbox, buffer))
    if tally is None:
        counted.settle(team)


class _Receiver:
    def __init__(self, tick: Tick | None, tally: Tally) -> None:
        self._tick, self._tally = tick, tally
        self._memory = np.empty(2 * _ROUND_BYTES, np.uint8)  # pages that stay unused cost nothing
        self.inbox: _Inbox = []

    def rounds(self, batch: Batch) -> Iterator[dict[int, _Order]]:
        """The orders of each round. When it is resumed, `inbox` holds what they asked for."""
        if callable(batch):
            batch(self._copy)
            return
        here: list[Read] = []
        asked: list[Read] = []
        computed: dict[Derived, list[Read]] = {}
        for read in batch:
            if isinstance(block := read.piece.block, Derived) and is_elsewhere([read.piece]):
                computed.setdefault(block, []).append(read)
            else:
                (asked if block.medium is _ELSEWHERE else here).append(read)
        self._copy(here)
        parts = (part for read in asked for part in _cut(read))
        for reads in packing.batches(parts, lambda read: _ask(read).cost(), _ROUND_BYTES):
            yield from self._round(reads)
        for pair in computed.items():
            yield from self._computing(*pair)

    def _copy(self, reads: list[Read]) -> None:
        engine.copy(reads, self._tick, self._tally)

    def _round(self, reads: list[Read]) -> Iterator[dict[int, _Order]]:
        by_owner: dict[int, list[Read]] = {}
        for read in reads:
            by_owner.setdefault(cast(RemoteBlock, read.piece.block).owner, []).append(read)
        arena, staged = Arena(self._memory), list[Read]()
        orders: dict[int, _Order] = {owner: [] for owner in by_owner}
        for owner, theirs in by_owner.items():
            for message in packing.batches(theirs, lambda read: read.out.nbytes, _SHARED_BYTES):
                orders[owner].append(asks := list(map(_ask, message)))
                if message[1:] or not _arrives_in_place(message[0], asks[0]):
                    self.inbox.append((owner, arena.free[: _length(asks)]))
                    staged += [_from_message(*pair, arena) for pair in zip(message, asks)]
                else:
                    self.inbox.append((owner, _flat(message[0].out)))
        yield orders
        self.inbox.clear()
        pieces.copy(staged)
        if self._tick:
            self._tick(sum(read.out.nbytes for read in reads))

    def _computing(self, block: Derived, reads: list[Read]) -> Iterator[dict[int, _Order]]:
        """A formula cannot wait for a round, so its inputs are fetched first, whole."""
        arrays = [np.empty(one.shape, one.dtype) for one in block.inputs]
        tick, self._tick = self._tick, None
        yield from self.rounds([r for pair in zip(block.inputs, arrays) for r in lazy.into(*pair)])
        self._tick, local = tick, block.on(list(map(lazy.as_lazy, arrays)))
        self._copy([read._replace(piece=read.piece._replace(block=local)) for read in reads])


def _ask(read: Read) -> _Ask:
    """Whichever end makes the bytes fewer does the casts."""
    piece, out, _ = read
    if out.itemsize < piece.block.dtype.itemsize:
        return _Ask(piece, out.dtype)
    return _Ask(piece._replace(casts=()) if piece.casts else piece, piece.block.dtype)


def _cut(read: Read) -> Iterator[Read]:
    """The read, cut until each part fits a round."""
    piece, out, label = read
    if (nbytes := _ask(read).cost()) <= _ROUND_BYTES:
        yield read
        return
    for box in split(piece.box, piece.box.volume * _ROUND_BYTES // nbytes):
        yield from _cut(Read(piece.clip(box), out[box.slices(piece.box)], label))


def _length(message: list[_Ask]) -> int:
    """Nothing pads the last array, so that a message of one is just that array's memory."""
    last = message[-1]
    return sum(ask.room() for ask in message[:-1]) + last.piece.box.volume * last.dtype.itemsize


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _arrives_in_place(read: Read, ask: _Ask) -> bool:
    is_cast = (ask.dtype, ask.piece.casts) == (read.out.dtype, read.piece.casts)
    return is_cast and read.out.flags.c_contiguous


def _from_message(read: Read, ask: _Ask, arena: Arena) -> Read:
    """The same read, from the next array of a message."""
    block = MemoryBlock(arena.take(read.out.shape, ask.dtype))
    casts = () if ask.piece.casts else read.piece.casts
    return read._replace(piece=Piece.of(read.piece.box, block)._replace(casts=casts))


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
    inbox: _Inbox,
    buffer: stream.Buffer,
) -> None:
    failures = []

    def messages() -> Iterator[tuple[int, np.ndarray]]:
        for rank in sorted(orders, key=lambda rank: (rank - team.rank) % team.size):
            sent = 0
            try:
                with as_reshard_error():
                    for memory in _messages(orders[rank], offered, buffer):
                        yield rank, memory
                        sent += 1
            except ReshardError as error:  # the rank is waiting, so it still gets its messages
                failures.append(error)
                yield from ((rank, np.zeros(_length(m), np.uint8)) for m in orders[rank][sent:])

    team.connect({*(rank for rank, _ in inbox), *orders})
    team.swap(inbox, messages())
    if failures:
        raise failures[0]


def _messages(
    order: _Order, offered: Sequence[LazyTensor], buffer: stream.Buffer
) -> Iterator[np.ndarray]:
    def around(piece: Piece) -> Region:
        tensor = offered[cast(RemoteBlock, piece.block).number]
        return Region(tensor, piece.hull(), lazy.label_of(tensor))

    def values(ask: _Ask, hull: Region, array: np.ndarray) -> np.ndarray:
        origin = tuple(map(operator.sub, ask.piece.origin, hull.box.offsets))
        view = MemoryBlock(array).view(ask.piece._replace(origin=origin))
        return pieces.converted(view, (*ask.piece.casts, ask.dtype), hull.label)

    hulls = [around(ask.piece) for message in order for ask in message]
    fetched = zip(hulls, buffer.fill(hulls))
    for message in order:
        arrays = [values(ask, *next(fetched)) for ask in message]
        if len(arrays) == 1 and arrays[0].flags.c_contiguous and arrays[0].flags.writeable:
            yield _flat(arrays[0])
            continue
        arena = Arena(memory := np.empty(_length(message), np.uint8))
        for array in arrays:
            pieces.deliver(array, arena.take(array.shape, array.dtype), (), "")
        yield memory
