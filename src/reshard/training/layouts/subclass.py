"""Wrapper subclasses, through `__tensor_flatten__`: a tensor is its inner tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from types import MemberDescriptorType
from typing import Any

import torch

from reshard.core import torch_bridge, tree
from reshard.core.boxes import Box, Shape
from reshard.core.errors import UnsupportedError
from reshard.core.lazy import LazyTensor, Spread
from reshard.core.pieces import Block, Piece
from reshard.core.revive import Allowed
from reshard.core.subclasses import packed, schemes
from reshard.core.subclasses.packed import Packed
from reshard.core.values import Opaque
from reshard.formats.codecs import pickle_reader, pickle_writer
from reshard.naming import stored_models
from reshard.training.layouts.local import Device, Local, is_pending, kind_of


@dataclass(eq=False, kw_only=True)
class Wrapper(Local):
    """This rank's shard of a subclass. Its `parts` are those of the inner tensors."""

    box: Box
    tensor: torch.Tensor
    inner: Mapping[str, Local]
    #: Its other attributes, as a pickle of them reads back.
    context: Mapping[str, object]
    #: What it has worked out from its values and kept, each with what a fresh one has there.
    caches: Mapping[str, object] = field(default_factory=dict)

    @property
    def boxes(self) -> list[Box]:
        return [self.box]

    @property
    def is_whole(self) -> bool:
        return self.box.sizes == self.shape and all(one.is_whole for one in self.inner.values())

    def placed(self, shape: Shape, offsets: Shape, is_spread: bool = True) -> Local:
        if any(one.is_spread for one in self.inner.values()):
            raise UnsupportedError(
                f"A {type(self.tensor).__name__} is sharded, and so are the tensors inside it.",
                "Shard it in one of these ways only.",
            )
        return replace(self, shape=shape, box=self.box.shifted(offsets), is_spread=is_spread)

    def lazy(
        self, label: str = "", block: Callable[[torch.Tensor], Block] = torch_bridge.block_of
    ) -> LazyTensor:
        cls, dtype = type(self.tensor), torch_bridge.numpy_dtype(self.dtype)
        inner = {key: one.lazy(f"{label}.{key}", block) for key, one in self.inner.items()}
        shard = Packed(cls.__module__, cls.__qualname__, self.box.sizes, dtype, inner, self.context)
        kind = Spread if self.is_spread else LazyTensor
        return kind(self.shape, dtype, [Piece.of(self.box, shard)], label)


def is_wrapper(tensor: Any) -> bool:
    """A DTensor is one too, so ask about that first. What a collective has yet to fill is none."""
    if not hasattr(tensor, "__tensor_flatten__") or torch_bridge.is_plain(tensor):
        return False
    return tensor.layout is torch.strided and not is_pending(tensor)


def inner_of(tensor: Any) -> dict[str, torch.Tensor]:
    found = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {name: one for name, one in found.items() if isinstance(one, torch.Tensor)}


def settings_of(tensor: Any) -> tuple[object, ...]:
    """Plain values in its context. Wrappers of one memory with different ones are no tie."""
    found = tree.leaves(tensor.__tensor_flatten__()[1])
    return tuple(value for _, value in found if isinstance(value, int | float | str | Enum))


def describe(tensor: Any, name: str, local_of: Callable[[torch.Tensor, str], Local]) -> Local:
    shape = tuple(tensor.shape)
    if not all(shape):
        return Local(shape, tensor.dtype, ())
    own, fresh, tensors = _attributes(tensor), _attributes(_anew(tensor)), inner_of(tensor)
    context, caches = {}, {}
    for key in (key for key in fresh if key in own and key not in tensors):
        if not isinstance(own[key], torch.Tensor):
            context[key] = own[key]
        elif isinstance(fresh[key], torch.Tensor):
            tensors[key] = own[key]
        else:
            context[key] = caches[key] = fresh[key]
    inner = {key: local_of(one, f"{name}.{key}") for key, one in tensors.items()}
    return Wrapper(
        shape,
        tensor.dtype,
        tuple(part for one in inner.values() for part in one.parts),
        any(one.is_spread for one in inner.values()),
        box=Box.whole(shape),
        tensor=tensor,
        inner=inner,
        context=_as_stored(context, name),
        caches=caches,
    )


