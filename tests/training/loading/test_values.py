"""Everything in a state that is neither weights nor an optimizer."""

import argparse
import collections
import dataclasses
import datetime
import pathlib
import random

import live
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import reshard


class Holder:
    def __init__(self, content):
        self.content = content

    def state_dict(self):
        return self.content

    def load_state_dict(self, content):
        self.content = content


@dataclasses.dataclass
class Config:
    width: int


VALUES = {
    "integer keys": {1: "a", 2: {3: None}, "1": True},
    "grown": [1, [2, 3], {"k": (4, 5.5)}],
    "empty": {"dict": {}, "list": [], "tuple": ()},
    "dots": {"a.b": 1, "a": {"b": 2}},
    "collections": [collections.OrderedDict(z=1, a=2), collections.deque([1], 3), {1, 2}, b"\xff"],
    "counter": collections.Counter({30: 1}),
    "torch": [torch.bfloat16, torch.Size([2, 3]), torch.device("cpu")],
    "objects": [pathlib.Path("/a"), datetime.date(2020, 1, 2), argparse.Namespace(lr=0.1)],
    "numpy": np.float32(1.5),
}


def _types(node):
    children = node.values() if isinstance(node, dict) else node if type(node) is list else ()
    return type(node), [_types(child) for child in children]


@pytest.mark.parametrize("key", VALUES)
def test_structure_comes_from_the_checkpoint(tmp_path, key):
    reshard.save(tmp_path, {"value": VALUES[key], "object": Holder({"in": VALUES[key]})})
    target = {"value": {0: "stale"}, "object": (holder := Holder({"in": [0], "stale": 1}))}
    reshard.load(tmp_path, target)
    assert target["object"] is holder
    for found in (target["value"], holder.content["in"]):
        assert found == VALUES[key] and _types(found) == _types(VALUES[key])
    assert holder.content.keys() == {"in"}


def test_tensors_are_filled_in_place_and_placeholders_replaced(tmp_path):
    saved = {"t": torch.arange(4.0), "in": {"a": torch.ones(2), "n": 3}, "log": [torch.ones(1)] * 2}
    reshard.save(tmp_path, saved | {"array": np.arange(3)})
    t, a = torch.zeros(4), torch.zeros(2)
    target = {"t": t, "in": {"a": a, "n": 0}, "log": [], "array": None}
    reshard.load(tmp_path, target)
    assert target["t"] is t and target["in"]["a"] is a
    assert np.array_equal(target.pop("array"), np.arange(3))
    torch.testing.assert_close(target, saved, rtol=0, atol=0)


def test_a_container_of_tensors_and_counters_is_filled_whole(tmp_path):
    saved = {"rows": torch.ones(2), "position": 5, "recent": [1, 2], "by": {"task": 3}}
    reshard.save(tmp_path, {"replay": saved, "settings": {"size": 8}})
    replay = {"rows": (rows := torch.zeros(2)), "position": 0, "recent": (recent := []), "old": 1}
    reshard.load(tmp_path, state := {"replay": replay, "settings": (defaults := {"size": 0})})
    assert state["replay"] is replay and replay["rows"] is rows and replay["recent"] is recent
    torch.testing.assert_close(replay, saved, rtol=0, atol=0)
    assert (state["settings"], defaults) == ({"size": 8}, {"size": 0})


def test_integer_keys_that_stock_dcp_turned_into_strings_come_back(tmp_path):
    saved, target = (
        torch.optim.lr_scheduler.MultiStepLR(live.build()["optimizer"], milestones)
        for milestones in ([2, 4], [9])
    )
    dcp.save({"scheduler": saved}, checkpoint_id=tmp_path, no_dist=True)
    reshard.load(tmp_path, {"scheduler": target})
    assert target.milestones == saved.milestones
    assert type(target.milestones) is collections.Counter


class Remembering(nn.Linear):
    def __init__(self, history):
        super().__init__(2, 2)
        self.history = history

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, history):
        self.history = history


@pytest.mark.parametrize("history", [torch.arange(9.0), {"seen": [1, 2], 5: torch.ones(3)}])
@pytest.mark.parametrize("saver", [reshard.save, lambda path, m: torch.save(m.state_dict(), path)])
def test_extra_state_that_grew_is_handed_over_whole(tmp_path, history, saver):
    saver(tmp_path / "c", nn.Sequential(Remembering(history)))
    reshard.load(tmp_path / "c", target := nn.Sequential(Remembering(torch.zeros(1))))
    torch.testing.assert_close(target[0].history, history, rtol=0, atol=0)


