"""The output appears whole or not at all, replaces only when forced, and never harms the source."""

import os

import numpy as np
import pytest
import torch
from command import files, flip
from corpus import Case

import reshard

FORMATS = ["torch", "safetensors", "hf", "dcp"]


def _weights(value, count=6):
    return {f"w{n}": np.full(1000, value, np.float32) for n in range(count)}


@pytest.mark.parametrize(
    ("name", "expected"),
    [("a.PT", "torch"), ("a.pth.tar", "torch"), ("a.safetensors", "safetensors"), ("v3.1", "dcp")],
)
def test_the_suffix_decides(tmp_path, name, expected):
    assert reshard.convert(_weights(1), tmp_path / "new/folder" / name).format == expected


def test_an_unknown_suffix_is_not_taken_for_a_folder(tmp_path):
    with pytest.raises(reshard.UnsupportedError, match=r"\.gguf is unknown.*\n.*--to"):
        reshard.convert(_weights(1), tmp_path / "model.gguf")


@pytest.mark.parametrize("to", FORMATS)
def test_replaces_only_when_forced(tmp_path, to):
    out = tmp_path / "out"
    reshard.convert(_weights(1), out, to, max_shard_size=5000)
    before = files(tmp_path)
    with pytest.raises(reshard.StorageError, match="--force"):
        reshard.convert(_weights(2), out, to)
    assert files(tmp_path) == before
    reshard.convert(_weights(2, count=3), out, to, force=True, max_shard_size=5000)
    assert reshard.diff(out, _weights(2, count=3)).equal
    assert os.listdir(tmp_path) == ["out"]


def test_a_forced_folder_holds_one_checkpoint_and_keeps_the_users_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for value, (to, size) in enumerate([("hf", 5000), ("dcp", 1), ("hf", "1GB"), ("hf", 12000)]):
        reshard.convert(_weights(value), tmp_path, to, force=True, max_shard_size=size)
        assert reshard.diff(tmp_path, _weights(value)).equal
    shards = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    assert list(files(tmp_path)) == [*shards, "model.safetensors.index.json", "notes.txt"]


def test_force_replaces_neither_a_folder_with_a_file_nor_a_pipe(tmp_path):
    (tmp_path / "out.pt").mkdir()
    os.mkfifo(tmp_path / "pipe.pt")
    for name, message in (("out.pt", "this is a folder"), ("pipe.pt", "a pipe")):
        with pytest.raises(reshard.StorageError, match=message):
            reshard.convert(_weights(1), tmp_path / name, force=True)


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("old", [False, True])
def test_a_failure_half_way_changes_nothing(tmp_path, to, old):
    reshard.convert(_weights(2), source := tmp_path / "source.pt")
    flip(source, source.read_bytes().rindex(np.full(9, 2, np.float32).tobytes()))
    if old:
        reshard.convert(_weights(1), tmp_path / "out", to, max_shard_size=5000)
    before = files(tmp_path)
    with pytest.raises(reshard.DamageError, match="w5"):
        reshard.convert(source, tmp_path / "out", to, force=True, max_shard_size=5000)
    assert files(tmp_path) == before


def test_the_source_is_never_written(tmp_path):
    folder = Case("hfhub-safetensors-sharded-tied").copy(tmp_path)
    shard = sorted(folder.glob("*.safetensors"))[0]
    (tmp_path / "link").symlink_to(folder)
    (tmp_path / "blobs").mkdir()
    shard.rename(blob := tmp_path / "blobs/abc")  # as in the Hugging Face cache
    shard.symlink_to(blob)
    before = files(tmp_path)
    for source, dest, to in [
        (folder, folder, "hf"),
        (folder, tmp_path / "link", "dcp"),
        (folder, folder / "sub/..", "hf"),
        (folder, shard, None),
        (folder, blob, "torch"),
        (folder, folder / "model.safetensors", None),
        (shard, folder, "hf"),
        (folder / "*.safetensors", shard, None),
        (dict(reshard.open(folder).model), shard, None),
    ]:
        with pytest.raises(reshard.StorageError, match="a source is never changed"):
            reshard.convert(source, dest, to, force=True)
    assert files(tmp_path) == before


