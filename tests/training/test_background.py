"""`save_async` and `Checkpointer`."""

import multiprocessing
import os
import subprocess
import sys
import threading
import tracemalloc
from contextlib import contextmanager
from unittest import mock

import live
import pytest
import tinylm
import torch
import torch.distributed as dist
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import reshard
from reshard.training import background, snapshot


def _read_back(path, layout="plain"):
    reshard.load(path, state := live.build(layout, seed=1))
    return live.values(state)


@contextmanager
def _held_up(owner, name):
    """Keep background threads waiting in front of a function until the block ends."""
    gate, original = threading.Event(), getattr(owner, name)

    def waiting(*args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            gate.wait()
        return original(*args, **kwargs)

    with mock.patch.object(owner, name, waiting):
        try:
            yield gate
        finally:
            gate.set()


def _training_goes_on(path, layout):
    state = live.trained(layout)
    expected, log = live.values(state), [1]
    with _held_up(background, "write"):
        future = reshard.save_async(path, state | {"log": log})
        log.append(2)
        live.train(state, range(2, 4))
        assert not future.done()
    for _ in range(20):
        dist.barrier()
    assert future.result() is None
    live.assert_same(_read_back(path, layout), expected)
    assert reshard.open(path)["log"] == [1]


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_the_values_at_the_call_are_saved_while_training_goes_on(ranks, tmp_path, layout):
    ranks(2).run(_training_goes_on, tmp_path, layout)


def test_saves_commit_in_the_order_of_their_calls(tmp_path):
    for number in range(5):
        reshard.save_async(tmp_path, {"n": number, "big": torch.zeros(1 << (22 - 4 * number))})
    reshard.save(tmp_path, {"n": 5})
    reshard.save_async(tmp_path, {"n": 6})
    reshard.load(tmp_path, target := {"n": None})
    assert target == {"n": 6}


def test_the_snapshots_memory_is_used_again(tmp_path):
    state = {"big": torch.zeros(4 << 20)}
    reshard.save_async(tmp_path, state).result()
    tracemalloc.start()
    for _ in range(3):
        reshard.save_async(tmp_path, state).result()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 << 20


def _save_in_child(path):
    reshard.save_async(path / "async", {"t": torch.ones(3)}).result()
    reshard.save(path / "sync", {"t": torch.ones(3)})


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_save_while_its_parent_is_saving(tmp_path):
    reshard.save_async(tmp_path / "first", live.trained()).result()
    with _held_up(snapshot.Snapshot, "finish") as gate:
        future = reshard.save_async(tmp_path / "parent", live.trained())
        child = multiprocessing.get_context("fork").Process(
            target=lambda: (gate.set(), _save_in_child(tmp_path))
        )
        child.start()
        child.join(120)
    future.result()
    assert child.exitcode == 0
    assert reshard.open(tmp_path / "async")["t"].numpy().tolist() == [1, 1, 1]


def test_the_interpreter_waits_for_a_save(tmp_path):
    code = "import sys, torch, reshard; reshard.save_async(sys.argv[1], {'t': torch.ones(1 << 24)})"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert reshard.open(tmp_path)["t"].numpy().sum() == 1 << 24


def _with_statistics(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def test_an_overlapped_snapshot_has_the_buffers_of_the_call_and_holds_the_step_back(tmp_path):
    state = _with_statistics(0)
    state["model"](torch.randn(4, 3)).square().sum().backward()
    state["optimizer"].step()
    expected = live.values(state)
    with _held_up(snapshot, "_copy") as gate:
        future = reshard.save_async(tmp_path, state, overlap=True)
        state["model"](torch.randn(4, 3)).square().sum().backward()
        threading.Timer(0.3, gate.set).start()
        state["optimizer"].step()
        assert gate.is_set()
    future.result()
    reshard.load(tmp_path, target := _with_statistics(1))
    live.assert_same(live.values(target), expected)


def _overlapped(path, layout):
    state = live.trained(layout)
    expected = live.values(state)
    with _held_up(snapshot, "_copy") as gate:
        future = reshard.save_async(path, state, overlap=True)
        tinylm.loss(state["model"], 2).backward()
        threading.Timer(0.2, gate.set).start()
        state["optimizer"].step()
    future.result()
    live.assert_same(_read_back(path, layout), expected)


@pytest.mark.parametrize("layout", ["zero", "fsdp1", "fsdp1_flat", "fsdp2"])
def test_an_overlapped_snapshot_in_other_layouts(ranks, tmp_path, layout):
    ranks(2).run(_overlapped, tmp_path, layout)


def test_an_overlapped_snapshot_refuses_weights_that_changed_under_it(tmp_path):
    state = live.trained()
    with _held_up(snapshot, "_copy"), torch.no_grad():
        future = reshard.save_async(tmp_path, state, overlap=True)
        state["model"].logit_scale.clamp_(max=0.5)
    with pytest.raises(reshard.ReshardError, match=r"(?s)logit_scale.*overlap"):
        future.result()
    assert not list(tmp_path.iterdir())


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


def test_pruning_spares_the_save_just_made_and_files_that_are_not_its_own(tmp_path):
    with reshard.Checkpointer(tmp_path, keep_last=1) as checkpoints:
        checkpoints.save(9, {"n": 9})
        checkpoints.save(2, {"n": 2})
        checkpoints.wait()
        assert _steps(tmp_path) == [2, 9]
        (tmp_path / "step-2/notes.txt").write_text("mine")
        checkpoints.save(10, {"n": 10})
    assert os.listdir(tmp_path / "step-2") == ["notes.txt"] and _steps(tmp_path) == [2, 10]


def test_a_failure_is_raised_at_the_next_call_or_on_exit_and_prunes_nothing(tmp_path):
    checkpoints = reshard.Checkpointer(tmp_path, keep_last=1)
    checkpoints.save(1, {"n": 1})
    checkpoints.save(2, {"n": threading.Lock()})
    with pytest.raises(reshard.ReshardError, match="cannot be pickled"):
        checkpoints.save(3, {"n": 3})
    with pytest.raises(reshard.ReshardError, match="cannot be pickled"), checkpoints:
        checkpoints.save(4, {"n": threading.Lock()})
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
    assert _steps(tmp_path) == [3]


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
