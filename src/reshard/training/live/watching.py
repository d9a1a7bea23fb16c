"""`Watch`: whether a model's parameters have been written to, as far as torch can tell."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from weakref import WeakSet

from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from reshard.core import lazy
from reshard.core.errors import ReshardError
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import MemoryBlock
from reshard.core.torch_bridge import DeviceBlock
from reshard.training.layouts.tensors import is_packed
from reshard.training.live.entries import Weights

_watches: WeakSet[Watch] = WeakSet()


class Watch:
    """A module's buffers are not watched, since a forward pass may rewrite them."""

    def __init__(self, models: Iterable[Weights]) -> None:
        self._by_address = {
            view.data_ptr(): (slot, slot.tensor._version)
            for weights in models
            for _, slot in weights.slots()
            if slot.is_parameter or weights.mapping
            if not (slot.tensor.is_inference() or is_packed(slot.tensor))
            for _, view in slot.carve(slot.tensor).parts
        }
        #: The `id` of each parameter that an optimizer has begun to step.
        self.stepped: set[int] = set()
        if self._by_address:
            _listen()
            _watches.add(self)

    def require_unchanged(self, tensors: Iterable[LazyTensor]) -> None:
        """For the parameters that these are made of."""
        for address in self._by_address and _addresses(tensors):
            slot, version = self._by_address.get(address, (None, 0))
            if slot and (slot.tensor._version != version or id(slot.tensor) in self.stepped):
                raise ReshardError(
                    f"{slot.name} was changed before the stream had fetched it, so the stream "
                    "would mix two versions of the model.",
                    "Train once the stream has ended, or stream reshard.state_dict(model).",
                )


def _addresses(tensors: Iterable[LazyTensor]) -> Iterator[int]:
    for block in lazy.stored_blocks(piece for one in tensors for piece in lazy.pieces_of(one)):
        if isinstance(block, MemoryBlock):
            yield block.array.ctypes.data
        elif isinstance(block, DeviceBlock):
            yield block.tensor.data_ptr()


@cache
def _listen() -> None:
    """For good, since a hook cannot safely be removed while an optimizer may be stepping."""
    register_optimizer_step_pre_hook(_note_step)


def _note_step(optimizer: Optimizer, *_: object) -> None:
    """A version goes up only after a write, and not at all in a fused optimizer."""
    for watch in list(_watches):
        for group in optimizer.param_groups:
            watch.stepped.update(id(one) for one in group["params"] if one.grad is not None)
