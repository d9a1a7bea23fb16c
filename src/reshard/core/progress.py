"""Telling the program how a long call is going: a callback for bytes, and a log line per phase."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from reshard.core.errors import printable

log = logging.getLogger("reshard")

#: A `progress=` argument: called with the bytes done so far and the bytes in all.
Progress = Callable[[int, int], None]


class Meter:
    """Counts the bytes of one phase. `tick` may be called from any thread."""

    def __init__(self, progress: Progress | None = None) -> None:
        self._progress, self._lock = progress, threading.Lock()
        self.done = self.total = 0

    def expect(self, nbytes: int) -> None:
        self.total += nbytes
        self.tick(0)

    def tick(self, nbytes: int) -> None:
        with self._lock:
            self.done += nbytes
            if self._progress:
                self._progress(self.done, max(self.total, self.done))


@contextmanager
def phase(what: str, progress: Progress | None = None) -> Iterator[Meter]:
    """Log, at INFO, the bytes and seconds of the block, unless it raises."""
    meter, started = Meter(progress), time.perf_counter()
    yield meter
    seconds = time.perf_counter() - started
    facts = {"nbytes": meter.done, "seconds": seconds}
    log.info("%s: %s bytes in %.3f s", printable(what), f"{meter.done:,}", seconds, extra=facts)
