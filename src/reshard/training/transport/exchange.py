"""Carrying out reads when some of the blocks lie on other ranks. They travel in bounded rounds."""

from __future__ import annotations

import operator
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, cast

import numpy as np

from reshard.core import lazy, packing, pieces
from reshard.core.boxes import Box, Shape, split
from reshard.core.errors import ReshardError, UnsupportedError
from reshard.core.lazy import Derived, LazyTensor
from reshard.core.packing import Arena
from reshard.core.pieces import Medium, MemoryBlock, Piece, Read, Tick
from reshard.core.team import Team, as_reshard_error
from reshard.storage import engine, stream
from reshard.storage.stream import Region
from reshard.storage.tally import Tally
from reshard.training.transport.teams import Ranks

# What one rank receives into a buffer in a round, and the most that a sender prepares at once.
_ROUND_BYTES = 32 << 20
# What arrives in place needs no buffer, so a round can take this many times more of it.
_IN_PLACE = 32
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
            f"{reads[0].label} lies on another rank, inside an object that cannot be sent between "
            "ranks.",
            "Pass the source on every rank.",
        )


_ELSEWHERE = _Elsewhere()


def is_elsewhere(found: Iterable[Piece]) -> bool:
    """Whether reading these pieces may take another rank."""
    return any(isinstance(block, RemoteBlock) for block in lazy.stored_blocks(found))


class _Ask(NamedTuple):
    """A piece of the tensor that a rank offers under `number`."""

    number: int
    #: A piece may be transposed, strided or reshaped, so its owner reads the box around it.
    hull: Box
    cost: int  # the bytes of that
    #: The piece within the hull, unless it is just that.
    within: Piece | None
    casts: tuple[np.dtype, ...]  # it travels in the last

    @property
    def sizes(self) -> Shape:
        return (self.within.box if self.within else self.hull).sizes


class _Coming(NamedTuple):
    read: Read
    ask: _Ask
    in_place: bool


#: What one rank asks of one other in a round, message by message.
_Order = list[list[_Ask]]
#: By the rank at the other end. Each is pickled, since the first rank only passes it on.
_Orders = dict[int, bytes]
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
    receiver, buffer = _Receiver(tick, counted), stream.BatchMemory(counted)
    rounds = (orders for batch in batches for orders in receiver.rounds(batch))
    orders: _Orders | None = None

    def step() -> _Orders | None:
        if orders is not None:
            _serve(cast(Ranks, team), orders, offered, receiver.inbox, buffer)
        return next(rounds, None)

    while (orders := team.decide(step, _route)) is not None:
        pass
    if tally is None:
        counted.settle(team)


class _Receiver:
    def __init__(self, tick: Tick | None, tally: Tally) -> None:
        self._tick, self._tally = tick, tally
        self._memory = np.empty(2 * _ROUND_BYTES, np.uint8)  # pages that stay unused cost nothing
        self.inbox: _Inbox = []

    def rounds(self, batch: Batch) -> Iterator[_Orders]:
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
        coming = (part for read in asked for part in _cut(read))
        for this_round in packing.batches(coming, _weight, _ROUND_BYTES):
            yield from self._round(this_round)
        for pair in computed.items():
            yield from self._computing(*pair)

    def _copy(self, reads: list[Read]) -> None:
        engine.copy(reads, self._tick, self._tally)

    def _round(self, coming: list[_Coming]) -> Iterator[_Orders]:
        by_owner: dict[int, list[_Coming]] = {}
        for one in coming:
            by_owner.setdefault(cast(RemoteBlock, one.read.piece.block).owner, []).append(one)
        arena, staged = Arena(self._memory), list[Read]()
        orders: dict[int, _Order] = {owner: [] for owner in by_owner}
        for owner, theirs in by_owner.items():
            for message in packing.batches(theirs, lambda one: one.ask.cost, _SHARED_BYTES):
                orders[owner].append(asks := [one.ask for one in message])
                if message[0].in_place:
                    self.inbox.append((owner, _flat(message[0].read.out)))
                else:
                    self.inbox.append((owner, arena.free[: _length(asks)]))
                    staged += [_from_message(one, arena) for one in message]
        yield {owner: pickle.dumps(order) for owner, order in orders.items()}
        self.inbox.clear()
        pieces.copy(staged)
        if self._tick:
            self._tick(sum(one.read.out.nbytes for one in coming))

    def _computing(self, block: Derived, reads: list[Read]) -> Iterator[_Orders]:
        """A formula cannot wait for a round, so its inputs are fetched first, whole."""
        arrays = [np.empty(one.shape, one.dtype) for one in block.inputs]
        tick, self._tick = self._tick, None
        yield from self.rounds([r for pair in zip(block.inputs, arrays) for r in lazy.into(*pair)])
        self._tick, local = tick, block.on(list(map(lazy.as_lazy, arrays)))
        self._copy([read._replace(piece=read.piece._replace(block=local)) for read in reads])


