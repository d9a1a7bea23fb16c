"""Saving a tree as DCP, collectively: describe, plan, write, check, commit."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from reshard.core.errors import UnsupportedError
from reshard.core.progress import Meter, Progress, phase
from reshard.core.team import Team, is_agreed
from reshard.core.tree import Path
from reshard.core.version import VERSION
from reshard.formats.codecs import plain_records
from reshard.formats.dcp import (
    commit,
    contents,
    data_files,
    holdings,
    plan,
    rank_copies,
    stock_metadata,
)
from reshard.formats.dcp.contents import ROW, Contents
from reshard.formats.dcp.data_files import Receipt
from reshard.formats.dcp.holdings import Holdings, Schema
from reshard.formats.dcp.plan import Assignment, Division, SaveOptions
from reshard.formats.dcp.rank_copies import CopiesAnswer, CopiesRequest, Differences
from reshard.naming.copies import Replicas, Role
from reshard.storage.access import Access
from reshard.storage.places import Place
from reshard.storage.tally import Tally
from reshard.storage.threads import thread_count

# A job saves a few different states over and over. Their plans are kept, newest last.
_KEPT_PLANS = 4
_plans: dict[Hashable, Division] = {}

Begin = Callable[[], commit.Attempt]


@dataclass(frozen=True)
class Written:
    #: The path and class name of each object that will read back as an `Opaque`.
    opaque: list[tuple[Path, str]]
    #: What this rank wrote.
    nbytes: int
    #: With `plain`: the path and class name of each object that became a plain record.
    replaced: list[tuple[Path, str]]


def write(
    place: Place,
    tree: dict,
    team: Team,
    *,
    bare: bool = False,
    replicas: Replicas = "equal",
    roles: Mapping[Path, Role] | None = None,
    has_changed: Callable[[Path], bool] = lambda _: True,
    spread: bool = False,
    plain: bool = False,
    progress: Progress | None = None,
    memory: int | None = None,
    begin: Begin | None = None,
    facts: Mapping[str, Any] | None = None,
) -> Written:
    """Save the union of the ranks' trees, whose tensors have only the pieces that each holds.

    Replicas must be equal, except under the paths of `roles` or with `replicas="first"`.
    `has_changed` is asked about those that differ. With `spread`, every rank passes the same whole
    tree. With `plain`, what `weights_only=True` would refuse is written as plain records. `memory`
    bounds the tensor data that is held at once. Rank 0 calls `begin`, if a run has its own way to.
    Its `facts` are set in the index: a run's `mark`, or a `world_size` that is not the team's.
    """
    options = SaveOptions(bare, replicas == "first", spread)
    leader = Leader(begin or (lambda: commit.Attempt(place).begin()), options, facts)
    worker = Worker(place, team.rank, memory)
    with phase(f"write {place}", progress) as meter, leader.giving_up(team):
        start = team.decide(lambda: worker.describe(tree, roles or {}, spread, plain), leader.begin)
        work = start.work or team.decide(lambda: worker.offer(start.send_schema), leader.plan)
        try:
            opaque, request = team.decide(lambda: worker.write(work, start, meter), leader.check)
            if request:
                again = partial(worker.write_copies, request, has_changed, work, start, meter)
                team.decide(again, leader.add_copies)
            worker.tally.settle(team)
        except BaseException:
            # Safe, because the commit waits for this rank to take the next step.
            commit.abandon(place, worker.files)
            raise
        team.decide(lambda: None, leader.commit)
    return Written(opaque, worker.nbytes, worker.replaced)


class _Start(NamedTuple):
    token: str
    work: Assignment | None  # known already if this layout has been saved before
    send_schema: bool
    access: Access | None


class Worker:
    """The steps that every rank takes."""

    _held: Holdings

    def __init__(self, place: Place, rank: int, memory: int | None = None) -> None:
        self._place, self._rank, self._memory = place, rank, memory
        self.files: list[str] = []
        self.replaced: plain_records.Replaced = []
        self.nbytes, self.tally = 0, Tally()

    def describe(
        self, tree: object, roles: Mapping[Path, Role], spread: bool, plain: bool
    ) -> tuple[bytes, bytes]:
        if not isinstance(tree, dict):
            raise UnsupportedError(
                f"a DCP checkpoint holds a dict, not a {type(tree).__name__}.",
                "Put the value in one, under a name.",
                self._place,
            )
        self._tree, self._roles = tree, roles
        self._held = holdings.describe(tree, roles, spread, plain)
        self.replaced = self._held.replaced
        return self._held.digests()

    def offer(self, send_schema: bool) -> tuple[Schema | None, np.ndarray]:
        return self._held.schema if send_schema else None, self._held.rows

    def write(self, work: Assignment, start: _Start, meter: Meter) -> tuple[Receipt, list]:
        receipt = self._write(self._held, work, start, meter)
        # As text, because a key may be an object that only this rank can unpickle.
        opaque = [(tuple(map(_portable, path)), name) for path, name in self._held.opaque]
        return receipt, opaque

    def write_copies(
        self,
        request: CopiesRequest,
        has_changed: Callable[[Path], bool],
        work: Assignment,
        start: _Start,
        meter: Meter,
    ) -> tuple[Receipt, CopiesAnswer]:
        own = self._tree, self._held, work, self._roles, has_changed
        held, more, answer = rank_copies.prepared(request, *own)
        return self._write(held, more, start, meter), answer

    def _write(self, held: Holdings, work: Assignment, start: _Start, meter: Meter) -> Receipt:
        threads, first = thread_count(self._place.remote), len(self.files)
        batches = data_files.batches_for(held, work, self._rank, start.token, threads, first)
        self.files += [batch.file for batch in batches if batch.file]
        place = self._place.granting(start.access)
        receipt = data_files.write(place, held, batches, meter, self.tally, self._memory)
        self.nbytes += sum(size for _, size in receipt.files)
        return receipt


def _portable(key: object) -> object:
    return key if type(key) in (str, int) else str(key)


class Leader:
    """What rank 0 does between those steps. Each method returns an answer for every rank."""

    _attempt: commit.Attempt | None = None
    _digests: tuple[tuple[bytes, bytes], ...]
    _plan: Division | None
    _metadata: bytes
    _files: dict[str, int]

    def __init__(
        self, begin: Begin, options: SaveOptions, facts: Mapping[str, Any] | None = None
    ) -> None:
        self._begin, self._options, self._facts = begin, options, facts or {}

    @contextmanager
    def giving_up(self, team: Team) -> Iterator[None]:
        """While other ranks may still be writing, the claim stays, to show whose the files are."""
        try:
            yield
        except BaseException as error:
            if self._attempt and (is_agreed(error) or team.size == 1):
                self._attempt.give_up()
            raise

    def begin(self, digests: list[tuple[bytes, bytes]]) -> list[_Start]:
        self._attempt, self._digests = self._begin(), tuple(digests)
        known = self._plan = _plans.get((self._digests, self._options))
        senders: dict[bytes, int] = {}
        return [
            _Start(
                self._attempt.token,
                known.assignments[rank] if known else None,
                senders.setdefault(schema, rank) == rank,
                self._attempt.place.granted,
            )
            for rank, (schema, _) in enumerate(digests)
        ]

    def plan(self, offers: list[tuple[Schema | None, np.ndarray]]) -> list[Assignment]:
        sent = {digest: schema for (digest, _), (schema, _) in zip(self._digests, offers) if schema}
        schemas = [sent[digest] for digest, _ in self._digests]
        made = self._plan = plan.make(schemas, [rows for _, rows in offers], self._options)
        _plans[self._digests, self._options] = made
        for old in list(_plans)[:-_KEPT_PLANS]:
            _plans.pop(old, None)
        return made.assignments

    def check(self, results: list[tuple[Receipt, list]]) -> list[tuple[list, CopiesRequest | None]]:
        assert self._plan
        self._receipts = [receipt for receipt, _ in results]
        self._differences = Differences(self._plan, self._receipts)
        opaque = list(dict.fromkeys(found for _, more in results for found in more))
        if self._differences.nodes:
            return [(opaque, request) for request in self._differences.requests()]
        self._seal(gather(self._plan, self._receipts)[0])
        return [(opaque, None)] * len(results)

    def add_copies(self, results: list[tuple[Receipt, CopiesAnswer]]) -> list[None]:
        assert self._plan
        later, answers = zip(*results)
        index, rows = gather(self._plan, [*self._receipts, *later])
        placed = zip(later, rows[len(later) :])
        written = [dict(zip(one.written.tolist(), own.tolist())) for one, own in placed]
        self._seal(self._differences.added(index, written, answers))
        return [None] * len(results)

    def _seal(self, index: Contents) -> None:
        assert self._attempt
        index = replace(index, **self._facts)
        self._metadata, self._files = encode(index), dict(index.files)
        if len(self._receipts) > 1:  # now, while each rank can still remove what only it can see
            self._attempt.confirm(self._files)

    def commit(self, ready: list[None]) -> list[None]:
        assert self._attempt
        self._attempt.commit(self._metadata, self._files)
        return ready


def gather(made: Division, receipts: Sequence[Receipt]) -> tuple[Contents, list[np.ndarray]]:
    """The index of what the ranks wrote in the first round, and each receipt's rows as it has them.

    It lists the files of all receipts, of which those of a second round come last.
    """
    files: list[tuple[str, int]] = []
    sums, placed = 0, []
    for receipt in receipts:
        placed.append(rows := receipt.rows.copy())
        rows["file"] += len(files)
        rows["sums"] += sums
        files += receipt.files
        sums += len(receipt.sums)
    table = np.zeros(len(made.table), ROW)
    for targets, receipt, rows in zip(made.targets, receipts, placed):
        table[targets[receipt.written]] = rows
    table["first"], table["last"] = made.table[:, 1], made.table[:, 2]
    running, size = np.concatenate([receipt.sums for receipt in receipts]), len(made.targets)
    return Contents(made.nodes, files, table, running, size, f"reshard {VERSION}"), placed


def encode(index: Contents) -> bytes:
    """All of `.metadata`."""
    return contents.encode(index, stock_metadata.opcodes(index))
