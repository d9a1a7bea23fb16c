"""Masters are read only while they agree with the weights that were rounded from them."""

import subprocess
import sys
import warnings
from contextlib import nullcontext

import corpus
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from frameworks import (
    assert_truth,
    assert_weights,
    blank,
    index_of,
    megatron_run,
    save_megatron,
    variant,
)
from safetensors.torch import load_file

import reshard
from reshard.cli import main
from reshard.storage.records import Record

pytestmark = pytest.mark.filterwarnings(
    "error:.*master weights disagree", "ignore:torch.distributed is"
)

STACK = "decoder.layers.mlp.weight"
LAYERS = [STACK.replace("layers.", f"layers.{n}.") for n in range(3)]
MODULE = "mp_rank_00_model_states.pt"


def _warns(match=""):
    return pytest.warns(UserWarning, match=f"master weights disagree.*{match}")


@pytest.fixture
def shifted():
    path, truth = megatron_run("shifted-dp2")
    return path, _rounded(truth)


def _rounded(truth, dtype=torch.bfloat16):
    return {key[6:]: v.to(dtype) for key, v in truth.items() if key.startswith("model/")}


def _assert_holds(found, weights):
    torch.testing.assert_close(dict(found), weights, rtol=0, atol=0, check_dtype=False)


def _megatron(folder, master, copy):
    items = {STACK: copy, f"optimizer.state.param.{STACK}": master}
    items[f"optimizer.state.exp_avg.{STACK}"] = torch.ones(master.shape)
    return save_megatron(folder, items, {"optimizer": {"optimizer": {"param_groups": [{"lr": 1}]}}})


def _layers(stack):
    return dict(zip(LAYERS, stack))


@pytest.fixture
def master():
    return torch.randn(3, 48, 64, generator=torch.Generator().manual_seed(0)) / 50


def test_shifted_masters_give_way_in_every_verb(shifted, tmp_path):
    path, weights = shifted
    with _warns("0.20.1"):
        assert_weights(reshard.open(path), weights)
    with _warns():
        reshard.load(path, model := blank(weights))
    _assert_holds(model.state_dict(), weights)
    with _warns():
        state = {"model": blank(weights).state_dict()}
        dcp.load(state, storage_reader=reshard.StorageReader(path), no_dist=True)
    _assert_holds(state["model"], weights)
    with _warns():
        reshard.convert(path, tmp_path / "out.safetensors")
    _assert_holds(load_file(tmp_path / "out.safetensors"), weights)
    with _warns():
        assert reshard.diff(path, weights, only="model").equal


def test_the_optimizer_of_shifted_masters_is_refused(shifted, tmp_path):
    path, weights = shifted
    state = {
        "model": (model := blank(weights)),
        "optimizer": torch.optim.AdamW(model.parameters()),
    }
    for use in (
        lambda: reshard.open(path).optimizer,
        lambda: reshard.open(path)["optimizer"],
        lambda: reshard.load(path, state, hyperparameters="keep"),
        lambda: reshard.convert(path, tmp_path / "out.pt"),
    ):
        with _warns(), pytest.raises(reshard.DamageError, match=r"(?s)disagree.*--only model"):
            use()
    assert not any(weight.any() for weight in model.parameters())
    found = reshard.verify(path)
    assert ["master weights disagree" in problem for problem in found.problems] == [True]
    assert found.notes == []


