"""Numpy arrays of a source, as tensors that remember what they were."""

from __future__ import annotations

from typing import Any

import numpy as np

from reshard.core import dtypes, lazy
from reshard.core.lazy import LazyTensor


class Array(LazyTensor):
    """A numpy array of the source. Where it is asked for as a value, it is an array again."""

    __slots__ = ()


def wrapped(leaf: Any) -> object:
    """An array of numbers as an `Array`, and anything else as it is."""
    if type(leaf) in (np.ndarray, np.memmap) and dtypes.is_known(leaf.dtype):
        plain = lazy.as_lazy(leaf)
        return Array(plain.shape, plain.dtype, lazy.pieces_of(plain))
    return leaf
