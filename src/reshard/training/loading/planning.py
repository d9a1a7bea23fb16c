"""Handing each entry of the target, once it has its place in the checkpoint, to its planner."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from reshard.core import tree
from reshard.core.index import Index
from reshard.core.team import Team
from reshard.core.tree import Path, dotted
from reshard.naming import group_settings, lookup
from reshard.naming.names import join, owner
from reshard.naming.placement import Placement
from reshard.naming.targets import Target
from reshard.training.live.entries import Entries
from reshard.training.live.live_optimizers import LiveOptimizer
from reshard.training.loading import restore_values, restore_weights
from reshard.training.loading.plan import Plan
from reshard.training.loading.restore_optimizer import Restorer


@dataclass(frozen=True)
class Planner:
    plan: Plan
    index: Index
    entries: Entries
    target: Target
    placed: Placement
    keep_settings: bool
    team: Team

    def run(self) -> None:
        placed = self.placed
        for error in placed.faults.values():
            self.plan.findings.refuse(error)
        kinds = (placed.models, self._model), (placed.optimizers, self._optimizers)
        for paths, restore in (*kinds, (placed.others, self._other)):
            for path in paths:
                with self.plan.collecting():
                    restore(path)

    def _model(self, path: Path) -> None:
        entry, match, findings = dotted(path), self.placed.models[path], self.plan.findings
        findings.sources[entry] = match.label
        sources = match.sources
        if how := match.translated:
            findings.translations |= {entry: how.note} if how.note else {}
            findings.ignored[entry] = how.ignored
            sources = {new: old for old, new in how.renames.items() if new in sources}
        for new, old in sources.items():
            findings.renamed |= {join(entry, old): join(entry, new)} if old != new else {}
        ties = dict(self.target.models[path].ties)
        restore_weights.restore(self.plan, self.entries.weights[path], entry, match, ties)

    def _optimizers(self, path: Path) -> None:
        entry, chosen, findings = dotted(path), self.placed.optimizers[path], self.plan.findings
        everyone, own = self.target.optimizers[path], self.entries.optimizers[path]
        findings.sources[entry] = owner(chosen[0][0]) if len(chosen) > 1 else chosen[0][0]
        findings.unexpected[entry] = list({n: None for _, one in chosen for n in one.unexpected})
        findings.by_position += [entry] * any(named.by_position for _, named in chosen)
        for live, (label, named) in zip(own, chosen * len(own)):
            schedulers = self._schedulers(live)
            if (
                schedulers
                and everyone.groups is None
                and len(named.stored.groups) > len(live.names)
            ):
                named = group_settings.for_schedulers(named, live.names, schedulers)
            # The stage whose settings were kept has to be among those that agree.
            has_kept = any(group.get("params") for group in named.stored.groups)
            is_shared = everyone.stages_agree and has_kept
            if named.has_lost_stages and not (self.keep_settings or is_shared):
                raise group_settings.lost_stages(named.stored)
            Restorer(self.plan, live, named, entry, label).restore(
                self.keep_settings, bool(schedulers)
            )

    def _schedulers(self, live: LiveOptimizer) -> list[Any]:
        """The stored state of each scheduler that steers an optimizer; None where there is none."""
        held = [
            *self.entries.stateful.items(),
            *((None, one) for v in self.entries.values.values() for _, one in tree.leaves(v)),
        ]
        paths = [path for path, one in held if getattr(one, "optimizer", None) is live.optimizer]
        found = [None if path is None else self.placed.others.get(path) for path in paths]
        return [one and lookup.read(one.node) for one in found]

    def _other(self, path: Path) -> None:
        plan, entries, found = self.plan, self.entries, self.placed.others[path]
        plan.findings.sources[dotted(path)] = found.label
        if path in entries.tensors:
            restore_values.tensor(plan, entries.tensors[path], found)
        elif path in entries.per_rank:
            marked = entries.per_rank[path]
            restore_values.per_rank(plan, marked, dotted(path), found, self.index, self.team)
        elif path in entries.stateful:
            restore_values.stateful(plan, entries, path, found)
        else:
            restore_values.value(plan, entries, path, found)
