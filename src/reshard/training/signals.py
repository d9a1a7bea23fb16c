"""The signals that tell a run to save and stop, in its own process and in its loaders' workers."""

from __future__ import annotations

import ctypes
import multiprocessing
import multiprocessing.util
import os
import signal
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from reshard.core.errors import UnsupportedError

_caught: list[int] = []


class Catcher:
    """Notes that one of the signals has come, and does nothing else about it."""

    def __init__(self, signals: Iterable[int] | int | None) -> None:
        self.signals = [signals] if isinstance(signals, int) else list(signals or ())
        self.has_come = False
        self._before: dict[int, Any] = {}

    def install(self) -> None:
        for number in self.signals:
            if number not in self._before:
                try:
                    self._before[number] = signal.signal(number, self._note)
                except (OSError, TypeError, ValueError) as error:
                    self.restore()
                    raise UnsupportedError(
                        f"on_signals cannot catch {number!r}: {error}.",
                        "Give signals such as signal.SIGTERM, and do so on the main thread.",
                    ) from None
                _caught.append(number)

    def _note(self, *_: object) -> None:
        self.has_come = True

    def restore(self) -> None:
        while self._before:
            number, handler = self._before.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
            _caught.remove(number)


class Shield:
    """A loader's `worker_init_fn`. Launchers signal the workers too, which must outlive the save.

    They cannot ignore SIGTERM for good: it is how their parent ends them when it exits.
    """

    def __init__(self, then: Callable[[int], None] | None) -> None:
        self._then, self._signals, self._is_ending = then, _caught, _ending(os.getpid())

    def __call__(self, worker: int) -> None:
        for number in self._signals:
            signal.signal(number, self._end_if_asked)
        if self._then:
            self._then(worker)

    def _end_if_asked(self, *_: object) -> None:
        if self._is_ending.value:
            os._exit(0)


@cache
def _ending(process: int) -> Any:
    """A shared flag, which is set just before multiprocessing ends this process's children."""
    flag = multiprocessing.RawValue(ctypes.c_bool)
    multiprocessing.util.Finalize(None, setattr, (flag, "value", True), exitpriority=100)
    return flag
