"""Random generators that a program keeps for itself. Whoever holds one must see it restored."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from reshard.core.errors import MismatchError

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def is_generator(value: object) -> bool:
    return type(value) in _KINDS


def is_part(name: str) -> bool:
    """Whether a pickle names this class or function for a generator."""
    return name.startswith("numpy.random.") or name in ("torch._C.Generator", "random.Random")


def classes_of(live: object) -> list[type]:
    """What it takes to rebuild one like it."""
    if isinstance(live, torch.Generator | random.Random):
        return [type(live)]
    return [type(live), type(getattr(live, "bit_generator", np.random.MT19937()))]


def require_alike(saved: object, live: object, where: str) -> None:
    def kind(one: object) -> tuple[object, ...]:
        return *classes_of(one), getattr(getattr(one, "device", None), "type", None)

    if type(saved) is not type(live) or kind(saved) != kind(live):
        cause = (
            f"it is stored as a {type(saved).__name__}, which does not fit the target's random "
            "generator."
        )
        raise MismatchError(
            cause, "Use the kind that was saved, on the same kind of device.", where
        )


def state_of(one: Any) -> object:
    if isinstance(one, np.random.Generator):
        return one.bit_generator.state
    return one.getstate() if isinstance(one, random.Random) else one.get_state()


def restore(live: Any, state: Any) -> None:
    if isinstance(live, np.random.Generator):
        live.bit_generator.state = state
    elif isinstance(live, random.Random):
        live.setstate(state)
    else:
        live.set_state(state)
