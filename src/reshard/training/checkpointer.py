"""`Checkpointer`: numbered checkpoints in one folder, saved in the background and pruned."""

from __future__ import annotations

import operator
import os
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any, TypeVar

from reshard.core.errors import DamageError, ReshardError, UnsupportedError
from reshard.core.progress import Progress
from reshard.core.team import Team
from reshard.formats.dcp.commit import Listing
from reshard.naming.copies import Replicas
from reshard.offline.history import History, Retention
from reshard.offline.runs import Run
from reshard.storage.locating import locate
from reshard.training.live.models import Shards
from reshard.training.loading.load import load
from reshard.training.saving import background, in_flight
from reshard.training.saving.save import Job, prepare
from reshard.training.saving.snapshot import let_go
from reshard.training.transport.teams import Group

T = TypeVar("T")

# How often `resume` starts again, where a running job prunes or replaces the step that it reads.
_CHASES = 20


class Checkpointer:
    """Keeps a run's checkpoints in `root`, as `step-N`. Every rank of `group` makes each call.

    After each commit it removes all but the `keep_last` newest steps and the multiples of
    `keep_every`. With neither, it keeps everything. A save that would give the run a second history
    is refused; `rollback` goes back on purpose.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        overlap: bool = False,
        group: Group = None,
        collective: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        retention = Retention(
            None if keep_last is None else _whole("keep_last", keep_last, 1),
            None if keep_every is None else _whole("keep_every", keep_every, 1),
        )
        self._run = Run(locate(root, storage_options))
        self._history = History(self._run, retention)  # only the first rank's is used
        self._group, self._collective, self._overlap = group, collective, overlap
        self._saved: int | None = None  # the last step saved since the run was last entered
        self._pending: Future[None] | None = None

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # With an exception on its way, the other ranks may never join the save, and its failure
        # is left for the next call or the exit status.
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.wait()
        elif self._pending and isinstance(error, Exception):
            in_flight.wait()
            let_go()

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
        model: object = None,
        shards: Shards | None = None,
        replicas: Replicas = "equal",
        progress: Progress | None = None,
    ) -> None:
        """Start saving `state` as `step`. It returns once training may go on changing the state."""
        self.wait()
        step, history = _whole("A step", step, 0), self._history
        # A save that only goes on is checked in the background, where the ranks need not meet.
        if self._saved is None or step < self._saved:
            team = in_flight.team_after(self._group, self._collective, background=True)
            _on_first(team, lambda: bool(history.admit(step)))

        def describe(team: Team) -> Job:
            job = prepare(self._run.folder(step), state, model, shards, replicas, None, team)
            return replace(job, begin=partial(history.begin, step))

        def prune(team: Team) -> None:
            _on_first(team, partial(history.committed, step))

        options = self._group, self._collective, self._overlap, replicas, progress
        self._pending = background.start(describe, *options, prune)
        self._saved = step

    def resume(
        self, state: object, *, step: int | None = None, fallback: bool = False, **options: Any
    ) -> int | None:
        """Load the newest checkpoint, or `step`, and return its number. None if there is none.

        Damage is an error, unless `fallback` allows an earlier step. `options` go to `load`.
        """
        team, run = self._enter(), self._run
        chosen = None if step is None else _whole("step", step, 0)

        def newest(below: int | None = None) -> tuple[int | None, Listing]:
            def look() -> tuple[int | None, Listing]:
                return (found.number, found.found) if (found := run.newest(below)) else (None, {})

            return _on_first(team, look)

        latest, modified, chases = newest(), False, repeat(True, _CHASES)
        number = latest[0] if chosen is None else chosen
        while number is not None:
            try:
                _on_first(team, partial(self._require, number))
                folder = run.folder(number)
                load(folder, state, group=self._group, collective=self._collective, **options)
            except ReshardError as error:
                error.target_modified = modified = modified or error.target_modified
                now = newest() if chosen is None and next(chases, False) else latest
                if now != latest and now[0] is not None:
                    number, latest = now[0], now
                    continue
                earlier = newest(number)[0] if fallback and isinstance(error, DamageError) else None
                if earlier is None:
                    raise
                _on_first(team, partial(self._pass_over, number))
                text = f"Step {number} is damaged; trying an earlier one. {error}"
                warnings.warn(text, stacklevel=2)
                number = earlier
            else:
                _on_first(team, partial(self._history.resumed, number, number != latest[0]))
                break
        return number

    def rollback(self, step: int) -> None:
        """Make `step` the run's newest. The later ones are moved to `rolled-back/`."""
        _on_first(self._enter(), partial(self._history.rollback, _whole("A step", step, 0)))

    def _enter(self) -> Team:
        self.wait()
        self._saved = None
        # The last save may be another Checkpointer's, into the same root.
        return in_flight.team_after(self._group, self._collective)

    def _require(self, number: int) -> None:
        self._run.committed(number).require()

    def _pass_over(self, number: int) -> None:
        self._run.note(self._run.committed(number), whole=False)


def _on_first(team: Team, work: Callable[[], T]) -> T:
    """Only the first rank looks at the run's folder, so that all decide alike."""
    return team.decide(lambda: None, lambda _: [work()] * team.size)


def _whole(what: str, value: Any, least: int) -> int:
    with suppress(TypeError):
        if (number := operator.index(value)) >= least:
            return number
    raise UnsupportedError(f"{what} is a whole number from {least} up, not {value!r:.80}.")
