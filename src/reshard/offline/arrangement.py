"""A checkpoint in the one form that `convert` writes and `diff` compares.

That is `{"model": plain names, "optimizer": ..., the other entries}`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from reshard.core import lazy, tree
from reshard.core.errors import MismatchError, listing
from reshard.core.lazy import LazyTensor
from reshard.core.values import Deferred
from reshard.naming import lookup, names, optimizer_ids, optimizers, stored_models
from reshard.naming.optimizers import StoredOptimizer
from reshard.offline.opening import Opened
from reshard.offline.selection import Selection

MODEL, OPTIMIZER = "model", "optimizer"
# Each costs a pass over all names, and a longer table was made by a program.
_MOST_RULES_CHECKED = 16


@dataclass
class Arranged:
    where: str
    #: None where the checkpoint has none, or it was not selected.
    weights: dict[str, Any] | None
    #: The optimizer's tree, perhaps still deferred so that only what needs it can fail on it.
    optimizer: Any
    rest: dict[Any, Any]
    #: The weights that the selection took out of a model that is otherwise kept.
    removed: Collection[str] = ()
    notes: list[str] = field(default_factory=list)

    def stored_optimizer(self) -> StoredOptimizer | None:
        """None also if the selection has cut it up so that it no longer is one."""
        node = lookup.read(self.optimizer)
        if not optimizers.is_optimizer(node):
            return None
        stored = optimizers.read(node, f"{self.where}: {OPTIMIZER}")
        return stored.rekeyed({key: key for key in stored.members if key not in self.removed})


def arrange(opened: Opened, selection: Selection, keys: str | None = None) -> Arranged:
    """`keys` is "names" or "ids" to have the optimizer so, or None for names where known."""
    where, model, notes = opened.index.where, opened.names.model, []
    taken = [path for path, _ in model.members.values()]
    root: dict[Any, Any] = {MODEL: opened.names.weights} if taken else {}
    aliases = {MODEL: ["", model.label]} if taken else {}
    paths = opened.names.optimizer_paths
    if len(paths) > 1 and keys is None:
        labels = listing(map(tree.dotted, paths))
        notes.append(f"There are several optimizers, which stay as they are stored: {labels}.")
    elif (path := opened.names.optimizer_path) is not None:
        root[OPTIMIZER] = Deferred(lambda: _keyed(opened, path, keys).as_tree())
        aliases[OPTIMIZER] = [tree.dotted(path)] if path else []
        taken.append(path)
    if MODEL in root and "model" not in opened.choices.at:
        notes += stored_models.doubt(opened.names.root, model)
    ours, others = list(root), stored_models.without(opened.names.root, taken)
    for key, value in others.items():
        if key in ours:
            spare = (f"{key}_{number}" for number in range(2, len(others) + 3))
            old, key = key, next(name for name in spare if name not in others)
            notes.append(f'The other entry called "{old}" is now "{key}".')
        root[key] = value
    rest = dict(selection.apply(root, aliases))
    weights = rest.pop(MODEL, None) if MODEL in ours else None
    optimizer = rest.pop(OPTIMIZER, None) if OPTIMIZER in ours else None
    removed = set(opened.names.weights) - set(weights) if weights else ()
    return Arranged(where, weights, optimizer, rest, removed, notes)


def _keyed(opened: Opened, path: tree.Path, keys: str | None) -> StoredOptimizer:
    if keys == "ids" and not (stored := opened.names.stored_optimizer(path)).by_name:
        return stored
    named = opened.names.optimizer(path)
    if keys == "ids":
        return optimizer_ids.with_ids(named, opened.outline, opened.names.weights)
    return optimizer_ids.require_names(named) if keys == "names" else named


def new_names(old: Collection[str], rename: names.Rename | None, where: str) -> dict[str, str]:
    """What each name becomes. One that `rename` maps to None is left out."""
    rule = names.renamer(rename)
    found: dict[str, str] = {}
    for name in old:
        if (new := rule(name)) is not None and not (new and isinstance(new, str)) and new != name:
            raise MismatchError(
                f"renaming gives {name} the name {new!r}.",
                "Give it a name, or leave it out with drop= (--drop).",
                where,
            )
        if new is not None and found.setdefault(new, name) != name:
            raise MismatchError(
                f"renaming gives both {listing([found[new], name])} the name {new}.",
                "Change the rule, or drop one of them.",
                where,
            )
    return {name: new for new, name in found.items()}


def idle_rules(old: Collection[str], rename: names.Rename | None) -> list[str]:
    """The rules that change no name: they match none, or only those that another rule takes."""
    if not isinstance(rename, Mapping) or not 1 < len(rename) <= _MOST_RULES_CHECKED:
        return []
    new, idle = list(map(names.renamer(rename), old)), []
    for key, target in rename.items():
        others: Any = {other: value for other, value in rename.items() if other != key}
        if target != key and list(map(names.renamer(others), old)) == new:
            idle.append(key if isinstance(key, str) else f"re:{key.pattern}")
    return idle


def with_own_state(optimizer: Mapping[str, Any]) -> dict[str, Any]:
    """Readers let parameters share a `step`. Loaded as a tie, each would add one to it."""
    return tree.map_leaves(optimizer, lambda v: lazy.untied(v) if isinstance(v, LazyTensor) else v)
