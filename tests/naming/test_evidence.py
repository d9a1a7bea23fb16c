"""What a file says about names survives conversion, where its usual reader passes over it."""

import json

import pytest
import safetensors
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import reshard

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

ROUTES = [
    ("torch",),
    ("dcp",),
    ("safetensors",),
    ("dcp", "torch"),
    ("safetensors", "dcp", "safetensors"),
]
routes = pytest.mark.parametrize("route", ROUTES, ids="-".join)


def through(path, route, **options):
    for number, to in enumerate(route):
        reshard.convert(path, path := path.with_name(f"{number}.{to}"), to=to, **options)
        options = {}
    return path


class Versioned(nn.Linear):
    """Before version 2, its weight was stored transposed."""

    _version = 2

    def _load_from_state_dict(self, state_dict, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state_dict[f"{prefix}weight"] = state_dict[f"{prefix}weight"].t()
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)


def versioned(name="layer"):
    return nn.ModuleDict({name: Versioned(3, 3)})


@pytest.fixture(params=[1, 2], ids=["version 1", "version 2"])
def old(request, monkeypatch):
    """A function that saves a model of this version, and returns the weight that it means."""

    def save(write):
        model = versioned()
        with monkeypatch.context() as patch:
            patch.setattr(Versioned, "_version", request.param)
            write(model)
        return model["layer"].weight.t() if request.param == 1 else model["layer"].weight

    return save


@routes
@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel], ids=["bare", "wrapped"])
def test_module_versions_follow_a_conversion_and_its_rename(tmp_path, old, route, wrap):
    expected = old(lambda model: torch.save({"model": wrap(model).state_dict()}, tmp_path / "old"))
    reshard.load(
        through(tmp_path / "old", route, rename={"layer": "new"}), model := versioned("new")
    )
    assert torch.equal(model["new"].weight, expected)


def test_torch_itself_finds_the_versions_in_a_converted_save(tmp_path, old):
    expected = old(lambda model: reshard.save(tmp_path / "old", {"model": model}))
    (model := versioned()).load_state_dict(
        torch.load(through(tmp_path / "old", ["torch"]))["model"]
    )
    assert torch.equal(model["layer"].weight, expected)


def test_versions_survive_drop_and_stock_dcp_passes_over_them(tmp_path, old):
    expected = old(lambda model: reshard.save(tmp_path, {"model": model, "step": torch.ones(2)}))
    reshard.drop(tmp_path, "step")
    reshard.load(tmp_path, {"model": (model := versioned())})
    assert torch.equal(model["layer"].weight, expected)
    asked = {"model": versioned().state_dict()}
    dcp.load(asked, checkpoint_id=tmp_path)
    assert torch.equal(asked["model"]["layer.bias"], model["layer"].bias)


def test_state_dict_has_the_versions():
    source, target = versioned(), versioned()
    target.load_state_dict(reshard.state_dict(source))
    assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_the_order_of_modules_survives_drop(tmp_path):
    def job(order):
        model = nn.ModuleDict({name: nn.Linear(2, 2) for name in order})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    source = job("ab")
    source["model"]["a"](torch.ones(2)).sum().backward()
    source["optimizer"].step()
    torch.save(
        {key: part.state_dict() for key, part in source.items()} | {"step": 1}, tmp_path / "old"
    )
    reshard.drop(path := through(tmp_path / "old", ["dcp"]), "step")
    reshard.load(path, job("ab"))
    with pytest.raises(reshard.MismatchError, match="came in another order"):
        reshard.load(path, job("ba"))


@routes
def test_a_safetensors_header_survives(tmp_path, route):
    text = {"format": "pt", "licence": "CC-BY", "pruned": "weight", "note": '{"é": [1]}\n'}
    safetensors.torch.save_file({"weight": torch.ones(2)}, tmp_path / "old", text)
    with safetensors.safe_open(through(tmp_path / "old", [*route, "safetensors"]), "pt") as file:
        assert file.metadata() == text and file.keys() == ["weight"]


@pytest.fixture
def tied_folder(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    config = {"tie_word_embeddings": True, "architectures": ["LlamaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    weights = {"model.embed_tokens.weight": torch.randn(5, 3)}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return folder, weights, weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}


def test_a_tie_that_only_the_config_declares(tied_folder):
    folder, stored, whole = tied_folder
    for names in (stored, whole):
        target = {name: torch.zeros(5, 3) for name in names}
        reshard.load(folder, target)
        assert_close(target, names, rtol=0, atol=0)
        assert reshard.diff(folder, names).equal
    assert not reshard.diff(folder, whole | {"lm_head.weight": torch.zeros(5, 3)}).equal
    assert list(reshard.open(folder).model) == list(stored)
    assert_close(torch.load(through(folder, ["torch"]))["model"], whole, rtol=0, atol=0)
    asked = {"model": {name: torch.zeros(5, 3) for name in whole}}
    dcp.load(asked, checkpoint_id=through(folder, ["dcp"]))
    assert_close(asked["model"], whole, rtol=0, atol=0)
    assert safetensors.torch.load_file(through(folder, ["safetensors"])).keys() == stored.keys()
    exported = through(folder, ["hf"]) / "model.safetensors"
    assert safetensors.torch.load_file(exported).keys() == stored.keys()


@pytest.mark.parametrize("to", [None, "safetensors", "hf"])
def test_versions_of_a_model_that_is_stored_in_parts(tmp_path, old, to):
    path = tmp_path / "old"
    expected = old(lambda model: torch.save({"model": {"part": model.state_dict()}}, path))
    whole = nn.ModuleDict({"part": versioned()})
    reshard.load(through(path, [to], as_is=True) if to else path, {"model": whole})
    assert torch.equal(whole["part"]["layer"].weight, expected)
