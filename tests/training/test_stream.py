"""`stream`: the tensors of `save_pretrained` from any layout, in bounded memory, with no hang."""

import re
import threading
import time
from pathlib import Path
from unittest import mock

import layouts
import live
import pytest
import tinylm
import torch
import torch.distributed as dist
from architectures import assert_same, build, in_folder
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import reshard
from reshard.training import prefetching

MODELS = {
    "dense": {"name": "LlamaForCausalLM"},
    "tied": {"name": "LlamaForCausalLM", "tie_word_embeddings": True},
    "experts": {"name": "Qwen3MoeForCausalLM"},
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    for kind, settings in MODELS.items():
        build(**settings).save_pretrained(root / kind)
    return root


def _streamed(source, **options):
    with reshard.stream(source, **options) as pairs:
        listed, found = list(pairs.metadata), dict(pairs)
    assert listed == [(name, one.shape, one.dtype) for name, one in found.items()]
    return found


def _fsdp2(model):
    return fully_shard(model, mesh=layouts._line())


def _tensor_parallel(model):
    made = {}
    for module in model.modules():
        for key, one in module._parameters.items():
            if one is not None and one.ndim > 1 and one not in made:
                split = distribute_tensor(one.detach(), layouts._line(), [Shard(one.ndim - 1)])
                made[one] = nn.Parameter(split)
            module._parameters[key] = made.get(one, one)
    return model


def _stages(model):
    """With tied embeddings, each of the two has a copy."""
    model.model.layers[1 - dist.get_rank()] = None
    if dist.get_rank():
        model.model.embed_tokens = None
    else:
        model.model.norm = model.lm_head = None
    return model


def _as_published(root, layout):
    for kind, settings in MODELS.items():
        model, expected = globals()[layout](build(**settings)), in_folder(root / kind)
        assert_same(_streamed(model, spelling="hf"), expected)
    cast = _streamed(model, spelling="hf", dtype=torch.bfloat16)
    assert_same(cast, {name: one.bfloat16() for name, one in expected.items()})


@pytest.mark.parametrize("layout", ["_fsdp2", "_tensor_parallel", "_stages"])
def test_it_yields_what_save_pretrained_writes(ranks, published, layout):
    ranks(2).run(_as_published, published, layout)


@pytest.mark.parametrize("kind", MODELS)
def test_a_checkpoint_needs_no_process_group(published, tmp_path, kind):
    model, folder = build(**MODELS[kind]), published / kind
    optimizer = torch.optim.Adam(model.parameters())
    reshard.save(tmp_path / "run/step-3", {"model": model, "optimizer": optimizer})
    torch.save({name: one.clone() for name, one in model.state_dict().items()}, tmp_path / "a.pt")
    for source in (model, folder, reshard.open(folder), tmp_path / "run"):
        assert_same(_streamed(source, spelling="hf"), in_folder(folder))
    assert_same(_streamed(tmp_path / "a.pt", spelling="hf", config_from=folder), in_folder(folder))
    assert_same(_streamed(model), model.state_dict())
    assert_same(_streamed(folder), in_folder(folder))


def test_what_does_not_fit_the_config_is_refused_unless_it_was_chosen(published):
    model, expected = build(**MODELS["tied"]), in_folder(published / "tied")
    holder = nn.ModuleDict({"policy": model, "value": nn.Linear(32, 1)})
    with pytest.raises(reshard.MismatchError, match=r"value\.weight"):
        reshard.stream(holder, spelling="hf")
    assert_same(_streamed(holder, spelling="hf", drop="value"), expected)
    norms = {name: one for name, one in expected.items() if "norm" in name}
    assert_same(_streamed(model, spelling="hf", only="*norm*"), norms)
    model.lm_head.weight = nn.Parameter(torch.ones(101, 32))  # the config still ties it
    assert_same(_streamed(model, spelling="hf"), expected | {"lm_head.weight": torch.ones(101, 32)})
    model.model.layers[1] = None
    with pytest.raises(reshard.MismatchError, match="do not fit the config"):
        reshard.stream(model, spelling="hf")


def _dequantized():
    torch.manual_seed(0)
    codes, scales = torch.randn(6, 4).to(torch.float8_e4m3fn), torch.rand(6, 1)
    whole = {"fc.weight": codes, "fc.weight_scale": scales}
    source = whole if dist.get_rank() else None
    assert _streamed(source, dtype=torch.bfloat16)["fc.weight"].dtype == codes.dtype
    found = _streamed(source, dequantize=True, dtype=torch.float32)
    assert_same(found, {"fc.weight": codes.float() * scales})


def test_codes_stay_as_they_are_or_are_dequantised_from_another_rank(ranks):
    ranks(2).run(_dequantized)


def _with_lora():
    import peft

    def adapted():
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=4)
        return peft.get_peft_model(build(**MODELS["tied"]), config)

    model, expected = _fsdp2(adapted()), adapted().merge_and_unload().state_dict()
    del expected["lm_head.weight"]
    with pytest.raises(reshard.MismatchError, match="adapter_name="):
        reshard.stream(model, spelling="hf")
    merged = _streamed(model, spelling="hf", adapter_name="default")
    torch.testing.assert_close(merged, dict(expected), rtol=0, atol=1e-7)
    factors = {name: one for name, one in adapted().state_dict().items() if "lora_" in name}
    assert_same(_streamed(model, only="*lora_*"), factors)
    (model := adapted()).merge_adapter()
    with pytest.raises(reshard.UnsupportedError, match="unmerge_adapter"):
        reshard.stream(model, spelling="hf", adapter_name="default")


