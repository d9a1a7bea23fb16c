"""One file of ShardedTensors per rank, from an FSDP1 job, goes into FSDP2 at another size.

torchrun --nproc-per-node 2 examples/per_rank_files.py runs/per-rank   # writes the old files
torchrun --nproc-per-node 3 examples/per_rank_files.py runs/per-rank   # resumes from them
"""

import torch
import torch.distributed as dist
import toy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType

import reshard


def old_job(folder):
    state = toy.trained(FSDP(toy.model(0), device_id=torch.device("cpu"), use_orig_params=True))
    model, optimizer = state.values()
    with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        shards = {"model": model.state_dict(), "optimizer": FSDP.optim_state_dict(model, optimizer)}
    torch.save(shards, folder / f"rank{dist.get_rank()}.pt")


def new_job(folder):
    state = toy.with_optimizer(toy.fsdp2(toy.model(1)))
    reshard.load(folder, state)
    toy.carries_on(state, toy.trained(toy.model(0)))


with toy.job() as folder:
    (new_job if any(folder.iterdir()) else old_job)(folder)
