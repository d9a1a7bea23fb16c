"""Going through the state-dict hooks of a module that has its own, whatever its layout.

The hooks see the module as its author wrote it: without wrappers, without FSDP's hooks and, where
the shards would not do, with whole stand-ins in the place of its sharded parameters.
"""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from reshard.core import collector, tree
from reshard.core.boxes import Shape
from reshard.core.equality import same
from reshard.core.errors import UnsupportedError, listing
from reshard.naming.names import inside, is_within, join
from reshard.training.layouts import fsdp1, fsdp2, wrappers
from reshard.training.layouts.tensors import (
    is_distributed,
    is_packed,
    is_view_of,
    local_of,
    tie_key,
)
from reshard.training.live import bitsandbytes, wrapper_hooks
from reshard.training.live.models import Model, Slot

_ABSENT = object()


@dataclass(frozen=True)
class Hooked:
    """One outermost module with hooks. Names here are relative to it."""

    prefix: str
    module: nn.Module
    outermost: nn.Module  # its wrapper, or itself
    slots: dict[str, Slot]
    #: Its `state_dict()`, with a `Slot` in the place of each tensor.
    saved: dict[str, object]
    metadata: dict[str, dict[str, object]]
    #: Tensors that its hooks compute from parameters of which they were given only a part.
    partial: list[str] = field(default_factory=list)

    def require_whole(self) -> None:
        """Raise unless `saved` has the values that the unsharded module would give."""
        if self.partial:
            raise UnsupportedError(
                f"A state-dict hook computes {listing(self.partial)} from tensors that FSDP1 has "
                "flattened or that shards= describes, and no rank holds those whole.",
                "Use DTensors (fully_shard), or a hook that only renames.",
            )

    def trial(self, values: dict[str, object]) -> tuple[list[str], list[str], dict[str, Shape]]:
        """Load into throwaway tensors: the missing and unexpected names, and the written shapes."""
        whole = _unwrapped(self, lambda slot: _whole_like(slot, "cpu"))
        with whole as stand_ins, _attributes_kept(self):
            missing, unexpected = self._load(self._without_scales(values)[0])
            written = {n: tuple(t.shape) for n, t in stand_ins.items() if t._version}
            _require_no_cut(values, written)
            return missing, unexpected, written

    def fixed(self) -> dict[str, object]:
        """What it saves beside its own tensors, and will still save after any load.

        That is known where no load hook can act, no such value is memory that a load could write,
        and the save hooks give the same value without the weights.
        """
        own = set(map(id, self.slots.values()))
        extras = {n: _value(one) for n, one in self.saved.items() if id(one) not in own}
        if not extras:
            return {}
        with _unwrapped(self, lambda slot: _whole_like(slot, "meta")), _attributes_kept(self):
            if any(map(_has_load_code, self.module.modules())):
                return {}
            try:
                hollow = self.module.state_dict()
            except Exception:  # it needs the values of the weights
                return {}
        found = {n: v for n, v in extras.items() if n in hollow and _has_values([v, hollow[n]])}
        tensors = ((one, hollow[name]) for name, one in found.items() if torch.is_tensor(one))
        if any(torch.is_tensor(b) and a.data_ptr() == b.data_ptr() for a, b in tensors):
            return {}
        return {name: one for name, one in found.items() if is_equal(one, hollow[name])}

    def load(self, values: dict[str, object], whole: bool) -> list[str]:
        """With `whole`, the values are whole tensors, even where the parameters are sharded.

        Returns the names that the module saves, and that nothing could give their values.
        """

        def stand_in(slot: Slot) -> torch.Tensor | None:
            if not (whole and slot.is_split) or is_packed(slot.tensor):
                return None
            tensor = _whole_like(slot, "cpu")
            for box, view in slot.carve(slot.tensor).parts:
                tensor[box.slices()].copy_(view)
            return tensor

        values, scales = self._without_scales(values)
        with _unwrapped(self, stand_in) as stand_ins:
            bitsandbytes.prepare(self.module)
            is_filled = any(torch.is_tensor(one) and is_packed(one) for one in values.values())
            with _NoCopyOntoItself() if is_filled else nullcontext():
                unexpected = set(self._load(values)[1])
            for name, state in scales.items():
                bitsandbytes.adopt(self.module, name, self.slots[name], state)
            if unexpected - values.keys():  # a hook renamed them, so they may be any of these
                unexpected |= self.saved.keys() - self.slots.keys()
            untaken = unexpected & self.saved.keys()
            lost = self._put_back({name: one for name, one in values.items() if name in untaken})
        for name, tensor in stand_ins.items():
            for box, view in self.slots[name].carve(self.slots[name].tensor).parts:
                view.copy_(tensor.detach()[box.slices()])
        return lost

    def _put_back(self, untaken: dict[str, object]) -> list[str]:
        """Of what the module saves and does not load, the names that it cannot be made to save.

        A constant, or what is worked out from the weights, is right already. The module's own
        memory can be written, unless it is part of a tensor that the hooks have loaded.
        """
        now = self.module.state_dict() if untaken else {}
        differing = [name for name in untaken if not is_equal(now.get(name), untaken[name])]
        loaded = [one for name, one in now.items() if name not in untaken]
        for name in differing:
            if not any(is_view_of(now.get(name), other) for other in loaded):
                for view, stored in _side_by_side(now.get(name), untaken[name]) or ():
                    view.copy_(stored)
        now = self.module.state_dict() if differing else {}
        return [name for name in differing if not is_equal(now.get(name), untaken[name])]

    def _without_scales(
        self, values: dict[str, object]
    ) -> tuple[dict[str, object], dict[str, Any]]:
        """What the hooks can load, and apart from that the scales of 4-bit weights."""
        found = bitsandbytes.scales_in(values, self.slots)
        taken = {key for keys in found.values() for key in keys}
        scales = {
            n: bitsandbytes.rebuilt(n, keys, values, self.slots[n]) for n, keys in found.items()
        }
        return {key: value for key, value in values.items() if key not in taken}, scales

    def _load(self, values: dict[str, object]) -> tuple[list[str], list[str]]:
        state: Any = OrderedDict(values)
        state._metadata = self.metadata
        load: Any = nn.Module.load_state_dict if self.prefix else type(self.module).load_state_dict
        options = {"strict": False} if _takes_strict(load) else {}
        collector.end_pause()
        result = load(self.module, state, **options)
        return getattr(result, "missing_keys", []), getattr(result, "unexpected_keys", [])


