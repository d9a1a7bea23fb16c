"""accelerate's `save_state`, and the `checkpoint-N` folders of the Trainer that is built on it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from reshard.core.errors import DamageError
from reshard.core.index import Index
from reshard.core.values import Deferred
from reshard.formats import dcp, hugging_face, rank_files, torch_save
from reshard.formats.codecs import json_reader
from reshard.formats.frameworks import common, deepspeed
from reshard.formats.hugging_face import parts as hugging_face_parts
from reshard.formats.hugging_face.files import ADAPTER_CONFIG, CONFIG, has_whole_set
from reshard.naming.live_averages import SETTINGS
from reshard.storage.places import Entries, Place

# In each pattern the first group is the object's number, and the second a rank's.
_FSDP_MODEL = r"pytorch_model_fsdp(?:_(\d+))?(?:_rank(\d+))?(?:\.bin)?"
_MODEL = r"(?:pytorch_)?model(?:_(\d+))?()\.(?:safetensors|bin)"
_LORA = r"pytorch_lora_weights()()\.(?:safetensors|bin)"  # all that diffusers keeps of such a run
_OPTIMIZER = r"optimizer(?:_(\d+))?(?:_rank(\d+))?(?:\.bin|\.pt)?"
_SMALL = (
    r"(scheduler|sampler|dl_state_dict|scaler|custom_checkpoint|training_args)(_\d+)?\.(bin|pt|pkl)"
)
_GENERATORS = {
    "random_states": (r"random_states_(\d+)\.pkl", "random_states_{}.pkl"),
    "rng_state": (r"rng_state(?:_(\d+))?\.pth", "rng_state_{}.pth"),
}


def read(folder: Place, entries: Entries) -> Index | None:
    generators = {
        key: common.rank_values(folder, found, name.format)
        for key, (pattern, name) in _GENERATORS.items()
        if (found := common.numbered(entries, pattern))
    }
    size = max((part.world_size or 1 for part in generators.values()), default=None)
    engine = deepspeed.read(folder, entries) if "latest" in entries else None
    optimizers = _objects(folder, entries, "optimizer", _OPTIMIZER, size)
    models = _objects(folder, entries, "model", _FSDP_MODEL, size)
    if not (generators or engine or optimizers or models):
        return None  # a published model that carries its trainer_state.json
    trainer = "trainer_state.json" in entries
    if not (models or engine):
        if ".metadata" in entries:
            return None  # DCP, beside which a program keeps its counters or random state
        models = _plain_models(folder, entries, trainer)
    several, lacking = hugging_face_parts.entries(folder) if not engine else ({}, ())
    parts = several or {key: load() for key, load in models.items()}
    has_model = bool(parts or engine)
    # A hook may save the models to subfolders. Beside a model, only its average is not a copy.
    for key, index in {} if several else hugging_face_parts.in_subfolders(folder).items():
        if settings := hugging_face_parts.averaging(folder / key):
            parts |= {key: index, key + SETTINGS: Index(settings, "json", str(folder / key))}
        elif not (models or engine):
            parts[key], has_model = index, CONFIG not in entries
    expects_model = has_model or CONFIG in entries or ADAPTER_CONFIG in entries
    adapters = {} if expects_model else hugging_face_parts.named_adapters(folder)
    parts |= adapters
    parts |= {key: common.optional(load, folder) for key, load in optimizers.items()} | generators
    for name in filter(re.compile(_SMALL).fullmatch, entries):
        parts[name.partition(".")[0]] = Index(common.deferred(folder / name), "torch", name)
    if trainer:
        state = Deferred(partial(json_reader.read, folder / "trainer_state.json"))
        parts["trainer_state"] = Index(state, "json", str(folder))
    producer = "transformers Trainer" if trainer else "accelerate"
    if engine:
        return common.combined(
            replace(engine, producer=f"{producer} with {engine.producer or 'DeepSpeed'}"), parts
        )
    size = max(filter(None, [size, *(part.world_size for part in parts.values())]), default=None)
    if not (has_model or adapters):
        remedy = "Copy the checkpoint again or, if a hook saved the model elsewhere, open that."
        parts["model"] = common.lost(DamageError("the model's file is missing.", remedy, folder))
    whole = Index({}, "accelerate", str(folder), producer, size, problems=lacking)
    return common.combined(
        replace(whole, has_parts=bool(several or not (models or adapters))), parts
    )


def without_loose_state(entries: Entries) -> Entries:
    """Where no model lies, files of these names are a program's own, which `read` leaves to DCP."""
    has_model = any(re.fullmatch(f"{_FSDP_MODEL}|{_MODEL}", name) for name in entries)
    if has_model or has_whole_set(entries):
        return dict(entries)
    loose = re.compile("|".join([_OPTIMIZER, *(pattern for pattern, _ in _GENERATORS.values())]))
    return {n: size for n, size in entries.items() if size is None or not loose.fullmatch(n)}


def _plain_models(folder: Place, entries: Entries, trainer: bool) -> dict[str, Callable[[], Index]]:
    """The Trainer calls `save_pretrained`, which may shard the weights or save only an adapter."""
    single = _objects(folder, entries, "model", _MODEL, None)
    if (trainer or not single) and (saved := hugging_face.read(folder, alone=False)):
        return {"model": lambda: saved}
    return single or _objects(folder, entries, "model", _LORA, None)


def _objects(
    folder: Place, entries: Entries, key: str, pattern: str, size: int | None
) -> dict[str, Callable[[], Index]]:
    """How to read each model or optimizer, under `key`, `key_1` and so on."""
    files: dict[int, dict[int | None, str]] = {}
    for match in filter(None, map(re.compile(pattern).fullmatch, entries)):
        rank = int(match[2]) if match[2] else None
        files.setdefault(int(match[1] or 0), {}).setdefault(rank, match[0])
    return {
        f"{key}_{number}" if number else key: partial(_object, folder, key, files[number], size)
        for number in sorted(files)
    }


def _object(folder: Place, key: str, files: Mapping[int | None, str], size: int | None) -> Index:
    if None not in files:
        found = {rank: name for rank, name in files.items() if rank is not None}
        stem = found[min(found)].rpartition("_rank")[0]
        size = max(size or 0, max(found) + 1)
        places = common.rank_files(folder, found, f"{stem}_rank{{}}.bin".format, size)
        return rank_files.read_files(places, f"{folder}/{stem}_rank*.bin")
    place = folder / files[None]
    if place.name.endswith(".safetensors"):
        return hugging_face.read_files([place], str(place))
    if place.kind() == "file":
        return torch_save.read_index(place)
    if (stored := dcp.read(place)) is None:
        raise common.unfinished(place)
    return replace(stored, tree=stored.tree.get(key, stored.tree))
