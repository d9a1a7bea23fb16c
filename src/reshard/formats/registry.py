"""Opening any checkpoint: each format is asked in turn whether the content is its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from reshard.core.collector import collector_paused
from reshard.core.errors import parsing
from reshard.core.index import Index
from reshard.formats import (
    dcp,
    diagnosis,
    frameworks,
    hugging_face,
    plugins,
    rank_files,
    safetensors,
    torch_save,
)
from reshard.formats.dcp import commit
from reshard.formats.hugging_face import parts
from reshard.storage.globs import expand
from reshard.storage.locating import locate
from reshard.storage.places import Entries, Place, at_a_glance

_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def read(path: object, storage_options: Mapping[str, Any] | None = None) -> Index:
    """The index of the checkpoint at a path, a URL, a glob or a `Place`."""
    place = locate(path, storage_options).pinned()
    with parsing(place, "checkpoint"), collector_paused(), at_a_glance():
        return _read(place)


def _read(place: Place) -> Index:
    kind = place.kind()
    if kind is None:
        return _read_glob(place)
    if kind == "file" and (folder := dcp.folder_of(place)):
        place, kind = folder, "folder"
    entries = place.entries() if kind == "folder" else {}
    diagnosis.require_copied(place, entries)
    index = plugins.read(place)
    if index is None and kind == "folder" and (found := dcp.uncommitted(place)):
        return frameworks.annotate(_read_beside_data(place, found), place)
    index = index or (frameworks.read(place, entries) if kind == "folder" else None)
    index = index or (_read_folder(place) if kind == "folder" else _read_file(place))
    return frameworks.annotate(index, place)


def _read_beside_data(place: Place, found: Entries) -> Index:
    """What lies beside DCP's data is not the checkpoint, unless an unfinished save came later."""
    if commit.is_claimed(found) and (index := parts.read(place)):
        return index
    raise dcp.lacks_metadata(place)


def _read_file(place: Place) -> Index:
    first = place.head(diagnosis.HEAD_BYTES)
    if first.startswith(torch_save.STARTS):
        return rank_files.complete(torch_save.read_index(place))
    if safetensors.starts_like(first):
        return hugging_face.read_file(place)
    if first.startswith(_PICKLE_STARTS):
        return torch_save.read_pickle_index(place)
    if place.name.endswith(".json") and (index := hugging_face.read_index_file(place)):
        return index
    if index := torch_save.read_tar_index(place):
        return index
    raise diagnosis.unknown_file(place)


def _read_folder(place: Place) -> Index:
    if index := dcp.read(place):
        return rank_files.complete(index)
    try:
        index = parts.read(place)
    except hugging_face.Overlapping:
        if (index := rank_files.read(place)) is None:
            raise
    if index := index or rank_files.read(place):
        return index
    dcp.require_committed(place)
    return _read_file(diagnosis.only_checkpoint(place))


def _read_glob(pattern: Place) -> Index:
    places = expand(pattern)
    if not places:
        raise diagnosis.missing(pattern)
    if len(places) == 1:
        return read(places[0])
    if hugging_face.are_shards(places):
        try:
            return hugging_face.read_files(places, str(pattern))
        except hugging_face.Overlapping:
            if not torch_save.is_torch_save(places[0]):
                raise
    names = [place.name for place in places]
    if any(place.kind() == "folder" for place in places) and not rank_files.named_by_rank(names):
        raise diagnosis.several(pattern, names)
    return frameworks.read_files(places) or rank_files.read_files(places, str(pattern))
