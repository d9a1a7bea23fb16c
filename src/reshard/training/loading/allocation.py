"""New tensors for an optimizer's state, laid out as the optimizer will expect them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import torch
from torch.nn.parameter import is_lazy

from reshard.core import torch_bridge, tree
from reshard.core.boxes import Shape
from reshard.core.errors import UnsupportedError
from reshard.core.lazy import LazyTensor
from reshard.core.subclasses import packed
from reshard.naming import lookup
from reshard.naming.names import inside
from reshard.training.layouts.dtensor import is_dtensor
from reshard.training.layouts.local import Device
from reshard.training.layouts.tensors import bare, local_of, sharded_like
from reshard.training.live import layout_notes
from reshard.training.live.layout_notes import Note, Order, shards_of
from reshard.training.loading import restore_subclasses
from reshard.training.loading.plan import Plan


@dataclass
class Allocator:
    """For the tensors in `stored`, which is called `label` and belongs to `parameters`."""

    plan: Plan
    stored: object
    label: str
    parameters: Sequence[torch.Tensor]

    def __call__(
        self, stored: LazyTensor, label: str, device: Device, is_plain: bool
    ) -> torch.Tensor:
        """A tensor that the load will fill."""
        if packed.shown_in(packed.opened(stored)):
            return self._of_subclass(stored, label, device)
        maker = replace(self, parameters=()) if is_plain and self._sharded is not None else self
        tensor = maker.empty(stored, label, torch_bridge.torch_dtype(stored.dtype), device)
        self.plan.fill(local_of(tensor, label), label, stored, label, common=is_dtensor(tensor))
        return tensor

    def _of_subclass(self, stored: LazyTensor, label: str, device: Device) -> torch.Tensor:
        """Sharded as a plain tensor in its place would be."""
        if self._sharded is None:
            return self.plan.fresh(stored, label, device)
        like = self._only(stored, label, self._by_shape.get(stored.shape, []), is_noted=False)
        if like is None or len(boxes := local_of(like, label).boxes) != 1:
            raise unshaped(label, self.plan.where)
        found = restore_subclasses.shards_in(stored, boxes[0], label, look=True)
        return sharded_like(
            like, restore_subclasses.fresh(self.plan, found, boxes[0], label, device)
        )

    def empty(
        self, stored: LazyTensor, label: str, dtype: torch.dtype, device: Device
    ) -> torch.Tensor:
        """Sharded as the notes say, or else like the parameters of its shape."""
        note, order = self._note(label), self.own_order(stored, label)
        alike = self._by_shape.get(stored.shape, [])
        shards = note.get("shards")
        like = next((one for one in alike if shards_of(one) == shards), None)
        if "shards" not in note or not (like is not None or self._suits(shards)):
            like = self._only(stored, label, alike, is_noted="shards" in note)
            shards = shards if like is None else shards_of(like)
        if like is not None and order is None:
            device = self.plan.device_of(like) if is_dtensor(like) else device
            return torch.empty_like(bare(self.plan.planned(like)), dtype=dtype, device=device)
        beside = self._sharded if isinstance(shards, list) else None
        order = order or list(range(stored.ndim))
        return layout_notes.empty(stored.shape, order, shards, beside, dtype=dtype, device=device)

    def own_order(self, stored: LazyTensor, label: str) -> Order | None:
        """Its order in memory, unless that was its parameter's."""
        usual, alike = list(range(stored.ndim)), self._by_shape.get(stored.shape)
        noted = self._note(label).get("order")
        if isinstance(noted, list) and sorted(noted, key=str) == sorted(usual, key=str):
            return noted
        order = layout_notes.stored_order(stored, label)
        weight = lookup.read(self.plan.stored_as.get(id(alike[0]))) if alike else None
        if isinstance(weight, LazyTensor) and weight.shape == stored.shape:
            usual = layout_notes.stored_order(weight, label)
        return None if alike and order == usual else order

    def _only(
        self, stored: LazyTensor, label: str, alike: list[torch.Tensor], is_noted: bool
    ) -> torch.Tensor | None:
        """A parameter of its shape, if all of those are sharded in one way."""
        if len({getattr(one, "placements", None) for one in alike}) == 1:
            return alike[0]
        is_theirs = alike or len(self.parameters) == 1
        if is_theirs and self._sharded is not None and prod(stored.shape) > 1 and not is_noted:
            raise unshaped(label, self.plan.where)
        return None

    def _suits(self, shards: object) -> bool:
        """Whether noted placements can be had here as they were."""
        mesh = getattr(self._sharded, "device_mesh", None)
        return shards is None or (
            isinstance(shards, list) and len(shards) == getattr(mesh, "ndim", 0)
        )

    def _note(self, label: str) -> Note:
        notes = self.stored.get(layout_notes.KEY, {}) if isinstance(self.stored, dict) else {}
        note = tree.as_dict(lookup.read(notes)).get(inside(label, self.label), {})
        return tree.as_dict(tree.fetched(note))

    @cached_property
    def _sharded(self) -> torch.Tensor | None:
        return next(filter(is_dtensor, self.parameters), None)

    @cached_property
    def _by_shape(self) -> dict[Shape, list[torch.Tensor]]:
        found: dict[Shape, list[torch.Tensor]] = {}
        for one in self.parameters:
            if not is_lazy(new := self.plan.planned(one)) and new.ndim:
                found.setdefault(tuple(new.size()), []).append(one)
        return found


def unshaped(label: str, where: str) -> UnsupportedError:
    return UnsupportedError(
        f"the state {label} is not shaped like its parameter, so reshard cannot tell how to shard "
        "it.",
        "Load it into an unsharded model, or load the weights alone.",
        where,
    )
