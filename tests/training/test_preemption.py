"""Who gets a run's signal, and in which call the run saves for it."""

import multiprocessing
import os
import signal
import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import reshard

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def _training(root, stop, is_step_an_update):
    """Three batches make an update. The last rank gets a signal in batch `stop`."""
    is_last = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
    torch.manual_seed(0)
    table, model = torch.randn(12, 2), torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    data = reshard.DataPosition(DataLoader(table, sampler=DistributedSampler(table, 1, 0)))
    state = {"model": model, "optimizer": optimizer, "data": data}
    with reshard.Checkpointer(root, on_signals=[signal.SIGUSR1]) as run:
        taken = (run.resume(state) or 0) * (3 if is_step_an_update else 1)
        for batch in data.until(1):
            if taken % 3 == 0:
                optimizer.zero_grad()
            taken += 1
            if taken == stop and is_last:
                os.kill(os.getpid(), signal.SIGUSR1)
            model(batch).square().sum().backward()
            if taken % 3 == 0:
                optimizer.step()
            run.maybe_save(taken // 3 if is_step_an_update else taken, state)
            if run.preempted:
                break
    return taken, model.weight.tolist()


@pytest.mark.parametrize("is_step_an_update", [False, True])
@pytest.mark.parametrize(("stop", "saved"), [(1, 3), (5, 6)])
def test_a_signal_waits_for_the_update(ranks, tmp_path, stop, saved, is_step_an_update):
    truth = _training(tmp_path / "straight", None, is_step_an_update)
    assert _training(tmp_path / "one", stop, is_step_an_update)[0] == saved
    stopped = ranks(2).run(_training, tmp_path / "two", stop, is_step_an_update)
    assert [taken for taken, _ in stopped] == [saved] * 2
    for name in ("one", "two"):
        assert _training(tmp_path / name, None, is_step_an_update) == truth


def _saved_under_fsdp(root, kind, syncs, stop):
    """The call that saves. Four batches make an update, and after two the model only evaluates."""
    model = torch.nn.Linear(4, 4)
    if kind == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    else:
        options = {"device_id": torch.device("cpu"), "use_orig_params": kind == "fsdp1"}
        model = FullyShardedDataParallel(model, **options)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    with reshard.Checkpointer(root, on_signals=[signal.SIGUSR1]) as run:
        run.resume(state)
        for taken in range(1, 13):
            if taken == stop:
                os.kill(os.getpid(), signal.SIGUSR1)
            if taken in (1, 5):
                state["optimizer"].zero_grad()
            is_synced = syncs or taken % 4 == 0
            if kind == "fsdp2":
                model.set_requires_gradient_sync(is_synced)
            with torch.set_grad_enabled(taken <= 8):
                with nullcontext() if is_synced or kind == "fsdp2" else model.no_sync():
                    if (loss := model(torch.ones(4)).sum()).requires_grad:
                        loss.backward()
                if taken in (4, 8):
                    state["optimizer"].step()
                if run.maybe_save(taken, state):
                    return taken


@pytest.mark.parametrize("syncs", [False, True])
@pytest.mark.parametrize("kind", ["fsdp1", "fsdp1_flat", "fsdp2"])
def test_a_signal_waits_for_gradients_that_fsdp_holds(ranks, tmp_path, kind, syncs):
    for stop, saved in (1, 4), (5, 8), (8, 9):
        found = ranks(2).run(_saved_under_fsdp, tmp_path / str(stop), kind, syncs, stop)
        assert found == [saved] * 2


def test_a_signal_does_not_wait_for_gradients_that_have_been_used(tmp_path):
    model = torch.nn.Linear(2, 1)
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    with reshard.Checkpointer(tmp_path, on_signals=[signal.SIGUSR1]) as run:
        run.resume(state)
        model(torch.ones(2)).backward()
        state["optimizer"].step()
        assert run.maybe_save(1, state) is None
        os.kill(os.getpid(), signal.SIGUSR1)
        assert run.maybe_save(2, state) and run.preempted


def test_each_of_two_runs_gets_the_signal(tmp_path):
    runs = [reshard.Checkpointer(tmp_path / name, on_signals=[signal.SIGUSR1]) for name in "ab"]
    os.kill(os.getpid(), signal.SIGUSR1)
    for run in runs:
        with run:
            assert run.maybe_save(1, {"step": 1}) and run.preempted
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def _sleep(is_up):
    is_up.set()
    time.sleep(60)


def test_a_child_that_is_no_loaders_worker_can_be_terminated(tmp_path):
    fork = multiprocessing.get_context("fork")
    with reshard.Checkpointer(tmp_path, on_signals=[signal.SIGTERM]):
        (child := fork.Process(target=_sleep, args=(is_up := fork.Event(),))).start()
        is_up.wait()
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_outlive_the_signal(tmp_path, method):
    """A forked one needs no DataPosition. A spawned one is still starting."""
    sampler, others = DistributedSampler(range(9), 1, 0), set(multiprocessing.active_children())
    loader = DataLoader(range(9), sampler=sampler, num_workers=1, multiprocessing_context=method)
    if method == "spawn":
        reshard.DataPosition(loader)
    with reshard.Checkpointer(tmp_path, on_signals=[signal.SIGTERM]):
        batches = iter(loader)
        seen = [next(batches)] if method == "fork" else []
        (worker,) = set(multiprocessing.active_children()) - others
        worker.terminate()
        assert sorted([*seen, *batches]) == list(range(9))
