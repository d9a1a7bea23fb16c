"""Random chains of edits of lazy tensors, in memory and in files, against numpy."""

import random
from math import prod

import numpy as np
import pytest
from safetensors.numpy import save_file

import reshard
from reshard.core import lazy
from reshard.storage import engine

ROUNDS = 150


def _index(rng, shape):
    items = []
    for size in shape:
        ends = [rng.choice([None, None, rng.randint(-size - 1, size + 1)]) for _ in range(2)]
        part = slice(*ends, rng.choice([None, 1, 2, 3, -1, -2]))
        items.append(rng.randrange(-size, size) if size and rng.random() < 0.15 else part)
    if rng.random() < 0.4:
        start, stop = sorted(rng.randint(0, len(items)) for _ in range(2))
        items[start:stop] = [...]
    if rng.random() < 0.2:
        items.insert(rng.randint(0, len(items)), None)
    return tuple(items)


def _edited(rng, tensor, array):
    """One random edit of both."""
    kind = rng.choice(["index", "index", "swap", "permute", "cast", "concat", "unflatten"])
    if kind == "index":
        index = _index(rng, array.shape)
        return tensor[index], np.asarray(array[index])
    if kind == "cast":
        dtype = rng.choice([np.float16, np.float32, np.float64])
        return tensor.astype(dtype), array.astype(dtype)
    if kind == "permute":
        order = rng.sample(range(array.ndim), array.ndim)
        return tensor.transpose(order), array.transpose(order)
    if array.ndim == 0:
        return tensor[None], array[None]
    dim, other = (rng.randrange(-array.ndim, array.ndim) for _ in range(2))
    if kind == "swap":
        return tensor.transpose(dim, other), array.swapaxes(dim, other)
    if kind == "unflatten" and array.ndim == 1:
        rows = rng.choice([n for n in (1, 2, 3, 4) if len(array) % n == 0])
        shape = rows, len(array) // rows
        return lazy.unflatten(tensor, shape), array.reshape(shape)
    back = (*[slice(None)] * (dim % array.ndim), slice(None, None, -2))
    joined = reshard.concat([tensor, tensor[back], -array], dim)
    return joined, np.concatenate([array, array[back], -array], dim)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("home", ["memory", "file", "file, in small steps"])
def test_chains_of_edits(seed, home, tmp_path, monkeypatch):
    rng, values = random.Random(seed), np.random.default_rng(seed)
    shapes = [[rng.randint(1, 8) for _ in range(rng.randint(0, 4))] for _ in range(ROUNDS)]
    arrays = {str(n): values.standard_normal(shape, np.float32) for n, shape in enumerate(shapes)}
    save_file(arrays, tmp_path / "a.safetensors")
    if "small" in home:
        for name in ("_JOB_BYTES", "_WINDOW_BYTES", "_GAP_BYTES"):
            monkeypatch.setattr(engine, name, 64)
    checkpoint = reshard.open(arrays if home == "memory" else tmp_path / "a.safetensors")
    for name, array in arrays.items():
        tensor = checkpoint[name]
        for _ in range(5):
            tensor, array = _edited(rng, tensor, array)
            got = tensor.numpy()
            assert (tensor.shape, tensor.dtype, tensor.nbytes) == (got.shape, got.dtype, got.nbytes)
            assert (got.shape, got.dtype) == (array.shape, array.dtype)
            assert got.tobytes() == array.tobytes()


@pytest.mark.parametrize("seed", range(3))
def test_flat_pieces_unflatten_to_any_shape(seed):
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        shape = tuple(rng.randint(1, 5) for _ in range(rng.randint(0, 4)))
        flat = np.arange(prod(shape))
        cuts = sorted(rng.randint(0, len(flat)) for _ in range(3))
        tensor, index = (
            lazy.unflatten(reshard.concat(np.split(flat, cuts)), shape),
            _index(rng, shape),
        )
        assert np.array_equal(tensor[index].numpy(), flat.reshape(shape)[index])


@pytest.fixture
def tensor():
    return lazy.as_lazy(np.arange(6.0).reshape(2, 3))


@pytest.mark.parametrize(
    "index",
    [2, -3, (0, 0, 0), (..., ...), [0], True, "a", 1.0, slice(0, 1, 0), slice("a")],
    ids=repr,
)
def test_a_bad_index_is_our_error(tensor, index):
    with pytest.raises(reshard.ReshardError):
        tensor[index]


def test_rows_can_be_iterated(tensor):
    assert [row.numpy().tolist() for row in tensor] == [[0, 1, 2], [3, 4, 5]]


def test_concat_refuses_what_does_not_line_up(tensor):
    for other in (tensor[:, :2], tensor[0], tensor.astype("float32")):
        with pytest.raises(reshard.MismatchError, match="cannot join"):
            reshard.concat([tensor, other])


def test_holes_and_overlaps_spoil_only_their_own_part(tensor):
    holed = lazy.assemble((5, 3), tensor.dtype, [((0, 0), tensor), ((3, 0), tensor)], "w")
    assert np.array_equal(holed[3:].numpy(), tensor.numpy())
    with pytest.raises(reshard.DamageError, match=r"w: .*hole at \[2:3, 0:3\]"):
        holed.numpy()
    doubled = lazy.assemble((3, 3), tensor.dtype, [((0, 0), tensor), ((1, 0), tensor)], "w")
    with pytest.raises(reshard.DamageError, match="overlaps"):
        doubled.numpy()
