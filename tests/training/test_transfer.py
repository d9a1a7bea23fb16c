"""`transfer`: exact between layouts and sets of ranks, frugal, and never by a stale plan."""

import gc
import re
import weakref
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import architectures
import layouts
import live
import pytest
import subclasses
import tinylm
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import reshard
from reshard.training.loading.planning import Planner


@cache
def _mesh(*members):
    return DeviceMesh("cpu", members)


def _on(members, wrap, model):
    """The model in a layout over some ranks, and None on the others."""
    mesh = _mesh(*members)
    return wrap(model, mesh) if dist.get_rank() in members else None


def _plain(model, mesh):
    return model


def _whole(model):
    found = model.state_dict().items()
    return {name: one.full_tensor() if isinstance(one, DTensor) else one for name, one in found}


def _cast(model, dtype):
    return {name: one.to(dtype) for name, one in model.state_dict().items()}


@torch.no_grad()
def _nudge(*models):
    for model in (one for one in models if one is not None):
        for parameter in model.parameters():
            (parameter.to_local() if isinstance(parameter, DTensor) else parameter).add_(0.25)


@contextmanager
def _planned(times):
    with mock.patch.object(Planner, "run", autospec=True, side_effect=Planner.run) as run:
        yield
    assert run.call_count == times


def _between_layouts(pairs):
    for old, new in pairs:
        source, target = live.build(old), live.build(new, seed=1)
        for turn in range(2):
            _nudge(source["model"])
            with _planned(1 - turn):
                reshard.transfer(source["model"], target["model"])
        live.assert_same(live.values(target), live.values(source))


def test_every_layout_gives_and_takes_on_the_same_ranks(ranks):
    names = [name for name, one in layouts.LAYOUTS.items() if 2 in one.world_sizes]
    ranks(2).run(_between_layouts, list(zip(names, names[7:] + names[:7])))


def _between_ranks(senders, old, receivers, new, tied):
    """37 rows do not divide, and one rank has none of `logit_scale`."""
    wraps = {"plain": _plain, "fsdp2": layouts._fsdp2, "tp": layouts._tp}
    for before, after in (torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32):
        truth = tinylm.build(tied=tied).to(before)
        source = _on(senders, wraps[old], tinylm.build(tied=tied).to(before))
        target = _on(receivers, wraps[new], tinylm.build(1, tied=tied).to(after))
        for turn in range(2):
            with live.no_warnings(), _planned(1 - turn):
                report = reshard.transfer(source, target)
            assert "embed.weight" in report.cast
            if target:
                live.assert_same(_whole(target), _cast(truth, after))
            _nudge(source, truth)


@pytest.mark.parametrize(
    ("senders", "old", "receivers", "new", "tied"),
    [
        ((0, 1), "fsdp2", (2,), "plain", False),
        ((2,), "plain", (0, 1), "tp", True),
        ((1, 2), "fsdp2", (0, 1), "tp", True),
        ((1, 2), "tp", (0, 1, 2), "fsdp2", False),
    ],
)
def test_disjoint_and_overlapping_ranks_with_a_cast(ranks, senders, old, receivers, new, tied):
    ranks(3).run(_between_ranks, senders, old, receivers, new, tied)


