"""Handing each entry of the target, once it has its place in the checkpoint, to its planner."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from reshard.core.index import Index
from reshard.core.team import Team
from reshard.core.tree import Path, dotted
from reshard.naming import averages, group_settings, lookup
from reshard.naming.live_averages import Follower, LiveModel
from reshard.naming.lookup import Found
from reshard.naming.names import join, owner
from reshard.naming.optimizer_ids import Named
from reshard.naming.placing import Absent, Placement
from reshard.naming.targets import Target
from reshard.training.live import census, loaders, roles
from reshard.training.live.companions import Companion
from reshard.training.live.entries import Entries
from reshard.training.live.holders import Form
from reshard.training.live.live_optimizers import LiveOptimizer
from reshard.training.loading import (
    restore_companions,
    restore_objects,
    restore_per_rank,
    restore_values,
    restore_weights,
)
from reshard.training.loading.plan import Plan, Stage
from reshard.training.loading.restore_objects import ObjectRestorer
from reshard.training.loading.restore_optimizer import OptimizerRestorer, by_position


@dataclass(frozen=True)
class Planner:
    plan: Plan
    index: Index
    entries: Entries
    target: Target
    placed: Placement
    keep_settings: bool
    team: Team
    is_optional: Callable[[Path], bool]

    def run(self) -> None:
        placed, left = self.placed, self._left_out()
        stateful = self.entries.stateful.items()
        companions = {at: one.target for at, one in stateful if isinstance(one.target, Companion)}
        self.plan.findings.left += [dotted(path) for path in left if path not in companions]
        for path, error in placed.faults.items():
            top, form = self.entries.nested.get(path, (path, None))
            if top in left or (path in companions and isinstance(error, Absent)):
                continue
            if isinstance(error, Absent) and form is Form.OMITTED and top not in placed.faults:
                missing = self.plan.findings.missing.setdefault(dotted(top), [])
                missing.append(dotted(path[len(top) :]))
            elif path == top or top not in placed.faults:
                self.plan.findings.refuse(error)
        kinds = (placed.models, self._model), (placed.optimizers, self._optimizers)
        for paths, restore in (*kinds, (placed.others, self._other)):
            for path in (path for path in paths if path not in companions):
                with self.plan.collecting():
                    restore(path)
        for path, one in companions.items():
            with self.plan.collecting():
                restore_companions.restore(
                    self.plan, one, path, placed, self.index, self.keep_settings, self.team.rank
                )

    def _left_out(self) -> list[Path]:
        """An optional entry that is stored, and does not fit, is a fault like any other."""
        return [
            path
            for path, error in self.placed.faults.items()
            if isinstance(error, Absent)
            and path not in self.entries.nested
            and self.is_optional(path)
            and lookup.by_key(self.index.tree, path) is None
        ]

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
            OptimizerRestorer(self.plan, live, named, entry, label).restore(
                self.keep_settings, bool(schedulers), self._around(path)
            )
            is_owner = partial(self._is_owner, label, named)
            self.plan.then(Stage.OBJECTS, partial(roles.note_load, live, is_owner))

    def _is_owner(self, label: str, named: Named, name: str, key: object) -> bool:
        stored = join(label, "state", str(named.labels.get(name, name)), str(key))
        return stored in self.plan.copies.owned

    def _schedulers(self, live: LiveOptimizer) -> list[Any]:
        """The stored state of each scheduler that steers an optimizer; None where there is none."""
        entries, found = self.entries, []
        steered = {id(group) for group in live.optimizer.param_groups}
        for path, top in (entries.stateful | entries.marked).items():
            for at, holder in top.family():
                if any(id(g) in steered for one in holder.steered for g in one.param_groups):
                    stored = self.placed.others.get(path)
                    stored = stored and lookup.by_key(lookup.read(stored.node), at)
                    found.append(stored and stored.node)
        return found

    def _around(self, path: Path) -> list[str]:
        """What a wrapper, such as Lookahead, keeps for the parameters of the optimizer in it."""
        top, _ = self.entries.nested.get(path, (path, None))
        found = []
        if (holder := self.entries.stateful.get(top)) and top in self.placed.others:
            stored = self.placed.others[top]
            for at, one in holder.family():
                if one.is_stepper and (node := lookup.by_key(lookup.read(stored.node), at)):
                    own = restore_objects.without_parts(node.node, one)
                    found += [join(stored.label, node.label, x) for x in by_position(own)]
        return found

    def _with_averages(self, path: Path, found: Found) -> Found:
        """What an optimizer's wrapper or a loader keeps by position is no average."""
        entries, holder = self.entries, self.entries.stateful.get(path)
        if holder and (holder.optimizers or isinstance(holder.target, DataLoader)):
            return found
        live = holder.own if holder else entries.values.get(path)
        if not any(averages.find(live)):
            return found
        held = [(one.models, self.placed.models.get(at)) for at, one in entries.weights.items()]
        held += [(one, None) for one in entries.given]
        models = [LiveModel(census.weights_of(one) or (), match) for one, match in held]
        follower = Follower(self.index.tree, self.index.where, models, self.placed.choices)
        node, lacking = follower(found, live)
        if lacking:
            self.plan.findings.missing.setdefault(dotted(path), []).extend(lacking)
        return found._replace(node=node)

    def _other(self, path: Path) -> None:
        plan, entries, found = self.plan, self.entries, self.placed.others[path]
        plan.findings.sources[dotted(path)] = found.label
        found = self._with_averages(path, found)
        if holder := entries.stateful.get(path) or entries.marked.get(path):
            loaders.require_order(holder.target, found.node, f"{plan.where}: {found.label}")
        objects = ObjectRestorer(plan, dotted(path), entries.declared, self.keep_settings)
        if path in entries.tensors:
            restore_values.tensor(plan, entries.tensors[path], found)
        elif path in entries.per_rank:
            marked = entries.per_rank[path], entries.marked.get(path)
            restore_per_rank.restore(objects, *marked, found, self.index, self.team)
        elif path in entries.stateful:
            built = objects.build(holder := entries.stateful[path], found, path)
            plan.then(Stage.OBJECTS, lambda: objects.hand_over(holder, built))
        else:
            restore_values.value(plan, entries, path, found)
