"""`follow`: keep live state at the newest step of a run that another job is writing."""

from __future__ import annotations

import os
import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, suppress
from math import inf
from numbers import Real
from typing import Any, NamedTuple

from reshard.core import notices
from reshard.core.errors import (
    DamageError,
    MismatchError,
    ReshardError,
    UnsupportedError,
    printable,
)
from reshard.core.team import LostContact, Team, attempt, on_first
from reshard.formats.dcp.contents import METADATA
from reshard.offline import series
from reshard.offline.runs import STEP, Run, Status, Step
from reshard.storage.holding import held
from reshard.storage.locating import locate
from reshard.storage.places import Entries, Place
from reshard.training.loading.load import Feed, load
from reshard.training.transport.teams import Group, spare_descriptors, team_for

# Between two looks at the run lies a tenth of the wait so far, within these bounds.
_LEAST_PAUSE, _MOST_PAUSE = 0.005, 1.0


class _Seen(NamedTuple):
    """A step at one look, which the first rank tells the others."""

    number: int
    #: Of its index. After a rollback or a second save, the number alone means other weights.
    version: Hashable
    status: Status
    found: Entries


def follow(
    root: str | os.PathLike[str],
    state: object,
    *,
    timeout: float | None = None,
    group: Group = None,
    collective: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Iterator[int]:
    """Loads a run's newest step into `state` whenever that changes, and yields its number.

    Every rank iterates, and all get the same steps.

    Args:
        root: The folder or URL that a `Checkpointer` writes. It need not exist yet, so a misspelt
            path waits until `timeout`.
        state: A module, or a dict of entries such as `{"model": model, "optimizer": optimizer}`.
        timeout: End after waiting this many seconds with no new step. By default it waits for ever.
        group: The process group whose ranks make the call together. By default all ranks, once
            `torch.distributed` is initialised.
        collective: `False` makes this rank act alone, without the others.
        storage_options: Passed to fsspec for a URL, such as credentials or an endpoint.
        **options: Passed to `load`. `step=` is not allowed.
    """
    if not (timeout is None or (isinstance(timeout, Real) and timeout >= 0)):
        raise UnsupportedError(f"timeout must be a number of seconds or None, not {timeout!r:.80}.")
    if "step" in options:
        raise UnsupportedError("follow takes no step=.", "To load one step, call reshard.load.")
    run = Run(locate(root, storage_options))
    options["storage_options"] = storage_options
    follower = _Follower(run, team_for(group, collective), state, options)
    return follower.steps(inf if timeout is None else timeout)


class _Follower:
    def __init__(self, run: Run, team: Team, state: object, options: dict[str, Any]) -> None:
        self._run, self._team, self._state, self._options = run, team, state, options
        self._is_mixed = self._has_warned = False

    def steps(self, timeout: float) -> Iterator[int]:
        loaded = None
        try:
            while newest := self._other_than(loaded, timeout):
                loaded = self._caught_up(newest)
                yield loaded.number
        except ReshardError as error:
            error.target_modified |= self._is_mixed
            raise

    def _other_than(self, loaded: _Seen | None, timeout: float) -> _Seen | None:
        """The first rank's clock counts. The ranks meet at each look, so none waits for long."""
        start = time.monotonic()

        def look() -> tuple[_Seen | None, bool]:
            waited, seen = time.monotonic() - start, self._newest()
            if seen and not (loaded and (seen.number, seen.version) == loaded[:2]):
                return seen, True
            pause = min(max(waited / 10, _LEAST_PAUSE), _MOST_PAUSE)
            time.sleep(max(min(pause, timeout - waited), 0))
            return None, waited >= timeout

        while True:
            seen, is_over = on_first(self._team, look)
            if is_over:
                return seen

    def _caught_up(self, seen: _Seen) -> _Seen:
        """A load that fails proves nothing about a run that has moved on meanwhile."""
        misfit = None
        while True:
            try:
                self._load(seen)
            except LostContact:
                raise
            except ReshardError as error:
                self._is_mixed |= error.target_modified
                now = on_first(self._team, self._newest)
                is_again = isinstance(error, MismatchError) and error.cause == misfit
                if now is None or now == seen or is_again:
                    raise
                seen, misfit = now, error.cause
            else:
                self._is_mixed = False
                return seen

    def _load(self, seen: _Seen) -> None:
        def hold() -> Place:
            step = Step(seen.number, self._run.folder(seen.number), seen.status, seen.found)
            step.require()
            most = len(step.found) if (spare := spare_descriptors()) is None else spare // 2
            return files.enter_context(held(step.place, step.found, most))

        with ExitStack() as files:
            folder = attempt(self._team, hold)
            load(Feed(folder, self._team), self._state, **self._options)

    def _newest(self) -> _Seen | None:
        if (step := self._run.newest()) is None:
            _require_folder_of_steps(root := self._run.root.afresh())
            self._warn_of_other_steps(root)
            return None
        version = None
        with suppress(DamageError):  # it has been pruned just now, or the load will say why not
            version = (step.place / METADATA).version()
        return _Seen(step.number, version, step.status, step.found)

    def _warn_of_other_steps(self, root: Place) -> None:
        """No error, since a run may be about to start from one of them, in the same folder."""
        if self._has_warned or not root.kind():
            return
        if others := [n for n in series.steps_among(root.entries()) if not STEP.fullmatch(n)]:
            self._has_warned = True
            notices.warn(
                f"{root}: follow waits for a Checkpointer's step-N folders, and will not load "
                f"{printable(others[-1])}. Use reshard.load for that."
            )


def _require_folder_of_steps(root: Place) -> None:
    if root.kind() == "file" or (root / METADATA).kind():
        raise UnsupportedError(
            "this is one checkpoint, and follow takes a run's folder of step-N folders.",
            "Save the steps with a reshard.Checkpointer, and pass its root to follow.",
            root,
        )
