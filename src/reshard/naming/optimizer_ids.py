"""Giving a stored optimizer's parameters their plain names, or ids, where that can be proved."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from reshard.core.errors import MismatchError, count, listing
from reshard.core.index import Outline
from reshard.naming import names, optimizers
from reshard.naming.optimizers import StoredOptimizer

_FACTORY = (
    "Pass model=(model, optimizer), built as they were when saving "
    "(--model pkg.mod:factory on the command line)."
)


def with_names(
    stored: StoredOptimizer, outline: Outline | None, weights: Collection[str], prefix: str
) -> StoredOptimizer:
    """Keyed by plain names if the file or the outline gives them, and else as it is.

    `weights` are the stored model's plain names, and `prefix` is what `at=` took off them.
    """
    keys = {key: key for key in stored.members} if stored.by_name else None
    keys = keys if keys is not None else optimizers.stated_names(stored)
    if keys is not None:
        plain = names.plain_names(keys.values(), stored.where)
        start = names.plain(f"{prefix}.")
        cut = len(start) if all(name.startswith(start) for name in plain.values()) else 0
        return stored.rekeyed({key: plain[name][cut:] for key, name in keys.items()})
    if outline is None or (outline.groups is None and len(stored.groups) != 1):
        return stored
    shapes = {weight.name: weight.shape for weight in outline.weights}
    frozen = {weight.name for weight in outline.weights if not weight.trainable}
    found = optimizers.names_by_position(stored, _groups(outline), shapes.__getitem__, frozen)
    as_stored = _stored_names(found.values(), weights, stored.where)
    return stored.rekeyed({key: as_stored[name] for key, name in found.items()})


def require_names(stored: StoredOptimizer) -> StoredOptimizer:
    if not stored.by_name:
        raise MismatchError(
            f"the optimizer state is keyed by position, in {count(len(stored.groups), 'group')}, "
            "and the file does not name the parameters.",
            _FACTORY,
            stored.where,
        )
    return stored


def with_ids(
    stored: StoredOptimizer, outline: Outline | None, weights: Collection[str]
) -> StoredOptimizer:
    """Keyed as `optimizer.load_state_dict` wants it: by position in the optimizer's own groups.

    A name-keyed file does not prove that order, since savers sort and merge their groups.
    """

    def refuse(cause: str) -> MismatchError:
        return MismatchError(f"{cause}.", _FACTORY, stored.where)

    if outline is None or (outline.groups is None and len(stored.groups) != 1):
        raise refuse("the optimizer state is keyed by name, and ids need the optimizer's own order")
    wanted = _groups(outline)
    as_stored = _stored_names([name for group in wanted for name in group], weights, stored.where)
    groups = [[as_stored[name] for name in group] for group in wanted]
    if outline.groups is None and "params" in stored.groups[0]:
        listed = set(stored.members)
        groups = [[name for name in groups[0] if name in listed]]
    ids = {name: number for number, name in enumerate(n for group in groups for n in group)}
    if strays := [name for name in stored.members if name not in ids]:
        raise refuse(f"the optimizer that was given lacks {listing(strays)}")
    owners = {name: n for n, group in enumerate(stored.groups) for name in group.get("params", ())}
    regrouped = []
    for number, members in enumerate(groups):
        sources = {owners[name] for name in members if name in owners}
        if not sources and stored.grouped and len(groups) == len(stored.groups):
            sources = {number}
        values = [optimizers.settings(stored.groups[source]) for source in sorted(sources)]
        if not values or not all(optimizers.same(values[0], other) for other in values[1:]):
            raise refuse(f"group {number} of the optimizer that was given is not a saved group")
        regrouped.append(values[0] | {"params": members})
    return replace(stored, groups=regrouped).rekeyed(ids)


def _groups(outline: Outline) -> tuple[tuple[str, ...], ...]:
    """The optimizer's groups, or else the one group that `model.parameters()` makes."""
    own = (weight.name for weight in outline.weights if weight.is_parameter and not weight.tied_to)
    return (tuple(own),) if outline.groups is None else outline.groups


def _stored_names(live: Collection[str], weights: Collection[str], where: str) -> Mapping[str, str]:
    """What the file calls each live name: the model may have been an attribute of another."""
    plain = names.plain_names(live, where)
    if not weights or not plain:
        return plain
    first = next(iter(plain.values()))
    heads = [name.removesuffix(first) for name in weights if f".{name}".endswith(f".{first}")]
    fitting = [head for head in heads if all(head + name in weights for name in plain.values())]
    if "" not in fitting and len(fitting) != 1:
        missing = [name for name in plain.values() if name not in weights]
        raise MismatchError(
            "the model that was given has parameters that the stored one lacks: "
            f"{listing(missing)}.",
            "Pass the model that was saved, or choose one with at=.",
            where,
        )
    return {name: min(fitting, key=len) + bare for name, bare in plain.items()}
