"""Reading the DCP checkpoints that reshard writes, from their index alone."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np

from reshard.core import dtypes, lazy, limits, tree
from reshard.core.arrays import Array
from reshard.core.boxes import Box, Shape, row_major
from reshard.core.errors import UnsupportedError, damaged, parsing, printable
from reshard.core.index import Index
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Piece, PieceTable
from reshard.core.subclasses import packed
from reshard.core.subclasses.packed import Packed
from reshard.core.values import Deferred, Opaque, RankValues
from reshard.formats import torch_save
from reshard.formats.codecs import pickle_reader
from reshard.formats.dcp import contents
from reshard.formats.dcp.contents import (
    CHANGED,
    COPY,
    METADATA,
    SUBCLASS,
    Contents,
    Header,
    Node,
    box_between,
    corners,
)
from reshard.naming.copies import BUFFER, STATE, Copies, refusal
from reshard.storage.engine import FileBlock, Stored
from reshard.storage.places import Bytes, Place, Source
from reshard.storage.records import Record

# Up to this size a value is read whole, and from an object store so is a file's run of values.
_SMALL_BYTES = 1 << 20
# A loop over this many chunks is quicker than a search with numpy.
_FEW_CHUNKS = 8


def read(place: Place) -> Index | None:
    """The checkpoint in this folder, or None if reshard did not write it."""
    items = open_items(place)
    if items is None:
        return None
    with parsing(items.metadata, "index"):
        root = _tree(items)
    facts = items.contents
    return Index(root, "dcp", str(place), facts.producer, facts.world_size, items.header.index_crc)


def open_items(place: Place) -> IndexedItems | None:
    folder = place.afresh()
    metadata = folder / METADATA
    header = contents.read_header(metadata) if metadata.kind() == "file" else None
    return IndexedItems(folder, header, contents.decode(metadata, header)) if header else None


class IndexedItems:
    """The items of a checkpoint's data files, by their rows in its table."""

    def __init__(self, folder: Place, header: Header, found: Contents) -> None:
        self.folder, self.metadata = folder, folder / METADATA
        self.header, self.contents = header, found
        self.first, self.last = found.table["first"], found.table["last"]
        self._runs: dict[int, tuple[int, bytes]] = {}
        self._shapes: dict[tuple[str, Shape], Shape] = {}

    def checked_shape(self, node: Node) -> Shape:
        if (shape := self._shapes.get(key := (node.form, node.shape))) is None:
            dtype = dtypes.BY_NAME[node.form]
            shape = self._shapes[key] = lazy.checked_shape(node.shape, dtype, self.metadata)
        return shape

    def record(self, row: tuple) -> Record:
        _, _, start, size, at, file, head, _, _ = row
        found = self.contents
        blocks = -(-size // found.block)
        running = found.sums[at : at + blocks]
        if start < 0 or at < 0 or size <= 0 or len(running) != blocks or file >= len(found.files):
            raise damaged(self.metadata, "an item in its index lies outside the checkpoint")
        source = self.folder / found.files[file][0]
        return Record(source, start + head, size, None, running, found.block)  # type: ignore[arg-type]

    def archive(self, number: int, label: str) -> Source:
        """The bytes of a value, as torch.save writes them."""
        row = self.contents.table[number].item()
        record = self.record(row)
        record.source.require(record.start, record.start + record.length, label)
        name = f"{record.source} ({printable(label)})"
        if record.length > _SMALL_BYTES:
            return _Checked(record, label, name)
        start, run = self._run(row[5], record.source) if record.source.remote else (0, b"")
        if start <= record.start and record.start + record.length <= start + len(run):
            record.source, record.start = Bytes(run, record.source), record.start - start
        return Bytes(record.read_all(label), name)

    def _run(self, file: int, source: Source) -> tuple[int, bytes]:
        """The bytes in which a file's values lie, if they are few."""
        if file not in self._runs:
            table = self.contents.table
            rows = table[(table["file"] == file) & (table["head"] == 0)]
            start = int(rows["start"].min(initial=source.size()))
            stop = int((rows["start"] + rows["size"]).max(initial=0))
            few = 0 <= start < stop <= min(start + _SMALL_BYTES, source.size())
            self._runs[file] = start, source.read(start, stop) if few else b""
        return self._runs[file]


class Pickle(Deferred):
    """A stored value, whose bytes can also be had as they are."""

    __slots__ = ("source",)

    def __init__(self, source: Callable[[], Source], nbytes: int) -> None:
        super().__init__(lambda: torch_save.read_tree(source()), nbytes)
        self.source = source


class _Checked(Source):
    """A large value's bytes. Every block is checked, whichever tensor inside it is being read."""

    def __init__(self, record: Record, label: str, name: str) -> None:
        self._record, self._label, self._name = record, label, name

    def __str__(self) -> str:
        return self._name

    def size(self) -> int:
        return self._record.length

    def _read(self, start: int, stop: int) -> bytes:
        return bytes(self._record.fetch(start, stop, self._label))


class _Chunks(PieceTable):
    """A tensor's pieces. Each is made when first needed, as a rank needs few of a thousand."""

    __slots__ = ("_dtype", "_items", "_made", "_rows", "_shape")

    def __init__(self, items: IndexedItems, rows: range, shape: Shape, dtype: np.dtype) -> None:
        self._items, self._rows, self._shape, self._dtype = items, rows, shape, dtype
        self._made: dict[int, Piece] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Piece]:
        return map(self._piece, self._rows)

    def overlapping(self, box: Box) -> Iterable[Piece]:
        rows = self._rows
        if len(rows) <= 1:
            return map(self._piece, rows)
        low, high = corners(box, self._shape)
        first, last = self._items.first, self._items.last
        if len(rows) <= _FEW_CHUNKS:
            return [
                self._piece(at) for at in rows if first.item(at) <= high and last.item(at) >= low
            ]
        span = slice(rows.start, rows.stop)
        near = np.flatnonzero((first[span] <= high) & (last[span] >= low)) + rows.start
        if len(near) > _FEW_CHUNKS:
            meets = np.ones(len(near), bool)
            theirs = box_between(first[near], last[near], self._shape)
            for offsets, sizes, start, size in zip(*theirs, *box):
                meets &= (offsets < start + size) & (offsets + sizes > start)
            near = near[meets]
        return map(self._piece, near.tolist())

    def _piece(self, at: int) -> Piece:
        if (piece := self._made.get(at)) is None:
            row, dtype = self._items.contents.table.item(at), self._dtype
            box, strides, nbytes = _chunk_between(row[0], row[1], self._shape, dtype.itemsize)
            if not row[6]:  # no head: the content is a whole archive
                return self._made.setdefault(at, self._shard(box, self._items.record(row)))
            if nbytes != (record := self._items.record(row)).length:
                raise damaged(self._items.metadata, "a chunk in its index does not fit its tensor")
            block = FileBlock(dtype, record.source, Stored(record, 0, strides))
            piece = self._made.setdefault(at, Piece.of(box, block))
        return piece

    def _shard(self, box: Box, record: Record) -> Piece:
        """Of a subclass. Its inner tensors are read from the file, with the archive's checksums."""
        found = torch_save.read_tree(record.source, record.start, record.length)
        shard = packed.shown_in(found) if isinstance(found, LazyTensor) else None
        if shard is None or (shard.shape, shard.dtype) != (box.sizes, self._dtype):
            raise damaged(self._items.metadata, "a chunk in its index does not fit its tensor")
        return Piece.of(box, shard)


