"""The things besides tensors and plain data that a checkpoint's tree can hold."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reshard.core.errors import printable

#: The names of the `TorchConstant`s that are layouts.
LAYOUTS = {"strided", "jagged", "_mkldnn"} | {
    f"sparse_{kind}" for kind in ("coo", "csr", "csc", "bsr", "bsc")
}


class Opaque:
    """Stands for a pickled object that was not rebuilt, because that would run its code.

    Read its saved attributes and items as `record.lr` or `record["lr"]`. To get the object itself,
    pass its class in `allow=`.

    Attributes:
        name: The class or function that the file names.
        args: The arguments that pickle would have called it with, or `None` if the file only refers
            to it.
        state: The state that pickle would have set on the result.
    """

    __slots__ = ("_called", "_elements", "_items", "_kwargs", "_module", "args", "name", "state")

    def __init__(self, module: str, qualname: str, args: tuple | None = None) -> None:
        self.name = f"{module}.{qualname}"
        self.args = args
        self.state: Any = None
        self._module = module
        self._called = True  # as `cls(*args)`, and not as `cls.__new__(cls, *args)`
        self._kwargs: dict = {}
        self._items: dict = {}  # of a dict subclass
        self._elements: list = []  # of a list subclass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in Opaque.__slots__ or name not in fields(self):
            raise AttributeError(name)
        return fields(self)[name]

    def __getitem__(self, key: object) -> Any:
        return fields(self)[key]

    __iter__ = None  # or `__getitem__` would make it look like a sequence

    def __repr__(self) -> str:
        return f"Opaque({printable(self.name)})"


def fields(record: Opaque) -> dict:
    """An object's saved attributes, whether from its `__dict__` or its slots, and its items."""
    if type(state := record.state) is dict:
        return state | record._items
    found: dict = {}
    for part in state if type(state) is tuple and len(state) == 2 else [state]:
        if isinstance(part, dict):
            found.update(part)
    return found | record._items


def qualname(record: Opaque) -> str:
    """A record's name within its module, such as `Outer.Inner`."""
    return record.name[len(record._module) + 1 :]


def class_name(value: object) -> str | None:
    """The last part of a record's name, which survives a class's moves between modules."""
    return value.name.rpartition(".")[2] if isinstance(value, Opaque) else None


class Size(tuple):
    """`torch.Size`, without torch."""

    __slots__ = ()


@dataclass(frozen=True)
class TorchConstant:
    """A torch dtype, device, layout or memory format, without torch."""

    kind: str  # "attribute" (of the torch module) or "device"
    name: str  # "float32", "strided", "cuda:0"

    def __repr__(self) -> str:
        name = printable(self.name)
        return f"torch.{name}" if self.kind == "attribute" else f"torch.device('{name}')"


class RankValues(list):
    """Values that differ by rank: item `r` is what rank `r` saved."""

    __slots__ = ()


class Elsewhere:
    """In the `RankValues` that one rank is saving: an item that another rank has."""


@dataclass(frozen=True, eq=False)
class Whole:
    """A value that stays in one piece, as one pickle, whatever lies inside it."""

    value: Any


class Deferred:
    """A value that is read from its file only when it is asked for."""

    __slots__ = ("_read", "_value", "nbytes")

    def __init__(self, read: Callable[[], Any], nbytes: int = 0) -> None:
        self._read: Callable[[], Any] | None = read
        self.nbytes = nbytes

    @staticmethod
    def failing(error: Exception) -> Deferred:
        """Stands for a part that cannot be read, so that the rest of the checkpoint still can."""

        def read() -> Any:
            raise error

        return Deferred(read)

    def value(self) -> Any:
        if (read := self._read) is not None:
            self._value = read()
            self._read = None
        return self._value
