"""Which tensors are codes with scales, under the names that real producers use."""

import pytest
import torch

from reshard.core import lazy
from reshard.naming import scales

FP8 = torch.float8_e4m3fn


def _scaled(**tensors):
    return scales.scaled({name: lazy.as_lazy(value) for name, value in tensors.items()})


@pytest.mark.parametrize("module", ["", "blocks.0.up."])
@pytest.mark.parametrize(
    ("codes", "scale"),
    [
        ("weight", "weight_scale_inv"),
        ("weight", "weight_scale"),
        ("weight", "scale"),
        ("weight", "scale_weight"),
        ("weight", "qscale_weight"),
        ("weight", "weights_scaling_factor"),
        ("weight", "weight.scale"),
        ("weight", "weight_quantizer._scale"),
        ("_weight_qdata", "_weight_scale"),
        ("weight._data", "weight._scale"),
        ("gate_up_proj", "gate_up_proj_scale_inv"),
        ("down_proj_blocks", "down_proj_scales"),
    ],
)
def test_a_scale_is_found(module, codes, scale):
    tensors = {module + codes: torch.ones(4, 4).to(FP8), module + scale: torch.ones(4, 1)}
    assert _scaled(**tensors) == {module + codes: [module + scale]}
    assert _scaled(**tensors | {module + codes: torch.ones(4, 4)}) == {}


@pytest.mark.parametrize(
    "other",
    ["input_scale", "scale_input", "k_scale", "logit_scale", "norm.scale", "other_proj_scale"],
)
def test_the_scale_of_something_else_is_none(other):
    assert _scaled(**{"a.weight": torch.ones(4, 4).to(FP8), f"a.{other}": torch.ones(())}) == {}


def test_a_model_that_was_cast_as_a_whole_has_no_scales():
    assert _scaled(weight=torch.ones(4, 4).to(FP8), scale=torch.ones(4).to(FP8)) == {}


def test_scales_can_have_scales():
    found = _scaled(
        weight=torch.ones(4, 8, dtype=torch.uint8),
        weight_scale=torch.ones(4, 1).to(FP8),
        weight_scale_2=torch.ones(()),
    )
    assert found == {
        "weight": ["weight_scale", "weight_scale_2"],
        "weight_scale": ["weight_scale_2"],
    }
