"""What a Trainer's checkpoint holds of a PEFT model: all that training changes, and no base."""

from __future__ import annotations

import copy
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from reshard.naming.adapters import START
from reshard.naming.names import owner
from reshard.training.live import models, peft_models
from reshard.training.live.entries import Weights
from reshard.training.live.models import Declared, Model, Slot


def _described(module: nn.Module) -> Model:
    return models.describe(module, "", Declared(None))


def _active(host: Any) -> str:
    found = host.active_adapters  # a property of peft's models, and a method of transformers'
    return (found() if callable(found) else found)[0]


def names_in_file(module: nn.Module) -> list[str]:
    """Those of peft's file for the active adapter; none without one.

    peft may ask the Hub whether the embedding has been resized.
    """
    return list(_spelling(_described(module), embeddings="auto"))


def to_save(module: nn.Module, in_file: Collection[str]) -> Weights:
    """What peft's file holds, and after that whatever else a resume needs."""
    model = _described(module)
    host: Any = model.modules[""]
    slots, computed = _by_stored_name(model, in_file)
    if computed:
        with torch.no_grad():
            save = sys.modules["peft"].get_peft_model_state_dict
            saved = save(host, adapter_name=_active(host), save_embedding_layers=False)
        slots |= {name: Slot(name, saved[name.removeprefix(_start(host))]) for name in computed}
    return _weights(slots)


def to_load(module: nn.Module, stored: set[str], is_ours: bool) -> tuple[Weights | None, list[str]]:
    """The part of a model that a checkpoint fills, and the stored names to pass over.

    None where `load` takes the whole model: without an adapter, and for peft's own files.
    """
    if not _spelling(model := _described(module)):
        return None, []
    if stored and stored <= model.slots.keys():  # under FSDP, the Trainer keeps the live names
        slots = model.slots.items()
        return _weights({n: s for n, s in slots if n in stored or s.tensor.requires_grad}), []
    by_name, computed = _by_stored_name(model, stored)
    return (_weights(by_name), computed) if is_ours else (None, [])


def _start(host: object) -> str:
    return "" if isinstance(host, sys.modules["peft"].PeftModel) else START


def _spelling(model: Model, embeddings: bool | str = False) -> dict[str, str | None]:
    """The live name for each in peft's file. None for a tensor that peft works out as it saves."""
    if not getattr(host := model.modules[""], "peft_config", None):
        return {}
    found = peft_models.spelling(model, "", _active(host), embeddings)
    return {_start(host) + spelt: live for spelt, (live, _) in found.items()}


def _by_stored_name(model: Model, wanted: Collection[str]) -> tuple[dict[str, Slot], list[str]]:
    """Every adapter, all else that training changes, and the base weights that are `wanted`."""
    host: Any = model.modules[""]
    own, start = _spelling(model), _start(host)
    spellings = (peft_models.spelling(model, "", name) for name in host.peft_config)
    adapted = {live for found in spellings for live, _ in found.values()}
    slots = {spelt: model.slots[live] for spelt, live in own.items() if live}
    taken = set(own.values())
    for name, slot in model.slots.items():
        is_changed = slot.tensor.requires_grad or _is_statistic(model, name)
        if name not in taken and (is_changed or name in adapted or start + name in wanted):
            slots[start + name] = slot
    return slots, [spelt for spelt, live in own.items() if not live]


def _is_statistic(model: Model, name: str) -> bool:
    """A frozen normalisation layer still updates these."""
    is_tracking = getattr(model.modules[owner(name)], "track_running_stats", False)
    return is_tracking and not model.slots[name].is_parameter


def _weights(slots: dict[str, Slot]) -> Weights:
    return Weights([Model(slots=slots, direct=slots)])


def save_config(host: Any, folder: Path) -> None:
    config = copy.copy(host.peft_config[_active(host)])
    config.inference_mode = True
    config.save_pretrained(str(folder))
