"""Ties that safetensors files declare, since they cannot store one tensor under two names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

EMBEDDING = re.compile(r"(^|\.)(\w*embed(?!_out)\w*|wte|shared)\.weight$")
# transformers puts `lm_head` beside a base model of one of these names.
_BASE_MODEL = re.compile(r"(^|.*?\.)(model|transformer|backbone)\.")
_WITH_A_HEAD = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def of_metadata(pairs: Mapping[str, object], tensors: Mapping[str, object]) -> dict[str, str]:
    """Writers note `alias: name`, in metadata that is free text besides."""
    return {
        alias: name
        for alias, name in pairs.items()
        if type(name) is str and name in tensors and alias not in tensors and alias != "format"
    }


def spelt_as_weights(declared: Mapping[str, str], tensors: Mapping[str, object]) -> list[str]:
    """The aliases that are no free text, such as `head.weight` and unlike `pruned`."""
    ends = {str(name).rpartition(".")[2] for name in tensors} if declared else ()
    return [alias for alias in declared if "." in alias or alias in ends]


def of_config(config: Mapping[str, Any], tensors: Mapping[str, Any]) -> dict[str, str]:
    """The head that `tie_word_embeddings` stands for, where its name and its twin are clear."""
    if _is_encoder_decoder(config):
        return {}
    text, tied = _text(config), _stated(config)
    classes = config.get("architectures")
    headless = type(classes) is list and not any(str(c).endswith(_WITH_A_HEAD) for c in classes)
    if not tied or not all(tied) or headless:
        return {}
    shapes: dict[str, Any] = {str(name): getattr(one, "shape", ()) for name, one in tensors.items()}
    found = [
        name
        for name, shape in shapes.items()
        if len(shape) == 2 and EMBEDDING.search(name)
        if shape == (text.get("vocab_size", shape[0]), text.get("hidden_size", shape[1]))
    ]
    if len(found) != 1 or not (base := _BASE_MODEL.match(found[0])):
        return {}
    # Whatever lies beside the base model is a head, or a part of one that has another name.
    if any(name.startswith(base[1]) and not name.startswith(base[0]) for name in shapes):
        return {}
    head = f"{base[1]}lm_head.weight"
    is_elsewhere = any(name != head and f".{name}".endswith(".lm_head.weight") for name in shapes)
    return {} if is_elsewhere else {head: found[0]}


def are_off(config: Mapping[str, Any]) -> bool:
    """Whether the config says that nothing is tied. If it says nothing, the class decides."""
    is_off = config.get("tie_word_embeddings") is False and not any(_stated(config))
    return is_off and not _is_encoder_decoder(config)


def _is_encoder_decoder(config: Mapping[str, Any]) -> bool:
    """These have several embeddings, and heads of various names."""
    return bool(config.get("is_encoder_decoder")) or "decoder_layers" in config


def _text(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config["text_config"] if type(config.get("text_config")) is dict else config


def _stated(config: Mapping[str, Any]) -> list[object]:
    """A config may leave out the setting where it has its class's default."""
    scopes = config, _text(config)
    return [scope["tie_word_embeddings"] for scope in scopes if "tie_word_embeddings" in scope]
