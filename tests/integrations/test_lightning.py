"""A real `Trainer` that saves and resumes through the plugin."""

import argparse
import enum
import importlib
import io
import multiprocessing
import os
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import lightning
import numpy as np
import pytest
import pytorch_lightning
import stored
import tinylm
import torch
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from omegaconf import OmegaConf
from torch import nn

import reshard

pytestmark = pytest.mark.filterwarnings("ignore")


class Module(lightning.LightningModule):
    def __init__(self, seed, extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.model, self.losses = tinylm.build(seed), []

    def training_step(self, batch):
        loss = tinylm.loss(self.model, self.global_step)
        self.losses.append(loss.item())
        self.log("loss", loss)
        self.log("score", float((self.current_epoch * 2 + 2) % 5))  # neither rises nor falls
        return loss

    def configure_optimizers(self):
        optimizer = tinylm.adamw(self.model)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


_QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
_BEST_AND_LAST = {"monitor": "loss", "save_top_k": 1, "save_last": True}


def _fit(folder, epochs, seed, plugin, resume=None, keep=_BEST_AND_LAST, extra=None, **options):
    trainer = lightning.Trainer(
        max_epochs=epochs,
        plugins=[reshard.LightningCheckpointIO() if plugin is True else plugin] if plugin else [],
        callbacks=[ModelCheckpoint(folder, **keep)],
        accelerator="cpu",
        **_QUIET | options.pop("trainer", {}),
    )
    data = torch.utils.data.DataLoader([0, 1])
    trainer.fit(module := Module(seed, extra), data, ckpt_path=resume, **options)
    return module


def _assert_same(found, expected):
    """In type and in value."""
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor | np.ndarray):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert getattr(found, "requires_grad", None) == getattr(expected, "requires_grad", None)
    elif isinstance(expected, nn.Module):
        _assert_same(dict(found.named_parameters()), dict(expected.named_parameters()))
    elif isinstance(expected, dict | list | tuple):
        assert len(found) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            _assert_same(found[key], expected[key])
    else:
        assert found == expected


@pytest.mark.parametrize("first_by_plugin", [True, False])
def test_a_resumed_run_has_the_same_losses(tmp_path, first_by_plugin):
    straight = _fit(tmp_path / "straight", 5, 0, plugin=False)
    first = _fit(tmp_path / "run", 2, 0, first_by_plugin)
    second = _fit(tmp_path / "run", 5, 1, plugin=True, resume="last")
    assert first.losses + second.losses == straight.losses
    assert (tmp_path / "run/last.ckpt").is_dir() == first_by_plugin
    assert len(list((tmp_path / "run").iterdir())) == 2
    reshard.load(tmp_path / "run/last.ckpt", model := tinylm.build(2))
    assert torch.equal(model.head.weight, straight.model.head.weight)


def test_removing_a_link_leaves_the_checkpoint_behind_it(tmp_path):
    plugin = reshard.LightningCheckpointIO()
    plugin.save_checkpoint({"epoch": 3}, tmp_path / "best.ckpt")
    (tmp_path / "last.ckpt").symlink_to("best.ckpt")
    plugin.remove_checkpoint(tmp_path / "last.ckpt")
    assert [path.name for path in tmp_path.iterdir()] == ["best.ckpt"]
    assert plugin.load_checkpoint(tmp_path / "best.ckpt") == {"epoch": 3}


def _killed_save(path):
    os.replace = lambda *_: os._exit(9)
    reshard.LightningCheckpointIO().save_checkpoint({"state_dict": {"w": torch.ones(2)}}, path)


def test_a_killed_first_save_is_no_last_checkpoint(tmp_path):
    child = multiprocessing.get_context("fork").Process(
        target=_killed_save, args=[tmp_path / "last.ckpt"]
    )
    child.start()
    child.join()
    assert child.exitcode == 9 and any(tmp_path.rglob("*.distcp"))
    assert len(_fit(tmp_path, 1, 0, plugin=True, resume="last").losses) == 2
    assert sorted(os.listdir(tmp_path)) == ["epoch=0-step=2.ckpt", "last.ckpt"]


def test_storage_options_reach_a_checkpoint_that_is_one_file(s3):
    torch.save({"epoch": 1}, old := io.BytesIO())
    s3.fs.pipe(s3.url("last.ckpt"), old.getvalue())
    plugin = reshard.LightningCheckpointIO(storage_options=s3.options)
    plugin.save_checkpoint({"epoch": 2}, s3.url("last.ckpt"))
    assert torch.load(io.BytesIO(s3.fs.cat(s3.url("last.ckpt")))) == {"epoch": 2}


