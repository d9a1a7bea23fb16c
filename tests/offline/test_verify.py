"""`verify`: damage of every kind is found, and what cannot be checked is said."""

import shutil
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from command import command, flip
from corpus import Case

import reshard


def test_every_byte_of_our_own_checkpoint_is_checked(tmp_path):
    reshard.convert({"model": {"w": np.arange(4.0)}, "step": 3}, tmp_path / "ckpt")
    assert reshard.verify(tmp_path / "ckpt").ok
    for file in filter(lambda path: path.is_file(), (tmp_path / "ckpt").rglob("*")):
        for at in range(0, file.stat().st_size, 5):
            flip(file, at)
            assert any(file.name in text for text in reshard.verify(tmp_path / "ckpt").problems), at
            flip(file, at)


def test_every_member_of_a_torch_file_is_checked(saved):
    big = torch.arange(600_000.0)
    path = saved({"view": big[:2], "w": torch.ones(3)})  # most of `big` is in no tensor
    calls = []
    found = reshard.verify(path, progress=lambda *call: calls.append(call))
    assert found and calls[-1] == (found.checked_bytes,) * 2 and found.checked_bytes > big.nbytes
    with zipfile.ZipFile(path) as archive:
        contents = [archive.read(member) for member in archive.infolist()]
        starts = [member.header_offset + 30 + len(member.filename) for member in archive.infolist()]
    for data, start in zip(contents, starts):
        at = path.read_bytes().index(data, start + 4) + len(data) - 1
        flip(path, at)
        assert not reshard.verify(path), at
        flip(path, at)


@pytest.mark.parametrize(
    "name",
    [
        "dcp-fsdp2-torch2.13-w3",
        "dcp-file-per-item-torch2.13-w2",
        "ranks-hsdp-torch2.13-w4",  # two of its files hold only replicas
        "ranks-fsdp1-local-flat-torch2.1-w3",  # its tensors cannot be named
        "megatron-torchdist-tp2",
        "deepspeed-zero3-w3",
        "hfhub-bin-sharded-tied",
    ],
)
def test_a_flipped_weight_in_any_file_is_found(name, tmp_path):
    path, weights = Case(name).copy(tmp_path), Case(name).weights().values()
    marks = [
        value.tobytes()[at : at + 16]
        for value in weights
        for at in range(0, value.nbytes - 16, 256)
    ]
    hit = 0
    for file in [file for file in path.rglob("*") if file.is_file()]:
        data = file.read_bytes()
        if (at := max(map(data.find, marks))) >= 0 and (hit := hit + 1) <= 4:
            flip(file, at)
            problems = reshard.verify(path).problems
            assert problems and all("CRC-32" in text and file.name in text for text in problems)
            flip(file, at)
    assert hit


@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("fault", ["missing", "cut short"])
def test_a_lost_file_is_one_problem_for_both_verbs(tmp_path, ours, fault):
    path = Case("dcp-fsdp2-torch2.13-w3").copy(tmp_path)
    if ours:
        reshard.convert(path, path := tmp_path / "ours")
    file = max(path.rglob("*.distcp"), key=lambda file: file.stat().st_size)
    file.unlink() if fault == "missing" else file.write_bytes(file.read_bytes()[:900])
    for verb in ("verify", "inspect"):
        (problem,) = command(verb, path, "--json", status=1).json["problems"]
        assert file.name in problem and fault in problem


def test_a_format_without_checksums_says_so(tmp_path):
    safetensors.torch.save_file({"w": torch.ones(100)}, path := tmp_path / "a.safetensors")
    found = reshard.verify(path)
    assert (found.ok, found.checked_bytes, found.unchecked_bytes) == (True, 0, 400)
    assert "no checksums" in found.notes[0]
    path.write_bytes(path.read_bytes()[:-1])
    assert "cut short" in reshard.verify(path).problems[0]


def test_finite_counts_what_is_not(saved):
    bad = torch.tensor([1.0, float("nan"), -float("inf")])
    path = saved({"a": bad.bfloat16(), "b": torch.arange(3), "c": {"d": bad[:2]}, "e": bad[:1]})
    assert reshard.verify(path).ok
    first, second = reshard.verify(path, finite=True).problems
    assert "a holds 2 NaN" in first and "c.d holds 1 NaN" in second


def test_an_empty_zero3_export_is_flagged(saved, trained):
    weights = trained[0].state_dict()
    emptied = {name: torch.empty(0) if v.numel() > 500 else v for name, v in weights.items()}
    for verb in ("verify", "inspect"):
        assert "embed.weight, head.weight. A ZeRO-3" in command(verb, saved(emptied), status=1).out
        command(verb, saved(weights | {"a.bias": torch.empty(0), "cache": torch.empty(0)}))


def test_tensors_without_data_are_flagged(saved):
    assert not reshard.verify(saved({"w": torch.empty(4, device="meta")}))


def test_damage_is_a_result_and_a_wrong_path_is_an_error(tmp_path):
    path = Case("ranks-fsdp2-verl-torch2.13-w4").copy(tmp_path)
    next(path.glob("model*rank_2.pt")).unlink()
    assert "rank 2 is missing" in reshard.verify(path).problems[0]
    shutil.rmtree(path)
    with pytest.raises(reshard.StorageError):
        reshard.verify(path)
