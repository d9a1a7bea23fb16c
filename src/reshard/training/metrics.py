"""The `metrics=` of a step. Of one that is a partial DTensor, each rank has only a term."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from reshard.core.errors import UnsupportedError
from reshard.core.team import Team
from reshard.offline import marks
from reshard.training.layouts import dtensor


class Metrics:
    """`full_tensor()` would hang unless every rank gave the same metrics, so the team adds up."""

    def __init__(self, given: Mapping[str, Any] | None) -> None:
        pairs = given.items() if isinstance(given, Mapping) else ()
        partial = {name: one for name, one in pairs if dtensor.is_partial(one)}
        terms = {name: dtensor.shard_of(one) for name, one in partial.items()}
        self._own = marks.as_floats({**(given or {}), **terms} if terms else given)
        self._sums = {str(name): dtensor.reduction(one) for name, one in partial.items()}
        self._rank = dist.get_rank() if partial else None

    def of_first(self, team: Team) -> dict[str, float]:
        """Collective."""
        terms = {name: self._own[name] for name in self._sums}
        return team.decide(
            lambda: (self._rank, terms), lambda ranks: [self._whole(dict(ranks))] * team.size
        )

    def _whole(self, ranks: Mapping[int | None, dict[str, float]]) -> dict[str, float]:
        found = dict(self._own)
        for name, reduce in self._sums.items():
            try:
                found[name] = reduce(
                    {rank: own[name] for rank, own in ranks.items() if name in own}
                )
            except KeyError:
                raise UnsupportedError(
                    f"The metric {name!r:.80} is a partial DTensor, and its terms cannot be put "
                    "together from what the ranks of this save have passed.",
                    "Call full_tensor() on every rank of its mesh, and pass the result.",
                ) from None
        return found