class _NoCopyOntoItself(TorchFunctionMode):
    """A subclass is filled before the hooks run, and its `copy_` might quantise it again."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_idle = func is torch.Tensor.copy_ and args[1:2] and args[0] is args[1]
        return args[0] if is_idle else func(*args, **kwargs or {})


def _side_by_side(live: object, stored: object) -> list[tuple[torch.Tensor, torch.Tensor]] | None:
    """Each part of a live tensor with that of a stored one, which is whole or laid out alike."""
    if not (torch.is_tensor(live) and torch.is_tensor(stored) and live.shape == stored.shape):
        return None
    parts = local_of(live, "").parts
    if is_distributed(stored) or is_packed(stored):
        return [(a.view, b.view) for a, b in zip(parts, local_of(stored, "").parts, strict=True)]
    return None if is_packed(live) else [(view, stored[box.slices()]) for box, view in parts]


def is_equal(live: object, stored: object) -> bool:
    if (pairs := _side_by_side(live, stored)) is None:
        return same(live, stored)
    return all(same(view, other.to(view.dtype)) for view, other in pairs)


def describe(model: Model) -> list[Hooked]:
    found = [_describe(model, prefix) for prefix in model.hooked]
    if "" in model.hooked:
        _see_through(model, found[0])
    return found


def _see_through(model: Model, root: Hooked) -> None:
    """A root that passes a child's state dict on as its own takes the child's names."""
    saved = {name: one for name, one in root.saved.items() if isinstance(one, Slot)}
    for prefix in root.module._modules if saved.keys().isdisjoint(model.slots) else ():
        slots = _below(model.slots, prefix)
        is_all = {one.key for one in slots.values()} == {one.key for one in model.slots.values()}
        if is_all and slots and slots.keys() == saved.keys():
            model.slots, model.modules = slots, _below(model.modules, prefix)
            model.versions = _below(model.versions, prefix)
            model.broadcast = set(_below(dict.fromkeys(model.broadcast), prefix))
            return


def _below(table: Mapping[str, object], prefix: str) -> dict[str, Any]:
    return {inside(name, prefix): one for name, one in table.items() if is_within(name, prefix)}


def hollow(model: Model, prefix: str) -> AbstractContextManager[dict[str, torch.Tensor]]:
    """Present any module bare, with whole tensors on the meta device. Yields those, by name."""
    return _unwrapped(_part(model, prefix), lambda slot: _whole_like(slot, "meta"))


def _part(model: Model, prefix: str) -> Hooked:
    module = model.modules[prefix]
    return Hooked(
        prefix, module, model.wrapped.get(module, module), _below(model.slots, prefix), {}, {}
    )


def _describe(model: Model, prefix: str) -> Hooked:
    hooked = _part(model, prefix)
    module, slots = hooked.module, hooked.slots
    with _unwrapped(hooked, lambda s: _whole_like(s, "meta") if s.member else None) as stand_ins:
        saved = module.state_dict()
    hooked.metadata.update(getattr(saved, "_metadata", {}))
    model.versions.update({join(prefix, name): facts for name, facts in hooked.metadata.items()})
    known, has_declared = {}, any(slot.declared for slot in slots.values())
    for name, slot in slots.items():
        try:
            known[tie_key(stand_ins.get(name, slot.tensor), slot.name)] = slot
        except UnsupportedError:  # a tensor subclass, which the hooks may be there to take apart
            continue
    for name, value in saved.items():
        if isinstance(value, torch.Tensor):
            value = known.get(tie_key(value, join(prefix, name))) or Slot(join(prefix, name), value)
            flattened = value.member is None and stand_ins and value.tensor.is_meta
            if flattened or (has_declared and value.key not in known):
                hooked.partial.append(value.name)
        hooked.saved[name] = value
    return hooked


def _whole_like(slot: Slot, device: str) -> torch.Tensor:
    if slot.shape is None:
        return type(slot.tensor)(False, device, slot.tensor.dtype)
    tensor = torch.empty(slot.shape, dtype=slot.tensor.dtype, device=device)
    return nn.Parameter(tensor, requires_grad=False) if slot.is_parameter else tensor


@contextmanager
def _unwrapped(
    hooked: Hooked, stand_in: Callable[[Slot], torch.Tensor | None]
) -> Iterator[dict[str, torch.Tensor]]:
    """Present the module bare, and put everything back afterwards. Yields the stand-ins."""
    with ExitStack() as undo:

        def swap(table: MutableMapping, key: str, value: object) -> None:
            undo.callback(_put, table, key, table.get(key, _ABSENT))
            _put(table, key, value)

        def strip(wrapped: nn.Module) -> nn.Module:
            module = (layers := wrappers.layers(wrapped))[-1]
            for name in wrapper_hooks.HOOK_TABLES:
                swap(vars(module), name, OrderedDict(wrapper_hooks.of(layers, name)))
            if fsdp1.FLAT_PARAMETER in module._parameters:
                swap(module._parameters, fsdp1.FLAT_PARAMETER, None)
            for name, child in list(module._modules.items()):
                if child is not None:
                    swap(module._modules, name, strip(child))
            return module

        strip(hooked.outermost)
        made: dict[Hashable, torch.Tensor | None] = {}
        stand_ins = {}
        for name, slot in hooked.slots.items():
            key = slot.member or id(slot.tensor)
            if key not in made:
                made[key] = stand_in(slot)
            if (tensor := made[key]) is not None:
                stand_ins[name] = tensor
            if tensor is not None or slot.offloaded:
                path, _, attribute = name.rpartition(".")
                owner = hooked.module.get_submodule(path)
                swap(vars(owner), attribute, _ABSENT)  # FSDP1 leaves its views there
                table = owner._parameters if slot.is_parameter else owner._buffers
                swap(table, attribute, stand_ins.get(name, slot.tensor))
        yield stand_ins


@contextmanager
def _attributes_kept(hooked: Hooked) -> Iterator[None]:
    with ExitStack() as undo:
        for module in hooked.module.modules():
            for table in (vars(module), module._parameters, module._buffers):
                undo.callback(_restore, table, dict(table))
        yield


def _has_load_code(module: nn.Module) -> bool:
    methods = module.load_state_dict, module._load_from_state_dict, module.set_extra_state
    has_hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(has_hooks) or not all(fsdp2.home(one).startswith("torch.nn.") for one in methods)


def _value(saved: object) -> object:
    return saved.tensor if isinstance(saved, Slot) else saved


def _has_values(node: object) -> bool:
    tensors = (leaf for _, leaf in tree.leaves(node) if torch.is_tensor(leaf))
    return all(type(one) is torch.Tensor and not one.is_meta for one in tensors)


def _put(table: MutableMapping, key: str, value: object) -> None:
    if value is _ABSENT:
        table.pop(key, None)
    else:
        table[key] = value


def _restore(table: dict, content: dict) -> None:
    table.clear()
    table.update(content)


def _takes_strict(function: Callable) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(p.name == "strict" or p.kind is p.VAR_KEYWORD for p in parameters)


def _require_no_cut(values: Mapping[str, object], written: Mapping[str, Shape]) -> None:
    """Before 2.10, torch fills a scalar with the first element of any vector."""
    for name, shape in written.items() if torch.__version__ < "2.10" else ():
        stored: Shape = getattr(values.get(name), "shape", ())
        if not shape and len(stored) == 1 and stored[0] > 1:
            raise ValueError(f"{name} is a scalar, and is stored with {stored[0]} elements")
