"""`rekey_optimizer`: an optimizer's state dict from ids to names, or from names to ids."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch

from reshard.core import tree
from reshard.core.errors import MismatchError, UnsupportedError, count, extended, listing
from reshard.core.index import Index
from reshard.core.lazy import LazyTensor
from reshard.core.revive import Reviver
from reshard.naming import group_settings, positions, targets
from reshard.naming.choices import Choices
from reshard.naming.optimizers import StoredOptimizer
from reshard.naming.placing import Absent
from reshard.naming.resolution import Resolution
from reshard.naming.targets import MODEL, OPTIMIZER, Target
from reshard.offline import checkpoint
from reshard.training.live import census, entries
from reshard.training.live.objects import is_stateful

_WHERE = "rekey_optimizer"
_SLICES = (
    "Under FSDP1, optimizer.state_dict() holds one rank's slices. reshard.state_dict gives the "
    "whole state, by name."
)


class _Carried(LazyTensor):
    """Stands for a torch tensor while the keys around it change."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tuple(tensor.shape), np.dtype("uint8"), ())
        self.tensor = tensor

    def numpy(self) -> np.ndarray:
        return np.asarray(self.tensor.tolist())

    def torch(self) -> torch.Tensor:
        return self.tensor


def rekey_optimizer(
    saved: Mapping[str, Any],
    *,
    to: Literal["names", "ids"],
    model: object,
    optimizer: object = None,
    optimizer_names: object = None,
) -> dict[str, Any]:
    """Returns an optimizer's state dict with parameter names in place of ids, or the reverse.

    The tensors are those of `saved`, and are not copied.

    Args:
        saved: The optimizer's state dict. Pass the whole checkpoint instead to have its weights
            checked for a changed order of parameters.
        to: `"names"`, or `"ids"` for what `optimizer.load_state_dict` takes.
        model: The module that names the parameters.
        optimizer: The optimizer, built as it was when saving. It is needed if there are several
            parameter groups, since the model does not show their order.
        optimizer_names: For optimizer state that is keyed by id: the stored name of each parameter,
            in the order of the saved groups. `"position"` says instead that the model's parameters
            are still in the saved order. For several optimizers, pass a dict of these by entry.
    """
    if to not in ("names", "ids"):
        raise UnsupportedError(f'to= must be "names" or "ids", not {to!r}.')
    described = entries.describe({MODEL: model} | ({OPTIMIZER: optimizer} if optimizer else {}))
    if optimizer is None:
        target, own = targets.of_outline(census.outline_of([model])), None
    elif stepping := described.optimizers.get((OPTIMIZER,)):
        target, own = census.target_of(described), stepping[0].optimizer.param_groups
    else:
        raise UnsupportedError(
            'optimizer= must be a torch optimizer, whose state dict has "state" and '
            '"param_groups".',
            where=_WHERE,
        )
    try:
        stored = _named(_resolution(saved), target, optimizer_names, own is None, to)
    except MismatchError as error:
        slots = (s for w in described.weights.values() for m in w.models for s in m.slots.values())
        if any(slot.member for slot in slots):
            raise extended(error, _SLICES) from None
        raise
    if to == "ids":
        if (live := target.optimizers[OPTIMIZER,]).groups is None:
            raise UnsupportedError(
                'to="ids" takes one optimizer, and optimizer= has several.',
                "Call rekey_optimizer once for each.",
                _WHERE,
            )
        stored = group_settings.with_ids(stored, live, own)
    return Reviver({}, lambda tensor: tensor.torch())(stored.as_tree(), _WHERE)


def _resolution(saved: object) -> Resolution:
    if isinstance(saved, checkpoint.Checkpoint):
        return checkpoint.opened(saved).names
    root = tree.map_leaves(tree.plain(saved), lambda v: v.state_dict() if is_stateful(v) else v)
    root = tree.map_leaves(root, lambda v: _Carried(v) if torch.is_tensor(v) else v)
    return Resolution(Index(root, "memory", _WHERE), None, Choices())


def _named(
    source: Resolution, target: Target, given: object, model_alone: bool, to: str
) -> StoredOptimizer:
    if not source.optimizer_paths:
        raise UnsupportedError(
            f'{_WHERE} takes a dict with "state" and "param_groups", or a checkpoint that has one.',
            "Pass what optimizer.state_dict() returned.",
        )
    for stored in map(source.stored_optimizer, source.optimizer_paths if model_alone else ()):
        has_names = stored.by_name or given or any("param_names" in g for g in stored.groups)
        if len(stored.groups) > 1 and (to == "ids" or not has_names):
            raise MismatchError(
                f"the state has {count(len(stored.groups), 'group')}, and the model does not show "
                "which parameter has which id.",
                "Pass optimizer=, built as it was when saving.",
                _WHERE,
            )
    placed = source.onto(target, Choices(optimizer_names=given))
    for path, error in placed.faults.items():
        if path == (OPTIMIZER,) or not isinstance(error, Absent):
            raise error
    _, named = placed.optimizers[OPTIMIZER,][0]
    stored, shapes = named.stored, target.optimizers[OPTIMIZER,].shapes
    cause = positions.misfit(stored, {name: name for name in stored.state}, shapes)
    if named.unexpected:
        cause = f"there is state for parameters that the target lacks: {listing(named.unexpected)}"
    if cause:
        raise MismatchError(
            f"{cause}.",
            "Pass the model and optimizer that it was saved from, or take the state whole with "
            "reshard.state_dict.",
            _WHERE,
        )
    return stored
