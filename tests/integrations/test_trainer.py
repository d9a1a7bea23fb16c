"""`TrainerMixin`, against runs of the Trainer by itself that never stopped."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from command import command
from gates import held_up
from launched import force_fsdp2, launched, llama, wrapper_of
from torch.distributed.tensor import DTensor

import reshard
from reshard.formats.dcp import commit

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")

BATCH, STEPS = 12, 8
_TOKENS = torch.randint(31, (60, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in _TOKENS]
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"]),
    "p-tuning": lambda: peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4
    ),
}


class Trainer(reshard.TrainerMixin, transformers.Trainer):
    pass


def _model(adapter=None, seed=0, **config):
    """With another seed, all that a checkpoint has to hold is different."""
    model = llama(0 if adapter else seed, **config)
    torch.manual_seed(seed)
    if adapter == "added":
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]), "mine")
    elif adapter:
        model = peft.get_peft_model(model, ADAPTERS[adapter]())
    return model


def _trainer(out, model, cls=Trainer, fsdp=None, callbacks=None, **options):
    size = dist.get_world_size() if dist.is_initialized() else 1
    batch = BATCH // size // options.get("gradient_accumulation_steps", 1)
    usual = {"max_steps": STEPS, "save_steps": 3, "logging_steps": 1, "learning_rate": 0.02}
    usual |= {"warmup_steps": 2, "weight_decay": 0.1, "per_device_train_batch_size": batch}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    args = transformers.TrainingArguments(str(out), **quiet, **usual | options)
    trainer = cls(model, args, train_dataset=DATA, eval_dataset=DATA[:6], callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    if fsdp:
        force_fsdp2(trainer.accelerator, state_dict_type=fsdp)
        trainer.is_fsdp_enabled = True
    return trainer


def _whole(model):
    state = model.state_dict().items()
    return {k: (v.full_tensor() if isinstance(v, DTensor) else v).clone() for k, v in state}


def _train(out, resume=None, stock=False, adapter=None, wrapper=None, dropout=0.0, **options):
    if wrapper == "fsdp2":
        options.setdefault("fsdp", "FULL_STATE_DICT")
    with launched():
        model = _model(adapter, seed=1 if resume else 0, attention_dropout=dropout)
        trainer = _trainer(out, model, transformers.Trainer if stock else Trainer, **options)
        trainer.train(resume_from_checkpoint=resume if resume in (None, True) else str(resume))
        assert wrapper_of(trainer.model_wrapped, trainer.optimizer) == (wrapper or "plain")
        logs = [one for one in trainer.state.log_history if "loss" in one]
        return SimpleNamespace(
            losses=[one["loss"] for one in logs],
            rates=[one["learning_rate"] for one in logs],
            weights=_whole(trainer.model),
            best=trainer.state.best_model_checkpoint,
        )


def _assert_same(run, truth, exact=False):
    assert run.rates == truth.rates and len(run.losses) == STEPS
    assert run.losses == (truth.losses if exact else pytest.approx(truth.losses, rel=1e-4))
    torch.testing.assert_close(run.weights, truth.weights, rtol=0, atol=0 if exact else 2e-3)


def _folders(out):
    return sorted(path.name.removeprefix("checkpoint-") for path in Path(out).iterdir())


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """The Trainer's own folders and results, for each way to call `_train`."""
    known = {}

    def run(**options):
        if (key := repr(options)) not in known:
            out = tmp_path_factory.mktemp("stock")
            known[key] = _train(out, stock=True, **options)
            known[key].out = out
        return known[key]

    return run


@pytest.mark.parametrize("adapter", [None, "lora", "added", "p-tuning"])
def test_it_resumes_exactly_within_an_epoch_and_at_its_end(tmp_path, stock, adapter):
    options = {"adapter": adapter, "dropout": 0.3, "save_steps": 1}
    truth = stock(**options)
    _assert_same(_train(tmp_path / "a", **options), truth, exact=True)
    for step in (3, 5):
        resumed = _train(tmp_path / "b", tmp_path / f"a/checkpoint-{step}", **options)
        _assert_same(resumed, truth, exact=True)
    name = "checkpoint-6/trainer_state.json"
    assert (tmp_path / "a" / name).read_text() == (truth.out / name).read_text()


