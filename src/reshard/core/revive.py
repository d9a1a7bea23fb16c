"""Turning stored values into the objects that a program asked for."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np

from reshard.core import limits, tree
from reshard.core.arrays import Array
from reshard.core.errors import ReshardError, UnsupportedError
from reshard.core.lazy import LazyTensor
from reshard.core.values import Deferred, Opaque, Size, TorchConstant

Allowed = dict[str, Any]


def allowed_classes(allow: Iterable[Any] | None) -> Allowed:
    """The classes of an `allow=` argument, by the names that a pickle gives them."""
    found = {}
    if allow and (isinstance(allow, type | str) or not isinstance(allow, Iterable)):
        allow = [allow]
    for item in allow or ():
        if not (hasattr(item, "__qualname__") and hasattr(item, "__module__")):
            raise UnsupportedError(f"allow= takes classes, not {item!r}. Import it and pass that.")
        # A script's own classes are in `__mp_main__` when multiprocessing spawned it.
        main = item.__module__ in ("__main__", "__mp_main__")
        for module in ("__main__", "__mp_main__") if main else (item.__module__,):
            found[f"{module}.{item.__qualname__}"] = item
    if any(name.startswith("numpy.random.") for name in found):
        found |= _numpy_makers()
    return found


def _numpy_makers() -> Allowed:
    """numpy pickles its generators through private functions, which no user could name."""
    seed = np.random.SeedSequence(0)
    made = seed, np.random.PCG64(seed), np.random.default_rng(seed), np.random.RandomState(0)
    functions = type(seed), *(one.__reduce__()[0] for one in made)
    return {f"{one.__module__}.{one.__qualname__}": one for one in functions}  # type: ignore[union-attr]


class Reviver:
    """Reads deferred values, and rebuilds torch's small values and the allowed classes.

    `tensor` says what each lazy tensor becomes. With `strict`, a record whose class is not
    allowed is an error; without, it stays an `Opaque`.
    """

    def __init__(
        self,
        allow: Allowed,
        tensor: Callable[[LazyTensor], Any] = lambda tensor: tensor,
        strict: bool = False,
    ) -> None:
        self._allow, self._tensor, self._strict = allow, tensor, strict
        self._made: dict[int, tuple[Any, Any]] = {}

    def __call__(self, node: object, where: str, depth: int = 0) -> tree.Node:
        if isinstance(node, str | int | float | bytes) or node is None:
            return node
        limits.check(where, "the nesting of objects", depth, limits.OBJECT_NESTING)
        if id(node) not in self._made:
            value = self._revive(node, where, lambda child: self(child, where, depth + 1))
            self._made[id(node)] = node, value
        return self._made[id(node)][1]

    def _revive(self, node: object, where: str, inner: Callable[[Any], Any]) -> object:
        if isinstance(node, LazyTensor):
            return node.numpy() if isinstance(node, Array) else self._tensor(node)
        if isinstance(node, Deferred):
            return inner(node.value())
        if isinstance(node, Size | TorchConstant):
            return _as_torch(node)
        if tree.is_container(node):
            return tree.rebuilt(node, [(inner(k), inner(v)) for k, v in tree.children(node)])
        if isinstance(node, set | frozenset):
            return type(node)(map(inner, node))
        if isinstance(node, Namespace | SimpleNamespace):
            fresh = type(node)()
            vars(fresh).update(inner(vars(node)))
            return fresh
        if isinstance(node, Opaque):
            return self._object(node, where, inner)
        return node

    def _object(self, record: Opaque, where: str, inner: Callable[[Any], Any]) -> object:
        owner, _, member = record.name.rpartition(".")
        if isinstance(self._allow.get(owner), type(Enum)) and record.args is None:
            return self._allow[owner].__members__.get(member, record)
        if record.name not in self._allow:
            if self._strict:
                raise UnsupportedError(
                    f"{where} holds a pickled {record.name}, and rebuilding it would run code that "
                    "the file names.",
                    f"If you trust the class, pass allow=[{member}]. Otherwise leave this entry "
                    "out, and look at it with reshard.open.",
                )
            return record
        try:
            return self._construct(self._allow[record.name], record, inner)
        except ReshardError:
            raise
        except Exception as error:
            raise UnsupportedError(
                f"the saved {record.name} does not fit the class in allow= "
                f"({type(error).__name__}: {error}).",
                "Use the version of the class that saved it, or leave this entry out.",
                where,
            ) from error

    def _construct(self, cls: Any, record: Opaque, inner: Callable[[Any], Any]) -> object:
        if record.args is None:
            return cls
        args, kwargs = inner(record.args), inner(record._kwargs)
        made = cls(*args) if record._called else cls.__new__(cls, *args, **kwargs)
        self._made[id(record)] = record, made  # its state may refer back to it
        for element in record._elements:
            made.append(inner(element))
        for key, value in record._items.items():
            made[inner(key)] = inner(value)
        state = inner(record.state)
        if state is not None and hasattr(type(made), "__setstate__"):
            made.__setstate__(state)
        elif state is not None:
            for part in state if isinstance(state, tuple) else [state]:
                for name, value in (part or {}).items():
                    object.__setattr__(made, name, value)
        return made


def _as_torch(value: Size | TorchConstant) -> object:
    """The real thing if the program uses torch; importing it for this would take seconds."""
    torch = sys.modules.get("torch")
    if torch is None:
        return value
    if isinstance(value, Size):
        return torch.Size(value)
    if value.kind == "attribute":
        return getattr(torch, value.name, value)
    try:
        return torch.device(value.name)
    except RuntimeError:  # a device type that this build has never heard of
        return value
