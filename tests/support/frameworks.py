"""Framework checkpoints beyond the corpus, and comparing an opened one with its truth."""

import json
import tarfile
import tempfile
from functools import cache
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from corpus import REPOSITORY, assert_same_bits
from safetensors.torch import load_file
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import WriteItemType

import reshard


def variant(name, folder, fixture="frameworks"):
    """Unpack a case of fixtures/make_FIXTURE.py: its path, and its live tensors."""
    with tarfile.open(REPOSITORY / f"tests/fixtures/{fixture}.tar.xz") as archive:
        wanted = [entry for entry in archive if entry.name.startswith(f"{name}/")]
        archive.extractall(folder, wanted, filter="data")
    return folder / name / "checkpoint", torch.load(folder / name / "truth.pt")


@cache
def _megatron_runs():
    folder = tempfile.TemporaryDirectory()
    for name in "megatron", "megatron_runs":
        with tarfile.open(REPOSITORY / f"tests/fixtures/{name}.tar.xz") as archive:
            archive.extractall(folder.name, filter="data")
    return folder


def megatron_run(name):
    """A save by Megatron's distributed optimizer: its path, and its live tensors. Read only."""
    case = Path(_megatron_runs().name, name)
    (truth,) = case.glob("truth.*")
    return case / "checkpoint", (torch.load if truth.suffix == ".pt" else load_file)(truth)


def blank(weights):
    """A module with parameters of these names and shapes."""
    model = torch.nn.Module()
    for name, value in weights.items():
        *parents, last = name.split(".")
        owner = model
        for part in parents:
            if not hasattr(owner, part):
                owner.add_module(part, torch.nn.Module())
            owner = getattr(owner, part)
        owner.register_parameter(last, torch.nn.Parameter(torch.zeros(value.shape)))
    return model


class _ByLayer(dcp.DefaultSavePlanner):
    """Writes each layer of a stack as a chunk of its own, as Megatron's layers do."""

    def create_local_plan(self):
        plan = super().create_local_plan()
        for item in [item for item in plan.items if ".layers." in item.index.fqn]:
            plan.items.remove(item)
            layers, *rest = item.tensor_data.size
            for layer in range(layers):
                at = torch.Size([layer] + [0] * len(rest))
                chunk = ChunkStorageMetadata(at, torch.Size([1, *rest]))
                data = type(item.tensor_data)(chunk, item.tensor_data.properties, (layers, *rest))
                index = MetadataIndex(item.index.fqn, at)
                plan.items.append(type(item)(index, WriteItemType.SHARD, tensor_data=data))
        return plan

    def lookup_object(self, index):
        whole = self.state_dict[index.fqn]
        return whole[index.offset[0], None].clone() if ".layers." in index.fqn else whole


def save_megatron(folder, items, common):
    dcp.save(items, checkpoint_id=folder, planner=_ByLayer(flatten_state_dict=False), no_dist=True)
    torch.save(common, folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    return folder


def index_of(path, **hints):
    return reshard.open(path, **hints)._source.index


def assert_weights(checkpoint, expected):
    assert checkpoint.model.keys() == expected.keys()
    for name, value in expected.items():
        torch.testing.assert_close(checkpoint.model[name].torch(), value, rtol=0, atol=0, msg=name)


def assert_truth(checkpoint, truth):
    """`truth` has `model/<name>` and `optim/<name>/<state>`."""
    weights = {key[6:]: value for key, value in truth.items() if key.startswith("model/")}
    assert_weights(checkpoint, weights)
    for key, value in truth.items():
        if key.startswith("optim/"):
            _, name, kind = key.split("/")
            assert_same_bits(checkpoint.optimizer["state"][name][kind].numpy(), value.numpy(), key)


def edit(file, change):
    """Rewrite a torch.save file that holds only plain data."""
    saved = torch.load(file, weights_only=False)
    change(saved)
    torch.save(saved, file)
