"""Finding and checking a model's weights."""

import re
import shutil

import layouts
import live
import pytest
import tinylm
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import reshard


def _weights(**sizes):
    return tinylm.build(**sizes).state_dict()


def _loaded(source, target=None, **options):
    reshard.load(source, target := target or tinylm.build(1), **options)
    return target.state_dict()


def test_one_layer_more_or_fewer_lists_every_name():
    extra = [name for name in _weights(layers=3) if name.startswith("blocks.2.")]
    with live.refused(state := live.build(seed=1), "unexpected", "strict=False", *extra):
        reshard.load(_weights(layers=3), state["model"])
    with live.refused(state := live.build(seed=1, layers=3), "missing", *extra):
        reshard.load(_weights(), state["model"])
    assert reshard.load(_weights(), state["model"], strict=False).missing == extra
    assert torch.equal(state["model"].head.weight, _weights()["head.weight"])
    assert reshard.load(_weights(layers=3), tinylm.build(), strict=False).unexpected == extra


def test_all_faults_come_in_one_error():
    source = _weights(tied=False) | {"stray": torch.ones(1), "norm.bias": torch.ones(3)}
    source["positions"] = (source["positions"] * 100).long()
    del source["logit_scale"]
    names = "stray", "norm.bias", "positions", "logit_scale", "tied"
    with live.refused(state := live.build(seed=1, tied=True), *names):
        reshard.load(source, state["model"])


def _nested(flat):
    root = {}
    for name, value in flat.items():
        *owners, last = name.split(".")
        node = root
        for owner in owners:
            node = node.setdefault(owner, {})
        node[last] = value
    return root


def _prefixed(prefix, weights=None):
    return {prefix + name: value for name, value in (weights or _weights()).items()}


SOURCES = {
    "deep": lambda: {"a": [{"b": _weights(), "epoch": 3}]},
    "lightning": lambda: {"state_dict": _prefixed("net.module.") | {"loss.w": torch.ones(1)}},
    "beside others": lambda: _weights() | {"loader": {"at": torch.ones(1)}, "step": 3},
    "nested dicts": lambda: {"params": _nested(_weights())},
    "wrapped": lambda: _prefixed("_orig_mod.module."),
    "in mid-name": lambda: {
        n.replace(".attn", "._orig_mod.attn"): v for n, v in _weights().items()
    },
    "a key that is something else": lambda: {"model": "tiny", "weights": _weights()},
    "numpy": lambda: {name: value.numpy() for name, value in _weights().items()},
}


@pytest.mark.parametrize("kind", SOURCES)
def test_the_model_is_found(tmp_path, kind):
    torch.save(SOURCES[kind](), tmp_path / "a.pt")
    for source in (SOURCES[kind](), tmp_path / "a.pt"):
        live.assert_same(_loaded(source), _weights())
        reshard.load(source, target := {"model": tinylm.build(1)})
        live.assert_same(target["model"].state_dict(), _weights())


def test_rivals_are_listed_and_at_chooses(tmp_path):
    source = {"state": {"net": _weights(), "ema": _weights(seed=2)}}
    with live.refused(state := live.build(seed=1), '"state.net"', '"state.ema"', "at="):
        reshard.load(source, {"model": state["model"]})
    live.assert_same(_loaded(source, at="state.ema"), _weights(seed=2))
    torch.save(source, tmp_path / "a.pt")
    live.assert_same(_loaded(reshard.open(tmp_path / "a.pt", at="state.ema")), _weights(seed=2))
    flat = _prefixed("net.") | _prefixed("ema.", _weights(seed=2))
    live.assert_same(_loaded(flat, at={"model": "ema"}), _weights(seed=2))
    with pytest.raises(reshard.MismatchError, match="nothing there"):
        _loaded(source, at="state.emma")


def test_a_stored_tensor_serves_one_entry():
    target = {"model": tinylm.build(1), "ema": tinylm.build(1)}
    for source in (_weights(), {"model": _weights()}):
        with pytest.raises(reshard.MismatchError, match='matches "ema"'):
            reshard.load(source, target)
    reshard.load({"net": _weights(), "ema": _weights(seed=2)}, target)
    live.assert_same(target["model"].state_dict(), _weights())
    live.assert_same(target["ema"].state_dict(), _weights(seed=2))


