"""Our index of a DCP checkpoint, and how it lies inside `.metadata`. docs/files.md specifies it."""

from __future__ import annotations

import json
import pickle
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from reshard.core import limits
from reshard.core.boxes import Box, Shape
from reshard.core.errors import UnsupportedError, damaged, parsing
from reshard.formats.codecs import json_reader
from reshard.storage.places import Buffer, Source
from reshard.storage.records import BLOCK_BYTES, crc_of

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"
#: What each rank of stock DCP writes instead when it saves with `use_collectives=False`.
RANK_METADATA = re.compile(r"__([0-9]{1,7})\.metadata")
# The newest. A file states version 1 unless it has copies or tensor subclasses.
VERSION = 2
#: A subclass around sharded tensors, which are its children. Its form is a pickle of the rest.
SUBCLASS = "subclass"
#: A node that is some ranks' copy of its parent. Its shape lists them, its form is "tensor" or
#: "value", and its key is "buffer" or, for optimizer state, one of the other two.
COPY, CHANGED, UNCHANGED = "copy", "changed", "unchanged"
_MAGIC = b"\x93reshard"
_OPENING = pickle.PROTO + b"\4" + pickle.BINBYTES
# Every version keeps this header, so that any release can tell a newer file from a damaged one.
_HEADER = struct.Struct("<3sL8sL4Q2L")
_HEADER_BYTES = _HEADER.size + 4  # with its own CRC
_MAGIC_AT = 7

#: One item of a data file: `head` bytes of zip, `size` bytes of content, `tail` bytes of zip.
ROW = np.dtype(
    [
        ("first", "<i8"),  # the row-major position, in the tensor, of the chunk's first element
        ("last", "<i8"),  # and of its last; for a per-rank value, both are its position
        ("start", "<i8"),
        ("size", "<i8"),
        ("sums", "<i8"),  # where the content's running CRCs begin
        ("file", "<u4"),
        ("head", "<u4"),
        ("tail", "<u4"),
        ("frame", "<u4"),  # the CRC of head and tail
    ]
)
SUM = np.dtype("<u4")


class Node(NamedTuple):
    """A container or leaf of the tree. The root comes first, and a parent before its children."""

    parent: int
    key: Any  # as JSON holds it; any other key is (its text, its pickle in hex)
    kind: str  # "dict", "list", "tuple", "tensor", "value", "ranks", "copy" or "subclass"
    form: str = ""  # a tensor's dtype; for a deque or a dict's subclass, an empty one pickled
    shape: Shape = ()  # for a list, a tuple or per-rank values, (length,)
    start: int = 0  # its rows in the table; tied tensors have the same
    stop: int = 0
    array: bool = False  # whether a tensor was a numpy array

    @property
    def name(self) -> str:
        return self.key[0] if isinstance(self.key, tuple) else str(self.key)


@dataclass(frozen=True)
class Contents:
    nodes: Sequence[Node]
    files: Sequence[tuple[str, int]]  # the path of each inside the folder, and its size
    table: np.ndarray  # of ROW
    sums: np.ndarray
    world_size: int
    producer: str
    block: int = BLOCK_BYTES
    #: What a run notes of its step, as JSON data.
    mark: Mapping[str, Any] | None = None


class Header(NamedTuple):
    opening: bytes
    pickled_bytes: int
    magic: bytes
    version: int
    text_bytes: int
    table_bytes: int
    sums_bytes: int
    stock_bytes: int
    index_crc: int
    stock_crc: int

    @property
    def stock_start(self) -> int:
        return _HEADER_BYTES + self.text_bytes + self.table_bytes + self.sums_bytes


def path_of(nodes: Sequence[Node], number: int) -> tuple:
    """The path of a node, with text for each key that JSON cannot hold."""
    found = []
    while number > 0:
        node = nodes[number]
        found.append(node.name if isinstance(node.key, tuple) else node.key)
        number = node.parent
    return tuple(found[::-1])


@lru_cache(maxsize=4096)  # a model repeats a few shapes
def corners(box: Box, shape: Shape) -> tuple[int, int]:
    """The `first` and `last` of a box."""
    first = last = 0
    for offset, size, extent in zip(box.offsets, box.sizes, shape):
        first, last = first * extent + offset, last * extent + offset + size - 1
    return first, last


