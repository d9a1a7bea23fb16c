"""Modules, optimizers and schedulers are filled in place, wherever the program holds them."""

import argparse
import dataclasses
import itertools
import types
from typing import NamedTuple

import pytest
import schedulers
import torch
import wrapped
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Adam, lr_scheduler
from wrapped import assert_resumes, assert_same_weights, mlp, torch_save, train

import reshard

EVERY = wrapped.COMPLETE + wrapped.INCOMPLETE


def _with(kind, seed, sharded=False, order=1):
    model = mlp(seed, sharded)
    return {"model": model, "optimizer": kind(list(model.parameters())[::order])}


def _trained(kind, **options):
    train(*(state := _with(kind, 0, **options)).values(), range(4))
    return state


@pytest.mark.parametrize("kind", EVERY)
def test_an_optimizer_resumes_however_it_is_wrapped(tmp_path, kind):
    assert_resumes(tmp_path, lambda seed: _with(kind, seed))


@pytest.mark.parametrize("kind", wrapped.COMPLETE)
def test_it_resumes_from_torch_save(tmp_path, kind):
    assert_resumes(tmp_path, lambda seed: _with(kind, seed), save=torch_save)


@pytest.mark.parametrize(
    ("kind", "lost"),
    [(wrapped.TwoStep, "inner"), (wrapped.Silent, "inner"), (wrapped.Forgetful, "calls")],
)
def test_a_file_that_lacks_some_of_the_state_is_refused(tmp_path, kind, lost):
    torch_save(tmp_path / "a.pt", _trained(kind))
    with pytest.raises(reshard.MismatchError, match=lost):
        reshard.load(tmp_path / "a.pt", target := _with(kind, 1))
    assert_same_weights(target["model"], mlp(1))
    assert f"optimizer.{lost}" in reshard.load(tmp_path / "a.pt", target, strict=False).missing


@pytest.mark.parametrize("kind", EVERY)
def test_it_resumes_inside_a_per_rank(tmp_path, kind):
    def build(seed):
        return (state := _with(kind, seed)) | {"optimizer": reshard.PerRank(state["optimizer"])}

    assert_resumes(tmp_path, build, lambda s, steps: train(s["model"], s["optimizer"].value, steps))


def _under_fsdp2(folder):
    for kind in (wrapped.TwoStep, wrapped.Copying, wrapped.ByPosition, wrapped.Forgetful):
        assert_resumes(folder / kind.__name__, lambda seed, kind=kind: _with(kind, seed, True))


def test_it_resumes_under_fsdp2(ranks, tmp_path):
    ranks(2).run(_under_fsdp2, tmp_path)


def _step_from(folder, kind):
    reshard.load(folder, state := _with(kind, 1, sharded=True))
    train(*state.values(), range(4, 8))
    return wrapped.weights(state["model"])


@pytest.mark.parametrize("kind", [wrapped.TwoStep, wrapped.Lookahead])
def test_a_save_of_one_process_is_sharded(ranks, tmp_path, kind):
    reshard.save(tmp_path, state := _trained(kind))
    train(*state.values(), range(4, 8))
    found = ranks(2).run(_step_from, tmp_path, kind)[0]
    torch.testing.assert_close(found, wrapped.weights(state["model"]))


def _around_zero(folder):
    def build(kind, seed):
        state = _with(kind, seed)
        parameters = state["model"].parameters()
        state["optimizer"].inner = ZeroRedundancyOptimizer(parameters, Adam, lr=0.1)
        return state

    for kind in (wrapped.Counted, wrapped.Silent):
        assert_resumes(folder / kind.__name__, lambda seed, kind=kind: build(kind, seed))
    with pytest.raises(reshard.UnsupportedError, match="Copying changes the state dict"):
        reshard.save(folder / "copied", build(wrapped.Copying, 0))


def test_a_wrapper_around_zero(ranks, tmp_path):
    ranks(2).run(_around_zero, tmp_path)


@pytest.mark.parametrize("kind", [wrapped.TwoStep, wrapped.Both, wrapped.Counted])
def test_inner_state_goes_by_name(tmp_path, kind):
    reshard.save(tmp_path, saved := _trained(kind))
    reshard.load(tmp_path, target := _with(kind, 1, order=-1))
    for state in (saved, target):
        train(*state.values(), range(4, 8))
    assert_same_weights(target["model"], saved["model"])


@pytest.mark.parametrize("kind", [wrapped.ByPosition, wrapped.Lookahead, wrapped.Forgetful])
def test_state_by_position_is_tied_to_the_order(tmp_path, kind):
    reshard.save(tmp_path, _trained(kind))
    with pytest.raises(reshard.MismatchError, match="depends on that order"):
        reshard.load(tmp_path, _with(kind, 1, order=-1))


