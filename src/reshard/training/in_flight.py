"""The one save that a process may have running in the background.

Each has a thread of its own, so a fork inherits no pool, and the interpreter waits for it on exit.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future

from reshard.core.progress import log

_last: threading.Thread | None = None


def wait() -> None:
    """Return once the last save has ended, so that saves commit in the order of their calls."""
    if _last is not None and _last is not threading.current_thread():
        _last.join()  # after a fork the thread counts as ended


def start(work: Callable[[], None]) -> Future[None]:
    global _last
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # the other ranks count on this one

    def run() -> None:
        try:
            work()
        except BaseException as error:
            log.error("A background save failed: %s", error)  # nobody may ever ask the future
            future.set_exception(error)
        else:
            future.set_result(None)

    _last = threading.Thread(target=run, name="reshard-save", daemon=False)
    _last.start()
    return future
