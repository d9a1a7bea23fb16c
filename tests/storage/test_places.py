"""Each kind of storage keeps the same contract."""

import os
import threading

import pytest
import stored

import reshard
from reshard.storage import drafts
from reshard.storage.globs import expand
from reshard.storage.locating import locate
from reshard.storage.threads import run_all


@pytest.fixture(params=["local", "file", "memory", "s3"])
def folder(request, tmp_path):
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        return locate(s3.url("f"), s3.options)
    scheme = "" if request.param == "local" else f"{request.param}://"
    made = locate(f"{scheme}{tmp_path}/f")
    made.make_folder()
    return made


def test_files_are_written_listed_read_replaced_and_removed(folder):
    with (folder / "a b%.bin").create() as write:
        write(b"0123")
        write(memoryview(b"456"))
    (folder / "inner").make_folder()
    (folder / "inner/x").touch()
    assert folder.entries() == {"a b%.bin": 7, "inner": None}
    assert [(folder / n).kind() for n in ("a b%.bin", "inner", "a")] == ["file", "folder", None]
    file = folder / "a b%.bin"
    assert (file.read(2, 5), file.head(99), file.read(7)) == (b"234", b"0123456", b"")
    with pytest.raises(reshard.DamageError, match="cut short"):
        file.read(5, 8)
    file.confirm()
    with drafts.whole_file(file.afresh()) as write:
        write(b"new")
    with pytest.raises(reshard.StorageError, match="replaced"):
        file.confirm()
    assert file.afresh().read() == b"new"
    file.remove()
    file.remove()
    assert folder.entries() == {"inner": None}
    with pytest.raises(reshard.DamageError, match="missing"):
        file.afresh().read()


def test_a_file_whose_writing_is_interrupted_is_gone(folder):
    with pytest.raises(KeyboardInterrupt), (folder / "a").create() as write:
        write(b"half")
        raise KeyboardInterrupt
    assert folder.entries() == {}


def test_a_checkpoint_is_saved_overwritten_and_dropped_from(folder):
    for version in (1, 2):
        stored.save(folder, stored.state(version))
    reshard.drop(folder, "optimizer")
    assert set(folder.entries()) == {".metadata", "model", "step"}
    kept = {key: value for key, value in stored.state(2).items() if key != "optimizer"}
    assert stored.read(folder.afresh()) == stored.flat(kept)


def test_globs_are_in_numeric_order_and_skip_hidden_files(folder):
    for name in ("r10.pt", "r9.pt", ".r1.pt", "r1.txt"):
        (folder / name).touch()
    assert [place.name for place in expand(folder / "*.pt")] == ["r9.pt", "r10.pt"]


@pytest.mark.parametrize("name", ["../x", "a/../../x", "/etc/x", "..\\x", "a\0b", ""])
def test_a_name_cannot_lead_out_of_its_folder(tmp_path, name):
    with pytest.raises(reshard.DamageError, match="outside its folder"):
        locate(tmp_path) / name


def test_files_that_are_links_read_as_in_the_hubs_cache(tmp_path):
    stored.save(tmp_path / "c", stored.state(1))
    for number, name in enumerate(stored.files(tmp_path / "c")):
        (tmp_path / "c" / name).rename(blob := tmp_path / f"blob{number}")
        (tmp_path / "c" / name).symlink_to(blob)
    assert stored.read(tmp_path / "c") == stored.flat(stored.state(1))


def test_a_pipe_is_refused_and_not_waited_on(tmp_path):
    os.mkfifo(tmp_path / "model.pt")
    with pytest.raises(reshard.ReshardError, match=r"model\.pt"):
        reshard.open(tmp_path / "model.pt")


@pytest.mark.parametrize("path", [None, "", 3, "nosuchscheme://x"])
def test_what_is_not_a_path_is_refused(path):
    with pytest.raises(reshard.ReshardError):
        locate(path)


def test_jobs_keep_their_order_and_a_failure_leaves_no_thread_running():
    assert run_all(str, range(50), 4) == [str(n) for n in range(50)]
    with pytest.raises(ZeroDivisionError):
        run_all(lambda n: 1 / n, range(-20, 20), 4)
    assert not any(thread.name == "reshard-io" for thread in threading.enumerate())


@pytest.mark.parametrize(
    "scheme", ["memory", "dir::file", "simplecache::file", "filecache::memory"]
)
def test_an_overwrite_through_a_chained_url_or_under_a_name_like_a_pattern(tmp_path, scheme):
    url = f"{scheme}://{tmp_path}/run[1]"
    for version in (1, 2):
        stored.save(url, stored.state(version))
        assert stored.read(url) == stored.flat(stored.state(version))
