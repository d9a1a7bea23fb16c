"""Frameworks whose checkpoints are ordinary torch.save files or DCP folders, told by their keys."""

from __future__ import annotations

import re
from dataclasses import replace

from reshard.core.errors import ReshardError, parsing
from reshard.core.index import Index
from reshard.core.values import Deferred
from reshard.formats import torch_save
from reshard.formats.dcp.contents import DATA_SUFFIX, METADATA
from reshard.formats.frameworks import common
from reshard.storage.places import Entries, Place

CONSOLIDATED = r"consolidated\.(\d+)\.pth?"
LIGHTNING_VERSION = "pytorch-lightning_version"
_CHECKPOINT_FILES = (*torch_save.SUFFIXES, ".safetensors", METADATA, DATA_SUFFIX)
# Each costs a listing, and a set of per-rank folders can have thousands.
_FOLDERS_SEARCHED = 8


def other_folders(entries: Entries) -> list[str]:
    """The first few subfolders of a folder that has no checkpoint's files itself."""
    folders = sorted(name for name, size in entries.items() if size is None and name[0] != ".")
    files = (name for name, size in entries.items() if size is not None)
    return [] if any(n.endswith(_CHECKPOINT_FILES) for n in files) else folders[:_FOLDERS_SEARCHED]


def annotate(index: Index, place: Place) -> Index:
    """Name the framework that wrote a plain checkpoint, and add what it keeps beside it."""
    root = index.tree
    plain = index.format in ("torch.save", "dcp") and isinstance(root, dict)
    if not plain or index.is_own_dcp:
        return index
    if index.format == "dcp" and (place / "meta.pt").kind() == "file":
        return _with_meta(index, place / "meta.pt")
    if isinstance(version := _at(root, LIGHTNING_VERSION), str):
        return replace(index, producer=f"Lightning {version}")
    about = _at(root, "state", "metadata")
    if isinstance(version := _at(about, "composer_env_info", "composer_version"), str):
        size = _at(about, "world_size")
        size = size if isinstance(size, int) else index.world_size
        return replace(index, producer=f"Composer {version}", world_size=size)
    if any(_at(root, "app_state", f"{phase}_progress") for phase in ("train", "eval", "predict")):
        return replace(index, producer="TorchTNT")
    if isinstance(version := _at(root, "ds_version"), str) and "module" in root:
        note = "This is one file of a DeepSpeed checkpoint. Open its folder to read all of it."
        return replace(index, producer=f"DeepSpeed {version}", notes=(*index.notes, note))
    if re.fullmatch(CONSOLIDATED, place.name) and _has_namesakes(place):
        note = "This is one rank's slice of the weights. Open its folder to read all of them."
        return replace(index, notes=(*index.notes, note))
    return index


def _has_namesakes(file: Place) -> bool:
    return any(re.fullmatch(CONSOLIDATED, n) and n != file.name for n in file.parent.entries())


def _with_meta(index: Index, file: Place) -> Index:
    """Lightning and Fabric put whatever is neither a model nor an optimizer in `meta.pt`."""
    try:
        with parsing(file, "Lightning meta.pt"):
            rest = dict(torch_save.read_tree(file))
    except ReshardError as error:
        return common.combined(replace(index, producer="Lightning"), {"meta": common.lost(error)})
    return replace(
        index,
        tree=index.tree | {key: value for key, value in rest.items() if key not in index.tree},
        producer=f"Lightning {rest.get(LIGHTNING_VERSION, 'Fabric')}",
    )


def _at(node: object, *path: str) -> object:
    """The value at a path, or None if there is none that can be read."""
    for key in path:
        node = node.get(key) if isinstance(node, dict) else None
        if isinstance(node, Deferred):
            try:
                node = node.value()
            except ReshardError:
                return None
    return node
