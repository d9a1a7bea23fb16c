"""The orders in which a Megatron model may have held its parameters. No file records it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import NamedTuple

from reshard.core.index import Outline
from reshard.core.lazy import LazyTensor
from reshard.translation.megatron import EXPERTS, WORDS

_BEFORE = WORDS, "embedding.position_embeddings.weight", "embedding.tokentype_embeddings.weight"
_AFTER = "decoder.final_layernorm.weight", "decoder.final_layernorm.bias", "output_layer.weight"
_IN_LAYER = re.compile(r"decoder\.layers\.(\d{1,9})\.(.+)")
_QKV_NORM, _MLP_NORM = "self_attention.linear_qkv.layer_norm_", "mlp.linear_fc1.layer_norm_"
# A plain layer files its two norms under the names that they have in Transformer Engine's.
_FILED_AS = {"input_layernorm.": _QKV_NORM, "pre_mlp_layernorm.": _MLP_NORM}
# What each part of a layer puts before "weight" and "bias", in the order in which it is built.
_ATTENTION = [
    f"self_attention.{part}"
    for part in [
        "linear_proj.",
        "linear_qkv.layer_norm_",
        "linear_qkv.",
        "linear_q_proj.",
        "linear_q_down_proj.",
        "linear_q_up_proj.layer_norm_",
        "linear_q_up_proj.",
        "linear_kv_down_proj.",
        "linear_kv_up_proj.layer_norm_",
        "linear_kv_up_proj.",
        "q_layernorm.",
        "k_layernorm.",
        "kv_layernorm.",
    ]
]
_BEFORE_EXPERTS = "pre_mlp_layernorm.", _MLP_NORM, "mlp.router."
_MLP = "linear_fc1.", "linear_fc2."
_AFTER_EXPERTS = [f"mlp.{a}{b}" for a in ("shared_experts.", "") for b in _MLP]


class Parameter(NamedTuple):
    names: tuple[str, ...]  # of what stores it: one tensor, or its gate's and its up projection's
    expert: int | None = None  # its place along the first dimension, if that counts experts


Order = tuple[Parameter, ...]


def candidates(weights: Mapping[str, LazyTensor], models: Iterable[Outline]) -> list[Order]:
    """The orders of `GPTModel`'s layer specs, and those of `models`, for the whole model."""
    specs = [_of_spec(weights, *choice) for choice in product((False, True), repeat=2)]
    found = list(specs)
    for model in models:
        own = {_filed(one.name, weights): one.trainable for one in model.weights if not one.tied_to}
        frozen = set(_parameters(weights, *(name for name in own if not own[name])))
        found += [tuple(p for p in spec if Parameter(p.names) not in frozen) for spec in specs]
        found.append(tuple(_parameters(weights, *filter(own.get, own))))
    return list(dict.fromkeys(found))


def _filed(name: str, weights: Mapping[str, LazyTensor]) -> str:
    options = (name.replace(own, filed) for own, filed in _FILED_AS.items())
    return next((one for one in (name, *options) if one in weights), name)


def _of_spec(weights: Mapping[str, LazyTensor], is_fused: bool, is_grouped: bool) -> Order:
    """A fused norm belongs to the layer after it. Grouped experts go by matrix, not by expert."""
    attention = _ATTENTION if is_fused else [_QKV_NORM, *(p for p in _ATTENTION if p != _QKV_NORM)]
    core = attention.index("self_attention.linear_proj.")  # core_attention is built just before it
    found = list(_parameters(weights, *_BEFORE))
    for number in sorted({int(match[1]) for match in map(_IN_LAYER.fullmatch, weights) if match}):
        layer = f"decoder.layers.{number}."
        found += _parameters(
            weights,
            *_names(layer, "input_layernorm.", *attention[:core]),
            f"{layer}self_attention.core_attention.softmax_offset",
            *_names(layer, *attention[core:], *_BEFORE_EXPERTS),
        )
        experts = [list(_experts(weights, _names(layer + EXPERTS, part))) for part in _MLP]
        by_matrix = [one for matrix in experts for one in matrix]
        found += by_matrix if is_grouped else sorted(by_matrix, key=lambda one: one.expert or 0)
        gate = f"{layer}mlp.shared_experts.gate_weight"
        found += _parameters(weights, gate, *_names(layer, *_AFTER_EXPERTS))
    return (*found, *_parameters(weights, *_AFTER))


def _names(owner: str, *parts: str) -> list[str]:
    return [f"{owner}{part}{end}" for part in parts for end in ("weight", "bias")]


def _parameters(weights: Mapping[str, LazyTensor], *names: str) -> Iterator[Parameter]:
    """Those that the files have. `singleton_local_shards` stores a gated matrix as two."""
    for name in names:
        if name in weights:
            yield Parameter((name,))
        elif all(half in weights for half in (f"{name}_w", f"{name}_v")):
            yield Parameter((f"{name}_w", f"{name}_v"))


def _experts(weights: Mapping[str, LazyTensor], names: list[str]) -> Iterator[Parameter]:
    if stored := [name for name in names if name in weights]:
        experts = range(weights[stored[0]].shape[0])
        yield from (Parameter((name,), expert) for expert in experts for name in stored)
