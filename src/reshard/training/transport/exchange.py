"""Carrying out reads when some of the blocks lie on other ranks. They travel in bounded rounds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from reshard.core import lazy, pieces
from reshard.core.boxes import Box, split
from reshard.core.errors import ReshardError, UnsupportedError
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Medium, Piece, Read, Tick
from reshard.core.team import Team, as_reshard_error
from reshard.training.transport.teams import attempt

# What one rank receives in a round. It also holds one outgoing message, which is no larger.
_ROUND_BYTES = 32 << 20
_ALIGNMENT = 16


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


class _Order(NamedTuple):
    """What one rank asks of one other in a round."""

    nbytes: int
    boxes: list[
        tuple[int, Box, int]
    ]  # a tensor's number, a box of it, and its place in the message


def run(
    team: Team,
    batches: Iterable[list[Read]],
    offered: Sequence[LazyTensor],
    tick: Tick | None = None,
) -> None:
    """Collective. A batch is complete before the next is asked for, and ranks' batches may differ.

    Reads that need no other rank cost one collective in all.
    """
    inbox: dict[int, np.ndarray] = {}
    rounds = _rounds(batches, inbox, tick)
    while (orders := team.decide(lambda: next(rounds, None), _route)) is not None:
        attempt(team, lambda: _serve(team, orders, offered, inbox))


def _rounds(
    batches: Iterable[list[Read]], inbox: dict[int, np.ndarray], tick: Tick | None
) -> Iterator[dict[int, _Order]]:
    """The orders of each round. When it is resumed, `inbox` holds what they asked for."""
    memory = np.empty(2 * _ROUND_BYTES, np.uint8)  # pages that no round reaches cost nothing
    for batch in batches:
        pieces.copy((read for read in batch if read.piece.block.medium is not _ELSEWHERE), tick)
        for by_owner in _grouped(r for r in batch if r.piece.block.medium is _ELSEWHERE):
            orders, used = {owner: _order(reads) for owner, reads in by_owner.items()}, 0
            for owner, order in orders.items():
                inbox[owner], used = memory[used : used + order.nbytes], used + order.nbytes
            yield orders
            for owner, reads in by_owner.items():
                for (piece, out, label), (_, box, start) in zip(reads, orders[owner].boxes):
                    values = _view(inbox[owner], start, box, piece.block.dtype)
                    pieces.deliver(values, out, piece.casts, label)
            inbox.clear()
            if tick:
                tick(sum(read.out.nbytes for reads in by_owner.values() for read in reads))


def _grouped(reads: Iterable[Read]) -> Iterator[dict[int, list[Read]]]:
    group: dict[int, list[Read]] = {}
    used = 0
    for piece, out, label in reads:
        block: Any = piece.block
        for box in split(piece.box, _ROUND_BYTES // block.dtype.itemsize):
            if used + (nbytes := _padded(box, block.dtype)) > _ROUND_BYTES and group:
                yield group
                group, used = {}, 0
            part = Read(piece.clip(box), out[box.slices(piece.box)], label)
            group.setdefault(block.owner, []).append(part)
            used += nbytes
    if group:
        yield group


def _order(reads: list[Read]) -> _Order:
    boxes, used = [], 0
    for piece, _, _ in reads:
        block: Any = piece.block
        boxes.append((block.number, Box(piece.origin, piece.box.sizes), used))
        used += _padded(piece.box, block.dtype)
    return _Order(used, boxes)


def _route(asked: list[dict[int, _Order] | None]) -> list[dict[int, _Order] | None]:
    """Each rank's orders by who asks, from each rank's orders by who is asked. None ends it."""
    if all(orders is None for orders in asked):
        return asked
    routed: list[Any] = [{} for _ in asked]
    for rank, orders in enumerate(asked):
        for owner, order in (orders or {}).items():
            routed[owner][rank] = order
    return routed


def _serve(
    team: Any,
    orders: dict[int, _Order],
    offered: Sequence[LazyTensor],
    inbox: dict[int, np.ndarray],
) -> None:
    failures = []

    def messages() -> Iterator[tuple[int, np.ndarray]]:
        memory = np.empty(max((order.nbytes for order in orders.values()), default=0), np.uint8)
        for rank in sorted(orders, key=lambda rank: (rank - team.rank) % team.size):
            try:
                with as_reshard_error():
                    pieces.copy(_reads(orders[rank], offered, memory))
            except ReshardError as error:  # the rank is waiting, so it still gets its message
                failures.append(error)
            yield rank, memory[: orders[rank].nbytes]

    team.swap(inbox, messages())
    if failures:
        raise failures[0]


def _reads(order: _Order, offered: Sequence[LazyTensor], memory: np.ndarray) -> Iterator[Read]:
    for number, box, start in order.boxes:
        tensor = offered[number]
        out = _view(memory, start, box, tensor.dtype)
        yield from lazy.reads(lazy.cover(tensor, box), box, out, lazy.label_of(tensor))


def _padded(box: Box, dtype: np.dtype) -> int:
    nbytes = box.volume * dtype.itemsize
    return nbytes + -nbytes % _ALIGNMENT


def _view(memory: np.ndarray, start: int, box: Box, dtype: np.dtype) -> np.ndarray:
    return memory[start : start + box.volume * dtype.itemsize].view(dtype).reshape(box.sizes)
