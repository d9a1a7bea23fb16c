"""The truth is torch's arithmetic on the whole tensor, and transformers' for MXFP4."""

import json

import architectures
import pytest
import safetensors.torch
import torch
import transformers
from architectures import assert_same, in_folder
from command import command, process
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import reshard
from reshard.storage import computed

_BLOCKS = {"quant_method": "fp8", "weight_block_size": [16, 8]}


def _codes(*shape, dtype=torch.float8_e4m3fn):
    return (torch.randn(shape) * 50).to(dtype)


def _folder(path, tensors, scheme, **config):
    path.mkdir(exist_ok=True)
    safetensors.torch.save_file(tensors, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    return path


def _spread(scale, shape, block=(16, 8)):
    rows = scale.repeat_interleave(block[0], -2)[..., : shape[-2], :]
    return rows.repeat_interleave(block[1], -1)[..., : shape[-1]]


def _tensors_scheme(**weights):
    group = {"weights": {"type": "float", "num_bits": 8} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("scheme", "key", "shape", "scale", "spread"),
    [
        (_BLOCKS, "weight_scale_inv", (32, 24), (2, 3), _spread),
        (_BLOCKS, "weight_scale_inv", (20, 12), (2, 2), _spread),  # the grid divides it evenly
        (_BLOCKS, "weight_scale_inv", (3, 33, 7), (3, 3, 1), _spread),
        ({"quant_method": "fp8"}, "weight_scale_inv", (9, 9), (), None),
        ({"quant_method": "fp8"}, "weight_scale", (9, 9), (1,), None),
        ({"quant_method": "fbgemm_fp8"}, "weight_scale", (9, 9), (9, 1), None),
        (_tensors_scheme(block_structure=[16, 8]), "weight_scale", (20, 12), (2, 2), _spread),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_fp8(tmp_path, monkeypatch, scheme, key, shape, scale, spread, dtype):
    monkeypatch.setattr(computed, "_LOCAL_ELEMENTS", 50)
    codes, scale, bias = _codes(*shape), torch.rand(scale), torch.randn(2).to(dtype)
    stored = {"a.weight": codes, f"a.{key}": scale, "a.input_scale": torch.ones(()), "a.bias": bias}
    source = _folder(tmp_path / "source", stored, scheme)
    expected = codes.float() * (spread(scale, shape) if spread else scale)
    reshard.convert(source, out := tmp_path / "out.safetensors", dequantize=True, dtype=dtype)
    assert_same(safetensors.torch.load_file(out), {"a.weight": expected.to(dtype), "a.bias": bias})
    part = reshard.open(source, dequantize=True).model["a.weight"][..., 3::2, 5:]
    assert torch.equal(part.torch(), expected[..., 3::2, 5:].bfloat16())


def test_scales_that_are_exponents(tmp_path):
    codes, scale = _codes(20, 12, dtype=torch.float8_e5m2), torch.randint(110, 140, (2, 2))
    _folder(tmp_path, {"a.weight": codes, "a.weight_scale_inv": scale.to(torch.uint8)}, _BLOCKS)
    expected = codes.float() * _spread(2.0 ** (scale - 127), codes.shape)
    found = reshard.open(tmp_path, dequantize=True).model["a.weight"]
    assert torch.equal(found.torch(), expected.bfloat16())


def test_mxfp4(tmp_path, monkeypatch):
    monkeypatch.setattr(computed, "_LOCAL_ELEMENTS", 50)
    blocks = torch.randint(256, (3, 5, 4, 16), dtype=torch.uint8)
    scales = torch.randint(100, 150, (3, 5, 4), dtype=torch.uint8)
    _folder(tmp_path, {"e.up_blocks": blocks, "e.up_scales": scales}, {"quant_method": "mxfp4"})
    ((name, found),) = reshard.open(tmp_path, dequantize=True).model.items()
    expected = convert_moe_packed_tensors(blocks, scales)
    assert name == "e.up" and torch.equal(
        found.torch().view(torch.int16), expected.view(torch.int16)
    )
    assert torch.equal(found[1:, 31:99:3, 1::2].torch(), expected[1:, 31:99:3, 1::2])


@pytest.mark.parametrize(
    ("scheme", "scale", "message"),
    [
        ({"quant_method": "awq"}, {}, "quantised with 'awq'"),
        (_tensors_scheme(type="int", num_bits=4), {}, "4-bit int codes"),
        (_tensors_scheme() | {"transform_config": {"u": 1}}, {}, "rotations"),
        (_BLOCKS, {}, "scales are absent"),
        (None, {"a.scale": torch.ones(())}, "unknown scheme"),
        (None, {"a.weight_scale_inv": torch.ones(2, 2)}, "weight_block_size"),
        (_BLOCKS, {"a.weight_scale_inv": torch.ones(4, 4)}, "weight_block_size"),
    ],
)
def test_what_is_not_known_is_refused(tmp_path, scheme, scale, message):
    _folder(tmp_path, {"a.weight": _codes(32, 16), **scale}, scheme)
    with pytest.raises(reshard.ReshardError, match=message):
        reshard.open(tmp_path, dequantize=True)


def test_experts_are_dequantised_before_they_are_fused(tmp_path):
    architectures.build().bfloat16().save_pretrained(plain := tmp_path / "plain")
    expected, stored = in_folder(plain), {}
    for name, weight in list(expected.items()):
        stored[name] = weight
        if name.endswith("proj.weight"):
            scale = torch.rand(-(-len(weight) // 16), -(-weight.shape[1] // 8)) / 999
            stored |= {name: (codes := _codes(*weight.shape)), f"{name}_scale_inv": scale}
            expected[name] = (codes.float() * _spread(scale, weight.shape)).bfloat16()
    config = json.loads((plain / "config.json").read_text())
    source, out = _folder(tmp_path / "source", stored, _BLOCKS, **config), tmp_path / "out"
    process("convert", source, out, "--to", "hf", "--dequantize")
    assert_same(in_folder(out), expected)
    assert json.loads((out / "config.json").read_text()) == config
    command("diff", source, out, "--dequantize")
    live = architectures.build(seed=1).bfloat16()
    with pytest.raises(reshard.MismatchError, match="dequantize=True"):
        reshard.load(source, live)
    reshard.load(reshard.open(source, dequantize=True), live)
    truth = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert_same(live.state_dict(), truth.state_dict())


def test_a_model_that_was_trained_dequantised_takes_the_published_config(tmp_path):
    (model := architectures.build()).save_pretrained(plain := tmp_path / "plain")
    config = json.loads((plain / "config.json").read_text())
    (base := tmp_path / "base").mkdir()
    (base / "config.json").write_text(json.dumps(config | {"quantization_config": _BLOCKS}))
    with pytest.raises(reshard.MismatchError, match="dequantize=True"):
        reshard.convert(model, tmp_path / "out", "hf", config_from=base)
    reshard.convert(model, tmp_path / "out", "hf", config_from=base, dequantize=True)
    assert_same(in_folder(tmp_path / "out"), in_folder(plain))
    assert json.loads((tmp_path / "out/config.json").read_text()) == config


def test_a_gpt_oss_folder_loads_as_transformers_dequantises_it(tmp_path):
    live = architectures.build("GptOssForCausalLM", intermediate_size=32).bfloat16()
    live.save_pretrained(tmp_path / "plain")
    stored = in_folder(tmp_path / "plain")
    for name in [name for name, one in stored.items() if one.ndim == 3]:
        experts, _, rows = stored.pop(name).shape
        stored[f"{name}_blocks"] = torch.randint(256, (experts, rows, 1, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(118, 126, (experts, rows, 1), dtype=torch.uint8)
    config = json.loads((tmp_path / "plain/config.json").read_text())
    source = _folder(tmp_path / "source", stored, {"quant_method": "mxfp4"}, **config)
    with pytest.raises(reshard.MismatchError, match="dequantize=True"):
        reshard.load(source, live)
    reshard.load(reshard.open(source, dequantize=True), live)
    scheme = transformers.Mxfp4Config(dequantize=True)
    truth = type(live).from_pretrained(source, quantization_config=scheme)
    assert_same(live.state_dict(), truth.state_dict())