def test_the_command_warns_in_one_line(shifted, tmp_path):
    command = [sys.executable, "-m", "reshard", "convert", shifted[0], tmp_path / "a.safetensors"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    (line,) = [line for line in done.stderr.splitlines() if "warn" in line]
    assert line.startswith("reshard: warning: ") and "master weights disagree" in line


def _load_on_ranks(path, weights, everywhere):
    model = blank(weights)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reshard.load(path if everywhere or dist.get_rank() == 0 else None, model)
    _assert_holds(model.state_dict(), weights)
    return sum("master weights disagree" in str(one.message) for one in caught)


@pytest.mark.parametrize("everywhere", [True, False])
def test_one_ranks_mismatch_decides_for_all(ranks, tmp_path, master, everywhere):
    path = _megatron(tmp_path, master.roll(1), master.bfloat16())
    warned = ranks(2).run(_load_on_ranks, path, _layers(master.bfloat16()), everywhere)
    assert warned == [1, 0]


@pytest.mark.parametrize("at", [(0, 0, 0), (1, 0, 0), (1, -1, -1), (2, -1, -1)])
@pytest.mark.parametrize("change", [1.02, float("nan")])
def test_one_element_at_an_end_of_a_chunk_rejects_all(tmp_path, master, at, change):
    copy = master.bfloat16()
    master[at] *= change
    with _warns():
        assert_weights(reshard.open(_megatron(tmp_path, master, copy)), _layers(copy))


def test_verify_compares_everything_and_despite_passes_it(tmp_path, master):
    copy = master.bfloat16()
    master[1, 24, 32] *= 1.02
    (problem,) = reshard.verify(_megatron(tmp_path, master, copy)).problems
    assert STACK in problem and "--despite wrong-masters" in problem
    passed = reshard.verify(tmp_path, despite=["wrong-masters"])
    assert passed.ok and any("Ignored on request" in note for note in passed.notes)


def test_despite_reads_the_masters_and_the_optimizer(tmp_path, master):
    opened = reshard.open(_megatron(tmp_path, master, -master.bfloat16()), despite="wrong-masters")
    assert_weights(opened, _layers(master))
    assert opened.optimizer["state"][LAYERS[0]]["exp_avg"].torch().all()


def test_only_the_first_use_reads_and_only_a_sample(tmp_path, monkeypatch):
    master, sizes, read = torch.randn(3, 512, 512), [], Record.read
    _megatron(tmp_path, master, master.bfloat16())

    def counted(record, read_into, start, buffer, label):
        sizes.append(len(buffer))
        return read(record, read_into, start, buffer, label)

    monkeypatch.setattr(Record, "read", counted)
    opened = reshard.open(tmp_path)
    assert "model" in opened and main.run(["inspect", str(tmp_path)]) == 0 and not sizes
    assert opened.model[LAYERS[0]].dtype == "float32"
    assert 0 < (sampled := sum(sizes)) < master.nbytes / 100
    assert opened.optimizer and opened["model"] and sum(sizes) == sampled


def test_other_entries_need_no_comparison(shifted):
    assert reshard.open(shifted[0])["iteration"] == 3


def _cut(values, noise=0):
    return ((values.view(torch.int32) + noise) & -(1 << 16)).view(torch.float32).bfloat16()


def _through_fp8(values, block, dtype=torch.float8_e4m3fn):
    blocks = values.reshape(-1, block)
    scales = blocks.abs().amax(1, keepdim=True) / torch.finfo(dtype).max
    return ((blocks / scales).to(dtype).float() * scales).reshape(values.shape).bfloat16()


def _through_fp4(values):
    grid, blocks = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), values.reshape(-1, 16)
    scales = blocks.abs().amax(1, keepdim=True) / 6
    codes = grid[((blocks.abs() / scales)[..., None] - grid).abs().argmin(-1)]
    return (codes * scales * blocks.sign()).reshape(values.shape).bfloat16()


ROUNDINGS = {
    "fp32": torch.clone,
    "fp16": torch.Tensor.half,
    "saturating fp16": lambda v: v.clamp(-65504, 65504).half(),
    "bf16": torch.Tensor.bfloat16,
    "flushing bf16": lambda v: torch.where(v.abs() < 1e-38, 0, v).bfloat16(),
    "truncated": _cut,
    "stochastic": lambda v: _cut(v, torch.randint(1 << 16, v.shape, dtype=torch.int32)),
    "fp8 without its scale": lambda v: (v * 1000).to(torch.float8_e4m3fn),
}
QUANTIZED = {
    "fp8 by tensor": lambda v: _through_fp8(v, v[0].numel()),
    "fp8 by block": lambda v: _through_fp8(v, 32),
    "fp8 by blocks that straddle": lambda v: _through_fp8(v, 48, torch.float8_e5m2),
    "fp4": _through_fp4,
}


