import corpus
import pytest
import torch
from frameworks import assert_weights, index_of

import reshard

CASE = corpus.Case("bytecheckpoint-fsdp2-w2")
WEIGHTS = {name: torch.tensor(value) for name, value in CASE.weights().items()}


@pytest.fixture
def folder(tmp_path):
    return CASE.copy(tmp_path)


def test_from_the_runs_folder_and_from_the_models(folder):
    step = folder.rename(folder.with_name("global_step_3"))
    (step.parent / "latest_checkpointed_iteration.txt").write_text("3")
    for path in (step.parent, step / "model", step / "model/.metadata"):
        assert_weights(reshard.open(path), WEIGHTS)


def test_a_lost_optimizer_or_extra_state_leaves_the_weights(folder):
    (folder / "optimizer/.metadata").unlink()
    (folder / "extra_state/extra_state_rank_1.pt").unlink()
    checkpoint = reshard.open(folder)
    assert_weights(checkpoint, WEIGHTS)
    assert len(index_of(folder).problems) == 2
    with pytest.raises(reshard.DamageError, match=r"optimizer: the file \.metadata is missing"):
        _ = checkpoint.optimizer
    with pytest.raises(reshard.DamageError, match=r"extra_state_rank_1\.pt"):
        checkpoint["extra_state"]


def test_a_missing_data_file_is_named(folder):
    (folder / "model/__1_0.distcp").unlink()
    with pytest.raises(reshard.DamageError, match=r"model/__1_0\.distcp"):
        reshard.open(folder).model["head.weight"].numpy()


def test_flat_parameters_are_refused_by_name(folder):
    file = folder / "model/.metadata"
    file.write_bytes(file.read_bytes().replace(b"logit_scale", b"_flat_param"))
    with pytest.raises(reshard.UnsupportedError, match="flat FSDP1"):
        reshard.open(folder)
