"""Comparing tensors that may lie on other ranks. The reads go to `exchange.run`."""

from __future__ import annotations

from collections.abc import Generator, Iterator

import numpy as np

from reshard.core import lazy
from reshard.core.boxes import Box, split
from reshard.core.equality import same
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Read
from reshard.storage.stream import SLAB_BYTES
from reshard.translation.respelling import Premise


def are_same(a: LazyTensor, b: LazyTensor, exact: bool) -> Generator[list[Read], None, bool]:
    if a.shape != b.shape:
        return False
    if lazy.identity(a) == lazy.identity(b):
        return True
    for box in split(Box.whole(a.shape), SLAB_BYTES // a.dtype.itemsize):
        first, second = np.empty(box.sizes, a.dtype), np.empty(box.sizes, b.dtype)
        yield [*lazy.into(a, first, box), *lazy.into(b, second, box)]
        if not same(first, second, exact=exact):
            return False
    return True


def put_off(readings: list[Iterator[list[Read]]], premise: Premise) -> None:
    """Add the check of a translation's premise to `readings`, if it takes any."""

    def check() -> Iterator[list[Read]]:
        if not (yield from are_same(a, b, exact=False)):
            raise error

    a, b, error = premise
    if not (isinstance(a, LazyTensor) and isinstance(b, LazyTensor)):
        premise.require()
    elif lazy.identity(a) != lazy.identity(b):
        readings.append(check())
