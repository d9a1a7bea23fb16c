"""Planning the load of plain values and tensors, and building any stored value anew."""

from __future__ import annotations

import copy
from collections.abc import Callable, MutableMapping, MutableSequence

import torch

from reshard.core import dtypes, torch_bridge, tree
from reshard.core.arrays import Array
from reshard.core.errors import UnsupportedError
from reshard.core.lazy import LazyTensor
from reshard.core.revive import Reviver, allowed_classes
from reshard.core.tree import Path, dotted
from reshard.core.values import Opaque, RankValues
from reshard.naming import lookup, names, optimizers
from reshard.naming.live_averages import FRESH
from reshard.naming.lookup import Found
from reshard.naming.names import join
from reshard.training.layouts.local import Device
from reshard.training.live import generators, objects
from reshard.training.live.entries import Entries
from reshard.training.live.models import Declared, Slot
from reshard.training.loading.plan import Plan, Stage

#: Makes the tensor that will hold a stored one, which has a label, on a device. The flag says
#: that the target has a plain tensor in its place.
Allocate = Callable[[LazyTensor, str, Device, bool], torch.Tensor]


class Rebuilder:
    """Builds a stored value anew. The checkpoint gives the structure, and `like` only hints."""

    def __init__(
        self,
        plan: Plan,
        declared: Declared | None = None,
        entry: str | None = None,
        early: bool = False,
        device: Device = "cpu",
        allocate: Allocate | None = None,
    ) -> None:
        """With `entry`, the tensors in `like` are the program's own, and are filled in place."""
        self._plan, self._declared = plan, declared or Declared(None)
        self._entry, self._early, self._device = entry, early, device
        self._allocate = allocate

    def __call__(
        self, stored: object, label: str, like: object = None, path: Path = ()
    ) -> tree.Node:
        if stored is FRESH:
            return like
        stored = self._plan.copies.one(lookup.read(stored), label)
        if isinstance(like, torch.Tensor) and self._fill_in_place(stored, label, like, path):
            return like
        if generators.is_generator(like) and isinstance(stored, Opaque):
            return self._generator(stored, like, f"{self._plan.where}: {label}")
        if isinstance(stored, LazyTensor):
            on = (
                like.device if isinstance(like, torch.Tensor) and not like.is_meta else self._device
            )
            as_array = isinstance(stored, Array) and not isinstance(like, torch.Tensor)
            if self._allocate and not as_array:
                return self._allocate(stored, label, on, isinstance(like, torch.Tensor))
            tensor = self._plan.fresh(stored, label, "cpu" if as_array else on, self._early)
            return torch_bridge.to_numpy(tensor) if as_array else tensor
        if tree.is_container(stored):
            return self._container(stored, label, like, path)
        value = self._plan.revive(stored, f"{self._plan.where}: {label}")
        return copy.copy(value) if value is stored else value  # the source may be loaded again

    def _generator(self, stored: Opaque, live: object, where: str) -> object:
        """A target that holds one has shown that it trusts its classes."""
        allowed = allowed_classes(generators.classes_of(live))
        saved = Reviver(allowed, LazyTensor.torch)(stored, where)
        generators.require_alike(saved, live, where)
        self._plan.then(Stage.RANDOM, lambda: generators.restore(live, generators.state_of(saved)))
        return live

    def _fill_in_place(self, stored: object, label: str, like: torch.Tensor, path: Path) -> bool:
        place = self._declared.find(dotted(path[:-1]), str(path[-1])) if path else None
        slot = Slot(dotted(path), like, declared=place)
        if self._entry is None and not slot.is_split:
            return False
        self._plan.fill_slot(slot, slot.name, stored, label)
        return True

    def _container(self, stored: tree.Node, label: str, like: object, path: Path) -> object:
        likes = dict(tree.children(like))
        is_flat = tree.is_flat(stored)
        if optimizers.is_optimizer(stored):
            stored = _with_integer_ids(stored)
        pairs = dict(tree.children(stored))
        pairs = pairs if is_flat else {self._plan.revive(k, label): v for k, v in pairs.items()}
        if isinstance(stored, dict) and isinstance(like, dict):
            pairs = _under_live_keys(pairs, likes, f"{self._plan.where}: {label}")
            stored = like if type(stored) is dict else stored
        if is_flat and (like is None or tree.is_flat(like)):
            return tree.rebuilt(stored, pairs.items())
        built = {
            key: self(child, join(label, str(key)), likes.get(key), (*path, key))
            for key, child in pairs.items()
        }
        for key, child in likes.items():
            held = [at for at, v in tree.leaves(child, (*path, key)) if isinstance(v, torch.Tensor)]
            if key not in built and self._entry is not None and held:
                lost = (dotted(at).removeprefix(f"{self._entry}.") for at in held)
                self._plan.findings.missing.setdefault(self._entry, []).extend(lost)
                built[key] = child
            elif key not in built and self._entry is None and isinstance(child, dict) and not child:
                built[key] = child  # stock DCP drops an empty dict
        return tree.rebuilt(stored, built.items())


