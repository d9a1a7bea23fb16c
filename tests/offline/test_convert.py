"""`convert`: what it writes, and who accepts it."""

import argparse
import re
import tracemalloc

import layouts
import numpy as np
import pytest
import safetensors.torch
import tinylm
import torch
from corpus import Case, assert_same_bits
from torch.testing import assert_close

import reshard
from reshard.core import dtypes
from reshard.core.torch_bridge import to_numpy


def _same(got, expected):
    assert_close(dict(got), dict(expected), rtol=0, atol=0)


def _fresh():
    model = tinylm.build(1)
    return model, tinylm.adamw(model)


def _converted(source, **options):
    reshard.convert(source, out := source.with_name("out.pt"), force=True, **options)
    return torch.load(out, weights_only=True, mmap=True)


def test_training_goes_on_from_a_torch_file(source, trained):
    found = _converted(source)
    assert list(found) == ["model", "optimizer", "step"]
    model, optimizer = _fresh()
    model.load_state_dict(found["model"])
    optimizer.load_state_dict(found["optimizer"])
    assert tinylm.train(model, optimizer, range(2, 5)) == tinylm.train(*trained, range(2, 5))


def test_names_become_ids_and_no_two_parameters_share_a_step(tmp_path):
    case = Case("deepspeed-zero2-w2")
    model, optimizer = _fresh()
    with pytest.raises(reshard.MismatchError, match="--model"):
        reshard.convert(case.path, tmp_path / "out.pt", optimizer_keys="ids", model=model)
    reshard.convert(case.path, tmp_path / "out.pt", optimizer_keys="ids", model=(model, optimizer))
    optimizer.load_state_dict(torch.load(tmp_path / "out.pt")["optimizer"])
    truth = case.truth()
    for name, parameter in model.named_parameters():
        moment = optimizer.state[parameter]["exp_avg"].numpy()
        assert_same_bits(moment, truth[f"optim/{name}/exp_avg"], name)
    tinylm.train(model, optimizer, [0])
    steps = {float(state["step"]) for state in optimizer.state.values()}
    assert steps == {truth["optim/embed.weight/step"].item() + 1}


def test_ids_become_names_only_with_the_optimizer(source, trained):
    with pytest.raises(reshard.MismatchError, match=r"2 groups.*\n.*--model"):
        _converted(source, optimizer_keys="names", model=_fresh()[0])
    state = _converted(source, optimizer_keys="names", model=_fresh())["optimizer"]["state"]
    _same(state, {name: trained[1].state[p] for name, p in trained[0].named_parameters()})
    assert "by position" in reshard.convert(source, source.with_name("dcp")).notes[0]


def _stock_load(path, with_optimizer):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as api

    model = layouts.LAYOUTS["fsdp2"].wrap(tinylm.build(1))
    optimizer = tinylm.adamw(model)
    weights, moments = api.get_state_dict(model, optimizer)
    state = {"model": weights} | ({"optimizer": moments} if with_optimizer else {})
    dcp.load(state, checkpoint_id=path)
    api.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return layouts.gather(model, optimizer)


