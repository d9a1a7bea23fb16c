"""Each writer onto each destination: the usual readers get the new content, or nothing changes."""

import os
import shutil
import stat
import tempfile
from pathlib import Path

import corpus
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import writers
from command import files
from corpus import Case
from writers import FORMATS, NAME, SAVERS, llama, seen

import reshard

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an exist")

OLD, NEW = 1, 2
WRITERS = [*SAVERS, *FORMATS, *(f"{to} force" for to in FORMATS)]
_MINE = {"notes.txt": b"mine", "train.py": b"KEY = 1", "logs/0.txt": b"mine too"}
_MINE |= {"model.h5": b"Keras's", "model.bin": b"CTranslate2's"}


def _users_files(path):
    for name, data in _MINE.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)


def _with_users_files(make):
    return lambda path: (make(path), _users_files(path))


def _loose_state(path):
    """What a training loop writes by itself, under the Trainer's names."""
    path.mkdir()
    (path / "trainer_state.json").write_text("{}")
    for name in ("optimizer.pt", "scheduler.pt", "rng_state_0.pth", "random_states_1.pkl"):
        torch.save({"step": 1}, path / name)


def _variant(path):
    llama(OLD).save_pretrained(path, variant="fp16")
    torch.save(llama(OLD).state_dict(), path / "pytorch_model.bin")


def _framework(name):
    return lambda path: shutil.copytree(Case(name).path, path, copy_function=shutil.copyfile)


_OVER_FILES = {"lightning", "torch force", "safetensors force"}
_OVER_FOLDERS = {"dcp force", "hf force"}
_SAVES = {"save", "save_async", "lightning"}
#: How to make each destination, and the writers that may write there. The others must refuse.
DESTINATIONS = {
    "absent": (lambda path: None, set(WRITERS)),
    "empty": (Path.mkdir, {*SAVERS, "dcp", "hf", *_OVER_FOLDERS}),
    "user's files": (_users_files, {*SAVERS, *_OVER_FOLDERS}),
    "loose state": (_loose_state, {*SAVERS, "dcp force"}),
    "our dcp": (
        _with_users_files(lambda path: reshard.save(path, llama(OLD))),
        _SAVES | _OVER_FOLDERS,
    ),
    "stock dcp": (
        _with_users_files(lambda path: dcp.save(llama(OLD).state_dict(), checkpoint_id=path)),
        _SAVES | _OVER_FOLDERS,
    ),
    "hf": (_with_users_files(llama(OLD).save_pretrained), _OVER_FOLDERS),
    "hf shards": (lambda path: llama(OLD).save_pretrained(path, max_shard_size=700), _OVER_FOLDERS),
    "hf bin and variant": (_variant, _OVER_FOLDERS),
    "torch": (lambda path: torch.save(llama(OLD).state_dict(), path), _OVER_FILES),
    "safetensors": (
        lambda path: safetensors.torch.save_file(llama(OLD).state_dict(), path),
        _OVER_FILES,
    ),
} | {
    name: (_framework(name), set())
    for name in (
        "accelerate-ddp-w2",
        "accelerate-fsdp2-w2",
        "bytecheckpoint-fsdp2-w2",
        "fairscale-consolidated-tp2",
        "lightning-fabric-fsdp2-w2",
        "deepspeed-zero2-w2",
        "megatron-torchdist-tp2",
        "torchsnapshot-ddp-w2",
    )
}


def _write(writer, path, options=None):
    name, _, force = writer.partition(" ")
    writers.write(name, path, NEW, options, **({"force": True} if force else {}))


def _check_new(writer, path):
    found = seen(path)
    own = writer.split()[0] if writer not in SAVERS else "dcp" if path.is_dir() else "torch"
    assert set(found.values()) == {NEW} and {"ours", own} <= set(found), found


