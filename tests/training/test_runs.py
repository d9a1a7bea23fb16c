"""When a run saves, which steps are best, how it starts, and how others read it."""

import dataclasses
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import stored
import torch
import torch.distributed as dist
from command import command, process
from jobs import EXAMPLES, reserved_port, torchrun
from torch import nn

import reshard


def _state(value=0.0):
    model = nn.Linear(2, 2)
    nn.init.constant_(model.weight, value)
    return {"model": model, "step": value}


def _numbers(root, **options):
    return [one.step for one in reshard.steps(root, **options)]


def _run(root, losses, **options):
    with reshard.Checkpointer(root, **options) as run:
        run.resume(_state())
        for step, loss in losses.items():
            run.save(step, _state(step), metrics={"loss": loss})


def test_the_best_and_the_newest_outlive_restarts(tmp_path):
    best = {"keep_best": ("loss", "min", 2)}
    _run(tmp_path, {1: 3.0, 2: torch.tensor(1.0, requires_grad=True), 3: float("nan")}, **best)
    assert _numbers(tmp_path) == [1, 2, 3]
    _run(tmp_path, {4: 2.0, 5: None, 6: 2.0}, **best)
    assert _numbers(tmp_path) == [2, 4, 6]
    _run(tmp_path, {7: 9.0, 8: 9.0}, keep_last=1)
    assert _numbers(tmp_path) == [2, 4, 8]
    with reshard.Checkpointer(tmp_path) as run:
        assert run.resume(state := _state(), step="best") == state["step"] == 2
        run.save(3, _state(3), metrics={"loss": 5})
    assert _numbers(tmp_path) == [2, 3]


def test_turning_the_best_off_removes_only_what_another_argument_asks_for(tmp_path):
    _run(tmp_path, {1: 1.0, 2: 2.0}, keep_best=("loss", "min", 1))
    _run(tmp_path, {3: 3.0}, keep_best=("loss", "min", 0))
    assert _numbers(tmp_path) == [1, 2, 3]
    _run(tmp_path, {4: 4.0}, keep_last=2)
    assert _numbers(tmp_path) == [3, 4]


def test_a_step_from_another_writer_does_not_lose_the_best(tmp_path):
    _run(tmp_path, {1: 1.0, 2: 2.0}, keep_best=("loss", "min", 1))
    reshard.convert(tmp_path / "step-2", tmp_path / "step-3")
    _run(tmp_path, {4: 4.0}, keep_last=1)
    assert reshard.open(tmp_path, step="best")["step"] == 1


def test_the_best_is_never_on_an_abandoned_branch(tmp_path):
    _run(tmp_path, {1: 3.0, 2: 1.0}, keep_best=("loss", "min", 2))
    with reshard.Checkpointer(tmp_path) as run:
        run.resume(_state(), step=1)
        run.save(9, _state(9), metrics={"loss": 2})
    assert reshard.open(tmp_path, step="best")["step"] == 9
    assert reshard.open(tmp_path / "rolled-back/step-2")["step"] == 2


def test_a_damaged_step_takes_no_place_among_the_best(tmp_path):
    best = {"keep_best": ("loss", "max", 1), "keep_last": 2}
    _run(tmp_path, {1: 1.0, 2: 2.0}, **best)
    next((tmp_path / "step-2/model").iterdir()).unlink()
    with reshard.Checkpointer(tmp_path, **best) as run:
        for step in (3, 4):
            run.save(step, _state(), metrics={"loss": 0})
    assert _numbers(tmp_path) == [1, 2, 3, 4]


def test_a_step_that_is_saved_again_stays_the_best(tmp_path):
    with reshard.Checkpointer(tmp_path, keep_best=("loss", "min", 1)) as run:
        run.save(1, _state(), metrics={"loss": 2})
        run.save(2, _state(), metrics={"loss": 1, "lr": 1})
        run.save(2, _state(), metrics={"lr": 2})
    _run(tmp_path, {2: None, 3: 3.0}, keep_last=1)
    assert [one.metrics for one in reshard.steps(tmp_path)] == [{"loss": 1, "lr": 2}, {"loss": 3}]


