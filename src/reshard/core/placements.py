"""Which boxes of a DTensor one rank holds, from its placements. Shared by files and live tensors.

torch's own `compute_local_shape_and_global_offset` is wrong for some uneven strided shards
(37 rows at dp=3, tp=2), so the arithmetic is done here.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

from reshard.core.boxes import Box, Shape


class Split(NamedTuple):
    """One `Shard` placement, as seen by one rank."""

    dim: int  # of the tensor
    parts: int  # ranks along the mesh dimension
    position: int  # this rank's coordinate there
    factor: int = 1  # `_StridedShard.split_factor`


class Cut(NamedTuple):
    """A box of the whole tensor, and where it lies in the rank's local tensor."""

    box: Box
    local: Box


def local_cuts(
    shape: Shape,
    splits: Mapping[int, Split],
    local_shape: Shape,
    order: Sequence[int] | None,
) -> Sequence[Cut] | None:
    """The cuts of one rank, or None if no reading of the placements gives `local_shape`.

    `splits` is keyed by mesh dimension. `order` lists the mesh dimensions in the order in which
    they split the tensor, where the DTensor states one.
    """
    return _local_cuts(shape, tuple([splits[d] for d in order or sorted(splits)]), local_shape)


@lru_cache(maxsize=4096)  # a model repeats a few shapes, and its optimizer repeats them again
def _local_cuts(
    shape: Shape, as_written: tuple[Split, ...], local_shape: Shape
) -> Sequence[Cut] | None:
    for steps in (_as_nested(as_written), as_written):
        runs = [[range(size)] for size in shape]
        for step in steps:
            runs[step.dim] = _keep(runs[step.dim], step)
        if tuple(sum(map(len, along)) for along in runs) == local_shape:
            return tuple(_cuts(runs))
    return None


def _as_nested(splits: Sequence[Split]) -> Sequence[Split]:
    """Read strided shards as FSDP2 means them: plain shards applied after later mesh dimensions."""
    nested: list[Split] = []
    for step in reversed(splits):
        for at in range(len(nested) + 1):
            if prod(s.parts for s in nested[:at] if s.dim == step.dim) == step.factor:
                nested.insert(at, step._replace(factor=1))
                break
        else:
            return splits
    return nested


def _chunk(whole: range, parts: int, position: int) -> range:
    size = -(-len(whole) // parts)
    return whole[position * size : (position + 1) * size]


def _keep(runs: list[range], step: Split) -> list[range]:
    """What is left of `runs`, laid end to end, after one more split."""
    starts = list(accumulate(map(len, runs), initial=0))
    kept = []
    for section in range(min(step.factor, starts[-1])):
        mine = _chunk(_chunk(range(starts[-1]), step.factor, section), step.parts, step.position)
        for run, start in zip(runs, starts):
            kept.append(run[max(mine.start - start, 0) : max(mine.stop - start, 0)])
    return [run for run in kept if run]


def _cuts(runs: list[list[range]]) -> list[Cut]:
    placed = [list(zip(along, accumulate(map(len, along), initial=0))) for along in runs]
    cuts = []
    for corner in product(*placed):
        sizes = tuple(len(run) for run, _ in corner)
        offsets = tuple(run.start for run, _ in corner)
        if all(sizes):
            cuts.append(Cut(Box(offsets, sizes), Box(tuple(at for _, at in corner), sizes)))
    return cuts
