"""Two jobs on one root lose nothing, however their steps interleave and wherever they are killed.

RESHARD_SEEDS sets the number of interleavings, and RESHARD_SOAK that of the runs of free jobs.
"""

import itertools
import logging
import multiprocessing
import os
import random
import shutil
import threading
import time
from contextlib import suppress

import pytest
import torch

import reshard
from reshard.storage.local import LocalPlace

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

_FORK = multiprocessing.get_context("fork")
_LOOKS = ("kind", "entries", "_read", "_stat")
_CHANGES = ("create", "move", "remove", "make_folder", "remove_folder")


def _state(step, size=4):
    return {"model": {"w": torch.full((size,), float(step))}, "step": step}


def _job(root, report, seed, size=4):
    """Resume, and save on until a save is refused, as a requeued job does."""
    chance = random.Random(seed)
    logging.disable()
    while True:
        run, state = reshard.Checkpointer(root, keep_last=chance.choice([1, 1, 2])), _state(0, size)
        step = run.resume(state) or 0
        report("resumed", step, bool((state["model"]["w"] == step).all()) and state["step"] == step)
        with suppress(reshard.MismatchError, reshard.StorageError, reshard.DamageError), run:
            while True:
                step += chance.choice([0, 1, 1, 1, 2]) if step else 1
                run.save(step, _state(step, size))


def _stepped_job(root, pipe, seed, copies):
    """Each operation on the files waits for its turn. With `copies`, a move is two, as in S3."""
    lock = threading.RLock()

    def tell(*message):
        with lock:
            pipe.send(message)
            pipe.recv()

    def gated(name, real):
        def operation(*args):
            with lock:
                tell(name)
                return real(*args)

        return operation

    def copy_and_remove(place, target):
        with target._errors("write"):
            os.link(place.path, copy := f"{root}.{os.getpid()}")
            os.replace(copy, target.path)
        place.remove()

    os.fsync = lambda _: None
    LocalPlace.move = copy_and_remove if copies else LocalPlace.move
    for name in (*_LOOKS, *_CHANGES):
        setattr(LocalPlace, name, gated(name, getattr(LocalPlace, name)))
    try:
        _job(root, tell, seed)
    except Exception as error:
        tell("failed", repr(error))


def _plant(root):
    """Things that no job wrote, or that none can know to be dead."""
    reshard.save(root / "step-0", _state(0))
    (root / "step-0/.metadata").unlink()
    for name in ("args.pt", "step-3/notes.txt", "step-5/model/mine.distcp", "step-007/x"):
        (root / name).parent.mkdir(exist_ok=True, parents=True)
        (root / name).write_text("mine")
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def _newest(root):
    return max((int(path.parent.name[5:]) for path in root.glob("step-*/.metadata")), default=0)


def _require_whole(root, step, size=4):
    if step:
        reshard.load(root / f"step-{step}", found := _state(-1, size))
        torch.testing.assert_close(found, _state(step, size), rtol=0, atol=0)


def _require_a_clean_start(root, newest, planted, size=4):
    with reshard.Checkpointer(root, keep_last=1) as run:
        assert (run.resume(_state(0, size)) or 0) == newest
        run.save(newest + 9, _state(newest + 9, size))
    _require_whole(root, newest + 9, size)
    assert [path.parent.name for path in root.glob("*/.metadata")] == [f"step-{newest + 9}"]
    assert not list(root.glob("*/.metadata.*.step"))
    assert {path: path.read_bytes() for path in planted} == planted


@pytest.mark.parametrize("copies", [False, True], ids=["renames", "copies"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("RESHARD_SEEDS", "4"))))
def test_random_interleavings(tmp_path, seed, copies):
    root, chance, newest = tmp_path / "run", random.Random(seed), 0
    planted, jobs = _plant(root), []

    def start():
        ours, theirs = _FORK.Pipe()
        process = _FORK.Process(target=_stepped_job, args=(root, theirs, chance.random(), copies))
        process.start()
        theirs.close()
        return process, ours, [ours.recv()]

    def kill(process):
        process.kill()
        process.join()

    try:
        jobs += [start(), start()]
        for _ in range(80):
            process, pipe, waiting = jobs[which := chance.randrange(2)]
            for _ in range(chance.choice([1, 1, 2, 3, 8, 20, 90])):
                pipe.send(None)
                done, waiting[0] = waiting[0], pipe.recv()
                assert waiting[0][0] != "failed" and waiting[0][-1], waiting[0]
                if done[0] in ("move", "remove"):
                    assert _newest(root) >= newest
                    _require_whole(root, newest := _newest(root))
            if chance.random() < 0.1:
                kill(process)
                jobs[which] = start()
    finally:
        for process, *_ in jobs:
            kill(process)
    assert newest > 0
    _require_a_clean_start(root, _newest(root), planted)


_SIZE = 200_000


def _free_job(root, seed, faults):
    torch.set_num_threads(1)
    try:
        _job(root, lambda _, step, is_right: is_right or faults.put(step), seed, _SIZE)
    except Exception as error:
        faults.put(repr(error))


def test_two_free_jobs_that_are_killed(tmp_path):
    chance, seeds, committed = random.Random(0), itertools.count(), 0
    for _ in range(int(os.environ.get("RESHARD_SOAK", "2"))):
        root, faults = tmp_path / "run", _FORK.SimpleQueue()
        planted = _plant(root)
        jobs = [_FORK.Process(target=_free_job, args=(root, next(seeds), faults)) for _ in range(2)]
        try:
            for job in jobs:
                job.start()
            while not (seen := _newest(root)) and faults.empty():
                time.sleep(0.01)
            for job in jobs:
                time.sleep(chance.uniform(0, 0.4))
                seen = max(seen, _newest(root))
                job.kill()
        finally:
            for job in jobs:
                job.kill()
                job.join()
        assert faults.empty(), faults.get()
        assert _newest(root) >= seen
        _require_whole(root, _newest(root), _SIZE)
        committed += _newest(root)
        _require_a_clean_start(root, _newest(root), planted, _SIZE)
        shutil.rmtree(root)
    assert committed
