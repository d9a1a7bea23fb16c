"""`cp`: a checkpoint or a run, from one store to another, byte for byte.

Each step of a run is copied and committed by itself, the newest first, and then what lies beside
them. Every refusal comes before the first byte is written.
"""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from reshard.core.errors import ReshardError, StorageError
from reshard.core.progress import Meter, Progress, phase
from reshard.formats import commit_order, diagnosis, hugging_face
from reshard.formats.dcp.commit import RECEIPT
from reshard.formats.dcp.contents import DATA_SUFFIX
from reshard.offline import series, steps
from reshard.offline.copy_destination import (
    CopiedFile,
    CopiedFolder,
    require_apart,
    require_one_run,
)
from reshard.offline.runs import Run
from reshard.offline.steps import Which
from reshard.storage import drafts, file_sets, folders
from reshard.storage.copying import FileCopy
from reshard.storage.file_sets import FileSet
from reshard.storage.globs import expand
from reshard.storage.locating import locate
from reshard.storage.places import Place, at_a_glance
from reshard.storage.threads import run_all, thread_count


@dataclass
class Copied:
    """What `cp` returns.

    Attributes:
        files: How many files the copy has.
        copied_bytes: How many bytes this call wrote.
        kept_bytes: How many bytes were there from an earlier call.
        left_out: The steps that were skipped because they are unfinished, being rolled back, or
            were removed meanwhile.
    """

    files: int = 0
    copied_bytes: int = 0
    kept_bytes: int = 0
    left_out: list[str] = field(default_factory=list)


