"""Optimizer state: the inputs on which other tools go wrong."""

import copy
from collections import OrderedDict

import live
import pytest
import tinylm
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import reshard


def _round_trip(path, source, target, **options):
    reshard.save(path, source)
    return reshard.load(path, target, **options)


def _with(model, optimizer):
    return {"model": model, "optimizer": optimizer}


def test_a_fresh_optimizer_takes_no_hidden_step(tmp_path):
    saved, target, untouched = live.build(), live.trained(), live.build()
    _round_trip(tmp_path, saved, target)
    assert not saved["optimizer"].state and not target["optimizer"].state
    losses = live.train(untouched, range(3))
    assert live.train(saved, range(3)) == live.train(target, range(3)) == losses
    live.assert_same(live.values(target), live.values(untouched))


def test_gradients_do_not_get_in_the_way(tmp_path):
    saved, target = live.trained(), live.build(seed=1)
    tinylm.loss(target["model"], 0).backward()
    gradient = target["model"].head.weight.grad.clone()
    _round_trip(tmp_path, saved, target)
    live.assert_same(live.values(target), live.values(saved))
    assert torch.equal(target["model"].head.weight.grad, gradient)


def _with_unused(seed):
    model = tinylm.build(seed)
    model.unused = nn.Parameter(torch.randn(3))
    return _with(model, tinylm.adamw(model))


def test_absent_state_stays_absent(tmp_path):
    saved, target = _with_unused(0), _with_unused(1)
    live.train(saved, range(2))
    target["model"].unused.grad = torch.ones(3)
    target["optimizer"].step()
    _round_trip(tmp_path, saved, target)
    live.assert_same(live.values(target), live.values(saved))
    assert target["model"].unused not in target["optimizer"].state


def test_a_layer_frozen_after_training_keeps_its_moments(tmp_path):
    saved, target = live.trained(), live.build(seed=1)
    for state in (saved, target):
        state["model"].blocks[0].requires_grad_(False)
    _round_trip(tmp_path, saved, target)
    assert "optim/blocks.0.up.weight/exp_avg" in live.values(target)
    live.assert_same(live.values(target), live.values(saved))


@pytest.mark.parametrize("by_id", [False, True])
def test_a_frozen_parameter_that_the_saved_groups_lack_is_not_missing(tmp_path, by_id):
    model, other = tinylm.build(), tinylm.build(1)
    for one in (model, other):
        one.embed.requires_grad_(False)
    saved = _with(model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad]))
    target = _with(other, torch.optim.AdamW(other.parameters()))
    live.train(saved, range(2))
    source = {key: value.state_dict() for key, value in saved.items()} if by_id else saved
    assert reshard.load(source, target).missing == []
    live.assert_same(live.values(target), live.values(saved))


def test_every_group_field_is_restored_and_new_ones_keep_their_default(tmp_path):
    saved, target = live.trained(), live.build(seed=1)
    torch.optim.lr_scheduler.StepLR(saved["optimizer"], 1, gamma=0.5)
    for group in saved["optimizer"].param_groups:
        group.update(name="mine", foreach=False)
        del group["maximize"]
    for group in target["optimizer"].param_groups:
        group.update(foreach=True, maximize=True)
    _round_trip(tmp_path, saved, target)
    for group in live.settings(target):
        assert (group["initial_lr"], group["name"]) == (0.01, "mine")
        assert group["foreach"] and group["maximize"]
    torch.optim.lr_scheduler.StepLR(target["optimizer"], 1, last_epoch=2)


def _three_groups(lr):
    state = live.build()
    state["optimizer"].add_param_group({"params": [], "lr": lr})
    return state


def test_an_empty_group_survives(tmp_path):
    saved, target = _three_groups(0.5), _three_groups(0.25)
    _round_trip(tmp_path, saved, target)
    assert live.settings(target) == live.settings(saved)


def _chunks(seed, cut):
    """Two pipeline chunks, under the names of the whole model."""
    torch.manual_seed(seed)
    layers = {str(number): nn.Linear(3, 3) for number in range(4)}
    chunks = [
        nn.ModuleDict(dict(list(layers.items())[part])) for part in (slice(cut), slice(cut, 4))
    ]
    groups = [[{"params": layer.parameters()} for layer in chunk.values()] for chunk in chunks]
    return layers, _with(chunks, [torch.optim.Adam(own) for own in groups])


