"""Copies between the host and an accelerator, in either direction.

On CUDA they run on a side stream, so that they do not queue behind the program's later work.
Other devices copy in turn. torch is imported by whoever has a tensor to pass.
"""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor, device
    from torch.cuda import Event, Stream

_FOR_EVERY_DEVICE = 1  # cudaHostRegisterPortable


def on_device(on: device) -> AbstractContextManager[object]:
    """For CUDA calls on any thread: each starts on device 0, and would open a context there."""
    import torch

    return torch.cuda.device(on) if on.type == "cuda" else nullcontext()


def device_handover() -> Callable[[], None]:
    """A function that puts a new thread on the device that this one is on."""
    import torch

    index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    # Choosing device 0 would open a context there, though the program may never have used it.
    return partial(torch.cuda.set_device, index) if index else lambda: None


class Page:
    """Host memory to keep, which can be pinned as far as it is used and no further."""

    def __init__(self, nbytes: int, pinnable: bool) -> None:
        # A shared mapping, since a fork would copy private pages that are pinned.
        self.memory = (
            np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)
            if pinnable
            else np.empty(nbytes, np.uint8)
        )
        self._pinned = 0
        self._unpin: Callable[[], object] = lambda: None

    def pin(self, nbytes: int, near: device) -> None:
        """Pin at least the first `nbytes`, for as long as this object lives."""
        import torch

        if nbytes <= self._pinned:
            return
        self._unpin()
        self._pinned, address = 0, self.memory.ctypes.data
        with on_device(near):
            status = torch.cuda.cudart().cudaHostRegister(address, nbytes, _FOR_EVERY_DEVICE)
        torch.cuda.check_error(status)
        unpin = weakref.finalize(self, _unpin, self.memory, near, os.getpid())
        unpin.atexit = False  # a save may still be running then
        self._pinned, self._unpin = nbytes, unpin


def _unpin(memory: np.ndarray, near: device, process: int) -> None:
    import torch

    if process == os.getpid():  # a forked child cannot call CUDA
        with on_device(near):
            torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)


def host_memory(nbytes: int, pinned: bool) -> np.ndarray:
    """For a passing buffer: torch recycles pinned memory, but rounds it up to a power of two."""
    import torch

    if pinned:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
    return np.empty(nbytes, np.uint8)


def free_memory(on: device) -> int:
    """What no process has claimed of a device's memory, or 0 if that is not known."""
    import torch

    return torch.cuda.mem_get_info(on)[0] if on.type == "cuda" else 0


def mark(tensors: Iterable[Tensor]) -> list[Event]:
    """Events after which these tensors hold what the program has so far asked for."""
    import torch

    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    return [torch.cuda.current_stream(on).record_event() for on in devices]


def start(copies: Sequence[tuple[Tensor, Tensor]], ready: Sequence[Event]) -> list[Event]:
    """Copy each (source, destination) once `ready` has passed. The events mark their end."""
    import torch

    by_device: dict[device, list[tuple[Tensor, Tensor]]] = {}
    for source, out in copies:
        by_device.setdefault((out if source.is_cpu else source).device, []).append((source, out))
    ends = []
    # The mode belongs to a thread, and no other may write to tensors that were made in it.
    with torch.inference_mode():
        for on, pairs in by_device.items():
            if on.type == "cuda":
                ends.append(_on_side_stream(on, pairs, ready))
            else:
                for source, out in pairs:
                    out.copy_(source)
    return ends


def _on_side_stream(
    on: device, copies: Sequence[tuple[Tensor, Tensor]], ready: Sequence[Event]
) -> Event:
    import torch

    # The device comes first: leaving a stream selects the device that was current on entering.
    with on_device(on), torch.cuda.stream(stream := _side_stream(on)):
        for event in ready:
            stream.wait_event(event)
        for source, out in copies:
            out.copy_(source, non_blocking=True)
        return stream.record_event()


def wait(events: Iterable[Event]) -> None:
    for event in events:
        with on_device(event.device):
            event.synchronize()


@cache
def _side_stream(on: device) -> Stream:
    import torch

    return torch.cuda.Stream(on)
