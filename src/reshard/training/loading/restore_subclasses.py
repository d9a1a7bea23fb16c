"""Planning the load of wrapper subclasses: inner tensor by inner tensor, never by value."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from reshard.core import dtypes, lazy, torch_bridge, tree
from reshard.core.boxes import Box, split
from reshard.core.equality import same
from reshard.core.errors import MismatchError, ReshardError, UnsupportedError
from reshard.core.index import Index
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Piece, Read
from reshard.core.subclasses import packed, recutting, schemes
from reshard.core.subclasses.packed import Packed
from reshard.core.subclasses.recutting import Recut
from reshard.formats.safetensors import torchao
from reshard.naming.targets import Target
from reshard.training.layouts import subclass
from reshard.training.layouts.local import kind_of
from reshard.training.layouts.subclass import Wrapper

if TYPE_CHECKING:
    from reshard.training.loading.plan import Device, Plan

_CHECK_ELEMENTS = 1 << 20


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
    if not subclass.are_one(first.kind, kind_of(type(target.tensor))):
        raise _unlike(plan, name, first, f"is of the class {kind}")
    like = {key: one.shape for key, one in target.inner.items()}
    made = recutting.recut(found, target.box, where, like)
    _require_alike(plan, name, target, made.shard)
    changes = _context(plan, name, target, made) | dict(target.caches)
    tables = [(key, [made.shard.inner[key], target.inner[key].lazy()]) for key in made.tables]
    _require_equal(plan, [*made.equal, *tables], found, target.box, where)
    for key, one in target.inner.items():
        # Each box has inner tensors of its own, so the label says whose they are.
        own = f"{label}.{key}" if target.box.sizes == target.shape else f"{label}{target.box}.{key}"
        plan.fill(one, f"{name}.{key}", made.shard.inner[key], own)
    plan.afterwards(partial(_set, target.tensor, changes))


def _set(tensor: torch.Tensor, attributes: dict[str, object]) -> None:
    for key, value in attributes.items():
        setattr(tensor, key, value)
    torch.autograd.graph.increment_version(tensor)


def _require_alike(plan: Plan, name: str, target: Wrapper, shard: Packed) -> None:
    """A cast of codes or scales would be a quantisation of its own."""
    live = {
        key: f"{dtypes.name_of(torch_bridge.numpy_dtype(one.dtype))} {list(one.shape)}"
        for key, one in target.inner.items()
    }
    stored = {k: f"{dtypes.name_of(v.dtype)} {list(v.shape)}" for k, v in shard.inner.items()}
    for key in (key for key in live | stored if key not in target.caches):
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
        old, new = dict(tree.leaves(live)), dict(tree.leaves(stored))
        differing = (one[at] for at in old for one in (old, new) if not same(old[at], new[at]))
        if scheme or old.keys() != new.keys() or any(type(v) not in numbers for v in differing):
            how = f"has {key}={live!r:.60}, where the file has {stored!r:.60}"
            raise _unlike(plan, name, shard, how)
        changes[key] = plan.revive(stored, f"{plan.where}: {name}")
    return changes


def _unlike(plan: Plan, name: str, shard: Packed, how: str) -> MismatchError:
    return MismatchError(
        f"{name} is stored as {shard.name}, and the target {how}.",
        f"Build the target with the settings that saved it. {packed.other_way(shard)}",
        plan.where,
    )


def _require_equal(
    plan: Plan,
    equal: Sequence[tuple[str, list[LazyTensor]]],
    found: list[Piece],
    box: Box,
    where: str,
) -> None:
    for key, tensors in equal:
        error = recutting.refusal(found, box, where, recutting.unequal(key))
        plan.readings.append(_compared(tensors, where, error))


def _compared(tensors: list[LazyTensor], label: str, error: ReshardError) -> Iterator[list[Read]]:
    for box in split(Box.whole(tensors[0].shape), _CHECK_ELEMENTS // len(tensors)):
        arrays = [np.empty(box.sizes, one.dtype) for one in tensors]
        pairs = zip(tensors, arrays)
        yield [r for one, out in pairs for r in lazy.reads(lazy.cover(one, box), box, out, label)]
        if len({array.tobytes() for array in arrays}) > 1:
            raise error


def fresh(
    plan: Plan, found: list[Piece], box: Box, label: str, device: Device, early: bool = False
) -> torch.Tensor:
    """A new tensor of the stored class, which will hold `box`. None of the class's code runs."""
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
    _require_equal(plan, made.equal, found, box, where)
    inner = {k: plan.fresh(v, f"{label}.{k}", device, early) for k, v in shard.inner.items()}
    attributes = plan.revive(dict(shard.context), where) | inner
    dtype = torch_bridge.torch_dtype(shard.dtype)
    return subclass.assembled(cls, shard.shape, dtype, device, attributes)
