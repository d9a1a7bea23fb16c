"""Whether files that were each written by themselves, as ranks write theirs, are of one step."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any

from reshard.core import findings, tree
from reshard.core.errors import ReshardError, listing
from reshard.core.findings import Finding
from reshard.core.lazy import LazyTensor
from reshard.core.words import words
from reshard.formats import replicas
from reshard.naming import lookup, optimizers

# A clock's name has one of the first words, and else only the second: `global_step`, `iter_num`.
_UNITS = frozenset(
    {"step", "steps", "it", "iter", "iters", "iteration", "iterations", "update", "updates"}
    | {"epoch", "epochs"}
)
_STAGES = frozenset({"global", "train", "training", "total", "completed", "current", "cur", "last"})
_QUALIFIERS = _STAGES.union(
    ["num", "n", "count", "counter", "number", "idx", "index", "done", "seen", "taken"],
    ["next", "start", "optim", "optimizer"],
)
# With uneven data, each rank may have its own of these.
_UNEVEN = frozenset({"epoch", "epochs", "total"})
# The words of entries that describe the whole job. Any other, such as a loader, is a rank's own.
_OF_THE_JOB = _STAGES.union(
    ["trainer", "engine", "run", "job", "client", "checkpoint", "ckpt"],
    ["state", "dict", "meta", "metadata", "info", "progress", "extra"],
    ["lr", "scheduler", "schedulers"],
)
_STEPS_SHOWN = 4


def is_clock(key: object) -> bool:
    return (
        isinstance(key, str) and len(rest := set(words(key)) - _QUALIFIERS) == 1 and rest < _UNITS
    )


def mixed_saves(trees: Sequence[object], where: str, entry: tree.Path = ()) -> tuple[Finding, ...]:
    """A finding about the whole checkpoint, if a clock differs between the ranks' `trees`."""
    paths = list(_clocks(trees[0], (), is_of_the_job(entry))) if len(trees) > 1 else []
    even = [path for path in paths if not _is_uneven(path, _at(trees[0], path))]
    # A count from the run's start settles the matter, whatever the ranks' epochs say.
    for path in even if any(_is_global(path, _at(trees[0], path)) for path in even) else paths:
        held = [_at(one, path) for one in trees]
        stated = _readings(held)
        is_progress = even and path not in even and any(number % 1 for number in stated)
        if len(stated) > 1 and not is_progress:
            label = tree.dotted((*entry, *path))
            label = f"the step of {label or 'the optimizer'}" if _steps(held[0]) else label
            shown = listing(sorted(stated)[:_STEPS_SHOWN]) + ", ..." * (len(stated) > _STEPS_SHOWN)
            cause = (
                f"{label} differs between the files ({shown}), so they seem to come from "
                "different saves."
            )
            remedy = "Use a checkpoint that every rank finished."
            return (findings.inferred(findings.MIXED_SAVES, cause, remedy, where, [()]),)
    return ()


def out_of_step(model: object, other: object, where: str, entry: tree.Path) -> Iterator[Finding]:
    """A save can also die between the model's files and an optimizer's, which lie at `entry`."""
    if list(optimizers.find(other)):
        tops = [{k: v for k, v in tree.children(one) if is_clock(k)} for one in (model, other)]
        yield from (replace(finding, paths=(entry,)) for finding in mixed_saves(tops, where))


def _clocks(node: object, path: tree.Path, trusted: bool) -> Iterator[tree.Path]:
    """The paths of optimizers, and of counters beside a network or in an entry about the job."""
    if optimizers.is_optimizer(node):
        yield path
        return
    keys = [key for key, child in tree.children(node) if not tree.is_container(child)]
    trusted = trusted or {"last_epoch", "_step_count"} <= set(keys)  # one of torch's schedulers
    if (found := list(filter(is_clock, keys))) and (trusted or holds_a_network(node)):
        yield from ((*path, key) for key in found)
    for key, child in tree.children(node):
        if tree.is_container(child):
            yield from _clocks(child, (*path, key), trusted and is_of_the_job([key]))


def _is_global(path: tree.Path, held: object) -> bool:
    return bool(_steps(held)) or "global" in words(path[-1] if path else "")


def _is_uneven(path: tree.Path, held: object) -> bool:
    """A scheduler calls its count of steps `last_epoch`."""
    is_counter = not tree.is_container(held) and path[-1] != "last_epoch"
    return is_counter and not _UNEVEN.isdisjoint(words(path[-1]))


def is_of_the_job(keys: Sequence[object]) -> bool:
    """What lies under a number may well be a rank's, or a worker's."""
    return all(words(key) and _OF_THE_JOB.issuperset(words(key)) for key in keys)


def holds_a_network(node: object) -> bool:
    """A vector that is just called `weight` may be a sampler's."""
    tensors = ((str(path[-1]), leaf.ndim) for path, leaf in tree.tensors(node))
    has_weights = any(
        name.endswith(".weight") or (name == "weight" and ndim > 1) for name, ndim in tensors
    )
    return has_weights or bool(list(optimizers.find(node)))


def _at(node: object, path: tree.Path) -> tree.Node:
    with suppress(LookupError, TypeError):
        return tree.get(node, path)


def _steps(node: object) -> list[Any]:
    """An optimizer counts for each parameter or, as Apex's do, for each group."""
    tables = (node.get("state"), node.get("param_groups")) if isinstance(node, dict) else ()
    held = (one for table in tables for _, one in tree.children(table))
    return [one["step"] for one in held if type(one) is dict and "step" in one]


def _readings(held: Sequence[object]) -> set[Real | int]:
    """What the ranks' clocks say. An optimizer's is its highest step: a parameter may lie idle."""
    steps = [_steps(one) or [one] for one in held]
    if all(map(_are_equal, zip(*steps))):  # which reads no tensor that has a checksum
        return set()
    numbers = ([n for n in map(_number, one) if n is not None] for one in steps)
    return {max(one) for one in numbers if one}


def _are_equal(values: Sequence[Any]) -> bool:
    if all(isinstance(value, LazyTensor) for value in values):
        return replicas.agreed(values) is not None
    return all(replicas.equal(values[0], value) for value in values)


def _number(value: object) -> Real | int | None:
    with suppress(ReshardError):  # what cannot be read says nothing of the step
        value = lookup.read(value)
        if isinstance(value, LazyTensor) and value.shape in ((), (1,)):
            value = value.numpy().item()
    if isinstance(value, str) and re.fullmatch("[0-9]{1,18}", value):  # a header holds only text
        return int(value)
    return value if isinstance(value, Real) and value == value else None
