"""Deciding, from what every rank holds, what the checkpoint holds and who writes each part.

These are pure functions. The work for each chunk is done by numpy, so many ranks cost little.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from reshard.core import dtypes, limits, tree
from reshard.core.boxes import Box, tiling_fault
from reshard.core.errors import MismatchError, listing, printable
from reshard.formats.dcp import commit
from reshard.formats.dcp.contents import ROW, SUM, Node, box_between, path_of
from reshard.formats.dcp.holdings import Schema
from reshard.naming.copies import BROADCAST, UNDECLARED, Role

SKIP, COMPARE, WRITE = range(3)
# With more leaves than this at the top, the tree is a flat state dict, and they share a folder.
_MOST_LEAF_FOLDERS = 32
_LEAVES = ("tensor", "value", "ranks")


class SaveOptions(NamedTuple):
    bare: bool = False  # everything goes in `model/`
    first: bool = False  # the lowest holder's replica is written, and none is compared
    spread: bool = False  # replicas are known to be equal


class Assignment(NamedTuple):
    """What one rank does. The arrays have an element for each of its rows."""

    actions: np.ndarray
    folder_of: np.ndarray
    folders: list[str]


@dataclass(frozen=True)
class Division:
    nodes: list[Node]
    assignments: list[Assignment]
    #: For each row of the checkpoint's table: its node, `first`, `last` and the writing rank.
    table: np.ndarray
    #: For each rank, the row of the table that each of its rows is a copy of.
    targets: list[np.ndarray]
    folder_of: np.ndarray  # by node
    roles: list[Role]  # by node
    #: The nodes that are stored for each rank, and are not even of one shape or kind on all.
    unlike: dict[int, Role]


def make(schemas: Sequence[Schema], rows: Sequence[np.ndarray], options: SaveOptions) -> Division:
    """The plan for each rank's schema and rows. Ranks with equal schemas should share an object."""
    merged = _Union(options.first)
    numbering: dict[int, np.ndarray] = {}
    for rank, schema in enumerate(schemas):
        if id(schema) not in numbering:
            numbering[id(schema)] = merged.add(schema, rank)
    nodes, unlike = merged.nodes, merged.set_apart()
    takes_lowest = np.array([options.first or role == BROADCAST for role in merged.roles])
    folders, folder_of = _folders(nodes, options.bare)
    ties = _ties(schemas, rows, numbering, nodes, folder_of)

    counts = [len(held) for held in rows]
    node = np.concatenate([numbering[id(s)][held[:, 0]] for s, held in zip(schemas, rows)])
    first, last, nbytes = (np.concatenate([held[:, at] for held in rows]) for at in (1, 2, 3))
    holder = np.repeat(np.arange(len(rows)), counts)
    # Sorted, replicas lie together, and the lowest holder's comes first.
    order = np.flatnonzero((node >= 0) & ~np.isin(node, list(ties)))
    order = order[np.lexsort((first[order], node[order]))]
    fresh = np.zeros(len(order), bool)
    for column in (node, first, last):
        fresh |= np.diff(column[order], prepend=-1) != 0
    starts = np.flatnonzero(fresh)
    with limits.before_writing("the checkpoint"):  # known now, and so before hours of writing
        least = len(starts) * (ROW.itemsize + SUM.itemsize)
        limits.check("", "the size of the index", least, limits.HEADER_BYTES)
    lowest = order[starts]
    bounds = np.searchsorted(node[lowest], np.arange(len(nodes) + 1))
    _check_coverage(nodes, ties, bounds, first[lowest], last[lowest], nbytes[lowest])

    copies = np.diff(starts, append=len(order))
    pinned = takes_lowest[node[lowest]] | (nbytes[lowest] == 0)
    writers = order[starts + _deal(np.where(pinned, 1, copies), holder[lowest], nbytes[lowest])]
    actions, targets = np.full(len(node), SKIP, np.int8), np.zeros(len(node), np.int64)
    if not options.spread:
        actions[order[~takes_lowest[node[order]]]] = COMPARE
    actions[writers] = WRITE
    targets[order] = fresh.cumsum() - 1

    edges, cuts = bounds.tolist(), np.cumsum(counts)[:-1]
    spans = (edges[(at := ties.get(number, number)) : at + 2] for number in range(len(nodes)))
    by_rank = zip(np.split(actions, cuts), np.split(folder_of[node], cuts))
    return Division(
        [old._replace(start=start, stop=stop) for old, (start, stop) in zip(nodes, spans)],
        [Assignment(*arrays, folders) for arrays in by_rank],
        np.stack([column[writers] for column in (node, first, last, holder)], axis=1),
        np.split(targets, cuts),
        folder_of,
        merged.roles,
        unlike,
    )


