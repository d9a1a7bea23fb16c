"""Asking an unknown subclass whether cutting its inner tensors cuts its values.

Shapes only suggest so: the rows may be interleaved, a square may be transposed, and a table may
happen to have one entry for each row. So a small sample is cut, and the class judges the result.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch

from reshard.core import torch_bridge
from reshard.core.boxes import put
from reshard.core.subclasses import recutting
from reshard.core.subclasses.packed import Packed
from reshard.training.layouts import subclass

# A sample has this size along the cut, which suits the usual blocks. Its middle third suits none.
_SIZE, _THIRD = 128, 43

_VALUES: list[Callable[[torch.Tensor], torch.Tensor]] = [
    lambda tensor: tensor.dequantize(),
    lambda tensor: torch.empty(tensor.shape, device=tensor.device).copy_(tensor),
    lambda tensor: tensor + 0,
]
_CUTS: list[Callable[[torch.Tensor, int], torch.Tensor]] = [
    lambda tensor, dim: tensor.chunk(3, dim)[1],
    lambda tensor, dim: tensor[(*[slice(None)] * dim, slice(_THIRD, 2 * _THIRD))],
]


@dataclass
class Trial:
    """For instances of `cls` that are like `shard`, and have this live `context`."""

    cls: type[torch.Tensor]
    shard: Packed
    context: Mapping[str, object]
    device: torch.device | str | int

    def confirms(self, dim: int, axes: Mapping[str, int]) -> bool:
        """Whether a cut along `dim` cuts these inner tensors along these axes, and no others."""
        random, whole, part = torch.Generator().manual_seed(0), {}, {}
        for name, one in self.shard.inner.items():
            shape = put(one.shape, axes[name], _SIZE) if name in axes else one.shape
            dtype = torch_bridge.torch_dtype(one.dtype)
            # Integers are 0 or 1, since they may be indices.
            values = 2 * torch.rand(shape, generator=random, device="cpu")
            values = values + 1 if dtype.is_floating_point else values.int()
            whole[name] = values = values.to(self.device, dtype)
            part[name] = _middle(values, axes[name]).clone() if name in axes else values
        with torch.no_grad():
            return _agree(self._sample(dim, _SIZE, whole), self._sample(dim, _THIRD, part), dim)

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


def _middle(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    return tensor.narrow(dim, _THIRD, _THIRD)


def _agree(whole: torch.Tensor, part: torch.Tensor, dim: int) -> bool:
    """By their values if the class gives those, and otherwise by the cut that it makes itself."""
    if (expected := _values(whole)) is not None:
        found = _values(part)
        is_telling = bool((expected != expected.narrow(dim, 0, 1)).any())
        return is_telling and found is not None and torch.allclose(found, _middle(expected, dim))
    for cut in _CUTS:
        with suppress(Exception):
            own, ours = subclass.inner_of(cut(whole, dim)), subclass.inner_of(part)
            return all(torch.equal(own[name].float(), one.float()) for name, one in ours.items())
    return False


def _values(tensor: torch.Tensor) -> torch.Tensor | None:
    for way in _VALUES:
        with suppress(Exception):  # a class implements what it likes, and fails as it likes
            if type(values := way(tensor)) is torch.Tensor and values.shape == tensor.shape:
                return values.float()
    return None
