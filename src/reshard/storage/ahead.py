"""Reading many tensors in order, one batch ahead of whoever writes or compares them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from reshard.core import lazy, pieces
from reshard.core.boxes import Box, split
from reshard.core.lazy import LazyTensor

#: What `max_memory` is when it is not given.
MEMORY_BYTES = 128 << 20
# One batch is being read, one is being used, and the engine may hold a copy of what it reads.
_BATCHES_HELD = 4
# From a disk, a small batch is still in the CPU's cache when it is used. From an object store a
# batch is as large as the budget allows, since it is what gets requested side by side.
_LOCAL_BATCH_BYTES = 4 << 20
_ALIGNMENT = 64

_Part = tuple[LazyTensor, Box]


@contextmanager
def reading(
    tensors: Iterable[LazyTensor], memory: int = MEMORY_BYTES, itemsize: int | None = None
) -> Iterator[Iterator[np.ndarray]]:
    """The elements of each tensor in turn, in row-major order, as contiguous arrays.

    An array is valid until the next is asked for. An empty tensor gives none. Given the same
    `itemsize`, which must be at least their own, tensors of one shape are cut at the same places.
    """
    tensors = list(tensors)
    limit = memory // _BATCHES_HELD
    cut = min(limit, _LOCAL_BATCH_BYTES)
    parts = (
        (tensor, box)
        for tensor in tensors
        if tensor.nbytes
        for box in split(Box.whole(tensor.shape), cut // (itemsize or tensor.dtype.itemsize))
    )
    with closing(_arrays(_batches(parts, limit if _any_remote(tensors) else cut))) as arrays:
        yield arrays


def of(tensor: LazyTensor, arrays: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Take those of `arrays` that make up the tensor whose turn it is."""
    left = tensor.nbytes
    while left:
        array = next(arrays)
        left -= array.nbytes
        yield array


def _any_remote(tensors: list[LazyTensor]) -> bool:
    firsts = (next(iter(lazy.pieces_of(tensor)), None) for tensor in tensors)
    sources = (getattr(piece.block, "source", None) for piece in firsts if piece)
    return any(source and source.remote for source in sources)


def _padded(part: _Part) -> int:
    nbytes = part[1].volume * part[0].dtype.itemsize
    return nbytes + -nbytes % _ALIGNMENT


def _batches(parts: Iterable[_Part], limit: int) -> Iterator[list[_Part]]:
    batch: list[_Part] = []
    nbytes = 0
    for part in parts:
        if batch and nbytes + _padded(part) > limit:
            yield batch
            batch, nbytes = [], 0
        batch.append(part)
        nbytes += _padded(part)
    if batch:
        yield batch


def _arrays(batches: Iterable[list[_Part]]) -> Any:
    arenas = [np.empty(0, np.uint8)] * 2

    def read(turn: int, batch: list[_Part]) -> list[np.ndarray]:
        if arenas[turn].size < (nbytes := sum(map(_padded, batch))):
            arenas[turn] = np.empty(nbytes, np.uint8)
        reads: list[pieces.Read] = []
        arrays, at = [], 0
        for tensor, box in batch:
            arrays.append(np.ndarray(box.sizes, tensor.dtype, arenas[turn], at))
            reads += lazy.reads(lazy.cover(tensor, box), box, arrays[-1], lazy.label_of(tensor))
            at += _padded((tensor, box))
        pieces.check((one.piece, one.label) for one in reads)
        pieces.copy(reads)
        return arrays

    with ThreadPoolExecutor(1, "reshard-ahead") as reader:
        ready = None
        for number, batch in enumerate(batches):
            coming = reader.submit(read, number % 2, batch)
            yield from ready.result() if ready else ()
            ready = coming
        yield from ready.result() if ready else ()
