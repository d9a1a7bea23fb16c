"""Loading and exporting transformers models, against `save_pretrained` and `from_pretrained`."""

import json
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import transformers
from architectures import assert_same, build, in_folder, tensors
from command import command, process
from torch import nn
from torch.distributed.checkpoint import save as stock_save
from transformers import conversion_mapping, core_model_loading

import reshard
from reshard.translation.transformers_rules import Rules

# One of each kind of rule: none, ties, prefixes, renames, joins, cuts, names that are never saved,
# a submodule that is called `module`, and picked rows with padding.
CLASSES = [
    "LlamaForCausalLM",
    "BertForMaskedLM",
    "T5ForConditionalGeneration",
    "LlavaForConditionalGeneration",
    "ViTForImageClassification",
    "MixtralForCausalLM",
    "Qwen3MoeForCausalLM",
    "NomicBertModel",
    "MarianMTModel",
    "LevitModel",
    "Inkling2LoopForCausalLM",
]
NO_TORCH = "import sys; sys.modules.update(torch=None, transformers=None)\n"
EXPERT = "model.layers.0.mlp.experts.{}.up_proj.weight"


@pytest.fixture
def moe(tmp_path):
    """A model, with its folder at hf and its save at saved."""
    model = build()
    model.save_pretrained(tmp_path / "hf")
    reshard.save(tmp_path / "saved", {"model": model, "step": 3})
    return model


def _rewrite(folder, change):
    file = folder / "model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load_file(file)), file, {"format": "pt"})


def _config_alone(folder, to, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    to.mkdir()
    (to / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v != "absent"}))
    return to


@pytest.mark.parametrize("name", CLASSES)
def test_both_ways(name, tmp_path):
    model, hollow = build(name), build(name, device="meta")
    model.save_pretrained(tmp_path / "hf")
    reshard.load(tmp_path / "hf", hollow, device="cpu")
    assert_same(tensors(hollow), tensors(model))

    reshard.save(tmp_path / "saved", {"model": model})
    reshard.convert(tmp_path / "saved", tmp_path / "out", to="hf")
    assert_same(in_folder(tmp_path / "out"), in_folder(tmp_path / "hf"))
    for file in (tmp_path / "hf").glob("*.json"):
        written = json.loads((tmp_path / "out" / file.name).read_text())
        assert _has_all(written, json.loads(file.read_text()))
    configs = (model.config_class.from_pretrained(tmp_path / one) for one in ("out", "hf"))
    assert len({config.to_json_string() for config in configs}) == 1
    assert reshard.diff(tmp_path / "hf", tmp_path / "saved").differences == []


def _has_all(found, expected):
    if type(expected) is not dict:
        return found == expected
    return all(_has_all(found[key], value) for key, value in expected.items())


def test_an_export_has_the_keys_that_transformers_4_reads(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    model = build(rope_parameters=scaling | {"rope_theta": 77.0})
    reshard.save(tmp_path / "saved", {"model": model})
    reshard.convert(tmp_path / "saved", tmp_path / "out", to="hf")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert _has_all(config, {"rope_theta": 77.0, "rope_scaling": scaling, "num_experts": 11})
    assert_same(tensors(type(model).from_pretrained(tmp_path / "out")), tensors(model))


def test_a_folder_of_a_known_type_is_checked_without_transformers(moe, tmp_path):
    with mock.patch.object(Rules, "of_config") as asked:
        reshard.convert(tmp_path / "hf", tmp_path / "out", to="hf")
    asked.assert_not_called()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["BertForMaskedLM", "MixtralForCausalLM", "LevitModel"])
@pytest.mark.parametrize("named", [True, False])
def test_another_producers_file_is_exported_by_its_config(name, named, tmp_path):
    model = build(name)
    model.save_pretrained(tmp_path / "hf")
    stock_save({"model": model.state_dict()}, checkpoint_id=tmp_path / "stock")
    changes = {} if named else {"architectures": "absent"}
    base = _config_alone(tmp_path / "hf", tmp_path / "base", **changes)
    reshard.convert(tmp_path / "stock", tmp_path / "out", to="hf", config_from=base)
    assert_same(in_folder(tmp_path / "out"), in_folder(tmp_path / "hf"))


