"""Asking an object for its state dict, while watching whom it asks in turn.

That tells a wrapper from an owner, and shows where each inner state dict ends up, whatever the
classes are.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from reshard.core import tree
from reshard.training.layouts import fsdp1, wrappers, zero
from reshard.training.live import objects
from reshard.training.live.per_rank import is_stateful

_HOOK_TABLES = (
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)


class Answer:
    """What an object's `state_dict()` returned."""

    def __init__(self, value: Any, result: Any) -> None:
        self.value, self.result, self._leaves = value, result, list(tree.leaves(result))

    def is_just(self, node: object) -> bool:
        """Whether `node` is this answer, and nobody has edited it since."""
        if node is not self.result:
            return False
        then, now = self._leaves, tree.leaves(node)  # a key may be a tensor, which has no `==`
        return [(hash(at), id(v)) for at, v in now] == [(hash(at), id(v)) for at, v in then]

    def is_core_of(self, node: object) -> bool:
        """Whether `node` is this answer, or an optimizer's with more beside it."""
        if not (isinstance(node, dict) and isinstance(self.result, dict)):
            return False
        return node is self.result or node.get("param_groups", 0) is self.result.get("param_groups")


class Watch:
    """Stands in for an object's `state_dict`, and notes what that returns."""

    def __init__(self, value: Any, answers: list[Answer]) -> None:
        self._value, self._answers = value, answers
        self._own = getattr(value, "__dict__", {}).get("state_dict")

    def __call__(self, *args: object, **kwargs: object) -> object:
        with objects.replacing(self._value, "state_dict", self._own):  # it may return `vars(self)`
            result = _ask(self._value, *args, **kwargs)
        self._answers.append(Answer(self._value, result))
        return result


def record(target: Any, watched: Iterable[object]) -> tuple[Any, list[Answer]]:
    """The state dict of `target`, and the answers on the way to it, the innermost first."""
    if is_inherited(target):  # there is nothing to learn from asking
        nothing: dict = {}
        return nothing, [Answer(target, nothing)]
    answers: list[Answer] = []
    layers = (wrappers.layers(one) if isinstance(one, nn.Module) else [one] for one in watched)
    # A data loader draws a seed if asking for its state is what starts it.
    with torch.random.fork_rng(devices=[]), ExitStack() as undo:
        for one in {id(x): x for found in layers for x in found if is_stateful(x)}.values():
            undo.enter_context(objects.replacing(one, "state_dict", Watch(one, answers)))
        return _outside_fsdp1(target).state_dict(), answers


@contextmanager
def filled(part: Any) -> Iterator[Any]:
    """Yields the state of a part, which loads only another state than that in the meantime."""
    answer, load = Answer(part, _ask(part)), part.load_state_dict

    def load_if_changed(state_dict: object, *args: object, **kwargs: object) -> object:
        if answer.is_just(state_dict):
            return nn.modules.module._IncompatibleKeys([], [])
        return load(state_dict, *args, **kwargs)

    with objects.replacing(part, "load_state_dict", load_if_changed):
        yield answer.result


def has_groups(value: object) -> bool:
    return isinstance(value, Optimizer) and isinstance(getattr(value, "param_groups", 0), list)


def _ask(value: Any, *args: object, **kwargs: object) -> Any:
    """ZeRO's own `state_dict` works only once the state has been gathered on one rank."""
    return zero.stepper(value).state_dict(*args, **kwargs)


def sharing(optimizer: Optimizer) -> list[Optimizer]:
    """An optimizer, and those inside it that have the very same `state`, from the outside in."""
    found, state = [optimizer], getattr(optimizer, "state", None)
    for one in found:
        inner = (v for _, v in objects.held(one) if isinstance(v, Optimizer))
        found += [v for v in inner if getattr(v, "state", ()) is state and v not in found]
    return found


def _outside_fsdp1(value: Any) -> Any:
    """A trainer's wrapper would have FSDP1 gather the state, so the optimizer itself is asked."""
    if not has_groups(value) or "state" in vars(value):
        return value
    parameters = (one for group in value.param_groups for one in group["params"])
    return sharing(value)[-1] if any(map(fsdp1.is_flattened, parameters)) else value


def is_inherited(value: object) -> bool:
    """Whether it is an optimizer that makes and loads its state dict just as torch's base does."""
    methods = ("state_dict", "load_state_dict")
    return all(
        getattr(type(value), name, None) is getattr(Optimizer, name) and name not in vars(value)
        for name in methods
    ) and not any(getattr(value, table, None) for table in _HOOK_TABLES)


def is_zero(value: object) -> bool:
    return zero.stepper(value) is not value
