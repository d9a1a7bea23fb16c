"""What a converted archive records for reshard alone, in members that `torch.load` passes over.

`data.pkl` holds plain data. Where that took the place of other types, a second pickle holds the
tree as it was, over the same storages. A program that loads the file and saves it again writes
neither member, and the second pickle is named for the CRC of the first, so it never outlives it.
"""

from __future__ import annotations

from collections.abc import Mapping

from reshard.core import lazy, limits
from reshard.core.arrays import Array
from reshard.core.lazy import LazyTensor
from reshard.core.values import RankValues
from reshard.formats.codecs import pickle_writer
from reshard.formats.codecs.pickle_reader.objects import Builder, Objects
from reshard.formats.codecs.zip_reader import Member, ZipDirectory

#: The number of ranks that saved the source, as text.
WORLD_SIZE = "reshard/world_size"
PREFIX = "reshard/original."


def name_for(crc: int) -> str:
    """Of the second pickle, inside the archive's folder."""
    return f"{PREFIX}{crc:08x}.pkl"


def by_name(archive: ZipDirectory) -> dict[str, Member]:
    return {name.partition("/")[2]: member for name, member in archive.members.items()}


def pickle_in(members: Mapping[str, Member], folder: str = "") -> Member | None:
    return members.get(folder + name_for(members[f"{folder}data.pkl"].crc))


def is_in(archive: ZipDirectory) -> bool:
    return pickle_in(by_name(archive)) is not None


def world_size(archive: ZipDirectory) -> int | None:
    member = by_name(archive).get(WORLD_SIZE)
    return max(int(archive.read(member)), 1) if member else None


def builders(archive: ZipDirectory) -> dict[str, Builder]:
    """For the calls by which the second pickle names reshard's own kinds of value."""
    taken = 0

    def ndarray(objects: Objects, tensor: LazyTensor) -> object:
        nonlocal taken
        taken += tensor.nbytes
        most = limits.EXPANSION * archive.length
        limits.check(objects.where, "the size of the numpy arrays", taken, most)
        return tensor.numpy()

    def array(_: Objects, tensor: LazyTensor) -> Array:
        return Array(tensor.shape, tensor.dtype, lazy.pieces_of(tensor))

    def rank_values(_: Objects, values: list) -> RankValues:
        return RankValues(values)

    found: list[Builder] = [ndarray, array, rank_values]
    return {f"{pickle_writer.OWN}.{builder.__name__}": builder for builder in found}
