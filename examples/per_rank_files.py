"""One file of ShardedTensors per rank, from FSDP1 on 2 ranks, goes into FSDP2 on any number.

torchrun --nproc-per-node 3 examples/per_rank_files.py runs/per-rank
"""

import torch
import torch.distributed as dist
import toy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType

import reshard


def old_job(folder, group):
    cpu = torch.device("cpu")
    state = toy.trained(FSDP(toy.model(0), group, device_id=cpu, use_orig_params=True))
    model, optimizer = state.values()
    with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        shards = {"model": model.state_dict()}
        shards["optimizer"] = FSDP.optim_state_dict(model, optimizer, group=group)
    torch.save(shards, folder / f"rank{dist.get_rank()}.pt")


with toy.job() as folder:
    pair = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        old_job(folder, pair)
    dist.barrier()

    state = toy.with_optimizer(toy.fsdp2(toy.model(1)))
    reshard.load(folder, state)
    toy.carries_on(state, toy.trained(toy.model(0)))
