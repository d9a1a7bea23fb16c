"""What a Hugging Face folder is to hold: shards, their index, and the files beside them."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from reshard.core import dtypes, lazy, limits, packing
from reshard.core.equality import same
from reshard.core.errors import listing
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Tick
from reshard.formats.hugging_face.files import (
    ADAPTER_CONFIG,
    CONFIG,
    INDEX,
    MODULES,
    PIPELINE,
    USUAL,
    parse_config,
)
from reshard.formats.hugging_face.ties import EMBEDDING
from reshard.formats.safetensors import torchao
from reshard.formats.safetensors import writer as safetensors_writer
from reshard.naming import evidence
from reshard.storage.places import Write
from reshard.storage.tally import Tally

# transformers cannot build a model in any other.
_CONFIG_DTYPES = ("float64", "float32", "float16", "bfloat16")
_ADAPTER = "adapter_model.safetensors"
# How peft begins the names in an adapter's file, of layers and of a learnt prompt.
_IN_AN_ADAPTER = re.compile(r"base_model\.|prompt_|.*\.lora_")
_HUB_NAME = re.compile(r"(\w[\w.-]*(/\w[\w.-]*)?)?")
# Where a model or a tokenizer came from, and the file in which its old weights lay.
_ORIGINS = ("_name_or_path", "name_or_path", "transformers_weights")
_BASE = "base_model_name_or_path"
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")


@dataclass(frozen=True)
class Folder:
    """What is to be written."""

    shards: dict[str, dict[str, LazyTensor]]
    #: The free text of each shard's header, with the names that are left out as ties.
    headers: dict[str, dict[str, str]]
    side: dict[str, bytes]
    #: The files that list others: the index of several shards, or of several parts.
    index: dict[str, bytes]
    notes: list[str]
    #: For a model in several parts: the paths of those that are written, and of those that stay.
    parts: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        """Readers take none of the files without the last."""
        return sorted([*self.side, *self.shards, *self.index], key=lambda name: "/" not in name)

    @property
    def is_adapter(self) -> bool:
        return _ADAPTER in self.shards


def plan(
    tensors: Mapping[str, LazyTensor],
    side: dict[str, bytes],
    shard_bytes: int,
    cast: np.dtype | None,
    ties: Mapping[str, str] | None = None,
    left_out: Callable[[], Mapping[str, LazyTensor]] = dict,
) -> Folder:
    """`ties` are those of the config's architecture, where that is known.

    `left_out` gives the tensors that the model has only through its ties.
    """
    tensors = torchao.flattened(tensors)
    ties = {copy: one for copy, one in (ties or {}).items() if copy in tensors and one in tensors}
    for name, tensor in tensors.items():
        safetensors_writer.entry(name, tensor)
    side, notes = _without_origins(side)
    if is_adapter := holds_adapter(side, tensors):
        side.pop(CONFIG, None)  # with it, transformers would look here for the base's weights
    else:
        side.pop(ADAPTER_CONFIG, None)
    config = stated = parse_config(side[CONFIG], CONFIG) if CONFIG in side else None
    aliases, untied = _as_tied(tensors, ties) if ties else _aliases(tensors, config)
    if config is not None:
        # `from_pretrained` casts the weights to the dtype that the config gives.
        dtype = _common_dtype(tensors) if cast is None else dtypes.name_of(cast)
        config = _retyped(config, dtype) if dtype in _CONFIG_DTYPES else config
        if config != stated and cast is None:
            notes.append(f"The dtype in {CONFIG} is now {dtype}, which the weights have.")
        # In T5 and its kin the setting also scales the logits, so there it is not ours to change.
        if untied and not config.get("is_encoder_decoder"):
            config, aliases = _untied(config), {}
            # The setting stood for every tie, such as that of BERT's bias.
            tensors = evidence.of(tensors).on({**tensors, **left_out()})
            notes.append(
                f"{listing(untied)} differs from the embedding, so tie_word_embeddings in "
                f"{CONFIG} is now false."
            )
        if config != stated:
            side[CONFIG] = _json(config)
    # The config says what is tied here.
    text = safetensors_writer.text(replace(evidence.of(tensors), ties={}).on(dict(tensors)))
    kept = {name: tensor for name, tensor in tensors.items() if name not in aliases}
    stem = "diffusion_pytorch_model" if _is_diffusers(config or {}) else "model"
    if is_adapter:  # peft reads no shards
        return Folder({_ADAPTER: kept}, {_ADAPTER: text | aliases}, side, {}, notes)
    if config is None:
        notes.append(
            f"No {CONFIG} was found, and transformers needs one. Name the folder that has it with "
            "config_from= (--config-from)."
        )
    groups = list(packing.batches(kept.items(), lambda item: item[1].nbytes, shard_bytes))
    if len(groups) <= 1:
        name = f"{stem}.safetensors"
        return Folder({name: kept}, {name: text | aliases}, side, {}, notes)
    shards = {
        f"{stem}-{number:05}-of-{len(groups):05}.safetensors": dict(group)
        for number, group in enumerate(groups, 1)
    }
    homes = {name: file for file, group in shards.items() for name in group}
    total = sum(tensor.nbytes for tensor in kept.values())
    index = _json({"metadata": {"total_size": total} | aliases, "weight_map": homes})
    with limits.before_writing("the index of the shards"):
        limits.check("", "the number of tensors", len(homes), limits.TENSORS)
        limits.check("", "its size", len(index), limits.JSON_BYTES)
    headers = {file: {} if number else dict(text) for number, file in enumerate(shards)}
    for alias, name in aliases.items():
        headers[homes[name]][alias] = name
    return Folder(shards, headers, side, {f"{stem}.safetensors{INDEX}": index}, notes)


def of_module(tensors: Mapping[str, LazyTensor], side: Mapping[str, bytes]) -> Folder:
    """For a part that is no library's model: it has one file of weights, or none."""
    for name, tensor in tensors.items():
        safetensors_writer.entry(name, tensor)
    shards, (side, notes) = {USUAL[0]: dict(tensors)} if tensors else {}, _without_origins(side)
    return Folder(shards, {name: {} for name in shards}, side, {}, notes)


