"""Tensor subclasses as the plain tensors that `diff` and `verify` read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from reshard.core import lazy, tree
from reshard.core.boxes import Box
from reshard.core.errors import MismatchError
from reshard.core.lazy import LazyTensor
from reshard.core.subclasses import packed, recutting, schemes
from reshard.core.subclasses.packed import Packed
from reshard.formats.codecs import plain_records
from reshard.formats.safetensors.torchao import AS_FILED
from reshard.translation import unpacking


def comparable(a: LazyTensor, b: LazyTensor, label: str) -> tuple[tree.Node, tree.Node] | None:
    """Two trees that are equal if the tensors are. None if these are not of one class.

    They have the inner tensors of the wholes, or else of the same shards, or else the values.
    """
    first, second = packed.shown_in(a), packed.shown_in(b)
    if first and second and first.name != second.name:
        return None
    with suppress(MismatchError):
        if first and second:
            first, second = (recutting.joined(one, label, by_shapes=True) for one in (a, b))
            return _fields(first, second, label)
    left, right = dict(_shards(a, label)), dict(_shards(b, label))
    if first and second and left.keys() == right.keys():
        pairs = {str(box): _of_box(left[box], right[box], label) for box in left}
        return {k: v[0] for k, v in pairs.items()}, {k: v[1] for k, v in pairs.items()}
    is_mixed = any(len({type(one) for one in side.values()}) > 1 for side in (left, right))
    return (
        (unpacking.everywhere(a), unpacking.everywhere(b))
        if is_mixed or (first and second)
        else None
    )


def _shards(tensor: LazyTensor, label: str) -> Iterator[tuple[Box, Packed | LazyTensor]]:
    for piece in packed.revealed(lazy.cover(tensor, Box.whole(tensor.shape), label)):
        if isinstance(piece.block, Packed):
            yield piece.box, recutting.recut([piece], piece.box, label).shard
        else:
            yield piece.box, tensor[piece.box.slices()]


def _of_box(
    a: Packed | LazyTensor, b: Packed | LazyTensor, label: str
) -> tuple[tree.Node, tree.Node]:
    if isinstance(a, Packed) and isinstance(b, Packed):
        return _fields(a, b, label)
    return a.whole() if isinstance(a, Packed) else a, b.whole() if isinstance(b, Packed) else b


def _fields(a: Packed, b: Packed, label: str) -> tuple[tree.Node, tree.Node]:
    """A producer keeps more attributes in one format than in another, so only common ones count."""
    implied = schemes.SIZES if schemes.scheme_of(a.kind) else ()
    keys = [key for key in a.context if key in b.context and key not in (*implied, AS_FILED)]
    first, second = ({key: one.context[key] for key in keys} | dict(one.inner) for one in (a, b))
    return plain_records.plain(first, label), plain_records.plain(second, label)


def plain_parts(tensor: LazyTensor, label: str) -> Iterator[tuple[LazyTensor, str]]:
    """A plain tensor itself, and of a subclass the inner tensors of each shard. With labels."""
    if not packed.shown_in(shown := packed.opened(tensor)):
        yield tensor, label
        return
    for piece in lazy.cover(shown, Box.whole(shown.shape), label):
        if isinstance(piece.block, Packed):
            for name, inner in piece.block.inner.items():
                yield from plain_parts(inner, f"{label}.{name}")
        else:
            yield shown[piece.box.slices()], label
