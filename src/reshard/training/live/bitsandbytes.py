"""bitsandbytes' 4-bit weights, whose module saves their scales and has no way to load them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from reshard.naming.names import inside, owner
from reshard.training.live.models import Slot


def scales_in(values: Mapping[str, object], slots: Mapping[str, Slot]) -> dict[str, list[str]]:
    """For each such weight, the names that are its scales, as `weight.absmax` is."""
    return {
        name: [key for key in values if key.startswith(f"{name}.")]
        for name, slot in slots.items()
        if name in values
        and type(getattr(slot.tensor, "quant_state", None)).__module__.startswith("bitsandbytes.")
    }


def rebuilt(name: str, keys: list[str], values: Mapping[str, object], slot: Slot) -> Any:
    """The `QuantState` of stored scales. Raises if any is missing."""
    weight: Any = slot.tensor
    stored = {inside(key, name): values[key] for key in keys}
    return type(weight.quant_state).from_dict(stored, weight.device)


def adopt(root: nn.Module, name: str, slot: Slot, state: Any) -> None:
    weight: Any = slot.tensor
    weight.quant_state = root.get_submodule(owner(name)).quant_state = state
    weight.blocksize, weight.quant_type = state.blocksize, state.quant_type
    weight.compress_statistics = state.nested
