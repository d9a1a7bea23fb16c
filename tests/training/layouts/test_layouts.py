"""Every layout as the source and as the target of a save, at other world sizes."""

import layouts
import live
import pytest
import tinylm
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import reshard

NAMES = list(layouts.LAYOUTS)


def _save(layout, groups, path, **sizes):
    state = live.trained(layout, groups, **sizes)
    for number, group in enumerate(state["optimizer"].param_groups):
        group["lr"], group["betas"] = 0.02 / (number + 1), (0.8, 0.99)
    before = live.values(state)
    reshard.save(path, state)
    live.assert_same(live.values(state), before)
    return before, live.settings(state), live.train(state, range(2, 4))


def _load(layout, groups, path, expected, warm, **sizes):
    values, settings, losses = expected
    state = live.build(layout, groups, seed=1, **sizes)
    if warm:  # state to overwrite, and a forward pass that leaves FSDP's root gathered
        live.train(state, [7])
        tinylm.loss(state["model"], 8)
    report = reshard.load(path, state)
    assert not (report.missing or report.unexpected or report.cast or report.by_position)
    live.assert_same(live.values(state), values)
    assert live.settings(state) == settings
    assert live.train(state, range(2, 4)) == pytest.approx(losses, rel=1e-4)


def _world_for(layout, turn):
    sizes = [size for size in layouts.LAYOUTS[layout].world_sizes if size != 4] or [4]
    return sizes[turn % len(sizes)]


@pytest.mark.parametrize("source", NAMES)
def test_a_layout_saved_at_4_ranks_loads_into_others(ranks, tmp_path, source):
    number = NAMES.index(source)
    targets = [NAMES[(number + step) % len(NAMES)] for step in (7, 13)]
    groups = min(layouts.LAYOUTS[name].groups for name in [source, *targets])
    expected = ranks(4).run(_save, source, groups, tmp_path)[0]
    for turn, target in enumerate(targets):
        world = ranks(_world_for(target, number + turn))
        world.run(_load, target, groups, tmp_path, expected, warm=bool(turn))


@pytest.mark.parametrize("six", [live.uneven_2d("fsdp2_tp"), "fsdp1_tp", "fsdp1_flat_tp", "hsdp"])
def test_dp3_tp2_on_6_ranks(ranks, tmp_path, six):
    expected = ranks(6).run(_save, six, 1, tmp_path / "from")[0]
    ranks(2).run(_load, "fsdp2", 1, tmp_path / "from", expected, warm=False)
    expected = ranks(2).run(_save, "ddp", 1, tmp_path / "to")[0]
    ranks(6).run(_load, six, 1, tmp_path / "to", expected, warm=False)


def _through_2d(folder, losses):
    reshard.save(folder / "fresh", live.build("fsdp2_tp", 1)["model"])
    reshard.load(folder / "trained", state := live.build("fsdp2_tp", 1, seed=1))
    assert live.train(state, range(2, 4)) == pytest.approx(losses, rel=1e-4)


def test_dp3_tp2_agrees_with_a_model_that_was_never_split(ranks, tmp_path):
    _, _, losses = _save("plain", 1, tmp_path / "trained")
    ranks(6).run(_through_2d, tmp_path, losses)
    reshard.load(tmp_path / "fresh", (state := live.build(seed=1))["model"])
    live.assert_same(live.values(state), live.values(live.build()))


@pytest.mark.parametrize(
    ("source", "target"),
    [("fsdp1", "fsdp2_tp"), ("fsdp2", "fsdp1_flat"), ("fsdp1_flat", "zero"), ("tp", "fsdp1")],
)
@pytest.mark.quick
def test_tied_weights(ranks, tmp_path, source, target):
    expected = ranks(3).run(_save, source, 1, tmp_path, tied=True)[0]
    ranks(2).run(_load, target, 1, tmp_path, expected, warm=False, tied=True)


def _stock_load(layout, path, expected):
    state = live.build(layout, seed=1)
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=path)
    set_state_dict(*state.values(), model_state_dict=model, optim_state_dict=optimizer)
    live.assert_same(live.values(state), expected)


@pytest.mark.parametrize("source", ["fsdp2_tp", "fsdp1_tp", "zero", "pipeline"])
def test_stock_dcp_reads_what_was_saved(ranks, tmp_path, source):
    expected, _, _ = ranks(4).run(_save, source, 2, tmp_path)[0]
    ranks(3).run(_stock_load, "fsdp2", tmp_path, expected)


def _live_change(source, target):
    groups = min(layouts.LAYOUTS[name].groups for name in (source, target))
    old, new = live.trained(source, groups), live.build(target, groups, seed=1)
    reshard.load(old, new)
    live.assert_same(live.values(new), live.values(old))
    assert live.train(new, [2]) == pytest.approx(live.train(old, [2]), rel=1e-4)


@pytest.mark.parametrize("source", NAMES[5:])
def test_a_live_change_of_layout(ranks, source):
    ranks(4).run(_live_change, source, NAMES[(NAMES.index(source) + 6) % len(NAMES)])


def _whole_state(layout):
    state = live.trained(layout)
    expected, groups = live.values(state), layouts.LAYOUTS[layout].groups
    full = reshard.state_dict(state)
    found = {f"model/{name}": value for name, value in full["model"].items()}
    for name, values in full["optimizer"]["state"].items():
        found |= {f"optim/{name}/{key}": value for key, value in values.items()}
    live.assert_same(found, expected)
    assert (reshard.state_dict(state, rank0_only=True) is None) == (dist.get_rank() > 0)

    plain = live.build("plain", groups, seed=1)
    plain["model"].load_state_dict(full["model"])
    order = plain if layout == "pipeline" else state
    by_id = reshard.rekey_optimizer(full["optimizer"], to="ids", **order)
    plain["optimizer"].load_state_dict(by_id)
    live.assert_same(live.values(plain), expected)
    by_name = reshard.rekey_optimizer(plain["optimizer"].state_dict(), to="names", **order)
    for name, values in full["optimizer"]["state"].items():
        live.assert_same(by_name["state"][name], values)
    assert live.train(plain, [2]) == pytest.approx(live.train(state, [2]), rel=1e-4)


@pytest.mark.parametrize("layout", NAMES)
def test_state_dict_and_rekey(ranks, layout):
    ranks(4).run(_whole_state, layout)


def _from_meta(path, expected, tied):
    with torch.device("meta"):
        model = tinylm.build(tied=tied)
    model = layouts.LAYOUTS["fsdp2"].wrap(model)
    state = {"model": model, "optimizer": tinylm.adamw(model)}
    with pytest.raises(reshard.ReshardError, match="device="):
        reshard.load(path, state)
    reshard.load(path, state, device="cpu")
    live.assert_same(live.values(state), expected[0])
    assert live.train(state, range(2, 4)) == pytest.approx(expected[2], rel=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_a_sharded_meta_model_gets_its_memory_from_the_load(ranks, tmp_path, tied):
    expected = ranks(2).run(_save, "ddp", 2, tmp_path, tied=tied)[0]
    ranks(3).run(_from_meta, tmp_path, expected, tied)
