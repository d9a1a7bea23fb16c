"""What one rank's pickled `ShardedTensor` or `DTensor` says about the whole tensor."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from reshard.core import dtypes, lazy, tree
from reshard.core.boxes import Shape, row_major
from reshard.core.errors import damaged, parsing
from reshard.core.lazy import LazyTensor
from reshard.core.placements import Split, local_cuts
from reshard.core.values import Opaque, class_name, fields
from reshard.formats.codecs.subclass_records import DISTRIBUTED


@dataclass(frozen=True, eq=False)
class Share:
    """One rank's share of a sharded tensor."""

    shape: Shape  # of the whole
    dtype: np.dtype
    rank: int | None
    world: int  # the fewest ranks that the job can have had
    #: Which of the tensor's `slots` shares this is. Ranks with the same slot hold the same boxes.
    slot: Hashable = None
    slots: int = 1
    parts: tuple[tuple[Shape, LazyTensor], ...] = ()  # each at its offsets
    #: The number of ranks that are declared to hold this very tensor between them.
    peers: int = 1
    #: Whether it lies as FSDP alone leaves it, with no tensor parallelism inside.
    by_rows: bool = True
    fault: tuple[str, str] | None = None  # why its values cannot be read, and the remedy


class Mesh(NamedTuple):
    shape: Shape
    coordinate: Shape | None  # None on a rank that is not in the mesh
    rank: int | None
    world: int
    in_order: bool  # whether the ranks rise along every axis, as init_device_mesh leaves them

    @staticmethod
    def of(grid: np.ndarray, rank: int) -> Mesh:
        found = [tuple(at) for at in np.argwhere(grid == rank).tolist()]
        return Mesh(grid.shape, next(iter(found), None), rank, int(grid.max()) + 1, _rises(grid))


def is_sharded(value: object) -> bool:
    return isinstance(value, Opaque) and class_name(value) in DISTRIBUTED and value.args is not None


def interpret(root: object, where: object) -> object:
    """One file's tree, with a `Share` in the place of each sharded tensor."""
    meshes: dict[int, Mesh] = {}

    def leaf(value: Any) -> Any:
        if not is_sharded(value):
            return value
        with parsing(where, str(class_name(value))):
            dtype = dtypes.parse(value.args[1].name)
            shape = lazy.checked_shape(value.args[2], dtype, where)
            if class_name(value) == "ShardedTensor":
                return _sharded_tensor(value, shape, dtype, where)
            return _dtensor(value, shape, dtype, meshes, where)

    return tree.map_leaves(root, leaf)


def locals_in(root: object) -> Iterator[Share]:
    return (leaf for _, leaf in tree.leaves(root) if isinstance(leaf, Share))


def _sharded_tensor(record: Opaque, shape: Shape, dtype: np.dtype, where: object) -> Share:
    shards, _, group = record.state[:3]
    share = Share(
        shape,
        dtype,
        int(group.global_rank),
        int(group.global_world_size),
        slot=int(group.local_rank),
        slots=int(group.local_world_size),
        peers=int(group.local_world_size),
    )
    parts = []
    for shard in shards:
        if not isinstance(shard.tensor, LazyTensor):
            return _wrapped(share, shard.tensor)
        if shard.tensor.shape != tuple(shard.metadata.shard_sizes):
            raise damaged(where, f"a shard's data, {shard.tensor!r}, is not of its stated size")
        parts.append((tuple(map(int, shard.metadata.shard_offsets)), shard.tensor))
    return replace(share, parts=tuple(parts), by_rows=not any(any(at[1:]) for at, _ in parts))


def _dtensor(
    record: Opaque, shape: Shape, dtype: np.dtype, meshes: dict[int, Mesh], where: object
) -> Share:
    saved = fields(record)
    spec, held = fields(saved["_spec"]), saved["_local_tensor"]
    if id(spec["mesh"]) not in meshes:
        meshes[id(spec["mesh"])] = _mesh(spec["mesh"])
    placements = [(str(class_name(one)), fields(one)) for one in spec["placements"]]
    return placed(held, shape, dtype, meshes[id(spec["mesh"])], placements, _order(spec))


