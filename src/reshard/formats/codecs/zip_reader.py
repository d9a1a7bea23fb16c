"""As much of zip as checkpoints use: stored or deflated members, zip64, inside any run of bytes.

`zipfile` is slower, reads a directory of any size, and takes the last of two members of one name.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from reshard.core import limits
from reshard.core.errors import UnsupportedError, damaged, parsing
from reshard.storage.compressed import Compressed
from reshard.storage.places import Bytes, Source
from reshard.storage.records import Record

SIGNATURE = b"PK\x03\x04"

_LOCAL = struct.Struct("<4s22xHH")
_CENTRAL = struct.Struct("<4s4xHH4xIIIHHH8xI")
_END = struct.Struct("<12xII2x")
_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s36xQQ")
_CRC_IN_CENTRAL = 16
_STORED, _DEFLATED = 0, 8
_IN_ZIP64 = 0xFFFFFFFF
# First what holds the whole directory of a small archive, then the longest possible comment.
_TAIL_BYTES = (4 << 10, (64 << 10) + _END.size + _LOCATOR.size)
# Deflate cannot expand its input by more than this.
_DEFLATE_RATIO = 1032


class Member(NamedTuple):
    name: str
    header: int  # where its local header is, in the archive
    method: int
    stored_size: int
    size: int
    crc: int
    crc_at: int  # where the directory keeps `crc`, in the archive


class ZipDirectory:
    """The directory of the zip file in bytes [start, start + length) of a source."""

    def __init__(self, source: Source, start: int = 0, length: int | None = None) -> None:
        self.source, self.start = source, start
        self.length = source.size() - start if length is None else length
        self._tail = b""
        with parsing(source, "zip file"):
            self.members = self._directory(*self._find_directory())

    def record(self, member: Member) -> Record:
        """Where a member's bytes are. This reads its local header."""
        start = self._data_start(member)
        crc = member.crc or None  # torch writes zero when told to skip checksums
        if member.method == _STORED:
            return Record(self.source, self.start + start, member.size, crc)
        plain = Compressed(
            self.source, self.start + start, member.stored_size, "deflate", member.size
        )
        return Record(plain, 0, member.size, crc)

    def read(self, member: Member) -> bytes:
        limits.check(self.source, f"the size of {member.name}", member.size, limits.HEADER_BYTES)
        record = self.record(member)
        if record.source is self.source:
            data = self.bytes_at(record.start - self.start, record.length)
            record = Record(Bytes(data, self.source), 0, record.length, record.crc)
        return record.read_all(member.name)

    def _data_start(self, member: Member) -> int:
        signature, name, extra = _LOCAL.unpack(self.bytes_at(member.header, _LOCAL.size))
        start = member.header + _LOCAL.size + name + extra
        fits = start + member.stored_size <= self.length
        if signature != SIGNATURE or name != len(member.name.encode("latin1")) or not fits:
            raise damaged(self.source, f"the zip header of {member.name!r} is wrong")
        return start

    def bytes_at(self, at: int, length: int) -> bytes:
        if at + length > self.length:
            raise damaged(self.source, "its zip directory points outside the file")
        in_tail = at - (self.length - len(self._tail))
        if in_tail >= 0:
            return self._tail[in_tail : in_tail + length]
        return self.source.read(self.start + at, self.start + at + length)

    def _find_directory(self) -> tuple[int, int]:
        for wanted in _TAIL_BYTES:
            self._tail = self.bytes_at(max(self.length - wanted, 0), min(wanted, self.length))
            end = self._tail.rfind(b"PK\x05\x06", 0, max(len(self._tail) - _END.size + 4, 0))
            if end >= _LOCATOR.size:
                break
        else:
            raise damaged(self.source, "the file is cut short: its zip directory is not at its end")
        signature, at = _LOCATOR.unpack_from(self._tail, end - _LOCATOR.size)
        if signature != b"PK\x06\x07":
            size, offset = _END.unpack_from(self._tail, end)
            return offset, size
        signature, size, offset = _END64.unpack(self.bytes_at(at, _END64.size))
        if signature != b"PK\x06\x06":
            raise ValueError("the zip64 directory is not where it should be")
        return offset, size

    def _directory(self, offset: int, size: int) -> dict[str, Member]:
        limits.check(self.source, "the size of the zip directory", size, limits.HEADER_BYTES)
        data, at, members = self.bytes_at(offset, size), 0, {}
        while at < size:
            signature, flags, method, crc, stored, plain, name_size, extra, comment, header = (
                _CENTRAL.unpack_from(data, at)
            )
            name_end = at + _CENTRAL.size + name_size
            name = data[at + _CENTRAL.size : name_end].decode("latin1")
            if signature != b"PK\x01\x02" or name in members:
                raise ValueError("its directory is garbled")
            if _IN_ZIP64 in (plain, stored, header):
                plain, stored, header = _widen(
                    data[name_end : name_end + extra], plain, stored, header
                )
            if flags & 1 or method not in (_STORED, _DEFLATED):
                raise UnsupportedError(
                    f"{name!r} is encrypted, or compressed in a way that torch cannot read either.",
                    "Unpack it, and zip it again without compression.",
                    self.source,
                )
            if plain != stored if method == _STORED else plain > stored * _DEFLATE_RATIO:
                raise ValueError(f"the sizes of {name!r} disagree")
            crc_at = offset + at + _CRC_IN_CENTRAL
            members[name] = Member(name, header, method, stored, plain, crc, crc_at)
            at = name_end + extra + comment
        return members


def _widen(extra: bytes, *narrow: int) -> list[int]:
    """Take the values that did not fit in 32 bits from the zip64 extra field."""
    at = 0
    while True:
        kind, size = struct.unpack_from("<HH", extra, at)
        if kind == 1:
            wide = list(struct.unpack_from(f"<{size // 8}Q", extra, at + 4))
            return [wide.pop(0) if value == _IN_ZIP64 else value for value in narrow]
        at += 4 + size
