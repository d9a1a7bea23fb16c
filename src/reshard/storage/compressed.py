"""Compressed runs of a file, offered as sources of their decompressed bytes."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import IO, Literal

from zlib_ng import zlib_ng

from reshard.core import limits
from reshard.core.errors import StorageError, damaged, parsing
from reshard.storage.places import Source

_STEP_BYTES = 1 << 20
# A run larger than this is decompressed into a temporary file, to keep memory bounded.
_IN_MEMORY_BYTES = 4 << 20
# Twice the most threads that read at once.
_KEPT_RUNS = 16


class Compressed(Source):
    def __init__(
        self, source: Source, start: int, length: int, codec: Literal["zstd", "deflate"], limit: int
    ) -> None:
        self._source, self._start, self._length = source, start, length
        self._codec, self._limit = codec, limit
        self._size: int | None = None
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return str(self._source)

    @property
    def address(self) -> Hashable:
        return self._source.address, self._start

    def size(self) -> int:
        if self._size is None:
            with self._lock:
                self._size = _decompressed(self, os.getpid()).seek(0, os.SEEK_END)
        return self._size

    def _read(self, start: int, stop: int) -> bytes:
        with self._lock:
            file = _decompressed(self, os.getpid())
            file.seek(start)
            return file.read(stop - start)

    def confirm(self) -> None:
        self._source.confirm()

    def _parts(self) -> Iterator[bytes]:
        raw = _Range(self._source, self._start, self._start + self._length)
        if self._codec == "zstd":
            import zstandard

            stream = zstandard.ZstdDecompressor().stream_reader(raw, read_across_frames=True)  # type: ignore[arg-type]
            yield from iter(lambda: stream.read(_STEP_BYTES), b"")
            return
        inflater = zlib_ng.decompressobj(-15)
        while not inflater.eof:
            data = inflater.unconsumed_tail or raw.read(_STEP_BYTES)
            part = inflater.decompress(data, _STEP_BYTES)
            if not data and not part:
                raise damaged(self, "a compressed record is cut short")
            yield part


class _Range:
    def __init__(self, source: Source, start: int, stop: int) -> None:
        self._source, self._at, self._stop = source, start, stop

    def read(self, length: int) -> bytes:
        start, self._at = self._at, min(self._at + length, self._stop)
        return self._source.read(start, self._at)


@lru_cache(_KEPT_RUNS)
def _decompressed(run: Compressed, process: int) -> IO[bytes]:
    """Keyed by process too, since a forked child would share the file's position."""
    file = _Spool(_IN_MEMORY_BYTES)
    with parsing(run, f"{run._codec} stream"):
        for part in run._parts():
            limits.check(run, "a record's decompressed size", file.tell() + len(part), run._limit)
            try:
                file.write(part)
            except OSError as error:
                raise StorageError(
                    f"cannot decompress into {tempfile.gettempdir()}: {error.strerror}.",
                    "Free some space there, or set TMPDIR.",
                    run,
                ) from error
    return file


class _Spool(tempfile.SpooledTemporaryFile):
    def __del__(self) -> None:
        self.close()  # falling out of the cache is how it is meant to end
