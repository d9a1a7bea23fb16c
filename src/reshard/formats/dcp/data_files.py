"""One rank's part of a save: its items into files, on threads, with the CRCs in the same pass."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from reshard.core import collector, packing
from reshard.core.boxes import Shape
from reshard.core.pieces import Tick
from reshard.core.progress import Meter
from reshard.formats.codecs import pickle_writer, zip_writer
from reshard.formats.codecs.pickle_writer import Pickled
from reshard.formats.codecs.zip_writer import Entry
from reshard.formats.dcp import commit
from reshard.formats.dcp.contents import ROW, SUM
from reshard.formats.dcp.holdings import Holdings
from reshard.formats.dcp.plan import COMPARE, WRITE, Assignment
from reshard.formats.torch_save import writer as torch_save_writer
from reshard.storage import stream
from reshard.storage.places import Place, Write
from reshard.storage.records import Summer
from reshard.storage.stream import Region
from reshard.storage.tally import Tally
from reshard.storage.threads import run_all, thread_count

# A rank's bytes are cut into about one file for each thread, within these bounds: a small file is
# not worth its sync, and a large one is slow to copy again when a transfer fails.
_FILE_BYTES = 32 << 20, 1 << 30
# What each thread holds of tensors that cannot be written straight from their memory.
_THREAD_BYTES = 16 << 20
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


class Batch(NamedTuple):
    """The items that one thread takes at a time."""

    file: str | None  # None: the items are only summed
    items: list[int]
    nbytes: int


def batches_for(
    held: Holdings, work: Assignment, rank: int, token: str, threads: int, first: int
) -> list[Batch]:
    """This rank's files, numbered from `first`, and then its batches of replicas to compare."""
    sizes = [_nbytes(item) for item in held.items]
    writes = work.actions == WRITE
    share = sum(size for size, mine in zip(sizes, writes.tolist()) if mine) // threads
    target = min(max(share, _FILE_BYTES[0]), _FILE_BYTES[1])
    by_folder: dict[int, list[int]] = {}
    # Values come first in a file, so that one request fetches them all.
    order = np.argsort(held.rows[:, 3] > 0, kind="stable")
    for at, folder in zip(*(a[writes[order]].tolist() for a in (order, work.folder_of[order]))):
        by_folder.setdefault(folder, []).append(at)

    def packed(items: list[int], limit: int) -> Iterator[tuple[list[int], int]]:
        for batch in packing.batches(items, sizes.__getitem__, limit):
            yield batch, sum(sizes[at] for at in batch)

    files = [
        Batch(commit.file_name(work.folders[folder], rank, number, token), *batch)
        for folder, items in by_folder.items()
        for number, batch in enumerate(packed(items, target), first)
    ]
    compared = packed(np.flatnonzero(work.actions == COMPARE).tolist(), _FILE_BYTES[0])
    return sorted(files, key=lambda file: -file.nbytes) + [Batch(None, *one) for one in compared]


def _nbytes(item: Region | Pickled) -> int:
    if isinstance(item, Region):
        return item.nbytes
    return len(item.data) + len(item.original) + sum(tensor.nbytes for tensor in item.tensors)


def write(
    place: Place,
    held: Holdings,
    batches: Sequence[Batch],
    meter: Meter,
    tally: Tally,
    memory: int | None = None,
) -> Receipt:
    """When this returns, the batches' files and their names are durable."""
    files = [batch for batch in batches if batch.file]
    folders = [place / name for name in {str(one.file).partition("/")[0]: None for one in files}]
    crcs, threads = np.zeros(len(held.items), SUM), thread_count(place.remote)
    share = min(memory // threads, _THREAD_BYTES) if memory else _THREAD_BYTES

    def run(batch: Batch) -> list[_Item]:
        items = [held.items[at] for at in batch.items]
        wanted = (t for one in items for t in (one.tensors if isinstance(one, Pickled) else [one]))
        with stream.reading(wanted, share, tally=tally, ahead=None) as arrays:
            if batch.file is None:
                crcs[batch.items] = [_content(it, arrays, None, lambda _: None).crc for it in items]
                return []
            with (place / batch.file).create() as write:
                done = [_write_item(item, arrays, write, meter.tick) for item in items]
        crcs[batch.items] = [item.running[-1] for item in done]
        return done

    if place.remote:
        collector.end_pause()
    meter.expect(sum(file.nbytes for file in files))
    for folder in folders:
        folder.make_folder()
    results = run_all(run, batches, threads)
    for folder in folders:
        folder.sync_folder()
    return _receipt(files, results, crcs)


class _Item(NamedTuple):
    head: int
    size: int
    tail: int
    frame: int
    running: list[int]


def _receipt(files: Sequence[Batch], results: Sequence[list[_Item]], crcs: np.ndarray) -> Receipt:
    sizes, rows = [], []
    sums: list[int] = []
    for number, (file, items) in enumerate(zip(files, results)):
        start = 0
        for head, size, tail, frame, running in items:
            rows.append((0, 0, start, size, len(sums), number, head, tail, frame))
            sums += running
            start += head + size + tail
        sizes.append((str(file.file), start))
    written = np.array([at for file in files for at in file.items], np.int64)
    return Receipt(sizes, written, np.array(rows, ROW), np.array(sums, SUM), crcs)


def _write_item(
    item: Region | Pickled, arrays: Iterator[np.ndarray], write: Write, tick: Tick
) -> _Item:
    if isinstance(item, Pickled):
        content = _content(item, arrays, write, tick)
        tick(len(item.data) + len(item.original))
        return _Item(0, content.length, 0, 0, content.running)
    frame = _frame(item.tensor.dtype, item.box.sizes)
    write(frame.head)
    content = _content(item, arrays, write, tick)
    write(tail := frame.tail(content.crc))
    return _Item(
        len(frame.head), content.length, len(tail), crc32(tail, frame.crc), content.running
    )


def _content(
    item: Region | Pickled, arrays: Iterator[np.ndarray], write: Write | None, tick: Tick
) -> Summer:
    summer = Summer(write)
    if isinstance(item, Pickled):
        torch_save_writer.write_pickled(summer.add, item, arrays, tick)
    else:
        for data in stream.bytes_of(item, arrays, tick):
            summer.add(data)
    return summer


class _Frame(NamedTuple):
    """The torch.save archive around the elements of a chunk."""

    head: bytes
    crc: int  # of the head
    #: What follows the elements, cut where their CRC stands.
    around_crc: list[bytes]

    def tail(self, crc: int) -> bytes:
        return crc.to_bytes(4, "little").join(self.around_crc)


@lru_cache(maxsize=4096)
def _frame(dtype: np.dtype, shape: Shape) -> _Frame:
    pickled = pickle_writer.PROTOCOL_2 + pickle_writer.tensor(dtype, shape, 0) + pickle.STOP
    head, members, size = b"", [], prod(shape) * dtype.itemsize
    for name, data in ((b"a/data.pkl", pickled), (b"a/version", b"3\n")):
        members.append(member := Entry(name, len(head), len(data), crc32(data)))
        head += zip_writer.header(name, len(data)) + data + zip_writer.descriptor(*member[2:])
    members.append(Entry(_DATA, len(head), size, 0))
    head += zip_writer.header(_DATA, size)
    return _Frame(head, crc32(head), zip_writer.ending(members, len(head) + size))