def _sharded(model, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def _translated(folder):
    """The first rank has no part in the source, whose experts are fused in memory."""
    source = _on((1, 2), _sharded, architectures.build())
    on_disk = architectures.in_folder(folder)
    engine = {name: torch.zeros_like(one, dtype=torch.bfloat16) for name, one in on_disk.items()}
    back = _on((1, 2), _sharded, architectures.build(seed=1))
    is_first, expected = dist.get_rank() == 0, architectures.build().state_dict()
    for turn in range(2):
        with _planned(1 - turn):
            report = reshard.transfer(source, engine if is_first else None, spelling="hf")
        assert "rearranged" in report.translation
        if is_first:
            live.assert_same(engine, {name: one.bfloat16() for name, one in on_disk.items()})
            torch._foreach_zero_(list(engine.values()))
    reshard.transfer(on_disk if is_first else None, back, config_from=folder)
    if back:
        live.assert_same(_whole(back), expected)


def test_a_translation_between_disjoint_ranks(ranks, tmp_path):
    architectures.build().save_pretrained(tmp_path)
    ranks(3).run(_translated, tmp_path)


def _passed_over():
    """The first rank holds none of what has to be compared, and the two stages a copy each."""
    rank, model = dist.get_rank(), architectures.build("LlamaForCausalLM", tie_word_embeddings=True)
    expected = dict(reshard.stream(model, spelling="megatron", collective=False))
    if rank == 1:
        model.lm_head = None
    elif rank == 2:
        model.model.embed_tokens = None
    source, target = model if rank else None, {name: one * 0 for name, one in expected.items()}
    calls = (
        lambda: reshard.transfer(source, None if rank else target, spelling="megatron"),
        lambda: live.assert_same(dict(reshard.stream(source, spelling="megatron")), expected),
    )
    for call in calls:
        call()
    if rank == 0:
        live.assert_same(target, expected)
    _nudge(model.lm_head if rank == 2 else None)
    for call in calls:
        with pytest.raises(reshard.MismatchError, match=r"ties lm_head\.weight") as caught:
            call()
        assert not caught.value.target_modified


def _routing_bias():
    model, rank = architectures.build(), dist.get_rank()
    titan = dict(reshard.stream(model, spelling="torchtitan-0.2", collective=False))
    titan["layers.1.moe.expert_bias"] = bias = torch.zeros(model.config.num_experts)
    target = architectures.build(seed=1)
    states = (titan, None) if rank else (None, target)
    reshard.transfer(*states, source_spelling="torchtitan-0.2")
    if rank == 0:
        live.assert_same(target.state_dict(), model.state_dict())
    bias[-1] = 1
    with pytest.raises(reshard.MismatchError, match="expert_bias is not zero"):
        reshard.transfer(*states, source_spelling="torchtitan-0.2")


@pytest.mark.parametrize("case", [_passed_over, _routing_bias])
def test_what_a_translation_passes_over_is_checked_on_another_rank_each_time(ranks, case):
    ranks(3).run(case)


def _written():
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def _wire(senders, receivers, before, after):
    sizes = {"vocab": 1000, "dim": 256, "hidden": 1024}
    source = _on(senders, layouts._fsdp2, tinylm.build(**sizes).to(before))
    target = _on(receivers, layouts._tp, tinylm.build(1, **sizes).to(after))
    # Each element is its own position, so that what a rank holds on both sides can be counted.
    marked = [tinylm.build(**sizes), tinylm.build(**sizes)]
    for model in marked:
        for one in model.state_dict().values():
            one.copy_(torch.arange(one.numel()).view(one.shape))
    held, wanted = _on(senders, layouts._fsdp2, marked[0]), _on(receivers, layouts._tp, marked[1])
    held, wanted = (
        {n: getattr(one, "_local_tensor", one) for n, one in m.state_dict().items()} if m else {}
        for m in (held, wanted)
    )
    lacking = sum(
        int((~torch.isin(one, held.get(name, torch.empty(0)))).sum())
        for name, one in wanted.items()
    )
    start = _written()
    reshard.transfer(source, target)
    return _written() - start, lacking * min(before.itemsize, after.itemsize)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="it counts the bytes written")
@pytest.mark.parametrize(
    ("senders", "receivers", "before", "after"),
    [
        ((0, 1), (0, 1), torch.float32, torch.float32),
        ((2,), (0, 1), torch.float32, torch.bfloat16),
        ((1, 2), (0, 1), torch.bfloat16, torch.float32),
    ],
)
def test_only_what_the_receivers_lack_travels(ranks, senders, receivers, before, after):
    written, lacking = map(sum, zip(*ranks(3).run(_wire, senders, receivers, before, after)))
    assert lacking <= written <= 1.05 * lacking


def _pair():
    sends = dist.get_rank() == 0
    model = tinylm.build(0 if sends else 1)
    return model, lambda **options: reshard.transfer(
        *[model, None][:: 1 if sends else -1], **options
    )


def _assert_alike(model):
    first, second = layouts._all_gather(model.state_dict())
    live.assert_same(second, first)