def test_ranks_repeat_an_order_by_length(ranks, tmp_path):
    options = {"wrapper": "ddp", "train_sampling_strategy": "group_by_length"}
    truth = ranks(2).run(_train, tmp_path / "a", **options)[0]
    resumed = ranks(2).run(_train, tmp_path / "b", tmp_path / "a/checkpoint-6", **options)[0]
    _assert_same(resumed, truth)
    reshard.convert(tmp_path / "a/checkpoint-6", tmp_path / "hf", to="hf")


def test_an_order_that_the_trainer_does_not_seed_is_repeated(tmp_path, stock):
    def weighted(*_):
        return torch.utils.data.WeightedRandomSampler([1] * len(DATA), len(DATA))

    options = {"dropout": 0.3, "save_steps": 1, "max_grad_norm": 0.9}
    with mock.patch.object(transformers.Trainer, "_get_train_sampler", weighted):
        truth = stock(**options)
        _assert_same(_train(tmp_path / "a", **options), truth, exact=True)
        for step in (3, 5, 7):
            resumed = _train(tmp_path / "b", tmp_path / f"a/checkpoint-{step}", **options)
            _assert_same(resumed, truth, exact=True)
        with pytest.raises(reshard.MismatchError, match="ignore_data_skip"):
            _train(tmp_path / "c", truth.out / "checkpoint-7", **options)


@pytest.mark.parametrize("adapter", [None, "lora", "added"])
def test_it_resumes_exactly_from_the_trainers_own_folder(tmp_path, stock, adapter):
    options = {"adapter": adapter, "dropout": 0.3, "save_steps": 1}
    truth = stock(**options)
    _assert_same(_train(tmp_path, truth.out / "checkpoint-3", **options), truth, exact=True)


@pytest.mark.parametrize("adapter", [None, "lora"])
@pytest.mark.parametrize("own", [False, True], ids=["reshard", "the Trainer's"])
@pytest.mark.parametrize(("before", "after"), [("ddp", "fsdp2"), ("fsdp2", "ddp")])
def test_losses_continue_from_2_ranks_to_3(ranks, tmp_path, stock, before, after, own, adapter):
    options = {"adapter": adapter, "stock": own, "gradient_accumulation_steps": 2}
    ranks(2).run(_train, tmp_path / "a", wrapper=before, **options)
    source = tmp_path / "a/checkpoint-3"
    for run in ranks(3).run(_train, tmp_path / "b", source, adapter=adapter, wrapper=after):
        _assert_same(run, stock(adapter=adapter))


@pytest.mark.parametrize("own", [False, True], ids=["reshard", "the Trainer's"])
def test_each_rank_gets_its_random_state_back(ranks, tmp_path, own):
    options = {"wrapper": "fsdp2", "dropout": 0.3, "fsdp": "SHARDED_STATE_DICT", "save_steps": 6}
    truth = ranks(2).run(_train, tmp_path, stock=own, **options)[0]
    shutil.rmtree(tmp_path / "checkpoint-8")
    _assert_same(ranks(2).run(_train, tmp_path, True, **options)[0], truth, exact=True)


# The first evaluation is the best, since the loss falls.
BEST = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 3}
BEST |= {"metric_for_best_model": "loss", "greater_is_better": True}


@pytest.mark.parametrize(
    "options",
    [
        {"save_total_limit": 2},
        BEST | {"save_total_limit": 2},
        BEST | {"save_total_limit": 1, "adapter": "lora"},
        BEST | {"save_total_limit": 1, "greater_is_better": False},
        BEST | {"save_strategy": "epoch", "eval_strategy": "epoch", "save_only_model": True},
        BEST | {"save_strategy": "best", "greater_is_better": False, "save_total_limit": 2},
    ],
)
def test_the_same_steps_are_kept_and_the_same_is_best(tmp_path, stock, options):
    run, truth = _train(tmp_path, **options), stock(**options)
    _assert_same(run, truth, exact=True)
    assert _folders(tmp_path) == _folders(truth.out)
    assert run.best == (truth.best and str(tmp_path / Path(truth.best).name))


