"""The `.metadata` of stock DCP, from torch 1.13 on, and of the frameworks that imitate it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from reshard.core import limits
from reshard.core.boxes import Box, Shape
from reshard.core.collector import collector_paused
from reshard.core.errors import parsing
from reshard.core.lazy import checked_shape
from reshard.core.tree import Path
from reshard.core.values import Opaque, class_name, fields
from reshard.formats import diagnosis
from reshard.formats.codecs.pickle_reader import unpickle
from reshard.formats.torch_save.tensors import dtype_of
from reshard.storage.places import Place


class Location(NamedTuple):
    file: str  # relative to the folder
    offset: int
    length: int
    transforms: tuple[str, ...]


class TensorItem(NamedTuple):
    shape: Shape
    dtype: np.dtype
    #: Those that are not empty, each once. None: the metadata does not say where it is.
    chunks: dict[Box, Location | None]


@dataclass(frozen=True)
class Metadata:
    #: By flat key. Any value that is not a tensor is one item of bytes.
    items: dict[str, TensorItem | Location | None]
    #: Each flat key's path in the saved tree. Empty if the planner did not flatten.
    paths: dict[str, Path]
    #: Every data file that it refers to.
    files: frozenset[str]
    #: The pickled object, for the fields that a framework adds.
    record: Opaque
    fingerprint: int


def read_metadata(file: Place) -> Metadata:
    limits.check(file, "the size of the metadata", file.size(), limits.HEADER_BYTES)
    data = file.read()
    if error := diagnosis.placeholder(file, data[: diagnosis.HEAD_BYTES]):
        raise error
    with parsing(file, "DCP metadata file"), collector_paused():
        record = unpickle(data, file)
        saved = fields(record)
        entries = saved["state_dict_metadata"]
        limits.check(file, "the number of items", len(entries), limits.TENSORS)
        locations = _locations(saved["storage_data"])
        # One list of chunks could be named by every item.
        listed = sum(len(fields(entry).get("chunks", ())) for entry in entries.values())
        limits.check(file, "the number of chunks", listed, len(data))
        items = {_text(key): _item(key, entry, locations, file) for key, entry in entries.items()}
        files = frozenset(location.file for location in locations.values())
        return Metadata(items, _paths(saved.get("planner_data"), file), files, record, crc32(data))


def _text(value: object) -> str:
    if type(value) is not str:
        raise TypeError("a name is not text")
    return value


def _state(record: Opaque) -> dict:
    return record.state if type(record.state) is dict else fields(record)


def _integers(values: Any) -> Shape:
    if len(values) > limits.DIMENSIONS or not {int}.issuperset(map(type, values)):
        raise TypeError("a position or a size is not made of integers")
    return tuple(values)


def _locations(storage_data: dict) -> dict[tuple[str, Shape | None], Location]:
    locations = {}
    for index, info in storage_data.items():
        index, info = _state(index), _state(info)
        offsets, transforms = index.get("offset"), info.get("transform_descriptors")
        start, length = _integers((info["offset"], info["length"]))
        locations[_text(index["fqn"]), None if offsets is None else _integers(offsets)] = Location(
            _text(info["relative_path"]),
            start,
            length,
            tuple(map(_text, transforms[: limits.NESTING])) if transforms else (),
        )
    return locations


def _item(key: str, entry: Opaque, locations: dict, file: Place) -> TensorItem | Location | None:
    if class_name(entry) == "BytesStorageMetadata":
        return locations.get((key, None))
    saved = _state(entry)
    properties = saved["properties"].state
    dtype = dtype_of(properties["dtype"] if type(properties) is dict else properties[0], file)
    chunks = {}
    for chunk in map(_state, saved["chunks"]):
        box = Box(_integers(chunk["offsets"]), _integers(chunk["sizes"]))
        if all(box.sizes):
            chunks[box] = locations.get((key, box.offsets))
    return TensorItem(checked_shape(saved["size"], dtype, file), dtype, chunks)


def _paths(planner_data: object, file: Place) -> dict[str, Path]:
    """A custom planner may keep anything here; only the default planner's paths are used."""
    if not isinstance(planner_data, dict):
        return {}
    paths = {key: path for key, path in planner_data.items() if type(path) is tuple and path}
    deepest = max(map(len, paths.values()), default=0)
    limits.check(file, "the nesting of containers", deepest, limits.NESTING)
    return {key: path for key, path in paths.items() if {str, int}.issuperset(map(type, path))}
