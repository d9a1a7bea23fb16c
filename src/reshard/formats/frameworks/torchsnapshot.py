"""TorchSnapshot: a JSON manifest of every rank's tree, over files of raw bytes."""

from __future__ import annotations

import base64
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any

from reshard.core import dtypes, lazy, limits, tree
from reshard.core.boxes import row_major
from reshard.core.errors import UnsupportedError, damaged, parsing
from reshard.core.index import Index, fingerprint_of
from reshard.core.lazy import LazyTensor
from reshard.core.values import Deferred
from reshard.formats import lengths, torch_save
from reshard.formats.codecs import json_reader
from reshard.formats.frameworks import common
from reshard.storage.engine import FileBlock, Stored
from reshard.storage.places import Entries, Place
from reshard.storage.records import Record

Entry = Mapping[str, Any]

_MANIFEST = ".snapshot_metadata"
_CONTAINERS = {"dict": dict, "OrderedDict": OrderedDict, "list": list}
_PRIMITIVES: dict[str, Callable[[str], Any]] = {
    "int": int,
    "str": str,
    "bool": {"True": True, "False": False}.__getitem__,
    "bytes": base64.b64decode,
    "float": lambda text: struct.unpack("<d", base64.b64decode(text))[0],
}


def read(folder: Place, entries: Entries) -> Index:
    file = folder / _MANIFEST
    if file.head(9).startswith((b"version:", b"manifest:")):
        raise UnsupportedError(
            "this TorchSnapshot manifest is YAML, and reshard reads only the JSON one.",
            "Restore it with torchsnapshot 0.1.0 or later, and take the snapshot again.",
            file,
        )
    saved = json_reader.read(file)
    with parsing(file, "TorchSnapshot manifest"):
        ranks, shared = _leaves(folder, saved["manifest"])
        size = int(saved["world_size"])
        if error := common.missing_ranks(folder, ranks, "{}/ in the manifest".format, size):
            raise error
        root = _merged([_tree(shared | ranks[rank], file) for rank in sorted(ranks)])
        return Index(
            root,
            "torchsnapshot",
            str(folder),
            producer=f"TorchSnapshot {saved['version']}",
            world_size=size,
            fingerprint=fingerprint_of(saved),
            problems=lengths.findings(_ends(root)),
        )


def _ends(root: object) -> Iterator[tuple[Place, int]]:
    for _, tensor in tree.tensors(root):
        for block in (piece.block for piece in lazy.pieces_of(tensor)):
            if isinstance(block, FileBlock) and isinstance(block.source, Place):
                record = block.locate(lazy.label_of(tensor)).record
                yield block.source, record.start + record.length


class _Container:
    def __init__(self, entry: Entry) -> None:
        self.kind = _CONTAINERS[entry["type"]]
        self.keys = entry.get("keys", ())


def _leaves(folder: Place, manifest: Mapping[str, Entry]) -> tuple[dict[int, dict], dict]:
    """By path: what each rank alone saved, and what is replicated or sharded among them."""
    ranks: dict[int, dict[str, Any]] = {}
    shared: dict[str, Any] = {}
    shards: dict[str, list[Entry]] = {}
    for key, entry in manifest.items():
        rank, _, path = key.partition("/")
        own = ranks.setdefault(int(rank), {})
        if entry["type"] in _CONTAINERS:
            own[path] = _Container(entry)
        elif "shards" in entry:
            shards.setdefault(path, []).extend(entry["shards"])
        else:
            (shared if entry.get("replicated") else own)[path] = _value(folder, entry, path)
    for path, listed in shards.items():
        # The whole shape is not stored, but one manifest lists the shards of all ranks.
        held = [shard for shard in listed if all(shard["sizes"])] or listed
        ends = [map(sum, zip(shard["offsets"], shard["sizes"], strict=True)) for shard in held]
        shared[path] = _assembled(folder, held, list(map(max, zip(*ends, strict=True))), path)
    return ranks, shared


def _value(folder: Place, entry: Entry, path: str) -> Any:
    kind = entry["type"]
    if kind in _PRIMITIVES:
        return _PRIMITIVES[kind](entry["serialized_value"])
    if kind == "ChunkedTensor":
        return _assembled(folder, entry["chunks"], entry["shape"], path)
    if entry.get("serializer") == "torch_save":
        start, stop = entry.get("byte_range") or (0, None)
        return torch_save.read_tree(folder / entry["location"], start, stop and stop - start)
    if kind == "Tensor" and entry["serializer"] == "buffer_protocol":
        return _raw(folder / entry["location"], entry, path)
    return Deferred.failing(
        UnsupportedError(
            f"{path} is stored as {entry.get('serializer', kind)}, which reshard does not read.",
            "Leave it out, or restore it with TorchSnapshot.",
            folder,
        )
    )


def _raw(file: Place, entry: Entry, path: str) -> LazyTensor:
    dtype = dtypes.parse(entry["dtype"])
    shape = lazy.checked_shape(entry["shape"], dtype, file)
    length = prod(shape) * dtype.itemsize
    start, stop = entry.get("byte_range") or (0, length)
    if type(start) is not int or stop - start != length:
        raise damaged(file, f"the bytes of {path} do not fit its shape {shape}")
    strides = row_major(shape, dtype.itemsize)
    block = FileBlock(dtype, file, Stored(Record(file, start, length), 0, strides))
    return lazy.over(block, shape, path)


def _assembled(folder: Place, parts: Sequence[Entry], sizes: Sequence[int], path: str) -> Any:
    """Replicas of a shard (HSDP) are listed by each holder, and one is enough."""
    distinct = {(tuple(p["offsets"]), tuple(p["sizes"])): p["tensor"] for p in reversed(parts)}
    placed = [(box[0], _value(folder, entry, path)) for box, entry in distinct.items()]
    first = placed[0][1]
    if not isinstance(first, LazyTensor):
        return first
    return lazy.assemble(lazy.checked_shape(sizes, first.dtype, path), first.dtype, placed, path)


def _tree(nodes: Mapping[str, object], where: object) -> dict[str, Any]:
    """One rank's view. Paths escape `%` and `/`, and containers keep their keys' types."""
    below: dict[str | None, dict[str, str]] = {}
    for path in nodes:
        parent, slash, last = path.rpartition("/")
        below.setdefault(parent if slash else None, {})[_unescaped(last)] = path

    def build(path: str) -> Any:
        limits.check(where, "the nesting of containers", path.count("/"), limits.NESTING)
        node, children = nodes[path], below.get(path, {})
        if not isinstance(node, _Container):
            return node
        if node.kind is list:
            return [build(children[str(at)]) for at in range(len(children))]
        # A key can lack an entry when only another rank holds it.
        return node.kind((k, build(children[str(k)])) for k in node.keys if str(k) in children)

    return {key: build(path) for key, path in below.get(None, {}).items()}


def _unescaped(segment: str) -> str:
    return segment.replace("%2F", "/").replace("%25", "%")


def _merged(views: Sequence[Any]) -> Any:
    """The ranks' trees as one: dicts are united, and only values that differ stay apart."""
    first = views[0]
    if all(isinstance(view, dict) for view in views):
        keys = dict.fromkeys(key for view in views for key in view)
        return tree.rebuilt(first, [(k, _merged([v[k] for v in views if k in v])) for k in keys])
    return common.agreed(views)
