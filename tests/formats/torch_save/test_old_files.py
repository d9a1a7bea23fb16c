"""What torch 0.1 to 0.3 wrote. Each file is built by hand, and `torch.load` says what it holds."""

import copyreg
import io
import pickle
import struct
import tarfile

import pytest
import torch
from samples import assert_read_as

import reshard

pytestmark = pytest.mark.filterwarnings("ignore")
_DATA = torch.arange(12.0)
_SYSTEM = {"protocol_version": 1001, "little_endian": True, "type_sizes": {}}


class Outside:
    """Pickles as a reference to something outside the pickle."""

    def __init__(self, reference):
        self.reference = reference


class Reduced:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce_ex__(self, protocol):
        return self.reduced


class Pickler(pickle.Pickler):
    def persistent_id(self, value):
        return value.reference if isinstance(value, Outside) else None


def _pickled(*values):
    out = io.BytesIO()
    for value in values:
        Pickler(out, 2).dump(value)
    return out.getvalue()


def _bytes(tensor):
    return struct.pack("<q", tensor.numel()) + tensor.numpy().tobytes()


def _variable(cls, data):
    return Reduced(cls, (), (data, None, None, True, False))


def _assert_read_as_by_torch(path):
    expected = torch.load(path, weights_only=False)
    assert_read_as(reshard.open(path), {key: value.detach() for key, value in expected.items()})


def test_old_classes_and_parts_of_storages(tmp_path):
    whole = Outside(("storage", torch.FloatStorage, "7", "cpu", 12, None))
    part = Outside(("storage", torch.FloatStorage, "7", "cpu", 12, ("8", 4, 6)))
    matrix = Reduced(torch._utils._rebuild_tensor, (whole, 1, (2, 3), (1, 2)))
    parameter = _variable(torch.nn.Parameter, matrix)
    saved = {
        "parameter": parameter,
        "tied": parameter,
        "variable": _variable(torch.autograd.Variable, matrix),
        "by class": Reduced(torch.Tensor, (), (whole, 2, (3,), (2,))),
        "in a part": Reduced(torch._utils._rebuild_tensor, (part, 1, (2, 2), (2, 1))),
    }
    magic = torch.serialization.MAGIC_NUMBER
    data = _pickled(magic, 1001, _SYSTEM, saved, ["7"]) + _bytes(_DATA)
    for cls in (b"torch\nTensor\n", b"torch\nFloatTensor\n"):
        (tmp_path / "a.pth").write_bytes(data.replace(b"torch\nTensor\n", cls))
        _assert_read_as_by_torch(tmp_path / "a.pth")


def test_a_parameter_that_was_made_by_new(tmp_path, monkeypatch):
    def reduced(self, protocol):
        return copyreg.__newobj__, (type(self),), (self.data, None, None, True, False)

    monkeypatch.setattr(torch.nn.Parameter, "__reduce_ex__", reduced)
    torch.save(dict.fromkeys("ab", torch.nn.Parameter(_DATA)), tmp_path / "a.pth")
    _assert_read_as_by_torch(tmp_path / "a.pth")


def _tar(path, mtime):
    def view(key, storage, offset, sizes, strides):
        layout = struct.pack(f"<q{2 * len(sizes) + 1}q", len(sizes), *sizes, *strides, offset)
        return _pickled((key, storage, None)) + layout

    counts = torch.arange(300)
    saved = {"weight": _variable(torch.nn.Parameter, Outside("11")), "bias": Outside("12")}
    members = {
        "sys_info": _pickled(_SYSTEM),
        "pickle": _pickled(saved | {"counts": Outside("13")}),
        "tensors": _pickled(3)
        + view(11, 1, 2, (2, 3), (1, 2))
        + view(12, 3, 1, (2,), (1,))
        + view(13, 2, 0, (300,), (1,)),
        "storages": _pickled(2, (2, "cpu", torch.LongStorage))
        + _bytes(counts)
        + _pickled((1, "cpu", torch.FloatStorage))
        + _bytes(_DATA)
        + _pickled([(3, 1, 8, 4)]),
    }
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), mtime
            archive.addfile(member, io.BytesIO(data))
    return path


@pytest.mark.parametrize("mtime", [1, 1.5], ids=["plain headers", "extended headers"])
def test_a_tar_archive(tmp_path, mtime):
    _assert_read_as_by_torch(_tar(tmp_path / "a.pth", mtime))


def test_a_tar_archive_that_is_cut_short(tmp_path):
    data = _tar(tmp_path / "a.pth", 1).read_bytes()
    for length in range(600, len(data.rstrip(b"\0")), 211):
        (tmp_path / "a.pth").write_bytes(data[:length])
        with pytest.raises(reshard.DamageError, match="cut short"):
            reshard.open(tmp_path / "a.pth")


@pytest.mark.parametrize("kind", [int, str, range, ValueError])
def test_allow_takes_what_python_2_called_otherwise(tmp_path, kind):
    torch.save({"kind": kind}, tmp_path / "a.pt")
    assert reshard.open(tmp_path / "a.pt", allow=[kind])["kind"] is kind
