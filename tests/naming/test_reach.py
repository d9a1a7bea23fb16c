"""`at` and `rename` reach all that hangs on a weight, in a load and in a conversion before it."""

import re

import pytest
import torch
from routes import converted, directly
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import reshard


def net(order="bca"):
    return nn.ModuleDict({name: nn.Linear(4, 4) for name in order})


def stepped(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return optimizer


def held(layer, *optimizers):
    """A layer's tensors, and their moments."""
    found = dict(layer.state_dict())
    for number, optimizer in enumerate(optimizers):
        for name, one in layer.named_parameters():
            found |= {(number, name, k): v for k, v in optimizer.state.get(one, {}).items()}
    return found


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


def torch_save(path, state):
    torch.save({key: part.state_dict() for key, part in state.items()}, path)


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
    "rename",
    [{"c": "z"}, {re.compile(r"^c\."): "z."}, lambda name: re.sub(r"^c\.", "z.", name)],
    ids=["segments", "pattern", "function"],
)
def test_a_rename_reaches_every_optimizer_and_the_average(path, write, load, rename):
    def job(order):
        model = net(order)
        return {
            "model": model,
            "ema": AveragedModel(net(order)),
            "matrices": torch.optim.Adam(p for p in model.parameters() if p.ndim == 2),
            "vectors": torch.optim.Adam(p for p in model.parameters() if p.ndim == 1),
        }

    source, target = job("bca"), job("bza")
    stepped(source["matrices"]), stepped(source["vectors"])
    write(path, source)
    load(path, target, at="model", rename=rename)
    for old, new in zip("bca", "bza"):
        same(
            held(target["model"][new], target["matrices"], target["vectors"]),
            held(source["model"][old], source["matrices"], source["vectors"]),
        )
        same(held(target["ema"].module[new]), held(source["ema"].module[old]))


def job(order="bca"):
    return {"model": (model := net(order)), "optimizer": torch.optim.Adam(model.parameters())}


def trained(order="bca"):
    stepped((state := job(order))["optimizer"])
    return state


@ways
def test_a_swap_takes_named_moments_along_and_refuses_ids(path, load):
    source, target, swap = trained(), job(), {"b": "c", "c": "b"}
    torch_save(path.with_name("ids.pt"), source)
    with pytest.raises(reshard.MismatchError, match="names of other weights"):
        load(path.with_name("ids.pt"), target, rename=swap)
    reshard.save(path, source)
    load(path, target, rename=swap)
    for old, new in swap.items():
        expected = held(source["model"][old], source["optimizer"])
        same(held(target["model"][new], target["optimizer"]), expected)


@ways
@writers
def test_a_layer_that_is_reset_starts_without_moments(path, write, load):
    source, target = trained(), job()
    write(path, source)
    fresh = {name: value.clone() for name, value in held(target["model"]["a"]).items()}
    load(path, target, rename={"a": None}, strict=False)
    same(held(target["model"]["a"], target["optimizer"]), fresh)
    for name in "bc":
        expected = held(source["model"][name], source["optimizer"])
        same(held(target["model"][name], target["optimizer"]), expected)


@ways
@writers
def test_a_shift_of_numbered_layers_moves_no_id(path, write, load):
    def sequence(*between):
        model = nn.Sequential(nn.Linear(4, 4), *between, nn.Linear(4, 4), nn.Linear(4, 4))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    source, target = sequence(), sequence(nn.Dropout())
    stepped(source["optimizer"])
    write(path, source)
    load(path, target, rename={"1": "2", "2": "3"})
    for old, new in ((0, 0), (1, 2), (2, 3)):
        expected = held(source["model"][old], source["optimizer"])
        same(held(target["model"][new], target["optimizer"]), expected)


@ways
def test_ids_do_not_survive_dropping_one_layer_and_adding_another(path, load):
    torch_save(path, trained("abc"))
    with pytest.raises(reshard.MismatchError, match="keyed by position"):
        load(path, job("abc"), rename={"a": None, "b": "a", "c": "b"}, strict=False)


