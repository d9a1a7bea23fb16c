"""Records: runs of bytes in a file, with whatever checksums the format keeps for them."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from reshard.core.errors import DamageError, damaged, printable
from reshard.storage.places import Buffer, ReadInto, Source, Write

# Small enough to be checked while it is still in the CPU's cache, and to keep a partial read
# close to the bytes that it needs; large enough to hide the interpreter's cost per block.
BLOCK_BYTES = 512 << 10
# What is held at once of a record that is read only for its checksum, or to be passed on.
_PART_BYTES = 8 << 20

_LEDGER_LOCK = threading.Lock()


class Record:
    """The bytes of one tensor or storage.

    `running` holds the CRC-32 of the record up to the end of each block, so any block can be
    checked alone. A foreign file has at most `crc`, which is checked once all has been read,
    or by a `Tally` once most has.
    """

    __slots__ = ("_ledger", "block", "crc", "length", "running", "source", "start")

    def __init__(
        self,
        source: Source,
        start: int,
        length: int,
        crc: int | None = None,
        running: Sequence[int] | None = None,
        block: int = BLOCK_BYTES,
    ) -> None:
        self.source, self.start, self.length = source, start, length
        self.crc, self.running, self.block = crc, running, block
        self._ledger: dict[int, tuple[int, int]] | None = None

    @staticmethod
    def whole(source: Source) -> Record:
        return Record(source, 0, source.size(), source.crc)

    @property
    def has_checksum(self) -> bool:
        return self.crc is not None or self.running is not None

    def widen(self, start: int, stop: int) -> tuple[int, int]:
        """The smallest range around [start, stop) that `read` accepts."""
        if self.running is None:
            return start, stop
        return start - start % self.block, min(stop + -stop % self.block, self.length)

    def read(self, read_into: ReadInto, start: int, buffer: memoryview, label: str) -> int | None:
        """Fill `buffer` from byte `start` of the record, checking each block as it arrives.

        Returns the CRC-32 of bytes that cannot be checked without the rest of the record.
        """
        running, block = self.running, self.block
        if running is None and self.crc is None:
            read_into(self.start + start, buffer)
            return None
        number = start // block
        crc = int(running[number - 1]) if running is not None and number else 0
        for at in range(0, len(buffer), block):
            part = buffer[at : at + block]
            read_into(self.start + start + at, part)
            crc = crc32(part, crc)
            if running is not None and crc != running[number]:
                raise self.mismatch(label)
            number += 1
        if running is not None:
            return None
        self._account(start, start + len(buffer), crc, label)
        return crc if len(buffer) < self.length else None

    def fetch(self, start: int, stop: int, label: str) -> memoryview:
        """Bytes [start, stop), checked as `read` checks them."""
        low, high = self.widen(start, stop)
        data = np.empty(high - low, np.uint8).data
        self.source.require(self.start + low, self.start + high, label)
        with self.source.reader(self.start + low, self.start + high, False) as read_into:
            self.read(read_into, low, data, label)
        return data[start - low : stop - low]

    def parts(self, label: str, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        """As `fetch`, in bounded memory."""
        stop = self.length if stop is None else stop
        for at in range(start, stop, _PART_BYTES):
            yield self.fetch(at, min(at + _PART_BYTES, stop), label)

    def read_all(self, label: str) -> bytes:
        data = self.source.read(self.start, self.start + self.length)
        expected = self.crc if self.running is None or not data else self.running[-1]
        if expected is not None and crc32(data) != expected:
            raise self.mismatch(label)
        return data

    def _account(self, start: int, stop: int, crc: int, label: str) -> None:
        """Chain the parts read so far, by whichever threads and calls, and check the whole."""
        if (start, stop) != (0, self.length):
            with _LEDGER_LOCK:
                ledger = self._ledger = self._ledger or {}
                ledger[start] = stop, crc
                stop, crc = ledger.get(0, (0, 0))
                while stop and stop in ledger:
                    end, more = ledger.pop(stop)
                    stop, crc = ledger[0] = end, crc32_combine(crc, more, end - stop)
                if stop < self.length:
                    return
                self._ledger = None
        if crc != self.crc:
            raise self.mismatch(label)

    def mismatch(self, label: str) -> DamageError:
        self.source.confirm()
        return damaged(self.source, f"the bytes of {printable(label)} fail their CRC-32 checksum")


def crc_of(parts: Iterable[Buffer]) -> int:
    return reduce(lambda crc, part: crc32(part, crc), parts, 0)


class Summer:
    """Passes a record's bytes on to `write`, taking the running CRC of each block on the way."""

    __slots__ = ("_done", "_write", "crc", "length")

    def __init__(self, write: Write | None) -> None:
        self._write = write
        self._done: list[int] = []
        self.crc = self.length = 0

    def add(self, data: Buffer) -> None:
        view = memoryview(data)
        while view:
            room = BLOCK_BYTES - self.length % BLOCK_BYTES
            part, view = view[:room], view[room:]
            self.crc = crc32(part, self.crc)
            if self._write:
                self._write(part)
            self.length += len(part)
            if len(part) == room:
                self._done.append(self.crc)

    @property
    def running(self) -> list[int]:
        return [*self._done, self.crc] if self.length % BLOCK_BYTES else self._done
