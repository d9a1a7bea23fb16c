"""`accelerate_state`, against jobs that never stopped."""

import copy
import itertools
import pickle
import random
import warnings
from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration, DistributedType
from launched import force_fsdp2, launched, llama, wrapper_of
from torch import nn
from torch.optim import lr_scheduler

import reshard

BATCH, STEPS, IN_EPOCH = 12, 12, 5
TOKENS = torch.randint(31, (BATCH * IN_EPOCH, 6), generator=torch.Generator().manual_seed(0))


class Root(lr_scheduler.LRScheduler):
    """Its state dict leaves out its length."""

    def __init__(self, optimizer, length):
        self.length = length
        super().__init__(optimizer)

    def get_lr(self):
        return [base * (1 - self.last_epoch / self.length) ** 0.5 for base in self.base_lrs]

    def state_dict(self):
        return {key: value for key, value in super().state_dict().items() if key != "length"}


def _in_sequence(optimizer, n):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=6 * n),
        lr_scheduler.LambdaLR(optimizer, lambda tick: 1 - tick / (20 * n)),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [6 * n])


# Each takes the optimizer, and the number by which the program stretches its schedule.
SCHEDULES = {
    "linear": lambda o, n: transformers.get_linear_schedule_with_warmup(o, 2 * n, 20 * n),
    "cosine": lambda o, n: transformers.get_cosine_schedule_with_warmup(o, 6 * n, 20 * n),
    "constant": lambda o, n: transformers.get_constant_schedule_with_warmup(o, n),
    "plateau first": lambda o, n: lr_scheduler.LambdaLR(o, lambda t: 0.1 ** (t >= 9 * n)),
    "step": lambda o, n: lr_scheduler.StepLR(o, 3 * n, 0.5),
    "annealing": lambda o, n: lr_scheduler.CosineAnnealingLR(o, 20 * n),
    "one cycle": lambda o, n: lr_scheduler.OneCycleLR(o, 0.01, total_steps=11 * n),
    "sequence": _in_sequence,
    "root": lambda o, n: Root(o, 20 * n),
    "warm-up not stretched": lambda o, n: transformers.get_linear_schedule_with_warmup(
        o, 5, 20 * n
    ),
    "in a fixed warm-up": lambda o, n: transformers.get_cosine_schedule_with_warmup(o, 12, 20 * n),
    "decay not stretched": lambda o, n: transformers.get_linear_schedule_with_warmup(o, 6 * n, 36),
    "flat": lambda o, n: transformers.get_constant_schedule(o),
    "warm-up alone": lambda o, n: transformers.get_constant_schedule_with_warmup(o, 12),
    "stairs": lambda o, n: lr_scheduler.LambdaLR(o, lambda t: 0.5 ** (t // 5)),
}


def _save(accelerator, path, how):
    if how == "reshard":
        reshard.save(path, reshard.accelerate_state(accelerator))
    elif how == "accelerate" or accelerator.is_main_process:
        accelerator.save_state(str(path))


def _rates(
    name,
    stretch,
    source=None,
    path=None,
    how="reshard",
    steps=(0, 4),
    sgd=False,
    scaled=None,
    **options,
):
    """From the first of `steps` to the end, saving at the second. Or the refusal."""
    with launched():
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, **options)
        model = nn.Linear(2, 2)
        optimizer = (torch.optim.SGD if sgd else torch.optim.Adam)(model.parameters(), 0.01)
        scheduler = SCHEDULES[name](optimizer, stretch or accelerator.num_processes)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        if source:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".*random_states")
                    state = reshard.accelerate_state(accelerator, scaled_schedule=scaled)
                    reshard.load(source, state, optional="random_states")
            except reshard.MismatchError as error:
                assert not error.target_modified
                return str(error)
        rates = []
        for step in range(steps[0], STEPS):
            if path and step == steps[1]:
                _save(accelerator, path, how)
            rates.append(optimizer.param_groups[0]["lr"])
            for _ in range(2):
                with accelerator.accumulate(model):
                    accelerator.backward(model(torch.ones(2)).sum())
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
        return rates


