"""Megatron's distributed optimizer, on real saves. fixtures/make_megatron.py has their settings."""

import argparse
import io
import pickle
import shutil

import pytest
import torch
from frameworks import assert_truth, assert_weights, blank, edit, megatron_run, save_megatron
from torch.distributed import checkpoint as dcp

import reshard
from reshard.cli import main

pytestmark = pytest.mark.filterwarnings(
    "error:.*master weights disagree", "ignore:torch.distributed is"
)

# These have some of the trainer's args, and so their groups' members.
WITH_ARGS = [
    "qwen2-tp2-fused",
    "qwen3-virtual-tied",
    "virtual",
    "tp2-pp2-tied",
    "gpt2-tp2-slow",
    "gpt2-uneven-fused",
    "llama-dp2-slow",
    "moe-ep2",
    "grouped-ep2",
    "deepseek",
]
RUNS = [*WITH_ARGS, "dp-reshardable-tp2-dp2", "model-space-tp2-dp2", "fully-reshardable-pp2-dp2"]
NORMS = "input_layernorm", "pre_mlp_layernorm"
MOMENTS = "exp_avg", "exp_avg_sq"


def _under(truth, head):
    return {key.removeprefix(head): value for key, value in truth.items() if key.startswith(head)}


def _assert_read(checkpoint, truth):
    assert_truth(checkpoint, {key: one for key, one in truth.items() if not key.endswith("/step")})
    assert {own["step"] for own in checkpoint.optimizer["state"].values()} == {3}


def _state(truth):
    model = blank(_under(truth, "model/"))
    for name, one in model.named_parameters():
        one.requires_grad_(f"optim/{name}/exp_avg" in truth)
    trained = [one for one in model.parameters() if one.requires_grad]
    return {"model": model, "optimizer": torch.optim.AdamW(trained)}


def _assert_loaded(state, truth):
    for name, one in state["model"].named_parameters():
        assert torch.equal(one, truth[f"model/{name}"]), name
        if not one.requires_grad:
            continue
        own = state["optimizer"].state[one]
        assert torch.equal(own["step"], torch.tensor(3.0))
        assert all(torch.equal(own[kind], truth[f"optim/{name}/{kind}"]) for kind in MOMENTS), name


@pytest.mark.parametrize("name", RUNS)
def test_masters_and_moments_come_by_name_in_every_verb(name, tmp_path):
    path, truth = megatron_run(name)
    _assert_read(reshard.open(path), truth)
    assert reshard.verify(path, finite=True).problems == []
    reshard.convert(path, tmp_path / "out", to="dcp")
    _assert_read(reshard.open(tmp_path / "out"), truth)
    reshard.load(path, state := _state(truth), hyperparameters="keep")
    _assert_loaded(state, truth)


def test_the_command_needs_no_model(tmp_path):
    path, truth = megatron_run("dp-reshardable-tp2-dp2")
    assert main.run(["convert", str(path), str(tmp_path / "out.pt")]) == 0
    _assert_read(reshard.open(tmp_path / "out.pt"), truth)


def test_halves_that_are_stored_apart():
    path, truth = megatron_run("singletons-tp2")
    for key in [key for key in truth if "fc1.weight" in key and not key.startswith("decay")]:
        halves = zip("wv", truth.pop(key).chunk(2))
        truth |= {key.replace("fc1.weight", f"fc1.weight_{end}"): half for end, half in halves}
    _assert_read(reshard.open(path), truth)


@pytest.mark.parametrize("name", WITH_ARGS)
def test_the_trainers_args_give_the_groups(name):
    path, truth = megatron_run(name)
    groups = reshard.open(path).optimizer["param_groups"]
    found = {name: group["weight_decay"] for group in groups for name in group["params"]}
    assert found == _under(truth, "decay/") and set(found.values()) == {0, 0.1}


@pytest.mark.parametrize(
    "change",
    [
        lambda args: args.pop("decoupled_lr"),
        lambda args: args.update(apply_wd_to_qk_layernorm=True),
        lambda args: args.update(embedding_init_method_std=0.02),
        lambda args: args.update(wide_residual_learned_retention=True),
        lambda args: args.update(no_wd_on_embeddings=True),
        lambda args: args.update(weight_decay_exempt=["router"]),
    ],
)
def test_other_args_leave_the_groups_open(change, tmp_path):
    path, truth = megatron_run("qwen3-virtual-tied")
    edit(shutil.copytree(path, tmp_path / "run") / "common.pt", lambda s: change(vars(s["args"])))
    with pytest.raises(reshard.MismatchError, match=r'(?s)which group.*hyperparameters="keep"'):
        reshard.load(tmp_path / "run", _state(truth))


