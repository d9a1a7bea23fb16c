"""In-memory sources: the ranks' trees pooled into one, whose tensors may lie on any of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from reshard.core import lazy, tree
from reshard.core.arrays import wrapped
from reshard.core.boxes import Box, Shape
from reshard.core.errors import MismatchError, ReshardError
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import MemoryBlock, Piece
from reshard.core.subclasses import packed
from reshard.core.subclasses.packed import Packed
from reshard.core.team import Team, agree
from reshard.core.values import Deferred, Elsewhere, RankValues
from reshard.formats.rank_files.merge import joined_groups
from reshard.naming.copies import Copies
from reshard.training.transport.exchange import RemoteBlock

# Step counts and learning rates go along with the description, since planning looks at them.
_INLINE_BYTES = 16


@dataclass(eq=False)
class _Stub:
    """A tensor without its data."""

    cls: type[LazyTensor]
    shape: Shape
    dtype: np.dtype
    label: str
    #: For each box, the ranks that hold it, each with its number for the tensor.
    holders: dict[Box, list[tuple[int, int]]] = field(default_factory=dict)
    inline: np.ndarray | None = None
    #: The pieces that are shards of a subclass, each with its inner tensors apart.
    shards: dict[Box, tuple[Piece, tree.Node]] = field(default_factory=dict)


class Inlined(MemoryBlock):
    """The values of a tiny tensor that came with its description, and where they lie."""

    __slots__ = ("remote",)

    def __init__(self, array: np.ndarray, remote: RemoteBlock) -> None:
        super().__init__(array)
        self.remote = remote


@dataclass(frozen=True)
class _Unreadable:
    error: ReshardError


@dataclass(frozen=True)
class _Joined:
    """A value that was put together from the ranks', and so replaces each rank's own."""

    node: tree.Node


def pool(team: Team, own: Callable[[], Any]) -> tuple[Any, list[LazyTensor]]:
    """Collective. The pooled tree, and the tensors that this rank offers to the others.

    `own` returns this rank's tree, or None. What a rank has itself, it takes from nobody else.
    """
    offered: list[LazyTensor] = []

    def mine() -> object:
        root = own()
        return Elsewhere if root is None else tree.map_leaves(root, offer)

    def offer(leaf: object) -> object:
        """Other ranks get a tensor in its own dtype, and this one must get the same values."""
        is_sent = team.size > 1 and isinstance(leaf, LazyTensor)
        return lazy.rounded(leaf) if is_sent else wrapped(leaf)  # type: ignore[arg-type]

    if team.size == 1:
        return team.share(mine)[0], offered
    root, merged = agree(team, mine, lambda r: _skeleton(r, team.rank, offered, {}), _merge_all)
    # The keys alone, with None for each.
    if all(leaf is None or leaf is Elsewhere for _, leaf in tree.leaves(root)):
        root = Elsewhere
    return _localised(merged, root, team.rank, offered, {}), offered


def _skeleton(root: object, rank: int, offered: list[LazyTensor], made: dict[int, _Stub]) -> object:
    def strip(leaf: object) -> object:
        if isinstance(leaf, Deferred):
            try:
                return _skeleton(leaf.value(), rank, offered, made)
            except ReshardError as error:
                return _Unreadable(error)
        if isinstance(leaf, Copies):
            return leaf.mapped(lambda one: _skeleton(one, rank, offered, made))
        if not isinstance(leaf, LazyTensor):
            return leaf
        if id(leaf) not in made:
            stub = made[id(leaf)] = _Stub(type(leaf), leaf.shape, leaf.dtype, lazy.label_of(leaf))
            boxes = []
            for piece in lazy.pieces_of(packed.opened(leaf)):
                if isinstance(block := piece.block, Packed):
                    inner = _skeleton(dict(block.inner), rank, offered, made)
                    stub.shards[piece.box] = piece._replace(block=block.on(())), inner
                else:
                    boxes.append(piece.box)
            if boxes and sum(box.volume for box in boxes) == Box.whole(leaf.shape).volume:
                boxes = [Box.whole(leaf.shape)]
                stub.inline = leaf.numpy() if leaf.nbytes <= _INLINE_BYTES else None
            stub.holders = {box: [(rank, len(offered))] for box in boxes}
            offered.append(leaf)
        return made[id(leaf)]

    return tree.map_leaves(root, strip)


def _merge_all(skeletons: list[tree.Node]) -> tree.Node:
    return _merge(skeletons, {})


def _merge(nodes: list[Any], made: dict[tuple[int, ...], Any]) -> object:
    nodes = [node for node in nodes if node is not Elsewhere]
    if not nodes:
        return Elsewhere
    if all(isinstance(node, _Stub) for node in nodes):
        key = tuple(map(id, nodes))
        return made[key] if key in made else made.setdefault(key, _merge_stubs(nodes))
    if not all(
        tree.is_container(n) and isinstance(n, dict) == isinstance(nodes[0], dict) for n in nodes
    ):
        return nodes[0]
    if not isinstance(nodes[0], dict) and any(len(node) != len(nodes[0]) for node in nodes):
        return nodes[0]
    below: dict[Any, list[Any]] = {}
    for node in nodes:
        for name, child in tree.children(node):
            below.setdefault(name, []).append(child)
    merged = {name: _merge(found, made) for name, found in below.items()}
    if _are_stages(groups := below.get("param_groups", []) if isinstance(nodes[0], dict) else []):
        merged["param_groups"] = _Joined(joined_groups(groups))
    return tree.rebuilt(nodes[0], merged.items())


def _are_stages(by_rank: list[Any]) -> bool:
    """Whether these are the groups of optimizers that name different parameters."""
    if not all(type(own) is list and all(type(g) is dict for g in own) for own in by_rank):
        return False
    members = [[list(group.get("params", ())) for group in own] for own in by_rank]
    named = all(isinstance(key, str) for _, key in tree.leaves(members))
    return named and any(own != members[0] for own in members)


def _merge_stubs(stubs: list[_Stub]) -> _Stub | _Unreadable:
    first = stubs[0]
    if len({(stub.shape, stub.dtype) for stub in stubs}) > 1:
        return _Unreadable(
            MismatchError(
                f"{first.label} has different shapes or dtypes on different ranks of the source, "
                "so its parts cannot be joined.",
                "Pass the model and optimizer themselves as the source, or their sharded state "
                "dicts.",
            )
        )
    merged = _Stub(first.cls, first.shape, first.dtype, first.label)
    merged.inline = next((stub.inline for stub in stubs if stub.inline is not None), None)
    for stub in stubs:
        for box, holders in stub.holders.items():
            merged.holders.setdefault(box, []).extend(holders)
        for box, (piece, inner) in stub.shards.items():
            _, known = merged.shards.get(box, (piece, Elsewhere))
            merged.shards[box] = piece, _merge([known, inner], {})
    if (everything := Box.whole(first.shape)) in merged.holders:
        merged.holders, merged.shards = {everything: merged.holders[everything]}, {}
    return merged


def _localised(
    node: tree.Node, own: Any, rank: int, offered: list[LazyTensor], made: dict[int, LazyTensor]
) -> object:
    if isinstance(node, _Stub):
        if id(node) not in made:
            made[id(node)] = _tensor(node, rank, offered)
        return made[id(node)]
    if isinstance(node, _Unreadable):
        return Deferred.failing(node.error)
    if isinstance(node, _Joined):
        return _localised(node.node, Elsewhere, rank, offered, made)
    if isinstance(node, Copies):
        return node.mapped(lambda one: _localised(one, Elsewhere, rank, offered, made))
    if not tree.is_container(node):
        return node if own is Elsewhere else own
    if not isinstance(node, dict | RankValues) and tree.is_container(own) and len(own) != len(node):
        return own
    mine = dict(tree.children(own))
    pairs = tree.children(node)
    return tree.rebuilt(
        node, [(k, _localised(v, mine.get(k, Elsewhere), rank, offered, made)) for k, v in pairs]
    )


def _tensor(stub: _Stub, rank: int, offered: list[LazyTensor]) -> LazyTensor:
    parts = []
    for box, holders in stub.holders.items():
        if (number := dict(holders).get(rank)) is not None:
            parts += lazy.cover(offered[number], box)
            continue
        remote = RemoteBlock(*holders[rank % len(holders)], stub.dtype)
        block = remote if stub.inline is None else Inlined(stub.inline, remote)
        parts.append(remote.piece(box)._replace(block=block))
    for piece, inner in stub.shards.values():
        inner = tree.fetched(_localised(inner, Elsewhere, rank, offered, {}))
        parts.append(piece._replace(block=replace(piece.block, inner=inner)))  # type: ignore[type-var]
    return stub.cls(stub.shape, stub.dtype, parts, stub.label)
