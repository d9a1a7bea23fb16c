"""One table of naming cases, through every entry point. All give the same answer, or all refuse."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import reshard

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def layers(order="bca"):
    """Layers of one shape, so that only names can tell their moments apart."""
    return lambda: nn.ModuleDict({name: nn.Linear(4, 4) for name in order})


def tied(order="bca"):
    def build():
        model = layers(order)()
        model["a"].weight = model["b"].weight
        return model

    return build


def one_bias(order):
    return lambda: nn.ModuleDict({name: nn.Linear(4, 4, bias=name == "b") for name in order})


def frozen():
    model = layers()()
    model["c"].requires_grad_(False)
    return model


def with_module(order=("head", "module")):
    return layers(order)


def numbered():
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(12)))


def own_parameters(order):
    return lambda: nn.ParameterDict([(name, nn.Parameter(torch.randn(4, 4))) for name in order])


def every(model):
    return model.parameters()


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def by_decay(model):
    return [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (2, 1)]


def named(model):
    return model.named_parameters()


def backwards(model):
    return list(model.parameters())[::-1]


def as_saved(tree, job, path):
    torch.save(tree, path)


def with_weights(change):
    return lambda tree, job, path: torch.save(tree | {"model": change(tree["model"])}, path)


def wrapped(tree, job, path):
    weights = nn.DataParallel(job["model"]).state_dict()
    torch.save({"state_dict": weights, "optim": tree["optimizer"]}, path)


def pickled_module(tree, job, path):
    torch.save(tree | {"model": job["model"]}, path)


def beside_safetensors(tree, job, path):
    path.mkdir()
    safetensors.torch.save_file(tree["model"], path / "model.safetensors")
    torch.save(tree["optimizer"], path / "optimizer.pt")
    (path / "trainer_state.json").write_text("{}")


def stock_dcp(tree, job, path):
    dcp.save(dict(zip(job, get_state_dict(*job.values()))), checkpoint_id=path)


def own_save(tree, job, path):
    reshard.save(path, job)


plain_dict = with_weights(dict)
sorted_dict = with_weights(lambda weights: dict(sorted(weights.items())))
rebuilt_dict = with_weights(lambda weights: OrderedDict(reversed(weights.items())))
SAVED_ORDER = [f"{layer}.{kind}" for layer in "bca" for kind in ("weight", "bias")]
CHANGED = layers("cba")


@dataclass
class Case:
    write: Callable = as_saved
    saved: Callable = field(default_factory=layers)
    live: Callable | None = None  # the same as `saved`, unless it is given
    parameters: Callable = every
    optimizer_names: object = None
    refusal: str | None = None


CASES = {
    "unchanged": Case(),
    "unchanged, wrapped": Case(wrapped),
    "unchanged, plain dict": Case(plain_dict),
    "unchanged, sorted keys": Case(sorted_dict),
    "unchanged, sorted numbers": Case(sorted_dict, numbered),
    "unchanged, safetensors": Case(beside_safetensors),
    "unchanged, pickled module": Case(pickled_module),
    "unchanged, two groups": Case(parameters=by_decay),
    "unchanged, own order": Case(parameters=backwards),
    "unchanged, tied": Case(saved=tied()),
    "unchanged, frozen": Case(saved=frozen),
    "unchanged, frozen left out": Case(saved=frozen, parameters=trainable),
    "unchanged, real module": Case(saved=with_module()),
    "unchanged, real module, wrapped": Case(wrapped, with_module()),
    "rebuilt dict": Case(rebuilt_dict, refusal='optimizer_names="position"'),
    "rebuilt dict, vouched for": Case(rebuilt_dict, optimizer_names="position"),
    "reordered": Case(live=CHANGED, refusal="another order"),
    "reordered, wrapped": Case(wrapped, live=CHANGED, refusal="another order"),
    "reordered, plain dict": Case(plain_dict, live=CHANGED, refusal="another order"),
    "reordered, pickled module": Case(pickled_module, live=CHANGED, refusal="another order"),
    "reordered, two groups": Case(live=CHANGED, parameters=by_decay, refusal="another order"),
    "reordered, tied": Case(saved=tied(), live=tied("cba"), refusal="another order"),
    "reordered, tied, plain dict": Case(
        plain_dict, tied("bac"), tied("abc"), refusal="another order"
    ),
    "reordered, one bias, plain dict": Case(
        plain_dict, one_bias("cba"), one_bias("acb"), by_decay, refusal="another order"
    ),
    "reordered within a module": Case(
        saved=own_parameters("bca"), live=own_parameters("cba"), refusal="another order"
    ),
    "reordered, vouched for in vain": Case(
        live=CHANGED, optimizer_names="position", refusal="another order"
    ),
    "reordered, names given": Case(live=CHANGED, optimizer_names=SAVED_ORDER),
    "reordered, param_names": Case(live=CHANGED, parameters=named),
    "reordered, stock DCP": Case(stock_dcp, live=CHANGED),
    "reordered, own save": Case(own_save, live=CHANGED),
    "reordered, own save, two groups": Case(own_save, live=CHANGED, parameters=by_decay),
    "reordered, own save, real module": Case(
        own_save, with_module(), with_module(("module", "head"))
    ),
    "too few names given": Case(optimizer_names=SAVED_ORDER[1:], refusal="one name for each id"),
}


def job_of(build, parameters):
    model = build()
    return {"model": model, "optimizer": torch.optim.Adam(parameters(model))}


def moments(job):
    state, pairs = job["optimizer"].state, job["model"].named_parameters()
    return {name: state[one]["exp_avg"] for name, one in pairs if state.get(one)}


def by_load(path, job, truth, **options):
    reshard.load(path, job, **options)
    return moments(job)


def by_opened_load(path, job, truth, **options):
    return by_load(reshard.open(path, **options), job, truth)


def by_conversions(*formats):
    def verb(path, job, truth, **options):
        for number, to in enumerate(formats):
            reshard.convert(path, path := path.with_name(f"converted-{number}"), to=to)
        return by_load(path, job, truth, **options)

    return verb


def by_conversion_to_names(path, job, truth, **options):
    out = path.with_name("named.pt")
    reshard.convert(path, out, model=tuple(job.values()), optimizer_keys="names", **options)
    return {name: one["exp_avg"] for name, one in torch.load(out)["optimizer"]["state"].items()}


def by_conversion_to_ids(path, job, truth, **options):
    out = path.with_name("ids.pt")
    reshard.convert(path, out, model=tuple(job.values()), optimizer_keys="ids", **options)
    job["optimizer"].load_state_dict(torch.load(out)["optimizer"])
    return moments(job)


def by_diff(path, job, truth, **options):
    found = reshard.diff(path, truth, only=list(job), model=tuple(job.values()), **options)
    assert found.equal and found.compared > len(moments(truth)), found
    return moments(truth)


def by_storage_reader(path, job, truth, **options):
    asked = dict(zip(job, get_state_dict(*job.values())))
    try:
        dcp.load(asked, storage_reader=reshard.StorageReader(path, **options))
    except dcp.CheckpointException as error:
        raise error.failures[0][0] from None
    set_state_dict(
        *job.values(), model_state_dict=asked["model"], optim_state_dict=asked["optimizer"]
    )
    return moments(job)


def by_rekeying(path, job, truth, **options):
    ids = reshard.rekey_optimizer(reshard.open(path), to="ids", **job, **options)
    job["optimizer"].load_state_dict(ids)
    return moments(job)


def by_load_without_weights(path, job, truth, **options):
    reshard.load(path, {"optimizer": job["optimizer"]}, model=job["model"], **options)
    return moments(job)


def by_open(path, job, truth, **options):
    state = reshard.open(path, model=tuple(job.values()), **options).optimizer["state"]
    return {name: one["exp_avg"].torch() for name, one in state.items()}


VERBS = {
    "load": by_load,
    "load, optimizer alone": by_load_without_weights,
    "open, load": by_opened_load,
    "to torch, load": by_conversions("torch"),
    "to dcp, load": by_conversions("dcp"),
    "to dcp, to torch, load": by_conversions("dcp", "torch"),
    "convert to names": by_conversion_to_names,
    "convert to ids": by_conversion_to_ids,
    "diff": by_diff,
    "StorageReader": by_storage_reader,
    "rekey_optimizer": by_rekeying,
    "open": by_open,
}


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize("name", CASES)
def test_each_parameter_gets_its_own_moments(name, verb, tmp_path):
    case, path = CASES[name], tmp_path / "saved"
    truth = job_of(case.saved, case.parameters)
    for parameter in trainable(truth["model"]):
        parameter.grad = torch.randn_like(parameter)
    truth["optimizer"].step()
    case.write({key: part.state_dict() for key, part in truth.items()}, truth, path)
    job = job_of(case.live or case.saved, case.parameters)

    def answer():
        return VERBS[verb](path, job, truth, optimizer_names=case.optimizer_names)

    if case.refusal:
        with pytest.raises(reshard.MismatchError, match=case.refusal):
            answer()
    else:
        assert_close(answer(), moments(truth), rtol=0, atol=0)


@pytest.fixture
def trained(tmp_path):
    """A function that saves a job by id, and returns it and the file."""

    def save(build, parameters=every, name="saved"):
        job = job_of(build, parameters)
        for parameter in trainable(job["model"]):
            parameter.grad = torch.randn_like(parameter)
        job["optimizer"].step()
        torch.save({key: part.state_dict() for key, part in job.items()}, tmp_path / name)
        return job, tmp_path / name

    return save


def test_diff_pairs_ids_only_for_models_in_one_order(trained):
    (job, first), (_, second) = trained(layers()), trained(CHANGED, name="changed")
    with pytest.raises(reshard.MismatchError, match="another order"):
        reshard.diff(first, second)
    assert reshard.diff(first, first).equal and reshard.diff(job, first).equal


def test_a_state_dict_by_id_is_filled_only_for_a_model_in_the_saved_order(trained):
    def asked(job):
        request = {key: part.state_dict() for key, part in job.items()}
        dcp.load(request, storage_reader=reshard.StorageReader(path))
        return request["optimizer"]["state"]

    def with_frozen(order):
        model = layers(order)()
        model["b"].requires_grad_(False)
        return model

    truth, path = trained(lambda: with_frozen("bca"), trainable)
    same, changed = (trained(lambda: with_frozen(o), trainable, o)[0] for o in ("bca", "bac"))  # noqa: B023
    assert_close(asked(same), truth["optimizer"].state_dict()["state"], rtol=0, atol=0)
    with pytest.raises(dcp.CheckpointException, match="another order"):
        asked(changed)


class Momentum(torch.optim.Optimizer):
    """Its state is one tensor for each parameter, with no dict around it."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})


@pytest.mark.parametrize("write", [as_saved, own_save])
def test_state_that_is_a_bare_tensor(write, tmp_path):
    source, target = (
        {"model": (m := layers()()), "optimizer": Momentum(m.parameters())} for _ in "st"
    )
    expected = [torch.randn_like(one) for one in source["model"].parameters()]
    source["optimizer"].state.update(zip(source["model"].parameters(), expected))
    write({key: part.state_dict() for key, part in source.items()}, source, tmp_path / "saved")
    reshard.convert(tmp_path / "saved", tmp_path / "converted.pt")
    for name in ("saved", "converted.pt"):
        target["optimizer"].state.clear()
        reshard.load(tmp_path / name, target)
        found = [target["optimizer"].state[one] for one in target["model"].parameters()]
        assert_close(found, expected, rtol=0, atol=0)
