"""The files that `torch.save` has written: a zip archive, a row of pickles, and a tar archive."""

from __future__ import annotations

import pickle
import struct
import tarfile
from collections.abc import Callable
from functools import partial
from typing import Any

from zlib_ng.zlib_ng import crc32

from reshard.core import limits
from reshard.core.errors import UnsupportedError, damaged, listing
from reshard.core.index import fingerprint_of
from reshard.core.lazy import LazyTensor
from reshard.formats.codecs import pickle_reader
from reshard.formats.codecs.pickle_reader.objects import Objects
from reshard.formats.codecs.zip_reader import ZipDirectory
from reshard.formats.torch_save import originals, tensors
from reshard.formats.torch_save.tensors import Storage
from reshard.storage.places import Bytes, Source
from reshard.storage.records import Record

_MAGIC = 0x1950A86A20F9469CFC6C
LEGACY_STARTS = tuple(pickle.dumps(_MAGIC, protocol) for protocol in range(6))
# The older format does not say how long its pickles are, so reading starts with this much.
_FIRST_READ_BYTES = 1 << 20
COUNT_BYTES = 8
_TAR_MEMBERS = ("sys_info", "pickle", "tensors", "storages")


def read_zip(archive: ZipDirectory) -> tuple[Any, int]:
    """The pickled value, and a number that changes with the content."""
    source, members = archive.source, archive.members
    folder = _folder(archive)
    if order := members.get(f"{folder}byteorder"):
        _require_little_endian(source, order.size == len("little"))
    storages: dict[str, Storage] = {}

    def persistent(reference: Any) -> LazyTensor:
        _, cls, key, _, count = reference
        dtype = tensors.storage_dtype(cls)
        if key not in storages:
            member = members.get(folder + "data/" + key)
            if member is None:
                raise damaged(source, f"the storage {key!r} is not in the file")
            storages[key] = Storage(source, member.size, partial(archive.record, member))
        return storages[key].view(dtype, 0, (count,), (1,))

    if original := originals.pickle_in(members, folder):
        own = _BUILDERS | originals.builders(archive)
        value, _ = _run(archive.read(original), source, persistent, builders=own)
    else:
        value, _ = _run(archive.read(members[f"{folder}data.pkl"]), source, persistent)
    return value, fingerprint_of([member.crc for member in members.values()])


def _folder(archive: ZipDirectory) -> str:
    """The one folder that holds everything, which is named after the file as it was saved."""
    names = archive.members
    pickles = [name for name in names if name.partition("/")[2] == "data.pkl"]
    if len(pickles) != 1:
        raise UnsupportedError(
            "this is a zip file, but not one that torch.save wrote. It holds "
            f"{listing(list(names)[:8]) or 'nothing'}.",
            "If there is a checkpoint inside, unpack it and open that.",
            archive.source,
        )
    folder = pickles[0].removesuffix("data.pkl")
    if f"{folder}constants.pkl" in names:
        raise UnsupportedError(
            "this is a TorchScript archive, which holds a program.",
            "If you trust it, run torch.save(torch.jit.load(path).state_dict(), new_path), and "
            "open the new file.",
            archive.source,
        )
    return folder


def _require_little_endian(source: Source, is_little: bool) -> None:
    if not is_little:
        raise UnsupportedError(
            "it was saved on a big-endian machine.",
            "Load it with torch.load on a little-endian machine, and save it again there.",
            source,
        )


def read_legacy(source: Source, start: int, stop: int) -> tuple[Any, int]:
    """As `read_zip`. Each storage follows the pickles as its element count and its bytes."""
    pickles = Pickles(source, start, stop)
    storages: dict[str, tuple[Storage, int]] = {}
    starts: dict[str, int] = {}

    def find(key: str) -> Record:
        storage, count = storages[key]
        if int.from_bytes(source.read(starts[key] - COUNT_BYTES, starts[key]), "little") != count:
            raise damaged(source, f"the storage {key!r} does not have the size it should")
        return Record(source, starts[key], storage.nbytes)

    def persistent(reference: Any) -> Any:
        if reference[0] == "module":  # a module's class, with its source code
            return reference[1]
        _, cls, key, _, count, view = reference
        dtype = tensors.storage_dtype(cls)
        if type(key) is not str or type(count) is not int or count < 0:
            raise ValueError("a storage has no name, or no size")
        if key not in storages:
            storages[key] = Storage(source, count * dtype.itemsize, partial(find, key)), count
        _, offset, count = view or (key, 0, count)
        return storages[key][0].view(dtype, offset, (count,), (1,))

    _, _, system = pickles.next(), pickles.next(), pickles.next()
    _require_little_endian(source, system["little_endian"])
    value, keys = pickles.next(persistent), pickles.next()
    if any(type(key) is not str for key in keys) or sorted(keys) != sorted(storages):
        raise damaged(source, "its list of storages does not match its tensors")
    at = pickles.at
    for key in keys:
        starts[key] = at + COUNT_BYTES
        at = starts[key] + storages[key][0].nbytes
    if at > stop:
        raise damaged(source, f"the file is cut short: its tensors need {at - stop:,} more bytes")
    return value, crc32(pickles.data)


def is_tar(source: Source) -> bool:
    """Whether a file starts as torch 0.1's tar archives do, with or without an extended header."""
    first = source.head(3 * tarfile.BLOCKSIZE)
    return b"ustar" in first and b"sys_info\0" in (first[:9], first[2 * tarfile.BLOCKSIZE :][:9])


