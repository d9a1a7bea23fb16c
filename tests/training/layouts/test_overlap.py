"""Tensors that share memory without being one tensor, as a source and as a target."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import reshard

_VIEWS = {
    "transposed": lambda z: z.t(),
    "slice": lambda z: z[1:3],
    "element": lambda z: z[2, 1],
    "conjugated": lambda z: z.conj(),
    "imaginary": lambda z: z.imag,
    "negated": lambda z: z.conj().imag,
    "bits": lambda z: z.view(torch.int64),
    "windows": lambda z: z.view(-1).unfold(0, 3, 1),
    "another storage": lambda z: torch.from_numpy(z.numpy()[::2]),
}
views = pytest.mark.parametrize("view", _VIEWS.values(), ids=_VIEWS)


def _state(view, seed):
    base = torch.randn(4, 4, dtype=torch.complex64, generator=torch.Generator().manual_seed(seed))
    return {"base": base, "imaginary": base.imag, "view": view(base)}


def _values(state):
    return {key: value.tolist() for key, value in state.items()}


def _read(tree):
    return {key: value.torch().tolist() for key, value in tree.items()}


@views
def test_each_verb_gives_a_view_its_own_values(tmp_path, view):
    state = _state(view, 0)
    reshard.save(tmp_path / "saved", state)
    reshard.save_async(tmp_path / "background", state, overlap=True).result()
    reshard.convert(state, tmp_path / "a.pt", as_is=True)
    for name in ("saved", "background", "a.pt"):
        assert _read(reshard.open(tmp_path / name)) == _values(state)
    assert _values(reshard.state_dict(state)) == _values(state)
    assert reshard.diff(state, tmp_path / "saved", as_is=True).equal
    for source in (state, tmp_path / "saved"):
        reshard.load(source, target := _state(view, 1))
        assert _values(target) == _values(state)


@views
def test_values_that_shared_memory_cannot_hold_are_refused(tmp_path, view):
    reshard.save(tmp_path, _state(view, 0) | {"view": _state(view, 2)["view"]})
    before = _values(target := _state(view, 1))
    with pytest.raises(reshard.MismatchError, match=r"overlaps|tied"):
        reshard.load(tmp_path, target)
    with pytest.raises(dcp.CheckpointException, match=r"overlaps|tied"):
        dcp.load(target, storage_reader=reshard.StorageReader(tmp_path), no_dist=True)
    assert _values(target) == before


def test_windows_that_overlap_each_other():
    target = {"windows": torch.zeros(5).unfold(0, 3, 1)}
    with pytest.raises(reshard.MismatchError, match="overlaps"):
        reshard.load({"windows": torch.arange(9.0).view(3, 3)}, target)


def test_columns_share_nothing_and_are_read_once(tmp_path, monkeypatch):
    monkeypatch.delattr("reshard.training.layouts.overlap.Rehearsal")
    saved, base = torch.rand(4, 6), torch.zeros(4, 6)
    reshard.save(tmp_path, dict(zip("qkv", saved.chunk(3, 1))))
    reshard.load(tmp_path, dict(zip("qkv", base.chunk(3, 1))))
    assert torch.equal(base, saved)


@pytest.mark.parametrize("agree", [True, False])
def test_an_optimizers_own_tensors_that_overlap(tmp_path, agree):
    def build(history, recent):
        optimizer = torch.optim.Optimizer((model := nn.Linear(1, 1)).parameters(), {})
        optimizer.state["shared"] = [history, recent]
        return {"model": model, "optimizer": optimizer}

    history, live = torch.arange(4.0), torch.zeros(4)
    recent = history[2:] if agree else -torch.ones(2)
    reshard.save(tmp_path, build(history, recent))
    reshard.load(tmp_path, target := build(live, live[2:]))
    found = target["optimizer"].state["shared"]
    assert [one.tolist() for one in found] == [history.tolist(), recent.tolist()]
    assert np.shares_memory(found[0].numpy(), found[1].numpy()) == agree
