"""The arithmetic of merging one LoRA or DoRA layer into the weight that it adapts."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import numpy as np

from reshard.core.boxes import Box, split
from reshard.core.lazy import LazyTensor
from reshard.storage import computed
from reshard.storage.computed import FLOAT64, Fetch
from reshard.storage.threads import Lock

_WEIGHT, _LEFT, _RIGHT, _MAGNITUDE = range(4)
_NORM_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Layer:
    #: [rank, in, ...] and [out, rank, ...]. Those of a convolution have further dimensions.
    a: LazyTensor
    b: LazyTensor
    #: DoRA's length for each output.
    magnitude: LazyTensor | None

    def rank(self, weight: LazyTensor) -> int:
        return self.a.shape[0]

    def fits(self, weight: LazyTensor, is_transposed: bool) -> bool:
        a, b = self.a.shape, self.b.shape
        if min(len(a), len(b)) < 2 or not prod(b[1:]) == b[1] == a[0] > 0:
            return False
        if self.magnitude is not None and prod(self.magnitude.shape) != b[0]:
            return False
        return weight.shape == ((*a[1:], b[0]) if is_transposed else (b[0], *a[1:]))

    def merged(self, weight: LazyTensor, scale: float, is_transposed: bool) -> LazyTensor:
        """`is_transposed` says that the weight is [in, out], as an embedding's and GPT-2's are."""
        rank = self.rank(weight)
        b, a = self.b.reshape(-1, rank), self.a.reshape(rank, -1)
        left, right = (a.transpose(), b.transpose()) if is_transposed else (b, a)
        matrix = weight.reshape(left.shape[0], right.shape[1])
        inputs, formula = [matrix, left, right], _Sum(matrix.shape, rank, scale)
        if self.magnitude is not None:
            inputs.append(self.magnitude.reshape(-1))
            formula = (_ScaledColumns if is_transposed else _ScaledRows)(**vars(formula))
        return computed.tensor(matrix.shape, weight.dtype, inputs, formula).reshape(weight.shape)


class OfParameter(Layer):
    """PEFT's `target_parameters`: for a matrix, or for a stack with a matrix for each expert.

    `a` has the experts' rows one expert after another, and `b` has their columns in turns.
    """

    def rank(self, weight: LazyTensor) -> int:
        return self.a.shape[0] // prod(weight.shape[:-2])

    def fits(self, weight: LazyTensor, is_transposed: bool) -> bool:
        """`is_transposed` says that a stack is [expert, in, out]. One matrix never is."""
        if weight.ndim != 3:
            return super().fits(weight, False)
        is_whole = (
            weight.shape[0] > 0 and self.a.ndim == 2 and not self.a.shape[0] % weight.shape[0]
        )
        return is_whole and self.magnitude is None and super().fits(weight[0], is_transposed)

    def merged(self, weight: LazyTensor, scale: float, is_transposed: bool) -> LazyTensor:
        if weight.ndim != 3:
            return super().merged(weight, scale, False)
        experts, rank = weight.shape[0], self.rank(weight)
        b = self.b.reshape(-1, rank, experts).transpose(2, 0, 1)
        a = self.a.reshape(experts, rank, -1)
        factors = (a.transpose(1, 2), b.transpose(1, 2)) if is_transposed else (b, a)
        formula = _Sum(weight.shape, rank, scale)
        return computed.tensor(weight.shape, weight.dtype, [weight, *factors], formula)


@dataclass
class _Sum:
    """In float64, so that the result does not depend on how the tensor is cut into boxes."""

    shape: tuple[int, ...]
    rank: int
    scale: float

    def __call__(self, box: Box, fetch: Fetch) -> np.ndarray:
        rows, columns = len(self.shape) - 2, len(self.shape) - 1
        left = fetch(_LEFT, box.along(columns, 0, self.rank), FLOAT64)
        values = (left * self.scale) @ fetch(_RIGHT, box.along(rows, 0, self.rank), FLOAT64)
        values += fetch(_WEIGHT, box, FLOAT64)
        return values


class _ScaledRows(_Sum):
    def __call__(self, box: Box, fetch: Fetch) -> np.ndarray:
        rows = super().__call__(box.along(1, 0, self.shape[1]), fetch)
        lengths = fetch(_MAGNITUDE, Box(box.offsets[:1], box.sizes[:1]), FLOAT64)
        factors = lengths / np.sqrt(np.einsum("ij,ij->i", rows, rows))
        return rows[:, box.offsets[1] : box.offsets[1] + box.sizes[1]] * factors[:, None]


@dataclass
class _ScaledColumns(_Sum):
    """A column runs through every box, so the norms take one pass of their own."""

    def __post_init__(self) -> None:
        self._lock = Lock()
        self._factors: np.ndarray | None = None

    def __call__(self, box: Box, fetch: Fetch) -> np.ndarray:
        with self._lock:
            if self._factors is None:
                squares = np.zeros(self.shape[1])
                for part in split(Box.whole(self.shape), max(_NORM_ELEMENTS, self.shape[1])):
                    squares += np.square(super().__call__(part, fetch)).sum(0)
                lengths = fetch(_MAGNITUDE, Box.whole(self.shape[1:]), FLOAT64)
                self._factors = lengths / np.sqrt(squares)
        factors = self._factors[box.offsets[1] : box.offsets[1] + box.sizes[1]]
        return super().__call__(box, fetch) * factors