@pytest.mark.parametrize(
    "keep",
    [
        {},
        {"save_top_k": -1, "every_n_train_steps": 3},
        {"save_top_k": 0, "save_last": True},
        {"monitor": "score", "save_top_k": 2, "save_last": True},
        {"monitor": "score", "mode": "max", "save_last": "link"},
        {"filename": "same", "monitor": "score", "save_top_k": 2},
        {"filename": "same", "enable_version_counter": False, "save_last": True},
        {"filename": "{epoch}/{loss:.1f}", "monitor": "score", "save_weights_only": True},
    ],
    ids=str,
)
def test_each_mode_keeps_what_it_keeps_without_the_plugin(tmp_path, monkeypatch, keep):
    kept = []
    for plugin in (False, True):
        (tmp_path / "run").mkdir()
        monkeypatch.chdir(tmp_path / "run")
        _fit("c", 2, 0, plugin, keep=keep)
        _fit("c", 4, 1, plugin, "last" if keep.get("save_last") else None, keep)
        read = reshard.LightningCheckpointIO().load_checkpoint if plugin else torch.load
        kept.append({path: read(path) for path in Path("c").rglob("*.ckpt")})
        (tmp_path / "run").rename(tmp_path / str(plugin))
    assert kept[0]
    _assert_same(*kept)


class Stage(enum.Enum):
    WARM = 1


def _objects():
    return {
        "module": nn.Sequential(nn.Linear(2, 2), nn.Tanh()),
        "loss": nn.CrossEntropyLoss(),
        "class": nn.ReLU,
        "hydra": OmegaConf.create({"width": 4, "head": {"width": "${width}", "sizes": [1, 2]}}),
        "enum keys": {Stage.WARM: torch.ones(2)},
        "dict subclass": AttributeDict(mean=torch.ones(2)),
        "parameter": nn.Parameter(torch.ones(2)),
        "trained": [torch.ones(2, requires_grad=True), (torch.ones((), requires_grad=True),)],
        "meta": torch.empty(2, device="meta"),
        "empty": {name: torch.ones(0) for name in ("a.weight", "a.bias", "b.weight")},
        "tuple": (1, torch.ones(2), [2]),
        "compiled names": {"net._orig_mod.weight": torch.ones(2), "module.bias": torch.ones(1)},
        "numpy": np.arange(3),
        "namespace": argparse.Namespace(lr=0.1),
        "sparse": torch.eye(2).to_sparse(),
    }


@pytest.mark.parametrize("is_file", [False, True])
@pytest.mark.parametrize("name", _objects())
def test_a_trusted_checkpoint_comes_back_as_it_was(tmp_path, name, is_file):
    saved = {"state_dict": tinylm.build().state_dict(), "more": {"it": _objects()[name]}}
    plugin, path = reshard.LightningCheckpointIO(), tmp_path / "a.ckpt"
    (torch.save if is_file else plugin.save_checkpoint)(saved, path)
    assert path.is_file() == (is_file or name in ("sparse", "meta"))
    _assert_same(found := plugin.load_checkpoint(path, weights_only=False), saved)
    assert found["state_dict"]._metadata == saved["state_dict"]._metadata


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("weights_only", [None, True])
@pytest.mark.parametrize("is_file", [False, True])
def test_without_trust_no_code_runs_and_no_module_becomes_a_dict(tmp_path, is_file, weights_only):
    plugin = reshard.LightningCheckpointIO()
    write = torch.save if is_file else plugin.save_checkpoint
    for name, value in {"bomb": Bomb(tmp_path / "ran"), "module": nn.Linear(2, 2)}.items():
        write({"it": value}, tmp_path / name)
        with pytest.raises(reshard.UnsupportedError, match="If you trust"):
            plugin.load_checkpoint(tmp_path / name, weights_only=weights_only)
    assert not (tmp_path / "ran").exists()
    with torch.serialization.safe_globals([nn.Linear]):
        allowing = reshard.LightningCheckpointIO(allow=[nn.Linear])
        for one in (allowing, plugin):
            assert type(one.load_checkpoint(tmp_path / "module")["it"]) is nn.Linear
    assert type(allowing.load_checkpoint(tmp_path / "module")["it"]) is nn.Linear
    write(plain := {"args": argparse.Namespace(lr=0.1), "order": np.arange(3)}, tmp_path / "plain")
    _assert_same(plugin.load_checkpoint(tmp_path / "plain", weights_only=weights_only), plain)


def test_a_damaged_file_is_refused(tmp_path):
    torch.save({"state_dict": {"w": torch.full([99], 3.0)}}, path := tmp_path / "a.ckpt")
    stored.flip(path, path.read_bytes().index(np.full(9, 3, np.float32).tobytes()))
    with pytest.raises(reshard.DamageError):
        reshard.LightningCheckpointIO().load_checkpoint(path, weights_only=False)


@pytest.mark.parametrize("name", ["module", "hydra"])
def test_objects_among_the_hyperparameters(tmp_path, name):
    extra, trust = _objects()[name], {"weights_only": False}
    straight = _fit(tmp_path / "straight", 2, 0, False, extra=extra)
    first = _fit(tmp_path, 1, 0, True, extra=extra)
    second = _fit(tmp_path, 2, 1, True, "last", extra=extra, **trust)
    assert first.losses + second.losses == straight.losses
    plugin = reshard.LightningCheckpointIO()
    found = plugin.load_from_checkpoint(Module, tmp_path / "last.ckpt", seed=5, **trust)
    _assert_same(found.state_dict(), straight.state_dict())
    _assert_same(dict(found.hparams), {"seed": 5, "extra": extra})


