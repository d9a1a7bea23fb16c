"""The truth is PEFT's `merge_and_unload`, and the logits of the model that was trained."""

import json
from itertools import product

import architectures
import peft
import pytest
import torch
import transformers
from architectures import in_folder
from command import command, process
from torch import nn

import reshard
from reshard.storage import computed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = torch.arange(2, 14).reshape(2, 6)
_PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.mlp.down_proj": 11}}
_LLAMA = {"target_modules": ["q_proj", "v_proj", "down_proj", "embed_tokens"]}
_EXPERTS = {"target_modules": [], "target_parameters": ["gate_up_proj", "experts.down_proj"]}
_HEAD = {"modules_to_save": ["lm_head"]}
CASES = {
    "lora": ("LlamaForCausalLM", _LLAMA | _PATTERNS | _HEAD),
    "rslora": ("LlamaForCausalLM", _LLAMA | _PATTERNS | {"use_rslora": True}),
    "dora": ("LlamaForCausalLM", _LLAMA | {"use_dora": True}),
    "biases": ("Qwen2ForCausalLM", {"target_modules": ["k_proj"], "bias": "all"}),
    "conv1d": ("GPT2LMHeadModel", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "conv1d and linear": ("GPT2LMHeadModel", {"target_modules": ["attn.c_proj", "lm_head"]}),
    "renamed on disk": ("GPTNeoXForCausalLM", {"target_modules": "all-linear"}),
    "a head renamed on disk": ("GPTNeoXForCausalLM", _HEAD | {"target_modules": ["dense"]}),
    "fused experts": ("MixtralForCausalLM", {"target_modules": ["q_proj"]}),
    "experts and router": ("Qwen3MoeForCausalLM", {"target_modules": "all-linear"}),
    "experts renamed on disk": ("MixtralForCausalLM", _EXPERTS | {"use_rslora": True}),
    "transposed experts": ("GptOssForCausalLM", _EXPERTS | {"rank_pattern": {"down_proj": 2}}),
}


def _adapted(base, **settings):
    model = peft.get_peft_model(base, peft.LoraConfig(r=3, lora_alpha=5, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) / 5
    return model.eval()


def _trained(folder, name, settings, tied=False):
    (base := architectures.build(name, tie_word_embeddings=tied)).save_pretrained(folder / "base")
    (model := _adapted(base, **settings)).save_pretrained(folder / "adapter")
    return model


def _logits(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return model(TOKENS).logits


@pytest.mark.parametrize("source", ["base", "save", "torch.save"])
@pytest.mark.parametrize("case", CASES)
def test_an_export_is_what_peft_merges(tmp_path, monkeypatch, case, source):
    monkeypatch.setattr(computed, "_LOCAL_ELEMENTS", 700)
    model, out = _trained(tmp_path, *CASES[case]), tmp_path / "out"
    options = {"adapter": tmp_path / "adapter"}
    if source == "save":
        optimizer = torch.optim.SGD(model.parameters())
        reshard.save(tmp_path / source, {"model": model, "optimizer": optimizer})
    elif source == "torch.save":
        torch.save({"model": model.state_dict()}, tmp_path / source)
        options["config_from"] = tmp_path / "base"
    if source != "base":
        (tmp_path / "adapter/adapter_model.safetensors").unlink()
    reshard.convert(tmp_path / source, out, "hf", **options)
    torch.testing.assert_close(_logits(out), model(TOKENS).logits)
    if case != "conv1d and linear":
        model.merge_and_unload().save_pretrained(tmp_path / "truth")
        torch.testing.assert_close(in_folder(out), in_folder(tmp_path / "truth"), rtol=0, atol=1e-6)


@pytest.mark.parametrize("source", ["base", "save"])
@pytest.mark.parametrize("target", ["q_proj", "embed_tokens", "lm_head"])
def test_a_tie_ends_where_the_adapter_parted_it(tmp_path, source, target):
    model = _trained(tmp_path, "LlamaForCausalLM", {"target_modules": [target]}, tied=True)
    reshard.save(tmp_path / "save", model)
    arguments = tmp_path / source, (out := tmp_path / "out"), "--adapter", tmp_path / "adapter"
    process("convert", *arguments, "--to", "hf")
    torch.testing.assert_close(_logits(out), model(TOKENS).logits)
    assert ("lm_head.weight" in in_folder(out)) == (target != "q_proj")
    command("diff", *arguments)


_TIED_BY_CLASS = {
    "Gemma2ForCausalLM": "embed_tokens",
    "GPT2LMHeadModel": "wte",
    "CTRLLMHeadModel": "w",
    "BertForMaskedLM": "word_embeddings",
    "BartForConditionalGeneration": "shared",
    "T5ForConditionalGeneration": "shared",
}


def _tied_by_class(folder, name):
    """transformers 4 left the setting out of a config where it was the default."""
    (base := architectures.build(name)).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    assert config.pop("tie_word_embeddings")
    (folder / "config.json").write_text(json.dumps(config))
    return base


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *product(_TIED_BY_CLASS, ["lora", "whole", "one file", "a pickle", "a save"]),
        *product(["Gemma2ForCausalLM", "T5ForConditionalGeneration"], ["resized"]),
    ],
)
def test_a_tie_that_only_the_class_knows(tmp_path, name, way):
    base, embedding = _tied_by_class(source := tmp_path / "base", name), _TIED_BY_CLASS[name]
    settings = {"target_modules": [embedding] if way != "resized" else "all-linear"}
    options, out = {"adapter": tmp_path / "adapter"}, tmp_path / "out"
    if way == "whole":
        settings = {"target_modules": "all-linear", "modules_to_save": [embedding]}
    elif way == "resized":
        base.resize_token_embeddings(110)
        base.config.save_pretrained(options.setdefault("config_from", tmp_path / "config"))
    elif way == "one file":
        source /= "model.safetensors"
    elif way == "a pickle":
        (source / "model.safetensors").unlink()
        torch.save(base.state_dict(), source / "pytorch_model.bin")
    model = _adapted(base, **settings)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=way == "resized")
    if way == "a save":
        reshard.save(source := tmp_path / "save", model)
    reshard.convert(source, out, "hf", **options)
    inputs = {"decoder_input_ids": TOKENS} if base.config.is_encoder_decoder else {}
    found = type(base).from_pretrained(out)(TOKENS, **inputs).logits
    torch.testing.assert_close(found, model(TOKENS, **inputs).logits)


