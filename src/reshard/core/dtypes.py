"""Element types. Inside reshard a dtype is a numpy dtype; its name is the one torch uses."""

from __future__ import annotations

from functools import cache

import ml_dtypes
import numpy as np

from reshard.core.errors import MismatchError, UnsupportedError

_FLOAT8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_FLOATS = {name: np.dtype(name) for name in ("float64", "float32", "float16")} | {
    name: np.dtype(getattr(ml_dtypes, name))
    for name in ("bfloat16", *(f"float8_{kind}" for kind in _FLOAT8))
}
_EXACT = ["bool", "complex64", "complex128"]
_EXACT += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# numpy has no such types, so they are carried as bits and never cast.
_PACKED = {"complex32": "<u4", "float4_e2m1fn_x2": "u1"}

BY_NAME: dict[str, np.dtype] = (
    _FLOATS
    | {name: np.dtype(name) for name in _EXACT}
    | {name: np.dtype([(name, bits)]) for name, bits in _PACKED.items()}
)
_NAMES = {dtype: name for name, dtype in BY_NAME.items()}
_FLOAT_TYPES = frozenset(_FLOATS.values())
_ALIASES = {
    "fp64": "float64",
    "double": "float64",
    "fp32": "float32",
    "float": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
}
UINT8 = BY_NAME["uint8"]


def name_of(dtype: np.dtype) -> str:
    return _NAMES[dtype]


def parse(spec: object) -> np.dtype:
    """The dtype that a name ("bf16", "torch.float32") or a torch or numpy dtype stands for."""
    if isinstance(spec, np.dtype) and spec in _NAMES:
        return spec
    name = str(np.dtype(spec) if isinstance(spec, type) else spec).removeprefix("torch.")
    try:
        return BY_NAME[_ALIASES.get(name, name)]
    except KeyError:
        raise UnsupportedError(
            f"{spec} is not a dtype that reshard handles.", f"Use one of {', '.join(BY_NAME)}."
        ) from None


def is_known(dtype: np.dtype) -> bool:
    return dtype in _NAMES


def is_castable(dtype: np.dtype) -> bool:
    """Complex and packed types are only copied."""
    return not (dtype.names or dtype.kind == "c")


def is_float(dtype: np.dtype) -> bool:
    return dtype in _FLOAT_TYPES


def is_float8(dtype: np.dtype) -> bool:
    return dtype.itemsize == 1 and is_float(dtype)


@cache
def narrows(source: np.dtype, target: np.dtype) -> bool:
    """Whether a cast between two float types can change a value."""
    a, b = ml_dtypes.finfo(source), ml_dtypes.finfo(target)
    return b.nmant < a.nmant or float(b.max) < float(a.max) or b.minexp > a.minexp


@cache
def can_underflow(source: np.dtype, target: np.dtype) -> bool:
    """Whether a cast can turn a normal number into zero, as to float16 and not to bfloat16."""
    are_floats = is_float(source) and is_float(target)
    return are_floats and ml_dtypes.finfo(target).minexp > ml_dtypes.finfo(source).minexp


def as_bits(array: np.ndarray) -> np.ndarray:
    """A view whose elements copy and compare as bit patterns, NaNs included."""
    size = array.dtype.itemsize
    return array.view(f"u{size}" if size <= 8 else f"V{size}")


def as_bytes(array: np.ndarray) -> memoryview:
    """The memory of a C-contiguous array."""
    return array.ravel().view(UINT8).data


def _is_in_range(array: np.ndarray, dtype: np.dtype) -> bool:
    """Several times as fast as asking whether each small float is finite. NaN is in no range."""
    limits = ml_dtypes.finfo(dtype)
    return not array.size or float(limits.min) <= array.min() <= array.max() <= float(limits.max)


def cast(array: np.ndarray, dtype: np.dtype, label: str) -> np.ndarray:
    """Round floats as torch does, refusing overflow. Other casts must keep every value."""
    if array.dtype == dtype:
        return array
    floats = is_float(array.dtype) and is_float(dtype)
    with np.errstate(all="ignore"):
        # torch 2.13 reaches the small floats through float32, which can round twice.
        indirect = floats and dtype.itemsize < 4
        near = array.astype(np.float32, copy=False) if indirect else array
        result = near.astype(dtype)
        if not floats:
            lost = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
        elif not narrows(array.dtype, dtype) or _is_in_range(near, dtype):
            return result
        else:
            lost = (np.isfinite(array) & ~np.isfinite(result)) | (
                np.isinf(array) & np.isnan(result)
            )
    if lost.any():
        fault = "overflows" if floats else "cannot be held exactly by"
        raise MismatchError(
            f"the value {array[lost].flat[0]} {fault} {name_of(dtype)}.",
            f"Keep this tensor in {name_of(array.dtype)}, or use a dtype with a wider range.",
            label,
        )
    return result
