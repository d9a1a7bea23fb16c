"""A crash or an error at every storage operation leaves the old checkpoint or the new one."""

import errno
import itertools
import os
import random
import re
import signal
import threading
from contextlib import suppress

import crashes
import fsspec
import pytest
import stored
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import reshard
from reshard.core import tree
from reshard.storage.local import LocalPlace

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

_MINE = {"c/notes.txt": b"mine", "c/model/__0_0.distcp.bak": b"mine too"}


def _tensors(version, rows=5):
    values = stored.state(version, rows)
    return tree.map_leaves(values, lambda v: torch.from_numpy(v) if hasattr(v, "dtype") else v)


def _whole(version, *without, rows=5):
    values = stored.flat(stored.state(version, rows))
    return {at: v for at, v in values.items() if not {at[0], ".".join(at)} & set(without)}


def _names(root, options):
    fs, path = fsspec.url_to_fs(str(root), **(options or {}))
    fs.invalidate_cache()
    return sorted(name.removeprefix(f"{path}/") for name in fs.find(path))


def _tidy(names):
    return sorted(re.sub(r"\.[0-9a-f]{24}\.", ".*.", name) for name in names)


def _files_of(folder):
    data = [f"{folder}/{entry}/__0_0.*.distcp" for entry in ("model", "optimizer", "step")]
    return [f"{folder}/.metadata", *data]


class Save:
    """A scenario: `prepare` a local folder, then `act` on it or on a copy of it in S3."""

    old, new = None, _whole(2)

    def prepare(self, root):
        pass

    def act(self, root, options):
        stored.save(f"{root}/c", stored.state(2), options)

    def observe(self, root, options):
        if "c/.metadata" not in _names(root, options):
            with pytest.raises(reshard.ReshardError):
                stored.read(f"{root}/c", options)
            return None
        return stored.read(f"{root}/c", options)

    def check_recovery(self, root, options):
        """The next save leaves its own files and the user's, and no others."""
        stored.save(f"{root}/c", stored.state(3), options)
        assert stored.read(f"{root}/c", options) == _whole(3)
        mine = _MINE if self.old else ()
        assert _tidy(_names(root, options)) == sorted([*_files_of("c"), *mine])


class Overwrite(Save):
    old = _whole(1)

    def prepare(self, root):
        self.save_old(root / "c")
        (root / "c/model").mkdir(exist_ok=True)
        for name, data in _MINE.items():
            (root / name).write_bytes(data)

    def save_old(self, path):
        stored.save(path, stored.state(1))


class OverwriteStock(Overwrite):
    def save_old(self, path):
        dcp.save(_tensors(1), checkpoint_id=path)


class Drop(Overwrite):
    new = _whole(1, "optimizer", "model.b")

    def act(self, root, options):
        reshard.drop(f"{root}/c", "optimizer", "model.b", storage_options=options)


class DropStock(Drop, OverwriteStock):
    pass


class DropFile(Drop):
    def prepare(self, root):
        torch.save(_tensors(1), root / "c")

    def observe(self, root, options):
        return stored.read(f"{root}/c", options)

    def check_recovery(self, root, options):
        reshard.drop(f"{root}/c", "step", storage_options=options)
        assert _names(root, options) == ["c"]


class Prune:
    """Keeping one: the old step may go only once the new one is whole."""

    old, new = _whole(1), _whole(2)

    def prepare(self, root):
        self._save(root, None, 1)

    def act(self, root, options):
        self._save(root, options, 2)

    def _save(self, root, options, step):
        with reshard.Checkpointer(str(root), keep_last=1, storage_options=options) as checkpoints:
            checkpoints.save(step, _tensors(step))

    def observe(self, root, options):
        for name in _names(root, options):
            if found := re.fullmatch(r"step-(\d)/\.metadata", name):
                assert stored.read(f"{root}/step-{found[1]}", options) == _whole(int(found[1]))
        target = _tensors(0)
        step = reshard.Checkpointer(str(root), storage_options=options).resume(target)
        assert target["step"] == step
        return stored.flat(
            tree.map_leaves(target, lambda v: v.numpy() if torch.is_tensor(v) else v)
        )

    def check_recovery(self, root, options):
        self._save(root, options, 3)
        assert _tidy(_names(root, options)) == sorted([*_files_of("step-3"), "step-3/committed"])


class Rollback(Prune):
    """The run is wholly the old branch or the new, and no later step is ever lost."""

    old, new = _whole(2), _whole(1)

    def prepare(self, root):
        with reshard.Checkpointer(root) as checkpoints:
            for step in (1, 2):
                checkpoints.save(step, _tensors(step))

    def act(self, root, options):
        reshard.Checkpointer(str(root), storage_options=options).rollback(1)

    def observe(self, root, options):
        names = _names(root, options)
        places = [at for at in ("step-2", "rolled-back/step-2") if f"{at}/.metadata" in names]
        assert stored.read(f"{root}/{places[0]}", options) == _whole(2)
        return super().observe(root, options)

    def check_recovery(self, root, options):
        with reshard.Checkpointer(str(root), storage_options=options) as checkpoints:
            checkpoints.resume(_tensors(0), step=1)
            checkpoints.save(2, _tensors(3))
        folders = ("step-1", "step-2", "rolled-back/step-2")
        expected = [name for at in folders for name in (*_files_of(at), f"{at}/committed")]
        assert _tidy(_names(root, options)) == sorted(expected)
        found = [stored.read(f"{root}/{at}", options) for at in folders]
        assert found == [_whole(1), _whole(3), _whole(2)]


