"""What is particular to caches, archives, HTTP servers and `file:` URIs."""

import errno
import os
import tarfile
import time
import zipfile

import fsspec
import numpy as np
import pytest
import stored
import stores
from safetensors.numpy import save_file

import reshard
from reshard.storage.local import LocalPlace
from reshard.storage.locating import locate

_MB = 1 << 20


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


def _write(path, version, count=4, size=16):
    random = np.random.default_rng(version)
    weights = {f"w{n}": random.integers(0, 256, size, np.uint8) for n in range(count)}
    path.parent.mkdir(exist_ok=True)
    save_file(weights, path)
    os.utime(path, (version, version))
    return stored.flat(weights)


def test_a_cache_downloads_a_version_once_and_keeps_only_the_newest(tmp_path):
    options = {"filecache": {"cache_storage": "cache"}}
    with stores.web_server(tmp_path) as (address, fetched):
        for version in (1, 2):
            weights = _write(tmp_path / "m.safetensors", version)
            for _ in range(2):
                assert stored.read(f"filecache::{address}/m.safetensors", options) == weights
            assert len(fetched) == version and len(stored.files("cache")) == 1


def test_a_cache_that_is_cut_short_or_cannot_be_written_is_only_slow(tmp_path):
    weights, url = _write(tmp_path / "m", 1), f"simplecache::file://{tmp_path}/m"
    assert stored.read(url, {"cache_storage": "cache"}) == weights
    (block,) = stored.files("cache")
    os.truncate(f"cache/{block}", 9)
    assert stored.read(url, {"cache_storage": "cache"}) == weights
    assert stored.read(url, {"cache_storage": "m/not-a-folder"}) == weights


def test_a_server_without_ranges_sends_a_file_once(tmp_path):
    weights = _write(tmp_path / "m", 1)
    with stores.web_server(tmp_path, ranges=False) as (address, fetched):
        assert stored.read(f"{address}/m") == weights and fetched == ["/m"]


def test_a_server_that_lists_no_folders_gives_a_checkpoint_by_its_metadata(tmp_path):
    stored.save("c", stored.state(1))
    with stores.web_server(tmp_path, pages=False) as (address, _):
        assert stored.read(url := f"{address}/c/.metadata") == stored.flat(stored.state(1))
        assert reshard.verify(url)
        next(tmp_path.glob("c/model/*")).unlink()
        assert not reshard.verify(url)


def test_a_second_write_within_a_servers_whole_second_is_noticed(tmp_path):
    with stores.web_server(tmp_path, ranges=False) as (address, _):
        (tmp_path / "m").write_bytes(b"old")
        (file := locate(f"{address}/m")).size()
        (tmp_path / "m").write_bytes(b"new")
        with pytest.raises(reshard.StorageError, match="replaced"):
            file.confirm()


def test_a_server_that_is_down_is_not_a_missing_file(tmp_path):
    with stores.web_server(tmp_path) as (address, _):
        pass
    with pytest.raises(reshard.StorageError, match="cannot look at it"):
        reshard.open(f"{address}/m")


@pytest.mark.parametrize(("name", "how"), [("a.zip", zipfile.ZIP_DEFLATED), ("a.tar.gz", "gz")])
def test_a_compressed_archive_is_read_once_in_any_order(tmp_path, monkeypatch, name, how):
    weights = _write(tmp_path / "f/m", 1, count=8, size=_MB)
    stores.pack(tmp_path / "f", tmp_path / name, how)
    spans, read = [], LocalPlace._read
    monkeypatch.setattr(LocalPlace, "_read", lambda s, a, b: spans.append(b - a) or read(s, a, b))
    opened = reshard.open(f"{name[2:5]}://m::{name}")
    assert stored.flat({key: opened[key] for key in sorted(opened, reverse=True)}) == weights
    assert sum(spans) < 1.1 * os.path.getsize(name)


def test_links_in_a_tar_are_followed_and_the_options_may_name_it(tmp_path):
    weights = _write(tmp_path / "f/blob", 1)
    (tmp_path / "f/c").mkdir()
    os.symlink("../blob", "f/c/model.safetensors")
    os.symlink("loop", "f/c/loop")
    os.link("f/blob", "f/hard")
    with tarfile.open("a.tar", "w") as archive:
        archive.add("f")
    assert (
        stored.read("tar://f/c::a.tar") == stored.read("tar://f/hard", {"fo": "a.tar"}) == weights
    )