def test_stock_dcp_loads_it_into_fsdp2(ranks, source, saved, trained, tmp_path):
    model, optimizer = trained
    truth = {f"model/{name}": value for name, value in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        truth |= {f"optim/{name}/{key}": v for key, v in optimizer.state[parameter].items()}
    reshard.convert(saved(trained[0].state_dict(), "bare.pt"), tmp_path / "weights")
    got = ranks(2).run(_stock_load, tmp_path / "weights", False)[0]
    _same(*({k: v for k, v in side.items() if k.startswith("model/")} for side in (got, truth)))
    reshard.convert(source, tmp_path / "both", model=_fresh())
    _same(ranks(2).run(_stock_load, tmp_path / "both", True)[0], truth)


def test_flat_outputs_say_what_they_left_out(source, trained, tmp_path):
    done = reshard.convert(source, tmp_path / "out.safetensors")
    assert (done.format, done.left_out) == ("safetensors", ["optimizer", "step"])
    assert done.nbytes == sum(value.nbytes for value in trained[0].state_dict().values())
    _same(safetensors.torch.load_file(tmp_path / "out.safetensors"), trained[0].state_dict())
    _same(_converted(source, flat=True), trained[0].state_dict())
    reshard.convert(source, tmp_path / "dcp", flat=True)
    assert list(reshard.open(tmp_path / "dcp")) == list(trained[0].state_dict())


def test_as_is_keeps_the_tree(source, saved, tmp_path):
    _same(_converted(source, as_is=True)["state_dict"], torch.load(source)["state_dict"])
    rivals = saved({"g": {"w": torch.ones(2)}, "d": {"w": torch.zeros(2)}, "n": 1}, "gan.pt")
    assert reshard.convert(rivals, tmp_path / "gan.safetensors", as_is=True).left_out == ["n"]
    assert safetensors.torch.load_file(tmp_path / "gan.safetensors").keys() == {"g.w", "d.w"}
    for value in ([torch.ones(2), 3], torch.ones(2)):
        assert_close(_converted(saved(value, "odd.pt"), as_is=True), value)


def test_a_chosen_copy_becomes_the_model_and_nothing_is_lost(saved):
    live, ema = {"w": torch.ones(2)}, {"w": torch.zeros(2)}
    found = _converted(saved({"model": live, "ema": ema}), at="ema")
    _same(found, {"model": ema, "model_2": live})


def test_several_optimizers_stay_where_they_are(saved, trained):
    stored = trained[1].state_dict()
    path = saved({"model": trained[0].state_dict(), "opts": [stored, stored]})
    assert len(_converted(path)["opts"]) == 2
    found = _converted(path, at={"optimizer": "opts.0"})
    assert found["opts"][0] == {} and found["opts"][1].keys() == found["optimizer"].keys()


@pytest.mark.parametrize(
    ("options", "entries", "weights"),
    [
        ({"only": "model"}, ["model"], ""),
        ({"only": ["state_dict", "step"]}, ["model", "step"], ""),
        ({"drop": "optim"}, ["model", "step"], ""),
        ({"only": "*.bias"}, ["model"], r"\.bias$"),
        ({"only": ["model.blocks.1", "optimizer"]}, ["model", "optimizer"], r"^blocks\.1\."),
        ({"drop": ["blocks.*.attn", "step"]}, ["model", "optimizer"], r"^(?!.*attn)"),
    ],
)
def test_only_and_drop(source, trained, options, entries, weights):
    found = _converted(source, model=_fresh(), **options)
    assert list(found) == entries
    assert list(found["model"]) == [n for n in trained[0].state_dict() if re.search(weights, n)]
    if "optimizer" in found:
        members = {name for group in found["optimizer"]["param_groups"] for name in group["params"]}
        assert members == set(found["optimizer"]["state"]) == set(found["model"]) - {"positions"}


def test_an_unreadable_optimizer_matters_only_if_it_is_wanted(tmp_path):
    case = Case("ranks-fsdp1-dtensor-verl-torch2.13-w2")
    with pytest.raises(reshard.MismatchError, match="--model"):
        reshard.convert(case.path, tmp_path / "out.pt")
    reshard.convert(case.path, tmp_path / "out.pt", drop="optimizer")
    assert torch.load(tmp_path / "out.pt")["model"].keys() == case.weights().keys()
    assert "optimizer" in reshard.convert(case.path, tmp_path / "out.safetensors").left_out


def test_the_optimizer_follows_a_rename(source, trained):
    found = _converted(source, model=_fresh(), rename={"blocks": "layers", "head": None})
    kept = {n: p for n, p in trained[0].named_parameters() if n != "head.weight"}
    kept = {name.replace("blocks", "layers"): p for name, p in kept.items()}
    _same(found["optimizer"]["state"], {name: trained[1].state[p] for name, p in kept.items()})
    assert found["model"].keys() == kept.keys() | {"positions"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "modle"}, "nothing matches modle.\nThe entries are model, optimizer, step"),
        ({"drop": "*"}, "nothing to write"),
        ({"only": "step", "flat": True}, "nothing to write"),
        ({"rename": {"block": "layer"}}, "match no name: block"),
        ({"rename": str.lower}, "changes no name"),
        ({"rename": {"head": "embed"}}, "both embed.weight, head.weight"),
        ({"dtype": "int8"}, "only to floating-point"),
        ({"as_is": True, "flat": True}, "one or the other"),
        ({"to": "onnx"}, "not a format"),
        ({"optimizer_keys": "fqn"}, '"names" or "ids"'),
        ({"max_memory": "1kB"}, "at least 1.0 MB"),
        ({"max_shard_size": "big"}, "like 500MB"),
        ({"config_from": "."}, "--to hf"),
    ],
)
def test_mistakes_are_named_and_write_nothing(source, options, message):
    with pytest.raises(reshard.ReshardError, match=message):
        _converted(source, **options)
    assert list(source.parent.iterdir()) == [source]


