"""Hugging Face folders: weights in safetensors or `.bin` files, with or without an index."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from reshard.core import lazy, limits
from reshard.core.boxes import Box, tiling_fault
from reshard.core.errors import DamageError, UnsupportedError, count, damaged, listing, parsing
from reshard.core.findings import Finding
from reshard.core.index import Index, fingerprint_of
from reshard.core.lazy import LazyTensor
from reshard.core.words import natural
from reshard.formats import clocks, diagnosis, lengths, safetensors, torch_save
from reshard.formats.codecs import json_reader
from reshard.formats.hugging_face import ties
from reshard.formats.hugging_face.files import CONFIG, INDEX, USUAL, WEIGHT_FILE, has_whole_set
from reshard.formats.safetensors import ARCHITECTURE, HOST, VERSIONS
from reshard.naming import evidence
from reshard.storage import file_sets
from reshard.storage.places import Place
from reshard.storage.threads import run_requests
from reshard.translation import records

FORMAT = "Hugging Face"
_SHARDING = "DCP_SHARDING_INFO"
_NO_FREE_TEXT = (_SHARDING, VERSIONS, ARCHITECTURE, HOST, "DCP_VERSION", "format")
_FILE_NAME = re.compile(
    r"(?:shard-(?P<rank>[0-9]{1,6})-)?(?P<stem>.+?)(?:-(?P<part>[0-9]{1,6})-of-(?P<parts>[0-9]{1,6}))?"
    r"(?P<suffix>\.safetensors|\.bin)(?:\.index\.json)?"
)
_OTHER_CHECKPOINTS = (*torch_save.SUFFIXES, ".safetensors")


class Overlapping(UnsupportedError):
    """Files that are named like shards have names in common. Ranks may have written them."""


@dataclass(frozen=True)
class _Shard:
    place: Place
    tensors: dict[str, Any]
    fingerprint: int
    header: Mapping[str, str] | None = None  # None for a torch.save file
    problems: tuple[Finding, ...] = ()


def read(folder: Place, alone: bool = True) -> Index | None:
    """The model's weights in a folder. Unless they are read `alone`, the caller reads the rest."""
    entries = folder.entries()
    if file_sets.is_unfinished(entries):
        require_finished(folder)
    files = [name for name, size in entries.items() if size is not None and name[0] != "."]
    sets: dict[str, list[str]] = {}
    for name in sorted(files, key=natural):
        if match := _FILE_NAME.fullmatch(name):
            sets.setdefault(match["stem"] + match["suffix"], []).append(name)
    if usual := [whole for whole in USUAL if whole in sets]:
        chosen = sets[usual[0]]
        index = _read_set(folder, usual[0], chosen)
    elif len(split := [whole for whole, names in sets.items() if names != [whole]]) == 1:
        chosen = sets[split[0]]
        index = _read_set(folder, split[0], chosen)
    elif not split and len(chosen := [name for name in sets if name.endswith(".safetensors")]) > 1:
        index = read_files([folder / name for name in chosen], str(folder))
    else:
        return None
    others = [name for name in files if name.endswith(_OTHER_CHECKPOINTS) and name not in chosen]
    note = f"Also in the folder, and read only when opened by their own paths: {listing(others)}."
    notes = (note,) if others and alone else ()
    return _configured(replace(index, notes=index.notes + notes), folder, CONFIG in files)


def require_finished(folder: Place) -> None:
    """An export that has not begun to change the folder leaves it to be read as it was."""
    entries = folder.entries()
    if not file_sets.is_unfinished(entries) or has_whole_set(entries):
        return
    whole = file_sets.whole_drafts(folder, entries)
    if whole or any(map(WEIGHT_FILE.fullmatch, entries)):
        raise DamageError(
            "an export into this folder is under way, or was interrupted.",
            "Wait for it, or run it again."
            + "".join(f" Its files are whole in {draft}." for draft in whole[:1]),
            folder,
        )


def _configured(index: Index, folder: Place, has_config: bool) -> Index:
    config, said = config_in(folder) if has_config else {}, evidence.of(index.tree)
    if declared := ties.of_config(config, index.tree):
        index = replace(index, tree=replace(said, ties={**declared, **said.ties}).on(index.tree))
    return replace(_spelt(index, config), format=FORMAT)


def read_variant(file: Place) -> Index:
    """The one file that stands for its folder's weights."""
    has_config = (file.parent / CONFIG).kind() == "file"
    return _configured(read_files([file], str(file)), file.parent, has_config)


def read_file(place: Place) -> Index:
    """One safetensors file. Under the name that transformers gives it, its config counts."""
    index, folder = read_files([place], str(place)), place.parent
    has_config = place.name == USUAL[0] and (folder / CONFIG).kind() == "file"
    return _spelt(index, config_in(folder)) if has_config else index


def config_in(folder: Place) -> dict[str, Any]:
    with suppress(DamageError):  # the weights are whole without it
        return config if type(config := json_reader.read(folder / CONFIG)) is dict else {}
    return {}


