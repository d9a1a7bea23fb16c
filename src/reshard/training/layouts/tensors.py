"""Any live tensor as a `Local`: the one place that tells the kinds of tensor apart."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeGuard

import torch
from torch.nn.parameter import is_lazy

from reshard.core.subclasses import schemes
from reshard.training.layouts import dtensor, sharded_tensor, subclass
from reshard.training.layouts.local import Device, Local, dense, memory_key, unwrapped, whole

_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def is_distributed(tensor: object) -> bool:
    if type(tensor) in _ORDINARY:
        return False
    if dtensor.is_dtensor(tensor) or sharded_tensor.is_sharded_tensor(tensor):
        return True
    return subclass.is_wrapper(tensor) and any(
        map(is_distributed, subclass.inner_of(tensor).values())
    )


def shard_of(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's local tensor, and any other tensor itself."""
    is_other = type(tensor) in _ORDINARY or not dtensor.is_dtensor(tensor)
    return tensor if is_other else dtensor.shard_of(tensor)


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether this rank's part of it is a subclass that has to be taken by its inner tensors."""
    if type(shard := shard_of(tensor)) in _ORDINARY:
        return False
    if (values := unwrapped(shard)) is not shard:
        return is_packed(values)
    return subclass.is_wrapper(shard)


def local_of(tensor: torch.Tensor, name: str) -> Local:
    if dtensor.is_dtensor(tensor):
        return dtensor.describe(tensor, name, _packed)
    if type(tensor) in _ORDINARY:
        return whole(tensor, name)
    if sharded_tensor.is_sharded_tensor(tensor):
        return sharded_tensor.describe(tensor, name)
    if (values := unwrapped(tensor)) is not tensor:
        return local_of(values, name)
    return _packed(tensor, name) or whole(tensor, name)


def _packed(tensor: torch.Tensor, name: str) -> Local | None:
    return subclass.describe(tensor, name, local_of) if is_packed(tensor) else None


def memory_of(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """The memory behind a plain tensor or a DTensor."""
    return dense(shard_of(tensor), name)


def sharded_like(like: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
    return dtensor.around(shard, like) if dtensor.is_dtensor(like) else shard


def bare(tensor: torch.Tensor) -> torch.Tensor:
    """Without a subclass that only wraps its values, which `empty_like` would hand on."""
    if type(shard := shard_of(tensor)) in _ORDINARY or (values := unwrapped(shard)) is shard:
        return tensor
    return sharded_like(tensor, values.detach())


def empty_like(tensor: torch.Tensor, device: Device) -> torch.Tensor:
    """A subclass need not implement `torch.empty_like`."""
    if not is_packed(tensor):
        return torch.empty_like(tensor, device=device)
    shard = subclass.like(shard_of(tensor), device, lambda inner: empty_like(inner, device))
    return sharded_like(tensor, shard)


def forgetting(tensor: torch.Tensor) -> Callable[[], None] | None:
    """If a subclass around its values keeps what it worked out from them, what clears that."""
    if type(shard := shard_of(tensor)) in _ORDINARY or unwrapped(shard) is shard:
        return None
    return partial(setattr, shard, schemes.CACHE, None) if hasattr(shard, schemes.CACHE) else None


def tie_key(tensor: torch.Tensor, name: str) -> Hashable:
    """Equal for two tensors that are one, on every rank that has both."""
    if _is_in_memory(tensor):
        return memory_key(tensor)
    if not dtensor.is_dtensor(tensor) and (
        is_lazy(tensor) or sharded_tensor.is_sharded_tensor(tensor)
    ):
        return id(tensor)
    if type(shard := shard_of(tensor)) in _ORDINARY or not subclass.is_wrapper(shard):
        return memory_key(dense(shard, name)), tensor.shape
    if (values := unwrapped(shard)) is not shard:
        return tie_key(values, name), tensor.shape
    inner = (tie_key(one, name) for one in subclass.inner_of(shard).values())
    return type(shard), tensor.shape, subclass.settings_of(shard), *inner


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
