"""1 GB of weights from 2 FSDP2 ranks to 2 tensor-parallel ranks, and streamed, beside plain torch.

python benchmarks/live_weights.py [--repeats N] [PART ...]
"""

import argparse
from functools import partial

import torch
import torch.distributed as dist
from contest import contest, on_ranks, table
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import reshard

RAW = "raw gloo send"
WIDTH, LAYERS = 1024, 15
# A decoder's layer: each matrix's sizes in widths, and how tensor parallelism splits it.
MATRICES = dict.fromkeys("qkv", (1, 1, ColwiseParallel)) | {"o": (1, 1, RowwiseParallel)}
MATRICES |= dict.fromkeys(["gate", "up"], (1, 4, ColwiseParallel))
MATRICES |= {"down": (4, 1, RowwiseParallel)}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        for name, (inputs, outputs, _) in MATRICES.items():
            self.add_module(name, nn.Linear(inputs * WIDTH, outputs * WIDTH, bias=False))
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)


def decoder():
    with torch.device("meta"):
        return nn.Sequential(*(Layer() for _ in range(LAYERS)))


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def trainer(mesh):
    model = decoder()
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    for parameter in model.to_empty(device="cpu").parameters():
        local(parameter).uniform_(1, 2)
    return model


def generator(mesh, dtype):
    model = decoder().to(dtype)
    for layer in model:
        parallelize_module(layer, mesh, {name: style() for name, (*_, style) in MATRICES.items()})
    return model.to_empty(device="cpu")


@torch.no_grad()
def gather_and_broadcast(source, target, dtype, group):
    """The first trainer sends each whole tensor, and each generator keeps its part."""
    for parameter in (source or target).parameters():
        whole = (
            parameter.full_tensor().to(dtype)
            if source
            else torch.empty(parameter.shape, dtype=dtype)
        )
        if dist.get_rank() != 1:
            dist.broadcast(whole, 0, group)
        if target:
            for placement in getattr(parameter, "placements", ()):
                whole = whole.chunk(2, placement.dim)[dist.get_rank() - 2]
            local(parameter).copy_(whole)


def raw_send(memory):
    """Each trainer sends as many bytes as a generator holds, from one buffer into another."""
    rank = dist.get_rank()
    dist.send(memory, rank + 2) if rank < 2 else dist.recv(memory, rank - 2)


def transferring(repeats, dtype=torch.float32):
    meshes, group = (
        [DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [2, 3])],
        dist.new_group([0, 2, 3]),
    )
    source = trainer(meshes[0]) if dist.get_rank() < 2 else None
    target = None if source else generator(meshes[1], dtype)
    parts = [local(one) for one in target.parameters()] if target else []
    length = torch.tensor(sum(part.nbytes for part in parts))
    dist.all_reduce(length, dist.ReduceOp.MAX)
    expected = []

    def check(name, _):
        """Each starts from zeros, and has to bring the same numbers."""
        if name != RAW:
            found = [part[..., ::7].sum(dtype=torch.float64).item() for part in parts]
            expected[:] = expected or found
            assert found == expected and all(found), f"{name} gave other values"
            torch._foreach_zero_(parts or [torch.ones(1)])

    contenders = {
        "full_tensor and broadcast": partial(gather_and_broadcast, source, target, dtype, group),
        RAW: partial(raw_send, torch.ones(length, dtype=torch.uint8)),
        "reshard": partial(reshard.transfer, source, target),
    }
    task = "transfer" if dtype == torch.float32 else "transfer, cast to bf16"
    return contest(task, contenders, repeats, after=check)


def streaming(repeats, dtype=torch.float32):
    model, expected = trainer(DeviceMesh("cpu", [0, 1])), []

    def consume(pairs):
        return [(name, tensor.view(-1)[[0, -1]].tolist()) for name, tensor in pairs]

    @torch.no_grad()
    def loop():
        return consume((n, one.full_tensor().to(dtype)) for n, one in model.named_parameters())

    def stream():
        with reshard.stream(model, dtype=dtype) as pairs:
            return consume(pairs)

    def check(name, found):
        expected[:] = expected or found
        assert found == expected, f"{name} gave other values"

    task = "stream" if dtype == torch.float32 else "stream, cast to bf16"
    return contest(task, {"a loop of full_tensor": loop, "reshard": stream}, repeats, after=check)


PARTS = {
    "transfer": (4, transferring, torch.float32),
    "transfer-cast": (4, transferring, torch.bfloat16),
    "stream": (2, streaming, torch.float32),
    "stream-cast": (2, streaming, torch.bfloat16),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    parts = map(PARTS.get, options.parts)
    rows = [on_ranks(size, run, options.repeats, dtype) for size, run, dtype in parts]
    print(table(rows), end="\n\n")
    for row in (row for row in rows if RAW in row.seconds):
        print(f"{row.task}: {row.speedup('reshard', RAW):.2f} of the speed of a {RAW}")


if __name__ == "__main__":
    main()
