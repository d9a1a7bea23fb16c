"""Turning what `torch.load(weights_only=True)` would refuse into plain data, never into calls.

The only calls that stay are torch's own for a sparse, nested or quantized tensor, and for a tensor
of one of torchao's classes.
"""

from __future__ import annotations

import datetime
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterable, Mapping
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np

from reshard.core import dtypes, lazy, limits, torch_bridge, tree
from reshard.core.arrays import Array
from reshard.core.errors import UnsupportedError
from reshard.core.lazy import LazyTensor
from reshard.core.subclasses import packed, recutting
from reshard.core.subclasses.packed import Packed
from reshard.core.tree import Path
from reshard.core.values import LAYOUTS, Deferred, Opaque, RankValues, Size, TorchConstant
from reshard.formats.codecs import pickle_writer, subclass_records
from reshard.formats.codecs.pickle_writer import Pickled

#: Where something was replaced, and the name of its class.
Replaced = list[tuple[Path, str]]

_ACCEPTED = (type(None), bool, int, float, complex, str, bytes, bytearray, Size, LazyTensor, Array)
_TORCH_ACCEPTED = ("dtype", "device", "layout", "Size")
_SCHEMES = ("per_tensor_affine", "per_channel_affine", "per_channel_affine_float_qparams")
_CONSTANTS = frozenset((*dtypes.BY_NAME, *LAYOUTS, *_SCHEMES, "qint8", "quint8", "qint32"))
_TENSOR_CALLS = ("torch._utils._rebuild_sparse_tensor", "torch._utils._rebuild_nested_tensor")


def plain(root: object, where: str) -> tree.Node:
    """The tree with its deferred values read and its objects replaced. Tensors stay lazy."""
    return _Converter(where, keeps_tensors=False).checked(root, ())


def pickled(root: object, where: str, path: Path = ()) -> tuple[Pickled, Replaced]:
    """A pickle that `weights_only=True` accepts, with the original if any type had to give way."""
    converter = _Converter(where, keeps_tensors=True)
    made = pickle_writer.dumps(converter.checked(root, path), where)
    if converter.replaced or converter.has_own_types:
        made = pickle_writer.with_original(made, root, converter.arrays, where)
    return made, converter.replaced


def _is_tensor_call(record: Opaque) -> bool:
    is_known = record.name in _TENSOR_CALLS or pickle_writer.is_quantized(record)
    more = record.state is not None or record._kwargs or record._items or record._elements
    return is_known and record.args is not None and record._called and not more


def _accepted(value: Any) -> bool:
    kind = type(value)
    if kind is TorchConstant:
        return value.kind == "device" or value.name in _CONSTANTS
    of_torch = kind.__module__ == "torch" and kind.__name__ in _TORCH_ACCEPTED
    return kind in _ACCEPTED or of_torch or torch_bridge.is_tensor(value)


def _class_of(value: object) -> str:
    if isinstance(value, Opaque):
        return value.name
    return f"{type(value).__module__}.{type(value).__qualname__}"


