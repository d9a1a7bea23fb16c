"""Files that lie beside a checkpoint's own neither spoil it nor stand in for it."""

import corpus
import numpy as np
import pytest
import stored
import torch
from safetensors.numpy import save_file

import reshard
from reshard.formats.dcp.commit import Attempt, file_name
from reshard.storage.locating import locate

_ONE_OF_EACH = {"-".join(case.name.split("-")[:2]): case for case in corpus.cases()}


@pytest.mark.parametrize("case", _ONE_OF_EACH.values(), ids=str)
def test_what_macos_adds_changes_nothing(case, tmp_path):
    def seen():
        opened = reshard.open(path)
        weights = stored.flat(dict(opened.model))
        return list(opened), opened._source.index.notes, weights, bool(reshard.verify(path))

    path = case.copy(tmp_path)
    try:
        before = seen()
    except reshard.ReshardError as error:  # it needs arguments
        before = str(error)
    for one in list((tmp_path / case.name).rglob("*")):
        one.with_name(f"._{one.name}").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X".ljust(4096))
        one.with_name(".DS_Store").write_bytes(b"\0\0\0\1Bud1".ljust(6148))
    try:
        assert seen() == before
    except reshard.ReshardError as error:
        assert str(error) == before


@pytest.mark.parametrize(
    "names",
    [
        ["rng_state_0.pth", "rng_state_1.pth"],
        ["random_states_0.pkl"],
        ["pytorch_model.bin"],
        ["extra.pt"],
    ],
)
@pytest.mark.parametrize("producer", ["reshard", "torch"])
def test_dcp_that_has_lost_its_metadata_is_no_other_readers(tmp_path, names, producer):
    folder = tmp_path / "c"
    if producer == "torch":
        folder = corpus.cases("dcp-")[0].copy(tmp_path)
    else:
        stored.save(folder, stored.state(1))
    for name in names:
        torch.save({"cpu": torch.get_rng_state()}, folder / name)
    (folder / ".metadata").unlink()
    with pytest.raises(reshard.DamageError, match=r"no \.metadata"):
        reshard.open(folder)


def test_a_killed_save_leaves_the_model_that_was_in_its_folder(tmp_path):
    save_file(weights := {"w": np.arange(3.0)}, tmp_path / "model.safetensors")
    attempt = Attempt(locate(tmp_path)).begin()
    (tmp_path / file_name("", 0, 0, attempt.token)).write_bytes(b"half")
    assert stored.read(tmp_path) == stored.flat(weights)
