import shutil

import corpus
import pytest
import torch
import torch.nn.functional as F
from frameworks import assert_truth, assert_weights, edit, index_of, variant
from safetensors.torch import save_file

import reshard

TAG = "global_step3"


def _stage3(folder, ranks, values, more_state=()):
    """Files laid out as stage 3 lays them out, for more ranks than the corpus has."""
    folder.mkdir(exist_ok=True)
    for rank in range(ranks):
        padded = [F.pad(v.flatten(), (0, -v.numel() % ranks)) for v in values.values()]
        flat = torch.cat([v.chunk(ranks)[rank] for v in padded])
        model = {
            "module": {name: torch.empty(0) for name in values},
            "param_shapes": [{name: value.shape for name, value in values.items()}],
            "buffer_names": [],
            "dp_world_size": ranks,
        }
        inner = {
            "state": {0: {"exp_avg": -flat, **dict(more_state)}},
            "param_groups": [{"lr": 0.5, "step": 7, "params": [0]}],
        }
        zero = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [flat]}
        stem = folder / f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save(model, f"{stem}_model_states.pt")
        saved = {"optimizer_state_dict": zero | {"optimizer_state_dict": inner}}
        torch.save(saved, f"{stem}_optim_states.pt")
    return folder


@pytest.fixture
def values():
    return {"w": torch.randn(7, 5), "b": torch.randn(3), "scale": torch.tensor(2.0)}


def test_twelve_ranks_are_taken_in_numeric_order(tmp_path, values):
    checkpoint = reshard.open(_stage3(tmp_path, 12, values))
    moments = {f"optim/{name}/exp_avg": -value for name, value in values.items()}
    assert_truth(checkpoint, {f"model/{name}": v for name, v in values.items()} | moments)
    assert checkpoint.optimizer["state"]["b"]["step"] == 7
    assert torch.equal(checkpoint.model["w"][2:5, 1].torch(), values["w"][2:5, 1])


def test_files_left_by_a_larger_earlier_save_are_not_mixed_in(tmp_path, values):
    _stage3(tmp_path, 3, {name: value + 1 for name, value in values.items()})
    assert_weights(reshard.open(_stage3(tmp_path, 2, values)), values)


def test_a_file_from_another_save_is_damage(tmp_path, values):
    name = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    shutil.copy(_stage3(tmp_path / "a", 3, values) / name, _stage3(tmp_path / "b", 2, values))
    with pytest.raises(reshard.DamageError, match=f"{name}.*same save"):
        reshard.open(tmp_path / "b")


@pytest.mark.parametrize("table", ["state", "param_groups"])
def test_a_file_from_another_step_is_damage(tmp_path, values, table):
    def step(saved):
        saved["optimizer_state_dict"]["optimizer_state_dict"][table][0]["step"] = 8

    _stage3(tmp_path, 2, values, {"step": 7})
    edit(tmp_path / "zero_pp_rank_1_mp_rank_00_optim_states.pt", step)
    with pytest.raises(reshard.DamageError, match=r"differs between the files \(7, 8\)"):
        reshard.open(tmp_path).model["w"].numpy()
    assert_weights(reshard.open(tmp_path, despite=["mixed-saves"]), values)


def test_blockwise_state_is_refused_and_the_weights_are_not(tmp_path, values):
    checkpoint = reshard.open(_stage3(tmp_path, 2, values, {"absmax1": torch.ones(2)}))
    assert_weights(checkpoint, values)
    with pytest.raises(reshard.UnsupportedError, match="absmax1"):
        _ = checkpoint.optimizer


def test_a_placeholder_with_no_data_is_not_an_empty_weight(tmp_path, values):
    file = _stage3(tmp_path, 1, values) / "zero_pp_rank_0_mp_rank_00_model_states.pt"
    edit(file, lambda saved: saved["module"].update(lost=torch.empty(0)))
    assert "placeholders for lost" in str(index_of(tmp_path).problems[0])
    with pytest.raises(reshard.DamageError, match="lost"):
        _ = reshard.open(tmp_path).model


@pytest.mark.parametrize(
    ("case", "file", "rank"),
    [
        ("deepspeed-zero2-w2", "mp_rank_00_model_states.pt", 0),
        ("deepspeed-zero3-w3", "zero_pp_rank_2_mp_rank_00_optim_states.pt", 2),
        ("deepspeed-zero3-w3", "zero_pp_rank_0_mp_rank_00_model_states.pt", 0),
        ("deepspeed-zero3-w3", "zero_pp_rank_2_mp_rank_00_model_states.pt", 2),
    ],
)
def test_a_missing_rank_is_named(tmp_path, case, file, rank):
    run = corpus.Case(case).copy(tmp_path)
    (run / TAG / file).unlink()
    with pytest.raises(reshard.DamageError, match=f"rank {rank}") as caught:
        reshard.open(run)
    assert file in str(caught.value)