def _spelt(index: Index, config: Mapping[str, object]) -> Index:
    if "model_type" not in config or (own := records.of(index.tree, index.where)).spelling:
        return index
    return replace(index, tree=records.of_folder(config, own.settings).on(index.tree))


def _read_set(folder: Place, whole: str, names: list[str]) -> Index:
    """As in transformers, a single file wins over the index that an earlier save left."""
    if whole + INDEX in names:
        listed = _parse_index(folder / (whole + INDEX))
        if listed is None:
            raise diagnosis.unknown_file(folder / (whole + INDEX))
        if whole not in names or whole in listed[0].values():
            return _read_listed(folder, whole + INDEX, *listed)
    return read_files([folder / n for n in ([whole] if whole in names else names)], str(folder))


def read_index_file(place: Place) -> Index | None:
    if (listed := _parse_index(place)) is None:
        return None
    index = _read_listed(place.parent, place.name, *listed)
    return _configured(index, place.parent, (place.parent / CONFIG).kind() == "file")


def _parse_index(place: Place) -> tuple[dict[str, str], dict[str, Any]] | None:
    try:
        content = json_reader.read(place, "Hugging Face index", unique=True)
    except DamageError as error:
        raise diagnosis.placeholder(place, place.head(diagnosis.HEAD_BYTES)) or error from None
    with parsing(place, "Hugging Face index"):
        if "weight_map" not in content:
            return None
        if not all(type(file) is str for file in content["weight_map"].values()):
            raise ValueError("weight_map does not map names to files")
        return content["weight_map"], dict(content.get("metadata") or {})


def _read_listed(
    folder: Place, index_name: str, homes: dict[str, str], metadata: dict[str, Any]
) -> Index:
    files = list(dict.fromkeys(homes.values()))
    shards = dict(zip(files, _open_all([folder / file for file in files])))
    # transformers loads all that the files hold; the index settles which file a name is from.
    extra = {name: t for shard in shards.values() for name, t in shard.tensors.items()}
    tensors = {name: shards[file].tensors.get(name) for name, file in homes.items()}
    tensors = {name: t for name, t in tensors.items() if t is not None}
    tensors |= {name: tensor for name, tensor in extra.items() if name not in homes}
    index = _index(list(shards.values()), tensors, str(folder), metadata)
    if absent := [f"{name} ({file})" for name, file in homes.items() if name not in index.tree]:
        raise damaged(folder / index_name, f"the files that it names lack {listing(absent)}")
    return index


def are_shards(places: Sequence[Place]) -> bool:
    """Whether the names say that these files are parts of one set of weights."""
    matches = [_FILE_NAME.fullmatch(place.name) for place in places]
    return len({place.parent.path for place in places}) == 1 and all(
        match and (match["part"] or match["suffix"] == ".safetensors") for match in matches
    )


def read_files(places: Sequence[Place], where: str) -> Index:
    """Files that each hold some of the names, or some boxes of each tensor."""
    places = [place for place in places if not place.name.endswith(INDEX)]
    if len(places) > 1 or where != str(places[0]):
        _require_all_parts(places, where)
    shards = _open_all(places)
    if all(_SHARDING in (shard.header or ()) for shard in shards):
        return _joined(shards, where)
    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    if len(tensors) != sum(len(shard.tensors) for shard in shards):
        several = diagnosis.several(where, [place.name for place in places])
        raise Overlapping(several.cause, several.remedy, where)
    index = _index(shards, tensors, where, {})
    match = _FILE_NAME.fullmatch(places[0].name)
    if len(places) == 1 and match and int(match["parts"] or 1) > 1:
        note = f"This is one file of {int(match['parts'])}. Open its folder to get them all."
        return replace(index, notes=(note,))
    return index


def _require_all_parts(places: Sequence[Place], where: str) -> None:
    numbered = [m for place in places if (m := _FILE_NAME.fullmatch(place.name)) and m["part"]]
    if len({(m["stem"], int(m["parts"]), m["suffix"]) for m in numbered}) > 1:
        raise diagnosis.several(where, [place.name for place in places])
    present = {int(match["part"]) for match in numbered}
    for match in numbered[:1]:
        total, digits = int(match["parts"]), len(match["part"])
        # Some publishers count from zero, and then the total is the count or the last number.
        expected = range(total) if 0 in present else range(1, total + 1)
        if absent := [
            f"{match['stem']}-{part:0{digits}}-of-{match['parts']}{match['suffix']}"
            for part in expected
            if part not in present
        ]:
            raise damaged(where, f"it lacks {count(len(absent), 'file')}: {listing(absent)}")


def _open_all(places: Sequence[Place]) -> list[_Shard]:
    return run_requests(_open, places, any(place.remote for place in places))