@pytest.mark.parametrize("source", ["base", "pytorch_model.bin", "equal copies", "save"])
def test_an_embedding_that_was_trained_in_place_reaches_all_its_names(tmp_path, source):
    base = _tied_by_class(folder := tmp_path / "base", "T5ForConditionalGeneration")
    reshard.save(tmp_path / "save", base)
    torch.save(base.state_dict(), tmp_path / "pytorch_model.bin")
    torch.save({n: t.clone() for n, t in base.state_dict().items()}, tmp_path / "equal copies")
    model = _adapted(base, target_modules=["q"])
    base.shared.weight.data.mul_(2)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    options = {"adapter": tmp_path / "adapter", "config_from": folder}
    reshard.convert(tmp_path / source, tmp_path / "out", "hf", **options)
    found = type(base).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(found.state_dict(), model.merge_and_unload().state_dict())


@pytest.mark.parametrize("has_class_at_the_top", [True, False])
def test_a_tie_that_the_text_config_denies(tmp_path, has_class_at_the_top):
    name, folder = "LlavaForConditionalGeneration", tmp_path / "base"
    (base := architectures.build(name, tie_word_embeddings=True)).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    assert config["tie_word_embeddings"] and not config["text_config"]["tie_word_embeddings"]
    if not has_class_at_the_top:
        config["text_config"]["architectures"] = config.pop("architectures")
    (folder / "config.json").write_text(json.dumps(config))
    (model := _adapted(base, target_modules=["embed_tokens"])).save_pretrained(tmp_path / "adapter")
    reshard.convert(folder, tmp_path / "out", "hf", adapter=tmp_path / "adapter")
    found = type(base).from_pretrained(tmp_path / "out")(TOKENS).logits
    torch.testing.assert_close(found, model(TOKENS).logits)


@pytest.mark.parametrize("name", ["BertForMaskedLM", "Gemma3ForConditionalGeneration"])
def test_a_folder_whose_head_was_untied_by_hand(tmp_path, name):
    (model := architectures.build(name)).save_pretrained(tmp_path / "base")
    model = type(model).from_pretrained(tmp_path / "base")
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight * 2)
    model.save_pretrained(tmp_path / "untied")
    reshard.convert(tmp_path / "untied", tmp_path / "out", "hf")
    found = type(model).from_pretrained(tmp_path / "out")
    architectures.assert_same(found.state_dict(), model.state_dict())


def test_a_tie_that_nothing_can_tell_is_refused(tmp_path):
    base = _tied_by_class(tmp_path / "base", "Gemma2ForCausalLM")
    _adapted(base, target_modules=["embed_tokens"]).save_pretrained(tmp_path / "adapter")
    arguments = tmp_path / "base", tmp_path / "out.pt", "--adapter", tmp_path / "adapter"
    assert "other layers share it" in " ".join(process("convert", *arguments, status=2).err.split())


