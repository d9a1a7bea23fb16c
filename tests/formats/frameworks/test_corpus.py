"""Every framework's real checkpoint, against the tensors that its live model held."""

import subprocess
import sys

import corpus
import numpy as np
import pytest
import tinylm
import torch
from frameworks import index_of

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


def _hints(case):
    if case.name.startswith("megatron"):
        return {"model": tinylm.build(**case.facts["model"])}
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
