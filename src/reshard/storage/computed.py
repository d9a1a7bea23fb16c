"""Tensors whose values are worked out from other tensors, one small box at a time, when read.

They are computed in a wide type and rounded once: to the first type that the read asks for.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from reshard.core import dtypes, lazy, pieces
from reshard.core.boxes import Box, Shape, split
from reshard.core.errors import MismatchError, UnsupportedError
from reshard.core.lazy import Derived, LazyTensor
from reshard.core.pieces import Medium, MemoryBlock, Piece, Read, Tick
from reshard.storage import engine
from reshard.storage.tally import Tally
from reshard.storage.threads import run_all, thread_count

# The elements that one thread works on. They stay in the CPU's cache, or are worth a request.
_LOCAL_ELEMENTS, _REMOTE_ELEMENTS = 1 << 18, 1 << 20
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class Fetch(Protocol):
    def __call__(self, number: int, box: Box, dtype: np.dtype | None = None) -> np.ndarray:
        """A box of an input, by the input's position, as a new array."""


#: Gives the values in a box of the result.
Formula = Callable[[Box, Fetch], np.ndarray]


def tensor(
    shape: Shape, dtype: np.dtype, inputs: Sequence[LazyTensor], formula: Formula
) -> LazyTensor:
    return lazy.over(_Computed(dtype, tuple(inputs), formula), shape, lazy.joint_label(inputs))


def wide(*types: np.dtype) -> np.dtype:
    """The narrowest type that holds these floats, and is float32 at least."""
    return np.result_type(FLOAT32, *(one for one in types if one.itemsize > 2))


def common(types: Sequence[np.dtype]) -> np.dtype:
    return types[0] if len(set(types)) == 1 else wide(*types)


def elementwise(function: Callable[..., Any], *tensors: object, dtype: object = None) -> LazyTensor:
    """Returns `function(*tensors)` as a `LazyTensor`, which is computed when it is read.

    The function is called on parts of the tensors, from any thread. So each element of its result
    may depend only on the elements at the same position.

    Args:
        function: Takes a numpy array for each tensor, with floats as float32 or wider. It is first
            called on ones, to learn the dtype that it returns.
        *tensors: Lazy, numpy or torch tensors, whose shapes broadcast.
        dtype: The dtype of the result. By default that of the floating-point inputs, unless the
            function returns another.
    """
    if not (inputs := [lazy.as_lazy(one) for one in tensors]):
        raise UnsupportedError("elementwise got no tensors.", "Pass them after the function.")
    try:
        shape = np.broadcast_shapes(*(one.shape for one in inputs))
    except ValueError:
        shapes = ", ".join(str(one.shape) for one in inputs)
        raise MismatchError(f"elementwise cannot broadcast the shapes {shapes}.") from None
    inputs = [one.reshape((1,) * (len(shape) - one.ndim) + one.shape) for one in inputs]
    floats = [one.dtype for one in inputs if dtypes.is_float(one.dtype)]
    given = [wide(*floats) if one.dtype in floats else one.dtype for one in inputs]

    def applied(arrays: list[np.ndarray], sizes: Shape) -> np.ndarray:
        if (result := np.asarray(function(*arrays))).shape != sizes:
            raise MismatchError(
                f"The function returned the shape {result.shape} for inputs of shape {sizes}.",
                "Give elementwise a function that keeps each element in its place.",
            )
        return result

    def formula(box: Box, fetch: Fetch) -> np.ndarray:
        boxes = (_broadcast(box, one.shape) for one in inputs)
        return applied([fetch(n, part, given[n]) for n, part in enumerate(boxes)], box.sizes)

    if dtype is None:
        with np.errstate(all="ignore"):
            ones = (1,) * len(shape)
            dtype = applied([np.ones(ones, one) for one in given], ones).dtype
        dtype = common(floats) if floats and dtype == wide(*floats) else dtype
    return tensor(shape, dtypes.parse(dtype), inputs, formula)


