"""The ranks of a collective call, talking over a gloo group of reshard's own.

A private group means that no message of ours can be confused with the program's, whichever
backend it trains on and whatever it does while a save runs in the background.
"""

from __future__ import annotations

import os
import pickle
import resource
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist

from reshard.core import errors
from reshard.core.errors import ReshardError, UnsupportedError, listing
from reshard.core.team import Alone, LostContact, Team, as_reshard_error
from reshard.training.transport import branches
from reshard.training.transport.branches import Bundle

T = TypeVar("T")
S = TypeVar("S")
R = TypeVar("R")

Group: TypeAlias = dist.ProcessGroup | None  # None is the default group
#: Bytes, each with the rank at the other end.
Messages = Iterable[tuple[int, np.ndarray]]

# torch's own default for gloo. The timeout of the program's group is used where it can be found,
# but that is set for a training step: a background save that all ranks have joined gets this too.
_TIMEOUT = timedelta(minutes=30)
_TO_LEADER, _FROM_LEADER, _DATA, _GREETING, _NEVER_SENT = range(5)
# What a gloo group opens beside its connections, with a few to spare.
_OTHER_DESCRIPTORS = 16

_lines: WeakKeyDictionary[Any, dict[Hashable, Line]] = WeakKeyDictionary()


def members(group: Group, collective: bool) -> Group:
    """The process group of a call, or None if this process acts alone."""
    if not collective or not (dist.is_available() and dist.is_initialized()):
        return None
    group = dist.group.WORLD if group is None else group
    return group if position_in(group)[1] > 1 else None


def team_for(group: Group, collective: bool, background: bool | str = False) -> Team:
    """The team of a call. The first use for a group is itself collective, on that group.

    Each value of `background` has connections of its own, for a thread of its own.
    """
    if (group := members(group, collective)) is None:
        return Alone()
    rank, size = position_in(group)
    known, key = _lines.setdefault(group, {}), (os.getpid(), background)
    if key not in known or known[key].broken:
        with _connecting():
            leaders: list[Any] = [(fresh_name(), spare_descriptors())]
            dist.broadcast_object_list(leaders, dist.get_global_rank(group, 0), group)
            name, spare = leaders[0]
            _require_descriptors(size, spare)
            known[key] = Line(_store(name), rank, size, _timeout(group))
    return Ranks(known[key], _timeout(group), bool(background))


def team_among(ranks: tuple[int, ...], name: str) -> Team:
    """The team of these global ranks, whose group is not known. They pass one `fresh_name`."""
    if len(ranks) == 1:
        return Alone()
    world = dist.group.WORLD
    known, key = _lines.setdefault(world, {}), (os.getpid(), ranks)
    if key not in known or known[key].broken:
        with _connecting():
            known[key] = Line(
                _store(name), ranks.index(dist.get_rank()), len(ranks), _timeout(world)
            )
    return Ranks(known[key], _timeout(world), background=False)


def fresh_name() -> str:
    """A restarted job may find the last one's addresses in the store, under any fixed name."""
    return f"reshard/{os.urandom(8).hex()}"


def _store(name: str) -> dist.Store:
    return dist.PrefixStore(name, dist.distributed_c10d._get_default_store())


