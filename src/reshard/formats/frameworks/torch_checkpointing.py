"""`torch_checkpointing`, one of torchtitan's back ends: a file for each entry and each rank.

`metadata.pkl` has the number of ranks, and the files and placements of the entries that can be
resharded. The other entries are known only by their files' names.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from reshard.core import lazy, limits, tree
from reshard.core.errors import ReshardError, UnsupportedError, damaged, listing, parsing
from reshard.core.index import Index
from reshard.core.lazy import LazyTensor
from reshard.formats import rank_files, safetensors, torch_save
from reshard.formats.codecs import json_reader
from reshard.formats.frameworks import common
from reshard.formats.frameworks.common import MOST_RANKS
from reshard.formats.rank_files import files, shards
from reshard.formats.rank_files.files import RankFile
from reshard.storage.places import Entries, Place
from reshard.storage.threads import run_requests

METADATA = "metadata.pkl"
_DEFAULT = re.compile(r"(.+)_(0|[1-9][0-9]{0,8})\.pt")
_TORCH, _SAFETENSORS = "TorchSerialization", "SafetensorsSerialization"

#: An entry's name, and a rank.
_Key = tuple[str, int]


def read(folder: Place, entries: Entries) -> Index | None:
    # Other tools write a metadata.pkl too.
    if not entries.get(METADATA) or b"nested_path_to_meta" not in (folder / METADATA).head(1024):
        return None
    with parsing(folder, "torch_checkpointing checkpoint"):
        metadata = torch_save.read_pickle_index(folder / METADATA).tree
        world, described = metadata["world_size"], metadata["metadata"]
        limits.check(folder, "the number of ranks", world, MOST_RANKS)
        layouts = _layouts(described, entries, world)
        tensors = {name: _by_name(item) for name, item in described.items()}

        def read_one(key: _Key) -> RankFile:
            name, kind = layouts[key]
            try:
                if name not in entries and (folder / name).kind() is None:
                    raise damaged(folder, f"the file {name} of rank {key[1]} is missing")
                return _rank_file(folder, name, kind, tensors.get(key[0], {}), key[1])
            except ReshardError as error:
                return RankFile(name, None, {}, [], error=error)

        named: dict[str, dict[int, RankFile]] = {}
        for (name, rank), file in zip(layouts, run_requests(read_one, [*layouts], folder.remote)):
            named.setdefault(name, {})[rank] = file
        index = _index(named, world, folder)
    used = {METADATA, *(name.partition("/")[0] for name, _ in layouts.values())}
    if others := sorted(name for name in entries.keys() - used if name[0] != "."):
        note = f"{METADATA} does not list {listing(others)}, which is not read."
        return replace(index, notes=(*index.notes, note))
    return index


def _index(named: Mapping[str, Mapping[int, RankFile]], world: int, folder: Place) -> Index:
    """An entry whose files are all gone, as an optimizer's often are, spoils no other."""
    errors = {name: [one.error for one in own.values() if one.error] for name, own in named.items()}
    lost = {name: found[0] for name, found in errors.items() if len(found) == len(named[name])}
    if not (kept := {name: own for name, own in named.items() if name not in lost}):
        raise next(iter(lost.values()), damaged(folder, "it has no entries"))

    def by_entry(index: Index) -> Index:
        refine = index.refine
        return replace(
            index.under(*kept) if len(kept) == 1 else index,
            format="torch_checkpointing",
            refine=refine and (lambda hints: by_entry(refine(hints))),
        )

    index = by_entry(rank_files.read_sets(kept, world, str(folder)))
    return common.combined(index, {name: common.lost(error) for name, error in lost.items()})


def _layouts(described: Mapping[str, Any], entries: Entries, world: int) -> dict[_Key, tuple]:
    """The name of each file, and how it was written."""
    found = {}
    for name, item in described.items():
        for rank, layout in sorted(item["rank_to_layout_info"].items()):
            own = layout and (layout["file_path"], layout["serialization_format"]["type"])
            found[name, rank] = own or (f"{name}_{rank}.pt", _TORCH)
    listed = {name for name, _ in found.values()}
    matches = filter(None, map(_DEFAULT.fullmatch, entries.keys() - listed))
    for name, rank in sorted((match[1], int(match[2])) for match in matches):
        if name not in described and rank < world:
            found[name, rank] = f"{name}_{rank}.pt", _TORCH
    return found


def _by_name(item: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """The descriptions of each tensor, under its dotted path."""
    paths = item["nested_path_to_metadata"].items()
    return {".".join(map(str, json_reader.parse(path))): groups for path, groups in paths}


def _rank_file(
    folder: Place, name: str, kind: str, described: Mapping[str, list], rank: int
) -> RankFile:
    file = folder / name
    if kind == _TORCH:
        index = torch_save.read_index(file)
        held, fingerprint = index.tree, index.fingerprint
    elif kind == _SAFETENSORS:
        held, _ = safetensors.read_tensors(file)
        fingerprint = safetensors.fingerprint(held)
    else:
        raise UnsupportedError(
            f"{kind!r:.80} is not supported.",
            "Read this file with the library that wrote it.",
            file,
        )

    placed = tree.map_named(
        held, lambda leaf, key: _share(leaf, described.get(key, []), rank, file)
    )
    return files.describe(name, placed, file, fingerprint)


def _share(held: object, groups: list[dict], rank: int, file: Place) -> object:
    """A pickled DTensor describes itself. Nothing describes a whole tensor that rank 0 lacks."""
    about = next((group["sharding_metadata"] for group in groups if rank in group["ranks"]), None)
    if about is None or not isinstance(held, LazyTensor):
        return held
    if about["type"] != "DTensorShardingMetadata":
        raise UnsupportedError(
            f"its tensors are placed by {about['type']!r:.80}, and not as DTensors.",
            "Load it with the resharder that saved it, and save it again with reshard.save.",
            file,
        )
    data, spec = about["data"], about["data"]["mesh_spec"]
    placements = [(one["type"], one) for one in data["placements"]]
    if all(kind == "Replicate" for kind, _ in placements):
        return held
    mesh = shards.Mesh.of(np.reshape(spec["mesh_data"], spec["mesh_shape"]), rank)
    shape = lazy.checked_shape(data["global_shape"], held.dtype, file)
    return shards.placed(held, shape, held.dtype, mesh, placements)
