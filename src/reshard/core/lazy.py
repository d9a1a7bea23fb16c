"""`LazyTensor`, and the edits of it that read nothing: index, transpose, cast, join."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from reshard.core import dtypes, limits, pieces, torch_bridge
from reshard.core.boxes import Box, Shape, flat_range, intersect, put, row_major, tiling_fault
from reshard.core.errors import MismatchError, UnsupportedError, damaged
from reshard.core.pieces import Block, Indirect, MemoryBlock, Piece, PieceTable, Read

if TYPE_CHECKING:
    import torch
    from numpy.typing import DTypeLike


class LazyTensor:
    """A tensor that has not been read yet. `torch()` and `numpy()` read it.

    Slicing, `transpose`, `reshape`, `astype` and `reshard.concat` read nothing, and return another
    lazy tensor. `convert` and `load` accept a dict of these, so you can edit a model that does not
    fit in memory.

    Attributes:
        shape: A tuple of sizes.
        dtype: A numpy dtype. bfloat16 and float8 are those of `ml_dtypes`.
    """

    __slots__ = ("_label", "_pieces", "dtype", "shape")

    def __init__(self, shape: Shape, dtype: np.dtype, parts: Collection[Piece], label: str = ""):
        self.shape = shape
        self.dtype = dtype
        self._pieces = parts
        self._label = label

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """Its size in bytes once it is read."""
        return prod(self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"LazyTensor(shape={self.shape}, dtype={dtypes.name_of(self.dtype)})"

    def __getitem__(self, index: object) -> LazyTensor:
        """Index with integers, slices, `...` and `None`, as in numpy."""
        items = list(index) if isinstance(index, tuple) else [index]
        gaps = [at for at, item in enumerate(items) if item is ...] or [len(items)]
        used = sum(item is not None and item is not ... for item in items)
        if used > self.ndim or len(gaps) > 1:
            raise _IndexError(f"{index!r} does not index a tensor of shape {self.shape}.")
        items[gaps[0] : gaps[0] + 1] = [slice(None)] * (self.ndim - used)
        result, dim = self, 0
        for item in items:
            if item is None:
                result = rearranged(result, [*range(dim), None, *range(dim, result.ndim)])
            elif isinstance(item, slice):
                result = _sliced(result, dim, _span(item, result.shape[dim]))
            else:
                at = _position(item, result.shape[dim])
                kept = [d for d in range(result.ndim) if d != dim]
                result = rearranged(_sliced(result, dim, range(at, at + 1)), kept)
                continue
            dim += 1
        return result

    def transpose(self, *dims: int | Sequence[int]) -> LazyTensor:
        """Returns the tensor with its dimensions in another order.

        Args:
            *dims: Two dimensions to swap, as in torch. Give all of them to permute them, or none to
                reverse them.
        """
        given = dims[0] if len(dims) == 1 and isinstance(dims[0], Sequence) else dims
        order = [_position(dim, self.ndim) for dim in given] or list(range(self.ndim))[::-1]
        if len(dims) == 2:
            swap = {order[0]: order[1], order[1]: order[0]}
            order = [swap.get(dim, dim) for dim in range(self.ndim)]
        if sorted(order) != list(range(self.ndim)):
            raise _IndexError(f"transpose takes two dimensions or all {self.ndim}, not {dims}.")
        return rearranged(self, order)

    def reshape(self, *shape: int | Sequence[int]) -> LazyTensor:
        """Returns the same elements, in row-major order, in another shape.

        Args:
            *shape: The sizes, or a tuple of them. One may be -1.
        """
        from reshard.core import reshaping  # which is built on this module

        given = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        return reshaping.reshaped(self, reshaping.resolved_shape(self.shape, given))

    def astype(self, dtype: object) -> LazyTensor:
        """Returns a tensor that is cast when it is read.

        Floats round as in torch. Overflow, or any other loss, is an error.

        Args:
            dtype: A numpy or torch dtype, or a name such as `"bf16"`.
        """
        target = dtypes.parse(dtype)
        if target == self.dtype:
            return self
        if not (dtypes.is_castable(self.dtype) and dtypes.is_castable(target)):
            raise UnsupportedError(
                f"{self!r} cannot be cast to {dtypes.name_of(target)}: complex and packed types "
                "are only copied.",
                "Read it with .torch() and convert it there.",
            )
        parts = [piece._replace(casts=(*piece.casts, target)) for piece in self._pieces]
        kind = Spread if isinstance(self, Spread) else LazyTensor
        return kind(self.shape, target, parts, self._label)

    def numpy(self) -> np.ndarray:
        """Reads it into an array, as `numpy.asarray` does too."""
        box = Box.whole(self.shape)
        found = cover(self, box)
        pieces.check((piece, label_of(self)) for piece in found)
        try:
            out = np.empty(self.shape, self.dtype)
        except MemoryError:
            raise UnsupportedError(
                f"{self.nbytes:,} bytes do not fit in memory.",
                "Index it, and read one part at a time.",
                label_of(self),
            ) from None
        pieces.copy(reads(found, box, out, label_of(self)))
        return out

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A LazyTensor has no memory to share. Leave copy=False out.")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def torch(self) -> torch.Tensor:
        """Reads it into a new CPU tensor."""
        return torch_bridge.from_numpy(self.numpy())


class _IndexError(MismatchError, IndexError):
    """An `IndexError` too, which is what ends a `for` loop over a tensor's rows."""