@pytest.mark.parametrize("kind", [wrapped.Both, wrapped.Lookahead])
def test_the_outer_groups_go_on_steering_the_inner_optimizer(tmp_path, kind):
    reshard.save(tmp_path, _trained(kind))
    reshard.load(tmp_path, target := _with(kind, 1))
    assert target["optimizer"].param_groups[0] is target["optimizer"].inner.param_groups[0]


def test_a_list_of_wrapped_optimizers(tmp_path):
    def build(seed):
        kinds = zip((wrapped.TwoStep, wrapped.ByPosition), (model := mlp(seed))[::2])
        return {"model": model, "optimizers": [kind(one.parameters()) for kind, one in kinds]}

    def advance(state, steps):
        first, second = state["optimizers"]
        train(state["model"], first, steps, lambda _: second.step())

    assert_resumes(tmp_path, build, advance)


class Scheduling(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.rates = itertools.cycle([0.1, 0.2])

    def step(self):
        self.param_groups[0]["lr"] = next(self.rates)
        super().step()


def test_state_that_cannot_be_reached_is_refused_at_the_save(tmp_path):
    with pytest.raises(reshard.UnsupportedError, match=r"Scheduling\.rates"):
        reshard.save(tmp_path, _trained(Scheduling))
    state = _trained(Adam)
    state["optimizer"].state[state["model"][0].bias]["own"] = Adam([state["model"][0].bias])
    with pytest.raises(reshard.UnsupportedError, match=r"0\.bias\.own holds"):
        reshard.save(tmp_path, state)


def _accelerated(*objects):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(*objects)


def _in_fabric(model, optimizer, scheduler):
    from lightning.fabric import Fabric

    return *Fabric(accelerator="cpu", devices=1).setup(model, optimizer), scheduler


def _scheduled(seed, kind="SequentialLR", wrap=lambda *objects: objects, optimizer=Adam):
    model, optimizer = _with(optimizer, seed).values()
    objects = wrap(model, optimizer, schedulers.KINDS[kind](optimizer))
    return dict(zip(("model", "optimizer", "scheduler"), objects))


def _advance(state, steps):
    train(
        state["model"], state["optimizer"], steps, lambda n: schedulers.step(state["scheduler"], n)
    )


@pytest.mark.parametrize("wrap", [_accelerated, _in_fabric])
def test_a_trainers_wrappers_leave_no_trace(tmp_path, wrap):
    state = assert_resumes(tmp_path, lambda seed: _scheduled(seed, wrap=wrap), _advance)
    _advance(bare := _scheduled(0), range(12))
    assert reshard.diff(state, bare).equal
    stored = reshard.state_dict(state)["optimizer"]
    assert list(stored["state"]) == list(bare["model"].state_dict()) and len(stored) == 2


@pytest.mark.parametrize("wrap", [_accelerated, _in_fabric])
def test_moments_take_the_dtype_of_a_wrapped_optimizers_parameters(tmp_path, wrap):
    (saved := _scheduled(0))["model"].bfloat16()
    _advance(saved, range(2))
    reshard.load(saved, target := _scheduled(1, wrap=wrap))
    assert {one["exp_avg"].dtype for one in target["optimizer"].state.values()} == {torch.float32}


def test_regrouping_is_refused_under_a_wrapped_scheduler():
    def build(order):
        model = mlp(0)
        groups = [{"params": layer.parameters()} for layer in model[::2]]
        optimizer = Adam(groups[::order])
        return dict(enumerate(_accelerated(model, optimizer, lr_scheduler.StepLR(optimizer, 1))))

    with pytest.raises(reshard.MismatchError, match="order of the groups"):
        reshard.load(build(1), build(-1))


@pytest.mark.parametrize("save", [reshard.save, torch_save])
@pytest.mark.parametrize("kind", ["sequential in chained", "one in another's state", "three deep"])
def test_nested_schedulers_steer_the_live_optimizer(tmp_path, kind, save):
    assert_resumes(tmp_path, lambda seed: _scheduled(seed, kind), _advance, save)


def _from_a_file_for_each_rank(folder):
    def build(seed):
        state = _with(Adam, seed, sharded=True)
        return state | {"scheduler": schedulers.KINDS["three deep"](state["optimizer"])}

    def save(path, state):
        path.mkdir(exist_ok=True)
        torch_save(path / f"rank{torch.distributed.get_rank()}.pt", state)
        torch.distributed.barrier()

    assert_resumes(folder, build, _advance, save)


def test_nested_schedulers_that_each_rank_pickled(ranks, tmp_path):
    ranks(2).run(_from_a_file_for_each_rank, tmp_path)


class InStep:
    """A pipeline's schedulers, for all of which the first one speaks."""

    def __init__(self, optimizers):
        self.schedulers = [schedulers.KINDS["LambdaLR"](one) for one in optimizers]

    def step(self):
        for one in self.schedulers:
            one.step()

    def state_dict(self):
        return self.schedulers[0].state_dict()

    def load_state_dict(self, saved):
        for one in self.schedulers:
            one.load_state_dict(dict(saved))


@pytest.mark.parametrize("settings", ["load", "keep"])
def test_one_scheduler_may_speak_for_a_list(tmp_path, settings):
    saved, target = (InStep([Adam(one.parameters()) for one in mlp(0)[::2]]) for _ in "ab")
    saved.step()
    torch_save(tmp_path / "a.pt", {"all": saved})
    reshard.load(tmp_path / "a.pt", {"all": target}, hyperparameters=settings)
    assert [one.last_epoch for one in target.schedulers] == [1, 1]


@dataclasses.dataclass
class Run:
    model: nn.Module
    optimizers: list
    scheduler: object
    step: int = 0


class Trainer(Run):
    def state_dict(self):
        inner = {"net": self.model, "optimizer": self.optimizers[0]}
        found = {key: one.state_dict() for key, one in inner.items()}
        return {"parts": found, "scheduler": self.scheduler, "step": self.step}

    def load_state_dict(self, saved):
        self.model.load_state_dict(saved["parts"]["net"])
        self.optimizers[0].load_state_dict(saved["parts"]["optimizer"])
        self.scheduler, self.step = saved["scheduler"], saved["step"]


class Application(Run):
    """As DCP's tutorial has it."""

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizers)
        return {"model": model, "optim": optimizer, "step": self.step}

    def load_state_dict(self, saved):
        parts = {"model_state_dict": saved["model"], "optim_state_dict": saved["optim"]}
        set_state_dict(self.model, self.optimizers, **parts)
        self.step = saved["step"]


