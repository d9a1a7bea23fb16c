"""`state_dict`: live state of any layout as whole CPU tensors under plain names."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from reshard.core import torch_bridge, tree
from reshard.core.arrays import Array
from reshard.core.lazy import LazyTensor, label_of
from reshard.naming.copies import Reader, Replicas, takes_first
from reshard.training.live import capture, entries
from reshard.training.live.models import Shards
from reshard.training.loading import sources
from reshard.training.loading.plan import Plan
from reshard.training.loading.report import judge
from reshard.training.transport import exchange, transfer
from reshard.training.transport.teams import Group, agree, attempt, team_for


def state_dict(
    state: object,
    *,
    rank0_only: bool = False,
    model: object = None,
    shards: Shards | None = None,
    replicas: Replicas = "equal",
    group: Group = None,
    collective: bool = True,
) -> Any:
    """A copy of `state` in the form that `save` stores, with whole tensors. Collective.

    With `rank0_only`, the other ranks get None and need no memory for it.
    """
    team, first = team_for(group, collective), takes_first(replicas)
    opened, agreed = agree(
        team,
        lambda: sources.Given(
            captured=capture.capture(entries.describe(state, model, shards), team)
        ),
        sources.Given.summary,
        sources.compare,
    )
    source = sources.resolve(
        opened, agreed, lambda: None, (), team, Reader(first=first, is_live=True)
    )
    plan = Plan("the state", {})
    made: dict[int, torch.Tensor] = {}

    def copy_of(leaf: object, tied: bool) -> Any:
        if not isinstance(leaf, LazyTensor):
            return tree.fetched(leaf)
        if id(leaf) not in made or not tied:
            made[id(leaf)] = plan.fresh(leaf, label_of(leaf))
        return torch_bridge.to_numpy(made[id(leaf)]) if isinstance(leaf, Array) else made[id(leaf)]

    def allocate() -> Any:
        source.copies.require_all()
        if rank0_only and team.rank:
            return None
        # Step counts that FSDP1 shares come apart, or a plain optimizer would add to one twice.
        return tree.map_leaves(
            source.index.tree, lambda v: copy_of(v, bool(getattr(v, "shape", 0)))
        )

    result, _ = agree(
        team, allocate, lambda _: plan.findings, lambda all_: judge(all_, plan.where, True, ())
    )
    if found := source.copies.warnings(tensor for _, tensor in tree.tensors(source.index.tree)):
        attempt(team, lambda: warnings.warn(found[0], stacklevel=1))
    exchange.run(team, transfer.batches(plan.wants), source.offered)
    return result
