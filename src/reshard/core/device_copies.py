"""Copies between the host and an accelerator, in either direction.

On CUDA they run on a side stream, so that they do not queue behind the program's later work.
Other devices copy in turn. torch is imported by whoever has a tensor to pass.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import cache
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor, device
    from torch.cuda import Event, Stream


def host_memory(nbytes: int, pinned: bool) -> np.ndarray:
    """torch recycles pinned memory, so asking for it again and again costs little."""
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

    return [torch.cuda.current_stream(device).record_event() for device in _cuda_devices(tensors)]


def start(copies: Sequence[tuple[Tensor, Tensor]], ready: Sequence[Event]) -> list[Event]:
    """Copy each (source, destination) once `ready` has passed. The events mark their end."""
    import torch

    streams = {on: _side_stream(on) for on in _cuda_devices(t for pair in copies for t in pair)}
    for stream, event in product(streams.values(), ready):
        stream.wait_event(event)
    for source, out in copies:
        far = out if source.is_cpu else source
        with torch.cuda.stream(streams[far.device]) if far.is_cuda else nullcontext():
            out.copy_(source, non_blocking=far.is_cuda)
    return [stream.record_event() for stream in streams.values()]


def wait(events: Iterable[Event]) -> None:
    for event in events:
        event.synchronize()


def _cuda_devices(tensors: Iterable[Tensor]) -> set[device]:
    return {tensor.device for tensor in tensors if tensor.is_cuda}


@cache
def _side_stream(on: device) -> Stream:
    import torch

    return torch.cuda.Stream(on)
