"""A run's folder of steps: which of them count, and how the run goes back to an earlier one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count

from reshard.core.errors import DamageError, ReshardError, StorageError, extended, listing, parsing
from reshard.formats.dcp import commit, own
from reshard.formats.dcp.commit import RECEIPT
from reshard.formats.dcp.contents import METADATA
from reshard.offline import opening
from reshard.offline.marks import Criterion, Mark
from reshard.storage import file_sets, folders
from reshard.storage.places import Entries, Place

ROLLED_BACK = "rolled-back"

STEP = re.compile(r"step-(0|[1-9][0-9]*)")
# An empty file. While it is there, the steps above the first number are no part of the run.
_RECORD = re.compile(r"rollback-to-([0-9]+)\.([0-9]+)")


class Status(Enum):
    #: It has been committed, and may since have been damaged.
    COMMITTED = auto()
    #: A `Checkpointer` is writing it, or was when it died.
    CLAIMED = auto()
    #: A link that leads nowhere, or a folder that cannot be listed. It may well be a checkpoint.
    UNREACHABLE = auto()
    #: Anything else, such as a copy that is under way.
    UNKNOWN = auto()


@dataclass(frozen=True)
class Step:
    number: int
    place: Place
    status: Status
    found: Entries

    @property
    def counts(self) -> bool:
        return self.status in (Status.COMMITTED, Status.UNREACHABLE)

    @property
    def is_unfinished(self) -> bool:
        """Whether a save or a copy is writing it, or was when it died."""
        is_copy = not self.counts and file_sets.is_unfinished(self.found)
        return is_copy or self.status is Status.CLAIMED

    def require(self) -> None:
        """Raise for the faults of a committed step that opening it would not call by their name."""
        if self.status is Status.UNREACHABLE:
            self.place.entries()
            raise _leads_nowhere(self.place)
        if not commit.has_metadata(self.found):
            raise DamageError(
                "this checkpoint was committed, but its .metadata file is missing.",
                "Copy it again with its hidden files, or use an earlier step.",
                self.place,
            )


@dataclass(frozen=True)
class Overview:
    """What one listing of the root shows."""

    #: The numbers of the run's folders, whatever is in them, newest first.
    numbers: list[int]
    #: Those above the step that an unfinished rollback goes to.
    abandoned: list[int]
    records: list[re.Match[str]]
    broken: list[str]
    has_rolled_back: bool


class Run:
    """Steps are looked into one by one, newest first, so a call's cost does not grow with them."""

    def __init__(self, root: Place) -> None:
        self.root = root
        #: What the folder of each whole step held when it was checked.
        self._whole: dict[int, Entries] = {}
        self._damaged: dict[int, Entries] = {}
        self._marks: dict[int, Mark] = {}

    def folder(self, number: int) -> Place:
        return self.root.afresh() / f"step-{number}"

    def overview(self) -> Overview:
        root = self.root.afresh()
        if not (entries := root.entries()):
            _require_reachable(root)
        broken = [name for name in root.links() if name not in entries]
        names = [*broken, *(name for name, size in entries.items() if size is None)]
        numbers = sorted((int(m[1]) for m in map(STEP.fullmatch, names) if m), reverse=True)
        records = [match for match in map(_RECORD.fullmatch, entries) if match]
        abandoned = [n for n in numbers if any(n > int(record[1]) for record in records)]
        kept = numbers[len(abandoned) :]
        return Overview(kept, abandoned, records, broken, ROLLED_BACK in entries)

    def step(self, number: int, seen: Overview) -> Step:
        place = self.folder(number)
        try:
            found = None if place.name in seen.broken else commit.scan(place)
        except StorageError:
            found = None
        if found is None:
            return Step(number, place, Status.UNREACHABLE, {})
        if commit.has_metadata(found) or found.get(RECEIPT) == 0:
            return Step(number, place, Status.COMMITTED, found)
        is_claimed = commit.is_claimed_by_a_run(found) and not place.is_link()
        return Step(number, place, Status.CLAIMED if is_claimed else Status.UNKNOWN, found)

    def steps(self, seen: Overview, below: int | None = None) -> Iterator[Step]:
        return (self.step(n, seen) for n in seen.numbers if below is None or n < below)

    def newest(self, below: int | None = None) -> Step | None:
        """The newest step that was committed, or may have been.

        While the folders are looked into, a running job may commit one and prune the next. So if
        any is passed over, the answer counts only once it has held for a second look.
        """
        before, seen = None, self.overview()
        while True:
            found = next((step for step in self.steps(seen, below) if step.counts), None)
            numbers = [number for number in seen.numbers if below is None or number < below]
            if found and found.number == numbers[0]:
                return found
            now, seen = (seen.numbers, found and found.number), self.overview()
            if seen.numbers == now[0] and (now == before or not numbers):
                if not found and below is None and self.set_aside(seen):
                    raise DamageError(
                        "all of the run's steps were rolled back.",
                        f"Move one back out of {ROLLED_BACK}/, or remove that to start afresh.",
                        self.root,
                    )
                return found
            before = now

    def committed(self, number: int) -> Step:
        seen = self.overview()
        step = self.step(number, seen) if number in seen.numbers else None
        if step and step.counts:
            return step
        others = listing(other for other in seen.numbers if other != number)
        remedy = f"It has folders for these steps: {others}." if others else "It has no steps."
        raise StorageError(f"the run has no committed step {number}.", remedy, self.root)

    def is_whole(self, step: Step) -> bool:
        """Whether all its files are there at their sizes, and no load has found it damaged."""
        files = _files(step)
        if not commit.has_metadata(files) or self._damaged.get(step.number) == files:
            return False
        if self._whole.get(step.number) != files:
            self._whole.pop(step.number, None)
            try:
                if any(not one.name for one in opening.read(step.place, None).problems):
                    return False
            except ReshardError as error:
                if isinstance(error, DamageError) or not commit.has_metadata(step.place.entries()):
                    return False  # it may have been pruned just now
                raise
            self._whole[step.number] = files
        return True

    def was_whole(self, number: int) -> bool:
        return number in self._whole

    def note(self, step: Step, whole: bool) -> None:
        """What is known from having written the step, or from having loaded it."""
        self.forget(step.number)
        (self._whole if whole else self._damaged)[step.number] = _files(step)

    def forget(self, number: int) -> None:
        self._whole.pop(number, None)
        self._damaged.pop(number, None)
        self._marks.pop(number, None)

    def facts(self, step: Step) -> tuple[Mark, int | None]:
        """Its mark and its world size, as far as its index has them."""
        try:
            items = own.open_items(step.place) if METADATA in step.found else None
        except StorageError:
            if commit.has_metadata(step.place.afresh().entries()):
                raise
            items = None  # it has been pruned just now
        if items is None:
            return Mark(), None
        with parsing(items.metadata, "index"):
            return Mark.from_json(items.contents.mark or {}), items.contents.world_size

    def marks(self, seen: Overview) -> dict[int, Mark]:
        """Of each committed step whose index is sound, newest first. Each is read once."""
        for number in seen.numbers:
            if number not in self._marks and (step := self.step(number, seen)).counts:
                with suppress(DamageError):
                    self._marks[number] = self.facts(step)[0]
        return {number: self._marks[number] for number in seen.numbers if number in self._marks}

    def criterion(self) -> Criterion | None:
        """That of the newest step with a mark. One that another writer has added has none."""
        for step in self.steps(self.overview()):
            with suppress(DamageError):
                if (mark := self.facts(step)[0]).time is not None:
                    return mark.best
        return None

    def forget_marks(self) -> None:
        self._marks.clear()

    def clear(self, step: Step) -> None:
        """Revoke a run's claim on the folder, so that its writer fails, and free the room."""
        if commit.is_claimed_by_a_run(step.found) and not step.place.is_link():
            commit.Attempt(step.place, "step").begin().give_up()
        if step.status is Status.CLAIMED or (step.status is Status.UNKNOWN and not step.found):
            commit.remove_if_empty(step.place, step.found)

    def set_aside(self, seen: Overview) -> set[str]:
        """The names of the steps that have been rolled back."""
        folder = self.root.afresh() / ROLLED_BACK
        return {*folder.entries(), *folder.links()} if seen.has_rolled_back else set()

    def rollback(self, number: int) -> None:
        """Make `number` the newest step. The later ones are moved aside, and not deleted."""
        self.finish_rollback()
        (step := self.committed(number)).require()
        if not self.is_whole(step):
            remedy = "Choose a step that reshard.verify passes."
            raise DamageError("the run cannot go back to this damaged step.", remedy, step.place)
        seen = self.overview()
        if later := [other for other in seen.numbers if other > number]:
            taken = self.set_aside(seen)
            turn = next(n for n in count(1) if taken.isdisjoint(_aside(one, n) for one in later))
            (record := self.root / f"rollback-to-{number}.{turn}").touch()
            self.root.sync_folder()
            # A prune that has not seen the record may have begun on the step.
            if not self.is_whole(self.step(number, seen)):
                record.remove()
                cause = "a running job pruned this step before the run could go back to it."
                raise StorageError(cause, "Stop that job, and choose a step again.", step.place)
            self.finish_rollback()

    def finish_rollback(self) -> Overview:
        """The records go last, and nothing may be saved until they have gone."""
        while (seen := self.overview()).records:
            record = min(seen.records, key=lambda record: int(record[1]))
            for number in seen.abandoned:
                self._put_aside(self.step(number, seen), record)
            for one in seen.records:
                (self.root / one[0]).remove()
            self.root.sync_folder()
        return seen

    def _put_aside(self, step: Step, record: re.Match[str]) -> None:
        def is_wanted() -> bool:
            """Another job may have finished, and given the number to a step of the new branch."""
            return bool((self.root.afresh() / record[0]).kind())

        self.forget(step.number)
        target = self.root.afresh() / ROLLED_BACK / _aside(step.number, int(record[2]))
        try:
            if is_wanted():
                self.clear(step)
                if step.place.kind() or step.place.is_link():
                    folders.move(step.place.afresh(), target, METADATA, is_wanted)
        except ReshardError as error:
            if is_wanted():
                more = (
                    f"The run has been rolled back to step {record[1]}, and takes no save until "
                    f"{step.place} is out of the way. Make it movable, or move it by hand."
                )
                raise extended(error, more) from error


def _aside(number: int, turn: int) -> str:
    """A number that is rolled back more than once gets a suffix."""
    return f"step-{number}" if turn == 1 else f"step-{number}.{turn}"


def _files(step: Step) -> Entries:
    return {name: size for name, size in step.found.items() if name != RECEIPT}


def _require_reachable(root: Place) -> None:
    """An empty listing is no proof of an empty run, if a link on the way to it leads nowhere."""
    place = root
    while not root.in_object_store and place.kind() is None and place.parent.path != place.path:
        if place.is_link():
            raise _leads_nowhere(place)
        place = place.parent


def _leads_nowhere(link: Place) -> ReshardError:
    return StorageError(
        "this link leads nowhere, so the steps that were saved there cannot be listed.",
        "Mount the volume that it leads to or, if that is gone for good, remove the link.",
        link,
    )
