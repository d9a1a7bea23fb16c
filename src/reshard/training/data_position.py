"""`DataPosition`: how far a run is through its data, in a form that outlives its size."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from reshard.core.errors import MismatchError, UnsupportedError, count
from reshard.training.live.loaders import (
    own_iterator,
    resume_with_drawing,
    resume_without_drawing,
    seed_undrawn,
)
from reshard.training.live.objects import is_stateful
from reshard.training.live.per_rank import PerRank
from reshard.training.live.shuffles import Passes, Repeatable
from reshard.training.signals import Shield, held_back
from reshard.training.transport.teams import Group

# A subclass from elsewhere that has its own `__iter__` may deal out the samples in any way.
_KNOWN_ORDERS = ("torch.utils.data.", "torchdata.stateful_dataloader.")
_ANY_SIZE = (
    "A loader resumes at any world size if it has a DistributedSampler, a batch_size and "
    "in_order=True. To start the epoch again, leave this entry out of the load."
)


class DataPosition(PerRank):
    """An entry of the state that resumes a data loader at any world size and batch size.

    It stores the epoch, and how many samples all ranks have taken. It counts whether you iterate
    `until` or the loader itself.

    Args:
        loader: A `DataLoader` over a `DistributedSampler`, or torchdata's `StatefulDataLoader`.
        group: The ranks that have a loader, if not all do.
    """

    def __init__(self, loader: DataLoader[Any], *, group: Group = None) -> None:
        if not isinstance(loader, DataLoader):
            raise UnsupportedError(f"DataPosition takes a DataLoader, not {loader!r:.80}.")
        if type(loader) is not loader.__class__:
            raise UnsupportedError(
                f"DataPosition cannot count the batches of a {type(loader).__name__}, which wraps "
                "a DataLoader, as the result of accelerator.prepare does.",
                "Give the loader a DistributedSampler, and do not prepare it. accelerate_state "
                "restores one that was prepared with use_stateful_dataloader=True.",
            )
        self._loader = loader
        self._position: _Position = getattr(loader, "_reshard_position", None) or _Position(loader)
        super().__init__(self._position, group, _at_another_size)

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or that comes next. The first is 0."""
        return self._position.epoch

    def until(self, epoch: int) -> Iterator[Any]:
        """Yields the batches from the current position on, and calls the sampler's `set_epoch`.

        Args:
            epoch: Stop before this epoch. `until(3)` runs epochs 0, 1 and 2.
        """
        while self.epoch < epoch:
            yield from islice(self._position.open_pass(), 1)  # a load may come after any batch


def _at_another_size(saved: list[dict[str, Any]]) -> dict[str, Any]:
    first = saved[0]
    if any(one["loader"] is not None and one["samples"] for one in saved):
        cause = f"{count(len(saved), 'rank')} saved a data loader's own state within an epoch"
        raise MismatchError(f"{cause}, and the world size has changed.", _ANY_SIZE)
    if len({(one["epoch"], one["samples"]) for one in saved}) > 1:
        raise MismatchError("The ranks had saved different positions in the data.", _ANY_SIZE)
    # Each rank may have had its own seed and its own indices.
    return first | {"loader": None, "generators": {}, "numbers": {}}


@dataclass(eq=False)
class _Pass:
    """One iteration over the loader. It covers an epoch, or the rest of one."""

    batches: Iterator[Any]
    epoch: int
    samples: int
    #: `samples`, as of the last batch that did not raise.
    delivered: int = 0
    is_used: bool = False


class _Counted:
    """What `iter(loader)` returns."""

    def __init__(self, loader: Any, one: _Pass) -> None:
        self._loader = loader
        self._pass: _Pass | None = one

    def __iter__(self) -> _Counted:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._pass is None:
            raise StopIteration
        position = self._loader._reshard_position
        self._pass = position.since_load(self._pass)
        try:
            return position.take(self._pass)
        except StopIteration:
            self._pass = None
            raise