def test_on_commit_sees_a_step_before_the_prune(tmp_path):
    seen, start = [], time.time()

    def evaluate(saved):
        assert threading.current_thread() is not threading.main_thread()
        seen.append((saved, _numbers(tmp_path), reshard.open(saved.path)["step"]))

    _run(tmp_path, {1: 0.5, 2: float("inf")}, keep_last=1, on_commit=evaluate)
    assert [found[1:] for found in seen] == [([1], 1), ([1, 2], 2)]
    (listed,) = reshard.steps(tmp_path)
    assert listed == seen[1][0] and start < listed.time < time.time()
    assert (listed.metrics, listed.world_size) == ({"loss": float("inf")}, 1)
    assert listed.nbytes == stored.nbytes(tmp_path / "step-2")


def test_a_runs_folder_stands_for_a_step(tmp_path):
    _run(run := tmp_path / "run", {9: 1.0, 10: 3.0, 11: 2.0}, keep_best=("loss", "min", 3))
    torch.save({"step": -1}, run / "args.pt")
    (run / "step-12").mkdir()
    for step, expected in {None: 11, 10: 10, "best": 9}.items():
        reshard.load(run, state := _state(), step=step)
        assert state["step"] == reshard.open(run, step=step)["step"] == expected
    process("convert", run, out := tmp_path / "best.pt", "--step", "best")
    assert torch.load(out)["step"] == 9
    command("diff", out, run, "--step", "9")
    assert "step-10" in command("inspect", run, "--step", "10").out
    assert "no committed step 12" in command("verify", run, "--step", "12", status=2).err
    assert "not a run's folder" in command("inspect", out, "--step", "9", status=2).err
    assert "step-11" in command("drop", run, "step", status=2).err


def test_a_run_gives_its_models_config(tmp_path):
    import transformers
    from launched import llama

    with reshard.Checkpointer(tmp_path / "run") as run:
        run.save(1, {"model": llama(0)})
    torch.save(weights := llama(1).state_dict(), bare := tmp_path / "bare.pt")
    assert "norm.weight" in reshard.open(bare, spelling="meta", config_from=tmp_path / "run").model
    reshard.convert(bare, tmp_path / "hf", to="hf", config_from=tmp_path / "run")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    torch.testing.assert_close(exported.state_dict(), weights, rtol=0, atol=0)


def test_a_run_in_a_store(s3):
    options = {"storage_options": s3.options}
    _run(s3.url("run"), {1: 2.0, 2: 1.0, 3: 3.0}, keep_best=("loss", "min", 1), **options)
    assert _numbers(s3.url("run"), **options) == [2, 3]
    assert reshard.open(s3.url("run"), step="best", **options)["step"] == 2
    assert reshard.open(reshard.steps(s3.url("run"), **options)[1].path, **options)["step"] == 3


class Unreadable:
    def __float__(self):
        raise AssertionError("a metric was read without a save")


def test_every_steps(tmp_path):
    with reshard.Checkpointer(tmp_path, every_steps=5) as run:
        for step in (4, 5, 5, 6, 13, 14, 15):
            loss = Unreadable() if step in (4, 6, 14) else 1
            if future := run.maybe_save(step, _state(), metrics={"loss": loss}):
                assert future.result() is None and _numbers(tmp_path)[-1] == step
    with reshard.Checkpointer(tmp_path, every_steps=5) as run:
        assert run.maybe_save(run.resume(_state()), _state()) is None
    assert _numbers(tmp_path) == [5, 13, 15]


def _voting(root):
    """Rank 1's clock is past every deadline, and only the last rank gets the signal."""
    rank, saved = dist.get_rank(), []
    options = {"every_seconds": 1e-9 if rank == 1 else 1e3, "on_signals": [signal.SIGUSR1]}
    with reshard.Checkpointer(root, **options) as run:
        for step in range(1, 12):
            if step == 3 and rank == 0:
                run._schedule._since -= 2e3
            if step == 8 and rank == 2:
                os.kill(os.getpid(), signal.SIGUSR1)
            if run.maybe_save(step, _state(), metrics={"rank": rank}):
                saved.append((step, run.preempted))
    return saved, signal.getsignal(signal.SIGUSR1)


