"""An optimizer's groups, which Megatron saves without their members, and its step count."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from reshard.core import tree
from reshard.core.equality import all_same, same
from reshard.core.errors import ReshardError
from reshard.core.lazy import LazyTensor
from reshard.formats.frameworks import common
from reshard.naming import optimizers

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
# Each of these changes that rule.
_EXCEPTIONS = [
    "apply_wd_to_qk_layernorm",
    "embedding_init_method_std",
    "no_weight_decay_cond_type",
    "use_mup",
    "rmsnorm_weight_decay_mult",
    "wide_residual_learned_retention",
]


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
    if not _follow_the_rule(groups, args):
        return found | {"param_groups": groups}, [NO_MEMBERS] * bool(groups)
    for group in groups:
        group["params"] = [n for n, own in state.items() if _decays(n, own) == group["wd_mult"]]
    return found | {"param_groups": groups}, [BY_RULE]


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
    return (
        [group.get("wd_mult") for group in groups] in ([0, 1], [1, 0])
        and all(hasattr(args, key) for key in _OF_TRAINER)
        and all(
            getattr(args, key, None) is None or getattr(args, key) is False for key in _EXCEPTIONS
        )
    )


def _decays(name: str, state: Mapping[str, LazyTensor]) -> bool:
    return not name.endswith(".bias") and any(one.ndim > 1 for one in state.values())
