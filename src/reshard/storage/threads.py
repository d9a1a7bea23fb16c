"""Running jobs on threads that live for one call, so that a fork inherits no pool to hang on."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Past this, more threads add contention for the GIL and no bandwidth.
_MOST_THREADS = 8


class Lock:
    """A re-entrant lock for an object that may be pickled or copied. The copy gets its own."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[type[Lock], tuple[()]]:
        return Lock, ()


def core_count() -> int:
    """This process's share of the cores, for work that never waits."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min(max(share, 1), _MOST_THREADS)


def thread_count(remote: bool = False) -> int:
    """Enough to work while one waits for a disk; for an object store, to hide its latency."""
    return _MOST_THREADS if remote else max(core_count(), 2)


def run_requests(function: Callable[[T], R], jobs: Sequence[T], remote: bool) -> list[R]:
    """For small reads: threads hide a network's latency, and on a local disk would only contend."""
    return run_all(function, jobs, _MOST_THREADS if remote else 1)


def run_all(function: Callable[[T], R], jobs: Sequence[T], threads: int) -> list[R]:
    """`[function(job) for job in jobs]`, started in order. The first failure stops the rest.

    No thread outlives the call, so nothing is written to a buffer or a file after it has raised.
    """
    if threads <= 1 or len(jobs) <= 1:
        return [function(job) for job in jobs]
    results: list[Any] = [None] * len(jobs)
    failures: list[BaseException] = []
    numbers = iter(range(len(jobs)))

    def work() -> None:
        try:
            for number in numbers:
                if failures:
                    return
                results[number] = function(jobs[number])
        except BaseException as error:
            failures.append(error)

    helpers = []
    for _ in range(min(threads, len(jobs)) - 1):
        helper = threading.Thread(target=work, name="reshard-io")
        try:
            helper.start()
        except RuntimeError:  # the interpreter is exiting; this thread does the work alone
            break
        helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
    return results
