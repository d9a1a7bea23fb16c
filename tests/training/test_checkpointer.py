"""`Checkpointer`: what it keeps, and what it resumes from."""

import multiprocessing
import os
import sys
import threading
from unittest import mock

import live
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gates import held_up
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import reshard
from reshard.training.saving import background


def _steps(root):
    return sorted(int(path.name.removeprefix("step-")) for path in root.glob("step-*"))


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        ({}, list(range(1, 12))),
        ({"keep_last": 2}, [10, 11]),
        ({"keep_every": 4}, [4, 8, 11]),
        ({"keep_last": 3, "keep_every": 5}, [5, 9, 10, 11]),
    ],
)
def test_pruning(tmp_path, policy, kept):
    with reshard.Checkpointer(tmp_path / "run", **policy) as checkpoints:
        assert checkpoints.resume({"n": None}) is None
        for step in range(1, 12):
            checkpoints.save(step, {"n": step})
    assert _steps(tmp_path / "run") == kept
    assert checkpoints.resume(target := {"n": None}) == target["n"] == 11


def test_pruning_spares_files_that_are_not_its_own(tmp_path):
    with reshard.Checkpointer(tmp_path, keep_last=1) as checkpoints:
        checkpoints.save(2, {"n": 2})
        checkpoints.wait()
        (tmp_path / "step-2/notes.txt").write_text("mine")
        checkpoints.save(10, {"n": 10})
    assert os.listdir(tmp_path / "step-2") == ["notes.txt"] and _steps(tmp_path) == [2, 10]


def test_pruning_a_link_leaves_the_checkpoint_behind_it(tmp_path):
    with reshard.Checkpointer(tmp_path / "old") as checkpoints:
        checkpoints.save(7, {"n": 7})
    before = sorted((tmp_path / "old").rglob("*"))
    (tmp_path / "new").mkdir()
    (tmp_path / "new/step-7").symlink_to(tmp_path / "old/step-7")
    with reshard.Checkpointer(tmp_path / "new", keep_last=1) as checkpoints:
        assert checkpoints.resume({"n": None}) == 7
        checkpoints.save(8, {"n": 8})
    assert _steps(tmp_path / "new") == [8] and sorted((tmp_path / "old").rglob("*")) == before


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_stock_checkpoint_with_metadata_by_rank_is_not_a_killed_save(tmp_path):
    dcp.save({"t": torch.ones(2)}, checkpoint_id=tmp_path / "step-5")
    (tmp_path / "step-5/.metadata").rename(tmp_path / "step-5/__0.metadata")
    with reshard.Checkpointer(tmp_path) as checkpoints:
        state = {"t": torch.zeros(2)}
        assert checkpoints.resume(state) == 5
        checkpoints.save(6, state)
    assert _steps(tmp_path) == [5, 6] and state["t"].tolist() == [1, 1]


def test_a_damaged_step_is_not_kept_in_place_of_a_sound_one(tmp_path):
    with reshard.Checkpointer(tmp_path, keep_last=2) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"n": step})
        checkpoints.wait()
        (tmp_path / "step-2/.metadata").unlink()
        with pytest.warns(UserWarning, match="Step 2 is damaged"):
            checkpoints.resume({"n": None}, fallback=True)
        checkpoints.save(3, {"n": 3})
        checkpoints.wait()
        assert _steps(tmp_path) == [1, 2, 3]
        checkpoints.save(4, {"n": 4})
    assert _steps(tmp_path) == [3, 4]


def test_resume_waits_for_another_checkpointers_save(tmp_path):
    with held_up(background, "write") as gate:
        reshard.Checkpointer(tmp_path).save(1, {"n": 1})
        threading.Timer(0.2, gate.set).start()
        assert reshard.Checkpointer(tmp_path).resume({"n": None}) == 1


@pytest.mark.parametrize("step", [-1, 1.5, "3", None])
def test_a_step_is_a_whole_number(tmp_path, step):
    with pytest.raises(reshard.UnsupportedError, match="whole number"):
        reshard.Checkpointer(tmp_path).save(step, {"n": 1})


