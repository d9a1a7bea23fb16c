"""Trees: nested dicts, lists and tuples whose leaves are tensors and other values."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, TypeAlias

from reshard.core import limits
from reshard.core.lazy import LazyTensor
from reshard.core.values import Deferred, RankValues

#: A container or a leaf. A file can hold anything, so code asks `is_container` or `isinstance`.
Node: TypeAlias = Any
Path = tuple[Any, ...]

_SEQUENCES = (list, tuple, deque, RankValues)
_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})


def dotted(path: Iterable[object]) -> str:
    return ".".join(map(str, path))


def is_container(node: object) -> bool:
    return isinstance(node, dict) or type(node) in _SEQUENCES


def is_flat(node: Node) -> bool:
    """Whether a container holds only numbers and text, so that a walk need not look inside.

    No Python code runs for each item, which counts where a sampler keeps a million of them.
    """
    if isinstance(node, dict):
        return _SCALARS.issuperset(map(type, chain(node.values(), node)))
    return type(node) in (list, tuple, deque) and _SCALARS.issuperset(map(type, node))


def children(node: Node) -> Iterable[tuple[Any, Any]]:
    """A container's keys and values; nothing for a leaf."""
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if type(node) in _SEQUENCES else ()


def branches(node: Node) -> Iterable[tuple[Any, Any]]:
    """`children`, for a walk that looks for more than numbers and text."""
    return () if is_flat(node) else children(node)


def as_dict(node: object) -> dict:
    """A file may hold a list, or one value, in the place of a dict."""
    if isinstance(node, dict):
        return node
    return dict(children(node)) if is_container(node) else {"value": node}


def leaves(node: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if not is_container(node):
        yield path, node
    for key, child in children(node):
        if is_container(child):
            yield from leaves(child, (*path, key))
        else:
            yield (*path, key), child


def tensors(node: object, path: Path = ()) -> Iterator[tuple[Path, LazyTensor]]:
    return ((at, leaf) for at, leaf in leaves(node, path) if isinstance(leaf, LazyTensor))


def rebuilt(node: Node, pairs: Iterable[tuple[Any, Any]]) -> Node:
    """A container of the same kind as `node` that holds `pairs`."""
    if type(node) is dict:
        return dict(pairs)
    if isinstance(node, dict):
        fresh = copy.copy(node)  # keeps a default factory, and a state dict's `_metadata`
        fresh.clear()
        for key, value in pairs:
            fresh[key] = value
        return fresh
    values = [value for _, value in pairs]
    return deque(values, node.maxlen) if type(node) is deque else type(node)(values)


def map_leaves(node: object, function: Callable[[Any], Any]) -> Node:
    """A copy of the containers, with `function` applied to each leaf."""
    if not is_container(node):
        return function(node)
    return rebuilt(node, [(key, map_leaves(child, function)) for key, child in children(node)])


def map_named(node: object, function: Callable[[Any, str], Any], name: str | None = None) -> Node:
    """As `map_leaves`, with each leaf's dotted path. Containers of numbers and text are kept."""
    if not is_container(node):
        return function(node, name or "")
    prefix = "" if name is None else f"{name}."
    pairs = [(k, map_named(v, function, f"{prefix}{k!s}")) for k, v in branches(node)]
    return rebuilt(node, pairs) if pairs else node


def map_at(root: Node, paths: Collection[Path], function: Callable[[Path, Node], Node]) -> Node:
    """The tree with `function` applied at `paths`. Only containers on the way are copied."""
    above = {path[:depth] for path in paths for depth in range(len(path))}

    def visit(node: Node, path: Path) -> Node:
        if path in paths:
            return function(path, node)
        if path not in above or not is_container(node):
            return node
        return rebuilt(node, [(k, visit(v, (*path, k))) for k, v in children(node)])

    return visit(root, ())


def fetched(node: object) -> Node:
    """A copy of the tree with its deferred values read. Tensors stay lazy."""
    return map_leaves(node, lambda v: fetched(v.value()) if isinstance(v, Deferred) else v)


def get(node: Node, path: Path) -> Node:
    for key in path:
        node = (node.value() if isinstance(node, Deferred) else node)[key]
    return node


def replaced(node: object, path: Path, value: object) -> Node:
    """A tree with `value` at `path`. Only the containers on the way there are copied."""
    if not path:
        return value
    pairs = dict(children(node))
    pairs[path[0]] = replaced(pairs.get(path[0], {}), path[1:], value)
    return rebuilt(node, pairs.items())


def nest(items: Iterable[tuple[Path, Any]]) -> dict:
    """Nested dicts from paths."""
    root: dict = {}
    for path, value in items:
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = value
    return root


def plain(node: object) -> Node:
    """A tree given by a user, with any kind of `Mapping` in it turned into a dict."""
    if isinstance(node, Mapping) and not isinstance(node, dict):
        node = dict(node)
    if not is_container(node):
        return node
    return rebuilt(node, [(key, plain(child)) for key, child in children(node)])


def check_size(root: object, where: object) -> None:
    """Refuse a tree that is too deep, that holds itself, or that is huge through sharing."""
    seen: dict[int, tuple[int, int, int]] = {}

    def measure(node: Node, depth: int) -> tuple[int, int, int]:
        limits.check(where, "the nesting of containers", depth, limits.NESTING)
        if id(node) not in seen:
            values, found, height = 1, 0, 1
            if is_flat(node):
                values += len(node)
            for _, child in branches(node):
                if is_container(child):
                    more, more_found, below = measure(child, depth + 1)
                    values, found = values + more, found + more_found
                    height = max(height, below + 1)
                else:
                    values, found = values + 1, found + isinstance(child, LazyTensor)
            seen[id(node)] = values, found, height
        return seen[id(node)]

    values, found, height = measure(root, 1)
    limits.check(where, "the nesting of containers", height, limits.NESTING)
    limits.check(where, "the number of tensors", found, limits.TENSORS)
    limits.check(where, "the number of values", values, limits.VALUES)
