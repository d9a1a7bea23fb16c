"""When `maybe_save` saves. All ranks decide alike, though their clocks and signals differ."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

from reshard.core.team import Team
from reshard.training.accumulation import Accumulation
from reshard.training.signals import Catcher


class _Vote(NamedTuple):
    is_signalled: bool
    is_overdue: bool
    accumulates: bool
    #: How many saves there had been. After another one, `is_overdue` is out of date.
    saves: int


class Schedule:
    def __init__(
        self,
        every_steps: int | None,
        every_seconds: float | None,
        catcher: Catcher,
        team: Callable[[], Team],
    ) -> None:
        self._steps, self._seconds = every_steps, every_seconds
        self._catcher, self._team = catcher, team
        self._step: int | None = None  # the last that was offered, saved or resumed
        self._since, self._saves = time.monotonic(), 0
        self._counting: Future[_Vote] | None = None
        self._accumulation = Accumulation()

    @property
    def is_set(self) -> bool:
        return bool(self._steps or self._needs_votes)

    @property
    def _needs_votes(self) -> bool:
        return bool(self._seconds or self._catcher.signals)

    def restart(self, step: int) -> None:
        """The run has this step, as of now."""
        self._step, self._since, self._saves = step, time.monotonic(), self._saves + 1

    def watch(self, state: object) -> None:
        if self._needs_votes:
            self._accumulation.look(state)

    def due(self, step: int, state: object) -> tuple[bool, bool]:
        """Whether it is time to save, and whether a signal has reached any rank."""
        before, self._step = step - 1 if self._step is None else self._step, step
        # A program that counts in tokens, or that asks now and then, may pass over a multiple.
        is_due = bool(self._steps and step // self._steps > before // self._steps)
        if not self._needs_votes:
            return is_due, False
        self.watch(state)
        counting, self._counting = self._counting, None
        if counting is None and self._team().size > 1:
            return is_due, False
        vote = counting.result() if counting else self._own()
        is_overdue = vote.is_overdue and vote.saves == self._saves
        if (is_overdue or vote.is_signalled) and vote.accumulates and self._is_within_update():
            return is_due, False
        return is_due or is_overdue, vote.is_signalled

    def _is_within_update(self) -> bool:
        """On any rank. The last vote cannot tell, so this waits for the others."""
        team, own = self._team(), self._accumulation.is_under_way
        return any(_counter(os.getpid()).submit(team.share, lambda: own).result())

    def _own(self) -> _Vote:
        is_overdue = bool(self._seconds and time.monotonic() - self._since >= self._seconds)
        return _Vote(self._catcher.has_come, is_overdue, self._accumulation.was_seen, self._saves)

    def vote(self) -> None:
        """Start the count that the next call reads, so that no call waits for a slower rank."""
        if self._needs_votes and (team := self._team()).size > 1:
            self._counting = _counter(os.getpid()).submit(_count, team, self._own())

    def close(self) -> None:
        """The process group may be destroyed once the last count has ended."""
        if self._counting:
            self._counting.exception()


@cache
def _counter(process: int) -> ThreadPoolExecutor:
    """One thread for all runs, so that every rank counts in the order of the calls."""
    return ThreadPoolExecutor(1, "reshard-vote")


def _count(team: Team, own: _Vote) -> _Vote:
    def merged(votes: list[_Vote]) -> list[_Vote]:
        is_signalled = any(vote.is_signalled for vote in votes)
        accumulates = any(vote.accumulates for vote in votes)
        return [votes[0]._replace(is_signalled=is_signalled, accumulates=accumulates)] * team.size

    return team.decide(lambda: own, merged)
