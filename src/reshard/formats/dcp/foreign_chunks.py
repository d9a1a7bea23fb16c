"""The items in stock DCP's data files. A chunk's own header is read when the chunk is needed."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from reshard.core import dtypes, lazy, limits
from reshard.core.boxes import Box, Shape
from reshard.core.errors import UnsupportedError, damaged, listing, parsing
from reshard.core.lazy import LazyTensor
from reshard.core.subclasses import packed
from reshard.core.subclasses.packed import Packed, Sealed
from reshard.core.values import Opaque
from reshard.formats import diagnosis, hugging_face, safetensors, torch_save
from reshard.formats.codecs import zip_reader
from reshard.formats.dcp.foreign_metadata import Location
from reshard.formats.torch_save.containers import read_zip
from reshard.storage.compressed import Compressed
from reshard.storage.engine import FileBlock, Stored
from reshard.storage.places import Place, Source
from reshard.storage.records import Record

# More than the zip around a chunk ever takes.
_WRAPPING_BYTES = 1 << 20
# More than it takes around a plain one, and less than a subclass adds to that.
_PLAIN_WRAPPING_BYTES = 1720
# One read of an item this small is cheaper than one at each end of it.
_SMALL_BYTES = 32 << 10
_CRC_BYTES = 4
# What follows the CRC in a zip directory entry: the member's sizes, and where it lies.
_ENTRY_REST_BYTES = 26


class _Layout(NamedTuple):
    """A chunk's zip, which is the same for all chunks of one shape but for the data and its CRC."""

    head: bytes  # all that comes before the data, the pickle included
    crc_at: int
    entry_rest: bytes
    stored: Stored


class StockItems:
    """Reads the items of one checkpoint."""

    def __init__(self, folder: Place) -> None:
        self.folder = folder
        self._layouts: dict[tuple, _Layout] = {}
        self._blobs: dict[tuple[str, int], tuple[dict[str, LazyTensor], dict[str, Any]]] = {}

    def value(self, key: str, location: Location) -> Any:
        return torch_save.read_tree(*self.opened(key, location, limits.DECOMPRESSED_BYTES))

    def chunk(self, key: str, dtype: np.dtype, box: Box, location: Location) -> FileBlock:
        return Chunk(dtype, self.folder / location.file, self, key, box, location)

    def opened(self, key: str, location: Location, limit: int) -> tuple[Source, int, int]:
        """The source, start and length of an item's bytes, decompressed."""
        file, (_, start, length, transforms) = self.folder / location.file, location
        if start + length > file.size() and (
            error := diagnosis.placeholder(file, file.head(diagnosis.HEAD_BYTES))
        ):
            raise error
        file.require(start, start + length, key)
        if not transforms:
            return file, start, length
        if len(transforms) > 1 or not transforms[0].startswith("stream.zstd/"):
            raise UnsupportedError(
                f"{key!r} was saved through {listing(transforms)}, and reshard can undo only zstd.",
                "Load it with stock DCP and that extension, and save it without.",
                file,
            )
        plain = Compressed(file, start, length, "zstd", limit)
        return plain, 0, plain.size()

    def find(self, chunk: Chunk) -> Stored:
        limit = chunk.box.volume * chunk.dtype.itemsize + _WRAPPING_BYTES
        source, start, length = self.opened(chunk.key, chunk.location, limit)
        kind = chunk.dtype, chunk.box.sizes, length
        if kind in self._layouts and (found := _alike(self._layouts[kind], source, start, length)):
            return found
        with parsing(source, f"DCP data file, at {chunk.key!r}"):
            first = source.read(start, min(start + diagnosis.HEAD_BYTES, source.size()))
            if not first.startswith(zip_reader.SIGNATURE):
                if safetensors.starts_like(first):
                    return checked(self._in_blob(chunk, source, start), chunk)
                return checked(torch_save.read_tree(source, start, length), chunk)
            archive = zip_reader.ZipDirectory(source, start, length)
            stored = checked(read_zip(archive)[0], chunk)
            if layout := _layout(archive, stored):
                self._layouts[kind] = layout
            return stored

    def _in_blob(self, chunk: Chunk, source: Source, start: int) -> LazyTensor:
        """In the safetensors variant, all of a file's tensors point to the start of one blob."""
        blob = chunk.location.file, start
        if blob not in self._blobs:
            tensors, metadata = safetensors.read_tensors(source, start)
            self._blobs[blob] = tensors, hugging_face.saved_offsets(metadata)
        tensors, offsets = self._blobs[blob]
        if tuple(offsets.get(chunk.key) or chunk.box.offsets) != chunk.box.offsets:
            raise damaged(
                source,
                f"it should hold the part {chunk.box} of {chunk.key!r}, and holds another part",
            )
        return tensors[chunk.key]


