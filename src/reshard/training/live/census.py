"""Live state as the naming layer sees it: its names, shapes and ties, and no tensors."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import reduce
from operator import or_
from typing import Any

from reshard.core.errors import UnsupportedError
from reshard.core.index import Outline, Weight
from reshard.core.tree import Path
from reshard.naming import optimizers
from reshard.naming.group_settings import TARGET_SETTINGS
from reshard.naming.targets import MODEL, OPTIMIZER, SentAlike, Target, WantedModel, WantedOptimizer
from reshard.training.layouts import wrappers
from reshard.training.live import entries as live_entries
from reshard.training.live import peft_models
from reshard.training.live.entries import Entries, Weights
from reshard.training.live.live_optimizers import LiveOptimizer
from reshard.training.live.models import Model, Slot


def target_of(entries: Entries) -> Target:
    """This rank's. `union` adds the names of the others."""
    each = {
        path: [_optimizer(one, entries) for one in live]
        for path, live in entries.optimizers.items()
    }
    return Target(
        entries.paths,
        {path: _model(weights) for path, weights in entries.weights.items()},
        {path: reduce(or_, found) for path, found in each.items()},
        {path: found for path, found in each.items() if len(found) > 1},
        {path: peft_models.adapters(weights) for path, weights in entries.weights.items()},
    )


def union(ranks: Iterable[Target]) -> Target:
    return reduce(or_, {id(target): target for target in ranks}.values())


def _model(weights: Weights) -> WantedModel:
    first: dict[Hashable, str] = {}
    items = dict(weights.items())
    order = [name for model in weights.models for name in model.slots if name in items]
    ties = {
        name: first.setdefault(items[name].key, name) if isinstance(items[name], Slot) else name
        for name in (*order, *items)
    }
    return WantedModel(ties, SentAlike(one.prefix for one in weights.hooked), len(weights.models))


def homes(live: Sequence[LiveOptimizer], entries: Entries) -> dict[Path, dict[str, str]]:
    """For each entry that holds some of the optimizers' parameters: what it calls each of them."""
    stepped = {slot: name for one in live for name, slot in one.slots.items()}
    held = {path: [("", slot)] for path, slot in entries.tensors.items()}
    for path, weights in entries.weights.items():
        held[path] = [pair for model in weights.models for pair in model.slots.items()]
    found = {p: {stepped[s]: own for own, s in pairs if s in stepped} for p, pairs in held.items()}
    return {path: names for path, names in found.items() if names}


def _optimizer(live: LiveOptimizer, entries: Entries) -> WantedOptimizer:
    slots = live.slots
    return WantedOptimizer(
        tuple(map(tuple, live.names)),
        {name: slot.shape for name, slot in slots.items()},
        SentAlike(name for name, slot in slots.items() if not slot.tensor.requires_grad),
        live.aliases,
        homes([live], entries),
        SentAlike(enumerate(map(_settings, live.optimizer.param_groups))),
        model=_model(Weights(entries.given[0])) if entries.given else None,
    )


def _settings(group: dict[str, Any]) -> str:
    found = optimizers.settings(group).items()
    plain = {key: v.tolist() if hasattr(v, "tolist") else v for key, v in found}
    return repr(
        sorted((str(key), repr(v)) for key, v in plain.items() if key not in TARGET_SETTINGS)
    )


def outline(entries: Entries) -> Outline | None:
    """This rank's main model, for a reader whose files do not describe themselves."""
    candidates = [weights.models for weights in entries.weights.values()] or entries.given
    stepped: Sequence[LiveOptimizer] = [one for live in entries.optimizers.values() for one in live]
    trained = {id(slot.tensor) for live in stepped for slot in live.slots.values()}
    models = max(
        candidates,
        key=lambda ms: any(id(s.tensor) in trained for m in ms for s in m.slots.values()),
        default=[],
    )
    if not models or (weights := weights_of(models)) is None:
        return None
    classes = {n: wrappers.class_name(module) for m in models for n, module in m.modules.items()}
    groups = tuple(map(tuple, stepped[0].names)) if len(stepped) == 1 else None
    return Outline(weights, classes, groups)


def weights_of(models: Sequence[Model]) -> tuple[Weight, ...] | None:
    first: dict[Hashable, str] = {}
    weights = []
    for name, slot in (pair for model in models for pair in model.slots.items()):
        if (shape := slot.shape) is None:  # a lazy module's
            return None
        tied_to = first.setdefault(slot.key, name)
        facts = shape, slot.is_parameter, slot.is_parameter and slot.tensor.requires_grad
        weights.append(Weight(name, *facts, tied_to if tied_to != name else None))
    return tuple(weights)


def outline_of(model: object) -> Outline:
    """A `model=` argument: a module, or a pair of it and its optimizer."""
    parts = model if isinstance(model, tuple | list) else [model]
    state = {key: part for key, part in zip((MODEL, OPTIMIZER), parts) if part is not None}
    described = live_entries.describe(state)
    found = outline(described) if (MODEL,) in described.weights else None
    if found is None or (OPTIMIZER in state) != bool(described.optimizers):
        raise UnsupportedError(
            "model= takes a torch module that has its shapes, or a (module, optimizer) pair, and "
            f"not {model!r:.80}.",
            "The module may be on the meta device.",
        )
    return found
