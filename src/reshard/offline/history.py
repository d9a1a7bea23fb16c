"""One job's saves to a run: which of them keep the run to one history, and what goes after each."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from reshard.core.errors import DamageError, MismatchError, ReshardError, StorageError
from reshard.core.progress import log
from reshard.formats.dcp import commit
from reshard.formats.dcp.commit import RECEIPT
from reshard.offline import destination
from reshard.offline.marks import Criterion, Mark
from reshard.offline.runs import Overview, Run, Status, Step

# How many of the kept steps a prune looks into again, locally and in a store. It takes the others
# to be as it last saw them, and they come in turn.
_LOOKS = 16, 3


@dataclass(frozen=True)
class Retention:
    """With no field, everything is kept."""

    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: Criterion | None = None

    @property
    def prunes(self) -> bool:
        """A count of 0 turns `keep_best` off."""
        return bool(self.keep_last or self.keep_every or (self.keep_best and self.keep_best.keep))


class History:
    def __init__(self, run: Run, retention: Retention) -> None:
        self.run, self._retention = run, retention
        self._own: int | None = None  # the step that this job last wrote or resumed
        self._went_back = False  # whether it resumed that one though there were later ones
        self._set_aside: set[str] = set()  # what had been rolled back by then
        self._tokens: set[str] = set()  # of the saves that it has begun or resumed since
        self._looked: dict[int, int] = {}  # at which save each kept step was last looked into
        self._staying: set[int] = set()  # old folders that hold nothing to remove

    @cached_property
    def criterion(self) -> Criterion | None:
        """A job that has none takes over the run's, so that a restart cannot lose the best."""
        return self._retention.keep_best or self.run.criterion()

    def mark(self, number: int) -> Mark:
        """A step that is saved again begins with its old metrics, by which it may be the best."""
        metrics: Mapping[str, float] = {}
        if number == self._own:
            with suppress(DamageError):
                metrics = self.run.facts(self.run.step(number, self.run.overview()))[0].metrics
        return Mark(time.time(), metrics, self.criterion)

    def resumed(self, number: int, went_back: bool) -> None:
        seen = self.run.overview()
        self._went_back, self._staying = went_back, set()
        self.run.forget_marks()
        self._adopt(self.run.step(number, seen), seen)

    def _adopt(self, step: Step, seen: Overview) -> None:
        self._own, self._tokens = step.number, commit.tokens_in(step.found)
        # If the step has been rolled back just now, that is news for the next save.
        aside = self.run.set_aside(seen)
        self._set_aside = aside if step.counts else aside - _turns_of(step.number, aside)

    def _is_own(self, step: Step, begun: str | None) -> bool:
        """A number is not enough: another job may have given it to a step of its own."""
        tokens = commit.tokens_in(step.found) - {begun}
        return bool(tokens & self._tokens) or (step.number == self._own and not tokens)

    def rollback(self, number: int) -> None:
        self.run.rollback(number)
        self._own = self._own if self._own is not None and self._own <= number else None
        self._went_back, self._staying = False, set()

    def admit(self, number: int, begun: str | None = None) -> list[Step]:
        """Raise unless `number` may be saved. Returns the folders down to the last step before it.

        `begun` is the token of that save, once it has files.
        """
        run, own = self.run, self._own
        seen = run.finish_rollback()
        self._require_own_branch(number, seen)
        if own is not None and self._went_back and own <= number:
            # A whole step that it passed over could later be taken as the best, or as a fallback.
            passed = (run.step(later, seen) for later in seen.numbers if later > own)
            if any(s.counts and (s.number >= number or self._is_whole(s)) for s in passed):
                self.rollback(own)
                seen = run.overview()
        above = []
        for step in run.steps(seen):
            is_again = step.number == number and self._is_own(step, begun)
            if step.counts and step.number >= number and not is_again:
                if step.status is Status.UNREACHABLE:
                    step.require()
                if step.number == number or run.is_whole(step):
                    raise self._second_history(number, step.number)
            above.append(step)
            if step.counts and step.number <= number:
                break
        return above

    def _require_own_branch(self, number: int, seen: Overview) -> None:
        """A job that outlives a rollback must not put its abandoned branch on top again."""
        own = self._own
        if own is None or number < own:
            return
        if _turns_of(own, self.run.set_aside(seen) - self._set_aside):
            raise MismatchError(
                f"this job continues from step {own}, which another job has rolled back.",
                "Nothing was saved. Call resume, to go on from the run's newest step.",
                self.run.root,
            )

    def _second_history(self, number: int, other: int) -> MismatchError:
        cause = f"the run already has step {other}, so step {number} would start a second history."
        if number == other:
            cause = f"the run has a step {number} that this Checkpointer neither wrote nor resumed."
        return MismatchError(
            cause,
            "Nothing was saved. To go on, call resume first. To go back, call rollback(step) or "
            "resume(state, step=step). For a new run, use another folder.",
            self.run.root,
        )

    def begin(self, number: int) -> commit.Attempt:
        """Start a save. First, free the room that killed saves and prunes have left taken."""
        for step in self.admit(number):
            if step.number >= number:
                continue
            self._tidy(step)
            if _is_reshards(step) and RECEIPT not in step.found and self._is_whole(step):
                self._prune(step, self.run.overview())
        self._went_back = False
        attempt = commit.Attempt(
            self.run.folder(number),
            "step",
            lambda: self.admit(number, attempt.token),
            destination.require_only_dcp,
        )
        self._tokens.add(attempt.token)  # a commit may take effect and yet report a failure
        return attempt.begin()

    def committed(self, number: int, before_pruning: Callable[[Step], object]) -> None:
        seen = self.run.overview()
        self._adopt(saved := self.run.step(number, seen), seen)
        # If another job has pruned the step or rolled it back, it is no reason to remove any.
        if number in seen.numbers and commit.has_metadata(saved.found):
            self.run.note(saved, whole=True)
            before_pruning(saved)
            self._prune(saved, seen)

    def _prune(self, newest: Step, seen: Overview) -> None:
        """Remove the steps that are not kept. The receipt then shows that this has been done."""
        self._looked[newest.number] = newest.number
        for old in self._outdated(newest.number, seen):
            step = self.run.step(old, seen)
            if newest.number not in self.run.overview().numbers:  # it has been rolled back
                return
            self._tidy(step, outdated=True)
        if RECEIPT not in newest.found and not newest.place.is_link():
            with suppress(StorageError):  # the step is whole without it
                (newest.place / RECEIPT).touch()

    def _outdated(self, saved: int, seen: Overview) -> list[int]:
        """The steps below the oldest whole one that is kept. Damaged ones above it stay."""
        run, last, every = self.run, self._retention.keep_last, self._retention.keep_every
        earlier = [number for number in seen.numbers if number < saved]
        wanted = (last or 1) - 1
        if not self._retention.prunes or len(earlier) <= wanted:
            return []
        known = [number for number in earlier if run.was_whole(number)][:wanted]
        known.sort(key=lambda number: self._looked.get(number, -1))
        trusted = known[_LOOKS[run.root.remote] :]
        while wanted and earlier:
            if (number := earlier.pop(0)) in trusted or self._counts(number, saved, seen):
                wanted -= 1
        old = [n for n in earlier if n not in self._staying and not (every and n % every == 0)]
        best = self._best(seen) if old else set()
        return [number for number in old if number not in best]

    def _best(self, seen: Overview) -> set[int]:
        """The best steps, down to the last whole one that is kept."""
        if not (criterion := self.criterion):
            return set()
        kept: set[int] = set()
        try:
            ranked, wanted = criterion.ranked(self.run.marks(seen)), criterion.keep
        except ReshardError:  # any step may be the best, for all that can be read
            return set(seen.numbers)
        for number in ranked:
            if wanted:
                kept.add(number)
                wanted -= self._is_whole(self.run.step(number, seen))
        return kept

    def _counts(self, number: int, saved: int, seen: Overview) -> bool:
        self._looked[number] = saved
        return self._is_whole(self.run.step(number, seen))

    def _is_whole(self, step: Step) -> bool:
        try:
            return self.run.is_whole(step)
        except ReshardError:  # what cannot be read is not known to be whole
            return False

    def _tidy(self, step: Step, outdated: bool = False) -> None:
        """A folder that cannot be removed stops neither the training nor the rest of the prune."""
        try:
            if not (outdated and _is_reshards(step)):
                self.run.clear(step)
            else:
                _delete(step)
                self.run.forget(step.number)
                self._looked.pop(step.number, None)
        except ReshardError as error:
            log.warning("An old step could not be removed. %s", error)
        else:
            self._staying |= {step.number} if outdated else set()


def _turns_of(number: int, aside: set[str]) -> set[str]:
    return {name for name in aside if name.partition(".")[0] == f"step-{number}"}


def _is_reshards(step: Step) -> bool:
    """Stock DCP may have written into a folder in which reshard had been."""
    is_marked = step.found.get(RECEIPT) == 0 or bool(commit.tokens_in(step.found))
    return step.status is Status.COMMITTED and is_marked and not commit.has_stock_files(step.found)


def _delete(step: Step) -> None:
    """The receipt goes last, so that the next prune knows what a killed one has left."""
    if step.place.is_link():  # to what another run still needs
        step.place.remove()
        return
    receipt = step.place / RECEIPT
    if RECEIPT not in step.found:
        receipt.touch()
    commit.delete(step.place)
    if step.found.get(RECEIPT, 0) == 0:
        step.place.sync_folder()
        receipt.remove()
    step.place.remove_folder()
