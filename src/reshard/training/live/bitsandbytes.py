"""bitsandbytes' quantised layers, which save their scales and cannot always load them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from reshard.core import dtypes, torch_bridge
from reshard.core.errors import MismatchError
from reshard.naming.names import inside, owner
from reshard.training.layouts.local import is_a
from reshard.training.live.models import Slot


def prepare(root: nn.Module) -> None:
    """An 8-bit layer loads its scales into its weight, from where a forward pass has moved them."""
    layer: Any
    for layer in root.modules():
        if is_a(layer, "bitsandbytes.nn", "Linear8bitLt") and layer.state.SCB is not None:
            layer.weight.SCB = layer.state.SCB


def scales_in(values: Mapping[str, object], slots: Mapping[str, Slot]) -> dict[str, list[str]]:
    """For each 4-bit weight, the names that are its scales, as `weight.absmax` is."""
    return {
        name: [key for key in values if key.startswith(f"{name}.")]
        for name, slot in slots.items()
        if name in values
        and type(getattr(slot.tensor, "quant_state", None)).__module__.startswith("bitsandbytes.")
    }


def require_storage(name: str, slot: Slot, stored: np.dtype, where: str) -> None:
    """The codes are packed into elements of any dtype, and a cast would scramble them."""
    if torch_bridge.numpy_dtype(slot.tensor.dtype) != stored:
        raise MismatchError(
            f"{name} has 4-bit codes, which are stored in elements of {dtypes.name_of(stored)}.",
            "Build the layer with that dtype as its quant_storage (bnb_4bit_quant_storage in "
            "transformers).",
            where,
        )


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
