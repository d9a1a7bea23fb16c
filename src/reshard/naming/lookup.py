"""Finding an entry in a stored tree by its key, or by a dotted path."""

from __future__ import annotations

from typing import Any, NamedTuple

from reshard.core import tree
from reshard.core.errors import listing
from reshard.core.tree import Path
from reshard.core.values import Deferred, RankValues
from reshard.naming import evidence, names


class Found(NamedTuple):
    label: str  # the dotted path
    node: tree.Node
    #: The leading segments that were taken off the node's keys, where those are flat and dotted.
    prefix: str = ""
    #: From `by_dotted`: the keys that lead to the node, and what its keys were with the prefix on.
    path: Path = ()
    stored_keys: dict[str, Any] | None = None


def by_key(root: object, path: Path) -> Found | None:
    """The node under the very same keys, or else under the same dotted path."""
    node = root
    for key in path:
        if not (isinstance(node, dict) and key in node):
            return by_dotted(root, tree.dotted(path))
        node = read(node[key])
    return Found(tree.dotted(path), node)


def by_dotted(root: object, dotted: str) -> Found | None:
    found = _descend(read(root), dotted)
    return found and found._replace(label=dotted)


def _descend(node: tree.Node, rest: str) -> Found | None:
    if not rest:
        return Found("", node)
    if isinstance(node, RankValues) and not rest.partition(".")[0].isdigit():
        each = [_descend(read(item), rest) for item in node]
        return Found("", RankValues(f.node for f in each if f)) if all(each) else None
    keys = {str(key): key for key, _ in tree.children(node)}
    for text in sorted((text for text in keys if f"{rest}.".startswith(f"{text}.")), key=len)[::-1]:
        if found := _descend(read(node[keys[text]]), rest[len(text) + 1 :]):
            return found._replace(path=(keys[text], *found.path))
    for spelling in (str, names.plain):
        spelt = [(spelling(text), key) for text, key in keys.items()]
        inside = [(text[len(rest) + 1 :], k) for text, k in spelt if text.startswith(f"{rest}.")]
        if inside and len(stored := dict(inside)) == len(inside):
            said = evidence.of(node).renamed({str(key): name for name, key in inside})
            return Found("", said.on({name: node[key] for name, key in inside}), rest, (), stored)
    return None


def read(node: object) -> tree.Node:
    while isinstance(node, Deferred):
        node = node.value()
    return node


def first_rank(value: object) -> object:
    """Of a value that differs by rank, the first rank's. It shows the kind and the shape of all."""
    return value[0] if isinstance(value, RankValues) and value else value


def contents(root: object) -> str:
    """A sentence that says what a tree has at its top, for an error."""
    heads = dict.fromkeys(str(key).partition(".")[0] for key, _ in tree.children(root))
    return f"The checkpoint has {listing(heads)}." if heads else "The checkpoint is empty."


def places_of(root: object, key: object) -> list[str]:
    """A few dotted paths that end in `key`, the shortest first, to suggest for `at=`."""
    paths = (path[: path.index(key) + 1] for path, _ in tree.leaves(root) if key in path)
    outside = (path for path in paths if "state" not in path[-3:-2])  # no optimizer's counters
    return list(dict.fromkeys(map(tree.dotted, sorted(outside, key=len))))[:5]
