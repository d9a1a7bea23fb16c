"""`Local`: what one rank holds of a live tensor, whatever its layout."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from reshard.core import torch_bridge
from reshard.core.boxes import Box, Shape
from reshard.core.errors import MismatchError, UnsupportedError
from reshard.core.lazy import LazyTensor, Spread
from reshard.core.pieces import Block, Piece
from reshard.core.subclasses import schemes

Device = torch.device | str | int


class Part(NamedTuple):
    box: Box  # in the whole tensor
    view: torch.Tensor  # the live memory, in the box's sizes


@dataclass(eq=False, slots=True)  # never changed, but a frozen one takes four times as long to make
class Local:
    shape: Shape  # of the whole tensor
    dtype: torch.dtype
    parts: tuple[Part, ...]
    #: Whether some rank may not hold it whole. All ranks say the same.
    is_spread: bool = False

    @property
    def boxes(self) -> list[Box]:
        return [part.box for part in self.parts]

    @property
    def is_whole(self) -> bool:
        return sum(part.box.volume for part in self.parts) == Box.whole(self.shape).volume

    def within(self, shape: Shape, offsets: Shape, name: str) -> Local:
        """This tensor as one box of a larger one, as `shards=` declares it."""
        if not Box(offsets, self.shape).fits(shape):
            raise MismatchError(
                f"shards= puts {name}, of shape {self.shape}, at {offsets} in a tensor of shape "
                f"{shape}, where it does not fit.",
                "Give the full shape and this rank's offsets, one for each dimension.",
            )
        return self.placed(shape, offsets)

    def placed(self, shape: Shape, offsets: Shape, is_spread: bool = True) -> Local:
        parts = tuple(Part(box.shifted(offsets), view) for box, view in self.parts)
        return Local(shape, self.dtype, parts, is_spread)

    def lazy(
        self, label: str = "", block: Callable[[torch.Tensor], Block] = torch_bridge.block_of
    ) -> LazyTensor:
        """The whole tensor, with holes where other ranks hold it."""
        parts = [Piece.of(box, block(view)) for box, view in self.parts]
        kind = Spread if self.is_spread else LazyTensor
        return kind(self.shape, torch_bridge.numpy_dtype(self.dtype), parts, label)


def dense(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """A tensor's own memory, outside autograd, provided that its values are simply there."""
    if type(tensor) is not torch.Tensor and torch.nn.parameter.is_lazy(tensor):
        raise UnsupportedError(
            f"{name} belongs to a lazy module and has no shape yet.", "Run one forward pass first."
        )
    if not torch_bridge.is_plain(tensor):
        if (values := unwrapped(tensor)) is not tensor:
            return dense(values, name)
        raise not_dense(tensor, name)
    return tensor.detach()


def is_sparse(value: object) -> bool:
    layout = value.layout if isinstance(value, torch.Tensor) else torch.strided
    return layout is not torch.strided and "sparse" in str(layout)


def not_dense(tensor: torch.Tensor, name: str) -> UnsupportedError:
    kind = f"{type(tensor).__name__}, {tensor.layout}"
    remedy = "A subclass needs __tensor_flatten__, and one box on each rank."
    if is_sparse(tensor):
        remedy = "Replace it with its to_dense(), or with its indices and values."
    elif tensor.is_quantized:
        kind, remedy = "quantized", "Replace it with its dequantize()."
    return UnsupportedError(
        f"{name} is a kind of tensor ({kind}) whose values reshard cannot find in its memory.",
        f"{remedy} Or give its module state-dict hooks that turn it into plain tensors and back.",
    )


def kind_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor inside a subclass that is known to keep its values as they are, or else itself."""
    inner = schemes.values_in(kind_of(type(tensor)))
    return tensor if inner is None else getattr(tensor, inner)


def whole(tensor: torch.Tensor, name: str) -> Local:
    view = dense(tensor, name)
    shape = tuple(view.shape)
    return Local(shape, view.dtype, (Part(Box.whole(shape), view),) if all(shape) else ())


def memory_key(view: torch.Tensor) -> tuple[Hashable, ...]:
    """Equal for tensors that show the same elements of the same storage in the same way."""
    storage, offset = view.untyped_storage()._cdata, int(view.storage_offset())
    return storage, offset, view.shape, view.stride(), view.dtype, view.is_conj(), view.is_neg()


def is_a(value: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a part of torch that the program does not use."""
    cls: Any = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(value, cls)


def is_pending(tensor: object) -> bool:
    """Whether it stands for the result of a collective that may still be running."""
    return is_a(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor")


@contextmanager
def internals_of(layout: str) -> Iterator[None]:
    """Around the use of private attributes, which another release of torch may have moved."""
    try:
        yield
    except (AttributeError, TypeError, ValueError) as error:
        raise unknown_internals(layout, error) from error


def unknown_internals(layout: str, error: Exception) -> UnsupportedError:
    return UnsupportedError(
        f"The internals of {layout} in torch {torch.__version__} are not the ones that reshard "
        f"knows ({type(error).__name__}: {error}).",
        "Upgrade reshard, or use a release of torch that its README lists.",
    )
