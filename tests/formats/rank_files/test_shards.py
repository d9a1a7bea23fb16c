"""ShardedTensors and DTensors from this release of torch, at sizes that the corpus lacks."""

import live
import pytest
import torch
import torch.distributed as dist
from corpus import assert_same_bits
from rank_files import assert_loads_as, assert_opens_as, produce, save_rank, target
from torch.distributed._shard import sharded_tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import reshard
from reshard.core.values import RankValues

WHOLE = torch.arange(7 * 5 * 3.0).reshape(7, 5, 3)


@pytest.mark.parametrize(
    ("layout", "size", "kind", "sizes"),
    [
        live.uneven_2d("fsdp2_tp", 6, "NAMED", {}),
        live.uneven_2d("fsdp2_tp", 4, "RAW", {"vocab": 41, "dim": 8, "layers": 1}),
        ("fsdp2", 3, "RAW", {"tied": True}),
        ("hsdp", 6, "NAMED", {}),
        ("tp", 3, "NAMED", {}),
        ("fsdp1", 3, "NAMED", {}),
        ("fsdp1_hybrid", 4, "NAMED", {}),
        ("fsdp1_hybrid_mesh", 4, "NAMED", {}),
        ("ddp", 3, "RAW", {}),
        ("pipeline", 3, "NAMED", {}),
    ],
)
def test_layout(layout, size, kind, sizes, ranks, tmp_path):
    truth = ranks(size).run(produce, tmp_path, layout, kind, sizes=sizes)[0]
    assert_opens_as(reshard.open(tmp_path, model=target(**sizes)), truth)
    assert_loads_as(tmp_path, *target(**sizes), truth)


def test_files_of_the_older_format(ranks, tmp_path):
    options = {"_use_new_zipfile_serialization": False}
    truth = ranks(4).run(produce, tmp_path, "hsdp", "NAMED", **options)[0]
    assert_opens_as(reshard.open(tmp_path), truth)


@pytest.mark.parametrize("name", ["only.pt", "model_world_size_1_rank_0.pt"])
def test_a_job_of_one_rank(name, ranks, tmp_path):
    truth = ranks(1).run(produce, tmp_path, "fsdp2", "NAMED", name)[0]
    assert_opens_as(reshard.open(tmp_path / name), truth)
    assert_opens_as(reshard.open(tmp_path), truth)


def _save_placements(folder):
    rank = dist.get_rank()
    grid, backwards = init_device_mesh("cpu", (2, 2)), DeviceMesh("cpu", [[0, 2], [1, 3]])
    line, pair = init_device_mesh("cpu", (4,)), DeviceMesh("cpu", [1, 3])
    placed = {
        "columns": (line, [Shard(1)]),
        "last": (line, [Shard(-1)]),
        "blocks": (grid, [Shard(0), Shard(2)]),
        "twice": (grid, [Shard(1), Shard(1)]),
        "transposed": (backwards, [Shard(0), Replicate()]),
        "everywhere": (grid, [Replicate(), Replicate()]),
        "pair": (pair, [Shard(0)]),
    }
    whole = {key: distribute_tensor(WHOLE, *how) for key, how in placed.items()}
    column = WHOLE[:, rank : rank + 1 + (rank == 3)].contiguous()
    shard = sharded_tensor.Shard.from_tensor_and_offsets(column, [0, rank, 0], rank)
    whole["enumerated"] = sharded_tensor.init_from_local_shards([shard], *WHOLE.shape)
    mine = torch.full((2,), float(rank))
    named = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    odd = {
        "partial": DTensor.from_local(mine, line, [Partial()]),
        "drifted": DTensor.from_local(mine, line, [Replicate()]),
        "experts": DTensor.from_local(mine, named["dp"], [Shard(0)]),
    }
    save_rank({"whole": whole} | odd, folder)


@pytest.fixture(scope="module")
def placements(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("placements")
    ranks(4).run(_save_placements, folder)
    return reshard.open(folder)


def test_any_placement_of_shards(placements):
    assert len(placements["whole"]) == 8
    for key, tensor in placements["whole"].items():
        assert_same_bits(tensor.numpy(), WHOLE.numpy(), key)


def test_partial_is_refused(placements):
    with pytest.raises(reshard.UnsupportedError, match="Partial"):
        placements["partial"]


def test_copies_that_differ_stay_apart(placements):
    assert isinstance(placements["drifted"], RankValues)
    assert [t.numpy()[0] for t in placements["drifted"]] == [0, 1, 2, 3]
    assert [t.numpy().tolist() for t in placements["experts"]] == [[0, 0, 2, 2], [1, 1, 3, 3]] * 2
