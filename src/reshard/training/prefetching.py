"""`Stream`: lazy tensors handed out in turn, while a thread of each rank fetches the next.

The threads go in step, on connections of their own. Between batches they vote, again and again,
so none is ever stuck behind another rank's consumer, and all soon learn of one that has left.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import torch

from reshard.core import device_copies, lazy, packing, torch_bridge
from reshard.core.errors import ReshardError, listing
from reshard.core.lazy import LazyTensor
from reshard.core.team import Team, attempt
from reshard.storage.tally import Tally
from reshard.training.layouts.local import whole
from reshard.training.live.watching import Watch
from reshard.training.transport import devices, exchange, transfer
from reshard.training.transport.teams import Group, team_for
from reshard.training.transport.transfer import Want

# Smaller tensors are fetched together, up to this size.
_BATCH_BYTES = 32 << 20
# How long a thread waits for its consumer before it votes, and so how long leaving can take.
_VOTE_SECONDS = 0.2

Pair = tuple[str, torch.Tensor]


class TensorInfo(NamedTuple):
    name: str
    shape: torch.Size
    dtype: torch.dtype


class Fetchers(NamedTuple):
    team: Team
    line: int


_busy_lines: set[int] = set()


def spare_team(team: Team, group: Group, collective: bool) -> Fetchers:
    """Collective. Connections that no rank's open streams are using."""
    busy = set().union(*team.share(_busy_lines.copy))
    line = min(set(range(len(busy) + 1)) - busy)
    return Fetchers(team_for(group, collective, f"stream {line}"), line)


class Stream:
    """What `stream` returns: an iterator of `(name, tensor)` pairs, and a context manager.

    Each tensor is new, and yours to keep or change.

    Attributes:
        metadata: A `(name, shape, dtype)` named tuple for each tensor, in the order in which they
            come.
    """

    metadata: list[TensorInfo]

    def __init__(
        self,
        tensors: Mapping[str, LazyTensor],
        offered: Sequence[LazyTensor],
        watch: Watch,
        fetchers: Fetchers,
        device: torch.device | None,
    ) -> None:
        """A rank without a `device` only serves the others."""
        self.metadata = [
            TensorInfo(name, torch.Size(one.shape), torch_bridge.torch_dtype(one.dtype))
            for name, one in tensors.items()
        ]
        self._fetcher = _Fetcher(fetchers, device, len(tensors))
        self._fetcher.start(tensors, offered, watch)
        self._batch: deque[Pair] = deque()
        #: Why no more will come. A stream that has failed never passes for a whole one.
        self._end: BaseException | None = None
        self._leave = weakref.finalize(self, self._fetcher.leave)

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Pair:
        while not self._batch:
            found = self._end or self._fetcher.results.get()
            if isinstance(found, BaseException):
                self._end = found
                raise found
            self._batch = found
        self._fetcher.note_taken()
        return self._batch.popleft()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            if error is None and self._end is None and self._fetcher.has_all:
                next(self, None)  # the others may still need this rank
        finally:
            self._leave()
            self._batch.clear()
            self._end = self._end or ReshardError(
                "The stream's with block has ended.", "Iterate the stream inside that block."
            )


class _Fetcher:
    """It has no reference to its stream, so one that is dropped ends it."""

    def __init__(self, fetchers: Fetchers, device: torch.device | None, total: int) -> None:
        (self._team, self._line), self._device, self._total = fetchers, device, total
        #: Batches, and then `StopIteration` or an error.
        self.results: SimpleQueue[deque[Pair] | BaseException] = SimpleQueue()
        self._taken, self._has_left = 0 if device else total, False
        self._news = threading.Condition()

    @property
    def has_all(self) -> bool:
        return self._taken == self._total

    def start(
        self, tensors: Mapping[str, LazyTensor], offered: Sequence[LazyTensor], watch: Watch
    ) -> None:
        take_device = device_copies.device_handover()

        def run() -> None:
            outcome: BaseException = StopIteration()
            try:
                take_device()
                self._fetch_all(tensors, offered, watch)
            except BaseException as error:
                outcome = error
            _busy_lines.discard(self._line)
            self.results.put(outcome)

        _busy_lines.add(self._line)
        # A daemon, or the interpreter would wait for it before it tells it to leave.
        self._thread = threading.Thread(target=run, name="reshard-stream", daemon=True)
        self._thread.start()

    def note_taken(self) -> None:
        with self._news:
            self._taken += 1
            self._news.notify()

    def leave(self) -> None:
        """Once this returns, the source is no longer read."""
        with self._news:
            self._has_left = True
            self._news.notify()
        if self._thread is not threading.current_thread():  # the collector may run there
            self._thread.join()
            self.results = SimpleQueue()

    def _fetch_all(
        self, tensors: Mapping[str, LazyTensor], offered: Sequence[LazyTensor], watch: Watch
    ) -> None:
        tally, due, fetched = Tally(), 0, 0
        for batch in packing.batches(tensors.items(), lambda pair: pair[1].nbytes, _BATCH_BYTES):
            self._await_consumers(due)
            pairs = self._fetch(batch, offered, tally)
            attempt(self._team, partial(watch.require_unchanged, [one for _, one in batch]))
            self.results.put(pairs)
            due, fetched = fetched + 1, fetched + len(batch)
        tally.settle(self._team)
        self._await_consumers(self._total)

    def _fetch(
        self, batch: list[tuple[str, LazyTensor]], offered: Sequence[LazyTensor], tally: Tally
    ) -> deque[Pair]:
        pairs: deque[Pair] = deque()

        def reads() -> Iterator[exchange.Batch]:
            wants = []
            for name, one in batch if self._device else ():
                dtype = torch_bridge.torch_dtype(one.dtype)
                tensor = torch.empty(one.shape, dtype=dtype, device=self._device)
                devices.prefer_large_pages(tensor)
                parts = whole(tensor, name).parts
                wants += [Want(part, lazy.cover(one, part.box), name) for part in parts]
                pairs.append((name, tensor))
            yield from transfer.batches(wants)

        exchange.run(self._team, reads(), offered, None, tally)
        return pairs

    def _await_consumers(self, due: int) -> None:
        """Until every rank's has taken this many tensors."""

        def vote() -> tuple[bool, bool]:
            with self._news:
                self._news.wait_for(lambda: self._taken >= due or self._has_left, _VOTE_SECONDS)
                is_through = self._taken == due == self._total
                return self._taken >= due, self._has_left and not is_through

        def count(votes: list[tuple[bool, bool]]) -> list[bool]:
            if left := [rank for rank, (_, has_left) in enumerate(votes) if has_left]:
                raise ReshardError(
                    f"The stream was left before its end, on rank {listing(left)}.",
                    "The loop over it raised or stopped there. Let every rank take all the "
                    "tensors, or pass rank0_only=True.",
                )
            return [all(is_ready for is_ready, _ in votes)] * len(votes)

        while not self._team.decide(vote, count):
            pass
