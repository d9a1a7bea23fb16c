"""An optimizer's groups, which Megatron saves without their members, and its step count."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from reshard.core import tree
from reshard.core.equality import all_same, same
from reshard.core.errors import ReshardError
from reshard.core.lazy import LazyTensor
from reshard.core.values import Opaque, fields
from reshard.formats.frameworks import common
from reshard.naming import optimizers
from reshard.naming.evidence import ASSUMED, Evidence

NO_MEMBERS = (
    "Megatron does not record which group each parameter was in. "
    'Load this optimizer with hyperparameters="keep".'
)
BY_RULE = (
    "The optimizer's groups are those that Megatron-LM builds from these args: vectors and biases "
    "are in the one without weight decay."
)
# What Megatron's scheduler makes a group's `lr` and `weight_decay` of. No step reads these.
_FOR_SCHEDULER = {"wd_mult", "lr_mult", "max_lr", "min_lr", "is_decoupled_lr", "default_config"}
# These show that the args are the trainer's, which builds its groups by one rule.
_OF_TRAINER = "weight_decay", "decoupled_lr"
# Each of these changes that rule. So may any arg about weight decay, such as a fork adds.
_EXCEPTIONS = re.compile(
    r"embedding_init_method_std|use_mup|wide_residual_learned_retention"
    r"|(.*_)?(wd|weight_decay|no_decay)(_.*)?"
)
# These say how much decay there is and how it is applied, and not to what.
_AMOUNTS = re.compile(r"(start_|end_|(use_)?decoupled_)?weight_decay(_incr_style)?|wd_incr_steps")


def optimizer(
    state: Mapping[str, Mapping[str, LazyTensor]], saved: list[Any], args: object
) -> tuple[dict[str, Any], list[str]]:
    """The state dict, and its notes. `saved` has what each rank's optimizers kept besides."""
    try:
        fetched = tree.fetched(saved)
    except ReshardError as error:
        return common.unavailable(error), []
    every = [tree.get(fetched, path) for path in optimizers.find(fetched)]
    stored = [group for one in every for group in one["param_groups"]]
    steps = [one.get("state", {}).get("common_step") for one in every]
    steps = [step for step in steps + [group.get("step") for group in stored] if step is not None]
    counted = {"step": steps[0]} if steps and all_same(steps) else {}
    groups = _distinct(stored, counted)
    found = {"state": {name: counted | dict(own) for name, own in state.items() if own}}
    plain = [{k: v for k, v in one.items() if k not in _FOR_SCHEDULER} for one in groups]
    if groups[1:] and all_same(plain):  # so it does not matter who was in which
        groups = plain[:1]
    if len(groups) == 1:
        return found | {"param_groups": [groups[0] | {"params": list(state)}]}, []
    members = [[n for n in state if _decays(n, state[n]) == one.get("wd_mult")] for one in groups]
    # Megatron makes a group only for a parameter, so an empty one shows another rule.
    if not (_follow_the_rule(groups, args) and all(members)):
        return found | {"param_groups": groups}, [NO_MEMBERS] * bool(groups)
    groups = [group | {"params": names} for group, names in zip(groups, members)]
    return Evidence(groups=ASSUMED).on(found | {"param_groups": groups}), [BY_RULE]


def _distinct(stored: list[dict[str, Any]], counted: dict[str, Any]) -> list[dict[str, Any]]:
    """Ranks repeat a group, and so do experts. Some optimizers count no step in an empty one."""
    counted = counted if any("step" in group for group in stored) else {}
    found: list[dict[str, Any]] = []
    for group in (optimizers.settings(group) | counted for group in stored):
        if group.get("is_expert_parallel"):
            group["is_expert_parallel"] = False
        if not any(same(group, other) for other in found):
            found.append(group)
    return found


def _follow_the_rule(groups: list[dict[str, Any]], args: object) -> bool:
    given = fields(args) if isinstance(args, Opaque) else getattr(args, "__dict__", {})
    are_set = (str(key) for key, value in given.items() if value is not None and value is not False)
    return (
        [group.get("wd_mult") for group in groups] in ([0, 1], [1, 0])
        and all(key in given for key in _OF_TRAINER)
        and not any(_EXCEPTIONS.fullmatch(key) and not _AMOUNTS.fullmatch(key) for key in are_set)
    )


def _decays(name: str, state: Mapping[str, LazyTensor]) -> bool:
    return not name.endswith(".bias") and any(one.ndim > 1 for one in state.values())