def test_an_object_is_announced_refused_and_then_allowed(tmp_path):
    with pytest.warns(UserWarning, match="allow="):
        reshard.save(tmp_path, {"config": Config(3), "step": 5})
    target = {"config": None, "step": 0}
    with pytest.raises(reshard.UnsupportedError, match=r"allow=\[Config\]"):
        reshard.load(tmp_path, target)
    assert target == {"config": None, "step": 0}
    with pytest.raises(reshard.UnsupportedError, match=r"allow=\[Config\]"):
        reshard.load(tmp_path, target, allow=[int])
    for odd in (True, "Config", [dict.keys]):
        with pytest.raises(reshard.UnsupportedError, match="allow= takes classes"):
            reshard.load(tmp_path, target, allow=odd)
    reshard.load(tmp_path, dict(target), allow=Config)
    reshard.load(tmp_path, target, allow=[Config])
    assert target == {"config": Config(3), "step": 5}


def test_an_entry_that_matches_nothing_is_an_error_however_lenient(tmp_path):
    reshard.save(tmp_path, {"trainer": {"step": 5}})
    with pytest.raises(reshard.MismatchError, match=r"trainer\.step"):
        reshard.load(tmp_path, {"step": 0}, strict=False)
    reshard.load(tmp_path, target := {"step": 0}, at={"step": "trainer.step"})
    assert target == {"step": 5}


def _differing(path):
    rank = dist.get_rank()
    for value in (rank, torch.full((3,), float(rank))):
        with pytest.raises(reshard.MismatchError, match=r"(?s)seen.*PerRank"):
            reshard.save(path, {"seen": value})
    reshard.save(path, {"seen": rank}, replicas="first")
    reshard.load(path, target := {"seen": None})
    assert target == {"seen": 0}


def test_one_key_with_different_values_by_rank(ranks, tmp_path):
    ranks(3).run(_differing, tmp_path)


def _per_rank_save(path):
    rank = dist.get_rank()
    pairs = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    state = {
        "loader": reshard.PerRank(Holder({"at": rank, "order": torch.arange(rank + 1)})),
        "by_pair": reshard.PerRank(rank // 2, group=pairs[rank % 2]),
        "rng": reshard.RNG(),
    }
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(rank)
    reshard.save(path, state)
    draws = random.random(), np.random.rand(), torch.rand(1)
    state["loader"].value.content = state["by_pair"].value = None
    reshard.load(path, state)
    assert draws == (random.random(), np.random.rand(), torch.rand(1))
    assert state["by_pair"].value == rank // 2
    torch.testing.assert_close(
        state["loader"].value.content, {"at": rank, "order": torch.arange(rank + 1)}
    )
    with pytest.raises(reshard.MismatchError, match="PerRank"):
        reshard.load(path, {"by_pair": None})


def _per_rank_resize(path):
    def load(**options):
        reshard.load(path, {"loader": (marked := reshard.PerRank("mine", **options))})
        return marked.value

    with pytest.raises(reshard.MismatchError, match=r"(?s)4 ranks.*on_resize"):
        load()
    assert load(on_resize="fresh") == "mine"
    assert load(on_resize=lambda saved: [int(one["order"].sum()) for one in saved]) == [0, 1, 3, 6]
    before = torch.get_rng_state()
    with live.warns_once("not restored"):
        reshard.load(path, {"rng": reshard.RNG()})
    assert torch.equal(torch.get_rng_state(), before)


def test_per_rank_values_return_to_their_rank_or_follow_the_policy(ranks, tmp_path):
    ranks(4).run(_per_rank_save, tmp_path)
    ranks(2).run(_per_rank_resize, tmp_path)


def test_saving_draws_no_random_numbers(tmp_path):
    class Drawing(Holder):
        def state_dict(self):
            return {"seed": torch.rand(1)}

    state = live.trained() | {"loader": Drawing(None), "rng": reshard.RNG()}
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    for call in (reshard.save, reshard.load):
        call(tmp_path, state)
        now = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        assert now == before


def _sharded_inside_an_object(path, saving):
    state = live.trained("fsdp2") if saving else live.build("fsdp2", seed=1)
    holder = Holder({"shadow": state["model"].state_dict()})
    (reshard.save if saving else reshard.load)(path, {"ema": holder})
    return {
        name: tensor.full_tensor()
        for name, tensor in holder.content["shadow"].items()
        if "w" in name
    }


def test_dtensors_inside_a_stateful_object_are_resharded(ranks, tmp_path):
    expected = ranks(2).run(_sharded_inside_an_object, tmp_path, True)[0]
    live.assert_same(ranks(3).run(_sharded_inside_an_object, tmp_path, False)[0], expected)
