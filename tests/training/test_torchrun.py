"""Jobs as users launch them: restarted by the agent, and spread over two nodes."""

import live
import pytest
import torch
from jobs import torchrun

import reshard

_KILLED = """
import os, signal, sys
import resumable, toy

with toy.job() as folder:
    rank, is_first = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

    def after_step(step, loss):
        with open(folder / f"losses-{rank}", "a") as log:
            print(step, loss.hex(), file=log)
        if is_first and rank == "1" and step == int(sys.argv[3]):
            os.kill(os.getpid(), signal.SIGKILL)

    resumable.main(folder / "run", int(sys.argv[2]), after_step)
"""

_TWO_NODES = """
import live, reshard, toy, torch

with toy.job() as folder:
    saved, target = live.trained("hsdp"), live.build("fsdp1_tp", seed=1)
    reshard.save(folder / "now", saved)
    reshard.load(folder / "now", target)
    reshard.save_async(folder / "later", target).result()
    expected = live.values(saved)
    if torch.distributed.get_rank() == 0:
        torch.save(expected, folder / "expected.pt")
"""


def _losses(folder, rank):
    return [line.split() for line in (folder / f"losses-{rank}").read_text().splitlines()]


@pytest.mark.slow
def test_a_killed_worker_resumes_by_itself_and_then_on_more_ranks(tmp_path):
    (script := tmp_path / "job.py").write_text(_KILLED)
    straight, killed = tmp_path / "straight", tmp_path / "killed"
    torchrun(2, script, straight, 16, 0)
    torchrun(2, "--max-restarts=3", script, killed, 16, 13)
    for rank in range(2):
        steps = [int(step) for step, _ in _losses(killed, rank)]
        assert steps.count(1) == 1 and len(steps) > 16
        assert dict(_losses(killed, rank)) == dict(_losses(straight, rank))
    assert "not restored" in torchrun(3, script, killed, 20, 0)
    assert [int(step) for step, _ in _losses(killed, 2)] == [17, 18, 19, 20]
    steps = reshard.open(killed / "run/step-20").optimizer["state"]["0.weight"]["step"]
    assert steps.numpy() == 20


@pytest.mark.slow
def test_two_agents_save_and_load_together(tmp_path):
    (script := tmp_path / "job.py").write_text(_TWO_NODES)
    torchrun(2, script, tmp_path, nodes=2)
    reshard.load(tmp_path / "later", state := live.build(seed=2))
    live.assert_same(live.values(state), torch.load(tmp_path / "expected.pt"))
