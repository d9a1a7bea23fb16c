"""An optimizer keeps its own tensors through a load, whatever their shape and their place."""

import copy

import live
import pytest
import torch
from torch import nn

import reshard
from reshard.core import tree


class Unusual(torch.optim.Optimizer):
    """Keeps a moment for each row, a history that grows, and a dict that is no parameter's."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        shared = self.state["shared"]
        shared["calls"] = shared.get("calls", 0) + 1
        shared.setdefault("total", torch.zeros(2)).add_(1)
        for group in self.param_groups:
            for parameter in group["params"]:
                state, rows = self.state[parameter], parameter.grad.square().mean(-1, True)
                state.setdefault("rows", torch.ones_like(rows)).lerp_(rows, 0.1)
                state.setdefault("nested", [torch.zeros(())])[0].add_(rows.sum())
                state["history"] = torch.rand(shared["calls"] + 6)
                parameter -= group["lr"] * parameter.grad / state["rows"].sqrt() / shared["calls"]


class Custom(torch.optim.NAdam):
    def load_state_dict(self, saved):
        super().load_state_dict(saved)


KINDS = {
    "betas": lambda p, lr: torch.optim.Adam(p, lr, (torch.tensor(0.9), torch.tensor(0.99))),
    "fused": lambda p, lr: torch.optim.AdamW(p, lr, fused=True),
    "factored": torch.optim.Adafactor,
    "ASGD": torch.optim.ASGD,
    "custom": Custom,
    "unusual": Unusual,
}


def _build(kind, seed=0, rates=({}, {})):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    groups = [{"params": layer.parameters(), **rate} for layer, rate in zip(model, rates)]
    return {"model": model, "optimizer": KINDS[kind](groups, torch.tensor(0.125))}


def _step(state, count=1):
    for _ in range(count):
        state["optimizer"].zero_grad()
        state["model"](torch.ones(3)).square().sum().backward()
        state["optimizer"].step()
    return state


def _held(state):
    leaves = tree.leaves([state["optimizer"].state_dict(), state["model"].state_dict()])
    return {path: leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor | int | float)}


def _addresses(state):
    found = _held(state).items()
    return {at: t.data_ptr() for at, t in found if torch.is_tensor(t) and "history" not in at}


@pytest.mark.parametrize("writer", ["reshard", "torch"])
@pytest.mark.parametrize("kind", KINDS)
def test_going_back_fills_every_tensor_in_place(tmp_path, kind, writer):
    state, path = _step(_build(kind), 2), tmp_path / "a"
    if writer == "torch":
        torch.save({key: value.state_dict() for key, value in state.items()}, path)
    else:
        reshard.save(path, state)
    expected, addresses = copy.deepcopy(_held(state)), _addresses(state)
    alive = _held(state)  # so that no new tensor can get an old one's address
    _step(state)["optimizer"].param_groups[0]["lr"].mul_(0.5)
    later = copy.deepcopy(_held(state))
    with pytest.raises(reshard.MismatchError, match="absent"):
        reshard.load(path, state | {"absent": 0})
    live.assert_same(_held(state), later)
    reshard.load(path, state)
    live.assert_same(_held(state), expected)
    assert _addresses(state) == addresses and alive
    reshard.load(path, fresh := _build(kind, seed=1))
    live.assert_same(_step(fresh)["model"].state_dict(), _step(state)["model"].state_dict())


@pytest.mark.parametrize("kind", ["betas", "custom"])
@pytest.mark.parametrize("rate", [0.5, torch.tensor(0.5)])
def test_groups_that_share_a_tensor_get_their_own_rates(kind, rate):
    target = _build(kind)
    shared = target["optimizer"].param_groups[0]["lr"]
    reshard.load(_build(kind, rates=({"lr": rate}, {"lr": rate / 2})), target)
    first, second = (group["lr"] for group in target["optimizer"].param_groups)
    assert first is shared and (first.item(), second.item()) == (0.5, 0.25)


def test_state_of_no_parameter_does_not_outlive_a_load():
    reshard.load(_build("unusual"), target := _step(_build("unusual")))
    assert not target["optimizer"].state


class Halving:
    def __init__(self, optimizer):
        self.rate = optimizer.param_groups[0]["lr"]

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, saved):
        vars(self).update(saved)


@pytest.mark.parametrize("per_rank", [False, True])
def test_a_scheduler_goes_on_holding_the_rate(tmp_path, per_rank):
    saved, target = _step(_build("betas")), _step(_build("betas"))
    optimizer, addresses = target["optimizer"], _addresses(target)
    for state in (saved, target):
        state["scheduler"] = Halving(state["optimizer"])
        if per_rank:
            state["optimizer"] = reshard.PerRank(state["optimizer"])
    saved["scheduler"].rate /= 2
    reshard.save(tmp_path, saved)
    reshard.load(tmp_path, target)
    target["scheduler"].rate /= 2
    assert optimizer.param_groups[0]["lr"] == 0.125 / 4
    assert _addresses(target | {"optimizer": optimizer}) == addresses
