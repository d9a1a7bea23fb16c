"""DTensor: FSDP2, HSDP, tensor parallelism and their combinations."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from reshard.core.boxes import Box, Shape
from reshard.core.errors import UnsupportedError
from reshard.core.placements import Cut, Split, local_cuts
from reshard.training.layouts.local import (
    Local,
    Part,
    dense,
    internals_of,
    is_pending,
    unknown_internals,
)

_KNOWN = ("Shard", "_StridedShard", "Replicate")
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": np.sum,
    "avg": np.mean,
    "max": np.max,
    "min": np.min,
    "product": np.prod,
}


class _Share(NamedTuple):
    """What a rank holds of every DTensor that has the same mesh, placements and shapes."""

    shape: Shape
    #: Each box, with its index in the local tensor. None stands for all of that.
    cuts: Sequence[tuple[Box, tuple | None]]
    is_spread: bool


# By the id of a mesh, while that lives. A model repeats a few layouts, and asking torch is slow.
_shares: dict[int, dict[Hashable, _Share]] = {}


def is_dtensor(value: object) -> bool:
    cls: type = type(value)
    return _is_dtensor_class(cls)


@lru_cache(maxsize=256)
def _is_dtensor_class(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def shard_of(tensor: object) -> torch.Tensor:
    """This rank's local tensor, which may be of a subclass."""
    return _inside(tensor)[0]


def _inside(tensor: Any) -> tuple[torch.Tensor, Any]:
    """The local tensor, and the `DTensorSpec`."""
    try:
        local, spec = tensor._local_tensor, tensor._spec
    except AttributeError as error:
        raise unknown_internals("DTensor", error) from error
    return local.wait() if type(local) is not torch.Tensor and is_pending(local) else local, spec


def is_partial(value: Any) -> bool:
    return is_dtensor(value) and any(one.is_partial() for one in value.placements)


def reduction(tensor: Any) -> Callable[[Mapping[Any, float]], float]:
    """What makes a partial scalar's value of each rank's term. A KeyError says that it cannot."""
    partial = [one for one in tensor.placements if one.is_partial()]
    place = zip(tensor.placements, tensor.device_mesh.get_coordinate())
    ranks = np.array(tensor.device_mesh.mesh.tolist())
    ranks = ranks[tuple(slice(None) if one.is_partial() else at for one, at in place)]

    def reduce(terms: Mapping[Any, float]) -> float:
        values = np.reshape([terms[rank] for rank in ranks.flat], ranks.shape)
        for one in partial:
            if (order := getattr(one, "norm_type", None)) is None:
                values = _REDUCTIONS[one.reduce_op](values, axis=0)
            else:  # as `clip_grad_norm_` returns it
                values = np.linalg.norm(values, float(order), axis=0)
        return float(values)

    return reduce


def around(shard: torch.Tensor, like: Any) -> torch.Tensor:
    """A DTensor that is sharded as `like`. Unlike `from_local`, this asks nothing of the shard."""
    with internals_of("DTensor"):
        facts = like._spec.tensor_meta._replace(dtype=shard.dtype)
        return type(like)(shard, replace(like._spec, tensor_meta=facts), requires_grad=False)


def describe(tensor: Any, name: str, packed: Callable[[torch.Tensor, str], Local | None]) -> Local:
    """`packed` describes a local tensor that has to be taken by its inner tensors."""
    local, spec = _inside(tensor)
    shape, cuts, is_spread = _share(tensor, spec, local.shape, name)
    if type(local) is not torch.Tensor and len(cuts) < 2 and (shard := packed(local, name)):
        empty = Local(shape, tensor.dtype, (), is_spread)
        return shard.placed(shape, cuts[0][0].offsets, is_spread) if cuts else empty
    local = dense(local, name)
    parts = [Part(box, local if index is None else local[index]) for box, index in cuts]
    return Local(shape, tensor.dtype, tuple(parts), is_spread)


def _share(tensor: Any, spec: Any, local_shape: torch.Size, name: str) -> _Share:
    mesh, placements = tensor.device_mesh, tensor.placements
    if (known := _shares.get(id(mesh))) is None:
        known = _shares[id(mesh)] = {}
        weakref.finalize(mesh, _shares.pop, id(mesh), None)
    order = getattr(spec, "shard_order", None)
    # With the classes, since a strided shard may be equal to a plain one.
    key = tensor.shape, local_shape, order, *placements, *map(type, placements)
    if (share := known.get(key)) is None:
        with internals_of("DTensor"):
            shape, cuts = cuts_of(spec, tuple(local_shape), name)
        copies = prod(mesh.size(axis) for axis, one in enumerate(placements) if one.is_replicate())
        share = known[key] = _Share(
            shape,
            [(box, None if own.sizes == local_shape else own.slices()) for box, own in cuts],
            dist.is_initialized() and copies < dist.get_world_size(),
        )
    return share


def cuts_of(spec: Any, local_shape: Shape, name: str) -> tuple[Shape, Sequence[Cut]]:
    """The whole shape that a `DTensorSpec` describes, and this rank's boxes of it."""
    shape, kinds = tuple(spec.shape), [type(placement).__name__ for placement in spec.placements]
    if not all(kind in _KNOWN for kind in kinds):
        raise UnsupportedError(
            f"{name} has the placements {spec.placements}, so no rank holds its final values.",
            "Redistribute it to Shard or Replicate placements first.",
        )
    if spec.mesh.get_coordinate() is None:
        return shape, []
    splits = {
        axis: Split(
            placement.dim % len(shape),
            spec.mesh.size(axis),
            # Not the coordinate: in a mesh whose ranks are out of order, FSDP and every collective
            # place the shards by the rank in the group.
            spec.mesh.get_local_rank(axis),
            int(placement.split_factor) if kind == "_StridedShard" else 1,
        )
        for axis, (placement, kind) in enumerate(zip(spec.placements, kinds))
        if kind != "Replicate"
    }
    # A strided shard states the order of the splits already; `shard_order` then repeats it.
    stated = () if "_StridedShard" in kinds else getattr(spec, "shard_order", None) or ()
    order = [axis for entry in stated for axis in entry.mesh_dims]
    cuts = local_cuts(shape, splits, local_shape, order)
    if cuts is None:
        raise UnsupportedError(
            f"{name} has the shape {shape} and the placements {spec.placements}, which do not give "
            f"this rank its local shape {local_shape}.",
            "Pass shape= and stride= to DTensor.from_local, or keep it a plain tensor and declare "
            "it with shards=.",
        )
    return shape, cuts
