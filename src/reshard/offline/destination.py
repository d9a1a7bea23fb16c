"""What `convert` may write to: the format that a name implies, and what must not be replaced."""

from __future__ import annotations

import os
from collections.abc import Iterator

from reshard.core import lazy
from reshard.core.errors import ReshardError, StorageError, UnsupportedError, listing, printable
from reshard.core.lazy import LazyTensor
from reshard.formats import frameworks
from reshard.naming import stored_models
from reshard.offline.opening import Opened
from reshard.storage.globs import expand
from reshard.storage.places import Place

FOLDERS, FILES = ("dcp", "hf"), ("torch", "safetensors")
_SUFFIXES = dict.fromkeys(("pt", "pth", "bin", "ckpt", "tar"), "torch")
_SUFFIXES |= {"safetensors": "safetensors", "dcp": "dcp"}
# These folders say which files are theirs. Any other is read by what it contains, so that a new
# file in it could pass for the checkpoint.
_LISTING_THEIR_FILES = ("dcp", "deepspeed", "megatron", "torchsnapshot", "bytecheckpoint")


def format_of(place: Place, to: str | None) -> str:
    suffix = os.path.splitext(place.name)[1][1:].lower()
    if to is None and (suffix in _SUFFIXES or not suffix.isalpha()):  # "llama-3.1" has none
        return _SUFFIXES.get(suffix, "dcp")
    if to not in (*FOLDERS, *FILES):
        fault = f"{to!r} is not a format" if to else f"the suffix .{printable(suffix)} is unknown"
        raise UnsupportedError(
            f"{fault}.", f"Pass to= (--to) with one of {listing([*FOLDERS, *FILES])}.", place
        )
    return to


def check(place: Place, to: str, source: Opened, force: bool) -> None:
    """Raise unless `place` may be written."""
    kind, wanted = place.kind(), "folder" if to in FOLDERS else "file"
    occupied = kind == "file" or (kind == "folder" and bool(place.entries()))
    if harm := _harm(place, wanted, occupied, source):
        raise StorageError(f"{harm}.", "Write somewhere else; a source is never changed.", place)
    if kind not in (None, wanted):
        raise StorageError(
            f"this is a {kind}, and {to} is written as a {wanted}.",
            f"Name a {wanted}"
            + (", or choose another format with to= (--to)." if kind == "folder" else "."),
            place,
        )
    if kind == "file" and not place.remote and not os.path.isfile(place.path):
        raise StorageError("this is a device or a pipe.", "Name an ordinary file.", place)
    if occupied and kind == "folder" and _is_a_frameworks(place):
        raise StorageError(
            "it holds a training framework's checkpoint, which would still be read in place of the "
            "new one.",
            "Name another folder, or delete that checkpoint first.",
            place,
        )
    if occupied and not force:
        raise StorageError("it already exists.", "Pass force=True (--force) to replace it.", place)


def _is_a_frameworks(folder: Place) -> bool:
    """Those readers are asked first, and their files are not ours to remove."""
    try:
        return frameworks.read(folder) is not None
    except StorageError:
        raise
    except ReshardError:
        return True


def _harm(place: Place, wanted: str, occupied: bool, source: Opened) -> str | None:
    given = source.place
    origins = [] if given is None else [given] if given.kind() else expand(given)
    targets = _spellings(place)
    for origin in map(_spellings, origins):
        if any(_is_within(path, target) for path in origin for target in targets):
            return "this is the source, or holds it"
        if occupied and any(_is_within(target, path) for path in origin for target in targets):
            return "this exists inside the source, and may be part of it"
        by_content = source.index.format not in _LISTING_THEIR_FILES
        if by_content and wanted == "file" and origin & _spellings(place.parent):
            return "a new file in the source's folder would change how that folder is read"
    for file in set(_files(source.index.tree)) if occupied else ():
        if any(_is_within(path, target) for path in _spellings(file) for target in targets):
            return f"the source's tensors are read from {file}"
    return None


def _spellings(place: Place) -> set[str]:
    """A path as it was given, and with its links resolved."""
    if place.remote:
        return {str(place)}
    folder = os.path.realpath(place.parent.path)
    return {os.path.realpath(place.path), os.path.normpath(os.path.join(folder, place.name))}


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _files(root: object) -> Iterator[Place]:
    for _, leaf in stored_models.contents(root):
        for piece in lazy.pieces_of(leaf) if isinstance(leaf, LazyTensor) else ():
            for block in getattr(piece.block, "blocks", [piece.block]):
                if isinstance(file := getattr(block, "source", None), Place):
                    yield file
