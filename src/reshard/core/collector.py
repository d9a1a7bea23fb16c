"""Keeping Python's cycle collector out of the steps that only build."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

#: The pauses that found the collector running.
_pauses: set[object] = set()


@contextmanager
def collector_paused() -> Iterator[None]:
    """While millions of objects are made and none is dropped, collections only cost time.

    As a decorator it lasts until the function's variables are gone, so those are never scanned.
    """
    if not gc.isenabled():
        yield
        return
    _pauses.add(pause := object())
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def end_pause() -> None:
    """Before work that may leave cycles for long: a network client's, or a program's own code."""
    if _pauses:
        gc.enable()


def _end_for_good() -> None:
    """A child forked during a pause, as a loader's worker may be, never leaves the block."""
    end_pause()
    _pauses.clear()


os.register_at_fork(after_in_child=_end_for_good)
