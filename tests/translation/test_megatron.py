"""Runs of Megatron go on as transformers models. fixtures/make_megatron.py has their settings."""

import pytest
import torch
import torch.distributed as dist
import transformers
from architectures import assert_same
from corpus import REPOSITORY
from frameworks import megatron_run
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import reshard

SIZES = {
    "vocab_size": 24,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 6}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 6,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 4,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "rms_norm_eps": 1e-6,
    "n_routed_experts": 4,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
MODELS = {
    "qwen2-tp2-fused": ("qwen2", {}),
    "qwen3-virtual-tied": ("qwen3", {"num_hidden_layers": 4, "tie_word_embeddings": True}),
    "llama-dp2-slow": ("llama", {"vocab_size": 23}),
    "moe-ep2": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 6}),
    "deepseek": ("deepseek_v3", EXPERTS | LATENT),
}
NAMES = {
    "model.embed_tokens": "embedding.word_embeddings",
    "lm_head": "output_layer",
    "model.norm": "decoder.final_layernorm",
    "model.layers": "decoder.layers",
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "post_attention_layernorm.": "mlp.linear_fc1.layer_norm_",
    "self_attn": "self_attention",
    "o_proj": "linear_proj",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "mlp.gate.": "mlp.router.",
    "experts.gate_up_proj": "experts.experts.linear_fc1.weight",
    "experts.down_proj": "experts.experts.linear_fc2.weight",
    "down_proj": "linear_fc2",
}


def _model(run):
    kind, settings = MODELS[run]
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def _expected(truth, name, kind):
    """What belongs to a parameter of transformers. A group of heads has two queries."""
    for theirs, own in NAMES.items():
        name = name.replace(theirs, own)

    def stored(name):
        return truth[f"optim/{name}/{kind}" if kind else f"model/{name}"]

    for part, rows in {"q": slice(8), "k": slice(8, 12), "v": slice(12, 16)}.items():
        if f".{part}_proj" in name:
            whole = stored(name.replace(f"{part}_proj", "linear_qkv"))
            return whole.unflatten(0, (2, 16))[:, rows].flatten(0, 1)
    for half, part in enumerate(["gate_proj", "up_proj"]):
        if part in name:
            return stored(name.replace(part, "linear_fc1")).chunk(2)[half]
    return stored(name)


def _resume(run):
    path, truth = megatron_run(run)
    model, mesh = _model(run), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    recipes = (REPOSITORY / "docs/recipes.md").read_text()
    recipe = recipes.split("## A Megatron run")[1].split("```")[1].removeprefix("py")
    names = {"model": model, "torch": torch, "reshard": reshard}
    exec(recipe.replace("megatron/checkpoints", str(path)), names)
    optimizer = names["optimizer"]
    for name, one in model.named_parameters():
        state = optimizer.state[one]
        assert torch.equal(state["step"], torch.tensor(3.0))
        for kind, value in {"": one, **{k: state[k] for k in ("exp_avg", "exp_avg_sq")}}.items():
            assert torch.equal(value.full_tensor(), _expected(truth, name, kind)), (name, kind)
    found = [
        (group["lr"], group["betas"], group["weight_decay"]) for group in optimizer.param_groups
    ]
    rate = 1e-6 if "slow" in run else 1e-2
    assert found == [(rate, (0.9, 0.95), 0.1), (rate, (0.9, 0.95), 0.0)]
    model(tokens := torch.arange(8)[None], labels=tokens).loss.backward()
    optimizer.step()
    assert all(state["step"] == 4 for state in optimizer.state.values())


@pytest.mark.parametrize("run", list(MODELS)[:4])
def test_a_run_goes_on_under_fsdp2(ranks, run):
    ranks(3).run(_resume, run)


@pytest.mark.parametrize("run", list(MODELS)[4:])
def test_a_mixture_of_experts_gives_megatrons_logits(run, tmp_path):
    path, truth = megatron_run(run)
    reshard.load(path, model := _model(run).eval())
    model.config.save_pretrained(tmp_path / "config")
    reshard.convert(path, tmp_path / "out", to="hf", config_from=tmp_path / "config")
    published = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same(published.state_dict(), model.state_dict())
    reshard.convert(model, tmp_path / "back", spelling="megatron")
    reshard.load(tmp_path / "back", again := _model(run))
    assert_same(again.state_dict(), model.state_dict())
    with torch.no_grad():
        for one in model.parameters():
            one.copy_(one.bfloat16())
        logits = model(torch.arange(1, 9)[None]).logits
    torch.testing.assert_close(logits, truth["logits"], atol=1e-4, rtol=0)
