"""Checkpoints as ordinary training scripts write them. Expected values are the saved objects'."""

from collections import OrderedDict

import live
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType

import reshard


def _layers(names="ab"):
    return nn.Sequential(OrderedDict((name, nn.Linear(4, 4)) for name in names))


def _pair(make=lambda model: optim.Adam(model.parameters()), names="ab"):
    model = _layers(names)
    return {"model": model, "optimizer": make(model)}


def _step(model, *optimizers):
    def closure():
        model.zero_grad()
        (loss := model(torch.arange(8.0).view(2, 4) / 7).square().sum()).backward()
        return loss

    for optimizer in optimizers:
        optimizer.step(closure)


def _raw(node):
    if isinstance(node, dict):
        return {key: _raw(value) for key, value in node.items()}
    return [_raw(item) for item in node] if isinstance(node, list) else node.state_dict()


def _same(got, expected):
    assert type(got) is type(expected)
    if isinstance(got, dict):
        assert got.keys() == expected.keys()
        got, expected = [got[key] for key in expected], list(expected.values())
    if isinstance(got, list | tuple):
        for a, b in zip(got, expected, strict=True):
            _same(a, b)
    else:
        assert torch.equal(got, expected) if torch.is_tensor(got) else got == expected


def _file(content, folder, name="saved.pt"):
    torch.save(content, folder / name)
    return folder / name


@pytest.mark.parametrize("strict", [True, False])
def test_a_submodule_with_the_name_of_the_entry(tmp_path, strict):
    saved, target = (nn.ModuleDict({"model": _layers(), "b": nn.Linear(4, 4)}) for _ in range(2))
    reshard.load(_file(saved.state_dict(), tmp_path), {"model": target}, strict=strict)
    _same(target.state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    "make",
    [
        lambda model: optim.LBFGS(model.parameters(), lr=0.01, max_iter=3),
        lambda model: optim.Adam(model.b.named_parameters()),
        lambda model: optim.Adam([{"params": layer.named_parameters()} for layer in model]),
    ],
    ids=["LBFGS", "a submodule's names", "names that repeat"],
)
def test_optimizers_that_go_by_position(tmp_path, make):
    saved, target = _pair(make), _pair(make)
    _step(*saved.values())
    assert reshard.load(_file(_raw(saved), tmp_path), target).by_position == ["optimizer"]
    _same(_raw(target), _raw(saved))


def test_ids_are_refused_once_the_modules_have_changed_places(tmp_path):
    saved, target = _pair(), _pair(names="ba")
    _step(*saved.values())
    path = _file(_raw(saved), tmp_path)
    with live.refused(target, "other order", "optimizer_names="):
        reshard.load(path, target)
    reshard.load(path, target, optimizer_names=["a.weight", "a.bias", "b.weight", "b.bias"])
    live.assert_same(live.values(target), live.values(saved))
    as_saved = _pair(lambda m: optim.Adam([*m.a.parameters(), *m.b.parameters()]), "ba")
    reshard.load(path, as_saved)
    live.assert_same(live.values(as_saved), live.values(saved))


def _two_kinds():
    model = _layers()
    optimizers = [
        optim.SGD([model.a.weight, model.b.weight], lr=0.02, momentum=0.9),
        optim.AdamW([model.a.bias, model.b.bias]),
    ]
    schedulers = [optim.lr_scheduler.StepLR(one, 1) for one in optimizers]
    return {"model": model, "optimizers": optimizers, "schedulers": schedulers}


@pytest.mark.parametrize("by", ["torch", "reshard"])
def test_a_list_of_optimizers_with_their_schedulers(tmp_path, by):
    saved, target = _two_kinds(), _two_kinds()
    _step(saved["model"], *saved["optimizers"])
    for scheduler in saved["schedulers"]:
        scheduler.step()
    if by == "torch":
        torch.save(_raw(saved), tmp_path / "saved")
    else:
        reshard.save(tmp_path / "saved", saved)
    reshard.load(tmp_path / "saved", target)
    _same(_raw(target), _raw(saved))


def test_a_scheduler_of_two_groups_does_not_steer_one_of_a_list(tmp_path):
    def parts(model):
        return [{"params": model.a.parameters()}, {"params": model.b.parameters(), "lr": 0.5}]

    saved = _pair(lambda model: optim.Adam(parts(model)))
    reshard.save(tmp_path, saved | {"scheduler": optim.lr_scheduler.StepLR(saved["optimizer"], 1)})
    target = _pair(lambda model: [optim.Adam([part]) for part in parts(model)])
    target["scheduler"] = optim.lr_scheduler.StepLR(target["optimizer"][1], 1)
    with pytest.raises(reshard.MismatchError, match="order of the groups"):
        reshard.load(tmp_path, target)


