"""How an optimizer's tensors lie in memory and over the ranks, where that is not as usual.

The usual is to lie like the parameter, for a tensor of its shape, and else to be contiguous and
whole. Any other arrangement is noted beside the tensors, since a fresh optimizer does not show it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from reshard.core import lazy, tree
from reshard.core.boxes import Box
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import MemoryBlock
from reshard.storage.engine import FileBlock
from reshard.training.layouts.dtensor import is_dtensor

#: The key of the notes. By the dotted path of a tensor, they have its `order`, and for a DTensor
#: the dimension that each axis of the mesh `shards`. That is None for a plain tensor.
KEY = "__layout__"

Order = list[int]  # the dimensions, from the outermost in memory
Note = dict[str, Any]


def of_parameter(state: object, parameter: torch.Tensor) -> Any:
    """One parameter's state, with the notes that it needs."""
    return _noted(state, {parameter.shape: parameter})


def of_object(state: object, parameters: Sequence[torch.Tensor]) -> Any:
    """What an object keeps under none of its parameters, with the notes that it needs."""
    usual: dict[torch.Size, torch.Tensor | None] = {}
    for one in (one for one in parameters if not is_lazy(one) and one.ndim):
        first = usual.setdefault(one.shape, one)
        usual[one.shape] = (
            first if first is not None and shards_of(first) == shards_of(one) else None
        )
    return _noted(state, usual)


def _noted(state: object, usual: Mapping[torch.Size, torch.Tensor | None]) -> object:
    """`usual` has the parameter that a load takes for a shape, or None if it is not known which."""
    if not isinstance(state, dict):
        return state
    notes: dict[str, Note] = {}
    if KEY in state:  # `load_state_dict` has let them in
        state = {key: value for key, value in state.items() if key != KEY}
    for path, tensor in tree.leaves(state):
        if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
            continue
        note: Note = {}
        like = usual.get(shape := tensor.shape)
        if len(shape) > 1 and (like is None or like.stride() != tensor.stride()):
            expected = list(range(tensor.ndim)) if like is None else order_of(like)
            note |= {} if order_of(tensor) == expected else {"order": order_of(tensor)}
        if not _is_sharded_like(tensor, like) or (like is None and shape in usual):
            note["shards"] = shards_of(tensor)
        if note:
            notes[tree.dotted(path)] = note
    return {**state, KEY: notes} if notes else state


def _is_sharded_like(tensor: Any, like: Any) -> bool:
    if not (is_dtensor(tensor) and is_dtensor(like)):
        return is_dtensor(tensor) == is_dtensor(like)
    return tensor.placements == like.placements or shards_of(tensor) == shards_of(like)


def shards_of(tensor: Any) -> list[int | None] | None:
    return [getattr(one, "dim", None) for one in tensor.placements] if is_dtensor(tensor) else None


def order_of(tensor: torch.Tensor) -> Order:
    return _order(tensor.shape, tensor.stride())


def stored_order(stored: LazyTensor, label: str) -> Order:
    """`torch.save` keeps strides, and so does state in memory."""
    strides: Sequence[int] = [0] * stored.ndim
    corner = Box((0,) * stored.ndim, (1,) * stored.ndim)
    for piece in lazy.cover(stored, corner, label) if stored.ndim > 1 and stored.nbytes else ():
        if isinstance(piece.block, FileBlock):
            strides = piece.strided(piece.block.locate(label).strides)[1]
        elif isinstance(piece.block, MemoryBlock):
            strides = piece.strided(piece.block.array.strides)[1]
    return _order(stored.shape, strides)


def as_stored(stored: LazyTensor) -> torch.Tensor:
    """Read a tensor, and give it the order in memory that it was saved with."""
    order, tensor = stored_order(stored, lazy.label_of(stored)), stored.torch()
    if order == sorted(order):
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _order(shape: Sequence[int], strides: Sequence[int]) -> Order:
    """A dimension of size 1, or an expanded one, stays in its place."""
    real = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim] > 0]
    ordered = iter(sorted(real, key=lambda dim: -strides[dim]))
    return [next(ordered) if dim in real else dim for dim in range(len(shape))]


def empty(
    shape: Sequence[int], order: Order, shards: Any, beside: Any, **options: Any
) -> torch.Tensor:
    """A new tensor, or a DTensor on the mesh of `beside`. Other axes than noted get replicas."""
    sizes, back = [shape[dim] for dim in order], [order.index(dim) for dim in range(len(shape))]
    if beside is None:
        return torch.empty_permuted(shape, order, **options)
    from torch.distributed import tensor as distributed

    mesh = beside.device_mesh
    placements = [
        distributed.Shard(order.index(dim)) if dim in order else distributed.Replicate()
        for dim in (shards if len(shards) == mesh.ndim else [-1] * mesh.ndim)
    ]
    made = distributed.empty(sizes, dtype=options["dtype"], device_mesh=mesh, placements=placements)
    return made if back == sorted(back) else made.permute(back)
