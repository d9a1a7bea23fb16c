"""Whether gradients are being accumulated. A save would lose them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from functools import cache

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

_watching: weakref.WeakSet[Accumulation] = weakref.WeakSet()


class Accumulation:
    """It is under way if, between two looks, a gradient has changed and no optimizer has stepped.

    So a program that only evaluates, or collects samples, between two looks is not held up.
    """

    def __init__(self) -> None:
        self.is_under_way = self.was_seen = False
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._has_stepped = True
        self._gradients: set[tuple[int, int]] = set()

    def look(self, state: object) -> None:
        _hook_optimizers()
        _watching.add(self)
        entries = state.values() if isinstance(state, Mapping) else ()
        self._optimizers.update(one for one in entries if isinstance(one, Optimizer))
        firsts = (next(_gradients_of(one), None) for one in self._optimizers)
        now = {(id(grad), grad._version) for grad in firsts if grad is not None}
        self.is_under_way = bool(now - self._gradients) and not self._has_stepped
        self.was_seen |= self.is_under_way
        self._gradients, self._has_stepped = now, False

    def stepped(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        self._has_stepped = True


def _gradients_of(optimizer: Optimizer) -> Iterator[torch.Tensor | None]:
    parameters = (one for group in optimizer.param_groups for one in group["params"])
    return (one.grad for one in parameters if one.grad is not None)


@cache
def _hook_optimizers() -> None:
    def tell(optimizer: Optimizer, *_: object) -> None:
        for one in _watching:
            one.stepped(optimizer)

    register_optimizer_step_post_hook(torch.compiler.disable(tell))