class _App:
    def __init__(self):
        self.parts = _pair()

    def state_dict(self):
        return _raw(self.parts)

    def load_state_dict(self, saved):
        for key, part in self.parts.items():
            part.load_state_dict(saved[key])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_an_optimizer_inside_a_stateful_object_that_stock_dcp_saved(tmp_path):
    saved, target = _App(), _App()
    _step(*saved.parts.values())
    dcp.save({"app": saved}, checkpoint_id=tmp_path)
    reshard.load(tmp_path, {"app": target})
    live.assert_same(live.values(target.parts), live.values(saved.parts))


def test_a_number_that_its_tensor_cannot_hold(tmp_path):
    target = _pair()
    path = _file(_raw(_pair()) | {"best": 7.5}, tmp_path)
    with live.refused(target, "best", "7.5"):
        reshard.load(path, target | {"best": torch.tensor(0)})


def test_a_folder_with_a_file_for_each_entry(tmp_path):
    saved, target = _pair(), _pair()
    _step(*saved.values())
    for key, content in (_raw(saved) | {"progress": {"epoch": 3}}).items():
        _file(content, tmp_path, f"{key}.pt")
    reshard.load(tmp_path, state := target | {"progress": None})
    _same(_raw(target), _raw(saved))
    assert state["progress"] == {"epoch": 3}


@pytest.mark.parametrize(
    "names", [("model_10", "optimizer_20"), ("best_model", "optimizer"), ("a", "optimizer", "b")]
)
def test_files_that_may_be_of_different_saves(tmp_path, names):
    for name in names:
        _file(_raw(_pair())["optimizer" if "optimizer" in name else "model"], tmp_path, name)
    with live.refused(target := _pair(), names[0]):
        reshard.load(tmp_path, target)


def test_different_weights_are_not_buffers_in_a_bare_state_dict(tmp_path):
    for rank in range(2):
        _file({"expert.weight": torch.full((2, 2), float(rank))}, tmp_path, f"rank{rank}.pt")
    with pytest.raises(reshard.MismatchError, match="each rank saved a different"):
        reshard.load(tmp_path, {"expert.weight": torch.zeros(2, 2)})


def _stages(rates):
    state = live.trained("pipeline")
    for group in state["optimizer"].param_groups:
        group["lr"] = rates[dist.get_rank()]
    return state, dict(zip(state, get_state_dict(*state.values())))


def _stages_in_memory():
    saved, source = _stages([0.5, 0.25])
    with live.refused(plain := live.build(seed=1), "differ in lr"):
        reshard.load(source, plain)
    reshard.load(source, target := live.build("pipeline", seed=1))
    assert live.settings(target) == live.settings(saved)
    live.assert_same(live.values(target), live.values(saved))


def test_the_groups_of_all_stages_count_in_memory(ranks):
    ranks(2).run(_stages_in_memory)


def _stages_through_stock(path):
    saved, source = _stages([0.5, 0.5])
    dcp.save(source, checkpoint_id=path)
    reshard.load(path, target := live.build("pipeline", seed=1))
    assert live.settings(target) == live.settings(saved)
    unlike, _ = _stages([0.5, 0.25])
    with live.refused(unlike, 'hyperparameters="keep"'):
        reshard.load(path, unlike)
    before = live.settings(unlike)
    lost = (
        saved["model"]
        .state_dict()
        .keys()
        .isdisjoint(
            name
            for group in reshard.open(path).optimizer["param_groups"]
            for name in group["params"]
        )
    )
    if lost:  # by itself, a stage cannot know that the others were built alike
        with pytest.raises(reshard.MismatchError, match="only one pipeline stage"):
            reshard.load(path, unlike, strict=False, collective=False)
    reshard.load(path, unlike, hyperparameters="keep")
    assert live.settings(unlike) == before


def test_stages_whose_groups_stock_dcp_dropped(ranks, tmp_path):
    ranks(2).run(_stages_through_stock, tmp_path)


def _flat_in_memory():
    model = live.build("fsdp1_flat")["model"]
    with FSDP.state_dict_type(model, StateDictType.LOCAL_STATE_DICT):
        source = model.state_dict()
    with live.refused(target := live.build(), "flat parameters", "themselves"):
        reshard.load(source, target["model"])


def test_flat_parameters_in_memory_name_the_remedy(ranks):
    ranks(2).run(_flat_in_memory)


def _keys_alone_elsewhere():
    saved, target = live.trained(), live.build("fsdp2", seed=1)
    source = _raw(saved) | {"step": 4}
    state = target | {"step": 0}
    reshard.load(dict.fromkeys(source) if dist.get_rank() else source, state)
    live.assert_same(live.values(target), live.values(saved))
    assert state["step"] == 4


def test_other_ranks_may_pass_none_for_each_entry(ranks):
    ranks(2).run(_keys_alone_elsewhere)


def _rekey_slices():
    state = live.trained("fsdp1")
    with pytest.raises(reshard.MismatchError, match=r"slices\. reshard\.state_dict"):
        reshard.rekey_optimizer(state["optimizer"].state_dict(), to="names", **state)


def test_rekeying_the_slices_of_fsdp1_names_the_remedy(ranks):
    ranks(2).run(_rekey_slices)
