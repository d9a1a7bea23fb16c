"""A scheduler's pace: how many ticks it takes for each step of training.

accelerate gives it one for each process. Where the state dict holds the whole schedule, the saved
pace goes on. A `LambdaLR` gets its function from the program, which may have stretched that by the
number of processes. Only the function's values show whether it has.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from reshard.core.lazy import LazyTensor
from reshard.training.live import objects

#: The rate of each group, or None where the schedule has ended with an error.
Rates = list[float] | None

# The numbers of steps from now at which two schedules are compared: each of the next few, and
# then every tenth further, up to a million.
_AHEAD = sorted({0, *(int(1.1**power) for power in range(146))})
# A rate this far below an earlier one has decayed by more than rounding, so it shows how fast.
_DECAYED = 1 - 1e-5


@dataclass(frozen=True)
class Going:
    """How a scheduler goes on."""

    pace: int
    #: Its new `last_epoch`, if the ticks so far have to be counted anew.
    position: int | None = None


def curves(scheduler: object, state: object, pace: int) -> list[list[Rates]]:
    """The rates to come, of each scheduler in this one that may depend on more than its state."""
    return [_curve(one, one.last_epoch, pace) for one in _open_ended(scheduler, state)]


def continued(
    scheduler: object,
    state: object,
    old: int,
    new: int,
    saved: Sequence[Sequence[Rates]] | None,
    is_scaled: bool | None = None,
) -> Going | None:
    """The way that gives the rates of the saved job, whose pace was `old`. None if there is none.

    `saved` is that job's `curves`. Without them only its last rate is known. Where that leaves the
    later rates open, only the program's word `is_scaled` can choose a way.
    """
    trials = _open_ended(scheduler, state)
    if saved is not None and len(saved) != len(trials):
        return None
    keeps, stretches = True, isinstance(scheduler, LambdaLR)
    for at, trial in enumerate(trials):
        known = saved[at] if saved is not None else [_floats(getattr(trial, "_last_lr", None))]
        now = max(trial.last_epoch, 0)
        position, rest = divmod(now * new, old)
        kept, stretched = _curve(trial, now, old), _curve(trial, position, new)
        is_kept, is_stretched = _agree(kept, known), _agree(stretched, known)
        if is_kept and is_stretched:
            is_open = not _agree(kept, stretched)
        else:
            is_open = _is_before_decay(trial, *((now, kept) if is_kept else (position, stretched)))
        if saved is None and is_open:
            is_kept, is_stretched = is_kept and is_scaled is False, is_stretched and bool(is_scaled)
        keeps, stretches = keeps and is_kept, stretches and is_stretched and not rest
    return Going(old) if keeps else Going(new, position) if stretches else None


def is_constant(scheduler: object, state: object) -> bool:
    """Whether the rates stay as they are, at any pace."""
    found = curves(scheduler, state, 1)
    return isinstance(scheduler, LambdaLR) and all(_agree(one, one[:1] * len(one)) for one in found)


def _is_before_decay(trial: LRScheduler, now: int, ahead: Sequence[Rates]) -> bool:
    """A rate from the warm-up shows how long that was, and nothing of the decay."""
    earlier = sorted({0, *(now - back for back in _AHEAD if back < now)})
    return _falls(ahead) and not _falls([_rates(copy.copy(trial), at) for at in earlier])


def _falls(curve: Sequence[Rates]) -> bool:
    """Whether any group's rate is ever below its peak so far."""
    return any(
        rate < peak * _DECAYED
        for group in zip(*filter(None, curve))
        for rate, peak in zip(group, accumulate(group, max))
    )


def _open_ended(scheduler: object, state: object) -> list[LRScheduler]:
    """Copies, as a load of `state` would leave them."""
    found = objects.within(_restored(scheduler, state))
    return [
        one
        for one in found
        if isinstance(one, LRScheduler) and hasattr(one, "last_epoch")
        if hasattr(one, "lr_lambdas") or not type(one).__module__.startswith("torch.optim.")
    ]


def _restored(live: Any, stored: Any) -> Any:
    if isinstance(stored, list | tuple):
        is_alike = isinstance(live, list | tuple) and len(live) == len(stored)
        return [_restored(*pair) for pair in zip(live if is_alike else stored, stored)]
    if not (isinstance(live, LRScheduler) or callable(live)):
        return copy.copy(stored) if isinstance(stored, dict) else stored
    if not (isinstance(stored, dict) and objects.attributes(live)):
        return live
    trial = copy.copy(live)
    vars(trial).update({key: _restored(vars(live).get(key), v) for key, v in stored.items()})
    return trial


def _curve(trial: LRScheduler, position: int, pace: int) -> list[Rates]:
    return [_rates(copy.copy(trial), max(position, 0) + pace * ahead) for ahead in _AHEAD]


def _rates(trial: Any, position: int) -> Rates:
    """The optimizer stands aside, since it may not be restored yet."""
    rates = [dict.fromkeys(("lr", "initial_lr"), base) for base in getattr(trial, "base_lrs", ())]
    trial.optimizer, trial.last_epoch = SimpleNamespace(param_groups=rates), position
    trial._get_lr_called_within_step = True
    try:
        trial.base_lrs = _floats(trial.base_lrs)
        return _floats(trial.get_lr())
    except Exception:  # the program's own function, beyond the end of its run
        return None


def _floats(values: Any) -> Rates:
    if values is None:
        return None
    return [float(one.numpy().item() if isinstance(one, LazyTensor) else one) for one in values]


def _agree(curve: Sequence[Rates], known: Sequence[Rates]) -> bool:
    """As far as `known` goes, and to rounding."""
    peak = max((abs(rate) for rates in known for rate in rates or ()), default=0)
    near = 1e-7 * min(peak, 1)  # a function may grow without bound after the end of its run

    def are_close(a: Rates, b: Rates) -> bool:
        if a is None or b is None or len(a) != len(b):
            return a == b
        return all(math.isclose(x, y, rel_tol=1e-6, abs_tol=near) for x, y in zip(a, b))

    return all(map(are_close, curve, known))
