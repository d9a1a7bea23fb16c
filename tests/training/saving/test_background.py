"""`save_async` and `Checkpointer`."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import contextmanager
from unittest import mock

import live
import pytest
import tinylm
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import reshard
from reshard.training.saving import background, snapshot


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


_EXITS = """
import atexit, signal, sys, time, torch, reshard

def save(name):
    slowly = lambda *_: time.sleep(0.2)
    reshard.save_async(f"{sys.argv[1]}/{name}", {"t": torch.ones(9)}, progress=slowly)

atexit.register(save, "last")
save("first")
signal.signal(signal.SIGALRM, lambda *_: sys.exit())
signal.setitimer(signal.ITIMER_REAL, 0.05)
save("never")
"""


def test_the_interpreter_waits_for_a_save_however_it_exits(tmp_path):
    subprocess.run([sys.executable, "-c", _EXITS, tmp_path], check=True)
    for name in ("first", "last"):
        assert reshard.open(tmp_path / name)["t"].numpy().sum() == 9


def test_the_interpreter_waits_for_a_save_to_an_object_store(s3):
    # By name, because the client looks a name up on a thread pool.
    options = s3.options | {
        "endpoint_url": s3.options["endpoint_url"].replace("127.0.0.1", "localhost")
    }
    code = (
        f"import reshard; reshard.save_async({s3.url('c')!r}, dict(n=7), storage_options={options})"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert reshard.open(s3.url("c"), storage_options=s3.options)["n"] == 7


@contextmanager
def _signalled(handler):
    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_a_save_after_ctrl_c_leaves_the_running_ones_snapshot_alone(tmp_path):
    with _held_up(background, "write") as gate:
        first = reshard.save_async(tmp_path / "a", {"t": torch.zeros(9)})
        with pytest.raises(KeyboardInterrupt), _signalled(signal.default_int_handler):
            reshard.save_async(tmp_path / "b", {"t": torch.ones(9)})
        threading.Timer(0.2, gate.set).start()
        reshard.save_async(tmp_path / "b", {"t": torch.ones(9)}).result()
    first.result()
    assert [reshard.open(tmp_path / name)["t"].numpy().sum() for name in "ab"] == [0, 9]


class _Slow:
    def state_dict(self):
        time.sleep(0.2)
        return {"n": 1}

    def load_state_dict(self, state):
        pass


def test_threads_and_signal_handlers_do_not_share_a_snapshot(tmp_path):
    def save(n):
        state = {"t": torch.full((9,), n), "slow": _Slow()}
        reshard.save_async(tmp_path / str(n), state, progress=lambda *_: time.sleep(0.05)).result()

    threads = [threading.Thread(target=save, args=[n]) for n in range(3)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert [reshard.open(tmp_path / name)["t"].numpy().sum() for name in "012"] == [0, 9, 18]
    with _signalled(lambda *_: save(4)), pytest.raises(reshard.ReshardError, match="set a flag"):
        save(3)


def test_a_callback_may_save_while_the_program_waits_to(tmp_path):
    with _held_up(background, "write") as gate:
        first = reshard.save_async(tmp_path / "a", {"n": 1})
        first.add_done_callback(lambda _: reshard.save_async(tmp_path / "b", {"n": 2}))
        threading.Timer(0.2, gate.set).start()
        reshard.save_async(tmp_path / "c", {"n": 3}).result()
    assert [reshard.open(tmp_path / name)["n"] for name in "abc"] == [1, 2, 3]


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
    assert _steps(tmp_path) == [1, 3]


def test_resume_waits_for_another_checkpointers_save(tmp_path):
    with _held_up(background, "write") as gate:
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


class _Data:
    def __init__(self):
        self.loaders = {name: StatefulDataLoader(range(6), shuffle=True) for name in ("a", "b")}

    def state_dict(self):
        return self.loaders["a"].state_dict()

    def load_state_dict(self, state):
        self.loaders["a"].load_state_dict(state)


def test_a_loader_inside_a_stateful_object_does_not_shift_the_random_numbers(tmp_path):
    def rest(batches, data):
        return [(int(n), torch.rand(1).item()) for n in (*batches, next(iter(data.loaders["b"])))]

    saved, resumed = _Data(), _Data()
    next(batches := iter(saved.loaders["a"]))
    reshard.save(tmp_path, {"data": reshard.PerRank(saved), "rng": reshard.RNG()})
    expected = rest(batches, saved)
    reshard.load(tmp_path, {"data": reshard.PerRank(resumed), "rng": reshard.RNG()})
    found = rest(resumed.loaders["a"], resumed)
    assert found[:-1] == expected[:-1] and found[-1][1] == expected[-1][1]
