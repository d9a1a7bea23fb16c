"""Tensors of every dtype and kind of view, and comparing what was read with them."""

import torch

from reshard.core.dtypes import BY_NAME


def every_dtype(names=BY_NAME):
    """Random bits, NaNs included, in each dtype that this torch has."""
    generator, found = torch.Generator().manual_seed(0), {}
    for name in names:
        if dtype := getattr(torch, name, None):
            high, shape = 2 if name == "bool" else 256, (3, 4 * dtype.itemsize)
            bits = torch.randint(high, shape, dtype=torch.uint8, generator=generator)
            found[name] = bits.view(dtype)
    return found


def views():
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    return {
        "whole": base,
        "offset": base[1],
        "permuted": base.permute(3, 0, 2, 1),
        "stepped": base[:, ::2, 1:, ::3],
        "expanded": base[0, 0, :, :1].expand(3, 4, 6),
        "overlapping": base.flatten().unfold(0, 7, 2),
        "diagonal": base[1, 2].diagonal(),
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "scalar": base[1, 2, 3, 4],
        "empty": base[:, :0],
    }


def assert_read_as(found, expected):
    """`found` has lazy tensors with exactly the names, dtypes, shapes and bits of `expected`."""
    assert set(found) == set(expected)
    for name, tensor in expected.items():
        got = found[name].torch()
        assert (got.dtype, got.shape) == (tensor.dtype, tensor.shape), name
        assert _bytes(got) == _bytes(tensor), name


def _bytes(tensor):
    bits = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor  # not all can be copied
    dense = bits.detach().clone(memory_format=torch.contiguous_format)
    return bytes(dense.untyped_storage())
