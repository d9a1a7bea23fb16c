"""Temporary files, for bytes that their storage gives only from start to end."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from reshard.core.errors import StorageError
from reshard.storage.places import Buffer, Source


class Spool(Source):
    """It has no position, so threads and forked children can share it."""

    def __init__(self, origin: object) -> None:
        self._name = str(origin)
        with self._room():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __str__(self) -> str:
        return self._name

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def write(self, offset: int, data: Buffer) -> None:
        rest = memoryview(data)
        with self._room():
            while rest:
                written = os.pwrite(self._file.fileno(), rest, offset)
                offset, rest = offset + written, rest[written:]

    def _read(self, start: int, stop: int) -> bytes:
        return os.pread(self._file.fileno(), stop - start, start)

    @contextmanager
    def _room(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"cannot keep a copy of it in {tempfile.gettempdir()}: {error.strerror}.",
                "Free some space there, or set TMPDIR.",
                self,
            ) from error