def spare_descriptors() -> int | None:
    """How many more files this process may open, if there is a limit and that can be told."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError):
        return None if limit == resource.RLIM_INFINITY else limit - len(os.listdir("/dev/fd"))
    return None


def _require_descriptors(size: int, spare: int | None) -> None:
    """gloo aborts the process if it cannot accept a connection."""
    needed = min(size, branches.FAN_OUT + 1) + _OTHER_DESCRIPTORS
    if spare is not None and spare < needed:
        raise UnsupportedError(
            f"The first rank needs {needed} file descriptors to reach the "
            f"others, and may open only {spare} more.",
            "Raise the limit (ulimit -n) before the job starts.",
        )


@contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ReshardError(
            f"Rank {dist.get_rank()} cannot connect to the other ranks over gloo: {error}",
            "Every rank of the group must make this call; pass collective=False to act alone. "
            "If the hosts cannot reach each other by name, set GLOO_SOCKET_IFNAME.",
        ) from error


def position_in(group: Group) -> tuple[int, int]:
    """This process's rank in the group, and the group's size."""
    if dist.get_rank(group) < 0:
        raise UnsupportedError(
            f"Rank {dist.get_rank()} is not a member of the group that it passed.",
            "Make the call on the group's members only.",
        )
    return dist.get_rank(group), dist.get_world_size(group)


class _Failure(NamedTuple):
    error: ReshardError


class Line:
    """The connections among a group's ranks, which are kept from one call to the next.

    A rank is connected to its neighbours in the tree, and to others once they have bytes to swap.
    It puts its own address into the store, and takes out that of each rank that it connects to.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.rank, self.size, self.broken = rank, size, False
        self._peers: set[int] = set()
        self.above, self.below = branches.position(rank, size)
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        # The threads are for collectives, which this group never runs.
        options._devices, options._timeout, options._threads = [_device()], timeout, 1
        self.gloo: Any = dist.ProcessGroupGloo(store, rank, size, options)
        heads = [ranks[0] for ranks in self.below]
        self.connect(heads if self.above is None else [self.above, *heads])

    def connect(self, peers: Iterable[int]) -> None:
        """Each of `peers` names this rank in the same way.

        Connecting blocks until both ends are at it. In rising order, no ranks wait in a circle.
        """
        for peer in sorted(set(peers) - self._peers):
            greetings = [
                self.gloo.recv(_one_byte(), peer, _GREETING),
                self.gloo.send(_one_byte(), peer, _GREETING),
            ]
            self._peers.add(peer)
            for work in greetings:
                work.wait()

    def hang_up(self) -> None:
        """Fail the ranks that are waiting for this one. The next call connects anew."""
        self.broken = True
        for peer in self._peers:  # gloo has no `close`, but a timeout closes every connection
            with suppress(RuntimeError):
                self.gloo.recv(_one_byte(), peer, _NEVER_SENT).wait(timedelta(milliseconds=1))


def _device() -> object:
    """The network interface that torch would choose, set to connect each pair on first use."""
    gloo: Any = dist.ProcessGroupGloo
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    create = gloo.create_default_device
    if len(interface) > 1:
        create = partial(gloo.create_device, interface=interface)
    try:
        return create(lazy_init=True)
    except RuntimeError:  # gloo's TLS and libuv transports connect all pairs at once
        return create(lazy_init=False)


def _one_byte() -> list[torch.Tensor]:
    return [torch.from_numpy(np.zeros(1, np.uint8))]


