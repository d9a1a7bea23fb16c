"""Which stored state, and which stored group, belongs to each parameter of an optimizer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from reshard.core import tree
from reshard.core.boxes import Shape
from reshard.core.errors import MismatchError, extended, listing
from reshard.naming import optimizers
from reshard.naming.lookup import Found
from reshard.naming.matching import Search
from reshard.naming.names import Renamer, join
from reshard.naming.optimizers import StoredOptimizer

#: How a step is computed, which is a matter of the machine and not of the run.
TARGET_SETTINGS = ("fused", "foreach", "capturable")
# What a scheduler keeps for each group, and the group's own copy of it.
_RATES = {"base_lrs": "initial_lr", "_last_lr": "lr"}


@dataclass(frozen=True)
class Outlook:
    """An optimizer entry as all ranks see it together."""

    #: The names in each group. None if ranks or pipeline chunks each have their own.
    groups: tuple[tuple[str, ...], ...] | None
    shapes: dict[str, Shape]
    frozen: frozenset[str]
    aliases: dict[str, str]

    @staticmethod
    def union(parts: Sequence[Outlook]) -> Outlook:
        return Outlook(
            parts[0].groups if all(part.groups == parts[0].groups for part in parts) else None,
            {name: shape for part in parts for name, shape in part.shapes.items()},
            frozenset().union(*(part.frozen for part in parts)),
            {name: first for part in parts for name, first in part.aliases.items()},
        )


@dataclass(frozen=True)
class Named:
    """A stored optimizer under the live names."""

    stored: StoredOptimizer
    labels: dict[str, Any]  # each name's key as stored
    unexpected: list[str]
    by_position: bool = False


def candidates(
    root: Any, found: Found | None, is_placed: bool, taken: Collection[str]
) -> dict[str, dict]:
    """The stored optimizers at an entry's own place or, if it has none, all that are not taken."""

    def within(scope: Found) -> dict[str, dict]:
        paths = optimizers.find(scope.node)
        return {join(scope.label, tree.dotted(path)): tree.get(scope.node, path) for path in paths}

    if (there := within(found) if found else {}) or is_placed:
        return there
    return {
        label: node
        for label, node in within(Found("", root)).items()
        if not any(f"{label}.".startswith(f"{other}.") for other in taken)
    }


def is_list(labels: Collection[str], length: int) -> bool:
    """Whether these are the paths of the items of one list of that length."""
    holder = next(iter(labels)).rpartition(".")[0]
    return list(labels) == [join(holder, str(at)) for at in range(length)]


def choose(
    found: Mapping[str, dict], naming: Callable[[str, dict], Named], live: Outlook, where: str
) -> tuple[str, Named]:
    """The one candidate that fits. One with exactly the live parameters beats those with some."""
    fitting, faults = {}, []
    for label, node in found.items():
        try:
            fitting[label] = naming(label, node)
        except MismatchError as error:
            faults.append(error)
    wanted = live.shapes.keys()
    exact = {k: n for k, n in fitting.items() if not n.unexpected and wanted <= n.labels.keys()}
    if len(chosen := exact or fitting) == 1:
        return next(iter(chosen.items()))
    if not chosen:
        raise extended(*faults)
    raise MismatchError(
        f"{where} could come from any of {listing(chosen)}.",
        "Choose one with at=, which maps a key of the state to a path.",
    )


def name(
    stored: StoredOptimizer,
    live: Outlook,
    given: Any = None,
    rename: Renamer | None = None,
    prefixes: Collection[str] = (),
) -> Named:
    """`given` is `optimizer_names=`; `prefixes` are those under which models were found."""
    members = stored.members
    spelt = _spelling(stored, live, given, rename)
    if spelt is None:
        keys = optimizers.names_by_position(
            stored, _order(stored, live), live.shapes.__getitem__, live.frozen
        )
        return Named(stored.rekeyed(keys), {n: key for key, n in keys.items()}, [], True)
    wanted = {one: one for one in live.shapes} | live.aliases
    scope = Found("", {text: _Member(key) for key, text in spelt.items()})
    expected = (*(prefix for prefix in prefixes if prefix), "")
    match = Search(stored.where, wanted, rename, expected=expected, all_weights=True).within(scope)
    if match is None and members and live.shapes:
        raise MismatchError(
            f"none of the optimizer's parameters is there; it has {listing(spelt.values())}.",
            "Check that this is the right optimizer, or pass rename=.",
            stored.where,
        )
    keys, labels = {}, {}
    pairs = match.pairs.items() if match else ()
    # Of tied names, the one that has state counts.
    for one, leaf in sorted(pairs, key=lambda pair: not stored.state.get(pair[1].value.key)):
        if wanted[one] not in labels:
            keys[leaf.value.key], labels[wanted[one]] = wanted[one], leaf.value.key
        elif stored.state.get(leaf.value.key):
            raise MismatchError(
                f"{listing([wanted[one], one])} each have optimizer state, but they are tied in "
                "the target.",
                "Untie them in the model, or rename one of them to None with rename=.",
                stored.where,
            )
    unexpected = [
        text
        for key, text in spelt.items()
        if key not in keys and stored.state.get(key) and not _is_dropped(text, match, rename)
    ]
    return Named(stored.rekeyed(keys), labels, unexpected)


