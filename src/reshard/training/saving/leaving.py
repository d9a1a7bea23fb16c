"""What happens to a background save when its process ends. Python has no public hook for either."""

from __future__ import annotations

import atexit
import ctypes
import multiprocessing
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module

_FAILED = 1


def register(wait: Callable[[], None], report: Callable[[], str]) -> None:
    """On exit, `wait`. If `report` then has anything to say, print it and end with status 1."""

    def before_threads_end() -> None:
        wait()
        # A worker of multiprocessing may skip all later hooks. An exception here is its status.
        if multiprocessing.parent_process() and _printed(report()):
            raise SystemExit(_FAILED)

    # Python shuts thread pools down before it waits for threads, and an object store's client
    # needs a pool. These hooks run last to first, so the pools' has to be registered before ours.
    with suppress(AttributeError, RuntimeError):
        import_module("concurrent.futures.thread")
        threading._register_atexit(before_threads_end)  # type: ignore[attr-defined]
    atexit.register(id, _AfterAllHandlers(report))


class _AfterAllHandlers:
    """`atexit` lets go of its arguments once every handler has had its chance to ask a future."""

    def __init__(self, report: Callable[[], str]) -> None:
        self._report = report

    def __del__(self) -> None:
        if _printed(self._report()):
            # `os._exit` would lose what the program's open files have not flushed. This is called
            # by C's `exit`, after the interpreter has shut down.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(_FAILED), None)


def _printed(text: str) -> bool:
    if text:
        with suppress(OSError, ValueError):  # the stream may be closed
            print(f"reshard: {text}", file=sys.stderr, flush=True)
    return bool(text)