def _position(index: Any, size: int) -> int:
    if isinstance(index, bool) or not hasattr(index, "__index__") or np.ndim(index):
        raise UnsupportedError(
            f"A LazyTensor takes integers, slices, ... and None as indices, not {index!r}.",
            "Read it with .numpy() or .torch() first, or join slices with reshard.concat.",
        )
    if not -size <= operator.index(index) < size:
        raise _IndexError(f"Index {index} is out of range: it must lie in [{-size}, {size}).")
    return operator.index(index) % size


def _span(part: slice, size: int) -> range:
    try:
        return range(size)[part]
    except (TypeError, ValueError) as error:
        raise _IndexError(f"{part!r} does not index a tensor: {error}.") from None


def _sliced(tensor: LazyTensor, dim: int, kept: range) -> LazyTensor:
    if kept == range(tensor.shape[dim]):
        return tensor
    parts = []
    least, most = sorted((kept[0], kept[-1])) if kept else (0, -1)
    for piece in tensor._pieces:
        low = piece.box.offsets[dim]
        high = low + piece.box.sizes[dim]
        if high <= least or low > most:
            continue
        near, far = (low, high) if kept.step > 0 else (high - 1, low - 1)
        first, last = (len(range(kept.start, edge, kept.step)) for edge in (near, far))
        if inside := kept[first:last]:
            block_dim, step = piece.axes[dim]
            parts.append(
                piece._replace(
                    box=piece.box.along(dim, first, len(inside)),
                    origin=piece.index_of(put(piece.box.offsets, dim, inside[0])),
                    axes=put(piece.axes, dim, (block_dim, step * kept.step)),
                )
            )
    return LazyTensor(put(tensor.shape, dim, len(kept)), tensor.dtype, parts, tensor._label)


def rearranged(tensor: LazyTensor, dims: Sequence[int | None]) -> LazyTensor:
    """Permute dimensions. None adds one of size 1, and one of size 1 may be left out."""

    def pick(values: tuple, new: object) -> tuple:
        return tuple(new if dim is None else values[dim] for dim in dims)

    parts = [
        p._replace(box=Box(pick(p.box.offsets, 0), pick(p.box.sizes, 1)), axes=pick(p.axes, (0, 0)))
        for p in tensor._pieces
    ]
    return LazyTensor(pick(tensor.shape, 1), tensor.dtype, parts, tensor._label)


def split_dim(tensor: LazyTensor, dim: int, sizes: Shape) -> LazyTensor:
    """View one dimension as several. A piece's range along it becomes a few boxes."""

    def spliced(values: tuple, inner: tuple) -> tuple:
        return (*values[:dim], *inner, *values[dim + 1 :])

    strides, parts = row_major(sizes), []
    for piece in tensor._pieces:
        offsets, lengths = piece.box
        block_dim, step = piece.axes[dim]
        axes = spliced(piece.axes, tuple((block_dim, step * stride) for stride in strides))
        for box in flat_range(sizes, offsets[dim], offsets[dim] + lengths[dim]):
            first = put(offsets, dim, sum(map(operator.mul, box.offsets, strides)))
            whole = Box(spliced(offsets, box.offsets), spliced(lengths, box.sizes))
            parts.append(piece._replace(box=whole, origin=piece.index_of(first), axes=axes))
    return LazyTensor(spliced(tensor.shape, sizes), tensor.dtype, parts, tensor._label)


