"""Places behind an fsspec URL. Retries are the client library's business."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import fsspec
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.dirfs import DirFileSystem

from reshard.core.errors import ReshardError, printable
from reshard.storage.places import Buffer, Place, Write

# One part of a multipart upload. S3 allows 10,000 parts, so one file can reach 160 GB.
_PART_BYTES = 16 << 20
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "created")


class RemotePlace(Place):
    remote = True

    def __init__(self, fs: fsspec.AbstractFileSystem, path: str) -> None:
        super().__init__(path.rstrip("/") or path)
        self._given, self.in_object_store = fs, _is_object_store(fs)
        # A save replaces hidden files, such as `.metadata`, in place, so a cached one is stale.
        self.fs = fs.fs if isinstance(fs, CachingFileSystem) and self.name[:1] == "." else fs

    def __str__(self) -> str:
        return printable(self.fs.unstrip_protocol(self.path))

    def _at(self, path: str) -> RemotePlace:
        return RemotePlace(self._given, path)

    def _info(self) -> dict[str, Any]:
        self.fs.invalidate_cache(self.path)
        return self.fs.info(self.path)

    def _stat(self) -> tuple[int, Hashable]:
        info = self._info()
        if info["type"] == "directory":
            raise IsADirectoryError(self.path)
        return info["size"], next((str(info[key]) for key in _VERSION_KEYS if key in info), None)

    def kind(self) -> Literal["file", "folder"] | None:
        with self._errors("look at"), suppress(FileNotFoundError):
            return "folder" if self._info()["type"] == "directory" else "file"
        return None

    def entries(self) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        with self._errors("list"), suppress(FileNotFoundError):
            self.fs.invalidate_cache(self.path)
            for info in self.fs.ls(self.path, detail=True):
                if (path := info["name"].rstrip("/")) != self.path:
                    size = None if info["type"] == "directory" else info["size"]
                    found[path.rpartition("/")[2]] = size
        return dict(sorted(found.items()))

    def _read(self, start: int, stop: int) -> bytes:
        with self._reading():
            if self.fs.async_impl or type(self.fs).cat_file is not _GENERIC_CAT:
                return self.fs.cat_file(self.path, start=start, end=stop)
            # The generic `cat_file` reads ahead by megabytes, which would download weights.
            with self.fs.open(self.path, "rb", cache_type="none") as file:
                file.seek(start)
                return file.read(stop - start)

    @contextmanager
    def create(self) -> Iterator[Write]:
        with self._errors("write"):
            # Not a `with` block: leaving one commits what was written, even on an exception.
            file = self.fs.open(self.path, "wb", block_size=_PART_BYTES)
            try:
                yield file.write
                file.close()
            except BaseException:
                with suppress(Exception):
                    file.discard()
                with suppress(AttributeError):
                    file.closed = True  # or its finaliser would upload the rest
                if not self.in_object_store:
                    with suppress(ReshardError):
                        self.remove()
                raise

    def put(self, data: Buffer) -> None:
        if self.in_object_store:
            with self._errors("write"):
                self.fs.pipe_file(self.path, bytes(data))
        else:  # a file on an SFTP or HDFS server shows while it is being written
            super().put(data)

    def copy(self, target: Place) -> None:
        if self.in_object_store:
            with target._errors("write"):
                self.fs.cp_file(self.path, target.path)
        else:
            super().copy(target)

    def move(self, target: Place) -> None:
        with target._errors("write"):
            if type(self.fs).mv is _GENERIC_MV:  # which takes a name such as run[1] for a pattern
                self.fs.cp_file(self.path, target.path)
                self.fs.rm_file(self.path)
            else:
                self.fs.mv(self.path, target.path)

    def remove(self) -> None:
        with self._errors("remove"), suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    def make_folder(self) -> None:
        # Object stores need no folders, and asking for one there may try to create the bucket.
        if not self.in_object_store:
            with self._errors("create"):
                self.fs.makedirs(self.path, exist_ok=True)

    def remove_folder(self) -> None:
        if not self.in_object_store:
            with suppress(OSError):
                self.fs.rmdir(self.path)


def _is_object_store(fs: fsspec.AbstractFileSystem) -> bool:
    """Their clients are the asynchronous ones, but for that of the `sshfs` package."""
    while isinstance(fs, CachingFileSystem | DirFileSystem):
        fs = fs.fs
    return fs.async_impl and "ssh" not in fs.protocol


_GENERIC_CAT = fsspec.AbstractFileSystem.cat_file
_GENERIC_MV = fsspec.AbstractFileSystem.mv
