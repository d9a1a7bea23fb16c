"""Places behind `simplecache::`, `filecache::` and `blockcache::`.

fsspec's caches know a file by its name, and so serve old bytes once it is replaced. This one keeps
blocks under the file's version. Everything but reading goes straight to the storage.
"""

from __future__ import annotations

import atexit
import hashlib
import tempfile
from collections.abc import Hashable
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Literal

from reshard.core.errors import ReshardError
from reshard.storage import drafts
from reshard.storage.access import Access
from reshard.storage.local import LocalPlace
from reshard.storage.places import Entries, Place, Write
from reshard.storage.threads import Lock

# As large as one of the engine's requests.
_BLOCK_BYTES = 8 << 20


class CachedPlace(Place):
    remote = True

    def __init__(self, inner: Place, folder: Place, origin: str) -> None:
        """`origin` tells apart the servers whose paths are alike."""
        super().__init__(inner.path)
        self.inner, self._folder, self._origin = inner, folder, origin
        self.in_object_store, self.moves_at_once = inner.in_object_store, inner.moves_at_once
        self.granted = inner.granted
        self._fetching: dict[int, Lock] = {}

    def __str__(self) -> str:
        return str(self.inner)

    @property
    def url(self) -> str:
        return self.inner.url

    @property
    def address(self) -> Hashable:
        return self.inner.address

    @property
    def crc(self) -> int | None:
        return self.inner.crc

    def _around(self, inner: Place) -> CachedPlace:
        return CachedPlace(inner, self._folder, self._origin)

    def _copies(self) -> Place:
        return self._folder.afresh() / f"reshard-{_digest(self._origin, self.path)}"

    def _read(self, start: int, stop: int) -> bytes:
        if self.version() is None:  # nothing would show that a copy is out of date
            return self.inner.read(start, stop)
        firsts = range(start - start % _BLOCK_BYTES, stop, _BLOCK_BYTES)
        return b"".join(self._part(at, max(start - at, 0), stop - at) for at in firsts)

    def _part(self, first: int, start: int, stop: int) -> bytes:
        length = min(_BLOCK_BYTES, self.size() - first)
        stop, version = min(stop, length), _digest(self.size(), self.version())
        copies = self._copies()
        block = copies / f"{version}.{first}"
        with self._fetching.setdefault(first, Lock()):
            with suppress(ReshardError):
                if block.size() == length:
                    return block.read(start, stop)
            data = self.inner.read(first, first + length)
            self.confirm()  # or newer bytes would be kept under this version
            with suppress(ReshardError):  # a full cache is only slow
                copies.make_folder()
                for name in copies.entries():
                    if version not in name:
                        (copies / name).remove()
                with drafts.whole_file(block) as write:
                    write(data)
        return data[start:stop]

    def remove(self) -> None:
        self.inner.remove()
        drafts.discard(self._copies())

    def _at(self, path: str) -> CachedPlace:
        return self._around(self.inner._at(path))

    def afresh(self) -> CachedPlace:
        return self._around(self.inner.afresh())

    def pinned(self, survey: object = None) -> CachedPlace:
        return self._around(self.inner.pinned(survey))

    def survey(self) -> object:
        return self.inner.survey()

    def _stat(self) -> tuple[int, Hashable]:
        return self.inner.size(), self.inner.version()

    def confirm(self) -> None:
        self.inner.confirm()

    def kind(self) -> Literal["file", "folder"] | None:
        return self.inner.kind()

    def entries(self) -> Entries:
        return self.inner.entries()

    def links(self) -> list[str]:
        return self.inner.links()

    def create(self) -> AbstractContextManager[Write]:
        return self.inner.create()

    def access(self) -> Access | None:
        return self.inner.access()

    def granting(self, access: Access | None) -> CachedPlace:
        return self._around(self.inner.granting(access))

    def behind_links(self) -> CachedPlace:
        return self._around(self.inner.behind_links())

    def hard_link(self, target: Place) -> bool:
        return self.inner.hard_link(self.inner._at(target.path))

    def move(self, target: Place) -> None:
        self.inner.move(self.inner._at(target.path))

    def copy(self, target: Place) -> None:
        self.inner.copy(self.inner._at(target.path))

    def rename_folder(self, target: Place) -> bool:
        return self.inner.rename_folder(self.inner._at(target.path))

    def make_folder(self) -> None:
        self.inner.make_folder()

    def remove_folder(self) -> None:
        self.inner.remove_folder()

    def sync_folder(self) -> None:
        self.inner.sync_folder()


def cache_folder(storage: str | list[str] | tuple[str, ...]) -> Place:
    """For fsspec's `cache_storage`: a folder, several of which the last is written, or "TMP"."""
    storage = storage[-1] if isinstance(storage, list | tuple) else storage
    return LocalPlace.from_path(_temporary().name if storage == "TMP" else storage)


@cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="reshard-cache-", ignore_cleanup_errors=True)
    atexit.register(folder.cleanup)
    return folder


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