class Derived(ABC):
    """A block whose elements come from other tensors."""

    __slots__ = ()
    inputs: Sequence[LazyTensor]

    @abstractmethod
    def on(self, inputs: Sequence[LazyTensor]) -> Block:
        """The same block over other inputs."""


def concat(tensors: Iterable[Any], dim: int = 0) -> LazyTensor:
    """Joins tensors along a dimension into a `LazyTensor`, without reading them.

    Args:
        tensors: Lazy, numpy or torch tensors that agree in dtype and in the other dimensions.
        dim: The dimension to join along.
    """
    parts = [as_lazy(tensor) for tensor in tensors]
    if not parts:
        raise MismatchError("concat got no tensors. Pass at least one.")
    first = parts[0]
    dim = _position(dim, first.ndim)
    placed, length = [], 0
    for part in parts:
        same = part.ndim == first.ndim and put(part.shape, dim, 0) == put(first.shape, dim, 0)
        if not same or part.dtype != first.dtype:
            raise MismatchError(
                f"concat cannot join {first!r} and {part!r} along dimension {dim}.",
                "The dtypes and the other dimensions must agree; use astype or indexing first.",
            )
        placed.append((put((0,) * first.ndim, dim, length), part))
        length += part.shape[dim]
    return assemble(put(first.shape, dim, length), first.dtype, placed, joint_label(parts))


def padded(tensor: LazyTensor, dim: int, size: int) -> LazyTensor:
    """Grown to `size` along one dimension, with zeros."""
    gap = put(tensor.shape, dim, size - tensor.shape[dim])
    return concat([tensor, np.broadcast_to(np.zeros((), tensor.dtype), gap)], dim)


def as_lazy(tensor: Any) -> LazyTensor:
    """A lazy, numpy or plain torch tensor as a `LazyTensor` that shares its memory."""
    if isinstance(tensor, LazyTensor):
        return tensor
    if torch_bridge.is_tensor(tensor):
        return over(torch_bridge.block_of(tensor), tuple(tensor.shape))
    if isinstance(tensor, np.ndarray):
        dtypes.parse(tensor.dtype)
        return over(MemoryBlock(tensor), tensor.shape)
    raise UnsupportedError(f"Expected a lazy, numpy or torch tensor, not {type(tensor).__name__}.")


def over(block: Block, shape: Shape, label: str = "") -> LazyTensor:
    """The tensor that is all of one block."""
    parts = (Piece.of(Box.whole(shape), block),) if all(shape) else ()
    return LazyTensor(shape, block.dtype, parts, label)


def assemble(
    shape: Shape, dtype: np.dtype, parts: Iterable[tuple[Shape, LazyTensor]], label: str = ""
) -> LazyTensor:
    """A tensor made of others, each at its offsets. Holes and overlaps show when it is read."""
    moved = []
    for offsets, part in parts:
        if part.dtype != dtype or not (part.nbytes == 0 or Box(offsets, part.shape).fits(shape)):
            raise damaged(
                label or label_of(part),
                f"the part {part!r} at {offsets} does not belong in a {dtypes.name_of(dtype)} "
                f"tensor of shape {shape}",
            )
        moved += [piece._replace(box=piece.box.shifted(offsets)) for piece in part._pieces]
    return LazyTensor(shape, dtype, moved, label)


def unflatten(flat: LazyTensor, shape: Shape) -> LazyTensor:
    """View a 1-D tensor in `shape`: each of its pieces is a flat range, and so a few boxes."""
    if flat.shape != (prod(shape),):
        raise damaged(label_of(flat), f"{flat!r} does not hold a tensor of shape {shape}")
    return split_dim(flat, 0, shape)


def checked_shape(sizes: Iterable[Any], dtype: np.dtype, where: object) -> Shape:
    """A shape that a file claims, once it is known to be a possible one."""
    shape, nbytes = tuple(sizes), dtype.itemsize
    limits.check(where, "a tensor's number of dimensions", len(shape), limits.DIMENSIONS)
    for size in shape:
        if type(size) is not int or size < 0:
            raise damaged(where, "a tensor's shape is not a list of sizes")
        nbytes *= size or 1
    limits.check(where, "a tensor's size in bytes", nbytes, limits.TENSOR_BYTES)
    return shape


def label_of(tensor: LazyTensor, default: str = "a tensor") -> str:
    return tensor._label or default


class StickyLabel(str):
    """A label that also goes to whatever the tensor becomes a part of."""

    __slots__ = ()


