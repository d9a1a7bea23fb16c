"""Refusing a cast that would leave an optimizer dividing by zero."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from reshard.core import dtypes, torch_bridge
from reshard.core.boxes import Box, split
from reshard.core.errors import MismatchError
from reshard.core.pieces import Read
from reshard.naming.names import owner
from reshard.training.transport.transfer import Want

_CHECK_ELEMENTS = 1 << 20


def checks(wants: Sequence[Want], where: str) -> list[Iterator[list[Read]]]:
    """The readings that are needed for `wants`, which fill one parameter's state."""
    if not _can_underflow(wants):
        return []
    beside: dict[tuple[str, Box], list[Want]] = {}
    for want in (one for one in wants if one.common and one.part.view.is_floating_point()):
        beside.setdefault((owner(want.label), want.part.box), []).append(want)
    several = (found for found in beside.values() if len(found) > 1)
    return [_check(found, where) for found in several if _can_underflow(found)]


def _can_underflow(wants: Sequence[Want]) -> bool:
    kinds = {(piece.block.dtype, want.part.view.dtype) for want in wants for piece in want.found}
    return any(dtypes.can_underflow(old, torch_bridge.numpy_dtype(new)) for old, new in kinds)


def _check(wants: Sequence[Want], where: str) -> Iterator[list[Read]]:
    """`wants` are the same box of each piece of one parameter's state.

    A second moment is one that is nowhere negative. It may not vanish where another piece stays.
    """
    kinds = [torch_bridge.numpy_dtype(want.part.view.dtype) for want in wants]
    signed, vanishing = set(), set()
    for box in split(wants[0].part.box, _CHECK_ELEMENTS):
        stored = [np.empty(box.sizes, np.float64) for _ in wants]
        yield [read for want, out in zip(wants, stored) for read in want.reads(box, out)]
        cast = [dtypes.cast(*one) != 0 for one in zip(stored, kinds, (w.label for w in wants))]
        stays = np.logical_or.reduce(cast)
        signed |= {at for at, values in enumerate(stored) if (values < 0).any()}
        vanishing |= {at for at, one in enumerate(stored) if (stays & ~cast[at] & (one > 0)).any()}
    for at in sorted(vanishing - signed):
        raise MismatchError(
            f"{wants[at].label} has values that become zero in {dtypes.name_of(kinds[at])}, while "
            "the moments beside them stay, so the next step could divide by zero.",
            "Keep the parameters in float32 or bfloat16, or leave the optimizer out of the state.",
            where,
        )
