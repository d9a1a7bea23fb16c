"""Weights that are numpy arrays are tensors to every verb. Arrays in values stay arrays."""

import pickle

import live
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import reshard


def _model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))


def _arrays():
    return {k: v.numpy().copy(order="F") for k, v in _model(0).state_dict().items()}


@pytest.fixture(params=["pickle", "torch.save"])
def written(request, tmp_path):
    def write(value):
        with open(tmp_path / "a.pkl", "wb") as file:
            (pickle.dump if request.param == "pickle" else torch.save)(value, file)
        return tmp_path / "a.pkl"

    return write


def test_every_verb_takes_them(written, tmp_path):
    expected = _model(0).state_dict()
    path = written({"model": _arrays(), "__author__": "someone", "losses": np.ones(500)})
    reshard.load(path, target := _model(1))
    live.assert_same(target.state_dict(), expected)
    live.assert_same({k: v.torch() for k, v in reshard.open(path).model.items()}, expected)
    reshard.convert(path, tmp_path / "b.safetensors")
    live.assert_same(load_file(tmp_path / "b.safetensors"), expected)
    reshard.convert(path, tmp_path / "b.pt")
    live.assert_same(torch.load(tmp_path / "b.pt", weights_only=False)["model"], expected)
    path = written(_arrays())
    assert not reshard.diff(path, tmp_path / "b.safetensors").differences
    assert len(reshard.diff(path, _model(1).state_dict()).differences) == 2


def test_names_need_not_be_torchs(written):
    blobs = {"conv1_w": np.ones((2, 2), "f4"), "conv1_b": np.zeros(2, "f4")}
    assert reshard.open(written({"blobs": blobs})).model.keys() == blobs.keys()


def test_arrays_in_values_stay_arrays(written, tmp_path):
    values = {
        "legacy": np.random.RandomState(0).get_state(),
        "philox": np.random.Philox(0).state,
        "statistics": {"mean": np.ones(3), "count": 2},
    }
    path = written({"model": _arrays()} | values)
    reshard.load(path, state := dict.fromkeys([*values, "model"]))
    for found in (state, reshard.open(path)):
        for key, value in (values | {"model": _arrays()}).items():
            np.testing.assert_equal(found[key], value)
        assert type(found["model"]["0.weight"]) is type(found["statistics"]["mean"]) is np.ndarray
