"""Folders in the format of `torch.distributed.checkpoint`, whether reshard or torch wrote them."""

from __future__ import annotations

from reshard.core.errors import DamageError, StorageError
from reshard.core.findings import Finding
from reshard.core.index import Index
from reshard.formats import lengths
from reshard.formats.dcp import commit, foreign, own
from reshard.formats.dcp.contents import DATA_SUFFIX, METADATA, RANK_METADATA
from reshard.storage.places import Entries, Place, at_a_glance
from reshard.storage.threads import run_requests

# A checkpoint has a folder for each top-level entry, and the first few tell whether this is one.
_FOLDERS_SEARCHED = 8


def read(folder: Place) -> Index | None:
    return own.read(folder) or foreign.read(folder)


@at_a_glance()
def wrong_lengths(place: Place) -> tuple[Finding, ...]:
    """For a checkpoint of reshard's, which is opened without listing its data files."""
    items = own.open_items(folder_of(place) or place)
    ends = [(items.folder / name, size) for name, size in items.contents.files] if items else []
    return lengths.findings(ends, exact=True)


def folder_of(file: Place) -> Place | None:
    """The checkpoint that a metadata or data file is part of."""
    if file.name == METADATA or RANK_METADATA.fullmatch(file.name):
        return file.parent
    if not file.name.endswith(DATA_SUFFIX):
        return None
    above = file.parent.parent
    in_entry = not _is_committed(file.parent) and _is_committed(above)
    return above if in_entry else file.parent


def uncommitted(folder: Place) -> Entries | None:
    """The folder's files, if it has no metadata and has data files that were written for it."""
    if commit.is_committed(folder) or commit.has_metadata(found := folder.entries()):
        return None
    if any(name.endswith(DATA_SUFFIX) for name in found):
        return found
    inner = _inner(folder, found)
    for one, listed in zip(inner, run_requests(_listed, inner, folder.remote)):
        found |= {f"{one.name}/{name}": size for name, size in listed.items()}
    return found if commit.tokens_in(found) else None


def require_committed(folder: Place) -> None:
    """Raise for a folder whose sub-folders have data files, and none of them any metadata."""
    inner = _inner(folder, folder.entries())
    if not any(map(_is_committed, inner)) and any(map(_has_data, inner)):
        raise lacks_metadata(folder)


def lacks_metadata(folder: Place) -> DamageError:
    if _has_data(folder) and _is_committed(folder.parent):
        return DamageError(
            "it has data files and no .metadata, so it is an unfinished save or one entry of the "
            "checkpoint in its parent folder.",
            f"Open {folder.parent} instead.",
            folder,
        )
    return DamageError(
        "it has DCP data files and no .metadata, so the save never committed, or that hidden "
        "file was not copied (`cp dir/*` skips it).",
        "Copy .metadata too, or use an earlier checkpoint. Any other file in the folder opens by "
        "its own path.",
        folder,
    )


def _inner(folder: Place, found: Entries) -> list[Place]:
    return [folder / name for name, size in found.items() if size is None][:_FOLDERS_SEARCHED]


def _listed(folder: Place) -> Entries:
    try:
        return folder.entries()
    except StorageError:  # someone else's, and closed to us
        return {}


def _is_committed(folder: Place) -> bool:
    return any((folder / name).kind() for name in (METADATA, "__0.metadata"))


def _has_data(folder: Place) -> bool:
    return any(name.endswith(DATA_SUFFIX) for name in folder.entries())