def _open(place: Place) -> _Shard:
    try:
        tensors, metadata = safetensors.read_tensors(place)
    except DamageError:
        if safetensors.starts_like(place.head(diagnosis.HEAD_BYTES)):
            raise
    else:
        short = safetensors.missing_bytes(place, tensors)
        cause = f"the file is cut short by {count(short, 'byte')}"
        problems = (lengths.of_file(place, cause),) if short else ()
        return _Shard(place, tensors, safetensors.fingerprint(tensors), metadata, problems)
    if not torch_save.is_torch_save(place):
        raise diagnosis.unknown_file(place)
    index = torch_save.read_index(place)
    if not isinstance(index.tree, dict):
        raise damaged(place, "it should hold a dict of weights, and does not")
    return _Shard(place, index.tree, index.fingerprint, problems=index.problems)


def _index(
    shards: Sequence[_Shard], tensors: dict[str, Any], where: str, metadata: Mapping[str, object]
) -> Index:
    limits.check(where, "the number of tensors", len(tensors), limits.TENSORS)
    header = {k: v for shard in shards for k, v in (shard.header or {}).items()}
    versions = _versions(header.get(VERSIONS, "{}"))
    versions |= {k: v for shard in shards for k, v in evidence.of(shard.tensors).metadata.items()}
    model = {"architecture": header.get(ARCHITECTURE, ""), "host": header.get(HOST, "")}
    header = {key: text for key, text in header.items() if key not in _NO_FREE_TEXT}
    declared = ties.of_metadata({**metadata, **header}, tensors)
    shown = {alias: tensors[declared[alias]] for alias in ties.spelt_as_weights(declared, tensors)}
    header = {key: text for key, text in (header | declared).items() if key not in shown}
    tensors = tensors | shown
    if any(shard.header is not None for shard in shards):  # their order is not the model's
        tensors = {name: tensors[name] for name in sorted(tensors)}
    numbered = [s for s in shards if (m := _FILE_NAME.fullmatch(s.place.name)) and m["part"]]
    mixed = clocks.mixed_saves([shard.header or {} for shard in numbered], where)
    return Index(
        evidence.Evidence(versions, header, declared, hosted={}, **model).on(tensors),
        "safetensors",
        where,
        fingerprint=fingerprint_of([shard.fingerprint for shard in shards]),
        problems=(*mixed, *(problem for shard in shards for problem in shard.problems)),
    )


def _versions(text: str) -> dict[str, Any]:
    """A state dict's `_metadata`, which `convert` keeps in the header."""
    with suppress(ValueError, TypeError, RecursionError):
        return dict(json_reader.parse(text))
    return {}


def _joined(shards: Sequence[_Shard], where: str) -> Index:
    """What `HuggingFaceStorageWriter` wrote: each rank's boxes, and no full shapes."""
    parts: dict[str, list[tuple[Box, LazyTensor]]] = {}
    for shard in shards:
        with parsing(shard.place, _SHARDING):
            for name, offsets in saved_offsets(shard.header or {}).items():
                part = shard.tensors[name]
                corner = lazy.checked_shape(offsets or [0] * part.ndim, part.dtype, shard.place)
                parts.setdefault(name, []).append((Box(corner, part.shape), part))
    if len({name for shard in shards for name in shard.tensors}) != len(parts):
        raise damaged(where, f"{_SHARDING} does not give the offsets of every tensor")
    tensors = {name: _whole(name, boxes, where) for name, boxes in parts.items()}
    index = _index(shards, tensors, where, {})
    ranks = {int(m["rank"]) for s in shards if (m := _FILE_NAME.match(s.place.name)) and m["rank"]}
    absent = [f"shard-{n:05}-*" for n in range(1, max(ranks, default=0)) if n not in ranks]
    for name, boxes in parts.items():
        if fault := tiling_fault(Box.whole(tensors[name].shape), [box for box, _ in boxes]):
            lacking = f", and there is no file {listing(absent)}" if absent else ""
            raise damaged(where, f"in the tensor {name!r}, {fault}{lacking}")
    note = (
        "The files do not record full shapes or the number of ranks, so shapes are inferred from "
        "the parts that are here. If the last rank's file is missing, they come out too small."
    )
    inferred = ranks or any(len(boxes) > 1 for boxes in parts.values())
    return replace(index, world_size=max(ranks, default=None), notes=(note,) if inferred else ())


def saved_offsets(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Where torch's distributed writers say that each tensor of a file lies in the full tensor."""
    places = json_reader.parse(metadata.get(_SHARDING, "{}"))
    return {name: place["saved_offsets"] for name, place in places.items()}


def _whole(name: str, parts: list[tuple[Box, LazyTensor]], where: str) -> LazyTensor:
    first = parts[0][1]
    if any(len(box.offsets) != first.ndim or part.ndim != first.ndim for box, part in parts):
        raise damaged(where, f"the parts of {name!r} differ in their number of dimensions")
    boxes = [box for box, _ in parts if box.volume] or [box for box, _ in parts]
    ends = [max(box.offsets[d] + box.sizes[d] for box in boxes) for d in range(first.ndim)]
    shape = lazy.checked_shape(ends, first.dtype, where)
    return lazy.assemble(shape, first.dtype, [(box.offsets, part) for box, part in parts], name)
