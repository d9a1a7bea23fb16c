"""New tensors for an optimizer's state, laid out as the optimizer will expect them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod

import torch

from reshard.core import torch_bridge, tree
from reshard.core.errors import UnsupportedError
from reshard.core.lazy import LazyTensor
from reshard.naming import lookup
from reshard.naming.names import inside
from reshard.training.layouts.dtensor import is_dtensor
from reshard.training.layouts.tensors import local_of
from reshard.training.live import layout_notes
from reshard.training.live.layout_notes import Note, Order
from reshard.training.loading.plan import Device, Plan


class Allocator:
    """For the tensors in `stored`, which is called `label` and belongs to `parameters`."""

    def __init__(
        self, plan: Plan, stored: object, label: str, parameters: Sequence[torch.Tensor]
    ) -> None:
        notes = stored.get(layout_notes.KEY) if isinstance(stored, Mapping) else None
        self._notes = tree.as_dict(tree.fetched(notes or {}))
        self._plan, self._label, self._parameters = plan, label, parameters

    def __call__(self, stored: LazyTensor, label: str, device: Device) -> torch.Tensor:
        """A tensor that the load will fill."""
        tensor = self.empty(stored, label, torch_bridge.torch_dtype(stored.dtype), device)
        self._plan.fill(local_of(tensor, label), label, stored, label, common=is_dtensor(tensor))
        return tensor

    def empty(
        self, stored: LazyTensor, label: str, dtype: torch.dtype, device: Device
    ) -> torch.Tensor:
        """Sharded like the parameters of its shape, or else as the notes say."""
        note, alike = self._note(label), self._alike(stored)
        order, options = self.own_order(stored, label), {"dtype": dtype, "device": device}
        layouts = {getattr(one, "placements", None) for one in alike}
        if len(layouts) == 1 and order is None and not (is_dtensor(alike[0]) and "shards" in note):
            options["device"] = self._plan.device_of(alike[0]) if is_dtensor(alike[0]) else device
            return torch.empty_like(self._plan.planned(alike[0]), **options)  # type: ignore[arg-type]
        sharded = [one for one in alike or self._parameters if is_dtensor(one)]
        shards = note.get("shards")
        if shards is None and sharded and len(layouts) == 1:
            shards = layout_notes.shards_of(sharded[0])
        is_theirs = alike or len(self._parameters) == 1
        if shards is None and sharded and is_theirs and prod(stored.shape) > 1:
            raise unshaped(label, self._plan.where)
        beside = sharded[0] if sharded and isinstance(shards, list) else None
        order = order or list(range(stored.ndim))
        return layout_notes.empty(stored.shape, order, shards, beside, **options)

    def own_order(self, stored: LazyTensor, label: str) -> Order | None:
        """Its order in memory, unless that was its parameter's."""
        usual, alike = list(range(stored.ndim)), self._alike(stored)
        if sorted(noted := self._note(label).get("order", ()), key=str) == sorted(usual, key=str):
            return list(noted) or None
        order = layout_notes.stored_order(stored, label)
        weight = lookup.read(self._plan.stored_as.get(id(alike[0]))) if alike else None
        if isinstance(weight, LazyTensor) and weight.shape == stored.shape:
            usual = layout_notes.stored_order(weight, label)
        return None if alike and order == usual else order

    def _note(self, label: str) -> Note:
        return tree.as_dict(self._notes.get(inside(label, self._label), {}))

    def _alike(self, stored: LazyTensor) -> list[torch.Tensor]:
        planned = ((one, self._plan.planned(one)) for one in self._parameters)
        return [one for one, new in planned if stored.shape and new.size() == stored.shape]


def unshaped(label: str, where: str) -> UnsupportedError:
    return UnsupportedError(
        f"the state {label} is not shaped like its parameter, so nothing says how to shard it.",
        "Load it into an unsharded model, or load the weights alone.",
        where,
    )
