"""Targets that do not simply hold their values: offloaded by accelerate, lazy, or views."""

import live
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file, save_model
from torch import nn

import reshard

X = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))


def _renamed(module, state, prefix, *_):
    if prefix + "old" in state:
        state[prefix + "weight"] = state.pop(prefix + "old")


def _model(seed, tied=False, hooked=False):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model(torch.randn(5, 4))
    if tied:
        model[2].weight = model[0].weight
    if hooked:
        model[2].register_load_state_dict_pre_hook(_renamed)
    return model.eval()


@pytest.fixture
def accelerate():
    return pytest.importorskip("accelerate")


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("kind", [{}, {"tied": True}, {"hooked": True}], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"offload_buffers": True}, {"preload_module_classes": ["Sequential"]}], ids=str
)
def test_a_model_that_is_offloaded_to_memory(accelerate, options, kind, device):
    source = _model(0, **kind)
    target = accelerate.cpu_offload(_model(1, **kind), "cpu", **options)
    stored = source.state_dict()
    if "hooked" in kind:
        stored["2.old"] = stored.pop("2.weight")
    reshard.load(stored, target, device=device)
    assert target[0].weight.is_meta
    for _ in range(2):
        assert torch.equal(target(X), source(X))


@pytest.mark.parametrize("hooked", [False, True])
def test_an_offloaded_model_is_saved_and_is_a_source(accelerate, tmp_path, hooked):
    expected = _model(0).state_dict()
    model = accelerate.cpu_offload(_model(0, hooked=hooked), "cpu", offload_buffers=True)
    live.assert_same(reshard.state_dict(model), expected)
    reshard.save(tmp_path, model)
    for source in (tmp_path, model):
        reshard.load(source, target := _model(1))
        live.assert_same(target.state_dict(), expected)


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("kind", [{}, {"tied": True}, {"hooked": True}], ids=str)
@pytest.mark.parametrize("whole", [True, False])
def test_weights_on_disk_are_refused_with_a_remedy(accelerate, tmp_path, whole, kind, device):
    source, target = _model(0, **kind), _model(1, **kind)
    if whole:
        accelerate.disk_offload(target, tmp_path, "cpu")
    else:
        places = {"0": "cpu", "1": "cpu", "2": "disk"}
        accelerate.dispatch_model(target, places, main_device="cpu", offload_dir=tmp_path)
    with pytest.raises(reshard.UnsupportedError, match="remove_hook_from_submodules"):
        reshard.load(source, target, device=device)
    with pytest.raises(reshard.UnsupportedError, match="to disk"):
        reshard.save(tmp_path / "saved", target)
    assert torch.equal(target(X), _model(1, **kind)(X))
    accelerate.hooks.remove_hook_from_submodules(target)
    reshard.load(source, target)
    assert torch.equal(target(X), source(X))


def test_what_is_not_on_disk_still_loads(accelerate, tmp_path):
    places = {"0": "cpu", "1": "cpu", "2": "disk"}
    target = accelerate.dispatch_model(_model(1), places, main_device="cpu", offload_dir=tmp_path)
    expected, part = _model(1), _model(0)[:2].state_dict()
    expected.load_state_dict(part, strict=False)
    reshard.load(part, target, strict=False, device="cpu")
    assert torch.equal(target(X), expected(X))


def _lazy(hooked=False, device=None):
    with torch.device(device or "cpu"):
        layers = nn.LazyConv1d(3, 2), nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(2)
    model = nn.Sequential(*layers)
    if hooked:
        model.register_load_state_dict_pre_hook(_renamed)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def _step(state):
    state["optimizer"].zero_grad()
    state["model"](X[:, None]).square().sum().backward()
    state["optimizer"].step()
    return state


