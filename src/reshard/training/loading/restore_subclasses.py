"""Planning the load of wrapper subclasses: inner tensor by inner tensor, never by value."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from reshard.core import dtypes, lazy, torch_bridge, tree
from reshard.core.boxes import Box
from reshard.core.equality import same
from reshard.core.errors import MismatchError, UnsupportedError
from reshard.core.index import Index
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Piece
from reshard.core.revive import Reviver
from reshard.core.subclasses import packed, recutting, schemes
from reshard.core.subclasses.packed import Packed
from reshard.core.subclasses.recutting import Recut
from reshard.core.values import Opaque
from reshard.formats.safetensors import torchao
from reshard.naming.targets import Target
from reshard.training.layouts import subclass
from reshard.training.layouts.local import Device, kind_of
from reshard.training.layouts.subclass import Wrapper
from reshard.training.loading.trial_cuts import Trial
from reshard.training.transport import comparing

if TYPE_CHECKING:
    from reshard.training.loading.plan import Plan


def folded(index: Index, wanted: Target) -> Index:
    """With torchao's tensors in safetensors as one each, unless the target has them as stored."""
    if (root := torchao.folded_within(index.tree)) is index.tree:
        return index
    names = {name for model in wanted.models.values() for name in model.ties}
    gone = {path[-1] for path, _ in tree.tensors(index.tree)} - {
        p[-1] for p, _ in tree.tensors(root)
    }
    return replace(index, tree=root) if names.isdisjoint(gone) else index


def shards_in(stored: LazyTensor, box: Box, label: str, look: bool) -> list[Piece]:
    return packed.revealed(lazy.cover(stored, box, label), look)


def fill(plan: Plan, target: Wrapper, name: str, stored: LazyTensor, label: str) -> None:
    where, kind = f"{plan.where}: {label}", type(target.tensor).__name__
    if stored.shape != target.shape:
        plan.findings.misshapen.append(
            f"{name} is {target.shape} here, and stored as {stored.shape}"
        )
        return
    found = shards_in(stored, target.box, where, look=True)
    if (first := packed.first_in(found)) is None:
        raise MismatchError(
            f"{name} is of the class {kind}, and is stored as a plain tensor, which reshard does "
            "not quantise or convert.",
            "Load into the plain model, and convert that afterwards.",
            plan.where,
        )
    if not subclass.are_one(first.kind, own := kind_of(type(target.tensor))):
        raise _unlike(plan, name, first, f"is of the class {own}, and not {first.kind}")
    like = {key: one.shape for key, one in target.inner.items()}
    made = recutting.recut(found, target.box, where, like)
    replaced = _sized_by_values(target, made)
    _require_alike(plan, name, target, made.shard, replaced)
    changes = _context(plan, name, target, made) | dict(target.caches)
    context = {key: getattr(target.tensor, key) for key in target.context} | changes
    trial = Trial(type(target.tensor), made.shard, context, target.tensor.device)
    _require_cut(plan, made, trial, found, target.box, where)
    # Each box has inner tensors of its own, so the label says whose they are.
    whose = label if target.box.sizes == target.shape else f"{label}{target.box}"
    for key, one in target.inner.items():
        if key not in replaced:
            plan.fill(one, f"{name}.{key}", made.shard.inner[key], f"{whose}.{key}")
    for key in replaced:
        new = made.shard.inner.get(key)
        changes[key] = None if new is None else plan.fresh(new, f"{whose}.{key}", trial.device)
    plan.sets_attributes |= bool(changes)
    plan.afterwards(partial(_set, target.tensor, changes))


def _set(tensor: torch.Tensor, attributes: dict[str, object]) -> None:
    for key, value in attributes.items():
        setattr(tensor, key, value)
    torch.autograd.graph.increment_version(tensor)


def _sized_by_values(target: Wrapper, made: Recut) -> list[str]:
    """An unknown class's inner tensors that have grown, come or gone, as its outliers may."""
    shard, live = made.shard, target.inner
    if not made.is_stored or schemes.scheme_of(shard.kind):
        return []

    def is_replaced(key: str) -> bool:
        if key in target.caches or (key in live and live[key].is_spread):
            return False
        if key not in live or key not in shard.inner:
            return (shard if key in live else target).context.get(key, "") is None
        here, there = live[key], shard.inner[key]
        return here.shape != there.shape and torch_bridge.numpy_dtype(here.dtype) == there.dtype

    return list(filter(is_replaced, {**live, **shard.inner}))


