"""Repeating the order of a sampler that has no state of its own.

torchdata resumes such a sampler by starting it again and skipping. It would then shuffle anew, and
the rest of the epoch would repeat some samples and miss others.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from reshard.core import tree
from reshard.core.errors import MismatchError
from reshard.training.live import generators, objects, sampler_memory
from reshard.training.live.per_rank import GlobalGenerators
from reshard.training.live.sampler_memory import Values, generators_of, numbers_of

T = TypeVar("T")
#: Those of the global generators, and of a sampler's own.
States = tuple[Values, Values]
# Batch samplers from these only group or deal out what the sampler within them yields.
_GROUPING = ("torch.utils.data.", "torchdata.stateful_dataloader.", "accelerate.data_loader")
_PRIME = (1 << 61) - 1


def chain_of(sampler: Any) -> list[Any]:
    """A loader's index sampler, and those within it down to the one that decides the order."""
    is_grouping = getattr(type(sampler).__iter__, "__module__", "").startswith(_GROUPING)
    inner = (vars(sampler).get(key) for key in ("batch_sampler", "sampler") if is_grouping)
    found = next((one for one in inner if one is not None), None)
    return [sampler] if found is None else [sampler, *chain_of(found)]


def shuffles_anew(sampler: Any) -> bool:
    """Whether each pass moves it on. One that is seeded for each pass ends up the same."""

    def draw(trial: Any) -> object:
        next(iter(trial), None)
        ends = _states(generators_of(trial)), numbers_of(trial)
        return tree.map_leaves(ends, lambda v: np.asarray(v).tolist())

    ends = _tried(sampler, draw, 2)
    return ends[:1] != ends[1:]


def has_stateful_passes(sampler: Any) -> bool:
    return any(_tried(sampler, lambda trial: objects.is_stateful(iter(trial)), 1))


def _tried(sampler: Any, attempt: Callable[[Any], T], times: int) -> list[T]:
    """On a copy, and with all that a pass moves put back afterwards.

    One that is told its epoch is taken to follow that. One that holds an iterator would be used up.
    """
    held = objects.attributes(sampler)
    is_used_up = any(isinstance(one, Iterator) for one in (sampler, *held.values()))
    if is_used_up or hasattr(sampler, "set_epoch"):
        return []
    before, trial = numbers_of(sampler), copy.copy(sampler)
    for name in (name for name, one in held.items() if isinstance(one, list | dict | np.ndarray)):
        object.__setattr__(trial, name, copy.copy(held[name]))
    try:
        with undrawn(generators_of(sampler)):
            return [attempt(trial) for _ in range(times)]
    finally:
        sampler_memory.put(sampler, before)


@contextmanager
def undrawn(own: Values) -> Iterator[None]:
    """These generators and the global ones end as they began."""
    before = _states(own)
    try:
        yield
    finally:
        _restore(own, before)


def _states(own: Values) -> States:
    shared = {name: one for name, one in GlobalGenerators().state_dict().items() if name != "cuda"}
    return shared, _own_states(own)


def _own_states(own: Values) -> Values:
    return {name: generators.state_of(one) for name, one in own.items()}


def _restore(own: Values, states: States) -> None:
    GlobalGenerators().load_state_dict(states[0])
    _restore_own(own, states[1])


def _restore_own(own: Values, states: Values) -> None:
    for name in own.keys() & states.keys():
        generators.restore(own[name], states[name])


