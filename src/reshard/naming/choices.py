"""`Choices`: the arguments by which a user says whose tensor is which."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from reshard.core.errors import UnsupportedError

At = str | Mapping[str, str] | None


@dataclass(frozen=True)
class Choices:
    #: Where each entry is stored, as a dotted path.
    at: Mapping[str, str] = field(default_factory=dict)


def places(at: At) -> dict[str, str]:
    """The `at=` of a verb that has no target, and so knows only a model and an optimizer."""
    chosen = {} if at is None else dict(at) if isinstance(at, Mapping) else {"model": at}
    if not all(key in ("model", "optimizer") and isinstance(v, str) for key, v in chosen.items()):
        raise UnsupportedError(
            f"at={at!r} does not name a model or an optimizer.",
            'Pass a dotted path such as "state.ema", or {"model": ..., "optimizer": ...}.',
        )
    return chosen