@pytest.mark.parametrize("adapter", [None, "lora"])
def test_the_best_model_is_loaded_under_fsdp2(ranks, tmp_path, stock, adapter):
    options = BEST | {"save_total_limit": 1, "adapter": adapter}
    for run in ranks(2).run(_train, tmp_path, wrapper="fsdp2", **options):
        _assert_same(run, stock(**options))
    assert _folders(tmp_path) == _folders(stock(**options).out) != ["8"]


@pytest.mark.parametrize("adapter", [None, "lora", "added", "p-tuning"])
def test_a_checkpoint_converts_to_what_the_trainer_writes(tmp_path, stock, adapter):
    from safetensors.torch import load_file

    options = {"adapter": adapter, "dropout": 0.3, "save_steps": 1}
    _train(tmp_path / "run", **options)
    saved, theirs = tmp_path / "run/checkpoint-8", stock(**options).out / "checkpoint-8"
    reshard.convert(saved, tmp_path / "hf", to="hf")
    name = "adapter_model.safetensors" if adapter else "model.safetensors"
    found, wanted = load_file(tmp_path / "hf" / name), load_file(theirs / name)
    found = {key: value for key, value in found.items() if not key.startswith("prompt_encoder.")}
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    if adapter:
        loaded = peft.PeftModel.from_pretrained(llama(0), tmp_path / "hf")
        truth = peft.PeftModel.from_pretrained(llama(0), theirs)
    else:
        loaded, truth = map(
            transformers.AutoModelForCausalLM.from_pretrained, (tmp_path / "hf", theirs)
        )
    assert torch.equal(loaded(input_ids=_TOKENS).logits, truth(input_ids=_TOKENS).logits)


@pytest.mark.parametrize(("adapter", "wrapper"), [(None, "ddp"), ("lora", "fsdp2")])
def test_weights_are_stored_once(ranks, tmp_path, adapter, wrapper):
    ranks(2).run(_train, tmp_path, adapter=adapter, wrapper=wrapper, max_steps=1)
    trained = [one for one in _model(adapter).parameters() if one.requires_grad]
    opened = reshard.open(folder := tmp_path / "checkpoint-1")
    assert set(opened) == {"model", "optimizer", "scheduler", "rng_state", "step", "batches"}
    assert len(opened["model"]) == len(trained) + (not adapter)  # and the tied head's name
    assert not [*folder.glob("*.safetensors"), *folder.glob("*model*.bin")]


def test_what_is_trained_beside_an_adapter_resumes_too(tmp_path):
    def train(seed, resume=None):
        model = _model("lora", seed)
        model.add_adapter("frozen", peft.LoraConfig(r=3, target_modules=["v_proj"]))
        layer = model.get_base_model().model.layers[0]
        layer.mlp.up_proj.weight.requires_grad = True
        layer.mlp.act_fn = torch.nn.BatchNorm1d(6, affine=False)
        with launched():
            _trainer(tmp_path, model).train(resume)
        return _whole(model)

    truth = train(0)
    torch.testing.assert_close(train(1, str(tmp_path / "checkpoint-3")), truth, rtol=0, atol=0)


class _AtStep(transformers.TrainerCallback):
    def __init__(self, actions):
        self.actions = actions

    def on_step_end(self, args, state, control, **_):
        self.actions.get(state.global_step, lambda: None)()


def test_training_goes_on_during_a_save_and_nothing_goes_before_its_commit(tmp_path):
    _train(tmp_path, max_steps=3)
    seen = []

    def look():
        seen.extend(sorted(str(path.parent.name) for path in tmp_path.glob("*/trainer_state.json")))
        shutil.copytree(tmp_path / "checkpoint-3", tmp_path / "copy")
        gate.set()

    with held_up(commit.Attempt, "commit") as gate:
        _train(tmp_path, True, save_total_limit=1, callbacks=[_AtStep({8: look})])
    assert seen == ["checkpoint-3"] and reshard.verify(tmp_path / "copy").ok
    assert _folders(tmp_path) == ["8", "copy"]


