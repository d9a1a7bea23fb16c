"""A `state` argument, taken apart into entries: models, optimizers, and everything else."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from reshard.core import tree
from reshard.core.errors import UnsupportedError
from reshard.core.tree import Path, dotted
from reshard.naming.names import EXTRA_STATE, join
from reshard.training.live import hooks, live_optimizers, models
from reshard.training.live.hooks import Hooked
from reshard.training.live.live_optimizers import LiveOptimizer
from reshard.training.live.models import Declared, Model, Shards, Slot
from reshard.training.live.per_rank import PerRank, is_stateful


@dataclass(frozen=True)
class Weights:
    """A module, a rank's pipeline chunks, or a state dict."""

    models: list[Model]
    hooked: list[Hooked] = field(default_factory=list)
    #: A state dict that was given as such, whose extra state is replaced in it.
    mapping: Any = None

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


@dataclass(frozen=True)
class Entries:
    state: Any
    declared: Declared
    weights: dict[Path, Weights] = field(default_factory=dict)
    optimizers: dict[Path, list[LiveOptimizer]] = field(default_factory=dict)
    tensors: dict[Path, Slot] = field(default_factory=dict)
    per_rank: dict[Path, PerRank] = field(default_factory=dict)
    stateful: dict[Path, Any] = field(default_factory=dict)
    #: Plain values, and containers of nothing but those and tensors.
    values: dict[Path, Any] = field(default_factory=dict)
    given: list[list[Model]] = field(default_factory=list)  # what `model=` holds
    paths: list[Path] = field(default_factory=list)  # all of them, in order


def describe(state: object, model: object = None, shards: Shards | None = None) -> Entries:
    entries = Entries(state, Declared(shards))
    optimizers: dict[Path, list[Optimizer]] = {}
    for path, node in _walk(state, ()):
        entries.paths.append(path)
        if modules := _all_of(node, nn.Module):
            entries.weights[path] = _modules(modules, dotted(path), entries.declared)
        elif found := _all_of(node, Optimizer):
            optimizers[path] = found
        elif _is_state_dict(node):
            tensors = {name: v for name, v in node.items() if isinstance(v, torch.Tensor)}
            loose = models.of_tensors(tensors, dotted(path), entries.declared)
            entries.weights[path] = Weights([loose], mapping=node)
        elif isinstance(node, torch.Tensor):
            loose = models.of_tensors({"": node}, dotted(path), entries.declared)
            entries.tensors[path] = loose.slots[""]
        elif isinstance(node, PerRank):
            entries.per_rank[path] = node
        else:
            (entries.stateful if is_stateful(node) else entries.values)[path] = node
    if () in entries.values or () in entries.tensors:
        raise UnsupportedError(
            f"The state is a module, or a dict of things to save, not a {type(state).__name__}.",
            'Put it in a dict: {"name": value}.',
        )
    if optimizers:
        _name_parameters(entries, optimizers, model)
    return entries


def _name_parameters(entries: Entries, found: dict[Path, list[Optimizer]], model: object) -> None:
    owners = {dotted(path): weights.models for path, weights in entries.weights.items()}
    owners |= {dotted(path): [Model(slots={"": s})] for path, s in entries.tensors.items()}
    if model is not None:
        modules = _all_of(model, nn.Module)
        if not modules:
            raise UnsupportedError(f"model= takes a module or a list of them, not {model!r:.80}.")
        entries.given.append([models.describe(one, "", entries.declared) for one in modules])
        owners = {"": entries.given[0]} | owners
    for path, optimizers in found.items():
        if described := live_optimizers.describe(optimizers, owners, dotted(path)):
            entries.optimizers[path] = described
        elif len(optimizers) == 1:
            entries.stateful[path] = optimizers[0]
        else:
            raise UnsupportedError(
                f"The optimizers in {dotted(path)!r} have state dicts of their own design, which "
                "cannot be merged.",
                "Give each its own key.",
            )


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
    if isinstance(node, PerRank) or is_stateful(node) or _is_state_dict(node):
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
