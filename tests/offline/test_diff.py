"""`diff`: what counts as a difference, and how large it is."""

import math

import numpy as np
import pytest
import tinylm
import torch

import reshard


def _found(a, b, **options):
    return [(d.name, d.kind, d.largest) for d in reshard.diff(a, b, **options).differences]


@pytest.mark.parametrize(
    ("a", "b", "kind", "largest"),
    [
        ([1.0, 2.0], [1.5, 4.0], "values", 2.0),
        ([0.0], [-0.0], "values", 0.0),
        ([math.nan, 1.0], [1.0, 1.0], "values", math.inf),
        ([math.nan, math.inf, 1.0], [math.nan, math.inf, 2.0], "values", 1.0),
        ([2**62 + 1], [2**62], "values", 1.0),
        ([-(2**63)], [2**63 - 1], "values", float(2**64)),
        ([True], [False], "values", 1.0),
        ([3j], [4.0 + 0j], "values", 5.0),
        ([1.0, 2.0], [[1.0, 2.0]], "shape", None),
        ([1.0, 2.0], [1, 2], "dtype", 0.0),
    ],
)
def test_one_tensor(a, b, kind, largest):
    a, b = {"w": np.array(a)}, {"w": np.array(b)}
    assert _found(a, b) == [("model.w", kind, largest)]
    assert reshard.diff(a, {"w": a["w"].copy()}).equal


def test_atol_accepts_a_cast_and_no_more(saved):
    weights = {"w": torch.randn(700, 3000), "empty": torch.ones(0, 2), "n": torch.tensor(3)}
    half = weights | {"w": weights["w"].bfloat16()}
    gap = (weights["w"].double() - half["w"].double()).abs().max().item()
    a, b, calls = saved(weights), saved(half, "half.pt"), []
    assert _found(a, b, atol=gap * 0.999) == _found(a, b) == [("model.w", "dtype", gap)]
    assert reshard.diff(a, b, atol=gap, progress=lambda *call: calls.append(call)).equal
    assert calls[-1] == (700 * 3000 * 6 + 16,) * 2
    with pytest.raises(reshard.UnsupportedError, match="at least 0"):
        reshard.diff(a, b, atol=math.nan)


def test_names_and_entries_that_one_side_lacks(source, trained):
    weights = dict(trained[0].state_dict())
    assert _found(source, weights) == [("optimizer", "only_a", None), ("step", "only_a", None)]
    assert not reshard.diff(source, weights, only="model")
    weights["extra"] = weights.pop("head.weight")
    lacking = [("model.head.weight", "only_a", None), ("model.extra", "only_b", None)]
    assert _found(source, weights, drop=["optimizer", "step"]) == lacking
    with pytest.raises(reshard.MismatchError, match="nothing matches modle"):
        reshard.diff(source, weights, only="modle")


def test_optimizers_are_compared_by_name(source, trained, tmp_path):
    model, optimizer = trained
    optimizer.state[model.norm.bias]["exp_avg"][1] += 1
    optimizer.param_groups[1]["lr"] = 0.5
    optimizer.param_groups.reverse()
    reshard.save(tmp_path / "dcp", {"model": model, "optimizer": optimizer, "step": 5})
    with pytest.raises(reshard.MismatchError, match=r"by position.*\n.*--only model"):
        reshard.diff(source, tmp_path / "dcp")
    fresh = tinylm.build(1)
    assert _found(source, tmp_path / "dcp", model=(fresh, tinylm.adamw(fresh))) == [
        ("optimizer.state.norm.bias.exp_avg", "values", pytest.approx(1)),
        ("optimizer.param_groups.lr", "values", None),
        ("step", "values", 3.0),
    ]


def test_at_applies_where_the_path_exists(saved):
    live, ema = {"w": torch.ones(2)}, {"w": torch.zeros(2)}
    path = saved({"model": live, "ema": ema})
    assert _found(path, ema, at="ema", only="model") == []
    assert _found(path, path, as_is=True) == []
    assert _found(reshard.open(path, at="model"), ema, only="model") == [("model.w", "values", 1.0)]
    with pytest.raises(reshard.MismatchError, match='no weights at "emma"'):
        reshard.diff(path, ema, at="emma")


def test_atol_applies_to_group_settings():
    def saved(lr, beta):
        group = {"lr": lr, "betas": (0.9, beta), "params": [0]}
        return {"optimizer": {"state": {}, "param_groups": [group]}}

    a, b = saved(0.5, 0.99), saved(0.75, 0.999)
    assert reshard.diff(a, b, atol=0.25).equal
    assert [one.name for one in reshard.diff(a, b, atol=0.1).differences] == [
        "optimizer.param_groups.lr"
    ]
