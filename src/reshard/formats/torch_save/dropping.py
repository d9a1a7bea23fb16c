"""Taking entries out of a torch.save file, and changing nothing else in it.

The pickle is read with nothing interpreted and written back less those keys, so that parameters,
devices, views and the user's own objects stay what they were. Unused storages are left out, and
one that a dropped tensor shared is cut down to the others.
"""

from __future__ import annotations

import os
import pickle
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from reshard.core import tree
from reshard.core.collector import collector_paused
from reshard.core.errors import UnsupportedError, not_separable, parsing
from reshard.core.progress import Meter
from reshard.core.values import Opaque
from reshard.formats import torch_save
from reshard.formats.codecs import pickle_writer, zip_reader, zip_writer
from reshard.formats.codecs.pickle_reader.machine import Machine
from reshard.formats.codecs.pickle_reader.objects import Objects
from reshard.formats.codecs.pickle_writer import Reference
from reshard.formats.torch_save import containers, originals, tensors, trimming
from reshard.storage.drafts import whole_file
from reshard.storage.places import Buffer, Place, Write
from reshard.storage.records import Record

# These let torch compute where each storage lies, which is right only for its own zip writer.
_LAYOUT_MEMBERS = (".format_version", ".storage_alignment")

_Paths = Collection[tuple[str, ...]]


def drop(file: Place, paths: _Paths, meter: Meter) -> None:
    """Remove what lies at `paths`, whose keys are given as text."""
    if not file.remote and os.path.islink(file.path):
        raise UnsupportedError(
            "this is a link, and replacing it would free nothing.",
            f"To change the file behind it, pass {os.path.realpath(file.path)}.",
            file,
        )
    rewrite = _zip if torch_save.is_zip(file) else _legacy
    with whole_file(file.afresh()) as write:

        def counted(data: Buffer) -> None:
            write(data)
            meter.tick(len(data))

        rewrite(file, paths, counted)
        file.confirm()


def _zip(file: Place, paths: _Paths, write: Write) -> None:
    archive = zip_reader.ZipDirectory(file)
    members = originals.by_name(archive)
    pickles = filter(None, [members["data.pkl"], originals.pickle_in(members)])
    edit = _edited([archive.read(member) for member in pickles], paths, file)
    rewritten = ("data.pkl", "", *_LAYOUT_MEMBERS)

    def kept() -> Iterator[tuple[str, int, Iterable[Buffer]]]:
        for name, data in zip(
            ["data.pkl", originals.name_for(crc32(edit.pickles[0]))], edit.pickles
        ):
            yield f"archive/{name}", len(data), [data]
        for name, member in members.items():
            key = name.removeprefix("data/")
            if key == name and not (name in rewritten or name.startswith(originals.PREFIX)):
                yield f"archive/{name}", member.size, archive.record(member).parts(name)
            elif key != name and key in edit.after:
                yield f"archive/{name}", *edit.content(key, archive.record(member))

    zip_writer.write_archive(write, kept())


def _legacy(file: Place, paths: _Paths, write: Write) -> None:
    """Three small pickles, the value, the list of storages, and then each storage."""
    pickles = containers.Pickles(file, 0, file.size())
    with parsing(file, "torch.save file"):
        pickles.next(), pickles.next(), pickles.next()
        start = pickles.at
        pickles.next(_outside)
        old, keys = pickles.data[start : pickles.at], pickles.next()
    edit = _edited([old], paths, file)
    used = [key for key in keys if key in edit.after]
    write(pickles.data[:start] + edit.pickles[0] + pickle.dumps(used, 2))
    at = pickles.at
    for key in keys:
        count, itemsize = edit.before[key]
        record = Record(file, at + containers.COUNT_BYTES, count * itemsize)
        if key in edit.after:
            nbytes, parts = edit.content(key, record)
            write((nbytes // itemsize).to_bytes(containers.COUNT_BYTES, "little"))
            for part in parts:
                write(part)
        at = record.start + record.length


class _Edit(NamedTuple):
    pickles: list[bytes]
    #: Each storage's number of elements, and their size, by its key.
    before: dict[str, tuple[int, int]]
    #: The storages that stay. None if as they are.
    after: dict[str, trimming.Trimmed | None]

    def content(self, key: str, old: Record) -> tuple[int, Iterable[Buffer]]:
        if trimmed := self.after[key]:
            return trimmed.nbytes, trimmed.parts(old, f"data/{key}")
        return old.length, old.parts(f"data/{key}")


def _edited(pickles: Sequence[bytes], paths: _Paths, file: Place) -> _Edit:
    """For pickles over the same storages, each of which loses `paths`."""
    old, new = _Verbatim(file, pickles), []
    for root in old.roots:
        for path in sorted(paths, key=len, reverse=True):
            if (root := _less(root, path)) is None:
                raise not_separable(file, [path])
        new.append(pickle_writer.dumps(root, str(file)).data)
    left = _Verbatim(file, new)  # which shows what can still be reached
    after: dict[str, trimming.Trimmed | None] = dict.fromkeys(left.uses)
    for key, views in left.views.items():
        if len(views) == left.uses[key] < old.uses[key]:
            after[key] = trimming.trim(views)
    if any(after.values()):
        new = [pickle_writer.dumps(root, str(file)).data for root in left.roots]
    torch_save.require_readable(new[-1], str(file))
    return _Edit(new, old.storages, after)


class _Verbatim(Objects):
    """Pickles in which every name and call stays a record, and what they have in each storage."""

    def __init__(self, file: Place, pickles: Sequence[bytes]) -> None:
        super().__init__(file, sum(map(len, pickles)), {}, {})
        self.storages: dict[str, tuple[int, int]] = {}
        self.uses: Counter[str] = Counter()
        self.views: dict[str, list[trimming.View]] = {}
        with parsing(file, "torch.save file"), collector_paused():
            self.roots = [Machine(data, self, self._note).run()[0] for data in pickles]

    def _note(self, reference: Any) -> object:
        if reference[0] == "storage":
            _, cls, key, _, count, *_ = reference
            self.storages.setdefault(key, (count, tensors.storage_dtype(cls).itemsize))
            self.uses[key] += 1
        return _outside(reference)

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
        record = super().call(cls, args, called, keywords)
        if view := trimming.View.of(record):
            self.views.setdefault(view.key, []).append(view)
        return record


def _outside(reference: Any) -> Any:
    """The older format refers to a module's class in this way too, to keep its source code."""
    return reference[1] if reference[0] == "module" else Reference(reference)


def _less(node: object, path: tuple[str, ...]) -> tree.Node:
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
