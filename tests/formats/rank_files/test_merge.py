"""Plain values across ranks: replicas, differences, and pipeline stages."""

import argparse
import random
from functools import partial

import numpy as np
import pytest
import torch
from corpus import assert_same_bits
from rank_files import assert_weights, produce, target
from torch import nn

import reshard
from reshard.core.values import RankValues
from reshard.storage.local import LocalPlace

LEGACY = {"_use_new_zipfile_serialization": False}


class Settings:
    def __init__(self, seed):
        self.seed, self.itself = seed, self


def _opened(folder, values, name="rank{}.pt", **options):
    for rank, value in enumerate(values):
        torch.save(value, folder / name.format(rank), **options)
    return reshard.open(folder)


@pytest.mark.parametrize("options", [{}, LEGACY], ids=["zip", "legacy"])
def test_only_what_differs_stays_apart(options, tmp_path):
    def values(n):
        return {
            "tensor": torch.full((3,), float(n)),
            "view": torch.arange(9.0)[n : n + 3],
            "number": [1, True][n],
            "array": np.array([n, np.nan]),
            "generator": random.Random(n).getstate(),
            "by_shard": {f"shard{n}": 5},
            "object": Settings(n),
            "arguments": argparse.Namespace(rank=n, table=np.arange(3)),
        }

    saved = [{"same": values(0), "own": values(rank)} for rank in range(2)]
    checkpoint = _opened(tmp_path, saved, **options)
    assert not any(isinstance(value, RankValues) for value in checkpoint["same"].values())
    assert all(isinstance(value, RankValues) for value in checkpoint["own"].values())
    assert [t.numpy()[0] for t in checkpoint["own"]["tensor"]] == [0, 1]
    assert list(checkpoint["own"]["by_shard"]) == [{"shard0": 5}, {"shard1": 5}]


def _differing_at_the_end():
    first = torch.rand(300_000)
    return first, torch.cat([first[:-1], torch.tensor([2.0])])


def test_checksums_tell_large_tensors_apart_unread(tmp_path, monkeypatch):
    first, second = _differing_at_the_end()
    lengths, read = [], LocalPlace._read
    monkeypatch.setattr(LocalPlace, "_read", lambda p, a, b: lengths.append(b - a) or read(p, a, b))
    monkeypatch.delattr(LocalPlace, "reader")
    checkpoint = _opened(tmp_path, [{"same": first, "own": t.clone()} for t in (first, second)])
    assert sum(lengths) < first.nbytes / 2
    assert isinstance(checkpoint["own"], RankValues)
    assert_same_bits(checkpoint["same"].numpy(), first.numpy())


def test_large_tensors_without_checksums_are_compared_when_read(tmp_path):
    first, second = _differing_at_the_end()
    checkpoint = _opened(tmp_path, [{"same": first, "own": t} for t in (first, second)], **LEGACY)
    assert_same_bits(checkpoint["same"][5::7].astype("fp64").numpy(), first[5::7].double().numpy())
    with pytest.raises(reshard.MismatchError, match="different values"):
        checkpoint["own"].numpy()


def _replicas():
    models = []
    for rank in range(2):
        torch.manual_seed(0)
        models.append(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)))
        models[-1](torch.rand(5, 3) + rank)
    return models


@pytest.mark.parametrize("name", ["rank{}.pt", "checkpoint_{}.pt"])
def test_replicas_with_their_own_statistics_load(name, tmp_path):
    models = _replicas()
    _opened(tmp_path, [model.state_dict() for model in models], name)
    fresh = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    with pytest.warns(UserWarning, match="buffers"):
        reshard.load(tmp_path, fresh)
    torch.testing.assert_close(fresh.state_dict(), models[0].state_dict(), rtol=0, atol=0)


def test_a_parameter_that_differs_is_refused(tmp_path):
    saved = [target()[0].state_dict() for _ in range(2)]
    saved[1]["head.weight"][3, 3] += 1
    checkpoint = _opened(tmp_path, [{"model": weights} for weights in saved])
    with pytest.raises(reshard.ReshardError, match=r"head\.weight"):
        reshard.load(tmp_path, target()[0])
    with pytest.raises(reshard.ReshardError, match=r"head\.weight"):
        checkpoint.model["head.weight"]


