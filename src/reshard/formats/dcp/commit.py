"""The order of operations that makes a save atomic, and the naming of files that it relies on.

Data files get fresh names and are synced. Moving a draft onto `.metadata` is the one commit. Only
files whose names show that they are a checkpoint's are ever removed.

There are no locks, since a store may have none and a stopped job would hold them. A save puts a
claim into the folder, above those that are there, and only the highest claim may go on. It removes
the other saves' drafts, so that none can be moved, and only then their files and claims. To commit,
it writes its draft before it looks at the claims. So an earlier save sees the higher claim, or
loses its draft, or has committed before the later one reads `.metadata`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Literal

from zlib_ng.zlib_ng import crc32

from reshard.core.errors import ReshardError, StorageError, UnsupportedError, count, listing
from reshard.core.progress import log
from reshard.formats.dcp.contents import METADATA, RANK_METADATA
from reshard.storage import folders
from reshard.storage.places import Buffer, Entries, Place, at_a_glance
from reshard.storage.threads import run_all, run_requests, thread_count

#: The empty file by which a run tells a step that has lost `.metadata` from a killed save.
RECEIPT = "committed"

_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")
_FOLDER_LENGTH = 64
_DATA_FILE = re.compile(r"__\d+_\d+\.([0-9a-f]{16})([0-9a-f]{8})\.distcp")
_STOCK_FILE = re.compile(r"__\d+_\d+\.distcp|(__\d+)?\.metadata\.tmp|__\d+\.metadata")
_DRAFT = re.compile(r"\.metadata\.[0-9a-f]{16}\.tmp")
_CLAIM = re.compile(r"\.metadata\.(?P<turn>\d{1,18})\.(?P<token>[0-9a-f]{16})\.(?P<by>save|step)")


class Attempt:
    """One save or drop, from its start to its commit. A run's is `by` "step".

    `allowed` is called just before the commit, and can still refuse it. `guard` is shown the
    folder's content then, and also at the start.
    """

    _claim: Place
    _before: set[str]  # what the folder held at the start

    def __init__(
        self,
        place: Place,
        by: Literal["save", "step"] = "save",
        allowed: Callable[[], object] = lambda: None,
        guard: Callable[[Place, Entries], object] = lambda *_: None,
    ) -> None:
        #: The folder. What is created through it is as closed as the files that it replaces.
        self.place = place
        self.token, self._allowed, self._guard = os.urandom(8).hex(), allowed, guard
        self._by, self._in_doubt = by, False
        self._spared: set[str | None] = set()  # the tokens of commits that may yet land

    @property
    def _draft(self) -> Place:
        return self.place / f"{METADATA}.{self.token}.tmp"

    def begin(self) -> Attempt:
        """Claim the folder. Any earlier save to it fails from now on, and its room is freed."""
        with at_a_glance():
            kind = self.place.kind()
            earlier = _claims(self.place.entries()) if kind == "folder" else []
        if kind == "file":
            raise StorageError(
                "this is a file, and a checkpoint is a folder.",
                "Remove the file, or save somewhere else.",
                self.place,
            )
        self.place.make_folder()
        turn = int(earlier[-1]["turn"]) + 1 if earlier else 0
        self._claim = self.place / f"{METADATA}.{turn}.{self.token}.{self._by}"
        self._claim.touch()
        try:
            self.place.sync_folder()  # no crash may leave the files without their claim
            self._revoke_others()
        except BaseException:
            with suppress(ReshardError):
                self._claim.remove()
            raise
        return self

    def _revoke_others(self) -> None:
        place, found = self.place, scan(self.place)
        self._guard(place, found)
        self._before = set(found)
        if old := folders.access_like(place, own(found)):
            self.place = place.granting(old)
        drafts = list(filter(_DRAFT.fullmatch, found))
        claims = self._outranked(found)
        files = {name: token for name in _disposable(place, found) if (token := _token(name))}
        tokens = set(files.values())
        if not (drafts or claims or len(tokens) > 1):
            return
        self._outranked(place.entries())  # or else what was listed may be a later save's
        _remove(place, drafts)
        if not place.moves_at_once:  # their drafts may have been read already
            self._spared = {name.split(".")[2] for name in drafts}
        index = place.afresh() / METADATA
        text = index.read() if tokens and index.kind() == "file" else b""
        live = {token for token in tokens if token.encode() in text}
        # Without a sound index, files that nobody claims may be all that is left of a checkpoint.
        dead = tokens - live if live else {claim["token"] for claim in claims}
        _remove(place, [name for name, token in files.items() if token in dead - self._spared])
        place.sync_folder()
        for claim in claims:  # lowest first: while one is there, so is whichever revoked it
            (place / claim[0]).remove()

    def _outranked(self, found: Entries) -> list[re.Match[str]]:
        """The other claims. Raises unless this one is there, and is the highest."""
        claims = _claims(found)
        if not claims or claims[-1][0] != self._claim.name:
            raise StorageError(
                "another save has taken over this folder, or has begun a later step of the same "
                "run.",
                "Nothing was committed. Let one job at a time save here.",
                self.place,
            )
        return claims[:-1]

    def confirm(self, files: Mapping[str, int]) -> Entries:
        found = scan(self.place, files)
        self._outranked(found)
        require_seen(self.place, files, found)
        return found

    def commit(
        self, metadata: Buffer, files: Mapping[str, int], obsolete: Collection[str] = ()
    ) -> None:
        """Make `metadata`, which refers to `files`, the checkpoint. Then remove what it replaced.

        `obsolete` names files to remove that the replaced checkpoint did not name in the usual way.
        """
        place = self.place
        with self._draft.create() as write:
            write(metadata)
        place.sync_folder()  # what the new bytes refer to must outlast a crash too
        found = self.confirm(files)
        self._guard(place, found)
        self._allowed()
        self._in_doubt = True  # a move that reports a failure may have taken effect
        try:
            self._draft.move(place / METADATA)
        except UnsupportedError:  # unless the storage would not even try
            self._in_doubt = False
            raise
        place.sync_folder()
        try:
            old = _disposable(place, found, obsolete) - {*files, self._claim.name, self._draft.name}
            _remove(place, [name for name in old if _token(name) not in self._spared])
            self._claim.remove()
        except ReshardError as error:
            log.warning("The checkpoint is committed, but old files remain. %s", error)

    def give_up(self) -> None:
        """Remove all that was written, once no rank writes. What stays, the next save removes."""
        if not self._in_doubt:
            with suppress(ReshardError):
                self._draft.remove()
                found = scan(self.place)
                _remove_files(self.place, [name for name in found if _token(name) == self.token])
                with suppress(StorageError):  # a later save may be about to write into the folders
                    self._outranked(self.place.entries())
                    for name in found.keys() - self._before:
                        if found[name] is None:
                            (self.place / name).remove_folder()
                self._claim.remove()

    @contextmanager
    def running(self) -> Iterator[Attempt]:
        self.begin()
        try:
            yield self
        except BaseException:
            self.give_up()
            raise


def _claims(found: Entries) -> list[re.Match[str]]:
    claims = [match for match in map(_CLAIM.fullmatch, found) if match]
    return sorted(claims, key=lambda claim: (int(claim["turn"]), claim["token"]))


def require_seen(place: Place, files: Mapping[str, int], found: Mapping[str, int | None]) -> None:
    """Raise unless a listing shows each of `files` at its size."""
    if absent := [name for name, size in files.items() if found.get(name) != size]:
        raise StorageError(
            f"the committing rank does not see {count(len(absent), 'data file')} of this save, or "
            f"sees another size: {listing(absent[:4])}.",
            "Nothing was committed. Every rank must save to the same shared folder, and no other "
            "save to it may run at the same time.",
            place,
        )


def folder_names(entries: Iterable[str]) -> list[str]:
    """A folder for each entry, distinct even where the file system ignores case."""
    taken: dict[str, str] = {}
    for entry in entries:
        name = base = _UNSAFE.sub("_", entry)[:_FOLDER_LENGTH] or "_"
        number = len(taken)
        while name.lower() in taken or name.lower() == RECEIPT:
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


def _token(path: str) -> str | None:
    """Of the save that wrote a data file, if the file lies where that put it."""
    folder, _, name = path.rpartition("/")
    match = _DATA_FILE.fullmatch(name)
    return match[1] if match and match[2] == _check(folder, match[1]) else None


def _is_disposable(path: str) -> bool:
    return bool(_token(path)) or any(kind.fullmatch(path) for kind in (_STOCK_FILE, _DRAFT, _CLAIM))


def own(found: Entries) -> list[str]:
    """The index and the data files, if the folder holds a committed checkpoint."""
    names = filter(_is_disposable, found)
    data = [name for name in names if not _CLAIM.fullmatch(name) and not name.endswith(".tmp")]
    return [METADATA] * (METADATA in found) + data if has_metadata(found) else []


def removable(place: Place, found: Entries) -> list[str]:
    """The files of a checkpoint or of a save, committed or not. Those that commit come first."""
    marks = [name for name in (RECEIPT, METADATA) if found.get(name) is not None]
    return marks + sorted(_disposable(place, found), key=lambda name: "metadata" not in name)


def others(found: Entries) -> list[str]:
    """The folder's entries that are no part of a checkpoint in DCP, or of a save."""
    mine = {name for name in found if _is_disposable(name) or name in (METADATA, RECEIPT)}
    files = [
        name for name in found if name not in mine and ("/" in name or found[name] is not None)
    ]
    closed = [name for name, size in found.items() if size is None and _UNSAFE.search(name)]
    return sorted({name.partition("/")[0] for name in (*files, *closed)})


