"""A program's own generators, and what errors and warnings say."""

import random
import warnings

import live
import numpy as np
import pytest
import torch
from torch import nn

import reshard

_GENERATORS = {
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda g: torch.rand(1, generator=g),
    ),
    "numpy": (np.random.default_rng, lambda g: g.random()),
    "philox": (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda g: g.random()),
    "legacy": (np.random.RandomState, lambda g: g.randn()),
    "python": (random.Random, lambda g: g.random()),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("hold", [lambda g: g, lambda g: {"in": [g]}, reshard.PerRank])
@pytest.mark.parametrize("name", _GENERATORS)
def test_a_generator_is_restored_in_place(tmp_path, name, hold):
    make, draw = _GENERATORS[name]
    draw(saved := make(1))
    reshard.save(tmp_path, {"it": hold(saved)})
    reshard.load(tmp_path, {"it": hold(target := make(2))})
    assert [draw(target), draw(target)] == [draw(saved), draw(saved)]
    other = _GENERATORS["torch" if name == "numpy" else "numpy"][0](0)
    with pytest.raises(reshard.ReshardError, match=r"generator|does not fit"):
        reshard.load(tmp_path, {"it": hold(other)})


def _warned(folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = reshard.load(folder, {"rng": reshard.RNG(), "model": nn.Linear(2, 2).half()})
    return [one.filename for one in caught], report.left


def test_a_warning_comes_once_and_points_at_the_call(ranks, tmp_path):
    reshard.save(tmp_path, {"rng": reshard.RNG(), "model": nn.Linear(2, 2)})
    assert ranks(2).run(_warned, tmp_path) == [([__file__] * 2, ["rng"]), ([], ["rng"])]


def test_a_missing_counter_is_not_looked_for_in_the_optimizer(tmp_path):
    reshard.save(tmp_path, live.trained() | {"loop": {"step": 1}})
    with pytest.raises(reshard.MismatchError, match=r"It may be loop\.step\.\n"):
        reshard.load(tmp_path, {"step": None})


def test_save_makes_no_folder_that_is_called_safetensors(tmp_path):
    with pytest.raises(reshard.UnsupportedError, match="convert"):
        reshard.save(tmp_path / "model.safetensors", nn.Linear(2, 2))
    assert not list(tmp_path.iterdir())
