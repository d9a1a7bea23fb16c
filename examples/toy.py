"""The small model and the training step that the short examples share."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard


@contextmanager
def job():
    """Join the ranks that torchrun started. Yields the folder named on the command line."""
    # After a restart, gloo can find the dead workers' addresses in torchrun's store, and hang.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    yield folder
    dist.barrier()
    dist.destroy_process_group()


def model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6), nn.LayerNorm(6))


def fsdp2(module):
    fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    module.set_force_sum_reduction_for_comms(True)  # gloo cannot average in torch 2.8
    return module


def with_optimizer(module):
    """Two groups, so that the optimizer's ids are not in the order of the model's parameters."""
    groups = {"weight": [], "bias": []}
    for name, parameter in module.named_parameters():
        groups[name.rpartition(".")[2]].append(parameter)
    optimizer = torch.optim.AdamW(
        [{"params": groups["weight"]}, {"params": groups["bias"], "weight_decay": 0}], lr=0.05
    )
    return {"model": module, "optimizer": optimizer}


def train(state, steps):
    """The losses of some steps. Every rank has the same batch, so all layouts train alike."""
    losses = []
    for step in steps:
        x = torch.randn(8, 6, generator=torch.Generator().manual_seed(step))
        state["optimizer"].zero_grad()
        loss = (state["model"](x) - x.flip(1)).square().mean()
        loss.backward()
        state["optimizer"].step()
        losses.append(loss.item())
    return losses


def trained(module):
    train(state := with_optimizer(module), range(3))
    return state


def carries_on(new, old):
    """Check that `new` trains on as `old` does, which it can only with the right moments."""
    losses = train(new, range(3, 6))
    torch.testing.assert_close(losses, train(old, range(3, 6)), rtol=1e-5, atol=0)
    if dist.get_rank() == 0:
        print("Training carries on with the same losses:", *(f"{x:.5f}" for x in losses))
