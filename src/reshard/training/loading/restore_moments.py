"""Planning the load of optimizer state that is a wrapper subclass, as low-bit moments are."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch.optim import Optimizer

from reshard.core import torch_bridge
from reshard.core.lazy import LazyTensor
from reshard.core.subclasses import packed, schemes
from reshard.core.subclasses.packed import Packed
from reshard.training.layouts import subclass, tensors
from reshard.training.layouts.local import internals_of, kind_of
from reshard.training.live.models import Slot
from reshard.training.loading import restore_subclasses
from reshard.training.loading.plan import Plan
from reshard.translation import unpacking


class Moments:
    """For one optimizer. `is_torchs` says that its step is one of `torch.optim`'s."""

    def __init__(self, plan: Plan, stepper: Optimizer, is_torchs: bool) -> None:
        self._plan, self._stepper, self._is_torchs = plan, stepper, is_torchs
        self._is_low_bit = any(
            schemes.is_torchaos(cls.__module__) and "_new_buffer" in vars(cls)
            for cls in type(stepper).__mro__
        )

    def restore(
        self, slot: Slot, key: Hashable, before: object, stored: LazyTensor, name: str, label: str
    ) -> torch.Tensor | None:
        """State that is shaped like its parameter. None if all that it involves is plain."""
        plan, parameter = self._plan, self._plan.planned(slot.tensor)
        if self._is_torchs and not tensors.is_packed(parameter):
            return None
        if (
            slot.member
            or stored.shape != slot.shape
            or len(boxes := slot.carve(parameter).boxes) != 1
        ):
            return None
        source, where = plan.copies.fitted(stored, boxes), f"{plan.where}: {label}"
        wanted = self._wanted(parameter, key, before)
        is_wanted = wanted is not None and tensors.is_packed(wanted)
        look = is_wanted or packed.is_small(stored)
        found = restore_subclasses.shards_in(source, boxes[0], where, look)
        shard, device = packed.first_in(found), plan.device_of(slot.tensor)
        if shard and wanted is None and subclass.are_one(shard.kind, kind_of(type(parameter))):
            wanted, is_wanted = tensors.empty_like(parameter, device), True
        is_all = all(isinstance(piece.block, Packed) for piece in found)
        if wanted is not None and is_wanted and (is_all or not self._is_low_bit):
            plan.fill(slot.carve(wanted), name, stored, label)
            return wanted
        if shard and wanted is None:
            made = restore_subclasses.fresh(plan, found, boxes[0], label, device)
            return tensors.sharded_like(parameter, made)
        if not (shard or is_wanted or tensors.is_packed(parameter)):
            return None
        dtype = parameter.dtype if self._is_torchs else torch_bridge.torch_dtype(stored.dtype)
        if shard and self._is_low_bit:
            # It quantises only a large shard of whole blocks. Its step works with these values.
            stored = unpacking.unpacked(LazyTensor(stored.shape, stored.dtype, found), where)
            stored, dtype = stored.astype("float32"), torch.float32
        if is_wanted:
            plan.findings.warnings.append(
                f"{plan.where}: some moments that {type(self._stepper).__name__} would quantise "
                "are stored as plain tensors. They stay plain, at full size."
            )
        made = tensors.sharded_like(
            parameter, torch.empty(boxes[0].sizes, dtype=dtype, device=device)
        )
        plan.fill(slot.carve(made), name, stored, label, common=not shard)
        return made

    def _wanted(self, parameter: torch.Tensor, key: Hashable, before: Any) -> torch.Tensor | None:
        """What the optimizer would keep there, if that is known."""
        is_there = torch.is_tensor(before) and before.shape == parameter.shape
        if is_there and not before.is_meta and tensors.is_packed(before):
            return before
        with torch.no_grad():
            if self._is_low_bit:
                with internals_of("torchao's optimizers"):
                    return self._stepper._new_buffer(parameter, key == "exp_avg")  # type: ignore[attr-defined]
            return torch.zeros_like(parameter) if self._is_torchs else None