def _with_real_modules(seed):
    torch.manual_seed(seed)
    names = "module", "submodule", "_orig_model"
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
    model.weight = nn.Parameter(torch.randn(2, 2))
    return model


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
def test_a_real_submodule_called_module_keeps_its_name(tmp_path, prefix):
    expected = _with_real_modules(0).state_dict()
    live.assert_same(_loaded(_prefixed(prefix, expected), _with_real_modules(1)), expected)
    reshard.save(tmp_path, nn.DataParallel(_with_real_modules(0)))
    assert list(reshard.open(tmp_path)) == list(expected)


def test_names_that_collide_without_their_wrappers_are_refused():
    source = _prefixed("module.") | {"_orig_mod.head.weight": torch.ones(37, 16)}
    with live.refused(state := live.build(seed=1), "collide", "rename="):
        reshard.load(source, state["model"])


@pytest.mark.parametrize("prefix", ["", "module.", "net."])
@pytest.mark.parametrize(
    "rename",
    [
        {"layers": "blocks"},
        {re.compile("^layers"): "blocks"},
        lambda n: n.replace("layers", "blocks"),
    ],
)
def test_rename_covers_weights_and_optimizer(prefix, rename):
    saved, target = live.trained(), live.build(seed=1)
    full = reshard.state_dict(saved)

    def old(name):
        return prefix + name.replace("blocks", "layers")

    for table in (full["model"], full["optimizer"]["state"]):
        table.update({old(name): table.pop(name) for name in list(table)})
    for group in full["optimizer"]["param_groups"]:
        group["params"] = list(map(old, group["params"]))
    report = reshard.load(full, target, rename=rename)
    live.assert_same(live.values(target), live.values(saved))
    assert "model.blocks.0.up.bias" in report.renamed.values()


@pytest.mark.parametrize("dropped", ["head.weight", "embed.weight"])
def test_either_name_of_a_tie_will_do(dropped):
    source, target = _weights(tied=True), tinylm.build(1, tied=True)
    del source[dropped]
    live.assert_same(_loaded(source, target), _weights(tied=True))
    assert target.head.weight is target.embed.weight


def _untied_into_tied(path, layout):
    state = live.build(layout, seed=1, tied=True)
    for source in (path, None if dist.get_rank() else _weights()):
        with live.refused(state, "embed.weight", "head.weight", "tied"):
            reshard.load(source, state["model"])
    reshard.load(path, state["model"], rename={"head.weight": None})
    assert torch.equal(live.values(state)["model/embed.weight"], _weights()["embed.weight"])


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_an_untied_file_does_not_load_into_a_tied_model(ranks, tmp_path, layout):
    torch.save(_weights(), tmp_path / "a.pt")
    ranks(2).run(_untied_into_tied, tmp_path / "a.pt", layout)


def _after_evaluation(layout):
    model = live.build(layout, seed=1)["model"]
    for grad in (False, True):
        with torch.set_grad_enabled(grad):
            tinylm.loss(model, 0)
            reshard.load(_weights(seed=2 + grad), model)
            expected = tinylm.loss(tinylm.build(2 + grad), 0).item()
            assert tinylm.loss(model, 0).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp1_flat", "fsdp2"])
def test_the_next_forward_pass_uses_the_loaded_weights(ranks, layout):
    ranks(2).run(_after_evaluation, layout)


def _inside_a_unit(layout):
    model = live.build(layout)["model"]
    with pytest.raises(reshard.UnsupportedError, match="outermost"):
        reshard.load({"weight": torch.ones(37, 16)}, model.head)


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp1_flat"])
def test_a_module_from_inside_an_fsdp1_unit_is_refused(ranks, layout):
    ranks(2).run(_inside_a_unit, layout)


