"""A `state` argument, taken apart into entries: models, optimizers, and everything else."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from reshard.core import tree
from reshard.core.errors import MismatchError, UnsupportedError
from reshard.core.tree import Path, dotted
from reshard.naming.names import EXTRA_STATE, join
from reshard.storage.locating import is_path
from reshard.training.live import holders, hooks, live_optimizers, models
from reshard.training.live.holders import Form, Holder, Scope
from reshard.training.live.hooks import Hooked
from reshard.training.live.live_optimizers import LiveOptimizer
from reshard.training.live.models import Declared, Model, Shards, Slot
from reshard.training.live.objects import is_stateful
from reshard.training.live.per_rank import PerRank


@dataclass(frozen=True)
class Weights:
    """A module, a rank's pipeline chunks, or a state dict."""

    models: list[Model]
    hooked: list[Hooked] = field(default_factory=list)
    #: A state dict that was given as such, whose extra state is replaced in it.
    mapping: Any = None
    #: The object that passes the module's state dict on as its own, as an EMA's often does.
    holder: Holder | None = None

    def items(self) -> Iterator[tuple[str, Any]]:
        """Each name of the state dict, with its `Slot`, its module (extra state) or its value."""
        for model in self.models:
            yield from model.direct.items()
            yield from model.extra.items()
        for hooked in self.hooked:
            yield from ((join(hooked.prefix, name), v) for name, v in hooked.saved.items())
        for name, value in (self.mapping or {}).items():
            if not isinstance(value, torch.Tensor):
                yield name, value

    def slots(self) -> Iterator[tuple[str, Slot]]:
        """Those of the `items` that are tensors."""
        return ((name, one) for name, one in self.items() if isinstance(one, Slot))

    @property
    def has_copies(self) -> bool:
        """Whether two chunks each have a tensor of their own under one name."""
        first: dict[str, Slot] = {}
        slots = self.slots() if len(self.models) > 1 else ()
        return any(first.setdefault(name, slot).key != slot.key for name, slot in slots)


@dataclass(frozen=True)
class Entries:
    state: Any
    declared: Declared
    weights: dict[Path, Weights] = field(default_factory=dict)
    optimizers: dict[Path, list[LiveOptimizer]] = field(default_factory=dict)
    tensors: dict[Path, Slot] = field(default_factory=dict)
    per_rank: dict[Path, PerRank] = field(default_factory=dict)
    #: Any other object that is filled in place.
    stateful: dict[Path, Holder] = field(default_factory=dict)
    #: The holder of each `PerRank` value that is filled in place.
    marked: dict[Path, Holder] = field(default_factory=dict)
    #: Plain values, and containers of nothing but those and tensors.
    values: dict[Path, Any] = field(default_factory=dict)
    given: list[list[Model]] = field(default_factory=list)  # what `model=` holds
    paths: list[Path] = field(default_factory=list)  # all of them, in order
    #: The entries that lie in another's state: that entry's path, and how its state dict has them.
    nested: dict[Path, tuple[Path, Form]] = field(default_factory=dict)


def describe(state: object, model: object = None, shards: Shards | None = None) -> Entries:
    entries = Entries(state, Declared(shards))
    describing = _Describing(entries)
    describing.add_all(dict(_walk(state, ())))
    if () in entries.values or () in entries.tensors:
        order = "The path comes first, as in save(path, state) and load(path, state)."
        raise UnsupportedError(
            f"The state must be a module or a dict of entries, not a {type(state).__name__}.",
            order if is_path(state) else 'Put it in a dict: {"name": value}.',
        )
    describing.name_parameters(model)
    return entries