def read_tar(source: Source) -> tuple[Any, int]:
    """As `read_zip`, for torch 0.1, whose pickle refers by number to tensors in a table."""
    members = _tar_members(source)
    _require_little_endian(source, Pickles(source, *members["sys_info"]).next()["little_endian"])
    known = _tar_storages(source, *members["storages"])
    table = Pickles(source, *members["tensors"])
    for _ in range(table.next()):
        key, storage, _ = table.next()
        (ndim,) = table.integers("<i4x")
        limits.check(source, "a tensor's number of dimensions", ndim, limits.DIMENSIONS)
        *layout, offset = table.integers(f"<{2 * ndim + 1}q")
        flat, sizes = known[storage], layout[:ndim] or [0]  # no dimensions meant no elements
        known[key] = tensors.in_storage(source, flat, flat.dtype, offset, sizes, layout[ndim:])
    pickles = Pickles(source, *members["pickle"])
    value = pickles.next(lambda key: key[0] if type(key) is tuple else known[int(key)])
    return value, crc32(table.data + pickles.data)


def _tar_members(source: Source) -> dict[str, tuple[int, int]]:
    members: dict[str, tuple[int, int]] = {}
    at = 0
    for _ in range(2 * len(_TAR_MEMBERS)):  # each may follow an extended header
        if not all(name in members for name in _TAR_MEMBERS):
            start = at + tarfile.BLOCKSIZE
            source.require(at, start)
            header = tarfile.TarInfo.frombuf(source.read(at, start), "utf-8", "replace")
            members[header.name] = start, start + header.size
            source.require(*members[header.name])
            at = start + header.size + -header.size % tarfile.BLOCKSIZE
    return members


def _tar_storages(source: Source, at: int, stop: int) -> dict[int, LazyTensor]:
    """Each is a pickle, its element count and its bytes. Parts of them follow, in one pickle."""
    known = {}
    pickles = Pickles(source, at, stop, tarfile.BLOCKSIZE)
    for _ in range(pickles.next()):
        key, _, cls = pickles.next()
        (count,), dtype = pickles.integers("<Q"), tensors.storage_dtype(cls)
        record = Record(source, pickles.at, count * dtype.itemsize)
        if pickles.at + record.length >= stop:
            raise damaged(source, "a storage reaches past the end of its table")
        known[key] = _over(record).view(dtype, 0, (count,), (1,))
        pickles = Pickles(source, pickles.at + record.length, stop, tarfile.BLOCKSIZE)
    for key, whole, offset, count in pickles.next():
        flat = known[whole]
        known[key] = tensors.in_storage(source, flat, flat.dtype, offset, (count,), (1,))
    return known


def _over(record: Record) -> Storage:
    return Storage(record.source, record.length, lambda: record)


def read_pickle(source: Source) -> tuple[Any, int]:
    """As `read_zip`, for what `pickle.dump` wrote, which has its storages inside."""
    pickles = Pickles(source, 0, source.size())
    return pickles.next(), crc32(pickles.data)


def read_over(data: bytes, record: Record) -> object:
    """A pickled tensor whose one storage was written elsewhere, as `record`."""
    storage = _over(record)

    def persistent(reference: Any) -> LazyTensor:
        _, cls, _, _, count = reference
        return storage.view(tensors.storage_dtype(cls), 0, (count,), (1,))

    return _run(data, record.source, persistent)[0]


def read_alone(data: bytes, where: str) -> object:
    """An archive's pickle without the archive. Its tensors cannot be read."""
    nothing = Bytes(b"", where)

    def persistent(reference: Any) -> Any:
        if reference[0] == "module":
            return reference[1]
        dtype, count = tensors.storage_dtype(reference[1]), reference[4]
        return _over(Record(nothing, 0, count * dtype.itemsize)).view(dtype, 0, (count,), (1,))

    return _run(data, nothing, persistent)[0]


class Pickles:
    """Pickles that lie one after another, read without reading much of what follows them."""

    def __init__(self, source: Source, start: int, stop: int, first: int = _FIRST_READ_BYTES):
        self._source, self._start, self._stop = source, start, stop
        self.at = start
        self.data = source.read(start, min(start + first, stop))

    def integers(self, layout: str) -> tuple[int, ...]:
        """The numbers that come next, which are no pickle."""
        start, self.at = self.at, self.at + struct.calcsize(layout)
        data = self.data[start - self._start : self.at - self._start]
        is_read = len(data) == self.at - start
        return struct.unpack(layout, data if is_read else self._source.read(start, self.at))

    def next(self, persistent: Callable[[Any], Any] | None = None) -> Any:
        while True:
            rest = self.data[self.at - self._start :]
            try:
                value, length = _run(rest, self._source, persistent)
            except EOFError:
                end = self._start + len(self.data)
                if end == self._stop:
                    raise damaged(self._source, "the file is cut short, inside a pickle") from None
                limits.check(self._source, "a pickle's size", len(rest) + 1, limits.HEADER_BYTES)
                more = min(3 * len(self.data), limits.HEADER_BYTES - len(rest))
                self.data += self._source.read(end, min(end + more, self._stop))
            else:
                self.at += length
                return value


def _storage_from_bytes(objects: Objects, data: object) -> object:
    """A storage pickled by something other than `torch.save` is a whole file of the older kind."""
    if type(data) is not bytes or not data.startswith(LEGACY_STARTS):
        return NotImplemented
    if isinstance(objects.where, _Embedded):
        raise ValueError("a storage holds another")
    return read_legacy(_Embedded(data, objects.where), 0, len(data))[0]


class _Embedded(Bytes):
    """A file inside a pickle."""


_BUILDERS = tensors.BUILDERS | {"torch.storage._load_from_bytes": _storage_from_bytes}
_run = partial(pickle_reader.run, builders=_BUILDERS, finishers=tensors.FINISHERS)
