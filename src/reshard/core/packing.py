"""Packing things into batches of bounded size, and arrays side by side into one buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import TypeVar

import numpy as np

from reshard.core.boxes import Shape

T = TypeVar("T")

# A cache line, and enough for any dtype.
_ALIGNMENT = 64


def batches(items: Iterable[T], nbytes: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """The items in order, in lists of at most `limit` bytes. A larger item makes its own list."""
    batch: list[T] = []
    used = 0
    for item in items:
        size = nbytes(item)
        if used and used + size > limit:
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += size
    if batch:
        yield batch


def room_for(shape: Shape, itemsize: int) -> int:
    """The bytes that an array takes up in an `Arena`."""
    nbytes = prod(shape) * itemsize
    return nbytes + -nbytes % _ALIGNMENT


class Arena:
    """Hands out a buffer from front to back, so the same requests find the same places."""

    def __init__(self, memory: np.ndarray) -> None:
        self.free = memory

    def take(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        array: np.ndarray = np.ndarray(shape, dtype, self.free)
        self.free = self.free[room_for(shape, dtype.itemsize) :]
        return array