def test_a_sharded_lora_is_merged_on_request(ranks):
    ranks(2).run(_with_lora)


def _kept_and_changed(names):
    for layout in names:
        tied = layout in ("ddp", "fsdp2")
        state = live.build(layout, tied=tied)
        expected, kept = tinylm.build(tied=tied).state_dict(), {}
        with mock.patch.object(prefetching, "_BATCH_BYTES", 3000):
            for name, tensor in reshard.stream(state["model"]):
                dist.barrier()  # a consumer may run collectives
                kept[name] = tensor.add_(1)
        assert_same(kept, {name: one + 1 for name, one in expected.items()})
        with reshard.stream(state["model"], rank0_only=True) as pairs:
            if dist.get_rank() == 0:
                assert_same(dict(pairs), expected)
            dist.barrier()
            assert list(pairs) == []


def test_the_consumer_owns_each_tensor(ranks):
    ranks(2).run(_kept_and_changed, ["ddp", "fsdp1_flat", "fsdp2", "fsdp2_tp", "pipeline"])


def _training_meanwhile(names):
    for layout in names:
        state, expected = live.build(layout), tinylm.build().state_dict()
        with mock.patch.object(prefetching, "_BATCH_BYTES", 3000):
            with reshard.stream(state["model"]) as pairs:
                found = dict([next(pairs)])
                tinylm.loss(state["model"], 0, 37, "cpu").backward()
                assert_same(found | dict(pairs), expected)
            with reshard.stream(state["model"], rank0_only=layout == "ddp") as pairs:
                if dist.get_rank() == (layout == "fsdp2"):
                    state["optimizer"].step()
                with pytest.raises(reshard.ReshardError, match="two versions"):
                    for name, tensor in pairs:
                        assert torch.equal(tensor, expected[name])


def test_a_step_meanwhile_raises_on_all_ranks_and_a_backward_pass_does_not(ranks):
    ranks(2).run(_training_meanwhile, ["ddp", "fsdp1", "fsdp1_flat", "fsdp2"])


def test_only_a_change_to_what_is_still_to_come_is_refused():
    model = tinylm.build()
    tinylm.loss(model, 0, 37, "cpu").backward()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    with mock.patch.object(prefetching, "_BATCH_BYTES", 1), torch.no_grad():
        for name, tensor in reshard.stream(model):
            model.state_dict()[name].copy_(tensor)
        for source, change in (model, optimizer.step), (model.state_dict(), model.head.weight.neg_):
            with reshard.stream(source) as pairs, pytest.raises(reshard.ReshardError, match="two"):
                change()
                list(pairs)


def _written_through_data(names):
    for layout in names:
        model = live.build(layout)["model"]
        last = list(model.parameters())[-1]
        with mock.patch.object(prefetching, "_BATCH_BYTES", 1), reshard.stream(model) as pairs:
            if dist.get_rank() == (layout != "ddp"):
                getattr(last.data, "_local_tensor", last.data).view(-1)[-3] += 1
            with pytest.raises(reshard.ReshardError, match="two versions"):
                list(pairs)


def test_one_element_that_is_written_through_data_is_noticed(ranks):
    ranks(2).run(_written_through_data, ["ddp", "fsdp1_flat", "fsdp2"])