def test_a_meta_model_keeps_or_names_its_non_persistent_buffers():
    with torch.device("meta"):
        model = tinylm.build(tied=True)
        model.register_buffer("mask", torch.ones(3), persistent=False)
    head = model.head.weight
    with pytest.raises(reshard.MismatchError, match="mask"):
        reshard.load(_weights(tied=True), model, device="cpu")
    assert head.is_meta
    model.mask = torch.arange(3)
    live.assert_same(_loaded(_weights(tied=True), model, device="cpu"), _weights(tied=True))
    assert model.mask.tolist() == [0, 1, 2]
    assert head is model.head.weight is model.embed.weight and head.requires_grad


def test_what_no_file_fills_stays_on_the_meta_device():
    with torch.device("meta"):
        model = tinylm.build(layers=3)
    report = reshard.load(_weights(), model, device="cpu", strict=False)
    assert [name for name, p in model.named_parameters() if p.is_meta] == report.missing != []


def test_casts_are_torchs_and_overflow_is_an_error():
    source = {"weight": torch.randn(3, 3), "bias": torch.randn(3)}
    with pytest.warns(UserWarning, match="float32 to bfloat16"):
        found = _loaded(source, nn.Linear(3, 3).bfloat16())
    live.assert_same(found, {name: value.bfloat16() for name, value in source.items()})
    source["bias"][0] = 1e6
    with (
        pytest.warns(UserWarning),
        pytest.raises(reshard.ReshardError, match=r"bias.*overflow") as e,
    ):
        _loaded(source, nn.Linear(3, 3).half())
    assert e.value.target_modified


def test_a_source_that_shares_memory_with_the_target_is_read_first():
    model = tinylm.build()
    swapped = {"blocks.0": "blocks.1", "blocks.1": "blocks.0"}
    expected = {n: v.clone() for n, v in _loaded(_weights(), rename=swapped).items()}
    assert torch.equal(expected["blocks.0.up.weight"], _weights()["blocks.1.up.weight"])
    live.assert_same(_loaded(model.state_dict(), model, rename=swapped), expected)


def test_autograd_notices_a_load():
    model = tinylm.build()
    loss = tinylm.loss(model, 0)
    reshard.load(_weights(seed=1), model)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_channels_last_and_old_batch_norm_files():
    def build():
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))

    expected = build().state_dict()
    source = {name: value for name, value in expected.items() if "tracked" not in name}
    live.assert_same(_loaded(source, build().to(memory_format=torch.channels_last)), expected)


def test_the_model_loads_once_the_optimizer_folder_is_deleted(tmp_path):
    reshard.save(tmp_path, saved := live.trained())
    shutil.rmtree(tmp_path / "optimizer")
    live.assert_same(_loaded(tmp_path), saved["model"].state_dict())
    dcp.load(stock := {"model": _weights(seed=1)}, checkpoint_id=tmp_path, no_dist=True)
    live.assert_same(stock["model"], saved["model"].state_dict())
    with live.refused(target := live.build(), "optimizer/", "missing", kind=reshard.DamageError):
        reshard.load(tmp_path, target)


def _adapter(path):
    model = layouts.LAYOUTS["fsdp2"].wrap(tinylm.build())
    reshard.save(path, {name: v for name, v in model.state_dict().items() if ".up." in name})


def test_some_weights_alone_are_saved_whole_under_fsdp2(ranks, tmp_path):
    ranks(3).run(_adapter, tmp_path)
    found = {name: value.torch() for name, value in reshard.open(tmp_path).model.items()}
    live.assert_same(found, {name: v for name, v in _weights().items() if ".up." in name})


def _statistics(path, wrap):
    norm = nn.BatchNorm1d(2)
    model = wrap(norm)
    norm.running_mean += dist.get_rank() + 1
    with live.no_warnings():
        reshard.save(path, model)
    with pytest.warns(UserWarning, match="running_mean") if model is norm else live.no_warnings():
        assert reshard.open(path)["running_mean"].numpy().tolist() == [1, 1]


@pytest.mark.parametrize("wrap", [nn.Module.train, nn.parallel.DistributedDataParallel])
def test_buffers_that_differ_take_the_lowest_ranks(ranks, tmp_path, wrap):
    ranks(2).run(_statistics, tmp_path, wrap)
