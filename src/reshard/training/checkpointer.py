"""`Checkpointer`: numbered checkpoints in one folder, saved in the background and pruned."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import repeat
from numbers import Real
from typing import Any

from reshard.core import notices
from reshard.core.errors import DamageError, ReshardError, UnsupportedError
from reshard.core.progress import Progress
from reshard.core.team import Team
from reshard.formats.dcp.commit import Listing
from reshard.naming.copies import Replicas
from reshard.offline import marks, steps
from reshard.offline.history import History, Retention
from reshard.offline.marks import Criterion, Mark
from reshard.offline.runs import Run, Step
from reshard.offline.steps import SavedStep, Which, whole_number
from reshard.storage.locating import locate
from reshard.training import fresh_start
from reshard.training.live.models import Shards
from reshard.training.loading.load import load
from reshard.training.saving import background, in_flight
from reshard.training.saving.save import Job, prepare
from reshard.training.saving.snapshot import let_go
from reshard.training.schedule import Schedule
from reshard.training.signals import Catcher
from reshard.training.transport.teams import Group, on_first, team_for

# How often `resume` starts again, where a running job prunes or replaces the step that it reads.
_CHASES = 20


class Checkpointer:
    """Keeps a run's checkpoints in `root`, as `step-N`. Every rank of `group` makes each call.

    After each commit it removes all but the `keep_last` newest steps, the multiples of `keep_every`
    and the best by `keep_best`, such as `("loss", "min", 3)`. With none, it keeps everything.
    `every_steps`, `every_seconds` and `on_signals` say when `maybe_save` saves. A save that would
    give the run a second history is refused; `rollback` goes back on purpose.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: tuple[str, str, int] | None = None,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        on_signals: Iterable[int] | None = None,
        on_commit: Callable[[SavedStep], object] | None = None,
        overlap: bool = False,
        group: Group = None,
        collective: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._best = None if keep_best is None else Criterion.of(keep_best)
        kept = _count("keep_last", keep_last), _count("keep_every", keep_every), self._best
        if not (every_seconds is None or (isinstance(every_seconds, Real) and every_seconds > 0)):
            raise UnsupportedError(f"every_seconds is above 0, not {every_seconds!r:.80}.")
        self._run = Run(locate(root, storage_options))
        self._history = History(self._run, Retention(*kept))  # only the first rank's is used
        self._group, self._collective, self._overlap = group, collective, overlap
        self._on_commit = on_commit
        self._saved: int | None = None  # the last step saved since the run was last entered
        self._pending: Future[None] | None = None
        self._catcher, voters = Catcher(on_signals), partial(team_for, group, collective, "votes")
        every = _count("every_steps", every_steps), every_seconds
        self._schedule = Schedule(*every, self._catcher, voters)
        self._preempted = False
        self._catcher.install()

    @property
    def preempted(self) -> bool:
        """Whether `maybe_save` has saved because of a signal. All ranks see it in the same call."""
        return self._preempted

    def __enter__(self) -> Checkpointer:
        self._catcher.install()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # With an exception on its way, the other ranks may never join the save, and its failure
        # is left for the next call or the exit status.
        try:
            if error is None or (isinstance(error, SystemExit) and not error.code):
                self._schedule.close()
                self.wait()
            elif self._pending and isinstance(error, Exception):
                in_flight.wait()
                let_go()
        finally:
            self._catcher.restore()

    def wait(self) -> None:
        """Return once the last save is committed and the old ones are pruned, or raise."""
        while pending := self._pending:
            pending.exception()  # if a signal interrupts this, the save is still pending
            if self._pending is pending:  # or else the signal's handler has been here
                self._pending = None
                pending.result()

    def save(
        self,
        step: int,
        state: object,
        *,
        metrics: Mapping[str, Any] | None = None,
        dtype: Any = None,
        model: object = None,
        shards: Shards | None = None,
        replicas: Replicas = "equal",
        progress: Progress | None = None,
    ) -> Future[None]:
        """Start saving `state` as `step`. It returns once training may go on changing the state."""
        self.wait()
        step, history = whole_number("A step", step, 0), self._history
        # A save that only goes on is checked in the background, where the ranks need not meet.
        if self._saved is None or step < self._saved:
            team = in_flight.team_after(self._group, self._collective, background=True)
            on_first(team, lambda: bool(history.admit(step)))

        def describe(team: Team) -> Job:
            given = marks.as_floats(metrics)
            mark = Mark() if team.rank else history.mark(step, given)
            folder = self._run.folder(step)
            job = prepare(folder, state, dtype, model, shards, replicas, None, team)
            return replace(job, begin=partial(history.begin, step), facts={"mark": mark.to_json()})

        def announce(saved: Step) -> None:
            if self._on_commit:
                self._on_commit(steps.describe(self._run, saved))

        def prune(team: Team) -> None:
            on_first(team, partial(history.committed, step, announce))

        options = self._group, self._collective, self._overlap, replicas, progress
        self._pending = future = background.start(describe, *options, prune)
        self._saved = step
        self._schedule.restart(step)
        return future

    def maybe_save(self, step: int, state: object, **options: Any) -> Future[None] | None:
        """`save`, if it is time or a signal has come. Otherwise it returns None at once."""
        if not self._schedule.is_set:
            raise UnsupportedError(
                "Nothing says when maybe_save is to save.",
                "Give the Checkpointer every_steps=, every_seconds= or on_signals=.",
            )
        is_due, is_signalled = self._schedule.due(whole_number("A step", step, 0), state)
        future = None
        if is_due or (is_signalled and not self._preempted):
            future = self.save(step, state, **options)
            self._preempted |= is_signalled
        self._schedule.vote()
        return future

    def resume(
        self,
        state: object,
        *,
        step: Which = None,
        fallback: bool = False,
        initial: Any = None,
        **options: Any,
    ) -> int | None:
        """Load the newest checkpoint, or `step`, and return its number. None if there is none.

        Damage is an error, unless `fallback` allows an earlier step. While the run has no step,
        `initial` is loaded or, if it is a function, called. `options` go to `load`.
        """
        team, run = self._enter(), self._run
        self._schedule.watch(state)
        options |= {"group": self._group, "collective": self._collective}
        if step == "best":
            step = on_first(team, partial(steps.best, run, self._best))
        chosen = None if step is None else whole_number("step", step, 0)

        def newest(below: int | None = None) -> tuple[int | None, Listing]:
            def look() -> tuple[int | None, Listing]:
                return (found.number, found.found) if (found := run.newest(below)) else (None, {})

            return on_first(team, look)

        latest, modified, chases = newest(), False, repeat(True, _CHASES)
        number = latest[0] if chosen is None else chosen
        while number is not None:
            try:
                on_first(team, partial(self._require, number))
                folder = run.folder(number)
                load(folder, state, **options)
            except ReshardError as error:
                error.target_modified = modified = modified or error.target_modified
                now = newest() if chosen is None and next(chases, False) else latest
                if now != latest and now[0] is not None:
                    number, latest = now[0], now
                    continue
                earlier = newest(number)[0] if fallback and isinstance(error, DamageError) else None
                if earlier is None:
                    raise
                on_first(team, partial(self._pass_over, number))
                text = f"Step {number} is damaged; trying an earlier one. {error}"
                notices.warn(text, team.rank)
                number = earlier
            else:
                on_first(team, partial(self._history.resumed, number, number != latest[0]))
                self._schedule.restart(number)
                return number
        self._start(state, initial, options, team)
        return None

    def _start(self, state: object, initial: Any, options: dict[str, Any], team: Team) -> None:
        if initial is None:
            weights = fresh_start.weight_names(state)
            on_first(team, partial(fresh_start.require_no_other_run, self._run.root, weights))
        elif callable(initial) and not hasattr(initial, "state_dict"):
            fresh_start.call(initial, state)
        else:
            options.setdefault("optional", fresh_start.beside_models(state))
            load(initial, state, **options)

    def rollback(self, step: int) -> None:
        """Make `step` the run's newest. The later ones are moved to `rolled-back/`."""
        on_first(self._enter(), partial(self._history.rollback, whole_number("A step", step, 0)))

    def _enter(self) -> Team:
        self.wait()
        self._saved = None
        # The last save may be another Checkpointer's, into the same root.
        return in_flight.team_after(self._group, self._collective)

    def _require(self, number: int) -> None:
        self._run.committed(number).require()

    def _pass_over(self, number: int) -> None:
        self._run.note(self._run.committed(number), whole=False)


def _count(what: str, value: object) -> int | None:
    return None if value is None else whole_number(what, value, 1)
