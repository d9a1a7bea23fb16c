"""Hugging Face folders, written by their own library."""

import json
import os

import huggingface_hub
import pytest
import safetensors.torch
import tinylm
import torch
from samples import assert_read_as

import reshard

INDEX = "model.safetensors.index.json"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:ab12\nsize 269060552\n"


@pytest.fixture
def weights():
    return tinylm.build(tied=True).state_dict()


@pytest.fixture
def folder(tmp_path, weights):
    (folder := tmp_path / "model").mkdir()
    huggingface_hub.save_torch_state_dict(dict(weights), folder, max_shard_size=6000)
    (folder / "config.json").write_text("{}")
    return folder


def _shards(folder):
    return sorted(folder.glob("*.safetensors"))


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("limit", [6000, 10**9])
def test_folders(tmp_path, weights, safe, limit):
    options = {"max_shard_size": limit, "safe_serialization": safe}
    huggingface_hub.save_torch_state_dict(dict(weights), tmp_path, **options)
    torch.save({"lr": 1}, tmp_path / "training_args.bin")
    assert_read_as(reshard.open(tmp_path).model, weights)


def test_by_the_index_file_by_a_glob_and_with_no_index(folder, weights):
    assert_read_as(reshard.open(folder / INDEX), weights)
    del weights["head.weight"]  # only the index knows of the tie
    assert_read_as(reshard.open(folder / "*.safetensors"), weights)
    (folder / INDEX).unlink()
    assert_read_as(reshard.open(folder), weights)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_by_a_windows_editor(folder, weights, encoding):
    text = (folder / INDEX).read_text()
    (folder / INDEX).write_text(text, encoding, newline="\r\n")
    assert_read_as(reshard.open(folder), weights)
    assert_read_as(reshard.open(folder / INDEX), weights)


def test_a_single_file_wins_over_an_earlier_saves_index(folder):
    safetensors.torch.save_file({"w": torch.ones(2)}, folder / "model.safetensors")
    assert_read_as(reshard.open(folder), {"w": torch.ones(2)})


def test_the_hubs_cache_of_links(folder, weights, tmp_path):
    snapshot = tmp_path / "snapshots/0123"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(folder.iterdir()):
        file.rename(tmp_path / f"blobs/{number}")
        os.symlink(f"../../blobs/{number}", snapshot / file.name)
    assert_read_as(reshard.open(snapshot), weights)
    assert_read_as(reshard.open(snapshot / INDEX), weights)


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("position", [0, -1])
def test_a_missing_shard_is_named(folder, indexed, position):
    (lost := _shards(folder)[position]).unlink()
    if not indexed:
        (folder / INDEX).unlink()
    with pytest.raises(reshard.DamageError, match=lost.name):
        reshard.open(folder)


def test_a_git_lfs_pointer_is_named(folder):
    (pointer := _shards(folder)[1]).write_text(LFS_POINTER)
    for path in (folder, pointer):
        with pytest.raises(reshard.DamageError, match=rf"(?s){pointer.name}.*git lfs pull"):
            reshard.open(path)


def test_a_name_that_its_shard_lacks(folder):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"]["extra.weight"] = _shards(folder)[0].name
    (folder / INDEX).write_text(json.dumps(index))
    with pytest.raises(reshard.DamageError, match=r"extra\.weight"):
        reshard.open(folder)


@pytest.mark.parametrize("path", ["../a.safetensors", "x/../../a.safetensors", "{}/a.safetensors"])
def test_an_index_cannot_lead_out_of_its_folder(folder, tmp_path, path):
    safetensors.torch.save_file({"w": torch.ones(2)}, tmp_path / "a.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": {"w": path.format(tmp_path)}}))
    with pytest.raises(reshard.DamageError, match="outside its folder"):
        reshard.open(folder)


def test_one_shard_says_that_it_is_one_of_several(folder):
    assert "one file of" in reshard.open(_shards(folder)[0])._source.index.notes[0]


def test_two_versions_of_a_model_are_not_merged(tmp_path):
    for name in ("best", "last"):
        safetensors.torch.save_file({"w": torch.randn(2)}, tmp_path / f"{name}.safetensors")
    with pytest.raises(reshard.UnsupportedError, match=r"best\.safetensors, last\.safetensors"):
        reshard.open(tmp_path)
