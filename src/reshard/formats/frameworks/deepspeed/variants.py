"""Pipeline, expert and NVMe checkpoints: no optimizer, and the weights if they are exact."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from reshard.core.errors import (
    MODEL_ALONE,
    DamageError,
    UnsupportedError,
    damaged,
    listing,
    parsing,
)
from reshard.formats.frameworks import common
from reshard.formats.frameworks.deepspeed.files import Files, ModelRank
from reshard.formats.frameworks.deepspeed.weights import parameter_shapes

_PIPELINE = "pipeline parallelism"
_EXPERTS = "expert parallelism (MoE)"
_NVME = "NVMe offload"

_LAYER = re.compile(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt")
_EXPERT = re.compile(r"(?:layer_(\d+)_)?expert_(\d+)_mp_rank_(\d+)_model_states\.pt")
_EXPERT_NAME = ".deepspeed_moe.experts.deepspeed_experts."


def recognise(files: Files) -> str | None:
    if any(_EXPERT.fullmatch(name) or name.startswith("expp_rank_") for name in files.entries):
        return _EXPERTS
    if any(re.fullmatch(r"layer_\d+.*model_states\.pt", name) for name in files.entries):
        return _PIPELINE
    if "offloaded_tensors" in files.entries:
        return _NVME
    first = files.model_states(0)[0]
    if first.get("num_experts") or _has_autoep(first):
        return _EXPERTS
    return _PIPELINE if first["module"] is None else None


def _has_autoep(state: Mapping[str, object]) -> bool:
    return bool(state.get("ds_autoep_layers") or state.get("autoep_layers"))


def read(files: Files, variant: str) -> list[ModelRank]:
    lead = f"{files.folder}: this DeepSpeed checkpoint uses {variant}"
    try:
        with parsing(files.folder, "DeepSpeed checkpoint"):
            found = None
            if variant != _NVME and "mp_rank_00_model_states.pt" in files.entries:
                found = _layers(files) if variant == _PIPELINE else _with_experts(files)
    except DamageError as error:
        cause = [f"{lead}, and its weights cannot be read.", error.summary]
        raise DamageError(cause, error.remedy) from error
    if not found:
        raise UnsupportedError(
            f"{lead}, in a form that reshard does not read.",
            "Load it with DeepSpeed and save the whole model, as with save_16bit_model.",
        )
    refusal = UnsupportedError(
        f"{lead}, whose optimizer state and fp32 masters are not supported.", MODEL_ALONE
    )
    return [ModelRank(variant, weights, refusal) for weights in found]


def _layers(files: Files) -> list[dict[str, Any]] | None:
    """For each tensor-parallel rank, every stage's layers under `PipelineModule`'s names."""
    stages = [files.model_states(rank)[0] for rank in files.model_parallel_ranks()]
    if any(stage["module"] for stage in stages):
        return None
    matches = filter(None, map(_LAYER.fullmatch, files.entries))
    layers = sorted((int(match[2] or 0), int(match[1]), match[0]) for match in matches)
    found: dict[int, dict[str, Any]] = {}
    for (rank, number, _), saved in zip(
        layers, files.trees([files.folder / n for *_, n in layers])
    ):
        found.setdefault(rank, {}).update({f"{number}.{key}": saved[key] for key in saved})
    if error := common.missing_ranks(files.folder, found, lambda r: f"layer_*-model_{r:02d}-*.pt"):
        raise error
    listed = [name for stage in stages for name in _listed(stage) if name[0].isdecimal()]
    if absent := {int(n.split(".")[0]) for n in listed for one in found.values() if n not in one}:
        names = [f"layer_{number:02d}" for number in sorted(absent)]
        raise damaged(files.folder, f"the files of {listing(names)} are missing")
    return list(found.values())


def _listed(stage: Mapping[str, object]) -> list[str]:
    return [name for group in parameter_shapes(stage) for name in group]


def _with_experts(files: Files) -> list[dict[str, Any]] | None:
    """The dense weights, and every expert's under its global number."""
    matches = list(filter(None, map(_EXPERT.fullmatch, files.entries)))
    found = []
    for rank in files.model_parallel_ranks():
        state = files.model_states(rank)[0]
        counts = state.get("num_experts")
        if not counts or _has_autoep(state):
            return None
        weights = dict(state["module"])
        own = [match for match in matches if int(match[3]) == rank]
        for saved in files.trees([files.folder / match[0] for match in own]):
            if not all(_EXPERT_NAME in name for name in saved):
                return None
            weights |= saved
        held = {(int(match[1] or 0), int(match[2])) for match in own}
        for layer, count in enumerate(counts if isinstance(counts, list) else [counts]):
            if (
                absent := next((e for e in range(count) if (layer, e) not in held), None)
            ) is not None:
                name = f"layer_{layer}_expert_{absent}_mp_rank_{rank:02d}_model_states.pt"
                raise damaged(files.folder, f"the file {name} is missing")
        found.append(weights)
    return found