@pytest.mark.parametrize(
    ("case", "file", "cut"),
    [
        ("deepspeed-zero1-w3", "zero_pp_rank_0_mp_rank_00_optim_states.pt", False),
        ("deepspeed-zero2-w3-bf16", "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt", False),
        ("deepspeed-zero2-w3-bf16", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt", True),
    ],
)
def test_before_stage_3_a_lost_partition_leaves_the_modules_weights(tmp_path, case, file, cut):
    tag = corpus.Case(case).copy(tmp_path) / TAG
    (tag / file).write_bytes((tag / file).read_bytes()[:999]) if cut else (tag / file).unlink()
    module = torch.load(tag / "mp_rank_00_model_states.pt", weights_only=False)["module"]
    with pytest.warns(UserWarning, match=f"{file}.*own weights") as caught:
        reshard.convert(tag, tmp_path / "out.pt", only="model")
    assert len(caught) == 1
    torch.testing.assert_close(torch.load(tmp_path / "out.pt")["model"], module, rtol=0, atol=0)
    with pytest.warns(UserWarning), pytest.raises(reshard.DamageError, match=file):
        reshard.convert(tag, tmp_path / "all.pt")
    assert file in reshard.verify(tag).problems[0]


def test_without_optimizer_files_stage_2_has_weights_and_stage_3_has_none(tmp_path):
    two, three = (corpus.Case(name) for name in ("deepspeed-zero2-w2", "deepspeed-zero3-w3"))
    runs = two.copy(tmp_path), three.copy(tmp_path)
    for file in list(tmp_path.rglob("*optim_states.pt")):
        file.unlink()
    assert_weights(reshard.open(runs[0]), {k: torch.tensor(v) for k, v in two.weights().items()})
    assert "no fp32 masters" in index_of(runs[0]).notes[0]
    with pytest.raises(reshard.DamageError, match=r"optim_states\.pt, which are missing"):
        reshard.open(runs[1])


def test_the_tag_is_chosen_by_latest_or_by_the_user(tmp_path):
    run = corpus.Case("deepspeed-zero2-w2").copy(tmp_path)
    shutil.copytree(run / TAG, run / "global_step9")
    assert index_of(run).where.endswith(TAG)
    assert index_of(run / "global_step9").format == "deepspeed"
    (run / "latest").write_text("global_step4")
    with pytest.raises(reshard.DamageError, match="global_step4"):
        reshard.open(run)
    (run / "latest").write_text("../elsewhere")
    with pytest.raises(reshard.DamageError, match="outside its folder"):
        reshard.open(run)
    (run / "latest").unlink()
    with pytest.raises(reshard.MismatchError, match="global_step3, global_step9"):
        reshard.open(run)


@pytest.mark.parametrize("case", corpus.cases("deepspeed-zero2-w2-fro", "deepspeed-zero3-w2-fro"))
def test_a_tie_is_stored_once_when_converted(case, tmp_path):
    reshard.convert(case.path, tmp_path / "out.pt")
    model = torch.load(tmp_path / "out.pt")["model"]
    assert model["head.weight"].data_ptr() == model["embed.weight"].data_ptr()


@pytest.mark.parametrize(
    "name", ["zero0-fused", "zero0-unfused", "zero1-frozen", "zero2-elastic", "zero3-client-state"]
)
def test_variants_that_are_read_exactly(tmp_path, name):
    path, truth = variant(name, tmp_path)
    checkpoint = reshard.open(path)
    assert_truth(checkpoint, truth)
    assert len(checkpoint.optimizer["param_groups"]) == 2


def test_client_state_that_differs_stays_by_rank(tmp_path):
    checkpoint = reshard.open(variant("zero3-client-state", tmp_path)[0])
    assert (checkpoint["epoch"], checkpoint["position"]) == (4, [10, 11])


@pytest.mark.parametrize(("name", "word"), [("pipeline", "pipeline"), ("experts", "expert")])
def test_variants_whose_optimizer_is_refused_by_name(tmp_path, name, word):
    path, truth = variant(name, tmp_path)
    checkpoint = reshard.open(path.parent.rename(tmp_path / "run") / "checkpoint")
    assert_truth(checkpoint, truth)
    with pytest.raises(reshard.UnsupportedError, match=f"uses {word}"):
        _ = checkpoint.optimizer


@pytest.mark.parametrize(
    ("name", "file", "named"),
    [
        ("pipeline", "layer_03-model_states.pt", "layer_03"),
        ("pipeline", "mp_rank_01_model_states.pt", "mp_rank_01_model_states.pt"),
        ("experts", "layer_0_expert_3_mp_rank_00_model_states.pt", "layer_0_expert_3"),
        ("zero1-tp2", "*mp_rank_01*", "mp_rank_01_model_states.pt"),
    ],
)
def test_a_missing_layer_expert_or_slice_is_named(tmp_path, name, file, named):
    path, _ = variant(name, tmp_path)
    for found in list(path.rglob(file)):
        found.unlink()
    with pytest.raises(reshard.DamageError, match=named):
        reshard.open(path)


def test_nvme_offload_is_refused_by_name(tmp_path):
    run = corpus.Case("deepspeed-zero3-w3").copy(tmp_path)
    (run / TAG / "offloaded_tensors").mkdir()
    with pytest.raises(reshard.UnsupportedError, match="NVMe offload"):
        reshard.open(run)


def test_tensor_parallel_ranks_need_split_dims(tmp_path):
    path, truth = variant("zero1-tp2", tmp_path)
    assert index_of(path).world_size == 2
    with pytest.raises(reshard.MismatchError, match="split_dims="):
        _ = reshard.open(path).model
    assert_truth(reshard.open(path, split_dims={"*": 0}), truth)


def test_universal_names_a_missing_file(tmp_path):
    case = corpus.Case("deepspeed-universal-zero3-w3")
    run = case.copy(tmp_path)
    (run / f"{TAG}_universal/zero/norm.bias/exp_avg.pt").unlink()
    checkpoint = reshard.open(run)
    assert_weights(checkpoint, {k: torch.tensor(v) for k, v in case.weights().items()})
    with pytest.raises(reshard.DamageError, match=r"norm\.bias/exp_avg\.pt"):
        _ = checkpoint.optimizer
    shutil.rmtree(run / f"{TAG}_universal/zero/norm.bias")
    with pytest.raises(reshard.DamageError, match=r"norm\.bias/fp32\.pt"):
        reshard.open(run)


def test_lightning_and_accelerate_keep_deepspeed_under_tags_of_their_own(tmp_path, values):
    tag = _stage3(tmp_path / "checkpoint", 1, values)
    client = {"pytorch-lightning_version": "2.6.6", "lr_schedulers": [{"last_epoch": 3}]}
    edit(tag / "zero_pp_rank_0_mp_rank_00_model_states.pt", lambda saved: saved.update(client))
    (tmp_path / "latest").write_text("checkpoint")
    assert index_of(tmp_path).producer.startswith("Lightning 2.6.6 with DeepSpeed")
    assert reshard.open(tmp_path)["lr_schedulers"] == [{"last_epoch": 3}]

    shutil.rmtree(tag)
    _stage3(tmp_path / "pytorch_model", 1, values)
    (tmp_path / "latest").write_text("pytorch_model")
    torch.save({"step": 5}, tmp_path / "random_states_0.pkl")
    assert index_of(tmp_path).producer.startswith("accelerate with DeepSpeed")
    assert_weights(reshard.open(tmp_path), values)


@pytest.mark.parametrize("trainer", [True, False])
@pytest.mark.parametrize("lost", ["*_optim_states.pt", "*.pt"])
def test_exported_weights_serve_when_the_tag_was_deleted(tmp_path, values, trainer, lost):
    _stage3(tmp_path / TAG, 2, values)
    save_file(
        exported := {k: v.bfloat16() for k, v in values.items()}, tmp_path / "model.safetensors"
    )
    for name, text in {"latest": TAG, "zero_to_fp32.py": "", "trainer_state.json": "{}"}.items():
        if trainer or "trainer" not in name:
            (tmp_path / name).write_text(text)
    assert_weights(reshard.open(tmp_path), values)
    for file in list((tmp_path / TAG).glob(lost)):
        file.unlink()
    assert_weights(reshard.open(tmp_path), exported)
    assert "missing" in index_of(tmp_path).notes[0]


def test_a_wrapper_that_is_only_in_the_parameters_names(tmp_path):
    weight = torch.randn(3, 2)
    _stage3(tmp_path, 1, {"a._checkpoint_wrapped_module.w": weight})
    keys = {"a.w": torch.empty(0), "b.w": torch.empty(0)}
    ties = {"b._checkpoint_wrapped_module.w": "a._checkpoint_wrapped_module.w"}
    (file,) = tmp_path.glob("*model_states.pt")
    edit(file, lambda saved: saved.update(module=keys, shared_params=ties))
    checkpoint = reshard.open(tmp_path)
    assert_truth(
        checkpoint, {"model/a.w": weight, "model/b.w": weight, "optim/a.w/exp_avg": -weight}
    )


@pytest.mark.parametrize("text", [f"{TAG}\n", f"\ufeff{TAG}\r\n", f" {TAG}/ "])
def test_latest_as_an_editor_saves_it(tmp_path, values, text):
    _stage3(tmp_path / TAG, 1, values)
    (tmp_path / "latest").write_bytes(text.encode())
    assert_weights(reshard.open(tmp_path), values)


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        ("deepspeed-zero2-w3-bf16", "best"),
        ("deepspeed-zero3-w3", "step3"),
        ("deepspeed-universal-zero2-w2", "global_step3_universal"),
    ],
)
def test_a_tag_of_any_name_is_found_without_latest(tmp_path, name, tag):
    case = corpus.Case(name)
    shutil.copytree(next(case.path.glob("global_step*")), tmp_path / tag)
    assert reshard.diff(tmp_path, case.weights(), only="model").equal
    shutil.copytree(tmp_path / tag, tmp_path / "another")
    with pytest.raises(reshard.MismatchError, match="several DeepSpeed tags"):
        reshard.open(tmp_path)
