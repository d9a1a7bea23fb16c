"""`Watch`: whether a model's parameters have been written to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from weakref import WeakSet

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from reshard.core import lazy
from reshard.core.errors import ReshardError
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import MemoryBlock
from reshard.core.torch_bridge import DeviceBlock
from reshard.training.live import fingerprints
from reshard.training.live.entries import Weights
from reshard.training.live.models import Slot

_watches: WeakSet[Watch] = WeakSet()


@dataclass(frozen=True)
class _Noted:
    """One part of a parameter, as it was."""

    slot: Slot
    view: torch.Tensor
    version: int
    #: Against a write that torch does not count, as one through `.data`.
    sums: torch.Tensor


class Watch:
    """A module's buffers are not watched, since a forward pass may rewrite them."""

    def __init__(self, models: Iterable[Weights], tensors: Iterable[LazyTensor]) -> None:
        """For the parameters that `tensors` are made of."""
        parts = {
            view.data_ptr(): (slot, view)
            for weights in models
            for _, slot in weights.slots()
            if slot.is_parameter or weights.mapping
            for _, view in slot.carve(slot.tensor).parts
        }
        #: How often each part is still to be read.
        self._reads = Counter(_addresses(tensors if parts else ()))
        self._noted = {
            address: _Noted(slot, view, _version(slot), fingerprints.row_sums(view.detach()))
            for address, (slot, view) in parts.items()
            if address in self._reads and not view.is_meta
        }
        #: The `id` of each parameter that an optimizer has begun to step.
        self.stepped: set[int] = set()
        if self._noted:
            _listen()
            _watches.add(self)

    def require_unchanged(self, tensors: Iterable[LazyTensor]) -> None:
        """Once for each of the tensors, after it has been read."""
        for address in self._noted and _addresses(tensors):
            self._reads[address] -= 1
            if (noted := self._noted.get(address)) and self._differs(noted, self._reads[address]):
                raise ReshardError(
                    f"{noted.slot.name} was changed before the stream had fetched it, so the "
                    "stream would mix two versions of the model.",
                    "Train once the stream has ended, or stream reshard.state_dict(model).",
                )

    def _differs(self, noted: _Noted, reads_left: int) -> bool:
        """Its values are compared once, though fused experts may make a hundred tensors."""
        if _version(noted.slot) != noted.version or id(noted.slot.tensor) in self.stepped:
            return True
        return not (reads_left or noted.sums.equal(fingerprints.row_sums(noted.view.detach())))


def _version(slot: Slot) -> int:
    return 0 if slot.tensor.is_inference() else slot.tensor._version


def _addresses(tensors: Iterable[LazyTensor]) -> Iterator[int]:
    for block in (block for one in tensors for block in lazy.stored_blocks(lazy.pieces_of(one))):
        if isinstance(block, MemoryBlock):
            yield block.array.ctypes.data
        elif isinstance(block, DeviceBlock):
            yield block.tensor.data_ptr()


@cache
def _listen() -> None:
    """For good, since a hook cannot safely be removed while an optimizer may be stepping."""
    register_optimizer_step_pre_hook(torch.compiler.disable(_note_step))


def _note_step(optimizer: Optimizer, *_: object) -> None:
    """A version goes up only after a write, and not at all in a fused optimizer."""
    for watch in list(_watches):
        for group in optimizer.param_groups:
            watch.stepped.update(id(one) for one in group["params"] if one.grad is not None)