@lru_cache(maxsize=4096)
def _chunk_between(first: int, last: int, shape: Shape, itemsize: int) -> tuple[Box, Shape, int]:
    """A chunk's box, its strides and its bytes. Corners that make no box give no bytes."""
    box = box_between(first, last, shape)
    strides = row_major(box.sizes, itemsize)
    return box, strides, prod(max(size, 0) for size in box.sizes) * itemsize


def _tree(items: IndexedItems) -> dict:
    nodes = items.contents.nodes
    limits.check(items.metadata, "the number of values", len(nodes), limits.VALUES)
    labels, depths = [""], [0]
    for node in nodes[1:]:
        if not (0 <= node.parent < len(labels) and depths[node.parent] <= limits.NESTING):
            raise ValueError("a node is out of place")
        labels.append(f"{labels[node.parent]}.{node.name}" if node.parent else node.name)
        depths.append(depths[node.parent] + 1)
    tensors: dict[tuple, LazyTensor] = {}
    leaves = [_leaf(items, node, label, tensors) for node, label in zip(nodes, labels)]
    children: dict[int, list[tuple[Any, Any]]] = {}
    copies: dict[int, list[Node]] = {}
    by_rank = len({node.parent for node in nodes if node.kind == COPY}) * items.contents.world_size
    limits.check(items.metadata, "the number of values", by_rank, limits.VALUES)
    for number in reversed(range(len(nodes))):
        node, value = nodes[number], leaves[number]
        if node.kind == COPY:
            copies.setdefault(node.parent, []).append(node)
            continue
        if node.kind == SUBCLASS:
            value = _around(node, dict(children.pop(number, [])[::-1]), labels[number], items)
        elif value is None:
            value = _container(node, children.pop(number, [])[::-1], items.metadata)
        if number in copies:
            value = _copies(items, node, value, copies.pop(number), labels[number], tensors)
        key = _unpickled(node.key[1], items.metadata) if isinstance(node.key, tuple) else node.key
        children.setdefault(node.parent, []).append((key, value))
    if len(children) != 1 or copies or not isinstance(value, dict):
        raise ValueError("its nodes do not make a dict")
    return value


