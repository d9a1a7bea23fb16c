"""What a pickle's names, calls and assignments do here: make plain data, or an inert record."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

from reshard.core import dtypes, limits
from reshard.core.values import Opaque, TorchConstant, qualname

T = TypeVar("T")
#: Takes the `Objects` and the call's arguments. It returns `NotImplemented` to leave a record.
Builder = Callable[..., Any]

# Protocols 0 to 2 use Python 2's names, whichever Python wrote them.
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "exceptions": "builtins"}
_OLD_BUILTINS = {"long": "int", "unicode": "str", "xrange": "range", "unichr": "chr"}
_TORCH_CONSTANTS = {
    *dtypes.BY_NAME,
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)),
    *("qint8", "quint8", "qint32", "quint4x2", "quint2x4"),
    *("per_tensor_affine", "per_channel_affine", "per_channel_affine_float_qparams"),
    *("per_tensor_symmetric", "per_channel_symmetric"),
    *("contiguous_format", "preserve_format", "channels_last", "channels_last_3d"),
}
_SIZED = (str, bytes, bytearray, tuple, list, dict, set, frozenset)
# A file cannot choose the hashes of these, and they cost nothing to take again.
_SAFE_KEYS = frozenset({str, bytes, Opaque, bool, type(None)})
# Smaller integers are their own hashes.
_HASH_MODULUS = (1 << 61) - 1
# The items that a pickle of any size may copy, on top of what its size allows.
_FREE_COPIES = 1 << 20


class Objects:
    def __init__(
        self,
        where: object,
        size: int,
        builders: Mapping[str, Builder],
        finishers: Mapping[str, Builder],
    ) -> None:
        """A finisher is a builder for what is complete only once its state has been set."""
        self.where, self.builders, self.finishers = where, builders, finishers
        self._spent, self._budget = 0, _FREE_COPIES + limits.EXPANSION * size
        self._collisions: Counter[tuple[int, int]] = Counter()
        self._watched: dict[int, Any] = {}

    def spend(self, items: int) -> None:
        """Account for work on values that the pickle may have named many times over."""
        self._spent += items
        if self._spent > self._budget:
            limits.check(self.where, "what the pickle expands to", self._spent, self._budget)

    def named(self, module: str, name: str) -> Any:
        if type(module) is not str or type(name) is not str:
            raise TypeError("a global's name is not text")
        self.spend(len(module) + len(name))
        if module == "torch" and name in _TORCH_CONSTANTS:
            return TorchConstant("attribute", name)
        if name.startswith("torch.") and name[6:] in _TORCH_CONSTANTS:  # memory formats
            return TorchConstant("attribute", name[6:])
        if module == "__builtin__":
            name = _OLD_BUILTINS.get(name, name)
        return Opaque(_OLD_MODULES.get(module, module), name)

    def call(self, cls: object, args: object, called: bool = True, keywords: Any = None) -> Any:
        if type(cls) is not Opaque or not isinstance(args, tuple):
            raise TypeError("it calls something that is not a class or a function")
        name = cls.name
        if cls.args is not None:
            return self.call(self.member(cls, "__call__"), (cls, *self._copied(args)))
        if name in self.builders and not keywords:
            made = self.builders[name](self, *self._copied(args))
            if made is not NotImplemented:
                return made
        record = Opaque("", "", args)
        record.name, record._module, record._called = name, cls._module, called
        if keywords:
            self.spend(len(keywords))
            record._kwargs = dict(keywords.items())
        return record

    def member(self, owner: Opaque, name: str) -> Any:
        return self.named(owner._module, f"{qualname(owner)}.{name}")

    def finish(self, record: Opaque) -> object:
        if type(record.state) is not tuple:
            return record
        made = self.finishers[record.name](self, record.args, *self._copied(record.state))
        return record if made is NotImplemented else made

    def _copied(self, args: tuple) -> tuple:
        items = len(args)
        for arg in args:
            if isinstance(arg, _SIZED):
                items += len(arg)
        self.spend(items)
        return args

    def set_attributes(self, target: object, state: Any) -> None:
        if type(target) not in (OrderedDict, Namespace, SimpleNamespace):
            raise TypeError(f"it sets attributes on a {type(target).__name__}")
        self.spend(len(state))
        for name, value in state.items():
            # An attribute must not hide a method, or a hook that `copy` or `pickle` looks for.
            if not name.startswith("__") and not hasattr(type(target), name):
                vars(target)[name] = value

    def append(self, target: Any, items: list) -> None:
        if type(target) is Opaque:
            target._elements += items
        elif type(target) in (list, deque):
            target.extend(items)
        else:
            raise TypeError(f"it appends to a {type(target).__name__}")

    def add(self, target: set, items: Sequence) -> set:
        self._check_keys(target, items)
        set.update(target, items)
        return target

    def set_items(self, target: T, items: list) -> T:
        """Store keys and values, which alternate in `items`."""
        into = target._items if isinstance(target, Opaque) else target
        if not isinstance(into, dict) or len(items) % 2:
            raise TypeError(f"it sets items on a {type(target).__name__}")
        pairs = iter(items)
        for key in pairs:
            if type(key) not in _SAFE_KEYS:
                self._check_keys(into, (key,))
            into[key] = next(pairs)
        return target

    def _check_keys(self, target: object, keys: Sequence) -> None:
        """Refuse keys that would take for ever to hash, or that were chosen to collide."""
        for key in keys:
            if type(key) in _SAFE_KEYS or (type(key) is int and abs(key) < _HASH_MODULUS):
                continue
            self._measure(key, 1)
            self._watched[id(target)] = target  # so that no other container gets its id
            slot = id(target), hash(key)
            self._collisions[slot] += 1
            what = "the number of keys with one hash"
            limits.check(self.where, what, self._collisions[slot], limits.COLLISIONS)

    def _measure(self, key: object, depth: int) -> None:
        if isinstance(key, slice):
            key = key.start, key.stop, key.step
        if isinstance(key, tuple | frozenset):
            limits.check(self.where, "the nesting of a key", depth, limits.NESTING)
            self.spend(len(key))
            for part in key:
                self._measure(part, depth + 1)