def tokens_in(found: Entries) -> set[str]:
    """Those of the saves that wrote the folder's data files."""
    return set(filter(None, map(_token, found)))


def has_stock_files(found: Entries) -> bool:
    return any(map(_STOCK_FILE.fullmatch, found))


def has_metadata(found: Entries) -> bool:
    return METADATA in found or any(map(RANK_METADATA.fullmatch, found))


def is_claimed(found: Entries) -> bool:
    return bool(_claims(found))


def is_claimed_by_a_run(found: Entries) -> bool:
    return any(claim["by"] == "step" for claim in _claims(found))


def scan(place: Place, needed: Collection[str] = ()) -> Entries:
    """What is in the folder, and then in each folder of it that could be an entry's."""
    listings = place.listings()
    found = listings[""]
    required = {name.partition("/")[0] for name in needed}

    def inside(folder: str) -> Entries:
        try:
            listed = listings[folder] if folder in listings else (place / folder).entries()
            return {_joined(folder, name): size for name, size in listed.items()}
        except StorageError:
            if folder in required:
                raise
            return {}  # someone else's, and closed to us

    inner = [name for name, size in found.items() if size is None]
    inner = [name for name in inner if name in required or not _UNSAFE.search(name)]
    for more in run_requests(inside, inner, place.remote):
        found.update(more)
    return found