def label(nodes: Sequence[Node], number: int) -> str:
    return printable(tree.dotted(path_of(nodes, number)))


def replicas_differ(labels: Sequence[str], how: str) -> MismatchError:
    return MismatchError(
        f"Ranks hold different values under one name: {listing(labels)} ({how}).",
        "Nothing was saved. Wrap a value that differs by rank in reshard.PerRank, declare a tensor "
        'that is split by hand in shards=, or pass replicas="first" to keep the lowest rank\'s.',
    )


class _Union:
    """The union of the ranks' trees, by path."""

    def __init__(self, first: bool) -> None:
        self._first = first
        self._numbers: dict[Hashable, int] = {}
        self._ranks: list[int] = []
        self.nodes: list[Node] = []
        self._unlike: set[int] = set()
        self.roles: list[Role] = []

    def add(self, schema: Schema, rank: int) -> np.ndarray:
        """Returns the number in the union of each node; -1 where a lower rank's takes its place."""
        numbers: list[int] = []
        for at, node in enumerate(schema.nodes):
            parent = numbers[node.parent] if at else -1
            overruled = at > 0 and parent < 0
            role = schema.roles.get(at, UNDECLARED)
            numbers.append(-1 if overruled else self._place(node, parent, rank, role))
        return np.array(numbers)

    def set_apart(self) -> dict[int, Role]:
        """The unlike nodes that each rank will store whole. The tree keeps the lowest rank's."""
        found, inside = {}, set()
        for number, node in enumerate(self.nodes if self._unlike and not self._first else ()):
            if number in self._unlike or node.parent in inside:
                if node.parent not in inside and self.roles[number] != BROADCAST:
                    found[number] = self.roles[number]
                inside.add(number)
                self.roles[number] = BROADCAST
        return found

    def _place(self, node: Node, parent: int, rank: int, role: Role) -> int:
        key = node.key[1:] if isinstance(node.key, tuple) else node.key
        number = self._numbers.setdefault((parent, key), len(self.nodes))
        if number == len(self.nodes):
            self.nodes.append(Node(parent, *node[1:]))
            self._ranks.append(rank)
            self.roles.append(role)
            return number
        known = self.nodes[number]
        self.roles[number] = self.roles[number] or role
        if known[2:] == node[2:] or known.kind == node.kind == "dict":
            return number
        if (self._first or self.roles[number]) and "ranks" not in (known.kind, node.kind):
            self._unlike.add(number)
            return -1
        how = f"{_kind(known)} on rank {self._ranks[number]}, {_kind(node)} on rank {rank}"
        raise replicas_differ([label(self.nodes, number)], how)


def _kind(node: Node) -> str:
    if node.kind == "tensor":
        return f"a {node.form} tensor of shape {node.shape}"
    if node.kind == "ranks":
        return f"a PerRank over {node.shape[0]} ranks"
    return f"a {node.kind}" + (f" of length {node.shape[0]}" if node.shape else "")


