"""The checks of a load that read stored values. Their reads go to `exchange.run`."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from itertools import product

import numpy as np

from reshard.core import dtypes, torch_bridge
from reshard.core.boxes import Box, split
from reshard.core.errors import MismatchError, listing
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Read
from reshard.training.layouts import overlap
from reshard.training.transport import comparing
from reshard.training.transport.transfer import Want

_CHECK_BYTES = 8 << 20


def loss_in_conversion(want: Want, stored: np.dtype, name: str) -> Generator[list[Read], None, str]:
    """Nothing if every value survives. A matrix of integers goes into floats only as a mask."""
    dtype = torch_bridge.numpy_dtype(want.part.view.dtype)
    is_matrix = dtypes.is_float(dtype) and want.part.view.ndim > 1
    for box in split(want.part.box, _CHECK_BYTES // stored.itemsize):
        values = np.empty(box.sizes, stored)
        yield list(want.reads(box, values))
        try:
            dtypes.cast(values, np.dtype(bool) if is_matrix else dtype, name)
        except MismatchError:
            return "may be quantisation codes" if is_matrix else "would change"
    return ""


def require_equal_copies(first: Want, second: Want, where: str) -> Iterator[list[Read]]:
    """One tensor has two stored copies. Loading both would let the later one win."""
    if not (yield from comparing.are_same([_as_loaded(first), _as_loaded(second)], exact=True)):
        raise MismatchError(
            f"{first.label} and {second.label} differ, but they are tied in the target, which can "
            "hold only one.",
            "Untie them in the model, or rename one of them to None with rename=. Outside a model, "
            "give each its own memory, as with clone().",
            where,
        )


def _as_loaded(want: Want) -> LazyTensor:
    (offsets, sizes), view = want.part
    back = [-offset for offset in offsets]
    found = [piece._replace(box=piece.box.shifted(back)) for piece in want.found]
    return LazyTensor(sizes, torch_bridge.numpy_dtype(view.dtype), found, want.label)


def require_equal_overlaps(wants: list[Want], where: str) -> Iterator[list[Read]]:
    """Views that share memory can all be filled only if the stored values agree there."""
    memory = overlap.Rehearsal([want.part.view for want in wants])
    lost: dict[str, None] = {}
    for is_writing, want in product((True, False), wants):
        (offsets, sizes), view = want.part
        for box in split(Box.whole(sizes), _CHECK_BYTES // view.element_size()):
            values = np.empty(box.sizes, torch_bridge.numpy_dtype(view.dtype))
            yield list(want.reads(box.shifted(offsets), values))
            if is_writing:
                memory.write(view, box, values)
            elif not memory.holds(view, box, values):
                lost[want.label] = None
    if lost:
        raise MismatchError(
            f"the target's memory for {listing(want.label for want in wants)} overlaps, and the "
            f"stored values differ there, so {listing(lost)} would be overwritten.",
            "Give each tensor memory of its own, or rename one to None with rename=.",
            where,
        )
