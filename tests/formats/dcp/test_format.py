"""Each version of the index, as released. These values are stated here, not taken from a run."""

import collections
import datetime
import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import reshard

_FIXTURE = Path(__file__).parents[2] / "fixtures/format-1"
_GRID = torch.arange(15.0).view(3, 5)
_WEIGHT = torch.eye(2) - 1  # after one step of 0.5 down a gradient of 2
_DTYPES = "float64 float16 bfloat16 float8_e4m3fn float8_e5m2 int8 int64 uint16 bool complex64"


def _same(got, expected):
    got = got.torch() if isinstance(got, reshard.LazyTensor) else got
    assert (got.dtype, got.shape, got.tolist()) == (
        expected.dtype,
        expected.shape,
        expected.tolist(),
    )


def test_it_opens_whole():
    found = dict(reshard.open(_FIXTURE))
    model, optimizer = found.pop("model"), found.pop("optimizer")
    assert list(model) == ["0.weight", "1.weight", "1.bias"]
    assert model["0.weight"] is model["1.weight"]
    _same(model["0.weight"], _WEIGHT)
    _same(model["1.bias"], torch.zeros(2))
    _same(optimizer["state"]["0.weight"]["momentum_buffer"], torch.full((2, 2), 2.0))
    (group,) = optimizer["param_groups"]
    assert (group["lr"], group["momentum"], group["params"]) == (0.5, 0.75, ["0.weight", "1.bias"])
    _same(found.pop("rows"), _GRID)
    _same(found.pop("columns"), _GRID)
    tensors = found.pop("dtypes")
    for name in _DTYPES.split():
        _same(tensors[name], torch.tensor([0, 1, 2]).to(getattr(torch, name)))
    shapes = found.pop("shapes")
    _same(shapes["scalar"], torch.tensor(7))
    _same(shapes["empty"], torch.zeros(0, 3))
    assert np.array_equal(found.pop("two blocks").numpy(), np.arange((512 << 10) + 3) % 251)
    ones, pair = found.pop("list")
    _same(ones, torch.ones(1))
    data, members, date, dtype, inner = found.pop("values")
    assert (pair, data, members, date) == ([1, 2], b"\0\xff", {3}, datetime.date(2001, 2, 3))
    assert repr(dtype) == "torch.float16"
    _same(inner, torch.arange(2))
    assert [value["rank"] for value in found.pop("position")] == [0, 1]
    assert len(found.pop("rng")) == 2
    assert type(found["ordered"]) is collections.OrderedDict
    assert found == {
        "keys": {1: "int", "1": "text", 2.5: "float", None: "none", (1, 2): "tuple", "é\n": "odd"},
        "a": {"b": "nested"},
        "a.b": "dotted",
        "ordered": collections.OrderedDict(z=1, y={}),
    }
    assert reshard.verify(_FIXTURE).problems == []


def _resume(path):
    rank = dist.get_rank()
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), lr=9)
    position = reshard.PerRank(None)
    state = {"model": model, "optimizer": optimizer, "position": position, "rng": reshard.RNG()}
    reshard.load(path, state)
    _same(model[1].weight, _WEIGHT)
    _same(optimizer.state[model[1].bias]["momentum_buffer"], torch.full((2,), 2.0))
    _same(position.value["seen"], torch.full((rank + 1,), rank))
    _same(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(rank)))


def test_training_resumes_from_it(ranks):
    ranks(2).run(_resume, _FIXTURE)


def _with_copies(seen):
    model = torch.nn.Linear(2, 1, bias=False)
    model.register_buffer("queue", torch.zeros(2))
    model.register_buffer("seen", torch.full((seen,), -1))
    optimizer = torch.optim.SGD(model.parameters(), lr=9)
    reshard.load(_FIXTURE.with_name("format-2"), {"model": model, "optimizer": optimizer})
    state = optimizer.state[model.weight]
    tensors = model.weight, model.queue, model.seen, state["momentum_buffer"]
    return [tensor.tolist() for tensor in tensors], state["count"]


def _own_copies():
    return _with_copies(dist.get_rank() + 1)


def test_version_2_has_each_ranks_copies(ranks):
    assert ranks(2).run(_own_copies) == [
        ([[[1, 1]], [1, 1], [0], [[3, 3]]], 1),
        ([[[1, 1]], [2, 2], [0, 1], [[4, 4]]], 2),
    ]
    with pytest.warns(UserWarning, match="buffers"):
        assert _with_copies(1) == ([[[1, 1]], [1, 1], [0], [[4, 4]]], 2)
    assert reshard.verify(_FIXTURE.with_name("format-2")).problems == []


_HEADER = struct.Struct("<3sL8sL4Q2L")


def _from_a_later_release(folder, edit=lambda facts: None, version=1):
    """A copy of the fixture, changed by following docs/files.md."""
    shutil.copytree(_FIXTURE, folder, dirs_exist_ok=True)
    data = (folder / ".metadata").read_bytes()
    opening, _, magic, _, text, table, sums, stock, _, stock_crc = _HEADER.unpack_from(data)
    facts = json.loads(data[63 : 63 + text])
    edit(facts)
    new = json.dumps(facts).encode()
    index = new + data[63 + text : -stock]
    sizes = len(new), table, sums, stock
    header = _HEADER.pack(
        opening, 56 + len(index), magic, version, *sizes, zlib.crc32(index), stock_crc
    )
    header += struct.pack("<L", zlib.crc32(header))
    (folder / ".metadata").write_bytes(header + index + data[-stock:])
    return folder


def test_a_later_release_may_add_fields_and_dtypes(tmp_path):
    def edit(facts):
        facts["more"] = {"any": "thing"}
        for item in facts["nodes"] + facts["files"]:
            item.append("more")
        next(node for node in facts["nodes"] if node[1] == "rows")[3] = "float3_new"

    opened = reshard.open(_from_a_later_release(tmp_path, edit))
    _same(opened["columns"], _GRID)
    with pytest.raises(reshard.UnsupportedError, match=r"rows has the dtype float3_new(.|\n)*pip"):
        opened["rows"]


def test_a_later_version_is_told_from_damage(tmp_path):
    with pytest.raises(reshard.UnsupportedError, match=r"version 3(.|\n)*Upgrade"):
        reshard.open(_from_a_later_release(tmp_path, version=3))


def test_a_file_name_cannot_lead_out_of_the_folder(tmp_path):
    def edit(facts):
        for file in facts["files"]:
            file[0] = f"../c/{file[0]}"

    path = _from_a_later_release(tmp_path / "c", edit)
    with pytest.raises(reshard.DamageError, match="outside its folder"):
        reshard.open(path)["rows"].numpy()
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(reshard.DamageError):
        reshard.drop(path, "rows")
    assert sorted(tmp_path.rglob("*")) == before