@ways
@pytest.mark.parametrize("key", ["model.c", "c.*", "cc", re.compile("^cc")])
def test_a_rule_that_matches_nothing_is_refused(path, load, key):
    reshard.save(path, {"model": net()})
    with pytest.raises(reshard.MismatchError, match="match no name"):
        load(path, {"model": net()}, rename={key: None}, strict=False)


@ways
def test_a_rule_whose_work_is_done_is_no_error(path, load):
    reshard.save(path, {"model": (source := net())})
    load(path, {"model": (target := net())}, rename={"old": "c"}, strict=False)
    same(held(target), held(source))


def test_a_strict_load_can_hide_nothing_behind_an_idle_rule(path):
    reshard.save(path, {"model": (source := net())})
    reshard.load(path, {"model": (target := net())}, rename={"other": None})
    same(held(target), held(source))


def pair(first, second):
    models = {first: net(), second: net()}
    parameters = [p for model in models.values() for p in model.parameters()]
    return models | {"optimizer": torch.optim.Adam(parameters)}


@pytest.mark.parametrize("keys", [("q2", "q1"), ("left", "right")])
def test_at_reaches_an_optimizer_of_two_models(path, keys):
    source, target = pair("q1", "q2"), pair(*keys)
    stepped(source["optimizer"])
    reshard.save(path, source)
    reshard.load(path, target, at=dict(zip(keys, ("q1", "q2"))))
    for old, new in zip(("q1", "q2"), keys):
        same(held(target[new], target["optimizer"]), held(source[old], source["optimizer"]))


def twins(*keys):
    state = {}
    for key in keys:
        state[key] = net()
        state[f"{key}_optimizer"] = torch.optim.Adam(state[key].parameters())
    return state


@writers
def test_an_optimizer_follows_the_model_that_it_was_saved_with(path, write):
    source, target = twins("actor", "critic"), job()
    stepped(source["actor_optimizer"]), stepped(source["critic_optimizer"])
    write(path, source)
    reshard.load(path, target, at={"model": "critic"})
    same(held(*target.values()), held(source["critic"], source["critic_optimizer"]))


def test_the_current_weights_beside_lightnings_average_have_the_optimizer(path):
    source, target = trained(), job()
    both = {"state_dict": net(), "current_model_state": source["model"]}
    torch_save(path, both | {"optimizer": source["optimizer"]})
    reshard.load(path, target, at="current_model_state")
    same(held(*target.values()), held(*source.values()))


@writers
def test_a_network_does_not_take_the_optimizer_of_its_twin(path, write):
    source = twins("student") | {"teacher": net()}
    stepped(source["student_optimizer"])
    write(path, source)
    with pytest.raises(reshard.MismatchError, match='was saved with "student"'):
        reshard.load(path, twins("teacher"))
    reshard.convert(path, path.with_name("teacher"), at="teacher")
    with pytest.raises(reshard.MismatchError, match='was saved with "student"'):
        reshard.load(path.with_name("teacher"), job())
    assert reshard.open(path, at="teacher").optimizer is None
    target = twins("teacher")
    reshard.load(path, target, at={"teacher_optimizer": "student_optimizer"})
    same(
        held(*target.values()),
        held(source["student"], source["student_optimizer"]) | held(source["teacher"]),
    )


def test_size_does_not_choose_between_two_networks(path):
    source = {"generator": nn.Linear(2, 2), "discriminator": nn.Linear(9, 9)}
    torch_save(path, source)
    with pytest.raises(reshard.MismatchError, match="at="):
        reshard.convert(path, path.with_name("model.safetensors"))
    with pytest.raises(reshard.MismatchError, match="at="):
        reshard.open(path).model  # noqa: B018
    reshard.convert(path, path.with_name("both.pt"))
    expected = {key: model.state_dict() for key, model in source.items()}
    same(torch.load(path.with_name("both.pt")), expected)


def test_what_was_chosen_at_open_holds_in_load(path):
    source, target = trained("bca") | {"ema": net()}, job("cba")
    tree = {key: part.state_dict() for key, part in source.items()}
    torch.save(tree | {"model": dict(sorted(tree["model"].items()))}, path)
    reshard.load(reshard.open(path, at="model", model=tuple(job("bca").values())), target)
    same(held(*target.values()), held(source["model"], source["optimizer"]))
    reshard.load(reshard.open(path, at="ema"), average := net())
    same(held(average), held(source["ema"]))