@pytest.mark.parametrize("kind", [*ROUNDINGS, *QUANTIZED])
def test_no_way_of_rounding_is_an_alarm(tmp_path, master, kind):
    if kind in ROUNDINGS:
        odd = [float("nan"), float("inf"), -0.0, 1e-39, -1e-7, 7e4, -65519.0, 1 - 2**-20]
        master[0, 0, : len(odd)] = torch.tensor(odd)
    _megatron(tmp_path, master, (ROUNDINGS | QUANTIZED)[kind](master))
    corpus.assert_same_bits(reshard.open(tmp_path).model[LAYERS[0]].numpy(), master[0].numpy())
    assert reshard.verify(tmp_path).problems == []


def test_quantized_rows_may_be_longer_than_a_sample(tmp_path):
    master = torch.randn(3, 4, 1024)
    _megatron(tmp_path, master, _through_fp8(master, 32))
    assert_weights(reshard.open(tmp_path), _layers(master))


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_shift_shows_beside_quantized_weights_too(tmp_path, master, kind):
    copy = QUANTIZED[kind](master)
    with _warns():
        assert_weights(reshard.open(_megatron(tmp_path, master.roll(64), copy)), _layers(copy))


@pytest.mark.parametrize("dtype", [torch.int16, torch.float32])
def test_remainders_are_no_weights_and_no_damage(tmp_path, master, dtype):
    low = master.view(torch.int16)[..., ::2].to(dtype).contiguous()
    opened = reshard.open(_megatron(tmp_path, low, master.bfloat16()))
    assert_weights(opened, _layers(master.bfloat16()))
    found = reshard.verify(tmp_path)
    assert found.ok and "low bits" in found.notes[0]
    if dtype.is_floating_point:
        with pytest.raises(reshard.UnsupportedError, match="low bits"):
            _ = opened.optimizer


def test_a_damaged_chunk_neither_accuses_nor_hides(tmp_path, master):
    small = master[:, :8, :8].clone()
    for name, stored in {"sound": small, "wrong": torch.cat([small[:2], -small[2:]])}.items():
        (file,) = _megatron(tmp_path / name, stored, small.bfloat16()).glob("*.distcp")
        chunk = small[0].bfloat16().view(torch.int16).numpy().tobytes()
        file.write_bytes(file.read_bytes().replace(chunk, bytes(len(chunk))))
        problems = " ".join(reshard.verify(tmp_path / name).problems)
        assert "CRC-32" in problems and ("disagree" in problems) == (name == "wrong")
    assert_weights(reshard.open(tmp_path / "sound"), _layers(small))


@pytest.mark.parametrize("is_master", [True, False])
def test_either_copy_stands_in_for_the_other_if_that_is_unreadable(tmp_path, master, is_master):
    (file,) = _megatron(tmp_path, master, master.bfloat16()).glob("*.distcp")
    key = "optimizer.state.param." * is_master + STACK
    places = dcp.FileSystemReader(tmp_path).read_metadata().storage_data
    at = next(at for index, at in places.items() if index.fqn == key)
    with open(file, "r+b") as data:
        data.seek(at.offset)
        data.write(bytes(at.length))
    with pytest.warns(UserWarning, match="cannot be compared") if is_master else nullcontext():
        assert_weights(reshard.open(tmp_path), _layers(master.bfloat16() if is_master else master))
    assert not reshard.verify(tmp_path).ok


