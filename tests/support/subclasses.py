"""Wrapper subclasses that reshard knows nothing of, and the bits of any live tensor."""

import dataclasses

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor


@dataclasses.dataclass(frozen=True)
class Mode:
    name: str = "nearest"


class Coded(torch.Tensor):
    """Any inner tensors and context. It has values, and what stock DCP needs to save it."""

    @staticmethod
    def __new__(cls, shape, inner, **context):
        device = next(iter(inner.values())).device
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=device)

    def __init__(self, shape, inner, **context):
        vars(self).update(inner, **context, fields=sorted(inner), settings=sorted(context))

    def __tensor_flatten__(self):
        return self.fields, {key: getattr(self, key) for key in self.settings}

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(size, inner, **context)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is torch.ops.aten.is_pinned.default:
            return False
        if function not in (torch.ops.aten.detach.default, torch.ops.aten.view.default):
            raise NotImplementedError(function)
        fields, context = args[0].__tensor_flatten__()
        return cls(args[0].shape, {key: getattr(args[0], key) for key in fields}, **context)

    def dequantize(self):
        codes = self.table[self.codes.long() % 5] if "table" in self.fields else self.codes
        return codes.float() * getattr(self, "scale", 1) * getattr(self, "gain", 1)

    def __repr__(self):
        return f"Coded({self.fields})"


def by_rows(seed, rows=slice(None), columns=slice(None), **context):
    """A box of one [12, 8] tensor with a scale for each row, a table and an overall gain."""
    codes = (torch.arange(96) * (seed + 2) % 101).to(torch.int8).view(12, 8)[rows, columns]
    inner = {"codes": codes.clone(), "scale": (torch.arange(12.0)[:, None] + seed)[rows].clone()}
    inner |= {"gain": torch.tensor(seed / 4), "table": torch.arange(5.0)}
    return Coded(codes.shape, inner, **{"mode": Mode(), "offset": seed / 7} | context)


def holding(**tensors):
    """A module with a parameter `weight`, if there is one, and the others as buffers."""
    module = nn.Module()
    for name, tensor in tensors.items():
        if name == "weight":
            module.weight = nn.Parameter(tensor, requires_grad=False)
        else:
            module.register_buffer(name, tensor)
    return module


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def own(size):
    """This rank's range of a dimension, as `Shard` cuts it."""
    step = -(-size // dist.get_world_size())
    return slice(dist.get_rank() * step, (dist.get_rank() + 1) * step)


def as_dtensor(shard, shape, dim=0):
    like = torch.distributed.tensor.empty(shape, device_mesh=mesh(), placements=[Shard(dim)])
    return DTensor(shard, like._spec, requires_grad=False)


def sharded(seed, dim=0):
    cut = (own(12), slice(None)) if dim == 0 else (slice(None), own(8))
    return as_dtensor(by_rows(seed, *cut), (12, 8), dim)


def around_dtensors(seed):
    whole = by_rows(seed)
    inner = {key: getattr(whole, key) for key in whole.fields}
    inner |= {key: distribute_tensor(inner[key], mesh(), [Shard(0)]) for key in ("codes", "scale")}
    return Coded((12, 8), inner, mode=whole.mode, offset=whole.offset)


def bits(tensor, name=""):
    """Copies of the plain tensors in this rank's part, and the contexts' numbers, by name."""
    if isinstance(tensor, nn.Module):
        tensor = dict(tensor.named_parameters()) | dict(tensor.named_buffers())
    if isinstance(tensor, torch.optim.Optimizer):
        tensor = tensor.state_dict()["state"]
    if isinstance(tensor, dict):
        return {k: v for key, one in tensor.items() for k, v in bits(one, f"{name}/{key}").items()}
    if isinstance(tensor, DTensor):
        return bits(tensor._local_tensor, name)
    if not hasattr(tensor, "__tensor_flatten__"):
        return {name: torch.as_tensor(tensor).detach().clone()}
    found = {key: getattr(tensor, key) for key in tensor.__tensor_flatten__()[0]}
    found |= {key: value for key, value in vars(tensor).items() if type(value) is float}
    return bits(found, f"{name}:{type(tensor).__name__}")


def assert_bits(found, expected):
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(found[name].double(), tensor.double()), name
