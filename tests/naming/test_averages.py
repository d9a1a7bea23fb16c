"""An average that is a list by position gets names, and follows its weights, in every verb."""

import copy
import json

import architectures
import pytest
import safetensors.torch
import torch
from routes import converted, directly
from torch import nn
from torch.testing import assert_close

import reshard
from reshard import MismatchError

SWAP = {"a": "b", "b": "a"}


class Average:
    """With the state dict of diffusers' `EMAModel` and of torch_ema."""

    def __init__(self, model, trained_only=False):
        self.names = [n for n, p in model.named_parameters() if p.requires_grad or not trained_only]
        self.shadow_params = [torch.randn_like(model.get_parameter(name)) for name in self.names]
        self.decay = 0.9

    def state_dict(self):
        return {"decay": self.decay, "shadow_params": self.shadow_params}

    def load_state_dict(self, state):
        self.decay, self.shadow_params = state["decay"], state["shadow_params"]

    def by_name(self):
        return dict(zip(self.names, self.shadow_params, strict=True))


def net(order="abc", frozen=""):
    model = nn.ModuleDict({n: nn.BatchNorm1d(4) if n == "n" else nn.Linear(4, 4) for n in order})
    for tensor in model.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) * 9)
    for name in frozen:
        model[name].requires_grad_(False)
    return model


def job(order="abc", frozen=""):
    model = net(order, frozen)
    return {"model": model, "ema": Average(model, bool(frozen))}


def same(found, expected):
    assert_close(dict(found), dict(expected), rtol=0, atol=0)


def moved(named, table):
    parts = ((name.partition("."), value) for name, value in named.items())
    return {table.get(head, head) + dot + end: value for (head, dot, end), value in parts}


def torch_save(path, state, weights=lambda found: found):
    torch.save(
        {"model": weights(state["model"].state_dict()), "ema": state["ema"].state_dict()}, path
    )


def sorted_save(path, state):
    torch_save(path, state, lambda found: dict(sorted(found.items())))