@writers
def test_a_list_of_independent_models(path, write):
    source, target = [net(), net()], [net(), net()]
    if write is torch_save:
        torch.save({"critics": [model.state_dict() for model in source]}, path)
    else:
        write(path, {"critics": source})
    reshard.load(path, {"critics": target})
    same(list(map(held, target)), list(map(held, source)))


@ways
def test_param_names_of_a_submodule(path, load):
    def part():
        model = net()
        return {"model": model, "optimizer": torch.optim.Adam(model["c"].named_parameters())}

    source, target = part(), part()
    stepped(source["optimizer"])
    torch_save(path, source)
    load(path, target)
    same(held(*target.values()), held(*source.values()))


SWAP = {"b": "c", "c": "b"}


@ways
@pytest.mark.parametrize("spelt", ["", "module."])
def test_a_rename_reaches_what_lacks_the_models_wrapper(path, load, spelt):
    model, average, shadow = net(), net(), net()
    optimizer = stepped(torch.optim.Adam(model.named_parameters()))
    tree = {"model": nn.DataParallel(model), "ema": average, "optimizer": optimizer}
    tree = {key: part.state_dict() for key, part in tree.items()}
    torch.save(tree | {"kept": {"shadow": dict(shadow.state_dict()), "decay": 0.9}}, path)
    target = job() | {"ema": net(), "kept": None}
    load(path, target, at="model", rename={spelt + old: spelt + new for old, new in SWAP.items()})
    same(held(target["model"]["b"], target["optimizer"]), held(model["c"], optimizer))
    same(held(target["ema"]["b"]), held(average["c"]))
    same(target["kept"]["shadow"]["b.weight"], shadow["c"].weight)


@ways
def test_a_rename_reaches_an_average_without_buffers(path, load):
    def norms():
        return nn.ModuleDict({name: nn.BatchNorm1d(4) for name in "bc"})

    average = {name: torch.randn(4) for name, _ in norms().named_parameters()}
    torch.save({"model": norms().state_dict(), "ema": average | {"step": torch.tensor(3)}}, path)
    load(path, target := {"model": norms(), "ema": None}, at="model", rename=SWAP)
    same(target["ema"]["b.weight"], average["c.weight"])


@ways
def test_a_rename_reaches_an_average_inside_the_model(path, load):
    source, target = (nn.ModuleDict({"net": net(), "ema": AveragedModel(net())}) for _ in range(2))
    reshard.save(path, {"model": source})
    load(path, {"model": target}, rename={f"net.{old}": f"net.{new}" for old, new in SWAP.items()})
    same(held(target["ema"].module["b"]), held(source["ema"].module["c"]))


@ways
def test_the_state_of_a_tied_weight_stays_with_its_other_name(path, load):
    model, target = net(), job("ca")
    model["c"].weight = model["b"].weight
    optimizer = stepped(torch.optim.Adam(model.parameters()))
    reshard.save(path, {"model": model, "optimizer": optimizer})
    load(path, target, rename={"b": None})
    same(held(target["model"]["c"], target["optimizer"]), held(model["c"], optimizer))


@ways
def test_a_layer_that_is_reset_still_shows_the_order(path, load):
    tree = {key: part.state_dict() for key, part in trained("ba").items()}
    torch.save(tree | {"model": dict(tree["model"])}, path)
    with pytest.raises(reshard.MismatchError, match="keyed by position"):
        load(path, job("ab"), rename={"b": None}, strict=False)


@ways
def test_a_rename_neither_makes_nor_unmakes_a_sorted_order(path, load):
    def bare(order):
        model = nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in order})
        return {"model": model, "optimizer": stepped(torch.optim.Adam(model.parameters()))}

    source = bare("ba")
    weights, ids = source["model"].state_dict(), source["optimizer"].state_dict()
    torch.save({"model": dict(sorted(weights.items())), "optimizer": ids}, path)
    load(path, target := bare("bz"), rename={"a": "z"})
    same(
        held(target["model"]["z"], target["optimizer"]),
        held(source["model"]["a"], source["optimizer"]),
    )
    (other := path.parent / "other/saved").parent.mkdir()
    torch.save({"model": dict(weights), "optimizer": ids}, other)
    with pytest.raises(reshard.MismatchError, match="another order"):
        load(other, bare("zb"), rename={"a": "z"})


