"""A run that 0.2.0 saved. The same job, trained here without a break, says what it holds."""

import shutil
from pathlib import Path

import pytest
import torch
from architectures import in_folder
from command import process
from fixtures import make_run

import reshard


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(Path(make_run.__file__).with_name("run-0.2.0"), tmp_path / "run")


def _trained(steps):
    state = make_run.job(1, 0)
    for _ in range(steps):
        make_run.train(state)
    return state


def test_it_resumes_on_one_rank_and_keeps_its_best_step(run):
    state = _trained(0)
    with reshard.Checkpointer(run, keep_last=1, keep_best=("loss", "min", 1)) as checkpoints:
        assert checkpoints.resume(state) == 4
        assert torch.cat(list(state["data"].until(epoch=1))).tolist() == list(range(16, 24))
        make_run.train(state)
        checkpoints.save(5, state, metrics={"loss": 1.5})
    expected = _trained(5)["model"].state_dict()
    torch.testing.assert_close(state["model"].state_dict(), expected, rtol=0, atol=0)
    assert [(one.step, one.metrics["loss"]) for one in reshard.steps(run)] == [(2, 1), (5, 1.5)]


def test_it_is_exported_without_torch(run, tmp_path):
    process("convert", run, tmp_path / "export", "--to", "hf")
    _trained(4)["model"].save_pretrained(tmp_path / "truth")
    found, expected = in_folder(tmp_path / "export"), in_folder(tmp_path / "truth")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
