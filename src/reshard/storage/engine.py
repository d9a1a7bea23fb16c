"""The copy engine: pieces of files into memory, on threads, checked in the same pass.

A read becomes tasks, each one span of one record. Tasks that lie together in a file make a job,
which one thread carries out. A contiguous run goes straight into the destination; anything that
is strided or cast goes through a small window.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reshard.core import collector, dtypes, lazy, pieces
from reshard.core.boxes import Shape, put
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Medium, Piece, Read, Tick, deliver
from reshard.storage.places import ReadInto, Source
from reshard.storage.records import Record
from reshard.storage.tally import Tally
from reshard.storage.threads import run_all, run_requests, thread_count

# One job, and so one request to an object store. Each thread holds at most one job's bytes.
_JOB_BYTES = 8 << 20
# One strided or cast task: it should still be in the CPU's cache when it is copied out.
_WINDOW_BYTES = 1 << 20
# Reading through a gap this small is cheaper than another system call or request.
_GAP_BYTES = 64 << 10
# A job of tasks smaller than this, on average, is read in one call.
_TINY_BYTES = 32 << 10


class Stored(NamedTuple):
    record: Record
    offset: int  # of the block's first element in the record, in bytes
    strides: Shape  # in bytes


class FileBlock:
    """A block in a file. A subclass may put off `_find` until the block is first needed."""

    __slots__ = ("_stored", "dtype", "source")

    def __init__(self, dtype: np.dtype, source: Source, stored: Stored | None = None) -> None:
        self.dtype, self.source, self._stored = dtype, source, stored

    @property
    def medium(self) -> Medium:
        return _FILES

    def locate(self, label: str) -> Stored:
        if self._stored is None:
            self._stored = self._find(label)
        return self._stored

    def _find(self, label: str) -> Stored:
        raise TypeError("a FileBlock needs either its location or a way to find it")


class _Task(NamedTuple):
    position: int  # in the file, of the first byte that will be read
    end: int
    record: Record
    start: int  # in the record, of the first byte that is wanted
    stop: int
    out: np.ndarray | memoryview  # a memoryview takes the bytes as they are
    strides: Shape
    read: Read


class Relay(ABC):
    """A medium whose reads end in reads of files, and so count towards a call's tally."""

    @abstractmethod
    def carry_out(self, reads: Sequence[Read], tick: Tick | None, tally: Tally) -> None: ...

    def copy(self, reads: Sequence[Read], tick: Tick | None) -> None:
        self.carry_out(reads, tick, tally := Tally())
        tally.settle()


class _Files(Relay):
    def check(self, wanted: Sequence[tuple[Piece, str]]) -> None:
        def check_one(want: tuple[Piece, str]) -> None:
            record = _block(want[0]).locate(want[1]).record
            record.source.require(record.start, record.start + record.length, want[1])

        if remote := _has_remote([piece for piece, _ in wanted]):
            sources = dict.fromkeys(_block(piece).source for piece, _ in wanted)
            run_requests(lambda one: one.size(), list(sources), remote)  # or all wait for one file
        run_requests(check_one, wanted, remote)

    def carry_out(self, reads: Sequence[Read], tick: Tick | None, tally: Tally) -> None:
        _from_files(reads, tick, tally)


_FILES = _Files()


def is_remote(tensor: LazyTensor) -> bool:
    return are_remote(lazy.pieces_of(tensor))


def are_remote(found: Iterable[Piece]) -> bool:
    block = next(lazy.stored_blocks(found), None)
    return isinstance(block, FileBlock) and block.source.remote


def copy(reads: Sequence[Read], tick: Tick | None, tally: Tally) -> None:
    """`pieces.copy`, for a call that copies many times or on many ranks, then settles `tally`."""
    for medium, group in pieces.by_medium(reads).items():
        if isinstance(medium, Relay):
            medium.carry_out(group, tick, tally)
        else:
            medium.copy(group, tick)


def _from_files(reads: Sequence[Read], tick: Tick | None, tally: Tally) -> None:
    remote = _has_remote([read.piece for read in reads])
    if remote:
        collector.end_pause()
        _FILES.check([(read.piece, read.label) for read in reads])
    by_source: dict[Source, list[_Task]] = {}
    for read in reads:
        for task in _tasks(read):
            by_source.setdefault(task.record.source, []).append(task)
    jobs = [job for tasks in by_source.values() for job in _jobs(tasks)]
    readers: dict[int, _Reader] = defaultdict(lambda: _Reader(tally))  # by thread

    def run(job: list[_Task]) -> None:
        readers[threading.get_ident()].run(job)
        if tick:
            tick(sum(task.out.nbytes for task in job))

    # The kernel's own read-ahead serves a cold disk better than hints do, which fill small pages.
    run_all(run, jobs, thread_count(remote))
    for source, tasks in by_source.items():
        if tasks[0].record.running is None:  # no block checksum would show a replaced file
            source.confirm()


def _has_remote(found: list[Piece]) -> bool:
    return any(source.remote for source in {_block(piece).source for piece in found})


def _block(piece: Piece) -> FileBlock:
    return piece.block  # type: ignore[return-value]


def _tasks(read: Read) -> list[_Task]:
    piece, out, label = read
    block = _block(piece)
    record, base, block_strides = block.locate(label)
    offset, strides = piece.strided(block_strides)
    if not piece.casts and out.dtype == block.dtype and _same_run(out, strides):
        return _straight_tasks(read, record, base + offset)
    return list(_window_tasks(read, record, base + offset, strides))


