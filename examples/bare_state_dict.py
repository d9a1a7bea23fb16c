"""A `torch.save` of a bare state dict goes into FSDP, and a saved optimizer can be deleted later.

torchrun --nproc-per-node 2 examples/bare_state_dict.py runs/bare
"""

import torch
import torch.distributed as dist
import toy
from torch.distributed.checkpoint.format_utils import torch_save_to_dcp

import reshard

with toy.job() as folder:
    old = toy.trained(toy.model(0))["model"]
    if dist.get_rank() == 0:
        torch.save(old.state_dict(), folder / "model.pt")
        torch_save_to_dcp(folder / "model.pt", folder / "converted")
    dist.barrier()

    # Neither has a "model" key, and neither needs one.
    for source in (folder / "model.pt", folder / "converted"):
        model = toy.fsdp2(toy.model(1))
        reshard.load(source, {"model": model})
    state = toy.with_optimizer(model)
    toy.carries_on(state, toy.with_optimizer(old))

    # Each entry gets a folder of its own, so the optimizer can go once the run is over.
    reshard.save(folder / "final", state)
    if dist.get_rank() == 0:
        print("Dropping the optimizer freed", reshard.drop(folder / "final", "optimizer"), "bytes")
    dist.barrier()
    reshard.load(folder / "final", plain := toy.model(2))
    assert torch.equal(plain[0].weight, model[0].weight.full_tensor())
