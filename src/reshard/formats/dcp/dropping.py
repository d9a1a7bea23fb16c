"""Taking entries out of a DCP folder. It is a save that keeps the data files it can.

A file that holds both kept and dropped items is copied, without the dropped ones, to a fresh name.
Items are copied as bytes with the checksums that they had, so no damage is ever made to look sound.
"""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from reshard.core import limits
from reshard.core.errors import DamageError, listing, not_separable, parsing
from reshard.core.progress import Meter
from reshard.core.values import Opaque, fields
from reshard.formats import diagnosis, safetensors
from reshard.formats.codecs import json_reader, pickle_writer, zip_reader
from reshard.formats.dcp import commit, contents, own, writer
from reshard.formats.dcp.contents import METADATA, Contents, Node
from reshard.formats.dcp.foreign_metadata import read_metadata
from reshard.storage import folders
from reshard.storage.places import Place
from reshard.storage.records import Record
from reshard.storage.threads import run_all, thread_count

_RANK = re.compile(r"__([0-9]{1,7})_")

_Paths = Collection[tuple[str, ...]]
#: A part of a new file: bytes, or a range of the old one.
_Part = bytes | range


class _Edit(NamedTuple):
    before: Collection[str]  # the data files of the checkpoint as it is
    #: Those that stay as they are, each with the least size that it must have.
    kept: Mapping[str, int]
    #: Those that are copied in part: the new name, and the parts.
    copied: Mapping[str, tuple[str, list[_Part]]]
    metadata: bytes


def drop(folder: Place, paths: _Paths, meter: Meter) -> None:
    """Remove what lies at `paths`, whose keys are given as text."""
    attempt = commit.Attempt(folder, allowed=lambda: old.confirm())

    def renamed(name: str, number: int) -> str:
        inside, _, base = name.rpartition("/")
        rank = _RANK.match(base)
        return commit.file_name(inside, int(rank[1]) if rank else 0, number, attempt.token)

    if items := own.open_items(folder):
        old, edit = items.metadata, _edit_own(items.contents, folder, paths, renamed)
    else:
        old, edit = folder / METADATA, _edit_stock(folder, paths, renamed)
    before = folders.sizes(folder, edit.before)
    if lost := [name for name, size in edit.kept.items() if before.get(name, -1) < size]:
        raise DamageError(
            f"data files of entries that would stay are missing or cut short: {listing(lost)}.",
            "Nothing was changed. Drop those entries too, or restore the files.",
            folder,
        )
    fresh = {name: sum(map(len, parts)) for name, parts in edit.copied.values()}
    meter.expect(sum(fresh.values()))
    with attempt.running():
        jobs = [(folder / n, attempt.place / new, parts) for n, (new, parts) in edit.copied.items()]
        run_all(lambda job: _copy(*job, meter), jobs, thread_count(folder.remote))
        for inside in {name.rpartition("/")[0] for name in fresh} - {""}:
            (folder / inside).sync_folder()
        attempt.commit(edit.metadata, {name: before[name] for name in edit.kept} | fresh, before)


def _copy(source: Place, target: Place, parts: Sequence[_Part], meter: Meter) -> None:
    old = Record(source, 0, source.size())
    with target.create() as write:
        for part in parts:
            for data in [part] if isinstance(part, bytes) else old.parts("", part.start, part.stop):
                write(data)
            meter.tick(len(part))
        source.confirm()


def _packed(spans: Iterable[tuple[int, int]]) -> tuple[list[_Part], dict[int, int]]:
    """Lay items, each a start and a length, end to end: the parts, and each item's new start."""
    runs: list[range] = []
    moved, at = {}, 0
    for start, length in sorted(set(spans)):
        joins = runs and runs[-1].stop == start
        runs.append(range(runs.pop().start if joins else start, start + length))
        moved[start], at = at, at + length
    return [*runs], moved


