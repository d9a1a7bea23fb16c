"""The tree along which ranks talk to the first, so that none has more than a few connections.

Each rank heads a range of ranks. Equal messages within a range travel as one.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# 16,384 ranks are five hops deep, and up to nine talk to the first directly.
FAN_OUT = 8


def branches(ranks: range) -> list[range]:
    """The ranges below the first of these ranks. Neighbours stay together, as they share a host."""
    rest = ranks[1:]
    count = min(FAN_OUT, len(rest))
    cuts = [len(rest) * number // max(count, 1) for number in range(count + 1)]
    return [rest[low:high] for low, high in pairwise(cuts)]


def position(rank: int, size: int) -> tuple[int | None, list[range]]:
    """The rank above this one, and the ranges below it."""
    above, headed = None, range(size)
    while headed[0] != rank:
        above, headed = headed[0], next(one for one in branches(headed) if rank in one)
    return above, branches(headed)


class Bundle(NamedTuple):
    """A message for each rank of a range."""

    distinct: list[bytes]
    #: For each rank, which of those is its own.
    which: np.ndarray

    @staticmethod
    def of(message: bytes, ranks: int = 1) -> Bundle:
        return Bundle([message], np.zeros(ranks, np.int32))

    @staticmethod
    def joined(bundles: Sequence[Bundle]) -> Bundle:
        numbers: dict[bytes, int] = {}
        which = []
        for one in bundles:
            own = [numbers.setdefault(message, len(numbers)) for message in one.distinct]
            which.append(np.array(own, np.int32)[one.which])
        return Bundle(list(numbers), np.concatenate(which))

    def cut(self, start: int, stop: int) -> Bundle:
        used, which = np.unique(self.which[start:stop], return_inverse=True)
        return Bundle([self.distinct[number] for number in used.tolist()], which.astype(np.int32))

    def packed(self) -> np.ndarray:
        data = bytearray(
            pickle.dumps((self.distinct, self.which.tobytes()), pickle.HIGHEST_PROTOCOL)
        )
        return np.frombuffer(data, np.uint8)

    @staticmethod
    def unpacked(data: np.ndarray) -> Bundle:
        distinct, which = pickle.loads(data.data)
        return Bundle(distinct, np.frombuffer(which, np.int32))

    @property
    def first(self) -> bytes:
        return self.distinct[self.which[0]]