def joint_label(tensors: Sequence[LazyTensor]) -> str:
    """For a tensor that is made of these."""
    return next((one for one in tensors if type(one._label) is StickyLabel), tensors[0])._label


def pieces_of(tensor: LazyTensor) -> Collection[Piece]:
    return tensor._pieces


def stored_blocks(found: Iterable[Piece]) -> Iterator[Block]:
    """The blocks that reading these pieces may touch: every replica's, and every input's."""
    for block in (piece.block for piece in found):
        if isinstance(block, Derived):
            yield from stored_blocks(piece for one in block.inputs for piece in one._pieces)
        else:
            yield from getattr(block, "blocks", [block])


class Reblocking:
    """Makes tensors and pieces anew over other blocks. What was one object stays one."""

    def __init__(self, instead: Callable[[Block], Block]) -> None:
        self._instead = instead
        self._made: dict[int, Any] = {}

    def tensor(self, old: LazyTensor) -> LazyTensor:
        if id(old) not in self._made and not isinstance(old._pieces, PieceTable):
            parts = self.pieces(old._pieces)
            self._made[id(old)] = type(old)(old.shape, old.dtype, parts, old._label)
        return self._made.get(id(old), old)

    def pieces(self, found: Iterable[Piece]) -> list[Piece]:
        return [piece._replace(block=self._block(piece.block)) for piece in found]

    def _block(self, old: Block) -> Block:
        if id(old) not in self._made:
            self._made[id(old)] = (
                old.on(list(map(self.tensor, old.inputs)))
                if isinstance(old, Derived)
                else self._instead(old)
            )
        return self._made[id(old)]


def rounded(tensor: LazyTensor) -> LazyTensor:
    """A computed tensor that has the values of its own dtype, also when it is read into another."""
    if isinstance(tensor._pieces, PieceTable):
        return tensor
    exact = [isinstance(piece.block, Derived) and not piece.casts for piece in tensor._pieces]
    parts = [p._replace(casts=(tensor.dtype,)) if it else p for p, it in zip(tensor._pieces, exact)]
    return LazyTensor(tensor.shape, tensor.dtype, parts, tensor._label) if any(exact) else tensor


class Spread(LazyTensor):
    """A live tensor that some rank may not hold whole, even if this one does."""

    __slots__ = ()


def identity(tensor: LazyTensor) -> Hashable:
    """Equal for two tensors that are the same view of the same stored bytes: a tie."""
    if isinstance(tensor._pieces, (PieceTable, _Untied)) or not tensor._pieces:
        return id(tensor)
    key: tuple = tensor.shape, tuple(tensor._pieces)
    return key


def are_tied(a: object, b: object) -> bool:
    return isinstance(a, LazyTensor) and isinstance(b, LazyTensor) and identity(a) == identity(b)


def untied(tensor: LazyTensor) -> LazyTensor:
    """The same values, as a tensor that is tied to no other."""
    return LazyTensor(tensor.shape, tensor.dtype, _Untied(tensor._pieces), tensor._label)


class _Untied(list[Piece]):
    """Pieces that make no tie, though another tensor has the same."""


def cover(tensor: LazyTensor, box: Box, label: str = "") -> list[Piece]:
    """The pieces that make up `box`, clipped to it. Raises unless they cover it exactly once."""
    parts, found = tensor._pieces, []
    for piece in parts.overlapping(box) if isinstance(parts, PieceTable) else parts:
        if piece.box == box:
            found.append(piece)
        elif common := intersect(piece.box, box):
            found.append(piece.clip(common))
    if len(found) == 1 and found[0].box == box:
        return found
    if fault := tiling_fault(box, [piece.box for piece in found]):
        raise damaged(label or label_of(tensor), f"in this tensor of shape {tensor.shape}, {fault}")
    return found


def reads(found: Iterable[Piece], box: Box, out: np.ndarray, label: str) -> Iterator[Read]:
    """The reads that fill `out`, which holds `box`, from pieces that `cover` returned."""
    for piece in found:
        part = out if piece.box == box else out[piece.box.slices(box)]
        if isinstance(piece.block, Indirect):
            yield from piece.block.reads(piece, part, label)
        else:
            yield Read(piece, part, label)


def into(tensor: LazyTensor, out: np.ndarray, box: Box | None = None) -> Iterator[Read]:
    """The reads that fill `out` with a box of the tensor, by default all of it."""
    box = box or Box.whole(tensor.shape)
    return reads(cover(tensor, box), box, out, label_of(tensor))
