"""Taking entries out of a torch.save file, and changing nothing else in it.

The pickle is read with nothing interpreted and written back less those keys, so that parameters,
devices, views and the user's own objects stay what they were. Unused storages are left out.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from reshard.core import tree
from reshard.core.collector import collector_paused
from reshard.core.errors import UnsupportedError, not_separable, parsing
from reshard.core.progress import Meter
from reshard.core.values import Opaque
from reshard.formats.codecs import pickle_writer, zip_reader, zip_writer
from reshard.formats.codecs.pickle_reader.machine import Machine
from reshard.formats.codecs.pickle_reader.objects import Objects
from reshard.formats.codecs.pickle_writer import Reference
from reshard.formats.torch_save import containers, tensors
from reshard.storage.drafts import whole_file
from reshard.storage.places import Buffer, Place, Write
from reshard.storage.records import Record

# These let torch compute where each storage lies, which is right only for its own zip writer.
_LAYOUT_MEMBERS = (".format_version", ".storage_alignment")

_Paths = Collection[tuple[str, ...]]


def drop(file: Place, paths: _Paths, meter: Meter) -> int:
    """Remove what lies at `paths`, whose keys are given as text. Returns the bytes freed."""
    if not file.remote and os.path.islink(file.path):
        raise UnsupportedError(
            "this is a link, and replacing it would free nothing.",
            f"To change the file behind it, pass {os.path.realpath(file.path)}.",
            file,
        )
    rewrite = _zip if file.head(4) == zip_reader.SIGNATURE else _legacy
    with whole_file(file.afresh()) as write:

        def counted(data: Buffer) -> None:
            write(data)
            meter.tick(len(data))

        rewrite(file, paths, counted)
        file.confirm()
    return file.size() - meter.done


def _zip(file: Place, paths: _Paths, write: Write) -> None:
    archive = zip_reader.Archive(file)
    members = {name.partition("/")[2]: member for name, member in archive.members.items()}
    data = _without(archive.read(members.pop("data.pkl")), paths, file)
    used = {f"data/{key}" for key in _storages(data, file)}

    def kept() -> Iterator[tuple[str, int, Iterable[Buffer]]]:
        yield "archive/data.pkl", len(data), [data]
        for name, member in members.items():
            if name in used or not (name.startswith("data/") or name in ("", *_LAYOUT_MEMBERS)):
                yield f"archive/{name}", member.size, archive.record(member).parts(name)

    zip_writer.write_archive(write, kept())


def _legacy(file: Place, paths: _Paths, write: Write) -> None:
    """Three small pickles, the value, the list of storages, and then each storage."""
    pickles = containers.Pickles(file, 0, file.size())
    with parsing(file, "torch.save file"):
        pickles.next(), pickles.next(), pickles.next()
        start = pickles.at
        pickles.next(_outside)
        old, keys = pickles.data[start : pickles.at], pickles.next()
    data = _without(old, paths, file)
    sizes, used = _storages(old, file), _storages(data, file)
    write(pickles.data[:start] + data + pickle.dumps([key for key in keys if key in used], 2))
    at = pickles.at
    for key in keys:
        record = Record(file, at, containers.COUNT_BYTES + sizes[key])
        for part in record.parts(key) if key in used else ():
            write(part)
        at += record.length


class _Verbatim(Objects):
    """Every name and call stays a record."""

    def __init__(self, where: object, size: int) -> None:
        super().__init__(where, size, {}, {})

    def named(self, module: str, name: str) -> Any:
        self.spend(len(module) + len(name))
        return Opaque(module, name)

    def call(self, cls: Any, args: Any, called: bool = True, keywords: object = None) -> Any:
        if cls.args is not None:
            raise UnsupportedError(
                f"its pickle calls the result of {cls.name}, which cannot be written back exactly.",
                "Write a plain copy: reshard convert SRC DST --drop NAME.",
                self.where,
            )
        if cls.name in ("__builtin__.getattr", "builtins.getattr"):
            owner, name = args[:2]
            if type(owner) is Opaque and owner.args is None:  # a nested class
                return self.member(owner, name)
        return super().call(cls, args, called, keywords)


def _outside(reference: Any) -> Any:
    """The older format refers to a module's class in this way too, to keep its source code."""
    return reference[1] if reference[0] == "module" else Reference(reference)


def _without(data: bytes, paths: _Paths, file: Place) -> bytes:
    with parsing(file, "torch.save file"), collector_paused():
        root, _ = Machine(data, _Verbatim(file, len(data)), _outside).run()
    for path in sorted(paths, key=len, reverse=True):
        root = _less(root, path)
        if root is None:
            raise not_separable(file, [path])
    return pickle_writer.dumps(root, str(file)).data


def _less(node: object, path: tuple[str, ...]) -> Any:
    """A copy of `node` without `path`, or None if that is not in it.

    Containers on the way are copied, because another entry may hold the same ones.
    """
    if type(node) is Opaque:  # an OrderedDict, or another subclass of dict
        made = Opaque("", "")
        for slot in Opaque.__slots__:
            setattr(made, slot, getattr(node, slot))
        made._items = _less(node._items, path)
        return None if made._items is None else made
    pairs = dict(tree.children(node))
    keys = [key for key in pairs if str(key) == path[0]]
    if len(keys) != 1:
        return None
    if len(path) == 1:
        del pairs[keys[0]]
    elif (child := _less(pairs[keys[0]], path[1:])) is None:
        return None
    else:
        pairs[keys[0]] = child
    return tree.rebuilt(node, pairs.items())


def _storages(data: bytes, file: Place) -> dict[str, int]:
    """The key and the size in bytes of each storage that a pickle refers to."""
    found = {}

    def note(reference: Any) -> Any:
        if reference[0] == "storage":
            found[reference[2]] = reference[4] * tensors.storage_dtype(reference[1]).itemsize
        return _outside(reference)

    with parsing(file, "torch.save file"), collector_paused():
        Machine(data, _Verbatim(file, len(data)), note).run()
    return found