def test_pipeline_chunks_can_be_split_anew(tmp_path):
    (layers, saved), (others, target) = _chunks(0, 1), _chunks(1, 3)
    for number, group in enumerate(g for one in saved["optimizer"] for g in one.param_groups):
        group["lr"] = 0.1 * (number + 1)
    nn.Sequential(*layers.values())(torch.ones(3)).sum().backward()
    for optimizer in saved["optimizer"]:
        optimizer.step()
    _round_trip(tmp_path, saved, target)
    rates = [group["lr"] for one in target["optimizer"] for group in one.param_groups]
    assert rates == [0.1 * number for number in (1, 2, 3, 4)]
    old, new = (
        {p: s for one in x["optimizer"] for p, s in one.state.items()} for x in (saved, target)
    )
    for name, layer in layers.items():
        assert torch.equal(others[name].weight, layer.weight)
        live.assert_same(new[others[name].weight], old[layer.weight])


def _tied_chunks(seed, is_sharded, optimizers):
    """Two virtual stages, each with its own copy of the embedding, after one step."""
    torch.manual_seed(seed)
    embedding = nn.Embedding(4, 3)
    chunks = [
        nn.Sequential(OrderedDict({"embed": copy.deepcopy(embedding), f"fc{n}": nn.Linear(3, 3)}))
        for n in (0, 1)
    ]
    for chunk in chunks if is_sharded else ():
        fully_shard(chunk)
    own = [list(chunk.parameters()) for chunk in chunks]
    for one in own[0] + own[1]:
        one.grad = one.detach().clone()
    stepping = [torch.optim.Adam(one) for one in (own if optimizers == 2 else [own[0] + own[1]])]
    for optimizer in stepping:
        optimizer.step()
    return {"model": chunks, "optimizer": stepping}


def _of_chunks(state):
    moments = {p: s for one in state["optimizer"] for p, s in one.state.items()}
    held = [v for c in state["model"] for p in c.parameters() for v in (p, *moments[p].values())]
    return [(one.to_local() if hasattr(one, "to_local") else one).detach() for one in held]


def _copies_in_chunks(path, is_sharded, optimizers):
    saved, target = (_tied_chunks(seed, is_sharded, optimizers) for seed in (0, 1))
    reshard.save(path, saved)
    reshard.load(path, target)
    torch.testing.assert_close(_of_chunks(target), _of_chunks(saved), rtol=0, atol=0)
    reshard.transfer(saved["model"], target["model"])
    with torch.no_grad():
        saved["model"][1].embed.weight.add_(1)
    with pytest.raises(reshard.MismatchError, match="weight, with different values"):
        reshard.save(path, saved)
    with pytest.raises(reshard.MismatchError, match="weight, with different values"):
        reshard.transfer(saved["model"], target["model"])


@pytest.mark.parametrize("optimizers", [1, 2])
def test_chunks_may_hold_equal_copies_of_a_tied_weight(ranks, tmp_path, optimizers):
    _copies_in_chunks(tmp_path / "plain", False, optimizers)
    ranks(2).run(_copies_in_chunks, tmp_path / "sharded", True, optimizers)


def _position_into_pipeline(source, names, expected):
    state = live.build("pipeline", seed=1)
    with live.refused(state, "pipeline", "optimizer_names="):
        reshard.load(source, state)
    reshard.load(source, state, optimizer_names=names)
    live.assert_same(live.values(state), expected)


def test_ids_never_go_by_position_into_pipeline_stages(ranks, tmp_path):
    saved = live.trained()
    torch.save({key: value.state_dict() for key, value in saved.items()}, tmp_path / "a.pt")
    names = [name for name, _ in saved["model"].named_parameters()]
    names.sort(key=lambda name: not tinylm.decays(name))
    ranks(2).run(_position_into_pipeline, tmp_path / "a.pt", names, live.values(saved))