@pytest.mark.parametrize("embedding_decay", [0.0, 0.5])
def test_a_target_that_exempts_other_parameters_is_not_overruled(embedding_decay):
    path, truth = megatron_run("qwen3-virtual-tied")
    named = dict((model := _state(truth)["model"]).named_parameters())
    groups = [
        {"params": [one], "weight_decay": embedding_decay if "embed" in name else one.ndim - 1}
        for name, one in named.items()
    ]
    state = {"model": model, "optimizer": torch.optim.AdamW(groups)}
    if embedding_decay:
        reshard.load(path, state)
        found = (group["weight_decay"] for group in state["optimizer"].param_groups)
        assert dict(zip(named, found)) == _under(truth, "decay/")
        return
    with pytest.raises(reshard.MismatchError, match=r'(?s)no weight decay.*="keep"'):
        reshard.load(path, state)
    reshard.load(path, state, hyperparameters="keep")
    _assert_loaded(state, truth)


def test_a_group_that_the_rule_leaves_empty_refutes_it(tmp_path):
    weights = {f"decoder.{name}.weight": torch.ones(4, 6) for name in ("router", "linear")}
    moments = {f"optimizer.state.exp_avg.{name}": one for name, one in weights.items()}
    groups = [{"wd_mult": mult, "weight_decay": mult / 10} for mult in (1.0, 0.0)]
    common = {"optimizer": {"optimizer": {"param_groups": groups}}}
    common["args"] = argparse.Namespace(weight_decay=0.1, decoupled_lr=None)
    opened = reshard.open(save_megatron(tmp_path, weights | moments, common))
    assert ["params" in group for group in opened.optimizer["param_groups"]] == [False] * 2


def test_experts_decay_whether_they_are_stacked_or_not(tmp_path):
    shapes = {"0.linear_fc2.weight": (4, 6), "0.linear_fc2.bias": (4,)}
    shapes |= {"linear_fc2.weight": (2, 4, 6), "linear_fc2.bias": (2, 4)}
    weights = {f"mlp.experts.experts.{name}": torch.ones(shape) for name, shape in shapes.items()}
    moments = {f"optimizer.state.exp_avg.{name}": one for name, one in weights.items()}
    groups = [{"wd_mult": mult, "weight_decay": mult / 10} for mult in (1.0, 0.0)]
    common = {"optimizer": {"optimizer": {"param_groups": groups}}}
    common["args"] = argparse.Namespace(weight_decay=0.1, decoupled_lr=None)
    opened = reshard.open(save_megatron(tmp_path, weights | moments, common))
    found = [{n.rpartition(".")[2] for n in g["params"]} for g in opened.optimizer["param_groups"]]
    assert found == [{"weight"}, {"bias"}]


def test_groups_that_step_alike_need_no_members():
    path, truth = megatron_run("dp-reshardable-tp2-dp2")
    reshard.load(path, state := _state(truth))
    (group,) = state["optimizer"].param_groups
    assert (group["lr"], group["weight_decay"]) == (0.01, 0.1)


def test_frozen_parameters_need_the_model():
    path, truth = megatron_run("frozen")
    weights = _under(truth, "model/")
    assert_weights(opened := reshard.open(path), {n: v.bfloat16() for n, v in weights.items()})
    with pytest.raises(reshard.UnsupportedError, match=r"(?s)no known order.*froze.*model="):
        _ = opened.optimizer
    _assert_read(opened := reshard.open(path, model=_state(truth)["model"]), truth)
    reshard.load(opened, other := blank(weights))
    assert all(torch.equal(one, weights[name].float()) for name, one in other.named_parameters())


