"""The order of operations that makes a save atomic, and the naming of files that it relies on.

Data files get fresh names and are synced. Replacing `.metadata` is the one commit. Only then are
other files removed, and only those whose names show that they are a checkpoint's.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from zlib_ng.zlib_ng import crc32

from reshard.core.errors import ReshardError, StorageError, count, listing
from reshard.core.progress import log
from reshard.formats.dcp.contents import METADATA
from reshard.storage.places import Buffer, Place
from reshard.storage.threads import run_all, run_requests, thread_count

_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")
_FOLDER_LENGTH = 64
_DATA_FILE = re.compile(r"__\d+_\d+\.([0-9a-f]{16})([0-9a-f]{8})\.distcp")
_STOCK_METADATA = re.compile(r"__\d+\.metadata")
_STOCK_FILE = re.compile(r"__\d+_\d+\.distcp|(__\d+)?\.metadata\.tmp|__\d+\.metadata")
# A claim to the commit, or a `.metadata` that is still being written.
_DRAFT = re.compile(r"\.metadata\.[0-9a-f]{16}\.tmp")


@dataclass(frozen=True)
class Attempt:
    """One save or drop, from its start to its commit."""

    token: str
    #: The drafts that were there at the start. One that lasts to the commit is a dead save's.
    drafts: frozenset[str]


def begin(place: Place) -> Attempt:
    if place.kind() == "file":
        raise StorageError(
            "this is a file, and a checkpoint is a folder.",
            "Remove the file, or save somewhere else.",
            place,
        )
    place.make_folder()
    return Attempt(os.urandom(8).hex(), frozenset(filter(_DRAFT.fullmatch, place.entries())))


def folder_names(entries: Iterable[str]) -> list[str]:
    """A folder for each entry, distinct even where the file system ignores case."""
    taken: dict[str, str] = {}
    for entry in entries:
        name = base = _UNSAFE.sub("_", entry)[:_FOLDER_LENGTH] or "_"
        number = len(taken)
        while name.lower() in taken:
            name, number = f"{base}-{number}", number + 1
        taken[name.lower()] = name
    return list(taken.values())


def file_name(folder: str, rank: int, number: int, token: str) -> str:
    """A data file's path in the checkpoint. `folder` is "" for the checkpoint's own."""
    return _joined(folder, f"__{rank}_{number}.{token}{_check(folder, token)}.distcp")


def _check(folder: str, token: str) -> str:
    """Binds a file to its folder: in a copy such as `model-backup/` it is the user's, and stays."""
    return f"{crc32(f'{folder}/{token}'.encode()):08x}"


def _joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def _is_disposable(path: str) -> bool:
    folder, _, name = path.rpartition("/")
    if match := _DATA_FILE.fullmatch(name):
        return match[2] == _check(folder, match[1])
    return not folder and bool(_STOCK_FILE.fullmatch(name) or _DRAFT.fullmatch(name))


def _scan(place: Place, needed: Collection[str] = ()) -> dict[str, int | None]:
    """What is in the folder, and then in each folder of it that could be an entry's."""
    found = place.entries()
    required = {name.partition("/")[0] for name in needed}

    def inside(folder: str) -> dict[str, int | None]:
        try:
            return {
                _joined(folder, name): size for name, size in (place / folder).entries().items()
            }
        except StorageError:
            if folder in required:
                raise
            return {}  # someone else's, and closed to us

    folders = [name for name, size in found.items() if size is None]
    folders = [name for name in folders if name in required or not _UNSAFE.search(name)]
    for more in run_requests(inside, folders, place.remote):
        found.update(more)
    return found


def sizes(place: Place, files: Collection[str]) -> dict[str, int]:
    """The size now of each of `files` that is there."""
    found = _scan(place, files)
    return {name: size for name in files if (size := found.get(name)) is not None}


