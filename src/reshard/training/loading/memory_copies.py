"""A source in the ranks' memory, pooled so that copies which differ stay apart, as in a save."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from functools import partial

from zlib_ng.zlib_ng import crc32

from reshard.core import dtypes, lazy, tree
from reshard.core.arrays import wrapped
from reshard.core.boxes import Shape
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import MEMORY, Piece, PieceTable
from reshard.core.subclasses.packed import Packed
from reshard.core.team import Team, agree
from reshard.core.tree import Node, Path
from reshard.core.values import Elsewhere, RankValues
from reshard.naming.copies import UNDECLARED, Copies, Role
from reshard.storage.stream import slabs
from reshard.training.live.roles import Roles
from reshard.training.transport import pooling

#: A leaf's path, and where one of its pieces begins.
_Key = tuple[Path, Shape]
#: What a rank says of its copy: its role, its checksums, and whether the rank has changed it.
_Said = tuple[Role, Hashable, bool]
#: The leaves of which another rank holds the same piece.
Repeated = dict[_Key, Node]


def pool(
    team: Team, own: Callable[[], Node], roles: Roles
) -> tuple[Node, list[LazyTensor], Repeated]:
    """Collective. As `pooling.pool`, with `Copies` in the place of each leaf that differs."""
    if team.size == 1:
        return *pooling.pool(team, own), {}
    leaves: dict[Path, tuple[Node, Role]] = {}

    def describe() -> Node:
        leaves.update(_comparable(root := own(), (), UNDECLARED, roles))
        return root

    def keys(_: object) -> list[_Key]:
        return [(path, at) for path, (leaf, _) in leaves.items() for at in _parts(leaf)]

    root, shared = agree(team, describe, keys, _repeated)
    repeated = {key: leaves[key[0]][0] for key in keys(root) if key in shared}
    sums, differing = compare(team, repeated)

    def say() -> dict[Path, _Said]:
        return {
            path: (role, tuple(sums.get((path, at), at) for at in _parts(leaf)), changed(path))
            for path, (leaf, role) in leaves.items()
            if path in differing
        }

    changed = partial(roles.has_changed, root)
    said = team.share(say) if differing else []

    def apart(path: Path, leaf: Node) -> RankValues:
        values = RankValues([Elsewhere] * team.size)
        values[team.rank] = leaf if path in leaves else Elsewhere
        return values

    def joined(path: Path, values: RankValues) -> Node:
        holders = {rank: one[path] for rank, one in enumerate(said) if path in one}
        is_pooled = all(values[rank] is not Elsewhere for rank in holders)
        return _copies(values, holders) if is_pooled else values[team.rank]  # in unequal lists

    pooled, offered = pooling.pool(team, lambda: tree.map_at(root, differing, apart))
    return tree.map_at(pooled, differing, joined), offered, repeated


def compare(team: Team, repeated: Repeated) -> tuple[dict[_Key, Hashable], set[Path]]:
    """Collective. This rank's checksums, and the leaves whose copies differ between ranks."""

    def sums() -> dict[_Key, Hashable]:
        return {key: _sum(leaf, _parts(leaf)[key[1]]) for key, leaf in repeated.items()}

    return agree(team, sums, lambda found: found, _unequal)


def _comparable(
    node: Node, path: Path, role: Role, roles: Roles
) -> Iterator[tuple[Path, tuple[Node, Role]]]:
    """Tensors in memory, and the numbers and lists that have a role. Other values stay apart."""
    role, node = roles.by_path.get(path, role), wrapped(node)
    if isinstance(node, LazyTensor):
        parts = lazy.pieces_of(node)
        is_stored = isinstance(parts, PieceTable) or not all(map(_is_in_memory, parts))
        yield from [] if is_stored or (node.nbytes and not parts) else [(path, (node, role))]
    elif not isinstance(node, RankValues):
        if role and isinstance(node, int | float | list | tuple | deque | None):
            yield path, (node, role)
        for key, child in tree.children(node) if role else tree.branches(node):
            yield from _comparable(child, (*path, key), role, roles)


def _is_in_memory(piece: Piece) -> bool:
    if not isinstance(piece.block, Packed):
        return piece.block.medium is MEMORY
    parts = [lazy.pieces_of(one) for one in piece.block.inputs if type(one) is LazyTensor]
    is_here = all(isinstance(found, list) and all(map(_is_in_memory, found)) for found in parts)
    return is_here and len(parts) == len(piece.block.inner)


def _parts(leaf: Node) -> dict[Shape, Piece | None]:
    """By offsets. The first has none, so that it meets whatever another rank has in its place."""
    if not (isinstance(leaf, LazyTensor) and leaf.nbytes):
        return {(): None}
    return {p.box.offsets if any(p.box.offsets) else (): p for p in lazy.pieces_of(leaf)}


def _repeated(ranks: list[list[_Key]]) -> set[_Key]:
    return {key for key, n in Counter(key for keys in ranks for key in keys).items() if n > 1}


def _sum(leaf: Node, piece: Piece | None) -> Hashable:
    if piece is None:
        return f"{len(leaf)} items" if tree.is_container(leaf) else repr(leaf)
    if isinstance(shard := piece.block, Packed):
        inner = (_sum(one, part) for one in shard.inputs for part in lazy.pieces_of(one))
        return leaf.shape, piece.box, repr(shard.context), *inner
    crc = 0
    for slab in slabs(leaf[piece.box.slices()]):
        crc = crc32(dtypes.as_bytes(slab), crc)
    return leaf.shape, dtypes.name_of(leaf.dtype), piece.box, crc


def _unequal(ranks: list[dict[_Key, Hashable]]) -> set[Path]:
    first: dict[_Key, Hashable] = {}
    pairs = (pair for sums in ranks for pair in sums.items())
    return {key[0] for key, crc in pairs if first.setdefault(key, crc) != crc}


def _copies(values: RankValues, said: dict[int, _Said]) -> Copies:
    first: dict[Hashable, Node] = {}
    held = {
        rank: first.setdefault(rank if tree.is_container(values[rank]) else sums, values[rank])
        for rank, (_, sums, _) in said.items()
    }
    role, lowest = said[min(said)][0], held[min(held)]
    if isinstance(lowest, lazy.Spread):
        parts = {
            at: one for rank in reversed(held) for at, one in _parts(held[rank]).items() if one
        }
        lowest = lazy.Spread(lowest.shape, lowest.dtype, [*parts.values()], lazy.label_of(lowest))
    return Copies(role, len(values), held, lowest, [rank for rank in said if said[rank][2]])
