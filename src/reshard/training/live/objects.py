"""Looking into a program's objects, for the modules, optimizers and schedulers that they hold."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from types import ModuleType
from typing import Any, Protocol, TypeGuard

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from reshard.core import tree
from reshard.core.lazy import LazyTensor
from reshard.core.tree import Path
from reshard.core.values import Opaque
from reshard.offline.checkpoint import Checkpoint

# An object may also hold a whole data set, so the search is bounded: in the objects that it passes
# through, in the containers between two of them, and in the items of each container.
_OBJECTS, _CONTAINERS, _ITEMS = 4, 3, 100
_DATA = (str, int, float, bytes, type(None), torch.Tensor, LazyTensor, Opaque, Checkpoint)
_CLOSED = (*_DATA, type, ModuleType, nn.Module, DataLoader, Dataset)


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: object, /) -> object: ...


def is_stateful(value: object) -> TypeGuard[Stateful]:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def attributes(value: object) -> dict[str, Any]:
    """An object's own attributes, with those in slots. Nothing for data, code and modules."""
    if isinstance(value, _CLOSED) or inspect.isroutine(value):
        return {}
    if isinstance(value, tuple):
        return dict(zip(getattr(value, "_fields", ()), value))
    found = dict(getattr(value, "__dict__", ()))
    for base in (base for base in type(value).__mro__ if "__slots__" in vars(base)):
        slots = (name for name, one in vars(base).items() if inspect.ismemberdescriptor(one))
        found |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return found


def held(value: object) -> Iterator[tuple[Path, Any]]:
    """The objects in an object's attributes, and in the containers there."""
    for name, inner in attributes(value).items():
        if not (name in ("state", "param_groups", "defaults") and isinstance(value, Optimizer)):
            yield from inside(inner, (name,))


def inside(node: object, path: Path, depth: int = _CONTAINERS) -> Iterator[tuple[Path, Any]]:
    if type(node) in weakref.ProxyTypes:  # it is someone else's, and may be gone
        return
    if tree.is_container(node):
        are_trained = any(is_trained(first) for _, first in islice(tree.children(node), 1))
        for key, child in islice(
            tree.children(node), None if are_trained else _ITEMS * bool(depth)
        ):
            yield from inside(child, (*path, key), depth - 1)
    elif isinstance(node, nn.Module) or attributes(node):
        yield path, node


def within(value: object) -> list[Any]:
    """An object and all that it holds, the nearest first. A module is not looked into."""
    found, last = {id(value): value}, [value]
    for _ in range(_OBJECTS):
        new = {id(v): v for one in last for _, v in held(one) if id(v) not in found}
        found, last = found | new, list(new.values())
    return list(found.values())


def is_trained(value: object) -> bool:
    """Whether it is an optimizer, or a module with tensors. An activation is a mere setting."""
    if isinstance(value, nn.Module):
        return any(True for _ in chain(value.parameters(), value.buffers()))
    return isinstance(value, Optimizer)


def holds_trained(value: object) -> bool:
    return not isinstance(value, _DATA) and any(map(is_trained, within(value)))


def is_stepper(value: object) -> bool:
    """Whether it is an optimizer, or steers one and no model: a scheduler, or a wrapper."""
    if isinstance(value, Optimizer):
        return True
    if not hasattr(type(value), "step") or any(isinstance(v, nn.Module) for _, v in held(value)):
        return False
    return any(isinstance(one, Optimizer) for one in within(value))


@contextmanager
def replacing(value: object, name: str, method: Callable | None) -> Iterator[None]:
    """One object has another method for a while or, with None, that of its class."""
    table = getattr(value, "__dict__", {})
    before = table.pop(name, None)
    table.update({name: method} if method else {})
    try:
        yield
    finally:
        table.pop(name, None)
        table.update({name: before} if before else {})


def filled(old: Any, new: Any) -> Any:
    """`old` with the contents of `new`, at any depth, where both are dicts or lists. Else `new`."""
    is_alike = type(old) is type(new) or (isinstance(old, dict) and isinstance(new, dict))
    if old is new or not is_alike or not tree.is_container(old):
        return new
    once = {id(child): (key, child) for key, child in tree.children(old)}  # as in `[[]] * 2`
    olds = dict(once.values())
    pairs = [(key, filled(olds.get(key), child)) for key, child in tree.children(new)]
    if isinstance(old, tuple):
        return tree.rebuilt(new, pairs)
    old.clear()
    if isinstance(old, dict):
        old.update(dict(pairs))
    else:
        old.extend(child for _, child in pairs)
    return old