@pytest.fixture(
    params=[Save, Overwrite, OverwriteStock, Drop, DropStock, DropFile, Prune, Rollback]
)
def scenario(request, tmp_path):
    made = request.param()
    made.prepare(tmp_path)
    return made


def _check(scenario, root, options=None):
    """Returns whether the new checkpoint is there."""
    found = scenario.observe(root, options)
    assert found in (scenario.old, scenario.new)
    scenario.check_recovery(root, options)
    return found == scenario.new


def test_a_kill_or_a_power_loss_at_every_operation(scenario, tmp_path, monkeypatch):
    # A rename is one step, and `Disk` would take it for many. Copying is the harder way.
    monkeypatch.setattr(LocalPlace, "rename_folder", lambda *_: False)
    disk = crashes.Disk(tmp_path)
    states = disk.states_during(lambda: scenario.act(tmp_path, None))
    monkeypatch.setattr(os, "fsync", lambda _: None)  # only to save time from here on
    outcomes = set()
    for state in states:
        crashes.restore(tmp_path, state)
        outcomes.add(_check(scenario, tmp_path))
    assert outcomes == {False, True}
    crashes.restore(tmp_path, disk.durable)
    assert _check(scenario, tmp_path), "what a call has returned from must outlast a power loss"


def test_a_full_disk_at_every_operation(scenario, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    (start,) = crashes.Disk(tmp_path).states_during(lambda: None)
    failures = 0
    for doomed in itertools.count():
        crashes.restore(tmp_path, start)
        before, numbers, error, failed = stored.files(tmp_path), itertools.count(), None, []

        def hook(name, target, call, doomed=doomed, numbers=numbers, failed=failed):
            if next(numbers) == doomed:
                failed.append(name)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return call()

        with crashes.intercepted(hook):
            try:
                scenario.act(tmp_path, None)
            except reshard.StorageError as caught:
                error, failures = caught, failures + 1
                assert "No space left" in str(error) and "Free some space" in str(error)
        after = stored.files(tmp_path)
        if not _check(scenario, tmp_path):
            assert error
            # The space is given back, unless the failure may have been a commit after all.
            assert after == before or failed == ["replace"]
        if not failed:
            break
    assert failures >= 3 and not error


def test_a_crash_at_every_request_to_s3(scenario, tmp_path, s3):
    outcomes = []
    for allowed in itertools.count():
        s3.empty()
        root = s3.upload(tmp_path, "run")
        with s3.dying_after(allowed) as numbers, suppress(reshard.StorageError):
            scenario.act(root, s3.options)
        outcomes.append(_check(scenario, root, s3.options))
        if next(numbers) <= allowed:
            break
    assert outcomes == sorted(outcomes) and not outcomes[0] and outcomes[-1]


_ROWS = 20_000


def _round(root, version):
    state = _tensors(version, _ROWS)
    reshard.save(root / "c", state)
    if dist.get_rank() == 0:
        os.symlink("c", root / f"saved-{version}")
        reshard.drop(root / "c", "optimizer", "model.b")
    with reshard.Checkpointer(root / "run", keep_last=1) as checkpoints:
        checkpoints.save(version, state)
    if dist.get_rank() == 0:
        os.symlink("run", root / f"kept-{version}")
    return os.getpid()


def _rounds(root, first):
    for version in itertools.count(first):
        _round(root, version)


def test_two_ranks_that_are_killed_at_random_times(ranks, tmp_path):
    """Each round overwrites, drops and prunes. RESHARD_KILLS sets the number of kills."""
    chance, world, version = random.Random(0), ranks(2), 0
    for _ in range(int(os.environ.get("RESHARD_KILLS", "3"))):
        processes = world.run(_round, tmp_path, version)
        referred = dcp.FileSystemReader(tmp_path / "c").read_metadata().storage_data.values()
        assert set(stored.files(tmp_path / "c")) == {
            ".metadata",
            *(i.relative_path for i in referred),
        }
        assert os.listdir(tmp_path / "run") == [f"step-{version}"]

        victim = chance.choice(processes)
        killer = threading.Timer(chance.uniform(0.01, 0.3), os.kill, (victim, signal.SIGKILL))
        killer.start()
        with pytest.raises(
            (EOFError, ConnectionError, AssertionError), match=r"^$|Conn|Broken|conn"
        ):
            world.run(_rounds, tmp_path, version + 1)
        killer.join()

        saved, kept = (
            max(int(path.name.partition("-")[2]) for path in tmp_path.glob(f"{mark}-*"))
            for mark in ("saved", "kept")
        )
        assert stored.read(tmp_path / "c") in (
            _whole(saved, rows=_ROWS),
            _whole(saved, "optimizer", "model.b", rows=_ROWS),
            _whole(saved + 1, rows=_ROWS),
        )
        target = _tensors(0, _ROWS)
        step = reshard.Checkpointer(tmp_path / "run").resume(target)
        assert step in (kept, kept + 1)
        torch.testing.assert_close(target, _tensors(step, _ROWS), rtol=0, atol=0)
        version = saved + 2
