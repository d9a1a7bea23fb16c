"""Live models for tests, and comparisons that go around reshard: by `layouts.gather`."""

import warnings
from contextlib import contextmanager

import layouts
import pytest
import tinylm
import torch
import torch.distributed as dist

import reshard


def uneven_2d(*arguments):
    """Parameters for a test that splits a dimension twice, unevenly, and compares by `values`."""
    skip = pytest.mark.skipif(torch.__version__ < "2.10", reason="torch's own full_tensor is wrong")
    return pytest.param(*arguments, marks=skip)


def build(layout="plain", groups=None, seed=0, **sizes):
    """A model in one of `layouts.LAYOUTS` and its fresh optimizer, as a state."""
    chosen = layouts.LAYOUTS[layout]
    if groups is not None:
        chosen = layouts.Layout(chosen.world_sizes, chosen.wrap, groups, chosen.shard_optimizer)
    model = chosen.wrap(tinylm.build(seed, **sizes))
    return {"model": model, "optimizer": chosen.optimizer(model)}


def trained(layout="plain", groups=None, steps=2, **sizes):
    state = build(layout, groups, **sizes)
    train(state, range(steps))
    return state


def train(state, steps):
    return tinylm.train(state["model"], state["optimizer"], steps)


def values(state):
    """Whole copies of the weights and the optimizer's state. Collective where there are ranks."""
    model, optimizer = state["model"], state["optimizer"]
    if dist.is_initialized():
        return layouts.gather(model, optimizer)
    found = {f"model/{name}": v for name, v in (*model.named_parameters(), *model.named_buffers())}
    for name, parameter in model.named_parameters():
        found |= {f"optim/{name}/{k}": v for k, v in optimizer.state.get(parameter, {}).items()}
    return {key: torch.as_tensor(value).detach().clone() for key, value in found.items()}


def settings(state):
    return [
        {key: value for key, value in group.items() if key != "params"}
        for group in state["optimizer"].param_groups
    ]


def assert_same(got, expected):
    assert got.keys() == expected.keys(), sorted(got.keys() ^ expected.keys(), key=str)
    for key, value in expected.items():
        layouts.assert_equal(got[key], value, f"{key} differs")


@contextmanager
def refused(state, *fragments, kind=reshard.ReshardError):
    """The block raises an error with these words, on this rank too, and leaves `state` alone."""
    before, groups = values(state), settings(state)
    with pytest.raises(kind) as caught:
        yield
    for fragment in fragments:
        assert fragment in str(caught.value), str(caught.value)
    assert not caught.value.target_modified
    assert_same(values(state), before)
    assert settings(state) == groups


def warns_once(match):
    """In a collective call, on the first rank."""
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    return pytest.warns(UserWarning, match=match) if is_first else no_warnings()


@contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield
