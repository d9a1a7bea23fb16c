"""A training loop that carries on after a crash or a SIGTERM, on any number of ranks.

torchrun --nproc-per-node 2 --max-restarts 3 examples/resumable.py runs/resumable
"""

import signal

import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import reshard

STEPS, EPOCHS, GLOBAL_BATCH = 24, 5, 12


def main(folder, steps=STEPS, after_step=lambda step, loss: None):
    model = toy.fsdp2(toy.model(0).insert(2, nn.Dropout(0.2)))
    state = toy.with_optimizer(model)
    optimizer = state["optimizer"]
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    samples = torch.randn(60, 6)
    torch.manual_seed(dist.get_rank())  # for dropout, which is fresh on another number of ranks
    batch_size = GLOBAL_BATCH // dist.get_world_size()
    loader = StatefulDataLoader(samples, batch_size, sampler=DistributedSampler(samples))
    data = reshard.DataPosition(loader)
    state |= {"scheduler": scheduler, "data": data, "rng": reshard.RNG()}

    when = {"every_steps": 4, "on_signals": [signal.SIGTERM]}
    with reshard.Checkpointer(folder, keep_last=2, **when) as run:
        step = run.resume(state) or 0
        for batch in data.until(epoch=EPOCHS if step < steps else 0):
            loss = (model(batch) - batch.flip(1)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            step += 1
            run.maybe_save(step, state, metrics={"loss": loss})
            after_step(step, loss.item())
            if run.preempted or step == steps:
                break


if __name__ == "__main__":
    with toy.job() as folder:
        main(folder, after_step=lambda step, loss: dist.get_rank() or print(step, loss))
