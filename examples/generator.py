"""A policy trains under FSDP2 on samples from a tensor-parallel copy, which follows at every step.

torchrun --nproc-per-node 3 examples/generator.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import reshard

TOKENS, WIDTH = 16, 32
# Rank 1 does both. The two lists may also be the same, or have no rank in common.
TRAINERS, GENERATORS = [0, 1], [1, 2]


def policy(seed):
    torch.manual_seed(seed)
    hidden = nn.Linear(WIDTH, WIDTH), nn.Tanh()
    return nn.Sequential(nn.Embedding(TOKENS, WIDTH), *hidden, nn.Linear(WIDTH, TOKENS))


dist.init_process_group("gloo")
rank, prompts = dist.get_rank(), torch.arange(TOKENS).repeat(16)
training, generating = DeviceMesh("cpu", TRAINERS), DeviceMesh("cpu", GENERATORS)
trainer = generator = None
if rank in TRAINERS:
    trainer = fully_shard(policy(seed=0), mesh=training)
    optimizer = torch.optim.Adam(trainer.parameters(), lr=0.05)
if rank in GENERATORS:
    plan = {layer: ColwiseParallel(output_layouts=Replicate()) for layer in ("1", "3")}
    generator = parallelize_module(policy(seed=1), generating, plan)

for step in range(8):
    reshard.transfer(trainer, generator)  # a rank passes None for the one that it lacks

    samples = [None, None]
    if generator:
        with torch.no_grad():
            logits = generator(prompts).clone()  # a plain tensor, which can be pickled
        samples = [logits, torch.multinomial(logits.softmax(-1), 1)[:, 0]]
    dist.broadcast_object_list(samples, GENERATORS[-1])
    theirs, answers = samples

    if trainer:
        logits = trainer(prompts)
        torch.testing.assert_close(logits, theirs, rtol=0, atol=1e-5)
        rewards = (answers == (prompts + 1) % TOKENS).float()  # for counting on
        surprise = nn.functional.cross_entropy(logits, answers, reduction="none")
        ((rewards - rewards.mean()) * surprise).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"Step {step}: the same logits on both sides, reward {rewards.mean():.2f}")

dist.barrier()
dist.destroy_process_group()
