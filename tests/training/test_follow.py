"""`follow` beside a trainer that saves and prunes as fast as it can."""

import os
import shutil
import threading
import time
from itertools import count
from unittest import mock

import layouts
import pytest
import torch.distributed as dist
from ranks import started
from torch import nn
from torch.distributed.fsdp import fully_shard

import reshard

#: `make follow` runs 500.
STEPS = int(os.environ.get("RESHARD_FOLLOW_STEPS", "0"))


def _model(value=-1, width=8):
    model = nn.Sequential(*(nn.Linear(8, width) for _ in range(4)))
    for parameter in model.parameters():
        parameter.data.fill_(value)
    return model


def _values(model):
    shards = (getattr(one, "_local_tensor", one) for one in model.parameters())
    return {value for shard in shards for value in shard.unique().tolist()}


def _save(run, step, value=None, **sizes):
    run.save(step, {"model": _model(step if value is None else value, **sizes), "step": step})
    run.wait()


def _train(root, steps, options, followed):
    """From the follower's first step on, so that the two race from start to end."""
    with reshard.Checkpointer(root, keep_last=1, storage_options=options) as run:
        _save(run, 0)
        while not followed.exists():
            time.sleep(0.01)
        for step in range(1, steps + 1):
            run.save(step, {"model": _model(step), "step": step})


def _follow(root, last, options, followed):
    state, seen = {"model": fully_shard(_model(), mesh=layouts._line()), "step": None}, []
    for step in reshard.follow(root, state, timeout=400, storage_options=options):
        assert _values(state["model"]) == {step} == {state["step"]}
        seen.append(step)
        followed.touch()
        if step == last:
            break
    return seen


def _race(ranks, root, steps, options, followed):
    trainer = started(_train, root, steps, options, followed)
    try:
        with mock.patch("ranks._PATIENCE", 400 + 4 * steps):
            first, second = ranks(2).run(_follow, root, steps, options, followed)
    finally:
        trainer.join(10)
        trainer.kill()
    assert first == second == sorted(set(first)) and (first[0], first[-1]) == (0, steps)
    print(f"It yielded {len(first)} of {steps + 1} steps.")
    return first


def test_the_harshest_rate_on_a_disk(ranks, tmp_path):
    assert len(_race(ranks, tmp_path / "run", STEPS or 100, None, tmp_path / "followed")) > 2


def test_the_harshest_rate_on_s3(ranks, s3, tmp_path):
    patient = s3.options["config_kwargs"] | {"connect_timeout": 400, "read_timeout": 400}
    options = s3.options | {"config_kwargs": patient}
    _race(ranks, s3.url("run"), STEPS or 10, options, tmp_path / "followed")


def _outlived(root):
    """Each load lasts until the step has been pruned."""
    run, numbers = reshard.Checkpointer(root, keep_last=1, collective=False), count(1)

    def rename(name):
        if name == "0.weight" and pending and dist.get_rank() == 0:
            _save(run, pending.pop())
        return name

    if dist.get_rank() == 0:
        _save(run, 0)
    model, pending = fully_shard(_model(), mesh=layouts._line()), [next(numbers)]
    descriptors, steps = [], reshard.follow(root, {"model": model}, rename=rename)
    for expected in range(3):
        assert next(steps) == expected and _values(model) == {expected}
        assert not (root / f"step-{expected}").exists()
        descriptors.append(len(os.listdir("/dev/fd")))
        pending.append(next(numbers))
    assert descriptors[1] == descriptors[2]


def test_on_a_disk_a_load_may_outlast_its_step(ranks, tmp_path):
    ranks(2).run(_outlived, tmp_path)


@pytest.mark.parametrize("width", [8, 9])
def test_a_load_that_is_cut_short_ends_in_a_later_step_or_an_error(s3, width):
    run = reshard.Checkpointer(s3.url("run"), keep_last=1, storage_options=s3.options)
    _save(run, 1)
    model, pending = _model(), [2]

    def prune_first(done, total):
        if pending:
            _save(run, pending.pop(), width=width)

    options = {"timeout": 0, "progress": prune_first, "storage_options": s3.options}
    steps = reshard.follow(s3.url("run"), {"model": model}, **options)
    if width == 8:
        assert list(steps) == [2] and _values(model) == {2}
    else:
        with pytest.raises(reshard.MismatchError, match="shape") as caught:
            next(steps)
        assert caught.value.target_modified


def test_a_rollback_and_a_step_that_is_saved_again(tmp_path):
    run, model = reshard.Checkpointer(tmp_path), _model()
    steps = reshard.follow(tmp_path, {"model": model}, timeout=0)
    for step in (1, 2):
        _save(run, step)
    assert (next(steps), _values(model)) == (2, {2})
    _save(run, 2, value=20)
    assert (next(steps), _values(model)) == (2, {20})
    run.rollback(1)
    _save(run, 2, value=21)
    assert (next(steps), _values(model)) == (2, {21})
    run.rollback(1)
    assert (list(steps), _values(model)) == ([1], {1})


def test_a_run_that_does_not_exist_yet(tmp_path):
    root, model = tmp_path / "not/yet", _model().bfloat16()
    assert list(reshard.follow(root, model, timeout=0.05)) == [] and not root.parent.exists()
    (saver := threading.Timer(0.2, _save, (reshard.Checkpointer(root), 7))).start()
    assert (next(reshard.follow(root, model, timeout=120)), _values(model)) == (7, {7})
    saver.join()


@pytest.mark.parametrize("lost", [".metadata", "model"])
def test_damage_is_still_called_damage(tmp_path, lost):
    _save(reshard.Checkpointer(tmp_path), 1)
    (shutil.rmtree if lost == "model" else os.remove)(tmp_path / "step-1" / lost)
    with pytest.raises(reshard.DamageError, match="missing") as caught:
        next(reshard.follow(tmp_path, {"model": _model()}))
    assert not caught.value.target_modified


def test_a_wrong_model_is_refused_though_the_run_keeps_moving(tmp_path):
    run, numbers = reshard.Checkpointer(tmp_path, keep_last=1), count(1)
    _save(run, 0)

    def rename(name):
        if name == "0.weight":
            _save(run, next(numbers))
        return name

    with pytest.raises(reshard.MismatchError, match="shape"):
        next(reshard.follow(tmp_path, {"model": _model(width=9)}, rename=rename))


def test_it_warns_once_of_checkpoints_that_it_will_never_load(tmp_path):
    reshard.save(tmp_path / "checkpoint-6", model := _model())
    with pytest.warns(UserWarning, match="will not load checkpoint-6") as seen:
        assert not list(reshard.follow(tmp_path, model, timeout=0.05))
    assert len(seen) == 1


def test_what_is_no_run_is_refused(tmp_path):
    reshard.save(tmp_path, model := _model())
    with pytest.raises(reshard.UnsupportedError, match="one checkpoint"):
        next(reshard.follow(tmp_path, model))
    for options in ({"timeout": -1}, {"timeout": "1"}, {"step": 1}):
        with pytest.raises(reshard.UnsupportedError, match=next(iter(options))):
            reshard.follow(tmp_path, model, **options)


def _one_rank_cannot_see_it(root):
    with pytest.raises(reshard.ReshardError, match="rank 1"):
        next(reshard.follow(root / "elsewhere" if dist.get_rank() else root, {"model": _model()}))


def test_a_failure_on_one_rank_is_raised_on_all(ranks, tmp_path):
    _save(reshard.Checkpointer(tmp_path), 1)
    ranks(2).run(_one_rank_cannot_see_it, tmp_path)
