"""A run, for those who only read it: the list of its steps, and the step that a source means."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from reshard.core.errors import DamageError, StorageError, UnsupportedError, printable
from reshard.core.team import Team
from reshard.formats.dcp.contents import METADATA
from reshard.offline.marks import Criterion, Mark
from reshard.offline.runs import STEP, Run, Step
from reshard.storage.locating import is_path, locate, pinned_together
from reshard.storage.places import Place, at_a_glance

Which = int | Literal["best"] | None


@dataclass(frozen=True)
class SavedStep:
    """One step of a run, as `steps` lists it and `on_commit` receives it.

    Attributes:
        step: Its number.
        path: Its folder or URL.
        time: When `save` was called, in seconds since 1970. `None` if reshard 0.1.0 saved it, or
            its index is damaged.
        nbytes: The size of its files.
        world_size: The number of ranks that saved it. `None` if its index is damaged.
        metrics: The `metrics=` of its save, as a dict of floats.
    """

    step: int
    path: str
    time: float | None
    nbytes: int
    world_size: int | None
    metrics: Mapping[str, float]


def steps(root: object, *, storage_options: Mapping[str, Any] | None = None) -> list[SavedStep]:
    """Lists a run's committed steps as `SavedStep`s, oldest first. It needs no torch.

    Args:
        root: The run's folder or URL.
        storage_options: Passed to fsspec for a URL, such as credentials or an endpoint.
    """
    run = Run(locate(root, storage_options).pinned())
    found = [describe(run, step) for step in run.steps(run.overview()) if step.counts]
    return found[::-1]


def describe(run: Run, step: Step) -> SavedStep:
    """A step whose index is damaged, or has been pruned just now, has only its number and size."""
    mark, world_size = Mark(), None
    with suppress(DamageError):
        mark, world_size = run.facts(step)
    nbytes = sum(size or 0 for size in step.found.values())
    return SavedStep(step.number, step.place.url, mark.time, nbytes, world_size, dict(mark.metrics))


def whole_number(what: str, value: Any, least: int) -> int:
    with suppress(TypeError):
        if (number := operator.index(value)) >= least:
            return number
    raise UnsupportedError(f"{what} must be a whole number from {least} up, not {value!r:.80}.")


def best(run: Run, given: Criterion | None = None) -> int:
    """By the criterion that is given, or else by the one that the run last stored."""
    if (criterion := given or run.criterion()) is None:
        raise UnsupportedError(
            'step="best" needs a run that was saved with keep_best=.',
            "Give its Checkpointer keep_best=, or choose a step by its number.",
            run.root,
        )
    if not (ranked := criterion.ranked(run.marks(run.overview()))):
        raise StorageError(
            f'no step of the run has a value for the metric "{printable(criterion.metric)}".',
            "Pass it in metrics= when saving, or choose a step by its number.",
            run.root,
        )
    return ranked[0]


@at_a_glance()
def is_run(place: Place) -> bool:
    entries = place.entries_if_folder()
    return METADATA not in entries and any(map(STEP.fullmatch, entries))


def _number(place: Place, step: Which) -> int | None:
    """None if `place` stands for itself."""
    run = Run(place)
    if step is None:
        found = run.newest() if is_run(place) else None
    elif is_run(place):
        found = run.committed(best(run) if step == "best" else whole_number("step", step, 0))
    else:
        raise not_a_run(place)
    if found is None:
        return None
    found.require()
    return found.number


def not_a_run(source: object) -> UnsupportedError:
    return UnsupportedError(
        "step (--step) chooses among a run's steps, and this is not a run's folder.",
        "Name the folder that holds the step-N folders, or leave step out.",
        source if is_path(source) else "",
    )


def meant(source: object, step: Which, storage_options: Mapping[str, Any] | None) -> Any:
    """A run's folder stands for its newest step, or for `step`. Any other source is itself."""
    if not is_path(source):
        if step is not None:
            raise not_a_run(source)
        return source
    place = locate(source, storage_options).pinned()
    number = _number(place, step)
    return place if number is None else Run(place).folder(number)


def meant_together(
    source: object, step: Which, storage_options: Mapping[str, Any] | None, team: Team
) -> object:
    """Collective. The first rank chooses, since a step may be committed while the ranks look."""
    source = pinned_together(source, storage_options, team)

    def choose() -> int | None:
        if is_path(source) and not team.rank:
            return _number(locate(source, storage_options).pinned(), step)
        if step is not None and source is not None and not is_path(source):
            raise not_a_run(source)
        return None

    number = team.decide(choose, lambda chosen: chosen[:1] * team.size)
    if number is None or not is_path(source):
        return source
    return Run(locate(source, storage_options)).folder(number)
