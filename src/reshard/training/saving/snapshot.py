"""Snapshots: copies of live tensors in host memory that is kept from one save to the next."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from weakref import WeakSet

import numpy as np
import torch

from reshard.core import device_copies, dtypes, torch_bridge
from reshard.core.boxes import Box, split
from reshard.core.errors import ReshardError
from reshard.core.lazy import LazyTensor
from reshard.core.packing import Arena
from reshard.core.pieces import MemoryBlock
from reshard.storage.threads import run_all, thread_count
from reshard.training.layouts.local import Local

# Memory is taken in pages, so that small tensors share one pinned allocation. The part of an
# ordinary page that is never written costs nothing.
_PAGE_BYTES = 256 << 20
# One thread's copy: small enough to share out a single large tensor.
_COPY_BYTES = 64 << 20

Copy = tuple[torch.Tensor, np.ndarray]

_spare: dict[bool, list[np.ndarray]] = {}  # the last snapshot's pages, pinned and not
_copied = threading.Event()  # clear while an overlapped snapshot is still being taken
_guarded: WeakSet[torch.optim.Optimizer] = WeakSet()


def _forget() -> None:
    global _copied
    _spare.clear()
    _copied = threading.Event()
    _copied.set()


_forget()
os.register_at_fork(after_in_child=_forget)


class _Pages:
    """Hands out memory in order, so that the same layout finds the same pages again."""

    def __init__(self, pinned: bool) -> None:
        self._pinned, self._old = pinned, _spare.pop(pinned, [])
        self._arena = Arena(np.empty(0, np.uint8))
        self.used: list[np.ndarray] = []

    def take(self, like: torch.Tensor) -> np.ndarray:
        if like.nbytes > len(self._arena.free):
            size = max(like.nbytes, _PAGE_BYTES)
            if not self._old or len(self._old[0]) != size:
                self._old = [device_copies.host_memory(size, self._pinned)]
            self.used.append(self._old.pop(0))
            self._arena = Arena(self.used[-1])
        return self._arena.take(like.shape, torch_bridge.numpy_dtype(like.dtype))


@dataclass
class Snapshot:
    """Only one exists at a time: the next takes over this one's memory."""

    #: Tensors that may be copied later, because only an optimizer's step changes them.
    stepped: Mapping[Local, torch.Tensor]
    _pages: dict[bool, _Pages] = field(default_factory=dict)
    _now: list[Copy] = field(default_factory=list)
    _later: list[Copy] = field(default_factory=list)
    _versions: list[tuple[str, torch.Tensor, int]] = field(default_factory=list)
    _ready: list[torch.cuda.Event] = field(default_factory=list)

    def reserve(self, local: Local, label: str) -> LazyTensor:
        """The tensor as it will be once it has been copied."""
        owner = self.stepped.get(local)
        if owner is not None and not owner.is_inference():
            self._versions.append((label, owner, owner._version))

        def block(view: torch.Tensor) -> MemoryBlock:
            if view.is_cuda not in self._pages:
                self._pages[view.is_cuda] = _Pages(pinned=view.is_cuda)
            array = self._pages[view.is_cuda].take(view)
            (self._now if owner is None else self._later).append((view, array))
            return MemoryBlock(array)

        return local.lazy(label, block)

    def take(self, optimizers: Iterable[torch.optim.Optimizer]) -> int:
        """Copy what cannot wait, and have the optimizers wait for the rest. Returns the bytes."""
        _spare.update({pinned: pages.used for pinned, pages in self._pages.items()})
        copied = _copy(self._now, device_copies.mark(view for view, _ in self._now))
        self._now = []
        if self._later:
            for optimizer in optimizers:
                if optimizer not in _guarded:  # for good: a hook cannot safely remove itself
                    optimizer.register_step_pre_hook(_await_copy)
                    _guarded.add(optimizer)
            self._ready = device_copies.mark(view for view, _ in self._later)
            _copied.clear()
        return copied

    def finish(self) -> None:
        """Copy the rest, in the background."""
        try:
            _copy(self._later, self._ready)
            changed = [name for name, owner, was in self._versions if owner._version != was]
        finally:
            self._later, self._versions = [], []
            _copied.set()
        if changed:
            raise ReshardError(
                f"{changed[0]} was changed outside an optimizer step while it was being copied, so "
                "nothing was saved.",
                "Save this model without overlap=True.",
            )


def _await_copy(*_: object) -> None:
    _copied.wait()


def _copy(copies: list[Copy], ready: list[torch.cuda.Event]) -> int:
    jobs, from_devices = [], []
    for view, array in copies:
        if not torch_bridge.is_addressable(view):
            from_devices.append((view, torch_bridge.from_numpy(array)))
        elif array.nbytes <= _COPY_BYTES:
            jobs.append((array, torch_bridge.to_numpy(view)))
        else:
            source = torch_bridge.to_numpy(view)
            boxes = split(Box.whole(array.shape), _COPY_BYTES // array.itemsize)
            jobs += [(array[box.slices()], source[box.slices()]) for box in boxes]
    device_copies.wait(device_copies.start(from_devices, ready))
    run_all(
        lambda job: np.copyto(dtypes.as_bits(job[0]), dtypes.as_bits(job[1])), jobs, thread_count()
    )
    return sum(array.nbytes for _, array in copies)
