"""Copying one file between stores, in bounded memory, and proving that it has arrived."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b

from zlib_ng.zlib_ng import crc32

from reshard.core.errors import StorageError
from reshard.core.pieces import Tick
from reshard.storage import file_sets
from reshard.storage.places import Place, Write, announce
from reshard.storage.threads import run_requests

_SPAN_BYTES = 8 << 20
# A smaller file is copied or compared again in about the time that its receipt would take.
_RECEIPT_BYTES = 1 << 20


@dataclass
class FileCopy:
    source: Place
    tick: Tick
    #: How many requests for this file may be under way at once.
    width: int = 1
    _crc: int = 0

    def _spans(self, file: Place) -> Iterator[bytearray]:
        size, stride = file.size(), _SPAN_BYTES * (self.width if file.remote else 1)

        def read(start: int) -> bytearray:
            data = bytearray(min(_SPAN_BYTES, size - start))
            with file.reader(start, start + len(data), False) as read_into:
                read_into(start, memoryview(data))
            return data

        for first in range(0, size, stride):
            starts = range(first, min(first + stride, size), _SPAN_BYTES)
            yield from run_requests(read, starts, file.remote)

    def send(self, write: Write) -> None:
        announce(write, self.source.size())
        for data in self._spans(self.source):
            write(data)
            self._crc = crc32(data, self._crc)
            self.tick(len(data))

    def check(self, written: Place) -> None:
        """Read back what `send` wrote."""
        crc = 0
        for data in self._spans(written := written.afresh()):
            crc = crc32(data, crc)
            self.tick(0)
        if (written.size(), crc) != (self.source.size(), self._crc):
            raise StorageError(
                f"the copy does not read back the same as {self.source}: its size or checksum "
                "differs.",
                "Check the storage, and run the command again.",
                written,
            )

    def equals(self, other: Place) -> bool:
        if (other := other.afresh()).size() != self.source.size():
            return False
        for ours, theirs in zip(self._spans(self.source), self._spans(other)):
            self.tick(0)
            if ours != theirs:
                return False
        return True

    def receipt(self, written: Place) -> str | None:
        """The name of an empty file that says that these two versions were found equal."""
        if self.source.size() < _RECEIPT_BYTES:
            return None
        written = written.afresh()
        facts = [(one.name, one.size(), one.version()) for one in (self.source, written)]
        if any(version is None for *_, version in facts):
            return None
        text = ascii((str(self.source.address), facts)).encode()
        return file_sets.receipt(blake2b(text, digest_size=8).hexdigest())
