"""Talking to whoever runs the command: output, the progress bar, and signals."""

from __future__ import annotations

import json
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from reshard.core.errors import ReshardError, StorageError, printable
from reshard.core.progress import Progress

FINE, FOUND, FAILED = range(3)
#: Raised whenever a key of the `--json` output changes its meaning or goes away.
SCHEMA = 1

_stopped: list[int] = []


class Stopped(BaseException):
    """A signal asked the command to end. Unwinding removes whatever is half written."""

    def __init__(self, number: int) -> None:
        self.number = number


def stop_on(*numbers: int) -> None:
    def handle(number: int, frame: object) -> None:
        _stopped.append(number)
        signal.signal(number, signal.SIG_DFL)  # a second one does not wait for the cleaning up
        raise Stopped(number)

    for number in numbers:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, handle)


def say(lines: Iterable[str]) -> None:
    """Write lines whose control characters, which can only be from a file, are shown as text."""
    try:
        sys.stdout.writelines(f"{printable(line.rstrip())}\n" for line in lines)
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # `| head` has seen enough
            raise StorageError(f"Cannot write the output: {error.strerror}.") from error


def say_json(facts: dict[str, Any]) -> None:
    say(json.dumps({"schema": SCHEMA} | facts, indent=2, allow_nan=False).split("\n"))


def complain(error: ReshardError) -> None:
    print(f"reshard: {error}", file=sys.stderr)


def report(
    as_json: bool, facts: dict[str, Any], lines: Iterable[str], status: int = FINE
) -> NoReturn:
    if as_json:
        say_json(facts)
    else:
        say(lines)
    raise SystemExit(status)


@contextmanager
def progress(verb: str, shown: bool = True) -> Iterator[Progress]:
    """A `progress=` callback. Through it, every working thread learns of a signal."""

    def check(done: int, total: int) -> None:
        if _stopped:
            raise Stopped(_stopped[0])

    if not (shown and sys.stderr.isatty()):
        yield check
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn(verb),
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(verb, total=None)

        def advance(done: int, total: int) -> None:
            check(done, total)
            bar.update(task, completed=done, total=total)

        yield advance
