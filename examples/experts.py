"""A mixture of experts that is split by hand is saved whole, and split another way on loading.

torchrun --nproc-per-node 3 examples/experts.py runs/experts
"""

import torch
import torch.distributed as dist
import toy
from torch import nn

import reshard

EXPERTS, WIDTH = 6, 4


class Mixture(nn.Module):
    """The router, and experts [first, first + count) stacked in one plain parameter."""

    def __init__(self, first, count, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.mine = slice(first, first + count)
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH)[self.mine].clone())
        # For each tensor that is split: its full shape, and where this rank's part starts.
        self.shards = {"experts": ((EXPERTS, WIDTH, WIDTH), (first, 0, 0))}

    def forward(self, x):
        """What these experts add to the output."""
        gates = self.router(x).softmax(-1)[:, self.mine]
        return torch.einsum("be,bi,eio->bo", gates, x, self.experts)


def trained(model, group_size):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    model(torch.ones(2, WIDTH)).sum().backward()
    for parameter in model.router.parameters() if group_size > 1 else ():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


with toy.job() as folder:
    rank, size = dist.get_rank(), dist.get_world_size()
    model = Mixture(rank * EXPERTS // size, EXPERTS // size, seed=0)
    reshard.save(folder / "ckpt", trained(model, size), shards=model.shards)

    # Any other range of experts loads, and its Adam moments follow it.
    other = Mixture(first=rank, count=4, seed=1)
    optimizer = torch.optim.Adam(other.parameters())
    reshard.load(folder / "ckpt", {"model": other, "optimizer": optimizer}, shards=other.shards)

    whole, its_optimizer = trained(Mixture(0, EXPERTS, seed=0), 1).values()
    moments = its_optimizer.state[whole.experts]["exp_avg"]
    torch.testing.assert_close(other.experts, whole.experts[other.mine])
    torch.testing.assert_close(optimizer.state[other.experts]["exp_avg"], moments[other.mine])
    print(f"Rank {rank} has experts {rank} to {rank + 3}, with their moments")