def _require_alike(
    plan: Plan, name: str, target: Wrapper, shard: Packed, replaced: list[str]
) -> None:
    """A cast of codes or scales would be a quantisation of its own."""
    live = {
        key: f"{dtypes.name_of(torch_bridge.numpy_dtype(one.dtype))} {list(one.shape)}"
        for key, one in target.inner.items()
    }
    stored = {k: f"{dtypes.name_of(v.dtype)} {list(v.shape)}" for k, v in shard.inner.items()}
    for key in (key for key in live | stored if key not in (*target.caches, *replaced)):
        if (here := live.get(key, "absent")) != (there := stored.get(key, "absent")):
            how = (
                f"has a {key} that is {here} for the cut {target.box}, where the file's is {there}"
            )
            raise _unlike(plan, name, shard, how)


def _context(plan: Plan, name: str, target: Wrapper, made: Recut) -> dict[str, object]:
    """The numbers that the target has to take over, such as a scale. Settings have to be equal.

    In a shard that was cut anew, an integer may be a size of the old one.
    """
    shard, changes = made.shard, {}
    scheme, numbers = schemes.scheme_of(shard.kind), (int, float) if made.is_stored else (float,)
    for key, live in target.context.items():
        stored = shard.context.get(key, live)
        if same(stored, live) or (scheme and key in schemes.SIZES):
            continue
        if scheme or not _differ_in_numbers(live, stored, numbers):
            how = f"has {key}={live!r:.60}, where the file has {stored!r:.60}"
            raise _unlike(plan, name, shard, how)
        # It names no class that the target's own context does not.
        revive = Reviver(subclass.classes_in([target.lazy()]), strict=True)
        changes[key] = revive(stored, f"{plan.where}: {name}")
    return changes


def _differ_in_numbers(live: object, stored: object, numbers: tuple[type, ...]) -> bool:
    """Whether they differ in nothing else. None is a number that is yet to be measured."""
    leaves = (leaf for _, leaf in tree.leaves([live, stored]))
    if all(leaf is None or isinstance(leaf, numbers) for leaf in leaves) or same(live, stored):
        return True
    if isinstance(live, Opaque) and isinstance(stored, Opaque):
        free = ("state",) if live._called else ("state", "args")  # an enum is called with its value
        pairs = {slot: (getattr(live, slot), getattr(stored, slot)) for slot in Opaque.__slots__}
        return all(
            _differ_in_numbers(*pair, numbers) if slot in free else same(*pair)
            for slot, pair in pairs.items()
        )
    if not (tree.is_container(live) and tree.is_container(stored)):
        return False
    old, new = dict(tree.children(live)), dict(tree.children(stored))
    inside = (_differ_in_numbers(old[key], new[key], numbers) for key in old)
    return old.keys() == new.keys() and all(inside)


def _unlike(plan: Plan, name: str, shard: Packed, how: str) -> MismatchError:
    return MismatchError(
        f"{name} is stored as {shard.name}, and the target {how}.",
        f"Build the target with the settings that saved it. {packed.other_way(shard)}",
        plan.where,
    )


def _require_cut(
    plan: Plan, made: Recut, trial: Trial, found: list[Piece], box: Box, where: str
) -> None:
    """Check what `made` takes for granted."""
    if not all(trial.confirms(dim, axes) for dim, axes in made.assumed.items()):
        why = "neither its dequantize() nor its slicing shows that its inner tensors can be cut so"
        raise recutting.refusal(found, box, where, why)
    for key, tensors in made.equal:
        error = recutting.refusal(found, box, where, recutting.unequal(key))
        plan.readings.append(comparing.require_same(tensors, error, exact=True))


def fresh(
    plan: Plan, found: list[Piece], box: Box, label: str, device: Device, early: bool = False
) -> torch.Tensor:
    """A new tensor of the stored class, which will hold `box`. Its constructor is not called."""
    where = f"{plan.where}: {label}"
    made = recutting.recut(found, box, where)
    shard = made.shard
    if (cls := subclass.loaded_class(shard.kind)) is None:
        raise UnsupportedError(
            f"{label} is stored as {shard.kind}, and this program has no such class with a "
            "__tensor_flatten__.",
            f"Import it first. {packed.other_way(shard)}",
            plan.where,
        )
    if made.assumed and not (plan.is_from_live or cls in plan.allow.values()):
        raise UnsupportedError(
            f"{label} is stored as {shard.kind}, in other shards. To check the new cut, reshard "
            "has to run the code of that class, which the file has chosen.",
            f"If you trust the class, pass allow=[{cls.__name__}].",
            plan.where,
        )
    context = plan.revive(dict(shard.context), where)
    _require_cut(plan, made, Trial(cls, shard, context, device), found, box, where)
    inner = {k: plan.fresh(v, f"{label}.{k}", device, early) for k, v in shard.inner.items()}
    dtype = torch_bridge.torch_dtype(shard.dtype)
    return subclass.assembled(cls, shard.shape, dtype, device, context | inner)
