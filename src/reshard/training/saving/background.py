"""`save_async`: take a snapshot now, and write it on a thread."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from reshard.core.collector import collector_paused
from reshard.core.errors import ReshardError
from reshard.core.progress import Progress, phase
from reshard.core.team import Team, as_reshard_error
from reshard.naming.copies import Replicas
from reshard.training.live import capture
from reshard.training.live.models import Shards
from reshard.training.saving import in_flight
from reshard.training.saving.save import Job, prepare, write
from reshard.training.saving.snapshot import Snapshot, let_go
from reshard.training.transport.teams import Group, members


def save_async(
    path: str | os.PathLike[str],
    state: object,
    *,
    overlap: bool = False,
    dtype: Any = None,
    model: object = None,
    shards: Shards | None = None,
    replicas: Replicas = "equal",
    group: Group = None,
    collective: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Future[None]:
    """`save`, with training held up only for a copy into host memory. The future has any error.

    A save that is still being written is waited for first, so that one copy is all it takes.
    If that one failed and nobody asked its future, this call raises its error instead.

    With `overlap`, even the copy of the optimizers' parameters and state runs in the background,
    during the next forward and backward pass, and `optimizer.step()` waits for it to end. A
    save never holds later values: where they cannot be kept out, it fails.
    """
    describe = partial(prepare, path, state, dtype, model, shards, replicas, storage_options)
    return start(describe, group, collective, overlap, replicas, progress)


def start(
    describe: Callable[[Team], Job],
    group: Group,
    collective: bool,
    overlap: bool,
    replicas: Replicas,
    progress: Progress | None,
    afterwards: Callable[[Team], None] = lambda _: None,
) -> Future[None]:
    def begin() -> in_flight.Work:
        team = in_flight.team_after(group, collective, background=True)
        finished = _begun(describe, team, overlap)

        def work() -> None:
            write(finished, team, replicas, progress)
            afterwards(team)

        return work

    return in_flight.start(begin, let_go, members(group, collective))


def _begun(describe: Callable[[Team], Job], team: Team, overlap: bool) -> Callable[[], Job]:
    """Take the snapshot. The result completes it, in the background."""
    # The ranks do not meet until they are in the background, so a failure here is raised there.
    failure: ReshardError | None = None
    try:
        with as_reshard_error():
            job = describe(team)
            snapshot = _snapshot(job, overlap)
    except ReshardError as error:
        failure = error

    def finished() -> Job:
        if failure:
            raise failure
        snapshot.finish()
        return job

    return finished


def _snapshot(job: Job, overlap: bool) -> Snapshot:
    captured = job.captured
    with phase("save: snapshot") as meter, collector_paused():
        snapshot = Snapshot(captured.stepped if overlap else {})
        captured.tree = capture.to_lazy(captured.tree, snapshot.reserve)
        meter.tick(snapshot.take())
    captured.stepped = {}  # let go of the live tensors
    return snapshot
