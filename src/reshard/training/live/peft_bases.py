"""The base inside a PEFT model, as it was before peft wrapped it and its layers."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from torch import nn

from reshard.naming.names import inside, is_within, join, owner
from reshard.training.live import peft_models
from reshard.training.live.entries import Weights
from reshard.training.live.models import Model, Slot

T = TypeVar("T")
# Where each of peft's modules keeps the one whose place it has taken.
_WRAPPED = ("base_layer", "original_module", "base_model", "model")
_COPIES = "modules_to_save"
# Methods whose first values are random or constant, unless a setting says otherwise.
_INDEPENDENT = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "BOFT", "VERA")
_INDEPENDENT_STARTS = (True, False, "gaussian", "orthogonal")


def marks(weights: Weights) -> set[str]:
    """Segments of which every stored form of its adapters has some, and a base has none."""
    modules = (one for model in weights.models for one in model.modules.values())
    own = {name for one in modules for name in getattr(one, "adapter_layer_names", ())}
    return own and own | {"base_layer", "original_module"}


def wrapped_names(weights: Weights) -> Iterator[str]:
    """The names of the base's tensors that peft has changed."""
    for model in weights.models if is_adapted(weights) else ():
        places = dict(_places(model))
        yield from (n for n in model.slots if places.get(owner(n), owner(n)) != owner(n))


def is_adapted(weights: Weights) -> bool:
    """A prompt is no layer of its base."""
    return any(not config.is_prompt_learning for config in peft_models.configs(weights))


def starts_from_base(weights: Weights) -> bool:
    """Whether peft may have worked out an adapter's first values from the base's weights."""
    return any(
        config.peft_type not in _INDEPENDENT
        or getattr(config, "init_lora_weights", True) not in _INDEPENDENT_STARTS
        or getattr(config, "use_dora", False)
        or getattr(config, "trainable_token_indices", None)
        for config in peft_models.configs(weights)
    )


def parted(weights: Weights, is_fresh: bool) -> tuple[Weights, dict[str, Slot]] | None:
    """The base, and the adapters' own tensors. Their copies of modules go with it while fresh.

    None if a module around an adapter has state-dict hooks, which would expect peft's names.
    """
    bases, copies = [], []
    places: dict[str, str] = {}
    own: dict[str, Slot] = {}
    for model in weights.models:
        found = dict(_places(model))
        adapted = [name for name, one in model.modules.items() if _wrapped(one)]
        if any(is_within(name, hooked) for hooked in model.hooked for name in adapted):
            return None
        places |= found
        bases.append(_base(model, found))
        copied = list(_copies(model, found)) if is_fresh else []
        copies += [Model(slots=slots, direct=slots) for slots in copied]
        filled = {slot for one in (bases[-1].slots, *copied) for slot in one.values()}
        own |= {name: slot for name, slot in model.slots.items() if slot not in filled}
    hooked = [replace(h, prefix=places[h.prefix]) for h in weights.hooked if h.prefix in places]
    return replace(weights, models=[*copies, *bases], hooked=hooked), own


def _wrapped(module: nn.Module) -> str | None:
    peft = sys.modules["peft"]
    layers = peft.tuners.tuners_utils
    kinds = peft.PeftModel, layers.BaseTuner, layers.BaseTunerLayer, peft.utils.ModulesToSaveWrapper
    keys = _WRAPPED if isinstance(module, kinds) else ()
    return next((key for key in keys if key in module._modules), None)


def _places(model: Model) -> Iterator[tuple[str, str]]:
    """Each module of the base by its name in the PEFT model, with its own."""
    above: dict[str, str] = {}
    for name, module in model.modules.items():
        holder, _, key = name.rpartition(".")
        if name and holder not in above:
            continue
        wrapped = _wrapped(model.modules[holder]) if name else None
        if wrapped in (None, key):
            above[name] = above[holder] if wrapped else join(above.get(holder, ""), key)
            if not _wrapped(module):
                yield name, above[name]


def _base(model: Model, places: Mapping[str, str]) -> Model:
    def modules(found: Mapping[str, T]) -> dict[str, T]:
        return {places[name]: one for name, one in found.items() if name in places}

    def members(found: Mapping[str, T]) -> dict[str, T]:
        own = (name for name in found if owner(name) in places)
        return {join(places[owner(name)], inside(name, owner(name))): found[name] for name in own}

    return replace(
        model,
        slots=members(model.slots),
        direct=members(model.direct),
        extra=members(model.extra),
        transient=members(model.transient),
        modules=modules(model.modules),
        versions=modules(model.versions),
        hooked=modules(model.hooked),
    )


def _copies(model: Model, places: Mapping[str, str]) -> Iterator[dict[str, Slot]]:
    """The tensors of each copy of a module that is trained whole, under the original's names."""
    for name in model.modules:
        holder, _, key = owner(name).rpartition(".")
        if key == _COPIES and (place := places.get(join(holder, "original_module"))) is not None:
            slots = model.slots.items()
            yield {join(place, inside(n, name)): slot for n, slot in slots if is_within(n, name)}
