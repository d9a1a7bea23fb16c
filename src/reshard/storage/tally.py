"""Checking a record's one CRC-32 when a call reads it in parts: on threads, on ranks, with gaps.

Each part is summed as it is read. If the parts make up most of the record, one rank reads what
lies between them and combines the sums. So a record is not read again for its checksum's sake.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from itertools import pairwise

from zlib_ng.zlib_ng import crc32_combine

from reshard.core.team import Alone, Team
from reshard.storage.places import Buffer, Source
from reshard.storage.records import Record, crc_of
from reshard.storage.threads import run_all, thread_count

WHOLE_FILE = "the file"
#: Bytes [start, stop) of a record, and their CRC-32.
Span = tuple[int, int, int]
#: A record as every rank knows it: its source's address, its start, its length and its CRC-32.
_Key = tuple[Hashable, int, int, int | None]
_Spans = dict[_Key, Collection[Span]]


class Tally:
    """The parts of records that one call has read on this rank."""

    def __init__(self) -> None:
        self._records: dict[_Key, tuple[Record, str, list[Span]]] = {}

    def add(self, record: Record, span: Span, label: str) -> None:
        """May be called from any thread."""
        key = record.source.address, record.start, record.length, record.crc
        self._records.setdefault(key, (record, label, []))[2].append(span)

    def add_to_file(self, source: Source, start: int, data: Buffer) -> None:
        """For bytes whose only checksum is that of their whole file."""
        self.add(Record.whole(source), (start, start + len(data), crc_of([data])), WHOLE_FILE)

    def settle(self, team: Team | None = None) -> None:
        """Collective. Raise on every rank if a record that they read most of fails its checksum."""
        if team is None and not self._records:
            return
        team = team or Alone()
        if (mine := team.decide(self._unproved, _share_out)) is not None:
            team.share(lambda: self._check(mine))

    def _unproved(self) -> _Spans:
        chains = ((key, _chained(spans)) for key, (_, _, spans) in self._records.items())
        return {key: spans for key, spans in chains if (0, *key[2:]) not in spans}

    def _check(self, mine: _Spans) -> None:
        def fill(gap: tuple[_Key, int, int]) -> None:
            key, start, stop = gap
            record, label, _ = self._records[key]
            found[key].append((start, stop, crc_of(record.parts(label, start, stop))))

        found = {key: list(spans) for key, spans in mine.items()}
        gaps = [(key, *gap) for key, spans in mine.items() for gap in _gaps(spans, key[2])]
        remote = any(self._records[key][0].source.remote for key in mine)
        run_all(fill, gaps, thread_count(remote))
        for key, spans in found.items():
            record, label, _ = self._records[key]
            if _total(spans) != record.crc:
                raise record.mismatch(label)


def _share_out(by_rank: list[_Spans]) -> list[_Spans] | list[None]:
    """All the spans of each record that was mostly read, for one of its readers to check."""
    readers: dict[_Key, list[int]] = {}
    for rank, records in enumerate(by_rank):
        for key in records:
            readers.setdefault(key, []).append(rank)
    shares: list[_Spans] = [{} for _ in by_rank]
    for turn, (key, ranks) in enumerate(readers.items()):
        spans = {span for rank in ranks for span in by_rank[rank][key]}
        if 2 * _covered(spans) > key[2]:
            shares[ranks[turn % len(ranks)]][key] = spans
    return shares if any(shares) else [None] * len(shares)


def _chained(spans: Iterable[Span]) -> list[Span]:
    """With each span joined to one that ends where it starts."""
    by_stop: dict[int, list[Span]] = {}
    for start, stop, crc in sorted(spans):
        if by_stop.get(start):
            first, _, before = by_stop[start].pop()
            start, crc = first, crc32_combine(before, crc, stop - start)
        by_stop.setdefault(stop, []).append((start, stop, crc))
    return [span for ending in by_stop.values() for span in ending]


def _covered(spans: Iterable[Span]) -> int:
    nbytes = end = 0
    for start, stop, _ in sorted(spans):
        nbytes, end = nbytes + max(stop - max(start, end), 0), max(stop, end)
    return nbytes


def _gaps(spans: Collection[Span], length: int) -> list[tuple[int, int]]:
    """What else to sum, for every span to lie on an unbroken path through the record.

    In 100 bytes, the spans 0-90 and 5-95 need 0-5, 90-95 and 95-100.
    """
    starts, stops = {length, *(span[0] for span in spans)}, {0, *(span[1] for span in spans)}
    return [(a, b) for a, b in pairwise(sorted(starts | stops)) if not (a in starts and b in stops)]


def _total(spans: Iterable[Span]) -> int | None:
    """The record's CRC-32, or None if two paths disagree, as they do where ranks' copies differ."""
    up_to = {0: 0}
    for start, stop, crc in sorted(spans):
        total = crc32_combine(up_to[start], crc, stop - start)
        if up_to.setdefault(stop, total) != total:
            return None
    return up_to[max(up_to)]
