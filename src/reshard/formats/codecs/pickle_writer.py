"""Writing the pickles of torch.save without torch.

Equal values give equal bytes, whichever process holds them, so that replicas compare by checksum.
"""

from __future__ import annotations

import io
import pickle
import struct
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from reshard.core import dtypes, lazy, limits, torch_bridge
from reshard.core.arrays import Array
from reshard.core.boxes import Shape, row_major
from reshard.core.errors import ReshardError, UnsupportedError
from reshard.core.lazy import LazyTensor
from reshard.core.values import Deferred, Opaque, RankValues, Size, TorchConstant, Whole

PROTOCOL_2 = pickle.PROTO + b"\2"
# Other dtypes are younger than typed storages, and lie in an untyped one.
_STORAGES = {
    "float64": "Double",
    "float32": "Float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "int8": "Char",
    "uint8": "Byte",
    "bool": "Bool",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}
LAYOUTS = (
    "strided",
    "jagged",
    "_mkldnn",
    *(f"sparse_{k}" for k in ["coo", "csr", "csc", "bsr", "bsc"]),
)


def name(module: str, qualname: str) -> bytes:
    """The opcodes for a class or function. This and the next four leave the memo alone."""
    return pickle.GLOBAL + f"{module}\n{qualname}\n".encode()


def text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<L", len(data)) + data


def integer(value: int) -> bytes:
    if 0 <= value < 256:
        return pickle.BININT1 + bytes((value,))
    if abs(value) < 1 << 31:
        return pickle.BININT + struct.pack("<l", value)
    return pickle.LONG1 + b"\x08" + struct.pack("<q", value)


