"""The second round of a save, in which ranks write the copies that turned out to differ.

The first round writes each chunk once and has the other holders sum theirs. So equal copies never
come here, and here each distinct chunk is written once.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from reshard.core import tree
from reshard.core.tree import Path
from reshard.formats.codecs import pickle_writer
from reshard.formats.dcp import contents, holdings, plan
from reshard.formats.dcp.contents import CHANGED, COPY, ROW, SUM, UNCHANGED, Contents, Node
from reshard.formats.dcp.data_files import Receipt
from reshard.formats.dcp.holdings import Holdings
from reshard.formats.dcp.plan import SKIP, WRITE, Assignment, Division
from reshard.naming.copies import BUFFER, Role

#: A row of the checkpoint's table, and the CRC of one copy of its chunk.
_Chunk = tuple[int, int]
_ABSENT = "absent"


class CopiesRequest(NamedTuple):
    """What one rank is asked for."""

    rows: list[int]  # of its own, to write
    paths: list[Path]  # of all that differs
    #: Those that differ in shape or kind, which each rank writes as one value: in which folder.
    unlike: dict[Path, int]


class CopiesAnswer(NamedTuple):
    #: For each path: whether the rank has changed it, or is without. None if it has no use for it.
    states: list[str | None]
    #: The rank's row for each of the unlike ones that it has.
    values: dict[Path, int]


def prepared(
    request: CopiesRequest,
    root: dict,
    held: Holdings,
    work: Assignment,
    roles: Mapping[Path, Role],
    has_changed: Callable[[Path], bool],
) -> tuple[Holdings, Assignment, CopiesAnswer]:
    """What a rank is to write, and what it says beside that."""
    answer, items = CopiesAnswer([], {}), list(held.items)
    for named in request.paths:
        path, value = _followed(root, named)
        if len(path) < len(named):
            has_use = any(path[:n] in roles or named[:n] in roles for n in range(len(named) + 1))
            answer.states.append(_ABSENT if has_use else None)
            continue
        answer.states.append(CHANGED if has_changed(path) else UNCHANGED)
        if named in request.unlike:
            if holdings.is_split(value):
                raise plan.replicas_differ(
                    [tree.dotted(path)], "it is sharded, and its shape differs between ranks"
                )
            answer.values[named] = len(items)
            items.append(pickle_writer.dumps(value, tree.dotted(path)))
    rows = np.concatenate([held.rows, np.zeros((len(answer.values), 4), np.int64)])
    actions = np.full(len(items), SKIP, np.int8)
    actions[[*request.rows, *answer.values.values()]] = WRITE
    folder_of = [*work.folder_of.tolist(), *(request.unlike[path] for path in answer.values)]
    more = Assignment(actions, np.array(folder_of, np.int32), work.folders)
    return replace(held, rows=rows, items=items), more, answer


def _followed(node: tree.Node, named: Path) -> tuple[Path, tree.Node]:
    """As far as a tree has a path of the index, in which some keys are text."""
    path: Path = ()
    for step in named:
        is_key = isinstance(node, dict) and step in node
        keys = [step] if is_key else [k for k, _ in tree.children(node) if step in (k, str(k))]
        if not keys:
            break
        path, node = (*path, keys[0]), node[keys[0]]
    return path, node


class Differences:
    """Rank 0's account of which copies differ. Raises if any do that may not."""

    def __init__(self, made: Division, receipts: Sequence[Receipt]) -> None:
        self._made = made
        self._stored = np.zeros(len(made.table), SUM)
        for targets, receipt in zip(made.targets, receipts):
            self._stored[targets[receipt.written]] = receipt.crcs[receipt.written]
        differing = self._differing(receipts)
        self.nodes = sorted({*differing, *made.unlike})
        #: By node and rank, the chunks that the rank holds.
        self._held: dict[int, dict[int, list[_Chunk]]] = {node: {} for node in differing}
        #: The chunks that are not yet written, each with a rank that has it and its row there.
        self._wanted: dict[_Chunk, tuple[int, int]] = {}
        is_differing = np.isin(made.table[:, 0], differing)
        for rank, (work, targets) in enumerate(zip(made.assignments, made.targets)):
            summed = np.flatnonzero(work.actions != SKIP) if differing else np.zeros(0, np.int64)
            for own in summed[is_differing[targets[summed]]].tolist():
                row, crc = chunk = int(targets[own]), int(receipts[rank].crcs[own])
                self._held[int(made.table[row, 0])].setdefault(rank, []).append(chunk)
                if crc != self._stored[row]:
                    self._wanted.setdefault(chunk, (rank, own))

    def _differing(self, receipts: Sequence[Receipt]) -> list[int]:
        made, found = self._made, dict[int, list[int]]()
        for rank, (work, targets) in enumerate(zip(made.assignments, made.targets)):
            compared = work.actions == plan.COMPARE
            rows = targets[compared]
            unequal = rows[self._stored[rows] != receipts[rank].crcs[compared]]
            for node, _, _, writer in made.table[unequal].tolist():
                found.setdefault(node, sorted((rank, writer)))
        if strict := sorted(node for node in found if not made.roles[node]):
            low, high = found[strict[0]]
            labels = [plan.label(made.nodes, node) for node in strict]
            raise plan.replicas_differ(labels, f"first seen between ranks {low} and {high}")
        return list(found)

    def requests(self) -> list[CopiesRequest]:
        made = self._made
        paths = [contents.path_of(made.nodes, node) for node in self.nodes]
        unlike = {p: int(made.folder_of[n]) for n, p in zip(self.nodes, paths) if n in made.unlike}
        requests = [CopiesRequest([], paths, unlike) for _ in made.assignments]
        for rank, own in self._wanted.values():
            requests[rank].rows.append(own)
        return requests

    def added(
        self,
        index: Contents,
        written: Sequence[Mapping[int, tuple]],
        answers: Sequence[CopiesAnswer],
    ) -> Contents:
        """The index with a node for each copy. `written` has each rank's new items, by its rows."""
        table, nodes, more = index.table.copy(), list(index.nodes), list[tuple]()

        def item(chunk: _Chunk) -> tuple:
            row = index.table[chunk[0]].item()
            rank, own = self._wanted.get(chunk, (None, 0))
            return row if rank is None else (*row[:2], *written[rank][own][2:])

        ties: dict[tuple[int, int], list[int]] = {}
        for number, node in enumerate(nodes):
            ties.setdefault((node.start, node.stop), []).append(number)
        for at, number in enumerate(self.nodes):
            node, states = nodes[number], [answer.states[at] for answer in answers]
            held: dict[int, tuple]
            if number in self._made.unlike:
                path, form, names = contents.path_of(nodes, number), "value", [number]
                theirs = ((rank, one.values.get(path)) for rank, one in enumerate(answers))
                held = {r: (written[r][row],) for r, row in theirs if row is not None}
            else:
                form, names, chunks = node.kind, ties[node.start, node.stop], self._held[number]
                held = {rank: tuple(map(item, sorted(chunks[rank]))) for rank in chunks}
                # The node's own rows are what stock DCP reads, and so are the lowest holder's.
                for chunk in (one for rank in reversed(chunks) for one in chunks[rank]):
                    table[chunk[0]] = item(chunk)
            spans: dict[tuple, tuple[int, int]] = {}
            for (rows, state), ranks in self._alike(number, held, states).items():
                if rows not in spans:
                    start = len(table) + len(more)
                    spans[rows] = start, start + len(rows)
                    more += rows
                nodes += [Node(one, state, COPY, form, tuple(ranks), *spans[rows]) for one in names]
        return replace(index, nodes=nodes, table=np.concatenate([table, np.array(more, ROW)]))

    def _alike(
        self, number: int, held: Mapping[int, tuple], states: Sequence[str | None]
    ) -> dict[tuple[tuple, str], list[int]]:
        """The ranks that have each copy. One that could have had a copy gets the lowest rank's."""
        is_buffer = self._made.unlike.get(number, self._made.roles[number]) == BUFFER
        found: dict[tuple[tuple, str], list[int]] = {}
        for rank, state in enumerate(states):
            if state is not None:
                rows = held[min(held)] if state == _ABSENT else held.get(rank, ())
                said = BUFFER if is_buffer else UNCHANGED if state == _ABSENT else state
                found.setdefault((rows, said), []).append(rank)
        return found
