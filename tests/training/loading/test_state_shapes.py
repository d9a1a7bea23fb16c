"""What becomes of optimizer state follows from its shape and its strides, and not from its name."""

import pytest
import torch
from torch import nn
from wrapped import assert_resumes, mlp, torch_save, train

import reshard

writers = pytest.mark.parametrize("save", [reshard.save, torch_save])


class Rule(torch.optim.Optimizer):
    def __init__(self, parameters, rule):
        super().__init__(parameters, {"lr": 0.1})
        self.rule = rule

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(self.rule(parameter.grad, self.state[parameter]), alpha=0.1)


def _ruled(model, rule):
    return {"model": model, "optimizer": Rule(model.parameters(), rule)}


def _like_counters(grad, state):
    return sum(state.setdefault(k, torch.zeros_like(grad)).lerp_(grad, 0.1) for k in ("mu", "step"))


def _history(grad, state):
    state["past"] = [*state.get("past", [])[-2:], grad.clone()]
    return sum(state["past"])


def _by_row(grad, state):
    state.setdefault("calls", torch.zeros(1)).add_(1)
    rows = (
        state["calls"].item() * grad.square().mean(-1, keepdim=True)
        if grad.ndim > 1
        else grad.square()
    )
    return grad / state.setdefault("rows", torch.ones_like(rows)).lerp_(rows, 0.1)


def _under_fsdp2(folder):
    for rule in (_like_counters, _history, _by_row):
        assert_resumes(folder / rule.__name__, lambda seed, r=rule: _ruled(mlp(seed, True), r))


def test_sharded_state_comes_back_sharded(ranks, tmp_path):
    ranks(2).run(_under_fsdp2, tmp_path)


def _unshaped(source):
    with pytest.raises(reshard.UnsupportedError, match="rows is not shaped like its parameter"):
        reshard.load(source, _ruled(mlp(1, True), _by_row))


def test_whole_state_of_another_shape_is_not_sharded_by_guess(ranks, tmp_path):
    train(*(saved := _ruled(mlp(0), _by_row)).values(), range(1))
    reshard.save(tmp_path, saved)
    ranks(2).run(_unshaped, tmp_path)


class Projector:
    def __init__(self, basis):
        self.basis = basis


def _by_columns(grad, state):
    if grad.ndim > 1 and not state:
        square, tall = (torch.rand(n, 4).t() for n in (4, 2))
        state |= {"square": square, "tall": tall, "in": [square * 2], "object": Projector(tall * 2)}
    return grad


@writers
@pytest.mark.parametrize("stepped", [False, True])
def test_state_gets_back_its_own_strides(tmp_path, save, stepped):
    saved, target = (_ruled(mlp(seed), _by_columns) for seed in (0, 1))
    train(*saved.values(), range(1))
    if stepped:
        target["optimizer"].state[target["model"][0].weight]["square"] = torch.zeros(4, 4)
    save(tmp_path / "a", saved)
    reshard.load(tmp_path / "a", target, allow=[Projector])
    old, new = (one["optimizer"].state[one["model"][0].weight] for one in (saved, target))
    assert new.keys() == old.keys()
    old, new = ([s["square"], s["tall"], s["in"][0], s["object"].basis] for s in (old, new))
    torch.testing.assert_close(new, old, rtol=0, atol=0, check_stride=True)


@writers
@pytest.mark.parametrize("kind", [torch.optim.Adam, lambda one: Rule(one, _like_counters)])
@pytest.mark.parametrize("order", [1, -1])
def test_state_that_lay_like_its_parameter_lies_like_the_targets(tmp_path, save, kind, order):
    formats = (torch.channels_last, torch.contiguous_format)[::order]
    old, new = (nn.Conv2d(2, 3, 2, bias=False).to(memory_format=one) for one in formats)
    old.weight.grad = torch.rand_like(old.weight)
    (stepped := kind(old.parameters())).step()
    save(tmp_path / "a", {"model": old, "optimizer": stepped})
    reshard.load(tmp_path / "a", {"model": new, "optimizer": (fresh := kind(new.parameters()))})
    torch.testing.assert_close(fresh.state[new.weight], stepped.state[old.weight], rtol=0, atol=0)
    assert {one.stride() for one in fresh.state[new.weight].values() if one.ndim} == {
        new.weight.stride()
    }


