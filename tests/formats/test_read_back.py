"""No writer commits what the reader would refuse."""

import argparse
import functools

import pytest
import stored
import torch

import reshard
from reshard.core import limits
from reshard.formats.safetensors import writer as safetensors_writer

pytestmark = pytest.mark.filterwarnings("ignore:.*not plain data")


class _Link:
    def __init__(self, inner):
        self.inner = inner


def _nested(wrap, depth):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), 0)


_LONG = 1 << 8 * limits.INTEGER_BYTES
_BEYOND = {
    "dimensions": lambda: torch.ones([1] * (limits.DIMENSIONS + 1)),
    "dimensions in a value": lambda: (torch.ones([1] * (limits.DIMENSIONS + 1)),),
    "bytes of a tensor": lambda: torch.ones(0, limits.TENSOR_BYTES),
    "integer": lambda: _LONG,
    "integer in a list": lambda: [1, -_LONG * 2],
    "integer in an object": lambda: argparse.Namespace(n=_LONG),
    "integer in a key": lambda: {(_LONG,): 1},
    "dicts": lambda: _nested(lambda inner: {"a": inner}, limits.NESTING + 2),
    "tuples": lambda: _nested(lambda inner: (inner,), limits.NESTING + 2),
    "objects": lambda: _nested(_Link, limits.NESTING + 2),
    "hashes": lambda: {n * ((1 << 61) - 1) for n in range(limits.COLLISIONS + 2)},
}
_WRITERS = {
    "save": reshard.save,
    "save_async": lambda path, state: reshard.save_async(path, state).result(),
    "dcp": lambda path, state: _convert(path, state, "dcp"),
    "torch": lambda path, state: _convert(path, state, "torch"),
}


def _convert(path, state, to):
    reshard.convert(state, path, to, as_is=True, force=True)


@pytest.mark.parametrize("writer", _WRITERS)
@pytest.mark.parametrize("kind", _BEYOND)
def test_a_value_beyond_a_limit_is_refused_and_the_old_checkpoint_stays(tmp_path, kind, writer):
    _WRITERS[writer](tmp_path / "c", {"w": torch.ones(2), "extra": 0})
    before = stored.files(tmp_path)
    with pytest.raises(reshard.UnsupportedError, match="over reshard's limit"):
        _WRITERS[writer](tmp_path / "c", {"w": torch.zeros(2), "extra": _BEYOND[kind]()})
    assert stored.files(tmp_path) == before


@pytest.mark.parametrize("writer", _WRITERS)
def test_values_at_the_limits_come_back(tmp_path, writer):
    state = {"t": torch.ones([1] * limits.DIMENSIONS), "n": _LONG // 2 - 1}
    _WRITERS[writer](tmp_path / "c", state | {"deep": _nested(lambda inner: [inner], 90)})
    reshard.load(tmp_path / "c", found := dict.fromkeys([*state, "deep"]))
    assert torch.equal(found["t"], state["t"]) and found["n"] == state["n"]
    assert found["deep"] == _nested(lambda inner: [inner], 90)


def test_a_tensor_as_a_key_does_not_spoil_the_index(tmp_path):
    with pytest.raises(reshard.UnsupportedError, match="by tensor: this dict has tensors as keys"):
        reshard.save(tmp_path / "c", {"by tensor": {torch.ones(1): 1}})
    with pytest.raises(reshard.UnsupportedError, match="could not be read back"):
        reshard.save(tmp_path / "c", {"by tensor": {(torch.ones(1), 0): 1}})


@pytest.mark.parametrize("to", ["safetensors", "hf"])
def test_safetensors_keeps_to_its_readers_limits(tmp_path, to, monkeypatch):
    _convert(tmp_path / "c", {"w": torch.ones(2)}, to)
    before = stored.files(tmp_path)
    monkeypatch.setattr(safetensors_writer, "_HEADER_BYTES", 1000)
    for state in ({"w": _BEYOND["dimensions"]()}, {"w" * 1000: torch.ones(1)}):
        with pytest.raises(reshard.UnsupportedError, match="could not be read back"):
            _convert(tmp_path / "c", state, to)
    assert stored.files(tmp_path) == before
