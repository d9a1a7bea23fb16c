"""Stopping each writer at every operation leaves the old content or the new, and it can run again.

`tests/formats/dcp/test_crashes.py` does the same for `save`, `drop` and a run.
"""

import errno
import itertools
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import crashes
import pytest
import safetensors.torch
import writers
from command import files
from writers import NAME, seen

import reshard
from reshard.storage import copying
from reshard.storage.local import LocalPlace

OLD, NEW = 1, 2
_TWO_SHARDS = {"max_shard_size": 1400}


class Scenario(NamedTuple):
    #: The writer of what is there already, with its arguments.
    before: tuple[str, dict] | None
    writer: str
    arguments: dict

    def prepare(self, root):
        if self.writer == "cp":
            writers.source(self.arguments["of"], NEW)
        if self.before:
            writers.write(self.before[0], root / NAME, OLD, **self.before[1])

    def act(self, root, options=None, **more):
        writers.write(self.writer, f"{root}/{NAME}", NEW, options, **self.arguments | more)

    def check(self, root):
        """Returns whether every reader gets the new content."""
        found = seen(root / NAME, _readers(root / NAME))
        assert set(found.values()) <= {OLD, NEW}, found
        if self.before and "ours" not in found:
            assert NEW in map(_version_in, (root / NAME).glob(".*.draft"))
        if self.writer == "lightning" and (root / NAME).exists():
            assert "ours" in found, "Lightning resumes from whatever has the name"
        return "ours" in found and set(found.values()) == {NEW}

    def finish(self, root, options=None):
        """The same command again. Without force it may refuse, if its work is done."""
        with suppress(*[reshard.StorageError] * (not self.before and self.writer != "cp")):
            self.act(root, options)


def _readers(path):
    """from_pretrained is slow, and takes nothing from a folder without one of these files."""
    usual = ("model.safetensors", "model.safetensors.index.json")
    return ["ours", "torch", "safetensors", *["hf"] * any((path / n).exists() for n in usual)]


def _version_in(draft):
    if (draft / ".metadata").exists():
        return writers.version_of(writers.ours(draft))
    shards = map(safetensors.torch.load_file, draft.glob("*.safetensors"))
    return writers.version_of({k: v for shard in shards for k, v in shard.items()})


_FORCE = {"force": True}
SCENARIOS = {
    "new file": Scenario(None, "torch", {}),
    "torch": Scenario(("torch", {}), "torch", _FORCE),
    "safetensors": Scenario(("safetensors", {}), "safetensors", _FORCE),
    "new shards": Scenario(None, "hf", _TWO_SHARDS),
    "shards over shards": Scenario(("hf", _TWO_SHARDS), "hf", _FORCE | _TWO_SHARDS),
    "shards over one file": Scenario(("hf", {"max_shard_size": "1GB"}), "hf", _FORCE | _TWO_SHARDS),
    "one file over shards": Scenario(("hf", _TWO_SHARDS), "hf", _FORCE | {"max_shard_size": "1GB"}),
    "shards over dcp": Scenario(("dcp", {}), "hf", _FORCE | _TWO_SHARDS),
    "new dcp": Scenario(None, "dcp", {}),
    "dcp over shards": Scenario(("hf", _TWO_SHARDS), "dcp", _FORCE),
    "lightning over a file": Scenario(("torch", {}), "lightning", {}),
    "new lightning": Scenario(None, "lightning", {}),
    "copy of a file": Scenario(("torch", {}), "cp", _FORCE | {"of": "torch"}),
    "new copy of shards": Scenario(None, "cp", {"of": "hf"}),
    "new copy of dcp": Scenario(None, "cp", {"of": "dcp"}),
    "copy of shards over shards": Scenario(("hf", _TWO_SHARDS), "cp", _FORCE | {"of": "hf"}),
    "copy of dcp over dcp": Scenario(("dcp", {}), "cp", _FORCE | {"of": "dcp"}),
}


