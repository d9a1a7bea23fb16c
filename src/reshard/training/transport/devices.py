"""Filling live tensors: those on an accelerator through a ring of buffers, in bounded memory."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle

import numpy as np
import torch

from reshard.core import device_copies, packing, torch_bridge
from reshard.core.boxes import Box, split
from reshard.core.pieces import Read
from reshard.training.layouts.local import Part

# While the device takes one buffer's bytes, the files fill the next.
_RING_BUFFERS = 3
_BUFFER_BYTES = 32 << 20
_HUGE_PAGE_BYTES = 2 << 20
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", 0)  # on Linux
_madvise = ctypes.CDLL(None).madvise

#: The reads that fill an array with one box of a tensor.
Reader = Callable[[Box, np.ndarray], Iterable[Read]]


def synchronize() -> None:
    """Let queued work end, since reshard's threads use other streams than the program's."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def prefer_large_pages(tensor: torch.Tensor) -> None:
    """Most of the time of a read into new memory goes to page faults, one for each 4 KB."""
    nbytes = tensor.numel() * tensor.element_size()
    if _HUGE_PAGES and tensor.is_cpu and nbytes >= _HUGE_PAGE_BYTES:
        start = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(nbytes), _HUGE_PAGES)


def through_ring(wanted: Sequence[tuple[Part, Reader]]) -> Iterator[list[Read]]:
    """Batches of reads into host buffers. Each is sent on to its tensors once it is resumed."""
    slabs = (
        (part.view[box.slices(part.box)], box, reader)
        for part, reader in wanted
        for box in split(part.box, _BUFFER_BYTES // part.view.element_size())
    )
    batches = packing.batches(
        slabs, lambda slab: packing.room_for(slab[1].sizes, slab[0].element_size()), _BUFFER_BYTES
    )
    ready = device_copies.mark(part.view for part, _ in wanted)
    ring: list[tuple[np.ndarray, list[torch.cuda.Event]]]  # each buffer, and what frees it
    ring = [
        (device_copies.host_memory(_BUFFER_BYTES, bool(ready)), []) for _ in range(_RING_BUFFERS)
    ]
    for batch, (memory, busy) in zip(batches, cycle(ring)):
        device_copies.wait(busy)
        arena, copies = packing.Arena(memory), []
        reads: list[Read] = []
        for view, box, reader in batch:
            out = arena.take(box.sizes, torch_bridge.numpy_dtype(view.dtype))
            reads += reader(box, out)
            copies.append((torch_bridge.from_numpy(out), view))
        yield reads
        busy[:] = device_copies.start(copies, ready)
    device_copies.wait(event for _, busy in ring for event in busy)