def _held_in(folder, kind, sharded):
    def build(seed):
        model, optimizer = _with(Adam, seed, sharded).values()
        return kind(model, [optimizer], lr_scheduler.ExponentialLR(optimizer, 0.5))

    def advance(run, steps):
        train(run.model, run.optimizers[0], steps, lambda _: run.scheduler.step())
        run.step += len(steps)

    advance(saved := build(0), range(3))
    reshard.save(folder, {"run": saved})
    assert "__layout__" not in reshard.open(folder)["run"]
    before = dict(vars(target := build(1)))
    reshard.load(folder, {"run": target})
    assert target.step == 3 and all(getattr(target, k) is before[k] for k in before if k != "step")
    assert sharded or reshard.diff(folder, {"run": target}).equal
    for run in (saved, target):
        advance(run, range(3, 6))
    assert_same_weights(target.model, saved.model)


@pytest.mark.parametrize("kind", [Run, Trainer, Application])
def test_parts_of_another_object(ranks, tmp_path, kind):
    _held_in(tmp_path / "whole", kind, False)
    ranks(2).run(_held_in, tmp_path / "sharded", kind, True)


class Resetting:
    def __init__(self, seed):
        self.model = mlp(seed)
        self.optimizer = Adam(self.model.parameters(), 0.1)

    def reset(self):
        self.optimizer.state.clear()
        self.optimizer.param_groups[0]["lr"] = 1.0

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, saved):
        self.reset()
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])


def test_an_owner_may_reset_its_optimizer_before_it_loads_it(tmp_path):
    saved, target = Resetting(0), Resetting(1)
    train(saved.model, saved.optimizer, range(3))
    reshard.save(tmp_path, {"run": saved})
    reshard.load(tmp_path, {"run": target})
    torch.testing.assert_close(target.state_dict(), saved.state_dict(), rtol=0, atol=0)
    target.reset = target.model[2].reset_parameters
    with pytest.raises(reshard.UnsupportedError, match="resets a Sequential"):
        reshard.load(tmp_path, {"run": target})


class Anchored(Trainer):
    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.anchor = saved["parts"]["net"]


def _anchored(sharded):
    model, optimizer = _with(Adam, 1, sharded).values()
    saved = _with(Adam, 0, sharded)
    source = {"run": Trainer(saved["model"], [saved["optimizer"]], None)}
    reshard.load(source, {"run": (run := Anchored(model, [optimizer], None))})
    train(model, optimizer, range(1))
    assert all(torch.equal(v, run.anchor[k]) for k, v in saved["model"].state_dict().items())


def test_weights_that_an_owner_keeps_do_not_follow_the_model(ranks):
    _anchored(False)
    ranks(2).run(_anchored, True)


@pytest.mark.parametrize("kind", [argparse.Namespace, types.SimpleNamespace])
def test_a_pickled_namespace_fills_a_live_one(tmp_path, kind):
    torch.save({"run": kind(model=mlp(0), step=3)}, tmp_path / "a.pt")
    reshard.load(tmp_path / "a.pt", {"run": (run := kind(model=mlp(1), step=0))})
    assert_same_weights(run.model, mlp(0))
    assert run.step == 3


