"""Every verb on every case of the corpus, against the tensors that its live model held."""

import json
import subprocess
import sys

import pytest
import safetensors.torch
import tinylm
import torch
from command import NO_TORCH, command
from corpus import assert_same_bits, cases

import reshard
from reshard.core.torch_bridge import to_numpy

_WEIGHTS_ONLY = torch.__version__ >= "2.5"  # before that, it refuses sets and uint32


def _hints(case):
    """What a user has to say about a case, for its optimizer to come out by name."""
    facts = case.facts
    if facts["self_describing"] and facts["optimizer_keys"] != "ids":
        return {}
    if "split_dims" in facts:
        return {"split_dims": facts["split_dims"]}
    model = tinylm.build(**facts["model"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in (facts.get("frozen") or ()))
    return {"model": (model, tinylm.adamw(model, 2) if facts["optimizer"] == "adamw2" else None)}


def _assert_truth(case, weights, state=None):
    prefix = case.facts.get("name_prefix") or ""
    got = {f"model/{name.removeprefix(prefix)}": value for name, value in weights.items()}
    for name, values in (state or {}).items():
        got |= {f"optim/{name.removeprefix(prefix)}/{key}": v for key, v in values.items()}
    truth = {k: v for k, v in case.truth().items() if state is not None or k.startswith("model/")}
    assert got.keys() == truth.keys()
    for key, expected in truth.items():
        if key.endswith("/step"):  # a number in old releases
            assert float(got[key]) == expected.item()
        else:
            assert_same_bits(to_numpy(got[key]), expected, key)


@pytest.mark.parametrize("case", cases(), ids=str)
def test_converts_and_compares(case, tmp_path):
    hints = _hints(case)
    reshard.convert(case.path, tmp_path / "dcp", **hints)
    reshard.convert(tmp_path / "dcp", tmp_path / "whole.pt")
    saved = torch.load(tmp_path / "whole.pt", weights_only=_WEIGHTS_ONLY)
    _assert_truth(case, saved["model"], saved.get("optimizer", {}).get("state", {}))
    assert reshard.diff(reshard.open(case.path, **hints), tmp_path / "whole.pt").differences == []

    name = (case.facts.get("name_prefix") or "") + "blocks.0.up.weight"
    saved["model"][name][2, 3] += 4
    (found,) = reshard.diff(reshard.open(case.path, **hints), saved).differences
    assert (found.name, found.largest) == (f"model.{name}", pytest.approx(4, abs=0.05))


@pytest.mark.parametrize("case", cases(), ids=str)
def test_inspects_and_verifies(case):
    facts = command("inspect", case.path, "--json").json
    assert facts["problems"] == []
    if case.facts["self_describing"]:
        assert facts["model"]["tensors"] == len(case.weights())
    assert len(command("inspect", case.path).out.splitlines()) <= 60
    report = command("verify", case.path, "--finite", "--json").json
    assert report["checked_bytes"] + report["unchecked_bytes"] > 0


_WITHOUT_TORCH = """
import json
from reshard.cli.main import run
for source, out in json.loads(sys.argv[1]):
    for step in (
        ["convert", source, f"{out}/model.safetensors"],
        ["convert", source, f"{out}/dcp"],
        ["convert", f"{out}/dcp", f"{out}/whole.pt"],
        ["diff", source, f"{out}/whole.pt"],
        ["inspect", f"{out}/whole.pt"],
        ["verify", f"{out}/dcp"],
    ):
        assert run(step) == 0, step
"""


@pytest.mark.slow
def test_needs_no_torch(tmp_path):
    chosen = [case for case in cases() if case.facts["self_describing"]]
    jobs = json.dumps([(str(case.path), str(tmp_path / case.name)) for case in chosen])
    script = [sys.executable, "-c", NO_TORCH + _WITHOUT_TORCH, jobs]
    done = subprocess.run(script, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr
    for case in chosen:
        _assert_truth(case, safetensors.torch.load_file(tmp_path / case.name / "model.safetensors"))
        saved = torch.load(tmp_path / case.name / "whole.pt", weights_only=_WEIGHTS_ONLY)
        _assert_truth(case, saved["model"])
        held = saved.get("optimizer", {"state": {}})["state"].values()
        moments = [to_numpy(v).tobytes() for one in held for k, v in one.items() if k != "step"]
        truth = case.truth().items()
        expected = [v.tobytes() for k, v in truth if k[:6] == "optim/" and k[-5:] != "/step"]
        assert sorted(moments) == sorted(expected), case
