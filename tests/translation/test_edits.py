"""Terms against numpy: replayed, stored as JSON, and undone."""

import json

import numpy as np
import pytest

import reshard
from reshard.core import lazy
from reshard.translation import terms
from reshard.translation.edits import Translation

A, B = np.arange(48.0).reshape(8, 6), -np.arange(48.0).reshape(8, 6)
CASES = {
    "stack": (lambda a, b: [terms.stack([a, b], 1)], [np.stack([A, B], 1)]),
    "split": (lambda a, b: [*a.split(1, [2, 4]), b], [A[:, :2], A[:, 2:], B]),
    "rotary": (
        lambda a, b: [terms.concat([a, b]).reshape(4, 2, 2, 6).permute(0, 2, 1, 3).reshape(16, 6)],
        [np.concatenate([A, B]).reshape(4, 2, 2, 6).transpose(0, 2, 1, 3).reshape(16, 6)],
    ),
    "unstack": (
        lambda a, b: [*a.permute(1, 0).reshape(2, 24).unstack(), b.padded(0, 9)],
        [*A.T.reshape(2, 24), np.pad(B, [(0, 1), (0, 0)])],
    ),
}


def _read(translation, arrays):
    made = translation.apply({name: lazy.as_lazy(array) for name, array in arrays.items()})
    return {name: tensor.numpy() for name, tensor in made.items()}


@pytest.mark.parametrize("case", CASES)
def test_there_and_back(case):
    edit, expected = CASES[case]
    made = edit(terms.named("a", A.shape), terms.named("b", B.shape))
    stored = json.dumps(Translation(dict(zip("xyz", made))).to_json())
    translation = Translation.from_json(json.loads(stored), "")
    found = _read(translation, {"a": A, "b": B})
    np.testing.assert_equal(found, dict(zip("xyz", expected)))
    np.testing.assert_equal(_read(translation.inverse(), found), {"a": A, "b": B})


def _factors(rng, size):
    sizes = []
    while size > 1:
        sizes.append(int(rng.choice([n for n in range(1, size + 1) if size % n == 0])))
        size //= sizes[-1]
    return sizes or [1]


@pytest.mark.parametrize("seed", range(30))
def test_any_part_of_a_reshaped_tensor(seed, tmp_path):
    rng, array = np.random.default_rng(seed), np.concatenate([A, B], 1)
    reshard.convert({"a": A, "b": B}, tmp_path / "w.safetensors")
    tensor = reshard.concat(reshard.open(tmp_path / "w.safetensors").model.values(), 1)
    for _ in range(3):
        shape = _factors(rng, array.size)
        order = [int(dim) for dim in rng.permutation(len(shape))]
        array, tensor = (
            array.reshape(shape).transpose(order),
            tensor.reshape(shape).transpose(order),
        )
        part = tuple(
            slice(int(rng.integers(n)), None, int(rng.choice([1, 2, -1]))) for n in array.shape
        )
        np.testing.assert_equal(np.asarray(tensor[part]), array[part])
    with pytest.raises(reshard.MismatchError, match="cannot be reshaped"):
        tensor.reshape(5, -1)
