"""A convolutional model with BatchNorm and an EMA copy, saved under DDP and loaded plainly.

torchrun --nproc-per-node 2 examples/ema.py runs/ema
"""

import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import ResNetConfig, ResNetForImageClassification

import reshard


def build(seed):
    torch.manual_seed(seed)
    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3)
    model = ResNetForImageClassification(config).to(memory_format=torch.channels_last)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    return {"model": model, "ema": ema, "optimizer": torch.optim.SGD(model.parameters(), 0.1, 0.9)}


with toy.job() as folder:
    state = build(0)
    state["model"] = nn.parallel.DistributedDataParallel(model := state["model"])
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        state["model"](torch.randn(4, 3, 16, 16), labels=torch.randint(3, (4,))).loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["ema"].update_parameters(model)

    # Each rank has its own BatchNorm statistics. Rank 0's are saved, as DDP itself would keep
    # them, with a warning for the EMA copy, which DDP does not manage.
    reshard.save(folder / "ckpt", state)

    reshard.load(folder / "ckpt", resumed := build(1))
    reshard.load(folder / "ckpt", served := build(2)["model"], at="ema.module")  # the average alone
    if dist.get_rank() == 0:
        pairs = [(resumed["model"], model), (resumed["ema"], state["ema"])]
        for got, expected in [*pairs, (served, state["ema"].module)]:
            torch.testing.assert_close(got.state_dict(), expected.state_dict(), rtol=0, atol=0)
        print("The model and its average are both back, bit for bit")
