"""Filling live tensors: those on an accelerator through a ring of buffers, in bounded memory."""

from __future__ import annotations

import ctypes
import mmap
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np
import torch

from reshard.core import device_copies, packing, torch_bridge
from reshard.core.boxes import Box, split
from reshard.core.pieces import Read
from reshard.storage.threads import run_all
from reshard.training.layouts.local import Part
from reshard.training.transport.exchange import Copy

# While the device takes one buffer's bytes, the files fill the next.
_BUFFERS_EACH = 2
# One job of the copy engine, and one round between ranks. torch pins in powers of two.
_THREAD_BYTES, _ROUND_BYTES = 8 << 20, 32 << 20
_HUGE_PAGE_BYTES = 2 << 20
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", 0)  # on Linux
_madvise = ctypes.CDLL(None).madvise

#: The reads that fill an array with one box of a tensor.
Reader = Callable[[Box, np.ndarray], Iterable[Read]]
Wanted = Sequence[tuple[Part, Reader]]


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


def on_threads(wanted: Wanted, threads: int, copy: Copy) -> None:
    """Each thread reads and checks a buffer, starts its copy, and goes on to the next."""

    def fill(batch: list[_Slab]) -> None:
        with ring.staging(batch) as reads:
            copy(reads)

    with closing(_Ring(wanted, _BUFFERS_EACH * threads, _THREAD_BYTES)) as ring:
        run_all(fill, ring.batches, threads)


def in_rounds(wanted: Wanted) -> Iterator[list[Read]]:
    """Batches of reads for ranks that go in step. Each is sent on to its tensors once resumed."""
    with closing(_Ring(wanted, _BUFFERS_EACH, _ROUND_BYTES)) as ring:
        for batch in ring.batches:
            with ring.staging(batch) as reads:
                yield reads


class _Slab(NamedTuple):
    view: torch.Tensor
    box: Box
    reader: Reader

    def room(self) -> int:
        return packing.room_for(self.box.sizes, self.view.element_size())


class _Ring:
    """Host buffers that any thread may take, and what is wanted in `batches` that fit one."""

    def __init__(self, wanted: Wanted, buffers: int, nbytes: int) -> None:
        slabs = (
            _Slab(part.view[box.slices(part.box)], box, reader)
            for part, reader in wanted
            for box in split(part.box, nbytes // part.view.element_size())
        )
        self.batches = list(packing.batches(slabs, _Slab.room, nbytes))
        self._ready = device_copies.mark(part.view for part, _ in wanted)
        # Each buffer and the events that free it, the longest unused first.
        self._idle: deque[tuple[np.ndarray, list[torch.cuda.Event]]] = deque(
            (device_copies.host_memory(nbytes, bool(self._ready)), [])
            for _ in self.batches[:buffers]
        )

    @contextmanager
    def staging(self, batch: list[_Slab]) -> Iterator[list[Read]]:
        """The block carries out these reads, and their copy to the device starts at its end."""
        memory, busy = self._idle.popleft()
        try:
            device_copies.wait(busy)
            arena, copies = packing.Arena(memory), []
            reads: list[Read] = []
            for view, box, reader in batch:
                out = arena.take(box.sizes, torch_bridge.numpy_dtype(view.dtype))
                reads += reader(box, out)
                copies.append((torch_bridge.from_numpy(out), view))
            yield reads
            busy = device_copies.start(copies, self._ready)
        finally:
            self._idle.append((memory, busy))

    def close(self) -> None:
        device_copies.wait(event for _, busy in self._idle for event in busy)
