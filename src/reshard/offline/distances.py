"""How far apart the elements of two tensors are, in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from reshard.core import dtypes
from reshard.core.lazy import LazyTensor
from reshard.core.progress import Meter
from reshard.naming import optimizers
from reshard.offline.statistics import STEP, Measure, is_inexact
from reshard.storage import stream


@dataclass(frozen=True)
class Pair:
    name: str
    a: LazyTensor
    b: LazyTensor


class Gap(NamedTuple):
    unlike: int  # how many elements differ
    largest: float
    #: The norm of `b - a` over that of `a`, if it was asked for and means something.
    relative: float | None


def between(pairs: list[Pair], meter: Meter, relative: bool) -> Iterator[Gap]:
    meter.expect(sum(pair.a.nbytes + pair.b.nbytes for pair in pairs))
    itemsize = max((t.dtype.itemsize for p in pairs for t in (p.a, p.b)), default=1)
    with (
        stream.reading([pair.a for pair in pairs], itemsize=itemsize) as first,
        stream.reading([pair.b for pair in pairs], itemsize=itemsize) as second,
    ):
        for pair in pairs:
            unlike, largest, size, moved = 0, 0.0, Measure(), Measure()
            is_sized = relative and _has_a_size(pair)
            for x, y in zip(stream.of(pair.a, first), stream.of(pair.b, second)):
                more, gap = _gap(x.reshape(-1), y.reshape(-1), moved if is_sized else None)
                unlike, largest = unlike + more, max(largest, gap)
                if is_sized:
                    size.add(x)
                meter.tick(x.nbytes + y.nbytes)
            yield Gap(unlike, largest, _ratio(moved, size) if is_sized else None)


def _has_a_size(pair: Pair) -> bool:
    """Counters and random state always move, and would crowd out the weights."""
    is_count = optimizers.is_count(pair.name.rpartition(".")[2], pair.a.shape)
    return is_inexact(pair.a.dtype) and is_inexact(pair.b.dtype) and not is_count


def _ratio(moved: Measure, size: Measure) -> float:
    if moved.is_finite and not moved.norm:
        return 0.0
    return moved.norm / size.norm if moved.is_finite and size.norm else math.inf


def _gap(x: np.ndarray, y: np.ndarray, moved: Measure | None) -> tuple[int, float]:
    """How many elements differ, and by how much at most. `moved` takes the distances."""
    unlike, largest = 0, 0.0
    if x.dtype == y.dtype:
        unlike = int(np.count_nonzero(dtypes.as_bits(x) != dtypes.as_bits(y)))
        if not unlike or x.dtype.names:
            return unlike, largest
    elif x.dtype.names or y.dtype.names:
        return x.size, largest
    for at in range(0, x.size, STEP):
        gaps = _distances(x[at : at + STEP], y[at : at + STEP])
        largest = max(largest, float(gaps.max()))
        if moved:
            moved.add(gaps)
        unlike += 0 if x.dtype == y.dtype else int(np.count_nonzero(gaps))
    return unlike, largest


def _distances(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind in "iu" and y.dtype.kind in "iu" and np.result_type(x, y).kind in "iu":
        # float64 cannot tell large integers apart. Modulo 2**64, this difference is exact.
        return np.maximum(x, y).astype(np.uint64) - np.minimum(x, y).astype(np.uint64)
    wide = np.complex128 if "c" in (x.dtype.kind, y.dtype.kind) else np.float64
    with np.errstate(all="ignore"):
        x, y = x.astype(wide), y.astype(wide)
        gaps = np.abs(x - y)
    if (unknown := np.isnan(gaps)).any():
        alike = (x == y) | (np.isnan(x) & np.isnan(y))
        gaps[unknown] = np.where(alike, 0, np.inf)[unknown]
    return gaps