def joined(parts: Mapping[str, Folder], top: Mapping[str, bytes], kept: list[str]) -> Folder:
    """The parts under their paths, with the files `top`.

    Without its list of parts, a model at the top would pass for the whole, so there it comes last.
    """
    whole = replace(of_module({}, top), parts=list(parts), kept=kept)
    for path, one in parts.items():
        for kind in ("shards", "headers", "side", "index"):
            own = getattr(one, kind).items()
            getattr(whole, kind).update((posixpath.join(path, name), v) for name, v in own)
        whole.notes.extend(f"{path}: {note}" if path else note for note in one.notes)
    if not (("" in parts and parts[""].shards) or "" in kept):
        whole.index.update(
            {name: whole.side.pop(name) for name in (PIPELINE, MODULES) if name in top}
        )
    return whole


def _is_diffusers(config: Mapping[str, object]) -> bool:
    return "_diffusers_version" in config or (
        "_class_name" in config and "model_type" not in config
    )


def holds_adapter(side: Mapping[str, bytes], names: Iterable[str]) -> bool:
    return ADAPTER_CONFIG in side and any(map(_IN_AN_ADAPTER.match, names))


def _without_origins(side: Mapping[str, bytes]) -> tuple[dict[str, bytes], list[str]]:
    """The files, less the paths on the machine that wrote them."""

    def cleaned(node: dict[str, Any], ends: tuple[str, ...]) -> dict[str, Any]:
        return {
            key: cleaned(value, ends) if type(value) is dict else value
            for key, value in node.items()
            if not (key.endswith(ends) and type(value) is str and not _HUB_NAME.fullmatch(value))
        }

    files, notes = dict(side), []
    for name, data in side.items():
        if name.endswith((CONFIG, PIPELINE)) and re.search(rb'(_or_path|_file|_weights)"', data):
            old = parse_config(data, name)
            new = cleaned(old, ("name_or_path", *["_file"] * name.startswith("tokenizer")))
            new = {key: value for key, value in new.items() if key not in _ORIGINS}
            files[name] = data if new == old else _json(new)
            if _BASE in old.keys() - new.keys():
                notes.append(
                    f"{name} named its base model by a local path, which was left out. Load it "
                    f"with PeftModel.from_pretrained(base, folder), or set {_BASE}."
                )
    return files, notes


