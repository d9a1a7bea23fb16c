"""Storages, and the pickled calls that make tensors out of them."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from reshard.core import dtypes, lazy
from reshard.core.boxes import Shape
from reshard.core.errors import UnsupportedError, damaged
from reshard.core.lazy import LazyTensor
from reshard.core.values import TorchConstant, class_name
from reshard.formats.codecs import subclass_records
from reshard.formats.codecs.pickle_reader.objects import Builder, Objects
from reshard.formats.codecs.pickle_writer import STORAGES
from reshard.storage.engine import FileBlock, Stored
from reshard.storage.places import Source
from reshard.storage.records import Record

_STORAGE_DTYPES = {
    f"{kind}Storage": dtypes.BY_NAME[name]
    for kind, name in {
        **{kind: name for name, kind in STORAGES.items()},
        "Untyped": "uint8",
        "_Untyped": "uint8",
        # The integers of quantized tensors, which themselves stay records.
        "QInt8": "int8",
        "QInt32": "int32",
        "QUInt8": "uint8",
        "QUInt4x2": "uint8",
        "QUInt2x4": "uint8",
    }.items()
}
_PLAIN_CLASSES = ("torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer")


class Storage:
    """One run of bytes that tensors are views of. `find` is called when it is first read."""

    def __init__(self, source: Source, nbytes: int, find: Callable[[], Record]) -> None:
        self.source, self.nbytes = source, nbytes
        self._find = find
        self._found: dict[None, Record] = {}
        self._views: dict[tuple, _View] = {}

    def record(self) -> Record:
        # All views must get the same object, on any thread, for its checksum to add up.
        return self._found.get(None) or self._found.setdefault(None, self._find())

    def view(self, dtype: np.dtype, offset: Any, sizes: Any, strides: Any) -> LazyTensor:
        """A tensor in this storage. Equal views share their block, which is what makes a tie."""
        shape = lazy.checked_shape(sizes, dtype, self.source)
        if not all(shape):
            return LazyTensor(shape, dtype, ())
        if len(strides) != len(shape) or not _are_counts((offset, *strides)):
            raise damaged(self.source, "a tensor's strides do not suit its shape")
        steps, span = _in_bytes(shape, tuple(strides), dtype.itemsize)
        start = offset * dtype.itemsize
        if start + span > self.nbytes:
            raise damaged(
                self.source,
                f"a tensor of shape {shape} reaches outside its storage of {self.nbytes:,} bytes",
            )
        block = self._views.setdefault((dtype, start, steps), _View(dtype, self, start, steps))
        return lazy.over(block, shape)


def _are_counts(values: tuple) -> bool:
    return {int}.issuperset(map(type, values)) and min(values) >= 0


@lru_cache(maxsize=1024)
def _in_bytes(shape: Shape, strides: Shape, itemsize: int) -> tuple[Shape, int]:
    """A view's strides, and the bytes from its first element to the end of its last."""
    steps = tuple(stride * itemsize if size > 1 else 0 for size, stride in zip(shape, strides))
    return steps, sum((size - 1) * step for size, step in zip(shape, steps)) + itemsize


class _View(FileBlock):
    __slots__ = ("_offset", "_strides", "storage")

    def __init__(self, dtype: np.dtype, storage: Storage, offset: int, strides: Shape) -> None:
        super().__init__(dtype, storage.source)
        self.storage, self._offset, self._strides = storage, offset, strides

    def _find(self, label: str) -> Stored:
        return Stored(self.storage.record(), self._offset, self._strides)


def storage_dtype(cls: object) -> np.dtype:
    return _STORAGE_DTYPES[class_name(cls) or ""]


def dtype_of(constant: Any, where: object) -> np.dtype:
    """The dtype that a pickled `torch.dtype` stands for."""
    if isinstance(constant, TorchConstant) and constant.name in dtypes.BY_NAME:
        return dtypes.BY_NAME[constant.name]
    raise UnsupportedError(
        f"it holds a tensor of {constant.name}, which is not a dtype that reshard handles.",
        "View that tensor as torch.uint8 before saving it.",
        where,
    )


