"""The spellings of Meta's reference Llama, and of torchtitan, which began with the same names."""

from __future__ import annotations

import re
from collections.abc import Callable

from reshard.core.errors import MismatchError, listing, parsing
from reshard.translation import tables
from reshard.translation.architecture import Architecture
from reshard.translation.decoders import DEEPSEEKS, EMBEDDING, HEAD, LLAMAS, QWEN3S, Heads, is_tied
from reshard.translation.edits import Shapes
from reshard.translation.records import Config
from reshard.translation.tables import SAME, STACKED, Packing, Rule, Rules, Table

TITAN_TYPES = (*LLAMAS, *QWEN3S, *DEEPSEEKS)
_COMPUTED = re.compile(r"(.*\.)?(rope\.freqs|freqs_cis|tokens_per_expert|rotary_emb\.inv_freq)")
_BIAS = re.compile(r"layers\.\d+\.(moe|feed_forward)\.expert_bias(_E)?")
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")
# With any other key, such as `use_scaled_rope`, params.json leaves the logits open.
_NEEDED = {"dim", "n_layers", "n_heads", "norm_eps", "rope_theta"}
_HARMLESS = {"n_kv_heads", "vocab_size", "multiple_of", "ffn_dim_multiplier"}
_HARMLESS |= {"max_seq_len", "max_batch_size"}
_QKV = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"
_ROUTING_BIAS = "mlp.gate.e_score_correction_bias"


def meta(architecture: Architecture, sizes: Heads) -> Table:
    rules = _attention("attention", _rotary(architecture, sizes)) | _mlp("feed_forward", "mlp")
    return _table(architecture, "output", rules)


def titan_2(architecture: Architecture, sizes: Heads) -> Table:
    rules = _attention("attention", _rotary(architecture, sizes)) | _mlp("feed_forward", "mlp")
    rules |= _beyond_llama(architecture) | {"attention.wkv_b": "self_attn.kv_b_proj"}
    rules |= _routing("moe", "expert_bias") | _experts("moe.experts.w{}")
    return _table(architecture, "output", rules)


def titan_4(architecture: Architecture, sizes: Heads) -> Table:
    """0.4 fuses more than 0.3 did, whose names come after its own."""
    rotary = _rotary(architecture, sizes)
    rules: Rules = {"attention.wq": "self_attn.q_proj"}
    if architecture.config.get("model_type") not in DEEPSEEKS:
        rules = {
            "attention.qkv_linear.wqkv": (_QKV, tables.grouped(sizes).of(rotary, rotary, SAME))
        }
    rules |= _attention("attention.qkv_linear", rotary) | _beyond_llama(architecture)
    rules["attention.inner_attention.wkv_b"] = rules["attention.wkv_b"] = "self_attn.kv_b_proj"
    for own, theirs in {
        "": "",
        ".shared_experts": ".shared_experts",
        ".routed_experts": ".experts.{}",
    }.items():
        rules[f"feed_forward{own}.w13"] = f"mlp{theirs}.gate_proj mlp{theirs}.up_proj", STACKED
    rules["feed_forward.routed_experts.w2"] = "mlp.experts.{}.down_proj"
    rules |= _mlp("feed_forward", "mlp") | _routing("feed_forward", "expert_bias_E")
    rules |= _routing("moe", "expert_bias_E")
    rules |= _experts("moe.routed_experts.inner_experts.w{}_{}")
    return _table(architecture, "lm_head", rules)


def _rotary(architecture: Architecture, sizes: Heads) -> Packing:
    """Llama rotates neighbouring rows. The others are trained in the order that "hf" has."""
    config = architecture.config
    if config.get("rope_interleave") is False:
        raise MismatchError(
            "torchtitan uses interleaved RoPE, and the config has rope_interleave: false.",
            "Set it to true in config.json.",
        )
    is_llama = config.get("model_type", LLAMAS[0]) in LLAMAS
    return tables.interleaved(sizes.head_dim) if is_llama else SAME


def _attention(own: str, rotary: Packing) -> Rules:
    turned: Rules = {f"{own}.w{part}": (f"self_attn.{part}_proj", rotary) for part in "qk"}
    return turned | {f"{own}.wv": "self_attn.v_proj", "attention.wo": "self_attn.o_proj"}


