"""Finding each entry of a target in a stored tree: `at=` first, then its key, then its names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from reshard.core import tree
from reshard.core.errors import MismatchError, ReshardError, extended, listing
from reshard.core.index import Index
from reshard.core.tree import Path, dotted
from reshard.naming import (
    adapters,
    evidence,
    lookup,
    optimizer_ids,
    optimizers,
    parts,
    positions,
    renaming,
)
from reshard.naming.choices import Choices, is_position
from reshard.naming.lookup import Found
from reshard.naming.matching import Leaf, Match, Search
from reshard.naming.names import is_within, join, owner, plain
from reshard.naming.optimizer_ids import Named
from reshard.naming.optimizers import StoredOptimizer
from reshard.naming.owners import Twins, is_just_the_model
from reshard.naming.positions import Home
from reshard.naming.targets import MODEL, OPTIMIZER, Target, WantedModel, WantedOptimizer

#: Gives a stored optimizer, at a label, the names that were known before the target was.
Prepare = Callable[[StoredOptimizer, str, WantedOptimizer, list[Home]], StoredOptimizer]


class Absent(MismatchError):
    """The checkpoint has nothing for an entry."""


@dataclass(frozen=True)
class Placement:
    """Each entry of the target is in one of the first four."""

    models: dict[Path, Match] = field(default_factory=dict)
    #: With the stored label, for each optimizer of a list; or once, if they share a stored one.
    optimizers: dict[Path, list[tuple[str, Named]]] = field(default_factory=dict)
    others: dict[Path, Found] = field(default_factory=dict)
    faults: dict[Path, ReshardError] = field(default_factory=dict)
    #: The stored paths that each entry has taken.
    served: dict[Path, set[str]] = field(default_factory=dict)
    #: Those that were in force.
    choices: Choices = field(default_factory=Choices)

    def stored_names(self) -> list[str]:
        """All that a rule of `rename=` could have matched."""
        matches = self.models.values()
        stored = [(one.prefix, name) for one in matches for name in (one.translated or one).stored]
        found = [name for _, name in stored] + [join(*pair) for pair in stored]
        named = [one for chosen in self.optimizers.values() for _, one in chosen]
        return found + [name for one in named for name in one.spelt]


def place(index: Index, target: Target, choices: Choices, prepare: Prepare) -> Placement:
    return _Placer(index, target, choices, prepare).run()


def paths_for(at: Mapping[str, str], target: Target) -> dict[Path, str]:
    """`at=` by entry. A key is an entry, what holds some, or the kind of one that is alone."""
    paths = list(dict.fromkeys([*target.paths, *target.models, *target.optimizers]))
    known = (
        {dotted(path[:n]): path[:n] for path in paths for n in range(len(path) + 1)} if at else {}
    )
    # A dict with one tensor in it, such as a random state, is seldom what "model" means.
    models = [path for path, one in target.models.items() if len(one.ties) > 1] or target.models
    for kind, found in ((MODEL, models), (OPTIMIZER, target.optimizers)):
        only = [path for path in found if len(found) == 1 or path[-1:] == (kind,)]
        if len(only) == 1:
            known.setdefault(kind, only[0])
    if strays := [key for key in at if str(key) not in known]:
        raise MismatchError(
            f"at= names {listing(strays)}, but the state has {listing(map(dotted, paths))}.",
            "Its keys are those of the state, and its values are paths in the checkpoint.",
        )
    given = {known[str(key)]: label for key, label in at.items()}
    return {
        path: join(given[path[:n]], dotted(path[n:]))
        for path in (paths if given else ())
        for n in range(len(path) + 1)
        if path[:n] in given
    }


class _Placer:
    def __init__(self, index: Index, target: Target, choices: Choices, prepare: Prepare) -> None:
        self._index, self._root, self._where = index, index.tree, index.where
        self._target, self._choices, self._prepare = target, choices, prepare
        self._at = paths_for(choices.at, target)
        self._rename = None if choices.rename is None else renaming.renamer(choices.rename)
        self._found: dict[Path, Found | None] = {}
        self._result = Placement(choices=choices)

    def run(self) -> Placement:
        models, stepped = self._target.models, self._target.optimizers
        if self._choices.adapter_name is not None and not any(self._target.adapters.values()):
            raise MismatchError("adapter_name= is given, and the target has no PEFT adapter.")
        known = dict.fromkeys(map(dotted, (*self._target.paths, *models, *stepped)))
        optional = self._choices.optional
        if strays := [one for one in optional if not any(is_within(key, one) for key in known)]:
            cause = f"optional= names {listing(strays)}, but the state has {listing(known)}."
            raise MismatchError(cause, "It takes keys of the state.")
        self._choices.require_used(map(dotted, stepped), self._root, self._where)
        for path in self._target.paths:
            with self._noting(path):
                self._look_up(path)
        # Optimizers follow the other entries. What has its own key goes before any search.
        order = sorted(self._found, key=lambda p: (p in stepped, not self._found[p]))
        for path in (path for path in order if path in models):
            with self._noting(path):
                self._model(path, self._rename)
        for path in (path for path in order if path in models and self._rename):
            with self._noting(path):
                self._follow(path)
        for path in (path for path in order if path not in models):
            with self._noting(path):
                (self._optimizer if path in stepped else self._other)(path)
        return self._result

    @contextmanager
    def _noting(self, path: Path) -> Iterator[None]:
        try:
            yield
        except ReshardError as error:
            self._result.faults[path] = error

    def _look_up(self, path: Path) -> None:
        if (label := self._at.get(path)) is None:
            found = lookup.by_key(self._root, path)
        elif (found := lookup.by_dotted(self._root, label)) is None:
            kind = MismatchError if label in self._choices.at.values() else Absent
            cause = f'at= names "{label}", and there is nothing there.'
            raise kind(cause, lookup.contents(self._root), self._where)
        self._found[path] = found
        if found and found.label:
            inner = [join(found.label, key) for key in found.node] if found.prefix else []
            self._result.served[path] = {found.label, *inner}

    def _taken(self, path: Path) -> set[str]:
        others = (served for other, served in self._result.served.items() if other != path)
        return set() if path in self._at else set().union(*others)

    def _called(self, path: Path) -> str:
        return f'{self._where}: "{dotted(path)}"' if path else f"{self._where}: the target"

    def _absent(self, path: Path, hint: str) -> Absent:
        what = f'"{dotted(path)}"' if path else "the target"
        return Absent(
            f"nothing in the checkpoint matches {what}. {hint}",
            "Check that this is the right checkpoint. Say where the entry is with at=, give its "
            "stored names with rename=, or leave it out of the state.",
            self._where,
        )

    def _other(self, path: Path) -> None:
        if (found := self._found[path]) is None:
            places = lookup.places_of(self._root, path[-1])
            hint = f"It may be {listing(places)}." if places else lookup.contents(self._root)
            raise self._absent(path, hint)
        for match in self._result.models.values() if self._rename else ():
            stored = match.stored.items()
            shapes = {plain(name): getattr(leaf.value, "shape", None) for name, leaf in stored}
            node = renaming.in_copies(found.node, match.moves, shapes, self._where)
            if node is not found.node:
                found = found._replace(node=node)
                break
        self._result.others[path] = found

    def _follow(self, path: Path) -> None:
        """A copy of a model is renamed alike, though the rule spells a wrapper that it lacks."""
        matches, ties = self._result.models, self._target.models[path].ties
        if path in matches and matches[path].moves:
            return
        for at, match in list(matches.items()):
            like = dict.fromkeys(self._target.models[at].ties)
            if match.moves and renaming.copies(like, dict.fromkeys(ties)):
                self._model(path, renaming.following(match.moves, None))
                self._result.faults.pop(path, None)
                return

    def _model(self, path: Path, rename: renaming.Renamer | None) -> None:
        wanted, found = self._target.models[path], self._found[path]
        ties = wanted.ties
        if rename:
            others = [one.ties for at, one in self._target.models.items() if at != path]
            rename = renaming.reaching(rename, ties, renaming.holders(ties, others))
            rename = renaming.with_averages(rename, ties)
        search = Search(self._called(path), ties, rename, {*self._taken(path), adapters.BY_NAME})
        found, everything = found and _merged(found, wanted), Found("", self._root)
        # An optional model must not be filled from some other that nobody asked for.
        may_search = bool(path) and path not in self._at and not self._choices.is_optional(path)
        is_asked = found or may_search or not path
        if is_asked and path not in self._at and (whole := parts.as_one(self._root, ties)):
            found, may_search = Found("", whole), False
        scopes = [found] if found else []
        scopes += [everything] * (may_search and not (found and not found.prefix))
        translator = self._choices.translator or (lambda path, search, scopes, match: match)
        try:
            match = _as_stored(search, found, everything if may_search else None)
        except MismatchError:  # a few names may fit anywhere, where the others are spelt apart
            match = translator(path, search, scopes, None)
            if not match or match.rest:
                raise
        else:
            match = self._adapter(path, search, found or everything, match) or match
            match = translator(path, search, scopes, match)
        if not match and wanted.hooked:  # its hooks may know older names
            match = search.at_top(found or everything)
            match = (
                match if any(is_within(n, m) for n in match.rest for m in wanted.hooked) else None
            )
        if not match:
            stored = [dotted(at) for at, _ in tree.tensors((found or everything).node)]
            hint = f"It needs names such as {listing(list(ties)[:3])}"
            hint += (
                f", and the checkpoint has names such as {listing(stored[:3])}." if stored else "."
            )
            raise self._absent(path, hint)
        self._result.models[path] = match
        self._result.served[path] = {leaf.stored for leaf in _leaves_of(match)}

    def _adapter(self, path: Path, search: Search, at: Found, plain: Match | None) -> Match | None:
        """PEFT's spelling counts where it finds all that the model's own does, and more."""
        live, chosen = self._target.adapters.get(path), self._choices.adapter_name
        known = plain.pairs if plain else {}
        if not live or (chosen is None and search.is_filled_by(known)):
            return None
        match = adapters.find(search, at, self._index, live, chosen)
        if match and plain:
            match = adapters.with_others(match, plain, live)
        taken = {leaf.stored for leaf in match.pairs.values()} if match else ()
        return match if chosen or all(leaf.stored in taken for leaf in known.values()) else None

    def _homes(self, live: WantedOptimizer) -> list[Home]:
        homes = []
        for path, names in live.homes.items():
            if match := self._result.models.get(path):
                homes.append(Home(dotted(path), self._target.models[path], match, names))
            elif found := self._result.others.get(path):  # a parameter that is an entry by itself
                leaves = {"": Leaf((), "", found.label, found.node, True)}
                match = Match(found.label, "", leaves, {}, leaves)
                homes.append(Home(dotted(path), WantedModel({"": ""}), match, names))
        return homes

    def _translated_home(self, path: Path, live: WantedOptimizer, node: dict) -> list[Home]:
        """State lies as its weights do, also where `model=` stands for them and none is loaded."""
        if not (live.model and self._choices.translator):
            return []
        search = Search(self._called(path), live.model.ties, self._rename, any_rival=True)
        own = lookup.by_dotted(self._root, evidence.of(node).model or MODEL)
        scope, match = own or Found("", self._root), None
        with suppress(MismatchError):
            match = search.within(scope)
        match = self._choices.translator(path, search, [scope], match)
        names = {name: name for name in live.shapes}
        return [Home("", live.model, match, names)] if match and match.translated else []

    def _unloaded_home(self, live: WantedOptimizer) -> list[Home]:
        """Weights show the order that they were saved in, also where they are not asked for."""
        if not live.has_names:
            loaded = self._result.models.items()
            return [Home(dotted(at), self._target.models[at], match, {}) for at, match in loaded]
        # Without the model, only the order within each group is known, and it may be the program's.
        listed = [name for group in reversed(live.groups or ()) for name in group]
        model = live.model or WantedModel({name: name for name in listed})
        search = Search(self._where, model.ties, self._rename, any_rival=True)
        with suppress(MismatchError):
            match = search.within(Found("", self._root))
            if match and live.shapes.keys() <= match.pairs.keys():
                match = match if live.model else replace(match, modules={})
                return [Home("", model, match, {name: name for name in live.shapes})]
        return []

    def _optimizer(self, path: Path) -> None:
        live, items = self._target.optimizers[path], self._target.lists.get(path, ())
        found = self._candidates(path, self._homes(live))
        is_all_here = {name for one in items for name in one.shapes} == live.shapes.keys()
        holder = owner(next(iter(found)))
        if (
            items
            and is_all_here
            and list(found) == [join(holder, str(at)) for at in range(len(items))]
        ):
            chosen = [(at, self._name(path, one, at, found[at])) for one, at in zip(items, found)]
        else:
            chosen = [self._fitting(path, live, found)]
        self._result.optimizers[path] = chosen
        self._result.served[path] = {label for label, _ in chosen}

    def _candidates(self, path: Path, homes: list[Home]) -> dict[str, Any]:
        """The stored optimizers at an entry's own place or, if it has none, all that are free."""
        own = _optimizers_in(self._found[path])
        if path in self._at:
            if not own:
                raise self._absent(path, f'There is no optimizer at "{self._at[path]}".')
            return own
        every, taken = _optimizers_in(Found("", self._root)), self._taken(path)
        free = {at: one for at, one in every.items() if not _lies_in(at, taken)}
        own_leaves = {h.match.label: _leaves_of(h.match) for h in homes}
        models = {label: [leaf.value for leaf in leaves] for label, leaves in own_leaves.items()}
        twins = Twins.of(self._root, models)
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
            is_loaded = any(match.label == owner for match in self._result.models.values())
            is_guess = is_as_saved and is_loaded and not evidence.of(own[at]).model
            return is_guess or owner in entries or all(map(is_just_the_model, [owner, *entries]))

        found = {at: one for at, one in (own or free).items() if may_take(at)}
        if found := found or (mine if own else {}):
            return found
        if own or free:
            raise self._anothers({at: owners[at] for at in own or free}, models)
        hint = self._all_taken(path, every) if every else "It holds no optimizer state."
        raise self._absent(path, " ".join([hint, *self._index.notes]))

    def _all_taken(self, path: Path, labels: Collection[str]) -> str:
        takers = listing(
            f'"{dotted(other)}"'
            for other, served in self._result.served.items()
            if other != path and any(_lies_in(label, served) for label in labels)
        )
        what = "only optimizer was" if len(labels) == 1 else "optimizers were"
        return f"The checkpoint's {what} matched to {takers}, so none is left for this entry."

    def _fitting(
        self, path: Path, live: WantedOptimizer, found: dict[str, Any]
    ) -> tuple[str, Named]:
        """The one candidate that fits. One with just the live parameters beats those with some."""
        fitting, faults = {}, []
        for label, node in found.items():
            try:
                fitting[label] = self._name(path, live, label, node)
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
            f"{self._called(path)} could come from any of {listing(chosen)}.",
            "Choose one with at=, which maps a key of the state to a path.",
        )

    def _name(self, path: Path, live: WantedOptimizer, label: str, node: dict) -> Named:
        stored = optimizers.read(node, f"{self._where}: {label}" if label else self._where)
        alone = [OPTIMIZER] * (len(self._target.optimizers) == 1)
        given, homes = self._choices.names_for(dotted(path), label, *alone), self._homes(live)
        if given is None or is_position(given):
            stored = self._prepare(stored, label, live, homes)
        rename, homes = self._rename, homes or self._translated_home(path, live, node)
        for home in homes:
            how, listed = home.match.translated, None if is_position(given) else given
            if how and (respelt := how.optimizer(stored, listed, home.entry)):
                stored, given, rename = respelt, None, None
        witnesses = homes or ([] if stored.by_name else self._unloaded_home(live))
        named = optimizer_ids.name(stored, live, witnesses, given, rename)
        if len(homes) == 1 and path not in self._at:
            self._require_own_names(named.prefix, homes[0].match, label)
        return named

    def _require_own_names(self, prefix: str, match: Match, label: str) -> None:
        """Where an optimizer's names begin with a model's key, they show whose it is."""
        holder = match.label.removesuffix(match.prefix).rstrip(".")
        for other in (join(holder, prefix), prefix) if prefix else ():
            if is_within(match.label, other) or (is_within(other, match.label) and match.label):
                return
            if lookup.by_dotted(self._root, other):
                raise self._anothers({label: other}, [match.label])

    def _anothers(self, owners: Mapping[str, str | None], loaded: Collection[str]) -> MismatchError:
        found = listing(f'"{label}" was saved with "{model}"' for label, model in owners.items())
        return MismatchError(
            f"the optimizer {found}, but its model in the state is loaded from {listing(loaded)}.",
            "Leave the optimizer out of the state, or name a stored one in at= to take it anyway.",
            self._where,
        )


