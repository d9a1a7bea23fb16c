"""One job's saves to a run: which of them keep the run to one history, and what goes after each."""

from __future__ import annotations

from dataclasses import dataclass

from reshard.core.errors import MismatchError, ReshardError
from reshard.core.progress import log
from reshard.formats.dcp import commit
from reshard.formats.dcp.commit import RECEIPT
from reshard.offline.runs import Overview, Run, Status, Step

# How many of the kept steps a prune looks into again, locally and in a store. It takes the others
# to be as it last saw them, and they come in turn.
_LOOKS = 16, 3


@dataclass(frozen=True)
class Retention:
    """With neither field, everything is kept."""

    keep_last: int | None = None
    keep_every: int | None = None


class History:
    def __init__(self, run: Run, retention: Retention) -> None:
        self.run, self._retention = run, retention
        self._own: int | None = None  # the step that this job last wrote or resumed
        self._went_back = False  # whether it resumed that one though there were later ones
        self._set_aside: set[str] = set()  # what had been rolled back by then
        self._looked: dict[int, int] = {}  # at which save each kept step was last looked into
        self._staying: set[int] = set()  # old folders that hold nothing to remove

    def resumed(self, number: int, went_back: bool) -> None:
        seen = self.run.overview()
        self._own, self._went_back, self._staying = number, went_back, set()
        self._set_aside = self.run.set_aside(seen) | {f"step-{n}" for n in seen.abandoned}

    def rollback(self, number: int) -> None:
        self.run.rollback(number)
        self._own = self._own if self._own is not None and self._own <= number else None
        self._went_back, self._staying = False, set()

    def admit(self, number: int) -> list[Step]:
        """Raise unless `number` may be saved. Returns the folders above the newest whole step."""
        run, own = self.run, self._own
        seen = run.finish_rollback()
        self._require_own_branch(number, seen)
        above = []
        for step in run.steps(seen):
            if step.counts and step.number >= number and (step.number, number) != (own, own):
                if own is not None and self._went_back and own <= number:
                    self.rollback(own)
                    return self.admit(number)
                if step.status is Status.UNREACHABLE:
                    step.require()
                if step.number == number or run.is_whole(step):
                    raise self._second_history(number, step.number)
            if step.counts and step.number <= number:
                break
            above.append(step)
        return above

    def _require_own_branch(self, number: int, seen: Overview) -> None:
        """A job that outlives a rollback must not put its abandoned branch on top again."""
        if self._own is not None and number > self._own:
            moved = self.run.set_aside(seen) - self._set_aside
            if f"step-{self._own}" in {name.partition(".")[0] for name in moved}:
                raise MismatchError(
                    f"this job goes on from step {self._own}, which another has rolled back.",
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
        """Start a save. The room of saves that never finished is freed before it is needed."""
        for step in self.admit(number):
            if step.number < number:
                self._tidy(step)
        self._went_back = False
        return commit.Attempt(self.run.folder(number), "step", lambda: self.admit(number)).begin()

    def committed(self, number: int) -> None:
        """After a save's commit: leave the receipt, and remove the steps that are not kept."""
        run = self.run
        self._own = number
        if not (receipt := run.folder(number) / RECEIPT).kind():
            receipt.touch()
        seen = run.overview()
        self._set_aside = run.set_aside(seen)
        # If another job has pruned the step or rolled it back, it is no reason to remove any.
        if number in seen.numbers and commit.has_metadata((saved := run.step(number, seen)).found):
            run.note(saved, whole=True)
            self._looked[number] = number
            for old in self._outdated(number, seen):
                self._tidy(run.step(old, seen), outdated=True)

    def _outdated(self, saved: int, seen: Overview) -> list[int]:
        """The steps below the oldest whole one that is kept. Damaged ones above it stay."""
        run, last, every = self.run, self._retention.keep_last, self._retention.keep_every
        earlier = [number for number in seen.numbers if number < saved]
        wanted = (last or 1) - 1
        if not (last or every) or len(earlier) <= wanted:
            return []
        known = [number for number in earlier if run.was_whole(number)][:wanted]
        known.sort(key=lambda number: self._looked.get(number, -1))
        trusted = known[_LOOKS[run.root.remote] :]
        while wanted and earlier:
            if (number := earlier.pop(0)) in trusted or self._counts(number, saved, seen):
                wanted -= 1
        return [n for n in earlier if n not in self._staying and not (every and n % every == 0)]

    def _counts(self, number: int, saved: int, seen: Overview) -> bool:
        self._looked[number] = saved
        try:
            return self.run.is_whole(self.run.step(number, seen))
        except ReshardError:  # what cannot be read is not known to be whole
            return False

    def _tidy(self, step: Step, outdated: bool = False) -> None:
        """A folder that cannot be removed stops neither the training nor the rest of the prune."""
        try:
            if step.status is not Status.COMMITTED:
                self.run.clear(step)
            elif outdated and (RECEIPT in step.found or commit.has_own_files(step.found)):
                _delete(step)
                self.run.forget(step.number)
                self._looked.pop(step.number, None)
        except ReshardError as error:
            log.warning("An old step could not be removed. %s", error)
        else:
            self._staying |= {step.number} if outdated else set()


def _delete(step: Step) -> None:
    """The receipt goes last, so that the next prune knows what a killed one has left."""
    if commit.is_link(step.place):  # to what another run still needs
        step.place.remove()
        return
    receipt = step.place / RECEIPT
    if RECEIPT not in step.found:
        receipt.touch()
    commit.delete(step.place)
    if step.found.get(RECEIPT, 0) is not None:
        step.place.sync_folder()
        receipt.remove()
    step.place.remove_folder()
