"""A background save that fails reaches its future's caller, the next call or the exit status."""

import subprocess
import sys
from concurrent import futures

import pytest
import torch.distributed as dist
from gates import held_up

import reshard
from reshard.training.saving import background

_BELATED = "(?s)blocked.*earlier background save"
_CALLS = {
    "save": lambda root: reshard.save(root / "next", {"n": 2}),
    "save_async": lambda root: reshard.save_async(root / "next", {"n": 2}).result(),
    "load": lambda root: reshard.load({"n": 2}, {"n": None}),
    "resume": lambda root: reshard.Checkpointer(root / "next").resume({"n": None}),
}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "blocked").touch()
    return tmp_path


def _failing(root, **options):
    return reshard.save_async(root / "blocked/c", {"n": 1}, **options)


@pytest.mark.parametrize("call", _CALLS)
def test_the_next_call_raises_once_unless_the_future_was_asked(root, call):
    futures.wait([_failing(root)])
    with pytest.raises(reshard.ReshardError, match=_BELATED):
        _CALLS[call](root)
    assert not (root / "next").exists()
    _CALLS[call](root)
    assert _failing(root).exception()
    _CALLS[call](root)


def test_asking_too_early_does_not_count(root):
    with held_up(background, "write"), pytest.raises(futures.TimeoutError):
        _failing(root).result(0)
    with pytest.raises(reshard.ReshardError, match=_BELATED):
        _CALLS["save"](root)


def test_another_exception_does_not_hide_a_checkpointers_failure(tmp_path):
    def full(done, total):
        raise OSError("blocked")

    with pytest.raises(ZeroDivisionError), reshard.Checkpointer(tmp_path / "run") as run:
        run.save(1, {"n": 1}, progress=full)
        raise ZeroDivisionError
    with pytest.raises(reshard.ReshardError, match=_BELATED):
        _CALLS["save"](tmp_path)


def _ranks_agree(root):
    for name, call in _CALLS.items():
        (root / name).mkdir(exist_ok=True)
        _failing(root)
        with pytest.raises(reshard.ReshardError, match=_BELATED):
            call(root / name)
        future = _failing(root)
        if dist.get_rank() == 1:
            assert future.exception()
        call(root / name)
    if dist.get_rank() == 0:
        _failing(root, collective=False)
    _CALLS["save"](root)  # the other rank is not left waiting
    if dist.get_rank() == 0:
        with pytest.raises(reshard.ReshardError, match=_BELATED):
            reshard.save(root / "alone", {"n": 1}, collective=False)


def test_all_ranks_raise_or_none(ranks, root):
    ranks(2).run(_ranks_agree, root)


_ENDS = """
import atexit, multiprocessing, sys
futures = []
atexit.register(lambda: sys.argv[1] == "asked" and futures[0].exception())
import reshard.training.saving.background

def save():
    futures.append(reshard.save_async("blocked/c", {"n": 1}))

log = open("log", "w")
if sys.argv[1] == "asked":
    (worker := multiprocessing.get_context("fork").Process(target=save)).start()
    worker.join()
    assert worker.exitcode == 1
log.write("never flushed")
save()
"""


@pytest.mark.parametrize(("how", "status"), [("asked", 0), ("ignored", 1)])
def test_the_exit_status_tells_of_a_failure_that_nobody_saw(root, how, status):
    command = [sys.executable, "-c", _ENDS, how]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("earlier background save")) == (status, 1), done
    assert (root / "log").read_text() == "never flushed"
