"""Any live tensor as a `Local`: the one place that tells the kinds of tensor apart."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeGuard

import torch
from torch.nn.parameter import is_lazy

from reshard.training.layouts import dtensor, sharded_tensor
from reshard.training.layouts.local import Local, dense, memory_key, whole

_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def is_distributed(tensor: object) -> bool:
    if type(tensor) in _ORDINARY:
        return False
    return dtensor.is_dtensor(tensor) or sharded_tensor.is_sharded_tensor(tensor)


def local_of(tensor: torch.Tensor, name: str) -> Local:
    if dtensor.is_dtensor(tensor):
        return dtensor.describe(tensor, name)
    return sharded_tensor.describe(tensor, name) if is_distributed(tensor) else whole(tensor, name)


def memory_of(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """The memory behind a plain tensor or a DTensor."""
    return dtensor.local_tensor(tensor, name) if dtensor.is_dtensor(tensor) else dense(tensor, name)


def tie_key(tensor: torch.Tensor, name: str) -> Hashable:
    """Equal for two tensors that are one, on every rank that has both."""
    if _is_in_memory(tensor):
        return memory_key(tensor)
    if not dtensor.is_dtensor(tensor) and (is_lazy(tensor) or is_distributed(tensor)):
        return id(tensor)
    return memory_key(memory_of(tensor, name)), tensor.shape


def is_view_of(view: object, other: object) -> bool:
    """Whether writing all of `other` writes all of `view`, which is not just the same tensor."""
    if not (_is_in_memory(view) and _is_in_memory(other) and other.is_contiguous()):
        return False
    start, first = view.storage_offset(), other.storage_offset()
    last = start + sum((size - 1) * step for size, step in zip(view.shape, view.stride()))
    size, unit = view.element_size(), other.element_size()
    is_inside = first * unit <= start * size and (last + 1) * size <= (first + other.numel()) * unit
    key, others = memory_key(view), memory_key(other)
    return key[0] == others[0] and is_inside and key != others


def _is_in_memory(tensor: Any) -> TypeGuard[torch.Tensor]:
    return type(tensor) in _ORDINARY and tensor.layout is torch.strided
