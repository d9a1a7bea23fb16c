"""Planning the load of a model, once its names have been found in the checkpoint."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from reshard.core import tree
from reshard.core.errors import MismatchError, count, listing
from reshard.core.lazy import LazyTensor
from reshard.core.values import RankValues
from reshard.naming import lookup, names
from reshard.naming.matching import Leaf, Match
from reshard.naming.names import join
from reshard.training.layouts import fsdp2
from reshard.training.layouts.local import whole
from reshard.training.live.entries import Weights
from reshard.training.live.hooks import Hooked
from reshard.training.live.models import Model, Slot
from reshard.training.loading.plan import Plan, Stage
from reshard.training.loading.restore_values import Rebuilder

# BatchNorm accepts files from before it had this buffer, as published weights often are.
_OPTIONAL = "num_batches_tracked"


def restore(
    plan: Plan, weights: Weights, entry: str, match: Match, ties: dict[str, Hashable]
) -> None:
    """`ties` has the names of all ranks. Names with the same value are one tensor."""
    stored = {ties[name]: leaf for name, leaf in match.pairs.items()}
    missing = plan.findings.missing.setdefault(entry, [])
    plan.findings.unexpected[entry] = list(match.rest)
    for model in weights.models:
        for name, slot in model.direct.items():
            if leaf := match.pairs.get(name) or stored.get(ties[name]):
                with plan.collecting():
                    target = slot.carve(plan.memory_for(slot.tensor))
                    # In a bare state dict, nothing but its shape tells a weight from a buffer.
                    is_weight = weights.mapping is not None and len(slot.shape) > 1
                    value = leaf.value if is_weight else _one(plan, leaf, slot)
                    plan.fill(target, join(entry, name), value, leaf.stored)
            elif not _is_optional(model, name, slot):
                missing.append(name)
    for name, holder in weights.items():
        if isinstance(holder, Slot) or any(_is_under(name, one.prefix) for one in weights.hooked):
            continue
        if leaf := match.pairs.get(name):
            _extra_state(plan, holder, weights.mapping, name, leaf)
        else:
            missing.append(name)
    for hooked in weights.hooked:
        with plan.collecting():
            _through_hooks(plan, hooked, entry, match, {n: stored.get(t) for n, t in ties.items()})
    for model in weights.models:
        plan.checks.append(partial(_check_meta, plan, model, entry, missing))


def _is_optional(model: Model, name: str, slot: Slot) -> bool:
    owner, _, key = name.rpartition(".")
    is_norm = hasattr(model.modules.get(owner), "track_running_stats")
    return key == _OPTIONAL and is_norm and not slot.tensor.is_meta


def _is_under(name: str, prefix: str) -> bool:
    return not prefix or name.startswith(f"{prefix}.")


def _one(plan: Plan, leaf: Leaf, slot: Slot) -> Any:
    """Buffers such as BatchNorm's differ between the files of ranks. DDP keeps the first rank's."""
    if not isinstance(leaf.value, RankValues) or slot.is_parameter or slot.is_split:
        return leaf.value
    if {getattr(lookup.read(item), "shape", None) for item in leaf.value} != {slot.shape}:
        return leaf.value
    plan.findings.warnings.append(
        f"{plan.where}: the ranks saved different values for some buffers; rank 0's were loaded."
    )
    return leaf.value[0]


def _extra_state(plan: Plan, holder: Any, mapping: Any, name: str, leaf: Leaf) -> None:
    with plan.collecting():
        is_module = isinstance(holder, nn.Module)
        like = holder.get_extra_state() if is_module else holder
        built = Rebuilder(plan)(leaf.value, leaf.stored, like, (name,))
        put = holder.set_extra_state if is_module else partial(mapping.__setitem__, name)
        plan.then(Stage.MODEL, partial(put, built))


def _check_meta(plan: Plan, model: Model, entry: str, missing: Collection[str]) -> None:
    """Memory that nothing fills would hold junk, so such tensors stay on the meta device."""
    tensors = {name: slot.tensor for name, slot in model.slots.items()} | model.transient
    if plan.device is None or not any(tensor.is_meta for tensor in tensors.values()):
        return
    if model.root is not None:
        plan.then(Stage.ADOPT, partial(fsdp2.adopt_new_storage, model.root))
    empty = [n for n, t in tensors.items() if not plan.is_allocated(t) and n not in missing]
    if empty and plan.strict:
        raise MismatchError(
            f"no checkpoint holds {count(len(empty), 'tensor')} that "
            f"{repr(entry) if entry else 'the model'} has on the meta device: {listing(empty)}.",
            "Create these buffers on a real device before loading, or pass strict=False and set "
            "them afterwards.",
            plan.where,
        )
    plan.findings.missing[entry] += empty


def _through_hooks(
    plan: Plan, hooked: Hooked, entry: str, match: Match, stored: dict[str, Leaf | None]
) -> None:
    """Hooks get copies. If the names are not their own, a trial shows what they make of them."""
    known = {n: match.pairs.get(join(hooked.prefix, n)) for n in hooked.saved}
    leaves = {n: leaf or stored[join(hooked.prefix, n)] for n, leaf in known.items()}
    offered = {name: leaf for name, leaf in leaves.items() if leaf}
    spare = {
        names.plain(name)[len(join(hooked.prefix, "x")) - 1 :]: name
        for name in match.rest
        if _is_under(names.plain(name), hooked.prefix)
    }
    offered = {name: match.rest[full] for name, full in spare.items()} | offered
    slots = hooked.slots.values()
    is_exact = offered.keys() == hooked.saved.keys() and all(
        getattr(lookup.read(offered[name].value), "shape", None) == slot.shape
        for name, slot in hooked.saved.items()
        if isinstance(slot, Slot)
    )
    needs_trial = not is_exact or any(slot.tensor.is_meta for slot in slots)
    as_whole = needs_trial or any(slot.member or slot.declared for slot in slots)
    values = _staged(plan, hooked, entry, offered, as_whole, early=needs_trial)
    versions = {
        name[len(join(hooked.prefix, "x")) - 1 :]: facts
        for name, facts in match.versions.items()
        if _is_under(f"{name}.", hooked.prefix)
    }
    # With no stored versions, names that are not today's must be left to the hooks' migrations.
    hooked = replace(hooked, metadata=(hooked.metadata if is_exact else {}) | versions)
    if needs_trial:
        plan.checks.append(partial(_try, plan, hooked, entry, values, spare))
    else:
        plan.findings.unexpected[entry] = [
            n for n in plan.findings.unexpected[entry] if n not in spare.values()
        ]
    plan.then(Stage.MODEL, partial(hooked.load, values, as_whole))


def _staged(
    plan: Plan, hooked: Hooked, entry: str, offered: dict[str, Leaf], as_whole: bool, early: bool
) -> dict[str, Any]:
    values: dict[str, Any] = {}
    made: dict[Hashable, torch.Tensor] = {}
    for name, leaf in offered.items():
        slot = hooked.saved.get(name)
        stored = lookup.read(_one(plan, leaf, slot) if isinstance(slot, Slot) else leaf.value)
        if not (
            isinstance(slot, Slot) and isinstance(stored, LazyTensor) and stored.shape == slot.shape
        ):
            values[name] = Rebuilder(plan, early=early)(stored, leaf.stored)
            continue
        if slot.key not in made and as_whole:
            made[slot.key] = torch.empty(slot.shape, dtype=slot.tensor.dtype, device="cpu")
        elif slot.key not in made:
            made[slot.key] = torch.empty_like(slot.tensor)
        values[name] = made[slot.key]
        target = whole(values[name], name) if as_whole else slot.carve(values[name])
        plan.fill(target, join(entry, hooked.prefix, name), stored, leaf.stored, early=early)
    return values


def _try(
    plan: Plan, hooked: Hooked, entry: str, values: dict[str, Any], spare: dict[str, str]
) -> None:
    copies = tree.map_leaves(values, lambda v: v.clone() if isinstance(v, torch.Tensor) else v)
    try:
        missing, unexpected, written = hooked.trial(copies)
    except Exception as error:
        module = join(entry, hooked.prefix)
        raise MismatchError(
            f"the module {module!r} refused the stored tensors: {error}".splitlines(),
            "Check that this is the right model.",
            plan.where,
        ) from error
    taken = {full for name, full in spare.items() if name not in unexpected}
    found = plan.findings
    found.missing[entry] += [join(hooked.prefix, name) for name in missing]
    found.unexpected[entry] = [name for name in found.unexpected[entry] if name not in taken]
    for name in written:
        plan.memory_for(hooked.slots[name].tensor)
    if values and len(unexpected) == len(values) and not written and not hooked.prefix:
        raise MismatchError(
            "none of the model's names is there.",
            "Check that this is the right model, or pass at= or rename=.",
            plan.where,
        )