@pytest.mark.parametrize(
    ("name", "stretch", "how", "goes_on"),
    [
        *((name, None, "reshard", True) for name in ("linear", "plateau first", "one cycle")),
        *((name, 2, "reshard", True) for name in ("cosine", "plateau first", "sequence", "root")),
        *((name, None, "reshard", False) for name in ("sequence", "root", "warm-up not stretched")),
        *((name, None, "accelerate", True) for name in ("linear", "constant", "step")),
        *((name, 2, "accelerate", True) for name in ("linear", "warm-up alone", "stairs")),
        *((name, None, "accelerate", False) for name in ("plateau first", "sequence", "root")),
    ],
)
def test_the_rate_goes_on_or_the_scheduler_is_refused(ranks, tmp_path, name, stretch, how, goes_on):
    truth = ranks(2).run(_rates, name, stretch, None, tmp_path / "4", how)[0]
    assert ranks(2).run(_rates, name, stretch, tmp_path / "4", steps=(4, 4))[0] == truth[4:]
    found = ranks(3).run(_rates, name, stretch, tmp_path / "4", tmp_path / "7", steps=(4, 7))
    if not goes_on:
        assert all(
            '"scheduler" was stepped 2 times' in one and "3 times now" in one for one in found
        )
        return
    assert found == [pytest.approx(truth[4:], rel=1e-9)] * 3
    assert ranks(3).run(_rates, name, stretch, tmp_path / "7", steps=(7, 7))[0] == found[0][3:]
    assert _rates(name, stretch, tmp_path / "7", steps=(7, 7)) == pytest.approx(truth[7:], rel=1e-9)


@pytest.mark.parametrize(
    ("name", "stretch", "scaled"),
    [
        ("cosine", None, True),
        ("cosine", 2, False),
        ("decay not stretched", None, False),
        ("in a fixed warm-up", None, False),
        ("sequence", None, False),
    ],
)
def test_a_last_rate_from_the_warm_up_needs_the_programs_word(
    ranks, tmp_path, name, stretch, scaled
):
    truth = ranks(2).run(_rates, name, stretch, None, tmp_path, "accelerate")[0]
    assert "scaled_schedule=" in _rates(name, stretch, tmp_path, steps=(4, 4))
    stretch = None if scaled else 2
    found = ranks(3).run(_rates, name, stretch, tmp_path, steps=(4, 4), scaled=scaled)
    assert found == [pytest.approx(truth[4:], rel=1e-9)] * 3
    assert "cannot give" in _rates(name, stretch, tmp_path, steps=(4, 4), scaled=not scaled)


def _without_accelerate(path):
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler, rates = SCHEDULES["linear"](optimizer, 1), []
    for step in range(STEPS):
        if step == 4:
            reshard.save(path, {"model": model, "optimizer": optimizer, "scheduler": scheduler})
        rates.append(optimizer.param_groups[0]["lr"])
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        scheduler.step()
    return rates


