"""Uncompressed zip archives, written front to back: a member's CRC follows its bytes."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from reshard.storage.places import Buffer, Write

_LOCAL = struct.Struct("<4s5H3L2H")
_CENTRAL = struct.Struct("<4s6H3L5H2L")
_CRC_IN_ENTRY = struct.calcsize("<4s6H")
_END = struct.Struct("<4s4H2LH")
_END64 = struct.Struct("<4sQ2H2L4Q4sLQL")  # with its locator
_FLAGS = 0x0808  # UTF-8 names, and a data descriptor
_NEEDS_VERSION = 45  # zip64
_DATE = 0x21  # 1980-01-01, so that equal content gives equal bytes
# A field that holds its greatest value says that the true one is in a zip64 record.
_FULL_32, _FULL_16 = 0xFFFFFFFF, 0xFFFF
# As in torch.save, so that `torch.load(mmap=True)` gives aligned tensors.
_ALIGNMENT = 64


class Entry(NamedTuple):
    name: bytes
    offset: int  # of its local header
    size: int
    crc: int


def header(name: bytes, size: int, offset: int | None = None) -> bytes:
    """What precedes a member's bytes. Given its `offset`, it is padded so as to align them."""
    large = size >= _FULL_32
    extra = struct.pack("<2H2Q", 1, 16, 0, 0) if large else b""
    if offset is not None:
        padding = -(offset + _LOCAL.size + len(name) + len(extra) + 4) % _ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
    sizes = (_FULL_32, _FULL_32) if large else (0, 0)
    fields = (_NEEDS_VERSION, _FLAGS, 0, 0, _DATE, 0, *sizes, len(name), len(extra))
    return _LOCAL.pack(b"PK\3\4", *fields) + name + extra


def descriptor(size: int, crc: int) -> bytes:
    """What follows a member's bytes."""
    return struct.pack("<4sL2Q" if size >= _FULL_32 else "<4s3L", b"PK\7\x08", crc, size, size)


def directory(members: Sequence[Entry], offset: int) -> bytes:
    """The end of an archive whose members take up `offset` bytes."""
    listed = b"".join(map(_entry, members))
    count, size = len(members), len(listed)
    if count >= _FULL_16 or offset + size >= _FULL_32:
        record = (44, _NEEDS_VERSION, _NEEDS_VERSION, 0, 0, count, count, size, offset)
        listed += _END64.pack(b"PK\6\6", *record, b"PK\6\7", 0, offset + size, 1)
        count, size, offset = min(count, _FULL_16), min(size, _FULL_32), min(offset, _FULL_32)
    return listed + _END.pack(b"PK\5\6", 0, 0, count, count, size, offset, 0)


def ending(members: Sequence[Entry], offset: int) -> list[bytes]:
    """All that follows the last member's bytes, which end at `offset`, without its CRC.

    Joining the parts with a CRC completes them, so archives of one form can share them.
    """
    after = descriptor(members[-1].size, 0)
    whole = after + directory(members, offset + len(after))
    first = len(b"PK\7\x08")
    second = len(after) + sum(len(_entry(member)) for member in members[:-1]) + _CRC_IN_ENTRY
    return [whole[:first], whole[first + 4 : second], whole[second + 4 :]]


def _entry(member: Entry) -> bytes:
    name, offset, size, crc = member
    extra = b""
    if size >= _FULL_32 or offset >= _FULL_32:
        wide = [value for value in (size, size, offset) if value >= _FULL_32]
        extra = struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide)
        size, offset = min(size, _FULL_32), min(offset, _FULL_32)
    fixed = (_NEEDS_VERSION, _NEEDS_VERSION, _FLAGS, 0, 0, _DATE, crc, size, size)
    return (
        _CENTRAL.pack(b"PK\1\2", *fixed, len(name), len(extra), 0, 0, 0, 0, offset) + name + extra
    )


def write_archive(write: Write, members: Iterable[tuple[str, int, Iterable[Buffer]]]) -> None:
    """Write an archive from each member's name, size and successive parts."""
    done, offset = [], 0
    for text, size, parts in members:
        name, crc = text.encode(), 0
        write(before := header(name, size, offset))
        for part in parts:
            crc = crc32(part, crc)
            write(part)
        write(after := descriptor(size, crc))
        done.append(Entry(name, offset, size, crc))
        offset += len(before) + size + len(after)
    write(directory(done, offset))
