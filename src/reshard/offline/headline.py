"""What people look for first in a checkpoint: its step, time, learning rate and loss."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from reshard.core import tree
from reshard.core.errors import DamageError, ReshardError, parsing
from reshard.core.lazy import LazyTensor
from reshard.core.words import words
from reshard.formats import clocks
from reshard.formats.commit_order import is_data
from reshard.formats.dcp import own
from reshard.naming import stored_models
from reshard.offline import series
from reshard.offline.marks import Mark, for_json
from reshard.offline.opening import Opened
from reshard.offline.runs import STEP
from reshard.storage.globs import expand
from reshard.storage.places import Place

Numbers = dict[tree.Path, Any]

# Lightning writes what it monitors into the name: epoch=3-val_loss=0.25.ckpt.
_IN_A_NAME = re.compile(r"([A-Za-z]\w*)=(-?[0-9]+\.[0-9]+|nan|-?inf)")
# Beside "loss", these say which loss it is. Any other word, as in loss_scale, makes it a setting.
_KINDS_OF_LOSS = {"train", "training", "val", "valid", "validation", "eval", "test", "best", "last"}
_KINDS_OF_LOSS |= {"avg", "mean", "running", "total", "current"}


def of_name(name: str) -> dict[str, Any]:
    """The keys of `of`, for a checkpoint of which only the name can be read."""
    said = series.position(name)
    metrics = {key: for_json(float(value)) for key, value in _IN_A_NAME.findall(name)}
    return {**said._asdict(), "time": None, "learning_rates": [], "metrics": metrics}


def of(opened: Opened) -> dict[str, Any]:
    """As plain data. A run's step is its folder's, and any other's is the one that it stores."""
    facts = of_name(name := opened.place.name if opened.place else "")
    numbers, mark = _numbers(opened.names.root), _mark(opened)
    stored = {"step": _counter(numbers, False), "epoch": _counter(numbers, True)}
    if STEP.fullmatch(name):
        del stored["step"]
    facts |= {key: count for key, count in stored.items() if count is not None}
    metrics = mark.metrics or _losses(numbers)
    facts["metrics"] |= {name: for_json(value) for name, value in metrics.items()}
    facts["learning_rates"] = [for_json(rate) for rate in _rates(opened, numbers)]
    facts["time"] = mark.time or (_written(opened.place) if opened.place else None)
    return facts


def has_network(opened: Opened) -> bool:
    """Whether it holds weights or an optimizer, and is no file of arguments or random state."""
    root = opened.names.root
    return clocks.holds_a_network(root) or any(t.ndim > 1 for _, t in tree.tensors(root))


def number(value: object) -> float | None:
    """Of a number, or of a tensor with one element."""
    if _is_scalar(value):
        with suppress(ReshardError):
            value = value.numpy().item() if isinstance(value, LazyTensor) else value
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def _is_scalar(value: object) -> bool:
    if isinstance(value, LazyTensor):
        return value.shape in ((), (1,))
    return isinstance(value, int | float)


def _numbers(root: object) -> Numbers:
    leaves = stored_models.contents(root, read=True)
    return {path: leaf for path, leaf in leaves if path and _is_scalar(leaf)}


def _mark(opened: Opened) -> Mark:
    with suppress(DamageError):
        if opened.index.is_own_dcp and opened.place and (items := own.open_items(opened.place)):
            with parsing(items.metadata, "index"):
                return Mark.from_json(items.contents.mark or {})
    return Mark()


def _counter(numbers: Numbers, of_epochs: bool) -> float | None:
    """`total_steps` may be where the run is to end, and a scheduler counts its own calls."""

    def fits(path: tree.Path) -> bool:
        said = set(words(path[-1]))
        is_plural = bool(said & {"steps", "iters", "iterations", "epochs"}) or "total" in said
        is_limit = is_plural and not said & {"global", "completed", "done", "taken"}
        is_kind = bool(said & {"epoch", "epochs"}) == of_epochs
        is_own = path[-1] not in ("last_epoch", "_step_count")
        return is_kind and is_own and not is_limit and clocks.is_of_the_job(path[:-1])

    paths = [path for path in numbers if clocks.is_clock(path[-1]) and fits(path)]
    paths.sort(key=lambda path: ("global" not in words(path[-1]), len(path)))
    found = number(numbers[paths[0]]) if paths else None
    return found if found is not None and for_json(found) == found else None


def _losses(numbers: Numbers) -> Mapping[str, float]:
    """In a history, such as the Trainer's `log_history`, the last of each name counts."""
    found = {
        str(path[-1]): value
        for path, value in sorted(numbers.items(), key=lambda item: -len(item[0]))
        if set(words(path[-1])) - _KINDS_OF_LOSS == {"loss"}
    }
    return {name: loss for name, value in found.items() if (loss := number(value)) is not None}


def _rates(opened: Opened, numbers: Numbers) -> list[float]:
    """Each distinct rate of the optimizers' groups or, without any, the last that was logged."""
    stored: list[object] = []
    for path in opened.names.optimizer_paths:
        with suppress(ReshardError):
            stored += [group.get("lr") for group in opened.names.stored_optimizer(path).groups]
    if not stored:
        logged = (path for path in numbers if path[-1] in ("lr", "learning_rate"))
        stored = [numbers[path] for path in logged if len(path) == 1 or type(path[-2]) is int][-1:]
    return list(dict.fromkeys(rate for rate in map(number, stored) if rate is not None))


def _written(place: Place) -> float | None:
    """When one of its files was last changed."""
    if place.kind() != "folder":
        return next((one.modified() for one in expand(place)), None)
    entries = {name: size for name, size in place.entries().items() if size != 0}
    likeliest = sorted(entries, key=lambda n: (n not in series.INDEXES, not is_data(n)))
    files = [name for name in likeliest if entries[name]]
    return (place / (files or likeliest)[0]).modified() if entries else None
