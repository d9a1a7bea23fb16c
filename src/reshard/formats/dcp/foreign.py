"""DCP folders that torch itself wrote."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

from zlib_ng.zlib_ng import crc32

from reshard.core import lazy, limits, tree
from reshard.core.boxes import Box
from reshard.core.collector import collector_paused
from reshard.core.errors import ReshardError, count, damaged, listing
from reshard.core.findings import Finding
from reshard.core.index import Index, fingerprint_of
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Piece
from reshard.core.tree import Path
from reshard.core.values import Deferred, RankValues
from reshard.formats import clocks, lengths
from reshard.formats.dcp.contents import METADATA, RANK_METADATA
from reshard.formats.dcp.foreign_chunks import StockItems
from reshard.formats.dcp.foreign_metadata import Location, Metadata, TensorItem, read_metadata
from reshard.storage.places import Place

_DATA_FILE = re.compile(r"__([0-9]{1,7})_[0-9]+(\.[0-9a-f]{24})?\.distcp")
# Flattening drops the empty dicts in a list. More gaps than this mean that it is not a list.
_MOST_GAPS = 64

_Item = TensorItem | Location | None


def read(folder: Place) -> Index | None:
    parts = read_parts(folder)
    return index_of(folder, parts) if parts else None


def read_parts(folder: Place) -> list[Metadata]:
    """The folder's one metadata file, or else each rank's, or else nothing."""
    names = folder.entries()
    if METADATA in names:
        return [read_metadata(folder / METADATA)]
    ranks = {int(match[1]) for name in names if (match := RANK_METADATA.fullmatch(name))}
    if not ranks:
        return []
    size = max(max(ranks) + 1, _world_size(list(names)) or 0)
    if absent := [f"__{rank}.metadata" for rank in range(size) if rank not in ranks]:
        raise damaged(folder, f"not every rank finished its save: it lacks {listing(absent)}")
    return [read_metadata(folder / f"__{rank}.metadata") for rank in range(size)]


def index_of(folder: Place, parts: Sequence[Metadata], items: StockItems | None = None) -> Index:
    """`items` is for a framework that stores its chunks in a way of its own."""
    paths = {key: path for part in parts for key, path in part.paths.items()}
    with collector_paused():
        flat = _flat_items(items or StockItems(folder), parts)
        if not paths:
            # Without flattening (torch 1.13) a whole nested state dict is one item of bytes.
            flat = {key: _eagerly(value) for key, value in flat.items()}
        root = _nested(flat, paths)
        tree.check_size(root, folder)
        # A rank that had nothing to write leaves an empty file that the metadata does not name.
        idle = [name for name, size in folder.entries().items() if size == 0]
        return Index(
            root,
            "dcp",
            str(folder),
            world_size=_world_size(idle + [file for part in parts for file in part.files]),
            fingerprint=fingerprint_of([part.fingerprint for part in parts]),
            problems=(
                *lengths.findings(_ends(folder, parts)),
                *_uncovered(folder, flat),
                *_mixed_saves(folder, flat, paths, len(parts)),
            ),
        )


def _flat_items(items: StockItems, parts: Sequence[Metadata]) -> dict[str, Any]:
    """By flat key: a `LazyTensor`, or a `Deferred` for any other value."""
    copies: dict[str, list[_Item]] = {}
    for part in parts:
        for key, item in part.items.items():
            copies.setdefault(key, []).append(item)
    return {
        key: _leaf(items, key, found[0]) if len(found) == 1 else _merged(items, key, found, parts)
        for key, found in copies.items()
    }


def _leaf(items: StockItems, key: str, item: _Item) -> LazyTensor | Deferred:
    if item is None:
        return Deferred.failing(
            damaged(items.folder, f"the metadata does not say which file holds {key!r}")
        )
    if isinstance(item, Location):
        return Deferred(partial(items.value, key, item), item.length)
    shape, dtype, chunks = item
    if not all(box.fits(shape) for box in chunks):
        chunks = {}
    pieces = [Piece.of(b, items.chunk(key, dtype, b, at)) for b, at in chunks.items() if at]
    return LazyTensor(shape, dtype, pieces, key)


def _merged(
    items: StockItems, key: str, found: list[_Item], parts: Sequence[Metadata]
) -> LazyTensor | Deferred | RankValues:
    """One key of ranks that did not coordinate: each wrote all that it held, replicas too."""
    tensors = [item for item in found if isinstance(item, TensorItem)]
    try:
        if len(tensors) == len(found) and len({item[:2] for item in tensors}) == 1:
            holders: dict[Box, list[Location]] = {}
            for box, location in (chunk for item in tensors for chunk in item.chunks.items()):
                holders.setdefault(box, []).extend([location] if location else [])
            if all(_same_chunks(items, key, tensors[0], *chunk) for chunk in holders.items()):
                chunks = {box: next(iter(at), None) for box, at in holders.items()}
                return _leaf(items, key, tensors[0]._replace(chunks=chunks))
        elif not tensors and len({at and _crc(items, key, at) for at in found}) == 1:  # type: ignore[arg-type]
            return _leaf(items, key, found[0])
    except ReshardError as error:
        return Deferred.failing(error)
    if len(found) < len(parts):
        return Deferred.failing(damaged(items.folder, f"the ranks' copies of {key!r} differ"))
    return RankValues(_leaf(items, key, item) for item in found)


def _same_chunks(
    items: StockItems, key: str, item: TensorItem, box: Box, locations: list[Location]
) -> bool:
    if len(locations) < 2:
        return True
    records = [items.chunk(key, item.dtype, box, at).locate(key).record for at in locations]
    return len({record.crc or crc32(record.read_all(key)) for record in records}) == 1


def _crc(items: StockItems, key: str, location: Location) -> int:
    source, start, length = items.opened(key, location, limits.DECOMPRESSED_BYTES)
    return crc32(source.read(start, start + length))


def _eagerly(value: object) -> object:
    try:
        return value.value() if isinstance(value, Deferred) else value
    except ReshardError as error:
        return Deferred.failing(error)


class _Branch(dict):
    """A container that flattening took apart, as opposed to a dict that is a value."""


def _nested(flat: Mapping[str, object], paths: Mapping[str, Path]) -> dict:
    """Undo the flattening, in which an integer in a path is a position in a list."""
    # The items are listed by the rank that wrote them, and only the paths are in the saved order.
    routes = {key: paths.get(key, (key,)) for key in (*paths, *flat) if key in flat}
    if len(set(routes.values())) < len(routes):
        return dict(flat)
    inner = {path[:depth] for path in routes.values() for depth in range(1, len(path))}
    root = _Branch()
    for key, path in routes.items():
        # One rank may have saved a value, such as an empty list, where another had a container.
        if path in inner:
            path = (*path[:-1], f"{path[-1]} (value)")
        node = root
        for step in path[:-1]:
            if type(node.get(step)) is not _Branch:
                node[step] = _Branch()
            node = node[step]
        node[path[-1]] = flat[key]
    return {key: _with_lists(child) for key, child in root.items()}


def _with_lists(node: object) -> object:
    if type(node) is not _Branch:
        return node
    made = {key: _with_lists(child) for key, child in node.items()}
    if all(type(key) is int and 0 <= key < len(made) + _MOST_GAPS for key in made):
        return [made.get(at, {}) for at in range(max(made) + 1)]
    return made


def _world_size(files: Sequence[str]) -> int | None:
    ranks = [int(m[1]) for file in files if (m := _DATA_FILE.fullmatch(file.rpartition("/")[2]))]
    return max(ranks) + 1 if ranks else None


def _ends(folder: Place, parts: Sequence[Metadata]) -> list[tuple[Place, int]]:
    ends: dict[str, int] = {}
    for item in (item for part in parts for item in part.items.values()):
        for at in item.chunks.values() if isinstance(item, TensorItem) else [item]:
            if at and at.offset + at.length >= ends.get(at.file, 0):
                ends[at.file] = at.offset + at.length
    return [(folder / name, end) for name, end in ends.items()]


def _uncovered(folder: Place, flat: Mapping[str, object]) -> Iterator[Finding]:
    for key, tensor in flat.items():
        if isinstance(tensor, LazyTensor):
            held = sum([piece.box.volume for piece in lazy.pieces_of(tensor)])
            if held != prod(tensor.shape):
                cause = (
                    f"the chunks of {key} hold {count(held, 'element')}, and its shape "
                    f"{tensor.shape} has {prod(tensor.shape):,}"
                )
                yield Finding(damaged(folder, cause))


def _mixed_saves(
    folder: Place, flat: Mapping[str, object], paths: Mapping[str, Path], size: int
) -> tuple[Finding, ...]:
    """Ranks that did not coordinate each commit for themselves, so one may be a save behind."""
    apart = {key: value for key, value in flat.items() if isinstance(value, RankValues)}
    if not any(clocks.is_clock(key.rpartition(".")[2]) for key in apart):
        return ()
    views = ({**flat, **{key: held[rank] for key, held in apart.items()}} for rank in range(size))
    return clocks.mixed_saves([_nested(view, paths) for view in views], str(folder))