class _Converter:
    def __init__(self, where: str, keeps_tensors: bool) -> None:
        self._where, self._keeps_tensors = where, keeps_tensors
        self._done: dict[int, tuple[Any, Any]] = {}
        self.replaced: Replaced = []
        #: The tensor that each numpy array became, by the array's id.
        self.arrays: dict[int, LazyTensor] = {}
        #: Whether there were any that a pickle takes for a list or a tensor.
        self.has_own_types = False

    def checked(self, root: object, path: Path) -> tree.Node:
        result = self.convert(root, path, 0)
        tree.check_size(result, self._where)
        return result

    def convert(self, value: object, path: Path, depth: int) -> Any:
        if isinstance(value, Deferred):
            return self.convert(value.value(), path, depth + 1)
        self.has_own_types |= isinstance(value, RankValues | Array)
        if _accepted(value) and not (self._keeps_tensors and self._is_foreign(value)):
            return value
        limits.check(self._where, "the nesting of objects", depth, limits.NESTING)
        if id(value) not in self._done:
            # What an object that refers back to itself gets in that place.
            self._done[id(value)] = value, {"class": _class_of(value)}
            self._done[id(value)] = value, self._fresh(value, path, depth + 1)
        return self._done[id(value)][1]

    def _is_foreign(self, value: object) -> bool:
        """Whether it is a tensor of a subclass that `weights_only=True` is not known to accept."""
        parts = lazy.pieces_of(value) if isinstance(value, LazyTensor) else ()
        is_subclass = isinstance(value, LazyTensor) and packed.shown_in(value)
        shards = [p.block for p in parts if isinstance(p.block, Packed)] if is_subclass else []
        return not all(map(subclass_records.is_harmless, shards))

    def _fresh(self, value: Any, path: Path, depth: int) -> Any:
        kind = type(value)
        if isinstance(value, LazyTensor):
            shard = recutting.joined(value, tree.dotted(path))
            self.replaced.append((path, shard.kind))
            state = {**shard.context, **shard.inner}
            return self.convert({"class": shard.kind, "state": state}, path, depth)
        if kind in (list, tuple, RankValues):
            return kind(self.convert(item, (*path, at), depth) for at, item in enumerate(value))
        if kind is set:
            return set(self._keys(value, path, depth))
        if kind is Opaque and self._keeps_tensors and _is_tensor_call(value):
            call = Opaque(*value.name.rsplit(".", 1))
            call.args = self.convert(value.args, path, depth)
            return call
        if kind not in (dict, OrderedDict, Counter):
            self.replaced.append((path, _class_of(value)))
            if isinstance(nearest := _stand_in(value), LazyTensor):
                self.arrays[id(value)] = nearest
            return self.convert(nearest, path, depth)
        made: dict = kind()
        for key, item in zip(self._keys(value, path, depth), value.values()):
            made[key] = self.convert(item, (*path, key), depth)
        if kind is OrderedDict:  # a state dict's `_metadata`
            vars(made).update(self.convert(vars(value), path, depth))
        return made

    def _keys(self, keys: Iterable[object], path: Path, depth: int) -> list:
        found = [_hashable(self.convert(key, path, depth)) for key in keys]
        if len(set(found)) < len(found):
            raise UnsupportedError(
                f"two keys of {tree.dotted(path)} are objects that would be equal once they are "
                "turned into plain data.",
                "Leave this entry out.",
                self._where,
            )
        return found


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return tuple((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, set):
        return tuple(sorted(value, key=repr))
    return tuple(map(_hashable, value)) if type(value) in (list, tuple) else value


def _stand_in(value: object) -> Any:
    """The nearest plain thing, one level deep."""
    if isinstance(value, Opaque):
        if value._items and not (value.args or value.state):  # a subclass of dict, and no more
            return value._items
        parts: dict[str, Any] = {"args": value.args, "kwargs": value._kwargs}
        parts |= {"items": value._items, "elements": value._elements}
        record = {"class": value.name} | {key: part for key, part in parts.items() if part}
        return record if value.state is None else record | {"state": value.state}
    if isinstance(value, np.ndarray | np.generic):
        return _from_numpy(value)
    if isinstance(value, Enum):
        return {"class": _class_of(value), "args": (value.value,)}
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, PurePath | TorchConstant | np.dtype):
        return str(value)
    for kinds, nearest in _NEAREST:
        if isinstance(value, kinds):
            return nearest(value)
    if hasattr(value, "__qualname__"):  # a class or a function
        return {"class": f"{value.__module__}.{value.__qualname__}"}
    return {"class": _class_of(value), "state": getattr(value, "__dict__", None) or repr(value)}


_NEAREST: tuple[tuple[Any, Any], ...] = (
    (Mapping, dict),
    (tuple, tuple),
    (list | deque, list),
    (set | frozenset, set),
    (str, str.__str__),
    (int, int),
    (float, float),
)


def _from_numpy(value: np.ndarray | np.generic) -> object:
    native = value.dtype.newbyteorder("=") if value.dtype.byteorder == ">" else value.dtype
    if isinstance(value, np.ndarray) and dtypes.is_known(native):
        return lazy.as_lazy(np.asarray(value, native))
    # These have no Python type that holds them exactly.
    inexact = native.kind in "Mm" or native.type in (np.longdouble, np.clongdouble)
    return (value.astype(str) if inexact else value).tolist()
