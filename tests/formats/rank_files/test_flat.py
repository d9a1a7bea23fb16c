"""FSDP1's flat parameters and flat optimizer state, from real jobs."""

import functools

import pytest
import tinylm
import torch
import torch.distributed.checkpoint as dcp
from rank_files import (
    assert_loads_as,
    assert_opens_as,
    assert_weights,
    fsdp1_weights,
    produce,
    save_rank,
    target,
    trained,
)
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy, size_based_auto_wrap_policy

import reshard

POLICIES = {
    "blocks": ModuleWrapPolicy({tinylm.Block}),
    "nested": ModuleWrapPolicy({tinylm.Block, tinylm.Attention, nn.Embedding}),
    "leaves": ModuleWrapPolicy({nn.Linear, nn.LayerNorm}),
    "by size": functools.partial(size_based_auto_wrap_policy, min_num_params=390),
    "root": None,
}


def _refused(checkpoint, match):
    with pytest.raises(reshard.ReshardError, match=match):
        checkpoint.optimizer  # noqa: B018


def _wrapped(model, policy="blocks", orig=False, **options):
    options |= {"device_id": torch.device("cpu"), "use_orig_params": orig}
    return FSDP(model, auto_wrap_policy=POLICIES[policy], **options)


def _job(folder, kind="SHARDED", policy="blocks", orig=False, frozen=None, bare=False, **options):
    """Model and optimizer in sets of their own. `bare` loses the state dict's list of modules."""
    model = tinylm.build()
    if frozen:
        model.get_submodule(frozen).requires_grad_(False)
    model = _wrapped(model, policy, orig, **options)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    truth = trained(model, optimizer)
    weights = fsdp1_weights(model, kind)
    save_rank(dict(weights) if bare else weights, folder, "net.{rank}.pt")
    save_rank(optimizer.state_dict(), folder, "adam.{rank}.pt")
    return truth


@pytest.mark.parametrize(
    ("layout", "size", "kind", "sizes"),
    [
        ("fsdp1_flat", 4, "LOCAL", {"tied": True}),
        ("fsdp1_flat", 3, "SHARDED", {"vocab": 41, "layers": 3}),
        ("fsdp1_flat", 1, "FULL", {}),
        ("fsdp1_flat", 3, "FULL", {}),
        ("fsdp1_flat_mesh", 3, "SHARDED", {"tied": True}),
        ("fsdp1", 3, "LOCAL", {}),
        ("fsdp1", 4, "LOCAL", {"tied": True, "hidden": 23}),
        ("fsdp1", 6, "SHARDED", {}),
        ("fsdp1_mesh", 3, "SHARDED", {"tied": True}),
        ("fsdp1_hybrid", 4, "SHARDED", {}),
        ("fsdp1_hybrid", 4, "FULL", {}),
        ("fsdp1_hybrid_mesh", 6, "SHARDED", {}),
    ],
)
def test_layout(layout, size, kind, sizes, ranks, tmp_path):
    truth = ranks(size).run(produce, tmp_path, layout, kind, sizes=sizes)[0]
    groups = 1 if "flat" in layout else 2
    _refused(reshard.open(tmp_path), "model=")
    assert_opens_as(reshard.open(tmp_path, model=target(groups, **sizes)), truth)
    assert_loads_as(tmp_path, *target(groups, **sizes), truth)


@pytest.mark.parametrize("kind", ["LOCAL", "SHARDED"])
@pytest.mark.parametrize("policy", ["nested", "leaves", "by size", "root"])
def test_files_name_their_units(policy, kind, ranks, tmp_path):
    truth = ranks(3).run(_job, tmp_path, kind, policy)[0]
    assert_opens_as(reshard.open(tmp_path, model=tinylm.build(1)), truth)


@pytest.mark.parametrize("policy", ["blocks", "nested", "leaves", "root"])
def test_units_are_inferred_from_classes(policy, ranks, tmp_path):
    truth = ranks(3).run(_job, tmp_path, policy=policy, bare=True)[0]
    assert_opens_as(reshard.open(tmp_path, model=tinylm.build(1)), truth)


def test_units_that_follow_no_class_must_be_given(ranks, tmp_path):
    truth = ranks(3).run(_job, tmp_path, policy="by size", bare=True)[0]
    checkpoint = reshard.open(tmp_path, model=tinylm.build(1))
    assert_weights(checkpoint, truth)
    _refused(checkpoint, "units=")
    units = ["embed", "head", "blocks.*.attn", "blocks.*.up", "blocks.*.down"]
    assert_opens_as(reshard.open(tmp_path, model=tinylm.build(1), units=units), truth)
    _refused(reshard.open(tmp_path, model=tinylm.build(1), units=["Block"]), "sizes")
    _refused(reshard.open(tmp_path, model=tinylm.build(1), units=["Blok"]), "matches no module")


def _head_wrapped_by_hand(folder):
    model = tinylm.build()
    model.head = _wrapped(model.head, "root")
    model = _wrapped(model, "root")
    optimizer = tinylm.adamw(model, 1)
    truth = trained(model, optimizer)
    save_rank([dict(fsdp1_weights(model, "SHARDED")), optimizer.state_dict()], folder)
    return truth


def test_units_of_one_size_are_not_guessed(ranks, tmp_path):
    truth = ranks(3).run(_head_wrapped_by_hand, tmp_path)[0]
    _refused(reshard.open(tmp_path, model=tinylm.build(1)), r"(?s)as well as.*units=")
    assert_opens_as(reshard.open(tmp_path, model=tinylm.build(1), units=["head"]), truth)


