"""What reshard writes is standard DCP: stock torch is the judge here."""

import os
import shutil
import threading
import zipfile
from io import BytesIO
from pathlib import Path

import layouts
import live
import numpy as np
import pytest
import stored
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import reshard
from reshard.core import dtypes
from reshard.formats.dcp import data_files, holdings, plan
from reshard.storage.local import LocalPlace

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def _stock(path, target):
    dcp.load(target, checkpoint_id=path)
    return target


def _metadata(path):
    return dcp.FileSystemReader(path).read_metadata()


def _bits(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).tolist()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_and_odd_shapes(tmp_path):
    def made(name, fill):
        data = fill(6 * dtypes.BY_NAME[name].itemsize, dtype=torch.uint8) % 2
        return data.view(getattr(torch, name)).view(2, 3)

    names = [name for name in dtypes.BY_NAME if hasattr(torch, name)]
    if torch.__version__ < "2.9":  # it cannot copy this type
        names.remove("float4_e2m1fn_x2")
    state = {name: made(name, torch.arange) for name in names}
    grid = torch.arange(24.0).view(2, 3, 4)
    state |= {"scalar": grid[1, 1, 1], "empty": grid[:, :0], "strided": grid.permute(2, 0, 1)[::2]}
    state["expanded"] = grid[0, 0].expand(3, 4)
    reshard.save(tmp_path, state)
    target = {name: made(name, torch.zeros) for name in names}
    target |= {key: torch.zeros(state[key].shape) for key in state.keys() - target.keys()}
    _stock(tmp_path, target)
    assert {key: _bits(v) for key, v in target.items()} == {
        key: _bits(v) for key, v in state.items()
    }


def _assorted():
    return {
        "weights": [torch.ones(2), {"inner": torch.arange(3)}],
        "ids": {0: {"step": torch.tensor(1.0)}, 1: {"note": "é"}},
        "groups": [{"lr": 0.1, "betas": (0.9, 0.99), "params": [0, 1], "none": None}],
        "blob": b"\0\xff",
        "pair": (torch.ones(1), 2**70),
        "a/../b c": 1,
    }


def test_keys_paths_and_values_are_those_that_stock_would_write(tmp_path):
    reshard.save(tmp_path / "ours", _assorted())
    dcp.save(_assorted(), checkpoint_id=tmp_path / "stock")
    ours, stock = _metadata(tmp_path / "ours"), _metadata(tmp_path / "stock")
    assert ours.planner_data == stock.planner_data
    assert ours.storage_data.keys() == stock.storage_data.keys()
    for name in ("ours", "stock"):
        dcp_to_torch_save(tmp_path / name, tmp_path / f"{name}.pt")
    got, expected = (
        dict(sorted(torch.load(tmp_path / f"{n}.pt").items())) for n in ("ours", "stock")
    )
    assert repr(sorted(stored.flat(got).items(), key=str)) == repr(
        sorted(stored.flat(expected).items(), key=str)
    )


@pytest.mark.parametrize("order", [1, -1])
def test_keys_that_flattening_confuses(tmp_path, order):
    pairs = [
        ("a.b", torch.tensor(1)),
        ("a", {"b": torch.tensor(2), "b#": 3}),
        ("n", {1: 4, "1": 5}),
    ]
    reshard.save(tmp_path, dict(pairs[::order]) | {"other": torch.tensor(6)})
    opened = reshard.open(tmp_path)
    assert (opened["a.b"].numpy(), opened["a"]["b"].numpy(), opened["a"]["b#"]) == (1, 2, 3)
    assert opened["n"] == {1: 4, "1": 5}
    assert len(_metadata(tmp_path).state_dict_metadata) == 6
    assert _stock(tmp_path, {"other": torch.tensor(0)})["other"] == 6


def test_a_key_names_no_file_outside_the_folder_and_no_two_share_one(tmp_path):
    keys = ["../up", "/abs", "", ".", ".metadata", "Model", "model", "x" * 400, "\0\n", 1, "1"]
    values = {key: {"w": np.full(1, n)} for n, key in enumerate(keys)}
    stored.save(tmp_path / "c", values)
    assert os.listdir(tmp_path) == ["c"] and stored.read(tmp_path / "c") == stored.flat(values)
    assert len({name.lower() for name in os.listdir(tmp_path / "c")}) == len(keys) + 1


def test_each_item_is_a_sound_zip_and_large_tensors_are_cut_up(tmp_path, monkeypatch):
    monkeypatch.setattr(holdings, "CHUNK_BYTES", 100)
    monkeypatch.setattr(data_files, "_FILE_BYTES", (300, 300))
    weight = torch.arange(210.0).view(3, 2, 35)
    reshard.save(tmp_path, {"w": weight, "v": 1})
    items = _metadata(tmp_path).storage_data.values()
    assert len(items) == 13 and len(os.listdir(tmp_path / "w")) > 2
    for item in items:
        data = (tmp_path / item.relative_path).read_bytes()[item.offset :][: item.length]
        assert zipfile.ZipFile(BytesIO(data)).testzip() is None
    assert torch.equal(_stock(tmp_path, {"w": torch.zeros(3, 2, 35)})["w"], weight)
    assert torch.equal(reshard.open(tmp_path)["w"][:, 1, 20:30].torch(), weight[:, 1, 20:30])


