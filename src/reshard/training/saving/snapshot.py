"""Snapshots: copies of live tensors in host memory that is kept from one save to the next.

An overlapped snapshot puts a copy off only if the values of the call are safe until then (by
copy-on-write, or in a clone on their device), or if a checksum will show that they were not.
Optimizers wait for the copy, so an ordinary step neither copies on write nor fails the save.
"""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from reshard.core import device_copies, dtypes, torch_bridge
from reshard.core.boxes import Box, split
from reshard.core.device_copies import Page
from reshard.core.errors import ReshardError, listing
from reshard.core.lazy import LazyTensor
from reshard.core.packing import Arena
from reshard.core.pieces import MemoryBlock
from reshard.storage.threads import core_count, run_all
from reshard.training.layouts.local import Local
from reshard.training.live import fingerprints
from reshard.training.live.capture import Stepped
from reshard.training.saving import copy_on_write, in_flight

# Memory is taken in pages, so that small tensors share one pinned allocation. The part of a
# page that is not handed out is neither written nor pinned, and costs nothing.
_PAGE_BYTES = 256 << 20
# One thread's copy: small enough to share out a single large tensor.
_COPY_BYTES = 64 << 20
# Less than this is copied sooner than a thread starts.
_ONE_THREAD_BYTES = 1 << 20


class _Copy(NamedTuple):
    label: str
    view: torch.Tensor
    out: np.ndarray
    #: The view's memory, where numpy can address it.
    source: np.ndarray | None = None


_spare: dict[bool, list[Page]] = {}  # the last snapshot's pages, pinned and not
_cloned: Counter[torch.device] = Counter()  # the bytes that its clones left in torch's cache
_copied = threading.Event()  # clear while an overlapped snapshot still reads live memory
_taker: threading.Thread | None = None  # of the last snapshot


def _forget() -> None:
    global _copied
    _spare.clear()
    _copied = threading.Event()
    _copied.set()


_forget()
os.register_at_fork(after_in_child=_forget)


class _Pages:
    """Hands out memory in order, so that the same layout finds the same pages again."""

    def __init__(self, near: torch.device) -> None:
        self._near, self._pinned = near, near.type == "cuda"
        self._old = _spare.pop(self._pinned, [])
        self._used: dict[Page, Arena] = {}
        self._arena = Arena(np.empty(0, np.uint8))

    def take(self, like: torch.Tensor) -> np.ndarray:
        if like.nbytes > len(self._arena.free):
            size = max(like.nbytes, _PAGE_BYTES)
            if not self._old or len(self._old[0].memory) != size:
                self._old = [Page(size, self._pinned)]
            page = self._old.pop(0)
            self._arena = self._used[page] = Arena(page.memory)
        return self._arena.take(like.shape, torch_bridge.numpy_dtype(like.dtype))

    def close(self) -> None:
        """Pin what was handed out for a GPU's tensors, and leave the pages to the next snapshot."""
        _spare[self._pinned], self._old = list(self._used), []
        for page, arena in self._used.items() if self._pinned else ():
            page.pin(len(page.memory) - len(arena.free), self._near)


