"""A run, for those who only read it: the list of its steps, and the step that a source means."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from reshard.core.errors import DamageError, StorageError, UnsupportedError, listing, printable
from reshard.core.team import Team
from reshard.formats.dcp.contents import METADATA
from reshard.offline import series
from reshard.offline.marks import Criterion, Mark
from reshard.offline.runs import STEP, Run, Status, Step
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


def step_number(step: Any) -> int:
    if isinstance(step, str) and not step.isdecimal():
        raise UnsupportedError(
            f'step (--step) must be a whole number or "best", not {step!r:.80}.',
            "For the newest step, leave it out.",
        )
    return whole_number("step", step, 0)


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


def of_another_program(place: Place) -> list[str]:
    """The names of its checkpoints, oldest first. A folder that a `Checkpointer` wrote has none.

    They record no commit, so the newest may be unfinished, and the folder never stands for it.
    """
    if is_run(place):
        seen = (run := Run(place)).overview()
        if seen.records or any(step.status is not Status.UNKNOWN for step in run.steps(seen)):
            return []
    names = series.steps_among(place.entries_if_folder())
    return list(dict.fromkeys(map(series.of_all_ranks, names)))


def has_steps(place: Place) -> bool:
    """Whether `step=` can choose in it. A Trainer's checkpoint may hold one tag of DeepSpeed's."""
    return is_run(place) or len(of_another_program(place)) > 1


def _name(place: Place, step: Which) -> str | None:
    """None if `place` stands for itself."""
    run = Run(place)
    if step is None:
        found = run.newest() if is_run(place) else None
    elif step != "best" and (names := of_another_program(place)):
        return _named_for(step_number(step), names, place)
    elif is_run(place):
        found = run.committed(best(run) if step == "best" else step_number(step))
    else:
        raise not_a_run(place)
    if found is None:
        return None
    found.require()
    return found.place.name


def _named_for(number: int, names: list[str], place: Place) -> str:
    found = [name for name in names if series.position(name).step == number]
    if len(found) == 1:
        return found[0]
    raise StorageError(
        f"{'several checkpoints are' if found else 'no checkpoint is'} named for step {number}.",
        f"Pass the path of one of these: {listing(found or names)}.",
        place,
    )


def not_a_run(source: object) -> UnsupportedError:
    return UnsupportedError(
        "step (--step) chooses among a run's steps, and this is not a run's folder.",
        "Name the folder that holds the numbered checkpoints, or leave step out. Only a "
        'Checkpointer\'s has a "best".',
        source if is_path(source) else "",
    )


def meant(source: object, step: Which, storage_options: Mapping[str, Any] | None) -> Any:
    """A run's folder stands for its newest step, or for `step`. Any other source is itself."""
    if not is_path(source):
        if step is not None:
            raise not_a_run(source)
        return source
    place = locate(source, storage_options).pinned()
    name = _name(place, step)
    return place if name is None else place.afresh() / name


def meant_together(
    source: object, step: Which, storage_options: Mapping[str, Any] | None, team: Team
) -> object:
    """Collective. The first rank chooses, since a step may be committed while the ranks look."""
    source = pinned_together(source, storage_options, team)

    def choose() -> str | None:
        if is_path(source) and not team.rank:
            return _name(locate(source, storage_options).pinned(), step)
        if step is not None and source is not None and not is_path(source):
            raise not_a_run(source)
        return None

    name = team.decide(choose, lambda chosen: chosen[:1] * team.size)
    if name is None or not is_path(source):
        return source
    return locate(source, storage_options).afresh() / name