def _anew(tensor: Any) -> torch.Tensor:
    """It has the attributes that make up the tensor, and none that others have hung on it."""
    with suppress(Exception), torch.no_grad():
        names, context = tensor.__tensor_flatten__()
        inner = {name: getattr(tensor, name) for name in names}
        return type(tensor).__tensor_unflatten__(inner, context, tensor.size(), tensor.stride())
    return tensor


def _attributes(tensor: torch.Tensor) -> dict[str, Any]:
    slots = (name for cls in type(tensor).__mro__ for name in vars(cls).get("__slots__", ()))
    held = (name for name in slots if not name.startswith("__") and hasattr(tensor, name))
    return vars(tensor) | {name: getattr(tensor, name) for name in held}


def _as_stored(context: dict[str, object], name: str) -> dict[str, object]:
    pickled = pickle_writer.dumps(context, f"The context of {name}")
    if pickled.tensors:
        raise UnsupportedError(
            f"{name} holds tensors inside an attribute that its __tensor_flatten__ does not list.",
            "Give each an attribute of its own, and list it there.",
        )
    return pickle_reader.unpickle(pickled.data, name)


def loaded_class(kind: str) -> type[torch.Tensor] | None:
    """The wrapper subclass of this name, if the program has defined it. Nothing is imported."""
    waiting, found = [torch.Tensor], []
    while waiting:
        waiting += (cls := waiting.pop()).__subclasses__()
        if hasattr(cls, "__tensor_flatten__") and are_one(kind_of(cls), kind):
            found.append(cls)
    return next((cls for cls in found if kind_of(cls) == kind), found[0] if found else None)


def classes_in(root: object) -> Allowed:
    """Those that the contexts in a tree name. For live state, which is the program's own."""
    found: Allowed = {}
    for _, tensor in tree.tensors(root):
        shard = packed.shown_in(tensor)
        found |= classes_in(dict(shard.inner)) if shard else {}
        for _, one in stored_models.contents(dict(shard.context) if shard else None):
            if isinstance(one, Opaque):
                name, cls = one._module, sys.modules.get(one._module)
                for step in one.name[len(name) + 1 :].split("."):
                    name, cls = f"{name}.{step}", getattr(cls, step, None)
                    found |= {name: cls} if callable(cls) else {}
    return found


def are_one(kind: str, other: str) -> bool:
    """Whether two names are of one class, which may have moved within its package or script."""
    packages = {name.partition(".")[0] for name in (kind, other)}
    is_near = len(packages) == 1 or not packages.isdisjoint(("__main__", "__mp_main__"))
    return is_near and schemes.short(kind) == schemes.short(other)


def assembled(
    cls: type[torch.Tensor],
    shape: Shape,
    dtype: torch.dtype,
    device: Device,
    attributes: Mapping[str, object],
) -> torch.Tensor:
    """An instance with these attributes. None of the class's own code runs."""
    made = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)  # type: ignore[arg-type]
    for key, value in attributes.items():
        if isinstance(slot := getattr(cls, key, None), MemberDescriptorType):
            slot.__set__(made, value)
        elif not key.startswith("__"):
            vars(made)[key] = value
    return made


def like(
    tensor: torch.Tensor, device: Device, make: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """One with the same context on `device`, around what `make` gives for each inner tensor."""
    found = _attributes(tensor) | inner_of(tensor)
    found = {key: make(v) if isinstance(v, torch.Tensor) else v for key, v in found.items()}
    return assembled(type(tensor), tuple(tensor.shape), tensor.dtype, device, found)