def _spelling(
    stored: StoredOptimizer, live: Outlook, given: Any, rename: Renamer | None
) -> dict[Any, str] | None:
    """The stored name of each member. None if there is only its position to go by."""
    if stored.by_name:
        return {key: key for key in stored.members}
    if given is None and rename is None and optimizers.ends_of_names(stored, live.groups or ()):
        # Unless they are whole names of other parameters, which would then be the ones meant.
        stated = [one for group in stored.groups for one in group["param_names"]]
        if len(set(stated)) < len(stated) or not all(one in live.shapes for one in stated):
            return None
    return optimizers.stated_names(stored, given)


@dataclass(frozen=True)
class _Member:
    key: Any


def _is_dropped(text: str, match: Any, rename: Renamer | None) -> bool:
    inner = text.removeprefix(f"{match.label}.") if match else text
    return (
        rename is not None
        and inner not in (match.rest if match else ())
        and (rename(text) is None or (inner != text and rename(inner) is None))
    )


def _order(stored: StoredOptimizer, live: Outlook) -> Sequence[Sequence[str]]:
    if live.groups is None:
        raise MismatchError(
            "the optimizer state is keyed by position, and each pipeline stage, or each optimizer "
            "of the list, has only some of the parameters.",
            "Pass optimizer_names= with the name of each saved parameter, in the order of the "
            "saved groups. Give optimizers that were saved apart a key each.",
            stored.where,
        )
    return live.groups


def require_saved_order(
    where: str, group: Sequence[str], places: Mapping[str, tuple[int, int]]
) -> None:
    """Refuse ids for a group that follows a model whose modules have since changed places.

    `places` has where each parameter comes in the live model, and its module in the saved one.
    """
    known = [one for one in group if one in places]
    neighbours = list(pairwise(known))
    if any(places[a][0] > places[b][0] for a, b in neighbours):
        return  # the program chose this order itself
    if swapped := next(((a, b) for a, b in neighbours if places[a][1] > places[b][1]), None):
        raise MismatchError(
            f"the optimizer state is keyed by position, and {listing(swapped)} came in the other "
            "order in the saved model.",
            "Pass optimizer_names= with the name of each saved parameter, in the order of the "
            "saved groups.",
            where,
        )


def for_schedulers(named: Named, groups: Sequence[Sequence[str]], states: Sequence[Any]) -> Named:
    """`named` without the groups of other optimizers, which a list is merged with on saving.

    That holds only if the stored `states` of this one's schedulers show just the groups left.
    """
    mine = {one for group in groups for one in group}
    kept = [group for group in named.stored.groups if mine.intersection(group.get("params", ()))]
    for state in states:
        shown = [key for key in _RATES if isinstance(state, dict) and key in state]
        if not shown or not all(
            optimizers.same(tree.fetched(state[key]), [group.get(_RATES[key]) for group in kept])
            for key in shown
        ):
            return named
    return replace(named, stored=replace(named.stored, groups=kept))


def strays(stored: StoredOptimizer, groups: Sequence[Sequence[str]]) -> list[int]:
    """The live groups that have stored state, and none of whose members is in a stored group.

    Stock DCP keeps the groups of only one pipeline stage.
    """
    if not all("params" in group for group in stored.groups):
        return []
    listed = {key for group in stored.groups for key in group["params"]}
    return [
        number
        for number, members in enumerate(groups)
        if listed.isdisjoint(members) and any(stored.state.get(one) for one in members)
    ]


def group_sources(
    stored: StoredOptimizer, groups: Sequence[Sequence[str]]
) -> list[list[int]] | None:
    """For each live group, the stored groups that its parameters were in. None if not known."""
    if not all("params" in group for group in stored.groups):
        return [[0] for _ in groups] if len(stored.groups) == 1 else None
    home = {key: number for number, group in enumerate(stored.groups) for key in group["params"]}
    is_aligned = stored.grouped and len(groups) == len(stored.groups)
    if (lost := strays(stored, groups)) and not is_aligned:
        return None
    sources = []
    for number, members in enumerate(groups):
        found = sorted({home[one] for one in members if one in home})
        if number in lost:
            found = [number]
        elif not found and is_aligned and not (members and stored.groups[number]["params"]):
            found = [number]  # an empty group has nothing but its position
        sources.append(found)
    return sources


def ungrouped(stored: StoredOptimizer) -> MismatchError:
    return MismatchError(
        "the checkpoint does not say which group each parameter was in.",
        'Pass hyperparameters="keep" to reshard.load, for the moments alone.',
        stored.where,
    )


def settings_of(stored: StoredOptimizer, sources: Sequence[int], number: int) -> Mapping[str, Any]:
    """The one set of values that live group `number` gets."""
    found = [optimizers.settings(stored.groups[source]) for source in sources]
    found = [{k: v for k, v in one.items() if k not in TARGET_SETTINGS} for one in found]
    torn = [
        key
        for key in dict.fromkeys(key for one in found for key in one)
        if not all(key in one and optimizers.same(one[key], found[0].get(key)) for one in found)
    ]
    if torn:
        raise MismatchError(
            f"group {number} of the optimizer holds parameters from the saved groups "
            f"{listing(sources)}, which differ in {listing(torn)}.",
            'Group the parameters as they were saved, or pass hyperparameters="keep" for the '
            "moments alone.",
            stored.where,
        )
    return found[0] if found else {}
