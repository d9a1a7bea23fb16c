"""Places inside a tar or zip archive, which is itself any place.

A member that is stored as it is, is a range of the archive. A compressed one is unpacked once, as
far as it is read, into a temporary file.
"""

from __future__ import annotations

import io
import posixpath
import struct
import tarfile
import threading
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cached_property
from typing import IO, Any, Literal

from fsspec.compression import compr
from fsspec.utils import infer_compression

from reshard.core.errors import ReshardError, StorageError, damaged, parsing, printable
from reshard.storage.places import Entries, Place, ReadOnlyPlace, Source, tidy
from reshard.storage.spool import Spool
from reshard.storage.tally import Tally

# Headers are read in small steps, and compressed data in large ones.
_HEADER_BYTES, _STEP_BYTES = 16 << 10, 4 << 20
_MOST_LINKS = 40
# Of a zip member's own header: the lengths of the two fields that lie between it and the data.
_ZIP_HEADER = struct.Struct("<26xHH")


class Archive(ABC):
    """What an archive held when it was first looked at. Its members are named by `_plain`."""

    protocol: str

    def __init__(self, file: Place, compression: str | None = None) -> None:
        if file.kind() != "file":
            raise StorageError("there is no such archive.", "Check the path.", file)
        self.file, self.compression = file, compression
        self._lock = threading.RLock()
        self._unpacked: dict[str, tuple[IO[bytes], int, int]] = {}
        self._taken = 0
        self.crcs: dict[str, int] = {}
        self._passes: dict[str, tuple[Tally, int]] = {}
        with parsing(file, f"{self.protocol} archive"):
            self.sizes = self._index()
        self.folders: dict[str, Entries] = {"": {}}
        for path, size in self.sizes.items():
            while path:
                path, _, name = path.rpartition("/")
                self.folders.setdefault(path, {})[name], size = size, None

    def __reduce__(self) -> tuple[type[Archive], tuple[Place, str | None]]:
        return type(self), (self.file, self.compression)

    @abstractmethod
    def _index(self) -> dict[str, int | None]:
        """Each member's size, or None for a folder."""

    @abstractmethod
    def _range(self, name: str) -> tuple[Source, int] | None:
        """Where a member begins, if it is stored as it is."""

    @abstractmethod
    def _stream(self, name: str) -> IO[bytes]: ...

    @cached_property
    def _spool(self) -> Spool:
        return Spool(self.file)

    def read(self, name: str, start: int, stop: int) -> bytes:
        with self._lock, parsing(self.file, f"{self.protocol} archive"):
            source, offset = self._range(name) or self._unpack(name, stop)
        return source.read(offset + start, offset + stop)

    def account(self, member: ArchivePlace, start: int, data: bytes) -> None:
        """Check a member's CRC-32 once as much as it holds has been read, by whichever calls."""
        with self._lock:
            tally, done = self._passes.pop(member.path, (Tally(), 0))
            tally.add_to_file(member, start, data)
            if (done := done + len(data)) < member.size():
                self._passes[member.path] = tally, done
                return
        tally.settle()

    def _unpack(self, name: str, stop: int) -> tuple[Source, int]:
        """Members share one sparse file, so that their number costs no descriptors."""
        size = self.sizes[name] or 0
        if name not in self._unpacked:
            self._unpacked[name] = self._stream(name), self._taken, 0
            self._taken += size
        stream, offset, done = self._unpacked.pop(name)  # after a failure it starts again
        while done < stop:
            if not (part := stream.read(min(max(stop - done, _HEADER_BYTES), _STEP_BYTES))):
                raise damaged(self.file, f"its member {printable(name)} is cut short")
            self._spool.write(offset + done, part)
            done += len(part)
        self._unpacked[name] = stream if done < size else io.BytesIO(), offset, done
        return self._spool, offset


class Tar(Archive):
    protocol = "tar"

    def _index(self) -> dict[str, int | None]:
        self._plain_tar = self._decompressed()
        self._tar = tarfile.TarFile(fileobj=_as_file(self._plain_tar, _HEADER_BYTES))
        listed = {_plain(member.name): member for member in self._tar}
        followed = {name: _followed(member, listed) for name, member in listed.items()}
        self._members = {name: one for name, one in followed.items() if one and one.isfile()}
        folders = [name for name, member in listed.items() if member.isdir()]
        return dict.fromkeys(folders) | {name: one.size for name, one in self._members.items()}

    def _decompressed(self) -> Source:
        """A tar has no directory, so a compressed one has to be read to its end to be listed."""
        is_gzip = self.file.head(2) == b"\x1f\x8b"
        codec = self.compression or ("gzip" if is_gzip else infer_compression(self.file.name))
        if codec is None:
            return self.file
        whole = Spool(self.file)
        with compr[codec](_as_file(self.file, _STEP_BYTES), mode="rb") as stream:
            while part := stream.read(_STEP_BYTES):
                whole.write(whole.size(), part)
        return whole

    def _range(self, name: str) -> tuple[Source, int] | None:
        member = self._members[name]
        return None if member.issparse() else (self._plain_tar, member.offset_data)

    def _stream(self, name: str) -> IO[bytes]:
        return self._tar.extractfile(self._members[name]) or io.BytesIO()