def test_only_floating_point_weights_are_cast(saved, trained):
    kept = {"n": torch.tensor(2**40 + 1), "mask": torch.tensor([True]), "z": torch.tensor([1j])}
    kept["a._extra_state"] = torch.tensor([0.1])
    weights = trained[0].state_dict()
    path = saved({"model": weights | kept, "optimizer": trained[1].state_dict()})
    for options in ({}, {"as_is": True}):
        found = _converted(path, dtype="bf16", **options)
        _same(found["model"], {name: value.bfloat16() for name, value in weights.items()} | kept)
        _same(found["optimizer"]["state"], trained[1].state_dict()["state"])


_FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


@pytest.mark.parametrize("target", _FLOATS)
@pytest.mark.parametrize("origin", _FLOATS[:4])
def test_casts_round_as_torch_does(saved, origin, target):
    origin, target = getattr(torch, origin), getattr(torch, target)
    every = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16)
    points = torch.cat([every.view(kind).double() for kind in (torch.float16, torch.bfloat16)])
    points = points[
        points.abs() <= min(torch.finfo(kind).max for kind in (origin, target))
    ].unique()
    halfway = points[:-1] + points.diff() / 2
    near = [halfway * (1 + sign * 2.0**-bits) for sign in (1, -1) for bits in (23, 40)]
    values = torch.cat([points, -points, halfway, *near]).to(origin)
    values = values[values.double().abs() <= torch.finfo(target).max]
    got = _converted(saved({"w": values}), dtype=target, flat=True)["w"]
    way = values.float() if target.itemsize < 4 else values  # torch 2.16 no longer goes this way
    assert_same_bits(to_numpy(got), to_numpy(way.to(target)))


def test_a_cast_that_overflows_is_refused(saved):
    with pytest.raises(reshard.MismatchError, match=r"big: the value 70000\.0 overflows float16"):
        _converted(saved({"big": torch.tensor([1.0, 7e4])}), dtype="fp16")


def test_safetensors_holds_every_type_that_it_has(saved, tmp_path):
    names = [name for name in dtypes.BY_NAME if name not in ("complex32", "complex128")]
    raw = torch.arange(24, dtype=torch.uint8).remainder(2).reshape(3, 8)
    tensors = {n: raw.clone().view(getattr(torch, n)) for n in names if hasattr(torch, n)}
    tensors |= {"odd": raw[0, :3].clone(), "empty": torch.ones(0, 3), "one": torch.tensor(2.0)}
    reshard.convert(saved(tensors), tmp_path / "out.safetensors")
    found = safetensors.torch.load_file(tmp_path / "out.safetensors")
    for name, value in tensors.items():
        assert_same_bits(to_numpy(found[name]), to_numpy(value), name)
    for name, value in (
        {"z": raw.repeat(1, 2).view(torch.complex128), "__metadata__": raw}
    ).items():
        with pytest.raises(reshard.UnsupportedError, match=f"{name}: safetensors"):
            reshard.convert(saved({name: value}), tmp_path / "no.safetensors")


def test_a_tie_survives_a_cast(saved):
    found = _converted(saved(tinylm.build(tied=True).state_dict()), dtype="fp16")["model"]
    assert found["head.weight"].data_ptr() == found["embed.weight"].data_ptr()


class _Config:
    def __init__(self):
        self.depth = 2


def test_objects_become_plain_data_and_are_listed(saved, tmp_path):
    path = saved({"model": {"w": torch.ones(1)}, "args": argparse.Namespace(lr=0.1)})
    assert reshard.convert(path, tmp_path / "dcp").replaced == {"args": "argparse.Namespace"}
    assert _converted(path)["args"] == {"lr": 0.1}
    done = reshard.convert({"w": np.ones(2), "config": _Config()}, tmp_path / "tree.pt")
    assert done.replaced["config"].endswith("._Config")
    assert torch.load(tmp_path / "tree.pt")["config"]["state"] == {"depth": 2}


@pytest.mark.parametrize("to", ["torch", "safetensors", "hf", "dcp"])
def test_a_tensor_larger_than_the_budget_streams(saved, tmp_path, to):
    table = torch.arange(6 << 20, dtype=torch.float32).reshape(1536, -1)
    path, calls = saved({"a": table, "b": table.t()}), []
    reshard.convert({"w": np.ones(1)}, tmp_path / "warm", to)  # imports are no tensor data
    tracemalloc.start()
    try:
        reshard.convert(
            path, tmp_path / "out", to, max_memory="4MB", progress=lambda *a: calls.append(a)
        )
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8e6 < table.nbytes / 2
    assert calls == sorted(calls) and calls[-1][0] == calls[-1][1] >= 2 * table.nbytes
    found = reshard.open(tmp_path / "out").model
    assert torch.equal(found["a"].torch(), table) and torch.equal(found["b"].torch(), table.t())


