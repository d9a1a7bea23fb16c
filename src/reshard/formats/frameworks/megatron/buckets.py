"""The flat buckets of a `dp_reshardable` optimizer, and where an order puts each weight in them.

A rank lays its slices of its parameters end to end, the last parameter first. Each is saved as
chunks of its own, so an order fits only if every parameter starts and ends where a chunk does.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from reshard.core import dtypes, lazy
from reshard.core.boxes import Box
from reshard.core.lazy import LazyTensor
from reshard.formats.frameworks.megatron.orders import Order, Parameter
from reshard.translation.megatron import WORDS

KEY = re.compile(
    r"(?:chained_(?P<chain>\d{1,9})\.)?optimizer\.distributed\.dp_group_idx_(?P<rank>\d{1,9})\."
    r"(?:gbuf_idx_(?P<buffer>\d{1,9})\.dtype_\(?(?:param_)?torch[.:](?P<dtype>\w+).*"
    r"\.bucket_idx_(?P<bucket>\d{1,9})\.(?P<kind>\w+)|(?P<other>\w+)/shard_.*)"
)
MASTER = "param"
# Each parameter starts at a multiple of this.
_ALIGNMENT = 64
# The buffer of the layers' matrices, if they are kept in FP8. They are saved widened.
_FP8 = "uint8"
_HEAD = "output_layer.weight"


class _Flat:
    """A flat tensor, with its chunks in order. It has one for each parameter and each rank."""

    def __init__(self, tensor: LazyTensor) -> None:
        self._tensor = tensor
        self._chunks = sorted(lazy.pieces_of(tensor), key=lambda piece: piece.box.offsets)
        self._starts = [piece.box.offsets[0] for piece in self._chunks]
        self.size = tensor.shape[0]
        self.edges = {*self._starts, self.size}

    def run(self, start: int, box: Box) -> LazyTensor:
        first, last = (bisect_left(self._starts, at) for at in (start, start + box.volume + 1))
        whole, near = self._tensor, self._chunks[max(first - 1, 0) : last]
        part = LazyTensor(whole.shape, whole.dtype, near, lazy.label_of(whole))
        return lazy.unflatten(part[start : start + box.volume], box.sizes)


@dataclass(frozen=True, eq=False)
class _Bucket:
    kinds: dict[str, _Flat]

    @cached_property
    def edges(self) -> set[int]:
        return set.intersection(*(flat.edges for flat in self.kinds.values()))


class _Lane(NamedTuple):
    """The buffers that share out one kind of parameter between them."""

    has_experts: bool  # which have an optimizer of their own under expert parallelism
    dtype: str


#: For each chunk of each weight: its bucket, and where it starts there.
Layout = dict[tuple[str, Box], tuple[_Bucket, int]]
_Slice = list[tuple[str, Box]]


class Buckets:
    def __init__(self, items: Mapping[str, object]) -> None:
        #: By lane, by model-parallel rank, by buffer and by number.
        self._lanes: dict[_Lane, dict[int, dict[int, dict[int, _Bucket]]]] = {}
        self._ranks = {False: 0, True: 0}
        for key, value in items.items():
            if not (found := KEY.fullmatch(key)):
                continue
            has_experts, rank = int(found["chain"] or 0) > 0, int(found["rank"])
            self._ranks[has_experts] = max(self._ranks[has_experts], rank + 1)
            if found["kind"] and isinstance(value, LazyTensor) and value.ndim == 1:
                lane = self._lanes.setdefault(_Lane(has_experts, found["dtype"]), {})
                buffer = lane.setdefault(rank, {}).setdefault(int(found["buffer"]), {})
                bucket = buffer.setdefault(int(found["bucket"]), _Bucket({}))
                bucket.kinds[found["kind"]] = _Flat(value)
        has_every_rank = max(self._ranks.values()) <= len(items)  # each saves several items
        self.are_readable = bool(self._lanes) and has_every_rank and all(map(KEY.fullmatch, items))

    def layouts(self, weights: Mapping[str, LazyTensor], orders: Iterable[Order]) -> list[Layout]:
        """The different results of the orders that fit, at any size of tensor parallelism."""
        slicer, ranks, found = _Slicer(weights), self._ranks[False], []
        for order in orders:
            for tp in (size for size in range(1, ranks + 1) if ranks % size == 0):
                layout = self._layout(slicer, order, tp, ranks // tp)
                found += [layout] if layout and layout not in found else []
        return found

    def _layout(self, slicer: _Slicer, order: Order, tp: int, stages: int) -> Layout | None:
        if stages > 1 and Parameter((WORDS,)) in order and _HEAD not in slicer.weights:
            order = (*order, Parameter((WORDS,)))  # the last stage's copy of a tied embedding
        members: dict[_Lane, list[Parameter]] = {}
        for parameter in reversed(order):
            members.setdefault(self._lane_of(parameter, slicer), []).append(parameter)
        if members.keys() != self._lanes.keys() or self._ranks[True] % stages:
            return None
        layout: Layout = {}
        for lane, parameters in members.items():
            width = self._ranks[True] // stages if lane.has_experts else tp
            # Of the copies of a weight, Megatron saves the first rank's and the first stage's.
            for rank in reversed(range(width)):
                slices = slicer.slices(parameters, rank, width, lane.has_experts)
                if not _lay(slices, self._backwards(lane, rank, width), layout):
                    return None
        return layout

    def _lane_of(self, parameter: Parameter, slicer: _Slicer) -> _Lane:
        name, has_experts = parameter.names[0], self._ranks[True] > 0
        weight, has_experts = slicer.weights[name], has_experts and parameter.expert is not None
        is_matrix = ".linear_" in name and weight.ndim > 1 + (parameter.expert is not None)
        is_fp8 = is_matrix and _Lane(has_experts, _FP8) in self._lanes
        return _Lane(has_experts, _FP8 if is_fp8 else dtypes.name_of(weight.dtype))

    def _backwards(self, lane: _Lane, rank: int, width: int) -> list[_Bucket]:
        """From the model's end: it runs through every stage's first buffer, then their second."""
        buffers = {
            (virtual, stage): own[number]
            for stage, own in self._lanes[lane].items()
            if stage % width == rank
            for virtual, number in enumerate(sorted(own))
        }
        found = (buffers[place] for place in sorted(buffers, reverse=True))
        return [buffer[number] for buffer in found for number in sorted(buffer)]


class _Slicer:
    """Each rank saved its slice of a weight as a chunk, or as two if it is gated."""

    def __init__(self, weights: Mapping[str, LazyTensor]) -> None:
        self.weights = weights
        self._chunks: dict[tuple[str, int | None], list[Box]] = {}
        for name, weight in weights.items():
            for box in sorted(piece.box for piece in lazy.pieces_of(weight)):
                for expert in (None, *box.offsets[:1]):
                    self._chunks.setdefault((name, expert), []).append(box)

    def slices(
        self, parameters: Iterable[Parameter], rank: int, width: int, splits_experts: bool
    ) -> Iterator[_Slice]:
        """What one of a stage's `width` ranks holds. Those that split one expert are neighbours."""
        for names, expert in parameters:
            ways = width
            if expert is not None:
                down = f"{names[0].rpartition('linear_fc')[0]}linear_fc2.weight"
                ways = len(self._chunks.get((down, expert), ())) or 1
                holder = expert * (width // ways) // self.weights[names[0]].shape[0]
                if splits_experts and holder != rank // ways:
                    continue
            yield [(name, box) for name in names for box in self._share(name, expert, rank, ways)]

    def _share(self, name: str, expert: int | None, rank: int, ways: int) -> list[Box]:
        chunks = self._chunks.get((name, expert), [])
        return chunks if len(chunks) % ways else chunks[rank % ways :: ways]


def _lay(slices: Iterable[_Slice], buckets: list[_Bucket], layout: Layout) -> bool:
    """Add one rank's slices to `layout`. False unless they fill exactly these buckets."""
    pending = iter(slices)
    for bucket in buckets:
        at, size = 0, max(flat.size for flat in bucket.kinds.values())
        while at < size:
            if at not in bucket.edges or not (parts := next(pending, None)):
                return False
            for name, box in parts:
                layout[name, box] = bucket, at
                at += box.volume
            if at not in bucket.edges:
                return False
            at += -at % _ALIGNMENT
    return next(pending, None) is None


def named(layout: Layout, weights: Mapping[str, LazyTensor]) -> dict[str, dict[str, LazyTensor]]:
    """For each weight, its master and its state."""
    parts: dict[str, dict[str, list]] = {}
    for (name, box), (bucket, start) in layout.items():
        for kind, flat in bucket.kinds.items():
            own = parts.setdefault(name, {}).setdefault(kind, [])
            own.append((box.offsets, flat.run(start, box)))
    return {
        name: {
            kind: lazy.assemble(weight.shape, runs[0][1].dtype, runs, f"the {kind} of {name}")
            for kind, runs in parts[name].items()
        }
        for name, weight in weights.items()
        if name in parts
    }
