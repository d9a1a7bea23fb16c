"""Snapshots: copies of live tensors in host memory that is kept from one save to the next."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import numpy as np
import torch

from reshard.core import dtypes, torch_bridge
from reshard.core.boxes import Box, split
from reshard.core.errors import ReshardError
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import MemoryBlock
from reshard.storage.threads import run_all, thread_count
from reshard.training.layouts.local import Local
from reshard.training.transport import devices

# Memory is taken in pages, so that small tensors share one pinned allocation. The part of an
# ordinary page that is never written costs nothing.
_PAGE_BYTES = 256 << 20
_ALIGNMENT = 64
# One thread's copy: small enough to share out a single large tensor.
_COPY_BYTES = 64 << 20

Copy = tuple[torch.Tensor, np.ndarray]

_spare: dict[bool, list[np.ndarray]] = {}  # the last snapshot's pages, pinned and not
_copied = threading.Event()  # clear while an overlapped snapshot is still being taken
_guarded: WeakSet[Any] = WeakSet()


def _forget() -> None:
    global _copied
    _spare.clear()
    _copied = threading.Event()
    _copied.set()


_forget()
os.register_at_fork(after_in_child=_forget)


class _Arena:
    """Hands out memory in order, so that the same layout finds the same pages again."""

    def __init__(self, pinned: bool) -> None:
        self._pinned, self._old, self._used = pinned, _spare.pop(pinned, []), 0
        self.pages: list[np.ndarray] = []

    def take(self, nbytes: int) -> np.ndarray:
        if not self.pages or self._used + nbytes > len(self.pages[-1]):
            size = max(nbytes, _PAGE_BYTES)
            if not self._old or len(self._old[0]) != size:
                self._old = [devices.host_memory(size, self._pinned)]
            self.pages.append(self._old.pop(0))
            self._used = 0
        memory = self.pages[-1][self._used : self._used + nbytes]
        self._used += nbytes + -nbytes % _ALIGNMENT
        return memory


@dataclass
class Snapshot:
    """Only one exists at a time: the next takes over this one's memory."""

    #: Tensors that may be copied later, because only an optimizer's step changes them.
    stepped: Mapping[Local, torch.Tensor]
    _arenas: dict[bool, _Arena] = field(default_factory=dict)
    _now: list[Copy] = field(default_factory=list)
    _later: list[Copy] = field(default_factory=list)
    _versions: list[tuple[str, torch.Tensor, int]] = field(default_factory=list)
    _ready: list[Any] = field(default_factory=list)

    def reserve(self, local: Local, label: str) -> LazyTensor:
        """The tensor as it will be once it has been copied."""
        owner = self.stepped.get(local)
        if owner is not None and not owner.is_inference():
            self._versions.append((label, owner, owner._version))

        def block(view: torch.Tensor) -> MemoryBlock:
            if view.is_cuda not in self._arenas:
                self._arenas[view.is_cuda] = _Arena(pinned=view.is_cuda)
            memory = self._arenas[view.is_cuda].take(view.numel() * view.element_size())
            array = memory.view(torch_bridge.numpy_dtype(view.dtype)).reshape(view.shape)
            (self._now if owner is None else self._later).append((view, array))
            return MemoryBlock(array)

        return local.lazy(label, block)

    def take(self, optimizers: Iterable[torch.optim.Optimizer]) -> int:
        """Copy what cannot wait, and have the optimizers wait for the rest. Returns the bytes."""
        _spare.update({pinned: arena.pages for pinned, arena in self._arenas.items()})
        copied = _copy(self._now, devices.mark(view for view, _ in self._now))
        self._now = []
        if self._later:
            for optimizer in optimizers:
                if optimizer not in _guarded:  # for good: a hook cannot safely remove itself
                    optimizer.register_step_pre_hook(_await_copy)
                    _guarded.add(optimizer)
            self._ready = devices.mark(view for view, _ in self._later)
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


def _await_copy(*_: Any) -> None:
    _copied.wait()


def _copy(copies: list[Copy], ready: list[Any]) -> int:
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
    devices.to_host(from_devices, ready)
    run_all(
        lambda job: np.copyto(dtypes.as_bits(job[0]), dtypes.as_bits(job[1])), jobs, thread_count()
    )
    return sum(array.nbytes for _, array in copies)
