"""torchao's tensors: float8 training, low-bit Adam, QLoRA and quantised inference."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from support.command import command, process
from support.subclasses import as_dtensor, assert_bits, bits, holding, mesh, own
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import reshard

torchao = pytest.importorskip("torchao")

X = torch.randn(16, 128, generator=torch.Generator().manual_seed(0))
LOW_BIT = ["AdamW8bit", "AdamW4bit", "AdamWFp8"]


def _mlp(seed, hidden=192):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, hidden), nn.ReLU(), nn.Linear(hidden, 128))


def _state(model, adam="AdamW", dim=0, **options):
    if dist.is_initialized():
        fully_shard(model, mesh=mesh(), shard_placement_fn=lambda p: Shard(dim % p.ndim))
    kind = getattr(torch.optim, adam, None) or getattr(torchao.optim, adam)
    trained = [one for one in model.parameters() if one.requires_grad]
    return {"model": model, "optimizer": kind(trained, lr=1e-2, **options)}


def _train(state):
    with torch.compiler.set_stance("force_eager"):
        for _ in range(2):
            state["model"](X).square().mean().backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
    return state


def _values(state):
    """The whole plain tensors that the weights and the moments stand for, by torchao's own code."""
    found = {}
    for name, parameter in state["model"].named_parameters():
        for key, tensor in {"": parameter, **state["optimizer"].state.get(parameter, {})}.items():
            part = getattr(tensor, "_local_tensor", tensor)
            part = getattr(part, "_tensor", part)
            part = part.dequantize() if hasattr(part, "codes") else part.detach().clone()
            if isinstance(tensor, DTensor):
                dist.all_gather_object(parts := [None] * dist.get_world_size(), part)
                part = torch.cat(parts, tensor.placements[0].dim)
            found[f"{name}/{key}"] = part
    return found


def _save_both(path, state):
    reshard.save(path / "own", state)
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=path / "stock")
    return _values(state)


def _float8(seed):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return _state(convert_to_float8_training(_mlp(seed), config=config))


def _float8_run(path):
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp as precompute

    state, stale, fresh = _train(_float8(0)), _train(_float8(1)), _float8(2)
    precompute(state["model"])
    precompute(stale["model"])
    truth = _save_both(path, state)
    reshard.load(path / "own", stale)
    reshard.load(path / "stock", fresh)
    for one in (stale, fresh):
        assert one["model"][0].weight._local_tensor._precomputed_scale is None
        assert_bits(_values(one), truth)
    assert_bits(bits(_train(fresh)), bits(_train(stale)))
    assert not any("exp_avg:" in name for name in bits(fresh))
    return truth


def test_a_float8_run_is_plain_weights(ranks, tmp_path):
    truth = ranks(2).run(_float8_run, tmp_path)[0]
    for source in ("own", "stock"):
        reshard.load(tmp_path / source, plain := _state(_mlp(3)))
        assert_bits(_values(plain), truth)
        reshard.convert(tmp_path / source, out := tmp_path / f"{source}.safetensors")
        assert torch.equal(load_file(out)["0.weight"], truth["0.weight/"])


def _low_bit_run(path, adam, hidden=192):
    state, fresh = _train(_state(_mlp(0, hidden), adam)), _state(_mlp(1, hidden), adam)
    truth = _save_both(path, state)
    reshard.load(path / "own", fresh)
    assert_bits(bits(fresh), bits(state))
    assert_bits(bits(_train(fresh)), bits(_train(state)))
    return truth


def _low_bit_resume(path, adam, truth, quantised=4):
    for source in ("own", "stock"):
        reshard.load(path / source, state := _state(_mlp(1), adam))
        assert_bits(_values(state), truth)
        assert sum(name.endswith("/codes") for name in bits(_train(state))) == quantised


def _stock_reads_ours(path, adam, truth):
    state = _train(_state(_mlp(1), adam))
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=path / "own")
    assert_bits(_values(state), truth)


