"""Hugging Face folders and lazy surgery, as transformers sees them."""

import json
import runpy

import peft
import pytest
import safetensors.torch
import tinylm
import torch
import transformers
from corpus import REPOSITORY

import reshard

TOKENS = torch.arange(12).reshape(2, 6)
surgery = runpy.run_path(str(REPOSITORY / "examples/surgery.py"))


def _llama(tied, layers=2, vocabulary=50):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=vocabulary, num_hidden_layers=layers, tie_word_embeddings=tied, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters())
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    return model.eval()


def _loaded(folder, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def _names(folder):
    return {n for file in folder.glob("*.safetensors") for n in safetensors.torch.load_file(file)}


@pytest.mark.parametrize("shard", ["5GB", "6kB"])
@pytest.mark.parametrize("tie", ["none", "shared", "copied"])
def test_from_pretrained_gives_the_same_logits(saved, tmp_path, tie, shard):
    model, base, out = _llama(tie != "none"), tmp_path / "base", tmp_path / "out"
    model.config.save_pretrained(base)
    for name in ("tokenizer.json", "tokenizer.model", "optimizer.pt", "notes.py"):
        (base / name).write_text(name)
    weights = {k: v.clone() if tie == "copied" else v for k, v in model.state_dict().items()}
    done = reshard.convert(
        saved({"model": weights}), out, "hf", config_from=base, max_shard_size=shard
    )
    assert done.notes == []
    assert torch.equal(_loaded(out)(TOKENS).logits, model(TOKENS).logits)
    assert ("lm_head.weight" in _names(out)) == (tie == "none")
    others = {file.name for file in out.iterdir() if "safetensors" not in file.name}
    assert others == {"config.json", "tokenizer.json", "tokenizer.model"}
    assert (out / "model.safetensors.index.json").exists() == (shard == "6kB")
    assert reshard.diff(out, weights).equal


def test_ties_of_other_architectures(saved, tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).eval()
    model.config.save_pretrained(tmp_path / "base")
    reshard.convert(
        saved(model.state_dict()), tmp_path / "out", "hf", config_from=tmp_path / "base"
    )
    loaded = _loaded(tmp_path / "out", transformers.AutoModelForMaskedLM)
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def test_a_config_that_disagrees_about_the_tie_loses_no_weight(saved, tmp_path):
    for tied in (True, False):
        model, out = _llama(tied), tmp_path / f"out-{tied}"
        _llama(not tied).config.save_pretrained(tmp_path / "base")
        done = reshard.convert(saved(model.state_dict()), out, "hf", config_from=tmp_path / "base")
        assert "lm_head.weight" in _names(out)
        assert ["is now false" in note for note in done.notes] == ([] if tied else [True])
        (loaded := _loaded(out)).tie_weights()
        assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def test_the_sources_own_files_come_along_and_name_the_new_dtype(tmp_path):
    model = _llama(True)
    model.save_pretrained(tmp_path / "source", max_shard_size="6kB")
    reshard.convert(tmp_path / "source", tmp_path / "out", "hf", dtype="bf16")
    assert (tmp_path / "out/generation_config.json").exists()
    expected = {name: value.bfloat16() for name, value in model.state_dict().items()}
    torch.testing.assert_close(
        dict(_loaded(tmp_path / "out").state_dict()), expected, rtol=0, atol=0
    )


def test_without_a_config_a_tie_is_stored_once_and_the_lack_is_said(saved, tmp_path):
    weights = tinylm.build(tied=True).state_dict()
    done = reshard.convert(saved(weights), tmp_path / "out", "hf", max_shard_size="8kB")
    assert "--config-from" in done.notes[0]
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert (
        index["weight_map"].keys() == _names(tmp_path / "out") == weights.keys() - {"head.weight"}
    )
    assert reshard.diff(tmp_path / "out", weights).equal
    with pytest.raises(reshard.StorageError, match=r"no config\.json"):
        reshard.convert(weights, tmp_path / "again", "hf", config_from=tmp_path / "nowhere")


@pytest.mark.parametrize("vocabulary", [40, 64])
def test_surgery_loads_into_a_model_of_the_new_size(saved, vocabulary):
    big, small = _llama(False, layers=3), _llama(False, layers=1, vocabulary=vocabulary)
    weights = reshard.open(saved(big.state_dict())).model
    reshard.load(
        surgery["resize_vocabulary"](surgery["keep_layers"](weights, 1), vocabulary), small
    )
    del big.model.layers[1:]
    kept = min(vocabulary, 50)
    torch.testing.assert_close(small(TOKENS).logits[..., :kept], big(TOKENS).logits[..., :kept])
    added = small.lm_head.weight[kept:]
    torch.testing.assert_close(added, big.lm_head.weight.mean(0).expand_as(added))


def test_surgery_as_a_script(saved, tmp_path):
    model, out = _llama(False), tmp_path / "out.safetensors"
    surgery["main"]([str(saved(model.state_dict())), str(out), "--fuse-qkv", "--layers", "1"])
    found, attention = safetensors.torch.load_file(out), model.model.layers[0].self_attn
    parts = [getattr(attention, f"{part}_proj").weight for part in "qkv"]
    assert torch.equal(found["model.layers.0.self_attn.qkv_proj.weight"], torch.cat(parts))
    assert not any("layers.1" in name or "k_proj" in name for name in found)


def test_the_config_gets_the_dtype_of_the_weights(tmp_path):
    _llama(tied=False).bfloat16().save_pretrained(tmp_path / "base")
    trained = _llama(tied=False)
    done = reshard.convert(trained, tmp_path / "out", "hf", config_from=tmp_path / "base")
    assert "is now float32" in done.notes[0]
    assert torch.equal(_loaded(tmp_path / "out")(TOKENS).logits, trained(TOKENS).logits)
    quantized = {"a.qweight": torch.ones(2, 2, dtype=torch.int32), "a.scales": torch.ones(2)}
    options = {"config_from": tmp_path / "base", "spelling": "stored"}
    reshard.convert(quantized, tmp_path / "int", "hf", **options)
    assert json.loads((tmp_path / "int/config.json").read_text())["dtype"] == "bfloat16"


def _write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text if isinstance(text, str) else json.dumps(text))


