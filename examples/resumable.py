"""A training loop that carries on by itself after a crash, bit for bit.

torchrun --nproc-per-node 2 --max-restarts 3 examples/resumable.py runs/resumable
"""

import torch
import torch.distributed as dist
import toy
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import reshard

STEPS = 24


def main(folder, steps=STEPS, after_step=lambda step, loss: None):
    model = toy.fsdp2(toy.model(0).insert(2, nn.Dropout(0.2)))
    state = toy.with_optimizer(model)
    optimizer = state["optimizer"]
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    torch.manual_seed(dist.get_rank())
    loader = StatefulDataLoader(torch.randn(20, 6), batch_size=4, shuffle=True)
    # On another number of ranks, each starts a fresh epoch, with fresh random numbers.
    state |= {"scheduler": scheduler, "loader": reshard.PerRank(loader, on_resize="fresh")}
    state |= {"rng": reshard.RNG()}

    with reshard.Checkpointer(folder, keep_last=2) as checkpoints:
        step = checkpoints.resume(state) or 0
        while step < steps:
            for batch in loader:
                loss = (model(batch) - batch.flip(1)).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                step += 1
                if step % 4 == 0:
                    checkpoints.save(step, state)
                after_step(step, loss.item())
                if step == steps:
                    break


if __name__ == "__main__":
    with toy.job() as folder:
        main(folder, after_step=lambda step, loss: dist.get_rank() or print(step, loss))
