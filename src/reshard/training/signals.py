"""The signals that tell a run to save and stop, in its own process and in its loaders' workers."""

from __future__ import annotations

import ctypes
import multiprocessing
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling

from reshard.core.errors import UnsupportedError

_catchers: list[Catcher] = []
#: Each signal that is being caught, with the handler that it had before.
_caught: dict[int, Any] = {}


class Catcher:
    """Notes that one of the signals has come, and does nothing else about it."""

    def __init__(self, signals: Iterable[int] | int | None) -> None:
        self.signals = [signals] if isinstance(signals, int) else list(signals or ())
        self.has_come = False

    def install(self) -> None:
        if not self.signals or self in _catchers:
            return
        _catchers.append(self)
        _ending(os.getpid())
        for number in self.signals:
            try:
                before = signal.signal(number, _note)
            except (OSError, TypeError, ValueError) as error:
                self.restore()
                raise UnsupportedError(
                    f"on_signals cannot catch {number!r}: {error}.",
                    "Give signals such as signal.SIGTERM, and do so on the main thread.",
                ) from None
            _caught.setdefault(number, signal.SIG_DFL if before is None else before)

    def restore(self) -> None:
        if self in _catchers:
            _catchers.remove(self)
            for number in [one for one in _caught if one in self.signals]:
                if not any(number in other.signals for other in _catchers):
                    signal.signal(number, _caught.pop(number))


def _note(number: int, _: object) -> None:
    for catcher in _catchers:
        catcher.has_come |= number in catcher.signals


class Shield:
    """A loader's `worker_init_fn`. Launchers signal the workers too, which must outlive the save.

    They cannot ignore SIGTERM for good: it is how their parent ends them when it exits.
    """

    def __init__(self, then: Callable[[int], None] | None, parent: int | None = None) -> None:
        self._then, self._signals = then, _caught.keys()
        self._is_ending = _ending(parent or os.getpid())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_signals": list(self._signals)}

    def __call__(self, worker: int) -> None:
        for number in self._signals:
            signal.signal(number, self._end_if_asked)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self._signals)
        if self._then:
            self._then(worker)

    def _end_if_asked(self, *_: object) -> None:
        if self._is_ending.value:
            os._exit(0)


@contextmanager
def held_back(loader: DataLoader[Any]) -> Iterator[None]:
    """Workers that start here get no signal before their `Shield`. To spawn one takes seconds."""
    context = loader.multiprocessing_context or multiprocessing
    method = context.get_start_method() if _caught and loader.num_workers else None
    if method == "spawn":
        multiprocessing.resource_tracker.ensure_running()  # starting it unblocks SIGTERM
    # A fork server would hand the mask to each of its children, workers or not.
    is_shielded = method in ("fork", "spawn") and isinstance(loader.worker_init_fn, Shield)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _caught if is_shielded else ())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@cache
def _ending(process: int) -> Any:
    """A shared flag, which is set just before multiprocessing ends this process's children."""
    flag = multiprocessing.RawValue(ctypes.c_bool)
    multiprocessing.util.Finalize(None, setattr, (flag, "value", True), exitpriority=100)
    return flag


def _after_fork() -> None:
    """A child has no run to save, and a `Pool` ends its workers by SIGTERM and waits for them.

    One that turns out to be a worker, of whichever loader, is shielded when it sets its handlers.
    """
    if not _catchers:
        return
    shield = Shield(None, os.getppid())
    torchs = signal_handling._set_worker_signal_handlers

    def set_handlers() -> None:
        torchs()
        shield(0)

    signal_handling._set_worker_signal_handlers = set_handlers
    for number, handler in _caught.items():
        signal.signal(number, handler)
    _catchers.clear()


os.register_at_fork(after_in_child=_after_fork)