def _edit_own(
    old: Contents, folder: Place, paths: _Paths, renamed: Callable[[str, int], str]
) -> _Edit:
    nodes = _nodes_without(old.nodes, paths, folder)
    used = np.zeros(len(old.table), bool)
    for node in nodes:
        used[node.start : node.stop] = True
    below = np.concatenate([[0], used.cumsum()]).tolist()
    nodes = [node._replace(start=below[node.start], stop=below[node.stop]) for node in nodes]
    table, mixed = old.table[used], set(old.table["file"][~used].tolist())

    blocks = -(-table["size"] // old.block)
    firsts = blocks.cumsum() - blocks
    sums = old.sums[np.repeat(table["sums"] - firsts, blocks) + np.arange(blocks.sum())]
    table["sums"] = firsts

    order = np.argsort(table["file"], kind="stable")
    numbers, cuts = np.unique(table["file"][order], return_index=True)
    lengths = table["size"] + table["head"] + table["tail"]
    files: list[tuple[str, int]] = []
    kept, copied = {}, {}
    for number, rows in zip(numbers.tolist(), np.split(order, cuts[1:])):
        name, size = old.files[number]
        if number in mixed:
            starts = table["start"][rows].tolist()
            parts, moved = _packed(zip(starts, lengths[rows].tolist()))
            table["start"][rows] = [moved[start] for start in starts]
            copied[name] = renamed(name, number), parts
            name, size = copied[name][0], sum(map(len, parts))
        else:
            kept[name] = size
        table["file"][rows] = len(files)
        files.append((name, size))
    index = replace(old, nodes=nodes, files=files, table=table, sums=sums)
    return _Edit([name for name, _ in old.files], kept, copied, writer.encode(index))


def _nodes_without(nodes: Sequence[Node], paths: _Paths, folder: Place) -> list[Node]:
    numbers, kept, found = {0: 0}, [nodes[0]], set()
    for number, node in enumerate(nodes[1:], 1):
        if (path := tuple(map(str, contents.path_of(nodes, number)))) in paths:
            found.add(path)
        elif node.parent in numbers:
            numbers[number] = len(kept)
            kept.append(node._replace(parent=numbers[node.parent]))
    if absent := set(paths) - found:
        raise not_separable(folder, absent)
    return kept


def _edit_stock(folder: Place, paths: _Paths, renamed: Callable[[str, int], str]) -> _Edit:
    """The pickled `Metadata` is edited as a record, so it keeps its classes and extra fields."""
    metadata = read_metadata(folder / METADATA)
    dropped, found = set(), set()
    for key in metadata.items:
        path = tuple(map(str, metadata.paths.get(key, (key,))))
        if above := [path[:depth] for depth in range(1, len(path) + 1) if path[:depth] in paths]:
            dropped.add(key)
            found.update(above)
    if absent := set(paths) - found:
        raise not_separable(folder, absent)

    saved = fields(metadata.record)
    for key in dropped:
        del saved["state_dict_metadata"][key]
        if key in metadata.paths:
            del saved["planner_data"][key]
    mixed, staying = set(), dict[str, list[tuple[str, Opaque]]]()
    for index, info in list(saved["storage_data"].items()):
        if index["fqn"] in dropped:
            mixed.add(saved["storage_data"].pop(index)["relative_path"])
        else:
            staying.setdefault(info["relative_path"], []).append((index["fqn"], info))

    kept, copied = {}, {}
    for number, (name, items) in enumerate(staying.items()):
        if name not in mixed:
            kept[name] = max(info["offset"] + info["length"] for _, info in items)
            continue
        parts, moved = _stock_parts(folder / name, items)
        copied[name] = renamed(name, number), parts
        for _, info in items:
            info.state = fields(info) | {
                "relative_path": copied[name][0],
                "offset": moved[info["offset"]],
            }
    data = pickle_writer.dumps(metadata.record, str(folder / METADATA)).data
    return _Edit(metadata.files, kept, copied, data)


def _stock_parts(
    file: Place, items: Sequence[tuple[str, Opaque]]
) -> tuple[list[_Part], dict[int, int]]:
    """In the safetensors variant a file ends in one blob, to whose start all its tensors point."""
    last = max(info["offset"] for _, info in items)
    first = file.read(last, max(min(last + diagnosis.HEAD_BYTES, file.size()), last))
    if first.startswith(zip_reader.SIGNATURE) or not safetensors.starts_like(first):
        return _packed((info["offset"], info["length"]) for _, info in items)
    parts, moved = _packed((i["offset"], i["length"]) for _, i in items if i["offset"] < last)
    moved[last] = sum(map(len, parts))
    with parsing(file, "DCP data file"):
        (length,) = struct.unpack_from("<Q", first)
        limits.check(file, "the size of the header", length, limits.JSON_BYTES)
        body = last + 8 + length
        old = json_reader.parse(file.read(last + 8, body))
        keys = {key for key, info in items if info["offset"] == last}
        header = {key: entry for key, entry in old.items() if key in keys or key == "__metadata__"}
        ranges, at = [], 0
        for key in sorted(keys, key=lambda key: header[key]["data_offsets"]):
            ranges.append(range(*(body + edge for edge in header[key]["data_offsets"])))
            header[key]["data_offsets"] = [at, at := at + len(ranges[-1])]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return [*parts, struct.pack("<Q", len(text)) + text, *ranges], moved