def test_position_needs_the_same_groups_and_shapes_and_is_reported():
    saved = live.trained()
    source = {key: value.state_dict() for key, value in saved.items()}
    assert reshard.load(source, live.build(seed=1)).by_position == ["optimizer"]
    with live.refused(one := live.build(groups=1), "2 groups", "optimizer_names="):
        reshard.load(source, one)
    turned = live.build()
    turned["optimizer"].param_groups[0]["params"].reverse()
    with live.refused(turned, "keyed by position", "has shape"):
        reshard.load(source, turned)


def test_rekeying_two_groups_is_exact_with_the_optimizer_and_refused_without():
    state = live.trained()
    model, optimizer = state.values()
    named = reshard.rekey_optimizer(optimizer.state_dict(), to="names", **state)
    for name, parameter in model.named_parameters():
        live.assert_same(named["state"][name], optimizer.state[parameter])
    for saved, to in ((optimizer.state_dict(), "names"), (named, "ids")):
        with pytest.raises(reshard.MismatchError, match="optimizer="):
            reshard.rekey_optimizer(saved, to=to, model=model)
    with pytest.raises(reshard.MismatchError, match="shape"):
        reshard.rekey_optimizer(named, to="ids", **live.build(hidden=8))


def test_rekeying_one_group_needs_the_model_alone():
    state, fresh = live.trained(groups=1), live.build(groups=1)
    named = reshard.rekey_optimizer(
        state["optimizer"].state_dict(), to="names", model=state["model"]
    )
    fresh["optimizer"].load_state_dict(
        reshard.rekey_optimizer(named, to="ids", model=fresh["model"])
    )
    fresh["model"].load_state_dict(state["model"].state_dict())
    live.assert_same(live.values(fresh), live.values(state))