def test_a_new_name_inside_a_source_that_lists_its_files_is_fine(tmp_path):
    case = Case("deepspeed-zero3-w3")
    folder = case.copy(tmp_path)
    reshard.convert(folder, folder / "model.safetensors")
    assert reshard.diff(folder / "model.safetensors", case.weights()).equal
    assert reshard.diff(folder, case.path).equal


@pytest.mark.parametrize("name", ["step/hf", "step/w.safetensors", "."])
def test_an_export_into_or_around_its_source_can_be_repeated(tmp_path, name):
    for value in (1, 2):
        reshard.save(tmp_path / "step", {"model": {"w": torch.full((9, 9), value)}, "step": value})
        before = files(tmp_path / "step")
        to = None if name.endswith(".safetensors") else "hf"
        reshard.convert(tmp_path / "step", tmp_path / name, to, force=True)
        assert (reshard.open(tmp_path / name).model["w"].numpy() == value).all()
        after = files(tmp_path / "step")
        assert all(after[file] == before[file] for file in before if "safetensors" not in file)


def test_a_killed_exports_draft_is_cleared_unless_it_is_the_source(tmp_path):
    reshard.convert(_weights(1), source := tmp_path / "step")
    reshard.convert(source, out := source / "hf", "hf")
    reshard.convert(source, draft := out / f".{'0' * 16}.draft", "hf")
    with pytest.raises(reshard.StorageError, match="a source is never changed"):
        reshard.convert(draft, out, "hf", force=True)
    reshard.convert(source, out, "hf", force=True)
    assert os.listdir(out) == ["model.safetensors"]


def test_no_part_of_a_source_is_written_from_inside_or_from_around(tmp_path):
    folder = Case("accelerate-fsdp2-w2").copy(tmp_path)
    reshard.convert(_weights(1), tmp_path / "run/model", "hf")
    before = files(tmp_path)
    for source, dest, to in [
        (folder, folder / "optimizer_0", "hf"),
        (folder, folder / "optimizer_0", "dcp"),
        (folder, folder / "random_states_0.pkl", "safetensors"),
        (tmp_path / "run/model", tmp_path / "run", "dcp"),
    ]:
        with pytest.raises(reshard.StorageError, match="a source is never changed"):
            reshard.convert(source, dest, to, force=True)
    assert files(tmp_path) == before


@pytest.mark.parametrize("to", ["dcp", "hf"])
def test_a_link_that_leads_nowhere_is_refused_before_the_work(tmp_path, to):
    (tmp_path / "out").symlink_to("unmounted/out")
    with pytest.raises(reshard.StorageError, match="leads nowhere"):
        reshard.convert(_weights(1), tmp_path / "out", to, force=True, progress=pytest.fail)


@pytest.mark.parametrize("to", ["dcp", "hf"])
@pytest.mark.parametrize(
    "name",
    ["accelerate-ddp-w2", "deepspeed-zero2-w2", "megatron-torchdist-tp2", "torchsnapshot-ddp-w2"],
)
def test_force_does_not_write_where_a_frameworks_files_would_hide_it(tmp_path, name, to):
    folder = Case(name).copy(tmp_path)
    before = files(tmp_path)
    with pytest.raises(reshard.StorageError, match="framework's checkpoint"):
        reshard.convert(_weights(1), folder, to, force=True)
    assert files(tmp_path) == before


def test_force_replaces_dcp_that_has_metadata_for_each_rank(tmp_path):
    folder = Case("dcp-no-collectives-torch2.13-w2").copy(tmp_path)
    reshard.convert(_weights(1), folder, "hf", force=True)
    assert os.listdir(folder) == ["model.safetensors"]