def test_a_save_is_exported_compared_and_translated_back_without_torch(moe, tmp_path):
    saved, out = tmp_path / "saved", tmp_path / "out"
    older = _config_alone(tmp_path / "hf", tmp_path / "base", rope_parameters="absent")
    said = process("convert", saved, out, "--to", "hf", "--config-from", older, prelude=NO_TORCH)
    assert 'from the "transformers" spelling to "hf"' in "".join(map(str, said))
    assert_same(in_folder(out), in_folder(tmp_path / "hf"))
    process("diff", saved, tmp_path / "hf", "--only", "model", prelude=NO_TORCH)
    command("convert", saved, tmp_path / "disk.safetensors", "--spelling", "hf")
    back = tmp_path / "disk.safetensors", tmp_path / "back.pt"
    process("convert", *back, "--flat", "--spelling", "transformers", prelude=NO_TORCH)
    assert_same(torch.load(back[1]), moe.state_dict())


def test_the_view_that_open_gives(moe, tmp_path):
    def read(checkpoint):
        return {name: tensor.torch() for name, tensor in checkpoint.model.items()}

    on_disk = reshard.open(tmp_path / "saved", spelling="hf")
    assert_same(read(on_disk), in_folder(tmp_path / "hf"))
    assert on_disk["step"] == 3 and EXPERT.format(10) in on_disk["model"]
    assert_same(read(reshard.open(tmp_path / "hf", spelling="transformers")), moe.state_dict())
    assert_same(read(reshard.open(tmp_path / "saved", spelling="stored")), moe.state_dict())
    reshard.load(on_disk, fresh := build(seed=1))
    assert_same(fresh.state_dict(), moe.state_dict())


def test_a_target_that_is_no_model_takes_a_spelling(moe, tmp_path):
    target = build(seed=1).state_dict()
    reshard.load(tmp_path / "hf", target, spelling="transformers")
    assert_same(target, moe.state_dict())
    target = {name: torch.zeros_like(one) for name, one in in_folder(tmp_path / "hf").items()}
    torch.save(moe.state_dict(), tmp_path / "bare.pt")
    with pytest.raises(reshard.MismatchError, match="config_from"):
        reshard.load(tmp_path / "bare.pt", target, spelling="hf")
    reshard.load(tmp_path / "bare.pt", target, spelling="hf", config_from=tmp_path / "hf")
    assert_same(target, in_folder(tmp_path / "hf"))


def test_stored_translates_nothing(moe, tmp_path):
    with pytest.raises(reshard.MismatchError, match="gate_up_proj"):
        reshard.load(tmp_path / "hf", moe, spelling="stored")
    reshard.convert(tmp_path / "saved", tmp_path / "out", to="hf", spelling="stored")
    assert_same(in_folder(tmp_path / "out"), moe.state_dict())
    assert reshard.load(tmp_path / "out", moe).translation is None
    assert reshard.diff(tmp_path / "out", moe).equal
    assert not reshard.diff(tmp_path / "hf", moe, spelling="stored").equal
    for call in (
        lambda **k: reshard.load(tmp_path / "hf", moe, **k),
        lambda **k: reshard.open(tmp_path / "hf", **k),
    ):
        for argument in ("spelling", "source_spelling"):
            with pytest.raises(reshard.UnsupportedError, match="one of hf, transformers"):
                call(**{argument: "gguf"})


def test_a_model_inside_another_module(moe, tmp_path):
    def wrapped(model):
        return nn.ModuleDict({"net": model})

    reshard.load(tmp_path / "hf", target := wrapped(build(seed=1)))
    assert_same(target.net.state_dict(), moe.state_dict())
    reshard.save(tmp_path / "outer", {"model": wrapped(moe)})
    for number, options in enumerate([{}, {"at": "model.net"}, {"rename": {"net": ""}}]):
        reshard.convert(tmp_path / "outer", tmp_path / str(number), to="hf", **options)
        assert_same(in_folder(tmp_path / str(number)), in_folder(tmp_path / "hf"))


