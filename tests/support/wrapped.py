"""Optimizers as programs wrap and extend them, and a check that a run goes on as it would have."""

import copy
import random
from collections import defaultdict

import torch
import torch.distributed as dist
from layouts import averaging
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import Adam, Optimizer

import reshard


def mlp(seed, sharded=False):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    if sharded:
        averaging(fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),))))
    return model


def train(model, optimizer, steps, after=lambda step: None):
    for step in steps:
        x = torch.randn(5, 4, generator=torch.Generator().manual_seed(step))
        model.zero_grad()
        model(x.to(next(model.parameters()).dtype)).square().mean().backward()
        optimizer.step()
        after(step)


def weights(model):
    found = (one.detach() for one in model.parameters())
    return [one.full_tensor() if hasattr(one, "full_tensor") else one.clone() for one in found]


def assert_same_weights(model, other):
    torch.testing.assert_close(weights(model), weights(other), rtol=0, atol=0)


def torch_save(path, state):
    torch.save({key: one.state_dict() for key, one in state.items()}, path)


def assert_resumes(folder, build, advance=None, save=reshard.save, **options):
    """Twice in a row, into the fresh states that `build(seed)` gives. Returns the last."""
    advance = advance or (lambda state, steps: train(state["model"], state["optimizer"], steps))
    unbroken, state = build(0), build(0)
    advance(unbroken, range(12))
    for seed, steps in enumerate((range(4), range(4, 8)), 1):
        advance(state, steps)
        save(folder / str(seed), state)
        reshard.load(folder / str(seed), state := build(seed), **options)
    advance(state, range(8, 12))
    assert_same_weights(state["model"], unbroken["model"])
    return state


class TwoStep(Optimizer):
    """Steps through an inner optimizer, of which its state dict says nothing."""

    def __init__(self, parameters):
        super().__init__(parameters, {"radius": 0.05})
        self.inner = Adam(self.param_groups, 0.1)

    def step(self):
        self.inner.step()


class Relinking(TwoStep):
    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.inner.param_groups, self.inner.state = self.param_groups, self.state


class Both(TwoStep):
    def state_dict(self):
        return super().state_dict() | {"base": self.inner.state_dict()}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.inner.load_state_dict(saved["base"])


class Counted:
    """No optimizer itself. It sets the rate from its own count."""

    def __init__(self, parameters):
        self.inner, self.steps = Adam(parameters), 0

    def step(self):
        self.steps += 1
        self.inner.param_groups[0]["lr"] = 0.1 / self.steps
        self.inner.step()

    def state_dict(self):
        return {"steps": self.steps, "inner": self.inner.state_dict()}

    def load_state_dict(self, saved):
        self.steps = saved["steps"]
        self.inner.load_state_dict(saved["inner"])


class Copying(Counted):
    def state_dict(self):
        return copy.deepcopy(super().state_dict())


class Adding(Counted):
    def state_dict(self):
        return self.inner.state_dict() | {"steps": self.steps}

    def load_state_dict(self, saved):
        self.steps = saved.pop("steps")
        self.inner.load_state_dict(saved)


class Silent(Counted):
    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, saved):
        self.steps = saved["steps"]


class Whole(Counted):
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, saved):
        vars(self).update(saved)


class Lookahead(Optimizer):
    """Passes on the inner state dict, which has neither its slow weights nor its count."""

    def __init__(self, parameters):
        self.inner, self.state, self.count = Adam(parameters, 0.1), defaultdict(dict), 0
        self.param_groups = self.inner.param_groups

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved)

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for one in self.param_groups[0]["params"] if self.count % 3 == 0 else ():
            one.copy_(self.state[one].setdefault("slow", one.clone()).lerp_(one, 0.5))


class ByPosition(Lookahead):
    def state_dict(self):
        slow = [self.state.get(one) for one in self.param_groups[0]["params"]]
        return {"slow": slow, "count": self.count, "fast": self.inner.state_dict()}

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved["fast"])
        self.count = saved["count"]
        pairs = zip(self.param_groups[0]["params"], saved["slow"])
        self.state = defaultdict(dict, {one: slow for one, slow in pairs if slow})


class ByAddress(Lookahead):
    def state_dict(self):
        slow = {id(one): value for one, value in self.state.items()}
        return {"slow": slow, "fast": self.inner.state_dict()}

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved["fast"])


class Forgetful(torch.optim.SGD):
    """Keeps all kinds of state in attributes, beside a setting that is this process's own."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.1)
        self.calls, self.seen, self.draws, self.process = 0, [], random.Random(0), id(self)
        self.averages = [torch.zeros_like(one) for one in self.param_groups[0]["params"]]
        self.visits = defaultdict(lambda: 1)

    @torch.no_grad()
    def step(self):
        assert self.process == id(self)
        self.calls += 1
        self.seen.append(self.draws.random())
        self.late = getattr(self, "late", 1.0) * 0.9
        for one, average in zip(self.param_groups[0]["params"], self.averages):
            self.visits[one] += 1
            rate = self.late * sum(self.seen) / self.calls / self.visits[one]
            one.sub_(average.lerp_(one.grad, 0.5), alpha=rate)


#: Those whose state dict has all of their state, and those whose has not.
COMPLETE = [Both, Counted, Copying, Adding, Whole, ByPosition]
INCOMPLETE = [TwoStep, Relinking, Silent, Lookahead, ByAddress, Forgetful]
