"""One rank's part of a save: its items into files, on threads, with the CRCs in the same pass."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from reshard.core import dtypes, tree
from reshard.core.boxes import Shape
from reshard.core.progress import Meter
from reshard.formats.codecs import pickle_writer, zip_writer
from reshard.formats.codecs.pickle_writer import Pickled
from reshard.formats.codecs.zip_writer import Member
from reshard.formats.dcp import commit
from reshard.formats.dcp.contents import ROW, SUM
from reshard.formats.dcp.holdings import Chunk, Holdings
from reshard.formats.dcp.plan import COMPARE, WRITE, Assignment
from reshard.formats.torch_save import writer as torch_save_writer
from reshard.storage.places import Place, Write
from reshard.storage.records import Summer
from reshard.storage.stream import slabs
from reshard.storage.threads import run_all, thread_count

# A rank's bytes are cut into about one file for each thread, within these bounds: a small file is
# not worth its sync, and a large one is slow to copy again when a transfer fails.
_FILE_BYTES = 32 << 20, 1 << 30
# What each thread holds of a tensor that cannot be written straight from its memory.
_SLAB_BYTES = 8 << 20
_DATA = b"a/data/0"


class Receipt(NamedTuple):
    """What a rank wrote."""

    files: list[tuple[str, int]]
    #: For each item in those files, its place among the rank's rows, and its row of the table.
    #: `file` and `sums` count from this rank's first.
    written: np.ndarray
    rows: np.ndarray
    sums: np.ndarray
    #: The CRC of each of the rank's rows that it wrote or was to compare.
    crcs: np.ndarray


class Job(NamedTuple):
    file: str | None  # None: the items are only summed
    items: list[int]
    nbytes: int


def jobs_for(held: Holdings, work: Assignment, rank: int, token: str, threads: int) -> list[Job]:
    """The files that this rank writes, and then its batches of replicas to compare."""
    sizes = [_nbytes(item) for item in held.items]
    writes = work.actions == WRITE
    share = sum(size for size, mine in zip(sizes, writes.tolist()) if mine) // threads
    target = min(max(share, _FILE_BYTES[0]), _FILE_BYTES[1])
    by_folder: dict[int, list[int]] = {}
    # Values come first in a file, so that one request fetches them all.
    order = np.argsort(held.rows[:, 3] > 0, kind="stable")
    for at, folder in zip(*(a[writes[order]].tolist() for a in (order, work.folder_of[order]))):
        by_folder.setdefault(folder, []).append(at)
    files = [
        Job(commit.file_name(work.folders[folder], rank, number, token), *batch)
        for folder, items in by_folder.items()
        for number, batch in enumerate(_batches(items, sizes, target))
    ]
    compared = _batches(np.flatnonzero(work.actions == COMPARE).tolist(), sizes, _FILE_BYTES[0])
    return sorted(files, key=lambda job: -job.nbytes) + [Job(None, *batch) for batch in compared]


def _nbytes(item: Chunk | Pickled) -> int:
    if isinstance(item, Chunk):
        return prod(item.box.sizes) * item.tensor.dtype.itemsize
    return len(item.data) + sum(tensor.nbytes for tensor in item.tensors)


def _batches(
    items: list[int], sizes: Sequence[int], target: int
) -> Iterator[tuple[list[int], int]]:
    start = nbytes = 0
    for stop, at in enumerate(items, 1):
        nbytes += sizes[at]
        if nbytes >= target or stop == len(items):
            yield items[start:stop], nbytes
            start, nbytes = stop, 0


def write(
    place: Place, held: Holdings, jobs: Sequence[Job], meter: Meter, memory: int | None = None
) -> Receipt:
    """Carry out the jobs. When this returns, the files and their names are durable."""
    files = [job for job in jobs if job.file]
    folders = [place / name for name in {str(job.file).partition("/")[0]: None for job in files}]
    crcs, threads = np.zeros(len(held.items), SUM), thread_count(place.remote)
    # A thread holds its slab, and the engine may hold a copy of what it reads into it.
    limit = min(memory // (2 * threads), _SLAB_BYTES) if memory else _SLAB_BYTES

    def run(job: Job) -> list[_Item]:
        if job.file is None:
            crcs[job.items] = [_content(held.items[at], None, None, limit).crc for at in job.items]
            return []
        with (place / job.file).create() as write:
            done = [_write_item(held.items[at], write, meter, limit) for at in job.items]
        crcs[job.items] = [item.running[-1] for item in done]
        return done

    meter.expect(sum(job.nbytes for job in files))
    for folder in folders:
        folder.make_folder()
    results = run_all(run, jobs, threads)
    for folder in folders:
        folder.sync_folder()
    return _receipt(files, results, crcs)


class _Item(NamedTuple):
    head: int
    size: int
    tail: int
    frame: int
    running: list[int]


def _receipt(files: Sequence[Job], results: Sequence[list[_Item]], crcs: np.ndarray) -> Receipt:
    sizes, rows = [], []
    sums: list[int] = []
    for number, (job, items) in enumerate(zip(files, results)):
        start = 0
        for head, size, tail, frame, running in items:
            rows.append((0, 0, start, size, len(sums), number, head, tail, frame))
            sums += running
            start += head + size + tail
        sizes.append((str(job.file), start))
    written = np.array([at for job in files for at in job.items], np.int64)
    return Receipt(sizes, written, np.array(rows, ROW), np.array(sums, SUM), crcs)


def _write_item(item: Chunk | Pickled, write: Write, meter: Meter, limit: int) -> _Item:
    if isinstance(item, Pickled):
        content = _content(item, write, meter, limit)
        meter.tick(len(item.data))
        return _Item(0, content.length, 0, 0, content.running)
    head, members, offset = _head(item.tensor.dtype, item.box.sizes)
    write(head)
    content = _content(item, write, meter, limit)
    size, crc = content.length, content.crc
    tail = zip_writer.descriptor(size, crc)
    members = (*members, Member(_DATA, offset, size, crc))
    tail += zip_writer.directory(members, len(head) + size + len(tail))
    write(tail)
    return _Item(len(head), size, len(tail), crc32(tail, crc32(head)), content.running)


def _content(item: Chunk | Pickled, write: Write | None, meter: Meter | None, limit: int) -> Summer:
    summer = Summer(write)
    if isinstance(item, Pickled):
        torch_save_writer.write_pickled(summer.add, item, meter.tick if meter else None)
        return summer
    label = item.tensor._label or tree.dotted(item.path)
    for slab in slabs(item.tensor, item.box, limit, label):
        summer.add(dtypes.as_bytes(slab))
        if meter:
            meter.tick(slab.nbytes)
    return summer


@lru_cache(maxsize=4096)
def _head(dtype: np.dtype, shape: Shape) -> tuple[bytes, tuple[Member, ...], int]:
    """A chunk's torch.save archive up to its elements, its members, and the next's offset."""
    pickled = pickle_writer.PROTOCOL_2 + pickle_writer.tensor(dtype, shape, 0) + pickle.STOP
    head, members = b"", []
    for name, data in ((b"a/data.pkl", pickled), (b"a/version", b"3\n")):
        members.append(member := Member(name, len(head), len(data), crc32(data)))
        head += zip_writer.header(name, len(data)) + data + zip_writer.descriptor(*member[2:])
    return head + zip_writer.header(_DATA, prod(shape) * dtype.itemsize), tuple(members), len(head)
