"""`Checkpointer`: what it keeps, and what it resumes from."""

import errno
import multiprocessing
import os
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path
from unittest import mock

import fsspec
import live
import pytest
import stored
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fsspec.implementations.local import LocalFileSystem
from gates import held_up
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import reshard
from reshard.storage.local import LocalPlace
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


def _run_of(root, steps, value=None, **options):
    with reshard.Checkpointer(root, **options) as checkpoints:
        for step in steps:
            checkpoints.save(step, {"n": step if value is None else value})


def _value(path):
    return reshard.open(path)["n"]


@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_second_history_is_refused_at_the_call(tmp_path, step):
    _run_of(tmp_path, [1, 3])
    before = stored.files(tmp_path)
    with pytest.raises(reshard.MismatchError, match="rollback"):
        reshard.Checkpointer(tmp_path).save(step, {"n": "other"})
    assert stored.files(tmp_path) == before


def test_the_step_that_a_job_wrote_or_resumed_can_be_replaced(tmp_path):
    _run_of(tmp_path, [1, 1])
    with reshard.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(checkpoints.resume({"n": None}), {"n": "again"})
    assert _value(tmp_path / "step-1") == "again"


def test_a_step_of_another_job_is_not_replaced(tmp_path):
    with pytest.raises(reshard.MismatchError, match="neither wrote nor resumed"):  # noqa: SIM117
        with reshard.Checkpointer(tmp_path) as checkpoints:
            checkpoints.save(1, {"n": 1})
            _run_of(tmp_path, [2], "theirs")
            checkpoints.save(2, {"n": 2})
    assert _value(tmp_path / "step-2") == "theirs"


def _go_back(root, way):
    state = {"n": None}
    with reshard.Checkpointer(root, keep_last=3) as checkpoints:
        if way == "rollback":
            checkpoints.rollback(1)
        assert checkpoints.resume(state, **({} if way == "rollback" else way)) == 1 == state["n"]
        checkpoints.save(2, {"n": "new"})
    assert reshard.Checkpointer(root).resume(state) == 2 and state["n"] == "new"


@pytest.mark.filterwarnings("ignore:Step . is damaged")
@pytest.mark.parametrize("way", ["rollback", {"step": 1}, {"fallback": True}], ids=str)
def test_going_back_sets_the_later_steps_aside(tmp_path, way):
    _run_of(tmp_path, [1, 2, 3])
    for step in (2, 3) if "fallback" in way else ():
        next(tmp_path.glob(f"step-{step}/n/*")).write_bytes(b"cut short")
    later = {f"step-{step}": stored.files(tmp_path / f"step-{step}") for step in (2, 3)}
    _go_back(tmp_path, way)
    assert _steps(tmp_path) == [1, 2]
    assert {path.name: stored.files(path) for path in (tmp_path / "rolled-back").iterdir()} == later


def test_going_back_twice_on_two_ranks(ranks, tmp_path):
    _run_of(tmp_path, [1, 2])
    for way in ("rollback", {"step": 1}):
        ranks(2).run(_go_back, tmp_path, way)
    aside = {path.name: _value(path) for path in (tmp_path / "rolled-back").iterdir()}
    assert aside == {"step-2": 2, "step-2.2": "new"}


def test_a_rollback_needs_a_whole_step_and_keeps_links_alive(tmp_path):
    _run_of(tmp_path / "run", [1, 2])
    _run_of(tmp_path / "other", [3])
    (tmp_path / "run/step-3").symlink_to("../other/step-3")
    next(tmp_path.glob("run/step-2/n/*")).unlink()
    checkpoints = reshard.Checkpointer(tmp_path / "run")
    for step, words in ((7, "no committed step 7"), (2, "damaged step")):
        with pytest.raises(reshard.ReshardError, match=words):
            checkpoints.rollback(step)
    assert _steps(tmp_path / "run") == [1, 2, 3]
    checkpoints.rollback(1)
    assert _value(tmp_path / "run/rolled-back/step-3") == _value(tmp_path / "other/step-3") == 3


