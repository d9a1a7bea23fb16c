"""Which stored optimizer each live one gets, once the models have their places."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reshard.core import tree
from reshard.core.errors import MismatchError, extended, listing
from reshard.core.tree import Path, dotted
from reshard.naming import evidence, lookup, optimizer_ids, optimizers, positions
from reshard.naming.choices import is_position
from reshard.naming.lookup import Found
from reshard.naming.matching import Leaf, Match, Search
from reshard.naming.names import is_within, join, owner
from reshard.naming.optimizer_ids import Named
from reshard.naming.owners import Twins, is_just_the_model
from reshard.naming.placing import Placing, leaves_of
from reshard.naming.positions import Home
from reshard.naming.targets import MODEL, OPTIMIZER, WantedModel, WantedOptimizer


def place(placing: Placing, path: Path) -> None:
    live, items = (placing.target.optimizers[path], placing.target.lists.get(path, ()))
    found = _candidates(placing, path, _homes(placing, live))
    is_all_here = {name for one in items for name in one.shapes} == live.shapes.keys()
    holder = owner(next(iter(found)))
    if items and is_all_here and list(found) == [join(holder, str(at)) for at in range(len(items))]:
        chosen = [(at, _name(placing, path, one, at, found[at])) for one, at in zip(items, found)]
    else:
        chosen = [_fitting(placing, path, live, found)]
    placing.result.optimizers[path] = chosen
    placing.result.served[path] = {label for label, _ in chosen}


def _homes(placing: Placing, live: WantedOptimizer) -> list[Home]:
    homes = []
    for path, names in live.homes.items():
        if match := placing.result.models.get(path):
            homes.append(Home(dotted(path), placing.target.models[path], match, names))
        elif found := placing.result.others.get(path):  # a parameter that is an entry by itself
            leaves = {"": Leaf((), "", found.label, found.node, True)}
            match = Match(found.label, "", leaves, {}, leaves)
            homes.append(Home(dotted(path), WantedModel({"": ""}), match, names))
    return homes


def _translated_home(placing: Placing, path: Path, live: WantedOptimizer, node: dict) -> list[Home]:
    """State lies as its weights do, also where `model=` stands for them and none is loaded."""
    if not (live.model and placing.choices.translator):
        return []
    search = Search(placing.called(path), live.model.ties, placing.rename, any_rival=True)
    own = lookup.by_dotted(placing.root, evidence.of(node).model or MODEL)
    scope, match = own or Found("", placing.root), None
    with suppress(MismatchError):
        match = search.within(scope)
    match = placing.choices.translator(path, search, [scope], match)
    names = {name: name for name in live.shapes}
    return [Home("", live.model, match, names)] if match and match.translated else []


def _unloaded_home(placing: Placing, live: WantedOptimizer) -> list[Home]:
    """Weights show the order that they were saved in, also where they are not asked for."""
    if not live.has_names:
        loaded = placing.result.models.items()
        return [Home(dotted(at), placing.target.models[at], match, {}) for at, match in loaded]
    # Without the model, only the order within each group is known, and it may be the program's.
    listed = [name for group in reversed(live.groups or ()) for name in group]
    model = live.model or WantedModel({name: name for name in listed})
    search = Search(placing.where, model.ties, placing.rename, any_rival=True)
    with suppress(MismatchError):
        match = search.within(Found("", placing.root))
        if match and live.shapes.keys() <= match.pairs.keys():
            match = match if live.model else replace(match, modules={})
            return [Home("", model, match, {name: name for name in live.shapes})]
    return []


def _candidates(placing: Placing, path: Path, homes: list[Home]) -> dict[str, Any]:
    """The stored optimizers at an entry's own place or, if it has none, all that are free."""
    own = _optimizers_in(placing.found[path])
    if path in placing.at:
        if not own:
            raise placing.absent(path, f'There is no optimizer at "{placing.at[path]}".')
        return own
    every, taken = _optimizers_in(Found("", placing.root)), placing.taken(path)
    free = {at: one for at, one in every.items() if not _lies_in(at, taken)}
    own_leaves = {h.match.label: leaves_of(h.match) for h in homes}
    models = {label: [leaf.value for leaf in leaves] for label, leaves in own_leaves.items()}
    twins = Twins.of(placing.root, models)
    owners = {at: twins.owner(at, one) for at, one in (every | own).items()}
    mine = {at: one for at, one in every.items() if twins.is_mine(owners[at])}
    entries = [home.entry for home in homes]
    is_as_saved = entries == list(models)

    def may_take(at: str) -> bool:
        if not twins.is_anothers(owner := owners[at]):
            return True
        if not own or (mine and not is_as_saved):
            return False
        # Under its own key, it is the program's. at= may give its model other weights.
        is_loaded = any(match.label == owner for match in placing.result.models.values())
        is_guess = is_as_saved and is_loaded and not evidence.of(own[at]).model
        return is_guess or owner in entries or all(map(is_just_the_model, [owner, *entries]))

    found = {at: one for at, one in (own or free).items() if may_take(at)}
    if found := found or (mine if own else {}):
        return found
    if own or free:
        raise _anothers(placing, {at: owners[at] for at in own or free}, models)
    hint = _all_taken(placing, path, every) if every else "It holds no optimizer state."
    raise placing.absent(path, hint)


