"""The PEFT adapters in a live model, and what peft calls their tensors in its files."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any

import torch

from reshard.core.errors import UnsupportedError
from reshard.naming.names import is_within, join
from reshard.naming.targets import Spelling, WantedAdapter
from reshard.training.live import hooks
from reshard.training.live.entries import Weights
from reshard.training.live.models import Model


def adapters(weights: Weights) -> list[WantedAdapter]:
    return [
        WantedAdapter(name, host, cache(partial(spelling, model, host, name)))
        for model in (weights.models if "peft" in sys.modules else ())
        for host in model.outermost(_configs)
        for name in _configs(model.modules[host])
    ]


def is_merged(weights: Weights) -> bool:
    modules = (one for model in weights.models for one in model.modules.values())
    return "peft" in sys.modules and any(vars(one).get("merged_adapters") for one in modules)


def require_unmerged(found: Iterable[Weights]) -> None:
    """That an adapter is merged is in no state dict, so the weights would pass for the base's."""
    if any(map(is_merged, found)):
        raise UnsupportedError(
            "The model's adapter is merged into its base weights, so it would be counted twice or "
            "not at all.",
            "Call unmerge_adapter() first, or use the model that merge_and_unload() returns.",
        )


def config_to_merge(weights: Weights, adapter: str) -> dict[str, Any] | None:
    """That of the adapter of this name, if the model has one."""
    require_unmerged([weights])
    return next((one[adapter].to_dict() for one in _tables(weights) if adapter in one), None)


def configs(weights: Weights) -> list[Any]:
    return [config for table in _tables(weights) for config in table.values()]


def _tables(weights: Weights) -> Iterator[dict[str, Any]]:
    hosts = (model.modules[host] for model in weights.models for host in model.outermost(_configs))
    return map(_configs, hosts)


def scales(weights: Weights, adapter: str) -> dict[str, float]:
    """What each layer multiplies the adapter by, under the name of the weight that it adapts."""
    return {
        join(name, getattr(module, "parameter_name", "weight")): float(scaling[adapter])
        for model in weights.models
        for name, module in model.modules.items()
        if isinstance(scaling := vars(module).get("scaling"), dict) and adapter in scaling
    }


def _configs(module: object) -> dict[str, Any]:
    found = getattr(module, "peft_config", None)
    return found if isinstance(found, dict) else {}


def spelling(model: Model, host: str, adapter: str, embeddings: bool | str = False) -> Spelling:
    """Has peft save the adapter from tensors with no data, so that it reads and gathers nothing."""
    module = model.modules[host]
    with hooks.hollow(model, host) as stand_ins:
        state = {name: torch.empty_like(tensor) for name, tensor in stand_ins.items()}
        saved = _saved(module, state, adapter, embeddings)
    live = {id(t): join(host, name) for held in (stand_ins, state) for name, t in held.items()}
    found = {spelt: (live.get(id(t)), tuple(t.shape)) for spelt, t in saved.items()}
    # Of a prompt encoder that has layers of its own, peft saves only the output.
    encoder = {n for n in model.slots if is_within(n, join(host, "prompt_encoder", adapter))}
    if encoder - {name for name, _ in found.values()}:
        return {spelt: (None if n in encoder else n, shape) for spelt, (n, shape) in found.items()}
    return found


def _saved(
    module: object, state: dict[str, torch.Tensor], adapter: str, embeddings: bool | str
) -> dict[str, torch.Tensor]:
    table = _configs(module)
    own = table[adapter]
    table[adapter] = copy.copy(own)  # peft may change it
    table[adapter].inference_mode = True  # or else it would run a prompt encoder
    try:
        save = sys.modules["peft"].get_peft_model_state_dict
        return save(module, state, adapter, save_embedding_layers=embeddings)
    except (AttributeError, KeyError, NotImplementedError, RuntimeError, TypeError, ValueError):
        return {}  # peft writes no files of this model, or not without its values
    finally:
        table[adapter] = own