def test_a_job_that_outlives_a_rollback_does_not_bring_its_branch_back(tmp_path):
    old = reshard.Checkpointer(tmp_path)
    for step in (1, 2):
        old.save(step, {"n": step})
    reshard.Checkpointer(tmp_path).rollback(1)
    _run_of(tmp_path, [2], "new")
    with pytest.raises(reshard.MismatchError, match="another job has rolled back"), old:
        old.save(3, {"n": 3})
    with old:
        assert old.resume({"n": None}) == 2
        old.save(3, {"n": 3})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_what_is_unknown_or_unreachable_stays(tmp_path):
    reshard.save(tmp_path / "step-1", {"n": 1})
    (tmp_path / "step-1/.metadata").unlink()
    dcp.save({"t": torch.ones(2)}, checkpoint_id=tmp_path / "step-2")
    (tmp_path / "step-3").symlink_to(tmp_path / "unmounted/step-3")
    before = [stored.files(tmp_path / f"step-{step}") for step in (1, 2)]
    for root in (tmp_path, tmp_path / "step-3/run"):
        with pytest.raises(reshard.StorageError, match="step-3: this link leads nowhere"):
            reshard.Checkpointer(root).resume({"n": None}, fallback=True)
    _run_of(tmp_path, [4, 5], keep_last=1)
    assert sorted(os.listdir(tmp_path)) == ["step-1", "step-2", "step-3", "step-5"]
    assert [stored.files(tmp_path / f"step-{step}") for step in (1, 2)] == before


def test_a_step_that_is_damaged_after_its_save_does_not_count(tmp_path):
    with reshard.Checkpointer(tmp_path, keep_last=3) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, {"n": step})
        checkpoints.wait()
        next(tmp_path.glob("step-2/n/*")).write_bytes(b"cut short")
        checkpoints.save(4, {"n": 4})
    assert _steps(tmp_path) == [1, 2, 3, 4]


def test_a_step_that_cannot_be_removed_holds_up_nothing(tmp_path, monkeypatch, caplog):
    def unlink(path, real=os.unlink):
        if "/step-1/" in str(path):
            raise PermissionError(errno.EACCES, "Permission denied")
        real(path)

    _run_of(tmp_path, [1])
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", unlink)
        _run_of(tmp_path, [2, 3, 4], keep_last=1)
    assert _steps(tmp_path) == [1, 4] and "could not be removed" in caplog.text
    _run_of(tmp_path, [5], keep_last=1)
    assert _steps(tmp_path) == [5]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("step", [5, 6, None], ids=["same step", "next step", "save"])
def test_a_killed_saves_room_is_free_before_it_is_needed(tmp_path, step):
    child = multiprocessing.get_context("fork").Process(
        target=_killed_before_commit, args=[tmp_path]
    )
    child.start()
    child.join()
    dead, seen = list(tmp_path.rglob("*.distcp")), []

    def progress(done, total):
        seen.append(any(path.exists() for path in dead))

    if step:
        with reshard.Checkpointer(tmp_path) as checkpoints:
            checkpoints.save(step, {"t": torch.ones(3)}, progress=progress)
    else:
        reshard.save(tmp_path / "step-5", {"t": torch.ones(3)}, progress=progress)
    assert dead and seen and not any(seen)


@pytest.mark.parametrize(
    "policy", [{"keep_last": 2, "keep_every": 1}, {"keep_last": 99}, {}], ids=str
)
def test_requests_do_not_grow_with_the_steps_that_are_kept(s3, tmp_path, policy):
    def cost(kept):
        options = policy | {"keep_last": kept} if policy.get("keep_last") == 99 else policy
        _run_of(tmp_path / str(kept), range(kept))
        root = s3.upload(tmp_path / str(kept), str(kept))
        with reshard.Checkpointer(root, storage_options=s3.options, **options) as checkpoints:
            checkpoints.save(kept, {"n": 0})
            checkpoints.wait()
            with s3.watching() as traffic:
                checkpoints.save(kept + 1, {"n": 0})
                checkpoints.resume({"n": None})
        return len(traffic)

    assert cost(9) == cost(5)


def test_an_entry_may_be_called_committed(tmp_path):
    with reshard.Checkpointer(tmp_path, keep_last=1) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"committed": {"w": torch.ones(2)}, "n": step})
    assert _steps(tmp_path) == [2] and (tmp_path / "step-2/committed").is_file()


def test_a_run_of_the_first_release_resumes_and_is_pruned(tmp_path):
    for step in (1, 2):
        shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", tmp_path / f"step-{step}")
        (tmp_path / f"step-{step}/committed").touch()
    with reshard.Checkpointer(tmp_path, keep_last=2) as checkpoints:
        assert checkpoints.resume({"rows": None}) == 2
        checkpoints.save(3, {"n": 3})
    assert _steps(tmp_path) == [2, 3]


