"""The spellings of Meta, torchtitan and Megatron, on files of their real models.

Each pair has one model twice: in `source` as its producer writes it, and in `hf`. Its case.json
says how it was made, and how close the two models' logits are.
"""

import json
import shutil
import tarfile

import pytest
import torch
import transformers
from architectures import assert_same, build, in_folder
from command import process
from corpus import REPOSITORY
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import reshard
from reshard.translation import decoders
from reshard.translation.architecture import Architecture

PAIRS = {
    "meta-llama-gqa-1file": "meta",
    "meta-llama-gqa-2files": "meta",
    "titan0.2-llama": "torchtitan-0.2",
    "titan0.2-qwen3-moe": "torchtitan-0.2",
    "titan0.2-deepseek-v3": "torchtitan-0.2",
    "titan0.4-llama": "torchtitan-0.4",
    "titan0.4-qwen3-moe": "torchtitan-0.4",
    "megatron-gpt-gqa-tp2": "megatron",
    "megatron-qwen2-tied": "megatron",
}
NO_TORCH = "import sys; sys.modules.update(torch=None, transformers=None)\n"
TOKENS = torch.arange(24)[None]
WORDS = "embedding.word_embeddings.weight"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("pairs")
    with tarfile.open(REPOSITORY / "tests/fixtures/spellings.tar.xz") as archive:
        archive.extractall(root, filter="data")

    def paths(name):
        return root / name / json.loads((root / name / "case.json").read_text())[
            "open"
        ], root / name / "hf"

    return paths


def _read(source, **options):
    return {name: one.torch() for name, one in reshard.open(source, **options).model.items()}


def _fresh(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def _published(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def _config(folder, to, **changes):
    to.mkdir()
    config = json.loads((folder / "config.json").read_text())
    (to / "config.json").write_text(json.dumps(config | changes))
    return to


@pytest.mark.parametrize("name", PAIRS)
def test_there_and_back_without_torch(pair, name, tmp_path):
    source, hf = pair(name)
    base, out = _config(hf, tmp_path / "base"), tmp_path / "out"
    process("convert", source, out, "--to", "hf", "--config-from", base, prelude=NO_TORCH)
    assert_same(in_folder(out), in_folder(hf))
    process(
        "convert", out, tmp_path / "back.pt", "--flat", "--spelling", PAIRS[name], prelude=NO_TORCH
    )
    expected, tokens = _read(source), len(in_folder(hf)["model.embed_tokens.weight"])
    for padded in {WORDS, "output_layer.weight"} & expected.keys():
        expected[padded][tokens:] = 0
    assert_same(torch.load(tmp_path / "back.pt"), expected)


@pytest.mark.parametrize("name", PAIRS)
def test_loading_either_way(pair, name):
    source, hf = pair(name)
    report = reshard.load(source, model := _fresh(hf))
    assert_same(model.state_dict(), _published(hf).state_dict())
    assert 'spelling to "transformers"' in report.translation
    assert reshard.diff(source, hf, spelling="hf", only="model").differences == []

    expected, tokens = _read(source), model.config.vocab_size
    target = {key: torch.ones_like(one) for key, one in expected.items()}
    with pytest.raises(reshard.MismatchError, match=PAIRS[name]):
        reshard.load(hf, target)
    for origin in (hf, model):
        reshard.load(origin, target, spelling=PAIRS[name])
        for padded in {WORDS, "output_layer.weight"} & expected.keys():
            expected[padded][tokens:] = 0
        assert_same(target, expected)
    reshard.load(source, target, spelling=PAIRS[name])
    assert_same(target, _read(source))


@pytest.mark.parametrize(("name", "atol"), [("fp8-block-qwen3-moe", 0), ("lora-llama", 1e-6)])
def test_computed_weights_are_translated_too(pair, name, atol, tmp_path):
    source, hf = pair(name)
    options, flags = {"dequantize": True}, ["--dequantize"]
    if atol:
        options, flags, source = (
            {"adapter": source},
            ["--adapter", source],
            source.with_name("base"),
        )
    process("convert", source, tmp_path, "--to", "hf", *flags, prelude=NO_TORCH)
    torch.testing.assert_close(in_folder(tmp_path), in_folder(hf), rtol=0, atol=atol)
    reshard.load(reshard.open(source, **options), model := _fresh(hf))
    torch.testing.assert_close(
        model.state_dict(), _published(tmp_path).state_dict(), rtol=0, atol=0
    )


def _load_sharded(source, hf):
    model, mesh = _fresh(hf), init_device_mesh("cpu", (3,))
    fully_shard(model, mesh=mesh)
    reshard.load(source, model)
    assert_same(
        {n: t.full_tensor() for n, t in model.state_dict().items()}, _published(hf).state_dict()
    )


@pytest.mark.parametrize(
    "name", ["meta-llama-gqa-2files", "titan0.4-qwen3-moe", "megatron-gpt-gqa-tp2"]
)
def test_shards_that_end_inside_a_head(ranks, pair, name):
    ranks(3).run(_load_sharded, *pair(name))


def test_params_json_gives_the_config_unless_it_leaves_the_logits_open(pair, tmp_path):
    source, hf = pair("meta-llama-gqa-1file")
    process("convert", source, tmp_path / "out", "--to", "hf", prelude=NO_TORCH)
    assert torch.equal(_published(tmp_path / "out")(TOKENS).logits, _published(hf)(TOKENS).logits)
    source, hf = pair("meta-llama-gqa-2files")
    with pytest.raises(reshard.MismatchError, match=r"(?s)use_scaled_rope.*--config-from"):
        reshard.convert(source, tmp_path / "scaled", to="hf")
    assert_same(_read(source, spelling="hf"), in_folder(hf))


@pytest.mark.parametrize("name", ["titan0.2-llama", "megatron-gpt-gqa-tp2"])
def test_others_need_a_config(pair, name, tmp_path):
    with pytest.raises(reshard.MismatchError, match="config_from"):
        reshard.convert(pair(name)[0], tmp_path / "out", to="hf")


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        (
            "meta-llama-gqa-1file",
            {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 6},
            "4 heads of 12",
        ),
        ("megatron-gpt-gqa-tp2", {"vocab_size": 90}, "the run had 101"),
        ("titan0.2-llama", {"model_type": "gemma"}, "not for 'gemma'"),
        ("titan0.2-llama", {"num_hidden_layers": 3}, "missing weights"),
        ("titan0.2-deepseek-v3", {"rope_interleave": False}, "rope_interleave"),
    ],
)
def test_a_config_of_another_model_is_refused(pair, name, changes, words, tmp_path):
    source, hf = pair(name)
    base = _config(hf, tmp_path / "base", **changes)
    with pytest.raises(reshard.ReshardError, match=words):
        reshard.convert(source, tmp_path / "out", to="hf", config_from=base)