def test_what_was_trained_whole_is_not_rounded_to_the_base_first(tmp_path):
    (base := architectures.build("LlamaForCausalLM").bfloat16()).save_pretrained(tmp_path / "base")
    model = _adapted(base.float(), target_modules=["q_proj"], **_HEAD)
    model.save_pretrained(tmp_path / "adapter")
    merged = reshard.open(tmp_path / "base", adapter=tmp_path / "adapter")
    reshard.load(merged, live := architectures.build("LlamaForCausalLM", seed=1))
    head = model.merge_and_unload().lm_head.weight
    assert torch.equal(live.lm_head.weight, head)
    assert torch.equal(merged.model["lm_head.weight"].torch(), head.bfloat16())


def test_a_base_without_the_head_of_the_trained_class_is_refused_with_the_remedy(tmp_path):
    architectures.build("GPT2Model").save_pretrained(tmp_path / "base")
    whole = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "base")
    _adapted(whole, target_modules=["c_attn"]).save_pretrained(tmp_path / "adapter")
    with pytest.raises(reshard.MismatchError, match="Load the base with that class"):
        reshard.open(tmp_path / "base", adapter=tmp_path / "adapter")


def test_a_merged_base_loads_into_a_model_and_rounds_once(tmp_path):
    model = _trained(tmp_path, *CASES["dora"])
    live = architectures.build("LlamaForCausalLM", seed=1).double()
    merged = reshard.open(tmp_path / "base", adapter=tmp_path / "adapter")
    reshard.load(merged, live)
    truth = model.double().merge_and_unload().state_dict()
    torch.testing.assert_close(live.state_dict(), truth, rtol=0, atol=1e-14)
    for name, tensor in merged.model.items():
        torch.testing.assert_close(tensor[..., 3:20].torch(), truth[name][..., 3:20].float())


def _experts(folder, shapes, is_transposed=False):
    experts = nn.Module()
    experts.is_transposed = is_transposed
    for at, shape in enumerate(shapes):
        setattr(experts, f"p{9 - at}", nn.Parameter(torch.randn(shape)))
    torch.save((base := nn.Sequential(experts)).state_dict(), folder / "base.pt")
    model = _adapted(base, target_modules=[], target_parameters=list(experts.state_dict()))
    model.save_pretrained(folder / "adapter")
    return model


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [[(3, 4, 6)], [(3, 4, 8), (3, 4, 4)], [(2, 4, 4), (2, 4, 2), (5, 5)], [(4, 4)]],
    ids=["one", "a square beside another", "with a matrix", "a square matrix"],
)
def test_the_shapes_say_which_stack_is_adapted_and_which_way(tmp_path, shapes, is_transposed):
    truth = _experts(tmp_path, shapes, is_transposed).merge_and_unload().state_dict()
    found = reshard.open(tmp_path / "base.pt", adapter=tmp_path / "adapter").model
    assert found.keys() == truth.keys()
    for name, tensor in found.items():
        torch.testing.assert_close(tensor.torch(), truth[name])
        torch.testing.assert_close(tensor[1:, 1:3].torch(), truth[name][1:, 1:3])


@pytest.mark.parametrize("shapes", [[(3, 4, 4)], [(3, 4, 6)] * 2, [(3, 4, 6), (3, 6, 4)]], ids=str)
def test_stacks_that_fit_in_two_ways_are_refused(tmp_path, shapes):
    _experts(tmp_path, shapes)
    with pytest.raises(reshard.UnsupportedError, match="more than one way"):
        reshard.open(tmp_path / "base.pt", adapter=tmp_path / "adapter")


@pytest.mark.parametrize("use_dora", [False, True])
def test_convolutions(tmp_path, use_dora):
    base = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1), nn.Flatten(2), nn.Conv1d(4, 5, 2))
    torch.save(base.state_dict(), tmp_path / "base.pt")
    model = _adapted(base, target_modules=["0", "1", "3"], use_dora=use_dora)
    model.save_pretrained(tmp_path / "adapter")
    found = reshard.open(tmp_path / "base.pt", adapter=tmp_path / "adapter").model
    truth = model.merge_and_unload().state_dict()
    torch.testing.assert_close({name: one.torch() for name, one in found.items()}, dict(truth))