class Snapshot:
    """Only one exists at a time: the next takes over this one's memory."""

    def __init__(self, stepped: Mapping[Local, Stepped]) -> None:
        """`stepped` has the tensors whose copy is worth putting off."""
        self._stepped = stepped
        # The first snapshot may precede the first forward pass, whose memory would pass for room.
        self._knows_room = True in _spare
        self._pages: dict[bool, _Pages] = {}
        self._now: list[_Copy] = []
        self._wanted: list[tuple[Stepped, _Copy]] = []
        self._from_live: list[_Copy] = []
        self._from_clones: list[_Copy] = []
        self._checks: list[tuple[str, Callable[[], bool]]] = []
        self._ready: list[torch.cuda.Event] = []

    def reserve(self, local: Local, label: str) -> LazyTensor:
        """The tensor as it will be once it has been copied."""
        kind = self._stepped.get(local)

        def block(view: torch.Tensor) -> MemoryBlock:
            copy = _Copy(label, view, self._memory_for(view))
            if kind is None or (view.is_cuda and not self._knows_room):
                self._now.append(copy)
            else:
                self._wanted.append((kind, copy))
            return MemoryBlock(copy.out)

        return local.lazy(label, block)

    def take(self) -> int:
        """Copy what cannot wait, and secure the rest. Returns the bytes that were copied."""
        global _taker
        _taker = threading.current_thread()
        copy_on_write.reclaim()
        on_host, on_devices = [], []
        exposed = torch_bridge.exposed_storages()
        for kind, copy in sorted(self._wanted, key=lambda wanted: wanted[0]):
            if not torch_bridge.is_addressable(copy.view):
                on_devices.append((kind, copy))
            elif copy.out.ndim and copy_on_write.can_keep(copy.view, exposed):
                on_host.append(_addressed(copy))
            else:  # among them step counts, which cost less to copy than to keep
                self._now.append(copy)
        # Asking for an address counts as a write, so all are known before any storage is kept.
        self._now = [_addressed(copy) for copy in self._now]
        for copy in on_host:
            self._keep(copy)
        self._secure(on_devices)
        for pages in self._pages.values():
            pages.close()
        self._ready = device_copies.mark(c.view for c in self._now + [c for _, c in on_devices])
        copied = _copy(self._now, self._ready)
        self._stepped, self._now, self._wanted = {}, [], []
        if self._from_live:
            _hold_optimizers_back()
            _copied.clear()
        return copied

    def finish(self) -> None:
        """Copy the rest, in the background."""
        try:
            try:
                _copy(self._from_live, self._ready)
            finally:
                self._from_live = []
                _copied.set()
            _copy(self._from_clones, self._ready)
            changed = dict.fromkeys(label for label, holds in self._checks if not holds())
        finally:
            self._from_clones, self._checks = [], []
        if changed:
            raise ReshardError(
                f"{listing(changed)} changed outside an optimizer's step before the background "
                "save had copied it, so nothing was saved.",
                "Save this model without overlap=True.",
            )

    def _memory_for(self, view: torch.Tensor) -> np.ndarray:
        if view.is_cuda not in self._pages:
            self._pages[view.is_cuda] = _Pages(view.device)
        return self._pages[view.is_cuda].take(view)

    def _keep(self, copy: _Copy) -> None:
        if copy.source is None or not copy_on_write.keep(copy.view):
            self._now.append(copy)
            return
        self._from_live.append(copy)
        # Against a write that torch never hears of, through an address that it gave out earlier.
        noted, out = fingerprints.sample(copy.source), copy.out
        self._checks.append((copy.label, lambda: fingerprints.sample(out) == noted))

    def _secure(self, on_devices: list[tuple[Stepped, _Copy]]) -> None:
        devices = {copy.view.device for _, copy in on_devices}
        # Half, since NCCL's buffers and the longest batch may be still to come.
        room = {on: (device_copies.free_memory(on) + _cloned[on]) // 2 for on in devices}
        _cloned.clear()
        for kind, copy in on_devices:
            on = copy.view.device
            if (clone := _clone(copy.view, room[on] - _cloned[on])) is not None:
                _cloned[on] += clone.nbytes
                self._from_clones.append(copy._replace(view=clone))
            elif kind is Stepped.UNANNOUNCED:
                self._now.append(copy)
            else:
                self._watch(copy)

    def _watch(self, copy: _Copy) -> None:
        sums = fingerprints.sums(copy.view)  # queued ahead of whatever the program does next
        noted = self._memory_for(sums)
        self._from_live.append(copy)
        self._from_clones.append(_Copy(copy.label, sums, noted))
        self._checks.append((copy.label, partial(_has_sums, copy.out, noted)))


def _addressed(copy: _Copy) -> _Copy:
    if not torch_bridge.is_addressable(copy.view):
        return copy
    return _Copy(copy.label, copy.view, copy.out, torch_bridge.to_numpy(copy.view))


def _clone(view: torch.Tensor, room: int) -> torch.Tensor | None:
    if view.nbytes <= room:
        with suppress(torch.OutOfMemoryError):
            return view.clone(memory_format=torch.contiguous_format)
    return None


def _has_sums(array: np.ndarray, noted: np.ndarray) -> bool:
    return np.array_equal(fingerprints.sums(torch_bridge.from_numpy(array)).numpy(), noted)


@cache
def _hold_optimizers_back() -> None:
    """All of them, and for good: a hook cannot safely be removed while any may be stepping."""
    register_optimizer_step_pre_hook(torch.compiler.disable(_await_copy))


def _await_copy(*_: object) -> None:
    # Ctrl-C can come between a snapshot and the thread that was to finish it.
    while not _copied.is_set() and in_flight.is_running():
        _copied.wait(1)
    copy_on_write.reclaim()


def let_go() -> None:
    """For a program that has waited for its save, and may never step again."""
    if _copied.is_set() and threading.current_thread() is _taker:
        copy_on_write.reclaim()


def _copy(copies: list[_Copy], ready: list[torch.cuda.Event]) -> int:
    jobs, from_devices = [], []
    for _, view, out, source in copies:
        if source is None:
            from_devices.append((view, torch_bridge.from_numpy(out)))
        elif out.nbytes <= _COPY_BYTES:
            jobs.append((out, source))
        else:
            boxes = split(Box.whole(out.shape), _COPY_BYTES // out.itemsize)
            jobs += [(out[box.slices()], source[box.slices()]) for box in boxes]
    device_copies.wait(device_copies.start(from_devices, ready))
    total = sum(copy.out.nbytes for copy in copies)
    threads = core_count() if total > _ONE_THREAD_BYTES else 1
    run_all(lambda job: np.copyto(dtypes.as_bits(job[0]), dtypes.as_bits(job[1])), jobs, threads)
    return total
