"""Reading lazy tensors from start to end in bounded memory, for writers and comparisons."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import cycle
from math import prod
from typing import NamedTuple

import numpy as np

from reshard.core import dtypes, lazy, packing, pieces
from reshard.core.boxes import Box, split
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import MemoryBlock, Piece, Tick
from reshard.core.torch_bridge import DeviceBlock
from reshard.storage import engine
from reshard.storage.tally import Tally

#: What `max_memory` is when it is not given.
MEMORY_BYTES = 128 << 20
# Large enough to keep the engine's threads busy, small enough for several to be in flight.
SLAB_BYTES = 16 << 20
# From a disk, a small batch is still in the CPU's cache when it is used. From an object store a
# batch is as large as the budget allows, since it is what gets requested side by side.
_LOCAL_BATCH_BYTES = 4 << 20


class Region(NamedTuple):
    tensor: LazyTensor
    box: Box
    label: str

    @staticmethod
    def whole(tensor: LazyTensor, label: str = "") -> Region:
        return Region(tensor, Box.whole(tensor.shape), label or lazy.label_of(tensor))

    @property
    def nbytes(self) -> int:
        return prod(self.box.sizes) * self.tensor.dtype.itemsize


@contextmanager
def reading(
    wanted: Iterable[LazyTensor | Region],
    memory: int = MEMORY_BYTES,
    itemsize: int | None = None,
    tally: Tally | None = None,
    ahead: bool | None = True,
) -> Iterator[Iterator[np.ndarray]]:
    """The elements of each in turn, in row-major order, as contiguous arrays.

    An array is valid until the next is asked for, and must not be written to. An empty tensor gives
    none. Given the same `itemsize`, which must be at least their own, tensors of one shape are cut
    at the same places. Whoever passes a `tally` settles it; otherwise the end of the block does.
    With `ahead`, a thread reads the next batch while this one is used. None asks for that
    only if a tensor lies on an accelerator, where reading is mostly waiting.
    """
    regions = [one if isinstance(one, Region) else Region.whole(one) for one in wanted]
    counted = tally or Tally()
    firsts = [next(iter(lazy.pieces_of(region.tensor)), None) for region in regions]
    elsewhere = [piece for piece in firsts if piece and type(piece.block) is not MemoryBlock]
    if ahead is None:
        ahead = any(isinstance(piece.block, DeviceBlock) for piece in elsewhere)
    buffers = [BatchMemory(counted) for _ in range(2 if ahead else 1)]
    limit = memory // (2 * len(buffers))  # the engine may hold a copy of what it reads
    cut = min(limit, _LOCAL_BATCH_BYTES)
    if any(engine.are_remote([piece]) for piece in elsewhere):
        # All are found side by side, or each batch would wait for its own.
        pieces.check((p, one.label) for one in regions if one.nbytes for p in lazy.cover(*one))
    else:
        limit = cut
    parts = _cut(regions, cut, itemsize)
    batches = packing.batches(parts, _room_for, limit)
    fills = (partial(buffer.fill, batch) for batch, buffer in zip(batches, cycle(buffers)))
    with closing(_ahead(fills) if ahead else (a for fill in fills for a in fill())) as arrays:
        yield arrays
    if tally is None:
        counted.settle()


def of(wanted: LazyTensor | Region, arrays: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Take those of `arrays` that make up the tensor whose turn it is."""
    left = wanted.nbytes
    while left:
        array = next(arrays)
        left -= array.nbytes
        yield array


def bytes_of(
    wanted: LazyTensor | Region, arrays: Iterator[np.ndarray], tick: Tick
) -> Iterator[memoryview]:
    """As `of`, for a writer. Each is counted once it has been used."""
    for array in of(wanted, arrays):
        yield dtypes.as_bytes(array)
        tick(array.nbytes)


def slabs(tensor: LazyTensor, limit: int = SLAB_BYTES, label: str = "") -> Iterator[np.ndarray]:
    """One tensor as arrays of at most `limit` bytes, each read only when it is asked for."""
    with reading([Region.whole(tensor, label)], 2 * limit, ahead=False) as arrays:
        yield from arrays


def _cut(regions: Iterable[Region], nbytes: int, itemsize: int | None) -> Iterator[Region]:
    for region in regions:
        tensor, box, label = region
        volume, most = prod(box.sizes), nbytes // (itemsize or tensor.dtype.itemsize)
        if volume > most:
            yield from (Region(tensor, part, label) for part in split(box, most))
        elif volume:
            yield region


def _room_for(region: Region) -> int:
    return packing.room_for(region.box.sizes, region.tensor.dtype.itemsize)


class BatchMemory:
    """The memory of one batch at a time."""

    def __init__(self, tally: Tally) -> None:
        self._memory, self._tally = np.empty(0, np.uint8), tally

    def fill(self, batch: list[Region]) -> list[np.ndarray]:
        covers = [lazy.cover(*region) for region in batch]
        views = [_in_memory(found) for found in covers]
        nbytes = sum(_room_for(region) for region, view in zip(batch, views) if view is None)
        if len(self._memory) < nbytes:
            self._memory = np.empty(nbytes, np.uint8)
        arena, arrays = packing.Arena(self._memory), []
        reads: list[pieces.Read] = []
        for (tensor, box, label), found, array in zip(batch, covers, views):
            if array is None:
                array = arena.take(box.sizes, tensor.dtype)
                reads += lazy.reads(found, box, array, label)
            arrays.append(array)
        pieces.check((read.piece, read.label) for read in reads)
        engine.copy(reads, None, self._tally)
        return arrays


def _in_memory(found: list[Piece]) -> np.ndarray | None:
    """The array, if these pieces already lie in memory as it would."""
    block = found[0].block
    if len(found) > 1 or found[0].casts or not isinstance(block, MemoryBlock):
        return None
    return view if (view := block.view(found[0])).flags.c_contiguous else None


def _ahead(fills: Iterable[Callable[[], list[np.ndarray]]]) -> Generator[np.ndarray, None, None]:
    with ThreadPoolExecutor(1, "reshard-ahead") as reader:
        ready = None
        for fill in fills:
            try:
                coming: Callable[[], list[np.ndarray]] = reader.submit(fill).result
            except RuntimeError:  # the interpreter is exiting; this thread does the work alone
                coming = fill
            yield from ready() if ready else ()
            ready = coming
        yield from ready() if ready else ()
