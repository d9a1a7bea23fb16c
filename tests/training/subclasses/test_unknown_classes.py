"""Wrapper subclasses that reshard has no word of."""

from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.subclasses import (
    Coded,
    Mode,
    around_dtensors,
    as_dtensor,
    assert_bits,
    bits,
    by_rows,
    holding,
    mesh,
    own,
    sharded,
)
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.two_tensor import TwoTensor

import reshard


def _model(seed):
    nested = Coded((12, 8), {"high": by_rows(seed + 10), "low": torch.full((3,), seed)}, bits=seed)
    return holding(weight=by_rows(seed), nested=nested, plain=torch.full((2,), seed))


def _converted(to):
    def write(path, model):
        reshard.save(path / "first", model)
        reshard.convert(path / "first", path / "saved", to=to, dtype="bf16")

    return write


WRITERS = {
    "save": lambda path, model: reshard.save(path / "saved", model),
    "async": lambda path, model: reshard.save_async(path / "saved", model).result(),
    "torch.save": lambda path, model: torch.save(model.state_dict(), path / "saved"),
    "to torch": _converted("torch"),
    "to dcp": _converted("dcp"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_it_resumes_with_its_context(tmp_path, writer):
    WRITERS[writer](tmp_path, _model(1))
    weight = (fresh := _model(2)).weight
    reshard.load(tmp_path / "saved", fresh)
    assert_bits(bits(fresh), bits(_model(1)))
    assert fresh.weight is weight and fresh.nested.bits == 1
    assert reshard.verify(tmp_path / "saved", finite=True).ok
    assert reshard.diff(tmp_path / "saved", _model(1)).equal
    differing = {one.name for one in reshard.diff(tmp_path / "saved", _model(2)).differences}
    assert {"model.weight.codes", "model.weight.offset", "model.nested.high.scale"} <= differing


def test_state_in_memory_is_a_source_and_a_result():
    reshard.load(_model(1), fresh := _model(2))
    assert_bits(bits(fresh), bits(_model(1)))
    copy = reshard.state_dict(fresh)
    assert_bits(bits(copy), bits(fresh))
    assert copy["weight"].mode == Mode() and copy["weight"].codes is not fresh.weight.codes


def test_a_small_chunk_of_stock_dcp_is_told_from_a_plain_one(tmp_path):
    state = {f"w{n}": Coded((n,), {"codes": torch.ones(n, dtype=torch.int8)}) for n in (8, 64, 400)}
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(state, checkpoint_id=tmp_path / "stock")
    reshard.convert(tmp_path / "stock", tmp_path / "out.pt")
    assert reshard.diff(tmp_path / "out.pt", state).equal


def test_a_background_save_has_the_values_of_the_call(tmp_path):
    saving = reshard.save_async(tmp_path, model := _model(1), overlap=True)
    model.weight.codes.zero_()
    model.weight.offset = 9.0
    saving.result()
    reshard.load(tmp_path, model)
    assert_bits(bits(model), bits(_model(1)))


def test_a_target_on_the_meta_device_gets_memory(tmp_path):
    reshard.save(tmp_path, holding(weight=by_rows(1)))
    inner = {key: getattr(by_rows(0), key).to("meta") for key in by_rows(0).fields}
    model = holding(weight=Coded((12, 8), inner, mode=Mode(), offset=0.0))
    reshard.load(tmp_path, model, device="cpu")
    assert_bits(bits(model), bits(holding(weight=by_rows(1))))


def test_a_tie_is_stored_once(tmp_path):
    def tied(seed):
        model = nn.Sequential(holding(weight=by_rows(seed)), nn.Module())
        model[1].weight = model[0].weight
        return model

    reshard.save(tmp_path / "one", tied(1)[:1])
    reshard.save(tmp_path / "two", tied(1))
    reshard.load(tmp_path / "two", fresh := tied(2))
    assert_bits(bits(fresh), bits(tied(1)))
    sizes = [
        sum(f.stat().st_size for f in (tmp_path / n).rglob("*.distcp")) for n in ("one", "two")
    ]
    assert sizes[0] == sizes[1]


def test_a_module_with_hooks_gets_the_inner_tensors(tmp_path):
    def hooked(seed):
        model = holding(weight=TwoTensor(torch.full((2,), seed), torch.full((2,), -seed)))
        model.register_load_state_dict_post_hook(lambda module, _: calls.append(module))
        return model

    calls = []
    reshard.save(tmp_path, hooked(1.0))
    reshard.load(tmp_path, fresh := hooked(2.0))
    assert_bits(bits(fresh), bits(hooked(1.0)))
    assert calls == [fresh]


UNLIKE = {
    "setting": (lambda: by_rows(2, mode=Mode("up")), "mode="),
    "plain": (lambda: torch.zeros(12, 8), "Coded, and not as a plain"),
    "class": (lambda: TwoTensor(torch.zeros(12, 8), torch.zeros(12, 8)), "TwoTensor"),
    "inner": (lambda: Coded((12, 8), {"codes": torch.zeros(12, 8)}), "codes that is float32"),
}


@pytest.mark.parametrize("change", UNLIKE)
def test_another_kind_of_target_is_refused_untouched(tmp_path, change):
    make, words = UNLIKE[change]
    reshard.save(tmp_path, holding(weight=by_rows(1)))
    with pytest.raises(reshard.ReshardError, match=f"weight.*{words}"):
        reshard.load(tmp_path, target := holding(weight=make()))
    assert_bits(bits(target), bits(holding(weight=make())))


def test_plain_values_are_never_quantised():
    with pytest.raises(reshard.MismatchError, match=r"weight.*does not quantise"):
        reshard.load({"weight": torch.ones(12, 8)}, holding(weight=by_rows(1)))


def test_its_values_are_not_guessed(tmp_path):
    reshard.save(tmp_path / "saved", holding(weight=by_rows(1)))
    for options in ({}, {"dequantize": True}):
        with pytest.raises(reshard.UnsupportedError, match=r"weight.*Coded"):
            reshard.convert(tmp_path / "saved", tmp_path / "out.safetensors", **options)


def test_a_conversion_names_no_unknown_class_to_torch(tmp_path):
    torch.save(_model(1).state_dict(), tmp_path / "in.pt")
    done = reshard.convert(tmp_path / "in.pt", tmp_path / "out.pt", flat=True)
    plain = torch.load(tmp_path / "out.pt", weights_only=True)
    assert done.replaced["weight"].endswith("Coded")
    assert torch.equal(plain["weight"]["state"]["codes"], by_rows(1).codes)


def test_damage_to_an_inner_tensor_is_found(tmp_path):
    reshard.save(tmp_path, holding(weight=by_rows(1)))
    (file,) = tmp_path.rglob("*.distcp")
    codes = by_rows(1).codes.numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(codes, codes[::-1]))
    assert not reshard.verify(tmp_path).ok
    with pytest.raises(reshard.DamageError):
        reshard.load(tmp_path, holding(weight=by_rows(2)))


LAYOUTS = {
    "rows": lambda seed: {"weight": sharded(seed)},
    "columns": lambda seed: {"weight": sharded(seed, 1)},
    "around": lambda seed: {"weight": around_dtensors(seed)},
}


def test_what_an_earlier_release_wrote_still_loads():
    fresh = {"inside": by_rows(2), "around": by_rows(2)}
    reshard.load(Path(__file__).parents[2] / "fixtures/format-2-subclasses", {"model": fresh})
    assert_bits(bits(fresh), bits({"inside": by_rows(1), "around": by_rows(3)}))


def _save_all(path):
    for name, layout in LAYOUTS.items():
        reshard.save(path / name, {"model": layout(1)})
    dcp.save({"model": LAYOUTS["rows"](1)}, checkpoint_id=path / "stock")
    (path / "files").mkdir(exist_ok=True)
    torch.save({"model": LAYOUTS["rows"](1)}, path / "files" / f"rank{dist.get_rank()}.pt")
    (path / "copies").mkdir(exist_ok=True)
    torch.save({"model": {"weight": by_rows(1)}}, path / "copies" / f"rank{dist.get_rank()}.pt")


def _load_all(path):
    sources = [path / name for name in (*LAYOUTS, "stock", "files", "copies")]
    for source in [*sources, *({"model": layout(1)} for layout in LAYOUTS.values())]:
        for name, layout in LAYOUTS.items():
            reshard.load(source, {"model": (fresh := layout(2))})
            assert_bits(bits(fresh), bits(layout(1)))
            assert fresh["weight"].shape == (12, 8), name
    reshard.load(
        path / "rows" if dist.get_rank() == 0 else None, {"model": (fresh := LAYOUTS["rows"](2))}
    )
    assert_bits(bits(fresh), bits(LAYOUTS["rows"](1)))
    assert_bits(bits(reshard.state_dict(LAYOUTS["around"](1))), bits({"weight": by_rows(1)}))


def test_it_reshards_inside_and_around_dtensors(ranks, tmp_path):
    ranks(2).run(_save_all, tmp_path)
    ranks(3).run(_load_all, tmp_path)
    for source in tmp_path.iterdir():
        reshard.load(source, fresh := holding(weight=by_rows(2)))
        assert_bits(bits(fresh), bits(holding(weight=by_rows(1))))
        assert reshard.verify(source).ok


def _of_its_own(kind, seed):
    """Shards whose inner tensors make up no whole."""
    rows = len(range(12)[own(12)])
    value = float(seed + dist.get_rank())
    inner = {
        "packed": {"codes": torch.full((rows // 2, 8), value)},
        "flat": {"codes": torch.full((rows * 4,), value)},
        "scaled": {"codes": torch.full((rows, 8), value), "gain": torch.tensor(value)},
        "context": {"codes": torch.full((rows, 8), value)},
    }[kind]
    shard = Coded((rows, 8), inner, gauge=value if kind == "context" else 0.0)
    return {"weight": as_dtensor(shard, (12, 8))}


def _resume_own(path, kind):
    reshard.save(path, _of_its_own(kind, 1))
    reshard.load(path, fresh := _of_its_own(kind, 5))
    assert_bits(bits(fresh), bits(_of_its_own(kind, 1)))


def _refuse_own(path, kind):
    with pytest.raises(reshard.MismatchError, match=r"weight.*the cut \[\d+:\d+, 0:8\]"):
        reshard.load(path, fresh := _of_its_own(kind, 5))
    assert_bits(bits(fresh), bits(_of_its_own(kind, 5)))


@pytest.mark.parametrize("kind", ["packed", "flat", "scaled", "context"])
def test_shards_that_make_no_whole_resume_only_as_they_were(ranks, tmp_path, kind):
    ranks(2).run(_resume_own, tmp_path, kind)
    ranks(3).run(_refuse_own, tmp_path, kind)
    assert reshard.diff(tmp_path, tmp_path).equal


def _differ(path):
    model = holding(weight=by_rows(dist.get_rank()))
    for call in (lambda: reshard.save(path, model), lambda: reshard.state_dict(model)):
        with pytest.raises(reshard.MismatchError, match="weight"):
            call()
    reshard.save(path, holding(buffer=by_rows(dist.get_rank())))
    reshard.load(path, fresh := holding(buffer=by_rows(7)))
    assert_bits(bits(fresh), bits(holding(buffer=by_rows(dist.get_rank()))))


def test_replicas_are_compared(ranks, tmp_path):
    ranks(2).run(_differ, tmp_path)


class _Keeping(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            local = parameter.to_local() if dist.is_initialized() else parameter
            made = Coded(local.shape, {"codes": local.detach().to(torch.int8)}, offset=0.5)
            made = as_dtensor(made, parameter.shape) if dist.is_initialized() else made
            self.state[parameter] = {"moment": made, "history": [made.detach()]}


def _keeping(stepped):
    weight = torch.arange(96.0).view(12, 8)
    weight = distribute_tensor(weight, mesh(), [Shard(0)]) if dist.is_initialized() else weight
    model = nn.ParameterDict({"weight": weight})
    optimizer = _Keeping(model.parameters())
    if stepped:
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def _save_state(path):
    reshard.save(path, _keeping(True))


def _load_state(path, is_cut=True):
    if is_cut:
        spy = mock.patch.object(Coded, "__torch_dispatch__", side_effect=SystemExit)
        with spy, pytest.raises(reshard.UnsupportedError, match=r"allow=\[Coded\]") as refusal:
            reshard.load(path, _keeping(False))
        assert not refusal.value.target_modified
    reshard.load(path, fresh := _keeping(False), allow=[Coded] * is_cut)
    (found,), (expected,) = (one["optimizer"].state.values() for one in (fresh, _keeping(True)))
    for pick in (lambda state: state["moment"], lambda state: state["history"][0]):
        assert type(pick(found)) is type(pick(expected))
        assert_bits(bits(pick(found)), bits(pick(expected)))


def test_a_fresh_optimizer_gets_state_of_the_stored_class(ranks, tmp_path):
    ranks(2).run(_save_state, tmp_path)
    ranks(2).run(_load_state, tmp_path, False)
    ranks(3).run(_load_state, tmp_path)
    _load_state(tmp_path)


def test_torchs_optimizers_keep_state_of_the_parameters_class(tmp_path):
    def state(seed, steps):
        torch.manual_seed(seed)
        model = nn.ParameterDict({"weight": TwoTensor(torch.randn(4, 3), torch.randn(4, 3))})
        return train({"model": model, "optimizer": torch.optim.Adam(model.parameters())}, steps)

    def train(found, steps):
        for _ in range(steps):
            found["model"].weight.grad = found["model"].weight.detach() * 2
            found["optimizer"].step()
        return found

    reshard.save(tmp_path, state(0, 2))
    reshard.load(tmp_path, fresh := state(1, 0))
    assert_bits(bits(train(fresh, 1)), bits(state(0, 3)))