def _common_dtype(tensors: Mapping[str, LazyTensor]) -> str | None:
    """The type of all the weights. A quantized model has none: its floats may be mere scales."""
    found = {dtypes.name_of(t.dtype) for t in tensors.values() if dtypes.is_float(t.dtype)}
    packed = any(
        t.ndim > 1
        and name.endswith(("weight", "packed", "blocks"))
        and not dtypes.is_float(t.dtype)
        for name, t in tensors.items()
    )
    return found.pop() if len(found) == 1 and not packed else None


def _json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def _retyped(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    def value_of(key: str, old: object) -> object:
        if isinstance(old, dict) and key.endswith("_config") and "model_type" in old:
            return _retyped(old, dtype)
        return dtype if key in ("dtype", "torch_dtype") and isinstance(old, str) else old

    return {key: value_of(key, old) for key, old in config.items()}


def _as_tied(
    tensors: Mapping[str, LazyTensor], ties: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """The ties that hold, and the names whose values differ from those that they are tied to."""

    def holds(a: LazyTensor, b: LazyTensor) -> bool:
        return lazy.identity(a) == lazy.identity(b) or same(a, b, exact=True)

    aliases = {copy: one for copy, one in ties.items() if holds(tensors[copy], tensors[one])}
    return aliases, [copy for copy in ties if copy not in aliases]


def _aliases(
    tensors: Mapping[str, LazyTensor], config: dict[str, Any] | None
) -> tuple[dict[str, str], list[str]]:
    """The names to leave out, and the heads that the config ties although their values differ.

    transformers fills in only the ties that its config declares.
    """
    scopes = [scope for scope in (config, (config or {}).get("text_config")) if type(scope) is dict]
    declared = {scope.get("tie_word_embeddings") for scope in scopes} - {None}
    if config is not None and declared != {True}:
        return {}, []
    groups: dict[Hashable, list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(lazy.identity(tensor), []).append(name)
    aliases: dict[str, str] = {}
    untied = []
    for group in groups.values():
        embeddings = sorted(filter(EMBEDDING.search, group), key=lambda name: name.count("."))
        if embeddings or config is None:
            kept = (embeddings or group)[0]
            # In a header, a name without a dot could be taken for free text.
            aliases |= {name: kept for name in group if name != kept and "." in name}
    # A sharded save holds a tie as two equal copies.
    embeddings = [name for name in tensors if EMBEDDING.search(name) and name not in aliases]
    heads = [name for name in tensors if _HEAD.search(name) and name not in aliases]
    for head in heads if declared else ():
        if twin := next(
            (name for name in embeddings if same(tensors[head], tensors[name], exact=True)), None
        ):
            aliases[head] = twin
        elif embeddings:
            untied.append(head)
    return aliases, untied


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    inner = {key: _untied(config[key]) for key in ["text_config"] if type(config.get(key)) is dict}
    return config | inner | {"tie_word_embeddings": False}


def write(
    out: Write, folder: Folder, name: str, tick: Tick, memory: int, tally: Tally | None
) -> None:
    """One file of the folder."""
    if (shard := folder.shards.get(name)) is None:
        out((folder.side | folder.index)[name])
        return
    safetensors_writer.write(out, shard, tick, memory, folder.headers[name], tally)
