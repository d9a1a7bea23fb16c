"""`Packed`: the block that is one shard of a wrapper subclass.

A tensor of such blocks is named, sliced and joined like any other. Its elements cannot be read:
a verb takes the inner tensors instead, or has them dequantised.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from reshard.core import lazy, pieces, tree
from reshard.core.boxes import Box, Shape
from reshard.core.equality import same
from reshard.core.errors import ReshardError, UnsupportedError
from reshard.core.lazy import Derived, LazyTensor
from reshard.core.pieces import Medium, Piece, PieceTable, Read, Tick
from reshard.core.subclasses import schemes

# In a smaller tensor, what the codes save may equal what a subclass adds to its chunk's length.
_SMALL_BYTES = 4096


@dataclass(frozen=True, eq=False)
class Packed(Derived):
    module: str
    qualname: str
    shape: Shape
    dtype: np.dtype
    inner: Mapping[str, LazyTensor]
    #: Its other attributes, as a pickle of them reads back.
    context: Mapping[str, object]

    @property
    def kind(self) -> str:
        return f"{self.module}.{self.qualname}"

    @property
    def name(self) -> str:
        return schemes.short(self.qualname)

    @property
    def inputs(self) -> Sequence[LazyTensor]:  # type: ignore[override]
        return list(self.inner.values())

    @property
    def medium(self) -> Medium:
        return _UNREADABLE

    def on(self, inputs: Sequence[LazyTensor]) -> Packed:
        return replace(self, inner=dict(zip(self.inner, inputs)))

    def whole(self, label: str = "") -> LazyTensor:
        return lazy.over(self, self.shape, label)

    def _key(self) -> Hashable:
        return self.kind, self.shape, *((k, lazy.identity(v)) for k, v in self.inner.items())

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        """Two wrappers of the same memory are a tie."""
        is_alike = isinstance(other, Packed) and self._key() == other._key()
        return is_alike and same(self.context, other.context)  # type: ignore[attr-defined]


class Sealed:
    """A block in a file whose index does not say whether it is `Packed`."""

    __slots__ = ()

    def unsealed(self, look: bool) -> Packed | None:
        """Without `look`, it is opened only if its length is not that of a plain tensor."""
        raise NotImplementedError


class _Unreadable:
    def check(self, wanted: Sequence[tuple[Piece, str]]) -> None:
        """Damage comes first, since a verb that takes the inner tensors passes over the rest."""
        blocks = [(p.block, label) for p, label in wanted if isinstance(p.block, Packed)]
        pieces.check(
            (piece, label)
            for block, label in blocks
            for one in block.inputs
            for piece in lazy.cover(one, Box.whole(one.shape), label)
        )
        raise not_plain(*blocks[0])

    def copy(self, reads: Sequence[Read], tick: Tick | None) -> NoReturn:
        raise not_plain(reads[0].piece.block, reads[0].label)  # type: ignore[arg-type]


_UNREADABLE = _Unreadable()


def not_plain(block: Packed, label: str) -> UnsupportedError:
    cause = f"{label} is stored as {block.name}, and not as a plain tensor."
    return UnsupportedError(cause, f"Load it into a tensor of that class. {other_way(block)}")


def other_way(block: Packed) -> str:
    """The remedy that is left where the inner tensors will not do."""
    if schemes.scheme_of(block.kind):
        return "For its values, use reshard.open(path, dequantize=True) (--dequantize)."
    return (
        "reshard cannot dequantize this class: for plain values, convert the loaded tensor with "
        "its own library."
    )


def revealed(found: Iterable[Piece], look: bool = False) -> list[Piece]:
    """The pieces, with `Packed` in the place of each block that turns out to be so."""
    return [
        piece._replace(block=block)
        if isinstance(piece.block, Sealed) and (block := piece.block.unsealed(look))
        else piece
        for piece in found
    ]


def first_in(found: Iterable[Piece]) -> Packed | None:
    for piece in found:
        if type(block := piece.block) is Packed:
            return block
    return None


def shown_in(tensor: LazyTensor) -> Packed | None:
    """A shard of a tensor that is live or that `opened` gave, if it is of a subclass."""
    parts = lazy.pieces_of(tensor)
    return None if isinstance(parts, PieceTable) else first_in(parts)


def is_small(tensor: LazyTensor) -> bool:
    """Whether only a look into its chunks shows that they are plain."""
    return bool(tensor.shape) and tensor.nbytes < _SMALL_BYTES


def opened(tensor: LazyTensor) -> LazyTensor:
    """The same tensor, showing its `Packed` blocks. A plain or a damaged one stays as it is."""
    with suppress(ReshardError):
        look = is_small(tensor)
        if not shown_in(tensor) and first_in(found := revealed(lazy.pieces_of(tensor), look)):
            return LazyTensor(tensor.shape, tensor.dtype, found, lazy.label_of(tensor, ""))
    return tensor


def mapped(root: tree.Node, function: Callable[[LazyTensor], tree.Node]) -> tree.Node:
    """The tree with `function` applied to each tensor of a subclass. Without any, it is `root`."""
    made: dict[LazyTensor, tree.Node] = {}

    def visit(node: tree.Node) -> tree.Node:
        if isinstance(node, LazyTensor):
            if node not in made:
                made[node] = function(shown) if shown_in(shown := opened(node)) else node
            return made[node]
        changed = {k: new for k, v in tree.branches(node) if (new := visit(v)) is not v}
        pairs = ((key, changed.get(key, child)) for key, child in tree.children(node))
        return tree.rebuilt(node, pairs) if changed else node

    return visit(root)
