"""FSDP1: each rank holds a flat range of each parameter, or of its tensor-parallel box."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import nn

from reshard.core.boxes import Box, Shape, flat_range, intersect
from reshard.core.errors import UnsupportedError
from reshard.core.placements import Cut
from reshard.training.layouts import dtensor
from reshard.training.layouts.local import Local, Part, internals_of, is_a
from reshard.training.layouts.tensors import memory_of

#: The name under which a unit's flat parameter sits in the module that FSDP1 wraps.
FLAT_PARAMETER = "_flat_param"


@dataclass(frozen=True, eq=False)
class Original:
    """One original parameter of an FSDP1 unit."""

    #: What the optimizer sees: this rank's slice of the parameter, or of the unit's flat one.
    tensor: torch.Tensor
    is_flat: bool
    shape: Shape  # whole
    flattened: Shape  # the shape that FSDP1 was given, which tensor parallelism may have cut
    cuts: Sequence[Cut]  # where that lies in the whole
    held: range  # this rank's elements of it
    offset: int  # of those in `tensor`

    def carve(self, tensor: torch.Tensor, name: str) -> Local:
        """This parameter's part of `tensor`, which is laid out like `self.tensor`."""
        memory, at, parts = memory_of(tensor, name).view(-1), self.offset, []
        if not self.is_flat and memory.numel() != len(self.held):
            raise UnsupportedError(
                f"{name} has {memory.numel()} elements here, where FSDP gives this rank "
                f"{len(self.held)}.",
                "Do not replace the data of a parameter after wrapping it.",
            )
        for box in flat_range(self.flattened, self.held.start, self.held.stop):
            view = memory[at : at + box.volume].view(box.sizes)
            at += box.volume
            for cut in self.cuts:
                if common := intersect(box, cut.local):
                    moved = [a - b for a, b in zip(cut.box.offsets, cut.local.offsets)]
                    parts.append(Part(common.shifted(moved), view[common.slices(box)]))
        return Local(self.shape, tensor.dtype, tuple(parts), is_spread=True)


def is_unit(module: nn.Module) -> bool:
    return is_a(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def members(unit: Any, prefix: str) -> list[tuple[nn.Module, str, Original]]:
    """Each of a unit's parameters, with the module and attribute that it came from."""
    with internals_of("FullyShardedDataParallel"):
        if unit._handle is None:
            return []
        _reshard(unit._handle)
        return list(_members(unit._handle.flat_param, prefix))


def _reshard(handle: Any) -> None:
    """After a forward pass with no backward, a gathered copy would hide a write to the shards."""
    if handle._training_state.name == "SUMMON_FULL_PARAMS":
        raise UnsupportedError(
            "The model is inside FSDP.summon_full_params, where its shards are set aside.",
            "Make the call outside that block; reshard needs no gathering.",
        )
    if "_local_shard" in vars(handle.flat_param):  # set by the first forward pass
        handle.reshard(handle.uses_sharded_strategy)
        handle._prefetched = False


def _members(flat: Any, prefix: str) -> Iterator[tuple[nn.Module, str, Original]]:
    found = {}
    facts = flat._param_infos, flat._shapes, flat._shard_param_infos, flat._param_extensions
    for number, (info, shape, shard, spec) in enumerate(zip(*facts, strict=True)):
        whole = flattened = tuple(shape)
        cuts: Sequence[Cut] = [Cut(Box.whole(whole), Box.whole(whole))]
        if spec is not None:
            whole, cuts = dtensor.cuts_of(spec, flattened, prefix + flat._fqns[number])
        held, offset = range(0), 0
        if shard.in_shard:
            held = range(shard.intra_param_start_idx, shard.intra_param_end_idx + 1)
            offset = shard.offset_in_shard
            if len(held) != shard.numel_in_shard or held.stop > prod(flattened):
                raise ValueError("a shard's range and its length disagree")
        tensor, offset = (flat, offset) if flat._params is None else (flat._params[number], 0)
        member = Original(tensor, flat._params is None, whole, flattened, cuts, held, offset)
        found[info.module, info.param_name] = member
        yield info.module, info.param_name, member
    for info in flat._shared_param_infos:
        yield info.module, info.param_name, found[info.prim_module, info.prim_param_name]


def is_flattened(tensor: object) -> bool:
    """Whether a tensor is a unit's flat parameter, or a slice of one."""
    if not isinstance(tensor, torch.Tensor):
        return False
    marks = vars(tensor if tensor._base is None else tensor._base)
    return "_is_flat_param" in marks or "_fsdp_flattened" in marks
