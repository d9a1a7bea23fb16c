"""Asking an unknown subclass whether cutting its inner tensors cuts its values.

Shapes only suggest so: the rows may be interleaved, a square may be transposed, and a table may
happen to have one entry for each row. So a small sample is cut, and the class judges the result.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import gcd

import torch

from reshard.core import torch_bridge
from reshard.core.boxes import Shape, put
from reshard.core.subclasses import recutting
from reshard.core.subclasses.packed import Packed
from reshard.training.layouts import subclass
from reshard.training.layouts.local import Device

# The blocks in a sample, of small ones and of large. These numbers suit the usual tilings, and
# their middle thirds, of 43 and of 3 blocks, suit none.
_MANY, _FEW, _SMALL_BLOCK = 128, 8, 8

_VALUES: list[Callable[[torch.Tensor], torch.Tensor]] = [
    lambda tensor: tensor.dequantize(),
    lambda tensor: torch.empty(tensor.shape, device=tensor.device).copy_(tensor),
    lambda tensor: tensor + 0,
]
_CUTS: list[Callable[[torch.Tensor, int, int], torch.Tensor]] = [
    lambda tensor, dim, size: tensor.split(size, dim)[1],
    lambda tensor, dim, size: tensor[(*[slice(None)] * dim, slice(size, 2 * size))],
]


@dataclass
class Trial:
    """For instances of `cls` that are like `shard`, and have this live `context`."""

    cls: type[torch.Tensor]
    shard: Packed
    context: Mapping[str, object]
    device: Device

    def confirms(self, dim: int, axes: Mapping[str, int]) -> bool:
        """Whether a cut along `dim` cuts these inner tensors along these axes, and no others."""
        size, inner = self.shard.shape[dim], self.shard.inner
        held = gcd(size, *(inner[name].shape[axis] for name, axis in axes.items()))  # blocks
        block = size // held
        count = _MANY if block <= _SMALL_BLOCK else _FEW
        third = -(-count // 3)
        random, whole, part = torch.Generator().manual_seed(0), {}, {}
        for name, one in inner.items():
            dtype = torch_bridge.torch_dtype(one.dtype)
            if (axis := axes.get(name)) is None:
                whole[name] = part[name] = self._random(one.shape, dtype, random)
            else:
                cells = one.shape[axis] // held
                whole[name] = self._random(put(one.shape, axis, count * cells), dtype, random)
                part[name] = whole[name].narrow(axis, third * cells, third * cells).contiguous()
        samples = self._sample(dim, count * block, whole), self._sample(dim, third * block, part)
        with torch.no_grad():
            return _agree(*samples, dim)

    def _random(self, shape: Shape, dtype: torch.dtype, random: torch.Generator) -> torch.Tensor:
        """Integers are 0 or 1, since they may be indices."""
        values = 2 * torch.rand(shape, generator=random, device="cpu")
        return (values + 1 if dtype.is_floating_point else values.int()).to(self.device, dtype)

    def _sample(self, dim: int, size: int, inner: dict[str, torch.Tensor]) -> torch.Tensor:
        shape = put(self.shard.shape, dim, size)
        sizes = {
            key: type(value)(shape)  # type: ignore[call-arg]
            for key, value in self.context.items()
            if recutting.is_shape(value, self.shard.shape)
        }
        dtype = torch_bridge.torch_dtype(self.shard.dtype)
        attributes = {**self.context, **sizes, **inner}
        return subclass.assembled(self.cls, shape, dtype, self.device, attributes)


def _agree(whole: torch.Tensor, part: torch.Tensor, dim: int) -> bool:
    """Whether `part` is the second of its size in `whole`.

    Their values show it, or if the class gives none, the cut that it makes itself.
    """
    size = part.shape[dim]
    if (values := _values(whole)) is not None:
        expected, found = values.narrow(dim, size, size), _values(part)
        is_telling = not torch.equal(expected, values.narrow(dim, 0, size))
        return is_telling and found is not None and torch.allclose(found, expected)
    for cut in _CUTS:
        with suppress(Exception):
            own, ours = subclass.inner_of(cut(whole, dim, size)), subclass.inner_of(part)
            return all(torch.equal(own[name].float(), one.float()) for name, one in ours.items())
    return False


def _values(tensor: torch.Tensor) -> torch.Tensor | None:
    for way in _VALUES:
        with suppress(Exception):  # a class implements what it likes, and fails as it likes
            if type(values := way(tensor)) is torch.Tensor and values.shape == tensor.shape:
                return values.float()
    return None
