"""What is noted of a tensor at the call, to prove later that its copy has the same values."""

from __future__ import annotations

from math import isqrt

import numpy as np
import torch

# Each costs a cache miss, during the stall.
_SAMPLES = 16
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def sample(array: np.ndarray) -> bytes:
    """A few elements, evenly spread."""
    return array.flat[:: array.size // _SAMPLES | 1].tobytes()


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's values as one row of integers, on its device."""
    values = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    return values.view(_WORDS[tensor.element_size()])


def sums(tensor: torch.Tensor) -> torch.Tensor:
    """The sums of the rows and of the columns of a tensor's bits, laid out as a square.

    Integers wrap around, so every device gets the same. Changes go unseen only if they cancel in
    each row and each column. The width is odd, so that the same change to all elements does not.
    """
    square, rest = _square(words := bits(tensor))
    return torch.cat([square.sum(0, dtype=words.dtype), square.sum(1, dtype=words.dtype), rest])


def row_sums(tensor: torch.Tensor) -> torch.Tensor:
    """The rows alone, in the widest words that fit: a few times faster than `sums`."""
    words = bits(tensor)
    size = words.element_size()
    if len(words) and not (words.nbytes % 8 or words.storage_offset() * size % 8):
        words = words.view(torch.int64)
    square, rest = _square(words)
    return torch.cat([square.sum(1, dtype=words.dtype), rest])


def _square(words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    width = isqrt(len(words)) | 1
    height = len(words) // width
    return words[: height * width].view(height, width), words[height * width :]
