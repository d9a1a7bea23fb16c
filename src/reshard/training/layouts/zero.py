"""ZeroRedundancyOptimizer: each rank keeps the whole state of some of the parameters."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from reshard.core.errors import UnsupportedError
from reshard.training.layouts.local import is_a


def stepper(optimizer: Any) -> Optimizer:
    """The optimizer that holds this rank's state: the inner one, or `optimizer` itself."""
    if not is_a(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        return optimizer
    if not isinstance(inner := getattr(optimizer, "optim", None), Optimizer):
        raise UnsupportedError(
            "This ZeroRedundancyOptimizer does not keep its state in an ordinary optimizer.",
            "Build it with overlap_with_ddp=False.",
        )
    return inner
