"""Planning the load of the state that an optimizer keeps for each of its parameters."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from reshard.core import dtypes, torch_bridge, tree
from reshard.core.boxes import Shape
from reshard.core.equality import same
from reshard.core.errors import MismatchError, listing
from reshard.core.lazy import LazyTensor
from reshard.naming.names import join
from reshard.naming.optimizer_ids import Named
from reshard.naming.optimizers import is_count
from reshard.training.layouts.local import Device, is_sparse
from reshard.training.layouts.tensors import bare, is_distributed, local_of, memory_of
from reshard.training.live import layout_notes, shard_state
from reshard.training.live.live_optimizers import Parameter
from reshard.training.live.models import Slot
from reshard.training.loading import resizing, torch_steps, underflow
from reshard.training.loading.allocation import Allocator, unshaped
from reshard.training.loading.plan import Plan
from reshard.training.loading.restore_moments import Moments
from reshard.training.loading.restore_values import Rebuilder
from reshard.training.transport import devices

Key = Hashable  # of a parameter's state, such as "exp_avg"


@dataclass(slots=True)
class _Piece:
    """One key of a parameter's state."""

    parameter: Parameter
    key: Key
    values: dict[str, object]  # as stored, for each of the parameter's names
    before: Any  # what the target has there now
    sampled: object  # what a step of torch's would put there
    allocate: Allocator


