"""Optimizer state that a rank makes of its own shard of a parameter."""

import pytest
import torch
import torch.distributed as dist
from support.subclasses import assert_bits, bits, mesh
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard

import reshard

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))


class Blockwise(torch.optim.Optimizer):
    """Divides by a running maximum for each two elements of the shard."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is None:
                continue
            weight, grad = (getattr(t, "_local_tensor", t) for t in (parameter, parameter.grad))
            top = nn.functional.pad(grad.abs().flatten(), (0, grad.numel() % 2)).view(-1, 2).amax(1)
            state = self.state[parameter]
            state.setdefault("top", torch.ones_like(top)).lerp_(top, 0.5)
            state.setdefault("inside", {"sums": torch.zeros(3)})["sums"] += top.sum()
            scale = state["top"].repeat_interleave(2)[: grad.numel()].view_as(grad)
            weight -= grad / scale / (9 + state["inside"]["sums"][0])


def _fsdp1(**options):
    return lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


LAYOUTS = {
    "fsdp2": lambda model: fully_shard(model, mesh=mesh()),
    "columns": lambda m: fully_shard(
        m, mesh=mesh(), shard_placement_fn=lambda p: Shard(p.ndim - 1)
    ),
    "fsdp1": _fsdp1(use_orig_params=True),
    "flat": _fsdp1(),
}


def _state(seed, layout, kind):
    torch.manual_seed(seed)
    model = LAYOUTS[layout](nn.Sequential(nn.Linear(6, 10), nn.Linear(10, 6)))
    optimizer = Blockwise if kind == "blockwise" else torch.optim.Adafactor
    return {"model": model, "optimizer": optimizer(model.parameters())}


def _train(state):
    for _ in range(2):
        state["model"](X + dist.get_rank()).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return state


def _resume(path, layout, kind="blockwise"):
    reshard.save(path, state := _train(_state(0, layout, kind)))
    fresh = [_state(1, layout, kind), _train(_state(2, layout, kind))]
    reshard.load(path, fresh[0])
    reshard.load(state, fresh[1])
    expected = bits(_train(state))
    for one in fresh:
        assert_bits(bits(_train(one)), expected)


@pytest.mark.parametrize(
    ("layout", "kind"),
    [("fsdp2", "blockwise"), ("fsdp1", "blockwise"), ("flat", "blockwise"), ("fsdp1", "adafactor")],
)
def test_it_resumes_in_the_same_layout(ranks, tmp_path, layout, kind):
    ranks(3).run(_resume, tmp_path, layout, kind)


def _refuse(path, layout):
    before = bits(state := _state(1, layout, "blockwise"))
    with pytest.raises(reshard.MismatchError, match=r"weight\.top is not shaped.*the shard \["):
        reshard.load(path, state)
    assert_bits(bits(state), before)


def test_other_shards_are_refused_at_any_size(ranks, tmp_path):
    ranks(2).run(_resume, tmp_path, "fsdp2")
    ranks(2).run(_refuse, tmp_path, "columns")
    ranks(3).run(_refuse, tmp_path, "fsdp2")