def _all_taken(placing: Placing, path: Path, labels: Collection[str]) -> str:
    takers = listing(
        f'"{dotted(other)}"'
        for other, served in placing.result.served.items()
        if other != path and any(_lies_in(label, served) for label in labels)
    )
    what = "only optimizer was" if len(labels) == 1 else "optimizers were"
    return f"The checkpoint's {what} matched to {takers}, so none is left for this entry."


def _fitting(
    placing: Placing, path: Path, live: WantedOptimizer, found: dict[str, Any]
) -> tuple[str, Named]:
    """The one candidate that fits. One with just the live parameters beats those with some."""
    fitting, faults = {}, []
    for label, node in found.items():
        try:
            fitting[label] = _name(placing, path, live, label, node)
        except MismatchError as error:
            faults.append(error)
    wanted = live.shapes.keys()
    exact = {k: n for k, n in fitting.items() if not n.unexpected and wanted <= n.labels.keys()}
    # One that fits but for a doubt about its order is still a rival.
    doubted = [error for error in faults if isinstance(error, positions.OrderInDoubt)]
    if len(chosen := exact or fitting) == 1 and not doubted:
        return next(iter(chosen.items()))
    if len(chosen) < 2:
        raise extended(*doubted or faults)
    raise MismatchError(
        f"{placing.called(path)} could come from any of {listing(chosen)}.",
        "Choose one with at=, which maps a key of the state to a path.",
    )


def _name(placing: Placing, path: Path, live: WantedOptimizer, label: str, node: dict) -> Named:
    stored = optimizers.read(node, f"{placing.where}: {label}" if label else placing.where)
    alone = [OPTIMIZER] * (len(placing.target.optimizers) == 1)
    given, homes = (placing.choices.names_for(dotted(path), label, *alone), _homes(placing, live))
    if given is None or is_position(given):
        stored = placing.prepare(stored, label, live, homes)
    rename, homes = placing.rename, homes or _translated_home(placing, path, live, node)
    for home in homes:
        how, listed = home.match.translated, None if is_position(given) else given
        if how and (respelt := how.optimizer(stored, listed, home.entry)):
            stored, given, rename = respelt, None, None
    witnesses = homes or ([] if stored.by_name else _unloaded_home(placing, live))
    named = optimizer_ids.name(stored, live, witnesses, given, rename)
    if len(homes) == 1 and path not in placing.at:
        _require_own_names(placing, named.prefix, homes[0].match, label)
    return named


def _require_own_names(placing: Placing, prefix: str, match: Match, label: str) -> None:
    """Where an optimizer's names begin with a model's key, they show whose it is."""
    holder = match.label.removesuffix(match.prefix).rstrip(".")
    for other in (join(holder, prefix), prefix) if prefix else ():
        if is_within(match.label, other) or (is_within(other, match.label) and match.label):
            return
        if lookup.by_dotted(placing.root, other):
            raise _anothers(placing, {label: other}, [match.label])


def _anothers(
    placing: Placing, owners: Mapping[str, str | None], loaded: Collection[str]
) -> MismatchError:
    found = listing(f'"{label}" was saved with "{model}"' for label, model in owners.items())
    return MismatchError(
        f"the optimizer {found}, but its model in the state is loaded from {listing(loaded)}.",
        "Leave the optimizer out of the state, or name a stored one in at= to take it anyway.",
        placing.where,
    )


def _optimizers_in(scope: Found | None) -> dict[str, Any]:
    paths = optimizers.find(scope.node) if scope else ()
    return {join(scope.label, dotted(at)): tree.get(scope.node, at) for at in paths if scope}


def _lies_in(label: str, taken: Collection[str]) -> bool:
    parts = label.split(".")
    return any(".".join(parts[:length]) in taken for length in range(1, len(parts) + 1))
