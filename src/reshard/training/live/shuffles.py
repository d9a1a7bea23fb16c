"""Repeating the order of a sampler that has no state of its own.

torchdata resumes such a sampler by starting it again and skipping. It would then shuffle anew, and
the rest of the epoch would repeat some samples and miss others.
"""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np

from reshard.core import tree
from reshard.training.live import generators, objects
from reshard.training.live.per_rank import GlobalGenerators

T = TypeVar("T")
#: The random state at the two moments when a sampler may shuffle: `iter`, and the first `next`.
Draws = dict[str, Any]
# Batch samplers from these only group or deal out what the sampler within them yields.
_GROUPING = ("torch.utils.data.", "torchdata.stateful_dataloader.", "accelerate.data_loader")
_PLAIN = (list, dict, defaultdict, OrderedDict)
_SHUFFLED = list | dict | np.ndarray
# A container with more items than this is taken for the data, which is too large to copy.
_BUCKETS = 10_000


def chain_of(sampler: Any) -> list[Any]:
    """A loader's index sampler, and those within it down to the one that decides the order."""
    is_grouping = getattr(type(sampler).__iter__, "__module__", "").startswith(_GROUPING)
    inner = (vars(sampler).get(key) for key in ("batch_sampler", "sampler") if is_grouping)
    found = next((one for one in inner if one is not None), None)
    return [sampler] if found is None else [sampler, *chain_of(found)]


def own_generators(sampler: object) -> dict[str, Any]:
    held = objects.attributes(sampler).items()
    return {name: one for name, one in held if generators.is_generator(one)}


def shuffles_anew(sampler: Any) -> bool:
    """Whether each pass moves a generator on. One that is seeded for each pass ends up the same."""

    def draw(trial: Any) -> object:
        next(iter(trial), None)
        return tree.map_leaves(_states(own_generators(trial)), lambda v: np.asarray(v).tolist())

    ends = _tried(sampler, draw, 2)
    return ends[:1] != ends[1:]


def has_stateful_passes(sampler: Any) -> bool:
    return any(_tried(sampler, lambda trial: objects.is_stateful(iter(trial)), 1))


def _tried(sampler: Any, attempt: Callable[[Any], T], times: int) -> list[T]:
    """On copies, and with every generator put back afterwards.

    One that is told its epoch is taken to follow that. One that holds an iterator would be used up.
    """
    held = objects.attributes(sampler)
    is_used_up = any(isinstance(one, Iterator) for one in (sampler, *held.values()))
    if is_used_up or hasattr(sampler, "set_epoch"):
        return []
    found = []
    with undrawn(own_generators(sampler)):
        for trial in map(copy.copy, [sampler] * times):
            for name in (name for name, one in held.items() if isinstance(one, _SHUFFLED)):
                object.__setattr__(trial, name, _copied(held[name]))
            found.append(attempt(trial))
    return found


@contextmanager
def undrawn(own: dict[str, Any]) -> Iterator[None]:
    """These generators and the global ones end as they began."""
    before = _states(own)
    try:
        yield
    finally:
        _restore(own, *before)


def _copied(held: Any, depth: int = 2) -> Any:
    """A sampler may shuffle its indices in place, or each of its buckets."""
    found = copy.copy(held)
    if depth and type(held) in _PLAIN and len(held) <= _BUCKETS:
        for key, one in tree.children(held):
            if type(one) in _PLAIN or (type(one) is np.ndarray and one.ndim == 1):
                found[key] = _copied(one, depth - 1)
    return found


def _states(own: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    shared = {name: one for name, one in GlobalGenerators().state_dict().items() if name != "cuda"}
    return shared, {name: generators.state_of(one) for name, one in own.items()}


def _restore(own: dict[str, Any], of_shared: dict[str, Any], of_own: dict[str, Any]) -> None:
    GlobalGenerators().load_state_dict(of_shared)
    for name in own.keys() & of_own.keys():
        generators.restore(own[name], of_own[name])


class Repeatable:
    """Stands in for the sampler."""

    def __init__(self, sampler: Any, is_asked: bool = True) -> None:
        """`is_asked` says that the loader keeps the state of its iterator, if that has any."""
        self.whole, self._is_asked = sampler, is_asked
        #: Those of the pass that began last.
        self.draws: Draws = {}
        #: Whether the next pass is to repeat that one.
        self.repeats = False

    def __getattr__(self, name: str) -> Any:
        if name == "whole" or name.startswith("__") or name.endswith("state_dict"):
            raise AttributeError(name)
        return getattr(self.whole, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_own = name in ("whole", "_is_asked", "draws", "repeats")
        (super().__setattr__ if is_own else self.whole.__setattr__)(name, value)

    def __len__(self) -> int:
        return len(self.whole)

    def __iter__(self) -> Iterator[Any]:
        self.draws = draws = self.draws if self.repeats else {}
        indices = self._drawing(draws, "iter", lambda: iter(self.whole))
        if self._is_asked and hasattr(indices, "state_dict"):
            draws.clear()
            return indices
        return chain.from_iterable(self._first_and_rest(draws, indices))

    def _first_and_rest(self, draws: Draws, indices: Iterator[T]) -> Iterator[Iterable[T]]:
        self.repeats = False  # torchdata asks for several iterators, and uses only the last
        yield self._drawing(draws, "next", lambda: list(islice(indices, 1)))
        yield indices

    def _drawing(self, draws: Draws, moment: str, draw: Callable[[], T]) -> T:
        own = own_generators(self.whole)
        now = _states(own)
        if moment not in draws:
            draws[moment] = now
            return draw()
        _restore(own, *draws[moment])
        try:
            return draw()
        finally:
            _restore(own, now[0], {})
