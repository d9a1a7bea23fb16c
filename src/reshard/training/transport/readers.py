"""Which rank reads each slab that several need. numpy does the work, so many ranks cost little."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

# How many ranks one reader serves, itself included. Where more need a slab, several read it, or
# each of a thousand replicas would be connected to all the others.
CIRCLE = 64


class Turns(NamedTuple):
    """For one rank. The arrays have an element for each of its slabs that another needs too."""

    slab: np.ndarray
    reader: np.ndarray
    #: Of the slab, among those that its reader reads.
    number: np.ndarray
    round: np.ndarray
    #: How many rounds there are, for all ranks.
    rounds: int


def needs(slabs: Iterable[tuple[object, int]]) -> np.ndarray:
    """A row for each of a rank's distinct slabs, from what names it and its bytes."""
    rows = b"".join(
        hashlib.blake2b(ascii(name).encode(), digest_size=16).digest()
        + nbytes.to_bytes(8, "little")
        for name, nbytes in slabs
    )
    return np.frombuffer(rows, "<i8").reshape(-1, 3)


def choose(by_rank: Sequence[np.ndarray], round_bytes: int) -> list[Turns]:
    """Ranks that need the same slabs each read a run of them, which makes for few requests.

    In one round, a reader starts on no further slab once it has `round_bytes`.
    """
    counts = np.array([len(rows) for rows in by_rank])
    ends = counts.cumsum()
    rows, starts = _circles(*(np.concatenate([own[:, at] for own in by_rank]) for at in (0, 1)))
    if not len(rows):
        return [Turns(rows, rows, rows, rows, 0)] * len(by_rank)
    rank, sizes = np.searchsorted(ends, rows, "right"), np.diff(starts, append=len(rows))
    nbytes = np.concatenate([own[:, 2] for own in by_rank])[rows[starts]]

    # Circles of the same ranks have the same sum. If others do too, the load is only less even.
    company = np.add.reduceat(
        np.random.default_rng(0).integers(1 << 56, size=len(ends))[rank], starts
    )
    before, total = _sums(company, rows[starts], nbytes)
    chosen = starts + (before + nbytes // 2) * sizes // total
    reader = rank[chosen]
    number = _sums(reader, rows[chosen], np.ones_like(nbytes))[0]
    round_ = _sums(reader, rows[chosen], nbytes)[0] // round_bytes

    order = np.argsort(rows)
    circle = np.repeat(np.arange(len(starts)), sizes)[order]
    columns = (rows - (ends - counts)[rank])[order], reader[circle], number[circle], round_[circle]
    cuts, rounds = np.searchsorted(rows[order], ends[:-1]), int(round_.max()) + 1
    return [Turns(*own, rounds) for own in zip(*(np.split(one, cuts) for one in columns))]  # type: ignore[call-arg]


def _circles(high: np.ndarray, low: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose digest is another's too, with equal ones together, and where each circle of
    them starts."""
    rows = np.argsort(high, kind="stable")
    is_new = np.ones(len(rows), bool)
    is_new[1:] = (np.diff(high[rows]) != 0) | (np.diff(low[rows]) != 0)
    sizes = np.diff(np.flatnonzero(is_new), append=len(rows))
    rows, sizes = rows[np.repeat(sizes > 1, sizes)], sizes[sizes > 1]
    size = np.repeat(sizes, sizes)
    at = np.arange(len(rows)) - np.repeat(sizes.cumsum() - sizes, sizes)
    circles = -(-size // CIRCLE)
    return rows, np.flatnonzero(at * circles % size < circles)


def _sums(
    group: np.ndarray, place: np.ndarray, amount: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each element: the sum over those of its group with a lower `place`, and over all."""
    order = np.lexsort((place, group))
    running = np.concatenate([[0], amount[order].cumsum()])
    first, last = (
        running[np.searchsorted(group[order], group, side)] for side in ("left", "right")
    )
    before = np.empty_like(amount)
    before[order] = running[:-1]
    return before - first, last - first
