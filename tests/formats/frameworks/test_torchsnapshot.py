import json

import corpus
import pytest
import torch
from command import command
from frameworks import assert_truth, variant

import reshard


def _edited(tmp_path, change):
    path = corpus.Case("torchsnapshot-fsdp2-w3").copy(tmp_path)
    saved = json.loads((path / ".snapshot_metadata").read_text())
    change(saved["manifest"])
    (path / ".snapshot_metadata").write_text(json.dumps(saved))
    return path


def test_chunked_tensors_odd_keys_and_values_by_rank(tmp_path):
    path, truth = variant("snapshot-chunked", tmp_path)
    assert "ChunkedTensor" in (path / ".snapshot_metadata").read_text()
    checkpoint = reshard.open(path)
    assert_truth(checkpoint, truth)
    odd = {"a/b%2F": 1.5, 3: b"\xff", "none": None, "list": [True, "x", (1, 2)], "empty": {}}
    assert checkpoint["odd"]["values"] == odd
    assert torch.equal(checkpoint["odd"]["phase"].torch(), torch.tensor([1 + 2j]))
    assert checkpoint["loader"] == {"position": [10, 11]}


def test_a_location_cannot_lead_out_of_the_folder(tmp_path):
    path = _edited(tmp_path, lambda manifest: manifest["0/model/positions"].update(location="../x"))
    with pytest.raises(reshard.DamageError, match="outside its folder"):
        reshard.open(path)


def test_a_shard_that_is_not_listed_leaves_a_hole(tmp_path):
    path = _edited(tmp_path, lambda manifest: manifest.pop("1/model/embed.weight"))
    with pytest.raises(reshard.DamageError, match="hole"):
        reshard.open(path).model["embed.weight"].numpy()


def test_a_rank_that_is_not_listed_is_named(tmp_path):
    path = _edited(tmp_path, lambda m: [m.pop(key) for key in list(m) if key.startswith("2/")])
    with pytest.raises(reshard.DamageError, match="rank 2"):
        reshard.open(path)


def test_a_missing_file_is_named(tmp_path):
    path = corpus.Case("torchsnapshot-ddp-w2").copy(tmp_path)
    lost = min((path / "batched").iterdir())
    lost.unlink()
    with pytest.raises(reshard.DamageError, match=lost.name):
        for tensor in reshard.open(path).model.values():
            tensor.numpy()


def test_inspect_reports_missing_and_short_files(tmp_path):
    path = corpus.Case("torchsnapshot-ddp-w2").copy(tmp_path)
    lost, short = sorted((path / "batched").iterdir())[:2]
    lost.unlink()
    short.write_bytes(short.read_bytes()[:100])
    problems = command("inspect", path, "--json", status=1).json["problems"]
    assert any(f"{lost.name}: this file is missing" in problem for problem in problems)
    assert any(f"{short.name}: the file is cut short" in problem for problem in problems)
    (path / ".snapshot_metadata").unlink()
    with pytest.raises(reshard.DamageError, match=r"no \.snapshot_metadata"):
        reshard.open(path)