def abandon(place: Place, files: Collection[str]) -> None:
    """Remove the files of a save that will not be committed. What stays, the next save removes."""
    with suppress(ReshardError):
        _remove_files(place, files)


def _disposable(place: Place, found: Entries, obsolete: Collection[str] = ()) -> set[str]:
    # Behind a link to a folder lie the files of some other checkpoint.
    links = {name for name in place.links() if found.get(name, 0) is None}
    files = (name for name, size in found.items() if size is not None)
    files = (name for name in files if name in obsolete or _is_disposable(name))
    return {name for name in files if name.partition("/")[0] not in links}


def _remove_files(place: Place, files: Collection[str]) -> None:
    run_all(lambda name: (place / name).remove(), sorted(files), thread_count(place.remote))


def _remove(place: Place, files: Collection[str]) -> None:
    """Remove files, and the entries' folders that this leaves empty."""
    _remove_files(place, files)
    folders.remove_empty(place, files)


def is_committed(place: Place) -> bool:
    return (place / METADATA).kind() == "file"


def delete(place: Place) -> None:
    """Remove a checkpoint, or what a killed save left of one. Other files stay."""
    if place.kind() != "folder":
        return
    remove_files(place, found := scan(place))
    remove_if_empty(place, found)


def remove_files(place: Place, found: Entries) -> None:
    for name in (*filter(RANK_METADATA.fullmatch, found), METADATA):
        (place / name).remove()
    place.sync_folder()  # no crash may bring the commit back without its files
    claims = [claim[0] for claim in _claims(found)]
    _remove(place, _disposable(place, found) - set(claims))
    if claims:  # which say, to the last, that the files are no checkpoint's
        place.sync_folder()
        _remove(place, claims)


def remove_if_empty(place: Place, found: Entries) -> None:
    for name, size in found.items():
        if size is None and not _UNSAFE.search(name):
            (place / name).remove_folder()
    place.remove_folder()