def _with_integer_ids(saved: dict) -> dict:
    """Stock DCP makes strings of the ids, and `load_state_dict` would pass over their state."""
    if "param_groups" not in saved or isinstance(saved["param_groups"], RankValues):
        return saved
    groups = [group for _, group in tree.children(tree.fetched(saved["param_groups"]))]
    members = [group.get("params") for group in groups if isinstance(group, dict)]
    ids = {str(k): k for keys in members for _, k in tree.children(keys) if type(k) is int}
    state = saved.get("state")
    if not isinstance(state, dict) or ids.keys().isdisjoint(state):
        return saved
    return saved | {"state": {ids.get(key, key): values for key, values in state.items()}}


def _under_live_keys(stored: dict, live: dict, where: str) -> dict:
    """Undo what stock DCP does to integer keys, and what wrappers do to tensors' names."""
    numbered = live and all(type(key) is int for key in live)
    if numbered and all(isinstance(k, str) and k.removeprefix("-").isdecimal() for k in stored):
        return {int(key): value for key, value in stored.items()}
    tensors = [
        k for k, v in tree.branches(live) if isinstance(k, str) and isinstance(v, torch.Tensor)
    ]
    if all(key in stored for key in tensors) or not all(isinstance(key, str) for key in stored):
        return stored
    live_name = {old: new for new, old in names.pair(stored, tensors, where).items()}
    return {live_name.get(key, key): value for key, value in stored.items()}


def value(plan: Plan, entries: Entries, path: Path, found: Found) -> None:
    like, holder = entries.values[path], tree.get(entries.state, path[:-1])
    built = Rebuilder(plan, entries.declared, dotted(path))(found.node, found.label, like, path)
    if isinstance(holder, MutableMapping | MutableSequence):
        # Whoever holds a container of tensors sees those change, and so must see the rest change.
        kept = like if any(torch.is_tensor(leaf) for _, leaf in tree.leaves(like)) else None
        plan.then(Stage.OBJECTS, lambda: holder.__setitem__(path[-1], objects.filled(kept, built)))
    else:
        raise UnsupportedError(
            f"{dotted(path)} lies in a {type(holder).__name__}, where it cannot be replaced.",
            "Use a dict or a list.",
        )


def tensor(plan: Plan, slot: Slot, found: Found) -> None:
    stored = plan.copies.weight(found.node, found.label, False) if slot.is_parameter else found.node
    if isinstance(stored, int | float):  # fails now if it must, with the target untouched
        number = plan.tensor(stored, found.label)
        dtype = torch_bridge.numpy_dtype(slot.tensor.dtype)
        stored = dtypes.cast(number.numpy(), dtype, f"{plan.where}: {found.label}")
    plan.fill_slot(slot, slot.name, stored, found.label)