def test_a_base_model_goes_whole_into_a_peft_model(moe, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    target = peft.get_peft_model(build(seed=1), config)
    own = [name for name in target.state_dict() if "lora_" in name]
    with pytest.raises(reshard.MismatchError, match=r"(?s)missing.*lora_.*strict=False"):
        reshard.load(tmp_path / "hf", target)
    report = reshard.load(tmp_path / "hf", target, strict=False)
    assert (report.missing, report.unexpected) == (own, [])
    assert_same(target.unload().state_dict(), moe.state_dict())


def test_an_average_is_exported(moe, tmp_path):
    state = {"model": build(seed=1), "ema": torch.optim.swa_utils.AveragedModel(moe)}
    reshard.save(tmp_path / "both", state)
    reshard.convert(tmp_path / "both", tmp_path / "out", to="hf", at="ema")
    assert_same(in_folder(tmp_path / "out"), in_folder(tmp_path / "hf"))


def test_two_models_in_one_module(moe, tmp_path):
    vision = build("ViTModel")
    vision.save_pretrained(tmp_path / "vit")
    parts = {"text": in_folder(tmp_path / "hf"), "image": in_folder(tmp_path / "vit")}
    stored = {f"{key}.{name}": one for key, part in parts.items() for name, one in part.items()}
    target = nn.ModuleDict({"text": build(seed=1), "image": build("ViTModel", seed=1)})
    reshard.load(stored, target)
    assert_same(target.state_dict(), nn.ModuleDict({"text": moe, "image": vision}).state_dict())


def test_rename_mends_the_stored_names_first(moe, tmp_path):
    stored = {f"module.old.{name}": one for name, one in in_folder(tmp_path / "hf").items()}
    report = reshard.load(
        {"weights": stored}, {"model": (fresh := build(seed=1))}, rename={"old": ""}, strict=False
    )
    assert_same(fresh.state_dict(), moe.state_dict())
    assert (report.missing, report.unexpected) == ([], [])


def test_leftovers_are_ignored_only_where_transformers_ignores_them(tmp_path):
    model, fresh = build("GPT2LMHeadModel"), build("GPT2LMHeadModel", seed=1)
    model.transformer.save_pretrained(tmp_path)
    _rewrite(tmp_path, lambda found: found | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)})
    report = reshard.load(tmp_path, {"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict())
    assert (report.ignored, report.unexpected) == (["model.h.0.attn.bias"], [])
    assert report.renamed["model.wte.weight"] == "model.transformer.wte.weight"
    _rewrite(tmp_path, lambda found: found | {"pooler.weight": torch.ones(2)})
    with pytest.raises(reshard.MismatchError, match=r"pooler\.weight"):
        reshard.load(tmp_path, fresh)
    assert reshard.load(tmp_path, fresh, strict=False).unexpected == ["pooler.weight"]


def test_a_loaded_model_is_exported_under_the_names_that_it_came_with(tmp_path):
    build("BertModel").save_pretrained(tmp_path / "old")
    _rewrite(tmp_path / "old", lambda f: {n.replace("Norm.weight", "Norm.gamma"): f[n] for n in f})
    model = transformers.BertModel.from_pretrained(tmp_path / "old")
    model.save_pretrained(tmp_path / "hf")
    reshard.convert(model, tmp_path / "out", to="hf")
    assert_same(in_folder(tmp_path / "out"), in_folder(tmp_path / "hf"))


@pytest.mark.parametrize("lost", [[0], [5], [10]])
@pytest.mark.parametrize("strict", [True, False])
def test_a_lost_expert_is_refused(moe, tmp_path, lost, strict):
    gone = tuple(EXPERT.format(number).removesuffix("up_proj.weight") for number in lost)
    _rewrite(tmp_path / "hf", lambda f: {n: f[n] for n in f if not n.startswith(gone)})
    before = build(seed=1)
    with pytest.raises(reshard.MismatchError, match="experts"):
        reshard.load(tmp_path / "hf", target := build(seed=1), strict=strict)
    assert_same(target.state_dict(), before.state_dict())


def test_codes_are_not_fused_without_their_scales(moe, tmp_path):
    def quantised(found):
        experts = [name for name in found if ".experts." in name]
        codes = {name: found[name].to(torch.float8_e4m3fn) for name in experts}
        return found | codes | {f"{name}_scale_inv": torch.ones(1, 1) for name in experts}

    _rewrite(tmp_path / "hf", quantised)
    with pytest.raises(reshard.MismatchError, match="weight_scale_inv"):
        reshard.load(tmp_path / "hf", moe, strict=False)


def test_square_experts_that_are_stored_transposed(tmp_path):
    text = {"moe_intermediate_size": 32}
    options = {"text_config": text, "vision_config": {"deepstack_visual_indexes": [0]}}
    model = build("Qwen3VLMoeForConditionalGeneration", **options)
    model.save_pretrained(tmp_path)
    _rewrite(tmp_path, lambda f: {n: f[n].mT.contiguous() if "experts" in n else f[n] for n in f})
    reshard.load(tmp_path, fresh := build("Qwen3VLMoeForConditionalGeneration", 1, **options))
    assert_same(fresh.state_dict(), model.state_dict())


class _Doubled(core_model_loading.Transpose):
    def convert(self, *args, **kwargs):
        return {name: 2 * one for name, one in super().convert(*args, **kwargs).items()}


def _with_rule(monkeypatch, operation):
    """Llama's square q_proj gets a rule that keeps its name."""
    own = conversion_mapping.get_checkpoint_conversion_mapping

    def rules(kind):
        rule = transformers.WeightConverter("q_proj.weight", "q_proj.weight", [operation])
        return [rule] if kind == "llama" else own(kind)

    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", rules)


def test_the_same_names_with_other_values(monkeypatch, tmp_path):
    _with_rule(monkeypatch, core_model_loading.Transpose())
    model, folder = build("LlamaForCausalLM", vocab_size=50), tmp_path / "hf"
    model.save_pretrained(folder)
    torch.save(model.state_dict(), memory := tmp_path / "memory.pt")
    torch.save(in_folder(folder), disk := tmp_path / "disk.pt")
    reshard.convert(folder, copy := tmp_path / "copy.safetensors")
    for source in (folder, folder / "model.safetensors", copy, memory, disk):
        said = "hf" if source == disk else None
        reshard.load(
            source, fresh := build("LlamaForCausalLM", 1, vocab_size=50), source_spelling=said
        )
        assert_same(fresh.state_dict(), model.state_dict())
    options = {"to": "hf", "config_from": folder}
    with pytest.raises(reshard.MismatchError, match="source_spelling"):
        reshard.convert(memory, tmp_path / "out", **options)
    reshard.convert(memory, tmp_path / "out", source_spelling="transformers", **options)
    assert_same(in_folder(tmp_path / "out"), in_folder(folder))


def test_a_rule_that_computes_is_refused_by_name(monkeypatch, tmp_path):
    (model := build("LlamaForCausalLM")).save_pretrained(tmp_path)
    _with_rule(monkeypatch, _Doubled())
    with pytest.raises(reshard.UnsupportedError, match=r"q_proj\.weight with torch\.mul"):
        reshard.load(tmp_path, model)


def test_a_release_that_moves_the_private_api(moe, monkeypatch, tmp_path):
    (llama := build("LlamaForCausalLM")).save_pretrained(tmp_path / "llama")
    for name in ("rename_source_key", "revert_weight_conversion"):
        monkeypatch.delattr(core_model_loading, name)
    with pytest.raises(reshard.UnsupportedError, match="private API may have moved"):
        reshard.load(tmp_path / "hf", moe)
    reshard.load(tmp_path / "llama", fresh := build("LlamaForCausalLM", 1))
    assert_same(fresh.state_dict(), llama.state_dict())
    reshard.save(tmp_path / "later", other := build(seed=2))
    reshard.load(tmp_path / "later", moe)
    assert_same(moe.state_dict(), other.state_dict())
    with pytest.raises(reshard.ReshardError, match=r"core_model_loading.* has no attribute"):
        reshard.convert(tmp_path / "later", tmp_path / "out", to="hf")


def test_a_save_loads_after_transformers_has_renamed_a_module(monkeypatch, tmp_path):
    reshard.save(tmp_path, old := build("LlamaForCausalLM"))
    new = build("LlamaForCausalLM", 1)
    new.model.final = new.model._modules.pop("norm")
    rule = core_model_loading.WeightRenaming(r"model\.norm", "model.final")
    rules = {"llama": [rule], "legacy": []}.get
    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", rules)
    reshard.load(tmp_path, new)
    assert torch.equal(new.model.final.weight, old.model.norm.weight)


class _WithValueHead(transformers.MixtralForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.value = nn.Linear(config.hidden_size, 1)


def test_a_class_of_the_users_own_speaks_for_itself(tmp_path):
    config = build("MixtralForCausalLM").config
    model, fresh = _WithValueHead(config), _WithValueHead(config)
    model.save_pretrained(tmp_path / "hf")
    reshard.load(tmp_path / "hf", fresh)
    assert_same(fresh.state_dict(), model.state_dict())
    reshard.convert(fresh, tmp_path / "out", to="hf")
    assert_same(in_folder(tmp_path / "out"), in_folder(tmp_path / "hf"))


def test_saving_draws_no_random_number(tmp_path):
    model = build(vocab_size=77)
    before = torch.get_rng_state()
    reshard.save(tmp_path, model)
    assert torch.equal(torch.get_rng_state(), before)


MISFITS = {
    "a dropped weight": ({"drop": "model.norm.weight"}, {}, "1 missing weight: model.norm"),
    "a foreign name": ({"rename": {"lm_head": "head"}}, {}, "1 unexpected weight: head.weight"),
    "another vocabulary": ({}, {"vocab_size": 99}, r"is \(101, 32\) and not \(99, 32\)"),
    "more experts": ({}, {"num_local_experts": 12, "num_experts": 12}, "wrong shape"),
    "more layers": ({}, {"num_hidden_layers": 3}, r"missing weights: model\.layers\.2"),
    "another head": ({}, {"architectures": ["Qwen3MoeForTokenClassification"]}, "score.weight"),
    "quantisation": ({}, {"quantization_config": {"quant_method": "fp8"}}, "cannot be checked"),
    "an unknown type": ({}, {"model_type": "new", "architectures": ["New"]}, "no model of type"),
}


@pytest.mark.parametrize("case", MISFITS)
def test_an_export_that_does_not_fit_is_refused(moe, tmp_path, case):
    options, changes, words = MISFITS[case]
    base = _config_alone(tmp_path / "hf", tmp_path / "base", **changes)
    arguments = tmp_path / "saved", tmp_path / "out", "hf"
    with pytest.raises(reshard.ReshardError, match=words):
        reshard.convert(*arguments, config_from=base, **options)
    assert not (tmp_path / "out").exists()
    reshard.convert(*arguments, config_from=base, spelling="stored", **options)
    assert in_folder(tmp_path / "out")


def test_a_folder_is_checked_against_its_own_weights(moe, tmp_path):
    config = json.loads((tmp_path / "hf/config.json").read_text())
    (tmp_path / "hf/config.json").write_text(
        json.dumps(config | {"model_type": "new", "architectures": []})
    )
    reshard.convert(tmp_path / "hf", tmp_path / "copy", to="hf")
    assert_same(in_folder(tmp_path / "copy"), in_folder(tmp_path / "hf"))
    with pytest.raises(reshard.MismatchError, match=EXPERT.format(3)):
        reshard.convert(tmp_path / "hf", tmp_path / "out", to="hf", drop=EXPERT.format(3))


def test_a_folder_that_does_not_fit_its_own_config_is_not_copied(moe, tmp_path):
    folder, out = tmp_path / "hf", tmp_path / "out"
    _rewrite(folder, lambda found: found | {"pooler.weight": torch.ones(2)})
    reshard.convert(folder, tmp_path / "copy", to="hf")
    _rewrite(folder, lambda f: {name: f[name] for name in f if name != EXPERT.format(3)})
    with pytest.raises(reshard.MismatchError, match=EXPERT.format(3)):
        reshard.convert(folder, out, to="hf")
    said = process("convert", folder, out, "--to", "hf", prelude=NO_TORCH, status=2)
    assert EXPERT.format(3) in said.err


def test_a_config_with_code_of_its_own_runs_none(moe, tmp_path):
    own = {"model_type": "new", "architectures": ["New"], "auto_map": {"AutoConfig": "code.New"}}
    base = _config_alone(tmp_path / "hf", tmp_path / "base", **own)
    (base / "code.py").write_text("raise SystemExit('this ran')")
    done = reshard.convert(moe.state_dict(), tmp_path / "out", to="hf", config_from=base)
    assert "were not checked" in done.notes[0]
    assert_same(in_folder(tmp_path / "out"), moe.state_dict())


@pytest.mark.parametrize("rules", ["not base64", "eJyrrgUAAXUA+Q=="])
def test_a_damaged_record_is_damage(moe, tmp_path, rules):
    record = {"spelling": "transformers", "config": moe.config.to_dict(), "rules": rules}
    header = {"reshard_architecture": json.dumps(record)}
    safetensors.torch.save_file(moe.state_dict(), file := tmp_path / "a.safetensors", header)
    with pytest.raises(reshard.DamageError, match="record of the model's architecture"):
        reshard.convert(file, tmp_path / "out", to="hf")
    reshard.load(file, moe)


def test_floats_of_several_types_are_joined(moe, tmp_path):
    name = EXPERT.format(3)
    _rewrite(tmp_path / "hf", lambda found: found | {name: found[name].bfloat16()})
    reshard.load(tmp_path / "hf", moe)
    assert_same(moe.state_dict(), type(moe).from_pretrained(tmp_path / "hf").state_dict())


def test_one_of_two_models_in_a_module_is_exported_with_its_own_config(moe, tmp_path):
    def pair(seed):
        return nn.ModuleDict({"actor": build(seed=seed), "critic": build("LlamaForCausalLM", seed)})

    both = pair(3).requires_grad_(False)
    both["actor"] = moe
    both.critic.save_pretrained(tmp_path / "critic")
    reshard.save(tmp_path / "both", {"model": both})
    for key, truth in (("actor", "hf"), ("critic", "critic")):
        reshard.convert(tmp_path / "both", out := tmp_path / f"{key}-out", "hf", at=f"model.{key}")
        assert_same(in_folder(out), in_folder(tmp_path / truth))
        assert type(both[key]).__name__ in (out / "config.json").read_text()
    reshard.load(tmp_path / "both", target := pair(4))
    assert_same(target.state_dict(), both.state_dict())
    reshard.load(tmp_path / "both", alone := build(seed=5), at="model.actor")
    assert_same(alone.state_dict(), moe.state_dict())


def test_a_dict_with_the_models_names_and_shapes_is_exported_as_the_model(moe, tmp_path):
    state = {"ema": dict(moe.state_dict()), "model": build(seed=1)}
    reshard.save(tmp_path / "both", state)
    reshard.convert(tmp_path / "both", out := tmp_path / "out", to="hf", at="ema")
    assert_same(in_folder(out), in_folder(tmp_path / "hf"))
    assert type(moe).__name__ in (out / "config.json").read_text()
    reshard.load(tmp_path / "both", again := {"ema": dict(build(seed=2).state_dict())})
    assert_same(again["ema"], state["ema"])
