"""`state_dict`: live state of any layout as whole CPU tensors under plain names."""

from __future__ import annotations

from itertools import chain
from typing import Any

import torch

from reshard.core import notices, torch_bridge, tree
from reshard.core.arrays import Array
from reshard.core.lazy import LazyTensor, label_of
from reshard.core.team import agree
from reshard.naming.copies import Reader, Replicas, takes_first
from reshard.training.layouts import subclass
from reshard.training.live import capture, entries
from reshard.training.live.models import Shards
from reshard.training.loading import sources
from reshard.training.loading.plan import Plan
from reshard.training.loading.report import judge
from reshard.training.transport import exchange, transfer
from reshard.training.transport.teams import Group, team_for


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
    """Gathers `state` into full CPU tensors under plain names, and returns what `save` would
    store.

    Every rank calls it. A `PerRank` becomes the list of the ranks' values.

    Args:
        state: A module, or a dict of entries such as `{"model": model, "optimizer": optimizer}`.
        rank0_only: `True` gives the result to the first rank only. The others get `None`, and need
            no memory for it.
        model: The module, or list of modules, that names the parameters of an optimizer whose model
            is not in `state`.
        shards: Declares plain tensors that you split by hand, as `{name: (full shape, this rank's
            offsets)}`. A parameter's optimizer state is taken to be split the same way.
        replicas: `"first"` takes the lowest rank's copy of tensors that differ between ranks. By
            default, parameters that differ are an error, and a save keeps each rank's buffers and
            optimizer state.
        group: The process group whose ranks make the call together. By default all ranks, once
            `torch.distributed` is initialised.
        collective: `False` makes this rank act alone, without the others.
    """
    team = team_for(group, collective)

    def describe() -> sources.Given:
        takes_first(replicas)
        return sources.Given(captured=capture.capture(entries.describe(state, model, shards), team))

    opened, agreed = agree(team, describe, sources.Given.summary, sources.compare)
    reader = Reader(first=replicas == "first", is_live=True)
    source = sources.resolve(opened, agreed, lambda: None, (), team, reader)
    plan = Plan("the state", subclass.classes_in(source.index.tree))
    plan.is_from_live = True
    made: dict[int, torch.Tensor] = {}

    def copy_of(leaf: object, tied: bool) -> object:
        if not isinstance(leaf, LazyTensor):
            return tree.fetched(leaf)
        if id(leaf) not in made or not tied:
            made[id(leaf)] = plan.fresh(leaf, label_of(leaf))
        return torch_bridge.to_numpy(made[id(leaf)]) if isinstance(leaf, Array) else made[id(leaf)]

    def allocate() -> Any:
        source.copies.require_all()
        for text in source.copies.warnings(one for _, one in tree.tensors(source.index.tree)):
            notices.warn(text, team.rank)
        if rank0_only and team.rank:
            return None
        # Step counts that FSDP1 shares come apart, or a plain optimizer would add to one twice.
        return tree.map_leaves(
            source.index.tree, lambda v: copy_of(v, bool(getattr(v, "shape", 0)))
        )

    result, _ = agree(
        team, allocate, lambda _: plan.findings, lambda all_: judge(all_, plan.where, True, ())
    )
    exchange.run(team, chain(*plan.readings, transfer.batches(plan.wants)), source.offered)
    return result