def test_a_failure_is_raised_at_the_next_call_or_on_exit_and_prunes_nothing(tmp_path):
    checkpoints = reshard.Checkpointer(tmp_path, keep_last=1)
    checkpoints.save(1, {"n": 1})
    checkpoints.save(2, {"n": threading.Lock()})
    with pytest.raises(reshard.ReshardError, match="cannot be pickled"):
        checkpoints.save(3, {"n": 3})
    with pytest.raises(reshard.ReshardError, match="cannot be pickled"), checkpoints:
        checkpoints.save(4, {"n": threading.Lock()})
    with pytest.raises(reshard.ReshardError, match="cannot be pickled"), checkpoints:
        checkpoints.save(5, {"n": threading.Lock()})
        sys.exit(0)
    assert checkpoints.resume({"n": None}) == 1


def _killed_before_commit(root):
    with mock.patch("os.replace", lambda *_: os._exit(9)):
        checkpoints = reshard.Checkpointer(root, keep_last=1)
        checkpoints.save(5, {"t": torch.ones(3)})
        checkpoints.wait()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_killed_save_costs_nothing_and_is_cleared(tmp_path):
    with reshard.Checkpointer(tmp_path, keep_last=1) as checkpoints:
        checkpoints.save(1, {"t": torch.zeros(3)})
    child = multiprocessing.get_context("fork").Process(
        target=_killed_before_commit, args=[tmp_path]
    )
    child.start()
    child.join()
    assert child.exitcode == 9 and _steps(tmp_path) == [1, 5]
    with checkpoints:
        assert checkpoints.resume({"t": None}) == 1
        checkpoints.save(3, {"t": torch.zeros(3)})
        checkpoints.wait()
        assert _steps(tmp_path) == [3, 5]  # its writer might be alive, and ahead
        checkpoints.save(6, {"t": torch.zeros(3)})
    assert _steps(tmp_path) == [6]


@pytest.mark.parametrize("lost", [".metadata", "model/*"])
def test_resume_raises_on_damage_unless_it_may_fall_back(tmp_path, lost):
    state, target = live.trained(), live.build(seed=1)
    expected = live.values(state)
    with reshard.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state)
        live.train(state, [2])
        checkpoints.save(2, state)
    next((tmp_path / "step-2").glob(lost)).unlink()
    with live.refused(target, "step-2", "missing", kind=reshard.DamageError):
        checkpoints.resume(target)
    with pytest.warns(UserWarning, match="Step 2 is damaged"):
        assert checkpoints.resume(target, fallback=True) == 1
    live.assert_same(live.values(target), expected)
    next((tmp_path / "step-1").glob(lost)).unlink()
    with pytest.warns(UserWarning), pytest.raises(reshard.DamageError):
        checkpoints.resume(target, fallback=True)


def _run(root, stop, seed, workers):
    """Train with dropout, a scheduler, a grad scaler and a shuffling loader until step `stop`."""
    rank = dist.get_rank()
    torch.manual_seed(seed)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
    )
    torch.manual_seed(seed + rank)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    data = torch.randn(10, 4, generator=torch.Generator().manual_seed(rank))
    loader = StatefulDataLoader(
        data,
        2,
        shuffle=True,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
    )
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    state |= {"loader": reshard.PerRank(loader), "rng": reshard.RNG()}
    losses = []
    with reshard.Checkpointer(root, keep_last=1) as checkpoints:
        step = checkpoints.resume(state) or 0
        while step < stop:
            for batch in loader:
                optimizer.zero_grad()
                scaler.scale(loss := model(batch).square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                losses.append(loss.item())
                if (step := step + 1) == stop:
                    checkpoints.save(step, state)
                    break
    return losses, live.values(state), scaler.get_scale(), scheduler.get_last_lr()


@pytest.mark.parametrize(("stops", "workers"), [((3, 7), 0), ((5, 11), 0), ((3, 10), 1)])
def test_a_run_that_is_resumed_twice_is_bit_equal(ranks, tmp_path, stops, workers):
    straight = ranks(2).run(_run, tmp_path / "straight", 17, 0, workers)
    legs = [
        ranks(2).run(_run, tmp_path / "resumed", stop, seed, workers)
        for seed, stop in enumerate([*stops, 17])
    ]
    for rank, (losses, values, *rest) in enumerate(straight):
        assert [loss for leg in legs for loss in leg[rank][0]] == losses
        live.assert_same(legs[-1][rank][1], values)
        assert list(legs[-1][rank][2:]) == rest