class _Regression(nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


def _with_trainer(path):
    with launched():
        options = {"warmup_steps": 2, "learning_rate": 0.01, "save_steps": 4, "use_cpu": True}
        args = transformers.TrainingArguments(path, max_steps=20, **options)
        optimizer = torch.optim.Adam((model := _Regression(2, 2)).parameters(), 0.01)
        data = [{"x": torch.ones(2)}] * 16
        transformers.Trainer(model, args, train_dataset=data, optimizers=(optimizer, None)).train()


def test_a_scheduler_that_accelerate_did_not_step(ranks, tmp_path):
    truth = ranks(2).run(_without_accelerate, tmp_path / "plain")[0]
    ranks(2).run(_with_trainer, tmp_path)
    for name, stretch in itertools.product(["plain", "checkpoint-4"], [None, 1]):
        found = ranks(2).run(_rates, "linear", stretch, tmp_path / name, steps=(4, 4))
        assert found[0] == pytest.approx(truth[4:]), name


@pytest.mark.parametrize("name", ["linear", "flat", "annealing"])
def test_one_process_takes_over_from_a_save_state_of_the_first(ranks, tmp_path, name):
    truth = ranks(2).run(_rates, name, None, None, tmp_path, "first")[0]
    found = _rates(name, None, tmp_path, steps=(4, 4))
    assert "load_state" in found if name == "annealing" else found == pytest.approx(truth[4:])


@pytest.mark.parametrize("name", ["linear", "annealing"])
@pytest.mark.parametrize("size", [2, 3])
def test_a_save_state_that_only_the_first_process_called(ranks, tmp_path, name, size):
    truth = ranks(2).run(_rates, name, None, None, tmp_path, "first")[0]
    assert ranks(size).run(_rates, name, None, tmp_path, steps=(4, 4))[0] == pytest.approx(
        truth[4:]
    )


def test_without_a_count_of_steps_such_a_save_is_refused(ranks, tmp_path):
    ranks(2).run(_rates, "linear", None, None, tmp_path, "first", sgd=True)
    found = ranks(2).run(_rates, "linear", None, tmp_path, steps=(4, 4), sgd=True)
    assert "only the first process called save_state" in found[0]


@pytest.mark.parametrize("how", ["reshard", "accelerate"])
def test_a_scheduler_that_takes_one_tick_at_any_size(ranks, tmp_path, how):
    options = {"dataloader_config": DataLoaderConfiguration(split_batches=True)}
    truth = ranks(2).run(_rates, "sequence", 1, None, tmp_path, how, **options)[0]
    assert ranks(3).run(_rates, "sequence", 1, tmp_path, steps=(4, 4), **options)[0] == truth[4:]


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def _job(wrapper, seed, stateful=False, dropout=0.0, accumulation=1, batch=BATCH, workers=0):
    data = DataLoaderConfiguration(
        use_seedable_sampler=True, data_seed=3, use_stateful_dataloader=stateful
    )
    accelerator = Accelerator(
        cpu=True, dataloader_config=data, gradient_accumulation_steps=accumulation
    )
    if wrapper == "fsdp2":
        force_fsdp2(accelerator, state_dict_type="SHARDED_STATE_DICT")
    model, size = llama(seed, attention_dropout=dropout), accelerator.num_processes
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    loader = torch.utils.data.DataLoader(
        TOKENS,
        batch // size // accumulation,
        shuffle=True,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
    )
    parts = accelerator.prepare(model, optimizer, loader, SCHEDULES["linear"](optimizer, size))
    assert wrapper_of(*parts[:2]) == wrapper
    accelerator.register_for_checkpointing(progress := Progress(), parts[3])
    names = ["model", "optimizer", "loader", "scheduler"]
    return SimpleNamespace(accelerator=accelerator, progress=progress, **dict(zip(names, parts)))


def _batches(job):
    """A stateful loader finds its own place, and any other is put there by hand."""
    epoch, taken = divmod(job.progress.step, IN_EPOCH)
    if not job.loader.use_stateful_dataloader:
        job.loader.set_epoch(epoch)
        if taken:
            taken *= job.accelerator.gradient_accumulation_steps
            with torch.random.fork_rng():
                rest = iter(job.accelerator.skip_first_batches(job.loader, taken))
                first = next(rest)
            yield from itertools.chain([first], rest)
            job.loader.set_epoch(epoch + 1)
    while True:
        yield from job.loader


def _losses(root, wrapper, source=None, how="reshard", **options):
    with launched(), reshard.Checkpointer(root) as run, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*random_states")
        job = _job(wrapper, 1 if source else 0, **options)
        accelerator, losses, parts = job.accelerator, [], []
        state = reshard.accelerate_state(accelerator)
        if source:
            reshard.load(source, state)
        for batch in _batches(job):
            with accelerator.accumulate(job.model):
                accelerator.backward(loss := job.model(input_ids=batch, labels=batch).loss)
                job.optimizer.step()
                job.scheduler.step()
                job.optimizer.zero_grad()
            parts.append(accelerator.reduce(loss.detach(), "mean").item())
            if accelerator.sync_gradients:
                losses.append(sum(parts) / len(parts))
                parts.clear()
                job.progress.step += 1
                if job.progress.step in (3, 5, 7) and how == "reshard":
                    run.save(job.progress.step, state)
                elif job.progress.step in (5, 7):
                    accelerator.save_state(f"{root}/step-{job.progress.step}")
                if job.progress.step == STEPS:
                    return losses


@pytest.mark.parametrize("how", ["reshard", "accelerate"])
@pytest.mark.parametrize(("before", "after"), [("ddp", "fsdp2"), ("fsdp2", "ddp")])
def test_losses_continue_from_2_ranks_to_3(ranks, tmp_path, before, after, how):
    truth = ranks(2).run(_losses, tmp_path / "a", before, how=how, accumulation=3)[0]
    found = ranks(3).run(_losses, tmp_path / "b", after, tmp_path / "a/step-7", accumulation=2)[0]
    assert found == pytest.approx(truth[7:], rel=1e-4)


@pytest.mark.parametrize(
    "options", [{"how": "reshard"}, {"how": "accelerate"}, {"stateful": True}], ids=str
)
def test_at_the_same_size_it_is_exact(ranks, tmp_path, options):
    options = options | {"dropout": 0.3}
    truth = ranks(2).run(_losses, tmp_path / "a", "ddp", **options)[0]
    for step in (5, 7):
        source = tmp_path / f"a/step-{step}"
        assert (
            ranks(2).run(_losses, tmp_path / str(step), "ddp", source, **options)[0] == truth[step:]
        )


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loader_goes_on_at_another_size(ranks, tmp_path, workers):
    options = {"stateful": True, "workers": workers}
    truth = ranks(2).run(_losses, tmp_path / "a", "ddp", **options)[0]
    for step in (3, 5, 7):
        source = tmp_path / f"a/step-{step}"
        found = ranks(3).run(_losses, tmp_path / f"3-{step}", "ddp", source, **options)[0]
        assert found == pytest.approx(truth[step:], rel=1e-4)
    assert _losses(tmp_path / "1", "plain", source, **options) == pytest.approx(truth[7:], rel=1e-4)
    with pytest.raises(reshard.MismatchError, match="same global batch"):
        _losses(tmp_path / "other", "plain", source, batch=6, **options)


def _with_validation(root, stop, **workers):
    """Each batch and a random number. It saves after batch `stop`, and validates after the 4th."""
    with launched(), reshard.Checkpointer(root) as run:
        torch.manual_seed(0)
        data = DataLoaderConfiguration(use_seedable_sampler=True, use_stateful_dataloader=True)
        accelerator, seen = Accelerator(cpu=True, dataloader_config=data), []
        loader = torch.utils.data.DataLoader(range(10), 2, shuffle=True, **workers)
        held_out = torch.utils.data.DataLoader(range(4), 2)
        _, loader, held_out = accelerator.prepare(nn.Linear(2, 2), loader, held_out)
        step = run.resume(state := reshard.accelerate_state(accelerator)) or 0
        while step < 10:
            for batch in loader:
                step += 1
                seen.append((batch.tolist(), torch.rand(1).item(), step == 4 and len([*held_out])))
                if step == stop:
                    run.save(step, state)
        return seen


@pytest.mark.parametrize("stop", [2, 5])
@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
def test_a_stateful_loader_resumes_exactly_in_its_first_epoch(tmp_path, workers, stop):
    truth = _with_validation(tmp_path, stop, **workers)
    assert _with_validation(tmp_path, None, **workers) == truth[stop:]


class _Batches:
    def __len__(self):
        return 4

    def __iter__(self):
        yield from torch.randperm(8).view(4, 2).tolist()


class _Buckets:
    def __init__(self):
        self.buckets = {"short": [0, 1, 2, 3], "long": [4, 5, 6, 7]}

    def __len__(self):
        return 8

    def __iter__(self):
        for bucket in self.buckets.values():
            bucket[:] = [bucket[at] for at in torch.randperm(4)]
            yield from bucket


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("kind", ["generator", "buckets", "batches", "weights"])
def test_noting_an_order_changes_no_batch(kind, stateful):
    def batches(is_noted):
        torch.manual_seed(0)
        data = DataLoaderConfiguration(use_stateful_dataloader=stateful)
        accelerator = Accelerator(cpu=True, dataloader_config=data)
        options = {
            "generator": {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
            "buckets": {"sampler": _Buckets()},
            "batches": {"batch_sampler": _Batches()},
            "weights": {"sampler": torch.utils.data.WeightedRandomSampler([1] * 8, 8)},
        }
        loader = torch.utils.data.DataLoader(range(8), **options[kind])
        _, loader = accelerator.prepare(nn.Linear(2, 2), loader)
        if is_noted:
            reshard.accelerate_state(accelerator)
        if kind == "weights":
            loader.batch_sampler.sampler.weights = torch.eye(8)[3]
        if not stateful:
            loader = copy.deepcopy(pickle.loads(pickle.dumps(loader)))
        return [batch.tolist() for _ in range(2) for batch in loader]

    with launched():
        assert batches(True) == batches(False)


class _InPlace(torch.utils.data.Sampler):
    def __init__(self):
        self.indices = list(range(8))

    def __len__(self):
        return 8

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class _Regrouped(torch.utils.data.BatchSampler):
    def __iter__(self):
        yield from list(super().__iter__())


@pytest.mark.parametrize("stop", [4, 6])
@pytest.mark.parametrize("kind", ["shared", "in place", "two levels"])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_what_a_sampler_remembers_is_restored(tmp_path, workers, kind, stop):
    def job(first):
        torch.manual_seed(first), random.seed(first)
        own, seen = torch.Generator().manual_seed(first), []
        inner = torch.utils.data.RandomSampler(range(8), generator=own)
        options = {
            "shared": {"shuffle": True, "generator": own, "batch_size": 2},
            "in place": {"sampler": _InPlace(), "batch_size": 2},
            "two levels": {"batch_sampler": _Regrouped(inner, 2, False)},
        }
        data = DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = Accelerator(cpu=True, dataloader_config=data)
        loader = torch.utils.data.DataLoader(range(8), **options[kind], **workers)
        _, loader = accelerator.prepare(nn.Linear(2, 2), loader)
        state = reshard.accelerate_state(accelerator)
        if first:
            reshard.load(tmp_path, state)
        while first + len(seen) < 16:
            for batch in loader:
                noise = torch.rand(1, generator=own) if kind == "shared" else None
                seen.append((batch.tolist(), noise))
                if not first and len(seen) == stop:
                    reshard.save(tmp_path, reshard.accelerate_state(accelerator))
        return seen

    with launched():
        truth = job(0)
    with launched():
        assert job(stop) == truth[stop:]
    assert [batch for batch, _ in truth[:4]] != [batch for batch, _ in truth[4:8]]


def _unseeded(root, stop, stateful, kind="shuffle", workers=0, late=False):
    """Each batch of three epochs. Every job has its own random state, and saves after `stop`."""
    with launched(), reshard.Checkpointer(root) as run:
        torch.manual_seed(1 if stop else 2)
        data = DataLoaderConfiguration(use_stateful_dataloader=stateful)
        data.dispatch_batches = kind == "dispatched"
        accelerator, seen = Accelerator(cpu=True, dataloader_config=data), []
        rows, make = range(8 * accelerator.num_processes), torch.utils.data.DataLoader
        options = {"shuffle": True}
        if kind == "weighted":
            options = {
                "sampler": torch.utils.data.WeightedRandomSampler([1] * len(rows), len(rows))
            }
        elif kind == "torchdata":
            make = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
        options = (
            {"batch_sampler": _Batches()} if kind == "batches" else options | {"batch_size": 2}
        )
        loader = make(rows, num_workers=workers, **options)
        _, loader = accelerator.prepare(nn.Linear(2, 2), loader)
        step = 0 if late else run.resume(reshard.accelerate_state(accelerator)) or 0
        while step < 12:
            is_skipping = step % 4 and not stateful
            for batch in (
                accelerator.skip_first_batches(loader, step % 4) if is_skipping else loader
            ):
                seen.append(batch.tolist())
                if (step := step + 1) == stop:
                    run.save(step, reshard.accelerate_state(accelerator))
        return seen


@pytest.mark.parametrize("stop", [2, 4, 6])
@pytest.mark.parametrize("kind", ["shuffle", "weighted", "batches"])
@pytest.mark.parametrize(("stateful", "workers"), [(False, 0), (True, 0), (True, 1)])
def test_a_loader_without_a_seed_repeats_its_order(tmp_path, stateful, workers, kind, stop):
    truth = _unseeded(tmp_path, stop, stateful, kind, workers)
    found = _unseeded(tmp_path, None, stateful, kind, workers)
    rest = 12 if stateful else -stop % 4 or 12  # a second pass of a plain loader draws a seed
    assert found[:rest] == truth[stop:][:rest]


@pytest.mark.parametrize("stop", [4, 6])
@pytest.mark.parametrize("how", [(False,), (True,), (True, "torchdata")], ids=str)
def test_ranks_repeat_an_order_without_a_seed(ranks, tmp_path, how, stop):
    truth = ranks(2).run(_unseeded, tmp_path, stop, *how)
    assert ranks(2).run(_unseeded, tmp_path, None, *how) == [one[stop:] for one in truth]


def _dispatched(root, stop):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*order cannot be repeated")
        return _unseeded(root, stop, False, "dispatched")


def test_ranks_that_are_dealt_their_batches_need_no_order(ranks, tmp_path):
    truth = ranks(2).run(_dispatched, tmp_path, 6)
    found = ranks(2).run(_dispatched, tmp_path, None)
    # accelerate skips too few of such batches, so the epoch's last two may come later.
    assert all(whole[6:8] in (one[:2], one[1:3]) for one, whole in zip(found, truth))


def test_a_stateful_loader_whose_order_is_lost_is_refused(tmp_path):
    _unseeded(tmp_path, 2, True, late=True)
    with pytest.raises(reshard.MismatchError, match='Leave "dl_state_dict" out'):
        _unseeded(tmp_path, None, True)


def test_a_checkpoint_converts_and_loads_without_accelerate(tmp_path):
    with launched():
        job = _job("plain", 0)
        job.scheduler.scheduler.last_epoch = 3
        reshard.save(tmp_path / "saved", reshard.accelerate_state(job.accelerator))
    reshard.convert(tmp_path / "saved", tmp_path / "hf", to="hf")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    torch.testing.assert_close(exported.state_dict(), job.model.state_dict(), rtol=0, atol=0)
    optimizer = torch.optim.AdamW(exported.parameters())
    scheduler = SCHEDULES["linear"](optimizer, 1)
    state = {"model": exported, "optimizer": optimizer, "scheduler": scheduler}
    reshard.load(tmp_path / "saved", state)
    assert scheduler.last_epoch == 3


@pytest.mark.parametrize("how", ["reshard", "accelerate"])
def test_several_models_and_the_count_of_batches_under_a_key(tmp_path, how):
    def build():
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
        models = [nn.Linear(2, 2), nn.Linear(2, 2)]
        optimizers = [torch.optim.Adam(one.parameters()) for one in models]
        return accelerator, accelerator.prepare(*models, *optimizers)

    with launched():
        accelerator, old = build()
        for model, optimizer in zip(old[:2], old[2:]):
            model(torch.rand(2)).square().sum().backward()
            optimizer.step()
        accelerator.step = 3
        _save(accelerator, tmp_path, how)
        accelerator, new = build()
        report = reshard.load(
            tmp_path, {"all": reshard.accelerate_state(accelerator)}, at={"all": ""}
        )
    assert accelerator.step == 3 and not report.left
    for a, b in zip(old, new):
        found, wanted = (one.state_dict().get("state", one.state_dict()) for one in (b, a))
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_an_order_that_cannot_be_repeated_is_pointed_out(tmp_path):
    with launched():
        accelerator = Accelerator(cpu=True)
        loader = torch.utils.data.DataLoader(TOKENS, 2, shuffle=True)
        _, loader = accelerator.prepare(nn.Linear(2, 2), loader)
        next(batches := iter(loader))
        reshard.save(tmp_path, state := reshard.accelerate_state(accelerator))
        with pytest.warns(UserWarning, match="use_seedable_sampler"):
            reshard.load(tmp_path, state)
        batches.close()


def test_it_is_called_after_prepare_and_calls_no_hooks():
    with launched():
        accelerator = Accelerator(cpu=True)
        with pytest.raises(reshard.UnsupportedError, match="Call accelerate_state after"):
            reshard.accelerate_state(accelerator)
        accelerator.prepare(nn.Linear(2, 2))
        accelerator.register_save_state_pre_hook(lambda *_: None)
        with pytest.warns(UserWarning, match="does not call the hooks"):
            reshard.accelerate_state(accelerator)


def test_a_prepared_loader_is_no_data_position():
    with launched(), pytest.raises(reshard.UnsupportedError, match="do not prepare it"):
        reshard.DataPosition(Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(TOKENS)))


@pytest.mark.parametrize("how", ["reshard", "accelerate", "converted", "in memory"])
def test_a_new_run_starts_from_any_copy_with_scaler_and_loader(tmp_path, how):
    def build(seed):
        job = _job("plain", seed, stateful=True)
        job.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (3 + seed))
        return job, reshard.accelerate_state(job.accelerator)

    with launched():
        old, state = build(0)
        next(batches := iter(old.loader))
        _save(old.accelerator, source := tmp_path / "saved", how.replace("converted", "reshard"))
        if how == "converted":
            reshard.convert(source, source := tmp_path / "saved.pt", as_is=True)
        elif how == "in memory":
            source = reshard.state_dict(state)
        new, state = build(1)
        assert reshard.Checkpointer(tmp_path / "run").resume(state, initial=source) is None
        assert new.accelerator.scaler.get_scale() == 8
        assert torch.equal(next(iter(new.loader)), next(batches))


@pytest.mark.parametrize("engine", ["DEEPSPEED", "MEGATRON_LM", "XLA"])
def test_an_engine_that_keeps_the_state_is_refused(engine):
    with launched():
        (accelerator := Accelerator(cpu=True)).prepare(nn.Linear(2, 2))
        accelerator.state.distributed_type = DistributedType(engine)
        with pytest.raises(reshard.UnsupportedError, match=f"Under {engine}"):
            reshard.accelerate_state(accelerator)