class Passes:
    """Where a sampler stands, and how it began its last pass."""

    def __init__(self, sampler: Any, seeder: Any = None, keeps_numbers: bool = True) -> None:
        """`seeder` is the loader's `generator=`. A sampler's own state has its numbers already."""
        self._sampler, self._seeder, self._keeps_numbers = sampler, seeder, keeps_numbers
        #: The random state at the moments when it may shuffle: `iter`, and the first `next`.
        self._draws: dict[str, States] = {}
        self._began = self._numbers()
        self._moved: set[str] = set()  # only these of its numbers are saved
        self._restored: set[str] = set()  # the generators that a load has set
        #: How often the pass was asked for an index, and a checksum of the answers.
        self._taken = self._checksum = 0
        #: Whether the next pass is to repeat the last.
        self.repeats = False

    @property
    def generators(self) -> Values:
        return generators_of(self._sampler) | ({"loader": self._seeder} if self._seeder else {})

    def _numbers(self) -> Values:
        return numbers_of(self._sampler) if self._keeps_numbers else {}

    def _look(self) -> Values:
        now, then = self._numbers(), self._began
        self._moved |= {n for n in now if not sampler_memory.are_equal(now[n], then.get(n))}
        return now

    def state(self, is_under_way: bool) -> dict[str, Any]:
        def moved(numbers: Values) -> Values:
            return {n: sampler_memory.packed(numbers[n]) for n in numbers if n in self._moved}

        state = {"generators": _own_states(self.generators), "numbers": moved(self._look())}
        if not (is_under_way and self._draws):
            return state | {"draws": {}}
        began = {"numbers": moved(self._began), "taken": (self._taken, self._checksum)}
        return state | {"draws": self._draws | began}

    def load(self, state: Mapping[str, Any], is_under_way: bool) -> None:
        own, saved = self.generators, state.get("generators", {})
        _restore_own(own, saved)
        self._restored = own.keys() & saved.keys()
        numbers = sampler_memory.unpacked(state.get("numbers", {}))
        sampler_memory.put(self._sampler, numbers)
        self._draws = dict(state.get("draws", {})) if is_under_way else {}
        self._began = self._numbers() | sampler_memory.unpacked(self._draws.pop("numbers", {}))
        taken: Any = self._draws.pop("taken", (0, 0))
        self._taken, self._checksum = taken
        self._moved, self.repeats = set(numbers), bool(self._draws)

    @contextmanager
    def unmoved(self) -> Iterator[None]:
        """Whatever a load has set ends as it began, and so do the global generators."""
        numbers = {name: one for name, one in self._numbers().items() if name in self._moved}
        with undrawn({n: one for n, one in self.generators.items() if n in self._restored}):
            yield
        sampler_memory.put(self._sampler, numbers)

    @contextmanager
    def beginning(self) -> Iterator[None]:
        """Around the start of a pass. One that is repeated starts as it did then."""
        if self.repeats:
            sampler_memory.put(self._sampler, self._began)
        else:
            self._draws, self._began, self._taken, self._checksum = {}, self._look(), 0, 0
        with self._drawing("iter"):
            yield

    def forget(self) -> None:
        """For a pass whose iterator has a state of its own."""
        self._draws, self.repeats = {}, False

    def following(self, indices: Iterator[T]) -> Iterator[T]:
        """A repeated pass is first taken as far as the saved one had got."""
        taken, checksum = (self._taken, self._checksum) if self.repeats else (0, 0)
        self.repeats = False  # torchdata asks for several iterators, and uses only the last
        self._taken = self._checksum = 0
        indices = self._counted(indices)
        with self._drawing("next"):
            first = list(islice(indices, taken or 1))
        if taken and checksum != self._checksum and not getattr(self._sampler, "replacement", 0):
            raise MismatchError(
                "The sampler did not repeat the order of the epoch that was saved, so the rest of "
                "it would repeat some samples and miss others.",
                "Leave the loader's entry out of the load, to start the epoch again. For later "
                "saves, give the sampler a generator of its own, or a state_dict.",
            )
        yield from first
        yield from indices

    def _counted(self, indices: Iterator[T]) -> Iterator[T]:
        for index in indices:
            self._taken += 1
            self._checksum = _added(self._checksum, index)
            yield index
        self._taken += 1  # a sampler may move on when it ends

    @contextmanager
    def _drawing(self, moment: str) -> Iterator[None]:
        own = self.generators
        if moment not in self._draws:
            self._draws[moment] = _states(own)
            yield
            return
        with undrawn(own):
            _restore(own, self._draws[moment])
            yield


def _added(checksum: int, index: Any) -> int:
    """An index may be a batch of them, or a key of any kind. Only its integers count."""
    if type(index) is int:
        return (checksum * 1_000_003 + index + 1) % _PRIME
    if hasattr(index, "tolist"):
        return _added(checksum, index.tolist())
    for one in index if isinstance(index, list | tuple) else ():
        checksum = _added(checksum, one)
    return checksum


class Repeatable:
    """Stands in for the sampler."""

    whole: Any
    passes: Passes
    _is_asked: bool

    def __init__(self, sampler: Any, passes: Passes, is_asked: bool = True) -> None:
        """`is_asked` says that the loader keeps the state of its iterator, if that has any."""
        vars(self).update(whole=sampler, passes=passes, _is_asked=is_asked)

    def __getattr__(self, name: str) -> Any:
        if name == "whole" or name.startswith("__") or name.endswith("state_dict"):
            raise AttributeError(name)
        return getattr(self.whole, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.whole, name, value)

    def __len__(self) -> int:
        return len(self.whole)

    def __iter__(self) -> Iterator[Any]:
        with self.passes.beginning():
            indices = iter(self.whole)
        if self._is_asked and hasattr(indices, "state_dict"):
            self.passes.forget()
            return indices
        return self.passes.following(indices)