def test_all_ranks_decide_alike(ranks, tmp_path):
    assert ranks(3).run(_voting, tmp_path) == [([(4, False), (9, True)], signal.SIG_DFL)] * 3
    assert [one.metrics for one in reshard.steps(tmp_path)] == [{"rank": 0}] * 2


@pytest.mark.parametrize("name", ["", "checkpoint-100", "step-000100", "model_7.pt"])
def test_no_fresh_start_beside_the_models_checkpoints(tmp_path, name):
    found = tmp_path / name
    reshard.convert(_state(3), found)
    run = reshard.Checkpointer(tmp_path)
    with pytest.raises(reshard.StorageError, match="initial="):
        run.resume(_state())
    assert run.resume({"model": nn.Sequential(nn.Linear(2, 2))}) is None
    state = _state()
    assert run.resume(state, initial=found) is None and state["model"].weight[0, 0] == 3


def test_a_new_run_takes_its_model_from_a_source_that_has_nothing_else(tmp_path):
    torch.save(_state(3)["model"].state_dict(), base := tmp_path / "base.pt")
    state = _state() | {"rng": reshard.RNG()}
    state["optimizer"] = torch.optim.Adam(state["model"].parameters())
    assert reshard.Checkpointer(tmp_path / "run").resume(state, initial=base) is None
    assert state["model"].weight[0, 0] == 3


def test_a_new_run_finds_its_model_in_a_nested_state_and_needs_every_model(tmp_path):
    torch.save(_state(3)["model"].state_dict(), base := tmp_path / "base.pt")
    app, run = _state(), reshard.Checkpointer(tmp_path / "run")
    app["optimizer"] = torch.optim.Adam(app["model"].parameters())
    assert run.resume({"app": app, "epoch": 0}, initial=base) is None
    assert app["model"].weight[0, 0] == 3
    with pytest.raises(reshard.MismatchError, match="initial=lambda"):
        run.resume(_state() | {"ema": _state()["model"]}, initial=base)


def test_an_optional_entry_may_be_absent_but_not_wrong(tmp_path):
    reshard.save(tmp_path, _state(3) | {"teacher": nn.LayerNorm(2, bias=False)})
    state = _state() | {"ema": _state(5)["model"]}
    assert reshard.load(tmp_path, state, optional=["ema", "step"]).left == ["ema"]
    assert (state["ema"].weight[0, 0], state["step"]) == (5, 3)
    with pytest.raises(reshard.MismatchError, match="teacher"):
        reshard.load(tmp_path, _state() | {"teacher": nn.RNN(2, 2)}, optional="teacher")
    with pytest.raises(reshard.MismatchError, match="optional= names emu"):
        reshard.load(tmp_path, _state(), optional="emu")


def test_a_warm_start_happens_once(tmp_path):
    torch.save({"lr": 1}, tmp_path / "args.pt")
    (tmp_path / "logs-1").mkdir()
    calls, state = [], _state()
    with reshard.Checkpointer(tmp_path) as run:
        assert run.resume(state) is None
        assert run.resume(state, initial=lambda: calls.append(1)) is None
        assert run.resume(state, initial=lambda given: calls.append(given)) is None
        run.save(1, state)
        assert run.resume(state, initial=calls.clear) == 1
    assert calls == [1, state]


_JOB = """
import os, signal, sys, time
import reshard, torch, toy
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

with toy.job() as folder:
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    stop, victim = int(sys.argv[2]), sys.argv[3]
    torch.manual_seed(0)
    table = torch.randn(40, 4)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    sampler = DistributedSampler(range(40))
    loader = StatefulDataLoader(
        range(40), 12 // size, sampler=sampler, num_workers=1, drop_last=True,
        persistent_workers=True,
    )
    with reshard.Checkpointer(folder / "run", on_signals=[signal.SIGTERM]) as run:
        state = {"model": model, "optimizer": optimizer, "data": reshard.DataPosition(loader)}
        step = run.resume(state) or 0
        for batch in state["data"].until(epoch=3):
            step += 1
            if step == stop and rank == 1:
                os.kill(os.getppid() if victim == "torchrun" else os.getpid(), signal.SIGTERM)
            while step == stop and victim == "torchrun" and not run._catcher.has_come:
                time.sleep(0.05)
            loss = (model(table[batch]) - table[batch].flip(1)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            with open(folder / "log", "a") as log:
                print(step, loss.item() / size, *batch.tolist(), file=log)
            run.maybe_save(step, state)
            if run.preempted:
                break
    (folder / f"ended-{stop}-{rank}").touch()
"""


