"""Which files make a set, in what order, and what is said when one is missing."""

import shutil

import pytest
import torch
from corpus import Case
from rank_files import assert_opens_as, assert_weights, target

import reshard
from reshard.formats import registry

TP = Case("ranks-fsdp2-tp-torch2.13-w4")
VERL = Case("ranks-fsdp2-verl-torch2.13-w4")
FLAT_VERL = Case("ranks-fsdp1-dtensor-verl-torch2.13-w2")
STATED = [
    TP,
    Case("ranks-fsdp2-tp-blocks-torch2.6-w4"),
    Case("ranks-fsdp2-tp-torch2.10-w4"),
    Case("ranks-hsdp-torch2.13-w4"),
    Case("ranks-fsdp1-shardedtensor-torch2.1-w3"),
]


def _rename(folder, names):
    for path, name in zip(sorted(folder.iterdir()), names, strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        path.rename(folder / name)


def _save_each(folder, values, name="rank{}.pt", first=0, **options):
    for rank, value in enumerate(values, first):
        torch.save(value, folder / name.format(rank), **options)


@pytest.mark.parametrize(
    "names",
    [
        ["dora", "carl", "bea.ckpt", "al.pt"],
        ["w3.pt", "w0.pt", "w2.pt", "w1.pt"],
        [f"model-0000{n}-of-00004.pt" for n in (1, 2, 3, 4)],
        [f"tp{tp}_dp{dp}.pt" for dp in (0, 1) for tp in (0, 1)],
        [f"rank{n}/state.pt" for n in range(4)],
        [f"checkpoint_{n}.pt" for n in range(4)],
        [f"step_{n}.pt" for n in range(4)],
        [f"host{n // 2}_rank{n % 2}.pt" for n in range(4)],
        ["3fa9.pt", "7cb1.pt", "e01d.pt", "0042.pt"],
    ],
    ids=lambda names: names[0],
)
def test_content_places_files_of_any_name(names, tmp_path):
    folder = TP.copy(tmp_path)
    _rename(folder, names)
    assert_opens_as(reshard.open(folder), TP.truth())


@pytest.mark.parametrize("glob", ["rank*/state.pt", "rank*"])
def test_glob_over_subfolders(glob, tmp_path):
    folder = TP.copy(tmp_path)
    _rename(folder, [f"rank{n}/state.pt" for n in range(4)])
    assert_opens_as(reshard.open(folder / glob), TP.truth())


def test_glob_takes_one_set():
    checkpoint = reshard.open(VERL.path / "model_*.pt")
    assert_weights(checkpoint, VERL.truth())
    assert checkpoint.optimizer is None


@pytest.mark.parametrize("case", STATED, ids=str)
@pytest.mark.parametrize("position", [0, 1, -1])
def test_missing_rank_is_named(case, position, tmp_path):
    paths = sorted(case.copy(tmp_path).iterdir())
    paths[position].unlink()
    with pytest.raises(reshard.DamageError, match=f"rank {position % len(paths)} is missing"):
        reshard.open(paths[0].parent)


def test_overwritten_rank_is_named_twice(tmp_path):
    folder = TP.copy(tmp_path)
    shutil.copyfile(folder / "rank_1.pt", folder / "rank_2.pt")
    with pytest.raises(reshard.DamageError, match=r"rank 1 is duplicated.*rank 2 is missing"):
        reshard.open(folder)


@pytest.mark.parametrize("name", ["rank_1 (copy).pt", "rank_4.pt"])
def test_extra_copy_of_a_rank_is_named(name, tmp_path):
    folder = TP.copy(tmp_path)
    shutil.copyfile(folder / "rank_1.pt", folder / name)
    with pytest.raises(reshard.DamageError, match="rank 1 is duplicated"):
        reshard.open(folder)


@pytest.mark.parametrize("length", [0, 2, 5000])
def test_cut_file_is_named(length, tmp_path):
    path = TP.copy(tmp_path) / "rank_2.pt"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(reshard.DamageError, match=r"rank_2\.pt"):
        reshard.open(path.parent)


def test_leftovers_of_a_larger_job_are_refused(tmp_path):
    folder = VERL.copy(tmp_path)
    for rank in range(4):
        newer = Case("ranks-fsdp2-verl-torch2.4-w2").path / f"model_world_size_2_rank_{rank}.pt"
        older = folder / f"model_world_size_4_rank_{rank}.pt"
        shutil.copyfile(newer if rank < 2 else older, tmp_path / f"rank{rank}.pt")
    with pytest.raises(reshard.DamageError, match="not all from one save"):
        reshard.open(tmp_path / "rank*.pt")


def test_one_replica_group_of_hsdp_is_enough(tmp_path):
    case = Case("ranks-hsdp-torch2.13-w4")
    folder = case.copy(tmp_path)
    for rank in (2, 3):
        (folder / f"rank_{rank}.pt").unlink()
    assert_opens_as(reshard.open(folder), case.truth())


@pytest.mark.parametrize("case", STATED, ids=str)
def test_one_file_of_a_set_asks_for_the_folder(case):
    with pytest.raises(reshard.ReshardError, match="Pass the folder"):
        reshard.open(min(case.path.iterdir()))


def test_other_files_beside_the_sets(tmp_path):
    folder = VERL.copy(tmp_path)
    model, _ = target()
    (folder / "huggingface").mkdir()
    for name in ("config.json", "fsdp_config.json", "huggingface/config.json", "log_0.txt"):
        (folder / name).write_text("{}")
    torch.save(model.state_dict(), folder / "huggingface/pytorch_model.bin")
    torch.save(model.state_dict(), folder / "merged.pt")
    torch.save({"last_epoch": 3}, folder / "scheduler.pt")
    checkpoint = reshard.open(folder, model=target())
    assert set(checkpoint) == {"model", "optim", "extra_state", "scheduler"}
    assert checkpoint["scheduler"] == {"last_epoch": 3}
    assert_opens_as(checkpoint, VERL.truth())
    assert "merged.pt" in " ".join(registry.read(folder).notes)


def test_shared_file_joins_the_entries_of_one_set(tmp_path):
    folder = TP.copy(tmp_path)
    torch.save({"last_epoch": 3}, folder / "scheduler.pt")
    torch.save({"seen": 7}, folder / "loader_rank0.pt")
    assert set(reshard.open(folder)) == {"model", "optimizer", "step", "scheduler", "loader"}


def test_sets_in_subfolders(tmp_path):
    folder = FLAT_VERL.copy(tmp_path)
    _rename(folder, [f"{kind}/{n}.pt" for kind in ("extra", "net", "adam") for n in (0, 1)])
    checkpoint = reshard.open(folder, model=target(1))
    assert set(checkpoint) == {"extra", "net", "adam"}
    assert_opens_as(checkpoint, FLAT_VERL.truth())


def test_links_to_the_latest_files_are_not_a_second_set(tmp_path):
    folder = TP.copy(tmp_path)
    for rank in range(4):
        (folder / f"latest-rank{rank}.pt").symlink_to(f"rank_{rank}.pt")
    assert_opens_as(reshard.open(folder), TP.truth())
    assert_opens_as(reshard.open(folder / "latest-*"), TP.truth())


@pytest.mark.parametrize("case", [VERL, FLAT_VERL], ids=str)
def test_missing_optimizer_file_leaves_the_weights(case, tmp_path):
    folder = case.copy(tmp_path)
    next(folder.glob("optim_*_rank_1.pt")).unlink()
    checkpoint = reshard.open(folder, model=target(1))
    assert_weights(checkpoint, case.truth())
    with pytest.raises(reshard.DamageError, match="rank 1 is missing"):
        checkpoint.optimizer  # noqa: B018
    assert "rank 1 is missing" in str(registry.read(folder).problems[0])


def test_two_saves_in_one_folder_are_listed(tmp_path):
    for step in (100, 200):
        for path in TP.path.iterdir():
            shutil.copyfile(path, tmp_path / f"step{step}-{path.name}")
    with pytest.raises(reshard.ReshardError, match=r"separate checkpoints.*step200-rank_3"):
        reshard.open(tmp_path)
    assert_opens_as(reshard.open(tmp_path / "step200-*"), TP.truth())


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("name", ["epoch_{}.pt", "checkpoint{}.pth", "{}.pt"])
def test_history_of_full_checkpoints_is_no_set(name, first, tmp_path):
    _save_each(tmp_path, [target(seed=n)[0].state_dict() for n in range(2)], name, first)
    for path in (tmp_path, tmp_path / "*"):
        with pytest.raises(reshard.ReshardError, match="separate checkpoints") as caught:
            reshard.open(path)
        assert all(name.format(first + n) in str(caught.value) for n in range(2))


@pytest.mark.parametrize(
    ("name", "first"),
    [("rank{}.pt", 0), ("s-{:05}-of-00012.pt", 1), ("ws12_r{}.pt", 0), ("v2_gpu{}_fp32.pt", 0)],
)
def test_names_give_numeric_order(name, first, tmp_path):
    _save_each(tmp_path, [{"seen": 10 * rank} for rank in range(12)], name, first)
    assert list(reshard.open(tmp_path)["seen"]) == [10 * rank for rank in range(12)]
    (tmp_path / name.format(10 + first)).unlink()
    with pytest.raises(reshard.DamageError, match="rank 10 is missing"):
        reshard.open(tmp_path)


def test_missing_last_file_is_an_error_if_the_names_count(tmp_path):
    _save_each(tmp_path, [{"seen": rank} for rank in range(3)], "world_size_4_rank_{}.pt")
    with pytest.raises(reshard.DamageError, match="rank 3 is missing"):
        reshard.open(tmp_path)


def test_unstated_number_of_ranks_is_noted(tmp_path):
    _save_each(tmp_path, [{"seen": rank} for rank in range(3)])
    assert "inferred" in registry.read(tmp_path).notes[0]


def test_two_numbers_make_a_grid(tmp_path):
    for pp in range(2):
        _save_each(tmp_path, [{"at": (pp, tp)} for tp in range(2)], f"pp{pp}_tp{{}}.pt")
    assert list(reshard.open(tmp_path)["at"]) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    (tmp_path / "pp1_tp0.pt").unlink()
    with pytest.raises(reshard.DamageError, match=r"\(1, 0\)"):
        reshard.open(tmp_path)


def test_numbered_objects_are_sets_of_their_own(tmp_path):
    for number in range(2):
        _save_each(tmp_path, [{"n": number}] * 2, f"loader_{number}_rank{{}}.bin")
    assert dict(reshard.open(tmp_path)) == {"loader_0": {"n": 0}, "loader_1": {"n": 1}}


def test_an_absurd_number_in_a_name_is_refused_at_once(tmp_path):
    _save_each(tmp_path, [{}, {}], "world_size_999999999999999999999_rank_{}.pt")
    with pytest.raises(reshard.DamageError, match="rank 2, rank 3"):
        reshard.open(tmp_path)


def test_reads_from_an_object_store():
    import fsspec

    store = fsspec.filesystem("memory")
    store.pipe({f"/per-rank/{path.name}": path.read_bytes() for path in VERL.path.iterdir()})
    try:
        assert_opens_as(reshard.open("memory://per-rank", model=target()), VERL.truth())
        assert_weights(reshard.open("memory://per-rank/model_*"), VERL.truth())
    finally:
        store.rm("/per-rank", recursive=True)