def confirm(place: Place, files: Mapping[str, int]) -> dict[str, int | None]:
    """Raise unless this process sees each of `files` at its size. Returns all that it saw."""
    found = _scan(place, files)
    if absent := [name for name, size in files.items() if found.get(name) != size]:
        raise StorageError(
            f"the committing rank does not see {count(len(absent), 'data file')} as written: "
            f"{listing(absent[:4])}.",
            "Nothing was committed. Every rank must save to the same shared folder, and no other "
            "save to it may run at the same time.",
            place,
        )
    return found


@contextmanager
def _alone(place: Place, attempt: Attempt) -> Iterator[str]:
    """Lock the folder and, because not all storage has locks, put a claim into it.

    Each save claims before it looks, so of two that commit at once at least one sees the other.
    """
    claim = place / f"{METADATA}.{attempt.token}.tmp"
    with place.locked():
        try:
            with claim.create():
                pass
            yield claim.name
        finally:
            with suppress(ReshardError):  # the next save removes it
                claim.remove()


def commit(
    place: Place,
    attempt: Attempt,
    metadata: Buffer,
    files: Mapping[str, int],
    replaces: Place | None = None,
    obsolete: Collection[str] = (),
) -> None:
    """Make `metadata`, which refers to `files`, the checkpoint. Then remove what it has replaced.

    `replaces` is the file that `metadata` was derived from, which must not have changed since.
    `obsolete` names files to remove that the replaced checkpoint did not name in the usual way.
    """
    in_doubt = False

    def sending() -> None:
        nonlocal in_doubt
        in_doubt = True  # a replacement that reports a failure may have taken effect

    try:
        with _alone(place, attempt) as claim:
            found = confirm(place, files)
            del found[claim]
            if rivals := set(filter(_DRAFT.fullmatch, found)) - attempt.drafts:
                raise StorageError(
                    f"another save is committing to this folder ({listing(rivals)}).",
                    "Nothing was committed. Let one save to a folder run at a time.",
                    place,
                )
            if replaces:
                replaces.confirm()
            (place / METADATA).put(metadata, sending)
            try:
                _remove(place, _disposable(place, found, obsolete) - set(files))
            except ReshardError as error:
                log.warning("The checkpoint is committed, but old files remain. %s", error)
    except BaseException:
        if not in_doubt:
            abandon(place, [name for name in files if attempt.token in name])
        raise


def abandon(place: Place, files: Collection[str]) -> None:
    """Remove the files of a save that will not be committed. What stays, the next save removes."""
    with suppress(ReshardError):
        _remove(place, files)


def _disposable(
    place: Place, found: Mapping[str, int | None], obsolete: Collection[str] = ()
) -> set[str]:
    folders = [name for name, size in found.items() if size is None]
    # Behind a link to a folder lie the files of some other checkpoint.
    links = {name for name in folders if is_link(place / name)}
    files = (name for name, size in found.items() if size is not None)
    files = (name for name in files if name in obsolete or _is_disposable(name))
    return {name for name in files if name.partition("/")[0] not in links}


def _remove(place: Place, files: Collection[str]) -> None:
    run_all(lambda name: (place / name).remove(), sorted(files), thread_count(place.remote))
    for folder in sorted({name.rpartition("/")[0] for name in files} - {""}):
        (place / folder).remove_folder()


def is_link(place: Place) -> bool:
    return not place.remote and os.path.islink(place.path)


def is_committed(place: Place) -> bool:
    return (place / METADATA).kind() == "file"


def delete(place: Place) -> None:
    """Remove a checkpoint, or what a killed save left of one. Other files stay."""
    if place.kind() != "folder":
        return
    with place.locked():
        found = _scan(place)
        for name in (*filter(_STOCK_METADATA.fullmatch, found), METADATA):
            (place / name).remove()
        place.sync_folder()  # no crash may bring the commit back without its files
        _remove(place, _disposable(place, found))
        for name, size in found.items():
            if size is None and not _UNSAFE.search(name):
                (place / name).remove_folder()
    place.remove_folder()
