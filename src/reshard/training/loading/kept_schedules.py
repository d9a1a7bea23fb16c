"""A scheduler under `hyperparameters="keep"`: the target's schedule, at the stored position."""

from __future__ import annotations

import inspect
import warnings
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from reshard.core import collector, tree
from reshard.core.values import Opaque, fields
from reshard.naming import lookup
from reshard.training.live import caches, objects, usage
from reshard.training.live.holders import Holder

# Taking this many again takes minutes, and a damaged file may claim any number.
_MOST_STEPS = 30_000_000


@dataclass(frozen=True)
class ScheduleReplay:
    """Most of torch's schedulers compute a rate from the last one, so each step is taken again."""

    scheduler: LRScheduler
    counting: list[LRScheduler]  # it, and those inside it
    position: float

    @property
    def now(self) -> int:
        return sum(one.last_epoch for one in self.counting)

    def run(self) -> None:
        collector.end_pause()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped
            for _ in range(int(self.position - self.now)):  # each step counts once at least
                if self.now < self.position:
                    self.scheduler.step()


def replay(holder: Holder, stored: object) -> ScheduleReplay | None:
    """None for a scheduler that needs a metric, is of another design, or is further on already."""
    scheduler = holder.layers[-1]
    if not (holder.steered and isinstance(scheduler, LRScheduler)):
        return None
    family = [one for _, member in holder.family() for one in member.layers]
    held = (one for layer in family for _, one in objects.held(layer))
    if any(isinstance(one, LRScheduler) and one not in family for one in held):
        return None  # its steps would not reach that one
    if any(isinstance(one, LRScheduler) and _needs_the_program(one) for one in family):
        return None
    counting = [one for one in family if "last_epoch" in objects.attributes(one)]
    positions = _positions(stored, set())
    found = ScheduleReplay(scheduler, counting, sum(positions))
    is_ahead = found.now < found.position < _MOST_STEPS
    return found if is_ahead and len(positions) == len(counting) else None


def _needs_the_program(scheduler: LRScheduler) -> bool:
    """Whether its steps take a metric or an amount, or another of its methods advances it."""
    arguments = inspect.signature(scheduler.step).parameters.values()
    if any(one.default is not None and one.kind is one.POSITIONAL_OR_KEYWORD for one in arguments):
        return True
    stepping = usage.of_method(type(scheduler), "step")
    return bool(usage.at_work(type(scheduler)).advanced - stepping.assigned - stepping.edited)


def _positions(node: object, seen: set[int]) -> list[float]:
    if id(node := lookup.read(node)) in seen:
        return []
    seen.add(id(node))
    pairs = dict(tree.children(fields(node) if isinstance(node, Opaque) else node))
    own = lookup.read(pairs.pop("last_epoch", None))
    inner = [one for child in pairs.values() for one in _positions(child, seen)]
    return [own, *inner] if isinstance(own, int | float) else inner


def with_own_settings(holder: Holder, stored: dict) -> dict[str, Any]:
    """With the target's values for what no step changes, for its caches, and for its last rates."""
    for layer in holder.layers:
        code, cached = usage.at_work(type(layer), torchs=True), caches.of(layer).keys()
        moving = (code.assigned | code.edited) - {"_last_lr", *cached}
        fixed = objects.attributes(layer).keys() - moving
        kept = {key: holder.own[key] for key in fixed & stored.keys() & holder.own.keys()}
        stored = {key: value for key, value in stored.items() if key not in cached} | kept
    return stored