def cp(
    source: object,
    dest: object,
    *,
    step: Which = None,
    force: bool = False,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Copied:
    """Copies a checkpoint of any format, or a whole run, byte for byte. It returns a `Copied`.

    Each file is read back and checked. After an interruption, call it again to continue.

    Args:
        source: A file, a folder, a glob of files, or a URL. Links in it are followed.
        dest: The path or URL of the copy. A single file goes inside `dest` if that is a folder.
        step: Copy only this step of a run: a number, or `"best"`.
        force: `True` replaces the checkpoint at `dest`.
        progress: A function that is called with the bytes done and the bytes in all, for this rank.
            It may be called from any thread.
        storage_options: Passed to fsspec for a URL, such as credentials or an endpoint.
    """
    origin, place = locate(source, storage_options).pinned(), locate(dest, storage_options)
    origin = origin if step is None else steps.meant(origin, step, storage_options)
    if origin.kind() == "file" and (str(dest).endswith("/") or place.kind() == "folder"):
        place = place / origin.name
    require_apart(origin, place)
    with phase(f"copy {origin} to {place}", progress) as meter:
        job = _Job(force, meter, thread_count(origin.remote or place.remote))
        for carry_out in job.plan(origin, place):
            carry_out()
    return job.result


@dataclass
class _Job:
    force: bool
    meter: Meter
    threads: int
    result: Copied = field(default_factory=Copied)

    def plan(self, origin: Place, place: Place) -> list[Callable[[], None]]:
        if (kind := origin.kind()) == "file":
            return [self._plan_file(origin, place)]
        if kind is None:
            folder = _above_pattern(origin)
            return [self._plan_folder(folder, partial(_matches, folder, origin), place)]
        _require_finished(origin)
        entries = origin.entries()
        if not (named := series.steps_among(entries)):
            return [self._plan_folder(origin, partial(_files, origin), place)]
        self.result.left_out, records = _unfinished(origin, named)
        named = [name for name in named if name not in self.result.left_out]
        require_one_run(place, named, self.force)
        # The files of several ranks, or a model's and its optimizer's, must arrive together.
        shared = Counter(map(series.position, named))
        apart = [name for name in named if shared[series.position(name)] == 1]
        parts = [self._plan_step(origin / name, place / name) for name in reversed(apart)]
        if not apart and len(shared) == 1 and not self.result.left_out:
            return [self._plan_folder(origin, partial(_files, origin), place)]
        # Listed once, since a running job goes on adding steps.
        rest = _files(origin, {*apart, *self.result.left_out, *records}, entries)
        return [*parts, self._plan_folder(origin, lambda: rest, place, beside_steps=True)]

    def _plan_step(self, origin: Place, place: Place) -> Callable[[], None]:
        """A running job may prune the step before its turn has ended."""
        job = replace(self, result=Copied())
        if origin.kind() == "folder":
            copy = job._plan_folder(origin, partial(_files, origin), place)
        else:
            copy = job._plan_file(origin, place)

        def carry_out() -> None:
            try:
                copy()
            except ReshardError:
                if origin.kind():
                    raise
                drafts.clear_beside(place)
                self.result.left_out.append(origin.name)
            else:
                self.result.files += job.result.files
                self.result.copied_bytes += job.result.copied_bytes
                self.result.kept_bytes += job.result.kept_bytes

        return carry_out

    def _copy_of(self, file: Place, among: int = 1) -> FileCopy:
        return FileCopy(file, self.meter.tick, max(self.threads // among, 2))

    def _count(self, nbytes: int, is_kept: bool) -> None:
        self.result.files += 1
        self.result.kept_bytes += nbytes * is_kept
        self.result.copied_bytes += nbytes * (not is_kept)
        self.meter.expect(nbytes * (not is_kept))

    def _plan_file(self, file: Place, place: Place) -> Callable[[], None]:
        copy, target = self._copy_of(file), CopiedFile(place, self.force)
        is_there = target.check(file, copy.equals)
        self._count(file.size(), is_there)

        def carry_out() -> None:
            with target.file(copy.check) as write:
                copy.send(write)
                file.confirm()

        return partial(drafts.clear_beside, place) if is_there else carry_out

    @at_a_glance()
    def _plan_folder(
        self,
        origin: Place,
        listed: Callable[[], dict[str, int]],
        place: Place,
        beside_steps: bool = False,
    ) -> Callable[[], None]:
        sizes = listed()
        if not (sizes or beside_steps or origin.name in series.steps_among({origin.name: None})):
            raise StorageError("there is nothing to copy.", "Check the path.", origin)
        target = CopiedFolder(place, {n: origin / n for n in sizes}, self.force, beside_steps)
        receipts = place.entries_if_folder()

        def equal(names: list[str]) -> list[str]:
            def is_equal(name: str) -> bool:
                copy = self._copy_of(origin / name, len(names))
                return copy.receipt(place / name) in receipts or copy.equals(place / name)

            return [n for n, holds in zip(names, run_all(is_equal, names, self.threads)) if holds]

        kept = target.check(equal)
        for name, size in sizes.items():
            self._count(size, name in kept)
        return partial(self._fill, target, kept, partial(self._confirm, origin, sizes, listed))

    def _fill(self, target: CopiedFolder, kept: set[str], confirm: Callable[[], None]) -> None:
        if not (names := [name for name in target.files if name not in kept]):
            file_sets.clear(target.place)
            return
        draft = target.begin(names)
        with draft.giving_up():
            taken = self._taken_over(draft, {name: target.files[name] for name in names})
            left = [name for name in names if name not in taken]
            # A draft is out of sight. Without one, the last file commits the copy as it arrives.
            *early, last = commit_order.stages(left) if draft.where == "nowhere" else [left, []]
            for stage in early:
                self._send(draft, target, stage)
            for name in last:
                target.files[name].size()  # so that `confirm` covers it
            confirm()
            old = target.replaced(names, draft)
            self._send(draft, target, last)
            draft.publish(commit_order.ordered(names), old, self.force)
        folders.remove_empty(target.place, old)

    def _taken_over(self, draft: FileSet, files: dict[str, Place]) -> set[str]:
        """The files that an interrupted copy has left checked in the draft. All else there goes."""
        if draft.where == "nowhere":
            return set()
        found, taken, receipts = folders.files(draft.folder), set(), set()
        for name in found.keys() & files.keys():
            if (receipt := self._copy_of(files[name]).receipt(draft.folder / name)) in found:
                taken.add(name)
                receipts.add(receipt)
                self.result.copied_bytes -= found[name]
                self.result.kept_bytes += found[name]
                self.meter.tick(found[name])
        for name in (useless := found.keys() - taken - receipts):
            (draft.folder / name).remove()
        folders.remove_empty(draft.folder, useless)
        return taken

    def _send(self, draft: FileSet, target: CopiedFolder, names: list[str]) -> None:
        def send(name: str) -> None:
            copy = self._copy_of(target.files[name], len(names))
            with draft.create(name, copy.check) as write:
                copy.send(write)
                if _is_state(name):
                    copy.source.confirm()
            if receipt := copy.receipt(draft.folder / name):
                (draft.folder / receipt).touch()

        run_all(send, names, self.threads)

    def _confirm(
        self, origin: Place, sizes: dict[str, int], listed: Callable[[], dict[str, int]]
    ) -> None:
        """A log may grow meanwhile, but a save would mix two steps in the copy."""
        before, now = ({n: s for n, s in one.items() if _is_state(n)} for one in (sizes, listed()))
        if before != now:
            remedy = "Wait until its save has finished, and run the command again."
            raise StorageError("it has changed while it was being copied.", remedy, origin)
        run_all(lambda name: (origin / name).confirm(), list(before), self.threads)


def _is_state(name: str) -> bool:
    is_commit = bool(commit_order.commits(name)) and name != RECEIPT
    return is_commit or commit_order.is_data(name) or name.endswith(DATA_SUFFIX)


@at_a_glance()
def _require_finished(folder: Place) -> None:
    diagnosis.require_copied(folder, folder.entries())
    hugging_face.require_finished(folder)


def _unfinished(root: Place, named: list[str]) -> tuple[list[str], list[str]]:
    """The steps that are no part of the run, and the records of a rollback that is under way."""
    run = Run(root)
    seen = run.overview()
    gone = {step.place.name for step in run.steps(seen) if step.is_unfinished}
    gone |= {run.folder(number).name for number in seen.abandoned}
    for name in named:
        if (root / name).kind() == "folder" and diagnosis.is_half_copied((root / name).entries()):
            gone.add(name)
    return [name for name in named if name in gone], [record[0] for record in seen.records]


def _files(
    folder: Place, without: Collection[str] = (), among: Collection[str] | None = None
) -> dict[str, int]:
    def is_wanted(path: str) -> bool:
        is_listed = among is None or "/" in path or path in among
        return (
            is_listed and path not in without and not file_sets.is_draft(posixpath.basename(path))
        )

    return folders.files(folder, is_wanted)


def _above_pattern(pattern: Place) -> Place:
    while pattern.kind() is None and pattern.parent.path != pattern.path:
        pattern = pattern.parent
    return pattern


def _matches(folder: Place, pattern: Place) -> dict[str, int]:
    found: dict[str, int] = {}
    for one in expand(pattern):
        path = one.path.removeprefix(folder.path).lstrip("/")
        if one.kind() == "folder":
            found |= {f"{path}/{name}": size for name, size in _files(one).items()}
        else:
            found[path] = one.size()
    if not found:
        raise diagnosis.missing(pattern)
    return found
