"""`PerRank`, which marks state that differs by rank, and `RNG`."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch

from reshard.core.errors import MismatchError, UnsupportedError, listing
from reshard.training.transport.teams import Group

OnResize = Literal["error", "fresh"] | Callable[[list[Any]], Any]

# The key of each generator: ours, and then the Trainer's and accelerate's where they differ.
_GENERATORS = {
    "python": ("python", "random_state"),
    "numpy": ("numpy", "numpy_random_seed"),
    "torch": ("torch", "cpu", "torch_manual_seed"),
    "cuda": ("cuda", "torch_cuda_manual_seed"),
}


class PerRank:
    """Wraps an entry of the state that differs by rank, so that each rank gets its own back.

    Args:
        value: An object with `state_dict` and `load_state_dict`, such as a `StatefulDataLoader`, is
            saved and loaded through them. Any other value is kept in `.value`, which `load`
            replaces.
        group: The ranks among which it differs, such as the data-parallel ones. By default, all
            that make the call.
        on_resize: What `load` does if the number of those ranks has changed: `"error"` raises, and
            `"fresh"` leaves the value as it is. A function gets the list of saved values, and
            returns this rank's.
    """

    def __init__(self, value: object, group: Group = None, on_resize: OnResize = "error") -> None:
        if not callable(on_resize) and on_resize not in ("error", "fresh"):
            raise UnsupportedError(
                'on_resize must be "error", "fresh" or a function of the saved values, not '
                f"{on_resize!r}."
            )
        self.value, self.group, self.on_resize = value, group, on_resize

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value!r})"


class RNG(PerRank):
    """An entry of the state that holds each rank's random generators.

    They are those of Python, numpy, torch and the rank's CUDA device. If CUDA has not started,
    loading its state starts it and sets the generator of every device.

    Args:
        group: The ranks among which the generators differ. By default, all that make the call.
        on_resize: What `load` does if the number of those ranks has changed: `"fresh"` leaves the
            generators as they are and warns, and `"error"` raises. A function gets the list of
            saved states, and returns this rank's.
    """

    def __init__(self, group: Group = None, on_resize: OnResize = "fresh") -> None:
        super().__init__(GlobalGenerators(), group, on_resize)


class GlobalGenerators:
    def state_dict(self) -> dict[str, Any]:
        numpy: Any = np.random.get_state(legacy=False)
        # As lists, so that the state is plain data to every loader.
        numpy["state"] = {key: np.asarray(value).tolist() for key, value in numpy["state"].items()}
        state = {"python": random.getstate(), "numpy": numpy, "torch": torch.get_rng_state()}
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = generators_in(state)
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if "cuda" in state and torch.cuda.is_available():
            _set_cuda_state(state["cuda"])

    def __repr__(self) -> str:
        return "the global generators"


def _set_cuda_state(stored: torch.Tensor | list[torch.Tensor]) -> None:
    """A list has a state for each device of the machine."""
    states = stored if isinstance(stored, list) else [stored]
    if torch.cuda.is_initialized():
        devices = [torch.cuda.current_device()]
    else:
        # torch would put the call off until CUDA starts, and then apply earlier seeds after it.
        torch.cuda.init()
        devices = list(range(torch.cuda.device_count()))  # the rank has yet to choose its own
    for device in devices:
        torch.cuda.set_rng_state(states[device % len(states)], device)


def generators_in(state: object, where: str = "") -> dict[str, Any]:
    """A stored random state under our keys."""
    stored = state if isinstance(state, dict) else {}
    found = {own: stored[key] for own, keys in _GENERATORS.items() for key in keys if key in stored}
    if absent := [own for own in _GENERATORS if own not in found and own != "cuda"]:
        raise MismatchError(
            "it is not a random state that RNG can load, since it has no state for "
            f"{listing(absent)}.",
            "RNG loads what it saved itself, and the random state of the Trainer and of "
            "accelerate. Load any other into a PerRank.",
            where,
        )
    return found
