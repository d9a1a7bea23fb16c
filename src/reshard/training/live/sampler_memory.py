"""What a sampler carries from one pass to the next: generators, counters and lists of indices."""

from __future__ import annotations

import copy
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Sampler

from reshard.core import tree
from reshard.training.live import generators, objects

#: By the dotted name of an attribute.
Values = dict[str, Any]
_CONTAINERS = (list, dict, defaultdict, OrderedDict)
# How far samplers lie within samplers, and buckets within lists.
_DEPTH = 3
# What is larger is taken for the data, which is not to be copied.
_MOST_BUCKETS, _MOST_INDICES = 10_000, 1 << 25


def _attributes(
    sampler: object, prefix: str = "", depth: int = _DEPTH
) -> Iterator[tuple[str, object, str, Any]]:
    """The name, holder, key and value of each, in the samplers within it too."""
    own = vars(sampler) if isinstance(sampler, IterableDataset) else objects.attributes(sampler)
    defaults: Values = {key: one for key, one in vars(type(sampler)).items() if type(one) is int}
    for key, value in (defaults | own).items():
        yield prefix + key, sampler, key, value
        is_list = type(value) in (list, tuple) and value and _is_sampler(value[0])
        inner = {f"{key}.{n}": one for n, one in enumerate(value)} if is_list else {key: value}
        for path, one in inner.items() if depth else ():
            if _is_sampler(one) or key.endswith("sampler"):
                yield from _attributes(one, f"{prefix}{path}.", depth - 1)


def _is_sampler(value: object) -> bool:
    return isinstance(value, Sampler | IterableDataset)


def generators_of(sampler: object) -> Values:
    return {name: one for name, _, _, one in _attributes(sampler) if generators.is_generator(one)}


def numbers_of(sampler: object) -> Values:
    """Copies of its integers and of its indices, which it may shuffle in place."""
    found = (one for one in _attributes(sampler) if one[2] not in ("data_source", "dataset"))
    return {name: _copied(one) for name, _, _, one in found if _is_numbers(one)}


def put(sampler: object, numbers: Mapping[str, Any]) -> None:
    """Equal ones stay, since a pass that is under way may hold them."""
    for name, holder, key, now in list(_attributes(sampler)):
        if name in numbers and not are_equal(now, numbers[name]):
            new = _copied(numbers[name])
            if isinstance(now, dict) and isinstance(new, dict):  # it keeps its class
                now.clear()
                now.update(new)
            else:
                object.__setattr__(holder, key, new)


def _is_numbers(value: Any, depth: int = _DEPTH) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.kind in "iu" and value.ndim == 1 and len(value) <= _MOST_INDICES
    if _is_nested(value):
        inner = (_is_numbers(one, depth - 1) for _, one in tree.children(value))
        return depth > 0 and len(value) <= _MOST_BUCKETS and all(inner)
    if type(value) is list:
        return len(value) <= _MOST_INDICES and set(map(type, value)) <= {int, np.int64, np.int32}
    return type(value) is int


def _is_nested(value: Any) -> bool:
    if type(value) is list:
        return bool(value) and not isinstance(value[0], int | np.integer)
    return type(value) in _CONTAINERS


def _mapped(value: Any, function: Any) -> Any:
    if isinstance(value, dict):
        return {key: function(one) for key, one in value.items()}
    return list(map(function, value))


def _copied(value: Any) -> Any:
    if _is_nested(value):
        return _mapped(value, _copied)
    return copy.copy(value) if type(value) in (list, np.ndarray) else value


def are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    if not (_is_nested(a) and _is_nested(b)):
        return a is b or bool(a == b)
    pairs = zip(tree.children(a), tree.children(b))
    return len(a) == len(b) and all(k == j and are_equal(x, y) for (k, x), (j, y) in pairs)


def packed(value: Any) -> Any:
    """A long list is saved far faster as bytes. In a tuple, an array is no weight."""
    if _is_nested(value):
        return _mapped(value, packed)
    if type(value) is list:
        return array("q", value).tobytes()
    return (value,) if type(value) is np.ndarray else value


def unpacked(value: Any) -> Any:
    if type(value) is bytes:
        return array("q", value).tolist()
    if type(value) is tuple:
        return value[0]
    return _mapped(value, unpacked) if type(value) in _CONTAINERS else value
