import corpus
import pytest
import tinylm
import torch
from frameworks import assert_truth, assert_weights, blank, index_of, save_megatron

import reshard

CASE = corpus.Case("megatron-torchdist-tp2")
FC1 = "decoder.layers.mlp.linear_fc1.weight"
NORM = "decoder.final_layernorm.weight"


def _by_layer(stacked):
    layers = {FC1.replace("layers.", f"layers.{n}."): one for n, one in enumerate(stacked[FC1])}
    return layers | {NORM: stacked[NORM]}


@pytest.fixture
def stacked():
    return {FC1: torch.randn(3, 4, 2), NORM: torch.randn(2)}


def test_stacked_layers_ask_for_the_model():
    with pytest.raises(reshard.MismatchError, match=r"(?s)blocks\.up\.weight.*model=.*--model"):
        _ = reshard.open(CASE.path).model


def test_layers_that_the_model_lacks_are_still_listed():
    checkpoint = reshard.open(CASE.path, model=tinylm.build(vocab=38, layers=1))
    assert checkpoint.model.keys() == CASE.weights().keys()


def test_groups_without_members_need_hyperparameters_keep():
    model = tinylm.build(vocab=38)
    with pytest.raises(reshard.MismatchError, match='hyperparameters="keep"'):
        reshard.load(CASE.path, {"model": model, "optimizer": tinylm.adamw(model)})


def test_megatrons_own_names_and_masters_need_no_model(tmp_path, stacked):
    items = {key: value.bfloat16() for key, value in stacked.items()}
    items |= {f"optimizer.state.fp32_param.{key}": value for key, value in stacked.items()}
    items |= {f"optimizer.state.exp_avg.{key}": -value for key, value in stacked.items()}
    settings = {"optimizer": {"param_groups": [{"lr": 0.1, "step": 7}]}}
    save_megatron(tmp_path / "iter_0000007", items, {"optimizer": settings, "iteration": 7})
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("7\n")
    checkpoint, whole = reshard.open(tmp_path), _by_layer(stacked)
    moments = {f"optim/{name}/exp_avg": -value for name, value in whole.items()}
    assert_truth(checkpoint, {f"model/{name}": value for name, value in whole.items()} | moments)
    (group,) = checkpoint.optimizer["param_groups"]
    assert (set(group["params"]), group["lr"]) == (set(whole), 0.1)
    assert checkpoint.optimizer["state"][NORM]["step"] == checkpoint["iteration"] == 7


def test_a_fused_adams_groups_count_the_steps(tmp_path, stacked):
    items = dict(stacked)
    for kind in "exp_avg", "exp_avg_sq":
        items |= {f"optimizer.state.{kind}.{key}": value.abs() for key, value in stacked.items()}
    group = {"lr": 0.1, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0}
    groups = [group | {"wd_mult": 1.0, "bias_correction": True, "step": 7}]
    groups += [group | {"wd_mult": 0.0, "bias_correction": True}]
    save_megatron(tmp_path, items, {"optimizer": {"optimizer": {"param_groups": groups}}})
    optimizer = torch.optim.AdamW((model := blank(_by_layer(stacked))).parameters())
    reshard.load(tmp_path, {"model": model, "optimizer": optimizer})
    sum(one.sum() for one in model.parameters()).backward()
    optimizer.step()
    assert [own["step"].item() for own in optimizer.state.values()] == [8] * 4
    assert optimizer.param_groups[0]["betas"] == (0.9, 0.95)


@pytest.mark.parametrize(
    "key",
    [
        "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_(bf16, fp32).bucket_idx_0.exp_avg",
        "chained_1.optimizer.distributed.dp_group_idx_0.gbuf_idx_0.bucket_idx_0.param",
        f"optimizer.state.exp_avg.{NORM}",
    ],
)
def test_flat_buckets_are_refused_and_the_weights_are_not(tmp_path, stacked, key):
    checkpoint = reshard.open(save_megatron(tmp_path, stacked | {key: torch.zeros(26)}, {}))
    assert_weights(checkpoint, _by_layer(stacked))
    with pytest.raises(reshard.UnsupportedError, match="distributed optimizer is in flat buckets"):
        _ = checkpoint.optimizer


def test_other_backends_are_refused_by_name(tmp_path):
    (tmp_path / "metadata.json").write_text('{"sharded_backend": "zarr"}')
    with pytest.raises(reshard.UnsupportedError, match="zarr backend"):
        reshard.open(tmp_path)
    (tmp_path / "mp_rank_00_001").mkdir()
    with pytest.raises(reshard.UnsupportedError, match="legacy format"):
        reshard.open(tmp_path)


def test_a_missing_common_file_is_a_problem(tmp_path):
    path = CASE.copy(tmp_path)
    (path / "common.pt").unlink()
    assert "common.pt is missing" in str(index_of(path).problems[0])
