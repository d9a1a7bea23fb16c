"""Every framework's real checkpoint, against the tensors that its live model held."""

import subprocess
import sys

import corpus
import layouts
import numpy as np
import pytest
import tinylm
import torch
from frameworks import index_of
from torch.distributed.fsdp import fully_shard

import reshard

PRODUCERS = {
    "accelerate": "accelerate",
    "bytecheckpoint": "ByteCheckpoint 0.0.2",
    "composer": "Composer 0.32.1",
    "deepspeed": "DeepSpeed 0.",
    "fairscale": "Llama-style",
    "lightning": "Lightning",
    "megatron": "Megatron Core",
    "torchsnapshot": "TorchSnapshot",
    "torchtnt": "TorchTNT",
}
CASES = corpus.cases(*PRODUCERS)
every_case = pytest.mark.parametrize("case", CASES, ids=str)


def _target(facts, shard=False):
    model = tinylm.build(seed=1, **facts["model"])
    for name in facts["frozen"]:
        model.get_parameter(name).requires_grad_(False)
    for module in [*model.blocks, model] if shard else ():
        fully_shard(module)
    return model, tinylm.adamw(model)


def _hints(case):
    if case.name.startswith("megatron"):
        return {"model": _target(case.facts)[0]}
    return {"split_dims": case.facts["split_dims"]} if "split_dims" in case.facts else {}


@every_case
def test_opened_tensors_are_the_truth(case):
    facts, hints = case.facts, _hints(case)
    prefix = facts["name_prefix"]
    checkpoint = reshard.open(case.path, **hints)
    assert set(checkpoint.model) == {prefix + name for name in case.weights()}
    for name, expected in case.weights().items():
        corpus.assert_same_bits(checkpoint.model[prefix + name].numpy(), expected, name)
    if facts["optimizer"] is None:
        assert checkpoint.optimizer is None
        return
    state, groups = checkpoint.optimizer["state"], checkpoint.optimizer["param_groups"]
    keys = {name: prefix + name for name in case.weights()}
    for saved, expected in zip(groups, facts["param_groups"], strict=True):
        assert (saved["lr"], saved["weight_decay"]) == (expected["lr"], expected["weight_decay"])
        if facts["optimizer_keys"] == "ids":
            keys.update(zip(expected["params"], saved["params"], strict=True))
        elif case.name.startswith("megatron"):
            assert "params" not in saved
        else:
            assert set(saved["params"]) == {prefix + name for name in expected["params"]}
    moments = {k: value for k, value in case.truth().items() if k.startswith("optim/")}
    assert sum(map(len, state.values())) == len(moments)
    for key, expected in moments.items():
        _, name, kind = key.split("/")
        corpus.assert_same_bits(state[keys[name]][kind].numpy(), expected, key)


@every_case
def test_the_producer_and_the_world_size_are_named(case):
    index = index_of(case.path)
    assert PRODUCERS[case.name.partition("-")[0]] in index.producer
    # A .ckpt does not record how many ranks there were.
    assert index.world_size == case.facts["world_size"] or case.path.suffix == ".ckpt"
    assert index.problems == ()


@every_case
def test_other_values_are_entries(case):
    checkpoint = reshard.open(case.path)
    for path, expected in case.facts["extras"].items():
        value = checkpoint
        for key in path.split("."):
            value = value[key]
        assert value == expected, path


def _load(name, shard):
    case = corpus.Case(name)
    model, optimizer = _target(case.facts, shard)
    state = {"model": model} | ({"optimizer": optimizer} if case.facts["optimizer"] else {})
    options = {"hyperparameters": "keep"} if name.startswith("megatron") else {}
    if "split_dims" in case.facts:
        options["split_dims"] = case.facts["split_dims"]
    for group in optimizer.param_groups if not options else ():
        group.update(lr=9.0, weight_decay=9.0)
    reshard.load(case.path, state, **options)
    held, truth = layouts.gather(model, optimizer), case.truth()
    assert held.keys() == truth.keys()
    for key, expected in truth.items():
        corpus.assert_same_bits(held[key].numpy(), expected.astype(np.float32), f"{name}: {key}")
    for group, saved in zip(optimizer.param_groups, case.facts.get("param_groups") or ()):
        assert (group["lr"], group["weight_decay"]) == (saved["lr"], saved["weight_decay"])


@every_case
def test_load_into_a_plain_model(case):
    _load(case.name, shard=False)


def test_load_into_fsdp2_on_three_ranks(ranks):
    for case in CASES:
        ranks(3).run(_load, case.name, shard=True)


@every_case
def test_convert_then_diff(case, tmp_path):
    source = reshard.open(case.path, **_hints(case))
    reshard.convert(source, tmp_path / "out.pt")
    written = torch.load(tmp_path / "out.pt", weights_only=True)["model"]
    for name, expected in case.weights().items():
        got = written[case.facts["name_prefix"] + name]
        corpus.assert_same_bits(got.float().numpy(), expected.astype(np.float32), name)
    assert not reshard.diff(source, reshard.open(case.path, **_hints(case)))


def test_no_torch_and_no_framework_is_imported():
    script = (
        "import sys, reshard\n"
        "for path in sys.argv[1:]: reshard.open(path)\n"
        "print(*sorted({'torch', 'lightning', 'accelerate', 'transformers'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, *(case.path for case in CASES)]
    assert subprocess.check_output(command, text=True).strip() == ""
