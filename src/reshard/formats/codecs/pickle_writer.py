"""Writing the pickles of torch.save without torch.

Equal values give equal bytes, whichever process holds them, so that replicas compare by checksum.
"""

from __future__ import annotations

import io
import pickle
import struct
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from reshard.core import dtypes, lazy, limits, torch_bridge, values
from reshard.core.arrays import Array
from reshard.core.boxes import Shape, row_major
from reshard.core.errors import ReshardError, UnsupportedError
from reshard.core.lazy import LazyTensor
from reshard.core.subclasses import packed, recutting
from reshard.core.values import LAYOUTS, Deferred, Opaque, RankValues, Size, TorchConstant, Whole
from reshard.formats.codecs import subclass_records

if TYPE_CHECKING:
    import torch

PROTOCOL_2 = pickle.PROTO + b"\2"
# Other dtypes are younger than typed storages, and lie in an untyped one.
STORAGES = {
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
_QUANTIZED_STORAGES = {"int8": "QInt8", "uint8": "QUInt8", "int32": "QInt32"}
#: The module under which an original names reshard's own kinds of value. Nothing imports it.
OWN = "reshard.original"
QUANTIZED = "torch._utils._rebuild_qtensor"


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


def _storage(cls: bytes, number: int, length: int) -> bytes:
    key = tuple_of([text("storage"), cls, text(str(number)), text("cpu"), integer(length)])
    return key + pickle.BINPERSID


def tensor(
    dtype: np.dtype,
    shape: Shape,
    number: int,
    strides: Shape | None = None,
    requires_grad: bool = False,
) -> bytes:
    """The opcodes for a dense tensor that is all of the archive's record `data/<number>`."""
    dtype_name = dtypes.name_of(dtype)
    if dtype_name in STORAGES:
        cls, length = name("torch", f"{STORAGES[dtype_name]}Storage"), prod(shape)
        rebuild, last = "_rebuild_tensor_v2", b""
    else:
        cls, length = name("torch.storage", "UntypedStorage"), prod(shape) * dtype.itemsize
        rebuild, last = "_rebuild_tensor_v3", name("torch", dtype_name)
    strides = row_major(shape) if strides is None else strides
    view = (integer(0), tuple_of(map(integer, shape)), tuple_of(map(integer, strides)))
    function = name("torch._utils", rebuild)
    flag = pickle.NEWTRUE if requires_grad else pickle.NEWFALSE
    return call(function, _storage(cls, number, length), *view, flag, _NO_HOOKS, last)


def is_quantized(record: Opaque) -> bool:
    """Whether this is a quantized tensor with one element for each of its storage's."""
    if record.name != QUANTIZED or len(args := record.args or ()) < 4:
        return False
    flat, _, sizes, *_ = args
    is_flat = isinstance(flat, LazyTensor) and dtypes.name_of(flat.dtype) in _QUANTIZED_STORAGES
    is_shape = isinstance(sizes, tuple) and all(type(size) is int for size in sizes)
    return is_flat and is_shape and prod(sizes) <= prod(flat.shape)


@dataclass(frozen=True)
class _QuantizedStorage:
    flat: LazyTensor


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
    #: How deep its objects lie inside one another.
    depth: int
    #: Where `data` has plain stand-ins: a pickle of what they stand for, over the same tensors.
    original: bytes = b""


def dumps(value: object, where: str) -> Pickled:
    return _Pickler(where).pickled(value)


def with_original(
    plain: Pickled, original: object, arrays: Mapping[int, LazyTensor], where: str
) -> Pickled:
    """`arrays` has the tensor in `plain` for each numpy array of `original`, by the array's id."""
    second = _OriginalPickler(where, plain.tensors, arrays).pickled(original)
    depth = max(plain.depth, second.depth)
    return replace(plain, tensors=second.tensors, depth=depth, original=second.data)


class _Pickler(pickle._Pickler):
    # Members of the base class that its type stubs leave out.
    write: Any
    get: Any
    memo: Any

    def __init__(self, where: str) -> None:
        self._file, self._where = io.BytesIO(), where
        super().__init__(self._file, protocol=2)
        self._equal: dict[Hashable, Any] = {}
        self._depth = self._deepest = 0
        self.tensors: list[LazyTensor] = []
        self._numbers: dict[Hashable, int] = {}
        self.names: dict[tuple[str, str], None] = {}

    def pickled(self, value: object) -> Pickled:
        try:
            self.dump(value)
        except ReshardError:
            raise
        except Exception as error:
            raise UnsupportedError(
                f"{self._where} cannot be pickled ({type(error).__name__}: {error}).",
                "Save plain data in its place, or give the object state_dict and load_state_dict.",
            ) from error
        return Pickled(self._file.getvalue(), tuple(self.tensors), tuple(self.names), self._deepest)

    def _number(self, tensor: LazyTensor) -> int:
        """Of the record that holds a tensor."""
        number = self._numbers.setdefault(lazy.identity(tensor), len(self.tensors))
        if number == len(self.tensors):
            self.tensors.append(tensor)
        return number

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
        self._depth += 1
        if self._depth > self._deepest:
            self._deepest = self._depth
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
        self._depth -= 1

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
        if packed.shown_in(value):
            names = dict(self.names)  # a load needs none of its classes in `allow=`
            self.save(subclass_records.as_record(recutting.joined(value, self._where)))
            self.names = names
        else:
            self.write(tensor(value.dtype, value.shape, self._number(value)))
        self.memoize(value)

    def _save_quantized_storage(self, storage: _QuantizedStorage) -> None:
        flat = storage.flat
        cls = name("torch", f"{_QUANTIZED_STORAGES[dtypes.name_of(flat.dtype)]}Storage")
        self.write(_storage(cls, self._number(flat), prod(flat.shape)))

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
        is_trained = value.requires_grad and not parameter
        if value.is_contiguous() and not is_trained:
            self.save(lazy.as_lazy(value))
        else:
            self._save_permuted(value, is_trained)
        if parameter:
            self.save(value.requires_grad)
            self.write(_NO_HOOKS + pickle.TUPLE + pickle.REDUCE)
        self.memoize(value)

    def _save_permuted(self, value: torch.Tensor, requires_grad: bool) -> None:
        """In the order that it has in memory, on which the rounding of a product depends."""
        order = sorted(range(value.ndim), key=lambda dim: -value.stride()[dim])
        stored = lazy.as_lazy(value.detach().permute(order))
        strides = tuple(row_major(stored.shape)[order.index(dim)] for dim in range(value.ndim))
        shape, number = tuple(value.shape), len(self.tensors)
        self.write(tensor(stored.dtype, shape, number, strides, requires_grad))
        self.tensors.append(stored)

    def _save_reference(self, reference: Reference) -> None:
        self.save(reference.value)
        self.write(pickle.BINPERSID)

    def _save_record(self, record: Opaque) -> None:
        self._save_name(record._module, values.qualname(record))
        if record.args is not None:
            args = tuple(record.args)
            self.save((_QuantizedStorage(args[0]), *args[1:]) if is_quantized(record) else args)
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


class _OriginalPickler(_Pickler):
    """For reshard's own reader, which is told the types that another pickle has no name for."""

    def __init__(
        self, where: str, tensors: Iterable[LazyTensor], arrays: Mapping[int, LazyTensor]
    ) -> None:
        super().__init__(where)
        self._arrays = arrays
        for one in tensors:
            self._number(one)

    def save(self, obj: object, save_persistent_id: bool = True) -> None:
        if id(obj) in self.memo:
            return super().save(obj)
        argument: object
        if type(obj) is RankValues:
            function, argument = "rank_values", list(obj)
        elif type(obj) is Array:
            function, argument = "array", obj
        elif id(obj) in self._arrays:
            function, argument = "ndarray", self._arrays[id(obj)]
        else:
            return super().save(obj, save_persistent_id)
        self.write(name(OWN, function))
        if isinstance(argument, LazyTensor):
            self.write(tensor(argument.dtype, argument.shape, self._number(argument)))
        else:
            self.save(argument)
        self.write(pickle.TUPLE1 + pickle.REDUCE)
        return self.memoize(obj)


_SAVERS: dict[type, Any] = {
    _QuantizedStorage: _Pickler._save_quantized_storage,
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
    RankValues: lambda pickler, by_rank: pickler.save(list(by_rank)),
}
