"""What `convert` makes of an arranged checkpoint when weights are renamed or left out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from reshard.core import tree
from reshard.core.errors import MismatchError, listing
from reshard.core.words import natural
from reshard.naming import averages, evidence, names, optimizers, positions, renaming
from reshard.naming.names import join
from reshard.naming.optimizers import StoredOptimizer
from reshard.naming.renaming import Rename, Table
from reshard.naming.resolution import FACTORY, Resolution
from reshard.naming.targets import MODEL
from reshard.offline.arrangement import Arranged, with_own_state


def renamed(source: Resolution, arranged: Arranged, rename: Rename | None, whole: bool) -> Arranged:
    """With `whole`, all that hangs on a weight follows it: optimizers, and copies of the model."""
    where, weights = arranged.where, arranged.weights or {}
    table = _table(source, rename)
    if rename and weights:
        _require_used(rename, table, source.model.members, where)
    new = renaming.applied(table, weights, where)
    implied = {table[name] for name in arranged.implied}.intersection(new)
    orphans = dict.fromkeys(implied - evidence.of(new).ties.keys())  # a tie goes with its tensor
    result = replace(arranged, weights=renaming.applied(orphans, new, where), implied=implied)  # type: ignore[arg-type]
    if not whole:
        return result
    shapes = {name: getattr(value, "shape", None) for name, value in source.weights.items()}
    renamer = _OptimizerRenamer(source, table, arranged.removed, result.notes)
    if stored := arranged.stored_optimizer():
        if rename and not source.weights and stored.by_name:
            renamer = _OptimizerRenamer(
                source, _by_rule(stored.members, rename, where), (), result.notes
            )
        node = evidence.of(tree.fetched(arranged.optimizer)).on(renamer(stored).as_tree())
        result = replace(result, optimizer=with_own_state(node))
    if not (rename or arranged.removed):
        return result
    rest = renaming.in_copies(arranged.rest, table, shapes, where)
    result = _with_averages(
        source, replace(result, rest=rest), table | dict.fromkeys(arranged.removed)
    )
    rest = result.rest
    for path in list(optimizers.find(rest)):
        node = tree.get(rest, path)
        stored = source.named(optimizers.read(node, f"{where}: {tree.dotted(path)}"), path)
        if _could_step(stored, shapes, source.model.label):
            is_own = evidence.of(node).model in ("", MODEL)
            removed = arranged.removed if is_own else ()
            moved = _OptimizerRenamer(source, table, removed, result.notes)(stored)
            if stored.by_name and moved.members != stored.members:
                rest = tree.replaced(
                    rest, path, evidence.of(node).on(with_own_state(moved.as_tree()))
                )
    return replace(result, rest=rest)


def _with_averages(source: Resolution, arranged: Arranged, table: Table) -> Arranged:
    """Those that are lists by position. One with no names stays, unless names change places."""
    weights, rest, is_swap = source.weights, arranged.rest, averages.is_reordering(table)
    shapes, model = averages.shapes_of(weights).values(), source.outline and source.outline.weights
    found = [one for one in averages.find(rest, arranged.where) if one.share_of(shapes)]
    for one in found if is_swap or None in table.values() else ():
        given = source.choices.names_of_average(one.path)
        try:
            named = averages.named(one, weights, model or (), given)
        except MismatchError:
            if is_swap or given:
                raise
            note = (
                "is a list of tensors without names, so the dropped weights could not be removed "
                "from it."
            )
            arranged.notes.append(f"{tree.dotted(one.path)} {note}")
        else:
            rest = tree.replaced(rest, one.path, averages.renamed(one, named, table))
    if found and is_swap and arranged.weights:
        arranged = replace(arranged, weights=_in_order_of(weights, arranged.weights))
    return replace(arranged, rest=rest)


def _in_order_of(old: Mapping[str, object], new: dict[str, Any]) -> dict[str, Any]:
    """After a swap, the weights have to show the order that the list now has."""
    said = evidence.of(new)
    modules = [name for name in evidence.of(old).metadata if name in said.metadata]
    said = replace(
        said, metadata={name: said.metadata[name] for name in (*modules, *said.metadata)}
    )
    return said.on({name: new[name] for name in (*old, *new) if name in new})


def checked_table(old: list[str], rename: Rename, where: str) -> dict[str, str | None]:
    """What each of these plain names becomes, where nothing hangs on them."""
    _require_used(rename, table := _by_rule(old, rename, where), (), where)
    return table


def _require_used(rename: Rename, table: Table, stored: Iterable[str], where: str) -> None:
    if idle := renaming.idle(rename, [*stored, *table]):
        raise renaming.unused(idle, table, where)
    if callable(rename) and all(old == new for old, new in table.items()):
        remedy = f"It is called with names such as {listing(list(table)[:3])}."
        raise MismatchError("rename= changes no name.", remedy, where)


def _table(source: Resolution, rename: Rename | None) -> dict[str, str | None]:
    """What each plain name becomes. As in `load`, a rule may also spell it as it is stored."""
    weights, where = source.weights, source.index.where
    old = [*weights, *evidence.of(weights).implied(weights)]
    table = _by_rule(old, renaming.with_averages(renaming.renamer(rename or {}), old), where)
    if isinstance(rename, Mapping):
        rule = renaming.renamer(rename)
        for stored, name in zip(source.model.members, weights):
            if table[name] == name and (new := rule(stored)) != stored:
                table[name] = new and names.plain(new)
    return table


def _by_rule(old: list[str], rename: Rename | None, where: str) -> dict[str, str | None]:
    table = dict(zip(old, map(renaming.renamer(rename or {}), old)))
    for name, new in table.items():
        if new is not None and not (new and isinstance(new, str)) and new != name:
            raise MismatchError(
                f"renaming gives {name} the name {new!r}.",
                "Give it a name, or leave it out with drop= (--drop).",
                where,
            )
    return table


def _could_step(stored: StoredOptimizer, shapes: Mapping[str, Any], label: str) -> bool:
    """Whether an optimizer could be the model's or a copy's, and is not another network's."""
    if not stored.by_name:
        fitting = set(shapes.values())
        return all(
            any(optimizers.misfit_of(stored, k, s) is None for s in fitting) for k in stored.state
        )
    if label and any(names.is_within(key, label) and key not in shapes for key in stored.members):
        return True
    keys = {key: key for key in stored.members}
    return keys.keys() <= shapes.keys() and not positions.misfit(stored, keys, shapes)


