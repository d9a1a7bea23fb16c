"""The inner tensors that a box of a subclass has, made of those of the stored shards.

Only the index is edited, so no value is ever quantised again. It can be done where each inner
tensor's relation to its shard is known, and the cuts fall between its blocks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from reshard.core import lazy
from reshard.core.boxes import Box, Shape, put, row_major
from reshard.core.equality import all_same
from reshard.core.errors import MismatchError, listing
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Piece
from reshard.core.subclasses import packed, schemes
from reshard.core.subclasses.packed import Packed


class Recut(NamedTuple):
    shard: Packed
    #: It holds only if the tensors in each of these lists are equal. By the inner tensor's name.
    equal: list[tuple[str, list[LazyTensor]]]
    #: What only shapes suggest, as the class is unknown: for each dimension that is cut, the inner
    #: tensors that follow it, each with its axis.
    assumed: dict[int, dict[str, int]]
    #: Whether it is a stored shard as it stands.
    is_stored: bool = False


class _Overlap(NamedTuple):
    """What a stored shard has of the wanted box."""

    shard: Packed
    shape: Shape  # of the shard
    there: Box  # in the shard
    here: Box  # in the wanted box


class _Misfit(Exception):
    """Says why, as the end of a sentence."""


def recut(
    found: Sequence[Piece], box: Box, label: str, like: Mapping[str, Shape] | None = None
) -> Recut:
    """`found` covers `box`, and has a `Packed` block. `like` has the inner shapes that are due."""
    try:
        overlaps = [_overlap(piece, box) for piece in found]
        if len(overlaps) == 1 and overlaps[0].shape == box.sizes:
            return Recut(overlaps[0].shard, [], {}, is_stored=True)
        return _Cutter(overlaps, box.sizes, like or {}).run()
    except _Misfit as why:
        raise refusal(found, box, label, str(why)) from None


def refusal(found: Sequence[Piece], box: Box, label: str, why: str) -> MismatchError:
    shard = packed.first_in(found)
    assert shard
    stored = dict.fromkeys(str(p.block.shape) for p in found if isinstance(p.block, Packed))
    return MismatchError(
        f"{label} is stored as {shard.name}, in shards of shape {listing(stored)}, and the cut "
        f"{box} cannot be made from them: {why}.",
        f"Load it in the layout, and with the settings, that saved it. {packed.other_way(shard)}",
    )


def _overlap(piece: Piece, box: Box) -> _Overlap:
    if not isinstance(shard := piece.block, Packed):
        raise _Misfit("some of its shards are plain tensors")
    is_upright = piece.axes == Piece.of(piece.box, shard).axes
    if set(piece.casts) - {shard.dtype} or not is_upright or len(shard.shape) != len(box.sizes):
        raise _Misfit("it would have to be cast, transposed or reshaped")
    here = piece.box.shifted([-at for at in box.offsets])
    return _Overlap(shard, shard.shape, Box(piece.origin, piece.box.sizes), here)


class _Cutter:
    def __init__(self, overlaps: list[_Overlap], shape: Shape, like: Mapping[str, Shape]) -> None:
        self._overlaps, self._shape, self._like = overlaps, shape, like
        self._first = overlaps[0].shard
        self._scheme = schemes.scheme_of(self._first.kind)
        self._cut = _cut_dims(overlaps, shape)
        self._equal: list[tuple[str, list[LazyTensor]]] = []
        self._assumed: dict[int, dict[str, int]] = {d: {} for d in self._cut if not self._scheme}

    def run(self) -> Recut:
        shards = [one.shard for one in self._overlaps]
        forms = [(s.kind, {k: (v.dtype, v.ndim) for k, v in s.inner.items()}) for s in shards]
        if any(form != forms[0] for form in forms):
            raise _Misfit("its shards differ in class, or in the inner tensors that they have")
        inner = {name: self._inner(name) for name in self._first.inner}
        made = replace(self._first, shape=self._shape, inner=inner, context=self._context(inner))
        return Recut(made, self._equal, self._assumed)

    def _context(self, inner: Mapping[str, LazyTensor]) -> dict[str, object]:
        """An attribute that repeats the shard's shape takes the new one. Others have to agree."""
        made: dict[str, object] = {}
        for key, value in self._first.context.items():
            pairs = [(one.shard.context.get(key), one.shape) for one in self._overlaps]
            if self._scheme and key == "block_size" and isinstance(value, list | tuple):
                cells = (1,) * len(self._shape) + inner.get("scale", self._first).shape
                made[key] = [
                    n // max(g, 1) for n, g in zip(self._shape, cells[-len(self._shape) :])
                ]
            elif all(is_shape(*pair) for pair in pairs):
                made[key] = type(value)(self._shape)  # type: ignore[call-arg]
            elif not all_same(v for v, _ in pairs):
                raise _Misfit(f"its shards differ in {key}")
            elif not (self._scheme or self._like) and type(value) is int and self._is_size(value):
                raise _Misfit(
                    f"its attribute {key} may be a size of the shard, which would then have to "
                    "change"
                )
            else:
                made[key] = value
        return made

    def _is_size(self, number: int) -> bool:
        shape = self._first.shape
        return number in (prod(shape), *(shape[dim] for dim in self._cut))

    def _inner(self, name: str) -> LazyTensor:
        tensors = [one.shard.inner[name] for one in self._overlaps]
        like = self._like.get(name)
        like = like if like is not None and len(like) == tensors[0].ndim else None
        if self._is_flat(name, tensors[0], like):
            axes, made = {0: 0}, self._flat(name, tensors)
        else:
            axes = self._axes(name, tensors, like)
            made = self._tiles(name, tensors, self._overlaps, self._shape, axes, like)
        for dim, axis in axes.items():
            if not self._scheme and any(one.shape[axis] > 1 for one in (made, *tensors)):
                self._assumed[dim][name] = axis
        return made

    def _is_flat(self, name: str, first: LazyTensor, like: Shape | None) -> bool:
        """Of an unknown class, a vector may be so if it grows with the rows of a matrix."""
        if self._scheme:
            return name in self._scheme.flat
        if like is None or self._cut != [0] or not first.ndim == 1 < len(self._shape):
            return False
        rows, own = self._shape[0], self._first.shape[0]
        return rows != own and like[0] * own == first.shape[0] * rows

    def _axes(self, name: str, tensors: list[LazyTensor], like: Shape | None) -> dict[int, int]:
        """For each dimension that is cut and that an inner tensor follows, its own."""
        first, shapes = tensors[0], [(t.shape, o.shape) for t, o in zip(tensors, self._overlaps)]
        shapes += [] if like is None else [(like, self._shape)]
        if self._scheme and name not in (*self._scheme.tiled, schemes.OF_INPUTS):
            return {}
        if first.ndim == len(self._shape):
            return {dim: dim for dim in self._cut}
        if all(prod(inner) == 1 for inner, _ in shapes):
            return {}
        # A vector may run along any dimension. Anything else can only begin with the rows.
        tried = range(len(self._shape)) if first.ndim == 1 else [0] * (self._cut == [0])
        along = [d for d in tried if all(inner[:1] == (outer[d],) for inner, outer in shapes)]
        if len(along) == 1:
            return {dim: 0 for dim in along if dim in self._cut}
        if along or any(inner != first.shape for inner, _ in shapes):
            raise _unknown(name)
        return {}  # a table

    def _flat(self, name: str, tensors: list[LazyTensor]) -> LazyTensor:
        overlaps = self._overlaps
        counts = [prod(one.shape) for one in tensors]
        block = prod(overlaps[0].shape) // max(counts[0], 1)
        if any(prod(one.shape) != block * count for one, count in zip(overlaps, counts)):
            raise _unknown(name)
        if all(
            _is_run(one.there, one.shape) and _is_run(one.here, self._shape) for one in overlaps
        ):
            shape: Shape = (prod(self._shape),)
            overlaps = [
                _Overlap(shard, (prod(own),), _run(there, own), _run(here, self._shape))
                for shard, own, there, here in overlaps
            ]
        else:  # then each row must be whole blocks
            shape = self._shape
        if any(sizes[-1] % block for sizes in (shape, *(one.shape for one in overlaps))):
            raise _inside(name, block)
        tiled = [t.reshape(*o.shape[:-1], o.shape[-1] // block) for t, o in zip(tensors, overlaps)]
        axes, like = {d: d for d in _cut_dims(overlaps, shape)}, (*shape[:-1], shape[-1] // block)
        made = self._tiles(name, tiled, overlaps, shape, axes, like, may_share=False)
        return made.reshape(-1, *tensors[0].shape[1:])

    def _tiles(
        self,
        name: str,
        tensors: list[LazyTensor],
        overlaps: list[_Overlap],
        shape: Shape,
        axes: dict[int, int],
        like: Shape | None,
        may_share: bool = True,
    ) -> LazyTensor:
        """Along each of `axes`, an element stands for a block of the shard, or for all of it."""
        sizes, steps = tensors[0].shape, {}
        for dim, axis in axes.items():
            extents = [(one.shape[dim], t.shape[axis]) for one, t in zip(overlaps, tensors)]
            extents += [] if like is None else [(shape[dim], like[axis])]
            if any(not cells or size % cells for size, cells in extents):
                raise _unknown(name)
            size, cells = max(extents, key=lambda e: e[::-1]) if like is None else extents[-1]
            steps[dim] = shape[dim] if cells == 1 < size else size // cells
            if shape[dim] % steps[dim]:
                raise _inside(name, steps[dim])
            sizes = put(sizes, axis, shape[dim] // steps[dim])
        parts: dict[Box, list[LazyTensor]] = {}
        for one, tensor in zip(overlaps, tensors):
            source, target = Box.whole(tensor.shape), Box.whole(sizes)
            for dim, axis in axes.items():
                step = one.shape[dim] // tensor.shape[axis]
                there, here = _cells(one.there, dim, step), _cells(one.here, dim, steps[dim])
                edges = one.there.offsets[dim], one.here.offsets[dim], one.here.sizes[dim]
                # An unknown class's block may be packed codes, of which no part can be taken.
                is_scale = self._scheme or tensor.shape[axis] == sizes[axis] == 1
                is_shared = may_share and is_scale and there[1] == here[1] == 1
                if not is_shared and step != steps[dim]:
                    raise _Misfit(f"its {name} has blocks of {step}, and not of {steps[dim]}")
                if not is_shared and any(edge % step for edge in edges):
                    raise _inside(name, step)
                source, target = source.along(axis, *there), target.along(axis, *here)
            if source.sizes != target.sizes:
                raise _unknown(name)
            parts.setdefault(target, []).append(tensor[source.slices()])
        self._equal += [(name, alike) for alike in parts.values() if len(alike) > 1]
        placed = [(box.offsets, alike[0]) for box, alike in parts.items()]
        return lazy.assemble(sizes, tensors[0].dtype, placed, name)


def is_shape(value: object, shape: Shape) -> bool:
    """Whether an attribute, stored or live, repeats a shape."""
    is_ints = isinstance(value, tuple | list) and all(type(size) is int for size in value)
    return is_ints and not hasattr(value, "_fields") and tuple(value) == shape  # type: ignore[arg-type]


def _cut_dims(overlaps: list[_Overlap], shape: Shape) -> list[int]:
    def is_cut(dim: int) -> bool:
        return any(not one.shape[dim] == one.here.sizes[dim] == shape[dim] for one in overlaps)

    return list(filter(is_cut, range(len(shape))))


def _cells(box: Box, dim: int, step: int) -> tuple[int, int]:
    """The first of the blocks that a box touches along a dimension, and their number."""
    first = box.offsets[dim] // step
    return first, -(-(box.offsets[dim] + box.sizes[dim]) // step) - first


def _is_run(box: Box, shape: Shape) -> bool:
    """Whether a box is one range of the flattened tensor."""
    first = next((dim for dim, size in enumerate(box.sizes) if size > 1), len(shape))
    return box.sizes[first + 1 :] == shape[first + 1 :]


def _run(box: Box, shape: Shape) -> Box:
    return Box((sum(at * step for at, step in zip(box.offsets, row_major(shape))),), (box.volume,))


def _unknown(name: str) -> _Misfit:
    return _Misfit(f"reshard does not know how to slice its inner tensor {name}")


def _inside(name: str, block: int) -> _Misfit:
    return _Misfit(f"it falls inside a block of {block} elements, which share one {name}")


def unequal(name: str) -> str:
    """The reason for a `refusal`, where tensors of `Recut.equal` differ."""
    return f"the result can have only one {name}, and the stored shards have different ones"


def joined(tensor: LazyTensor, label: str, by_shapes: bool = False) -> Packed:
    """A tensor of a subclass as one shard. This reads the inner tensors that the shards share.

    `by_shapes` joins an unknown class too, which will do for a comparison.
    """
    box = Box.whole(tensor.shape)
    found = packed.revealed(lazy.cover(tensor, box, label), look=True)
    made = recut(found, box, label)
    if made.assumed and not by_shapes:
        raise refusal(
            found,
            box,
            label,
            "reshard does not know this class, and can reshard it only in a load into a live "
            "tensor",
        )
    for name, alike in made.equal:
        if not all_same(alike):
            raise refusal(found, box, label, unequal(name))
    inner = dict(made.shard.inner)
    inner = packed.mapped(inner, lambda one: joined(one, label, by_shapes).whole(label))
    return replace(made.shard, inner=inner)
