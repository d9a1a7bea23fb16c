"""`cp`: any format, any store, and no partial copy that passes for a whole one.

`test_interruptions.py` stops it at every operation.
"""

import itertools
import shutil
import tracemalloc
from contextlib import contextmanager, suppress

import corpus
import pytest
import torch
import writers
from command import command, files, process
from corpus import Case
from s3 import refusal

import reshard
from reshard.formats import commit_order
from reshard.storage import copying
from reshard.storage.local import LocalPlace

FOLDERS = [case for case in corpus.cases() if case.path.is_dir()]
RANKS = Case("ranks-fsdp1-shardedtensor-torch2.1-w3")


def _content(folder):
    return {name: data for name, data in files(folder).items() if data is not None}


def _run(root, *steps, value=0.0):
    with reshard.Checkpointer(root, keep_last=9) as run:
        for step in steps:
            run.save(step, {"model": {"w": torch.full((4, 4), step + value)}}).result()
    return root


@pytest.fixture
def receipts(monkeypatch):
    monkeypatch.setattr(copying, "_RECEIPT_BYTES", 0)


def _stop_at(fraction):
    def progress(done, total):
        if done > total * fraction:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize("case", FOLDERS[::3], ids=str)
def test_any_format_arrives_byte_for_byte(case, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    done = reshard.cp(case.path, tmp_path / "copy")
    assert _content(tmp_path / "copy") == _content(case.path)
    assert done.copied_bytes == sum(map(len, _content(case.path).values()))
    assert reshard.cp(case.path, tmp_path / "copy").kept_bytes == done.copied_bytes


@pytest.mark.parametrize(
    "case", [c for c in FOLDERS if not c.name.startswith("dcp") or "coll" in c.name][::2], ids=str
)
def test_the_order_alone_keeps_a_part_of_the_weights_from_passing_for_all(case, tmp_path):
    """Other readers do not know the mark of a partial copy. Ours stands in for them here."""
    names = commit_order.ordered(_content(case.path))
    for at, name in enumerate(names[:-1]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(case.path / name, tmp_path / name)
        with suppress(reshard.ReshardError):
            if at >= len(names) - 4:
                found = reshard.open(tmp_path).model
                shapes = {n: tuple(t.shape) for n, t in found.items() if hasattr(t, "shape")}
                whole = reshard.open(case.path).model
                if shapes.keys() & whole.keys():
                    assert shapes == {n: tuple(t.shape) for n, t in whole.items()}, name


def test_a_hub_caches_links_are_followed_and_a_broken_one_is_refused(tmp_path):
    writers.write("hf", blobs := tmp_path / "blobs", 1)
    (snapshot := tmp_path / "snapshot").mkdir()
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../blobs/{blob.name}")
    process("cp", snapshot, tmp_path / "copy")
    assert files(tmp_path / "copy") == files(blobs)
    assert not any(file.is_symlink() for file in (tmp_path / "copy").iterdir())
    (blobs / "config.json").unlink()
    assert "leads nowhere" in command("cp", snapshot, tmp_path / "other", status=2).err
    assert not (tmp_path / "other").exists()


def test_a_file_a_glob_and_a_step(tmp_path):
    file = min(RANKS.path.glob("*.pt"))
    command("cp", file, f"{tmp_path}/into/")
    command("cp", file, tmp_path / "into")
    assert files(tmp_path / "into") == {file.name: file.read_bytes()}
    command("cp", RANKS.path / "*.pt", tmp_path / "ranks")
    assert files(tmp_path / "ranks") == {
        one.name: one.read_bytes() for one in RANKS.path.glob("*.pt")
    }
    command("cp", _run(tmp_path / "run", 1, 2), tmp_path / "one", "--step", 1)
    assert files(tmp_path / "one") == files(tmp_path / "run/step-1")


@pytest.mark.parametrize("there", ["nothing", "an empty folder", "a checkpoint"])
def test_it_goes_on_without_reading_what_has_arrived(tmp_path, receipts, monkeypatch, there):
    monkeypatch.setattr("reshard.offline.cp.thread_count", lambda _: 1)
    dest, force = tmp_path / "copy", there == "a checkpoint"
    if there != "nothing":
        writers.write("dcp", dest, 1) if force else dest.mkdir()
    with pytest.raises(KeyboardInterrupt):
        reshard.cp(RANKS.path, dest, force=force, progress=_stop_at(0.8))
    assert writers.seen(dest, ["ours"]) == ({"ours": 1} if force else {})
    read = []

    def counting(real):
        def call(self, start, stop, *more):
            read.append((stop - start) * self.path.startswith(str(RANKS.path)))
            return real(self, start, stop, *more)

        return call

    for method in ("_read", "reader"):
        monkeypatch.setattr(LocalPlace, method, counting(getattr(LocalPlace, method)))
    done = reshard.cp(RANKS.path, dest, force=force)
    assert sum(read) == done.copied_bytes < done.kept_bytes
    assert files(dest) == files(RANKS.path) and [one.name for one in tmp_path.iterdir()] == ["copy"]


def test_a_source_that_changed_since_the_interruption_is_copied_anew(tmp_path, receipts):
    writers.write("hf", tmp_path / "source", 1)
    with pytest.raises(KeyboardInterrupt):
        reshard.cp(tmp_path / "source", tmp_path / "copy", progress=_stop_at(0.9))
    writers.write("hf", tmp_path / "source", 2, force=True)
    reshard.cp(tmp_path / "source", tmp_path / "copy")
    assert files(tmp_path / "copy") == files(tmp_path / "source")


def test_a_save_during_the_copy_is_noticed(tmp_path):
    source = RANKS.copy(tmp_path)

    def progress(done, total):
        if done == total > 0 and done == sum(map(len, _content(source).values())):
            (file := min(source.glob("*.pt"))).write_bytes(file.read_bytes())

    with pytest.raises(reshard.StorageError, match=r"replaced|changed|read back|asked for"):
        reshard.cp(source, tmp_path / "copy", progress=progress)
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize("writer", ["torch", "hf"])
def test_a_copy_that_reads_back_wrong_replaces_nothing(tmp_path, monkeypatch, writer):
    writers.write(writer, tmp_path / "old", 1)
    writers.write(writer, tmp_path / "new", 2)
    real = LocalPlace.create

    @contextmanager
    def garbling(self):
        with real(self) as write:
            yield lambda data: write(bytes(data)[::-1])

    monkeypatch.setattr(LocalPlace, "create", garbling)
    assert "read back" in command("cp", tmp_path / "new", tmp_path / "old", "--force", status=2).err
    assert set(writers.seen(tmp_path / "old").values()) == {1}


@pytest.mark.parametrize(("old", "new"), itertools.product(["dcp", "hf"], repeat=2))
def test_force_replaces_the_old_checkpoint_and_nothing_else(tmp_path, old, new):
    writers.write(old, dest := tmp_path / "dest", 1)
    writers.write(new, source := tmp_path / "source", 2)
    (dest / "notes.txt").write_text("mine")
    for file in (one for one in dest.rglob("*") if one.is_file()):
        file.chmod(0o600)
    before = files(dest)
    assert "--force" in command("cp", source, dest, status=2).err and files(dest) == before
    command("cp", source, dest, "--force")
    assert set(writers.seen(dest).values()) == {2} and (dest / "notes.txt").read_text() == "mine"
    assert {(dest / name).stat().st_mode & 0o777 for name in _content(source)} == {0o600}


def test_what_would_mix_with_the_copy_or_harm_the_source_is_refused(tmp_path):
    three, run = RANKS.copy(tmp_path), _run(tmp_path / "run", 1)
    shutil.copytree(three, two := tmp_path / "two")
    max(two.glob("*.pt")).unlink()
    before = files(tmp_path)
    for source, dest, message in [
        (two, three, "could be read with the copy"),
        (two, run, "step-1"),
        (run, run / "backup", "inside it"),
        (run / "step-1", run, "holds it"),
        (two, min(three.glob("*.pt")), "this is a file"),
        (tmp_path / "nowhere", tmp_path / "copy", "no such file"),
    ]:
        assert message in command("cp", source, dest, "--force", status=2).err
    assert files(tmp_path) == before


def test_a_run_is_brought_up_to_date_and_never_mixed_with_another(tmp_path):
    run, copy = _run(tmp_path / "run", 1, 2), tmp_path / "copy"
    (run / "train.log").write_text("1 2")
    first = reshard.cp(run, copy)
    assert files(copy) == files(run)
    _run(run, 3)
    (run / "step-4").mkdir()
    (run / f"step-4/.metadata.0.{'0' * 16}.step").touch()
    done = command("cp", run, copy, "--json").json
    assert done["kept_bytes"] == first.copied_bytes and done["left_out"] == ["step-4"]
    assert [one.step for one in reshard.steps(copy)] == [1, 2, 3]
    before = files(copy)
    for steps, message in [((2,), "step-3"), ((3, 5), "already exists"), ((7,), "another run")]:
        other = _run(tmp_path / f"other{steps[0]}", *steps, value=0.5)
        assert message in command("cp", other, copy, status=2).err
    assert files(copy) == before


def test_a_run_is_not_copied_on_top_of_an_exported_model(tmp_path):
    run, export = _run(tmp_path / "run", 1, 2), tmp_path / "export"
    reshard.convert(run, export / "model.safetensors")
    before = files(export)
    assert "holds a model" in command("cp", run, export, status=2).err and files(export) == before
    command("cp", run, export, "--force")
    assert files(export) == before | files(run)


def test_a_step_that_is_pruned_during_the_copy_is_left_out(tmp_path):
    run = _run(tmp_path / "run", 1, 2)

    def progress(done, total):
        if done:
            shutil.rmtree(run / "step-1", ignore_errors=True)

    done = reshard.cp(run, tmp_path / "copy", progress=progress)
    assert done.left_out == ["step-1"] and files(tmp_path / "copy") == files(run)
    assert done.copied_bytes == sum(map(len, _content(run).values()))


def test_per_rank_files_on_s3_are_refused_until_all_have_arrived(s3, tmp_path, receipts):
    """Such files do not say how many they are."""
    for rank in range(3):
        torch.save({"w": torch.ones(2, 2), "rank": rank}, tmp_path / f"rank{rank}.pt")
    options, url = {"storage_options": s3.options}, s3.url("copy")

    def hook(call, carry_out):
        return refusal() if call.changes and call.key.endswith("rank0.pt") else carry_out()

    with s3.hooked(hook), pytest.raises(reshard.StorageError):
        reshard.cp(tmp_path, url, **options)
    assert {name for name in s3.keys("copy") if name[0] != "."} == {"rank1.pt", "rank2.pt"}
    for verb in (reshard.open, lambda url, **more: reshard.cp(url, tmp_path / "../on", **more)):
        with pytest.raises(reshard.DamageError, match="interrupted"):
            verb(url, **options)
    with s3.watching() as traffic:
        reshard.cp(tmp_path, url, **options)
    assert not traffic.of("GET", "rank1.pt") and not traffic.of("PUT", "rank1.pt")
    assert s3.keys("copy") == {name: len(data) for name, data in files(tmp_path).items()}


def test_a_run_goes_to_s3_and_back(s3, tmp_path):
    run = _run(tmp_path / "run", 1, 2)
    reshard.cp(run, s3.url("run"), storage_options=s3.options)
    process("cp", s3.url("run"), tmp_path / "back", environment=s3.environment)
    assert files(tmp_path / "back") == files(run)
    rows = process("ls", s3.url("run"), "--stats", "--json", environment=s3.environment).json
    assert [row["norms"]["model"] for row in rows["checkpoints"]] == [4, 8]


def test_memory_does_not_grow_with_the_file(tmp_path):
    with (tmp_path / "big.pt").open("wb") as file:
        file.truncate(96 << 20)
    tracemalloc.start()
    try:
        reshard.cp(tmp_path / "big.pt", tmp_path / "copy.pt")
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()
