"""Planning the load of an optimizer's state and group settings. It never takes a step."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, TypeGuard

import numpy as np
import torch

from reshard.core import dtypes, torch_bridge, tree
from reshard.core.boxes import Box, Shape
from reshard.core.equality import same
from reshard.core.errors import MismatchError, listing
from reshard.core.lazy import LazyTensor
from reshard.core.tree import dotted
from reshard.naming import group_settings
from reshard.naming.lookup import Found
from reshard.naming.names import join, owner
from reshard.naming.optimizer_ids import Named
from reshard.naming.optimizers import is_count, unboxed
from reshard.training.layouts.tensors import is_distributed, local_of, memory_of
from reshard.training.live import layout_notes, omitted, usage
from reshard.training.live.live_optimizers import LiveOptimizer, Parameter
from reshard.training.live.models import Slot
from reshard.training.loading import restore_objects, torch_steps, underflow
from reshard.training.loading.allocation import Allocator, unshaped
from reshard.training.loading.plan import Device, Plan, Stage
from reshard.training.loading.restore_values import Rebuilder
from reshard.training.transport import devices
from reshard.training.transport.transfer import Want

Key = Hashable  # of a parameter's state, such as "exp_avg"
ByName = dict[str, object]


class Restorer:
    def __init__(
        self, plan: Plan, live: LiveOptimizer, named: Named, entry: str, label: str
    ) -> None:
        self._plan, self._live, self._named = plan, live, named
        self._entry, self._label, self._stored = entry, label, named.stored
        self._objects = restore_objects.ObjectRestorer(plan, entry)
        self._kind = torch_steps.kind_of(live.stepper)
        self._samples: dict[int, dict[str, object]] = {}  # of the group in hand, by `ndim`

    def restore(self, keep_settings: bool, has_scheduler: bool, around: Sequence[str]) -> None:
        """`around` names what the objects that hold the optimizer keep by position."""
        settings = self._settings(keep_settings, has_scheduler)
        known, states = set(self._stored.members), {}
        missing = self._plan.findings.missing.setdefault(self._entry, [])
        before = dict(self._live.states())
        self._require_order(around)
        for group, new, members in zip(
            self._live.optimizer.param_groups, settings, self._live.groups
        ):
            group = group | new
            self._samples.clear()
            for parameter in members:
                absent = [name for name in parameter.slots if name not in known]
                if absent and parameter.tensor.requires_grad:
                    missing += absent
                    if len(absent) == len(parameter.slots):
                        states[parameter] = before[parameter]
                        continue
                with self._plan.collecting():
                    states[parameter] = self._state(parameter, before[parameter], group)
        live, stored = self._live, self._stored
        allocate = Allocator(self._plan, stored.extras, self._label, live.holder.parameters)
        rebuild = Rebuilder(self._plan, allocate=allocate)
        loose = rebuild(stored.loose, join(self._label, "state"), live.loose)
        known_extras = live.holder.own.keys() | {omitted.KEY}
        beside = {
            k: v
            for k, v in stored.extras.items()
            if live.custom or k in known_extras or (k,) in live.holder.parts
        }
        extras = self._objects.build(
            live.holder, Found(self._label, beside), (self._entry,), allocate
        )
        self._plan.then(Stage.OPTIMIZER, partial(self._finish, states, loose, settings, extras))

    def _require_order(self, around: Sequence[str]) -> None:
        """State that spans several parameters, as L-BFGS's history does, has them by position."""
        stored, names = self._stored, [name for group in self._live.names for name in group]
        if list(filter(set(names).__contains__, stored.members)) == names:
            return
        sizes = {name: prod(self._shape(slot) or ()) for name, slot in self._live.slots.items()}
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
                f"the optimizer's parameters are not the saved ones in the saved order, and "
                f"{listing(spanning[:3])} has them by position.",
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
                    "goes by the position of a group.",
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
        return [self._group(groups[n], found, n) for n, found in enumerate(sources)]

    def _counts(self, group: dict[str, Any], sources: list[int], number: int) -> dict[str, Any]:
        keys = {key for layer in self._live.holder.layers for key in usage.counted_in_groups(layer)}
        counts = [{k: v for k, v in one.items() if k in keys} for one in self._stored.groups]
        found = group_settings.settings_of(replace(self._stored, groups=counts), sources, number)
        return self._built(group, found, sources[0] if sources else number)

    def _group(self, group: dict[str, Any], sources: list[int], number: int) -> dict[str, Any]:
        found = group_settings.settings_of(self._stored, sources, number)
        if self._kind and (lacking := torch_steps.lacking_settings(self._kind, found, group)):
            raise self._other_kind(f"its groups have no {listing(lacking)}")
        return self._built(group, found, sources[0] if sources else number)

    def _built(self, group: dict[str, Any], found: Mapping, number: int) -> dict[str, Any]:
        label = join(self._label, "param_groups", str(number))
        built = Rebuilder(self._plan)(dict(found), label, {k: group.get(k) for k in found})
        return {
            key: tuple(value) if type(value) is list and type(group.get(key)) is tuple else value
            for key, value in built.items()
        }

    def _other_kind(self, sign: str) -> MismatchError:
        return MismatchError(
            "this is not the state of an optimizer like the target, a "
            f"{type(self._live.stepper).__name__}: {sign}.",
            "Use the kind of optimizer that was saved, with the same options, or leave it out of "
            "the state.",
            self._stored.where,
        )

    def _state(self, parameter: Parameter, before: Mapping, group: Mapping) -> dict[Key, object]:
        stored = {name: self._stored.state.get(name, {}) for name in parameter.slots}
        keys = [[key for key in values if key != layout_notes.KEY] for values in stored.values()]
        if any(set(one) != set(keys[0]) for one in keys):
            raise self._torn(parameter, "kinds of state")
        sample = self._sample(parameter, group) if keys[0] else {}
        needed = [key for key, value in sample.items() if torch.is_tensor(value)]
        if lacking := [key for key in needed if key not in keys[0]]:
            raise self._other_kind(f"it has no {listing(lacking)}")
        if not parameter.has_state_here:
            return {}
        by_key = {key: {name: found[key] for name, found in stored.items()} for key in keys[0]}
        first = len(self._plan.wants)
        built = {
            key: self._piece(parameter, key, values, before.get(key), sample.get(key), group)
            for key, values in by_key.items()
        }
        self._check_casts(self._plan.wants[first:])
        return built

    def _check_casts(self, wants: list[Want]) -> None:
        """`wants` fill one parameter's state."""
        beside: dict[tuple[str, Box], list[Want]] = {}
        for want in wants:
            if want.common and want.part.view.is_floating_point():
                beside.setdefault((owner(want.label), want.part.box), []).append(want)
        for found in beside.values():
            casts = ((w.found[0], torch_bridge.numpy_dtype(w.part.view.dtype)) for w in found)
            if len(found) > 1 and any(dtypes.can_underflow(p.block.dtype, to) for p, to in casts):
                self._plan.readings.append(underflow.check(found, self._plan.where))

    def _sample(self, parameter: Parameter, group: Mapping) -> dict[str, object]:
        ndim = len(self._shape(next(iter(parameter.slots.values()))) or ())
        if self._kind and ndim not in self._samples:
            self._samples[ndim] = torch_steps.sample(self._kind, group, ndim)
        return self._samples.get(ndim, {})

    def _piece(
        self,
        parameter: Parameter,
        key: Key,
        values: ByName,
        before: object,
        sampled: object,
        group: Mapping,
    ) -> object:
        """One key of a parameter's state, from the value that each of its names has."""
        (name, value), *others = values.items()
        slot, label = parameter.slots[name], self._stored_name(name, key)
        value = self._plan.copies.one(value, label)
        allocate = Allocator(
            self._plan, self._stored.state[name], self._stored_name(name), [parameter.tensor]
        )
        shapes = {name: self._shape(slot) for name, slot in parameter.slots.items()}
        is_counter = isinstance(sampled, torch.Tensor) and not sampled.ndim
        if isinstance(value, LazyTensor | np.ndarray | np.generic) and not is_counter:
            alike = all(getattr(values[n], "shape", None) == shape for n, shape in shapes.items())
            if isinstance(sampled, torch.Tensor) and (shape := shapes[name]) is not None:
                alike = 1 not in sampled.shape
                if not alike and value.shape != torch_steps.shape_for(sampled, shape):
                    self._plan.findings.misshapen.append(
                        f"{join(self._entry, 'state', name, str(key))} is stored as "
                        f"{value.shape}, for a parameter of shape {shape}"
                    )
            if alike and not is_count(key, value.shape):
                return self._elementwise(parameter, key, values, before, allocate)
        if not is_counter and _can_hold(before, value, slot, label, allocate):
            live = join(self._entry, "state", name, str(key))
            self._plan.fill(local_of(before, live), live, value, label)
            return before
        sized = (
            one for _, one in tree.tensors(value) if one.shape and not is_count(key, one.shape)
        )
        if (slot.member or slot.declared) and not is_counter and any(True for _ in sized):
            raise unshaped(label, self._plan.where)
        if not all(same(value, other) for _, other in others):
            raise self._torn(parameter, f"values of {key}")
        device = self._plan.device_of(parameter.tensor)
        if is_counter:
            near = group.get("fused") or group.get("capturable") or self._kind is torch.optim.ASGD
            return self._counter(value, label, before, device if near else "cpu")
        if isinstance(value, LazyTensor) and is_count(key, value.shape):
            if type(like := sampled if before is None else before) in (int, float):
                return type(like)(value.numpy().item())  # type: ignore[call-arg]
            device = "cpu"
        return Rebuilder(self._plan, device=device, allocate=allocate)(value, label, before)

    def _shape(self, slot: Slot) -> Shape | None:
        """A lazy parameter has the shape that this load gives it, if any."""
        planned = self._plan.planned(slot.tensor)
        return (slot if planned is slot.tensor else replace(slot, tensor=planned)).shape

    def _torn(self, parameter: Parameter, what: str) -> MismatchError:
        return MismatchError(
            f"{listing(parameter.slots)} are one flat parameter here, but were saved with "
            f"different {what}.",
            "Wrap the model with use_orig_params=True.",
            self._stored.where,
        )

    def _elementwise(
        self, parameter: Parameter, key: Key, values: ByName, before: Any, allocate: Allocator
    ) -> torch.Tensor:
        """State with one element for each of the parameter's, and so sharded as that is."""
        plan, tensor = self._plan, before
        (name, value), slot = next(iter(values.items())), next(iter(parameter.slots.values()))
        label = self._stored_name(name, key)
        stored = plan.tensor(value, label)
        # torch's own steps expect their state to lie as the parameter does.
        is_free = not (self._kind or slot.member or slot.declared)
        is_kept = parameter.is_laid_out_alike(key, before) and not before.is_meta
        if not is_kept or (is_free and _is_reordered(before, stored, label, allocate)):
            is_float = dtypes.is_float(stored.dtype) and parameter.tensor.is_floating_point()
            dtype = before.dtype if is_kept else torch_bridge.torch_dtype(stored.dtype)
            dtype = parameter.tensor.dtype if self._kind and is_float else dtype
            device = plan.device_of(parameter.tensor)
            if is_free:
                tensor = allocate.empty(stored, label, dtype, device)
            else:  # the padding of a flat parameter stays zero
                make = torch.zeros_like if parameter.is_flat else torch.empty_like
                tensor = make(plan.planned(parameter.tensor), dtype=dtype, device=device)
            devices.prefer_large_pages(memory_of(tensor, self._entry))
        for name, value in values.items():
            live = join(self._entry, "state", name, str(key))
            plan.fill(
                parameter.slots[name].carve(tensor), live, value, self._stored_name(name, key)
            )
        return tensor

    def _counter(self, value: object, label: str, before: object, device: Device) -> torch.Tensor:
        """torch.optim counts in float tensors. Older releases and other frameworks use integers."""
        source = self._plan.tensor(value, label)
        if isinstance(before, torch.Tensor) and before.is_floating_point():
            source = source.astype(before.dtype)
        elif not isinstance(value, LazyTensor) or source.dtype.name not in ("float32", "float64"):
            source = source.astype("float32")
        return self._plan.fresh(source[0] if source.shape == (1,) else source, label, device)

    def _stored_name(self, name: str, *key: Key) -> str:
        return join(self._label, "state", str(self._named.labels.get(name, name)), *map(str, key))

    def _finish(self, states: dict, loose: dict, settings: list[dict], extras: dict) -> None:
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


def _uncast(now: Any, built: object, dtype: torch.dtype) -> Any:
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


def _is_reordered(before: torch.Tensor, stored: LazyTensor, label: str, new: Allocator) -> bool:
    return new.own_order(stored, label) not in (None, layout_notes.order_of(before))


def _can_hold(
    before: object, value: object, slot: Slot, label: str, new: Allocator
) -> TypeGuard[torch.Tensor]:
    """State that has grown or shrunk since, as a history does, is replaced."""
    if not (isinstance(before, torch.Tensor) and isinstance(value, LazyTensor) and value.shape):
        return False
    fits = before.shape == value.shape and (is_distributed(before) or not slot.is_split)
    return fits and not _is_reordered(before, value, label, new)
