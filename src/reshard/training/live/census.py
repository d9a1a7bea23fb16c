"""The names that a target has over all ranks, since a pipeline stage sees only its own."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from reshard.core.index import Outline, Weight
from reshard.core.tree import Path
from reshard.naming import outlines
from reshard.naming.optimizer_matching import Outlook
from reshard.training.live.entries import Entries, Weights
from reshard.training.live.live_optimizers import LiveOptimizer
from reshard.training.live.models import Slot


@dataclass(frozen=True)
class Census:
    #: Each model's names. Tied ones have the same value.
    ties: dict[Path, dict[str, Hashable]]
    optimizers: dict[Path, Outlook]

    @staticmethod
    def of(entries: Entries) -> Census:
        ties = {path: _ties(weights) for path, weights in entries.weights.items()}
        return Census(ties, {path: outlook(live) for path, live in entries.optimizers.items()})

    @staticmethod
    def union(ranks: Sequence[Census]) -> Census:
        ranks = list({id(census): census for census in ranks}.values())
        ties: dict[Path, dict[str, Hashable]] = {}
        outlooks: dict[Path, list[Outlook]] = {}
        for census in ranks:
            for path, found in census.ties.items():
                ties[path] = found | ties.get(path, {})
            for path, one in census.optimizers.items():
                outlooks.setdefault(path, []).append(one)
        return Census(ties, {path: Outlook.union(parts) for path, parts in outlooks.items()})


def _ties(weights: Weights) -> dict[str, Hashable]:
    first: dict[Hashable, str] = {}
    return {
        name: first.setdefault(item.key, name) if isinstance(item, Slot) else name
        for name, item in weights.items()
    }


def outlook(live: Sequence[LiveOptimizer]) -> Outlook:
    slots = {name: slot for one in live for name, slot in one.slots.items()}
    return Outlook(
        tuple(map(tuple, live[0].names)) if len(live) == 1 else None,
        {name: slot.shape for name, slot in slots.items()},
        frozenset(name for name, slot in slots.items() if not slot.tensor.requires_grad),
        {name: first for one in live for name, first in one.aliases.items()},
    )


def outline(entries: Entries) -> Outline | None:
    """This rank's main model, for a reader whose files do not describe themselves."""
    candidates = [weights.models for weights in entries.weights.values()] or entries.given
    if not candidates:
        return None
    stepped = [outlook(live) for live in entries.optimizers.values()]
    trained = {
        id(s.tensor) for live in entries.optimizers.values() for o in live for s in o.slots.values()
    }
    models = max(
        candidates,
        key=lambda ms: any(id(s.tensor) in trained for m in ms for s in m.slots.values()),
    )
    first: dict[Hashable, str] = {}
    weights = []
    for name, slot in (pair for model in models for pair in model.slots.items()):
        tied_to = first.setdefault(slot.key, name)
        facts = slot.shape, slot.is_parameter, slot.tensor.requires_grad
        weights.append(Weight(name, *facts, tied_to if tied_to != name else None))
    classes = {n: outlines.class_name(module) for m in models for n, module in m.modules.items()}
    return Outline(tuple(weights), classes, stepped[0].groups if len(stepped) == 1 else None)
