"""A live model under its plain names: which tensors it has, and this rank's part of each."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from reshard.core.boxes import Shape
from reshard.core.errors import UnsupportedError
from reshard.naming.names import EXTRA_STATE, is_within, join
from reshard.training.layouts import fsdp1, fsdp2, offload, wrappers
from reshard.training.layouts.local import Local
from reshard.training.layouts.tensors import is_distributed, local_of, tie_key
from reshard.training.live import wrapper_hooks

Shards = Mapping[str, tuple[Sequence[int], Sequence[int]]]

# The hooks of these only accept files that predate `num_batches_tracked`, or give lazy tensors
# their shapes, and a load does both itself.
_HARMLESS = tuple(f"torch.nn.modules.{name}" for name in ("batchnorm", "instancenorm", "lazy"))
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
# torch calls a child's `state_dict`, but never its `load_state_dict`.
_OF_A_CHILD = "state_dict", "_save_to_state_dict", "_load_from_state_dict"
_OF_THE_ROOT = *_OF_A_CHILD, "load_state_dict"


class Declared:
    """A `shards=` argument, and which of its names have been met."""

    def __init__(self, shards: Shards | None) -> None:
        self._shards = shards or {}
        self.unused = set(self._shards)

    def find(self, entry: str, name: str) -> tuple[Shape, Shape] | None:
        for key in (join(entry, name), name) if self._shards else ():
            if key in self._shards:
                self.unused.discard(key)
                shape, offsets = self._shards[key]
                return tuple(map(int, shape)), tuple(map(int, offsets))
        return None


@dataclass(eq=False, slots=True)
class Slot:
    """One tensor of a model. Tied names share a slot."""

    name: str
    tensor: torch.Tensor  # as the module and the optimizer know it
    is_parameter: bool = False
    member: fsdp1.Original | None = None
    declared: tuple[Shape, Shape] | None = None
    #: Where accelerate keeps the values. In "memory", `tensor` is the one that it keeps.
    offloaded: Literal["memory", "disk"] | None = None
    _shape: Shape | None = field(init=False, default=None)
    _key: Hashable = field(init=False, default=None)

    def require_values(self) -> None:
        if self.offloaded == "disk":
            raise UnsupportedError(
                "accelerate has offloaded some of the model's weights to disk, where they cannot "
                "be read or written in place.",
                "Call accelerate.hooks.remove_hook_from_submodules(model) first, or make this "
                "call before offloading it.",
            )

    def carve(self, tensor: torch.Tensor) -> Local:
        """This rank's part of the whole, for the slot's tensor or one laid out like it."""
        self.require_values()
        local = (self.member.carve if self.member else local_of)(tensor, self.name)
        return local.within(*self.declared, self.name) if self.declared else local

    @property
    def shape(self) -> Shape | None:
        """Of the whole tensor. None if it belongs to a lazy module, and has none yet."""
        if self.declared:
            return self.declared[0]
        if self._shape is None and not is_lazy(self.tensor):
            self._shape = self.member.shape if self.member else tuple(self.tensor.shape)
        return self._shape

    @property
    def key(self) -> Hashable:
        if self._key is None:
            self._key = self.member or tie_key(self.tensor, self.name)
        return self._key

    @property
    def is_split(self) -> bool:
        return bool(self.member or self.declared or is_distributed(self.tensor))


@dataclass
class Model:
    root: nn.Module | None = None
    #: Parameters and persistent buffers, in the order of `state_dict()`.
    slots: dict[str, Slot] = field(default_factory=dict)
    modules: dict[str, nn.Module] = field(default_factory=dict)
    #: Each module's entry in the `_metadata` of `state_dict()`, in its order. The root is "".
    versions: dict[str, dict[str, object]] = field(default_factory=dict)
    #: The outermost modules that have state-dict hooks of their own.
    hooked: dict[str, nn.Module] = field(default_factory=dict)
    #: The slots outside those, which are read and written directly.
    direct: dict[str, Slot] = field(default_factory=dict)
    #: Modules outside those that have extra state, by its name.
    extra: dict[str, nn.Module] = field(default_factory=dict)
    transient: dict[str, torch.Tensor] = field(default_factory=dict)  # non-persistent buffers
    broadcast: set[str] = field(default_factory=set)  # buffers that DDP keeps alike
    #: The outermost wrapper of each module that has one.
    wrapped: dict[nn.Module, nn.Module] = field(default_factory=dict)

    def outermost(self, is_wanted: Callable[[nn.Module], object]) -> Iterator[str]:
        """The names of the wanted modules that lie in no other wanted one."""
        last = None
        for name, module in self.modules.items():
            if (last is None or not is_within(name, last)) and is_wanted(module):
                yield (last := name)


def describe(root: nn.Module, entry: str, declared: Declared) -> Model:
    walk = _ModuleWalk(Model(root))
    walk.visit(root, "", hooked=False)
    return _with_shards(walk.model, entry, declared)


def of_tensors(tensors: Mapping[str, torch.Tensor], entry: str, declared: Declared) -> Model:
    """Tensors that belong to no module, such as a state dict."""
    slots = {
        name: Slot(name or entry, tensor, isinstance(tensor, nn.Parameter) or tensor.requires_grad)
        for name, tensor in tensors.items()
    }
    return _with_shards(Model(slots=slots, direct=dict(slots)), entry, declared)


def _with_shards(model: Model, entry: str, declared: Declared) -> Model:
    found = ((slot, declared.find(entry, name)) for name, slot in model.slots.items())
    if places := {slot.key: place for slot, place in found if place}:
        model.slots = {n: replace(s, declared=places.get(s.key)) for n, s in model.slots.items()}
        model.direct = {name: model.slots[name] for name in model.direct}
    return model


class _ModuleWalk:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._flattened: dict[nn.Module, dict[str, fsdp1.Original]] = {}
        self._units: set[nn.Module] = set()
        self._broadcast: set[int] = set()
        self._offloaded: dict[tuple[nn.Module, str], torch.Tensor | None] = {}

    def visit(self, wrapped: nn.Module, prefix: str, hooked: bool) -> None:
        *outer, module = layers = wrappers.layers(wrapped)
        for layer in layers:
            fsdp2.reshard(layer)
            self._offloaded |= {(owner, key): kept for owner, key, kept in offload.kept(layer)}
        for layer in outer:
            self._broadcast |= wrappers.broadcast_buffers(layer)
            if fsdp1.is_unit(layer):
                self._units.update(layers)
                for owner, attribute, member in fsdp1.members(layer, prefix):
                    self._flattened.setdefault(owner, {})[attribute] = member
        self.model.modules[prefix] = module
        self.model.versions[prefix] = {"version": module._version}
        self.model.wrapped.update({module: wrapped} if outer else {})
        if not hooked and _has_own_hooks(layers, is_root=not prefix):
            self.model.hooked[prefix], hooked = module, True
        slots = self._parameters(module, prefix) + self._buffers(module, prefix)
        for slot in slots:
            self.model.slots[slot.name] = slot
            if not hooked:
                self.model.direct[slot.name] = slot
        if not hooked and type(module).get_extra_state is not nn.Module.get_extra_state:
            self.model.extra[join(prefix, EXTRA_STATE)] = module
        for name, child in module._modules.items():
            if child is not None:
                self.visit(child, join(prefix, name), hooked)

    def _parameters(self, module: nn.Module, prefix: str) -> list[Slot]:
        flattened = self._flattened.get(module, {})
        slots = [Slot(join(prefix, key), m.tensor, True, m) for key, m in flattened.items()]
        own = {key: value for key, value in module._parameters.items() if value is not None}
        added = {key: vars(module)[key] for key in sorted(vars(module).keys() - _OF_EVERY_MODULE)}
        for key, value in (added | own).items():
            if key in flattened or (key == fsdp1.FLAT_PARAMETER and module in self._units):
                continue
            if fsdp1.is_flattened(value) and (key in own or not self._units):
                raise UnsupportedError(
                    f"{join(prefix, key)} is sharded by an FSDP wrapper that lies outside the "
                    "module that was passed.",
                    "Pass the outermost FSDP module.",
                )
            if key in own:
                slots.append(self._slot(module, key, Slot(join(prefix, key), value, True)))
        return slots

    def _buffers(self, module: nn.Module, prefix: str) -> list[Slot]:
        slots = []
        for key, buffer in module._buffers.items():
            if buffer is not None and key in module._non_persistent_buffers_set:
                self.model.transient[join(prefix, key)] = buffer
            elif buffer is not None:
                slots.append(self._slot(module, key, Slot(join(prefix, key), buffer)))
        self.model.broadcast.update(s.name for s in slots if id(s.tensor) in self._broadcast)
        return slots

    def _slot(self, module: nn.Module, key: str, own: Slot) -> Slot:
        """What is written to an offloaded module's own tensor is gone at the next forward pass."""
        if (module, key) not in self._offloaded:
            return own
        if (kept := self._offloaded[module, key]) is None:
            return replace(own, offloaded="disk")
        return replace(own, tensor=kept, offloaded="memory")


def _has_own_hooks(layers: list[nn.Module], is_root: bool) -> bool:
    module = layers[-1]
    for name in _OF_THE_ROOT if is_root else _OF_A_CHILD:
        method = getattr(type(module), name)
        if method is not getattr(nn.Module, name) and method.__module__ not in _HARMLESS:
            return True
        if name in vars(module):
            return True
    return any(
        not fsdp2.is_hook(hook) and fsdp2.home(hook) not in _HARMLESS
        for layer in layers
        for table in wrapper_hooks.HOOK_TABLES
        for hook in getattr(layer, table).values()
    )
