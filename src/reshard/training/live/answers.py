"""Asking an object for its state dict, while watching whom it asks in turn.

That tells a wrapper from an owner, and shows where each inner state dict ends up, whatever the
classes are.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from reshard.core import torch_bridge, tree
from reshard.core.equality import same
from reshard.core.errors import UnsupportedError
from reshard.naming.names import EXTRA_STATE
from reshard.training.layouts import fsdp1, wrappers, zero
from reshard.training.layouts.dtensor import is_dtensor
from reshard.training.live import objects
from reshard.training.live.objects import is_stateful

_HOOK_TABLES = (
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)


class Answer:
    """What an object's `state_dict()` returned."""

    def __init__(self, value: object, result: object) -> None:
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


class Recorder:
    """Stands in for an object's `state_dict`, and notes what that returns."""

    def __init__(self, value: object, answers: list[Answer]) -> None:
        self._value, self._answers = value, answers
        self._own = getattr(value, "__dict__", {}).get("state_dict")

    def __call__(self, *args: object, **kwargs: object) -> object:
        with objects.replacing(self._value, "state_dict", self._own):  # it may return `vars(self)`
            result = _ask(self._value, *args, **kwargs)
        self._answers.append(Answer(self._value, result))
        return result


def record(target: object, watched: Iterable[object]) -> tuple[Any, list[Answer]]:
    """The state dict of `target`, and the answers on the way to it, the innermost first."""
    if is_inherited(target):  # there is nothing to learn from asking
        nothing: dict = {}
        return nothing, [Answer(target, nothing)]
    answers: list[Answer] = []
    layers = (wrappers.layers(one) if isinstance(one, nn.Module) else [one] for one in watched)
    # A data loader draws a seed if asking for its state is what starts it.
    with torch.random.fork_rng(devices=[]), ExitStack() as undo:
        for one in {id(x): x for found in layers for x in found if is_stateful(x)}.values():
            undo.enter_context(objects.replacing(one, "state_dict", Recorder(one, answers)))
        return _outside_fsdp1(target).state_dict(), answers


@contextmanager
def lending() -> Iterator[Callable[[Any], Any]]:
    """Yields a function from a part that is filled already to its state, for its owner to load.

    A module's state dict shares the module's memory. What the owner keeps of it becomes a copy.
    """
    lent: list[weakref.ref[torch.Tensor]] = []

    def lend(part: object) -> Any:
        state = undo.enter_context(_filled(part))
        if isinstance(part, nn.Module) and isinstance(state, dict):
            own = {id(_local(one)) for one in chain(part.parameters(), part.buffers())}
            found = (_local(v) for k, v in state.items() if not str(k).endswith(EXTRA_STATE))
            lent.extend(weakref.ref(one) for one in found if _is_plain(one) and id(one) not in own)
        return state

    with ExitStack() as undo:
        yield lend
    for kept in (one for ref in lent if (one := ref()) is not None):
        kept.data = kept.data.clone()


def _local(value: Any) -> Any:
    return value.to_local() if is_dtensor(value) else value


def _is_plain(value: object) -> bool:
    return torch.is_tensor(value) and not is_lazy(value) and torch_bridge.is_plain(value)


@contextmanager
def _filled(part: Any) -> Iterator[Any]:
    """Yields the state of a part, whose load of it does nothing while the part still has it."""
    answer, load = Answer(part, _ask(part)), part.load_state_dict
    before = _sketch(answer.result)

    def load_if_changed(state_dict: object, *args: object, **kwargs: object) -> object:
        if answer.is_just(state_dict):
            is_intact = same(before, _sketch(state_dict))
            if is_intact and (isinstance(part, nn.Module) or same(before, _sketch(_ask(part)))):
                return nn.modules.module._IncompatibleKeys([], [])
            if not is_intact or is_zero(part):
                raise UnsupportedError(
                    f"A load_state_dict resets a {type(part).__name__} that reshard has already "
                    "loaded.",
                    "Take the reset out, or put that object in the state by itself.",
                )
        return load(state_dict, *args, **kwargs)

    with objects.replacing(part, "load_state_dict", load_if_changed):
        yield answer.result


def _sketch(state: object) -> list[object]:
    """Its numbers, and the first of each tensor's, which show a reset at no cost in memory."""
    found: list[object] = []
    for _, leaf in tree.leaves(state):
        if _is_plain(leaf := _local(leaf)):
            has_first = leaf.is_floating_point() and leaf.element_size() > 1 and leaf.numel()
            leaf = leaf[(0,) * leaf.ndim].item() if has_first and not leaf.is_meta else None
        found.append(leaf if isinstance(leaf, int | float) else None)
    return found


def has_groups(value: object) -> bool:
    return isinstance(value, Optimizer) and isinstance(getattr(value, "param_groups", 0), list)


def _ask(value: object, *args: object, **kwargs: object) -> object:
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
