"""`save_async`."""

import multiprocessing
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
import torch
import torch.distributed as dist
from gates import held_up
from torch import nn

import reshard
from reshard.training.saving import background, snapshot


def _read_back(path, layout="plain"):
    reshard.load(path, state := live.build(layout, seed=1))
    return live.values(state)


def _training_goes_on(path, layout):
    state = live.trained(layout)
    expected, log = live.values(state), [1]
    with held_up(background, "write"):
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
    with held_up(snapshot.Snapshot, "finish") as gate:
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
time.sleep(600)  # on a busy machine, the signal may not have come yet
"""


def test_the_interpreter_waits_for_a_save_however_it_exits(tmp_path):
    subprocess.run([sys.executable, "-c", _EXITS, tmp_path], check=True)
    for name in ("first", "last"):
        assert reshard.open(tmp_path / name)["t"].numpy().sum() == 9


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="it starts no thread at exit")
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
def _handled(handler):
    before = signal.signal(signal.SIGALRM, handler)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_a_save_after_ctrl_c_leaves_the_running_ones_snapshot_alone(tmp_path):
    with held_up(background, "write") as gate:
        first = reshard.save_async(tmp_path / "a", {"t": torch.zeros(9)})
        with pytest.raises(KeyboardInterrupt), _handled(signal.default_int_handler):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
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
    with (
        _handled(lambda *_: save(4)),
        mock.patch.object(_Slow, "state_dict", lambda _: signal.raise_signal(signal.SIGALRM)),
        pytest.raises(reshard.ReshardError, match="set a flag"),
    ):
        save(3)


def test_a_callback_may_save_while_the_program_waits_to(tmp_path):
    with held_up(background, "write") as gate:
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
    with held_up(snapshot, "_copy") as gate:
        future = reshard.save_async(tmp_path, state, overlap=True)
        state["model"](torch.randn(4, 3)).square().sum().backward()
        threading.Timer(0.3, gate.set).start()
        state["optimizer"].step()
        assert gate.is_set()
    future.result()
    reshard.load(tmp_path, target := _with_statistics(1))
    live.assert_same(live.values(target), expected)
