"""State that says what other entries mean, as accelerate's pace does for a scheduler."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Stored:
    """What a load shows a `Companion`. Tensors in it are lazy."""

    #: The companion's own state. None if another producer wrote the checkpoint.
    own: Any
    #: The stored state of the entry under a key beside it, or None if that is not loaded.
    beside: Callable[[str], Any]
    #: How many steps the optimizer under such a key has taken, if its state says so.
    steps_of: Callable[[str], int | None]
    producer: str | None
    world_size: int | None
    keeps_settings: bool
    warn: Callable[[str], None]


class Companion(ABC):
    """It is saved as any object with a state dict is. A load needs no stored state for it."""

    @abstractmethod
    def state_dict(self) -> object: ...

    @abstractmethod
    def plan(self, stored: Stored) -> Callable[[], None]:
        """Refuse, or return what is to be called once all other entries are restored."""

    def load_state_dict(self, state: object) -> None:
        raise NotImplementedError("Only reshard.load restores this, together with its entries.")