def _folders(nodes: Sequence[Node], bare: bool) -> tuple[list[str], np.ndarray]:
    """The folders' names, and the folder of each node."""
    if bare:
        return ["model"], np.zeros(len(nodes), np.int32)
    top = [at for at, node in enumerate(nodes) if node.parent == 0]
    if flat := sum(nodes[at].kind in _LEAVES for at in top) > _MOST_LEAF_FOLDERS:
        top = [at for at in top if nodes[at].kind not in _LEAVES]
    own = {at: number for number, at in enumerate(top)}
    folder_of = [len(top)]
    for at, node in enumerate(nodes[1:], 1):
        folder_of.append(own.get(at, folder_of[node.parent]))
    names = [nodes[at].name for at in top] + ["flat"] * flat
    return commit.folder_names(names), np.array(folder_of, np.int32)


def _ties(
    schemas: Sequence[Schema],
    rows: Sequence[np.ndarray],
    numbering: dict[int, np.ndarray],
    nodes: Sequence[Node],
    folder_of: np.ndarray,
) -> dict[int, int]:
    """The ties that every holder agrees on. None joins two entries, as either may be deleted."""
    holders = np.zeros(len(nodes) + 1, np.int64)  # the last counts overruled nodes
    claims: Counter[tuple[int, int]] = Counter()
    for schema, held in zip(schemas, rows) if any(s.ties for s in schemas) else ():
        numbers = numbering[id(schema)]
        holds = np.zeros(len(numbers), bool)
        holds[held[:, 0]] = True
        holders[numbers[holds]] += 1
        claims.update(
            (int(numbers[a]), int(numbers[b])) for a, b in schema.ties.items() if holds[a]
        )
    return {
        a: b
        for (a, b), agreed in claims.items()
        if min(a, b) >= 0 and agreed == holders[a]
        if folder_of[a] == folder_of[b] or nodes[a].parent == nodes[b].parent == 0
    }


def _check_coverage(
    nodes: Sequence[Node],
    ties: dict[int, int],
    bounds: np.ndarray,
    first: np.ndarray,
    last: np.ndarray,
    nbytes: np.ndarray,
) -> None:
    """Raise unless the distinct chunks of each leaf cover it exactly once."""
    # A shortcut for the usual case: each chunk is one run that starts where the previous ended.
    gaps = np.concatenate([[0], (first[1:] != last[:-1] + 1).cumsum()]).tolist()
    total = np.concatenate([[0], nbytes.cumsum()])[bounds].tolist()
    edges, checked = bounds.tolist(), set()
    for number, node in enumerate(nodes):
        if node.kind not in ("tensor", "ranks") or number in ties or not all(node.shape):
            continue
        low, high, elements = edges[number], edges[number + 1], prod(node.shape)
        chained = low < high and gaps[low] == gaps[high - 1] and first[low] == 0
        spans = chained and last[high - 1] == elements - 1
        if spans and total[number + 1] - total[number] == elements * _itemsize(node):
            continue
        signature = node.shape, first[low:high].tobytes(), last[low:high].tobytes()
        if signature not in checked:
            pairs = zip(first[low:high].tolist(), last[low:high].tolist())
            boxes = [box_between(*pair, node.shape) for pair in pairs]
            if fault := tiling_fault(Box.whole(node.shape), boxes):
                raise MismatchError(
                    f"the ranks' parts do not make up {_kind(node)}: {fault}.",
                    "Nothing was saved. Check the offsets in shards=, and that every rank that "
                    "holds a part calls save with the same group.",
                    label(nodes, number),
                )
            checked.add(signature)


def _itemsize(node: Node) -> int:
    return dtypes.BY_NAME[node.form].itemsize if node.kind == "tensor" else 0


def _deal(copies: np.ndarray, lowest: np.ndarray, nbytes: np.ndarray) -> np.ndarray:
    """Which of its holders writes each chunk: they take turns, to and fro, largest chunk first."""
    shared = np.flatnonzero(copies > 1)
    shared = shared[np.lexsort((-nbytes[shared], copies[shared], lowest[shared]))]
    turn = np.arange(len(shared)) % (2 * copies[shared])
    chosen = np.zeros(len(copies), np.int64)
    chosen[shared] = np.minimum(turn, 2 * copies[shared] - 1 - turn)
    return chosen