@ways
@pytest.mark.parametrize(
    "keys",
    [
        ("model", "optimizer", "best_model", "best_optimizer"),
        ("model1", "optimizer1", "model2", "optimizer2"),
    ],
)
def test_at_takes_the_optimizer_along(path, load, keys):
    last, best, target = trained(), trained(), job()
    torch_save(path, dict(zip(keys, [*last.values(), *best.values()])))
    load(path, target, at=keys[2])
    same(held(*target.values()), held(*best.values()))


@pytest.mark.parametrize("key", ["optimizer", "teacher_optimizer"])
def test_an_optimizer_stays_its_models_when_that_is_dropped_or_left_out(path, key):
    state = trained() | {"teacher": net()}
    reshard.save(path, state)
    reshard.drop(path, "model")
    torch_save(path.with_name("whole.pt"), state)
    for source in (path, path.with_name("whole.pt")):
        with pytest.raises(reshard.MismatchError, match='was saved with "model"'):
            reshard.load(source, dict(zip(("teacher", key), job().values())))


def test_keys_that_all_match_outweigh_the_words_in_them(path):
    def distilling(state):
        return {"model": state["model"], "teacher": net(), "teacher_optimizer": state["optimizer"]}

    source, target = trained(), job()
    torch_save(path, distilling(source))
    reshard.load(path, distilling(target))
    same(held(*target.values()), held(*source.values()))


@pytest.mark.parametrize("others", [{}, {"other": nn.Linear(9, 9)}], ids=["model", "two networks"])
def test_names_reach_each_of_several_optimizers_in_a_conversion(path, others):
    def split(order):
        model = net(order)
        ranks = {"matrices": 2, "vectors": 1}
        return {"net": model} | {
            key: torch.optim.Adam(p for p in model.parameters() if p.ndim == ndim)
            for key, ndim in ranks.items()
        }

    source, target, out = split("ba"), split("ab"), path.with_name("out")
    stepped(source["matrices"]), stepped(source["vectors"])
    tree = {key: part.state_dict() for key, part in (source | others).items()}
    torch.save(tree | {"net": dict(sorted(tree["net"].items()))}, path)
    given = {"matrices": ["b.weight", "a.weight"], "vectors": ["b.bias", "a.bias"]}
    for options, words in [
        ({"optimizer_names": given["matrices"]}, "which one the names are for"),
        ({"optimizer_names": {"matrix": given["matrices"]}}, "no such optimizer"),
        ({"optimizer_names": given, "as_is": True}, "one or the other"),
    ]:
        with pytest.raises(reshard.ReshardError, match=words):
            reshard.convert(path, out, **options)
    with pytest.raises(reshard.MismatchError, match="no such optimizer"):
        reshard.load(path, target, optimizer_names={"matrix": given["matrices"]})
    reshard.convert(path, out, optimizer_names=given)
    reshard.load(out, target)
    same(held(*target.values()), held(*source.values()))


def test_param_names_of_two_entries(path):
    def joint():
        models = {"encoder": net("ab"), "decoder": net("xy")}
        named = [pair for model in models.values() for pair in model.named_parameters()]
        return models | {"optimizer": torch.optim.Adam(named)}

    source, target = joint(), joint()
    stepped(source["optimizer"])
    torch_save(path, source)
    reshard.load(path, target)
    for key in ("encoder", "decoder"):
        same(held(target[key], target["optimizer"]), held(source[key], source["optimizer"]))


@pytest.mark.parametrize(
    "options", [{"only": "*.weight"}, {"rename": {"up.weight": "down.weight"}}]
)
def test_codes_are_not_parted_from_their_scales(path, options):
    codes = {
        "up.weight": torch.ones(4, 4).to(torch.float8_e4m3fn),
        "up.weight_scale": torch.ones(1),
    }
    with pytest.raises(reshard.MismatchError, match="would lose their scales"):
        reshard.convert(codes, path, **options)
    reshard.convert(codes, path, rename={"up": "down"})
    assert list(reshard.open(path).model) == ["down.weight", "down.weight_scale"]
