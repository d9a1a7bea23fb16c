"""`reshard.open`: the tree as stored, and the model and optimizer that are found in it."""

import numpy as np
import pytest
import tinylm
import torch
from torch.testing import assert_close

import reshard
from reshard.core.errors import damaged
from reshard.core.values import Deferred


def _read(weights):
    return {name: tensor.torch() for name, tensor in weights.items()}


def test_is_a_read_only_mapping_of_the_stored_tree(source, trained):
    checkpoint = reshard.open(source)
    assert list(checkpoint) == ["state_dict", "optim", "step"] and checkpoint["step"] == 2
    assert "module.head.weight" in checkpoint["state_dict"] and "model" not in checkpoint
    assert_close(_read(checkpoint.model), dict(trained[0].state_dict()), rtol=0, atol=0)
    for mapping in (checkpoint, checkpoint.model):
        with pytest.raises(TypeError):
            mapping["step"] = 3


def test_only_wrapper_segments_go(saved):
    weights = {"_orig_mod.model.submodule.module.w": torch.ones(2), "model.module": torch.ones(1)}
    assert list(reshard.open(saved(weights)).model) == ["model.submodule.w", "model.module"]
    twins = {"module.w": torch.ones(2), "w": torch.ones(2)}
    assert list(reshard.open(saved(twins)).model) == ["module.w", "w"]
    with pytest.raises(reshard.MismatchError, match=r"_orig_mod\.w, w are the same name"):
        reshard.open(saved({"_orig_mod.w": torch.ones(2), "w": torch.ones(2)})).model  # noqa: B018


def test_a_copy_of_the_model_is_a_rival(saved, trained):
    weights = trained[0].state_dict()
    ema = {name: (value * 2).half() for name, value in weights.items()}
    path = saved({"state": {"model": weights, "ema": ema}})
    with pytest.raises(reshard.MismatchError, match=r'"state\.model", "state\.ema"'):
        reshard.open(path).model  # noqa: B018
    assert_close(_read(reshard.open(path, at="state.ema").model), ema, rtol=0, atol=0)
    with pytest.raises(reshard.MismatchError, match=r'no weights at "ema".*\n.*"state\.ema"'):
        reshard.open(path, at="ema").model  # noqa: B018


@pytest.mark.parametrize("at", ["nets.1.v2.net", "nets.1.v2.module.net"])
def test_at_goes_through_lists_dotted_keys_and_prefixes(saved, at):
    inner = {"module.net.w": torch.ones(2), "module.loss.w": torch.zeros(9)}
    path = saved({"nets": [{}, {"v2": inner}]})
    assert_close(_read(reshard.open(path, at=at).model), {"w": torch.ones(2)})


def test_a_generator_state_does_not_outweigh_a_small_model(saved):
    path = saved({"net": {"w": torch.ones(4)}, "rng": {"torch": torch.get_rng_state()}})
    assert list(reshard.open(path).model) == ["w"]


def test_a_large_loose_tensor_does_not_pass_for_the_model(saved):
    weights, queue = torch.nn.Linear(2, 2).state_dict(), torch.ones(9, 9)
    assert list(reshard.open(saved({"model": weights, "queue": queue})).model) == list(weights)
    with pytest.raises(reshard.MismatchError, match='at="net"'):
        _ = reshard.open(saved({"net": weights, "queue": queue})).model


def test_optimizer_ids_become_names_given_the_optimizer(source, trained):
    model, optimizer = trained
    assert 0 in reshard.open(source).optimizer["state"]
    assert 0 in reshard.open(source, model=model).optimizer["state"]  # two groups: no guess
    fresh = tinylm.build(1)
    state = reshard.open(source, model=(fresh, tinylm.adamw(fresh))).optimizer["state"]
    for name, parameter in model.named_parameters():
        assert_close(_read(state[name]), optimizer.state[parameter], rtol=0, atol=0)


def test_several_optimizers_need_a_choice(saved, trained):
    other = torch.optim.SGD(trained[0].parameters(), lr=0.5)
    path = saved({"opts": [trained[1].state_dict(), other.state_dict()]})
    with pytest.raises(reshard.MismatchError, match=r'"opts\.0", "opts\.1"'):
        reshard.open(path).optimizer  # noqa: B018
    assert reshard.open(path, at={"optimizer": "opts.1"}).optimizer["param_groups"][0]["lr"] == 0.5
    with pytest.raises(reshard.MismatchError, match="no optimizer at"):
        reshard.open(path, at={"optimizer": "opts.2"}).optimizer  # noqa: B018
    assert reshard.open(saved({"w": torch.ones(1)})).optimizer is None


@pytest.mark.parametrize("name", ["scale", "layer.scale"])
@pytest.mark.parametrize("nested", [False, True])
def test_an_unreadable_weight_is_not_passed_over(name, nested):
    weights = {"layer.w": np.ones(8), name: Deferred.failing(damaged("f", "it is gone"))}
    with pytest.raises(reshard.DamageError, match="it is gone"):
        reshard.open({"net": weights} if nested else weights).model  # noqa: B018


@pytest.mark.parametrize("name", ["mean", "norm.mean"])
def test_a_weight_that_differs_by_rank_is_not_passed_over(tmp_path, name):
    (tmp_path / "ranks").mkdir()
    for rank in range(2):
        weights = {"a.weight": torch.ones(9, 9), name: torch.full((2,), float(rank))}
        torch.save({"model": weights}, tmp_path / f"ranks/rank{rank}.pt")
    with pytest.raises(reshard.ReshardError, match=name):
        reshard.open(tmp_path / "ranks").model  # noqa: B018
    with pytest.raises(reshard.ReshardError, match=name):
        reshard.convert(tmp_path / "ranks", tmp_path / "out.pt")
    reshard.convert(tmp_path / "ranks", tmp_path / "out.pt", drop=name)
    assert list(torch.load(tmp_path / "out.pt")["model"]) == ["a.weight"]


def test_a_weight_that_is_a_record_is_not_passed_over(saved, tmp_path):
    path = saved({"a.weight": torch.ones(4), "b.weight": torch.eye(3).to_sparse()})
    with pytest.raises(reshard.UnsupportedError, match=r"b\.weight.*not a plain tensor"):
        reshard.open(path).model  # noqa: B018
    with pytest.raises(reshard.UnsupportedError, match=r"b\.weight"):
        reshard.convert(path, tmp_path / "out.safetensors")


@pytest.mark.parametrize("group", [{"params": [0], "param_names": [7]}, {"params": [[0]]}])
def test_a_group_with_impossible_members_is_refused(saved, group):
    source = saved({"optimizer": {"state": {}, "param_groups": [group]}})
    with pytest.raises(reshard.ReshardError, match="not a valid optimizer state dict"):
        _ = reshard.open(source).optimizer