class _Position:
    """The loader owns this. In a cycle of references, its workers would take seconds to end."""

    def __init__(self, loader: Any) -> None:
        batches, self._iterate = loader.batch_sampler, type(loader).__iter__
        self._owner = weakref.ref(loader)
        self._sampler: Any = (
            loader.sampler if batches is None else getattr(batches, "sampler", batches)
        )
        self._rest: _Rest | None = None
        if _is(batches, BatchSampler) and _is(self._sampler, DistributedSampler):
            self._rest = _Rest(self._sampler) if getattr(loader, "in_order", True) else None
        if self._rest is not None:
            batches.sampler = self._rest
        elif not is_stateful(loader):
            raise UnsupportedError(
                "This loader's position cannot be restored.",
                "Give it a DistributedSampler, which also works for one rank, or use torchdata's "
                "StatefulDataLoader.",
            )
        drawn = loader._index_sampler
        drawn = drawn.sampler if _is(drawn, BatchSampler) else drawn
        is_iterable = isinstance(loader.dataset, IterableDataset)
        self._needs_order = not (self._rest is not None or is_iterable or is_stateful(drawn))
        #: A stream that has no state is run again up to the position. Workers keep their seeds.
        self._reruns = is_iterable and not (is_stateful(loader.dataset) or loader.num_workers)
        source = loader.dataset if self._reruns else drawn
        self._shuffles = Passes(source, loader.generator, keeps_numbers=self._needs_order)
        self._order = Repeatable(drawn, self._shuffles)
        loader.worker_init_fn = Shield(loader.worker_init_fn)
        loader.__class__, loader._reshard_position = _counted(loader.__class__), self
        self.epoch = self._samples = 0
        self._start = 0  # where a pass over this epoch begins
        self._shuffle: int | None = None  # the sampler's epoch in the last pass
        self._is_restored = False  # until a pass has begun
        self._passes: weakref.WeakSet[_Pass] = weakref.WeakSet()  # begun since the last load
        self._open: _Pass | None = None  # that of `until`

    @property
    def _loader(self) -> Any:
        return self._owner()

    def indices(self, usual: Any) -> Any:
        """What the loader draws its batches' indices from."""
        if not self._needs_order:
            return usual
        if not _is(usual, BatchSampler):
            return self._order
        (batches := copy.copy(usual)).sampler = self._order
        return batches

    def open_pass(self) -> Iterator[Any]:
        """The pass of `until`, which stays open if the program leaves its loop."""
        if self._open is None:
            for one in (self._sampler, self._loader.dataset):
                if hasattr(one, "set_epoch") and not (self._is_restored and self._start):
                    one.set_epoch(self.epoch)
            self._shuffle = getattr(self._sampler, "epoch", 0)
            self._open = self._begin()
        return _Counted(self._loader, self._open)

    def new_pass(self) -> Iterator[Any]:
        if self._open is not None and self._shuffle == getattr(self._sampler, "epoch", 0):
            return self._look()
        return _Counted(self._loader, self._begin())

    def _look(self) -> Iterator[Any]:
        """A pass beside that of `until`, as for an evaluation. It takes nothing from that one."""
        if self._rest is not None:
            self._rest.start = 0
        needed, self._needs_order = self._needs_order, False
        try:
            with own_iterator(self._loader), held_back(self._loader):
                return self._iterate(self._loader)
        finally:
            self._needs_order = needed

    def _begin(self) -> _Pass:
        loader, restored = self._loader, self.epoch
        self._follow_sampler()
        if self._rest is not None:
            self._rest.start = self._start
        if self._is_restored and (self._rest is not None or self.epoch != restored):
            loader.next_iter_state = None  # it would skip samples too
            self._shuffles.repeats = False
            resume_with_drawing(loader)
        # The saved run had drawn its workers' seed already, and another draw would shift dropout.
        had_drawn = self._start or (self._is_restored and self.epoch and loader.persistent_workers)
        had_drawn = had_drawn and not getattr(loader, "next_iter_state", None)  # that sees to it
        with (
            seed_undrawn(loader) if had_drawn else nullcontext(),
            self._shuffles.beginning() if self._reruns else nullcontext(),
            held_back(loader),
        ):
            self._passes.add(begun := _Pass(self._iterate(loader), self.epoch, self._start))
        self._shuffles.repeats &= not self._reruns
        self._samples, self._is_restored, self._open = self._start, False, None
        if self._rest is None:  # such a loader goes on only once from its restored state
            self._start = 0
        return begun

    def _follow_sampler(self) -> None:
        """A program that leaves an epoch early shows it by its next `set_epoch`."""
        before, now = self._shuffle, getattr(self._sampler, "epoch", 0)
        if before is not None and now != before:
            if self._is_restored and now < before:
                raise MismatchError(
                    f"The data was resumed in epoch {self.epoch}, and set_epoch({now}) goes back.",
                    "Begin the loop at the DataPosition's epoch, or iterate its until().",
                )
            self.epoch, self._start = self.epoch + bool(self._samples), 0
        self._shuffle = now

    def since_load(self, one: _Pass) -> _Pass:
        """A pass that was begun before a load gives way to one from the loaded position."""
        if one in self._passes:
            return one
        if one.is_used and one.epoch != self.epoch:
            raise MismatchError(
                f"The data was resumed in epoch {self.epoch}, in a loop over epoch {one.epoch}.",
                "Begin the loop again at the DataPosition's epoch, or iterate its until().",
            )
        return self._begin()

    def take(self, one: _Pass) -> Any:
        """A loader that keeps its own state is counted in batches."""
        one.is_used = True
        if self._rest is None:
            one.samples += 1
        else:  # beforehand, since a program may go on after a batch that raised
            taken = self._loader.batch_sampler.batch_size * self._sampler.num_replicas
            one.samples = min(one.samples + taken, len(self._sampler.dataset))
        try:
            batch = next(one.batches)
        except StopIteration:
            self._passes.remove(one)
            self.epoch, self._samples, self._start, self._open = one.epoch + 1, 0, 0, None
            raise
        self.epoch, self._samples = one.epoch, one.samples
        one.delivered = one.samples
        return batch

    def _layout(self) -> dict[str, Any]:
        """What a position within an epoch means nothing without."""
        if self._rest is not None:
            return {"length": len(self._sampler.dataset), "shuffled": self._sampler.shuffle}
        return {"batch size": getattr(self._loader.batch_sampler, "batch_size", None)}

    def state_dict(self) -> dict[str, Any]:
        # A look at a first batch, from within a loop over the loader, does not set that loop back.
        under_way = [one.delivered for one in self._passes if one.epoch == self.epoch]
        samples = max([self._samples, *under_way])
        state: dict[str, Any] = {"epoch": self.epoch, "samples": samples, "shuffle": self._shuffle}
        state |= self._shuffles.state(bool(samples))
        if self._rest is not None:
            return state | {"layout": self._layout(), "seed": self._sampler.seed, "loader": None}
        # Asking a loader that has not begun would start it.
        own = self._loader.next_iter_state if self._is_restored else None
        has_begun = not self._is_restored and (self.epoch or self._samples)
        own = self._loader.state_dict() if has_begun else own
        return state | {"layout": self._layout(), "seed": None, "loader": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["samples"] and state["layout"] != self._layout():
            raise MismatchError(
                f"The data's position was saved for a loader with {state['layout']}, and this one "
                f"has {self._layout()}.",
                _ANY_SIZE,
            )
        self.epoch, self._shuffle = state["epoch"], state["shuffle"]
        self._samples = self._start = state["samples"]
        self._is_restored, self._open = True, None
        self._passes.clear()
        if self._shuffle is not None and hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(self._shuffle)
        if self._samples and hasattr(self._loader.dataset, "set_epoch"):
            self._loader.dataset.set_epoch(self.epoch)
        self._shuffles.load(state, bool(self._samples))
        if self._rest is not None and state["seed"] is not None:
            self._sampler.seed = state["seed"]
        if self._rest is None and state["loader"] is not None:
            self._loader.load_state_dict(state["loader"])
            resume_without_drawing(self._loader, self._shuffles)


def _is(value: object, cls: type) -> bool:
    iterate = getattr(type(value), "__iter__", None)
    return isinstance(value, cls) and iterate.__module__.startswith(_KNOWN_ORDERS)


class _Rest:
    """In a `DistributedSampler`'s place: this rank's share of an epoch from sample `start` on."""

    def __init__(self, whole: DistributedSampler[int]) -> None:
        self.whole, self.start = whole, 0

    def __getattr__(self, name: str) -> Any:
        if name == "whole" or name.startswith("__") or name.endswith("state_dict"):
            raise AttributeError(name)
        return getattr(self.whole, name)

    def __len__(self) -> int:
        return len(self.whole)

    def __iter__(self) -> Iterator[int]:
        alone: Any = copy.copy(self.whole)
        alone.num_replicas, alone.rank = 1, 0
        alone.num_samples = alone.total_size = len(alone.dataset)
        order, ranks = list(DistributedSampler.__iter__(alone)), self.whole.num_replicas
        rest = order[self.start :]
        if self.whole.drop_last:
            del rest[len(rest) - len(rest) % ranks :]
        rest += islice(cycle(order), -len(rest) % ranks)
        return iter(rest[self.whole.rank :: ranks])


@cache
def _counted(cls: Any) -> type:
    """Only a subclass can see each `iter(loader)`."""

    def indices(loader: Any) -> Any:
        return loader._reshard_position.indices(cls._index_sampler.fget(loader))

    begin = {"__iter__": lambda loader: loader._reshard_position.new_pass()}
    return type(cls.__name__, (cls,), begin | {"_index_sampler": property(indices)})