def _own_kind(writer):
    return {"hf": "hf shards", "torch": "torch", "safetensors": "safetensors"}.get(
        writer.split()[0], "our dcp"
    )


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("destination", DESTINATIONS)
def test_on_a_disk(tmp_path, destination, writer):
    make, allowed = DESTINATIONS[destination]
    make(path := tmp_path / NAME)
    before = files(tmp_path)
    if writer not in allowed:
        with pytest.raises(reshard.ReshardError):
            _write(writer, path)
        assert files(tmp_path) == before
        return
    _write(writer, path)
    _check_new(writer, path)
    after = files(tmp_path)
    assert all(after.get(f"{NAME}/{name}") == before.get(f"{NAME}/{name}") for name in _MINE)
    assert [name for name in after if Path(name).name[0] == "."] in ([], [f"{NAME}/.metadata"])


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    "destination", ["absent", "user's files", "our dcp", "hf shards", "torch", "accelerate-ddp-w2"]
)
def test_on_s3(tmp_path, s3, destination, writer):
    make, allowed = DESTINATIONS[destination]
    (old := tmp_path / "old").mkdir()
    make(old / NAME)
    url = f"{s3.upload(old, 'run') if os.listdir(old) else s3.url('run')}/{NAME}"
    if writer in allowed:
        _write(writer, url, s3.options)
    else:
        with pytest.raises(reshard.ReshardError):
            _write(writer, url, s3.options)
    s3.fs.get(s3.url("run"), str(new := tmp_path / "new"), recursive=True)
    if writer in allowed:
        _check_new(writer, new / NAME)
        assert writers.version_of(writers.ours(url, s3.options)) == NEW
    else:
        assert files(new) == files(old)
    assert not s3.unfinished_uploads()


@pytest.mark.parametrize("writer", ["save", "dcp force", "hf force"])
def test_no_producers_files_hide_what_was_written(tmp_path, writer):
    outcomes = set()
    for name in sorted(os.listdir(corpus.root())):
        folder = path if (path := Case(name).copy(tmp_path)).is_dir() else path.parent
        before = files(folder)
        try:
            _write(writer, folder)
        except reshard.StorageError:
            outcomes.add("refused")
            assert files(folder) == before, name
        else:
            outcomes.add("written")
            assert seen(folder, ["ours"]) == {"ours": NEW}, name
    assert len(outcomes) == 2


REPLACING = ["save", "save_async", "lightning", *(f"{to} force" for to in FORMATS)]


@pytest.fixture
def other_volume(tmp_path):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.mark.parametrize("writer", REPLACING)
def test_a_link_to_another_volume_is_treated_as_the_usual_writer_would(
    tmp_path, other_volume, writer
):
    DESTINATIONS[_own_kind(writer)][0](behind := other_volume / "behind")
    (path := tmp_path / NAME).symlink_to(behind)
    _write(writer, path)
    _check_new(writer, path)
    is_replaced = writer in ("lightning", "safetensors force")
    assert path.is_symlink() != is_replaced
    assert seen(behind)["ours"] == (OLD if is_replaced else NEW)
    assert os.listdir(tmp_path) == [NAME] and os.listdir(other_volume) == ["behind"]


@pytest.mark.parametrize("writer", ["save", "checkpointer", "dcp", "hf"])
def test_an_empty_volume(tmp_path, other_volume, writer):
    (other_volume / "lost+found").mkdir()
    (path := tmp_path / NAME).symlink_to(other_volume)
    _write(writer, path)
    _check_new(writer, other_volume)


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def _modes(path):
    """Of the files that have content."""
    found = [path] if path.is_file() else path.rglob("*")
    return {stat.S_IMODE(s.st_mode) for f in found if f.is_file() and (s := f.stat()).st_size}


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
@pytest.mark.parametrize("writer", REPLACING)
def test_what_replaces_a_file_is_open_to_the_same_users_at_all_times(
    tmp_path, monkeypatch, usual_umask, writer, mode
):
    DESTINATIONS[_own_kind(writer)][0](path := tmp_path / NAME)
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        file.chmod(mode)
    modes, sync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (modes.update(_modes(tmp_path)), sync(file)))
    _write(writer, path)
    _check_new(writer, path)
    assert modes == _modes(tmp_path) == {mode}


@pytest.mark.parametrize("destination", DESTINATIONS)
def test_drop(tmp_path, usual_umask, destination):
    DESTINATIONS[destination][0](path := tmp_path / NAME)
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        file.chmod(0o600)
    before = files(tmp_path)
    if destination not in ("our dcp", "stock dcp", "torch"):
        with pytest.raises(reshard.ReshardError):
            reshard.drop(path, "lm_head.weight")
        assert files(tmp_path) == before
        return
    reshard.drop(path, "lm_head.weight")
    expected = {k: v for k, v in llama(OLD).state_dict().items() if k != "lm_head.weight"}
    for reader in ("ours", destination.split()[-1]):
        torch.testing.assert_close(writers.READERS[reader](path), expected, rtol=0, atol=0)
    assert _modes(tmp_path) == {0o600}
