"""Files that `torch.save` wrote, read without torch and without running their pickles."""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from typing import Any

from reshard.core import lazy, limits, tree
from reshard.core.collector import collector_paused
from reshard.core.errors import DamageError, count, damaged, listing, parsing
from reshard.core.findings import Finding
from reshard.core.index import Index
from reshard.formats.codecs import zip_reader
from reshard.formats.torch_save import containers, numpy_weights, originals
from reshard.formats.torch_save.state_dicts import hides_weights, simplified
from reshard.storage.places import Place, Source

#: The first bytes of a file of either kind.
STARTS = (zip_reader.SIGNATURE, *containers.LEGACY_STARTS)
#: How people name such files, and with the rarer endings that other kinds of file have too.
SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
ALL_SUFFIXES = (*SUFFIXES, ".tar", ".pkl")
_START_BYTES = max(map(len, STARTS))


def is_torch_save(source: Source) -> bool:
    return source.head(_START_BYTES).startswith(STARTS)


def is_zip(source: Source) -> bool:
    """Whether it is of the kind that torch has written since 1.6."""
    return source.head(_START_BYTES).startswith(zip_reader.SIGNATURE)


def read_tree(source: Source, start: int = 0, length: int | None = None) -> Any:
    """What was saved in bytes [start, start + length) of a source. Tensors are not read."""
    return _read(source, start, source.size() if length is None else start + length)[0]


def read_index(place: Place) -> Index:
    value, fingerprint, archive = _read(place, 0, place.size())
    if archive is None:
        return _index(place, value, fingerprint, "torch.save")
    with parsing(place, "torch.save file"):
        is_typed = originals.is_in(archive)
        size = originals.world_size(archive)
    return replace(_index(place, value, fingerprint, "torch.save", is_typed), world_size=size)


def require_readable(data: bytes, where: str) -> None:
    """For a writer: raise unless an archive with this pickle could be read."""
    with limits.before_writing(where), parsing(where, "pickle"), collector_paused():
        limits.check(where, "a pickle's size", len(data), limits.HEADER_BYTES)
        _settled(containers.read_alone(data, where), where)


def read_pickle_index(place: Place) -> Index:
    """For a file that `pickle.dump` wrote. Its tensors are inside the pickle, and so in memory."""
    with parsing(place, "pickle"):
        value, fingerprint = containers.read_pickle(place)
        return _index(place, _settled(value, place), fingerprint, "pickle")


def read_tar_index(place: Place) -> Index | None:
    """For the tar archives of torch 0.1, in which torchvision's first weights were published."""
    if not containers.is_tar(place):
        return None
    with parsing(place, "torch.save file"):
        value, fingerprint = containers.read_tar(place)
        return _index(place, _settled(value, place), fingerprint, "torch.save")


def _read(source: Source, start: int, stop: int) -> tuple[Any, int, zip_reader.ZipDirectory | None]:
    source.require(start, stop)
    archive = None
    first = source.read(start, min(start + _START_BYTES, stop))
    with parsing(source, "torch.save file"), collector_paused():
        if first.startswith(zip_reader.SIGNATURE):
            archive = zip_reader.ZipDirectory(source, start, stop - start)
            value, fingerprint = containers.read_zip(archive)
        elif first.startswith(containers.LEGACY_STARTS):
            value, fingerprint = containers.read_legacy(source, start, stop)
        else:
            raise damaged(source, f"what starts at byte {start:,} was not written by torch.save")
        return _settled(value, source), fingerprint, archive


def _settled(value: object, source: object) -> object:
    value = simplified(value, source)
    tree.check_size(value, source)
    return value


def _index(
    place: Place, value: object, fingerprint: int, format: str, is_typed: bool = False
) -> Index:
    if not is_typed:
        numpy_weights.mark(value)
    hollow, hiding = [], []
    for path, leaf in tree.leaves(value):
        if isinstance(leaf, lazy.LazyTensor):
            leaf._label = leaf._label or tree.dotted(path)
            if leaf.nbytes and not lazy.pieces_of(leaf):
                hollow.append(path)
        elif hides_weights(leaf):
            hiding.append(tree.dotted(path) or "the file's one object")
    error = DamageError(
        f"{count(len(hollow), 'tensor')} saved with no data, from the meta device or a freed "
        f"storage: {listing(map(tree.dotted, hollow))}.",
        "Save again with the values in memory, or leave these out.",
        place,
    )
    problems = (Finding(error, tuple(hollow)),) if hollow else ()
    note = (
        f"Weights inside these pickled objects are not looked at: {listing(hiding)}. If you trust "
        "the file, read it with torch.load, and pass the module or state dict in place of the path."
    )
    notes = (note,) if hiding else ()
    return Index(value, format, str(place), fingerprint=fingerprint, problems=problems, notes=notes)


def holds_live_objects(source: Source) -> bool:
    """Whether it has a pickled module or the like, which is read as the state that it holds."""
    with parsing(source, "torch.save file"):
        if is_zip(source):
            value = containers.read_zip(zip_reader.ZipDirectory(source, 0, source.size()))[0]
        else:
            value = containers.read_legacy(source, 0, source.size())[0]
        return simplified(value, source) is not value


def require_checksums(source: Source) -> None:
    """For a file that goes to `torch.load`, which checks none."""
    if is_zip(source):
        archive = zip_reader.ZipDirectory(source)
        for name, member in archive.members.items():
            deque(archive.record(member).parts(name), maxlen=0)


def has_stand_ins(source: Source) -> bool:
    """Whether `torch.load` would give plain data in the place of what `convert` has recorded."""
    with parsing(source, "torch.save file"):
        return is_zip(source) and originals.is_in(zip_reader.ZipDirectory(source))
