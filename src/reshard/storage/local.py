"""Places on a POSIX file system."""

from __future__ import annotations

import ctypes
import errno
import os
import stat
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal

from reshard.core.errors import damaged, printable
from reshard.storage import access
from reshard.storage.access import Access
from reshard.storage.places import (
    LACKING,
    Buffer,
    Entries,
    Place,
    ReadInto,
    Write,
    cannot_replace,
    lacks_rename,
    tidy,
)

# Start writing back this often, so that the disk works while more is being written and the
# final fsync finds little left to do.
_WRITEBACK_BYTES = 8 << 20
# Small writes (zip headers, tiny tensors) are gathered up to this size.
_BUFFER_BYTES = 256 << 10
_SYNC_FILE_RANGE_WRITE = 2

_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)
if _sync_file_range:
    _sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]


class LocalPlace(Place):
    @staticmethod
    def from_path(text: str) -> LocalPlace:
        # Absolute, so that a background save does not follow a later chdir.
        return LocalPlace(str(Path(text).expanduser().absolute()))

    def __str__(self) -> str:
        with suppress(OSError):  # the working directory may be gone
            return printable(self.path.removeprefix(os.getcwd().rstrip("/") + "/"))
        return printable(self.path)

    def _at(self, path: str) -> LocalPlace:
        made = LocalPlace(path)
        made.granted = self.granted
        return made

    def access(self) -> Access | None:
        return access.of(self.path)

    def granting(self, access: Access | None) -> LocalPlace:
        made = LocalPlace(self.path)
        made.granted = access
        return made

    def behind_links(self) -> LocalPlace:
        return self._at(os.path.realpath(self.path))

    def _status(self) -> os.stat_result:
        return os.stat(self.path)

    def _descriptor(self) -> AbstractContextManager[int]:
        return _opened(self.path)

    def _stat(self) -> tuple[int, Hashable]:
        status = self._status()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe or a device could block for ever
            raise damaged(self, "this should be a file, and is not")
        return status.st_size, (status.st_mtime_ns, status.st_ino)

    def modified(self) -> float:
        with self._reading():
            return os.stat(self.path).st_mtime

    def kind(self) -> Literal["file", "folder"] | None:
        with self._errors("look at"), suppress(FileNotFoundError, NotADirectoryError):
            return "folder" if stat.S_ISDIR(self._status().st_mode) else "file"
        return None

    def entries(self) -> Entries:
        found: Entries = {}
        with self._errors("list"), suppress(FileNotFoundError), os.scandir(self.path) as listed:
            for entry in listed:
                with suppress(FileNotFoundError):  # just removed, or a dangling link
                    found[entry.name] = None if entry.is_dir() else entry.stat().st_size
        return tidy(found)

    def _read(self, start: int, stop: int) -> bytes:
        with self._reading(), self._descriptor() as descriptor:
            data = os.pread(descriptor, stop - start, start)
            while (at := start + len(data)) < stop and (
                more := os.pread(descriptor, stop - at, at)
            ):
                data += more
            return data

    def reader(self, start: int, stop: int, at_once: bool) -> AbstractContextManager[ReadInto]:
        return super().reader(start, stop, at_once) if at_once else self._direct_reader()

    @contextmanager
    def _direct_reader(self) -> Iterator[ReadInto]:
        def read_into(offset: int, buffer: memoryview) -> None:
            while (got := os.preadv(descriptor, [buffer], offset)) < len(buffer):
                if got == 0:
                    raise damaged(self, f"the file is cut short at byte {offset:,}")
                offset, buffer = offset + got, buffer[got:]

        with self._reading(), self._descriptor() as descriptor:
            yield read_into

    @contextmanager
    def create(self) -> Iterator[Write]:
        written = started = 0
        opener = partial(os.open, mode=0o600 if self.granted else 0o666)

        def write(data: Buffer) -> None:
            nonlocal written, started
            written += file.write(data)
            if _sync_file_range and written - started >= _WRITEBACK_BYTES:
                end = written - written % _BUFFER_BYTES  # a page under writeback is slow to extend
                _sync_file_range(file.fileno(), started, end - started, _SYNC_FILE_RANGE_WRITE)
                started = end

        with self._errors("write"):
            file = open(self.path, "xb", _BUFFER_BYTES, opener=opener)  # noqa: SIM115
            try:
                with file:
                    if self.granted:
                        access.grant(file.fileno(), self.granted)
                    yield write
                    file.flush()
                    _sync(file.fileno())
            except BaseException:
                with suppress(OSError):
                    os.unlink(self.path)
                raise

    def move(self, target: Place) -> None:
        with target._errors("write"):
            try:
                os.replace(self.path, target.path)
            except OSError as error:
                if not lacks_rename(error):
                    raise
                self._move_by_copy(target)

    def hard_link(self, target: Place) -> bool:
        with suppress(OSError):
            os.link(self.path, target.path)
            return True
        return False

    def _move_by_copy(self, target: Place) -> None:
        if target.kind():
            raise cannot_replace(target) from None
        self.afresh().copy(target)
        try:
            os.unlink(self.path)
        except FileNotFoundError:  # it was removed meanwhile, so that it should not be moved
            target.remove()
            raise
        except PermissionError:  # such a mount may also forbid deleting
            pass

    def rename_folder(self, target: Place) -> bool:
        if self.is_link():  # a relative one would lead elsewhere from there
            with target._errors("write"):
                with suppress(FileExistsError):
                    os.symlink(os.path.realpath(self.path), target.path)
                target.parent.sync_folder()
                os.unlink(self.path)
            return True
        with suppress(OSError):
            os.rename(self.path, target.path)
            return True
        return False

    def links(self) -> list[str]:
        with self._errors("list"), suppress(FileNotFoundError), os.scandir(self.path) as listed:
            return [one.name for one in listed if one.is_symlink()]
        return []

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def remove(self) -> None:
        with self._errors("remove"), suppress(FileNotFoundError):
            os.unlink(self.path)

    def make_folder(self) -> None:
        if self.kind() != "folder":
            self.parent.make_folder()
            with self._errors("create"):
                os.makedirs(self.path, exist_ok=True)
            if self.granted and (around := self.parent.access()):
                access.grant(self.path, around)
            self.parent.sync_folder()

    def remove_folder(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)

    def sync_folder(self) -> None:
        # An unreadable parent folder cannot be opened.
        with self._errors("sync"), suppress(PermissionError), _opened(self.path) as descriptor:
            _sync(descriptor)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:  # some network file systems have nothing to sync
        if error.errno not in (errno.EINVAL, *LACKING):
            raise


@contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
