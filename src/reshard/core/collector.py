"""Keeping Python's cycle collector out of the steps that only build."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

#: An item for each pause that found the collector running.
_pauses: list[None] = []


@contextmanager
def collector_paused() -> Iterator[None]:
    """While millions of objects are made and none is dropped, collections only cost time.

    As a decorator it lasts until the function's variables are gone, so those are never scanned.
    """
    if not gc.isenabled():
        yield
        return
    _pauses.append(None)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _pauses.pop()


def end_pause() -> None:
    """Before data goes through a network client, which leaves its buffers in cycles."""
    if _pauses:
        gc.enable()