writers = pytest.mark.parametrize("write", [reshard.save, torch_save])
ways = pytest.mark.parametrize(
    "load", [directly, converted("torch"), converted("dcp")], ids=["load", "torch", "dcp"]
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved"


@ways
@writers
@pytest.mark.parametrize(
    ("before", "rename", "after"),
    [
        ("abnc", SWAP, "abnc"),
        ("abc", SWAP, "bac"),
        ("abc", {"a": "b", "b": "c", "c": "a"}, "abc"),
        ("abc", {"c": "z"}, "abz"),
        ("abc", {"b": "c", "c": "d"}, "acd"),
        ("abc", {}, "cab"),
    ],
)
def test_it_follows_its_weights(path, write, load, before, rename, after):
    write(path, saved := job(before))
    load(path, live := job(after), rename=rename or None)
    same(live["ema"].by_name(), moved(saved["ema"].by_name(), rename))


@writers
def test_a_swap_reaches_a_program_that_uses_torch_load(path, write):
    write(path, saved := job())
    reshard.convert(path, path.with_name("out.pt"), rename=SWAP)
    (live := job())["ema"].load_state_dict(torch.load(path.with_name("out.pt"))["ema"])
    same(live["ema"].by_name(), moved(saved["ema"].by_name(), SWAP))


@ways
@pytest.mark.parametrize(
    ("rename", "after"), [({"b": None}, "abc"), ({"b": None}, "ac"), ({}, "axbc")]
)
def test_a_layer_that_is_reset_removed_or_new_shifts_no_item(path, load, rename, after):
    torch_save(path, saved := job())
    fresh = copy.deepcopy((live := job(after))["ema"].by_name())
    load(path, live, strict=False, rename=rename or None)
    kept = {name: one for name, one in saved["ema"].by_name().items() if name[0] not in rename}
    same(live["ema"].by_name(), fresh | kept)


def test_one_without_the_frozen_weights(path):
    torch_save(path, saved := job(frozen="c"))
    reshard.load(path, live := job("bac", frozen="c"))
    same(live["ema"].by_name(), saved["ema"].by_name())
    with pytest.raises(MismatchError, match="Pass model="):
        reshard.open(path, at="ema").model  # noqa: B018
    found = reshard.open(path, at="ema", model=net(frozen="c")).model
    same(
        {n: t.torch() for n, t in found.items()},
        saved["model"].state_dict() | saved["ema"].by_name(),
    )


@writers
@pytest.mark.parametrize("at", ["ema", "ema.shadow_params"])
def test_as_the_model_it_has_the_buffers_and_the_ties(path, write, at):
    def tied():
        model = net("anbc")
        model["c"].weight = model["a"].weight
        return model

    model = tied()
    write(path, {"model": model, "ema": (average := Average(model))})
    named = average.by_name()
    expected = model.state_dict() | named | {"c.weight": named["a.weight"]}
    reshard.load(path, live := tied(), at=at)
    same(live.state_dict(), expected)
    reshard.convert(path, path.with_name("flat.pt"), at=at, flat=True)
    same(torch.load(path.with_name("flat.pt")), expected)
    assert reshard.diff(path, path.with_name("flat.pt"), at=at, only="model").equal


def test_by_itself_it_takes_the_names_of_the_target(path):
    torch.save((saved := job())["ema"].state_dict(), path)
    reshard.load(path, live := net(), at="shadow_params")
    same(live.state_dict(), saved["ema"].by_name())


def test_sorted_keys_show_no_order(path):
    sorted_save(path, saved := job("cab"))
    reshard.load(path, live := job("cab"))
    same(live["ema"].by_name(), saved["ema"].by_name())
    with pytest.raises(MismatchError, match=r"without names.*\n.*optimizer_names"):
        reshard.load(path, job("cab"), rename=SWAP)
    for options in ({"rename": SWAP}, {"at": "ema"}):
        with pytest.raises(MismatchError, match=r"without names.*\n.*model="):
            reshard.convert(path, path.with_name("out.pt"), **options)
    reshard.load(path, live, rename=SWAP, optimizer_names={"ema": saved["ema"].names})
    same(live["ema"].by_name(), moved(saved["ema"].by_name(), SWAP))
    reshard.convert(path, path.with_name("out.safetensors"), at="ema", model=net("cab"))
    same(safetensors.torch.load_file(path.with_name("out.safetensors")), saved["ema"].by_name())


def test_a_plain_dict_in_another_order_is_a_doubt(path):
    torch_save(path, saved := job(), lambda found: dict(list(found.items())[2:]) | dict(found))
    with pytest.raises(MismatchError, match='optimizer_names="position"'):
        reshard.load(path, job())
    reshard.load(path, live := job(), optimizer_names="position")
    same(live["ema"].by_name(), saved["ema"].by_name())


def test_a_list_under_any_key_is_known_by_its_shapes(path):
    saved, live = job(), job()
    noise = [torch.randn(4, 4), torch.randn(4, 4)]
    reshard.save(
        path, {"model": saved["model"], "slow": saved["ema"].shadow_params, "noise": noise}
    )
    state = {
        "model": live["model"],
        "slow": live["ema"].shadow_params,
        "noise": [*map(torch.zeros_like, noise)],
    }
    reshard.load(path, state, rename=SWAP)
    same(live["ema"].by_name(), moved(saved["ema"].by_name(), SWAP))
    assert_close(state["noise"], noise, rtol=0, atol=0)


def test_one_that_is_stored_by_name_fills_the_list(path):
    model, average = net("bac"), net("bac")
    reshard.save(path, {"model": model, "ema": average})
    with pytest.raises(MismatchError, match="decay"):
        reshard.load(path, job())
    reshard.load(path, live := job(), strict=False)
    same(live["ema"].by_name(), average.state_dict())
    with pytest.raises(MismatchError, match="model="):
        reshard.load(path, {"ema": live["ema"]}, strict=False)


def test_a_translation_that_moves_values_refuses_it(path, tmp_path):
    model = architectures.build("LlamaForCausalLM")
    reshard.save(path, {"model": model, "ema": Average(model)})
    with pytest.raises(MismatchError, match=r"without names.*permutes"):
        reshard.convert(path, tmp_path / "titan", spelling="torchtitan-0.4")
    reshard.convert(path, tmp_path / "hf", to="hf", at="ema")
    assert json.loads((tmp_path / "hf/config.json").read_text())["model_type"] == "llama"
