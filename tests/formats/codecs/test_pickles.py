"""Pickled values: plain data comes back, and all else stays inert unless it is allowed."""

import argparse
import collections
import dataclasses
import datetime
import enum
import pathlib
import pickle
import sys
import types

import numpy as np
import pytest
import torch

import reshard
from reshard.formats.codecs.pickle_reader import unpickle

every_protocol = pytest.mark.parametrize("protocol", range(6))
PLAIN = [
    [None, True, False, 0, -1, 255, 65536, -(2**31), 2**200, -0.0, 1e300, float("inf"), 2 - 3j],
    ["", "é\n\\'\U0001f600", "x" * 300, b"", b"\0\xff" * 200, bytearray(b"\x80")],
    [(), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4), {1, 2}, frozenset({(1, "a")}), range(1, 9, 2)],
    {1: "a", "1": "b", (1, 2): {}, None: [], 0.5: slice(1, None)},
    [collections.OrderedDict(b=1, a=2), collections.Counter("aab"), collections.deque([1], 4)],
    [collections.defaultdict(list, a=[1]), collections.defaultdict(int)],
    [argparse.Namespace(lr=0.1), types.SimpleNamespace(a=[1]), pathlib.Path("/a/b")],
    [datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.timezone.utc), datetime.timedelta(1, 2, 3)],
    [datetime.date(2020, 1, 2), datetime.time(1, 2), pathlib.PureWindowsPath("C:/a")],
    [np.float32(0.1), np.int64(-3), np.bool_(True), np.str_("a"), np.dtype("float16")],
    [np.arange(6).reshape(2, 3).T, np.zeros((0, 2)), np.array(["a", "bc"]), np.array([1, None])],
    [np.datetime64("2020-01-02"), np.random.RandomState(0).get_state()],
]


@every_protocol
@pytest.mark.parametrize("value", PLAIN, ids=range(len(PLAIN)))
def test_plain_data(value, protocol):
    assert repr(unpickle(pickle.dumps(value, protocol), "a.pkl")) == repr(value)


def _opened(value, folder, protocol=2, **options):
    torch.save({"value": value}, folder / "a.pt", pickle_protocol=protocol)
    return reshard.open(folder / "a.pt", **options)["value"]


def test_torchs_small_values(tmp_path):
    saved = [torch.bfloat16, torch.Size([2, 3]), torch.device("cuda", 1), torch.strided]
    assert repr(_opened(saved, tmp_path)) == repr(saved)


@dataclasses.dataclass
class Config:
    lr: float
    inner: object = None


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    size: int


class Colour(enum.Enum):
    RED = 1


class Steps(list):
    pass


Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize("protocol", range(2, 6))
def test_a_class_is_rebuilt_only_if_allowed(tmp_path, protocol):
    saved = Config(0.1, [Slotted(3), Colour.RED, Point(1, 2), Steps([4])])
    record = _opened(saved, tmp_path, protocol)
    assert isinstance(record, reshard.Opaque) and record.name.endswith(".Config")
    assert record.lr == record["lr"] == 0.1
    partly = _opened(saved, tmp_path, protocol, allow=[Config])
    assert type(partly) is Config and {type(item) for item in partly.inner} == {reshard.Opaque}
    assert (
        _opened(saved, tmp_path, protocol, allow=[Config, Slotted, Colour, Point, Steps]) == saved
    )


def test_load_names_the_class_to_allow(tmp_path):
    torch.save({"config": Config(0.5)}, tmp_path / "a.pt")
    state = {"config": Config(0.1)}
    with pytest.raises(reshard.UnsupportedError, match=r"allow=\[Config\]"):
        reshard.load(tmp_path / "a.pt", state)
    reshard.load(tmp_path / "a.pt", state, allow=[Config])
    assert state["config"] == Config(0.5)


def test_an_object_that_refers_to_itself(tmp_path):
    saved = Config(0.1)
    saved.inner = [saved]
    assert _opened(saved, tmp_path).lr == 0.1
    rebuilt = _opened(saved, tmp_path, allow=[Config])
    assert rebuilt.inner[0] is rebuilt


@pytest.mark.parametrize(
    "program",
    [
        "cos\nmkdir\n(V{mark}\ntR.",
        "(V{mark}\nios\nmkdir\n.",
        "(cos\nmkdir\nV{mark}\no.",
        "cbuiltins\neval\n(Vopen('{mark}', 'w')\ntR.",
        "cbuiltins\ngetattr\n(cpathlib\nPath\nVmkdir\ntR(cpathlib\nPath\n(V{mark}\ntRtR.",
        "cbuiltins\ngetattr\n(cpathlib\nPath\n(V{mark}\ntRVmkdir\ntR)R.",
        "cfunctools\npartial\n(cos\nmkdir\nV{mark}\ntR)R.",
        "ccopyreg\n_reconstructor\n(cio\nFileIO\ncio\nFileIO\nV{mark}\ntR.",
        "ccollections\ndefaultdict\n(cmarker_module\nf\ntR.",
        "c_codecs\nencode\n(Va\nVmarker_module\ntR.",
        "cmarker_module\nf\n)R.",
    ],
)
def test_no_pickle_runs_code(program, tmp_path, monkeypatch):
    mark = tmp_path / "ran"
    (tmp_path / "marker_module.py").write_text(f"open({str(mark)!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "a.pkl").write_bytes(b"\x80\x02" + program.format(mark=mark).encode())
    assert isinstance(reshard.open(tmp_path / "a.pkl")["value"], reshard.Opaque)
    assert not mark.exists() and "marker_module" not in sys.modules


@pytest.mark.filterwarnings("error")
def test_save_warns_only_of_what_would_stay_opaque(tmp_path):
    reshard.save(tmp_path / "a", {"plain": tuple(PLAIN), "torch": (torch.float16, torch.Size([1]))})
    with pytest.warns(UserWarning, match="Config"):
        reshard.save(tmp_path / "b", {"config": Config(0.1)})