@pytest.mark.parametrize(
    ("orig", "frozen", "kind"),
    [(False, "blocks.0", "LOCAL"), (False, "blocks.1", "SHARDED"), (True, "embed", "LOCAL")],
)
def test_frozen_parameters(orig, frozen, kind, ranks, tmp_path):
    truth = ranks(3).run(_job, tmp_path, kind, orig=orig, frozen=frozen, bare=True)[0]
    model = tinylm.build(1)
    model.get_submodule(frozen).requires_grad_(False)
    assert_opens_as(reshard.open(tmp_path, model=model), truth)


def test_alignment_follows_the_dtype_of_the_forward_pass(ranks, tmp_path):
    precision = MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)
    truth = ranks(6).run(_job, tmp_path, "LOCAL", orig=True, mixed_precision=precision)[0]
    checkpoint = reshard.open(tmp_path, model=tinylm.build(1))
    for name, _ in tinylm.build().named_parameters():
        assert checkpoint.model[name].numpy().tobytes() == truth[f"model/{name}"].tobytes()


@pytest.fixture(scope="module")
def local(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    return folder, ranks(3).run(_job, folder, "LOCAL")[0]


@pytest.mark.parametrize(
    "sizes", [{"vocab": 38}, {"layers": 1}, {"layers": 3}, {"hidden": 25}, {"tied": True}]
)
def test_another_model_is_refused(sizes, local):
    with pytest.raises(reshard.MismatchError, match="model="):
        reshard.open(local[0], model=tinylm.build(**sizes))


def test_units_that_contradict_the_files_are_refused(local):
    with pytest.raises(reshard.MismatchError, match="Leave units= out"):
        reshard.open(local[0], model=tinylm.build(), units=["Attention"])


def test_a_model_with_its_modules_in_another_order(local):
    model = tinylm.build(1)
    model._modules["embed"] = model._modules.pop("embed")
    assert_opens_as(reshard.open(local[0], model=model), local[1])


def test_optimizer_files_alone(local):
    state = reshard.open(local[0] / "adam.*", model=tinylm.build(1)).optimizer["state"]
    expected = local[1]["optim/head.weight/exp_avg"]
    assert state["head.weight"]["exp_avg"].numpy().tobytes() == expected.tobytes()
    _refused(reshard.open(local[0] / "adam.[01].pt", model=tinylm.build(1)), "missing")


def test_shuffled_names_leave_the_slices_without_an_order(ranks, tmp_path):
    truth = ranks(3).run(_job, tmp_path)[0]
    for old, new in [(0, 9), (1, 0), (9, 1)]:
        (tmp_path / f"net.{old}.pt").rename(tmp_path / f"net.{new}.pt")
    checkpoint = reshard.open(tmp_path, model=tinylm.build(1))
    assert_weights(checkpoint, truth)
    _refused(checkpoint, "names")


def test_eleven_ranks_are_in_numeric_order(ranks, tmp_path):
    world = ranks(11)
    try:
        truth = world.run(_job, tmp_path)[0]
    finally:
        world.stop()
    assert_opens_as(reshard.open(tmp_path, model=tinylm.build(1)), truth)


def test_two_groups_need_the_optimizer(ranks, tmp_path):
    ranks(3).run(produce, tmp_path, "fsdp1", "SHARDED")
    _refused(reshard.open(tmp_path, model=tinylm.build(1)), "its optimizer")


def test_slices_of_tensor_parallel_shards_are_refused(ranks, tmp_path):
    # Before 2.11, torch confuses split embeddings that differ only in their number of rows.
    sizes = {"vocab": 40, "dim": 32}
    truth = ranks(4).run(produce, tmp_path, "fsdp1_flat_tp", "SHARDED", sizes=sizes)[0]
    checkpoint = reshard.open(tmp_path, model=target(1, **sizes))
    assert_weights(checkpoint, truth)
    _refused(checkpoint, "tensor-parallel")


class _Task(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, tokens):
        return self.net(tokens)


def _inside_another_module(folder, outer):
    model = _wrapped(_Task(tinylm.build())) if outer else _Task(_wrapped(tinylm.build()))
    optimizer = tinylm.adamw(model, 1)
    truth = trained(model if outer else model.net, optimizer)
    save_rank({"model": fsdp1_weights(model, "LOCAL"), "opt": optimizer.state_dict()}, folder)
    return {key.replace("/net.", "/"): value for key, value in truth.items()}


@pytest.mark.parametrize("outer", [True, False])
def test_model_saved_as_an_attribute_of_another(outer, ranks, tmp_path):
    truth = ranks(3).run(_inside_another_module, tmp_path, outer)[0]
    assert_loads_as(tmp_path, *target(1), truth)


def _to_dcp(folder, orig):
    model = _wrapped(tinylm.build(), orig=orig)
    optimizer = tinylm.adamw(model, 1)
    truth = trained(model, optimizer)
    dcp.save({"model": fsdp1_weights(model, "LOCAL")}, checkpoint_id=folder)
    return truth


@pytest.mark.parametrize("orig", [False, True])
def test_flat_parameters_inside_dcp(orig, ranks, tmp_path):
    truth = ranks(3).run(_to_dcp, tmp_path, orig)[0]
    with pytest.raises(reshard.MismatchError, match="model="):
        reshard.open(tmp_path).model  # noqa: B018
    assert_weights(reshard.open(tmp_path, model=tinylm.build(1)), truth)
