"""Folders that `torch.distributed.checkpoint` wrote."""

import dataclasses
import pickle
import struct

import corpus
import pytest
import torch
import torch.distributed.checkpoint as dcp
from samples import assert_read_as, every_dtype, views

import reshard

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def _saved(state, folder, **options):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, sync_files=False, **options))
    return reshard.open(folder)


@pytest.fixture
def folder(tmp_path):
    return corpus.Case("dcp-fsdp2-torch2.13-w3").copy(tmp_path)


def _edit(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def _head(folder):
    return reshard.open(folder).model["head.weight"]


@pytest.mark.parametrize("options", [{}, {"thread_count": 3}, {"single_file_per_rank": False}])
def test_every_dtype_and_view(tmp_path, options):
    saved = every_dtype() | views()
    assert_read_as(_saved(saved, tmp_path, **options), saved)


def test_chunks_of_one_shape_keep_their_own_strides(tmp_path):
    saved = {str(n): torch.randn(size, size) for size in (4, 100) for n in range(size, size + 4)}
    saved |= {f"{name}.T": tensor.T for name, tensor in saved.items()}
    assert_read_as(_saved(saved, tmp_path), saved)


def test_the_tree_is_rebuilt(tmp_path):
    plain = {"step": 3, "a.b": {"c.d": (1, 2)}, "groups": [{"lr": 0.1}, {"lr": None}], "ids": [1]}
    checkpoint = _saved(plain | {"list": [torch.ones(1), "text"]}, tmp_path)
    assert {key: checkpoint[key] for key in plain} == plain
    assert (checkpoint["list"][0].numpy().tolist(), checkpoint["list"][1]) == ([1], "text")


@pytest.mark.parametrize("name", [".metadata", "__1_0.distcp"])
def test_one_of_its_files_stands_for_the_folder(folder, name):
    assert torch.equal(_head(folder / name).torch(), _head(folder).torch())


def test_a_save_that_never_committed(folder):
    (folder / ".metadata").unlink()
    with pytest.raises(reshard.DamageError, match=r"no \.metadata"):
        reshard.open(folder)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "missing"), (b"PK", "cut short"), (b"version https://git-lfs.github.com/", "LFS")],
)
def test_a_bad_data_file_is_named(folder, content, cause):
    (file := folder / "__1_0.distcp").unlink()
    if content:
        file.write_bytes(content)
    assert file.name in str(reshard.open(folder)._source.index.problems[0])
    assert _head(folder)[:13].numpy().shape == (13, 16)
    with pytest.raises(reshard.DamageError, match=rf"{file.name}.*{cause}"):
        _head(folder).numpy()


@pytest.mark.parametrize("length", [0, 1, 100, -1])
def test_cut_metadata(folder, length):
    (folder / ".metadata").write_bytes((folder / ".metadata").read_bytes()[:length])
    with pytest.raises(reshard.DamageError, match=r"\.metadata"):
        reshard.open(folder)


def test_a_hole_in_coverage(folder):
    _edit(folder, lambda m: m.state_dict_metadata["model.head.weight"].chunks.pop(1))
    assert "model.head.weight" in str(reshard.open(folder)._source.index.problems[0])
    with pytest.raises(reshard.DamageError, match=r"head\.weight.*hole at \[13:26, 0:16\]"):
        _head(folder).numpy()


def test_metadata_of_another_save(folder):
    def retype(metadata):
        metadata.state_dict_metadata["model.head.weight"].properties.dtype = torch.int32

    _edit(folder, retype)
    with pytest.raises(reshard.DamageError, match=r"expects int32.*has float32"):
        _head(folder).numpy()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"relative_path": "../truth.safetensors"}, "outside its folder"),
        ({"transform_descriptors": ["stream.rot13/1"]}, "rot13"),
    ],
)
def test_items_that_are_not_followed(folder, change, cause):
    def move(metadata):
        for key, info in metadata.storage_data.items():
            metadata.storage_data[key] = dataclasses.replace(info, **change)

    _edit(folder, move)
    with pytest.raises(reshard.ReshardError, match=cause):
        _head(folder).numpy()


def test_a_flipped_bit_is_caught_in_any_chunk(tmp_path):
    _saved({name: torch.full([4], float(n)) for n, name in enumerate("abc")}, tmp_path)
    file = tmp_path / "__0_0.distcp"
    file.write_bytes(file.read_bytes().replace(struct.pack("<f", 2) * 4, struct.pack("<f", 3) * 4))
    checkpoint = reshard.open(tmp_path)
    assert checkpoint["b"].numpy().tolist() == [1] * 4
    with pytest.raises(reshard.DamageError, match=r"distcp.* c fail"):
        checkpoint["c"].numpy()


@pytest.mark.parametrize(
    ("case", "file"),
    [("dcp-no-collectives-torch2.13-w2", "__1.metadata"), ("dcp-hf-sharded-torch2.13-w3", "*2-m*")],
)
def test_a_missing_rank_is_named(tmp_path, case, file):
    folder = corpus.Case(case).copy(tmp_path)
    (lost,) = folder.glob(file)
    lost.unlink()
    with pytest.raises(reshard.DamageError, match=lost.name[:11]):
        reshard.open(folder)
