"""Planning the load of a `Companion`."""

from __future__ import annotations

from typing import Any

from reshard.core import tree
from reshard.core.errors import MismatchError
from reshard.core.index import Index
from reshard.core.lazy import LazyTensor
from reshard.core.tree import Path
from reshard.core.values import RankValues
from reshard.naming import lookup
from reshard.naming.placing import Placement
from reshard.training.live.companions import Companion, Stored
from reshard.training.loading.plan import Plan, Stage


def restore(
    plan: Plan,
    companion: Companion,
    path: Path,
    placed: Placement,
    index: Index,
    keep: bool,
    rank: int,
) -> None:
    def beside(key: object, of: int = 0) -> Any:
        """Of what each rank has saved, that of the rank `of`, or else the first's."""
        found = placed.others.get((*path[:-1], key))
        return found and _of_rank(found.node, of)

    def steps_of(key: str) -> int | None:
        for _, named in placed.optimizers.get((*path[:-1], key), ()):
            for state in named.stored.state.values():
                if (count := _of_rank(state.get("step"))) is not None:
                    return int(count.numpy().max() if isinstance(count, LazyTensor) else count)
        return None

    def warn(text: str) -> None:
        plan.findings.warnings.append(f"{plan.where}: {text}")

    stored = Stored(
        beside(path[-1], rank), beside, steps_of, index.producer, index.world_size, keep, warn
    )
    try:
        plan.then(Stage.RANDOM, companion.plan(stored))
    except MismatchError as error:
        raise MismatchError(error.cause, error.remedy, plan.where) from None


def _of_rank(node: object, rank: int = 0) -> tree.Node:
    if isinstance(node := lookup.read(node), RankValues):
        return _of_rank(node[rank if rank < len(node) else 0], rank)
    if not tree.is_container(node) or tree.is_flat(node):
        return node
    return tree.rebuilt(node, [(key, _of_rank(child, rank)) for key, child in tree.children(node)])
