"""Saves of torchtitan's `torch_checkpointing` back end, and of that library by itself."""

import pickle
from itertools import chain

import pytest
import torch
import torch.distributed as dist
from frameworks import assert_truth, blank, index_of, variant
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import reshard


def _case(name, folder):
    path, truth = variant(name, folder, "torch_checkpointing")
    return path if name == "layouts" else path / "step-2", truth


@pytest.mark.parametrize("name", ["alone", "fsdp", "tp", "stages", "last", "exported", "layouts"])
def test_each_save_gives_its_live_tensors(name, tmp_path):
    path, truth = _case(name, tmp_path)
    assert_truth(reshard.open(path), truth)
    assert reshard.verify(path).problems == []
    reshard.convert(path, tmp_path / "out.pt")
    assert_truth(reshard.open(tmp_path / "out.pt"), truth)


def test_the_shards_behind_an_export(tmp_path):
    path, truth = _case("exported", tmp_path)
    assert_truth(reshard.open(path / "sharded"), truth)


@pytest.mark.parametrize(("name", "world"), [("alone", 1), ("fsdp", 2)])
def test_entries_have_the_names_that_they_were_saved_under(name, world, tmp_path):
    opened = reshard.open(path := _case(name, tmp_path)[0])
    assert (index_of(path).format, index_of(path).world_size) == ("torch_checkpointing", world)
    assert set(opened) == {"model", "optimizer", "lr_scheduler", "train_state", "dataloader"}
    assert opened["train_state"] == {"step": 2, "ntokens_seen": 64}
    assert opened["dataloader"] == {f"dp_rank_{r}": {"index": 7 + r} for r in range(world)}


def test_files_that_nothing_lists_are_named(tmp_path):
    path, _ = _case("layouts", tmp_path)
    assert reshard.open(path)["step"] == 2
    assert "b0, b1, c0.json, c1.json" in index_of(path).notes[0]


def _resume(path, truth):
    model = blank({key[6:]: one for key, one in truth.items() if key.startswith("model/")})
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    reshard.load(path, {"model": model, "optimizer": optimizer})
    assert optimizer.param_groups[0]["lr"] == 0.01
    for name, one in model.named_parameters():
        assert torch.equal(one.full_tensor(), truth[f"model/{name}"])
        for kind in "exp_avg", "exp_avg_sq":
            assert torch.equal(
                optimizer.state[one][kind].full_tensor(), truth[f"optim/{name}/{kind}"]
            )
        assert optimizer.state[one]["step"] == 2


@pytest.mark.parametrize("name", ["tp", "stages"])
def test_two_ranks_resume_on_three(ranks, name, tmp_path):
    ranks(3).run(_resume, *_case(name, tmp_path))


@pytest.mark.parametrize(
    ("name", "file"), [("stages", "model_1.pt"), ("layouts", "weights/1.safetensors")]
)
def test_the_last_ranks_weights_are_missed(name, file, tmp_path):
    path, _ = _case(name, tmp_path)
    (path / file).unlink()
    with pytest.raises(reshard.DamageError, match=f"{file} of rank 1 is missing"):
        _ = reshard.open(path).model


@pytest.mark.parametrize("files", ["optimizer_1.pt", "optimizer_*.pt", "dataloader_1.pt"])
def test_another_entrys_missing_file_leaves_the_weights(files, tmp_path):
    path, truth = _case("stages", tmp_path)
    for file in list(path.glob(files)):
        file.unlink()
    assert_truth(reshard.open(path), {k: v for k, v in truth.items() if k.startswith("model/")})
    assert "missing" in reshard.verify(path).problems[0]
    with pytest.raises(reshard.DamageError, match="missing"):
        reshard.open(path)[files.partition("_")[0]]


def test_weights_that_are_gone_are_not_replaced_by_their_average(tmp_path):
    path, _ = _case("fsdp", tmp_path)
    for rank in 0, 1:
        (path / f"model_{rank}.pt").rename(path / f"ema_{rank}.pt")
    with pytest.raises(reshard.DamageError, match=r"model_0\.pt of rank 0 is missing"):
        _ = reshard.open(path).model


def _with_metadata(path, change):
    metadata = pickle.loads((path / "metadata.pkl").read_bytes())
    change(metadata["metadata"]["model"])
    (path / "metadata.pkl").write_bytes(pickle.dumps(metadata))
    return path


def test_a_later_stages_plain_tensors_in_safetensors(tmp_path):
    path, truth = _case("stages", tmp_path)
    layouts = {}
    for rank in 0, 1:
        file = path / f"model_{rank}.pt"
        save_file(torch.load(file), name := file.with_suffix(".safetensors"))
        file.unlink()
        kind = {"type": "SafetensorsSerialization"}
        layouts[rank] = {"file_path": name.name, "serialization_format": kind}
    _with_metadata(path, lambda item: item.update(rank_to_layout_info=layouts))
    assert_truth(reshard.open(path), truth)


def test_plain_shards_in_torch_files_are_placed_or_refused(tmp_path):
    path, truth = _case("layouts", tmp_path)
    for rank in 0, 1:
        torch.save(load_file(path / f"weights/{rank}.safetensors"), path / f"model_{rank}.pt")
    _with_metadata(path, lambda item: item.update(rank_to_layout_info={0: None, 1: None}))
    assert_truth(reshard.open(path), truth)

    def by_another_resharder(item):
        for group in chain(*item["nested_path_to_metadata"].values()):
            group["sharding_metadata"]["type"] = "default_tensor_v1"

    with pytest.raises(reshard.UnsupportedError, match="placed by 'default_tensor_v1'"):
        _ = reshard.open(_with_metadata(path, by_another_resharder)).model


def test_a_runs_folder_names_its_steps(tmp_path):
    with pytest.raises(reshard.UnsupportedError, match="It holds step-2/"):
        reshard.open(_case("fsdp", tmp_path)[0].parent)


def test_another_tools_metadata_is_passed_over(tmp_path):
    (tmp_path / "metadata.pkl").write_bytes(pickle.dumps({"world_size": 3}))
    torch.save(torch.nn.Linear(2, 3).state_dict(), tmp_path / "model.pt")
    assert reshard.open(tmp_path).model["weight"].shape == (3, 2)