def test_saving_in_the_background_to_a_slow_disk(tmp_path, monkeypatch):
    straight, sync, slowed = _fit(tmp_path / "straight", 4, 0, False), os.fsync, []

    def slow(file):
        if threading.current_thread() is not threading.main_thread():
            slowed.append(time.sleep(0.01))
        sync(file)

    monkeypatch.setattr(os, "fsync", slow)
    plugin = AsyncCheckpointIO(reshard.LightningCheckpointIO())
    first = _fit(run := tmp_path / "run", 3, 0, plugin, keep={"save_last": True})
    assert slowed and all(reshard.verify(path).ok for path in run.iterdir())
    assert first.losses + _fit(run, 4, 1, True, "last").losses == straight.losses


@mock.patch.dict(os.environ)  # Lightning leaves MASTER_PORT there
def test_another_number_of_devices(tmp_path):
    two, losses = {"devices": 2, "strategy": "ddp_fork_find_unused_parameters_true"}, []
    for plugin in (False, True):
        _fit(folder := tmp_path / str(plugin), 2, 0, plugin, keep={"save_last": True}, trainer=two)
        losses.append(_fit(folder, 3, 1, plugin, "last").losses)
    assert losses[0] == losses[1] and len(losses[0]) == 2


def test_fabric(tmp_path):
    def state(seed):
        model = tinylm.build(seed)
        model, optimizer = fabric.setup(model, tinylm.adamw(model))
        return {"model": model, "optimizer": optimizer, "step": seed}

    fabric = lightning.Fabric(accelerator="cpu", plugins=[reshard.LightningCheckpointIO()])
    saved, live = state(0), state(1)
    tinylm.train(saved["model"], saved["optimizer"], range(2))
    fabric.save(path := tmp_path / "a.ckpt", saved | {"note": "rest"})
    assert path.is_dir() and fabric.load(path, live) == {"note": "rest"} and live["step"] == 0
    for name in ("model", "optimizer"):
        _assert_same(live[name].state_dict(), saved[name].state_dict())


def test_the_trainer_of_pytorch_lightning_takes_the_plugin():
    plugin = reshard.LightningCheckpointIO()
    assert pytorch_lightning.Trainer(plugins=[plugin], **_QUIET).strategy.checkpoint_io is plugin


def _takes_the_plugin_without_the_lightning_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "lightning"]:
        sys.modules[name] = None
    sys.modules.pop("reshard.integrations.lightning", None)
    plugin = importlib.import_module("reshard.integrations.lightning").LightningCheckpointIO()
    assert pytorch_lightning.Trainer(plugins=[plugin], **_QUIET).strategy.checkpoint_io is plugin


def test_pytorch_lightning_alone_is_enough():
    target = _takes_the_plugin_without_the_lightning_package
    (child := multiprocessing.get_context("fork").Process(target=target)).start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("by_plugin", [True, False])
def test_a_converted_ckpt_is_lightnings_own_again(tmp_path, by_plugin):
    straight, first = _fit(tmp_path / "all", 3, 0, False), _fit(tmp_path / "run", 2, 0, by_plugin)
    for number, options in enumerate([{}, {"drop": "optimizer"}, {"dtype": "fp64"}]):
        reshard.convert(tmp_path / "run/last.ckpt", out := tmp_path / f"{number}.ckpt", **options)
        found = Module.load_from_checkpoint(out)
        torch.testing.assert_close(found.state_dict(), first.state_dict(), rtol=0, atol=0)
    second = _fit(tmp_path / "more", 3, 1, plugin=False, resume=tmp_path / "0.ckpt")
    assert first.losses + second.losses == straight.losses


def test_a_converted_ckpt_keeps_its_names_beside_an_average(tmp_path):
    own, mean = ({"net._orig_mod.weight": torch.full((2, 2), n)} for n in (1.0, 2.0))
    saved = {"pytorch-lightning_version": "2.5.0", "state_dict": own, "callbacks": {"ema": mean}}
    reshard.convert(saved, tmp_path / "a.ckpt")
    reshard.convert(saved, tmp_path / "b.ckpt", at="callbacks.ema", only="model")
    for name, expected in {"a.ckpt": own, "b.ckpt": mean}.items():
        found = torch.load(tmp_path / name)
        assert found["pytorch-lightning_version"] == "2.5.0"
        torch.testing.assert_close(dict(found["state_dict"]), expected)


@pytest.mark.parametrize("name", ["b", "b.ckpt"])
def test_the_plugin_reads_the_types_that_convert_recorded(tmp_path, name):
    saved = {"state_dict": {"w": torch.ones(2)}, "args": argparse.Namespace(lr=0.1)}
    reshard.convert(saved, tmp_path / name, as_is=True)
    _assert_same(reshard.LightningCheckpointIO().load_checkpoint(tmp_path / name), saved)


def test_the_plugin_writes_no_file_that_it_could_not_read(tmp_path):
    plugin = reshard.LightningCheckpointIO()
    with pytest.raises(reshard.UnsupportedError, match="could not be read back"):
        plugin.save_checkpoint({"bits": 1 << 20_000}, tmp_path / "a.ckpt")
    assert not any(tmp_path.iterdir())