class StateRestorer:
    """For the parameters of one group, which will have the settings `group`."""

    def __init__(
        self, plan: Plan, stepper: Optimizer, named: Named, entry: str, label: str, group: Mapping
    ) -> None:
        self._plan, self._stepper, self._named, self._group = plan, stepper, named, group
        self._entry, self._label, self._stored = entry, label, named.stored
        self._kind = torch_steps.kind_of(stepper)
        self._moments = Moments(plan, stepper, bool(self._kind))
        self._samples: dict[int, dict[str, object]] = {}  # by the number of dimensions

    def build(self, parameter: Parameter, before: Mapping) -> dict[Key, object]:
        stored = {name: self._stored.state.get(name, {}) for name in parameter.slots}
        keys, *others = ([k for k in one if k != layout_notes.KEY] for one in stored.values())
        if others and any(set(one) != set(keys) for one in others):
            raise self._torn(parameter, "kinds of state")
        sample = self._sample(parameter) if keys else {}
        if lacking := [
            k for k, value in sample.items() if k not in keys and torch.is_tensor(value)
        ]:
            raise other_kind(self._stepper, f"it has no {listing(lacking)}", self._stored.where)
        if not parameter.has_state_here:
            return {}
        name, start, built = next(iter(stored)), len(self._plan.wants), {}
        allocate = Allocator(self._plan, stored[name], self._stored_name(name), [parameter.tensor])
        for key in keys:
            values = {name: found[key] for name, found in stored.items()}
            old = None if is_sparse(before.get(key)) else before.get(key)
            piece = _Piece(parameter, key, values, old, sample.get(key), allocate)
            built[key] = (
                self._elementwise(piece) if self._is_alike(piece) else self._not_elementwise(piece)
            )
        self._plan.readings += underflow.checks(self._plan.wants[start:], self._plan.where)
        return built

    def _sample(self, parameter: Parameter) -> dict[str, object]:
        ndim = len(shape_of(self._plan, next(iter(parameter.slots.values()))) or ())
        if self._kind and ndim not in self._samples:
            self._samples[ndim] = torch_steps.sample(self._kind, self._group, ndim)
        return self._samples.get(ndim, {})

    def _is_alike(self, piece: _Piece) -> bool:
        """Whether it has, or for a step of torch's must have, the shape of its parameter."""
        for name, value in piece.values.items():
            shape = shape_of(self._plan, piece.parameter.slots[name])
            if shape is None or not isinstance(value, LazyTensor | np.ndarray | np.generic):
                return False
            if isinstance(piece.sampled, torch.Tensor):
                return bool(piece.sampled.ndim) and 1 not in piece.sampled.shape
            saved = self._saved_shape(piece.parameter.slots[name]) or shape
            if value.shape != saved or is_count(piece.key, shape):
                return False
        return True

    def _saved_shape(self, slot: Slot) -> Shape | None:
        """Of a parameter that `resize=` has changed."""
        return self._plan.resized.get(slot.key) if self._plan.resized else None

    def _elementwise(self, piece: _Piece) -> torch.Tensor:
        """State with one element for each of the parameter's, and so sharded as that is."""
        plan, parameter, tensor = self._plan, piece.parameter, piece.before
        name, slot = next(iter(parameter.slots.items()))
        stored = plan.tensor(piece.values[name], label := self._stored_name(name, piece.key))
        live = self._live_name(name, piece.key)
        made = self._moments.restore(slot, piece.key, tensor, stored, live, label)
        if made is not None:
            return made
        # torch's own steps expect their state to lie as the parameter does.
        is_free = not (self._kind or slot.member or slot.declared or self._saved_shape(slot))
        is_kept = parameter.is_laid_out_alike(piece.key, tensor) and not tensor.is_meta
        if not is_kept or (is_free and _is_reordered(piece, stored, label)):
            dtype = tensor.dtype if is_kept else torch_bridge.torch_dtype(stored.dtype)
            if self._kind and dtypes.is_float(stored.dtype) and slot.tensor.is_floating_point():
                dtype = parameter.tensor.dtype
            device = plan.device_of(parameter.tensor)
            if is_free:
                tensor = piece.allocate.empty(stored, label, dtype, device)
            else:  # the padding of a flat parameter stays zero
                make = torch.zeros_like if parameter.is_flat else torch.empty_like
                tensor = make(bare(plan.planned(parameter.tensor)), dtype=dtype, device=device)
            devices.prefer_large_pages(memory_of(tensor, self._entry))
        for name, value in piece.values.items():
            target, label = parameter.slots[name].carve(tensor), self._stored_name(name, piece.key)
            is_resized = self._saved_shape(parameter.slots[name]) == getattr(value, "shape", ())
            resize = resizing.with_zeros if is_resized else None
            plan.fill(target, self._live_name(name, piece.key), value, label, resize=resize)
        return tensor

    def _not_elementwise(self, piece: _Piece) -> object:
        """A counter, or state of the optimizer's own design."""
        plan, key, before = self._plan, piece.key, piece.before
        (name, value), *others = piece.values.items()
        slot, label = piece.parameter.slots[name], self._stored_name(name, key)
        value, device = plan.copies.one(value, label), plan.device_of(piece.parameter.tensor)
        if tree.is_container(value) and shard_state.holds_any(value):
            return self._of_shard(piece, value, label, before, device)
        is_counter = isinstance(piece.sampled, torch.Tensor) and not piece.sampled.ndim
        is_sized = not is_counter and any(
            one.shape and not is_count(key, one.shape) for _, one in tree.tensors(value)
        )
        if is_sized and (slot.member or slot.declared):
            raise unshaped(label, plan.where)
        if is_sized and self._saved_shape(slot):
            raise MismatchError(
                f"{label} is not shaped like its parameter, so resize= cannot pad or cut it.",
                "Leave the optimizer out of the state.",
                plan.where,
            )
        if others and not all(same(value, other) for _, other in others):
            raise self._torn(piece.parameter, f"values of {key}")
        if is_counter:
            return self._counter(value, label, before, device)
        if isinstance(value, LazyTensor) and is_count(key, value.shape):
            if type(like := piece.sampled if before is None else before) in (int, float):
                return type(like)(value.numpy().item())  # type: ignore[call-arg]
            device = torch_steps.count_device(self._stepper, self._group, device)
        elif isinstance(value, LazyTensor):
            self._require_factor(piece, name, value)
            if _can_hold(piece, value, slot, label):
                live = self._live_name(name, key)
                plan.fill(local_of(before, live), live, value, label)
                return before
        return Rebuilder(plan, device=device, allocate=piece.allocate)(value, label, before)

    def _of_shard(
        self, piece: _Piece, stored: tree.Node, label: str, before: object, device: Device
    ) -> object:
        """State with tensors that a rank made of its own shard."""
        plan = self._plan
        if shard_state.is_keyed(stored):
            own = shard_state.own(stored, piece.parameter, label, plan.where)
            return Rebuilder(plan, device=device)(own, label, before)
        if not shard_state.holds_any(stored):
            return Rebuilder(plan, device=device, allocate=piece.allocate)(stored, label, before)
        old = dict(tree.children(before))
        built = (
            (key, self._of_shard(piece, child, join(label, str(key)), old.get(key), device))
            for key, child in tree.children(stored)
        )
        return tree.rebuilt(stored, built)

    def _require_factor(self, piece: _Piece, name: str, value: LazyTensor) -> None:
        """A step of torch's may keep one number for each row, or each column."""
        shape = shape_of(self._plan, piece.parameter.slots[name])
        if shape is None or not isinstance(piece.sampled, torch.Tensor):
            return
        if value.shape != torch_steps.shape_for(piece.sampled, shape):
            self._plan.findings.misshapen.append(
                f"{self._live_name(name, piece.key)} is stored as {value.shape}, for a parameter "
                f"of shape {shape}"
            )

    def _counter(self, value: object, label: str, before: object, device: Device) -> torch.Tensor:
        """torch.optim counts in float tensors. Older releases and other frameworks use integers."""
        source = self._plan.tensor(value, label)
        if isinstance(before, torch.Tensor) and before.is_floating_point():
            source = source.astype(torch_bridge.numpy_dtype(before.dtype))
        elif not isinstance(value, LazyTensor) or source.dtype not in (np.float32, np.float64):
            source = source.astype("float32")
        device = torch_steps.count_device(self._stepper, self._group, device)
        return self._plan.fresh(source[0] if source.shape == (1,) else source, label, device)

    def _torn(self, parameter: Parameter, what: str) -> MismatchError:
        return MismatchError(
            f"{listing(parameter.slots)} are one flat parameter here, but were saved with "
            f"different {what}.",
            "Wrap the model with use_orig_params=True.",
            self._stored.where,
        )

    def _stored_name(self, name: str, key: Key = "") -> str:
        return join(self._label, "state", str(self._named.labels.get(name, name)), str(key))

    def _live_name(self, name: str, key: Key) -> str:
        return join(self._entry, "state", name, str(key))


def shape_of(plan: Plan, slot: Slot) -> Shape | None:
    """A lazy parameter has the shape that this load gives it, if any."""
    planned = plan.planned(slot.tensor)
    return (slot if planned is slot.tensor else replace(slot, tensor=planned)).shape


def other_kind(stepper: Optimizer, sign: str, where: str) -> MismatchError:
    return MismatchError(
        "this is not the state of an optimizer like the target, a "
        f"{type(stepper).__name__}: {sign}.",
        "Use the kind of optimizer that was saved, with the same options, or leave it out of the "
        "state.",
        where,
    )


def _is_reordered(piece: _Piece, stored: LazyTensor, label: str) -> bool:
    return piece.allocate.own_order(stored, label) not in (
        None,
        layout_notes.order_of(piece.before),
    )


def _can_hold(piece: _Piece, stored: LazyTensor, slot: Slot, label: str) -> bool:
    """State that has grown or shrunk since, as a history does, is replaced."""
    if not (
        isinstance(before := piece.before, torch.Tensor) and before.shape == stored.shape != ()
    ):
        return False
    return (is_distributed(before) or not slot.is_split) and not _is_reordered(piece, stored, label)
