"""A container of more than 10,000 plain values is one record."""

import collections
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp

import reshard

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

_COUNTS = {f"sample-{n}": n for n in range(10_001)}
_LARGE = {
    "dict": _COUNTS,
    "integer keys": {n: n / 7 for n in range(10_001)},
    "Counter": collections.Counter(_COUNTS),
    "list of dicts": [{"loss": n / 2, "at": (n, n)} for n in range(5001)],
    "dict of dicts": {n: collections.defaultdict(lambda: 0, a=n, b=[n]) for n in range(5001)},
}


def _keys(path):
    return list(dcp.FileSystemReader(path).read_metadata().state_dict_metadata)


@pytest.mark.parametrize("seen", _LARGE.values(), ids=_LARGE)
def test_it_is_one_record_beside_its_neighbours(tmp_path, seen):
    reshard.save(tmp_path, saved := {"sampler": {"epoch": 3, "seen": seen}})
    assert _keys(tmp_path) == ["sampler.epoch", "sampler.seen"]
    reshard.load(tmp_path, target := {"sampler": {"epoch": 0, "seen": type(seen)()}})
    assert target == saved and type(target["sampler"]["seen"]) is type(seen)
    dcp.load(stock := {"sampler": {"epoch": 0, "seen": None}}, checkpoint_id=tmp_path)
    assert stock == saved


def test_it_takes_the_room_that_torch_save_needs_also_after_convert(tmp_path):
    torch.save({"seen": _COUNTS}, tmp_path / "a.pt")
    reshard.convert(tmp_path / "a.pt", tmp_path / "c")
    written = sum(file.stat().st_size for file in (tmp_path / "c").rglob("*") if file.is_file())
    assert written < 1.1 * os.path.getsize(tmp_path / "a.pt")
    assert reshard.open(tmp_path / "c")["seen"] == _COUNTS


def test_our_reader_serves_a_target_that_lists_its_items(tmp_path):
    reshard.save(tmp_path, {"sampler": {"seen": _COUNTS}})
    target = {"sampler": {"seen": {"sample-7": 0}}}
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load(target, checkpoint_id=tmp_path)
    dcp.load(target, storage_reader=reshard.StorageReader(tmp_path))
    assert target["sampler"]["seen"]["sample-7"] == 7


def test_tensors_and_an_optimizers_groups_keep_their_keys(tmp_path, monkeypatch):
    monkeypatch.setattr("reshard.formats.dcp.holdings.MOST_PLAIN_RECORDS", 3)
    model = torch.nn.Linear(1, 1)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    three, four = dict.fromkeys("abc", 0), dict.fromkeys("abcd", 0)
    reshard.save(
        tmp_path, state | {"three": three, "four": four, "mixed": four | {"t": model.bias}}
    )
    assert {"optimizer.param_groups.0.lr", "three.a", "four", "mixed.t"} <= set(_keys(tmp_path))