def test_a_write_is_noticed_in_fused_experts_and_in_codes():
    coding = pytest.importorskip("torchao.quantization")

    experts, coded = build(**MODELS["experts"]), nn.Sequential(*(nn.Linear(8, 8) for _ in "abc"))
    coding.quantize_(coded, coding.Int8WeightOnlyConfig())
    fused = experts.model.layers[-1].mlp.experts.gate_up_proj
    cases = (
        (experts, fused, {"spelling": "hf"}),
        (coded, coded[2].weight.qdata, {"dequantize": True}),
    )
    for model, tensor, options in cases:
        small = mock.patch.object(prefetching, "_BATCH_BYTES", 1)
        with small, reshard.stream(model, **options) as pairs:
            tensor.data[0, 0] += 1
            with pytest.raises(reshard.ReshardError, match="two versions"):
                list(pairs)


def _two_at_once():
    models = [_fsdp2(tinylm.build(seed)) for seed in (0, 1)]
    small = mock.patch.object(prefetching, "_BATCH_BYTES", 1)
    with small, reshard.stream(models[0]) as first, reshard.stream(models[1]) as second:
        reshard.state_dict(models[0])
        found = list(zip(first, second))
    for seed in (0, 1):
        assert_same(dict(pair[seed] for pair in found), tinylm.build(seed).state_dict())


def test_two_streams_and_other_calls_at_once(ranks):
    ranks(2).run(_two_at_once)


def _leaving(batch_bytes):
    model, expected = _fsdp2(tinylm.build()), tinylm.build().state_dict()

    def raising():
        with pytest.raises(KeyError), reshard.stream(model) as pairs:
            raise KeyError(next(pairs)[0])

    def stopping():
        with reshard.stream(model) as pairs:
            next(pairs)

    def dropping():
        next(reshard.stream(model))

    def staying():
        with reshard.stream(model) as pairs:
            dist.barrier()  # the other rank has left by now, and must not have waited for this one
            with pytest.raises(
                reshard.ReshardError, match=f"left before its end, on rank {leaver}"
            ):
                for name, tensor in pairs:
                    assert torch.equal(tensor, expected[name])

    with mock.patch.object(prefetching, "_BATCH_BYTES", batch_bytes):
        for leaver, leave in (0, raising), (1, stopping), (1, dropping):
            if dist.get_rank() == leaver:
                leave()
                dist.barrier()
            else:
                staying()
        stopping()
        assert_same(_streamed(model), expected)
    assert not [one for one in threading.enumerate() if one.name == "reshard-stream"]


@pytest.mark.parametrize("batch_bytes", [1, 1 << 20])
def test_a_rank_that_leaves_early_raises_on_the_others(ranks, batch_bytes):
    ranks(2).run(_leaving, batch_bytes)


def _failing():
    model = _fsdp2(tinylm.build())
    with pytest.raises(reshard.ReshardError, match="rank 1"):
        reshard.stream(model, device="no such device" if dist.get_rank() else "cpu")
    with pytest.raises(reshard.MismatchError, match="different tensors"):
        reshard.stream(model, dtype=[torch.float16, None][dist.get_rank()])
    model.head.weight.data.to_local()[0] = 1e6 * dist.get_rank()
    with reshard.stream(model, dtype=torch.float16) as pairs:
        for _ in range(2):
            with pytest.raises(reshard.MismatchError, match="overflows"):
                list(pairs)


def test_a_failure_on_one_rank_is_raised_on_all(ranks):
    ranks(2).run(_failing)


def _megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def _bounded():
    mesh, rows = init_device_mesh("cpu", (2,)), torch.ones(1, 1).expand(4096, 2560)
    model = {f"layer.{n}": distribute_tensor(rows.clone(), mesh, [Shard(n % 2)]) for n in range(10)}
    Path("/proc/self/clear_refs").write_text("5")
    before, held = _megabytes("VmRSS"), []
    with reshard.stream(model) as pairs:
        for turn, (_, tensor) in enumerate(pairs):
            assert tensor.min() == 1
            deadline = time.monotonic() + 60
            while turn == 0 and pairs._fetcher.results.empty() and time.monotonic() < deadline:
                time.sleep(0.01)
            held.append(pairs._fetcher.results.qsize())
            time.sleep(0.5 if turn == 0 else 0)  # time to fetch too much
    assert held[0] == 1
    assert _megabytes("VmHWM") - before < 2 * rows.nbytes / 1e6 + 160


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="it reads the peak memory")
def test_it_fetches_one_tensor_ahead_and_no_more(ranks):
    ranks(2).run(_bounded)
