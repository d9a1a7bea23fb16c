"""A DCP checkpoint with `module.` in its keys goes into any layout, and new saves are plain.

torchrun --nproc-per-node 2 examples/ddp_prefix.py runs/ddp
"""

import torch.distributed.checkpoint as dcp
import toy
from torch.nn.parallel import DistributedDataParallel as DDP

import reshard

with toy.job() as folder:
    ddp = toy.trained(DDP(toy.model(0)))
    dcp.save({key: part.state_dict() for key, part in ddp.items()}, checkpoint_id=folder / "old")

    state = toy.with_optimizer(toy.fsdp2(toy.model(1)))
    report = reshard.load(folder / "old", state)
    assert report.renamed["model.module.0.weight"] == "model.0.weight"
    toy.carries_on(state, ddp)

    reshard.save(folder / "new", ddp)
    assert list(reshard.open(folder / "new")["model"]) == list(toy.model(0).state_dict())
