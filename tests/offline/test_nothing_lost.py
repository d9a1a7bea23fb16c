"""What `load` gives after a conversion is what it gave before, in type and value."""

import argparse
import collections
import dataclasses
import datetime
import enum
import pathlib
import random
import types
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchmetrics
from corpus import cases

import reshard
from reshard.core import tree
from reshard.core.lazy import LazyTensor
from reshard.core.values import Opaque

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:.*not plain data"),
    pytest.mark.skipif(torch.__version__ < "2.6", reason="weights_only refuses sets and uint32"),
]
_OUTPUTS = ["out", "out.pt"]


class Color(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Config:
    color: Color
    scale: torch.Tensor


Point = collections.namedtuple("Point", "x y")
_ALLOW = [Color, Config, Point]


def _values():
    return {
        "plain": [None, True, 2**80, -0.0, 1j, "text", b"\xff", bytearray(b"a"), (1, (2,)), {1, 2}],
        "frozen": frozenset({(1, 2)}),
        "spans": [range(3), slice(1, None)],
        "queue": collections.deque([torch.ones(2), 1], 5),
        "counts": collections.Counter(a=2),
        "defaults": collections.defaultdict(list, a=[1]),
        "ordered": collections.OrderedDict(b=1, a=2),
        "keys": {1: 1, (1, 2): 2, None: 3, pathlib.PurePosixPath("a"): 4, np.int64(7): 5},
        "args": argparse.Namespace(lr=0.1, inner=types.SimpleNamespace(order=np.arange(2))),
        "arrays": [np.arange(3), np.array(["a"]), np.zeros((0, 2)), np.array(2.0), np.float32(1)],
        "dates": [datetime.date(2020, 1, 2), datetime.timedelta(3), np.datetime64("2020-01")],
        "torch": [torch.Size([1]), torch.bfloat16, torch.device("cpu"), torch.strided],
        "generators": (random.Random(0).getstate(), np.random.RandomState(0).get_state()),
        "objects": {"config": Config(Color.RED, torch.ones(2)), "point": Point(1, 2)},
        "empty": [{}, [], ()],
    }


def _described(value):
    """Every type and value in it, in a form that `==` compares."""
    if isinstance(value, LazyTensor | torch.Tensor):
        inside = _described(value.numpy())
    elif isinstance(value, np.ndarray):
        inside = value.dtype, value.shape, value.tobytes()
    elif isinstance(value, Opaque):
        parts = [value.args, value.state, value._kwargs, value._items, value._elements]
        inside = value.name, _described(parts)
    elif tree.is_container(value):
        inside = [(repr(key), _described(child)) for key, child in tree.children(value)]
        inside += [getattr(value, name, None) for name in ("maxlen", "default_factory")]
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace | Config):
        inside = _described(vars(value))
    else:
        inside = sorted(map(repr, value)) if isinstance(value, set) else repr(value)
    return LazyTensor if isinstance(value, LazyTensor) else type(value), inside


def _loaded(path):
    reshard.load(path, state := dict.fromkeys(_values()), allow=_ALLOW)
    return state


@pytest.mark.parametrize("as_is", [False, True])
@pytest.mark.parametrize("save", [lambda path, state: torch.save(state, path), reshard.save])
def test_every_kind_of_value_through_a_chain_of_conversions(tmp_path, save, as_is):
    save(source := tmp_path / "source", {"model": {"a.weight": torch.ones(9, 9)}, **_values()})
    for name in ("a.pt", "b", "c", "d.pt", "e.pt"):
        done = reshard.convert(source, source := tmp_path / name, as_is=as_is)
        assert done.replaced["args"] == "argparse.Namespace"
        for key, value in _loaded(source).items():
            assert _described(value) == _described(_values()[key]), (name, key)
        assert reshard.verify(source).ok
    assert torch.load(source, weights_only=True)["args"]["lr"] == 0.1
    dcp.load(stock := {"args": None}, checkpoint_id=tmp_path / "c")
    assert stock["args"]["lr"] == 0.1
    with pytest.raises(reshard.UnsupportedError, match="allow="):
        reshard.load(source, {"objects": None})


@pytest.mark.parametrize("case", cases(), ids=str)
def test_the_corpus_as_it_is_stored(case, tmp_path):
    source = reshard.open(case.path)
    readable = {}
    for key in source:
        try:
            readable[key] = _described(source[key])
        except reshard.ReshardError:  # it needs hints
            continue
    size = source._source.index.world_size or 1
    for name in _OUTPUTS if readable else ():
        reshard.convert(source, tmp_path / name, as_is=True, only=map(str, readable))
        found = reshard.open(tmp_path / name)
        assert {key: _described(found[key]) for key in found} == readable
        assert (found._source.index.world_size or 1) == size


def _own(position):
    return {"data": reshard.PerRank(position), "rng": reshard.RNG()}


def _save_own(path):
    torch.manual_seed(dist.get_rank())
    own = _own({"at": 40 + dist.get_rank(), "order": np.arange(2 + dist.get_rank())})
    reshard.save(path, {"model": {"w": torch.ones(2, 2)}, "same": 7, **own})


def _resume_own(path):
    expected = torch.manual_seed(dist.get_rank()).get_state()
    torch.manual_seed(99)
    reshard.load(path, state := _own(None) | {"same": reshard.PerRank(0)})
    assert torch.equal(torch.get_rng_state(), expected) and state["same"].value == 7
    return state["data"].value["at"], state["data"].value["order"].tolist()


@pytest.mark.parametrize("name", _OUTPUTS)
def test_each_rank_gets_its_own_again(ranks, tmp_path, name):
    ranks(2).run(_save_own, tmp_path / "source")
    reshard.convert(tmp_path / "source", tmp_path / name)
    assert ranks(2).run(_resume_own, tmp_path / name) == [(40, [0, 1]), (41, [0, 1, 2])]


