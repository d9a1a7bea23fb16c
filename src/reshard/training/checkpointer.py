"""`Checkpointer`: numbered checkpoints in one folder, saved in the background and pruned."""

from __future__ import annotations

import operator
import os
import re
import warnings
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from reshard.core.errors import DamageError, UnsupportedError, damaged
from reshard.core.progress import Progress
from reshard.core.team import Team
from reshard.formats.dcp import commit
from reshard.formats.dcp.contents import METADATA
from reshard.formats.dcp.foreign import RANK_METADATA
from reshard.storage.locating import locate
from reshard.storage.places import Place
from reshard.training.live.models import Shards
from reshard.training.loading.load import load
from reshard.training.saving import background, in_flight
from reshard.training.saving.save import Job, Replicas, prepare
from reshard.training.transport.teams import Group, agree, attempt, team_for

_STEP = re.compile(r"step-(0|[1-9][0-9]*)")
# Written after a commit. It tells a checkpoint that has lost `.metadata` from a killed save.
_RECEIPT = "committed"


class Checkpointer:
    """Keeps a run's checkpoints in `root`, as `step-N`. Every rank of `group` makes each call.

    After each commit it removes all but the `keep_last` newest steps and the multiples of
    `keep_every`. With neither, it keeps everything.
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
        self._keep_last = None if keep_last is None else _whole("keep_last", keep_last, 1)
        self._keep_every = None if keep_every is None else _whole("keep_every", keep_every, 1)
        self._root = locate(root, storage_options)
        self._group, self._collective, self._overlap = group, collective, overlap
        self._damaged: set[int] = set()  # the steps that `resume` had to pass over
        self._pending: Future[None] | None = None

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # With an exception on its way, the other ranks may never join the save, and a failed
        # one has been logged.
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.wait()
        elif self._pending and isinstance(error, Exception):
            self._pending.exception()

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
        state: Any,
        *,
        model: Any = None,
        shards: Shards | None = None,
        replicas: Replicas = "equal",
        progress: Progress | None = None,
    ) -> None:
        """Start saving `state` as `step`. It returns once training may go on changing the state."""
        self.wait()
        step = _whole("A step", step, 0)

        def describe(team: Team) -> Job:
            return prepare(self._folder(step), state, model, shards, replicas, None, team)

        def prune(team: Team) -> None:
            attempt(team, lambda: None if team.rank else self._prune(step))

        options = self._group, self._collective, self._overlap, replicas, progress
        self._pending = in_flight.start(lambda: background.begin(describe, *options, prune))

    def resume(self, state: Any, *, fallback: bool = False, **options: Any) -> int | None:
        """Load the newest checkpoint and return its step, or None if none was ever committed.

        Damage is an error, unless `fallback` allows an earlier step. `options` go to `load`.
        """
        self.wait()
        in_flight.wait()  # it may be another Checkpointer's, into the same root
        team = team_for(self._group, self._collective)
        _, steps = agree(team, lambda: None, lambda _: None, lambda _: self._steps()[0])
        modified = False
        for step in reversed(steps):
            folder = self._folder(step)
            try:
                attempt(team, lambda: _require_metadata(folder))  # noqa: B023
                load(folder, state, group=self._group, collective=self._collective, **options)
                return step
            except DamageError as error:
                error.target_modified = modified = modified or error.target_modified
                if not fallback or step == steps[0]:
                    raise
                self._damaged.add(step)
                warnings.warn(
                    f"Step {step} is damaged; trying an earlier one. {error}", stacklevel=2
                )
        return None

    def _folder(self, step: int) -> Place:
        return self._root.afresh() / f"step-{step}"

    def _steps(self) -> tuple[list[int], list[int]]:
        """The steps that were committed, and those of saves that were killed, in order."""
        names = [name for name, size in self._root.entries().items() if size is None]
        committed: list[int] = []
        killed: list[int] = []
        for step in sorted(int(found[1]) for found in map(_STEP.fullmatch, names) if found):
            inside = self._folder(step).entries()
            (committed if _RECEIPT in inside or _has_metadata(inside) else killed).append(step)
        return committed, killed

    def _prune(self, saved: int) -> None:
        if not (receipt := self._folder(saved) / _RECEIPT).kind():
            with receipt.create():  # not `put`, whose draft a kill would leave there for ever
                pass
        self._damaged.discard(saved)
        committed, killed = self._steps()
        doomed = [step for step in killed if not commit.is_link(self._folder(step))]
        if self._keep_last or self._keep_every:
            # Later steps, left by a run that was rolled back, neither count nor go.
            earlier = [step for step in committed if step < saved]
            sound = [step for step in reversed(earlier) if step not in self._damaged]
            old = sorted(set(earlier) - set(sound[: (self._keep_last or 1) - 1]))
            doomed += [step for step in old if not self._keep_every or step % self._keep_every]
        for step in doomed:
            if commit.is_link(folder := self._folder(step)):  # to what another run still needs
                folder.remove()
            else:
                (folder / _RECEIPT).remove()
                commit.delete(folder)


def _whole(what: str, value: Any, least: int) -> int:
    with suppress(TypeError):
        if (number := operator.index(value)) >= least:
            return number
    raise UnsupportedError(f"{what} is a whole number from {least} up, not {value!r:.80}.")


def _has_metadata(names: Collection[str]) -> bool:
    return METADATA in names or any(map(RANK_METADATA.fullmatch, names))


def _require_metadata(folder: Place) -> None:
    if not _has_metadata(folder.entries()):
        raise damaged(folder, "this checkpoint was committed, but its .metadata file is missing")