class _Describing:
    def __init__(self, entries: Entries) -> None:
        self._entries, self._scope = entries, Scope()
        #: Optimizers, which become entries once the models that name their parameters are known.
        self._stepping: dict[Path, list[Holder]] = {}
        self._owner: dict[Path, tuple[Path, Form]] = {}

    def add_all(self, nodes: dict[Path, Any]) -> None:
        scope, found = self._scope, {}
        for path, node in nodes.items():
            found[path] = self._holders(node)
            scope.objects |= {id(one) for m in _all_of(node, nn.Module) for one in m.modules()}
            scope.objects |= {at for one in found[path] for at in (id(one.target), *one.asked)}
        for path, node in nodes.items():
            if len(held := found[path]) < 2 or all(map(_can_merge, held)):
                self._add(path, node, held)
            else:
                for at, one in enumerate(held):
                    self._add((*path, at), one.target, [one])

    def _holders(self, node: object) -> list[Holder]:
        """One for each optimizer of a list, or for any other live object but a module."""
        value = node.value if isinstance(node, PerRank) else node
        is_held = holders.is_live(value) and not isinstance(node, nn.Module | Weights)
        return [Holder(one, self._scope) for one in _all_of(node, Optimizer) or [value] * is_held]

    def _add(self, path: Path, node: Any, held: list[Holder]) -> None:
        entries, entry = self._entries, dotted(path)
        entries.paths.append(path)
        if modules := _all_of(node, nn.Module):
            entries.weights[path] = _modules(modules, entry, entries.declared)
        elif isinstance(node, Weights):  # part of a model, as an integration has chosen it
            entries.weights[path] = node
        elif isinstance(node, PerRank):
            entries.per_rank[path] = node
            entries.marked.update(zip([path], held))
        elif held and (module := held[0].module):
            weights = _modules([module], entry, entries.declared)
            entries.weights[path] = replace(weights, holder=held[0])
        elif held:
            entries.stateful[path] = held[0]
            self._open(path, held, path)
        elif _is_state_dict(node):
            tensors = {name: v for name, v in node.items() if isinstance(v, torch.Tensor)}
            loose = models.of_tensors(tensors, entry, entries.declared)
            entries.weights[path] = Weights([loose], mapping=node)
        elif isinstance(node, torch.Tensor):
            entries.tensors[path] = models.of_tensors({"": node}, entry, entries.declared).slots[""]
        else:
            entries.values[path] = node

    def _open(self, path: Path, held: list[Holder], top: Path) -> None:
        """Make entries of the modules and optimizers in the state of the entry at `top`."""
        if all(map(live_optimizers.is_standard, held)):
            self._stepping[path] = held
        for at, part, holder in held[0].nested():
            value, inner = part.value, (*path, *at)
            self._owner[inner] = top, part.form
            if isinstance(value, nn.Module | PerRank) or holder.module:
                holder.is_entry, self._entries.nested[inner] = True, self._owner[inner]
                self._add(inner, value, self._holders(value))
            else:
                self._open(inner, [holder], top)

    def name_parameters(self, model: object) -> None:
        entries = self._entries
        owners = {dotted(path): weights.models for path, weights in entries.weights.items()}
        owners |= {dotted(path): [Model(slots={"": s})] for path, s in entries.tensors.items()}
        if model is not None:
            if not (modules := _all_of(model, nn.Module)):
                raise UnsupportedError(
                    f"model= takes a module or a list of them, not {model!r:.80}."
                )
            entries.given.append(_modules(modules, "", entries.declared).models)
            owners = {"": entries.given[0]} | owners
        slots = (slot for owner in owners.values() for one in owner for slot in one.slots.values())
        self._scope.tensors.update(id(slot.tensor) for slot in slots)
        for path, held in self._stepping.items():
            try:
                entries.optimizers[path] = live_optimizers.describe(held, owners, dotted(path))
            except MismatchError:  # inside another object, it can still be saved by position
                if path in entries.stateful and held[0].target is held[0].optimizers[0]:
                    raise
                continue
            if entries.stateful.pop(path, None) is None:
                entries.paths.append(path)
                entries.nested[path] = self._owner[path]
            for holder in held:
                holder.is_entry = True


def _can_merge(holder: Holder) -> bool:
    return live_optimizers.is_standard(holder) and not holder.parts


def _modules(modules: list[nn.Module], entry: str, declared: Declared) -> Weights:
    described = [models.describe(module, entry, declared) for module in modules]
    return Weights(described, [hooked for model in described for hooked in hooks.describe(model)])


def _walk(node: object, path: Path) -> Iterator[tuple[Path, Any]]:
    modules = _all_of(node, nn.Module)
    is_ensemble = _are_independent(modules)
    is_entry = (modules and not is_ensemble) or _all_of(node, Optimizer) or _is_state_dict(node)
    opened = _holds_object(node) if path else isinstance(node, Mapping) or is_ensemble
    if is_entry or is_stateful(node) or not opened or not (tree.is_container(node) or not path):
        yield path, node
        return
    for key, child in node.items() if isinstance(node, Mapping) else tree.children(node):
        yield from _walk(child, (*path, key))


def _are_independent(modules: list[nn.Module]) -> bool:
    """Pipeline chunks have at most a tied weight in common, and an ensemble most of its names."""
    seen: dict[str, torch.Tensor] = {}
    for module in modules if len(modules) > 1 else ():
        own = dict(module.named_parameters())
        repeated = sum(seen.get(name, tensor) is not tensor for name, tensor in own.items())
        if 2 * repeated > min(len(own), len(seen)):
            return True
        seen |= own
    return False


def _holds_object(node: object) -> bool:
    if holders.is_live(node) or _is_state_dict(node):
        return True
    return any(_holds_object(child) for _, child in tree.branches(node))


def _all_of(node: tree.Node, cls: type) -> list[Any]:
    """The object, or the members of a list, if they are all of one class."""
    members = list(node) if type(node) in (list, tuple) else [node]
    return members if all(isinstance(member, cls) for member in members) else []


def _is_state_dict(node: object) -> bool:
    if not isinstance(node, dict) or not all(isinstance(key, str) for key in node):
        return False
    tensors = [key for key, value in node.items() if isinstance(value, torch.Tensor)]
    others = len(node) - len(tensors) - sum(key.endswith(EXTRA_STATE) for key in node)
    named = hasattr(node, "_metadata") or any("." in key for key in tensors)
    return bool(tensors) and others <= 0 and named
