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
from reshard.core.errors import DamageError, MismatchError, ReshardError, UnsupportedError, extended
from reshard.core.progress import Progress
from reshard.core.team import Team, on_first
from reshard.naming.copies import Replicas
from reshard.offline import steps
from reshard.offline.history import History, Retention
from reshard.offline.marks import Criterion, Mark
from reshard.offline.runs import Run, Step
from reshard.offline.steps import SavedStep, Which, whole_number
from reshard.storage.locating import locate
from reshard.storage.places import Entries
from reshard.training import fresh_start
from reshard.training.live.models import Shards
from reshard.training.loading.load import load
from reshard.training.loading.narrowing import Initial
from reshard.training.metrics import Metrics
from reshard.training.saving import background, in_flight
from reshard.training.saving.save import Job, prepare
from reshard.training.saving.snapshot import let_go
from reshard.training.schedule import Schedule
from reshard.training.signals import Catcher
from reshard.training.transport.teams import Group, team_for

# How often `resume` starts again, where a running job prunes or replaces the step that it reads.
_CHASES = 20
_SOME_ENTRIES = (
    "To fill only a part of the state in a new run, pass a function, as in "
    "initial=lambda: reshard.load(path, model)."
)


class Checkpointer:
    """Saves a training run in the background as `root/step-N`, removes old steps, and resumes.

    Every rank makes each call. After each save it removes the steps that no `keep_` argument keeps.
    With none of those, it keeps everything. Use it in a `with` block, which waits for the last save
    at its end. A failure in the background is raised by the next call that saves, or at the end of
    the block.

    Args:
        root: The run's folder or URL.
        keep_last: Keep this many of the newest steps. The newest one is always kept.
        keep_every: Keep the steps that are multiples of this.
        keep_best: Keep the best steps by one of the `metrics=` of `save`. `("loss", "min", 3)`
            keeps the three with the lowest loss, and `"max"` would keep the highest.
        every_steps: `maybe_save` saves when the step reaches or passes a multiple of this.
        every_seconds: `maybe_save` saves this long after the last save or resume, by the first
            rank's clock.
        on_signals: `maybe_save` saves once after any of these signals, as in `[signal.SIGTERM]`,
            and sets `preempted`. The end of the `with` block restores the old handlers.
        on_commit: A function to call with the `SavedStep` of each finished save, before old steps
            are removed. It runs on the first rank, in the saving thread, and the next save waits
            for it. A `load` inside it needs `collective=False`.
        overlap: `True` returns before the optimizers' parameters and state are copied, and copies
            them during the next forward and backward pass. Every `optimizer.step()` waits for that
            copy. The save holds the values at the call, or fails. Do not use it if you keep the
            `data_ptr()` of a CPU parameter, or run a CPU model on several threads.
        group: The process group whose ranks make the call together. By default all ranks, once
            `torch.distributed` is initialised.
        collective: `False` makes this rank act alone, without the others.
        storage_options: Passed to fsspec for a URL, such as credentials or an endpoint.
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
            raise UnsupportedError(
                f"every_seconds must be a number above 0, not {every_seconds!r:.80}."
            )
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
        """True once `maybe_save` has saved because of a signal. All ranks see it after the same
        call.
        """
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
        """Waits until the last save is committed and old steps are removed. It raises if that
        save failed.
        """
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
        dtype: object = None,
        model: object = None,
        shards: Shards | None = None,
        replicas: Replicas = "equal",
        progress: Progress | None = None,
    ) -> Future[None]:
        """Starts saving `state` as `step-N`, as `save_async` does, and returns the `Future`.

        Args:
            step: A whole number, the `N` of `step-N`.
            state: A module, or a dict of entries such as `{"model": model, "optimizer":
                optimizer}`.
            metrics: Numbers or one-element tensors to store with the step, as in `{"loss": loss}`.
                The first rank's are stored. A `DTensor` with a `Partial` placement is stored with
                its full value, so every rank of its mesh must pass it.
            dtype: Cast the floating-point weights, and EMA copies of them, to this dtype, such as
                `torch.bfloat16` or `"bf16"`. Optimizer state, counters, and quantised weights with
                their scales are not cast. Overflow is an error.
            model: The module, or list of modules, that names the parameters of an optimizer whose
                model is not in `state`.
            shards: Declares plain tensors that you split by hand, as `{name: (full shape, this
                rank's offsets)}`. A parameter's optimizer state is taken to be split the same way.
            replicas: `"first"` takes the lowest rank's copy of tensors that differ between ranks.
                By default, parameters that differ are an error, and a save keeps each rank's
                buffers and optimizer state.
            progress: A function that is called with the bytes done and the bytes in all, for this
                rank. It may be called from any thread.
        """
        self.wait()
        step, history = whole_number("A step", step, 0), self._history
        # A save that only goes on is checked in the background, where the ranks need not meet.
        if self._saved is None or step < self._saved:
            team = in_flight.team_after(self._group, self._collective, background=True)
            on_first(team, lambda: bool(history.admit(step)))

        def describe(team: Team) -> Job:
            given, mark = Metrics(metrics), Mark() if team.rank else history.mark(step)

            def facts() -> dict[str, object]:
                found = {**mark.metrics, **given.of_first(team)}
                return {"mark": replace(mark, metrics=found).to_json()}

            folder = self._run.folder(step)
            job = prepare(folder, state, dtype, model, shards, replicas, None, team)
            return replace(job, begin=partial(history.begin, step), facts=facts)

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
        """Calls `save` if a save is due, and returns its `Future`. Otherwise it returns `None`.

        Call it on every rank after each training step. `every_steps`, `every_seconds` and
        `on_signals` say when a save is due.

        Args:
            step: A whole number, the `N` of `step-N`.
            state: A module, or a dict of entries such as `{"model": model, "optimizer":
                optimizer}`.
            **options: Passed to `save`. A tensor in `metrics=` is read only when a save happens.
        """
        if not self._schedule.is_set:
            raise UnsupportedError(
                "maybe_save does not know when to save.",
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
        initial: object = None,
        **options: Any,
    ) -> int | None:
        """Loads the newest step into `state` and returns its number, or `None` for a new run.

        Args:
            state: A module, or a dict of entries such as `{"model": model, "optimizer":
                optimizer}`.
            step: Load this step instead: a number, or `"best"`. The next save then rolls the run
                back to it.
            fallback: `True` warns and tries an earlier step if the step is damaged. By default,
                damage is an error.
            initial: What a new run starts from: a checkpoint to load, such as a pretrained model,
                or a function to call. It is not used once the run has a step.
            **options: Passed to `load`.
        """
        team, run = self._enter(), self._run
        self._schedule.watch(state)
        options |= {"group": self._group, "collective": self._collective}
        if step == "best":
            step = on_first(team, partial(steps.best, run, self._best))
        chosen = None if step is None else steps.step_number(step)

        def newest(below: int | None = None) -> tuple[int | None, Entries]:
            def look() -> tuple[int | None, Entries]:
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

    def _start(self, state: object, initial: object, options: dict[str, Any], team: Team) -> None:
        if initial is None:
            weights = fresh_start.weight_names(state)
            on_first(team, partial(fresh_start.require_no_other_run, self._run.root, weights))
        elif callable(initial) and not hasattr(initial, "state_dict"):
            fresh_start.call(initial, state)
        else:
            try:
                load(Initial(initial), state, **options)
            except MismatchError as error:  # what is left out of the state would not be saved
                raise extended(error, _SOME_ENTRIES) from None

    def rollback(self, step: int) -> None:
        """Makes `step` the run's newest, by moving the later steps to `rolled-back/`.

        Their numbers can then be saved again. It loads nothing, so call `resume` next.

        Args:
            step: The number of the step to go back to.
        """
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