def placed(
    held: object,
    shape: Shape,
    dtype: np.dtype,
    mesh: Mesh,
    placements: Sequence[tuple[str, Mapping[str, Any]]],
    order: Sequence[int] = (),
) -> Share:
    """The share of a `DTensor` that is `held`. A placement is its class's name and its fields."""
    share = partial(Share, shape, dtype, mesh.rank, mesh.world, peers=prod(mesh.shape))
    if mesh.coordinate is None:
        return share()
    splits = {}
    for along, (kind, own) in enumerate(placements):
        if kind.lstrip("_") in ("Shard", "StridedShard"):
            dim, factor = range(len(shape))[own["dim"]], int(own.get("split_factor", 1))
            splits[along] = Split(dim, mesh.shape[along], mesh.coordinate[along], factor)
        elif kind != "Replicate":
            cause = (
                f"it has the placement {kind}, so each rank holds unreduced values and not a shard."
            )
            return share(fault=(cause, "Redistribute it to Shard or Replicate before saving."))
    if splits and not mesh.in_order:
        return share(
            fault=(
                "the ranks of its device mesh are out of order, and torch then places shards "
                "either by the mesh or by the process group.",
                "Load it with the job that saved it, and save it again with reshard.save.",
            ),
        )
    real = [split for split in splits.values() if split.parts > 1]
    share = partial(
        share,
        slot=tuple([split.position for split in real]),
        slots=prod([split.parts for split in real]),
        by_rows=not real or (len(real) == 1 and real[0].dim == 0),
    )
    if not isinstance(held, LazyTensor):
        return _wrapped(share(), held)
    if held.nbytes == 0:
        return share()
    strided = any(split.factor > 1 for split in splits.values())  # which states the order itself
    cuts = local_cuts(shape, splits, held.shape, () if strided else order)
    if cuts is None:
        return share(
            fault=(
                f"rank {mesh.rank} holds {held!r}, which is not the shard that its placements give "
                f"for a tensor of shape {shape}.",
                "Give DTensor.from_local the true shape, and split as torch.chunk does.",
            ),
        )
    parts = [held if own.sizes == held.shape else held[own.slices()] for _, own in cuts]
    return share(parts=tuple(zip([cut.box.offsets for cut in cuts], parts)))


def _wrapped(share: Share, held: object) -> Share:
    return replace(
        share,
        fault=(
            f"its shards are {class_name(held)} objects, and not plain tensors.",
            "Turn them into plain tensors before saving.",
        ),
    )


def _order(spec: dict) -> list[int]:
    """The mesh dimensions in the order in which they split, where the release records that."""
    return [along for entry in spec.get("shard_order") or () for along in entry.args[1]]


def _mesh(record: Opaque) -> Mesh:
    own = fields(record)
    root = fields(own.get("_root_mesh") or own.get("_parent_mesh") or record)
    if "mesh" in root:
        ranks = root.get("_flatten_mesh_list") or root["mesh"].numpy().ravel().tolist()
    else:
        ranks = root.get("_flatten_rank_map") or root["_rank_map"].numpy().tolist()
    shape, coordinate = _grid(own)
    root_shape, root_coordinate = _grid(root)
    rank = own.get("_rank")
    if rank is None and root_coordinate is not None and len(ranks) == prod(root_shape):
        rank = ranks[sum(at * step for at, step in zip(root_coordinate, row_major(root_shape)))]
    grid = np.reshape(ranks, root_shape if len(ranks) == prod(root_shape) else -1)
    return Mesh(shape, coordinate, rank and int(rank), int(max(ranks)) + 1, _rises(grid))


def _rises(grid: np.ndarray) -> bool:
    return all((np.diff(grid, axis=axis) > 0).all() for axis in range(grid.ndim))


def _grid(mesh: dict) -> tuple[Shape, Shape | None]:
    """A mesh's shape, in any of the three forms that torch has had, and this rank's coordinate."""
    if "mesh" in mesh:
        sizes = mesh["mesh"].shape
    else:
        layout = fields(mesh["_layout"])
        sizes = [axis.shape for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    shape = tuple(prod(int(factor) for _, factor in tree.leaves(size)) for size in sizes)
    coordinate = mesh["_coordinate_on_dim"]
    return shape, None if coordinate is None else tuple(map(int, coordinate))