def _after_changes():
    def reallocate(model):
        model.norm.weight.data = torch.randn(16)

    def replace(model):
        model.head.weight = nn.Parameter(torch.randn(37, 16))

    def swap(model):
        model.blocks[0], model.blocks[1] = model.blocks[1], model.blocks[0]

    def transpose(model):
        model.blocks[0].attn.wq.weight.data = model.blocks[0].attn.wq.weight.data.T

    def new_buffer(model):
        model.positions = torch.randn(8, 16)

    model, transfer = _pair()
    transfer()
    for change in (reallocate, replace, swap, transpose, new_buffer):
        for rank in range(2):  # the other rank's plan still fits
            if dist.get_rank() == rank:
                change(model)
            else:
                _nudge(model)
            transfer()
            _assert_alike(model)
    if dist.get_rank():
        model.head.weight = model.embed.weight
    with pytest.raises(reshard.MismatchError, match="tied"):
        transfer()


def test_a_change_on_one_rank_is_never_met_with_the_old_plan(ranks):
    ranks(2).run(_after_changes)


def test_a_plan_keeps_no_model_alive_and_serves_no_other():
    for seed in range(4):
        source, target = tinylm.build(seed), tinylm.build(9)
        reshard.transfer(source, target)
        live.assert_same(target.state_dict(), tinylm.build(seed).state_dict())
        storages = [weakref.ref(one.head.weight.untyped_storage()) for one in (source, target)]
        del source, target
        gc.collect()
        assert [storage() for storage in storages] == [None, None]


def test_other_arguments_get_another_plan():
    source, target = tinylm.build(), tinylm.build(1)
    swapped, table = {"blocks.0": "blocks.1", "blocks.1": "blocks.0"}, {}

    def check(rename, block, plans):
        with _planned(plans):
            reshard.transfer(source, target, rename=rename)
        live.assert_same(target.blocks[0].state_dict(), source.blocks[block].state_dict())

    def by_table(name):
        return table.get(name[:8], name[:8]) + name[8:]

    check(None, 0, 1)
    check(swapped, 1, 1)
    check(None, 0, 0)
    check(by_table, 0, 1)
    check(lambda name: by_table(name), 0, 0)
    table.update(swapped)
    check(by_table, 1, 1)
    del target.logit_scale
    assert reshard.transfer(source, target, strict=False).unexpected == ["logit_scale"]
    with pytest.raises(reshard.MismatchError, match="logit_scale"):
        reshard.transfer(source, target)