def test_the_counters_of_a_scalar_parameter_stay_in_float32():
    def build(dtype):
        scale = nn.Parameter(torch.ones((), dtype=dtype))
        return {"scale": scale, "optimizer": torch.optim.NAdam([scale])}

    (saved := build(torch.float32))["scale"].grad = torch.ones(())
    saved["optimizer"].step()
    with pytest.warns(UserWarning, match="lost precision"):
        reshard.load(saved, target := build(torch.bfloat16))
    (state,) = target["optimizer"].state.values()
    assert [key for key in state if state[key].dtype == torch.float32] == ["step", "mu_product"]


def test_a_history_of_all_parameters_is_tied_to_their_order(tmp_path):
    def build(order):
        parameters = list((model := mlp(0)).parameters())[::order]
        return {"model": model, "optimizer": torch.optim.LBFGS(parameters, max_iter=2)}

    def loss():
        (value := saved["model"](torch.ones(4)).square().sum()).backward()
        return value

    (saved := build(1))["optimizer"].step(loss)
    reshard.save(tmp_path, saved)
    with pytest.raises(
        reshard.MismatchError, match=r"state\.0\.weight\.d\b.*depends on that order"
    ):
        reshard.load(tmp_path, build(-1))


def _factored(grad, state):
    if grad.ndim > 1:
        state |= {"s": grad.sum(0), "q": grad.sum(1)}
    return grad


def _low_rank(grad, state):
    state |= {"u": torch.ones(len(grad), 2), "m": torch.ones(2, grad[0].numel())}
    return grad


@pytest.mark.parametrize("rule", [_factored, _low_rank])
def test_factors_fit_their_parameter_by_position(tmp_path, rule):
    assert_resumes(tmp_path, lambda seed: _ruled(mlp(seed), rule), save=torch_save)


def _adam(dtype, gradient=None):
    optimizer = torch.optim.Adam((model := nn.Linear(4, 4).to(dtype)).parameters())
    for parameter in model.parameters() if gradient else ():
        parameter.grad = torch.full_like(parameter, gradient)
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.mark.filterwarnings("ignore:.*lost precision")
def test_second_moments_do_not_vanish_beside_first_ones():
    with pytest.raises(reshard.MismatchError, match=r"weight\.exp_avg_sq .* zero in float16"):
        reshard.load(_adam(torch.float32, 1e-3), target := _adam(torch.float16))
    assert not target["optimizer"].state
    for dtype, gradient in ((torch.float16, 1), (torch.float16, 1e-9), (torch.bfloat16, 1e-3)):
        reshard.load(_adam(torch.float32, gradient), target := _adam(dtype))
        state = target["optimizer"].state[target["model"].weight]
        assert torch.equal(state["exp_avg"] != 0, state["exp_avg_sq"] != 0)


@pytest.mark.parametrize("form", ["without groups", "flat"])
def test_convert_casts_no_moments(tmp_path, form):
    saved = reshard.state_dict(_adam(torch.float32, 1e-3))
    moments = saved["optimizer"]["state"]
    if form == "flat":
        flat = {f"optimizer.state.{n}.{k}": v for n in moments for k, v in moments[n].items()}
        reshard.convert(saved["model"] | flat, tmp_path / "a.pt", dtype="float16", as_is=True)
        found = torch.load(tmp_path / "a.pt")["optimizer.state.weight.exp_avg_sq"]
    else:
        options = {"drop": "optimizer.param_groups", "dtype": "float16", "as_is": True}
        reshard.convert(saved, tmp_path / "a.pt", **options)
        found = torch.load(tmp_path / "a.pt")["optimizer"]["state"]["weight"]["exp_avg_sq"]
    assert torch.equal(found, moments["weight"]["exp_avg_sq"])


@pytest.mark.parametrize("verb", [reshard.save, reshard.load])
def test_arguments_in_torch_save_s_order_are_told_the_right_one(verb, tmp_path):
    with pytest.raises(reshard.UnsupportedError, match="The path comes first"):
        verb({"weight": torch.ones(2)}, tmp_path / "a")
