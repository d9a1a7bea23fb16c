"""A checkpoint in the one form that `convert` writes and `diff` compares.

That is `{"model": plain names, "optimizer": ..., the other entries}`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from reshard.core import lazy, tree
from reshard.core.errors import listing
from reshard.core.lazy import LazyTensor
from reshard.core.values import Deferred
from reshard.naming import evidence, lookup, names, optimizers, stored_models
from reshard.naming.evidence import KEPT, SORTED, Evidence
from reshard.naming.optimizers import StoredOptimizer
from reshard.naming.positions import is_imposed
from reshard.naming.resolution import Resolution
from reshard.naming.stored_models import SeveralModels
from reshard.naming.targets import MODEL, OPTIMIZER
from reshard.offline.selection import Selection


@dataclass(frozen=True)
class Arranged:
    where: str
    #: None where the checkpoint has none, or it was not selected.
    weights: dict[str, Any] | None
    #: The optimizer's tree, perhaps still deferred so that only what needs it can fail on it.
    optimizer: tree.Node
    rest: dict[Any, Any]
    #: The weights that the selection took out of a model that is otherwise kept.
    removed: Collection[str] = ()
    #: The weights that no file holds, since a config ties them to others.
    implied: Collection[str] = ()
    notes: list[str] = field(default_factory=list)

    def stored_optimizer(self) -> StoredOptimizer | None:
        """None also if the selection has cut it up so that it no longer is one."""
        node = lookup.read(self.optimizer)
        if not optimizers.is_optimizer(node):
            return None
        stored = optimizers.read(node, f"{self.where}: {OPTIMIZER}")
        return stored.rekeyed({key: key for key in stored.members if key not in self.removed})


def has_model(source: Resolution, tolerated: type[SeveralModels]) -> bool:
    try:
        return bool(source.model)
    except tolerated:
        return False


def as_stored(source: Resolution, selection: Selection) -> Arranged:
    """For a checkpoint of several networks, of which none is the model."""
    note = (
        "Several entries could be the model, so all keep their stored keys. Choose one with at= "
        "(--at)."
    )
    return Arranged(
        source.index.where, None, None, selection.apply(_named(source), {}), notes=[note]
    )


def arrange(source: Resolution, selection: Selection, keys: str | None = None) -> Arranged:
    """`keys` is "names" or "ids" to have the optimizer so, or None for names where known."""
    model, notes = source.model, []
    taken = [path for path, _ in model.members.values()]
    said = evidence.of(source.weights)
    said = replace(said, keys=SORTED if is_imposed(source.weights, said.keys) else KEPT)
    implied = said.implied(source.weights)
    weights = said.on(source.weights | implied)
    root: dict[Any, Any] = {MODEL: weights} if taken else {}
    aliases = {MODEL: ["", model.label]} if taken else {}
    paths = source.optimizer_paths
    if len(paths) > 1 and keys is None:
        labels = listing(map(tree.dotted, paths))
        notes.append(f"There are several optimizers, which stay as they are stored: {labels}.")
    elif (path := source.optimizer_path) is not None:
        root[OPTIMIZER] = Deferred(lambda: _keyed(source, path, keys))
        aliases[OPTIMIZER] = [tree.dotted(path)] if path else []
        taken.append(path)
        if keys == "ids" and MODEL in root and source.knows_groups(source.stored_optimizer(path)):
            root[MODEL] = _in_order(weights, source.given_order)
    ours, moved = list(root), {}
    others = stored_models.without(source.root, taken)
    for key in [key for key in others if key in ours]:
        spare = (f"{key}_{number}" for number in range(2, len(others) + 3))
        moved[key] = next(name for name in spare if name not in others)
        notes.append(f'The other entry called "{key}" is now "{moved[key]}".')
    if any(optimizers.find(others)):
        others = stored_models.without(_with_owners(source, moved), taken)
    root |= {moved[key] if key in ours else key: value for key, value in others.items()}
    rest = dict(selection.apply(root, aliases))
    kept = rest.pop(MODEL, None) if MODEL in ours else None
    optimizer = rest.pop(OPTIMIZER, None) if OPTIMIZER in ours else None
    removed = weights.keys() - kept.keys() if kept else ()
    return Arranged(source.index.where, kept, optimizer, rest, removed, implied, notes)


def _keyed(source: Resolution, path: tree.Path, keys: str | None) -> dict:
    stored = source.stored_optimizer(path)
    if keys == "ids":
        if stored.by_name or source.knows_groups(stored):
            stored = source.with_ids(source.optimizer(path))
    else:
        stored = source.with_names(path) if keys == "names" else source.optimizer(path)
    return Evidence(model=MODEL * source.twins.is_mine(source.owner(path))).on(stored.as_tree())


def _in_order(weights: dict[str, Any], order: list[str]) -> dict[str, Any]:
    """Ids go by the order of `model=`, so that is the order which the output must show."""
    said = evidence.of(weights)
    modules = {name: said.metadata.get(name, {}) for name in ("", *map(names.owner, order))}
    ordered = {name: weights[name] for name in order if name in weights} | weights
    return replace(said, metadata={**modules, **said.metadata}, keys=KEPT).on(ordered)


def _named(source: Resolution) -> Any:
    """The tree in which each optimizer has the names that `optimizer_names=` gives it."""
    root = source.root
    for path in optimizers.find(root) if source.choices.optimizer_names is not None else ():
        node = source.named(source.stored_optimizer(path), path).as_tree()
        root = tree.replaced(root, path, evidence.of(tree.get(root, path)).on(with_own_state(node)))
    return root


def _with_owners(source: Resolution, moved: Mapping[str, str]) -> Any:
    """The tree in which each optimizer names its model, by the key that this is about to get."""
    root = _named(source)
    for path in optimizers.find(source.root):
        if (owner := source.owner(path)) is not None:
            first, _, below = owner.partition(".")
            label = (
                MODEL if source.twins.is_mine(owner) else names.join(moved.get(first, first), below)
            )
            root = tree.replaced(root, path, Evidence(model=label).on(tree.get(root, path)))
    return root


def with_own_state(optimizer: Mapping[str, object]) -> dict[str, Any]:
    """Readers let parameters share a `step`. Loaded as a tie, each would add one to it."""
    return tree.map_leaves(optimizer, lambda v: lazy.untied(v) if isinstance(v, LazyTensor) else v)