class Mixed(torch.optim.Optimizer):
    """Keeps float32 moments, a Python step count and a table that is not shaped like anything."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["step"] = state.get("step", 0) + 1
            state["moment"] = torch.rand_like(parameter, dtype=torch.float32)
            state["table"] = torch.arange(5, dtype=torch.uint8)


class Counting(Mixed):
    calls = 0

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, saved):
        self.calls = saved.pop("calls")
        super().load_state_dict(saved)


@pytest.mark.parametrize("kind", [Mixed, Counting])
def test_float32_moments_beside_bfloat16_weights_keep_their_bits(tmp_path, kind):
    saved, target = (_with(m := tinylm.build(s).bfloat16(), kind(m.parameters())) for s in (0, 1))
    saved["optimizer"].step()
    saved["optimizer"].calls = 5
    _round_trip(tmp_path, saved, target)
    live.assert_same(live.values(target), live.values(saved))
    assert {type(state["step"]) for state in target["optimizer"].state.values()} == {int}
    assert kind is Mixed or target["optimizer"].calls == 5


def test_a_fresh_torch_optimizer_gets_moments_of_its_parameters_dtype(tmp_path):
    saved, model = live.trained(), tinylm.build(1).bfloat16()
    target = _with(model, tinylm.adamw(model))
    with pytest.warns(UserWarning, match="float32 to bfloat16"):
        report = _round_trip(tmp_path, saved, target)
    expected = {k: v.bfloat16() if v.ndim else v for k, v in live.values(saved).items()}
    live.assert_same(live.values(target), expected)
    assert report.cast["optimizer.state.head.weight.exp_avg"] == ("float32", "bfloat16")


KINDS = {
    name: (getattr(torch.optim, name), {})
    for name in ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")
} | {
    "amsgrad": (torch.optim.Adam, {"amsgrad": True}),
    "fused": (torch.optim.AdamW, {"fused": True}),
    "tensor lr": (torch.optim.Adam, {"lr": torch.tensor(0.01)}),
    "centered": (torch.optim.RMSprop, {"centered": True, "momentum": 0.5}),
    "momentum": (torch.optim.SGD, {"momentum": 0.9}),
    "stateless": (torch.optim.SGD, {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_torch_optimizer_carries_on_bit_for_bit(tmp_path, kind):
    cls, options = KINDS[kind]
    saved, target = (
        _with(m := tinylm.build(seed), cls(m.parameters(), **copy.deepcopy(options)))
        for seed in (0, 1)
    )
    live.train(saved, range(2))
    _round_trip(tmp_path, saved, target)
    assert live.train(target, range(2, 4)) == live.train(saved, range(2, 4))
    live.assert_same(live.values(target), live.values(saved))


def test_another_kind_of_optimizer_is_refused(tmp_path):
    model = tinylm.build()
    reshard.save(tmp_path, live.trained(groups=1))
    with live.refused(sgd := _with(model, torch.optim.SGD(model.parameters())), "a SGD"):
        reshard.load(tmp_path, sgd)


def test_a_group_cannot_get_two_values(tmp_path):
    saved, target = live.trained(), live.build(groups=1, seed=1)
    reshard.save(tmp_path, saved)
    with live.refused(target, "weight_decay", 'hyperparameters="keep"'):
        reshard.load(tmp_path, target)
    before = live.settings(target)
    reshard.load(tmp_path, target, hyperparameters="keep")
    live.assert_same(live.values(target), live.values(saved))
    assert live.settings(target) == before


def test_settings_follow_parameters_but_not_under_a_restored_scheduler(tmp_path):
    saved, target = live.trained(), live.build(seed=1)
    target["optimizer"].param_groups.reverse()
    for state in (saved, target):
        state["scheduler"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 1)
    reshard.save(tmp_path, saved)
    with live.refused(target, "scheduler"):
        reshard.load(tmp_path, target)
    del target["scheduler"]
    reshard.load(tmp_path, target)
    assert live.settings(target) == live.settings(saved)[::-1]


def test_an_optimizer_alone_takes_model(tmp_path):
    saved, target = live.trained(), live.build()
    with pytest.raises(reshard.MismatchError, match="model="):
        reshard.save(tmp_path, {"optimizer": saved["optimizer"]})
    reshard.save(tmp_path, {"optimizer": saved["optimizer"]}, model=saved["model"])
    reshard.load(tmp_path, {"optimizer": target["optimizer"]}, model=target["model"])
    moments = [{k: v for k, v in live.values(s).items() if "optim/" in k} for s in (target, saved)]
    live.assert_same(*moments)


def _two_models(seed):
    torch.manual_seed(seed)
    state = {"a": nn.Linear(2, 2), "b": nn.Linear(2, 2), "scale": nn.Parameter(torch.randn(()))}
    parameters = [*state["a"].parameters(), *state["b"].parameters(), state["scale"]]
    return state | {"optimizer": torch.optim.Adam(parameters)}, parameters


def test_one_optimizer_over_several_entries(tmp_path):
    (saved, old), (target, new) = _two_models(0), _two_models(1)
    (saved["b"](saved["a"](torch.ones(2))) * saved["scale"]).sum().backward()
    saved["optimizer"].step()
    _round_trip(tmp_path, saved, target)
    for before, after in zip(old, new):
        assert torch.equal(before, after)
        live.assert_same(target["optimizer"].state[after], saved["optimizer"].state[before])


def test_two_optimizers_are_told_apart_by_their_names_or_refused(tmp_path):
    saved = live.trained()
    both = {"state": [saved["optimizer"].state_dict(), saved["optimizer"].state_dict()]}
    source, target = both | {"net": saved["model"].state_dict()}, live.build(seed=1)
    with live.refused(target, "state.0", "state.1", "at="):
        reshard.load(source, target)
    assert reshard.load(source, target, at={"optimizer": "state.1"}).sources == {
        "model": "net",
        "optimizer": "state.1",
    }
    live.assert_same(live.values(target), live.values(saved))


def _flat_with_uneven_steps(source):
    with live.refused(state := live.build("fsdp1_flat"), "step", "use_orig_params=True"):
        reshard.load(source, state)


def test_a_flat_parameter_cannot_hold_two_step_counts(ranks, tmp_path):
    saved = live.trained(groups=1)
    saved["optimizer"].state[saved["model"].blocks[0].up.bias]["step"] += 1
    reshard.save(tmp_path, saved)
    ranks(2).run(_flat_with_uneven_steps, tmp_path)