class Ranks:
    """A `Team` of several processes, for one call."""

    def __init__(self, line: Line, timeout: timedelta, background: bool) -> None:
        self.rank, self.size = line.rank, line.size
        self._line, self._gloo = line, line.gloo
        self._timeout = timeout
        self._timeout_once_met = max(timeout, _TIMEOUT) if background else timeout

    def share(self, step: Callable[[], T]) -> list[T]:
        return self.decide(step, lambda results: [results] * self.size)

    def decide(self, step: Callable[[], T], leader: Callable[[list[T]], Sequence[R]]) -> R:
        raised: list[ReshardError] = []

        def guarded(work: Callable[[], S], instead: Callable[[_Failure], S]) -> S:
            try:
                with as_reshard_error():
                    return work()
            except ReshardError as error:
                raised.append(error)
                return instead(_Failure(errors.extended(error)))

        where = getattr(step, "__qualname__", "")  # tells ranks that are in different calls
        with self._talking():
            message = guarded(lambda: _packed((where, step())), lambda f: _packed((where, f)))
            answers = None
            if gathered := self._gather(message):
                answers = guarded(
                    lambda: lead(gathered, leader), lambda f: Bundle.of(_packed(f), self.size)
                )
            answer = pickle.loads(self._scatter(answers))
        self._timeout = self._timeout_once_met
        if isinstance(answer, _Failure):
            raise answer.error from (raised[0] if raised else None)
        return answer

    def connect(self, peers: Iterable[int]) -> None:
        """Comes before a `swap` with these ranks, each of which names this one."""
        with self._talking():
            self._line.connect(peers)

    def swap(self, inbox: Messages, outbox: Messages) -> None:
        """Receive bytes from some ranks while sending to others. Each pair's keep their order."""
        with self._talking():
            arriving = [
                self._gloo.recv([torch.from_numpy(memory)], rank, _DATA) for rank, memory in inbox
            ]
            for rank, memory in outbox:
                self._gloo.send([torch.from_numpy(memory)], rank, _DATA).wait(self._timeout)
            for work in arriving:
                work.wait(self._timeout)

    def _gather(self, message: bytes) -> Bundle | None:
        """All ranks' messages, on the first."""
        below = [self._receive(ranks[0], _TO_LEADER) for ranks in self._line.below]
        bundle = Bundle.joined([Bundle.of(message), *below])
        if self._line.above is None:
            return bundle
        self._send({self._line.above: bundle}, _TO_LEADER)
        return None

    def _scatter(self, answers: Bundle | None) -> bytes:
        answers = answers or self._receive(cast(int, self._line.above), _FROM_LEADER)
        below, own = self._line.below, self.rank
        self._send({r[0]: answers.cut(r.start - own, r.stop - own) for r in below}, _FROM_LEADER)
        return answers.first

    def _send(self, bundles: dict[int, Bundle], tag: int) -> None:
        sending = []
        for rank, bundle in bundles.items():
            parts = np.array([len(message := bundle.packed())]), message
            sending += [self._gloo.send([torch.from_numpy(part)], rank, tag) for part in parts]
        for work in sending:
            work.wait(self._timeout)

    def _receive(self, rank: int, tag: int) -> Bundle:
        length = np.empty(1, np.int64)
        self._gloo.recv([torch.from_numpy(length)], rank, tag).wait(self._timeout)
        message = np.empty(length[0], np.uint8)
        self._gloo.recv([torch.from_numpy(message)], rank, tag).wait(self._timeout)
        return Bundle.unpacked(message)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # Ctrl-C too leaves the ranks out of step
            self._line.hang_up()
            if not isinstance(error, RuntimeError):
                raise
            raise LostContact(
                f"Rank {self.rank} lost contact with the other ranks: {error}",
                "One of them died, was interrupted or did not make this call in time. Every rank "
                "of the group must make it; pass collective=False to act alone.",
            ) from error


def _timeout(group: Any) -> timedelta:
    for device in ("cpu", "cuda"):
        with suppress(RuntimeError, AttributeError):
            return group._get_backend(torch.device(device)).options._timeout
    return _TIMEOUT


def _packed(value: object) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def lead(gathered: Bundle, leader: Callable[[list[T]], Sequence[R]]) -> Bundle:
    """The first rank's part of a step. Equal messages become one object and one object becomes
    one message, so that a thousand alike cost little more than one."""
    distinct, which = gathered.distinct, gathered.which.tolist()
    values = [pickle.loads(distinct.pop()) for _ in range(len(distinct))][::-1]  # freeing each
    if any(isinstance(result, _Failure) or where != values[0][0] for where, result in values):
        return Bundle.of(_packed(_failure_among([values[at] for at in which])), len(which))
    answers = leader([values[at][1] for at in which])
    identities = np.fromiter(map(id, answers), np.uint64, len(answers))
    _, firsts, numbers = np.unique(identities, return_index=True, return_inverse=True)
    return Bundle([_packed(answers[at]) for at in firsts.tolist()], numbers)


def _failure_among(results: list[tuple[str, Any]]) -> _Failure:
    failed = [rank for rank, (_, result) in enumerate(results) if isinstance(result, _Failure)]
    if not failed:
        cause = "The ranks are in different reshard calls."
        return _Failure(ReshardError(cause, "Make the same calls on every rank."))
    first: _Failure = results[failed[0]][1]
    alike = [rank for rank in failed if str(results[rank][1].error) == str(first.error)]
    if len(alike) == len(results):
        return first
    ranks = f"rank{'s' * (len(alike) > 1)} {listing(alike)}"
    return _Failure(errors.extended(first.error, f"(This happened on {ranks}.)"))
