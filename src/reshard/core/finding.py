"""Finding an entry in a stored tree by its key, or by a dotted path."""

from __future__ import annotations

from typing import Any, NamedTuple

from reshard.core import names, tree
from reshard.core.errors import listing
from reshard.core.tree import Path
from reshard.core.values import Deferred, RankValues


class Found(NamedTuple):
    label: str  # the dotted path
    node: Any
    #: The leading segments that were taken off the node's keys, where those are flat and dotted.
    prefix: str = ""


def by_key(root: Any, path: Path) -> Found | None:
    """The node under the very same keys, or else under the same dotted path."""
    node = root
    for key in path:
        if not (isinstance(node, dict) and key in node):
            return by_dotted(root, tree.dotted(path))
        node = read(node[key])
    return Found(tree.dotted(path), node)


def by_dotted(root: Any, dotted: str) -> Found | None:
    found = _descend(read(root), dotted)
    return found and found._replace(label=dotted)


def _descend(node: Any, rest: str) -> Found | None:
    if not rest:
        return Found("", node)
    if isinstance(node, RankValues) and not rest.partition(".")[0].isdigit():
        each = [_descend(read(item), rest) for item in node]
        return Found("", RankValues(f.node for f in each if f)) if all(each) else None
    keyed = {str(key): child for key, child in tree.children(node)}
    for key in sorted((key for key in keyed if f"{rest}.".startswith(f"{key}.")), key=len)[::-1]:
        if found := _descend(read(keyed[key]), rest[len(key) + 1 :]):
            return found
    for spelling in (str, names.plain):
        spelt = [(spelling(key), child) for key, child in keyed.items()]
        inside = [(key[len(rest) + 1 :], c) for key, c in spelt if key.startswith(f"{rest}.")]
        if inside and len(dict(inside)) == len(inside):
            return Found("", dict(inside), rest)
    return None


def read(node: Any) -> Any:
    while isinstance(node, Deferred):
        node = node.value()
    return node


def contents(root: Any) -> str:
    """A sentence that says what a tree has at its top, for an error."""
    heads = dict.fromkeys(str(key).partition(".")[0] for key, _ in tree.children(root))
    return f"The checkpoint has {listing(heads)}." if heads else "The checkpoint is empty."


def places_of(root: Any, key: Any) -> list[str]:
    """The dotted paths that end in `key`, to suggest for `at=`."""
    paths = (path[: path.index(key) + 1] for path, _ in tree.leaves(root) if key in path)
    return list(dict.fromkeys(map(tree.dotted, paths)))
