"""Every case of the corpus, into a plain model and into FSDP2 on 3 ranks."""

import math

import corpus
import layouts
import live
import pytest
import tinylm
import torch

import reshard

CASES = corpus.cases()


def _target(facts, layout, truth):
    model = tinylm.build(seed=1, **facts["model"]).to(truth["model/embed.weight"].dtype)
    model.positions = model.positions.to(truth["model/positions"].dtype)
    for name in facts.get("frozen", ()):
        model.get_parameter(name).requires_grad_(False)
    model = layouts.LAYOUTS[layout].wrap(model)
    makers = {
        "adamw1": lambda: tinylm.adamw(model, 1),
        "adamw2": lambda: tinylm.adamw(model),
        "sgd": lambda: torch.optim.SGD(model.parameters(), lr=1, momentum=0.5),
        "adafactor": lambda: torch.optim.Adafactor(model.parameters()),
    }
    optimizer = makers[facts["optimizer"] or "adamw1"]()
    for group in optimizer.param_groups:
        group.update(lr=7.0, weight_decay=7.0)
    return {"model": model, "optimizer": optimizer}


def _as_torch(array):
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def _check(name, layout):
    case = corpus.Case(name)
    facts, truth = case.facts, {key: _as_torch(value) for key, value in case.truth().items()}
    state = _target(facts, layout, truth)
    wanted = dict(state) if facts["optimizer"] else {"model": state["model"]}
    options = {"split_dims": facts["split_dims"]} if "split_dims" in facts else {}
    options |= {"hyperparameters": "keep"} if name.startswith("megatron") else {}
    if facts["optimizer"] == "adafactor" and layout != "plain":
        with live.refused(state, "not shaped like"):
            reshard.load(case.path, wanted)
        return
    reshard.load(case.path, wanted, **options)

    found = live.values(state)
    if facts["model"].get("tied"):
        found["model/head.weight"] = found["model/embed.weight"]
    steps = {key: value for key, value in truth.items() if key.endswith("/step")}
    live.assert_same(found, truth | {key: step.float() for key, step in steps.items()})
    if facts["optimizer"] and "hyperparameters" not in options:
        for group, saved in zip(live.settings(state), facts["param_groups"], strict=True):
            assert (group["lr"], group["weight_decay"]) == (saved["lr"], saved["weight_decay"])
    if facts["optimizer"]:
        assert math.isfinite(live.train(state, [3, 4])[1])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_into_a_plain_model(case):
    _check(case.name, "plain")


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.quick
def test_into_fsdp2_on_3_ranks(ranks, case):
    ranks(3).run(_check, case.name, "fsdp2")
