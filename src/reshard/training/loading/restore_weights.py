"""Planning the load of a model, once its names have been found in the checkpoint."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from reshard.core import collector, dtypes, tree
from reshard.core.errors import MismatchError, count, listing
from reshard.core.lazy import LazyTensor
from reshard.naming import lookup, names
from reshard.naming.matching import Leaf, Match
from reshard.naming.names import inside, is_within, join
from reshard.training.layouts import fsdp2
from reshard.training.layouts.local import whole
from reshard.training.layouts.tensors import forgetting, is_packed, is_view_of
from reshard.training.live import bitsandbytes, transformers_models
from reshard.training.live.entries import Weights
from reshard.training.live.hooks import Hooked, is_equal
from reshard.training.live.models import Model, Slot
from reshard.training.loading.plan import Plan, Stage
from reshard.training.loading.restore_values import Rebuilder

# BatchNorm accepts files from before it had this buffer, as published weights often are.
_OPTIONAL = "num_batches_tracked"


def restore(
    plan: Plan, weights: Weights, entry: str, match: Match, ties: dict[str, Hashable]
) -> None:
    """`ties` has the names of all ranks. Names with the same value are one tensor."""
    by_tie = {ties[name]: leaf for name, leaf in match.pairs.items()}
    leaves = {name: by_tie[tie] for name, tie in ties.items() if tie in by_tie} | match.pairs
    tensors = {name: one.tensor for name, one in weights.slots()}
    views = match.views(tensors, is_view_of)
    leaves = {name: leaf for name, leaf in leaves.items() if name not in views}
    # On the meta device, each tensor gets memory of its own.
    spared = match.spared | {name for name in views if not tensors[name].is_meta}
    missing = plan.findings.missing.setdefault(entry, [])
    plan.findings.unexpected[entry] = list(match.rest)
    for model in weights.models:
        for name, slot in model.direct.items():
            if leaf := leaves.get(name):
                with plan.collecting():
                    buffer = not slot.is_parameter if weights.mapping is None else None
                    value = plan.copies.weight(leaf.value, leaf.stored, buffer)
                    plan.fill_slot(slot, join(entry, name), value, leaf.stored)
            elif name not in spared and not _is_optional(model, name, slot):
                missing.append(name)
    for name, holder in weights.items():
        if isinstance(holder, Slot) or any(is_within(name, one.prefix) for one in weights.hooked):
            continue
        if leaf := match.pairs.get(name):
            _extra_state(plan, holder, weights.mapping, name, leaf)
        elif name not in spared:
            missing.append(name)
    offers = [_Offer(plan, hooked, entry, match, leaves) for hooked in weights.hooked]
    for offer in offers:
        with plan.collecting():
            offer.restore(spared)
    if offers and ties and not match.pairs:
        plan.checks.append(partial(_require_taken, plan, offers, entry))
    for model in weights.models:
        plan.checks.append(partial(_check_meta, plan, model, entry, missing))
        if plan.sets_attributes and model.root is not None:
            plan.then(Stage.ADOPT, partial(fsdp2.adopt_new_storage, model.root))
    if weights.holder:
        plan.then(Stage.MODEL, weights.holder.announce)


def _is_optional(model: Model, name: str, slot: Slot) -> bool:
    owner, _, key = name.rpartition(".")
    is_norm = hasattr(model.modules.get(owner), "track_running_stats")
    return key == _OPTIONAL and is_norm and not slot.tensor.is_meta


def _extra_state(plan: Plan, holder: object, mapping: Any, name: str, leaf: Leaf) -> None:
    with plan.collecting():
        like, put = (
            (holder.get_extra_state(), holder.set_extra_state)
            if isinstance(holder, nn.Module)
            else (holder, partial(mapping.__setitem__, name))
        )
        built = Rebuilder(plan)(leaf.value, leaf.stored, like, (name,))
        plan.then(Stage.MODEL, collector.end_pause)
        plan.then(Stage.MODEL, partial(put, built))


def _check_meta(plan: Plan, model: Model, entry: str, missing: Collection[str]) -> None:
    """Memory that nothing fills would hold junk, so such tensors stay on the meta device."""
    tensors = {n: s.tensor for n, s in model.slots.items() if not s.offloaded} | model.transient
    if plan.device is None or not any(tensor.is_meta for tensor in tensors.values()):
        return
    if model.root is not None:
        plan.then(Stage.ADOPT, partial(fsdp2.adopt_new_storage, model.root))
    unfilled = {n: t for n, t in tensors.items() if plan.planned(t).is_meta and n not in missing}
    for name, value in transformers_models.computed(model, unfilled).items():
        slot = model.slots.get(name) or Slot(name, tensors[name])
        for box, view in slot.carve(plan.memory_for(slot.tensor)).parts:
            view.detach().copy_(value[box.slices()])
    empty = [name for name, tensor in unfilled.items() if plan.planned(tensor).is_meta]
    if empty and plan.strict:
        raise MismatchError(
            f"no checkpoint holds {count(len(empty), 'tensor')} that "
            f"{repr(entry) if entry else 'the model'} has on the meta device: {listing(empty)}.",
            "Create these buffers on a real device before loading, or pass strict=False and set "
            "them afterwards.",
            plan.where,
        )
    plan.findings.missing[entry] += empty


def _require_taken(plan: Plan, offers: list[_Offer], entry: str) -> None:
    if not any(offer.is_taken for offer in offers):
        own = [join(offer.hooked.prefix, name) for offer in offers for name in offer.hooked.saved]
        raise MismatchError(
            f"nothing in the checkpoint matches {repr(entry) if entry else 'the model'}, and its "
            f"load hooks took none of the stored names. It needs names such as {listing(own[:3])}.",
            "Check that this is the right model, or pass at= or rename=.",
            plan.where,
        )


class _Offer:
    """What a module with hooks is given: copies of its own names and of spare ones under it."""

    def __init__(
        self, plan: Plan, hooked: Hooked, entry: str, match: Match, leaves: Mapping[str, Leaf]
    ) -> None:
        self._plan, self.hooked, self._entry, prefix = plan, hooked, entry, hooked.prefix
        plain = {names.plain(name): name for name in match.rest}
        #: Names that only the hooks may know, each with its spelling in the report.
        self._spare = {inside(n, prefix): full for n, full in plain.items() if is_within(n, prefix)}
        self._leaves = {name: match.rest[full] for name, full in self._spare.items()}
        self._leaves |= {n: leaf for n in hooked.saved if (leaf := leaves.get(join(prefix, n)))}
        self._versions = {
            inside(name, prefix): facts
            for name, facts in match.versions.items()
            if is_within(name, prefix)
        }
        self.is_taken = False
        #: Tensor subclasses that are filled in place, as their `copy_` may quantise.
        self._filled: dict[str, torch.Tensor] = {}

    def restore(self, spared: Collection[str]) -> None:
        own = {join(self.hooked.prefix, name) for name in self.hooked.saved}
        if own and not self._leaves and all(name in spared for name in own):
            return
        slots = self.hooked.slots.values()
        for slot in slots if self._leaves else ():
            slot.require_values()
        is_current = self._leaves.keys() == self.hooked.saved.keys() and all(
            getattr(lookup.read(self._leaves[name].value), "shape", "none") == slot.shape
            for name, slot in self.hooked.saved.items()
            if isinstance(slot, Slot)
        )
        # With no stored versions, names that are not today's must be left to the hooks' migrations.
        versions = (self.hooked.metadata if is_current else {}) | self._versions
        self.hooked = replace(self.hooked, metadata=versions)
        if is_current and not any(slot.tensor.is_meta for slot in slots):
            self._as_saved()
        else:
            self._after_a_trial(spared)

    def _as_saved(self) -> None:
        """The hooks get what they would save themselves, in shards where those are DTensors."""
        as_whole = any(slot.member or slot.declared for slot in self.hooked.slots.values())
        fixed = self.hooked.fixed()
        values = self._copies(as_whole, early=fixed)
        self._plan.checks.append(partial(self._compare, values, fixed))
        self._note_taken(self._leaves)
        self._plan.then(Stage.MODEL, partial(self._load, values, as_whole))

    def _after_a_trial(self, spared: Collection[str]) -> None:
        """Only running the hooks shows what they make of other names, and what they write."""
        values = self._copies(as_whole=True, early=self._leaves)
        self._plan.checks.append(partial(self._compare, values, self.hooked.fixed()))
        self._plan.checks.append(partial(self._try, values, spared))
        self._plan.then(Stage.MODEL, partial(self._load, values, True))

    def _compare(self, values: dict[str, object], fixed: dict[str, object]) -> None:
        self._refuse([n for n in fixed if n in values and not is_equal(fixed[n], values[n])])

    def _load(self, values: dict[str, object], as_whole: bool) -> None:
        self._refuse(self.hooked.load(values | self._filled, as_whole))

    def _refuse(self, lost: list[str]) -> None:
        if lost:
            names = listing(join(self._entry, self.hooked.prefix, name) for name in lost)
            raise MismatchError(
                f"a state-dict hook saves {names}, and no load hook takes that back, so the "
                "target's values differ from the stored ones.",
                "Give the module a load hook that restores or discards it, or rename it to None "
                "with rename=.",
                self._plan.where,
            )

    def _copies(self, as_whole: bool, early: Collection[str]) -> dict[str, object]:
        """The names in `early` are read before the checks."""
        plan, values = self._plan, {}
        made: dict[Hashable, torch.Tensor] = {}
        scales = bitsandbytes.scales_in(self._leaves, self.hooked.slots)
        uncast = {name for found in scales.values() for name in found}
        for name, leaf in self._leaves.items():
            slot = self.hooked.saved.get(name)
            buffer = not slot.is_parameter if isinstance(slot, Slot) else None
            stored = lookup.read(plan.copies.weight(leaf.value, leaf.stored, buffer))
            if not (
                isinstance(slot, Slot)
                and isinstance(stored, LazyTensor)
                and stored.shape == slot.shape
                and name not in uncast
                and not (self._spare and dtypes.is_float8(stored.dtype))  # a hook may scale it
            ):
                like = torch.empty(0, device="cpu")  # so that a numpy weight comes as a tensor
                hint = like if isinstance(slot, Slot) or name in self._spare else None
                values[name] = Rebuilder(plan, early=name in early)(stored, leaf.stored, hint)
                continue
            live = join(self._entry, self.hooked.prefix, name)
            if name in scales:
                bitsandbytes.require_storage(live, slot, stored.dtype, plan.where)
            plan.afterwards(forgetting(slot.tensor))
            if is_packed(slot.tensor):
                plan.fill_slot(slot, live, stored, leaf.stored)
                self._filled[name] = slot.tensor
                values[name] = torch.zeros((), dtype=slot.tensor.dtype).expand(stored.shape)
                continue
            if slot.key not in made and as_whole:
                made[slot.key] = torch.empty(stored.shape, dtype=slot.tensor.dtype, device="cpu")
            elif slot.key not in made:
                made[slot.key] = torch.empty_like(slot.tensor)
            values[name] = copy = made[slot.key]
            target = whole(copy, name) if as_whole else slot.carve(copy)
            plan.fill(target, live, stored, leaf.stored, early=name in early)
        return values

    def _try(self, values: dict[str, object], spared: Collection[str]) -> None:
        plan, hooked = self._plan, self.hooked
        copies = tree.map_leaves(values, lambda v: v.clone() if isinstance(v, torch.Tensor) else v)
        try:
            missing, unexpected, written = hooked.trial(copies)
        except Exception as error:
            module = join(self._entry, hooked.prefix)
            raise MismatchError(
                f"the module {module!r} refused the stored tensors: {error}".splitlines(),
                "Check that this is the right model.",
                plan.where,
            ) from error
        missing = [join(hooked.prefix, name) for name in missing]
        plan.findings.missing[self._entry] += [name for name in missing if name not in spared]
        self._note_taken(self._leaves.keys() - unexpected)
        self.is_taken |= bool(written)
        for name, shape in written.items():
            plan.memory_for(hooked.slots[name].tensor, shape)

    def _note_taken(self, taken: Collection[str]) -> None:
        known = {self._spare[name] for name in taken if name in self._spare}
        unexpected = self._plan.findings.unexpected
        unexpected[self._entry] = [name for name in unexpected[self._entry] if name not in known]
        left = (lookup.read(leaf.value) for n, leaf in self._leaves.items() if n not in taken)
        self._plan.reached -= {value for value in left if isinstance(value, LazyTensor)}
        self.is_taken = bool(taken)
