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
    dtype: object = None,
    model: object = None,
    shards: Shards | None = None,
    replicas: Replicas = "equal",
    group: Group = None,
    collective: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Future[None]:
    """Starts a `save` in the background, and returns a `concurrent.futures.Future`.

    It returns once the state is copied to host memory, so training can go on. The next save or
    `load` first waits for this one. Call `result()` on every rank after the last save.

    Args:
        path: The folder or URL to write. A checkpoint that is there is replaced.
        state: A module, or a dict of entries such as `{"model": model, "optimizer": optimizer}`.
        overlap: `True` returns before the optimizers' parameters and state are copied, and copies
            them during the next forward and backward pass. Every `optimizer.step()` waits for that
            copy. The save holds the values at the call, or fails. Do not use it if you keep the
            `data_ptr()` of a CPU parameter, or run a CPU model on several threads.
        dtype: Cast the floating-point weights, and EMA copies of them, to this dtype, such as
            `torch.bfloat16` or `"bf16"`. Optimizer state, counters, and quantised weights with
            their scales are not cast. Overflow is an error.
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
        storage_options: Passed to fsspec for a URL, such as credentials or an endpoint.
        progress: A function that is called with the bytes done and the bytes in all, for this rank.
            It may be called from any thread.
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
