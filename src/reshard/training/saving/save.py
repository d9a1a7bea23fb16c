"""`save`: describe the live state, agree on it, and write it as DCP."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import numpy as np

from reshard.core import notices
from reshard.core.collector import collector_paused
from reshard.core.errors import UnsupportedError, listing
from reshard.core.progress import Progress, phase
from reshard.core.team import Team, agree
from reshard.core.tree import Path, dotted
from reshard.formats.dcp import writer
from reshard.naming.copies import Replicas, takes_first
from reshard.offline import destination
from reshard.offline.casting import Cast, float_type
from reshard.storage.locating import locate
from reshard.storage.places import Place
from reshard.training.live import capture, entries, peft_models
from reshard.training.live.capture import Captured
from reshard.training.live.generators import is_part
from reshard.training.live.models import Shards
from reshard.training.saving import in_flight
from reshard.training.transport import devices
from reshard.training.transport.teams import Group


@dataclass(frozen=True)
class Job:
    """One rank's share of a save, ready to be written."""

    place: Place
    captured: Captured
    models: list[Path]
    dtype: np.dtype | None
    begin: writer.Begin | None = None
    #: Collective, and called once all ranks have their jobs.
    facts: Callable[[], Mapping[str, Any]] | None = None


@collector_paused()
def save(
    path: str | os.PathLike[str],
    state: object,
    *,
    dtype: object = None,
    model: object = None,
    shards: Shards | None = None,
    replicas: Replicas = "equal",
    group: Group = None,
    collective: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> None:
    """Writes `state` to a folder or URL, atomically, as a standard DCP checkpoint.

    Every rank calls it. It changes nothing in the model, the optimizer or the random state.

    Args:
        path: The folder or URL to write. A checkpoint that is there is replaced. It is a folder
            even if its name ends in `.pt`: for one file, use `convert`.
        state: A module, or a dict of entries such as `{"model": model, "optimizer": optimizer,
            "step": 7}`. Entries can be modules, optimizers, objects with a `state_dict`, tensors,
            plain values and `PerRank`s.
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
    team = in_flight.team_after(group, collective)

    def describe() -> Job:
        job = prepare(path, state, dtype, model, shards, replicas, storage_options, team)
        job.captured.tree = capture.to_lazy(job.captured.tree)
        devices.synchronize()
        return job

    write(describe, team, replicas, progress)


def prepare(
    path: object,
    state: object,
    dtype: object,
    model: object,
    shards: Shards | None,
    replicas: str,
    storage_options: Mapping[str, Any] | None,
    team: Team,
) -> Job:
    takes_first(replicas)
    with phase("save: describe"), collector_paused():
        described = entries.describe(state, model, shards)
        peft_models.require_unmerged(described.weights.values())
        captured = capture.capture(described, team)
    if not isinstance(captured.tree, dict):
        raise UnsupportedError('This state needs a name. Put it in a dict: {"name": value}.')
    return Job(locate(path, storage_options), captured, list(described.weights), float_type(dtype))


def write(
    describe: Callable[[], Job], team: Team, replicas: Replicas, progress: Progress | None
) -> None:
    @wraps(describe)
    def cast() -> Job:
        if (job := describe()).dtype is not None:
            root = job.captured.tree
            moments = job.captured.roles.state_in(root)
            job.captured.tree = Cast(job.dtype, root, moments).of_models(root, job.models)
        return job

    job, shared = agree(
        team,
        cast,
        lambda job: capture.summary(job.captured),
        lambda summaries: capture.merge(summaries, replicas),
    )
    root = shared.into(job.captured.tree) if team.rank == 0 else job.captured.tree
    roles = job.captured.roles
    begin = job.begin or partial(destination.begin_save, job.place)
    options: dict[str, Any] = {"replicas": replicas, "progress": progress, "begin": begin}
    options |= {"roles": roles.by_path, "has_changed": partial(roles.has_changed, root)}
    facts = job.facts() if job.facts else None
    written = writer.write(job.place, root, team, bare=() in job.models, facts=facts, **options)
    if held := [f"{dotted(at)} ({name})" for at, name in written.opaque if not is_part(name)]:
        notices.warn(
            f"{job.place}: these values are not plain data, so reshard.load will need their "
            f"classes in allow=: {listing(held)}.",
            team.rank,
        )
