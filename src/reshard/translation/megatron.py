"""The spelling of Megatron Core's GPT model."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import partial

from reshard.core.errors import MismatchError, UnsupportedError, parsing
from reshard.naming.names import join
from reshard.storage.computed import elementwise
from reshard.translation import tables
from reshard.translation.architecture import Architecture
from reshard.translation.decoders import EMBEDDING, HEAD, LLAMAS, QWEN3S, Heads, is_tied
from reshard.translation.edits import Translation
from reshard.translation.records import Config
from reshard.translation.tables import HALVES, SAME, Packing, Rule, Rules, Table
from reshard.translation.terms import Change, Term

TYPES = (*LLAMAS, "mixtral", "qwen2", *QWEN3S, "deepseek_v3")
WORDS = "embedding.word_embeddings.weight"
EXPERTS = "mlp.experts.experts."
# `mtp` has the layers for speculative decoding, which no model here has.
_UNUSED = re.compile(r".*\.(_extra_state|rotary_emb\.inv_freq)|mtp\..*")
_ARGUMENTS = (
    "hidden_size num_attention_heads num_query_groups kv_channels vocab_size padded_vocab_size "
    "swiglu rotary_interleaved rotary_percent apply_layernorm_1p layernorm_zero_centered_gamma "
    "untie_embeddings_and_output_weights"
)
#: What weights have that were translated for no run in particular.
DEFAULTS = {"rotary_interleaved": False, "apply_layernorm_1p": False}
_IS_SPLIT = "halves_by_rank"
# Megatron's default for make_vocab_size_divisible_by.
_VOCABULARY_STEP = 128


def settings_of(args: object) -> Config:
    """Of the trainer's arguments, or a live model's config: what the weights depend on."""
    found = {key: getattr(args, key, None) for key in _ARGUMENTS.split()}
    if getattr(args, "group_query_attention", None) is False:  # the trainer then ignores the number
        del found["num_query_groups"]
    if getattr(args, "multi_latent_attention", None) is True:  # whose heads have other sizes
        del found["num_attention_heads"]
    return {key: value for key, value in found.items() if type(value) in (int, float, bool)}


def settings_of_live(config: object) -> Config:
    """For a live model's `config`. Empty unless that is Megatron's."""
    if not all(hasattr(config, key) for key in ("rotary_interleaved", "kv_channels")):
        return {}
    is_split = getattr(config, "tensor_model_parallel_size", 1) != 1
    return {**settings_of(config), _IS_SPLIT: is_split}


def require_switches(settings: Config) -> None:
    if not settings:
        raise MismatchError(
            "these are Megatron's weights without the trainer's args, and neither names nor shapes "
            "show rotary_interleaved and apply_layernorm_1p.",
            'If both were off, as they are by default, pass source_spelling="megatron" '
            "(--source-spelling megatron).",
        )


def tied_heads(
    weights: Mapping[str, object], translation: Translation, host: str
) -> Iterator[tuple[str, str]]:
    """Where the config ties the head, Megatron has none. So the stored one must be a copy."""
    if words := translation.made.get(join(host, WORDS)):
        source = next(words.sources())
        for name in translation.ignored:
            if getattr(weights[name], "shape", None) == source.shape:
                yield name, source.args[0]


def table(architecture: Architecture, sizes: Heads) -> Table:
    args = architecture.record.settings
    if args.get(_IS_SPLIT):
        raise UnsupportedError(
            "in a live Megatron model under tensor parallelism, each rank has its own two halves "
            "of linear_fc1, which shards= cannot describe.",
            "Convert to or from Megatron's own checkpoint, or use a model without tensor "
            "parallelism.",
        )
    is_interleaved = args.get("rotary_interleaved")
    if args.get("swiglu") is False or (is_interleaved and args.get("rotary_percent", 1) != 1):
        raise UnsupportedError(
            "this Megatron model has no gated MLP, or applies interleaved RoPE to only a part of "
            "each head.",
            "Only models like Llama and Qwen are translated. To keep Megatron's names, pass "
            'spelling="stored".',
        )
    rotary = tables.interleaved(sizes.head_dim) if is_interleaved else SAME
    is_centred = args.get("apply_layernorm_1p") or args.get("layernorm_zero_centered_gamma")
    norm, words = _LESS_ONE if is_centred else SAME, _vocabulary(architecture)
    qkv = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"
    # The names of its files and of Transformer Engine's layers come before those of its own layers.
    inside: Rules = {
        "self_attention.linear_qkv": (qkv, tables.grouped(sizes).of(rotary, rotary, SAME)),
        "self_attention.linear_proj": "self_attn.o_proj",
        "self_attention.q_layernorm": ("self_attn.q_norm", norm.of(rotary)),
        "self_attention.k_layernorm": ("self_attn.k_norm", norm.of(rotary)),
        "self_attention.linear_qkv.layer_norm_weight": ("input_layernorm.weight", norm),
        "mlp.linear_fc1.layer_norm_weight": ("post_attention_layernorm.weight", norm),
        "mlp.linear_fc1": ("mlp.gate_proj mlp.up_proj", HALVES),
        "mlp.linear_fc2": "mlp.down_proj",
        "input_layernorm.weight": ("input_layernorm.weight", norm),
        "pre_mlp_layernorm.weight": ("post_attention_layernorm.weight", norm),
        "mlp.linear_fc1.weight_w": "mlp.gate_proj.weight",
        "mlp.linear_fc1.weight_v": "mlp.up_proj.weight",
    }
    if architecture.config.get("model_type") == "deepseek_v3":
        inside |= _latent_attention(architecture.config, norm)
    inside |= _experts(architecture.config)
    rules = [
        Rule(WORDS, (EMBEDDING,), words),
        Rule("output_layer.weight", (HEAD,), words),
        Rule("decoder.final_layernorm.weight", ("model.norm.weight",), norm),
        *tables.layer("decoder.layers", inside),
    ]
    tied = is_tied(architecture) or args.get("untie_embeddings_and_output_weights") is False
    return Table(rules, _UNUSED.fullmatch, tied, has_tied_head=not is_tied(architecture))


def _latent_attention(config: Config, norm: Packing) -> Rules:
    if config.get("rope_interleave") is False:
        raise MismatchError(
            "Megatron's latent attention uses interleaved RoPE, and the config has "
            "rope_interleave: false.",
            "Set it to true in config.json.",
        )
    rules: Rules = {
        "self_attention.linear_q_proj": "self_attn.q_proj",
        "self_attention.linear_q_down_proj": "self_attn.q_a_proj",
        "self_attention.linear_kv_down_proj": "self_attn.kv_a_proj_with_mqa",
    }
    for part in "q", "kv":
        up, theirs = f"self_attention.linear_{part}_up_proj", f"self_attn.{part}_a_layernorm"
        rules[up] = f"self_attn.{part}_b_proj"
        rules[f"self_attention.{part}_layernorm"] = theirs, norm
        rules[f"{up}.layer_norm_weight"] = f"{theirs}.weight", norm
    return rules


def _experts(config: Config) -> Rules:
    block, gate, up, down = "mlp", "gate_proj", "up_proj", "down_proj"
    if config.get("model_type") == "mixtral":
        block, gate, up, down = "block_sparse_moe", "w1", "w3", "w2"
    rules: Rules = {
        "mlp.router": f"{block}.gate",
        "mlp.router.expert_bias": f"{block}.gate.e_score_correction_bias",
    }
    owners = {EXPERTS: f"{block}.experts.{{}}", "mlp.shared_experts.": f"{block}.shared_experts"}
    for own, theirs in owners.items():
        rules[f"{own}linear_fc1"] = f"{theirs}.{gate} {theirs}.{up}", HALVES
        rules[f"{own}linear_fc2"] = f"{theirs}.{down}"
    return rules


def _vocabulary(architecture: Architecture) -> Packing:
    """Megatron pads it to a multiple of a step that depends on the run."""
    args, wanted = architecture.record.settings, architecture.wanted.shapes

    def size() -> int:
        with parsing(architecture.where, "configuration"):
            stated = int(architecture.config["vocab_size"])
            # A config may count rows that its tokenizer, and so the trainer, has no token for.
            had = architecture.record.config.get("vocab_size")
            if stated != (had := had or max(stated, args.get("vocab_size", 0))):
                raise MismatchError(
                    f"the config has {stated} tokens, and the run had {had}.",
                    "Give this model's config with config_from= (--config-from).",
                )
        return stated

    def padded(term: Term) -> Term:
        usual = -(-term.shape[0] // _VOCABULARY_STEP) * _VOCABULARY_STEP
        return term.padded(
            0, wanted[WORDS][0] if WORDS in wanted else args.get("padded_vocab_size", usual)
        )

    return Packing(lambda term: [term.cut(0, 0, size())], lambda parts: padded(parts[0]))


def _plus(amount: int) -> Change:
    return partial(elementwise, lambda values: values + amount)


_UP, _DOWN = _plus(1), _plus(-1)
_LESS_ONE = Packing(
    lambda term: [term.changed(_UP, _DOWN)], lambda parts: parts[0].changed(_DOWN, _UP)
)