def _log(folder):
    losses, samples = {}, {}
    for step, loss, *batch in map(str.split, (folder / "log").read_text().splitlines()):
        losses[step] = losses.get(step, 0) + float(loss)
        samples[step] = sorted([*samples.get(step, ()), *batch])
    return losses, samples


@pytest.mark.slow
def test_a_job_that_is_preempted_goes_on_at_another_size(tmp_path):
    (script := tmp_path / "job.py").write_text(_JOB)
    (tmp_path / "toy.py").symlink_to(EXAMPLES / "toy.py")
    (straight := tmp_path / "straight").mkdir()
    (stopped := tmp_path / "stopped").mkdir()
    torchrun(1, script, straight, 0, "none")
    torchrun(2, script, stopped, 2, "rank")  # it stops at the end of an epoch
    with reserved_port() as port:  # only a worker that is not forked gets a process group's signal
        launch = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
        job = [sys.executable, *launch, "--nproc-per-node=3", script, stopped, "4", "torchrun"]
        said = subprocess.run(job, capture_output=True, text=True, timeout=600).stderr
    assert "signal: 15" in said and "forcefully" not in said
    assert len(list(stopped.glob("ended-4-*"))) == 3 and _numbers(stopped / "run") == [3, 5]
    torchrun(2, script, stopped, 0, "none")
    (losses, samples), expected = _log(stopped), _log(straight)
    assert samples == expected[1] and losses == pytest.approx(expected[0], rel=1e-5)


def _with_partial_metrics(root):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    values = distribute_tensor(torch.tensor([1.0, 2.0, 2.0, 4.0]), mesh, [Shard(0)])
    metrics = {"sum": values.sum(), "mean": values.mean(), "max": values.max(), "rank": rank}
    metrics["norm"] = torch.linalg.vector_norm(values)
    grid, term = init_device_mesh("cpu", (2, 1)), torch.tensor(rank + 1.0)
    metrics["grid"] = DTensor.from_local(term, grid, [Partial(), Replicate()])
    with reshard.Checkpointer(root) as run:
        run.save(1, _state(), metrics=metrics)
        run.save(2, _state(), metrics=None if rank else metrics)
        with pytest.raises(reshard.UnsupportedError, match="full_tensor"):
            run.wait()


def test_a_partial_metric_is_stored_with_its_full_value(ranks, tmp_path):
    ranks(2).run(_with_partial_metrics, tmp_path)
    (step,) = reshard.steps(tmp_path)
    expected = {"sum": 9, "mean": 2.25, "max": 4, "rank": 0, "norm": 5, "grid": 3}
    assert step.metrics == pytest.approx(expected)


@dataclasses.dataclass
class _Training:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    step: int
    rng: object = dataclasses.field(default_factory=reshard.RNG)


@pytest.mark.parametrize("held", [lambda one: one, lambda one: {"app": one}], ids=["bare", "keyed"])
def test_a_new_run_finds_its_model_in_a_dataclass(tmp_path, held):
    def training(value):
        model = _state(value)["model"]
        return _Training(model, torch.optim.SGD(model.parameters(), lr=value), value)

    weights = training(3).model.state_dict()
    torch.save(weights, tmp_path / "flat.pt")
    torch.save({"model": weights}, tmp_path / "keyed.pt")
    reshard.save(tmp_path / "whole", held(training(3)))
    run = reshard.Checkpointer(tmp_path / "run")
    for source, rest in (("flat.pt", 1), ("keyed.pt", 1), ("whole", 3)):
        assert run.resume(held(state := training(1)), initial=tmp_path / source) is None
        assert state.model.weight[0, 0] == 3
        assert state.step == state.optimizer.param_groups[0]["lr"] == rest
    torch.save({"weight": weights["weight"]}, tmp_path / "part.pt")
    with pytest.raises(reshard.MismatchError, match="bias"):
        run.resume(held(training(1)), initial=tmp_path / "part.pt")