class Patience:
    def __init__(self):
        self.waited = 0

    def __call__(self):
        self.waited += 1


class SavedPatience(Patience):
    def state_dict(self):
        return {"epochs": self.waited}

    def load_state_dict(self, saved):
        self.waited = saved["epochs"]


@pytest.mark.filterwarnings("ignore:.*not plain data")
@pytest.mark.parametrize("save", [reshard.save, lambda path, state: torch.save(state, path)])
@pytest.mark.parametrize("kind", [Patience, SavedPatience])
def test_a_dataclass_is_filled_whole_also_from_its_pickle(tmp_path, kind, save):
    def build(seed):
        model, optimizer = _with(Adam, seed).values()
        run = Run(model, [optimizer], lr_scheduler.ExponentialLR(optimizer, 0.5))
        run.patience, run.activation = kind(), nn.Tanh()
        return run

    def advance(run, steps):
        train(run.model, run.optimizers[0], steps, lambda _: (run.scheduler.step(), run.patience()))
        run.step += len(steps)

    advance(saved := build(0), range(3))
    save(tmp_path / "a", {"run": saved})
    reshard.load(tmp_path / "a", {"run": (target := build(1))}, allow=[kind])
    for run in (saved, target):
        advance(run, range(3, 6))
    assert (target.step, target.patience.waited) == (6, 6)
    assert_same_weights(target.model, saved.model)


class Pair(NamedTuple):
    model: nn.Module
    step: int


def test_a_named_tuple_is_filled_as_far_as_it_can_be():
    reshard.load({"pair": Pair(mlp(0), 5)}, {"pair": (target := Pair(mlp(1), 5))})
    assert_same_weights(target.model, mlp(0))
    with pytest.raises(reshard.MismatchError, match="not a dict of the attributes of a Pair"):
        reshard.load({"pair": 5, "model": mlp(0)}, {"pair": target})
    with pytest.raises(reshard.UnsupportedError, match=r"pair\.step"):
        reshard.load({"pair": Pair(mlp(0), 5)}, {"pair": Pair(mlp(1), 0)})


class Average:
    def __init__(self, module):
        self.module, self.loads = module, 0

    def state_dict(self):
        return self.module.state_dict()

    def load_state_dict(self, saved):
        self.module.load_state_dict(saved)
        self.loads += 1


def test_an_object_that_stands_for_a_module_is_one():
    compiled = torch.compile(mlp(1), backend="eager")
    reshard.load({"ema": mlp(0)}, {"ema": (target := Average(compiled))})
    assert_same_weights(compiled, mlp(0))
    assert target.loads == 1


def _doubling(module, state, prefix, *_):
    state[f"{prefix}_orig_mod.0.bias"] = state[f"{prefix}_orig_mod.0.bias"] * 2


def _stripping(module, state, prefix, *_):
    for name in [name for name in state if name.startswith(prefix)]:
        state[name.replace("_orig_mod.", "")] = state.pop(name)


def _prefixing(module, state, prefix, *_):
    for name in [name for name in state if name.startswith(prefix)]:
        state[name.replace(prefix, f"{prefix}_orig_mod.", 1)] = state.pop(name)


@pytest.mark.parametrize("outer", [lambda one: one, nn.Sequential])
def test_hooks_on_a_wrapper_run(outer):
    compiled, told = torch.compile(mlp(1), backend="eager"), []
    compiled.register_state_dict_post_hook(_stripping)
    compiled.register_load_state_dict_pre_hook(_prefixing)
    compiled.register_load_state_dict_pre_hook(_doubling)
    compiled.register_load_state_dict_post_hook(lambda module, _: told.append(module))
    reshard.load(outer(source := mlp(0)), outer(compiled))
    assert told == [compiled] and torch.equal(compiled._orig_mod[0].bias, source[0].bias * 2)
    assert list(reshard.state_dict(outer(compiled))) == list(outer(source).state_dict())


class Measuring(wrapped.Counted):
    """Keeps plain tensors that happen to have the shape of a sharded parameter."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.totals = [torch.zeros(4)]

    def step(self):
        super().step()
        self.totals.append(sum(self.totals) + torch.ones(4))

    def state_dict(self):
        return super().state_dict() | {"totals": self.totals}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.totals = saved["totals"]


def _measuring(folder):
    state = assert_resumes(folder, lambda seed: _with(Measuring, seed, True))
    assert {type(one) for one in state["optimizer"].totals} == {torch.Tensor}


def test_a_plain_tensor_beside_sharded_parameters_stays_plain(ranks, tmp_path):
    ranks(2).run(_measuring, tmp_path)
