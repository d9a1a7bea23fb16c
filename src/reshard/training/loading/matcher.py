"""Finding each entry of the target in the checkpoint, and handing it to its planner."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from reshard.core import tree
from reshard.core.errors import MismatchError, listing, printable
from reshard.core.index import Index
from reshard.core.team import Team
from reshard.core.tree import Path, dotted
from reshard.naming import lookup, optimizer_matching, optimizers
from reshard.naming.lookup import Found
from reshard.naming.matching import Match, Search
from reshard.naming.names import Renamer, join
from reshard.naming.optimizer_matching import Named, Outlook
from reshard.training.live.census import Census, outlook
from reshard.training.live.entries import Entries
from reshard.training.live.live_optimizers import LiveOptimizer
from reshard.training.live.models import Slot
from reshard.training.loading import restore_values, restore_weights
from reshard.training.loading.plan import Plan
from reshard.training.loading.restore_optimizer import Restorer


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
            f"at= names {listing(strays)}, but the state has "
            f"{listing(map(dotted, entries.paths))}.",
            "Its keys are those of the state, and its values are paths in the checkpoint.",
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
        self._matches: dict[Path, Match] = {}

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
            found = lookup.by_key(root, path)
        elif (found := lookup.by_dotted(root, place)) is None:
            raise MismatchError(
                f'at= names "{place}", and there is nothing there.',
                lookup.contents(root),
                self._plan.where,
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
            places = lookup.places_of(self._index.tree, path[-1])
            hint = f"It may be {listing(places)}." if places else lookup.contents(self._index.tree)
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
            f"nothing in the checkpoint matches {what}. {hint}",
            "Check that this is the right checkpoint. Say where the entry is with at=, give its "
            "stored names with rename=, or leave it out of the state.",
            self._plan.where,
        )

    def _model(self, path: Path) -> None:
        entry, ties = dotted(path), self._census.ties[path]
        match = self._matches[path] = self._find_model(path)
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
        if path and path not in self._choices.at:
            if not match:
                match = search.within(Found("", root), anywhere=True)
            elif found and found.prefix and len(match.pairs) < len(ties):
                # The key only begins some flat names, so it may be a submodule's.
                wider = search.within(Found("", root), anywhere=True)
                match = wider if wider and len(wider.pairs) > len(match.pairs) else match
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
        label, chosen = self._find_optimizer(path)
        self._served[path] = {label} if label else {at for at, _ in chosen}
        findings.sources[entry] = label
        findings.unexpected[entry] = list(
            dict.fromkeys(name for _, named in chosen for name in named.unexpected)
        )
        findings.by_position += [entry] if any(named.by_position for _, named in chosen) else []
        for live, (at, named) in zip(self._entries.optimizers[path], chosen):
            if named.by_position and named.stored.state:
                self._check_order(live, named)
            schedulers = self._schedulers(live)
            is_merged = self._census.optimizers[path].groups is None
            if schedulers and is_merged and len(named.stored.groups) > len(live.names):
                named = optimizer_matching.for_schedulers(named, live.names, schedulers)
            keep = self._choices.keep_settings
            if not keep and optimizer_matching.strays(named.stored, live.names):
                findings.warnings.append(
                    f"{printable(named.stored.where)}: the saved groups list only some of the "
                    "parameters, as when stock DCP keeps one pipeline stage's. The other groups "
                    "took the settings that were saved at their position."
                )
            Restorer(self._plan, live, named, entry, at).restore(keep, bool(schedulers))

    def _schedulers(self, live: LiveOptimizer) -> list[Any]:
        """The stored state of each scheduler that steers an optimizer; None where there is none."""
        held = [
            *self._entries.stateful.items(),
            *((None, one) for v in self._entries.values.values() for _, one in tree.leaves(v)),
        ]
        paths = [path for path, one in held if getattr(one, "optimizer", None) is live.optimizer]
        found = [None if path is None else self._found.get(path) for path in paths]
        return [one and lookup.read(one.node) for one in found]

    def _check_order(self, live: LiveOptimizer, named: Named) -> None:
        slots = live.slots
        for path, match in self._matches.items():
            saved = match.module_order()
            own = [
                pair for model in self._entries.weights[path].models for pair in model.slots.items()
            ]
            by_slot: dict[Slot, tuple[int, int]] = {
                slot: (at, saved[name]) for at, (name, slot) in enumerate(own) if name in saved
            }
            places = {name: by_slot[slot] for name, slot in slots.items() if slot in by_slot}
            for group in live.names:
                optimizer_matching.require_saved_order(named.stored.where, group, places)

    def _find_optimizer(self, path: Path) -> tuple[str, list[tuple[str, Named]]]:
        """Where the entry is stored, and the same with the state for each of its optimizers."""
        root, is_placed = self._index.tree, path in self._choices.at
        found = optimizer_matching.candidates(root, self._found[path], is_placed, self._taken(path))
        if not found:
            hints = ["It holds no optimizer state that is free for it.", *self._index.notes]
            raise self._nothing(path, printable(" ".join(hints)))
        everyone, own = self._census.optimizers[path], self._entries.optimizers[path]
        is_stage = outlook(own).shapes.keys() != everyone.shapes.keys()
        if len(own) > 1 and not is_stage and optimizer_matching.is_list(found, len(own)):
            chosen = [
                (at, self._name(path, outlook([one]), at, node))
                for one, (at, node) in zip(own, found.items())
            ]
            return chosen[0][0].rpartition(".")[0], chosen
        where = f'{self._plan.where}: "{printable(dotted(path))}"'
        naming = partial(self._name, path, everyone)
        label, named = optimizer_matching.choose(found, naming, everyone, where)
        return label, [(label, named)] * len(own)

    def _name(self, path: Path, live: Outlook, label: str, node: dict) -> Named:
        stored = optimizers.read(
            node, f"{self._plan.where}: {label}" if label else self._plan.where
        )
        given, rename = self._choices.optimizer_names, self._choices.rename
        if isinstance(given, Mapping) and all(isinstance(key, str) for key in given):
            given = given.get(dotted(path))  # one list for each optimizer, by its key in the state
        return optimizer_matching.name(stored, live, given, rename, self._prefixes)
