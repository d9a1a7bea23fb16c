"""Every per-rank case of the corpus, against the tensors that its live model held."""

import subprocess
import sys

import pytest
from corpus import Case, cases
from rank_files import assert_opens_as, assert_weights, target

import reshard

CASES = cases("ranks-")


def _groups(case):
    return int(case.facts["optimizer"].removeprefix("adamw"))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_opens_bit_equal(case):
    by_name = case.facts["self_describing"] and case.facts["optimizer_keys"] == "names"
    checkpoint = reshard.open(case.path, model=None if by_name else target(_groups(case)))
    assert_opens_as(checkpoint, case.truth())
    for path, expected in case.facts["extras"].items():
        value = checkpoint
        for key in path.split("/"):
            value = value[key]
        assert value == expected
    stored = checkpoint.optimizer["param_groups"]
    for group, expected in zip(stored, case.facts["param_groups"], strict=True):
        assert sorted(group["params"]) == sorted(expected["params"])
        assert group["weight_decay"] == expected["weight_decay"]


def test_needs_no_torch():
    code = (
        "import sys, reshard\n"
        "for path in sys.argv[1:]: reshard.open(path).model['head.weight'].numpy()\n"
        "assert 'torch' not in sys.modules"
    )
    paths = [case.path for case in CASES if case.facts["self_describing"]]
    subprocess.run([sys.executable, "-c", code, *paths], check=True)


def test_flat_weights_ask_for_the_model():
    checkpoint = reshard.open(Case("ranks-fsdp1-local-flat-torch2.1-w3").path)
    assert checkpoint["step"] == 3
    for part in ("model", "optimizer"):
        with pytest.raises(reshard.MismatchError, match=r"model=.*--model"):
            getattr(checkpoint, part)


def test_weights_beside_a_flat_optimizer_need_no_model():
    case = Case("ranks-fsdp1-dtensor-verl-torch2.13-w2")
    checkpoint = reshard.open(case.path)
    assert_weights(checkpoint, case.truth())
    with pytest.raises(reshard.MismatchError, match="model="):
        checkpoint.optimizer  # noqa: B018


@pytest.mark.parametrize("glob", ["", "*.bin"])
def test_ranks_files_named_like_hugging_faces_shards(tmp_path, glob):
    case = Case("ranks-fsdp2-verl-torch2.4-w2")
    for number, file in enumerate(sorted(case.path.glob("model_*.pt")), 1):
        (tmp_path / f"pytorch_model-{number:05}-of-00002.bin").write_bytes(file.read_bytes())
    assert_weights(reshard.open(tmp_path / glob), case.truth())
