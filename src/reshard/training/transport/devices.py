"""Moving bytes between the host and tensors on an accelerator, in bounded memory.

On CUDA the copies run on a side stream, from and to pinned memory. Other devices copy in turn.
"""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np
import torch

from reshard.core import torch_bridge
from reshard.core.boxes import Box, split
from reshard.core.pieces import Read
from reshard.training.layouts.local import Part

# While the device takes one buffer's bytes, the files fill the next.
_RING_BUFFERS = 3
_BUFFER_BYTES = 32 << 20
_ALIGNMENT = 64
_HUGE_PAGE_BYTES = 2 << 20
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", 0)  # on Linux
_madvise = ctypes.CDLL(None).madvise

#: The reads that fill an array with one box of a tensor.
Reader = Callable[[Box, np.ndarray], Iterable[Read]]


def synchronize() -> None:
    """Let queued work end, since reshard's threads use other streams than the program's."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def host_memory(nbytes: int, pinned: bool) -> np.ndarray:
    if pinned:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
    return np.empty(nbytes, np.uint8)


def prefer_large_pages(tensor: torch.Tensor) -> None:
    """Most of the time of a read into new memory goes to page faults, one for each 4 KB."""
    nbytes = tensor.numel() * tensor.element_size()
    if _HUGE_PAGES and tensor.is_cpu and nbytes >= _HUGE_PAGE_BYTES:
        start = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(nbytes), _HUGE_PAGES)


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def _on_side_stream(device: torch.device) -> Any:
    return torch.cuda.stream(_side_stream(device)) if device.type == "cuda" else nullcontext()


def _cuda_devices(views: Iterable[torch.Tensor]) -> set[torch.device]:
    return {view.device for view in views if view.is_cuda}


def mark(views: Iterable[torch.Tensor]) -> list[Any]:
    """Events after which these tensors hold what the program has so far asked for."""
    return [torch.cuda.current_stream(device).record_event() for device in _cuda_devices(views)]


def to_host(copies: Sequence[tuple[torch.Tensor, torch.Tensor]], ready: list[Any]) -> None:
    """Copy each (source, destination) once the `ready` events have passed, and wait for it."""
    streams = [_side_stream(device) for device in _cuda_devices(view for view, _ in copies)]
    for stream in streams:
        for event in ready:
            stream.wait_event(event)
    for view, out in copies:
        with _on_side_stream(view.device):
            out.copy_(view, non_blocking=view.is_cuda)
    for stream in streams:
        stream.synchronize()


def through_ring(wanted: Sequence[tuple[Part, Reader]]) -> Iterator[list[Read]]:
    """Batches of reads into host buffers. Each is sent on to its tensors once it is resumed."""
    devices = _cuda_devices(part.view for part, _ in wanted)
    for device in devices:
        _side_stream(device).wait_stream(torch.cuda.current_stream(device))
    ring: list[tuple[np.ndarray, list[Any]]]  # each buffer, and the events that free it
    ring = [(host_memory(_BUFFER_BYTES, bool(devices)), []) for _ in range(_RING_BUFFERS)]
    for slabs, (memory, busy) in zip(_slabs(wanted), cycle(ring)):
        while busy:
            busy.pop().synchronize()
        reads: list[Read] = []
        copies = []
        for part, reader, box, start in slabs:
            dtype = torch_bridge.numpy_dtype(part.view.dtype)
            out = memory[start : start + box.volume * dtype.itemsize].view(dtype).reshape(box.sizes)
            reads += reader(box, out)
            copies.append((part.view[box.slices(part.box)], out))
        yield reads
        for view, out in copies:
            with _on_side_stream(view.device):
                view.copy_(torch_bridge.from_numpy(out), non_blocking=view.is_cuda)
        busy += [_side_stream(device).record_event() for device in devices]
    for device in devices:
        _side_stream(device).synchronize()


def _slabs(wanted: Sequence[tuple[Part, Reader]]) -> Iterator[list[tuple[Part, Reader, Box, int]]]:
    """Boxes that fit one buffer together, each with its place there."""
    batch: list[tuple[Part, Reader, Box, int]] = []
    used = 0
    for part, reader in wanted:
        for box in split(part.box, _BUFFER_BYTES // part.view.element_size()):
            nbytes = box.volume * part.view.element_size()
            if used + nbytes > _BUFFER_BYTES:
                yield batch
                batch, used = [], 0
            batch.append((part, reader, box, used))
            used += nbytes + -nbytes % _ALIGNMENT
    if batch:
        yield batch
