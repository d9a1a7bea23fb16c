"""What `cp` may replace, and what goes with it, by the rules of `destination`."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

from reshard.core.errors import StorageError, listing
from reshard.formats import commit_order
from reshard.formats.dcp import commit
from reshard.formats.dcp.contents import METADATA
from reshard.formats.hugging_face import files
from reshard.offline import series
from reshard.offline.destination import (
    Destination,
    already_exists,
    at_top,
    held_in,
    lies_in,
    real_paths,
    require_kind,
    require_no_links,
)
from reshard.offline.runs import STEP
from reshard.storage import drafts, file_sets, folders
from reshard.storage.file_sets import FileSet
from reshard.storage.places import Entries, Place, Write
from reshard.storage.threads import T


def require_apart(source: Place, place: Place) -> None:
    ours, theirs = real_paths(place), real_paths(source)
    if lies_in(ours, theirs) or lies_in(theirs, ours):
        remedy = "Copy somewhere else; a source is never changed."
        raise StorageError(
            "the destination is the source, lies inside it, or holds it.", remedy, place
        )


def require_one_run(place: Place, steps: list[str], force: bool) -> None:
    """A copy of a run adds `steps` to the folder, and never removes one."""
    entries = place.entries_if_folder()
    there = series.steps_among(entries)
    if not (there or force) and (weights := files.weights(place, entries)):
        raise StorageError(
            f"it holds a model ({listing(weights, 1)}), and the source is a run. reshard would "
            "read the run's newest step there, and other programs would still read that model.",
            "Name another folder, or pass force=True (--force) to add the steps.",
            place,
        )
    newest = max((series.position(name).order for name in steps), default=())
    if later := [name for name in there if series.position(name).order > newest]:
        raise StorageError(
            f"it holds {listing(later)}, newer than any step of the source, so a job would resume "
            "from there and not from the copy.",
            "Name another folder, or move those away first.",
            place,
        )
    if there and not force and set(there).isdisjoint(steps):
        raise StorageError(
            "it holds steps, and none that the source has, so it may be another run.",
            "Name another folder, or pass force=True (--force) to add to it.",
            place,
        )


@dataclass(frozen=True)
class CopiedFile:
    """Where `cp` writes a file."""

    place: Place
    force: bool

    def check(self, source: Place, is_equal: Callable[[Place], bool]) -> bool:
        """Raise unless it may be written. Returns whether it is there already."""
        require_kind(self.place, kind := self.place.kind(), "file", "this copy")
        require_apart(source, self.place)
        is_there = bool(kind) and is_equal(self.place)
        if (kind or self.place.is_link()) and not (is_there or self.force):
            raise already_exists(self.place)
        return is_there

    def file(self, check: drafts.Check) -> AbstractContextManager[Write]:
        kind = "safetensors" if files.is_safetensors(self.place.name) else "torch"
        return Destination(self.place, kind, self.force).file(check)


@dataclass(frozen=True)
class CopiedFolder:
    """Where `cp` writes one checkpoint's files, or those that lie `beside_steps` in a run."""

    place: Place
    #: The source of each.
    files: Mapping[str, Place]
    force: bool
    beside_steps: bool

    def check(self, equal: Callable[[list[str]], list[str]]) -> set[str]:
        """Raise unless it may be written. Returns the files that are there already, and stay.

        If any file has to go, none stays, so that the draft is whole before the first one goes.
        """
        require_kind(self.place, kind := self.place.kind(), "folder", "this copy")
        if kind is None:
            return set()
        found = self._found()
        old, namesakes = self._displaced(found), [name for name in self.files if name in found]
        if clash := [name for name in namesakes if found[name] is None]:
            require_kind(self.place / clash[0], "folder", "file", "this copy")
        tops = {name.partition("/")[0] for name in self.files}
        is_ours = (
            self.beside_steps or file_sets.is_unfinished(found) or tops.issuperset(held_in(found))
        )
        if not self.force and (old or not (is_ours or len(namesakes) == len(self.files))):
            raise already_exists(self.place)
        kept = [] if old else equal(namesakes)
        if not old and len(kept) == len(namesakes):
            return set(kept)
        if not self.force:
            raise already_exists(self.place / next(name for name in namesakes if name not in kept))
        going = [*old, *namesakes]
        require_no_links(self.place, folders.leading_to(going))
        paths = {os.path.join(os.path.realpath(self.place.path), name) for name in going}
        if not self.place.remote and paths & real_paths(*self.files.values()):
            remedy = "Copy somewhere else; a source is never changed."
            raise StorageError("the source has links to the files here.", remedy, self.place)
        return set()

    def _found(self) -> Entries:
        """What is at the top, in DCP's folders, and in those that the copy has too."""
        place = self.place.afresh()
        found = commit.scan(place)
        for inner in sorted(folders.leading_to(self.files)):
            if found.get(inner) is not None:
                require_kind(place / inner, "file", "folder", "this copy")
            if inner in found:
                found |= {f"{inner}/{n}": size for n, size in (place / inner).entries().items()}
        return found

    def _displaced(self, found: Entries) -> list[str]:
        """The old files that would hide the copy or mix with it. Raises if one is not known."""
        place, inners = self.place.afresh(), {"", *folders.leading_to(self.files)}
        old: list[str] = []
        for inner in sorted(inners & {"", *found}):
            folder, start = (place / inner, f"{inner}/") if inner else (place, "")
            there, new = _below(found, start), _below(self.files, start)
            names = commit.removable(folder, there)
            if any(map(files.WEIGHT_FILE.fullmatch, new)) or not self.beside_steps:
                names += files.weights(folder, at_top(there))
                names += files.displaced([name for name in there if there[name] is not None], new)
                names += [files.ADAPTER_CONFIG] * (files.ADAPTER_CONFIG in there)
            old += [start + name for name in names if start + name not in self.files]

        # Another step's files are no part of this one, and neither are a run's loose files.
        positions = {series.position(name) for name in self.files} | {series.Position()}
        positions -= {series.Position()} if self.beside_steps else set()

        def is_in_the_way(name: str) -> bool:
            if name.rpartition("/")[0] not in inners:  # such as a framework's folder of DCP
                return (
                    name.endswith(f"/{METADATA}")
                    and series.position(posixpath.dirname(name)) in positions
                )
            if found[name] is None:
                return bool(STEP.fullmatch(name)) and not self.beside_steps
            is_data = commit_order.is_data(name) and series.position(name) in positions
            return is_data or bool(commit_order.commits(name))

        others = found.keys() - self.files.keys() - set(old) - inners
        if strays := sorted(filter(is_in_the_way, others)):
            raise StorageError(
                f"it holds {listing(strays)}, which could be read with the copy or in its place.",
                "Name another folder, or delete that checkpoint first.",
                self.place,
            )
        return list(dict.fromkeys(old))

    def _going(self, names: Collection[str]) -> list[str]:
        """In the order of removal: what commits goes first, and what readers prefer last."""
        if self.place.kind() is None:
            return []
        found = self._found()
        going = {*self._displaced(found), *(name for name in names if name in found)}
        first = [commit.RECEIPT, METADATA, *files.weights(self.place.afresh(), at_top(found))]
        in_turn = dict.fromkeys([*first, *commit_order.ordered(going)[::-1]])
        return [name for name in in_turn if name in going]

    def begin(self, names: Collection[str]) -> FileSet:
        going = self._going(names)
        like = folders.access_like(self.place, going)
        return FileSet.begin(self.place, bool(going) and self.force, like, resumes=True)

    def replaced(self, names: Collection[str], draft: FileSet) -> list[str]:
        """The files to remove, with whatever has appeared since `check`."""
        going = self._going(() if draft.where == "nowhere" else names)
        if going and not self.force:
            raise already_exists(self.place)
        return going


def _below(found: Mapping[str, T], start: str) -> dict[str, T]:
    return {name.removeprefix(start): v for name, v in found.items() if name.startswith(start)}