@pytest.mark.parametrize("adam", LOW_BIT)
def test_low_bit_moments_resume_and_reshard(ranks, tmp_path, adam):
    truth = ranks(3).run(_low_bit_run, tmp_path, adam)[0]
    ranks(3).run(_stock_reads_ours, tmp_path, adam, truth)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for source in ("own", "stock"):
            reshard.load(tmp_path / source, state := _state(_mlp(1), adam))
            assert_bits(_values(state), truth)
    truth = ranks(2).run(_low_bit_run, tmp_path / "even", adam)[0]
    _low_bit_resume(tmp_path / "even", adam, truth)
    assert reshard.diff(tmp_path / "even/own", tmp_path / "even/stock").equal
    for source in (tmp_path / "own", tmp_path / "stock"):
        assert reshard.verify(source, finite=True).ok


def _refuse_cut(path, words, **options):
    state = _state(_mlp(1), "AdamW8bit", **options)
    before = bits(state)
    with pytest.raises(reshard.MismatchError, match=rf"weight\.exp_avg.*{words}(.|\n)*dequantize"):
        reshard.load(path, state)
    assert_bits(bits(state), before)


def test_other_blocks_are_refused_or_dequantised_on_request(ranks, tmp_path):
    truth = ranks(2).run(_low_bit_run, tmp_path, "AdamW8bit")[0]
    ranks(2).run(_refuse_cut, tmp_path / "own", "inside a block of 256", dim=-1)
    for source in (tmp_path / "own", tmp_path / "stock"):
        _refuse_cut(source, "scale that is", block_size=512)
        for adam in ("AdamW", "AdamW4bit"):
            with pytest.raises(reshard.ReshardError, match=r"OptimState8bit(.|\n)*dequantize"):
                reshard.load(source, _state(_mlp(1), adam))
        reshard.load(reshard.open(source, dequantize=True), plain := _state(_mlp(1)))
        assert_bits(_values(plain), truth)
        _train(plain)
        with pytest.warns(UserWarning, match="stay plain"):
            reshard.load(plain, _state(_mlp(1), "AdamW8bit"))
    reshard.convert(tmp_path / "stock", tmp_path / "whole.pt", dtype="bf16")
    moment = torch.load(tmp_path / "whole.pt")["optimizer"]["state"]["2.weight"]["exp_avg"]
    assert torch.equal(moment.dequantize(), truth["2.weight/exp_avg"])


class _QLoRA(nn.Module):
    def __init__(self):
        super().__init__()
        base = torchao.quantization.to_nf4(torch.randn(512, 128))
        self.weight = nn.Parameter(base, requires_grad=False)
        self.down, self.up = nn.Linear(128, 4, bias=False), nn.Linear(4, 512, bias=False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight) + self.up(self.down(x))


def _qlora(seed):
    torch.manual_seed(seed)
    return _state(nn.Sequential(_QLoRA()))


def _qlora_run(path):
    _save_both(path, state := _train(_qlora(0)))
    resumed = [_qlora(1), _qlora(2)]
    for source, fresh in zip(("own", "stock"), resumed):
        reshard.load(path / source, fresh)
        assert_bits(bits(fresh), bits(state))
    assert_bits(bits(_train(resumed[0])), bits(_train(state)))
    assert_bits(bits(reshard.state_dict(state["model"])["0.weight"]), bits(_whole_base()))


def _whole_base():
    torch.manual_seed(0)
    return _QLoRA().weight


def test_an_nf4_base_under_fsdp2_resumes_and_joins(ranks, tmp_path):
    ranks(2).run(_qlora_run, tmp_path)
    for source in (tmp_path / "own", tmp_path / "stock"):
        reshard.load(source, fresh := _qlora(1))
        assert_bits(bits(fresh["model"][0].weight), bits(_whole_base()))
        values = reshard.open(source, dequantize=True).model["0.weight"]
        assert torch.equal(values.torch(), _whole_base().get_original_weight())
        assert torch.equal(values[5:9, 3:].torch(), _whole_base().get_original_weight()[5:9, 3:])


def _quantised(seed, kind):
    from torchao import quantization as q

    config = {
        "int8": q.Int8WeightOnlyConfig(),
        "dynamic": q.Int8DynamicActivationInt8WeightConfig(),
        "float8": q.Float8WeightOnlyConfig(),
        "groups": q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32)),
    }[kind]
    q.quantize_(model := _mlp(seed), config)
    return model


