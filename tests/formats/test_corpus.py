"""The corpus's torch.save, DCP and Hugging Face cases, through `reshard.open`."""

import subprocess
import sys

import corpus
import numpy as np
import pytest

import reshard

CASES = corpus.cases("save-", "dcp-", "hfhub-")


def _array(value, dtype):
    """Old releases count steps in a Python integer."""
    return value.numpy() if isinstance(value, reshard.LazyTensor) else np.array(value, dtype)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_opens_bit_equal(case):
    checkpoint, facts = reshard.open(case.path), case.facts
    assert checkpoint._source.index.problems == ()
    assert checkpoint.model.keys() == case.weights().keys()
    for name, expected in case.weights().items():
        corpus.assert_same_bits(checkpoint.model[name].numpy(), expected, name)
    if facts["optimizer"] is None:
        assert checkpoint.optimizer is None
        return
    state, groups = checkpoint.optimizer["state"], checkpoint.optimizer["param_groups"]
    names = {}
    for saved, expected in zip(groups, facts["param_groups"], strict=True):
        assert (saved["lr"], saved["weight_decay"]) == (expected["lr"], expected["weight_decay"])
        if facts["optimizer_keys"] == "ids":
            names.update(zip(saved["params"], expected["params"], strict=True))
        else:
            assert set(saved["params"]) == set(expected["params"])
    found = {
        f"optim/{names.get(key, key)}/{kind}": value
        for key, values in state.items()
        for kind, value in values.items()
    }
    truth = {key: value for key, value in case.truth().items() if key.startswith("optim/")}
    assert found.keys() == truth.keys()
    for key, expected in truth.items():
        corpus.assert_same_bits(_array(found[key], expected.dtype), expected, key)


def test_reading_needs_no_torch():
    script = (
        "import sys, reshard\n"
        "for path in sys.argv[1:]: reshard.open(path).model['head.weight'].numpy()\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, *(case.path for case in CASES)], check=True)