def _task(
    read: Read, record: Record, start: int, stop: int, out: np.ndarray | memoryview, strides: Shape
) -> _Task:
    low, high = record.widen(start, stop)
    return _Task(record.start + low, record.start + high, record, start, stop, out, strides, read)


def _straight_tasks(read: Read, record: Record, start: int) -> list[_Task]:
    memory, tasks = dtypes.as_bytes(read.out), []
    while len(memory) > (room := _JOB_BYTES - start % _JOB_BYTES):
        tasks.append(_task(read, record, start, start + room, memory[:room], ()))
        memory, start = memory[room:], start + room
    return [*tasks, _task(read, record, start, start + len(memory), memory, ())] if memory else []


def _window_tasks(read: Read, record: Record, start: int, strides: Shape) -> Iterator[_Task]:
    piece, out, _ = read
    for dim, stride in enumerate(strides):
        if stride < 0:
            start += stride * (out.shape[dim] - 1)
            out, strides = np.flip(out, dim), put(strides, dim, -stride)
    slabs = list(_slabs(start, out, strides, piece.block.dtype.itemsize))
    for (at, length, part), following in zip(slabs, [*(slab[0] for slab in slabs[1:]), 0]):
        # Reading on to the next slab leaves no gap for the tally to come back for.
        near = 0 < following - (at + length) <= _GAP_BYTES
        yield _task(read, record, at, following if near else at + length, part, strides)


def _same_run(out: np.ndarray, strides: Shape) -> bool:
    """Whether the stored elements and `out` are both one run of memory, in the same order."""
    if not out.flags.c_contiguous:
        return False
    return strides == out.strides or all(
        size == 1 or a == b for size, a, b in zip(out.shape, strides, out.strides)
    )


def _slabs(
    start: int, out: np.ndarray, strides: Shape, itemsize: int
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Cut a strided read, across its widest stride, until each part spans at most one window."""
    length = itemsize + sum((size - 1) * stride for size, stride in zip(out.shape, strides))
    dims = [dim for dim, size in enumerate(out.shape) if size > 1]
    dim = max(dims, key=strides.__getitem__, default=None)
    if dim is None or strides[dim] == 0:
        yield start, length, out
        return
    row = length - (out.shape[dim] - 1) * strides[dim]
    sparse = strides[dim] - row > _GAP_BYTES
    if length <= _WINDOW_BYTES and not sparse:
        yield start, length, out
        return
    step = 1 if sparse else max((_WINDOW_BYTES - row) // strides[dim] + 1, 1)
    for at in range(0, out.shape[dim], step):
        part = out[(*[slice(None)] * dim, slice(at, at + step))]
        yield from _slabs(start + at * strides[dim], part, strides, itemsize)


def _jobs(tasks: list[_Task]) -> Iterator[list[_Task]]:
    tasks.sort(key=lambda task: task.record.start + task.start)
    job: list[_Task] = []
    end = 0
    for task in tasks:
        if job and (task.position - end > _GAP_BYTES or task.end - job[0].position > _JOB_BYTES):
            yield job
            job, end = [], 0
        job.append(task)
        end = max(end, task.end)
    yield job


def _span(job: list[_Task]) -> tuple[int, int]:
    return min(task.position for task in job), max(task.end for task in job)


class _Reader:
    """One thread's part. Its window has the checked bytes read last, for the next task to share."""

    _read_into: ReadInto

    def __init__(self, tally: Tally) -> None:
        self._tally, self._memory = tally, memoryview(b"")
        self._record: Record | None = None
        self._low = self._high = 0

    def run(self, job: list[_Task]) -> None:
        start, stop = _span(job)
        at_once = stop - start < len(job) * _TINY_BYTES
        with job[0].record.source.reader(start, stop, at_once) as self._read_into:
            for task in job:
                piece, _, label = task.read
                if isinstance(task.out, memoryview):
                    self._straight(task, task.out)
                else:
                    data = self._window(task, task.start, task.stop)
                    values = np.ndarray(task.out.shape, piece.block.dtype, data, 0, task.strides)
                    deliver(values, task.out, piece.casts, label)

    def _straight(self, task: _Task, out: memoryview) -> None:
        """Whole checksum blocks go straight into `out`, and ragged ends through the window."""
        record, start, stop = task.record, task.start, task.stop
        if task.end - task.position == stop - start:
            self._read(task, start, out)
            return
        first = min(start + -start % record.block, stop)
        last = stop if stop == record.length else max(stop - stop % record.block, first)
        if start < first:
            out[: first - start] = self._window(task, start, first)
        if first < last:
            self._read(task, first, out[first - start : last - start])
        if last < stop:
            out[last - start :] = self._window(task, last, stop)

    def _window(self, task: _Task, start: int, stop: int) -> memoryview:
        record = task.record
        shared = record is self._record and self._low <= start < self._high
        if not shared or stop > self._high:
            low, high = record.widen(start, stop)
            kept = self._memory[start - self._low : self._high - self._low] if shared else b""
            low = start if shared else low
            if len(self._memory) < high - low:
                self._memory = np.empty(high - low + record.block, np.uint8).data
            self._record = None  # until the read has succeeded
            self._memory[: len(kept)] = kept
            self._read(task, low + len(kept), self._memory[len(kept) : high - low])
            self._record, self._low, self._high = record, low, high
        return self._memory[start - self._low : stop - self._low]

    def _read(self, task: _Task, start: int, buffer: memoryview) -> None:
        record, label = task.record, task.read.label
        if (crc := record.read(self._read_into, start, buffer, label)) is not None:
            self._tally.add(record, (start, start + len(buffer), crc), label)
        elif not record.has_checksum and record.source.crc is not None:
            self._tally.add_to_file(record.source, record.start + start, buffer)
