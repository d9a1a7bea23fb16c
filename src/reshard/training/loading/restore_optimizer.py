"""Planning the load of an optimizer's state and group settings. It never takes a step."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from reshard.core import dtypes, torch_bridge
from reshard.core.boxes import Shape, put
from reshard.core.equality import same
from reshard.core.errors import MismatchError, UnsupportedError, listing
from reshard.core.lazy import LazyTensor
from reshard.core.values import RankValues
from reshard.naming import group_settings
from reshard.naming.names import join
from reshard.naming.optimizer_ids import Named
from reshard.naming.optimizers import SCALAR_STATE, unboxed
from reshard.training.layouts.tensors import is_distributed, local_of, memory_of
from reshard.training.live.live_optimizers import LiveOptimizer, Parameter
from reshard.training.live.models import Slot
from reshard.training.loading.plan import Device, Plan, Stage
from reshard.training.loading.restore_values import Rebuilder
from reshard.training.transport import devices

Key = Hashable  # of a parameter's state, such as "exp_avg"
ByName = dict[str, object]

_ADAM = ("betas", "step", "exp_avg", "exp_avg_sq")
# For each step function of torch.optim: a setting that tells its groups, and the state it needs.
_NEEDS = {
    "Adadelta": ("rho", "step", "square_avg", "acc_delta"),
    "Adafactor": ("beta2_decay", "step"),
    "Adagrad": ("lr_decay", "step", "sum"),
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "Adamax": ("betas", "step", "exp_avg", "exp_inf"),
    "ASGD": ("lambd", "step", "eta", "mu", "ax"),
    "Muon": ("ns_steps", "momentum_buffer"),
    "NAdam": (*_ADAM, "mu_product"),
    "RAdam": _ADAM,
    "RMSprop": ("alpha", "step", "square_avg"),
    "Rprop": ("etas", "step", "prev", "step_size"),
    "SGD": ("momentum", "momentum_buffer"),
    "SparseAdam": _ADAM,
}
_NEEDS_IF = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg"}


class Restorer:
    def __init__(
        self, plan: Plan, live: LiveOptimizer, named: Named, entry: str, label: str
    ) -> None:
        self._plan, self._live, self._named = plan, live, named
        self._entry, self._label, self._stored = entry, label, named.stored
        step = type(live.stepper).step
        is_torchs = step.__module__.startswith("torch.optim.")
        self._kind = step.__qualname__.partition(".")[0] if is_torchs else None

    def restore(self, keep_settings: bool, has_scheduler: bool) -> None:
        settings = self._settings(keep_settings, has_scheduler)
        known, states = set(self._stored.members), {}
        missing = self._plan.findings.missing.setdefault(self._entry, [])
        before = dict(self._live.states())
        for group, new, members in zip(
            self._live.optimizer.param_groups, settings, self._live.groups
        ):
            for parameter in members:
                absent = [name for name in parameter.slots if name not in known]
                if absent and parameter.tensor.requires_grad:
                    missing += absent
                    if len(absent) == len(parameter.slots):
                        states[parameter] = before[parameter]
                        continue
                with self._plan.collecting():
                    states[parameter] = self._state(parameter, before[parameter], group | new)
        rebuild = Rebuilder(self._plan)
        loose = rebuild(self._stored.loose, join(self._label, "state"), self._live.loose)
        extras = self._live.custom and rebuild(self._stored.extras, self._label, self._live.custom)
        self._plan.then(Stage.OPTIMIZER, partial(self._finish, states, loose, settings, extras))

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
            return [{} for _ in groups]
        if sources is None:
            raise group_settings.ungrouped(stored)
        return [self._group(groups[n], found, n) for n, found in enumerate(sources)]

    def _group(self, group: dict[str, Any], sources: list[int], number: int) -> dict[str, Any]:
        found = group_settings.settings_of(self._stored, sources, number)
        if found and self._kind in _NEEDS and _NEEDS[self._kind][0] not in found:
            raise self._other_kind(f"its groups have no {_NEEDS[self._kind][0]}")
        label = join(self._label, "param_groups", str(sources[0] if sources else number))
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
        first = next(iter(stored.values()))
        if any(values.keys() != first.keys() for values in stored.values()):
            raise self._torn(parameter, "kinds of state")
        if first and (lacking := [key for key in self._needed(group) if key not in first]):
            raise self._other_kind(f"it has no {listing(lacking)}")
        if not parameter.has_state_here:
            return {}
        if self._kind == "Adafactor":
            self._require_factors(parameter)
        by_key = {key: {name: found[key] for name, found in stored.items()} for key in first}
        return {k: self._piece(parameter, k, v, before.get(k), group) for k, v in by_key.items()}

    def _piece(
        self, parameter: Parameter, key: Key, values: ByName, before: object, group: Mapping
    ) -> object:
        """One key of a parameter's state, from the value that each of its names has."""
        (name, value), *others = values.items()
        slot, label = parameter.slots[name], self._stored_name(name, key)
        if isinstance(value, RankValues):
            raise self._plan.differs_by_rank(label)
        shapes = {name: self._shape(slot) for name, slot in parameter.slots.items()}
        is_tensor = isinstance(value, LazyTensor | np.ndarray | np.generic)
        if is_tensor and key not in SCALAR_STATE and shapes[name] is not None:
            alike = all(getattr(values[n], "shape", None) == shape for n, shape in shapes.items())
            if alike or key in self._needed(group):
                return self._elementwise(parameter, key, values, before)
        if isinstance(value, LazyTensor) and value.shape and key not in SCALAR_STATE:
            if isinstance(before, torch.Tensor) and _can_hold(before, value, slot):
                live = join(self._entry, "state", name, str(key))
                self._plan.fill(local_of(before, live), live, value, label)
                return before
            self._require_whole(slot, key)
        if not all(same(value, other) for _, other in others):
            raise self._torn(parameter, f"values of {key}")
        device = self._plan.device_of(parameter.tensor)
        if key in SCALAR_STATE and self._kind not in (None, "SparseAdam"):
            near = group.get("fused") or group.get("capturable") or self._kind == "ASGD"
            return self._counter(value, label, before, device if near else "cpu")
        return self._as_stored(key, value, label, before, device)

    def _shape(self, slot: Slot) -> Shape | None:
        """A lazy parameter has the shape that this load gives it, if any."""
        planned = self._plan.planned(slot.tensor)
        return (slot if planned is slot.tensor else replace(slot, tensor=planned)).shape

    def _needed(self, group: Mapping) -> list[str]:
        if self._kind not in _NEEDS:
            return []
        return [*_NEEDS[self._kind][1:], *(k for on, k in _NEEDS_IF.items() if group.get(on))]

    def _torn(self, parameter: Parameter, what: str) -> MismatchError:
        return MismatchError(
            f"{listing(parameter.slots)} are one flat parameter here, but were saved with "
            f"different {what}.",
            "Wrap the model with use_orig_params=True.",
            self._stored.where,
        )

    def _elementwise(
        self, parameter: Parameter, key: Key, values: ByName, before: Any
    ) -> torch.Tensor:
        """State with one element for each of the parameter's, and so sharded as that is."""
        plan, tensor = self._plan, before
        if not parameter.is_laid_out_alike(key, before) or before.is_meta:
            stored = plan.tensor(next(iter(values.values())), self._label).dtype
            follows = (
                self._kind and dtypes.is_float(stored) and parameter.tensor.is_floating_point()
            )
            dtype = parameter.tensor.dtype if follows else torch_bridge.torch_dtype(stored)
            # The padding of a flat parameter stays zero.
            make = torch.zeros_like if parameter.is_flat else torch.empty_like
            device = plan.device_of(parameter.tensor)
            tensor = make(plan.planned(parameter.tensor), dtype=dtype, device=device)
            devices.prefer_large_pages(memory_of(tensor, self._entry))
        for name, value in values.items():
            live = join(self._entry, "state", name, str(key))
            plan.fill(
                parameter.slots[name].carve(tensor), live, value, self._stored_name(name, key)
            )
        return tensor

    def _require_whole(self, slot: Slot, key: Key) -> None:
        if slot.is_split:
            raise UnsupportedError(
                f"the state {key!r} is not shaped like its parameters, so nothing says how to "
                "shard it with them.",
                "Load it into an unsharded model, or load the weights alone.",
                self._stored.where,
            )

    def _require_factors(self, parameter: Parameter) -> None:
        """Adafactor keeps a vector's variance whole, and a matrix's by row and by column."""
        for name, slot in parameter.slots.items():
            shape, stored = self._shape(slot), self._stored.state.get(name, {})
            for key, dim in (("variance", None), ("row_var", -1), ("col_var", -2)):
                if shape is None or not isinstance(value := stored.get(key), LazyTensor):
                    continue
                if value.shape != (put(shape, len(shape) + dim, 1) if dim else shape):
                    self._plan.findings.misshapen.append(
                        f"{join(self._entry, 'state', name, key)} is stored as {value.shape}, for "
                        f"a parameter of shape {shape}"
                    )

    def _counter(self, value: object, label: str, before: object, device: Device) -> torch.Tensor:
        """torch.optim counts in float tensors. Older releases and other frameworks use integers."""
        source = self._plan.tensor(value, label)
        if isinstance(before, torch.Tensor) and before.is_floating_point():
            source = source.astype(before.dtype)
        elif not isinstance(value, LazyTensor) or source.dtype.name not in ("float32", "float64"):
            source = source.astype("float32")
        return self._plan.fresh(source[0] if source.shape == (1,) else source, label, device)

    def _as_stored(
        self, key: Key, value: object, label: str, before: object, device: Device
    ) -> object:
        """State of the optimizer's own design. New tensors go to their parameter's device."""
        if key in SCALAR_STATE and isinstance(value, LazyTensor) and type(before) in (int, float):
            return type(before)(value.numpy().item())  # type: ignore[call-arg]
        return Rebuilder(self._plan, device="cpu" if key == "step" else device)(
            value, label, before
        )

    def _stored_name(self, name: str, key: Key) -> str:
        return join(self._label, "state", str(self._named.labels.get(name, name)), str(key))

    def _finish(self, states: dict, loose: dict, settings: list[dict], extras: dict | None) -> None:
        live, own = self._live, self._plan.own
        states = {one: own.refilled(before, states[one]) for one, before in live.states()}
        loose = own.refilled(live.loose, loose)
        if live.custom is None:
            self._set(states, loose, settings)
        else:
            self._hand_over(live.custom, states, loose, settings, own.refilled(live.custom, extras))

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
        optimizer = self._live.optimizer
        groups = [dict(group) | new for group, new in zip(custom["param_groups"], settings)]
        ids = [key for group in groups for key in group["params"]]
        state = {key: unboxed(dict(values)) for key, values in zip(ids, states.values()) if values}
        saved = custom | extras | {"state": state | loose, "param_groups": groups}
        self._plan.own.hand_over(optimizer, saved)
        for parameter, built in states.items():  # torch casts all state to its parameter's dtype
            now = optimizer.state.get(parameter.tensor, {})
            for key, tensor in built.items() if isinstance(now, dict) else ():
                was_cast = getattr(now.get(key), "dtype", None) == parameter.tensor.dtype
                if isinstance(tensor, torch.Tensor) and was_cast and tensor.dtype != now[key].dtype:
                    now[key] = tensor


def _can_hold(before: torch.Tensor, value: LazyTensor, slot: Slot) -> bool:
    """State that has grown or shrunk since, as a history does, is replaced."""
    return is_distributed(before) or (not slot.is_split and before.shape == value.shape)