def test_of_several_adapters_the_folder_names_one(tmp_path):
    model = _adapted(architectures.build("LlamaForCausalLM"), target_modules=["q_proj"])
    model.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    reshard.save(tmp_path / "save", model)
    for name, folder in ("default", "adapter"), ("other", "adapter/other"):
        reshard.convert(tmp_path / "save", tmp_path / name, "hf", adapter=tmp_path / folder)
        model.set_adapter(name)
        torch.testing.assert_close(_logits(tmp_path / name), model(TOKENS).logits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "only LoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the base"),
        ({"lora_bias": True}, "sets lora_bias"),
        ({"of_a_later_release": 2}, "sets of_a_later_release"),
        ({"use_dora": True}, "needs .*magnitude"),
        ({"r": 4}, "the config says 4"),
    ],
)
def test_what_is_not_known_is_refused(tmp_path, change, message):
    _trained(tmp_path, *CASES["lora"])
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(reshard.ReshardError, match=message):
        reshard.open(tmp_path / "base", adapter=tmp_path / "adapter")


def test_an_export_that_still_has_its_adapter_names_the_way_to_merge_it(tmp_path):
    model = _trained(tmp_path, "LlamaForCausalLM", {"target_modules": ["q_proj"]})
    reshard.save(tmp_path / "save", {"model": model})
    with pytest.raises(reshard.MismatchError, match="Merge it with adapter="):
        reshard.convert(tmp_path / "save", tmp_path / "out", "hf")


def test_another_base_is_refused(tmp_path):
    _trained(tmp_path, *CASES["lora"])
    for change in ({"num_hidden_layers": 1}, {"intermediate_size": 40}):
        architectures.build("LlamaForCausalLM", **change).save_pretrained(tmp_path / "other")
        with pytest.raises(reshard.MismatchError, match="trained on"):
            reshard.open(tmp_path / "other", adapter=tmp_path / "adapter")


def test_the_untrained_copy_in_an_adapters_file_is_not_taken(tmp_path):
    settings = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}
    model = _trained(tmp_path, "LlamaForCausalLM", settings)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    merged = reshard.open(tmp_path / "base", adapter=tmp_path / "adapter").model
    found = {name: one.torch() for name, one in merged.items()}
    torch.testing.assert_close(found, model.merge_and_unload().state_dict())


def test_a_pattern_is_of_the_names_within_pefts_model(tmp_path):
    settings = {"target_modules": ["q_proj"], "alpha_pattern": {"^model.layers.0.*": 200}}
    model = _trained(tmp_path, "LlamaForCausalLM", settings)
    reshard.save(tmp_path / "save", {"model": nn.ModuleDict({"net": model})})
    reshard.convert(tmp_path / "save", tmp_path / "out", "hf", adapter=tmp_path / "adapter")
    torch.testing.assert_close(_logits(tmp_path / "out"), model(TOKENS).logits)


@pytest.mark.parametrize("case", ["dora", "transposed experts", "experts and router"])
def test_a_stream_merges_with_the_scales_that_the_layers_have_now(case):
    name, settings = CASES[case]
    model, other = (_adapted(architectures.build(name), **settings) for _ in range(2))
    layers = [one for one in model.modules() if hasattr(one, "set_scale")]
    for number, layer in enumerate(layers):
        layer.set_scale("default", number / 4)
    state = {"other": other, "model": torch.nn.DataParallel(model)}
    with reshard.stream(state, at="model", adapter_name="default") as pairs:
        found = dict(pairs)
    torch.testing.assert_close(found, dict(model.merge_and_unload().state_dict()))


def test_a_merged_model_is_no_source_for_one_with_an_adapter():
    name, settings = CASES["fused experts"]
    source, target = (_adapted(architectures.build(name), **settings) for _ in range(2))
    source.merge_adapter()
    with pytest.raises(reshard.UnsupportedError, match="unmerge_adapter"):
        reshard.transfer(source, target)


@pytest.mark.parametrize("side", [0, 1], ids=["source", "target"])
def test_a_kept_plan_does_not_serve_a_model_that_was_merged_since(side):
    name, settings = CASES["fused experts"]
    models = [_adapted(architectures.build(name), **settings) for _ in range(2)]
    reshard.transfer(*models)
    models[side].merge_adapter()
    with pytest.raises(reshard.UnsupportedError, match="unmerge_adapter"):
        reshard.transfer(*models)


def test_a_merged_model_is_not_converted(tmp_path):
    (model := _trained(tmp_path, *CASES["fused experts"])).merge_adapter()
    with pytest.raises(reshard.UnsupportedError, match="unmerge_adapter"):
        reshard.convert(model, tmp_path / "out.safetensors", adapter=tmp_path / "adapter")