def _beyond_llama(architecture: Architecture) -> Rules:
    is_latent = architecture.config.get("model_type") in DEEPSEEKS
    return {
        "attention.q_norm": "self_attn.q_a_layernorm" if is_latent else "self_attn.q_norm",
        "attention.k_norm": "self_attn.k_norm",
        "attention.wq_a": "self_attn.q_a_proj",
        "attention.wq_b": "self_attn.q_b_proj",
        "attention.wkv_a": "self_attn.kv_a_proj_with_mqa",
        "attention.kv_norm": "self_attn.kv_a_layernorm",
    }


def _mlp(own: str, theirs: str) -> Rules:
    return {
        f"{own}.w{n}": f"{theirs}.{part}_proj" for n, part in enumerate(("gate", "down", "up"), 1)
    }


def _experts(own: str) -> Rules:
    parts = [(1, "EFD", "gate"), (2, "EDF", "down"), (3, "EFD", "up")]
    return {own.format(n, dims): f"mlp.experts.{{}}.{part}_proj.weight" for n, dims, part in parts}


def _routing(own: str, bias: str) -> Rules:
    shared = _mlp(f"{own}.shared_experts", "mlp.shared_experts")
    return {f"{own}.router.gate": "mlp.gate", f"{own}.{bias}": _ROUTING_BIAS} | shared


def _table(architecture: Architecture, head: str, rules: Rules) -> Table:
    norms = {"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    outside = {"tok_embeddings.weight": EMBEDDING, "norm.weight": "model.norm.weight"}
    every = [Rule(own, (hf,)) for own, hf in (outside | {f"{head}.weight": HEAD}).items()]
    every += tables.layer("layers", rules | norms)
    return Table(every, _unused(architecture.config), is_tied(architecture))


def _unused(config: Config) -> Callable[[str], object]:
    """DeepSeek's files end with layers for speculative decoding, which no model here has."""
    layers = config.get("num_hidden_layers") if config.get("num_nextn_predict_layers") else None
    lacks_bias = config.get("model_type") != "deepseek_v3"

    def unused(name: str) -> object:
        if type(layers) is int and (layer := _LAYER.match(name)):
            return int(layer[1]) >= layers
        return _COMPUTED.fullmatch(name) or (lacks_bias and _BIAS.fullmatch(name))

    return unused


def is_routing_bias(name: str) -> bool:
    """torchtitan balances every MoE with a bias. Most in transformers lack it, as if it were 0."""
    return bool(_BIAS.search(name))


def biases_of_titan_2(made: Shapes) -> Shapes:
    routers = {
        name: shape for name, shape in made.items() if name.endswith(".moe.router.gate.weight")
    }
    return {name.replace("router.gate.weight", "expert_bias"): s[:1] for name, s in routers.items()}


def config_of(params: Config, shapes: Shapes, where: str) -> Config:
    """For the "hf" tensors of a model with this params.json."""
    stated = {key for key, value in params.items() if value not in (None, False)}
    if open_ := [*sorted(_NEEDED - stated), *sorted(stated - _NEEDED - _HARMLESS)]:
        raise MismatchError(
            "config.json cannot be derived from params.json, where these keys are missing or not "
            f"supported: {listing(open_)}.",
            "Name the folder of the release's config.json with config_from= (--config-from). For "
            'the tensors alone, convert to safetensors with spelling="hf".',
            where,
        )
    with parsing(where, "Llama checkpoint"):
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "torch_dtype": "bfloat16",  # the writer sets that of the weights
            "hidden_size": params["dim"],
            "num_hidden_layers": params["n_layers"],
            "num_attention_heads": params["n_heads"],
            "num_key_value_heads": params.get("n_kv_heads") or params["n_heads"],
            "intermediate_size": shapes["model.layers.0.mlp.up_proj.weight"][0],
            "vocab_size": shapes[EMBEDDING][0],
            "rms_norm_eps": params["norm_eps"],
            "rope_theta": float(params["rope_theta"]),
            "tie_word_embeddings": HEAD not in shapes,
            "bos_token_id": None,
            "eos_token_id": None,
        }