def test_the_model_loads_once_the_optimizers_folder_is_deleted(tmp_path):
    reshard.save(tmp_path, state := live.trained(tied=True))
    shutil.rmtree(tmp_path / "optimizer")
    ours, theirs = (live.build(seed=1, tied=True) for _ in range(2))
    reshard.load(tmp_path, {"model": ours["model"]})
    _stock(tmp_path, {"model": theirs["model"].state_dict()})
    for loaded in (ours, theirs):
        live.assert_same(loaded["model"].state_dict(), state["model"].state_dict())
    with live.refused(ours, "optimizer/__0_0", "missing", kind=reshard.DamageError):
        reshard.load(tmp_path, ours)


def _into_stock(path, saved_as, loaded_as):
    reshard.save(path, saved := live.trained(saved_as))
    fresh = live.build(loaded_as, seed=1)
    weights, moments = get_state_dict(fresh["model"], fresh["optimizer"])
    target = _stock(path, {"model": weights, "optimizer": moments})
    set_state_dict(
        *fresh.values(), model_state_dict=target["model"], optim_state_dict=target["optimizer"]
    )
    live.assert_same(layouts.gather(*fresh.values()), live.values(saved))


@pytest.mark.parametrize(("saved_as", "loaded_as"), [("fsdp2", "ddp"), ("ddp", "fsdp2")])
def test_stock_resumes_from_what_ranks_wrote(ranks, tmp_path, saved_as, loaded_as):
    ranks(2).run(_into_stock, tmp_path, saved_as, loaded_as)


def _save_replicas(path):
    reshard.save(path, {"model": {f"w{n}": torch.full((1000,), n) for n in range(8)}})


def test_replicas_are_written_once_and_spread_over_the_ranks(ranks, tmp_path):
    ranks(2).run(_save_replicas, tmp_path)
    first, second = map(len, stored.files(tmp_path / "model").values())
    assert first == second < 4 * 9000


def _misdeclared(path, offsets):
    shards = {"w": ((4,), (offsets[dist.get_rank()],))}
    with pytest.raises(reshard.MismatchError) as caught:
        reshard.save(path, {"w": torch.ones(2)}, shards=shards)
    return str(caught.value)


@pytest.mark.parametrize(("offsets", "words"), [((0, 0), "hole"), ((0, 1), "overlaps")])
def test_parts_that_do_not_make_up_a_tensor_are_not_committed(ranks, tmp_path, offsets, words):
    (error,) = set(ranks(2).run(_misdeclared, tmp_path, offsets))
    assert words in error and stored.files(tmp_path) == {}


def test_a_layout_is_planned_once_and_a_changed_one_again(tmp_path, monkeypatch):
    made, real = [], plan.make
    monkeypatch.setattr(plan, "make", lambda *args: made.append(1) or real(*args))
    for version, rows, plans in ((1, 71, 1), (2, 71, 1), (3, 72, 2), (4, 71, 2)):
        stored.save(tmp_path, stored.state(version, rows))
        assert stored.read(tmp_path) == stored.flat(stored.state(version, rows))
        assert len(made) == plans


def test_a_save_removes_no_file_that_is_not_this_checkpoints(tmp_path):
    folder = tmp_path / "c"
    stored.save(folder, stored.state(1))
    stored.save(folder / "nested", stored.state(2))
    stored.save(tmp_path / "other", {"linked": {"w": np.ones(1)}})
    dcp.save({"w": torch.ones(1)}, checkpoint_id=folder / "stock")
    shutil.copytree(folder / "model", folder / "model-backup")
    (folder / "linked").symlink_to(tmp_path / "other/linked")
    ours = ("c/model/__", "c/optimizer/__", "c/step/__", "c/.metadata")
    for name in ("config.json", "model/weights.distcp", "metadata.tmp", "optimizer/.keep"):
        (folder / name).write_text("mine")

    def foreign():
        return {k: data for k, data in stored.files(tmp_path).items() if not k.startswith(ours)}

    before = foreign()
    stored.save(folder, {"model": {"w": np.zeros(1)}})
    assert foreign() == before and not (folder / "step").exists()


def test_a_file_in_the_way_is_left_alone(tmp_path):
    (tmp_path / "c").mkdir()
    (tmp_path / "c/model").write_text("mine")
    for path in (tmp_path / "c", tmp_path / "c/model"):
        with pytest.raises(reshard.StorageError, match="c/model"):
            stored.save(path, stored.state(1))
    assert stored.files(tmp_path) == {"c/model": b"mine"}


def test_saves_that_race_leave_one_of_them_whole(tmp_path):
    def attempt(version, won):
        try:
            stored.save(tmp_path, stored.state(version))
            won.append(stored.flat(stored.state(version)))
        except reshard.StorageError:
            pass  # the winner revoked its claim

    for _ in range(10):
        won = []
        threads = [threading.Thread(target=attempt, args=(n, won)) for n in range(3)]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
        assert stored.read(tmp_path) in won


def test_a_commit_that_lands_late_is_whole(tmp_path, monkeypatch):
    """As on Azure, the move has read its draft when another save takes over and commits."""
    move = LocalPlace.move

    def late(draft, target):
        data = draft.afresh().read()
        monkeypatch.setattr(LocalPlace, "move", move)
        stored.save(tmp_path, stored.state(2))
        assert stored.read(tmp_path) == stored.flat(stored.state(2))
        Path(target.path).write_bytes(data)

    monkeypatch.setattr(LocalPlace, "moves_at_once", False)
    monkeypatch.setattr(LocalPlace, "move", late)
    stored.save(tmp_path, stored.state(1))
    assert stored.read(tmp_path) == stored.flat(stored.state(1))
    stored.save(tmp_path, stored.state(3))
    assert len(list(tmp_path.glob("model/*"))) == 1
