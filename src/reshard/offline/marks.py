"""What a run notes in each step's index: its time, its metrics, and what counts as best."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from math import isfinite, isnan
from typing import Any, NamedTuple

from reshard.core.errors import UnsupportedError


class Criterion(NamedTuple):
    """`keep_best=`."""

    metric: str
    mode: str
    keep: int

    @staticmethod
    def of(given: Any) -> Criterion:
        with suppress(TypeError):
            metric, mode, keep = made = Criterion(*given)
            if type(metric) is str and mode in ("min", "max") and type(keep) is int and keep >= 0:
                return made
        raise UnsupportedError(
            f"keep_best cannot be {given!r:.80}.",
            'Give a metric, "min" or "max", and a number of steps, as in ("loss", "min", 3).',
        )

    def ranked(self, marks: Mapping[int, Mark]) -> list[int]:
        """The steps that have the metric, best first. Of equal ones, the earlier is better."""
        values = {n: mark.metrics.get(self.metric, float("nan")) for n, mark in marks.items()}
        sign = 1 if self.mode == "min" else -1
        return sorted(
            (n for n in values if not isnan(values[n])), key=lambda n: (sign * values[n], n)
        )


@dataclass(frozen=True)
class Mark:
    time: float | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    best: Criterion | None = None

    def to_json(self) -> dict[str, Any]:
        metrics = {name: for_json(value) for name, value in self.metrics.items()}
        return {"time": self.time, "metrics": metrics, "best": self.best}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Mark:
        metrics = {str(name): float(value) for name, value in data.get("metrics", {}).items()}
        time, best = data.get("time"), data.get("best")
        return Mark(time and float(time), metrics, best and Criterion.of(best))


def as_floats(metrics: object) -> dict[str, float]:
    """Reading a tensor's value waits for its device. A metric that is None is left out."""
    try:
        pairs = dict(metrics or {}).items()  # type: ignore[call-overload]
        given = {str(name): value for name, value in pairs if value is not None}
        return {name: float(v.item() if hasattr(v, "item") else v) for name, v in given.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise UnsupportedError(
            f"metrics cannot be {metrics!r:.80}: {error}.",
            'Map names to numbers or to tensors of one element, as in {"loss": loss}.',
        ) from None


def for_json(number: float) -> float | str:
    """JSON has no NaN or infinity, so those are text."""
    return number if isinstance(number, int) or isfinite(number) else str(number)