@pytest.mark.parametrize("kind", ["int8", "dynamic", "float8", "groups"])
def test_inference_weights_go_through_every_format(tmp_path, kind):
    from safetensors import safe_open
    from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict

    model = _quantised(0, kind)
    torch.save(model.state_dict(), tmp_path / "a.pt")
    for source, out in [("a.pt", "b"), ("b", "c.safetensors"), ("c.safetensors", "d.pt")]:
        reshard.convert(tmp_path / source, tmp_path / out)
        reshard.load(tmp_path / out, fresh := _quantised(1, kind))
        assert_bits(bits(fresh), bits(model))
        assert reshard.diff(tmp_path / out, tmp_path / "a.pt").equal
        values = reshard.open(tmp_path / out, dequantize=True).model["0.weight"].torch()
        assert torch.equal(values, model[0].weight.dequantize())
    for source in ("a.pt", "c.safetensors"):
        reshard.convert(tmp_path / source, out := tmp_path / f"{source}.safetensors", dtype="bf16")
        made, _ = unflatten_tensor_state_dict(load_file(out), safe_open(out, "pt").metadata())
        assert_bits(bits(made["0.weight"]), bits(model[0].weight))
        assert made["0.bias"].dtype == torch.bfloat16
    reshard.convert(
        tmp_path / "c.safetensors", out := tmp_path / "f.safetensors", rename={"0": "up"}
    )
    made, _ = unflatten_tensor_state_dict(load_file(out), safe_open(out, "pt").metadata())
    assert torch.equal(nn.functional.linear(X, made["up.weight"], made["up.bias"]), model[0](X))
    reshard.convert(tmp_path / "b", tmp_path / "e.pt", flat=True)
    (fresh := _quantised(1, kind)).load_state_dict(torch.load(tmp_path / "e.pt"))
    assert torch.equal(fresh(X), model(X))


def _tensor_parallel(seed, dim):
    weight = _quantised(seed, "groups")[0].weight
    cut = own(weight.shape[dim])
    inner = {}
    for name in ("qdata", "scale", "zero_point"):
        step = weight.shape[dim] // (whole := getattr(weight, name)).shape[dim]
        inner[name] = whole.narrow(dim, cut.start // step, (cut.stop - cut.start) // step).clone()
    shard = type(weight).__tensor_unflatten__(inner, weight.__tensor_flatten__()[1], None, None)
    return {"weight": as_dtensor(shard, weight.shape, dim)}


def _recut_groups(path):
    for dim in (0, 1):
        reshard.load(path / "whole", fresh := _tensor_parallel(1, dim))
        assert_bits(bits(fresh), bits(_tensor_parallel(0, dim)))
        reshard.save(path / str(dim), fresh)
    reshard.load(path / "0", fresh := _tensor_parallel(1, 1))
    assert_bits(bits(fresh), bits(_tensor_parallel(0, 1)))


def test_groups_are_cut_by_rows_and_by_columns(ranks, tmp_path):
    reshard.save(tmp_path / "whole", holding(weight=_quantised(0, "groups")[0].weight))
    ranks(2).run(_recut_groups, tmp_path)
    assert reshard.diff(tmp_path / "whole", tmp_path / "1").equal


def test_the_commands_need_no_torch(tmp_path):
    torch.save(_quantised(0, "int8").state_dict(), tmp_path / "a.pt")
    process("convert", tmp_path / "a.pt", b := tmp_path / "b")
    process("verify", b)
    process("diff", tmp_path / "a.pt", b)
    process("convert", b, tmp_path / "c.safetensors", "--dequantize")
    row = process("inspect", b, "--stats", "--json").json["tensors"][0]
    assert "float32 as Int8Tensor" in command("inspect", b).out
    weight = _quantised(0, "int8")[0].weight
    assert row["subclass"].endswith("Int8Tensor")
    assert row["bytes"] == sum(one.nbytes for one in bits(weight).values())
    assert torch.equal(load_file(tmp_path / "c.safetensors")["0.weight"], weight.dequantize())