@pytest.mark.parametrize("case", corpus.cases("deepspeed"), ids=str)
def test_deepspeeds_corpus_raises_no_alarm(case):
    assert reshard.verify(case.path).problems == []


def _negate(run, name, more=lambda saved: None, file=MODULE):
    """Change one of the module's own weights, and return them all."""
    (file,) = run.rglob(file)
    saved = torch.load(file, weights_only=False)
    saved["module"][name].neg_()
    more(saved)
    torch.save(saved, file)
    return saved["module"]


@pytest.mark.parametrize(
    "name",
    ["zero1-w2-bf16-optimizer", "zero2-w3-bf16", "zero2-w2-frozen-tied", "universal-zero2-w2"],
)
def test_deepspeeds_masters_give_way_to_the_module(tmp_path, name):
    run = corpus.Case(f"deepspeed-{name}").copy(tmp_path)
    module = _negate(run, "norm.weight")
    with _warns("norm.weight"):
        assert_weights(opened := reshard.open(run), module)
    with pytest.raises(reshard.DamageError, match="master weights disagree"):
        _ = opened.optimizer
    assert "master weights disagree" in reshard.verify(run).problems[0]


def test_a_copy_that_fails_its_checksum_is_no_evidence(tmp_path):
    case = corpus.Case("deepspeed-zero2-w3-bf16")
    master, (file,) = case.weights()["embed.weight"], (run := case.copy(tmp_path)).rglob(MODULE)
    data = bytearray(file.read_bytes())
    data[data.index(master.astype("bfloat16").tobytes()) + 1] ^= 0x40
    file.write_bytes(data)
    corpus.assert_same_bits(reshard.open(run).model["embed.weight"].numpy(), master)
    (problem,) = reshard.verify(run).problems
    assert "CRC-32" in problem


def test_deepspeed_inside_a_trainers_folder(tmp_path):
    run = corpus.Case("deepspeed-zero2-w3-bf16").copy(tmp_path)
    module = _negate(run, "norm.weight")
    torch.save({"step": 3}, run / "random_states_0.pkl")
    assert index_of(run).producer.startswith("accelerate")
    with _warns():
        assert_weights(reshard.open(run), module)


def test_one_tensor_parallel_rank_rejects_the_masters_of_all(tmp_path):
    run, truth = variant("zero1-tp2", tmp_path)
    weights = _rounded(truth, torch.float32)
    _negate(run, "3.bias", file="mp_rank_01_model_states.pt")
    weights["3.bias"][5:].neg_()
    with _warns():
        assert_weights(reshard.open(run, split_dims={"*": 0}), weights)
    assert "master weights disagree" in reshard.verify(run).problems[0]


def test_masters_that_the_universal_converter_mixed_up(tmp_path):
    run, truth = variant("universal-round-robin", tmp_path)
    with _warns("round_robin_gradients"):
        assert_truth(reshard.open(run), truth)


def test_a_rejected_master_without_a_copy_is_refused(tmp_path):
    run = corpus.Case("deepspeed-zero2-w3-bf16").copy(tmp_path)
    _negate(run, "norm.weight", lambda saved: saved["module"].pop("norm.bias"))
    with _warns(), pytest.raises(reshard.DamageError, match="master weights disagree"):
        _ = reshard.open(run).model


@pytest.mark.parametrize(
    "config",
    [
        {"zero_optimization": {"stage": 2, "zenflow": {}}},
        {"compression_training": {"weight_quantization": {"shared_parameters": {"enabled": True}}}},
    ],
)
def test_weights_that_deepspeed_keeps_apart_by_design(tmp_path, config):
    case = corpus.Case("deepspeed-zero2-w3-bf16")
    _negate(run := case.copy(tmp_path), "norm.weight", lambda s: s["ds_config"].update(config))
    found = reshard.open(run).model["norm.weight"].numpy()
    corpus.assert_same_bits(found, case.weights()["norm.weight"])
    assert reshard.verify(run).ok
