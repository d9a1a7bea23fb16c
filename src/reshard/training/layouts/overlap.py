"""Live tensors that share memory without being one tensor: slices, transposes, windows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import SimpleNamespace

import numpy as np
import torch

from reshard.core import dtypes, torch_bridge
from reshard.core.boxes import Box

# How long numpy may search for an element that two views have in common. Then they count as shared.
_SEARCH_STEPS = 100_000


def groups(views: Sequence[torch.Tensor]) -> list[list[int]]:
    """The positions of the views in each stretch of memory where some byte belongs to two elements.

    The columns of a matrix lie between each other and share no byte, so they make no group.
    """
    runs: list[list[int]] = []
    reached = 0
    for (start, stop), at in sorted(zip(map(span, views), range(len(views)))):
        if start and start >= reached:
            runs.append([at])
        elif start:
            runs[-1].append(at)
        if start and stop > reached:
            reached = stop
    runs = [run for run in runs if len(run) > 1 or not views[run[0]].is_contiguous()]
    near = (sorted(on_one) for run in runs for on_one in _by_device(views, run))
    return [run for run in near if _share_bytes([views[at] for at in run])]


def _by_device(views: Sequence[torch.Tensor], run: list[int]) -> Iterable[list[int]]:
    found: dict[torch.device, list[int]] = {}
    for at in run:
        found.setdefault(views[at].device, []).append(at)
    return found.values()


class Rehearsal:
    """Host memory that is laid out as some views are, to show what writing them would leave."""

    def __init__(self, views: Sequence[torch.Tensor]) -> None:
        starts, stops = zip(*map(span, views))
        self._start, self._memory = min(starts), np.empty(max(stops) - min(starts), np.uint8)

    def write(self, view: torch.Tensor, box: Box, values: np.ndarray) -> None:
        self._stand_in(view, box)[...] = _in_memory(view, values)

    def holds(self, view: torch.Tensor, box: Box, values: np.ndarray) -> bool:
        return self._stand_in(view, box).tobytes() == _in_memory(view, values).tobytes()

    def _stand_in(self, view: torch.Tensor, box: Box) -> np.ndarray:
        part = view[box.slices()]
        kind = dtypes.as_bits(np.empty(0, torch_bridge.numpy_dtype(view.dtype))).dtype
        offset = part.data_ptr() - self._start
        return np.ndarray(part.shape, kind, self._memory, offset, _strides(part))


def _in_memory(view: torch.Tensor, values: np.ndarray) -> np.ndarray:
    """The bits that lie under a view which shows `values`."""
    values = np.conjugate(values) if view.is_conj() else values
    return dtypes.as_bits(np.asarray(np.negative(values) if view.is_neg() else values))


def span(view: torch.Tensor) -> tuple[int, int]:
    """The address of a view's first byte, and the one after its last."""
    if view.is_contiguous():
        return (start := view.data_ptr()), start + view.nbytes
    last = sum((size - 1) * step for size, step in zip(view.shape, view.stride()))
    return view.data_ptr(), view.data_ptr() + (last + 1) * view.element_size()


def _strides(view: torch.Tensor) -> tuple[int, ...]:
    return tuple(step * view.element_size() for step in view.stride())


def _share_bytes(views: Sequence[torch.Tensor]) -> bool:
    if any(map(_may_repeat, views)):
        return True
    arrays = [_addresses(view) for view in views] if len(views) > 1 else []
    pairs = ((one, other) for at, one in enumerate(arrays) for other in arrays[:at])
    return any(np.may_share_memory(*pair, _SEARCH_STEPS) for pair in pairs)  # type: ignore[arg-type]


def _may_repeat(view: torch.Tensor) -> bool:
    """Whether a view's own elements may coincide, as those of `unfold` do."""
    reach = 0
    for step, size in () if view.is_contiguous() else sorted(zip(view.stride(), view.shape)):
        if size > 1 and step <= reach:
            return True
        reach += (size - 1) * step
    return False


def _addresses(view: torch.Tensor) -> np.ndarray:
    """An array at a view's addresses, on whichever device. It must never be read."""
    layout = {"shape": tuple(view.shape), "strides": _strides(view), "version": 3}
    memory = {"data": (view.data_ptr(), True), "typestr": f"|V{view.element_size()}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout | memory))