class Chunk(FileBlock, Sealed):
    __slots__ = ("_items", "_shard", "box", "key", "location")

    def __init__(
        self,
        dtype: np.dtype,
        file: Place,
        items: StockItems,
        key: str,
        box: Box,
        location: Location,
    ) -> None:
        super().__init__(dtype, file)
        self._items, self.key, self.box, self.location = items, key, box, location
        self._shard: Packed | None = None

    def _find(self, label: str) -> Stored:
        if self._shard:
            raise packed.not_plain(self._shard, self.key)
        return self._items.find(self)

    def unsealed(self, look: bool) -> Packed | None:
        around = self.location.length - self.box.volume * self.dtype.itemsize
        is_usual = self.location.transforms or 0 <= around <= _PLAIN_WRAPPING_BYTES
        if self._shard is None and (look or not is_usual):
            with suppress(UnsupportedError):  # `checked` notes a shard, and then refuses it
                self.locate(self.key)
        return self._shard


def checked(tensor: Any, chunk: Chunk) -> Stored:
    """Where the chunk's elements are, provided that it is what the metadata says."""
    if isinstance(tensor, Opaque):
        raise UnsupportedError(
            f"{chunk.key!r} was saved as {tensor.name}, a class that reshard cannot read without "
            "running its code.",
            "Load it with stock DCP, turn it into a plain tensor, and save that.",
            chunk.source,
        )
    sizes = chunk.box.sizes
    if tensor.dtype != chunk.dtype or _squeezed(tensor.shape) != _squeezed(sizes):
        raise damaged(
            chunk.source,
            f"the metadata expects {dtypes.name_of(chunk.dtype)} of shape {sizes} for "
            f"{chunk.key!r}, and the file has {dtypes.name_of(tensor.dtype)} of shape "
            f"{tensor.shape}",
        )
    (piece,) = lazy.pieces_of(tensor)
    if isinstance(piece.block, Packed):
        chunk._shard = piece.block
        raise packed.not_plain(piece.block, chunk.key)
    if not isinstance(piece.block, FileBlock) or piece.casts:
        raise TypeError("the chunk is not a CPU tensor")
    record, offset, strides = piece.block.locate(chunk.key)
    # Megatron's stacked layers have dimensions of size one that their chunks may lack.
    kept = iter([stride for stride, size in zip(strides, tensor.shape) if size != 1])
    return Stored(record, offset, tuple([0 if size == 1 else next(kept) for size in sizes]))


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _layout(archive: zip_reader.ZipDirectory, stored: Stored) -> _Layout | None:
    source, start = archive.source, archive.start
    data = [member for name, member in archive.members.items() if "/data/" in name]
    head = stored.record.start - start
    if len(data) != 1 or stored.record.source is not source or head > _SMALL_BYTES:
        return None
    if any(m.header > head for name, m in archive.members.items() if name.endswith("/data.pkl")):
        return None
    rest = archive.bytes_at(data[0].crc_at + _CRC_BYTES, _ENTRY_REST_BYTES)
    return _Layout(archive.bytes_at(0, head), data[0].crc_at, rest, stored)


def _alike(layout: _Layout, source: Source, start: int, length: int) -> Stored | None:
    """Locate a chunk with no parsing, if its bytes show that it has this layout."""
    head, crc_at, entry_rest, stored = layout
    entry_end = crc_at + _CRC_BYTES + _ENTRY_REST_BYTES
    if length <= _SMALL_BYTES:
        first = source.read(start, start + entry_end)
        entry = first[crc_at:]
    else:
        first = source.read(start, start + len(head))
        entry = source.read(start + crc_at, start + entry_end)
    if not first.startswith(head) or entry[_CRC_BYTES:] != entry_rest:
        return None
    crc = int.from_bytes(entry[:_CRC_BYTES], "little") or None
    record = Record(source, start + len(head), stored.record.length, crc)
    return Stored(record, stored.offset, stored.strides)
