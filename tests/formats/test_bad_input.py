"""Paths that are not checkpoints, and files that go past the limits."""

import gzip
import os
import pickle
import zipfile

import corpus
import pytest

import reshard
from reshard.core import limits


@pytest.mark.parametrize("name", ["absent", "absent/a.pt", "rank*.pt", "a\0b", "x" * 300])
def test_a_missing_path(tmp_path, name):
    with pytest.raises(reshard.StorageError, match="Check the"):
        reshard.open(tmp_path / name)


@pytest.mark.parametrize("path", ["", None, 3])
def test_something_that_is_no_path(path):
    with pytest.raises(reshard.UnsupportedError, match="path"):
        reshard.open(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "web page"),
        (gzip.compress(b"abc"), "gzip"),
        (b"GGUF\3\0\0\0", "GGUF"),
        (b'{"hidden_size": 8}', "known format"),
        (b"\x1b[2Jtext", "known format"),
        (bytes(4096), "known format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_named(tmp_path, content, cause):
    (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(reshard.ReshardError, match=rf"(?s)model\.pt.*{cause}") as raised:
        reshard.open(tmp_path / "model.pt")
    assert "\x1b" not in str(raised.value)
    with pytest.raises(reshard.ReshardError, match=r"model\.pt"):
        reshard.open(tmp_path)


def test_an_empty_folder(tmp_path):
    with pytest.raises(reshard.StorageError, match="empty"):
        reshard.open(tmp_path)


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "model.pt")
    for path in (tmp_path, tmp_path / "model.pt"):
        with pytest.raises(reshard.DamageError, match="should be a file"):
            reshard.open(path)


def test_a_folder_of_checkpoints_lists_them(tmp_path):
    for step in (10, 9):
        corpus.Case("dcp-fsdp2-torch2.4-w3").copy(tmp_path / ".copies" / str(step)).rename(
            tmp_path / f"epoch-{step}"
        )
    for path in (tmp_path, tmp_path / "epoch-*"):
        with pytest.raises(reshard.UnsupportedError, match=r"epoch-9/?, epoch-10"):
            reshard.open(path)


@pytest.mark.parametrize(
    "name",
    [
        "accelerate-fsdp2-w2",
        "dcp-fsdp2-torch2.13-w3",
        "deepspeed-zero3-w3",
        "hfhub-safetensors-sharded-tied",
        "ranks-fsdp2-verl-torch2.4-w2",
    ],
)
def test_what_file_managers_leave_in_a_folder_is_ignored(tmp_path, name):
    case = corpus.Case(name)
    path = case.copy(tmp_path)
    for file in list(path.rglob("*")):
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\x16\7")
        file.with_name(f"{file.name}:Zone.Identifier").write_text("[ZoneTransfer]\r\n")
        file.with_name("Thumbs.db").write_bytes(b"\xd0\xcf\x11\xe0")
    checkpoint = reshard.open(path)
    assert checkpoint._source.index.problems == ()
    corpus.assert_same_bits(checkpoint.model["head.weight"].numpy(), case.weights()["head.weight"])


def _nested(depth, width=1, kind=list):
    value = 0
    for _ in range(depth):
        value = kind([value] * width)
    return value


def _safetensors(header):
    return len(header).to_bytes(8, "little") + header


def _of_shape(shape):
    return _safetensors(b'{"a": {"dtype": "U8", "shape": %a, "data_offsets": [0, 1]}}' % shape)


PAST_A_LIMIT = {
    "nesting of containers": pickle.dumps(_nested(limits.NESTING + 1)),
    "number of values": pickle.dumps(_nested(60, 2)),
    "integer's length": pickle.dumps(1 << 8 * limits.INTEGER_BYTES),
    "keys with one hash": pickle.dumps({n * (2**61 - 1) for n in range(limits.COLLISIONS + 2)}),
    # One long list, copied again and again; and a key of 2**60 parts.
    "expands to": b"\x80\2cbuiltins\nlist\nq\0(" + b"N" * 9999 + b"l\x85q\1" + b"h\0h\1R" * 9999,
    "pickle expands": b"\x80\2})" + b"2\x86" * 60 + b"Ns.",
    "size of the header": (limits.JSON_BYTES + 1).to_bytes(8, "little") + b"{",
    "number of dimensions": _of_shape([1] * (limits.DIMENSIONS + 1)),
    "size in bytes": _of_shape([limits.TENSOR_BYTES, 2]),
}


@pytest.mark.parametrize("what", PAST_A_LIMIT)
def test_past_a_limit(tmp_path, what):
    (tmp_path / "big").write_bytes(PAST_A_LIMIT[what])
    with pytest.raises(reshard.UnsupportedError, match=rf"big: .*{what}.* over reshard's limit"):
        reshard.open(tmp_path / "big")


def test_the_deepest_nesting_that_is_allowed(tmp_path):
    saved = {"value": _nested(limits.NESTING - 1)}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(saved))
    assert reshard.open(tmp_path / "a.pkl") == saved


def test_a_list_that_holds_itself(tmp_path):
    (tmp_path / "a.pkl").write_bytes(b"\x80\2]2a.")
    with pytest.raises(reshard.UnsupportedError, match="nesting"):
        reshard.open(tmp_path / "a.pkl")


@pytest.mark.parametrize(
    ("limit", "name"),
    [
        ("TENSORS", "save-bare-torch2.13"),
        ("TENSORS", "dcp-fsdp2-torch2.4-w3"),
        ("TENSORS", "hfhub-safetensors-sharded-tied"),
        ("HEADER_BYTES", "save-bare-torch2.13"),
        ("HEADER_BYTES", "dcp-fsdp2-torch2.4-w3"),
        ("JSON_BYTES", "hfhub-bin-sharded-tied"),
        ("JSON_BYTES", "torchsnapshot-ddp-w2"),
        ("DECOMPRESSED_BYTES", "dcp-zstd-torch2.13-w2"),
    ],
)
def test_each_format_keeps_to_the_limits(monkeypatch, limit, name):
    monkeypatch.setattr(limits, limit, 10)
    with pytest.raises(reshard.UnsupportedError, match="over reshard's limit of 10"):
        dict(reshard.open(corpus.Case(name).path))


def test_a_member_that_inflates_past_its_stated_size(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", bytes(8 << 20))
        archive.filelist[0].file_size = 100
    with pytest.raises(reshard.UnsupportedError, match="decompressed size"):
        reshard.open(tmp_path / "a.pt")
