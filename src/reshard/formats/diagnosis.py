"""Saying what a path is when it is not a checkpoint, and what to do about it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from reshard.core.errors import DamageError, ReshardError, StorageError, UnsupportedError, listing
from reshard.core.words import natural
from reshard.formats import safetensors, torch_save
from reshard.formats.dcp.contents import METADATA
from reshard.storage import file_sets
from reshard.storage.places import Place

#: Enough of a file to tell what it is.
HEAD_BYTES = 512
# A folder with more files than this is not searched for the one checkpoint among them.
_MOST_FILES = 256
_LFS_START = b"version https://git-lfs."
_HUB_ID = re.compile(r"\w[\w-]*/[\w.-]+")
_UNPACK = "Unpack it, and open what is inside."
_EXPORT = "Export its weights as safetensors with the library that wrote it."
# By where in a file the mark is, and the mark: what the file is, and the remedy.
_OTHER_FILES = {
    (0, b"\x1f\x8b"): ("a gzip file", _UNPACK),
    (0, b"\x28\xb5\x2f\xfd"): ("a zstd file", _UNPACK),
    (0, b"\xfd7zXZ"): ("an xz file", _UNPACK),
    (0, b"BZh"): ("a bzip2 file", _UNPACK),
    (257, b"ustar"): ("a tar archive", _UNPACK),
    (0, b"GGUF"): ("a GGUF file", _EXPORT),
    (0, b"\x89HDF"): ("an HDF5 file", _EXPORT),
    (0, b"\x93NUMPY"): ("a numpy array", "Read it with numpy.load."),
}
_KNOWN = "reshard reads torch.save files, safetensors, Hugging Face folders and DCP folders"


def missing(place: Place) -> ReshardError:
    remedy = "Check the path, and that every rank can see it."
    if _HUB_ID.fullmatch(str(place)) and not place.parent.kind():
        remedy += f" If it is a model on the Hugging Face Hub, write hf://{place}."
    return StorageError("there is no such file or folder.", remedy, place)


def is_half_copied(entries: Collection[str]) -> bool:
    """DCP's metadata is the first file to go and the last to come, also in a later save."""
    return file_sets.is_partial(entries) and METADATA not in entries


def require_copied(folder: Place, entries: Collection[str]) -> None:
    if is_half_copied(entries):
        raise DamageError(
            "a copy into this folder is under way, or was interrupted.",
            "Wait for it, or run `reshard cp` again.",
            folder,
        )


def several(place: object, names: Iterable[str]) -> ReshardError:
    return UnsupportedError(
        f"this is not one checkpoint. It holds {listing(sorted(names, key=natural))}.",
        "Pass the path of the one that you want.",
        place,
    )


def placeholder(place: Place, first: bytes) -> ReshardError | None:
    """The error for what a failed download or copy leaves where a checkpoint should be."""
    if not first:
        return DamageError(
            "the file is empty.",
            "Its save or copy did not finish. Copy it again, or use an earlier checkpoint.",
            place,
        )
    if first.startswith(_LFS_START):
        return DamageError(
            "this is a Git LFS pointer, and not the file that it points to.",
            "Run `git lfs install && git lfs pull` in that repository.",
            place,
        )
    if first.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return DamageError(
            "this is a web page (HTML or XML), probably the error or login page of a failed "
            "download.",
            "Check the address and your access, and download it again.",
            place,
        )
    return None


def unknown_file(place: Place) -> ReshardError:
    first = place.head(HEAD_BYTES)
    if error := placeholder(place, first):
        return error
    for (at, mark), (kind, remedy) in _OTHER_FILES.items():
        if first.startswith(mark, at):
            return UnsupportedError(f"this is {kind}, not a checkpoint.", remedy, place)
    return UnsupportedError(
        f"this is not a checkpoint in a known format; it starts with {first[:16]!r}.",
        f"{_KNOWN}. If it should be one of those it is damaged: copy it again.",
        place,
    )


def only_checkpoint(folder: Place) -> Place:
    """The one checkpoint file in a folder that is in no format itself, or the reason for none."""
    entries = {name: size for name, size in folder.entries().items() if name[0] != "."}
    if not entries:
        raise StorageError(
            "the folder is empty.", "Check the path, and that the save has finished.", folder
        )
    folders = [name for name, size in entries.items() if size is None]
    files = [name for name, size in entries.items() if size is not None]
    if "batched" in folders and not files:
        raise DamageError(
            "it has TorchSnapshot's data and no .snapshot_metadata, so the save never finished, or "
            "that hidden file was not copied (`cp dir/*` skips it).",
            "Copy .snapshot_metadata too, or use an earlier checkpoint.",
            folder,
        )
    if len(files) > _MOST_FILES:
        raise several(folder, entries)
    heads = {name: (folder / name).head(HEAD_BYTES) for name in files}
    found = [
        name
        for name, first in heads.items()
        if first.startswith((*torch_save.STARTS, _LFS_START)) or safetensors.starts_like(first)
    ]
    if len(found) == 1 and not folders:
        return folder / found[0]
    if found or folders:
        raise several(folder, found + [f"{name}/" for name in folders])
    for name, first in heads.items():
        if name.endswith(torch_save.SUFFIXES) and (error := placeholder(folder / name, first)):
            raise error
    raise UnsupportedError(
        f"there is no checkpoint in this folder, only {listing(files)}.",
        f"{_KNOWN}. Check the path.",
        folder,
    )