def test_resume_goes_on_where_a_running_job_prunes_its_step(tmp_path):
    with reshard.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"model": {"a.w": torch.ones(2)}})

    def meanwhile(name):
        if _steps(tmp_path) == [1]:
            with reshard.Checkpointer(tmp_path, keep_last=1) as running:
                running.save(2, {"model": {"a.w": torch.full((2,), 2.0)}})
        return name

    state = {"model": {"a.w": torch.zeros(2)}}
    assert checkpoints.resume(state, rename=meanwhile) == 2
    assert state["model"]["a.w"].tolist() == [2, 2]


@pytest.mark.parametrize("theirs", [[], [2]])
def test_a_job_that_outlives_a_rollback_does_not_save_its_step_again(tmp_path, theirs):
    old = reshard.Checkpointer(tmp_path)
    for step in (1, 2):
        old.save(step, {"n": step})
    reshard.Checkpointer(tmp_path).rollback(1)
    _run_of(tmp_path, theirs, "new")
    before = stored.files(tmp_path)
    with pytest.raises(reshard.MismatchError, match="another job has rolled back"), old:
        old.save(2, {"n": 2})
    assert stored.files(tmp_path) == before


class _Mounted(LocalFileSystem):
    protocol = "mounted"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("mounted://"))


@pytest.mark.parametrize("scheme", ["", "mounted://"], ids=["local", "fsspec"])
def test_nothing_behind_a_link_is_pruned_or_moved(tmp_path, monkeypatch, scheme):
    fsspec.register_implementation("mounted", _Mounted, clobber=True)
    monkeypatch.setattr(LocalPlace, "rename_folder", _only_links(LocalPlace.rename_folder))
    _run_of(tmp_path / "base", [1, 4])
    _run_of(tmp_path / "run", [2, 3])
    for step in (1, 4):
        (tmp_path / f"run/step-{step}").symlink_to(tmp_path / f"base/step-{step}")
    (tmp_path / "run/step-3/data").symlink_to(tmp_path / "base")
    before, root = stored.files(tmp_path / "base"), f"{scheme}{tmp_path}/run"
    reshard.Checkpointer(root).rollback(2)
    _run_of(root, [3], keep_last=1)
    assert _steps(tmp_path / "run") == [3] and stored.files(tmp_path / "base") == before
    assert (tmp_path / "run/rolled-back/step-3/data").is_symlink()


def _only_links(rename):
    return lambda place, target: place.is_link() and rename(place, target)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_what_stock_dcp_wrote_over_a_step_is_not_pruned(tmp_path):
    _run_of(tmp_path, [1])
    dcp.save({"t": torch.ones(2)}, checkpoint_id=tmp_path / "step-1")
    _run_of(tmp_path, [2], keep_last=1)
    assert _steps(tmp_path) == [1, 2] and reshard.verify(tmp_path / "step-1").ok


def test_a_killed_prune_is_finished_before_the_next_save_writes(tmp_path):
    _run_of(tmp_path, [1, 2])
    (tmp_path / "step-2/committed").unlink()
    seen = []
    with reshard.Checkpointer(tmp_path, keep_last=1) as checkpoints:
        state = {"t": torch.ones(2)}
        checkpoints.save(3, state, progress=lambda *_: seen.append(_steps(tmp_path)))
    assert seen[0] == [2, 3]


def test_a_commit_that_reported_a_failure_can_be_repeated(s3):
    run = reshard.Checkpointer(s3.url("run"), storage_options=s3.options)
    failing = s3.failing("DELETE", ".tmp", times=1)
    with failing as hit, suppress(reshard.StorageError), run:
        run.save(1, {"n": 1})
    with run:
        run.save(1, {"n": "again"})
    assert hit and run.resume(state := {"n": None}) == 1 and state["n"] == "again"


def test_a_run_with_only_rolled_back_steps_does_not_start_afresh(tmp_path):
    _run_of(tmp_path, [1, 2])
    reshard.Checkpointer(tmp_path).rollback(1)
    shutil.rmtree(tmp_path / "step-1")
    with pytest.raises(reshard.DamageError, match="steps were rolled back"):
        reshard.Checkpointer(tmp_path).resume({"n": None})
