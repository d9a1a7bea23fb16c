"""`astype` rounds exactly as torch does, and refuses what torch would turn into infinities."""

from itertools import permutations

import numpy as np
import pytest
import torch

import reshard
from reshard.core import lazy

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
FLOATS += [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _samples(dtype):
    """Every value of a small type. Of a large one: random bits, ties, and the ties' neighbours."""
    size = dtype.itemsize
    if size <= 2:
        return torch.arange(1 << 8 * size).to(_BITS[size]).view(dtype)
    noise = torch.from_numpy(np.random.default_rng(0).integers(0, 256, 50_000 * size, np.uint8))
    ladders = [_samples(small).to(dtype).unique() for small in FLOATS[2:]]
    ties = torch.cat([steps[1:] / 2 + steps[:-1] / 2 for steps in ladders]).view(_BITS[size])
    return torch.cat([noise.view(_BITS[size]), ties - 1, ties, ties + 1]).view(dtype)


@pytest.mark.parametrize(("source", "target"), list(permutations(FLOATS, 2)), ids=str)
def test_floats_round_as_in_torch(source, target):
    values = _samples(source)
    fits = values.double().abs() <= torch.finfo(target).max
    values = values.view(_BITS[source.itemsize])[fits].view(source)
    got, bits = lazy.as_lazy(values).astype(target).torch(), _BITS[target.itemsize]
    assert got.dtype == target
    way = values.float() if target.itemsize < 4 else values  # torch 2.16 no longer goes this way
    assert torch.equal(got.view(bits), way.to(target).view(bits))


@pytest.mark.parametrize("target", FLOATS[1:], ids=str)
def test_overflow_is_an_error(target):
    values = torch.tensor([1, -2 * torch.finfo(target).max], dtype=torch.float64)
    with pytest.raises(reshard.MismatchError, match="overflows"):
        lazy.as_lazy(values).astype(target).numpy()


@pytest.mark.parametrize("target", [torch.float16, torch.bfloat16, torch.float8_e5m2], ids=str)
def test_infinities_and_nan_carry_over(target):
    values = torch.tensor([torch.inf, -torch.inf, torch.nan])
    got = lazy.as_lazy(values).astype(target).torch().float()
    torch.testing.assert_close(got, values, equal_nan=True)


def test_an_infinity_does_not_become_nan():
    with pytest.raises(reshard.MismatchError, match="inf"):
        lazy.as_lazy(torch.tensor([torch.inf])).astype(torch.float8_e4m3fn).numpy()


@pytest.mark.parametrize(
    ("value", "target"),
    [(300, "uint8"), (-1, "uint64"), (2, "bool"), (0.5, "int64"), (2**24 + 1, "float32")],
)
def test_other_casts_keep_every_value_or_fail(value, target):
    tensor = lazy.as_lazy(np.array([0, 1, value]))
    assert tensor[:2].astype(target).numpy().tolist() == [0, 1]
    with pytest.raises(reshard.MismatchError, match="exactly"):
        tensor.astype(target).numpy()


def test_unknown_and_complex_types_are_refused():
    for target in ("complex64", "float128", object):
        with pytest.raises(reshard.UnsupportedError):
            lazy.as_lazy(np.ones(1)).astype(target)
