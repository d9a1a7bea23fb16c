"""Framework checkpoints beyond the corpus, and comparing an opened one with its truth."""

import tarfile

import torch
from corpus import REPOSITORY, assert_same_bits

import reshard


def variant(name, folder):
    """Unpack a case of fixtures/make_frameworks.py: its path, and its live tensors."""
    with tarfile.open(REPOSITORY / "tests/fixtures/frameworks.tar.xz") as archive:
        wanted = [entry for entry in archive if entry.name.startswith(f"{name}/")]
        archive.extractall(folder, wanted, filter="data")
    return folder / name / "checkpoint", torch.load(folder / name / "truth.pt")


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
