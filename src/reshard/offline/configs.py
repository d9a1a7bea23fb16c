"""Where a source's config.json lies, with the tokenizer and the other files that go beside it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from reshard.core.errors import StorageError
from reshard.formats.dcp.contents import METADATA
from reshard.formats.hugging_face import files, layouts
from reshard.offline import opening, steps
from reshard.storage.locating import locate
from reshard.storage.places import Place
from reshard.translation import records
from reshard.translation.records import Config, ModelRecord

GENERATION = "generation_config.json"


def named(config_from: object, storage_options: Mapping[str, Any] | None) -> Place:
    """The folder that `config_from=` stands for."""
    place = locate(config_from, storage_options)
    folder = place.parent if place.kind() == "file" else place
    if folder.kind() and (files.side_names(folder) or layouts.of(folder)):
        return folder
    if not (folder.kind() and side_files(folder := steps.meant(folder, None, None))):
        raise StorageError(
            "there is no config.json or tokenizer here.",
            "Name the folder of the model that the training started from.",
            place,
        )
    return folder


def side_files(folder: Place) -> dict[str, bytes]:
    """Those of `config_from`. A checkpoint of a transformers model has the config in its index."""
    found = files.side_files(folder)
    if files.CONFIG in found or (folder / METADATA).kind() != "file":
        return found
    opened = opening.read(folder, None)
    return found | recorded(records.of(opened.names.weights, opened.index.where))


def recorded(record: ModelRecord) -> dict[str, bytes]:
    saved = {files.CONFIG: record.published or record.config, GENERATION: record.generation}
    return {name: as_json(config) for name, config in saved.items() if config}


def as_json(config: Config) -> bytes:
    return json.dumps(config, indent=2, sort_keys=True).encode() + b"\n"


def given(folder: Place | None) -> Config:
    """The config of `config_from`."""
    if folder is None or holder([folder]):
        return read([folder] if folder else [])
    return files.parse_config(side_files(folder).get(files.CONFIG, b"{}"), folder)


def around(source: Place | None) -> list[Place]:
    """A source's own folders. A later one goes before an earlier."""
    if source and source.kind() == "folder":
        inner = source / "huggingface"  # verl's
        return [*[inner] * (inner.kind() == "folder"), source]
    return [source.parent] if source and files.WEIGHT_FILE.fullmatch(source.name) else []


def of_entry(source: Place | None, label: str) -> Place | None:
    """The subfolder with the config of an entry, where the source is a model in several parts."""
    if not (source and label and source.kind() == "folder"):
        return None
    layout = layouts.of(source)
    paths = {part.key: part.path for part in layout.parts} if layout else {}
    path = paths.get(label, label if source.entries().get(label, 0) is None else "")
    kinds = files.CONFIG, files.ADAPTER_CONFIG
    return source / path if path and any((source / path / one).kind() for one in kinds) else None


def own(source: Place | None, label: str) -> list[Place]:
    """The folders of an entry: its subfolder, or else the source's."""
    return [inner] if (inner := of_entry(source, label)) else around(source)


def is_same(a: Place, b: Place) -> bool:
    if a.remote or b.remote:
        return str(a).rstrip("/") == str(b).rstrip("/")
    return os.path.realpath(a.path) == os.path.realpath(b.path)


def holder(folders: Sequence[Place], name: str = files.CONFIG) -> Place | None:
    return next((one for one in folders[::-1] if (one / name).kind() == "file"), None)


def read(folders: Sequence[Place], name: str = files.CONFIG) -> Config:
    """Empty if none of them has one."""
    folder = holder(folders, name)
    return files.parse_config((folder / name).read(), folder / name) if folder else {}