def _listed(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def test_an_export_takes_the_code_that_the_configs_name_and_no_other(tmp_path):
    needed = {
        "config.json": {"auto_map": {"AutoModel": "modeling.Net", "AutoConfig": "a/b--other.C"}},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["words.Words", None]}},
        "modeling.py": "from .layers import Block\nfrom . import (\n  ops,  # and train\n)\n",
        "layers/__init__.py": "from .block import Block",
        "layers/block.py": "from ..words import Words\nfrom ...outside import KEY",
        "ops.py": "import train",
        "words.py": "",
    }
    private = dict.fromkeys(("train.py", "other.py", "layers/unused.py", "../outside.py"), "KEY=1")
    _write(run := tmp_path / "run", needed | private)
    safetensors.torch.save_file({"w": torch.ones(2)}, run / "model.safetensors")
    reshard.convert(run, out := tmp_path / "deep/out", "hf")
    assert _listed(out) == {*needed, "model.safetensors"}
    assert len(_listed(out.parent)) == len(_listed(out))


def test_an_export_names_no_local_path(tmp_path):
    _llama(False).save_pretrained(run := tmp_path / "run")
    config = json.loads((run / "config.json").read_text()) | {"_name_or_path": str(run)}
    words = {"name_or_path": str(run), "vocab_file": f"{run}/vocab.txt", "model_max_length": 7}
    _write(run, {"config.json": config, "tokenizer_config.json": words})
    reshard.convert(run, out := tmp_path / "out", "hf")
    assert not [file for file in out.iterdir() if str(tmp_path).encode() in file.read_bytes()]
    assert json.loads((out / "tokenizer_config.json").read_text()) == {"model_max_length": 7}
    _loaded(out)


def test_an_export_replaces_a_whole_tokenizer_or_none_of_it(tmp_path):
    (model := _llama(False)).save_pretrained(out := tmp_path / "out")
    old = ["tokenizer.json", "chat_template.jinja", "additional_chat_templates/tools.jinja"]
    _write(out, dict.fromkeys([*old, "README.md"], "old"))
    kept = _listed(out)
    model.save_pretrained(run := tmp_path / "run")
    reshard.convert(run, out, "hf", force=True)
    assert _listed(out) == kept
    _write(run, {"tokenizer.model": "new", "additional_chat_templates/rag.jinja": "new"})
    reshard.convert(run, out, "hf", force=True)
    assert _listed(out) == _listed(run) | {"README.md"}


def test_a_vocabulary_of_the_users_neither_goes_nor_displaces_a_tokenizer(tmp_path):
    for name, file in {"a": "tokenizer.json", "b": "label_vocab.json"}.items():
        for side in (f"{name}-source", f"{name}-out"):
            (tmp_path / side).mkdir()
            (tmp_path / side / file).write_text("{}")
    for source, out in ["ab", "ba"]:
        folder, options = tmp_path / f"{out}-out", {"config_from": tmp_path / f"{source}-source"}
        reshard.convert({"w": torch.ones(2)}, folder, "hf", force=True, **options)
        assert (folder / "tokenizer.json").exists() and (folder / "label_vocab.json").exists()


def test_an_adapter_and_a_whole_model_never_share_a_folder(tmp_path):

    (model := _llama(False)).save_pretrained(base := tmp_path / "base")
    peft.get_peft_model(_llama(False), peft.LoraConfig(r=2)).save_pretrained(lora := tmp_path / "a")
    with pytest.raises(reshard.StorageError, match="a folder of its own"):
        reshard.convert(lora, base, "hf", force=True)
    reshard.convert(base, lora, "hf", force=True)
    assert not list(lora.glob("adapter_*"))
    assert torch.equal(_loaded(lora)(TOKENS).logits, model(TOKENS).logits)
