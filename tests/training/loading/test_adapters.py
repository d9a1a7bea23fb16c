"""PEFT's folders. Expected values come from peft's own loader, or from the model that was saved."""

import copy

import live
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import reshard

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS = torch.arange(6)[None]
LAYERS = {"target_modules": ["q_proj", "v_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
METHODS = {
    "lora": peft.LoraConfig(**LAYERS),
    "copies": peft.LoraConfig(**LAYERS, modules_to_save=["lm_head", "norm"]),
    "embeddings": peft.LoraConfig(target_modules=["embed_tokens", "q_proj"]),
    "tokens": peft.LoraConfig(**LAYERS, trainable_token_indices=[1, 2]),
    "biases": peft.LoraConfig(**LAYERS, bias="all"),
    "dora": peft.LoraConfig(**LAYERS, use_dora=True),
    "ia3": peft.IA3Config(**LAYERS, feedforward_modules=[]),
    "vera": peft.VeraConfig(**LAYERS, r=4),
    "adalora": peft.AdaLoraConfig(**LAYERS, total_step=10),
    "prompt": peft.PromptTuningConfig(**PROMPT),
    "prefix": peft.PrefixTuningConfig(**PROMPT),
    "tied": peft.LoraConfig(**LAYERS, modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "narrow": peft.LoraConfig(**LAYERS, r=2),
}


def _base(seed=0, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=20, num_hidden_layers=2, attention_bias=True, **sizes, **options
    )
    return transformers.LlamaForCausalLM(config).eval()


def _shaken(model, seed):
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or "lora_" in name:
            parameter.data.normal_(0, 0.1)
    return model.eval()


def _adapted(seed, base=None, **methods):
    (name, config), *others = [(n, copy.deepcopy(METHODS[m])) for n, m in methods.items()]
    model = peft.get_peft_model(base or _base(), config, name)
    for other in others:
        model.add_adapter(*other)
    return _shaken(model, seed)


def _values(model, adapter):
    return copy.deepcopy(peft.get_peft_model_state_dict(model, adapter_name=adapter))


def _assert_as_peft_loads(model, folder, base=None):
    expected = peft.PeftModel.from_pretrained(base or _base(), folder).eval()
    assert torch.equal(model(TOKENS).logits, expected(TOKENS).logits)


@pytest.mark.parametrize("name", ["default", "mlp"])
@pytest.mark.parametrize("method", METHODS)
def test_each_method_under_any_name(tmp_path, method, name):
    _adapted(1, default=method).save_pretrained(tmp_path)
    report = reshard.load(tmp_path, target := _adapted(2, **{name: method}))
    assert not report.missing and not report.unexpected
    _assert_as_peft_loads(target, tmp_path)


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("path", ["", "mine", "mine/*_model.*"])
def test_the_sub_folder_of_a_named_adapter(tmp_path, path, safe):
    _adapted(1, mine="copies").save_pretrained(tmp_path, safe_serialization=safe)
    reshard.load(tmp_path / path, {"model": (target := _adapted(2, mine="copies"))})
    _assert_as_peft_loads(target, tmp_path / "mine")


def test_a_trainers_checkpoint_of_a_named_adapter_is_whole(tmp_path):
    (model := _adapted(1, mine="lora")).save_pretrained(step := tmp_path / "checkpoint-3")
    torch.save(torch.optim.Adam(model.parameters()).state_dict(), step / "optimizer.pt")
    (step / "trainer_state.json").write_text("{}")
    assert reshard.verify(step).ok
    for name, source in {"export": step, "mean": reshard.average([step, step])}.items():
        reshard.convert(source, tmp_path / name, "hf")
        _assert_as_peft_loads(model, tmp_path / name)
    for name in ("mine", "default"):
        reshard.load(step, target := _adapted(2, **{name: "lora"}))
        _assert_as_peft_loads(target, step / "mine")
    (step / "adapter_config.json").write_text("{}")  # of a default adapter, whose file is lost
    assert not reshard.verify(step).ok


def test_a_head_that_is_tied_to_the_embedding(tmp_path):
    source, target = (_adapted(n, _base(tie_word_embeddings=True), default="tied") for n in (1, 2))
    source.save_pretrained(tmp_path)
    reshard.load(tmp_path, target)
    _assert_as_peft_loads(target, tmp_path, _base(tie_word_embeddings=True))


@pytest.mark.parametrize("method", ["lora", "copies", "embeddings"])
def test_add_adapter_of_transformers_in_both_directions(tmp_path, method):
    def injected(seed):
        model = _base()
        model.add_adapter(copy.deepcopy(METHODS[method]), "mine")
        return _shaken(model, seed)

    _adapted(1, default=method).save_pretrained(tmp_path / "peft")
    injected(2).save_pretrained(tmp_path / "transformers")
    for folder in (tmp_path / "peft", tmp_path / "transformers"):
        for target in (injected(3), _adapted(3, default=method)):
            reshard.load(folder, target)
            _assert_as_peft_loads(target, folder)


@pytest.mark.parametrize("method", ["lora", "copies", "biases"])
@pytest.mark.parametrize("names", [("default", "other"), ("one", "other")])
def test_all_adapters_come_back_from_their_folders(tmp_path, names, method):
    first = "lora" if method == "biases" else method  # peft trains the biases of only one
    source, target = (_adapted(seed, **dict(zip(names, (method, first)))) for seed in (1, 2))
    source.save_pretrained(tmp_path)
    reshard.load(tmp_path, target)
    live.assert_same(target.state_dict(), source.state_dict())


def test_adapter_name_takes_the_sub_folder_of_that_name(tmp_path):
    source, target = (_adapted(seed, default="lora", other="lora") for seed in (1, 2))
    source.save_pretrained(tmp_path)
    before = _values(target, "default")
    reshard.load(tmp_path, target, adapter_name="other")
    live.assert_same(_values(target, "other"), _values(source, "other"))
    live.assert_same(_values(target, "default"), before)


@pytest.mark.parametrize(
    ("folder", "other", "options"),
    [("other", "lora", {}), ("a", "narrow", {}), ("default", "lora", {"adapter_name": "other"})],
    ids=["by folder", "by shape", "by argument"],
)
def test_one_adapter_of_several(tmp_path, folder, other, options):
    (source := _adapted(1, default=other)).save_pretrained(tmp_path / folder)
    target = _adapted(2, default="lora", other=other)
    before = _values(target, "default")
    reshard.load(tmp_path / folder, target, **options)
    live.assert_same(_values(target, "other"), _values(source, "default"))
    live.assert_same(_values(target, "default"), before)


def test_a_method_that_calls_every_adapter_default_in_its_files(tmp_path):
    source, target = (peft.get_peft_model(_base(), peft.ShadowConfig()) for _ in range(2))
    _shaken(source, 1).save_pretrained(tmp_path / "other")
    target.add_adapter("other", peft.ShadowConfig())
    before = _values(target, "default")
    reshard.load(tmp_path / "other", target, strict=False)
    live.assert_same(_values(target, "other"), _values(source, "default"))
    live.assert_same(_values(target, "default"), before)


def _assert_refused(path, target, fragment, **options):
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(reshard.ReshardError, match=fragment):
        reshard.load(path, target, **options)
    live.assert_same(target.state_dict(), before)


@pytest.mark.parametrize("strict", [True, False])
def test_an_adapter_that_could_be_either(tmp_path, strict):
    _adapted(1, default="lora").save_pretrained(tmp_path)
    target = _adapted(2, default="lora", other="lora")
    _assert_refused(tmp_path, target, "(?s)default, other.*adapter_name=", strict=strict)
    _assert_refused(tmp_path, target, "no adapter for", adapter_name="third", strict=strict)
    _assert_refused(tmp_path, _base(), "no PEFT adapter", adapter_name="other", strict=strict)


def test_an_adapter_that_is_built_differently(tmp_path):
    _adapted(1, default="lora").save_pretrained(tmp_path / "lora")
    _adapted(1, default="dora").save_pretrained(tmp_path / "dora")
    _assert_refused(tmp_path / "lora", _adapted(2, default="dora"), "(?s)missing 4 .*magnitude")
    _assert_refused(tmp_path / "dora", _adapted(2, default="lora"), "(?s)4 unexpected.*magnitude")
    _assert_refused(tmp_path / "lora", _adapted(2, default="narrow"), "shape does not fit")


def test_a_prompt_encoder_whose_output_alone_is_saved(tmp_path):
    def tuned(seed):
        config = peft.PromptEncoderConfig(**PROMPT, encoder_hidden_size=8)
        return _shaken(peft.get_peft_model(_base(), config), seed)

    tuned(1).save_pretrained(tmp_path / "old")
    _assert_refused(tmp_path / "old", tuned(2), "from_pretrained", strict=False)
    tuned(3).save_pretrained(tmp_path / "new")
    target = peft.PeftModel.from_pretrained(_base(), tmp_path / "old")  # which has no such layers
    reshard.load(tmp_path / "new", target)
    _assert_as_peft_loads(target, tmp_path / "new")


def test_other_files_still_need_the_base_model(tmp_path):
    source, target = (_adapted(seed, _base(seed), default="copies") for seed in (1, 2))
    whole = source.state_dict()
    _assert_refused({k: v for k, v in whole.items() if "embed" not in k}, target, "missing 1 name")
    both = {"base": {k: v for k, v in whole.items() if "default" not in k}}
    _assert_refused(both | {"lora": _values(source, "default")}, target, "missing")
    reshard.load(whole, target)
    live.assert_same(target.state_dict(), whole)


def test_a_base_models_head_is_no_adapter():
    target = _base()
    target.add_adapter(copy.deepcopy(METHODS["copies"]))
    before = _values(target, "default")
    report = reshard.load(_base(1).state_dict(), target, strict=False)
    assert "lm_head.modules_to_save.default.weight" in report.missing
    assert torch.equal(target.lm_head.original_module.weight, _base(1).lm_head.weight)
    live.assert_same(_values(target, "default"), before)


def test_a_model_around_the_adapted_one_needs_its_own_weights(tmp_path):
    _adapted(1, default="lora").save_pretrained(tmp_path)
    target = nn.ModuleDict({"policy": _adapted(2, default="lora"), "value": nn.Linear(2, 1)})
    assert reshard.load(tmp_path, target, strict=False).missing == ["value.weight", "value.bias"]
    _assert_as_peft_loads(target["policy"], tmp_path)


@pytest.mark.parametrize("name", ["default", "mine"])
def test_a_trainers_folder_with_its_optimizer(tmp_path, name):
    def job(seed):
        model = _adapted(seed, **{name: "copies"})
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return {"model": model, "optimizer": torch.optim.AdamW(trained)}

    source, target = job(1), job(2)
    source["model"](TOKENS).logits.square().sum().backward()
    source["optimizer"].step()
    source["model"].save_pretrained(tmp_path)
    torch.save(source["optimizer"].state_dict(), tmp_path / "optimizer.pt")
    (tmp_path / "trainer_state.json").write_text('{"global_step": 1}')
    reshard.load(tmp_path, target)
    live.assert_same(*({k: v.state_dict() for k, v in one.items()} for one in (target, source)))


def test_modules_with_hooks_beside_and_around_the_adapter(tmp_path):
    _adapted(1, default="lora").save_pretrained(tmp_path)
    target = _adapted(2, default="lora")
    for module in (target.lm_head, target.model.model.layers[0]):
        module.register_load_state_dict_pre_hook(lambda *_: None)
    reshard.load(tmp_path, target)
    _assert_as_peft_loads(target, tmp_path)


def _load_wrapped(folder, method, layout):
    model = _adapted(2, mine=method)
    layers = model.get_base_model().model.layers
    if layout == "ddp":
        model = torch.compile(nn.parallel.DistributedDataParallel(model))
    elif layout == "fsdp1":
        model = FullyShardedDataParallel(model, use_orig_params=True, device_id=torch.device("cpu"))
    else:
        layers[0] = torch.compile(layers[0])
        for module in (layers[1], model):
            fully_shard(module)
    reshard.load(folder, model)
    live.assert_same(reshard.state_dict(model), _adapted(1, mine=method).state_dict())


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("method", ["copies", "prompt"])
def test_under_wrappers(ranks, tmp_path, method, layout):
    _adapted(1, default=method).save_pretrained(tmp_path)
    ranks(2).run(_load_wrapped, tmp_path, method, layout)


def test_a_model_whose_adapter_is_merged_is_neither_saved_nor_filled(tmp_path):
    model = peft.get_peft_model(_base(), peft.LoraConfig(**LAYERS, init_lora_weights=False))
    expected = model(TOKENS).logits
    reshard.save(tmp_path, {"model": model})
    model.merge_adapter()
    for call in (reshard.save, reshard.load):
        with pytest.raises(reshard.UnsupportedError, match="unmerge_adapter"):
            call(tmp_path, {"model": model})
    model.unmerge_adapter()
    reshard.load(tmp_path, {"model": model})
    assert torch.equal(model(TOKENS).logits, expected)
    reshard.save(tmp_path, {"model": model.merge_and_unload()})
    reshard.load(tmp_path, plain := _base(1))
    torch.testing.assert_close(plain(TOKENS).logits, expected)


def _fresh(method, base):
    return peft.get_peft_model(base, copy.deepcopy(METHODS[method])).eval()


def _start(root, model):
    optimizer = torch.optim.AdamW(one for one in model.parameters() if one.requires_grad)
    state = {"model": model, "optimizer": optimizer, "rng": reshard.RNG()}
    assert reshard.Checkpointer(root / "run").resume(state, initial=root / "base") is None


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("method", ["lora", "copies", "embeddings", "ia3", "vera", "tied", "added"])
def test_a_new_run_starts_from_the_published_base(tmp_path, method, tied):
    (base := _base(1, tie_word_embeddings=tied)).save_pretrained(tmp_path / "base")
    model = _base(2, tie_word_embeddings=tied)
    if method == "added":
        model.add_adapter(copy.deepcopy(METHODS["lora"]))
    else:
        model = _fresh(method, model)
    before = {name: one.clone() for name, one in model.state_dict().items() if "lora_" in name}
    _start(tmp_path, model)
    assert torch.equal(model(TOKENS).logits, base(TOKENS).logits)
    assert all(torch.equal(model.state_dict()[name], one) for name, one in before.items())


def _started_sharded(root):
    model = _fresh("copies", _base(2))
    for module in (*model.base_model.model.model.layers, model):
        fully_shard(module)
    _start(root, model)
    return model(TOKENS).logits.detach()


def test_a_sharded_run_starts_from_the_published_base(ranks, tmp_path):
    (base := _base(1)).save_pretrained(tmp_path / "base")
    torch.testing.assert_close(ranks(2).run(_started_sharded, tmp_path)[0], base(TOKENS).logits)


@pytest.mark.parametrize("lacking", ["layers.1.self_attn.q_proj.weight", "norm.weight"])
def test_a_new_run_needs_every_weight_of_the_base(tmp_path, lacking):
    weights = _base(1).state_dict()
    del weights[f"model.{lacking}"]
    torch.save(weights, tmp_path / "base")
    with pytest.raises(reshard.MismatchError, match=lacking):
        _start(tmp_path, _fresh("copies", _base(2)))


@pytest.mark.parametrize("method", ["dora", "tokens"])
def test_an_adapter_that_was_made_of_other_weights_starts_no_run(tmp_path, method):
    _base(1).save_pretrained(tmp_path / "base")
    with pytest.raises(reshard.UnsupportedError, match="before you call get_peft_model"):
        _start(tmp_path, _fresh(method, _base(2)))


def test_an_optional_model_that_is_not_stored_is_no_base(tmp_path):
    reshard.save(tmp_path, {"head": (head := torch.nn.Linear(3, 3))})
    state = {"head": torch.nn.Linear(3, 3), "model": _fresh("dora", _base(2))}
    reshard.load(tmp_path, state, optional="model")
    assert torch.equal(state["head"].weight, head.weight)


def test_weights_beside_an_adapter_load_under_the_names_that_peft_gave_them():
    def built(seed):
        parts = {"llm": _fresh("lora", _base(seed)), "projector": torch.nn.Linear(3, 3)}
        return torch.nn.ModuleDict(parts)

    saved = {k: v for k, v in built(1).state_dict().items() if "projector" in k or "lm_head" in k}
    reshard.load(saved, target := built(2), strict=False)
    assert all(torch.equal(target.state_dict()[name], one) for name, one in saved.items())
