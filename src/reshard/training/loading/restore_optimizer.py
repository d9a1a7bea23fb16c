"""Planning the load of an optimizer's state and group settings. It never takes a step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch

from reshard.core import tree
from reshard.core.errors import MismatchError, listing
from reshard.core.tree import dotted
from reshard.naming import group_settings
from reshard.naming.lookup import Found
from reshard.naming.names import join
from reshard.naming.optimizer_ids import Named
from reshard.naming.optimizers import unboxed
from reshard.training.live import omitted, usage
from reshard.training.live.live_optimizers import LiveOptimizer, Parameter
from reshard.training.loading import restore_objects, torch_steps
from reshard.training.loading.allocation import Allocator
from reshard.training.loading.plan import Plan, Stage
from reshard.training.loading.restore_state import StateRestorer, other_kind, shape_of
from reshard.training.loading.restore_values import Rebuilder


class OptimizerRestorer:
    def __init__(
        self, plan: Plan, live: LiveOptimizer, named: Named, entry: str, label: str
    ) -> None:
        self._plan, self._live, self._named = plan, live, named
        self._entry, self._label, self._stored = entry, label, named.stored
        self._objects = restore_objects.ObjectRestorer(plan, entry)

    def restore(self, keep_settings: bool, has_scheduler: bool, around: Sequence[str]) -> None:
        """`around` names what the objects that hold the optimizer keep by position."""
        settings = self._settings(keep_settings, has_scheduler)
        self._require_order(around)
        states, beside = self._states(settings), self._beside(keep_settings)
        self._plan.then(Stage.OPTIMIZER, partial(self._finish, states, settings, *beside))

    def _states(self, settings: list[dict[str, Any]]) -> dict[Parameter, Any]:
        plan, live = self._plan, self._live
        known, states, before = set(self._stored.members), {}, dict(live.states())
        missing = plan.findings.missing.setdefault(self._entry, [])
        for group, new, members in zip(live.optimizer.param_groups, settings, live.groups):
            restorer = StateRestorer(
                plan, live.stepper, self._named, self._entry, self._label, group | new
            )
            for parameter in members:
                absent = [name for name in parameter.slots if name not in known]
                if absent and parameter.tensor.requires_grad:
                    missing += absent
                    if len(absent) == len(parameter.slots):
                        states[parameter] = before[parameter]
                        continue
                with plan.collecting():
                    states[parameter] = restorer.build(parameter, before[parameter])
        return states

    def _beside(self, keep_settings: bool) -> tuple[dict, dict]:
        """What it keeps under no parameter: in its `state`, and next to that."""
        live, stored, holder = self._live, self._stored, self._live.holder
        allocate = Allocator(self._plan, stored.extras, self._label, holder.parameters)
        rebuild = Rebuilder(self._plan, allocate=allocate)
        loose = rebuild(stored.loose, join(self._label, "state"), live.loose)
        wanted = {omitted.KEY, *(path[0] for path in holder.parts)}
        extras = {k: v for k, v in stored.extras.items() if live.custom or k in wanted}
        extras = self._objects.build(holder, Found(self._label, extras), (self._entry,), allocate)
        if keep_settings:
            unsure = (key for key, one in holder.omitted.attributes.items() if not one.is_needed)
            for key in holder.omitted.outdated({}, keeps_groups=True).union(unsure):
                extras.get(omitted.KEY, {}).pop(key, None)  # it may be a setting
        return loose, extras

    def _require_order(self, around: Sequence[str]) -> None:
        """State that spans several parameters, as L-BFGS's history does, has them by position."""
        stored, names = self._stored, [name for group in self._live.names for name in group]
        if list(filter(set(names).__contains__, stored.members)) == names:
            return
        sizes = {
            name: prod(shape_of(self._plan, slot) or ()) for name, slot in self._live.slots.items()
        }
        holders = {name: values for name, values in stored.state.items() if values}
        spanning = [
            join("state", name, dotted(path))
            for name, values in holders.items()
            for path, one in tree.tensors(values)
            if one.ndim == 1 and one.shape[0] > sizes.get(name, one.shape[0])
            if one.shape[0] == sum(sizes.values()) or len(holders) == 1
        ]
        beside = {k: v for k, v in stored.extras.items() if (k,) not in self._live.holder.parts}
        spanning += by_position(beside | {"state": stored.loose})
        if spanning := [*spanning, *around]:
            raise MismatchError(
                "the optimizer's parameters are not the saved ones in the saved order, and "
                f"{listing(spanning[:3])} depends on that order.",
                "Give the optimizer its parameters as they were saved, or leave it out of the "
                "state.",
                stored.where,
            )

    def _settings(self, keep: bool, has_scheduler: bool) -> list[dict[str, Any]]:
        stored, groups = self._stored, self._live.optimizer.param_groups
        sources = group_settings.group_sources(stored, self._live.names)
        if has_scheduler and stored.grouped and sources is not None:
            moved = any(found not in ([], [number]) for number, found in enumerate(sources))
            if moved or len(groups) != len(stored.groups):
                raise MismatchError(
                    "the parameters are not grouped as they were saved, and the scheduler's state "
                    "depends on the order of the groups.",
                    "Group them as they were saved, or leave the scheduler out and build it after "
                    "the load.",
                    stored.where,
                )
        if keep:
            return [
                self._counts(groups[n], found, n)
                for n, found in enumerate(sources or [[]] * len(groups))
            ]
        if sources is None:
            raise group_settings.ungrouped(stored)
        group_settings.require_same_decay(stored, sources, groups)
        return [self._group(groups[n], found, n) for n, found in enumerate(sources)]

    def _counts(self, group: dict[str, Any], sources: list[int], number: int) -> dict[str, Any]:
        keys = {key for layer in self._live.holder.layers for key in usage.counted_in_groups(layer)}
        counts = [{k: v for k, v in one.items() if k in keys} for one in self._stored.groups]
        found = group_settings.settings_of(replace(self._stored, groups=counts), sources, number)
        return self._built(group, found, sources[0] if sources else number)

    def _group(self, group: dict[str, Any], sources: list[int], number: int) -> dict[str, Any]:
        found = group_settings.settings_of(self._stored, sources, number)
        kind = torch_steps.kind_of(stepper := self._live.stepper)
        if kind and (lacking := torch_steps.lacking_settings(kind, found, group)):
            raise other_kind(stepper, f"its groups have no {listing(lacking)}", self._stored.where)
        return self._built(group, found, sources[0] if sources else number)

    def _built(self, group: dict[str, Any], found: Mapping, number: int) -> dict[str, Any]:
        label = join(self._label, "param_groups", str(number))
        built = Rebuilder(self._plan)(dict(found), label, {k: group.get(k) for k in found})
        return {
            key: tuple(value) if type(value) is list and type(group.get(key)) is tuple else value
            for key, value in built.items()
        }

    def _finish(self, states: dict, settings: list[dict], loose: dict, extras: dict) -> None:
        live, own = self._live, self._plan.own
        states = {one: own.refilled(before, states[one]) for one, before in live.states()}
        loose = own.refilled(live.loose, loose)
        if live.custom is None:
            self._set(states, loose and live.holder.references.resolved(loose), settings)
            self._objects.hand_over(live.holder, extras)
        else:
            self._hand_over(live.custom, states, loose, settings, extras)

    def _set(self, states: dict[Parameter, dict], loose: dict, settings: list[dict]) -> None:
        optimizer, stepper = self._live.optimizer, self._live.stepper
        for groups in {id(one): one.param_groups for one in (optimizer, stepper)}.values():
            self._plan.own.update(groups, settings)
        for key in [*self._live.loose, *(parameter.tensor for parameter in states)]:
            stepper.state.pop(key, None)
        stepper.state.update({one.tensor: unboxed(v) for one, v in states.items() if v} | loose)
        # As after load_state_dict, the optimizer gets to bring old state up to date.
        stepper.__setstate__({"state": stepper.state, "param_groups": stepper.param_groups})

    def _hand_over(
        self, custom: dict, states: dict, loose: dict, settings: list[dict], extras: dict
    ) -> None:
        """For an optimizer with a `load_state_dict`, or hooks, of its own."""
        live = self._live
        groups = [dict(group) | new for group, new in zip(custom["param_groups"], settings)]
        ids = [key for group in groups for key in group["params"]]
        state = {key: unboxed(dict(values)) for key, values in zip(ids, states.values()) if values}
        lacking = {key: value for key, value in custom.items() if (key,) not in live.holder.parts}
        saved = lacking | extras | {"state": state | loose, "param_groups": groups}
        self._objects.hand_over(live.holder, saved)
        for parameter, built in states.items():
            if isinstance(now := live.stepper.state.get(parameter.tensor), dict):
                now |= _uncast(now, built, parameter.tensor.dtype)


def _uncast(now: object, built: object, dtype: torch.dtype) -> Any:
    """torch's `load_state_dict` casts all state to its parameter's dtype, and garbles strings."""
    if tree.is_container(now) and tree.is_container(built):
        given = dict(tree.children(built))
        pairs = [(key, _uncast(one, given.get(key), dtype)) for key, one in tree.children(now)]
        return tree.rebuilt(built if type(now) is type(built) else now, pairs)
    was_cast = torch.is_tensor(now) and torch.is_tensor(built) and now.dtype == dtype != built.dtype
    return built if was_cast or (isinstance(now, str) and isinstance(built, str)) else now


def by_position(stored: object) -> list[str]:
    """The paths of the tensors that may stand for parameters, in state that has no names."""
    return [dotted(path) for path, one in tree.tensors(stored) if prod(one.shape) > 1]