def test_a_callback_finds_the_whole_checkpoint(tmp_path):
    class Upload(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            name = f"checkpoint-{state.global_step}"
            shutil.copytree(tmp_path / "run" / name, tmp_path / "copies" / name)

    truth = _train(tmp_path / "run", callbacks=[Upload()])
    _assert_same(_train(tmp_path, tmp_path / "copies/checkpoint-6"), truth, exact=True)


@pytest.mark.parametrize("lost", [[".metadata"], ["trainer_state.json"], ["*"]])
def test_an_unfinished_folder_is_neither_resumed_nor_counted(tmp_path, stock, lost):
    _train(tmp_path)
    (tmp_path / "checkpoint-8").rename(unfinished := tmp_path / "checkpoint-80")
    for path in (path for pattern in lost for path in unfinished.glob(pattern)):
        path.unlink() if path.is_file() else shutil.rmtree(path)
    with pytest.raises(reshard.ReshardError):
        _train(tmp_path, unfinished)
    with pytest.warns(UserWarning, match="checkpoint-80 is skipped"):
        _assert_same(_train(tmp_path, True, save_total_limit=2), stock(), exact=True)
    assert _folders(tmp_path) == ["6", "8"]


def test_there_is_nothing_to_resume(tmp_path):
    with pytest.raises(ValueError, match="No valid checkpoint"):
        _train(tmp_path, True)


def test_the_trainers_own_later_folders_are_replaced(tmp_path, stock):
    shutil.copytree(stock().out, tmp_path, dirs_exist_ok=True)
    _train(tmp_path, tmp_path / "checkpoint-3")
    assert _folders(tmp_path) == ["3", "6", "8"]
    assert not (tmp_path / "checkpoint-6/model.safetensors").exists()
    _assert_same(_train(tmp_path, tmp_path / "checkpoint-6"), stock(), exact=True)


def _fails_on_the_first_rank(out):
    class Tokenizer:
        def save_pretrained(self, folder):
            if folder.endswith("6"):
                raise OSError("no room")

    # Only this rank would wait for the save.
    hook = type("Hook", (transformers.TrainerCallback,), {"on_save": lambda *a, **k: None})
    with launched(), pytest.raises(reshard.ReshardError, match="no room"):
        trainer = _trainer(out, _model(), save_total_limit=1, callbacks=[hook] * dist.get_rank())
        trainer.processing_class = Tokenizer()
        trainer.train()


def test_a_failed_save_stops_every_rank_and_removes_nothing(ranks, tmp_path):
    ranks(2).run(_fails_on_the_first_rank, tmp_path)
    assert [path.parent.name for path in tmp_path.glob("*/trainer_state.json")] == ["checkpoint-3"]


def test_the_last_saves_failure_is_raised_by_train(tmp_path):
    full = mock.patch.object(commit.Attempt, "commit", side_effect=OSError("no room"))
    with full, pytest.raises(reshard.ReshardError, match="no room"):
        _train(tmp_path, max_steps=1)


def test_another_global_batch_resumes_only_on_request(tmp_path, stock):
    source, smaller = stock().out / "checkpoint-3", {"per_device_train_batch_size": 6}
    with pytest.raises(reshard.MismatchError, match="repeated or skipped"):
        _train(tmp_path, source, **smaller)
    assert len(_train(tmp_path, source, ignore_data_skip=True, **smaller).losses) == STEPS


def test_another_order_is_refused_where_the_epoch_does_not_show_it(ranks, tmp_path):
    grouped = {"train_sampling_strategy": "group_by_length", "save_steps": 1}
    ranks(2).run(_train, tmp_path / "a", wrapper="ddp", **grouped)
    with pytest.raises(reshard.MismatchError, match="group_by_length"):
        _train(tmp_path, tmp_path / "a/checkpoint-3", **grouped)
    with pytest.raises(reshard.MismatchError, match="was 12, and is 13 now"):
        _train(tmp_path, tmp_path / "a/checkpoint-3", per_device_train_batch_size=13, **grouped)
    with pytest.warns(UserWarning, match="rng_state"):  # at an epoch's end
        assert len(_train(tmp_path, tmp_path / "a/checkpoint-5", **grouped).losses) == STEPS


def test_a_finished_run_takes_no_further_step_and_lists_its_losses(tmp_path, stock):
    _train(tmp_path)
    _assert_same(_train(tmp_path, True), stock(), exact=True)
    rows = json.loads(command("ls", tmp_path, "--json").out)["checkpoints"]
    losses = {step: {"loss": stock().losses[step - 1]} for step in (3, 6, 8)}
    assert {row["step"]: row["metrics"] for row in rows} == losses


def test_weights_alone_resume_only_on_request(tmp_path):
    _train(tmp_path, save_only_model=True, max_steps=3)
    with pytest.raises(reshard.MismatchError, match="save_only_model=True"):
        _train(tmp_path, True)
    assert len(_train(tmp_path, True, save_only_model=True).losses) == STEPS


@pytest.mark.parametrize("cls", [Trainer, transformers.Trainer], ids=["reshard", "the Trainer's"])
def test_the_gradient_scaler_resumes(tmp_path, cls):
    def scale(cls, resume=None):
        with launched():
            trainer = _trainer(tmp_path, _model(), cls)
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2)
            trainer.accelerator.native_amp = True
            trainer.train(resume)
            return trainer.accelerator.scaler.get_scale()

    assert scale(cls) == scale(Trainer, str(tmp_path / "checkpoint-3")) == 4 * 2 ** (STEPS // 2)


def test_the_trainers_sharded_adapter_resumes_at_another_size(ranks, tmp_path, stock):
    options = {"stock": True, "wrapper": "fsdp2", "fsdp": "SHARDED_STATE_DICT", "adapter": "lora"}
    ranks(2).run(_train, tmp_path / "a", **options)
    with pytest.warns(UserWarning, match="rng_state"):
        run = _train(tmp_path / "b", tmp_path / "a/checkpoint-3", adapter="lora")
    _assert_same(run, stock(adapter="lora"))


def test_callbacks_and_the_tokenizer_are_saved(tmp_path):
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    stopping = transformers.EarlyStoppingCallback(early_stopping_patience=5)
    with launched():
        trainer = _trainer(tmp_path, _model(), callbacks=[stopping], **BEST)
        trainer.processing_class = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
        trainer.train()
    saved = json.loads((tmp_path / "checkpoint-8/trainer_state.json").read_text())
    assert saved["stateful_callbacks"]["EarlyStoppingCallback"] == stopping.state()
    reshard.convert(tmp_path / "checkpoint-8", tmp_path / "hf", to="hf")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").get_vocab()["b"] == 1


def test_a_push_has_weights_and_a_finished_checkpoint(tmp_path):
    pushed = []

    def push(folder):
        pushed.append(reshard.diff(reshard.open(folder).model, trainer.model).differences)
        pushed.append(reshard.diff(tmp_path / "model.safetensors", trainer.model).differences)

    with launched():
        trainer = _trainer(tmp_path, _model())
        trainer.args.push_to_hub, trainer._push_from_checkpoint = True, push
        trainer.train()
    assert pushed == [[]] * 6


def test_the_order_of_the_bases_is_checked():
    with pytest.raises(reshard.UnsupportedError, match="would do nothing"):
        type("Late", (transformers.Trainer, reshard.TrainerMixin), {})


def test_a_trainer_without_the_hooks_is_refused(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_finalize_training")
    with pytest.raises(reshard.UnsupportedError, match="_finalize_training"):
        _train(tmp_path)


def test_rng_takes_the_trainers_random_state_and_refuses_any_other(stock):
    folder = stock().out / "checkpoint-3"
    reshard.load(folder, {"rng": reshard.RNG()}, at={"rng": "rng_state"})
    stored = torch.load(folder / "rng_state.pth", weights_only=False)
    assert torch.equal(torch.get_rng_state(), stored["cpu"])
    with pytest.raises(reshard.MismatchError, match="not a random state") as caught:
        reshard.load(folder, {"rng": reshard.RNG()}, at={"rng": "scheduler"})
    assert not caught.value.target_modified


def test_deepspeed_is_refused(tmp_path):
    with launched(), pytest.raises(reshard.UnsupportedError, match="DeepSpeed keeps"):
        (trainer := _trainer(tmp_path, _model())).is_deepspeed_enabled = True
        trainer.train()
