"""Saving a tree as DCP, collectively: describe, plan, write, check, commit."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from reshard.core.errors import ReshardError, UnsupportedError
from reshard.core.progress import Meter, Progress, phase
from reshard.core.team import LostContact, Team
from reshard.core.tree import Path
from reshard.core.version import VERSION
from reshard.formats.codecs import plain_records
from reshard.formats.dcp import commit, contents, data_files, holdings, plan, stock_metadata
from reshard.formats.dcp.contents import ROW, SUM, Contents
from reshard.formats.dcp.data_files import Receipt
from reshard.formats.dcp.holdings import Holdings, Schema
from reshard.formats.dcp.plan import Assignment, Division, Rules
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
    #: The lenient paths whose replicas differed.
    differing: list[Path]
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
    replicas: Literal["equal", "first"] = "equal",
    lenient: Collection[Path] = (),
    spread: bool = False,
    plain: bool = False,
    progress: Progress | None = None,
    memory: int | None = None,
    begin: Begin | None = None,
    world_size: int | None = None,
) -> Written:
    """Save the union of the ranks' trees, whose tensors have only the pieces that each holds.

    Replicas must be equal, except under `lenient` paths or with `replicas="first"`, where the
    lowest holder's is written. With `spread`, every rank passes the same whole tree. With `plain`,
    what `weights_only=True` would refuse is written as plain records. `memory` bounds the
    tensor data that is held at once. Rank 0 calls `begin`, if a run has its own way to.
    `world_size` is recorded in the place of the team's.
    """
    rules = Rules(bare, replicas == "first", spread)
    leader = Leader(begin or (lambda: commit.Attempt(place).begin()), rules, world_size)
    worker = Worker(place, team.rank, memory)
    with phase(f"write {place}", progress) as meter, leader.giving_up(team):
        start = team.decide(lambda: worker.describe(tree, lenient, spread, plain), leader.begin)
        work = start.work or team.decide(lambda: worker.offer(start.send_schema), leader.plan)
        try:
            findings = team.decide(lambda: worker.write(work, start, meter), leader.check)
            worker.tally.settle(team)
        except BaseException:
            # Safe, because the commit waits for this rank to take the next step.
            commit.abandon(place, worker.files)
            raise
        team.decide(lambda: None, leader.commit)
    return Written(*findings, worker.nbytes, worker.replaced)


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
        self, tree: object, lenient: Collection[Path], spread: bool, plain: bool
    ) -> tuple[bytes, bytes]:
        if not isinstance(tree, dict):
            raise UnsupportedError(
                f"a DCP checkpoint holds a dict, not a {type(tree).__name__}.",
                "Put the value in one, under a name.",
                self._place,
            )
        self._held = holdings.describe(tree, lenient, spread, plain)
        self.replaced = self._held.replaced
        return self._held.digests()

    def offer(self, send_schema: bool) -> tuple[Schema | None, np.ndarray]:
        return self._held.schema if send_schema else None, self._held.rows

    def write(self, work: Assignment, start: _Start, meter: Meter) -> tuple[Receipt, list]:
        threads = thread_count(self._place.remote)
        batches = data_files.batches_for(self._held, work, self._rank, start.token, threads)
        self.files = [batch.file for batch in batches if batch.file]
        place = self._place.granting(start.access)
        receipt = data_files.write(place, self._held, batches, meter, self.tally, self._memory)
        self.nbytes = sum(size for _, size in receipt.files)
        # As text, because a key may be an object that only this rank can unpickle.
        opaque = [(tuple(map(_portable, path)), name) for path, name in self._held.opaque]
        return receipt, opaque


def _portable(key: object) -> Any:
    return key if type(key) in (str, int) else str(key)


class Leader:
    """What rank 0 does between those steps. Each method returns an answer for every rank."""

    _attempt: commit.Attempt | None = None
    _digests: tuple[tuple[bytes, bytes], ...]
    _plan: Division | None
    _metadata: bytes
    _files: dict[str, int]

    def __init__(self, begin: Begin, rules: Rules, world_size: int | None = None) -> None:
        self._begin, self._rules, self._world_size = begin, rules, world_size

    @contextmanager
    def giving_up(self, team: Team) -> Iterator[None]:
        """While other ranks may still be writing, the claim stays, to show whose the files are."""
        try:
            yield
        except BaseException as error:
            is_agreed = isinstance(error, ReshardError) and not isinstance(error, LostContact)
            if self._attempt and (is_agreed or team.size == 1):
                self._attempt.give_up()
            raise

    def begin(self, digests: list[tuple[bytes, bytes]]) -> list[_Start]:
        self._attempt, self._digests = self._begin(), tuple(digests)
        known = self._plan = _plans.get((self._digests, self._rules))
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
        made = self._plan = plan.make(schemas, [rows for _, rows in offers], self._rules)
        _plans[self._digests, self._rules] = made
        for old in list(_plans)[:-_KEPT_PLANS]:
            _plans.pop(old, None)
        return made.assignments

    def check(self, results: list[tuple[Receipt, list]]) -> list[tuple[list, list]]:
        assert self._plan and self._attempt
        receipts = [receipt for receipt, _ in results]
        differing = compare_replicas(self._plan, receipts)
        index = replace(gather(self._plan, receipts), world_size=self._world_size or len(results))
        self._metadata, self._files = encode(index), dict(index.files)
        if len(results) > 1:  # now, while each rank can still remove what only it can see
            self._attempt.confirm(self._files)
        opaque = list(dict.fromkeys(found for _, more in results for found in more))
        return [(differing, opaque)] * len(results)

    def commit(self, ready: list[None]) -> list[None]:
        assert self._attempt
        self._attempt.commit(self._metadata, self._files)
        return ready


def compare_replicas(made: Division, receipts: Sequence[Receipt]) -> list[Path]:
    """The lenient paths whose replicas differ. Raises if any others do."""
    stored = np.zeros(len(made.table), SUM)
    for targets, receipt in zip(made.targets, receipts):
        stored[targets[receipt.written]] = receipt.crcs[receipt.written]
    differing: dict[int, tuple[int, int]] = {}
    for rank, (work, targets, receipt) in enumerate(zip(made.assignments, made.targets, receipts)):
        compared = work.actions == plan.COMPARE
        rows = targets[compared]
        for node, _, _, writer in made.table[rows[stored[rows] != receipt.crcs[compared]]].tolist():
            differing.setdefault(node, (min(rank, writer), max(rank, writer)))
    if strict := sorted(node for node in differing if not made.lenient[node]):
        low, high = differing[strict[0]]
        labels = [plan.label(made.nodes, node) for node in strict]
        raise plan.replicas_differ(labels, f"first seen between ranks {low} and {high}")
    return [contents.path_of(made.nodes, node) for node in sorted({*differing, *made.unlike})]


def gather(made: Division, receipts: Sequence[Receipt]) -> Contents:
    """The index of what the ranks wrote."""
    table = np.zeros(len(made.table), ROW)
    files: list[tuple[str, int]] = []
    sums = 0
    for targets, receipt in zip(made.targets, receipts):
        rows = receipt.rows.copy()
        rows["file"] += len(files)
        rows["sums"] += sums
        table[targets[receipt.written]] = rows
        files += receipt.files
        sums += len(receipt.sums)
    table["first"], table["last"] = made.table[:, 1], made.table[:, 2]
    running = np.concatenate([receipt.sums for receipt in receipts])
    return Contents(made.nodes, files, table, running, len(receipts), f"reshard {VERSION}")


def encode(index: Contents) -> bytes:
    """All of `.metadata`."""
    return contents.encode(index, stock_metadata.opcodes(index))
