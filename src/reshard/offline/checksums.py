"""The checksums that a checkpoint's files keep for what is not tensor data.

Readers check only what they need. `verify` wants the rest too: every member of a zip, the copies
that other ranks saved, and the wrapping around each of DCP's chunks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from zlib_ng.zlib_ng import crc32

from reshard.core import limits
from reshard.core.errors import ReshardError, damaged
from reshard.formats.codecs import zip_reader
from reshard.formats.dcp import foreign, own
from reshard.formats.dcp.foreign_chunks import StockItems
from reshard.formats.dcp.foreign_metadata import Location, TensorItem
from reshard.storage.places import Place, Source
from reshard.storage.records import Record

#: Raises for damage that it sees itself, and returns labelled records that are yet to be read.
Check = Callable[[], list[tuple[Record, str]]]


def of_file(file: Place) -> Check:
    """For a torch.save file. Any other has no checksums, or is for its reader to complain of."""
    return lambda: _members(file, 0, file.size(), "")


def of_dcp(folder: Place) -> Iterator[Check]:
    """For the DCP checkpoint in a folder, if there is one."""
    if items := own.open_items(folder):
        stock = items.header.stock_start, items.header.stock_bytes, items.header.stock_crc
        yield lambda: [(Record(items.metadata, *stock), "the part that stock DCP reads")]
        for number in range(len(items.contents.files)):
            yield partial(_frames, items, number)
        return
    stock_items = StockItems(folder)
    for part in foreign.read_parts(folder):
        for key, item in part.items.items():
            is_tensor = isinstance(item, TensorItem)
            for at in item.chunks.values() if isinstance(item, TensorItem) else [item]:
                if at:
                    yield partial(_item, stock_items, key, at, is_tensor)


def _frames(items: own.IndexedItems, number: int) -> list[tuple[Record, str]]:
    table, file = items.contents.table, items.folder / items.contents.files[number][0]
    rows = table[(table["file"] == number) & (table["head"] > 0)]
    for start, head, size, tail, frame in rows[["start", "head", "size", "tail", "frame"]].tolist():
        end = start + head + size
        if crc32(file.read(end, end + tail), crc32(file.read(start, start + head))) != frame:
            raise damaged(file, f"the zip headers of the chunk at byte {start:,} fail their CRC-32")
    return []


def _item(items: StockItems, key: str, at: Location, is_tensor: bool) -> list[tuple[Record, str]]:
    if is_tensor and at.transforms:
        return []  # the tensor's own check decompresses it, and that once is enough
    try:
        source, start, length = items.opened(key, at, limits.DECOMPRESSED_BYTES)
    except ReshardError:  # reading the tensor or the value reports this
        return []
    return _members(source, start, length, key)


def _members(source: Source, start: int, length: int, key: str) -> list[tuple[Record, str]]:
    if source.read(start, start + min(length, len(zip_reader.SIGNATURE))) != zip_reader.SIGNATURE:
        return []
    archive = zip_reader.ZipDirectory(source, start, length)
    members = archive.members.items()
    return [
        (archive.record(member), f"{key} ({name})" if key else name) for name, member in members
    ]
