"""Comparing tensors that may lie on other ranks. The reads go to `exchange.run`."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence

import numpy as np

from reshard.core import lazy
from reshard.core.boxes import Box, split
from reshard.core.equality import all_same
from reshard.core.errors import ReshardError
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Read
from reshard.storage.stream import SLAB_BYTES
from reshard.translation.respelling import Premise


def are_same(tensors: Sequence[LazyTensor], exact: bool) -> Generator[list[Read], None, bool]:
    first, *others = {lazy.identity(one): one for one in tensors}.values()
    if any(one.shape != first.shape for one in others):
        return False
    elements = SLAB_BYTES // first.dtype.itemsize // len(tensors)
    for box in split(Box.whole(first.shape), elements) if others else ():
        slabs = [(one, np.empty(box.sizes, one.dtype)) for one in (first, *others)]
        yield [read for one, out in slabs for read in lazy.into(one, out, box)]
        if not all_same((out for _, out in slabs), exact=exact):
            return False
    return True


def require_same(
    tensors: Sequence[LazyTensor], error: ReshardError, exact: bool
) -> Iterator[list[Read]]:
    if not (yield from are_same(tensors, exact)):
        raise error


def put_off(readings: list[Iterator[list[Read]]], premise: Premise) -> None:
    """Add the check of a translation's premise to `readings`, if it takes any."""
    a, b, error = premise
    if not (isinstance(a, LazyTensor) and isinstance(b, LazyTensor)):
        premise.require()
    elif not lazy.are_tied(a, b):
        readings.append(require_same((a, b), error, exact=False))