class _OptimizerRenamer:
    def __init__(
        self, source: Resolution, table: Table, removed: Iterable[str], notes: list[str]
    ) -> None:
        self._source, self._notes = source, notes
        self._table = {**table, **dict.fromkeys(removed)}

    def __call__(self, stored: StoredOptimizer) -> StoredOptimizer:
        if not stored.by_name:
            self._require_places(stored)
            return stored
        table, model = dict(self._table), self._source.model
        # The state of a tied weight stays as long as one of its names does.
        ties = {name: id(value) for name, value in self._source.weights.items()}
        kept = {ties[k]: table[k] for k in ties if table.get(k) and k not in stored.state}
        table |= {k: kept.get(ties[k]) for k in stored.state if k in ties and not table.get(k)}
        # An optimizer of several entries has each one's key before its names.
        for head in {model.label, model.prefix} - {""}:
            if not all(names.is_within(key, head) or key in table for key in stored.members):
                table = {
                    join(head, k): v and join(MODEL, v) for k, v in self._table.items()
                } | table
        keys = renaming.applied(table, {key: key for key in stored.members}, stored.where)
        return stored.rekeyed({old: new for new, old in keys.items()})

    def _require_places(self, stored: StoredOptimizer) -> None:
        """Ids stay as they are, and the output cannot say that names have changed places."""
        table = self._table
        has_gaps = None in table.values()
        if (moved := renaming.displaced(table)) and (stored.state or len(stored.groups) > 1):
            new = [table[old] or "" for old in sorted(table, key=natural)]
            if has_gaps or new != sorted(new, key=natural):
                raise MismatchError(
                    f"the optimizer state is keyed by position, and rename (--rename) gives "
                    f"{listing(moved)} the names of other weights.",
                    f"{FACTORY} Or leave the optimizer out (--drop).",
                    stored.where,
                )
        if has_gaps:
            self._notes.append(
                "The optimizer is keyed by position, so it still has state for the dropped "
                "weights. To key it by name, pass --model pkg.mod:factory and --optimizer-keys "
                "names."
            )