@pytest.fixture(params=SCENARIOS)
def scenario(request, tmp_path, monkeypatch):
    monkeypatch.setattr(copying, "_RECEIPT_BYTES", 1000)  # which some of the files exceed
    (made := SCENARIOS[request.param]).prepare(tmp_path)
    return made


def _recover(scenario, root):
    """Returns whether the new content was there before the second run."""
    was_new = scenario.check(root)
    scenario.finish(root)
    assert scenario.check(root)
    if scenario.before or not was_new:
        hidden = {name for name in files(root) if Path(name).name.startswith(".")}
        assert hidden <= {f"{NAME}/.metadata"}
    return was_new


def _state(root):
    return {Path(name): data for name, data in files(root).items()}


def test_a_power_loss_at_every_operation(scenario, tmp_path, monkeypatch):
    # A folder's rename is one step, and `Disk` would take it for many.
    monkeypatch.setattr(LocalPlace, "rename_folder", lambda *_: False)
    if scenario is SCENARIOS["new lightning"]:
        scenario = scenario._replace(writer="save")
    disk = crashes.Disk(tmp_path)
    states = disk.states_during(lambda: scenario.act(tmp_path))
    monkeypatch.setattr(os, "fsync", lambda _: None)  # only to save time from here on
    outcomes = set()
    for state in states:
        crashes.restore(tmp_path, state)
        outcomes.add(_recover(scenario, tmp_path))
    assert outcomes == {False, True}
    crashes.restore(tmp_path, disk.durable)
    assert scenario.check(tmp_path), "what a call has returned from must outlast a power loss"


def test_a_kill_at_every_operation(scenario, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    states = {}

    def hook(name, target, call):
        result = call()
        states[tuple(_state(tmp_path).items())] = None
        return result

    with crashes.intercepted(hook):
        scenario.act(tmp_path)
    outcomes = set()
    for state in states:
        crashes.restore(tmp_path, dict(state))
        outcomes.add(_recover(scenario, tmp_path))
    assert outcomes == {False, True}


@pytest.mark.parametrize("fault", ["a full disk", "Ctrl-C before", "Ctrl-C after"])
def test_an_exception_at_every_operation(scenario, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    start, failures = _state(tmp_path), 0
    for doomed in itertools.count():
        crashes.restore(tmp_path, start)
        numbers, has_raised = itertools.count(), False

        def hook(name, target, call, doomed=doomed, numbers=numbers):
            if next(numbers) != doomed:
                return call()
            if fault == "a full disk":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if fault == "Ctrl-C after" and name != "open":
                call()
            raise KeyboardInterrupt

        with crashes.intercepted(hook):
            try:
                scenario.act(tmp_path)
            except (reshard.StorageError, KeyboardInterrupt):
                has_raised, failures = True, failures + 1
        assert _recover(scenario, tmp_path) or has_raised
        if next(numbers) <= doomed:
            break
    assert failures >= 3 and not has_raised


@pytest.mark.parametrize(
    "scenario",
    [
        "torch",
        "new shards",
        "shards over one file",
        "dcp over shards",
        "copy of a file",
        "new copy of dcp",
        "copy of dcp over dcp",
    ],
    indirect=True,
)
def test_a_crash_at_every_request_to_s3(scenario, tmp_path, tmp_path_factory, s3):
    def fetched():
        root = tmp_path_factory.mktemp("fetched")
        for name in s3.keys("run"):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(s3.fs.cat(s3.url(f"run/{name}")))
        return root

    outcomes = set()
    for allowed in itertools.count():
        s3.empty()
        root = s3.upload(tmp_path, "run")
        with s3.dying_after(allowed) as numbers, suppress(reshard.StorageError):
            scenario.act(root, s3.options)
        outcomes.add(scenario.check(fetched()))
        scenario.finish(root, s3.options)
        assert scenario.check(fetched())
        if next(numbers) <= allowed:
            break
    assert outcomes == {False, True}
