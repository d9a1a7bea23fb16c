"""Running under torchrun, whose ranks then share one conversion."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from reshard.core.team import Alone, Team

# A rank that is done waits for the slowest, which may have terabytes to go. torchrun ends all
# ranks when one dies, so this long wait hides no failure.
_TIMEOUT = timedelta(days=7)


@contextmanager
def team() -> Iterator[Team]:
    if not _is_a_rank():
        yield Alone()
        return
    import torch.distributed as dist

    from reshard.training.transport.teams import team_for

    # After a restart, gloo can find the dead workers' addresses in torchrun's store, and hang.
    store, rank, size = next(dist.rendezvous("env://", timeout=_TIMEOUT))
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    dist.init_process_group("gloo", timeout=_TIMEOUT, store=store, rank=rank, world_size=size)
    try:
        yield team_for(None, collective=True)
    finally:
        dist.destroy_process_group()


def _is_a_rank() -> bool:
    """torchrun makes each rank the leader of a session.

    A command that a training script starts inherits the rank's environment, and must act alone.
    """
    launched = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    return launched and os.getsid(0) == os.getpid()
