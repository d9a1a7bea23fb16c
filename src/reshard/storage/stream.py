"""Reading a lazy tensor from start to end in bounded memory, for writers and comparisons."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from reshard.core import lazy, pieces
from reshard.core.boxes import Box, split
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import MemoryBlock

# Large enough to keep the engine's threads busy, small enough for several to be in flight.
SLAB_BYTES = 16 << 20


def slabs(
    tensor: LazyTensor, box: Box | None = None, limit: int = SLAB_BYTES, label: str = ""
) -> Iterator[np.ndarray]:
    """The elements of `box` in row-major order, as contiguous arrays of at most `limit` bytes.

    An array is valid only until the next is asked for, and must not be written to.
    """
    box = Box.whole(tensor.shape) if box is None else box
    label = label or lazy.label_of(tensor)
    memory = None
    for part in split(box, limit // tensor.dtype.itemsize) if box.volume else ():
        found = lazy.cover(tensor, part, label)
        block = found[0].block
        if len(found) == 1 and isinstance(block, MemoryBlock) and not found[0].casts:
            view = block.view(found[0])
            if view.flags.c_contiguous:
                yield view
                continue
        if memory is None or memory.size < part.volume:
            memory = np.empty(part.volume, tensor.dtype)
        out = memory[: part.volume].reshape(part.sizes)
        pieces.check((piece, label) for piece in found)
        pieces.copy(lazy.reads(found, part, out, label))
        yield out
