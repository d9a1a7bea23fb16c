"""Tiny transformers models of any type, with every weight random. transformers is the truth."""

import copy
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

# A setting shrinks wherever a config has it. There are over ten experts, as "10" sorts before "2".
_SIZES = {
    1: "first_k_dense_replace n_group topk_group n_shared_experts num_shared_experts",
    2: "num_hidden_layers n_layer num_layers num_decoder_layers encoder_layers decoder_layers "
    "depth n_layers num_key_value_heads num_experts_per_tok moe_topk moe_k num_encoder_layers",
    4: "num_attention_heads n_head num_heads n_heads encoder_attention_heads "
    "decoder_attention_heads linear_num_key_heads linear_num_value_heads",
    8: "head_dim d_kv patch_size linear_key_head_dim linear_value_head_dim qk_rope_head_dim "
    "qk_nope_head_dim v_head_dim",
    11: "num_experts num_local_experts n_routed_experts moe_num_experts",
    12: "moe_intermediate_size expert_ffn_hidden_size",
    20: "shared_expert_intermediate_size projection_dim q_lora_rank kv_lora_rank",
    32: "hidden_size n_embd d_model dim embed_dim embedding_size out_hidden_size image_size "
    "word_embed_proj_dim pooler_hidden_size text_hidden_size audio_hidden_size",
    48: "intermediate_size intermediate_size_mlp d_ff encoder_ffn_dim decoder_ffn_dim ffn_dim "
    "hidden_dim ffn_hidden_size",
    64: "max_position_embeddings n_positions max_source_positions max_target_positions",
    97: "unpadded_vocab_size",
    101: "vocab_size decoder_vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
# Some configs leave these for a published model to set.
_NEEDED = (
    "vocab_size",
    "n_routed_experts",
    "n_shared_experts",
    "num_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
)
_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "out_indices": [1, 2]}


def shrunk(default, sizes=SMALL, **settings):
    known = default.to_dict()
    small = {name: size for name, size in sizes.items() if type(known.get(name)) is int}
    small |= {name: sizes[name] for name in _NEEDED if name in sizes and known.get(name, 0) is None}
    small |= {name: 1 for name, v in known.items() if name.endswith("token_id") and v is not None}
    small |= settings
    for name in default.sub_configs:
        inner = getattr(default, name, None)
        if isinstance(inner, transformers.TimmBackboneConfig):
            small[name] = transformers.ResNetConfig(**_RESNET)
        elif isinstance(inner, transformers.PreTrainedConfig):
            small[name] = shrunk(inner, sizes, **settings.get(name, {}))
    return type(default)(**copy.deepcopy(small))


@torch.no_grad()
def scrambled(model, seed):
    """Norms and biases that start alike would hide a swap."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and name not in (model._keys_to_ignore_on_save or ()):
            tensor.normal_(std=0.1, generator=generator)
    return model.eval()


def build(name="Qwen3MoeForCausalLM", seed=0, device="cpu", **settings):
    cls = getattr(transformers, name)
    with torch.device(device):
        model = cls(shrunk(cls.config_class(), **settings))
    return model if device == "meta" else scrambled(model, seed)


def in_folder(folder):
    return {n: t for file in Path(folder).glob("*.safetensors") for n, t in load_file(file).items()}


def tensors(model):
    """With the buffers that no file holds."""
    return dict(model.named_buffers(remove_duplicate=False)) | model.state_dict()


def assert_same(got, expected):
    assert got.keys() == expected.keys(), sorted(got.keys() ^ expected.keys())[:4]
    for name, tensor in expected.items():
        assert got[name].dtype == tensor.dtype and torch.equal(got[name], tensor), name