@pytest.mark.parametrize("name", _OUTPUTS)
def test_weights_that_were_arrays_load_as_arrays(tmp_path, name):
    torch.save({"model": {"a.weight": np.eye(2)}}, tmp_path / "source.pt")
    reshard.convert(tmp_path / "source.pt", tmp_path / name)
    reshard.load(tmp_path / name, state := {"model": None})
    assert _described(state["model"]["a.weight"]) == _described(np.eye(2))


@pytest.mark.filterwarnings("ignore")
def test_sparse_and_quantized_tensors_stay_tensors(tmp_path):
    dense, scales = torch.eye(3), torch.tensor([0.1, 0.2, 0.5])
    weights = {
        "a.weight": dense,
        "a.coo": dense.to_sparse(),
        "a.csr": dense.to_sparse_csr(),
        "a.codes": torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8)[1:],
        "a.rows": torch.quantize_per_channel(dense, scales, torch.arange(3), 0, torch.qint8),
    }
    torch.save({"model": weights}, tmp_path / "source.pt")
    reshard.convert(tmp_path / "source.pt", tmp_path / "out")
    assert reshard.convert(tmp_path / "out", tmp_path / "out.pt").replaced == {}
    for name, found in torch.load(tmp_path / "out.pt", weights_only=True)["model"].items():
        assert (found.layout, found.dtype) == (weights[name].layout, weights[name].dtype)
        plain = torch.dequantize if found.is_quantized else torch.Tensor.to_dense
        assert torch.equal(plain(found), plain(weights[name]))


def test_the_recorded_types_do_not_outlive_an_edit(tmp_path):
    state = {"w": torch.ones(2, 2), "args": argparse.Namespace(lr=0.1, note="private")}
    torch.save(state | {"order": np.arange(50_000)}, tmp_path / "source.pt")
    reshard.convert(tmp_path / "source.pt", out := tmp_path / "out.pt", as_is=True)
    assert out.stat().st_size < 410_000  # the array is stored once
    edited = torch.load(out)
    edited["args"]["lr"] = 0.5
    torch.save(edited, tmp_path / "saved.pt")
    with (
        zipfile.ZipFile(out) as old,
        zipfile.ZipFile(tmp_path / "saved.pt") as new,
        zipfile.ZipFile(tmp_path / "patched.pt", "w") as patched,
    ):
        for name in old.namelist():
            is_edited = name.endswith("data.pkl")
            patched.writestr(name, new.read("saved/data.pkl") if is_edited else old.read(name))
    for name in ("saved.pt", "patched.pt"):
        assert reshard.open(tmp_path / name)["args"] == {"lr": 0.5, "note": "private"}
    reshard.drop(out, "args")
    assert b"private" not in out.read_bytes()
    assert _described(reshard.open(out)["order"]) == _described(np.arange(50_000))


@pytest.mark.parametrize("as_is", [False, True])
def test_a_cast_leaves_counters(tmp_path, as_is):
    def weights():
        numbers = {"scale": 0.3, "mask": -1e4, "n": 1001.0, "a.step": 4.0}
        return {"a.weight": torch.ones(2, 2)} | {k: torch.tensor(v) for k, v in numbers.items()}

    rest = {
        "step": torch.tensor(4.0),
        "progress": {"tokens": torch.tensor([1e9], dtype=torch.float64), "loss": torch.rand(3)},
        "optimizer": {"state": {0: {"step": torch.tensor(4.0)}}, "param_groups": [{"params": [0]}]},
    }
    torch.save({"model": weights(), "ema": weights(), **rest}, tmp_path / "source.pt")
    options = {"as_is": True} if as_is else {"at": "model"}
    done = reshard.convert(tmp_path / "source.pt", tmp_path / "out.pt", dtype="bf16", **options)
    found = torch.load(tmp_path / "out.pt")
    for entry in ("model", "ema")[: 1 + as_is]:
        assert [t.dtype for t in found[entry].values()] == [torch.bfloat16] * 3 + [
            torch.float32
        ] * 2
    torch.testing.assert_close({key: found[key] for key in rest}, rest, rtol=0, atol=0)
    assert any(note.startswith("Counters were not cast: n") for note in done.notes)


def _with_a_metric():
    model = torch.nn.ModuleDict({"head": torch.nn.Linear(2, 2), "seen": torchmetrics.CatMetric()})
    model.seen.persistent(True)
    return model


@pytest.mark.parametrize("at", [None, "model"])
@pytest.mark.parametrize("name", _OUTPUTS)
def test_a_list_that_a_module_saves_stays_one_value(tmp_path, name, at):
    saved, fresh = _with_a_metric(), _with_a_metric()
    for values in torch.rand(3, 2):
        saved.seen.update(values)
    reshard.save(tmp_path / "source", {"model": saved})
    reshard.convert(tmp_path / "source", tmp_path / name, at=at)
    assert list(reshard.open(tmp_path / name)["model"]) == list(saved.state_dict())
    reshard.load(tmp_path / name, fresh)
    assert torch.equal(torch.cat(fresh.seen.value), torch.cat(saved.seen.value))


def test_safetensors_gets_each_tensor_of_a_list(tmp_path):
    items = [torch.rand(2), torch.rand(3)]
    torch.save({"model": {"head.weight": torch.rand(2, 2), "seen.value": items}}, tmp_path / "a.pt")
    assert not reshard.convert(tmp_path / "a.pt", tmp_path / "b.safetensors").left_out
    found = reshard.open(tmp_path / "b.safetensors")
    assert all(torch.equal(found[f"seen.value.{n}"].torch(), one) for n, one in enumerate(items))