def test_a_model_in_parts_is_not_exported_by_half(saved, tmp_path):
    parts = {"encoder": {"0.weight": torch.ones(9, 9)}, "decoder": {"0.weight": torch.ones(2, 2)}}
    out = tmp_path / "out.safetensors"
    for model in (list(parts.values()), parts):
        with pytest.raises(reshard.MismatchError, match=r'several parts.*\n.*at="model"'):
            reshard.convert(saved({"model": model}), out)
    reshard.convert(saved({"model": parts}), out, at="model")
    assert set(safetensors.torch.load_file(out)) == {"encoder.0.weight", "decoder.0.weight"}
    with pytest.raises(reshard.MismatchError, match=r'"encoder", "decoder".\n.*at='):
        reshard.convert(saved(parts), out, force=True)


@pytest.mark.filterwarnings("ignore")
def test_a_packed_quantized_weight_is_not_left_out(saved, tmp_path):
    packed = torch.quantize_per_tensor(torch.ones(4, 4), 0.1, 0, torch.qint8), torch.ones(4)
    source = saved({"0.scale": torch.ones(()), "0._packed_params._packed_params": packed})
    with pytest.raises(reshard.UnsupportedError, match=r"_packed_params is a .*qtensor"):
        reshard.convert(source, tmp_path / "out.safetensors")


def test_rules_and_choices_that_do_nothing_are_named(tmp_path):
    weights, out = {"a.b.weight": torch.ones(2)}, tmp_path / "out.pt"
    with pytest.raises(reshard.MismatchError, match="only= is empty"):
        reshard.convert(weights, out, only=[])
    with pytest.raises(reshard.MismatchError, match="the name ''"):
        reshard.convert(weights, out, rename={"a.b.weight": ""})
    with pytest.raises(reshard.MismatchError, match=r"match no name: typo\."):
        reshard.convert(weights, out, rename={re.compile("^a"): "x", "typo": "z"})
    reshard.convert(weights, out, flat=True, rename={"a": "x", "done_before": "a.b"})
    assert list(torch.load(out)) == ["x.b.weight"]


def test_damage_is_reported_with_its_cause(saved, tmp_path):
    source = saved({"weight": torch.ones(2, device="meta")})
    with pytest.raises(reshard.DamageError, match=r"source\.pt.*meta device"):
        reshard.convert(source, tmp_path / "out.pt")


def test_a_model_beside_its_average(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    ema = torch.optim.swa_utils.AveragedModel(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    table = {"rows": torch.rand(1, 3), "more": torch.rand(1)}
    reshard.save(source := tmp_path / "c", {"model": model, "ema": ema, "replay": table})
    for name, wanted, options in [
        ("a.pt", model, {"only": "model"}),
        ("b.pt", model, {"drop": ["ema", "replay"]}),
        ("c.pt", ema.module, {"only": "ema"}),
    ]:
        reshard.convert(source, tmp_path / name, flat=True, **options)
        torch.testing.assert_close(torch.load(tmp_path / name), wanted.state_dict(), rtol=0, atol=0)
    assert reshard.diff(source, tmp_path / "a.pt", only="model").equal
    reshard.convert(source, tmp_path / "half.pt", at="model", dtype="bf16")
    found = torch.load(tmp_path / "half.pt")
    assert torch.equal(found["ema"]["module.0.weight"], ema.module[0].weight.bfloat16())
    torch.testing.assert_close(found["replay"], table, rtol=0, atol=0)


def test_a_cast_leaves_a_vector_of_counts_beside_a_matrix(tmp_path):
    model = {"a.weight": torch.rand(9, 9), "a.positions": torch.arange(1001.0)}
    stats = {"rates": torch.rand(2, 2), "tokens": torch.tensor([1001.0, 0.0, 1003.0])}
    state = {"model": model, "stats": stats}
    done = reshard.convert(state, tmp_path / "a.pt", dtype="bf16", as_is=True)
    found = torch.load(tmp_path / "a.pt")
    assert torch.equal(found["model"]["a.positions"], model["a.positions"].bfloat16())
    torch.testing.assert_close(found["stats"]["tokens"], stats["tokens"], rtol=0, atol=0)
    assert done.notes == ["Counters were not cast: tokens."]
