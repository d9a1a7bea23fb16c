"""Whether gradients are being accumulated. A save would lose them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from functools import cache
from itertools import count

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from reshard.training.layouts import fsdp1
from reshard.training.layouts.tensors import is_distributed

_watching: weakref.WeakSet[Accumulation] = weakref.WeakSet()
_own_passes = count()


class Accumulation:
    """It is under way if, between two looks, a gradient has changed and no optimizer has stepped.

    So a program that only evaluates, or collects samples, between two looks is not held up.
    """

    def __init__(self) -> None:
        self.is_under_way = self.was_seen = False
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._has_stepped = True
        self._gradients: set[tuple[int, ...]] = set()

    def look(self, state: object) -> None:
        _hook_optimizers()
        _watching.add(self)
        entries = state.values() if isinstance(state, Mapping) else ()
        self._optimizers.update(one for one in entries if isinstance(one, Optimizer))
        now = {stamp for one in self._optimizers if (stamp := _stamp(one))}
        self.is_under_way = bool(now - self._gradients) and not self._has_stepped
        self.was_seen |= self.is_under_way
        self._gradients, self._has_stepped = now, False

    def stepped(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        self._has_stepped = True


def _stamp(optimizer: Optimizer) -> tuple[int, ...]:
    """It changes when the optimizer's gradients do. Empty if there are none.

    FSDP adds up gradients in buffers of its own, where `.grad` shows no change or is None. There
    any backward pass is taken to have changed them.
    """
    for parameter in (one for group in optimizer.param_groups for one in group["params"]):
        if is_distributed(parameter) or fsdp1.is_flattened(parameter):
            return (_backward_passes(),)
        if parameter.grad is not None:
            return id(parameter.grad), parameter.grad._version
    return ()


def _backward_passes() -> int:
    """How many the program has run. autograd numbers them, but tells a number only to its pass."""
    numbers: list[int] = []
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        leaf.register_hook(lambda _: numbers.append(torch._C._current_graph_task_id()))
        leaf.backward()
    return numbers[0] - next(_own_passes)


@cache
def _hook_optimizers() -> None:
    def tell(optimizer: Optimizer, *_: object) -> None:
        for one in _watching:
            one.stepped(optimizer)

    register_optimizer_step_post_hook(torch.compiler.disable(tell))