def _cut(read: Read) -> Iterator[_Coming]:
    """The read, cut until each part fits a round. Whichever end makes the bytes fewer casts."""
    piece, out, label = read
    block, hull = cast(RemoteBlock, piece.block), piece.hull()
    if (cost := packing.room_for(hull.sizes, block.dtype.itemsize)) > _ROUND_BYTES:
        for box in split(piece.box, piece.box.volume * _ROUND_BYTES // cost):
            yield from _cut(Read(piece.clip(box), out[box.slices(piece.box)], label))
        return
    within = None
    if piece.axes != Piece.of(hull, block).axes:
        within = piece._replace(origin=tuple(map(operator.sub, piece.origin, hull.offsets)))
    is_cast = out.itemsize < block.dtype.itemsize or (out.dtype == block.dtype and not piece.casts)
    casts = (*piece.casts, out.dtype) if is_cast else (block.dtype,)
    read = Read(piece._replace(casts=()), out, label) if is_cast and piece.casts else read
    in_place = is_cast and cost > _SHARED_BYTES and out.flags.c_contiguous
    yield _Coming(read, _Ask(block.number, hull, cost, within, casts), in_place)


def _weight(coming: _Coming) -> int:
    return coming.ask.cost // (_IN_PLACE if coming.in_place else 1)


def _length(message: list[_Ask]) -> int:
    """Nothing pads the last array, so that a message of one is just that array's memory."""
    *others, last = message
    padded = sum(packing.room_for(ask.sizes, ask.casts[-1].itemsize) for ask in others)
    return padded + prod(last.sizes) * last.casts[-1].itemsize


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _from_message(coming: _Coming, arena: Arena) -> Read:
    """The same read, from the next array of a message."""
    (piece, out, label), ask, _ = coming
    block = MemoryBlock(arena.take(out.shape, ask.casts[-1]))
    return Read(Piece.of(piece.box, block)._replace(casts=piece.casts), out, label)


def _route(asked: list[_Orders | None]) -> Sequence[_Orders | None]:
    """Each rank's orders by who asks, from each rank's orders by who is asked. None ends it."""
    if all(orders is None for orders in asked):
        return asked
    routed: list[_Orders] = [{} for _ in asked]
    for rank, orders in enumerate(asked):
        for owner, order in (orders or {}).items():
            routed[owner][rank] = order
    return routed


def _serve(
    team: Ranks,
    orders: _Orders,
    offered: Sequence[LazyTensor],
    inbox: _Inbox,
    buffer: stream.BatchMemory,
) -> None:
    failures = []

    def messages() -> Iterator[tuple[int, np.ndarray]]:
        for rank, order in _in_turn(orders, team.rank):
            sent = 0
            try:
                with as_reshard_error():
                    for memory in _messages(order, offered, buffer):
                        yield rank, memory
                        sent += 1
            except ReshardError as error:  # the rank is waiting, so it still gets its messages
                failures.append(error)
                yield from ((rank, np.zeros(_length(m), np.uint8)) for m in order[sent:])

    team.connect({*(rank for rank, _ in inbox), *orders})
    team.swap(inbox, messages())
    if failures:
        raise failures[0]


def _in_turn(orders: _Orders, own: int) -> Iterator[tuple[int, _Order]]:
    """The orders, in parts. Senders begin at different ranks, so that all receive at once."""
    ranks = deque(orders)
    ranks.rotate(-own)
    for rank in ranks:
        for part in packing.batches(pickle.loads(orders[rank]), _cost, _ROUND_BYTES // 2):
            yield rank, part


def _cost(message: list[_Ask]) -> int:
    return sum(ask.cost for ask in message)


def _messages(
    order: _Order, offered: Sequence[LazyTensor], buffer: stream.BatchMemory
) -> Iterator[np.ndarray]:
    def values(ask: _Ask, hull: Region, array: np.ndarray) -> np.ndarray:
        view = MemoryBlock(array).view(ask.within) if ask.within else array
        return pieces.converted(view, ask.casts, hull.label)

    tensors = ((offered[ask.number], ask.hull) for message in order for ask in message)
    hulls = [Region(tensor, box, lazy.label_of(tensor)) for tensor, box in tensors]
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