@pytest.mark.parametrize("blank", [{}, None])
def test_state_gathered_on_rank_zero(blank, tmp_path):
    weights = target()[0].state_dict()
    checkpoint = _opened(tmp_path, [{"model": weights, "seen": 0}, {"model": blank, "seen": 1}])
    assert_weights(checkpoint, {f"model/{k}": v.numpy() for k, v in weights.items()})


def test_stages_keyed_by_position_never_merge(ranks, tmp_path):
    truth = ranks(3).run(produce, tmp_path, "pipeline")[0]
    checkpoint = reshard.open(tmp_path, model=target())
    assert_weights(checkpoint, truth)
    with pytest.raises(reshard.MismatchError, match="by position"):
        checkpoint.optimizer  # noqa: B018


def _stage(number, named):
    torch.manual_seed(number)
    stage = nn.ModuleDict({str(number): nn.Linear(2, 2)})
    optimizer = torch.optim.Adam(stage.named_parameters() if named else stage.parameters())
    stage[str(number)](torch.rand(2)).square().sum().backward()
    optimizer.step()
    return {"model": stage.state_dict(), "optimizer": optimizer.state_dict()}


def test_stages_of_one_shape_are_not_taken_for_replicas(tmp_path):
    checkpoint = _opened(tmp_path, [_stage(n, named=False) for n in range(2)], "stage{}.pt")
    assert set(checkpoint.model) == {"0.weight", "0.bias", "1.weight", "1.bias"}
    with pytest.raises(reshard.MismatchError, match="by position"):
        checkpoint.optimizer  # noqa: B018


def test_stages_merge_through_param_names(tmp_path):
    saved = [_stage(n, named=True) for n in range(2)]
    optimizer = _opened(tmp_path, saved, "{}.pt").optimizer
    (group,) = optimizer["param_groups"]
    assert group["params"] == ["0.weight", "0.bias", "1.weight", "1.bias"]
    expected = saved[1]["optimizer"]["state"][0]["exp_avg"].numpy()
    assert_same_bits(optimizer["state"]["1.weight"]["exp_avg"].numpy(), expected)


def test_an_idle_parameter_does_not_hide_that_files_are_of_two_steps(tmp_path):
    saved = [_stage(0, named=True) for _ in range(2)]
    saved[1]["optimizer"]["state"][1]["step"] += 1
    with pytest.raises(reshard.DamageError, match="the step of optimizer differs"):
        _opened(tmp_path, saved).model["0.weight"].numpy()


def test_slices_made_by_hand_join_by_split_dims(tmp_path):
    whole = nn.Linear(3, 4)
    nn.init.zeros_(whole.bias)
    halves = [{k: v.chunk(2)[n].clone() for k, v in whole.state_dict().items()} for n in range(2)]
    _opened(tmp_path, [{"model": half} for half in halves], "tp_rank_{}.pt")
    fresh = nn.Linear(3, 4)
    with pytest.raises(reshard.ReshardError, match="weight"):
        reshard.load(tmp_path, fresh)
    for verb in (partial(reshard.load, tmp_path, fresh), partial(reshard.open, tmp_path)):
        with pytest.raises(reshard.UnsupportedError, match="split_dims cannot be 0"):
            verb(split_dims=0)
    reshard.load(tmp_path, fresh, split_dims={"*": 0})
    torch.testing.assert_close(fresh.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_moments_of_slices_join_by_name_and_never_by_position(tmp_path):
    whole, moment = torch.randn(3, 4), torch.randn(3, 4)
    for key in ("w", 0):
        saved = [
            {
                "model": {"w": part.clone()},
                "optimizer": {
                    "state": {key: {"exp_avg": held.clone(), "step": torch.tensor(2.0)}},
                    "param_groups": [{"params": [key]}],
                },
            }
            for part, held in zip(whole.chunk(2, 1), moment.chunk(2, 1))
        ]
        assert "split_dims=" in _opened(tmp_path, saved)._source.index.notes[-1]
        checkpoint = reshard.open(tmp_path, split_dims={"*": 1})
        assert torch.equal(checkpoint.model["w"].torch(), whole)
        if key:
            assert torch.equal(checkpoint.optimizer["state"]["w"]["exp_avg"].torch(), moment)
    with pytest.raises(reshard.MismatchError, match="keyed by position"):
        _ = checkpoint.optimizer
