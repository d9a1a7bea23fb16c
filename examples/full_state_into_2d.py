"""A full state dict, in a file or on rank 0 alone, goes into FSDP1 + tensor parallelism.

torchrun --nproc-per-node 4 examples/full_state_into_2d.py runs/2d
"""

import torch
import torch.distributed as dist
import toy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import reshard

with toy.job() as folder:
    full = None
    if dist.get_rank() == 0:
        full = {key: part.state_dict() for key, part in toy.trained(toy.model(0)).items()}
        torch.save(full, folder / "full.pt")
    dist.barrier()

    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    for source in (folder / "full.pt", full):  # `full` is None on the other ranks
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        model = parallelize_module(toy.model(1), mesh["tp"], plan)
        cpu = torch.device("cpu")
        model = FSDP(model, device_mesh=mesh["dp"], device_id=cpu, use_orig_params=True)
        state = toy.with_optimizer(model)
        reshard.load(source, state)
        toy.carries_on(state, toy.trained(toy.model(0)))