@pytest.mark.parametrize(("name", "how"), [("a.zip", 0), ("a.tar", ""), ("a.tar.gz", "gz")])
def test_an_archive_that_is_missing_or_cut_short_is_named(tmp_path, name, how):
    with pytest.raises(reshard.StorageError, match="no such archive"):
        reshard.open(f"{name[2:5]}://m::{name}")
    _write(tmp_path / "f/m", 1, size=9999)
    stores.pack(tmp_path / "f", tmp_path / name, how)
    os.truncate(name, 20_000)
    with pytest.raises(reshard.DamageError, match=name):
        stored.read(f"{name[2:5]}://m::{name}")


@pytest.mark.parametrize(
    "start", ["file:", "file://", "file://LocalHost", "file://127.0.0.1", "local://"]
)
def test_a_file_uri_names_a_local_path(tmp_path, start):
    (tmp_path / "as%20is").mkdir()
    for name in ("a%20b", "as%20is"):
        stored.save(f"{start}{tmp_path}/{name}/c", stored.state(1))
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/c")) == [
        "a b/c",
        "as%20is/c",
    ]


def test_a_uri_is_never_taken_for_a_new_relative_folder(tmp_path):
    with pytest.raises(reshard.UnsupportedError, match="otherhost is neither"):
        stored.save(f"file://otherhost{tmp_path}/c", stored.state(1))
    for url in (f"simplecache::{tmp_path}/a", "file://b", "file://b/c"):
        stored.save(url, stored.state(1))
    assert sorted(os.listdir()) == ["a", "b"] and os.path.isdir("b/c")


@pytest.mark.parametrize("how", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_members_checksum_is_checked_when_most_of_it_is_read(tmp_path, how):
    weights, url = _write(tmp_path / "f/m", 1, size=99_000), "zip://m::a.zip"
    stores.pack(tmp_path / "f", file := tmp_path / "a.zip", how)
    assert reshard.verify(url).unchecked_bytes == 0
    stored.flip(file, file.read_bytes().index(weights["w0",][2][:16]))
    assert not reshard.verify(url)
    with pytest.raises(reshard.DamageError, match="CRC-32"):  # most of it, in one call
        reshard.concat(list(reshard.open(url).values())[:3]).numpy()
    with pytest.raises(reshard.DamageError, match="CRC-32"):  # all of it, in several
        stored.read(url)


def _telling(fields):
    class Telling(stores.Disk):
        known = {}

        def info(self, path):
            if path not in self.known:
                found = super().info(path)
                self.known[path] = {key: found[key] for key in ("name", "size", "type")}
                self.known[path] |= fields(found["mtime"])
            return self.known[path]

        def invalidate_cache(self, path=None):
            self.known.pop(path, None)

    fsspec.register_implementation("disk", Telling, clobber=True)
    return "disk://"


@pytest.mark.parametrize(
    "fields",
    [
        lambda time: {"mtime": int(time)},
        lambda time: {"last_modified": time},
        lambda time: {"created": 1.0, "updated": time},
    ],
)
def test_a_replaced_file_shows_whatever_the_client_calls_its_time(tmp_path, fields):
    (tmp_path / "m").write_bytes(b"old")
    (file := locate(f"{_telling(fields)}{tmp_path}/m")).size()
    time.sleep(0.02)
    (tmp_path / "m").write_bytes(b"new")
    with pytest.raises(reshard.StorageError, match="replaced"):
        file.confirm()


def test_a_local_file_that_is_replaced_shows_though_its_time_is_the_same(tmp_path):
    for name in "ab":
        _write(tmp_path / name, 1)
    (file := locate("a")).size()
    os.link("a", "c")
    file.confirm()
    os.replace("b", "a")
    with pytest.raises(reshard.StorageError, match="replaced"):
        file.confirm()


@pytest.mark.parametrize(
    ("call", "code"), [("replace", errno.EXDEV), ("replace", errno.EPERM), ("fsync", errno.ENOSYS)]
)
def test_a_mount_that_lacks_an_operation_takes_a_new_checkpoint(monkeypatch, call, code):
    def lacking(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, call, lacking)
    stored.save("c", stored.state(1))
    assert stored.read("c") == stored.flat(stored.state(1))
