"""Llama-style `consolidated.NN.pth`: a plain state dict for each tensor-parallel rank."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from reshard.core.equality import same
from reshard.core.errors import parsing
from reshard.core.index import Hints, Index
from reshard.core.lazy import concat
from reshard.formats.codecs import json_reader
from reshard.formats.frameworks import common, slices
from reshard.formats.frameworks.producers import CONSOLIDATED
from reshard.naming import evidence
from reshard.storage.places import Entries, Place
from reshard.translation.records import META, ModelRecord

_EXPORTED = r"(model\.safetensors|pytorch_model\.bin)(\.index\.json)?"
_QUERY = "layers.0.attention.wq.weight"
_EMBEDDING = "tok_embeddings.weight"
# How Meta's reference model cuts its weights. The embedding differs between releases.
_PUBLISHED = {
    r"layers\.\d+\.(attention\.w[qkv]|feed_forward\.w[13])\.weight|output\.weight": 0,
    r"layers\.\d+\.(attention\.wo|feed_forward\.w2)\.weight": 1,
    r"(layers\.\d+\.(attention|ffn)_)?norm\.weight|(.*\.)?rope\.freqs": None,
}


def read(folder: Place, entries: Entries) -> Index | None:
    if any(re.fullmatch(_EXPORTED, name) for name in entries):
        return None  # a Hugging Face folder that also carries the original files
    found = common.numbered(entries, CONSOLIDATED)
    params = json_reader.read(folder / "params.json") if "params.json" in entries else {}
    listed = {}
    if "checklist.chk" in entries:
        listed = common.numbered(common.read_tag(folder / "checklist.chk").split(), CONSOLIDATED)
    suffix = found[min(found)].rpartition(".")[2]

    def name_of(rank: int) -> str:
        return f"consolidated.{rank:02d}.{suffix}"

    files = common.read_each(common.rank_files(folder, found, name_of, max(found | listed) + 1))
    with parsing(folder, "set of consolidated.NN.pth files"):
        parts = [dict(file.tree) for file in files]
        ranks = _published_ranks(parts[0], params)
        if ranks and (error := common.missing_ranks(folder, found, name_of, ranks)):
            raise error
        known = _published_dims(parts, params) if ranks == len(parts) else {}
    inferred = (
        f"The files do not record the number of ranks. Rank {len(parts) - 1} is taken to be the "
        "last, so shapes are inferred."
    )

    def index(hints: Hints) -> tuple[Index, slices.Joined]:
        joined = slices.Joined(parts[0], {}, None)
        if len(parts) > 1:
            joined = slices.join(parts, str(folder), hints, known)
        notes = [] if known or listed else [inferred]
        if joined.error:
            notes.append("The files do not say how they are split: pass split_dims= (--split-dim).")
        weights = joined.weights | (_shared_heads(parts, params, joined) if known else {})
        weights = evidence.of(files[0].tree).on(weights)
        is_llama = _QUERY in weights and type(params) is dict
        return Index(
            ModelRecord(META, settings=params).on(weights) if is_llama else weights,
            "llama",
            str(folder),
            producer="Llama-style (FairScale)",
            world_size=len(parts),
            fingerprint=common.fingerprint(files),
            notes=tuple(notes),
            refine=refine,
        ), joined

    def refine(hints: Hints) -> Index:
        refined, joined = index(hints)
        if joined.error:
            raise joined.error
        return refined

    return index(Hints())[0]


def _published_ranks(part: Mapping[str, Any], params: Mapping[str, Any]) -> int | None:
    """How many ranks there were, if the names and shapes are those of the published models."""
    if _QUERY not in part:
        return None
    rows, dim = part[_QUERY].shape
    whole = params["n_heads"] * params["head_dim"] if params.get("head_dim") else dim
    return whole // rows if whole % rows == 0 and params.get("dim", dim) == dim else None


def _published_dims(
    parts: Sequence[Mapping[str, Any]], params: Mapping[str, object]
) -> slices.Dims:
    first, dim = parts[0], parts[0][_QUERY].shape[1]
    known: dict[str, int | None] = {
        name: cut for name in first for rule, cut in _PUBLISHED.items() if re.fullmatch(rule, name)
    }
    if _EMBEDDING in first:
        rows, columns = first[_EMBEDDING].shape
        vocabulary = params.get("vocab_size", -1)
        if "output.weight" in first:
            vocabulary = sum(part["output.weight"].shape[0] for part in parts)
        if columns * len(parts) == dim:  # Llama 1 and 2
            known[_EMBEDDING] = 1
        elif columns == dim and rows < vocabulary:  # Llama 3
            known[_EMBEDDING] = 0
    key = _QUERY.replace("wq", "wk")
    if not params and len(parts) > 1 and key in first and same(first[key], parts[1][key]):
        # Ranks may be sharing heads, and only params.json would say how many there are.
        return {name: cut for name, cut in known.items() if not _is_key_or_value(name)}
    return known


def _shared_heads(
    parts: Sequence[Mapping[str, Any]], params: Mapping[str, object], joined: slices.Joined
) -> dict[str, Any]:
    """With more ranks than key and value heads (405B on 16), neighbours hold the same head."""
    heads = params.get("n_kv_heads")
    if not isinstance(heads, int) or not 0 < heads < len(parts):
        return {}
    copies, found = len(parts) // heads, {}
    for name in filter(_is_key_or_value, joined.dims):
        held = [part[name] for part in parts]
        if all(same(one, held[at - at % copies]) for at, one in enumerate(held)):
            found[name] = concat(held[::copies])
    return found


def _is_key_or_value(name: str) -> bool:
    return name.endswith(("attention.wk.weight", "attention.wv.weight"))
