"""Sharing memory between torch and numpy. torch is imported only once it is needed."""

from __future__ import annotations

import ctypes
import sys
import weakref
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from reshard.core import device_copies, dtypes
from reshard.core.errors import UnsupportedError
from reshard.core.pieces import MEMORY, Block, Medium, MemoryBlock, Piece

if TYPE_CHECKING:
    import torch

# A larger copy from a device is no slab of a save, and is not worth keeping pinned memory for.
_PINNED_BYTES = 16 << 20

_exposed: set[weakref.ref[_Exposed]] = set()


def is_tensor(value: object) -> bool:
    module = sys.modules.get("torch")
    return module is not None and isinstance(value, module.Tensor)


def require_torch() -> ModuleType:
    try:
        import torch
    except ImportError:
        raise UnsupportedError(
            "This call needs PyTorch, which is not installed.",
            "Install it (pip install torch), or use LazyTensor.numpy().",
        ) from None
    return torch


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return dtypes.parse(dtype)


@cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    name = dtypes.name_of(dtype)
    if not hasattr(require_torch(), name):
        raise UnsupportedError(f"This release of PyTorch has no dtype {name}. Use a newer one.")
    return getattr(require_torch(), name)


@cache
def _carrier(dtype: np.dtype) -> np.dtype:
    """A type of the same width that both libraries have."""
    native = dtype.kind in "bic" or dtype.name in ("uint8", "float16", "float32", "float64")
    return dtype if native else np.dtype(f"i{dtype.itemsize}")


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The memory of a plain CPU tensor, as an array."""
    dtype, shape = numpy_dtype(tensor.dtype), tensor.shape
    if 0 in shape:
        return np.empty(shape, dtype)
    address, storage = tensor.data_ptr(), tensor.untyped_storage()
    if address == 0 or storage.nbytes() == 0:
        raise UnsupportedError(
            f"A tensor of shape {tuple(shape)} has had its storage freed.",
            "Pass the module that owns it, so that reshard can find its shards.",
        )
    # Not `.numpy()`, which forbids resizing the storage ever after; FSDP resizes storages.
    memory: Any = _Exposed.from_address(address)
    memory.storage = storage
    _exposed.add(weakref.ref(memory, _exposed.discard))
    if tensor.is_contiguous():
        return np.ndarray(shape, dtype, memory)
    return np.ndarray(shape, dtype, memory, 0, [step * dtype.itemsize for step in tensor.stride()])


class _Exposed(ctypes.Array[ctypes.c_ubyte]):
    """Offers numpy the memory from an address on, and keeps its storage alive for the array."""

    __slots__ = ("__weakref__", "storage")
    # One length for all, since ctypes makes a class for each. The array's own shape bounds it.
    _type_, _length_ = ctypes.c_ubyte, sys.maxsize
    __hash__ = object.__hash__
    storage: torch.UntypedStorage


def exposed_storages() -> set[int]:
    """The ids of the storages whose address an array from `to_numpy` still has."""
    return {id(one.storage) for ref in _exposed.copy() if (one := ref()) is not None}


def from_numpy(array: np.ndarray) -> torch.Tensor:
    tensor = require_torch().from_numpy(array.view(_carrier(array.dtype)))
    return tensor.view(torch_dtype(array.dtype))


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are simply the elements of its storage."""
    torch, cls = sys.modules["torch"], type(tensor)
    if cls is not torch.Tensor and cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def is_addressable(tensor: torch.Tensor) -> bool:
    """Whether `to_numpy` sees the tensor's values."""
    return tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())


def block_of(tensor: torch.Tensor) -> Block:
    if not is_plain(tensor) or tensor.is_meta:
        kind = "meta" if tensor.is_meta else f"{type(tensor).__name__}, {tensor.layout}"
        raise UnsupportedError(
            f"This tensor ({kind}) is not a plain dense tensor with data.",
            "Pass it to reshard.save or reshard.load as it is, or make it a plain tensor first.",
        )
    return MemoryBlock(to_numpy(tensor)) if is_addressable(tensor) else DeviceBlock(tensor)


class DeviceBlock:
    """A tensor on an accelerator. Only the piece that is asked for comes to the host."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.dtype = tensor.detach(), numpy_dtype(tensor.dtype)

    @property
    def medium(self) -> Medium:
        return MEMORY

    def view(self, piece: Piece) -> np.ndarray:
        offset, strides = piece.strided(self.tensor.stride())
        sizes = piece.box.sizes
        # torch has no negative strides: take such dimensions forwards, and flip them on the host.
        offset += sum(stride * (size - 1) for stride, size in zip(strides, sizes) if stride < 0)
        start = self.tensor.storage_offset() + offset
        part = self.tensor.as_strided(sizes, [abs(stride) for stride in strides], start)
        with device_copies.on_device(part.device):
            memory = device_copies.host_memory(
                part.nbytes, part.is_cuda and part.nbytes <= _PINNED_BYTES
            )
            array = memory.view(self.dtype).reshape(sizes)
            ready = device_copies.mark([part])
            device_copies.wait(device_copies.start([(part, from_numpy(array))], ready))
        backwards = tuple(dim for dim, stride in enumerate(strides) if stride < 0)
        return np.flip(array, backwards) if backwards else array