@pytest.mark.parametrize("name", ["meta-llama-gqa-1file", "titan0.2-llama"])
def test_a_rename_by_hand_does_not_pass_for_a_translation(pair, name):
    source, hf = pair(name)
    words = {"tok_embeddings": "embed_tokens", "attention.w": "self_attn.", "feed_forward": "mlp"}
    words |= {f"attn.{x}.": f"attn.{x}_proj." for x in "qkvo"}
    words |= {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
    words |= {"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}

    def by_hand(name):
        for old, new in words.items():
            name = name.replace(old, new)
        return "lm_head.weight" if name == "output.weight" else f"model.{name}"

    with pytest.raises(reshard.MismatchError, match="source_spelling"):
        reshard.load(source, model := _fresh(hf), rename=by_hand)
    with pytest.raises(reshard.MismatchError, match="no rule for"):
        reshard.load(source, model, rename=by_hand, source_spelling=PAIRS[name])
    mended = {f"old.{key}": one for key, one in _read(source).items()}
    reshard.load(mended, model, rename={"old": ""}, source_spelling=PAIRS[name])
    assert_same(model.state_dict(), _published(hf).state_dict())


def test_a_larger_model_of_the_same_spelling_needs_none(pair):
    source, _ = pair("meta-llama-gqa-1file")
    stored = _read(source)
    more = {name.replace("layers.", f"layers.{n}") for name in stored for n in (1, 2)}
    target = {name: torch.zeros(1) for name in more} | {n: t * 0 for n, t in stored.items()}
    assert set(reshard.load(source, target, strict=False).missing) == more - stored.keys()
    assert_same({name: target[name] for name in stored}, stored)


def test_a_routing_bias_is_not_lost_in_silence(pair, tmp_path):
    source, hf = pair("titan0.2-qwen3-moe")
    weights = _read(source) | {"layers.1.moe.expert_bias": torch.arange(11.0)}
    with pytest.raises(reshard.MismatchError, match=r"layers\.1\.moe\.expert_bias is not zero"):
        reshard.load(weights, _fresh(hf))
    reshard.convert(weights, tmp_path / "out", to="hf", config_from=hf, drop="*.expert_bias*")
    assert_same(in_folder(tmp_path / "out"), in_folder(hf))


def test_megatrons_switches(pair, tmp_path):
    source, hf = pair("megatron-gpt-gqa-tp2")
    file = shutil.copytree(source, tmp_path / "source") / "iter_0000003/common.pt"
    common = torch.load(file, weights_only=False)
    vars(common["args"]).update(apply_layernorm_1p=True, rotary_interleaved=True)
    torch.save(common, file)
    expected = in_folder(hf)
    for name, one in expected.items():
        if "norm" in name:
            expected[name] = one + 1
        elif "q_proj" in name or "k_proj" in name:
            heads = one.unflatten(0, (-1, 8))
            expected[name] = torch.cat([heads[:, 0::2], heads[:, 1::2]], 1).flatten(0, 1)
    assert_same(_read(tmp_path / "source", spelling="hf", config_from=hf), expected)

    stored, target = _read(source), torch.nn.Module()
    for name, one in stored.items():
        holder = target
        for part in name.split(".")[:-1]:
            holder = holder._modules.setdefault(part, torch.nn.Module())
        holder.register_buffer(name.rpartition(".")[2], torch.zeros_like(one))
    target.config = common["args"]
    with pytest.raises(reshard.UnsupportedError, match="its own two halves"):
        reshard.load(expected, target, spelling="megatron", config_from=hf)
    target.config.tensor_model_parallel_size = 1
    reshard.load(expected, target, spelling="megatron", config_from=hf)
    qkv = "decoder.layers.1.self_attention.linear_qkv.weight"
    assert torch.equal(target.state_dict()[qkv], stored[qkv])
    query = "model.layers.1.self_attn.q_proj.weight"
    assert torch.equal(_read(target, spelling="hf", config_from=hf)[query], expected[query])


@pytest.mark.parametrize("spelling", ["meta", "megatron", "torchtitan-0.2", "torchtitan-0.4"])
@pytest.mark.parametrize("tied", [False, True])
def test_moments_go_through_each_spelling(spelling, tied, tmp_path):
    def state(seed):
        model = build("LlamaForCausalLM", seed, tie_word_embeddings=tied)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def step(state):
        state["model"](TOKENS, labels=TOKENS).loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return state

    trained, resumed = step(state(0)), state(1)
    reshard.convert(trained, tmp_path / "out", spelling=spelling)
    reshard.load(tmp_path / "out", resumed)
    assert_same(*(step(one)["model"].state_dict() for one in (resumed, trained)))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Llama", {"attention_bias": True, "mlp_bias": True}),
        ("Mistral", {"attention_bias": True, "mlp_bias": True}),
        ("Qwen2", {"tie_word_embeddings": True}),
        ("Qwen3", {}),
        ("Qwen3Moe", {"mlp_only_layers": [1]}),
        ("DeepseekV3", {"q_lora_rank": None, "attention_bias": True}),
    ],
)
def test_what_a_config_needs_is_what_transformers_writes(name, settings, tmp_path):
    build(f"{name}ForCausalLM", **settings).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    shapes, ties = decoders.expected(Architecture("", config))
    written = {key: tuple(one.shape) for key, one in in_folder(tmp_path).items()}
    assert {key: shape for key, shape in shapes.items() if key not in ties} == written