def _in_order(truth, norms, layers=2):
    """A plain Llama by its own names, with its two norms in this order."""
    inside = norms[0], "self_attention.linear_proj", "self_attention.linear_qkv", norms[1]
    inside += "mlp.linear_fc1", "mlp.linear_fc2"
    names = [f"decoder.layers.{layer}.{name}" for layer in range(layers) for name in inside]
    names = ["embedding.word_embeddings", *names, "decoder.final_layernorm", "output_layer"]
    norm = truth["model/decoder.final_layernorm.weight"]
    return blank({f"{name}.weight": truth.get(f"model/{name}.weight", norm) for name in names})


def test_orders_that_the_masters_cannot_tell_apart_are_refused():
    path, truth = megatron_run("llama-dp2-slow")
    assert (truth["model/decoder.final_layernorm.weight"].bfloat16() == 1).all()
    _assert_read(reshard.open(path, model=_in_order(truth, NORMS)), truth)
    opened = reshard.open(path, model=_in_order(truth, NORMS[::-1]))
    assert_weights(opened, {n: v.bfloat16() for n, v in _under(truth, "model/").items()})
    with pytest.raises(reshard.UnsupportedError, match="model's in 2 of them"):
        _ = opened.optimizer


def test_an_order_that_fits_and_disagrees_is_passed_over():
    path, truth = megatron_run("virtual")
    _assert_read(reshard.open(path, model=_in_order(truth, NORMS[::-1], layers=4)), truth)


def _rewritten(path, folder, key, change):
    """A copy in which one stored tensor has other values, in the same chunks."""
    shutil.copytree(path, folder)
    metadata = dcp.FileSystemReader(folder).read_metadata()
    for index, at in metadata.storage_data.items():
        if key in index.fqn:
            with open(folder / at.relative_path, "r+b") as file:
                file.seek(at.offset)
                old = file.read(at.length)
                torch.save(change(torch.load(io.BytesIO(old))), new := io.BytesIO())
                assert new.tell() == at.length
                file.seek(at.offset)
                file.write(new.getvalue())
    return folder


def test_an_order_that_fits_is_not_enough(tmp_path):
    path, truth = megatron_run("virtual")
    changed = _rewritten(path, tmp_path / "run", "bucket_idx_0.param", torch.neg)
    with pytest.warns(UserWarning, match="master weights disagree.*model="):
        weights = {n: v.bfloat16() for n, v in _under(truth, "model/").items()}
        assert_weights(opened := reshard.open(changed), weights)
    with pytest.raises(reshard.DamageError, match="master weights disagree"):
        _ = opened.optimizer


def _without(path, folder, is_lost):
    """A copy in which these items lay in a file of their own, which is gone."""
    shutil.copytree(path, folder)
    metadata = dcp.FileSystemReader(folder).read_metadata()
    for index, at in metadata.storage_data.items():
        if is_lost(index.fqn):
            at.relative_path = "__0_9.distcp"
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return folder


@pytest.mark.parametrize("lost", ["optimizer.", "bucket_idx_1.param", "linear_proj.weight"])
def test_masters_that_cannot_be_compared_give_way(lost, tmp_path):
    path, truth = megatron_run("qwen2-tp2-fused")
    opened = reshard.open(_without(path, tmp_path / "run", lambda key: lost in key))
    with pytest.warns(UserWarning, match="cannot be compared.*__0_9.distcp"):
        weights = opened.model
    for name, master in _under(truth, "model/").items():
        assert lost in name or torch.equal(weights[name].torch(), master.bfloat16())
    with pytest.raises(reshard.DamageError, match="cannot be compared"):
        _ = opened.optimizer


def test_lost_moments_leave_the_masters(tmp_path):
    path, truth = megatron_run("qwen2-tp2-fused")
    run = _without(path, tmp_path / "run", lambda key: "exp_avg" in key)
    reshard.convert(run, tmp_path / "out.pt", only="model")
    assert_weights(reshard.open(tmp_path / "out.pt"), _under(truth, "model/"))
    with pytest.raises(reshard.DamageError, match="missing"):
        reshard.load(run, _state(truth), hyperparameters="keep")


def test_a_damaged_common_state_leaves_the_weights(tmp_path):
    path, truth = megatron_run("qwen2-tp2-fused")
    file = shutil.copytree(path, tmp_path / "run") / "common.pt"
    file.write_bytes(file.read_bytes()[:500])
    assert_weights(opened := reshard.open(file.parent), _under(truth, "model/"))
    with pytest.raises(reshard.DamageError, match=r"common\.pt"):
        _ = opened.optimizer
