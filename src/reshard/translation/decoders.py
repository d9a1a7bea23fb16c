"""The Llama-like decoders that reshard's own spellings know: their sizes and their "hf" tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.core.boxes import Shape
from reshard.core.errors import MismatchError, parsing
from reshard.translation.architecture import Architecture
from reshard.translation.records import Config

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LLAMAS = ("llama", "mistral")
QWEN3S = ("qwen3", "qwen3_moe")
DEEPSEEKS = ("deepseek_v2", "deepseek_v3")
# What config.json, Meta's params.json and Megatron's arguments call each size.
_NAMES = {
    "hidden": ("hidden_size", "dim"),
    "heads": ("num_attention_heads", "n_heads"),
    "kv_heads": ("num_key_value_heads", "n_kv_heads", "num_query_groups"),
    "head_dim": ("head_dim", "kv_channels"),
}
# No model has nearly this many tensors, and a config comes from a file.
_MOST_TENSORS = 1 << 20


@dataclass(frozen=True)
class Heads:
    heads: int
    kv_heads: int
    head_dim: int

    @staticmethod
    def of(architecture: Architecture) -> Heads:
        """Other numbers of heads give the same shapes, so the config and the files must agree."""
        with parsing(architecture.where, "configuration"):
            sources = architecture.config, architecture.record.settings, architecture.record.config
            first, *others = [found for one in sources if (found := Heads._stated(one))]
        if odd := [other for other in others if other != first]:
            raise MismatchError(
                f"the config has {first}, and the checkpoint's own settings have {odd[0]}.",
                "Give this model's config with config_from= (--config-from).",
            )
        return first

    @staticmethod
    def _stated(settings: Config) -> Heads | None:
        found = {
            size: next((int(settings[key]) for key in keys if settings.get(key)), 0)
            for size, keys in _NAMES.items()
        }
        if not (heads := found["heads"]):
            return None
        return Heads(
            heads, found["kv_heads"] or heads, found["head_dim"] or found["hidden"] // heads
        )

    def __str__(self) -> str:
        return f"{self.heads} heads of {self.head_dim} dimensions ({self.kv_heads} key-value heads)"


def is_tied(architecture: Architecture) -> bool:
    return bool(architecture.config.get("tie_word_embeddings"))


def expected(architecture: Architecture) -> tuple[dict[str, Shape], dict[str, str]] | None:
    """The tensors and ties of a causal language model, if its config states all their sizes."""
    config, classes = architecture.config, architecture.config.get("architectures") or ()
    if config.get("model_type") not in (*LLAMAS, "qwen2", *QWEN3S, "deepseek_v3"):
        return None
    try:
        if not all(name.endswith("ForCausalLM") for name in classes):
            return None
        vocabulary = config["vocab_size"], config["hidden_size"]
        shapes = {EMBEDDING: vocabulary, HEAD: vocabulary, "model.norm.weight": vocabulary[1:]}
        if config["num_hidden_layers"] * (1 + _experts(config)) > _MOST_TENSORS:
            return None
        for layer in range(config["num_hidden_layers"]):
            shapes |= {f"model.layers.{layer}.{name}": s for name, s in _layer(config, layer)}
    except (KeyError, TypeError, AttributeError, ZeroDivisionError):
        return None
    return shapes, {HEAD: EMBEDDING} if is_tied(architecture) else {}


def _experts(config: Config) -> int:
    return next(
        filter(None, map(config.get, ("num_experts", "num_local_experts", "n_routed_experts"))), 0
    )


def _layer(config: Config, layer: int) -> Iterator[tuple[str, Shape]]:
    kind, hidden, experts = config["model_type"], config["hidden_size"], _experts(config)
    yield "input_layernorm.weight", (hidden,)
    yield "post_attention_layernorm.weight", (hidden,)
    attention = _latent_attention if kind in DEEPSEEKS else _attention
    yield from ((f"self_attn.{name}", shape) for name, shape in attention(config))
    if kind in DEEPSEEKS:
        is_sparse = layer >= config["first_k_dense_replace"]
    else:
        is_dense = kind != "qwen3_moe" or layer in (config.get("mlp_only_layers") or ())
        is_sparse = not is_dense and (layer + 1) % config.get("decoder_sparse_step", 1) == 0
    if not is_sparse:
        bias = kind == "llama" and config.get("mlp_bias")
        yield from _mlp("mlp", hidden, config["intermediate_size"], bias)
        return
    size = config["moe_intermediate_size"]
    yield "mlp.gate.weight", (experts, hidden)
    for expert in range(experts):
        yield from _mlp(f"mlp.experts.{expert}", hidden, size)
    if kind in DEEPSEEKS:
        yield "mlp.gate.e_score_correction_bias", (experts,)
        yield from _mlp("mlp.shared_experts", hidden, size * config["n_shared_experts"])


def _linear(name: str, rows: int, columns: int, bias: object = False) -> list[tuple[str, Shape]]:
    return [(f"{name}.weight", (rows, columns)), *[(f"{name}.bias", (rows,))] * bool(bias)]


def _mlp(name: str, hidden: int, size: int, bias: object = False) -> Iterator[tuple[str, Shape]]:
    yield from _linear(f"{name}.gate_proj", size, hidden, bias)
    yield from _linear(f"{name}.up_proj", size, hidden, bias)
    yield from _linear(f"{name}.down_proj", hidden, size, bias)


def _attention(config: Config) -> Iterator[tuple[str, Shape]]:
    kind, hidden, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
    bias = kind not in ("mistral", "qwen2") and config.get("attention_bias")
    size = config["head_dim"] if kind == "qwen3" else config.get("head_dim") or hidden // heads
    for name, number in ("q", heads), *((name, config["num_key_value_heads"]) for name in "kv"):
        yield from _linear(f"{name}_proj", number * size, hidden, bias or kind == "qwen2")
    yield from _linear("o_proj", hidden, heads * size, bias)
    yield from ((f"{name}_norm.weight", (size,)) for name in "qk" if kind in QWEN3S)


def _latent_attention(config: Config) -> Iterator[tuple[str, Shape]]:
    hidden, heads, bias = (
        config["hidden_size"],
        config["num_attention_heads"],
        config.get("attention_bias"),
    )
    plain, rotary, value = (config[f"{key}_head_dim"] for key in ("qk_nope", "qk_rope", "v"))
    if rank := config["q_lora_rank"]:
        yield from _linear("q_a_proj", rank, hidden, bias)
        yield "q_a_layernorm.weight", (rank,)
    yield from _linear("q_b_proj" if rank else "q_proj", heads * (plain + rotary), rank or hidden)
    rank = config["kv_lora_rank"]
    yield from _linear("kv_a_proj_with_mqa", rank + rotary, hidden, bias)
    yield "kv_a_layernorm.weight", (rank,)
    yield from _linear("kv_b_proj", heads * (plain + value), rank)
    yield from _linear("o_proj", hidden, heads * value, bias)
