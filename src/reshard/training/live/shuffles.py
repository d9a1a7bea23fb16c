"""Repeating the order of a sampler that has no state of its own.

torchdata resumes such a sampler by starting it again and skipping. It would then shuffle anew, and
the rest of the epoch would repeat some samples and miss others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from reshard.training.live import generators, objects
from reshard.training.live.per_rank import GlobalGenerators

T = TypeVar("T")
#: The random state at the two moments when a sampler may shuffle: `iter`, and the first `next`.
Draws = dict[str, Any]


class Repeatable:
    """Stands in for the sampler."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        #: Those of the pass that began last.
        self.draws: Draws = {}
        #: Whether the next pass is to repeat that one.
        self.repeats = False

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.draws = draws = self.draws if self.repeats else {}
        indices = self._drawing(draws, "iter", lambda: iter(self._sampler))
        if hasattr(indices, "state_dict"):
            draws.clear()
            return indices
        return chain.from_iterable(self._first_and_rest(draws, indices))

    def _first_and_rest(self, draws: Draws, indices: Iterator[T]) -> Iterator[Iterable[T]]:
        self.repeats = False  # torchdata asks for several iterators, and uses only the last
        yield self._drawing(draws, "next", lambda: list(islice(indices, 1)))
        yield indices

    def _drawing(self, draws: Draws, moment: str, draw: Callable[[], T]) -> T:
        shared, held = GlobalGenerators(), objects.attributes(self._sampler)
        own = {name: one for name, one in held.items() if generators.is_generator(one)}
        now = {name: state for name, state in shared.state_dict().items() if name != "cuda"}
        if moment not in draws:
            draws[moment] = now, {name: generators.state_of(one) for name, one in own.items()}
            return draw()
        of_shared, of_own = draws[moment]
        for name in own.keys() & of_own.keys():
            generators.restore(own[name], of_own[name])
        shared.load_state_dict(of_shared)
        try:
            return draw()
        finally:
            shared.load_state_dict(now)