def _leaves_of(match: Match) -> Collection[Leaf]:
    """The stored weights that a match takes."""
    return (match.translated.stored if match.translated else match.pairs).values()


def _as_stored(search: Search, found: Found | None, everything: Found | None) -> Match | None:
    """A model's names at its own place, or else in `everything`."""
    ties = search.wanted
    match = found and search.within(found) if ties else search.at_top(found or Found("", {}))
    if everything and not match:
        return search.within(everything, anywhere=True)
    if everything and match and found and found.prefix and len(match.pairs) < len(ties):
        # The key only begins some flat names, so it may be a submodule's.
        wider = search.within(everything, anywhere=True)
        return wider if wider and len(wider.pairs) > len(match.pairs) else match
    return match


def _optimizers_in(scope: Found | None) -> dict[str, Any]:
    paths = optimizers.find(scope.node) if scope else ()
    return {join(scope.label, dotted(at)): tree.get(scope.node, at) for at in paths if scope}


def _lies_in(label: str, taken: Collection[str]) -> bool:
    parts = label.split(".")
    return any(".".join(parts[:length]) in taken for length in range(1, len(parts) + 1))


def _merged(found: Found, wanted: WantedModel) -> Found:
    """A list of modules is one model, whose names may have been saved as a list of state dicts."""
    items = [lookup.read(item) for _, item in tree.children(found.node)]
    is_parts = isinstance(found.node, list | tuple) and len(items) == wanted.parts > 1
    if is_parts and all(isinstance(item, dict) for item in items):
        merged = {name: value for item in items for name, value in item.items()}
        if len(merged) == sum(map(len, items)):
            return found._replace(node=merged)
    return found