def _is_lazy(model):
    return [name for name, t in model.state_dict().items() if nn.parameter.is_lazy(t)]


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize(("hooked", "device"), [(False, None), (True, None), (False, "meta")])
def test_a_lazy_model_and_its_optimizer_carry_on(hooked, device, by_id):
    saved, target = _step(_lazy()), _lazy(hooked, device)
    source = {key: value.state_dict() for key, value in saved.items()} if by_id else saved
    reshard.load(source, target, device=device and "cpu")
    live.assert_same(live.values(_step(target)), live.values(_step(saved)))
    assert list(map(type, target["model"])) == list(map(type, saved["model"]))


@pytest.mark.parametrize("hooked", [False, True])
def test_a_lazy_model_stays_lazy_where_it_is_not_loaded(hooked):
    stored, target = _step(_lazy())["model"].state_dict(), _lazy(hooked)["model"]
    del stored["3.weight"], stored["3.bias"]
    before = _is_lazy(target)
    with pytest.raises(reshard.MismatchError, match=r"3\.weight"):
        reshard.load(stored, target)
    assert _is_lazy(target) == before
    assert reshard.load(stored, target, strict=False).missing == _is_lazy(target) != []
    target(X[:, None])
    assert torch.equal(target[0].weight, stored["0.weight"])


def test_moments_must_fit_the_shape_that_a_lazy_parameter_gets():
    stored, target = reshard.state_dict(_step(_lazy())), _lazy()
    stored["optimizer"]["state"]["3.weight"]["exp_avg"] = torch.ones(2, 2)
    with pytest.raises(reshard.MismatchError, match=r"3\.weight\.exp_avg"):
        reshard.load(stored, target)
    assert _is_lazy(target["model"]) == _is_lazy(_lazy()["model"])


def test_a_layer_that_was_saved_before_its_first_use(tmp_path):
    saved, target = _step(_lazy())["model"].append(nn.LazyLinear(1)), _lazy()["model"]
    torch.save(saved.state_dict(), tmp_path / "a.pt")
    reshard.load(tmp_path / "a.pt", target.append(nn.LazyLinear(1)))
    assert _is_lazy(target) == ["4.weight", "4.bias"]
    live.assert_same(target[:4].state_dict(), saved[:4].state_dict())


VIEWS = {"rows": lambda w: w[1:3], "flat": lambda w: w.view(-1), "transposed": lambda w: w.t()}


def _with_a_view(seed, view):
    torch.manual_seed(seed)
    model = nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in ("all", "part")})
    model["part"].weight = nn.Parameter(view(model["all"].weight.detach()))
    return model


@pytest.mark.parametrize("way", ["load", "hooks", "StorageReader"])
@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_that_the_header_calls_a_tie(tmp_path, kind, way):
    source, target = (_with_a_view(seed, VIEWS[kind]) for seed in (0, 1))
    path = tmp_path / "a.safetensors"
    if kind == "transposed":  # which save_model cannot write
        save_file({"all.weight": source["all"].weight}, path, {"part.weight": "all.weight"})
    else:
        save_model(source, path)
    if way == "hooks":
        target.register_load_state_dict_pre_hook(_renamed)
    if way == "StorageReader":
        dcp.load(target.state_dict(), storage_reader=reshard.StorageReader(path), no_dist=True)
    else:
        reshard.load(path, target)
    live.assert_same(target.state_dict(), source.state_dict())


def test_a_declared_tie_fills_a_neighbour_in_the_same_buffer(tmp_path):
    save_model(source := _with_a_view(0, lambda w: w), tmp_path / "a.safetensors")
    target = dict(zip(("all.weight", "part.weight"), torch.zeros(2, 4, 4)))
    reshard.load(tmp_path / "a.safetensors", target)
    live.assert_same(target, dict(source.state_dict()))


def test_a_view_on_the_meta_device_is_not_given_the_whole(tmp_path):
    save_model(_with_a_view(0, lambda w: w), tmp_path / "a.safetensors")
    with torch.device("meta"):
        target = _with_a_view(1, VIEWS["transposed"])
    with pytest.raises(reshard.MismatchError, match=r"missing 1 name.*\s+part.weight"):
        reshard.load(tmp_path / "a.safetensors", target, device="cpu")
