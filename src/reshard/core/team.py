"""`Team`: the processes that carry out one call together, and the two ways in which they meet.

Every step of a collective call runs inside `share` or `decide`. Whatever one rank raises there,
all ranks raise, so that none is left waiting for another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Protocol, TypeVar

from reshard.core.errors import ReshardError

T = TypeVar("T")
S = TypeVar("S")
R = TypeVar("R")


class LostContact(ReshardError):
    """The one error that the ranks do not raise together: the others may still be at work."""


def is_agreed(error: BaseException) -> bool:
    """Whether all ranks raise this error of a collective call, so that none is still at work."""
    return isinstance(error, ReshardError) and not isinstance(error, LostContact)


class Team(Protocol):
    rank: int
    size: int

    def share(self, step: Callable[[], T]) -> list[T]:
        """Run `step` on every rank, and give each all the results, in the order of the ranks."""

    def decide(self, step: Callable[[], T], leader: Callable[[list[T]], Sequence[R]]) -> R:
        """Run `step` on every rank, then `leader` on rank 0, which has one answer for each rank."""


class Alone:
    """The team of one process."""

    rank, size = 0, 1

    def share(self, step: Callable[[], T]) -> list[T]:
        with as_reshard_error():
            return [step()]

    def decide(self, step: Callable[[], T], leader: Callable[[list[T]], Sequence[R]]) -> R:
        with as_reshard_error():
            return leader([step()])[0]


@contextmanager
def as_reshard_error() -> Iterator[None]:
    """A step runs the user's code too (`state_dict`, hooks). Its failures get the common type."""
    try:
        yield
    except ReshardError:
        raise
    except Exception as error:
        raise ReshardError(
            f"{type(error).__name__}: {error}".splitlines(),
            "This was raised while the state was being read or written; its traceback shows where.",
        ) from error


def agree(
    team: Team, step: Callable[[], T], summary: Callable[[T], S], merge: Callable[[list[S]], R]
) -> tuple[T, R]:
    """This rank's result of `step`, and what rank 0 made of the summaries of all results."""
    mine: list[T] = []

    @wraps(step)
    def run() -> S:
        mine.append(step())
        return summary(mine[0])

    merged = team.decide(run, lambda summaries: [merge(summaries)] * team.size)
    return mine[0], merged


def attempt(team: Team, step: Callable[[], T]) -> T:
    """Run `step` on every rank. If it fails on one, it fails on all."""
    return agree(team, step, lambda _: None, lambda _: None)[0]


def on_first(team: Team, work: Callable[[], T]) -> T:
    """Only the first rank does it, such as looking at a folder, so that all decide alike."""
    return team.decide(lambda: None, lambda _: [work()] * team.size)
