"""The one save that a process may have running in the background.

Each has a thread of its own, so a fork inherits no pool, and the interpreter waits for it on exit.
A failure that nobody asks the future for is raised by the next call, or else fails the process.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from reshard.core import device_copies
from reshard.core.errors import ReshardError, UnsupportedError, extended
from reshard.core.progress import log
from reshard.core.team import Team, is_agreed
from reshard.training.saving import leaving
from reshard.training.transport.teams import Group, members, team_for

Work = Callable[[], None]


class _Save(NamedTuple):
    thread: threading.Thread
    # Not `thread.join()`: once a signal has interrupted that, the thread passes for ended.
    ended: threading.Event


class _Failure(NamedTuple):
    future: _Outcome
    error: BaseException
    #: The process group on all of whose ranks it failed, or None if only this one knows of it.
    group: Group


_failures: list[_Failure] = []
_last: _Save | None = None
_turn = threading.RLock()
_preparing = False


def _forget() -> None:
    global _last, _turn, _preparing
    _last, _turn, _preparing = None, threading.RLock(), False
    _failures.clear()


def _running() -> threading.Event | None:
    last = _last
    if last is None or last.ended.is_set() or last.thread is threading.current_thread():
        return None
    return last.ended if last.thread in threading.enumerate() else None  # or else it never began


def is_running() -> bool:
    return _running() is not None


def wait() -> None:
    """Return once the last save has ended, so that saves commit in the order of their calls."""
    while ended := _running():  # a signal handler or another thread may have started one more
        ended.wait()


def team_after(group: Group, collective: bool, background: bool = False) -> Team:
    """`wait`, and the team of the next call. Raises for a failed save that nobody has asked about.

    The ranks of a save that failed together meet here, so that all of them raise, or none.
    """
    wait()
    team, ranks = team_for(group, collective, background), members(group, collective)
    for failure in [one for one in _failures if ranks is None or one.group in (None, ranks)]:
        is_seen = bool(failure.future.askers)
        if ranks is not None and failure.group is ranks:
            is_seen = _on_any_rank(team, is_seen)
        elif ranks is not None and not is_seen:  # the other ranks would wait for this one
            continue
        if failure.group in (None, ranks):
            _failures[:] = [one for one in _failures if one is not failure]
        if not is_seen:
            raise _belated(failure) from failure.error
    return team


def _on_any_rank(team: Team, fact: bool) -> bool:
    return any(team.share(lambda: fact))


def _belated(failure: _Failure) -> ReshardError:
    failure.future.askers.append(None)
    error = failure.error
    return extended(
        error if isinstance(error, ReshardError) else ReshardError(repr(error)),
        "This is the error of an earlier background save, on whose future result() was never "
        "called.",
    )


def _unseen() -> str:
    return "\n".join(str(_belated(one)) for one in _failures if not one.future.askers)


class _Outcome(Future[None]):
    """Whoever has waited for it then calls `settle`, on its own thread."""

    def __init__(self, settle: Work) -> None:
        super().__init__()
        self._settle = settle
        #: An item for each caller that has got the outcome, or is waiting for it.
        self.askers: list[None] = []

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.askers.append(None)
        try:
            error = super().exception(timeout)
        except BaseException:  # a timeout, or a signal
            self.askers.pop()
            raise
        self._settle()
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()


def start(prepare: Callable[[], Work], settle: Work, group: Group) -> Future[None]:
    """Call `prepare` while no other save is running or being prepared, then start its result.

    `group` is the process group whose ranks do so together, or None.
    """
    global _preparing
    while True:
        wait()
        with _turn:
            if _running():
                continue
            if _preparing:
                raise UnsupportedError(
                    "A background save was started while another was taking its snapshot, probably "
                    "by a signal handler.",
                    "Let the handler set a flag, and save from the training loop.",
                )
            try:
                _preparing = True
                return _launch(prepare(), _Outcome(settle), group)
            finally:
                _preparing = False


def _launch(work: Work, future: _Outcome, group: Group) -> Future[None]:
    global _last
    future.set_running_or_notify_cancel()  # the other ranks count on this one
    ended, take_device = threading.Event(), device_copies.device_handover()

    def run() -> None:
        try:
            take_device()
            work()
        except BaseException as error:
            log.error("A background save failed: %s", error)
            _failures.append(_Failure(future, error, group if is_agreed(error) else None))
            future.set_exception(error)
        else:
            future.set_result(None)
        finally:
            ended.set()

    thread = threading.Thread(target=run, name="reshard-save", daemon=False)
    if not threading.main_thread().is_alive():  # in an `atexit` handler, nobody would wait for it
        run()
        return future
    _last = _Save(thread, ended)
    try:
        thread.start()
    except RuntimeError:  # no thread is to be had
        run()
    return future


os.register_at_fork(after_in_child=_forget)
leaving.register(wait, _unseen)
