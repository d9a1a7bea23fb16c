"""The one save that a process may have running in the background.

Each has a thread of its own, so a fork inherits no pool, and the interpreter waits for it on exit.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple

from reshard.core.errors import UnsupportedError
from reshard.core.progress import log

Work = Callable[[], None]


class _Save(NamedTuple):
    thread: threading.Thread
    # Not `thread.join()`: once a signal has interrupted that, the thread passes for ended.
    ended: threading.Event


_last: _Save | None = None
_turn = threading.RLock()
_preparing = False


def _forget() -> None:
    global _last, _turn, _preparing
    _last, _turn, _preparing = None, threading.RLock(), False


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


class _Outcome(Future[None]):
    """Whoever has waited for it then calls `settle`, on its own thread."""

    def __init__(self, settle: Work) -> None:
        super().__init__()
        self._settle = settle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._settle()
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()


def start(prepare: Callable[[], Work], settle: Work) -> Future[None]:
    """Call `prepare` while no other save is running or being prepared, then start its result."""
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
                return _launch(prepare(), _Outcome(settle))
            finally:
                _preparing = False


def _launch(work: Work, future: Future[None]) -> Future[None]:
    global _last
    future.set_running_or_notify_cancel()  # the other ranks count on this one
    ended = threading.Event()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            log.error("A background save failed: %s", error)  # nobody may ever ask the future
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
# On exit, Python shuts thread pools down before it waits for threads, and an object store's client
# needs a pool. These hooks run last to first, so the pools' has to be registered before ours.
with suppress(AttributeError, RuntimeError):
    import_module("concurrent.futures.thread")
    threading._register_atexit(wait)  # type: ignore[attr-defined]