def _broadcast(box: Box, shape: Shape) -> Box:
    offsets = tuple(at if size > 1 else 0 for at, size in zip(box.offsets, shape))
    return Box(offsets, tuple(map(min, box.sizes, shape)))


@dataclass(frozen=True, eq=False)
class _Computed(Derived):
    dtype: np.dtype
    inputs: tuple[LazyTensor, ...]
    formula: Formula

    @property
    def medium(self) -> Medium:
        return _COMPUTED

    def on(self, inputs: Sequence[LazyTensor]) -> _Computed:
        return replace(self, inputs=tuple(inputs))


class _OfComputed(engine.Relay):
    def check(self, wanted: Sequence[tuple[Piece, str]]) -> None:
        """A formula may ask for any part of its inputs."""
        labels = {_block(piece): label for piece, label in wanted}
        pieces.check(
            (piece, lazy.label_of(one, label))
            for block, label in labels.items()
            for one in block.inputs
            for piece in lazy.cover(one, Box.whole(one.shape))
        )

    def carry_out(self, reads: Sequence[Read], tick: Tick | None, tally: Tally) -> None:
        remote = any(engine.is_remote(_block(read.piece).inputs[0]) for read in reads)
        limit = _REMOTE_ELEMENTS if remote else _LOCAL_ELEMENTS
        parts = [part for read in reads for part in _parts(_in_block_order(read), limit)]
        run_all(partial(_compute, tick=tick, tally=tally), parts, thread_count(remote))


_COMPUTED = _OfComputed()


def _block(piece: Piece) -> _Computed:
    return piece.block  # type: ignore[return-value]


def _in_block_order(read: Read) -> Read:
    """The same read, so that cutting it in row-major order cuts the inputs into runs of rows."""
    piece, out, label = read
    order = sorted(range(out.ndim), key=lambda d: (piece.axes[d][0], -abs(piece.axes[d][1])))
    box = Box(*(tuple(each[dim] for dim in order) for each in piece.box))
    piece = piece._replace(box=box, axes=tuple(piece.axes[dim] for dim in order))
    return Read(piece, out.transpose(order), label)


def _parts(read: Read, limit: int) -> Iterator[Read]:
    piece, out, label = read
    if (volume := piece.hull().volume) <= limit:
        yield read
        return
    for box in split(piece.box, piece.box.volume * limit // volume):
        yield from _parts(Read(piece.clip(box), out[box.slices(piece.box)], label), limit)


def _compute(read: Read, tick: Tick | None, tally: Tally) -> None:
    piece, out, label = read
    block, hull = _block(piece), piece.hull()

    def fetch(number: int, box: Box, dtype: np.dtype | None = None) -> np.ndarray:
        source = block.inputs[number]
        array, name = np.empty(box.sizes, dtype or source.dtype), lazy.label_of(source, label)
        engine.copy(list(lazy.reads(lazy.cover(source, box), box, array, name)), None, tally)
        return array

    values = block.formula(hull, fetch)
    first = (*piece.casts, out.dtype)[0]
    is_real = dtypes.is_float(block.dtype) and dtypes.is_float(first)
    values = _rounded(np.asarray(values), first if is_real else block.dtype, label)
    origin = tuple(map(operator.sub, piece.origin, hull.offsets))
    view = MemoryBlock(values).view(piece._replace(origin=origin))
    pieces.deliver(view, out, piece.casts, label)
    if tick:
        tick(out.nbytes)


def _rounded(values: np.ndarray, dtype: np.dtype, label: str) -> np.ndarray:
    """A cast reaches the small floats through float32, and must not round there as well.

    So the mantissa is first cut to 13 bits, the last of which is set if anything was cut off.
    """
    if values.dtype == FLOAT64 and dtypes.is_float(dtype) and dtype.itemsize < 4:
        bits, low = values.view(np.uint64), np.uint64((1 << 39) - 1)
        cut = np.asarray(bits & low)
        cut += low
        cut |= bits
        cut &= ~low
        values = cut.view(FLOAT64)
    return dtypes.cast(values, dtype, label)
