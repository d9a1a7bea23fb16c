"""A live optimizer, with its parameters under their names in the model."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from reshard.core.errors import MismatchError, UnsupportedError, count
from reshard.naming.names import join
from reshard.naming.optimizers import boxed, extras_of, is_count
from reshard.training.layouts import zero
from reshard.training.layouts.tensors import is_distributed
from reshard.training.live import answers
from reshard.training.live.holders import Holder
from reshard.training.live.models import Model, Slot


@dataclass(eq=False, slots=True)
class Parameter:
    """One tensor that the optimizer steps."""

    tensor: torch.Tensor
    slots: dict[str, Slot]  # by name: one, or all those in an FSDP1 flat parameter
    #: False where another rank keeps the state: ZeRO's partition, or an empty slice under FSDP1.
    has_state_here: bool
    is_flat: bool

    def is_laid_out_alike(self, key: Hashable, value: object) -> bool:
        """Whether a piece of state has one element for each element of the parameter."""
        if not isinstance(value, torch.Tensor) or is_count(key, shape := value.shape):
            return False
        return shape == self.tensor.size() and is_distributed(value) == is_distributed(self.tensor)


@dataclass(frozen=True)
class LiveOptimizer:
    holder: Holder
    optimizer: Optimizer  # the outermost, whose groups the program sees
    stepper: Optimizer  # the one that holds the state
    groups: list[list[Parameter]]
    names: list[list[str]]  # of each group, in the order that an unwrapped optimizer would have
    aliases: dict[str, str]  # a tied parameter's other names, to the one that is used

    @property
    def custom(self) -> dict[str, Any] | None:
        """Its `state_dict()`, if it has a way of its own to make or load one."""
        return None if self.holder.is_direct else self.holder.own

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
            found = {k: v for k, v in self.stepper.state.items() if not torch.is_tensor(k)}
            return found and self.holder.references.written(found)
        ids = {key for group in self.custom["param_groups"] for key in group["params"]}
        return {key: value for key, value in self.custom["state"].items() if key not in ids}

    def states(self) -> Iterator[tuple[Parameter, Mapping[Any, Any]]]:
        """The state that each parameter has now. Looking creates none."""
        if self.custom is None:
            return ((one, boxed(self.stepper.state.get(one.tensor, {}))) for one in self.parameters)
        ids = [key for group in self.custom["param_groups"] for key in group["params"]]
        return zip(self.parameters, (boxed(self.custom["state"].get(key, {})) for key in ids))


def is_standard(holder: Holder) -> bool:
    """Whether an object's state dict is an optimizer's of torch's kind, perhaps with more in it."""
    if not holder.optimizers or not (optimizers := _optimizers(holder)):
        return False
    if holder.is_direct:
        return True
    if not (isinstance(saved := holder.saved, dict) and {"state", "param_groups"} <= saved.keys()):
        return False
    keys = [group.get("params", ()) for group in saved["param_groups"]]
    lengths = [len(group["params"]) for group in optimizers[0].param_groups]
    return list(map(len, keys)) == lengths and all(type(k) is int for ids in keys for k in ids)


def describe(
    holders: Sequence[Holder], owners: Mapping[str, list[Model]], entry: str
) -> list[LiveOptimizer]:
    """For holders that are standard. `owners` has the models with the parameters, by entry."""
    groups = [group for one in holders for group in _optimizers(one)[0].param_groups]
    named = _names({id(p) for group in groups for p in group["params"]}, owners, entry)
    return [_describe(one, named) for one in holders]


def _optimizers(holder: Holder) -> list[Optimizer]:
    return [one for one in holder.layers if any(one is x for x in holder.optimizers)]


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
            "state has, so reshard has no names for them.",
            "Put the model in the state too, or pass it as model=. Build the optimizer after "
            "wrapping the model. For fp32 master copies, add a dict of them, under the model's "
            "names, to the state.",
        )
    return named


def _describe(holder: Holder, named: list[tuple[str, Slot]]) -> LiveOptimizer:
    optimizer, stepper = _optimizers(holder)[0], zero.stepper(_optimizers(holder)[-1])
    is_partitioned = any(map(answers.is_zero, holder.layers))
    held = (stepper if is_partitioned else optimizer).param_groups
    mine = {id(tensor) for group in held for tensor in group["params"]}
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
    if any(one.is_flat for group in groups for one in group):
        _require_no_extras(holder.own)
    return LiveOptimizer(holder, optimizer, stepper, groups, names, aliases)


def _parameter(tensor: torch.Tensor, slots: dict[str, Slot], is_mine: bool) -> Parameter:
    member = next(iter(slots.values())).member
    is_flat = member is not None and member.is_flat
    # FSDP1 gives an empty slice no gradient, so a step count there would go stale.
    idle = member is not None and not is_flat and not member.held
    return Parameter(tensor, slots, is_mine and not idle, is_flat)


def _require_no_extras(saved: dict[str, Any]) -> None:
    extras = extras_of(saved)
    if any(isinstance(value, list | torch.Tensor) for value in extras.values()):
        raise UnsupportedError(
            f"The optimizer keeps {', '.join(map(str, extras))} beside its state, in the order of "
            "FSDP's flat parameters, which have no names.",
            "Wrap with use_orig_params=True.",
        )
