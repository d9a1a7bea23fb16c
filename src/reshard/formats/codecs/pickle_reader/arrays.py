"""Builders for numpy's arrays, scalars and dtypes.

numpy's own `__setstate__` methods trust what they are given, so none of them is called.
"""

from __future__ import annotations

import re
from math import prod
from typing import Any

import numpy as np

from reshard.core import dtypes
from reshard.core.lazy import checked_shape
from reshard.core.values import Opaque
from reshard.formats.codecs.pickle_reader.objects import Builder, Objects
from reshard.formats.codecs.pickle_reader.plain import raw_bytes

_TYPE_CODE = re.compile(r"[biufcSUVMmO][0-9]{1,8}")
_SCALARS = (str, bytes, int, float, bool, complex, type(None))


def _dtype(_: Objects, args: tuple, version: object, order: object, *layout: Any) -> Any:
    code = args[0]
    if type(code) is Opaque and code._module == "ml_dtypes":
        return dtypes.BY_NAME.get(code.name.removeprefix("ml_dtypes."), NotImplemented)
    simple = type(code) is str and _TYPE_CODE.fullmatch(code) and order in ("<", ">", "|", "=")
    if not simple or any(part is not None for part in layout[:3]):  # sub-arrays and fields
        return NotImplemented
    if code[0] in "Mm":
        unit, step = layout[6][1][:2]
        code += "" if unit == b"generic" else f"[{step:d}{raw_bytes(unit).decode()}]"
    return np.dtype(object if code[0] == "O" else order + code)


def _array(
    objects: Objects,
    args: tuple,
    version: object,
    shape: Any,
    dtype: Any,
    fortran: object,
    data: Any,
) -> object:
    if args[0].name != "numpy.ndarray":
        return NotImplemented
    if type(data) is not list:
        return _from_buffer(objects, data, dtype, shape, "F" if fortran else "C")
    if not isinstance(dtype, np.dtype) or dtype.kind != "O":
        return NotImplemented
    if not all(type(item) in _SCALARS for item in data):
        return NotImplemented
    return np.array(data, object).reshape(checked_shape(shape, dtype, objects.where))


def _from_buffer(
    objects: Objects, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None
) -> Any:
    if not isinstance(dtype, np.dtype) or dtype.hasobject or not dtype.itemsize:
        return NotImplemented
    shape, data = checked_shape(shape, dtype, objects.where), raw_bytes(data)
    if type(data) not in (bytes, bytearray) or len(data) != prod(shape) * dtype.itemsize:
        raise ValueError("a numpy array's bytes do not match its shape")
    flat = np.frombuffer(data, dtype).astype(dtype if dtype.isnative else dtype.newbyteorder())
    if dtype.kind == "U" and flat.view(np.uint32).max(initial=0) > 0x10FFFF:
        raise ValueError("a numpy string is not text")
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _scalar(objects: Objects, dtype: object, data: object) -> Any:
    if isinstance(dtype, np.dtype) and dtype.kind in "SU" and not dtype.itemsize:
        return dtype.type()
    array = _from_buffer(objects, data, dtype, (), "C")
    return array if array is NotImplemented else array[()]


_PACKAGES = ("numpy.core", "numpy._core")
BUILDERS: dict[str, Builder] = {
    **{f"{package}.multiarray.scalar": _scalar for package in _PACKAGES},
    **{f"{package}.numeric._frombuffer": _from_buffer for package in _PACKAGES},
}
FINISHERS: dict[str, Builder] = {
    "numpy.dtype": _dtype,
    **{f"{package}.multiarray._reconstruct": _array for package in _PACKAGES},
}
