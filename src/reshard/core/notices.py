"""Warnings. Each points at the line of the user's call, and comes from the first rank alone."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

_is_quiet = ContextVar("is_quiet", default=False)


@contextmanager
def on_rank(rank: int) -> Iterator[None]:
    """Around a collective call, in which every rank finds the same to warn of."""
    token = _is_quiet.set(rank > 0)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def warn(text: str, rank: int = 0) -> None:
    if rank or _is_quiet.get():
        return
    frame: FrameType | None = sys._getframe()
    level = caller = 1
    while frame:  # to the outermost frame of ours, since functools and others lie between them
        level += 1
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("reshard", "contextlib"):  # which also lies around a decorated verb
            caller = level
        elif package not in sys.stdlib_module_names:
            break
        frame = frame.f_back
    warnings.warn(text, stacklevel=caller)
