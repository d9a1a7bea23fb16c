"""safetensors files, written by their own library or byte by byte."""

import json

import pytest
import safetensors.torch
import tinylm
import torch
from samples import assert_read_as, every_dtype

import reshard
from reshard.formats.safetensors import DTYPES


def _by_hand(path, header, body=b"\0" * 8):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)
    return path


def _entry(start=0, stop=8, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def test_every_dtype_and_odd_shapes(tmp_path):
    saved = every_dtype(DTYPES.values())
    saved |= {"scalar": torch.tensor(3), "empty": torch.ones(0, 4), "é/\n": torch.ones(1)}
    safetensors.torch.save_file(saved, tmp_path / "a.safetensors", {"format": "pt"})
    assert_read_as(reshard.open(tmp_path / "a.safetensors"), saved)


def test_a_header_longer_than_the_first_read(tmp_path):
    saved = {f"layers.{n}.weight": torch.tensor([n]) for n in range(1000)}
    safetensors.torch.save_file(saved, tmp_path / "a.bin")
    assert_read_as(reshard.open(tmp_path / "a.bin"), saved)


def test_save_model_records_its_ties(tmp_path):
    model = tinylm.build(tied=True)
    safetensors.torch.save_model(model, tmp_path / "a.safetensors")
    assert_read_as(reshard.open(tmp_path).model, model.state_dict())


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"a": _entry(), "b": _entry(4, 12)}, "overlaps"),
        ({"a": _entry(4, 12)}, "gap"),
        ({"a": _entry(shape=[3])}, "do not match"),
        ({"a": _entry(shape=[-1, -2])}, "shape"),
        ({"a": _entry(dtype="F6_E2M3")}, "F6_E2M3"),
        ({"a": _entry(0, 1, [3], "F4")}, "do not match"),
        ('{"a": {}, "a": {}}', "twice"),
        ('{"a": ', "not a valid safetensors"),
    ],
)
def test_a_wrong_header_is_refused(tmp_path, header, cause):
    with pytest.raises(reshard.ReshardError, match=rf"a\.safetensors.*{cause}"):
        reshard.open(_by_hand(tmp_path / "a.safetensors", header))


def test_a_cut_file_keeps_what_lies_before_the_cut(tmp_path):
    checkpoint = reshard.open(_by_hand(tmp_path / "a", {"a": _entry(), "b": _entry(8, 16)}))
    assert "cut short by 8 bytes" in str(checkpoint._source.index.problems[0])
    assert checkpoint["a"].numpy().tolist() == [0, 0]
    with pytest.raises(reshard.DamageError, match=r"cut short.* b lies"):
        checkpoint["b"].numpy()