class Zip(Archive):
    protocol = "zip"

    def _index(self) -> dict[str, int | None]:
        self._zip = zipfile.ZipFile(_as_file(self.file, _HEADER_BYTES))
        self._members = {_plain(member.filename): member for member in self._zip.infolist()}
        self.crcs = {name: member.CRC for name, member in self._members.items()}
        self._starts: dict[str, int] = {}
        return {name: None if m.is_dir() else m.file_size for name, m in self._members.items()}

    def _range(self, name: str) -> tuple[Source, int] | None:
        member = self._members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            return None
        if name not in self._starts:
            self._stream(name).close()  # which checks the header, and refuses encryption
            end = member.header_offset + _ZIP_HEADER.size
            lengths = _ZIP_HEADER.unpack(self.file.read(member.header_offset, end))
            self._starts[name] = end + sum(lengths)
        return self.file, self._starts[name]

    def _stream(self, name: str) -> IO[bytes]:
        return self._zip.open(self._members[name])


class ArchivePlace(ReadOnlyPlace):
    storage = "an archive"

    def __init__(self, archive: Archive, path: str) -> None:
        super().__init__(_plain(path))
        self._archive = archive

    def __str__(self) -> str:
        return f"{self._archive.protocol}://{printable(self.path)}::{self._archive.file}"

    @property
    def url(self) -> str:
        return f"{self._archive.protocol}://{self.path}::{self._archive.file.url}"

    @property
    def address(self) -> Hashable:
        return self._archive.file.address, self.path

    @property
    def crc(self) -> int | None:
        return self._archive.crcs.get(self.path)

    def _at(self, path: str) -> ArchivePlace:
        return ArchivePlace(self._archive, path)

    def afresh(self) -> ArchivePlace:
        archive = self._archive
        try:
            archive.file.confirm()
        except ReshardError:
            archive = type(archive)(archive.file.afresh(), archive.compression)
        return ArchivePlace(archive, self.path)

    def _stat(self) -> tuple[int, Hashable]:
        if (size := self._archive.sizes.get(self.path)) is None:
            raise FileNotFoundError(self.path)
        version = self._archive.file.version()
        return size, version and (str(self._archive.file), version)

    def confirm(self) -> None:
        self._archive.file.confirm()

    def kind(self) -> Literal["file", "folder"] | None:
        if self._archive.sizes.get(self.path) is not None:
            return "file"
        is_folder = self.path in self._archive.folders or self.path in self._archive.sizes
        return "folder" if is_folder else None

    def entries(self) -> Entries:
        return tidy(self._archive.folders.get(self.path, {}))

    def _read(self, start: int, stop: int) -> bytes:
        try:
            data = self._archive.read(self.path, start, stop)
            if self.crc is not None:
                self._archive.account(self, start, data)
            return data
        except ReshardError:
            self.confirm()  # an archive that has been replaced is not a damaged one
            raise


def _plain(name: str) -> str:
    """`./a//b/` is `a/b`."""
    return posixpath.normpath(f"/{name.lstrip('/')}").lstrip("/")


def _followed(
    member: tarfile.TarInfo | None, listed: dict[str, tarfile.TarInfo]
) -> tarfile.TarInfo | None:
    for _ in range(_MOST_LINKS):
        if member is None or not (member.issym() or member.islnk()):
            return member
        folder = posixpath.dirname(member.name) if member.issym() else ""
        member = listed.get(_plain(posixpath.join(folder, member.linkname)))
    return None


def _as_file(source: Source, buffer_bytes: int) -> IO[bytes]:
    return io.BufferedReader(_Cursor(source), buffer_bytes)


class _Cursor(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source, self._at = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (at := offset + (0, self._at, self._source.size())[whence]) < 0:
            raise OSError("before the start of the file")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        length = max(min(len(buffer), self._source.size() - self._at), 0)
        if length:
            buffer[:length] = self._source.read(self._at, self._at + length)
        self._at += length
        return length
