"""Writing a Hugging Face folder: shards, their index, and the files that go with the weights."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from reshard.core import dtypes, lazy, limits, packing
from reshard.core.equality import same
from reshard.core.errors import parsing
from reshard.core.lazy import LazyTensor
from reshard.core.progress import Meter
from reshard.core.team import Team
from reshard.formats.codecs import json_reader
from reshard.formats.dcp import commit
from reshard.formats.hugging_face.ties import EMBEDDING
from reshard.formats.safetensors import writer as safetensors_writer
from reshard.naming import evidence
from reshard.storage import drafts
from reshard.storage.places import Place
from reshard.storage.tally import Tally

CONFIG = "config.json"
_ADAPTER_CONFIG = "adapter_config.json"
# transformers cannot build a model in any other.
_CONFIG_DTYPES = ("float64", "float32", "float16", "bfloat16")
_INDEX = ".safetensors.index.json"
_SIDE_FILE = re.compile(
    r"((adapter|generation|quantize|(video_)?(pre)?processor)_)?config\.json"
    r"|(tokenizer|tokenizer_config|special_tokens_map|added_tokens|tekken|normalizer)\.json"
    r"|vocab\.(json|txt)|merges\.txt|chat_template\.(json|jinja)"
    r"|(tokenizer|spiece|sentencepiece|spm|tiktoken)[\w.]*\.model[\w.]*|[\w-]+\.(tiktoken|spm)"
)
_CODE_FILE = re.compile(r"\w+\.py")
#: The files of weights that transformers, diffusers and peft would load from a folder.
WEIGHT_FILE = re.compile(
    r"((diffusion_)?pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")


@dataclass(frozen=True)
class Folder:
    """What is to be written."""

    shards: dict[str, dict[str, LazyTensor]]
    #: Each name that is left out, and the name that it is tied to.
    aliases: dict[str, str]
    #: The free text of the first shard's header.
    text: dict[str, str]
    #: The small files. The index, if there is one, is the last.
    small: dict[str, bytes]
    notes: list[str]


def side_files(folder: Place) -> dict[str, bytes]:
    """The configuration and tokenizer in a folder, and the model's code if the config names any."""
    names = [name for name, size in folder.entries().items() if size is not None]

    def read(pattern: re.Pattern[str]) -> dict[str, bytes]:
        files = {name: folder / name for name in names if pattern.fullmatch(name)}
        for file in files.values():
            limits.check(file, "the size of the file", file.size(), limits.JSON_BYTES)
        return {name: file.read() for name, file in files.items()}

    found = read(_SIDE_FILE)
    return found | (read(_CODE_FILE) if any(b'"auto_map"' in d for d in found.values()) else {})


def plan(
    tensors: Mapping[str, LazyTensor],
    side: dict[str, bytes],
    shard_bytes: int,
    cast: np.dtype | None,
) -> Folder:
    for name, tensor in tensors.items():
        safetensors_writer.entry(name, tensor)
    config, small, notes = None, dict(side), []
    if CONFIG in side:
        with parsing(CONFIG, "model configuration"):
            config = dict(json_reader.parse(side[CONFIG], unique=False))
        # `from_pretrained` casts the weights to the dtype that the config gives.
        dtype = _common_dtype(tensors) if cast is None else dtypes.name_of(cast)
        if dtype in _CONFIG_DTYPES and (retyped := _retyped(config, dtype)) != config:
            small[CONFIG] = _json(retyped)
            if cast is None:
                notes.append(f"The dtype in {CONFIG} is now {dtype}, which the weights have.")
    aliases, about_ties = _aliases(tensors, config)
    notes += about_ties
    # The config says what is tied here.
    text = safetensors_writer.text(replace(evidence.of(tensors), ties={}).on(dict(tensors)))
    kept = {name: tensor for name, tensor in tensors.items() if name not in aliases}
    stem = "diffusion_pytorch_model" if "_diffusers_version" in (config or {}) else "model"
    if config is None and _ADAPTER_CONFIG in side:  # peft reads no shards
        return Folder({"adapter_model.safetensors": kept}, aliases, text, small, notes)
    if config is None:
        notes.append(
            f"No {CONFIG} was found, and transformers needs one. Name the folder that has it "
            "with --config-from."
        )
    groups = list(packing.batches(kept.items(), lambda item: item[1].nbytes, shard_bytes))
    if len(groups) <= 1:
        return Folder({f"{stem}.safetensors": kept}, aliases, text, small, notes)
    shards = {
        f"{stem}-{number:05}-of-{len(groups):05}.safetensors": dict(group)
        for number, group in enumerate(groups, 1)
    }
    homes = {name: file for file, group in shards.items() for name in group}
    total = sum(tensor.nbytes for tensor in kept.values())
    small[stem + _INDEX] = _json({"metadata": {"total_size": total} | aliases, "weight_map": homes})
    return Folder(shards, aliases, text, small, notes)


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
    def value_of(key: str, old: object) -> Any:
        if isinstance(old, dict) and key.endswith("_config") and "model_type" in old:
            return _retyped(old, dtype)
        return dtype if key in ("dtype", "torch_dtype") and isinstance(old, str) else old

    return {key: value_of(key, old) for key, old in config.items()}