def test_megatrons_switches_are_not_assumed(pair, tmp_path):
    source, hf = pair("megatron-gpt-gqa-tp2")
    file = shutil.copytree(source, bare := tmp_path / "source") / "iter_0000003/common.pt"
    torch.save({"iteration": 3}, file)
    with pytest.raises(reshard.MismatchError, match=r"(?s)rotary_interleaved.*source_spelling"):
        reshard.load(bare, model := _fresh(hf))
    reshard.load(bare, model, source_spelling="megatron")
    assert_same(model.state_dict(), _published(hf).state_dict())


@pytest.mark.parametrize(
    ("spelling", "changes", "words"),
    [
        ("meta", {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}, "4 heads"),
        ("megatron", {"vocab_size": 91}, "the run had 101"),
        ("megatron", {"vocab_size": 111}, "the run had 101"),
    ],
)
def test_the_stored_config_must_agree_with_the_models(spelling, changes, words, tmp_path):
    reshard.convert(build("LlamaForCausalLM"), tmp_path / "out", spelling=spelling)
    with pytest.raises(reshard.MismatchError, match=words):
        reshard.load(tmp_path / "out", build("LlamaForCausalLM", **changes))


def test_a_head_that_is_no_copy_is_not_dropped_as_tied(tmp_path):
    build("LlamaForCausalLM").save_pretrained(tmp_path / "hf")
    tied = _config(tmp_path / "hf", tmp_path / "tied", tie_word_embeddings=True)
    with pytest.raises(reshard.MismatchError, match=r"ties lm_head\.weight"):
        reshard.convert(tmp_path / "hf", tmp_path / "out", spelling="megatron", config_from=tied)
