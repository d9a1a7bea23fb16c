"""A live optimizer, with its parameters under their names in the model."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from reshard.core.errors import MismatchError, UnsupportedError, count
from reshard.naming.names import join
from reshard.naming.optimizers import SCALAR_STATE, boxed
from reshard.training.layouts import zero
from reshard.training.layouts.tensors import is_distributed
from reshard.training.live.models import Model, Slot

_HOOK_TABLES = (
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)


@dataclass(frozen=True, eq=False)
class Parameter:
    """One tensor that the optimizer steps."""

    tensor: torch.Tensor
    slots: dict[str, Slot]  # by name: one, or all those in an FSDP1 flat parameter
    #: False where another rank keeps the state: ZeRO's partition, or an empty slice under FSDP1.
    has_state_here: bool
    is_flat: bool

    def is_laid_out_alike(self, key: Hashable, value: object) -> bool:
        """Whether a piece of state has one element for each element of the parameter."""
        if not isinstance(value, torch.Tensor) or key in SCALAR_STATE:
            return False
        same_kind = is_distributed(value) == is_distributed(self.tensor)
        return same_kind and value.shape == self.tensor.size()


@dataclass(frozen=True)
class LiveOptimizer:
    optimizer: Optimizer
    stepper: Optimizer  # the one that holds the state
    groups: list[list[Parameter]]
    names: list[list[str]]  # of each group, in the order that an unwrapped optimizer would have
    aliases: dict[str, str]  # a tied parameter's other names, to the one that is used
    #: Its `state_dict()`, if it has a way of its own to make or load one.
    custom: dict[str, Any] | None

    @property
    def parameters(self) -> Iterator[Parameter]:
        return (parameter for group in self.groups for parameter in group)

    @property
    def slots(self) -> dict[str, Slot]:
        return {name: slot for one in self.parameters for name, slot in one.slots.items()}

    @property
    def loose(self) -> dict[Any, object]:
        """What it keeps in its state under no parameter."""
        if self.custom is None:
            return {k: v for k, v in self.stepper.state.items() if not isinstance(k, torch.Tensor)}
        ids = {key for group in self.custom["param_groups"] for key in group["params"]}
        return {key: value for key, value in self.custom["state"].items() if key not in ids}

    def states(self) -> Iterator[tuple[Parameter, Mapping[Any, Any]]]:
        """The state that each parameter has now. Looking creates none."""
        if self.custom is None:
            return ((one, boxed(self.stepper.state.get(one.tensor, {}))) for one in self.parameters)
        ids = [key for group in self.custom["param_groups"] for key in group["params"]]
        return zip(self.parameters, (boxed(self.custom["state"].get(key, {})) for key in ids))


def describe(
    optimizers: Sequence[Optimizer], owners: Mapping[str, list[Model]], entry: str
) -> list[LiveOptimizer]:
    """Nothing, if their state dicts are not of torch's kind, and so can only be taken as they are.

    `owners` has the models in which the parameters may be found, by entry.
    """
    customs = [_custom_state(optimizer) for optimizer in optimizers]
    if not all(c is None or _is_standard(c, o) for c, o in zip(customs, optimizers)):
        return []
    stepped = {id(p) for one in optimizers for group in one.param_groups for p in group["params"]}
    named = _names(stepped, owners, entry)
    return [_describe(one, named, custom) for one, custom in zip(optimizers, customs)]


def _custom_state(optimizer: Optimizer) -> Any:
    if zero.stepper(optimizer) is not optimizer:
        return None
    cls = type(optimizer)
    inherited = all(
        getattr(cls, m) is getattr(Optimizer, m) for m in ("state_dict", "load_state_dict")
    )
    if inherited and not any(getattr(optimizer, table, None) for table in _HOOK_TABLES):
        return None
    return optimizer.state_dict()


def _is_standard(saved: object, optimizer: Optimizer) -> bool:
    if not (isinstance(saved, dict) and "state" in saved and "param_groups" in saved):
        return False
    keys = [group.get("params", ()) for group in saved["param_groups"]]
    lengths = [len(group["params"]) for group in optimizer.param_groups]
    return list(map(len, keys)) == lengths and all(type(k) is int for ids in keys for k in ids)


def _names(
    stepped: set[int], owners: Mapping[str, list[Model]], entry: str
) -> list[tuple[str, Slot]]:
    """Plain names if one model has all the parameters, and else names that begin with an entry."""
    found = {
        key: [(n, s) for model in owner for n, s in model.slots.items() if id(s.tensor) in stepped]
        for key, owner in owners.items()
    }
    for named in found.values():
        if len({id(slot.tensor) for name, slot in named if name}) == len(stepped):
            return named
    named = [(join(key, name), slot) for key, pairs in found.items() for name, slot in pairs]
    if nameless := len(stepped) - len({id(slot.tensor) for _, slot in named}):
        raise MismatchError(
            f"The optimizer {entry!r} has {count(nameless, 'parameter')} that no model in the "
            "state has, and its state is kept by name.",
            "Put the model in the state too, or pass it as model=. Build the optimizer after "
            "wrapping the model. For fp32 master copies, add a dict of them, under the model's "
            "names, to the state.",
        )
    return named


def _describe(optimizer: Optimizer, named: list[tuple[str, Slot]], custom: Any) -> LiveOptimizer:
    stepper = zero.stepper(optimizer)
    mine = {id(tensor) for group in stepper.param_groups for tensor in group["params"]}
    slots: dict[int, dict[str, Slot]] = {}
    first: dict[Hashable, str] = {}
    aliases = {}
    for name, slot in named:
        if first.setdefault(slot.member or id(slot.tensor), name) == name:
            slots.setdefault(id(slot.tensor), {})[name] = slot
        else:
            aliases[name] = first[slot.member or id(slot.tensor)]
    order = {name: number for number, name in enumerate(first.values())}
    groups, names = [], []
    for group in optimizer.param_groups:
        groups.append([_parameter(p, slots[id(p)], id(p) in mine) for p in group["params"]])
        names.append([name for parameter in groups[-1] for name in parameter.slots])
        if any(parameter.is_flat for parameter in groups[-1]):
            names[-1].sort(key=order.__getitem__)
    if custom is not None and any(one.is_flat for group in groups for one in group):
        _require_no_extras(custom)
    return LiveOptimizer(optimizer, stepper, groups, names, aliases, custom)


def _parameter(tensor: torch.Tensor, slots: dict[str, Slot], is_mine: bool) -> Parameter:
    member = next(iter(slots.values())).member
    is_flat = member is not None and member.is_flat
    # FSDP1 gives an empty slice no gradient, so a step count there would go stale.
    idle = member is not None and not is_flat and not member.held
    return Parameter(tensor, slots, is_mine and not idle, is_flat)


def _require_no_extras(saved: dict[str, Any]) -> None:
    extras = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
    if any(isinstance(value, list | torch.Tensor) for value in extras.values()):
        raise UnsupportedError(
            f"The optimizer keeps {', '.join(map(str, extras))} beside its state, by FSDP's flat "
            "parameters, which have no names.",
            "Wrap with use_orig_params=True.",
        )
