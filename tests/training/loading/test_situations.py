"""Old checkpoints as stock PyTorch wrote them, into new layouts, bit for bit."""

import live
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import torch_save_to_dcp
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType

import reshard


def _raw(state):
    return {key: part.state_dict() for key, part in state.items()}


def _one_file(state, folder):
    if dist.get_rank() == 0:
        torch.save(_raw(state), folder / "full.pt")


def _converted(state, folder):
    if dist.get_rank() == 0:
        torch.save(_raw(state), folder / "full.pt")
        torch_save_to_dcp(folder / "full.pt", folder)
        (folder / "full.pt").unlink()


def _sharded_tensors(state, folder):
    model, optimizer = state.values()
    with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        shards = {"model": model.state_dict(), "optim": FSDP.optim_state_dict(model, optimizer)}
    torch.save(shards, folder / f"part-{dist.get_rank()}.bin")


def _dtensors(state, folder):
    for key, part in _raw(state).items():
        torch.save(part, folder / f"{key}_world_size_4_rank_{dist.get_rank()}.pt")


def _raw_dcp(state, folder):
    dcp.save(_raw(state), checkpoint_id=folder)


def _write(layout, writer, folder):
    state = live.trained(layout)
    globals()[writer](state, folder)
    dist.barrier()
    return live.values(state), live.train(state, [2, 3])


def _resume(layout, folder, values, losses):
    reshard.load(folder, state := live.build(layout, seed=1))
    live.assert_same(live.values(state), values)
    assert live.train(state, [2, 3]) == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize(
    ("source", "writer", "target", "size"),
    [
        ("plain", "_converted", "fsdp2", 3),
        ("ddp", "_one_file", "fsdp1_tp", 4),
        ("fsdp1", "_sharded_tensors", "fsdp2", 3),
        ("fsdp1", "_sharded_tensors", "fsdp2_tp", 2),
        ("fsdp2_tp", "_dtensors", "fsdp1", 3),
        ("ddp", "_raw_dcp", "fsdp2_tp", 2),
        ("stacked_wrappers", "_raw_dcp", "zero", 3),
    ],
)
def test_training_continues(ranks, tmp_path, source, writer, target, size):
    expected = ranks(4).run(_write, source, writer, tmp_path)[0]
    ranks(size).run(_resume, target, tmp_path, *expected)


def _bare(path, expected):
    state = live.build("fsdp1", seed=1)
    reshard.load(path, {"model": state["model"]})
    live.assert_same(live.values(state), expected)
    with live.refused(state, "optimizer", "nothing in the checkpoint"):
        reshard.load(path, state, strict=False)


def test_a_bare_state_dict_and_its_dcp(ranks, tmp_path):
    model = live.trained()["model"]
    torch.save(model.state_dict(), tmp_path / "bare.pt")
    torch_save_to_dcp(tmp_path / "bare.pt", tmp_path / "dcp")
    expected = {f"model/{name}": value for name, value in model.state_dict().items()}
    for path in ("bare.pt", "dcp"):
        ranks(3).run(_bare, tmp_path / path, expected)


def _unsorted(folder):
    mesh = dist.device_mesh.DeviceMesh("cpu", [2, 0, 1])
    model = dist.fsdp.fully_shard(live.build()["model"], mesh=mesh)
    torch.save(model.state_dict(), folder / f"{dist.get_rank()}.pt")


def test_files_of_a_mesh_whose_ranks_are_out_of_order_are_refused(ranks, tmp_path):
    ranks(3).run(_unsorted, tmp_path)
    with live.refused(state := live.build(), "out of order"):
        reshard.load(tmp_path, state["model"])
