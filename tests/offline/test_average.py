import architectures
import peft
import pytest
import safetensors.torch
import torch
import transformers
from architectures import assert_same
from command import command, process
from torch import nn

import reshard


def _net(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5))
    net[2].weight = net[0].weight
    for _ in range(seed):
        net(torch.randn(4, 5))
    return net.to(dtype)


def _mean(models, shares=None):
    states = [model.state_dict() for model in models]
    shares = shares or [1] * len(states)

    def of(name, last):
        total = sum(state[name].double() * share for state, share in zip(states, shares))
        return (total / sum(shares)).to(last.dtype) if last.is_floating_point() else last

    return {name: of(name, last) for name, last in states[-1].items()}


@pytest.mark.parametrize("shares", [None, [1, 0.25, 3]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sources_of_any_format_and_wrapping(tmp_path, dtype, shares):
    nets = [_net(seed, dtype) for seed in (1, 2, 3)]
    reshard.save(tmp_path / "a", {"model": nets[0], "step": 1})
    torch.save({f"module.{k}": v for k, v in nets[1].state_dict().items()}, tmp_path / "b.pt")
    safetensors.torch.save_model(nets[2], tmp_path / "c.safetensors")
    mean = reshard.average(sorted(tmp_path.iterdir()), shares)
    reshard.load(mean, live := _net(0, dtype))
    assert_same(live.state_dict(), _mean(nets, shares))


def test_the_last_steps_of_a_run_are_exported_without_torch(tmp_path):
    models = [architectures.build(seed=seed, tie_word_embeddings=True) for seed in range(3)]
    with reshard.Checkpointer(run := tmp_path / "run") as checkpoints:
        for step, model in zip((5, 20, 100), models):
            checkpoints.save(step, {"model": model})
    (run / "step-200").mkdir()
    weights = "--weight", 1, "--weight", 3
    process("average", run, out := tmp_path / "out", "--last", 2, *weights, "--to", "hf")
    found = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert_same(found.state_dict(), _mean(models[1:], [1, 3]))
    assert "3 steps" in command("average", run, tmp_path / "x.pt", "--last", 4, status=2).err
    assert "one by one" in command("average", out, tmp_path / "x.pt", "--last", 2, status=2).err


def _series(run, name, numbers=(5, 20, 100)):
    nets = [_net(seed) for seed in range(len(numbers))]
    for number, net in zip(numbers, nets):
        (file := run / name.format(number)).parent.mkdir(parents=True, exist_ok=True)
        torch.save(net.state_dict(), file)
    return nets


@pytest.mark.parametrize(
    "name",
    ["checkpoint-{}/pytorch_model.bin", "step-{}/model.pt", "epoch=1-step={}.ckpt", "ckpt_{}.pt"],
)
def test_the_steps_of_another_programs_folder(tmp_path, name):
    nets = _series(run := tmp_path / "run", name)
    torch.save(_net(9).state_dict(), run / "last.ckpt")
    reshard.load(reshard.average(run, last=2), live := _net(0))
    assert_same(live.state_dict(), _mean(nets[1:]))
    reshard.load(run, live, step=20)
    assert_same(live.state_dict(), nets[1].state_dict())
    command("diff", run, run / name.format(5), "--step", 5)
    assert "step 20" in command("verify", run, "--step", 20).out
    assert "no checkpoint is named for step 7" in command("inspect", run, "--step", 7, status=2).err
    with pytest.raises(reshard.UnsupportedError, match="For the newest step, leave it out"):
        reshard.open(run, step="latest")


def test_another_programs_unfinished_or_ambiguous_step_is_not_passed_over(tmp_path):
    _series(tmp_path, "checkpoint-{}/pytorch_model.bin")
    (tmp_path / "checkpoint-200").mkdir()
    with pytest.raises(reshard.StorageError, match="checkpoint-200: the folder is empty"):
        reshard.average(tmp_path, last=2)
    _series(tmp_path, "checkpoint-{}-merged/pytorch_model.bin", [100])
    with pytest.raises(reshard.MismatchError, match="not one series"):
        reshard.average(tmp_path, last=2)
    with pytest.raises(reshard.StorageError, match="several checkpoints are named for step 100"):
        reshard.open(tmp_path, step=100)


def test_sources_in_different_spellings(tmp_path):
    models = [architectures.build(seed=seed) for seed in range(2)]
    reshard.save(tmp_path / "a", models[0])
    models[1].save_pretrained(tmp_path / "b")
    reshard.load(reshard.average([tmp_path / "a", tmp_path / "b"]), live := architectures.build())
    assert_same(live.state_dict(), _mean(models))


@pytest.mark.parametrize("order", [("hf", "save"), ("save", "hf"), ("a.pt", "hf")], ids="-".join)
def test_a_tie_that_one_source_leaves_unsaid(tmp_path, order):
    models = [architectures.build("BertForMaskedLM", seed=seed) for seed in (1, 2)]
    models[0].save_pretrained(tmp_path / "hf")
    reshard.save(tmp_path / "save", models[1])
    torch.save(models[1].state_dict(), tmp_path / "a.pt")
    reshard.convert(reshard.average([tmp_path / one for one in order]), tmp_path / "out", "hf")
    assert_same(type(models[0]).from_pretrained(tmp_path / "out").state_dict(), _mean(models))


def test_no_source_is_overwritten(tmp_path):
    for seed, name in enumerate(["a.pt", "b.pt"]):
        torch.save(_net(seed).state_dict(), tmp_path / name)
    paths = tmp_path / "a.pt", tmp_path / "b.pt"
    for path in paths:
        assert "never changed" in command("average", *paths, path, "--force", status=2).err


_ONE = {"a.weight": torch.ones(2, 2)}
_CODES = {"a.weight": torch.ones(2, 2, dtype=torch.int8), "a.weight_scale": torch.ones(())}


@pytest.mark.parametrize(
    ("sources", "shares", "message"),
    [
        ([_ONE, _ONE | {"a.bias": torch.ones(2)}], None, "differ in a.bias"),
        ([_ONE, {"a.weight": torch.ones(1, 2)}], None, "differ in a.weight"),
        ([_CODES, _CODES], None, "quantised"),
        ([_ONE, _ONE], [1], "2 numbers"),
        ([_ONE, _ONE], [1, -1], "sum is not 0"),
        ([], None, "a list"),
        ("run", None, "last="),
    ],
)
def test_what_has_no_mean_is_refused(sources, shares, message):
    with pytest.raises(reshard.ReshardError, match=message):
        reshard.average(sources, shares)


def test_an_earlier_source_has_the_config_that_the_last_lacks(tmp_path):
    models = [architectures.build(seed=seed) for seed in (1, 2)]
    reshard.save(tmp_path / "a", {"model": models[0]})
    torch.save(models[1].state_dict(), tmp_path / "b.pt")
    reshard.convert(reshard.average([tmp_path / "a", tmp_path / "b.pt"]), tmp_path / "out", "hf")
    models[0].load_state_dict(_mean(models))
    models[0].save_pretrained(tmp_path / "hf")
    assert_same(*(architectures.in_folder(tmp_path / one) for one in ("out", "hf")))


def test_a_step_is_that_of_the_run_beside_a_model_with_checkpoints(tmp_path):
    _series(out := tmp_path / "out", "checkpoint-{}/pytorch_model.bin")
    torch.save((net := _net(9)).state_dict(), out / "pytorch_model.bin")
    with reshard.Checkpointer(tmp_path / "run") as run:
        run.save(5, {"model": net})
        run.save(6, {"model": _net(8)})
    command("diff", out, tmp_path / "run", "--step", 5)


def _adapter(folder, seed, **settings):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **settings)
    base = architectures.build("LlamaForCausalLM")
    torch.manual_seed(seed)
    (model := peft.get_peft_model(base, config)).save_pretrained(folder)
    return model


@pytest.mark.parametrize("file", ["", "adapter_model.safetensors"])
@pytest.mark.parametrize(
    "setting", [{"lora_alpha": 16}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 2}}]
)
def test_adapters_on_different_scales_are_refused(tmp_path, setting, file):
    _adapter(tmp_path / "a", 1)
    _adapter(tmp_path / "b", 2, **setting)
    with pytest.raises(reshard.MismatchError, match=f"differ in {next(iter(setting))}"):
        reshard.average([tmp_path / "a" / file, tmp_path / "b" / file])


def test_adapters_on_one_scale_are_averaged_and_others_once_merged(tmp_path):
    settings = {"a": {}, "b": {"lora_dropout": 0.1}, "c": {"lora_alpha": 16}}
    a, b, c = (_adapter(tmp_path / n, seed, **settings[n]) for seed, n in enumerate(settings))
    reshard.convert(reshard.average([tmp_path / "a", tmp_path / "b"]), tmp_path / "mean", "hf")
    base = architectures.build("LlamaForCausalLM")
    base.save_pretrained(tmp_path / "base")
    assert_same(peft.PeftModel.from_pretrained(base, tmp_path / "mean").state_dict(), _mean([a, b]))
    merged = [reshard.open(tmp_path / "base", adapter=tmp_path / one) for one in "ac"]
    reshard.load(reshard.average(merged), live := architectures.build("LlamaForCausalLM", seed=5))
    expected = _mean([a.merge_and_unload(), c.merge_and_unload()])
    torch.testing.assert_close(live.state_dict(), expected)
