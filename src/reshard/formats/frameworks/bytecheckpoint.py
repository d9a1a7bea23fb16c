"""ByteCheckpoint: a DCP-like folder for each entry, whose chunks are raw storages with no zip."""

from __future__ import annotations

from dataclasses import replace

from reshard.core import tree
from reshard.core.errors import UnsupportedError, parsing
from reshard.core.index import Index
from reshard.core.values import fields
from reshard.formats.dcp import foreign
from reshard.formats.dcp.contents import METADATA
from reshard.formats.dcp.foreign_chunks import Chunk, StockItems, checked
from reshard.formats.dcp.foreign_metadata import Metadata, read_metadata
from reshard.formats.frameworks import common
from reshard.formats.torch_save.containers import read_over
from reshard.storage.engine import Stored
from reshard.storage.places import Entries, Place
from reshard.storage.records import Record

# The pickle names its class first.
_CLASS = b"bytecheckpoint.checkpointer.meta_type"
_CLASS_WITHIN_BYTES = 64


def read(folder: Place, entries: Entries) -> Index | None:
    if METADATA in entries:
        return _entry(folder) if _is_entry(folder) else None
    folder, entries = common.tracked(folder, entries, "global_step_{}".format)
    names = [name for name in ("model", "optimizer") if name in entries]
    if not any(_is_entry(folder / name) for name in names):
        return None
    parts = {"model": _entry(folder / "model")} if "model" in names else {}
    if "optimizer" in names:
        parts["optimizer"] = common.optional(lambda: _entry(folder / "optimizer"), folder)
    size = max(part.world_size or 1 for part in parts.values())
    if "extra_state" in entries:
        inner = folder / "extra_state"
        if found := common.numbered(inner.entries(), r"extra_state_rank_(\d+)\.pt"):
            size = max(size, max(found) + 1)
            extra = common.rank_values(inner, found, "extra_state_rank_{}.pt".format, size)
            parts["extra_state"] = replace(extra, tree=common.agreed_later(extra.tree))
    producer = next((part.producer for part in parts.values() if part.producer), "ByteCheckpoint")
    return common.combined(Index({}, "bytecheckpoint", str(folder), producer, size), parts)


def _is_entry(folder: Place) -> bool:
    file = folder / METADATA
    return file.kind() == "file" and _CLASS in file.head(_CLASS_WITHIN_BYTES)


def _entry(folder: Place) -> Index:
    if (folder / METADATA).kind() != "file":
        raise common.unfinished(folder)
    metadata = read_metadata(folder / METADATA)
    with parsing(folder / METADATA, "ByteCheckpoint metadata file"):
        index = foreign.index_of(folder, [metadata], _RawItems(folder, metadata))
        version = fields(metadata.record).get("bytecheckpoint_version") or ""
    for path, _ in tree.tensors(index.tree):
        if "_flat_param" in (key := tree.dotted(path)):
            raise UnsupportedError(
                f"it holds ByteCheckpoint's flat FSDP1 parameters (such as {key}), which reshard "
                "does not read.",
                "Merge it with ByteCheckpoint's own merge tool, and open the result.",
                folder,
            )
    return replace(index, format="bytecheckpoint", producer=f"ByteCheckpoint {version}".strip())


class _RawItems(StockItems):
    """The metadata holds each chunk's pickle, and the data file only its storage."""

    def __init__(self, folder: Place, metadata: Metadata) -> None:
        super().__init__(folder)
        self._pickles = {
            (index["fqn"], tuple(index["offset"])): data
            for index, data in metadata.record["all_tensor_metadata"].items()
            if data is not None
        }

    def find(self, chunk: Chunk) -> Stored:
        source, start, length = self.opened(chunk.key, chunk.location, 0)
        with parsing(self.folder / METADATA, f"ByteCheckpoint metadata file, at {chunk.key!r}"):
            data = self._pickles[chunk.key, chunk.box.offsets]
            return checked(read_over(data, Record(source, start, length)), chunk)
