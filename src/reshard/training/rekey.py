"""`rekey_optimizer`: an optimizer's state dict from ids to names, or from names to ids."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from reshard.core import tree
from reshard.core.errors import MismatchError, UnsupportedError, count, extended, listing
from reshard.core.lazy import LazyTensor
from reshard.core.revive import Reviver
from reshard.naming import optimizer_matching, optimizers
from reshard.naming.optimizer_matching import TARGET_SETTINGS, Outlook
from reshard.naming.optimizers import StoredOptimizer
from reshard.training.live import census, entries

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
    model: Any,
    optimizer: Any = None,
    optimizer_names: Any = None,
) -> dict[str, Any]:
    """The state dict `saved` under plain names, or under the ids of `optimizer`'s own order.

    Only keys change: the tensors are those of `saved`. With more than one group it needs
    `optimizer`, built as it was when saving, since the model alone does not give the order.
    """
    if to not in ("names", "ids"):
        raise UnsupportedError(f'to is "names" or "ids", not {to!r}.')
    node = tree.map_leaves(tree.plain(saved), lambda v: _Carried(v) if torch.is_tensor(v) else v)
    if not optimizers.is_optimizer(node):
        raise UnsupportedError(
            f'{_WHERE} takes a dict with "state" and "param_groups".',
            "Pass the optimizer's own entry of the checkpoint.",
        )
    stored = optimizers.read(node, _WHERE)
    live, groups = _target(model, optimizer)
    has_names = stored.by_name or optimizers.stated_names(stored, optimizer_names) is not None
    if optimizer is None and len(stored.groups) > 1 and (to == "ids" or not has_names):
        raise MismatchError(
            f"the state has {count(len(stored.groups), 'group')}, and ids run group by group, in "
            "an order that the model does not show.",
            "Pass optimizer=, built as it was when saving.",
            _WHERE,
        )
    try:
        named = optimizer_matching.name(stored, live, optimizer_names)
    except MismatchError as error:
        models = entries.describe({"model": model}).weights.get(("model",))
        if models and any(slot.member for one in models.models for slot in one.slots.values()):
            raise extended(error, _SLICES) from None
        raise
    if named.unexpected:
        raise MismatchError(
            f"there is state for parameters that the target lacks: {listing(named.unexpected)}.",
            "Pass the model and optimizer that it was saved from.",
            _WHERE,
        )
    for name, values in named.stored.state.items():
        if (key := optimizers.misfit_of(values, live.shapes[name])) is not None:
            raise MismatchError(
                f"the {key} of {name} has the shape {values[key].shape}, and the parameter "
                f"{live.shapes[name]}.",
                "Pass the model that it was saved from, or take the state whole with "
                "reshard.state_dict.",
                _WHERE,
            )
    result = named.stored if to == "names" else _with_ids(named.stored, live, groups)
    return Reviver({}, lambda tensor: tensor.torch())(result.as_tree(), _WHERE)


def _target(model: Any, optimizer: Any) -> tuple[Outlook, list[dict[str, Any]] | None]:
    if optimizer is not None:
        described = entries.describe({"optimizer": optimizer}, model).optimizers
        if not described:
            raise UnsupportedError("optimizer= is not an optimizer of torch's kind.", where=_WHERE)
        live = described["optimizer",]
        return census.outlook(live), live[0].optimizer.param_groups
    outline = census.outline(entries.describe({"model": model}))
    if outline is None:
        raise UnsupportedError("model= is not a module.", where=_WHERE)
    own = [weight for weight in outline.weights if weight.is_parameter and not weight.tied_to]
    return Outlook(
        (tuple(weight.name for weight in own),),
        {weight.name: weight.shape for weight in own},
        frozenset(weight.name for weight in own if not weight.trainable),
        {w.name: w.tied_to for w in outline.weights if w.is_parameter and w.tied_to},
    ), None


def _with_ids(
    stored: StoredOptimizer, live: Outlook, own: list[dict[str, Any]] | None
) -> StoredOptimizer:
    if live.groups is None:
        raise UnsupportedError("ids belong to one optimizer. Rekey for each in turn.", where=_WHERE)
    known = set(stored.members)
    groups = [
        [n for n in g if own is not None or n in known or n not in live.frozen] for g in live.groups
    ]
    sources = optimizer_matching.group_sources(stored, groups)
    absent = [name for group in groups for name in group if name not in known | live.frozen]
    if absent or sources is None:
        cause = f"it has nothing for {listing(absent)}" if absent else "its groups list no members"
        raise MismatchError(
            f"{cause}.",
            "Pass the optimizer that it was saved from, or use reshard.load with strict=False or "
            'hyperparameters="keep".',
            _WHERE,
        )
    regrouped = []
    for number, (members, found) in enumerate(zip(groups, sources)):
        base = optimizers.settings(own[number]) if own else optimizers.settings(stored.groups[0])
        kept = {key: base[key] for key in TARGET_SETTINGS if key in base}
        settings = optimizer_matching.settings_of(stored, found, number)
        regrouped.append({**base, **settings, **kept, "params": members})
    ids = {name: number for number, name in enumerate(n for group in groups for n in group)}
    return replace(stored, groups=regrouped).rekeyed(ids)
