"""Stock DCP reads what reshard writes. This file also runs on torch 2.4, in `make compat`."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import reshard

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def test_it_reads_the_fixture_that_two_ranks_saved():
    target = {"model": {"1.weight": torch.zeros(2, 2)}, "columns": torch.zeros(3, 5)}
    dcp.load(target, checkpoint_id=Path(__file__).parents[2] / "fixtures/format-1")
    assert torch.equal(target["model"]["1.weight"], torch.eye(2) - 1)
    assert torch.equal(target["columns"], torch.arange(15.0).view(3, 5))


def test_it_reads_a_new_checkpoint_with_and_without_a_target(tmp_path):
    weights = {"w": torch.randn(5, 3), "half": torch.randn(4).bfloat16(), "n": torch.tensor(3)}
    reshard.convert({"model": weights, "step": 7, "betas": (0.5, 0.25)}, tmp_path / "ckpt")

    target = {"model": {k: torch.zeros_like(v) for k, v in weights.items()}, "step": 0, "betas": ()}
    dcp.load(target, checkpoint_id=tmp_path / "ckpt")
    dcp_to_torch_save(tmp_path / "ckpt", tmp_path / "whole.pt")
    for found in (target, torch.load(tmp_path / "whole.pt", weights_only=True)):
        assert (found["step"], found["betas"]) == (7, (0.5, 0.25))
        torch.testing.assert_close(found["model"], weights, rtol=0, atol=0)