def box_between(first: object, last: object, shape: Sequence[Any]) -> Box:
    """The box with these corners. Given arrays, it has an array for each offset and size."""
    offsets, sizes = [], []
    for extent in reversed(shape):
        (first, low), (last, high) = divmod(first, extent), divmod(last, extent)
        offsets.append(low)
        sizes.append(high - low + 1)
    return Box(tuple(offsets[::-1]), tuple(sizes[::-1]))


def encode(contents: Contents, stock: Sequence[bytes]) -> bytes:
    """All of `.metadata`. `stock` is the opcodes that build torch's `Metadata` object."""
    facts = {key: getattr(contents, key) for key in _FACTS}
    facts["nodes"] = [node if node.array else node[:-1] for node in contents.nodes]
    facts |= {"mark": contents.mark} if contents.mark else {}
    text = json.dumps(facts, separators=(",", ":"), ensure_ascii=False)
    index: list[Buffer] = [text.encode("utf-8", "surrogatepass")]
    index += contents.table.data, contents.sums.data
    rest = [pickle.POP, *stock, pickle.STOP, _MAGIC]
    sizes = [memoryview(part).nbytes for part in index]
    with limits.before_writing("the checkpoint"):
        _check_sizes("", sizes[0], _HEADER_BYTES + sum(sizes))
    pickled = _HEADER_BYTES - _MAGIC_AT + sum(sizes)
    kinds, table = {node.kind for node in contents.nodes}, contents.table
    has_shards = ((table["head"] == 0) & (table["first"] < table["last"])).any()
    version = 2 if has_shards or COPY in kinds or SUBCLASS in kinds else 1
    header = _HEADER.pack(
        _OPENING, pickled, _MAGIC, version, *sizes, sum(map(len, rest)), crc_of(index), crc_of(rest)
    )
    return b"".join([header, struct.pack("<L", crc32(header)), *index, *rest])


_FACTS = ("producer", "world_size", "block", "files", "nodes")


def _check_sizes(where: object, text_bytes: int, index_bytes: int) -> None:
    limits.check(where, "the size of the table of contents", text_bytes, limits.JSON_BYTES)
    limits.check(where, "the size of the index", index_bytes, limits.HEADER_BYTES)


def read_header(source: Source) -> Header | None:
    """None if the file is not ours. It is marked at both ends, so no one fault can disguise it."""
    data, size = source.head(_HEADER_BYTES), source.size()
    marked = data.startswith(_MAGIC, _MAGIC_AT)
    if not marked and source.read(max(size - len(_MAGIC), 0)) != _MAGIC:
        return None
    if data[_HEADER.size :] != struct.pack("<L", crc32(data[: _HEADER.size])):
        raise damaged(source, "its header is cut short or fails its CRC-32 checksum")
    header = Header(*_HEADER.unpack_from(data))
    if not 1 <= header.version <= VERSION:
        raise UnsupportedError(
            f"its index has version {header.version}, and this release of reshard reads "
            f"versions 1 to {VERSION}.",
            "Upgrade it: pip install --upgrade reshard.",
            source,
        )
    if size != (expected := header.stock_start + header.stock_bytes):
        source.confirm()
        fault = "is cut short" if size < expected else "has grown"
        raise damaged(source, f"the file {fault}: it has {size:,} bytes, not {expected:,}")
    return header


def decode(source: Source, header: Header) -> Contents:
    _check_sizes(source, header.text_bytes, header.stock_start)
    data = memoryview(source.read(_HEADER_BYTES, header.stock_start))
    if crc32(data) != header.index_crc:
        source.confirm()
        raise damaged(source, "its index fails its CRC-32 checksum")
    text, table = header.text_bytes, header.text_bytes + header.table_bytes
    with parsing(source, "index"):
        facts = json_reader.parse(bytes(data[:text]))
        contents = Contents(
            [_node(fields) for fields in facts["nodes"]],
            [(str(name), int(size)) for name, size, *_ in facts["files"]],
            np.frombuffer(data[text:table], ROW),
            np.frombuffer(data[table:], SUM),
            int(facts["world_size"]),
            str(facts["producer"]),
            int(facts["block"]),
            facts.get("mark"),
        )
        if not 0 < contents.block <= 64 * BLOCK_BYTES:
            raise ValueError("the size of a block is out of range")
    return contents


def _node(fields: list) -> Node:
    parent, key, kind, form, shape, start, stop, *more = fields  # a later release may add more
    key = tuple(key) if isinstance(key, list) else key
    return Node(parent, key, kind, form, tuple(shape), start, stop, more[:1] == [True])
