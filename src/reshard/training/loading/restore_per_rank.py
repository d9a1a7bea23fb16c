"""Planning the load of a `PerRank`."""

from __future__ import annotations

import torch

from reshard.core import tree
from reshard.core.errors import MismatchError, count, printable
from reshard.core.index import Index
from reshard.core.team import Team
from reshard.core.values import RankValues
from reshard.naming.lookup import Found
from reshard.training.live.generators import is_generator
from reshard.training.live.holders import Holder
from reshard.training.live.per_rank import RNG, PerRank, generators_in
from reshard.training.loading.plan import Stage
from reshard.training.loading.restore_objects import ObjectRestorer
from reshard.training.loading.restore_values import Rebuilder
from reshard.training.transport.teams import position_in


def restore(
    objects: ObjectRestorer,
    marked: PerRank,
    holder: Holder | None,
    found: Found,
    index: Index,
    team: Team,
) -> None:
    plan, entry = objects.plan, objects.entry
    rank, size = (team.rank, team.size) if marked.group is None else position_in(marked.group)
    ranks = {len(node) for node in _rank_values(found.node)}
    saved = max(ranks) if ranks else index.world_size or 1
    if not ranks and marked.group is not None and saved == team.size:
        saved = size  # one value for all, from a job of the same size
    stage = Stage.RANDOM if isinstance(marked, RNG) else Stage.OBJECTS
    like = marked.value if torch.is_tensor(marked.value) or is_generator(marked.value) else None

    def put(state: object) -> None:
        if holder is None:
            marked.value = state
        else:
            objects.hand_over(holder, state)

    if saved == size and len(ranks) <= 1:
        stored = Found(found.label, _of_rank(found.node, rank))
        if holder is not None and holder.holds_trained:
            own = objects.build(holder, stored)
        else:
            own = Rebuilder(plan)(stored.node, stored.label, like)
        if isinstance(marked, RNG):
            generators_in(own, f"{plan.where}: {stored.label}")
        plan.then(stage, lambda: put(own))
        return
    change = f'"{printable(entry)}" was saved by {count(saved, "rank")}, and there are {size} now'
    if marked.on_resize == "error":
        raise MismatchError(
            f"{change}.",
            'Give its PerRank on_resize="fresh" to leave it as it is, or a function from the list '
            "of saved values to this rank's.",
            plan.where,
        )
    if marked.on_resize == "fresh":
        plan.findings.left.append(entry)
        if isinstance(marked, RNG):
            plan.findings.warnings.append(
                f"{plan.where}: {change}, so it is not restored. The random generators keep their "
                "current state."
            )
        return
    resize = marked.on_resize
    every = [
        Rebuilder(plan, early=True)(_of_rank(found.node, r), found.label) for r in range(saved)
    ]

    def choose() -> None:
        chosen = resize(every)
        plan.then(stage, lambda: put(chosen))

    plan.checks.append(choose)


def _rank_values(node: object) -> list[RankValues]:
    """Per-rank files keep apart only the leaves that differ, so these may lie at any depth."""
    if isinstance(node, RankValues):
        return [node]
    return [found for _, child in tree.children(node) for found in _rank_values(child)]


def _of_rank(node: object, rank: int) -> object:
    if isinstance(node, RankValues):
        return node[rank]
    if not tree.is_container(node):
        return node
    return tree.rebuilt(node, [(key, _of_rank(child, rank)) for key, child in tree.children(node)])