def test_another_config_gets_another_plan():
    model = architectures.build("LlamaForCausalLM")
    engine = dict(reshard.stream(model, spelling="meta"))
    reshard.transfer(model, engine, spelling="meta")
    rows = engine["layers.0.attention.wq.weight"].clone()
    model.config.update({"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 4})
    reshard.transfer(model, engine, spelling="meta")
    weight = model.model.layers[0].self_attn.q_proj.weight
    assert torch.equal(rows, weight.view(4, 2, 4, 32).transpose(1, 2).reshape(32, 32))
    expected = weight.view(8, 2, 2, 32).transpose(1, 2).reshape(32, 32)
    assert torch.equal(engine["layers.0.attention.wq.weight"], expected)


def test_states_that_share_memory_and_more_than_weights():
    source, target = live.trained(), live.build(seed=1)
    target["model"].embed = source["model"].embed
    target["optimizer"] = tinylm.adamw(target["model"])
    for step in (2, 3):
        reshard.transfer(source | {"step": step}, state := target | {"step": None})
        live.assert_same(live.values(target), live.values(source))
        assert state["step"] == step
        live.train(source, [step])


def _replicas_that_drift():
    rank = dist.get_rank()
    source, target = (tinylm.build(), None) if rank < 2 else (None, tinylm.build(1))
    reshard.transfer(source, target)
    _nudge(source if rank == 1 else None)
    with pytest.raises(reshard.MismatchError, match="different") as caught:
        reshard.transfer(source, target)
    assert not caught.value.target_modified
    reshard.transfer(source, target, replicas="first")
    if target:
        live.assert_same(target.state_dict(), tinylm.build().state_dict())


def test_a_repeat_refuses_replicas_that_have_come_to_differ(ranks):
    ranks(3).run(_replicas_that_drift)


def _split_by_hand():
    rank, full = dist.get_rank(), torch.arange(24.0).view(4, 6)
    rows, columns = {"a.w": full[2 * rank : 2 * rank + 2].clone()}, {"a.w": torch.zeros(4, 3)}
    places = {"source_shards": {"a.w": ((4, 6), (2 * rank, 0))}}
    reshard.transfer(rows, columns, shards={"a.w": ((4, 6), (0, 3 * rank))}, **places)
    assert torch.equal(columns["a.w"], full[:, 3 * rank : 3 * rank + 3])


def test_tensors_that_are_split_by_hand_on_both_sides(ranks):
    ranks(2).run(_split_by_hand)


def _failing():
    model, transfer = _pair()
    if dist.get_rank():
        model.half()
    transfer()
    model.norm.bias.data[0] = 1e6 if dist.get_rank() == 0 else 0
    with pytest.raises(reshard.MismatchError, match="overflows") as caught:
        transfer()
    assert caught.value.target_modified
    model.norm.bias.data[0] = 3
    with pytest.raises(reshard.UnsupportedError, match="live state"):
        reshard.transfer("a/path" if dist.get_rank() else model, None)
    with pytest.raises(reshard.UnsupportedError, match="target is None"):
        reshard.transfer(model, None)
    with pytest.raises(reshard.UnsupportedError, match="source is None"):
        reshard.transfer(None, model)
    transfer()
    _assert_alike(model.half())


def test_a_failure_on_one_rank_is_raised_on_all_and_the_next_call_works(ranks):
    ranks(2).run(_failing)


def _whole_states_apart():
    """Pipeline stages give a model and its optimizer to a rank that is none of them."""
    truth, rank = live.build(), dist.get_rank()
    tinylm.train(*truth.values(), range(2))
    if rank == 0:
        target = live.build(seed=1)
        reshard.transfer(None, target)
        live.assert_same(target["model"].state_dict(), truth["model"].state_dict())
        moments = (one["optimizer"].state_dict()["state"] for one in (target, truth))
        torch.testing.assert_close(*moments, rtol=0, atol=0)
        reshard.transfer(None, other := tinylm.build(2), at="model")
        live.assert_same(other.state_dict(), truth["model"].state_dict())
        return
    model, optimizer = truth.values()
    for name, parameter in list(model.named_parameters()):
        if name.startswith("blocks.0") != (rank == 1):
            owner, _, key = name.rpartition(".")
            setattr(model.get_submodule(owner), key, None)
            del optimizer.state[parameter]
            for group in optimizer.param_groups:
                group["params"] = [one for one in group["params"] if one is not parameter]
    reshard.transfer(truth, None)
    reshard.transfer(truth, None, at="model")


def test_stages_give_a_model_and_an_optimizer_to_another_rank(ranks):
    ranks(3).run(_whole_states_apart)


def _only_the_adapter():
    import peft

    def adapted(seed):
        config = peft.LoraConfig(target_modules=["wq", "up"], init_lora_weights=False)
        return peft.get_peft_model(tinylm.build(seed), config)

    source = _on((0, 1), lambda model, mesh: fully_shard(model, mesh=mesh), adapted(0))
    target = _on((2,), _plain, adapted(1))
    for turn in range(2):
        named = source.named_parameters() if source else ()
        trained = {name: one for name, one in named if one.requires_grad}
        with _planned(1 - turn):
            reshard.transfer(trained or None, target, strict=False)
    if target:
        factors = {name: one for name, one in adapted(0).state_dict().items() if "lora_" in name}
        live.assert_same(target.state_dict(), adapted(1).state_dict() | factors)


def test_a_lora_travels_without_its_base(ranks):
    ranks(3).run(_only_the_adapter)


def test_a_subclass_is_planned_anew_since_its_attributes_may_change():
    source, target = (subclasses.holding(weight=subclasses.by_rows(seed)) for seed in (0, 1))
    for _ in range(2):
        with _planned(1):
            reshard.transfer(source, target)
        subclasses.assert_bits(subclasses.bits(target), subclasses.bits(source))
