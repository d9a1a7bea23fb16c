"""DTensor: FSDP2, HSDP, tensor parallelism and their combinations."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.distributed as dist

from reshard.core.boxes import Shape
from reshard.core.errors import UnsupportedError
from reshard.core.placements import Cut, Split, local_cuts
from reshard.training.layouts.local import Local, Part, dense, internals_of, is_a

_KNOWN = ("Shard", "_StridedShard", "Replicate")


def is_dtensor(value: object) -> bool:
    return is_a(value, "torch.distributed.tensor", "DTensor")


def local_tensor(tensor: Any, name: str) -> torch.Tensor:
    with internals_of("DTensor"):
        local = tensor._local_tensor
    if is_a(local, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        local = local.wait()
    return dense(local, name)


def describe(tensor: Any, name: str) -> Local:
    local = local_tensor(tensor, name)
    with internals_of("DTensor"):
        shape, cuts = cuts_of(tensor._spec, tuple(local.shape), name)
    parts = [
        Part(cut.box, local if cut.local.sizes == local.shape else local[cut.local.slices()])
        for cut in cuts
    ]
    mesh = tensor.device_mesh
    copies = prod(mesh.size(axis) for axis, p in enumerate(tensor.placements) if p.is_replicate())
    is_spread = dist.is_initialized() and copies < dist.get_world_size()
    return Local(shape, tensor.dtype, tuple(parts), is_spread)


def cuts_of(spec: Any, local_shape: Shape, name: str) -> tuple[Shape, Sequence[Cut]]:
    """The whole shape that a `DTensorSpec` describes, and this rank's boxes of it."""
    shape, kinds = tuple(spec.shape), [type(placement).__name__ for placement in spec.placements]
    if not all(kind in _KNOWN for kind in kinds):
        raise UnsupportedError(
            f"{name} has the placements {spec.placements}, so no rank holds its values as they "
            "are.",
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