def in_storage(
    where: object, flat: LazyTensor, dtype: np.dtype, offset: object, sizes: Any, strides: object
) -> LazyTensor:
    """While a pickle is read, a storage is the flat tensor of all its elements."""
    for piece in lazy.pieces_of(flat):
        block: Any = piece.block
        # Up to torch 0.3, a storage could be a part of another.
        return block.storage.view(dtype, block._offset // dtype.itemsize + offset, sizes, strides)
    shape = lazy.checked_shape(sizes, dtype, where)
    return LazyTensor(shape, dtype, ())  # a freed storage keeps its tensor's shape


def _tensor(
    objects: Objects, flat: object, offset: object, sizes: object, strides: object, *rest: object
) -> object:
    if type(flat) is not LazyTensor or _has_flags(rest[2:]):
        return NotImplemented
    return in_storage(objects.where, flat, flat.dtype, offset, sizes, strides)


def _tensor_v3(
    objects: Objects, flat: object, offset: object, sizes: object, strides: object, *rest: Any
) -> object:
    if type(flat) is not LazyTensor or _has_flags(rest[3:]) or rest[2].name not in dtypes.BY_NAME:
        return NotImplemented
    return in_storage(objects.where, flat, dtypes.BY_NAME[rest[2].name], offset, sizes, strides)


def _has_flags(metadata: tuple) -> bool:
    """A tensor marked as conjugated or negated does not have the values that are stored."""
    return any(flags and any(flags.values()) for flags in metadata)


def _meta_tensor(objects: Objects, dtype: Any, sizes: Any, *_: Any) -> LazyTensor:
    dtype = dtype_of(dtype, objects.where)
    return LazyTensor(lazy.checked_shape(sizes, dtype, objects.where), dtype, ())


def _device_tensor(objects: Objects, data: object, dtype: object, *_: object) -> object:
    """XLA and some other devices pickle a CPU copy, which may have a wider dtype."""
    if not isinstance(data, LazyTensor | np.ndarray):
        return NotImplemented
    return lazy.as_lazy(data).astype(dtype_of(dtype, objects.where))


def _parameter(_: Objects, data: object = NotImplemented, *rest: object) -> object:
    return data


def _with_state(objects: Objects, args: tuple, *state: object) -> object:
    """Up to torch 0.3 a class was called on nothing, and then given a view or a variable's data."""
    if len(state) == 4:
        return _tensor(objects, *state)
    return state[0] if len(state) == 5 and type(state[0]) is LazyTensor else NotImplemented


def _typed(objects: Objects, function: object, cls: Any, args: object, state: object) -> Any:
    """A tensor with attributes, or of a subclass."""
    made = objects.call(function, args)
    if class_name(made) == "_rebuild_wrapper_subclass":
        made = objects.call(cls, args, False)
        made.state = state
        tensor = subclass_records.as_tensor(made, objects.where)
        return made if tensor is None else tensor
    # What a subclass's stored values mean is up to its code, so those stay records.
    return made if cls.name in _PLAIN_CLASSES else NotImplemented


BUILDERS: dict[str, Builder] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta_tensor,
    "torch._utils._rebuild_xla_tensor": _device_tensor,
    "torch._utils._rebuild_device_tensor_from_numpy": _device_tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _device_tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_v2": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch.nn.parameter.Parameter": _parameter,
    "torch._tensor._rebuild_from_type": _typed,
    "torch._tensor._rebuild_from_type_v2": _typed,
    "torch.tensor._rebuild_from_type": _typed,
}
_OLD_CLASSES = [
    f"{home}.{kind.removesuffix('Storage')}Tensor"
    for home in ("torch", "torch.cuda")
    for kind in _STORAGE_DTYPES
]
FINISHERS: dict[str, Builder] = dict.fromkeys(
    [*_OLD_CLASSES, *_PLAIN_CLASSES, "torch.autograd.variable.Variable"], _with_state
)
