"""How far apart the elements of two tensors are, in bounded memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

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


@dataclass
class Gap:
    """How two tensors differ, summed over their parts."""

    unlike: int = 0  # how many elements differ
    largest: float = 0.0
    #: The norm of `b - a` over that of `a`, if it was asked for and means something.
    relative: float | None = None
    #: By side, "A" or "B": how many elements are NaN there alone.
    nan: Counter[str] = field(default_factory=Counter)
    #: What each side holds, if the tensors have one element.
    values: tuple[object, object] | None = None

    def add(self, x: np.ndarray, y: np.ndarray, moved: Measure | None) -> None:
        """`moved` takes the distances."""
        if x.dtype == y.dtype:
            unlike = int(np.count_nonzero(dtypes.as_bits(x) != dtypes.as_bits(y)))
            self.unlike += unlike
            if not unlike or x.dtype.names:
                return
        elif x.dtype.names or y.dtype.names:
            self.unlike += x.size
            return
        for at in range(0, x.size, STEP):
            a, b = x[at : at + STEP], y[at : at + STEP]
            gaps = _distances(a, b)
            self.largest = max(self.largest, float(gaps.max()))
            if self.largest == math.inf:
                self._count_nan(a, b)
            if moved:
                moved.add(gaps)
            self.unlike += 0 if x.dtype == y.dtype else int(np.count_nonzero(gaps))

    def _count_nan(self, a: np.ndarray, b: np.ndarray) -> None:
        with np.errstate(invalid="ignore"):
            in_a, in_b = a != a, b != b
        self.nan += Counter(A=int((in_a & ~in_b).sum()), B=int((in_b & ~in_a).sum()))


def between(pairs: list[Pair], meter: Meter, relative: bool) -> Iterator[Gap]:
    meter.expect(sum(pair.a.nbytes + pair.b.nbytes for pair in pairs))
    itemsize = max((t.dtype.itemsize for p in pairs for t in (p.a, p.b)), default=1)
    with (
        stream.reading([pair.a for pair in pairs], itemsize=itemsize) as first,
        stream.reading([pair.b for pair in pairs], itemsize=itemsize) as second,
    ):
        for pair in pairs:
            gap, size, moved = Gap(), Measure(), Measure()
            is_sized = relative and _has_a_size(pair)
            for x, y in zip(stream.of(pair.a, first), stream.of(pair.b, second)):
                gap.add(x.reshape(-1), y.reshape(-1), moved if is_sized else None)
                if math.prod(pair.a.shape) == 1:
                    gap.values = x.copy().flat[0], y.copy().flat[0]
                if is_sized:
                    size.add(x)
                meter.tick(x.nbytes + y.nbytes)
            gap.relative = _ratio(moved, size) if is_sized else None
            yield gap


def _has_a_size(pair: Pair) -> bool:
    """Counters and random state always move, and would crowd out the weights."""
    is_count = optimizers.is_count(pair.name.rpartition(".")[2], pair.a.shape)
    return is_inexact(pair.a.dtype) and is_inexact(pair.b.dtype) and not is_count


def _ratio(moved: Measure, size: Measure) -> float:
    if moved.is_finite and not moved.norm:
        return 0.0
    return moved.norm / size.norm if moved.is_finite and size.norm else math.inf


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