def _leaf(items: IndexedItems, node: Node, label: str, tensors: dict[tuple, LazyTensor]) -> object:
    """None for a container."""
    table = items.contents.table
    if not 0 <= node.start <= node.stop <= len(table):
        raise ValueError("a node's rows are not in the table")
    if node.kind == "tensor":
        if node.form not in dtypes.BY_NAME:
            return Deferred.failing(
                UnsupportedError(
                    f"{label} has the dtype {node.form}, which this release of reshard does not "
                    "know.",
                    "Upgrade it: pip install --upgrade reshard.",
                    items.folder,
                )
            )
        if node.start == node.stop or (tensor := tensors.get(node[3:])) is None:  # or else a tie
            dtype, shape = dtypes.BY_NAME[node.form], items.checked_shape(node)
            rows = range(node.start, node.start if 0 in shape else node.stop)
            kind = Array if node.array else LazyTensor
            tensor = tensors[node[3:]] = kind(
                shape, dtype, _Chunks(items, rows, shape, dtype), label
            )
        return tensor
    if node.kind not in ("value", "ranks"):
        return None
    if node.stop - node.start != prod(node.shape):
        raise ValueError("a value has the wrong number of items")
    sizes = enumerate(table["size"][node.start : node.stop].tolist(), node.start)
    values = [Pickle(partial(items.archive, row, label), size) for row, size in sizes]
    return RankValues(values) if node.kind == "ranks" else values[0]


def _copies(
    items: IndexedItems,
    node: Node,
    lowest: object,
    found: list[Node],
    label: str,
    tensors: dict[tuple, LazyTensor],
) -> Copies:
    """What the ranks held in the place of `node`."""
    size, made, held = items.contents.world_size, {}, dict[int, object]()
    for one in found:
        like = node if one.form == node.kind == "tensor" else Node(0, "", "value")
        if (span := (one.start, one.stop)) not in made:
            made[span] = _leaf(items, like._replace(start=one.start, stop=one.stop), label, tensors)
        held |= dict.fromkeys(one.shape, made[span])
    if not held or not all(type(rank) is int and 0 <= rank < size for rank in held):
        raise ValueError("a copy is of no rank that saved")
    changed = {rank for one in found if one.key == CHANGED for rank in one.shape}
    return Copies(BUFFER if found[0].key == BUFFER else STATE, size, held, lowest, changed)


def _around(node: Node, inner: dict[str, Any], label: str, items: IndexedItems) -> object:
    """A subclass whose inner tensors are nodes of their own."""
    if not all(isinstance(one, LazyTensor) for one in inner.values()):
        return Deferred.failing(refusal(label, str(items.folder)))
    module, qualname, form, context = _unpickled(node.form, items.metadata)
    shape = lazy.checked_shape(node.shape, dtype := dtypes.BY_NAME[form], items.metadata)
    return Packed(str(module), str(qualname), shape, dtype, inner, dict(context)).whole(label)


def _container(node: Node, pairs: list[tuple[Any, Any]], where: Source) -> object:
    empty = _unpickled(node.form, where) if node.form else {}
    if node.kind != "dict":
        plain: Any = {"list": [], "tuple": ()}[node.kind]
        return tree.rebuilt(empty if isinstance(empty, deque) else plain, pairs)
    if not isinstance(empty, Opaque):
        return tree.rebuilt(empty, pairs) if isinstance(empty, dict) else dict(pairs)

    def filled() -> Opaque:
        empty._items = tree.fetched(dict(pairs))
        return empty

    return Deferred(filled)


def _unpickled(digits: str, where: Source) -> Any:
    return pickle_reader.unpickle(bytes.fromhex(digits), where)
