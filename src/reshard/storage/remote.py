"""Places behind an fsspec URL. Retries are the client library's business."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from reshard.core import secrecy
from reshard.core.errors import ReshardError, printable
from reshard.storage.clients import Client
from reshard.storage.places import Buffer, Entries, Place, Write, cannot_replace, tidy

# One part of an upload through a client's own file object.
_PART_BYTES = 16 << 20
# What clients call a file's version, and failing that, the signs of its last change.
_VERSION = re.compile(r"etag|generation|blob_id|xet_hash", re.IGNORECASE)
_TIME = re.compile(r".*(mtime|modif|updated).*", re.IGNORECASE)
_CHANGE = re.compile(rf"{_TIME.pattern}|ino", re.IGNORECASE)
# With a little to spare, since a kernel stamps files by a clock that lags by up to a tick.
_SECOND = 1.02
# A time further ahead than this comes from a wrong clock, and waiting for it would prove nothing.
_MOST_WAIT = 3


class RemotePlace(Place):
    remote = True

    def __init__(self, client: Client, path: str) -> None:
        super().__init__(path.rstrip("/") or path)
        self.client, self.fs, self.secrets = client, client.fs, client.secrets
        traits = client.traits
        self.in_object_store = traits.whole_uploads
        self.moves_at_once = bool(traits.rename) or (traits.copies and traits.parallel)

    def __str__(self) -> str:
        return printable(secrecy.shown(self.url))

    @property
    def url(self) -> str:
        return self.fs.unstrip_protocol(self.path)

    @contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        with secrecy.concealing(self.secrets), super()._errors(verb):
            yield

    def _at(self, path: str) -> RemotePlace:
        return type(self)(self.client, path)

    def _info(self) -> dict[str, Any]:
        return self.client.fresh("info", self.path)

    def _stat(self) -> tuple[int, Hashable]:
        info = self._info()
        if info["type"] == "directory":
            raise IsADirectoryError(self.path)
        if wait := _rest_of_its_second(info):
            time.sleep(wait)
            info = self._info()
        signs = _fields(info, _VERSION) or _fields(info, _CHANGE) or [info.get("created")]
        return info["size"], " ".join(str(sign) for sign in signs if sign) or None

    def modified(self) -> float | None:
        with self._reading():
            return next(filter(None, map(_timestamp, _fields(self._info(), _TIME))), None)

    def kind(self) -> Literal["file", "folder"] | None:
        with self._errors("look at"), suppress(FileNotFoundError, NotADirectoryError):
            return "folder" if self._info()["type"] == "directory" else "file"
        return None

    def entries(self) -> Entries:
        found: Entries = {}
        with self._errors("list"), suppress(FileNotFoundError):
            for info in self.client.fresh("ls", self.path, detail=True):
                if (path := info["name"].rstrip("/")) == self.path:
                    continue
                with suppress(FileNotFoundError):  # a link that leads nowhere
                    info = self._at(path)._info() if _is_link(info) else info
                    size = None if info["type"] == "directory" else info["size"]
                    found[path.rpartition("/")[2]] = size
        return tidy(found)

    def links(self) -> list[str]:
        if self.client.traits.folders:
            with self._errors("list"), suppress(FileNotFoundError):
                listed = filter(_is_link, self.client.fresh("ls", self.path, detail=True))
                return [info["name"].rstrip("/").rpartition("/")[2] for info in listed]
        return []

    def rename_folder(self, target: Place) -> bool:
        with target._errors("write"), self.client.turn():
            return self.is_link() and self.client.rename(self.path, target.path)

    def _read(self, start: int, stop: int) -> bytes:
        with self._reading(), self.client.turn():
            if self.client.traits.ranges:
                return self.fs.cat_file(self.path, start=start, end=stop)
            with self.fs.open(self.path, "rb", cache_type="none") as file:
                file.seek(start)
                return file.read(stop - start)

    @contextmanager
    def create(self) -> Iterator[Write]:
        def write(data: Buffer) -> None:
            with turn():
                file.write(data)

        turn = self.client.turn
        options = {"block_size": _PART_BYTES, **dict(self.client.traits.writing)}
        with self._errors("write"):
            # Not a `with` block: leaving one commits what was written, even on an exception.
            file = self.client.call(self.fs.open, self.path, "wb", **options)
            try:
                yield write
                with turn():
                    file.close()
            except BaseException:
                with turn():
                    _abandon(file)
                if not self.in_object_store:
                    with suppress(ReshardError):
                        self.remove()
                raise

    def _copied_by_the_store(self, target: Place) -> bool:
        if self.client.traits.copies:
            with target._errors("write"), suppress(NotImplementedError):
                self.client.fresh("cp_file", self.path, target.path)
                return True
        return False

    def copy(self, target: Place) -> None:
        if not self._copied_by_the_store(target):
            super().copy(target)

    def move(self, target: Place) -> None:
        with target._errors("write"), self.client.turn():
            if self.client.rename(self.path, target.path):
                return
            if not self._copied_by_the_store(target):
                source, upload = self.afresh(), self._at(target.path)
                if not upload.in_object_store and upload.kind():
                    if not upload._would_show_whole(source.size()):
                        raise cannot_replace(target)
                    upload.in_object_store = True  # so a failure leaves the old file be
                Place.copy(source, upload)
            self.client.call(self.fs.rm_file, self.path)

    def _would_show_whole(self, size: int) -> bool:
        """Of a client that is not known: whether a file stays out of sight until it is closed."""
        trial = self._at(f"{self.path}.{os.urandom(8).hex()}.tmp")
        try:
            with trial.create() as write:
                write(bytes(min(size, _PART_BYTES + 1)))
                return trial.kind() is None
        finally:
            trial.remove()

    def remove(self) -> None:
        with self._errors("remove"):
            try:
                self.client.call(self.fs.rm_file, self.path)
            except FileNotFoundError:
                pass
            except Exception:  # FTP and the Hub have other errors for a file that is not there
                if self.kind():
                    raise

    def make_folder(self) -> None:
        # Object stores need no folders, and asking for one there may try to create the bucket.
        if self.client.traits.folders and self.kind() != "folder":
            with self._errors("create"):
                try:
                    self.client.call(self.fs.makedirs, self.path, exist_ok=True)
                except Exception:  # another rank may have made it meanwhile
                    if self.kind() != "folder":
                        raise

    def remove_folder(self) -> None:
        if self.client.traits.folders:
            with suppress(Exception):
                # pyarrow's `rmdir`, as for HDFS, would take the contents too.
                listed = self.client.fresh("ls", self.path, detail=True)
                if all(info["name"].rstrip("/") == self.path for info in listed):
                    self.client.call(self.fs.rmdir, self.path)


def _is_link(info: dict[str, Any]) -> bool:
    return info["type"] == "link" or bool(info.get("islink"))


def _abandon(file: Any) -> None:
    """Leave an open file so that its finaliser sends nothing, on whichever thread that runs."""
    with suppress(Exception):
        getattr(file, "discard", file.close)()
    with suppress(AttributeError):
        file.closed = True


def _fields(info: dict[str, Any], names: re.Pattern[str]) -> list[Any]:
    return [info[key] for key in sorted(info) if names.fullmatch(key) and info[key]]


def _rest_of_its_second(info: dict[str, Any]) -> float:
    """SFTP, FTP and HTTP count whole seconds, so a second write within one would not show."""
    if _fields(info, _VERSION) and "Last-Modified" not in info:  # of which servers make their ETag
        return 0
    times = [at for at in map(_timestamp, _fields(info, _CHANGE)) if at and not at % 1]
    waits = (at + _SECOND - time.time() for at in times)
    return max((wait for wait in waits if 0 < wait < _MOST_WAIT), default=0)


def _timestamp(value: object) -> float | None:
    if isinstance(value, str):
        for parse in (_ftp_time, parsedate_to_datetime, _iso_time):
            with suppress(ValueError):
                return parse(value).timestamp()
    if isinstance(value, datetime):
        return value.timestamp()
    return value if isinstance(value, int | float) else None


def _ftp_time(text: str) -> datetime:
    return datetime.strptime(text, "%Y%m%d%H%M%S").replace(tzinfo=timezone.utc)


def _iso_time(text: str) -> datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00"))
