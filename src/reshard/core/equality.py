"""The one test of whether two values are equal, be they stored or live."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from reshard.core import dtypes, lazy, torch_bridge
from reshard.core.boxes import Box, split
from reshard.core.lazy import LazyTensor
from reshard.core.values import Opaque

#: Whether two tensors of one shape are equal.
TensorTest = Callable[[LazyTensor, LazyTensor], bool]

# Of each tensor, how much is held at a time.
_SLAB_BYTES = 16 << 20


def same(a: object, b: object, *, exact: bool = False, tensors: TensorTest | None = None) -> bool:
    """Whether two values are equal all the way down. NaN equals NaN, and keys have no order.

    A list may equal a tuple, and a number a tensor that holds it, since writers turn one into the
    other. With `exact`, types and bits count. Tensors are read, unless `tensors` has a cheaper way.
    """
    waiting, seen = [(a, b)], {}
    while waiting:
        a, b = pair = waiting.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        seen[id(a), id(b)] = pair  # kept, so that neither id is used again
        if exact and type(a) is not type(b):
            return False
        if _is_array(a) or _is_array(b):
            if not _same_arrays(a, b, exact, tensors):
                return False
        elif (inner := _pairs(a, b)) is not None:
            waiting += inner
        elif not (a == b or (a != a and b != b)):
            return False
    return True


def all_same(values: Iterable[object], *, exact: bool = False) -> bool:
    first, *others = list(values) or [None]
    return all(same(first, other, exact=exact) for other in others)


def _pairs(a: object, b: object) -> list[tuple[Any, Any]] | None:
    """What must be equal inside two containers or objects. None for values with no inside."""
    if isinstance(a, dict) and isinstance(b, dict):
        if a.keys() == b.keys():
            return [(a[key], b[key]) for key in a]
        return [(list(a.items()), list(b.items()))]  # keys that are records hash by identity
    if isinstance(a, list | tuple | deque) and isinstance(b, list | tuple | deque):
        return list(zip(a, b)) if len(a) == len(b) else [(len(a), len(b))]
    if type(a) is not type(b):
        return None
    if isinstance(a, Opaque):
        return [(getattr(a, slot), getattr(b, slot)) for slot in Opaque.__slots__]
    return [(vars(a), vars(b))] if getattr(a, "__dict__", None) and not callable(a) else None


def _is_array(value: object) -> bool:
    return isinstance(value, LazyTensor | np.ndarray) or torch_bridge.is_tensor(value)


def _same_arrays(a: Any, b: Any, exact: bool, tensors: TensorTest | None) -> bool:
    if not all(_is_array(one) or isinstance(one, int | float | np.generic) for one in (a, b)):
        return False
    a, b = (lazy.as_lazy(v) if torch_bridge.is_tensor(v) else v for v in (a, b))
    a, b = (v if isinstance(v, LazyTensor) else np.asarray(v) for v in (a, b))
    if a.shape != b.shape or (exact and a.dtype != b.dtype):
        return False
    if tensors and isinstance(a, LazyTensor):
        return tensors(a, b)
    for box in split(Box.whole(a.shape), _SLAB_BYTES // max(a.dtype.itemsize, 1)):
        x, y = (v[box.slices()] for v in (a, b))
        x, y = (v.numpy() if isinstance(v, LazyTensor) else v for v in (x, y))
        if x.dtype.hasobject or y.dtype.hasobject:
            equal = same(x.tolist(), y.tolist(), exact=exact)
        elif x.dtype == y.dtype and x.tobytes() == y.tobytes():
            equal = True
        else:
            equal = not exact and np.array_equal(x, y, equal_nan=_are_floats(x, y))
        if not equal:
            return False
    return True


def _are_floats(*arrays: np.ndarray) -> bool:
    return all(dtypes.is_float(array.dtype) for array in arrays)
