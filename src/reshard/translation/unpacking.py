"""The values that torchao's quantised tensor subclasses stand for."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

import numpy as np

from reshard.core import dtypes, lazy, tree
from reshard.core.boxes import Box, row_major
from reshard.core.errors import UnsupportedError, parsing
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Piece
from reshard.core.subclasses import packed, schemes
from reshard.core.subclasses.packed import Packed
from reshard.storage import computed
from reshard.storage.computed import FLOAT32, Fetch
from reshard.translation.dequantizing import ITS_LIBRARY

#: Gives, for each element of a box, the element of an inner tensor that belongs to it.
_Lookup = Callable[[str], np.ndarray]
_TABLES = ("qmap", "nf4")


def everywhere(root: tree.Node) -> tree.Node:
    """The tree with values for its subclasses. Without any, it is `root`."""

    def plain(tensor: LazyTensor) -> LazyTensor:
        found = packed.revealed(lazy.pieces_of(tensor), look=True)
        return unpacked(LazyTensor(tensor.shape, tensor.dtype, found), lazy.label_of(tensor))

    return packed.mapped(root, plain)


def unpacked(tensor: LazyTensor, label: str) -> LazyTensor:
    """A tensor that shows its `Packed` blocks, with computed ones in their places."""

    def plain(piece: Piece) -> Piece:
        if not isinstance(piece.block, Packed):
            return piece
        with parsing(label, piece.block.name):
            (whole,) = lazy.pieces_of(_values(piece.block, label))
        return piece._replace(block=whole.block)

    parts = [plain(piece) for piece in lazy.pieces_of(tensor)]
    return LazyTensor(tensor.shape, tensor.dtype, parts, label)


def _values(shard: Packed, label: str) -> LazyTensor:
    if (scheme := schemes.scheme_of(shard.kind)) is None:
        cause = f"{label} is stored as {shard.name}, whose values only its own code can give."
        raise UnsupportedError(cause, ITS_LIBRARY)
    if schemes.OF_INPUTS in shard.inner:
        cause = f"{label} scales its input as well, which no plain weight would."
        raise UnsupportedError(cause, ITS_LIBRARY)
    inner, size = dict(shard.inner), prod(shard.shape)
    for name, one in shard.inner.items():
        if name in scheme.flat:
            inner[name], fits = one.reshape(-1), size % prod(one.shape) == 0
        else:
            inner[name] = one.reshape((1,) * len(shard.shape)) if prod(one.shape) == 1 else one
            sizes = zip(shard.shape, inner[name].shape, strict=True)
            fits = name not in scheme.tiled or not any(n % cells for n, cells in sizes)
        if not fits:
            raise ValueError(f"its {name} of shape {one.shape} does not divide {shard.shape}")
    numbers = {name: number for number, name in enumerate(inner)}

    def formula(box: Box, fetch: Fetch) -> np.ndarray:
        places = np.ix_(*(np.arange(at, at + n) for at, n in zip(*box)))
        flat = np.asarray(sum(at * step for at, step in zip(places, row_major(shard.shape))))

        def lookup(name: str) -> np.ndarray:
            shape = inner[name].shape
            if name in scheme.flat:
                values = _taken(fetch, numbers[name], [flat // (size // shape[0])])
                is_paired = name == scheme.flat[0] and not scheme.tiled  # the high half comes first
                return np.where(flat % 2, values & 15, values >> 4) if is_paired else values
            if name in _TABLES:
                return fetch(numbers[name], Box.whole(shape))
            cells = [at // (n // count) for at, n, count in zip(places, shard.shape, shape)]
            return _taken(fetch, numbers[name], cells)

        with parsing(label, shard.name):
            return np.broadcast_to(_FORMULAS[scheme.values](shard, lookup), box.sizes)

    return computed.tensor(shard.shape, shard.dtype, list(inner.values()), formula)


def _taken(fetch: Fetch, number: int, indices: list[np.ndarray]) -> np.ndarray:
    low = tuple(int(one.min()) for one in indices)
    sizes = tuple(int(one.max()) - first + 1 for one, first in zip(indices, low))
    return fetch(number, Box(low, sizes))[tuple(one - first for one, first in zip(indices, low))]


def _wide(values: np.ndarray) -> np.ndarray:
    return values.astype(computed.wide(values.dtype) if dtypes.is_float(values.dtype) else FLOAT32)


def _table(shard: Packed, lookup: _Lookup) -> np.ndarray:
    codes = lookup("qmap")[lookup("codes")] if "qmap" in shard.inner else lookup("codes")
    return _wide(codes) * _wide(lookup("scale"))


def _nf4(shard: Packed, lookup: _Lookup) -> np.ndarray:
    """The scale is rounded to the tensor's dtype after each step, as in a forward pass."""
    scale = _wide(lookup("quantized_scalers")) / _wide(lookup("quantization_factor"))
    scale = _wide(scale.astype(shard.dtype)) + _wide(lookup("scaler_mean"))
    return _wide(lookup("nf4")[lookup("quantized_data")]) * _wide(scale.astype(shard.dtype))


def _affine(shard: Packed, lookup: _Lookup) -> np.ndarray:
    zero = _wide(lookup("zero_point")) if "zero_point" in shard.inner else 0
    return (_wide(lookup("qdata")) - zero) * _wide(lookup("scale"))


_FORMULAS = {"table": _table, "nf4": _nf4, "affine": _affine}
