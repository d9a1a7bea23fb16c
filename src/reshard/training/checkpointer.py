"""`Checkpointer`: numbered checkpoints in one folder, saved in the background and pruned."""

from __future__ import annotations

import operator
import os
import re
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from reshard.core.errors import DamageError, UnsupportedError, damaged
from reshard.core.progress import Progress
from reshard.formats.dcp import commit
from reshard.storage.places import Place, locate
from reshard.training import background
from reshard.training.load import load
from reshard.training.models import Shards
from reshard.training.save import Replicas, prepare
from reshard.training.teams import Group, agree, attempt, team_for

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
        for name, value in (("keep_last", keep_last), ("keep_every", keep_every)):
            if value is not None and operator.index(value) < 1:
                raise UnsupportedError(f"{name} is at least 1, or None, not {value}.")
        self._root = locate(root, storage_options)
        self._keep_last, self._keep_every, self._overlap = keep_last, keep_every, overlap
        self._group, self._collective = group, collective
        self._pending: Future[None] | None = None

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # With an exception on its way, the other ranks may never join the save, and a failed
        # one has been logged.
        if kind is None:
            self.wait()
        elif self._pending and issubclass(kind, Exception):
            self._pending.exception()

    def wait(self) -> None:
        """Return once the last save is committed and the old ones are pruned, or raise."""
        pending, self._pending = self._pending, None
        if pending:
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
        if (step := operator.index(step)) < 0:
            raise UnsupportedError(f"A step is a whole number from 0 up, not {step}.")
        team = team_for(self._group, self._collective, background=True)
        options = model, shards, replicas, None, team
        self._pending = background.start(
            lambda: prepare(self._folder(step), state, *options),
            team,
            self._overlap,
            replicas,
            progress,
            afterwards=lambda: attempt(team, lambda: None if team.rank else self._prune(step)),
        )

    def resume(self, state: Any, *, fallback: bool = False, **options: Any) -> int | None:
        """Load the newest checkpoint and return its step, or None if none was ever committed.

        Damage is an error, unless `fallback` allows an earlier step. `options` go to `load`.
        """
        self.wait()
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
            folder = self._folder(step)
            is_whole = commit.is_committed(folder) or (folder / _RECEIPT).kind()
            (committed if is_whole else killed).append(step)
        return committed, killed

    def _prune(self, saved: int) -> None:
        if not (receipt := self._folder(saved) / _RECEIPT).kind():
            with receipt.create():  # not `put`, whose draft a kill would leave there for ever
                pass
        committed, doomed = self._steps()
        if self._keep_last or self._keep_every:
            # Later steps, left by a run that was rolled back, neither count nor go.
            earlier = [step for step in committed if step < saved]
            old = earlier[: max(len(earlier) + 1 - (self._keep_last or 1), 0)]
            doomed += [step for step in old if not self._keep_every or step % self._keep_every]
        for step in doomed:
            (self._folder(step) / _RECEIPT).remove()
            commit.delete(self._folder(step))


def _require_metadata(folder: Place) -> None:
    if not commit.is_committed(folder):
        raise damaged(folder, "this checkpoint was committed, but its .metadata file is missing")
