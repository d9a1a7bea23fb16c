import corpus
import layouts
import pytest
import tinylm
import torch
import torch.distributed as dist
from frameworks import assert_truth, assert_weights, index_of
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import reshard


@pytest.mark.parametrize("safe", [True, False])
def test_several_models_optimizers_and_other_objects(tmp_path, safe):
    import accelerate

    accelerator, models = accelerate.Accelerator(cpu=True), []
    for seed in range(2):
        model = tinylm.build(seed)
        optimizer = tinylm.adamw(model)
        tinylm.train(model, optimizer, range(seed + 1))
        accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 5 + seed))
        models.append(model)
    accelerator.register_for_checkpointing(torch.optim.lr_scheduler.StepLR(optimizer, 9))
    accelerator.save_state(tmp_path, safe_serialization=safe)
    for suffix, model, steps in zip(("", "_1"), models, (1, 2)):
        at = {"model": f"model{suffix}", "optimizer": f"optimizer{suffix}"}
        checkpoint = reshard.open(tmp_path, at=at)
        assert_weights(checkpoint, model.state_dict())
        assert checkpoint.optimizer["state"][0]["step"].numpy() == steps
        assert checkpoint[f"scheduler{suffix}"]["step_size"] == 4 + steps
    assert checkpoint["custom_checkpoint_0"]["step_size"] == 9


def test_a_trainers_folder(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=11, num_hidden_layers=1, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config), torch.arange(6)
    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, report_to=[])
    data = [{"input_ids": tokens, "labels": tokens}] * 16
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    folder = tmp_path / "checkpoint-2"
    for _ in ("one file", "sharded"):
        checkpoint = reshard.open(folder)
        assert_weights(checkpoint, model.state_dict())
        (folder / "model.safetensors").unlink(missing_ok=True)
        model.save_pretrained(folder, max_shard_size=600)
    first = trainer.optimizer.state_dict()["state"][0]["exp_avg"]
    assert torch.equal(checkpoint.optimizer["state"][0]["exp_avg"].torch(), first)
    assert checkpoint["trainer_state"]["global_step"] == checkpoint["scheduler"]["last_epoch"] == 2
    assert index_of(folder).producer == "transformers Trainer"
    assert reshard.verify(folder) and not index_of(folder).notes

    for name in ("optimizer.pt", "rng_state.pth"):
        (folder / name).unlink()
    assert set(reshard.open(folder)) == set(model.state_dict())


def _save_by_rank(folder):
    """What `save_fsdp_model` and `save_fsdp_optimizer` write with `use_dcp=False`."""
    model = fully_shard(tinylm.build())
    optimizer = tinylm.adamw(model)
    tinylm.train(model, optimizer, range(2))
    for stem, state in zip(("pytorch_model_fsdp", "optimizer"), get_state_dict(model, optimizer)):
        torch.save(state, folder / f"{stem}_0_rank{dist.get_rank()}.bin")
    torch.save({"step": 2}, folder / f"random_states_{dist.get_rank()}.pkl")
    return layouts.gather(model, optimizer)


def test_a_file_for_each_rank(ranks, tmp_path):
    truth = ranks(2).run(_save_by_rank, tmp_path)[0]
    assert_truth(reshard.open(tmp_path), truth)
    (tmp_path / "pytorch_model_fsdp_0_rank1.bin").unlink()
    with pytest.raises(reshard.DamageError, match=r"pytorch_model_fsdp_0_rank1\.bin"):
        reshard.open(tmp_path)


def test_a_damaged_optimizer_or_a_missing_generator_leaves_the_weights(tmp_path):
    case = corpus.Case("accelerate-fsdp2-w2")
    path = case.copy(tmp_path)
    (path / "optimizer_0/.metadata").unlink()
    (path / "random_states_0.pkl").unlink()
    checkpoint = reshard.open(path)
    assert_weights(checkpoint, {name: torch.tensor(v) for name, v in case.weights().items()})
    optimizer, generator = map(str, index_of(path).problems)
    assert "optimizer_0" in optimizer and "random_states_0.pkl" in generator
    with pytest.raises(reshard.DamageError, match="optimizer_0"):
        _ = checkpoint.optimizer
