"""Optimizer state goes from ids to names and back, between plain, DDP and FSDP models.

torchrun --nproc-per-node 2 examples/optimizer_keys.py runs/keys
"""

import toy
from torch.nn.parallel import DistributedDataParallel as DDP

import reshard

with toy.job():
    # From ids, as DDP's optimizer has them, to names, and into FSDP2.
    ddp = toy.trained(DDP(toy.model(0)))
    by_name = reshard.rekey_optimizer(ddp["optimizer"].state_dict(), to="names", **ddp)
    sharded = toy.with_optimizer(toy.fsdp2(toy.model(1)))
    reshard.load({"model": ddp["model"].state_dict(), "optimizer": by_name}, sharded)
    toy.carries_on(sharded, ddp)

    # From names, as a sharded model has them, to the ids that `load_state_dict` takes.
    full = reshard.state_dict(sharded)
    plain = toy.with_optimizer(toy.model(2))
    plain["model"].load_state_dict(full["model"])
    by_id = reshard.rekey_optimizer(full["optimizer"], to="ids", **plain)
    plain["optimizer"].load_state_dict(by_id)
    toy.carries_on(plain, sharded)