def _aliases(
    tensors: Mapping[str, LazyTensor], config: dict[str, Any] | None
) -> tuple[dict[str, str], list[str]]:
    """The names to leave out. transformers fills in only the ties that its config declares."""
    scopes = [scope for scope in (config, (config or {}).get("text_config")) if type(scope) is dict]
    declared = {scope.get("tie_word_embeddings") for scope in scopes} - {None}
    if config is not None and declared != {True}:
        return {}, []
    groups: dict[Hashable, list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(lazy.identity(tensor), []).append(name)
    aliases: dict[str, str] = {}
    notes = []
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
        else:
            notes.append(
                f"{CONFIG} ties {head} to the embedding, but their values differ. Both were "
                "written; set tie_word_embeddings to false."
            )
    return aliases, notes


def write(place: Place, folder: Folder, team: Team, meter: Meter, memory: int) -> None:
    """Write into a draft folder, each rank its share of the shards, and then publish it."""

    def begin(_: list[None]) -> list[str | None]:
        # An object store cannot rename. A new set shows there when its last file is complete.
        direct = place.in_object_store and place.kind() is None
        draft = place if direct else drafts.draft_of(place)
        draft.make_folder()
        return [None if direct else draft.name] * team.size

    def write_mine() -> dict[str, int]:
        mine = list(folder.shards.items())[team.rank :: team.size]
        meter.expect(sum(tensor.nbytes for _, shard in mine for tensor in shard.values()))
        for name, data in folder.small.items() if team.rank == 0 else ():
            if not name.endswith(_INDEX):
                (draft / name).put(data)
        for name, shard in mine:
            aliases = {alias: kept for alias, kept in folder.aliases.items() if kept in shard}
            text = folder.text if name == next(iter(folder.shards)) else {}
            with (draft / name).create() as write:
                safetensors_writer.write(write, shard, meter.tick, memory, text | aliases, tally)
        return {name: (draft / name).size() for name, _ in mine}

    def finish(_: list[None]) -> list[None]:
        files = {name: size for sizes in written for name, size in sizes.items()}
        commit.require_seen(draft, files, draft.entries())
        index = [name for name in folder.small if name.endswith(_INDEX)]
        for name in index:
            (draft / name).put(folder.small[name])
        if draft is not place:
            others = [name for name in folder.small if name not in index]
            _publish(draft, place, [*others, *folder.shards, *index])
        return [None] * team.size

    name = team.decide(lambda: None, begin)
    draft = place if name is None else place.parent / name
    # A record may feed several shards. A lone shard is checked before its file is complete.
    tally = Tally() if len(folder.shards) > 1 else None
    try:
        written = team.share(write_mine)
        if tally:
            tally.settle(team)
        team.decide(lambda: None, finish)
    except BaseException:
        drafts.discard(draft)
        raise


def _publish(draft: Place, place: Place, names: Collection[str]) -> None:
    draft.sync_folder()
    if (is_new := place.kind() is None) and draft.rename_folder(place):
        place.parent.sync_folder()
        return
    if not (is_new or place.in_object_store):
        drafts.require_replacing(draft, place)
    # The old weights go first, so that no crash leaves some old shards among the new. A single
    # file is replaced in one step.
    place.make_folder()
    remove_weights(place, spare=[name for name in names if _is_single(name)])
    for name in names:
        (draft / name).move(place / name)
    place.sync_folder()
    draft.remove_folder()


def _is_single(name: str) -> bool:
    return name.endswith("model.safetensors")


def remove_weights(place: Place, spare: Collection[str] = ()) -> None:
    """Remove the weights that a loader would find in a folder. Its other files stay."""
    found = [name for name, size in place.entries().items() if size is not None]
    old = [name for name in found if WEIGHT_FILE.fullmatch(name) and name not in spare]
    for name in sorted(old, key=lambda name: not name.endswith(".json")):
        (place / name).remove()
    place.sync_folder()
