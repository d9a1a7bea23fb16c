"""Finding each entry of the target in the checkpoint, and handing it to its planner."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from reshard.core import finding, optimizers, tree
from reshard.core.errors import MismatchError, listing, printable
from reshard.core.finding import Found
from reshard.core.index import Index
from reshard.core.matching import Match, Search
from reshard.core.names import Renamer, join
from reshard.core.team import Team
from reshard.core.tree import Path, dotted
from reshard.training import optimizer_matching, restore_values, restore_weights
from reshard.training.census import Census
from reshard.training.entries import Entries
from reshard.training.optimizer_matching import Named
from reshard.training.plan import Plan
from reshard.training.restore_optimizer import Restorer


@dataclass(frozen=True)
class Choices:
    """The arguments of `load` that steer the matching."""

    at: Mapping[Path, str]
    rename: Renamer | None
    optimizer_names: Any
    keep_settings: bool


def paths_for(at: Any, entries: Entries, census: Census) -> dict[Path, str]:
    """An `at=` argument by entry. "model" and "optimizer" also mean the only one of their kind."""
    known: dict[Any, Path] = {}
    for kind, paths in (("model", list(census.ties)), ("optimizer", list(census.optimizers))):
        known |= {kind: paths[0]} if len(paths) == 1 else {}
    known |= {dotted(path): path for path in [*census.ties, *census.optimizers, *entries.paths]}
    if isinstance(at, str):
        at = {dotted(entries.paths[0]) if len(entries.paths) == 1 else "model": at}
    if strays := [key for key in at or () if str(key) not in known]:
        raise MismatchError(
            f"at= names {listing(strays)}, but the state has {listing(map(dotted, entries.paths))}."
            "\nIts keys are those of the state, and its values are paths in the checkpoint."
        )
    return {known[str(key)]: place for key, place in (at or {}).items()}


class Matcher:
    def __init__(
        self,
        plan: Plan,
        index: Index,
        entries: Entries,
        census: Census,
        choices: Choices,
        team: Team,
    ) -> None:
        self._plan, self._index, self._entries = plan, index, entries
        self._census, self._choices, self._team = census, choices, team
        self._found: dict[Path, Found | None] = {}
        self._served: dict[Path, set[str]] = {}  # the stored paths that each entry has taken
        self._prefixes: list[str] = []

    def run(self) -> None:
        entries = self._entries
        for path in entries.paths:
            with self._plan.collecting():
                self._look_up(path)
        # Models first: optimizers follow their prefixes. Of those, first the ones that are named.
        order = sorted(self._found, key=lambda p: (p not in entries.weights, not self._found[p]))
        for path in order:
            with self._plan.collecting():
                self._restore(path)

    def _look_up(self, path: Path) -> None:
        root = self._index.tree
        if (place := self._choices.at.get(path)) is None:
            found = finding.by_key(root, path)
        elif (found := finding.by_dotted(root, place)) is None:
            raise MismatchError(
                f'{self._plan.where}: at= names "{printable(place)}", and there is nothing there.\n'
                + finding.contents(root)
            )
        self._found[path] = found
        if found and found.label:
            inner = [join(found.label, key) for key in found.node] if found.prefix else []
            self._served[path] = {found.label, *inner}

    def _taken(self, path: Path) -> set[str]:
        if path in self._choices.at:
            return set()
        return set().union(*(served for other, served in self._served.items() if other != path))

    def _restore(self, path: Path) -> None:
        plan, entries, found = self._plan, self._entries, self._found[path]
        if path in entries.weights:
            return self._model(path)
        if path in entries.optimizers:
            return self._optimizer(path)
        if found is None:
            places = finding.places_of(self._index.tree, path[-1])
            hint = f"It may be {listing(places)}." if places else finding.contents(self._index.tree)
            raise self._nothing(path, hint)
        plan.findings.sources[dotted(path)] = found.label
        if path in entries.tensors:
            restore_values.tensor(plan, entries.tensors[path], found)
        elif path in entries.per_rank:
            marked = entries.per_rank[path]
            restore_values.per_rank(plan, marked, dotted(path), found, self._index, self._team)
        elif path in entries.stateful:
            restore_values.stateful(plan, entries, path, found)
        else:
            restore_values.value(plan, entries, path, found)

    def _nothing(self, path: Path, hint: str) -> MismatchError:
        what = f'"{printable(dotted(path))}"' if path else "the target"
        return MismatchError(
            f"{self._plan.where}: nothing in the checkpoint matches {what}. {hint}\nCheck that "
            "this is the right checkpoint. Say where the entry is with at=, give its stored names "
            "with rename=, or leave it out of the state."
        )

    def _model(self, path: Path) -> None:
        entry, ties = dotted(path), self._census.ties[path]
        match = self._find_model(path)
        self._served[path] = {leaf.stored for leaf in match.pairs.values()}
        self._prefixes.append(match.prefix)
        findings = self._plan.findings
        findings.sources[entry] = match.label
        findings.renamed |= {join(entry, a): join(entry, b) for a, b in match.renamed.items()}
        restore_weights.restore(self._plan, self._entries.weights[path], entry, match, ties)

    def _find_model(self, path: Path) -> Match:
        root, found, ties = self._index.tree, self._found[path], self._census.ties[path]
        where = (
            f'{self._plan.where}: "{dotted(path)}"' if path else f"{self._plan.where}: the model"
        )
        search = Search(where, ties, self._choices.rename, self._taken(path))
        if not ties:  # a module with no state
            return search.at_top(found or Found("", {}))
        match = found and search.within(found)
        if not match and path and path not in self._choices.at:
            match = search.within(Found("", root), anywhere=True)
        if not match and found and "" in (h.prefix for h in self._entries.weights[path].hooked):
            match = search.at_top(found)  # its hooks may know older names
        if not match:
            stored = [dotted(at) for at, _ in tree.tensors(found.node if found else root)]
            hint = f"It needs names such as {listing(list(ties)[:3])}"
            hint += f", and the checkpoint has such as {listing(stored[:3])}." if stored else "."
            raise self._nothing(path, hint)
        return match

    def _optimizer(self, path: Path) -> None:
        entry, findings = dotted(path), self._plan.findings
        label, named = self._find_optimizer(path)
        self._served[path] = {label}
        findings.sources[entry], findings.unexpected[entry] = label, named.unexpected
        findings.by_position += [entry] if named.by_position else []
        steered = [getattr(one, "optimizer", None) for one in self._entries.stateful.values()]
        steered += [
            getattr(o, "optimizer", None)
            for v in self._entries.values.values()
            for _, o in tree.leaves(v)
        ]
        for live in self._entries.optimizers[path]:
            has_scheduler = any(one is live.optimizer for one in steered)
            restorer = Restorer(self._plan, live, named, entry, label)
            restorer.restore(self._choices.keep_settings, has_scheduler)

    def _find_optimizer(self, path: Path) -> tuple[str, Named]:
        root, is_placed = self._index.tree, path in self._choices.at
        found = optimizer_matching.candidates(root, self._found[path], is_placed, self._taken(path))
        if not found:
            raise self._nothing(path, "It holds no optimizer state that is free for it.")
        where = f'{self._plan.where}: "{printable(dotted(path))}"'
        live = self._census.optimizers[path]
        return optimizer_matching.choose(found, partial(self._name, path), live, where)

    def _name(self, path: Path, label: str, node: dict) -> Named:
        stored = optimizers.read(
            node, f"{self._plan.where}: {label}" if label else self._plan.where
        )
        given, rename = self._choices.optimizer_names, self._choices.rename
        if isinstance(given, Mapping) and all(isinstance(key, str) for key in given):
            given = given.get(dotted(path))  # one list for each optimizer, by its key in the state
        live = self._census.optimizers[path]
        return optimizer_matching.name(stored, live, given, rename, self._prefixes)