def tuple_of(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def call(function: bytes, *arguments: bytes) -> bytes:
    return function + tuple_of(arguments) + pickle.REDUCE


_NO_HOOKS = call(name("collections", "OrderedDict"))


def layout(kind: str) -> bytes:
    return call(name("torch.serialization", "_get_layout"), text(f"torch.{kind}"))


def tensor(dtype: np.dtype, shape: Shape, number: int) -> bytes:
    """The opcodes for a contiguous tensor that is all of the archive's record `data/<number>`."""
    dtype_name = dtypes.name_of(dtype)
    if dtype_name in _STORAGES:
        storage, length = name("torch", f"{_STORAGES[dtype_name]}Storage"), prod(shape)
        rebuild, last = "_rebuild_tensor_v2", b""
    else:
        storage, length = name("torch.storage", "UntypedStorage"), prod(shape) * dtype.itemsize
        rebuild, last = "_rebuild_tensor_v3", name("torch", dtype_name)
    key = tuple_of([text("storage"), storage, text(str(number)), text("cpu"), integer(length)])
    view = (integer(0), tuple_of(map(integer, shape)), tuple_of(map(integer, row_major(shape))))
    function = name("torch._utils", rebuild)
    return call(function, key + pickle.BINPERSID, *view, pickle.NEWFALSE, _NO_HOOKS, last)


@dataclass(frozen=True, eq=False)
class Reference:
    """A persistent id: a pickle's name for something that lies outside it."""

    value: Any


@dataclass(frozen=True)
class Pickled:
    data: bytes
    #: The tensors that the pickle refers to, by record number.
    tensors: tuple[LazyTensor, ...]
    #: The module and name of each class and function that it names for an object.
    names: tuple[tuple[str, str], ...]


def dumps(value: object, where: str) -> Pickled:
    file = io.BytesIO()
    pickler = _Pickler(file, where)
    try:
        pickler.dump(value)
    except ReshardError:
        raise
    except Exception as error:
        raise UnsupportedError(
            f"{where} cannot be pickled ({type(error).__name__}: {error}).",
            "Save plain data in its place, or give the object state_dict and load_state_dict.",
        ) from error
    return Pickled(file.getvalue(), tuple(pickler.tensors), tuple(pickler.names))


class _Pickler(pickle._Pickler):
    # Members of the base class that its type stubs leave out.
    write: Any
    get: Any
    memo: Any

    def __init__(self, file: io.BytesIO, where: str) -> None:
        super().__init__(file, protocol=2)
        self._file, self._where = file, where
        self._equal: dict[Hashable, Any] = {}
        self.tensors: list[LazyTensor] = []
        self.names: dict[tuple[str, str], None] = {}

    def memoize(self, obj: object) -> None:
        # Whether two equal tuples are one object is an accident of the process.
        if type(obj) is not tuple:
            super().memoize(obj)  # type: ignore[misc]

    def save(self, obj: object, save_persistent_id: bool = True) -> None:
        kind = type(obj)
        if kind is str or kind is bytes:
            obj = self._equal.setdefault((kind, obj), obj)
        elif isinstance(obj, LazyTensor):
            obj = self._equal.setdefault(lazy.identity(obj), obj)
        elif kind is tuple:
            limits.check(self._where, "a pickle's size", self._file.tell(), limits.HEADER_BYTES)
        if id(obj) in self.memo:
            self.write(self.get(self.memo[id(obj)][0]))
        elif kind in _SAVERS:
            _SAVERS[kind](self, obj)
        elif isinstance(obj, Deferred):
            self.save(obj.value())
        elif torch_bridge.is_tensor(obj):
            self._save_torch_tensor(obj)
        else:
            super().save(obj, save_persistent_id)  # type: ignore[misc]

    def save_global(self, obj: object, name: str | None = None) -> None:
        super().save_global(obj, name)  # type: ignore[misc]
        module = pickle.whichmodule(obj, name := name or obj.__qualname__)  # type: ignore[attr-defined]
        self.names[module, name] = None

    def _save_bytes(self, value: bytes) -> None:
        # The base class spells b"" in a way that `weights_only=True` refuses.
        self.write(call(name("_codecs", "encode"), text(value.decode("latin1")), text("latin1")))
        self.memoize(value)

    def _save_set(self, value: set | frozenset) -> None:
        members = sorted(value, key=lambda member: dumps(member, self._where).data)
        self.save_reduce(type(value), (members,), obj=value)  # type: ignore[attr-defined]

    def _save_size(self, value: Size) -> None:
        self.write(call(name("torch", "Size"), tuple_of(map(integer, value))))

    def _save_constant(self, value: TorchConstant) -> None:
        if value.kind == "device":
            self.write(call(name("torch", "device"), text(value.name)))
        else:
            self.write(layout(value.name) if value.name in LAYOUTS else name("torch", value.name))

    def _save_lazy(self, value: LazyTensor) -> None:
        self.write(tensor(value.dtype, value.shape, len(self.tensors)))
        self.tensors.append(value)
        self.memoize(value)

    def _save_torch_tensor(self, value: Any) -> None:
        if not torch_bridge.is_plain(value):
            raise UnsupportedError(
                f"{self._where} is stored as one pickle, which cannot hold the "
                f"{type(value).__name__} ({value.layout}) inside it.",
                "Keep a distributed tensor in a dict, list, tuple or deque, or make it a plain "
                "dense tensor first.",
            )
        parameter = isinstance(value, torch_bridge.require_torch().nn.Parameter)
        if parameter:
            self.write(name("torch._utils", "_rebuild_parameter") + pickle.MARK)
        self.save(lazy.as_lazy(value))
        if parameter:
            self.save(value.requires_grad)
            self.write(_NO_HOOKS + pickle.TUPLE + pickle.REDUCE)
        self.memoize(value)

    def _save_reference(self, reference: Reference) -> None:
        self.save(reference.value)
        self.write(pickle.BINPERSID)

    def _save_record(self, record: Opaque) -> None:
        self._save_name(record._module, record.name[len(record._module) + 1 :])
        if record.args is not None:
            self.save(tuple(record.args))
            if record._kwargs:
                self.save(record._kwargs)
            built = pickle.NEWOBJ_EX if record._kwargs else pickle.NEWOBJ
            self.write(pickle.REDUCE if record._called else built)
        self.memoize(record)
        for element in record._elements:
            self.save(element)
            self.write(pickle.APPEND)
        for key, value in record._items.items():
            self.save(key)
            self.save(value)
            self.write(pickle.SETITEM)
        if record.state is not None:
            self.save(record.state)
            self.write(pickle.BUILD)

    def _save_name(self, module: str, qualname: str) -> None:
        self.names[module, qualname] = None
        outer, *inner = qualname.split(".")
        if (module + outer).isprintable():
            opcodes = name(module, outer)
        else:  # a line break would end the name, and the rest of it would be read as opcodes
            opcodes = text(module) + text(outer) + pickle.STACK_GLOBAL
        for attribute in inner:
            opcodes = call(name("__builtin__", "getattr"), opcodes, text(attribute))
        self.write(opcodes)


_SAVERS: dict[type, Any] = {
    bytes: _Pickler._save_bytes,
    set: _Pickler._save_set,
    frozenset: _Pickler._save_set,
    Size: _Pickler._save_size,
    TorchConstant: _Pickler._save_constant,
    LazyTensor: _Pickler._save_lazy,
    Array: _Pickler._save_lazy,
    lazy.Spread: _Pickler._save_lazy,
    Opaque: _Pickler._save_record,
    Reference: _Pickler._save_reference,
    Whole: lambda pickler, whole: pickler.save(whole.value),
    RankValues: lambda pickler, values: pickler.save(list(values)),
}
