"""`hyperparameters="keep"` leaves the target its settings, and gives it the stored progress."""

from functools import partial

import pytest
import schedulers
import torch
import wrapped
from wrapped import mlp, torch_save, train

import reshard


def _job(kind, rate, steps):
    optimizer = torch.optim.AdamW((model := mlp(0)).parameters(), rate)
    state = {"model": model, "optimizer": optimizer, "scheduler": kind(optimizer)}
    _rates(state, range(steps))
    return state


def _rates(state, steps):
    found = []

    def after(step):
        found.append(state["optimizer"].param_groups[0]["lr"])
        schedulers.step(state["scheduler"], step)

    train(state["model"], state["optimizer"], steps, after)
    return found


@pytest.mark.parametrize("save", [reshard.save, torch_save])
@pytest.mark.parametrize("name", schedulers.KINDS)
def test_the_targets_schedule_goes_on_from_the_stored_step(tmp_path, name, save):
    kind, steps = schedulers.KINDS[name], 2 if name == "ReduceLROnPlateau" else 7
    save(tmp_path / "a", _job(kind, 0.1, steps))
    reshard.load(tmp_path / "a", target := _job(kind, 1e-4, 0), hyperparameters="keep")
    later = range(steps, 14)
    assert _rates(target, later) == _rates(_job(kind, 1e-4, steps), later)


class Decay:
    def __init__(self, optimizer):
        self.optimizer, self.peak, self.count = optimizer, optimizer.param_groups[0]["lr"], 1

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = self.peak / self.count

    def state_dict(self):
        return {"peak": self.peak, "count": self.count}

    def load_state_dict(self, saved):
        vars(self).update(saved)


@pytest.mark.parametrize(("kind", "done"), [(Decay, 0), (schedulers.KINDS["LambdaLR"], 5)])
def test_a_scheduler_that_cannot_be_stepped_there_keeps_its_settings(kind, done):
    reshard.load(_job(kind, 0.1, 3), target := _job(kind, 1.0, done), hyperparameters="keep")
    assert _rates(target, range(3))[1:] == [1 / 5, 1 / 6]


class LazyDecay(Decay):
    def __init__(self, optimizer):
        self.optimizer, self.peak, self.count = optimizer, None, 1

    def step(self):
        self.count += 1
        for group in self.optimizer.param_groups:
            if self.peak is None:
                self.peak = group["lr"]
            group["lr"] = self.peak / self.count


class UnsavedDecay(LazyDecay):
    def state_dict(self):
        return {"count": self.count}


@pytest.mark.parametrize("kind", [LazyDecay, UnsavedDecay])
@pytest.mark.parametrize(("mode", "peak"), [("load", 0.1), ("keep", 1.0)])
def test_a_rate_that_the_first_step_noted_goes_with_the_groups(kind, mode, peak):
    reshard.load(_job(kind, 0.1, 3), target := _job(kind, 1.0, 0), hyperparameters=mode)
    assert _rates(target, range(3))[1:] == [peak / 5, peak / 6]


def test_a_plateaus_floor_is_a_setting():
    saved, target = (
        _job(partial(torch.optim.lr_scheduler.ReduceLROnPlateau, min_lr=floor), 0.1, steps)
        for floor, steps in ((0.01, 2), (0.05, 0))
    )
    reshard.load(saved, target, hyperparameters="keep")
    assert (target["scheduler"].min_lrs, target["scheduler"].last_epoch) == ([0.05], 2)


class NotesItsRate(torch.optim.SGD):
    rates = None

    def step(self):
        if self.rates is None:
            self.rates = [group["lr"] for group in self.param_groups]
        super().step()


@pytest.mark.parametrize(("mode", "rate"), [("load", 0.1), ("keep", 0.5)])
def test_and_so_does_an_optimizers(mode, rate):
    saved, target = (
        {"model": (m := mlp(0)), "o": NotesItsRate(m.parameters(), lr)} for lr in (0.1, 0.5)
    )
    saved["o"].step()
    reshard.load(saved, target, hyperparameters=mode)
    target["o"].step()
    assert target["o"].rates == [rate]


class Halved(torch.optim.lr_scheduler.LRScheduler):
    """The program calls `halve` on a plateau, which no replay of its steps would repeat."""

    factor = 1.0

    def halve(self):
        self.factor /= 2

    def get_lr(self):
        return [rate * self.factor for rate in self.base_lrs]


def test_progress_that_steps_do_not_make_is_loaded():
    (saved := _job(Halved, 0.1, 3))["scheduler"].halve()
    reshard.load(saved, target := _job(Halved, 1.0, 0), hyperparameters="keep")
    assert _rates(target, range(2))[1] == 0.5


class CountsInGroups(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
        super().step()


@pytest.mark.parametrize("hold", [lambda one: one, reshard.PerRank])
def test_a_count_in_a_group_is_no_setting(hold):
    saved, target = (CountsInGroups(mlp(0).parameters(), rate) for rate in (0.1, 0.5))
    saved.step()
    named = [dict(zip("abcd", one.param_groups[0]["params"])) for one in (saved, target)]
    source, state = (n | {"optimizer": hold(one)} for n, one in zip(named, (saved, target)))
    reshard.load(source, state, hyperparameters="keep")
    assert (target.param_groups[0]["lr"], target.param_groups[0]["step"]) == (0.5, 1)


def test_an_inner_optimizer_keeps_its_settings_too():
    saved, target = ({"model": (m := mlp(0)), "o": wrapped.Counted(m.parameters())} for _ in "ab")
    target["o"].inner.param_groups[0]["eps"] = 0.5
    reshard.load(saved, target, hyperparameters="keep")
    assert target["o"].inner.param_groups[0]["eps"] == 0.5
