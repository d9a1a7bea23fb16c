"""A real `Trainer` that saves and resumes through the plugin."""

import io
import multiprocessing
import os

import lightning
import pytest
import tinylm
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import reshard

pytestmark = pytest.mark.filterwarnings("ignore")


class Module(lightning.LightningModule):
    def __init__(self, seed):
        super().__init__()
        self.save_hyperparameters()
        self.model, self.losses = tinylm.build(seed), []

    def training_step(self, batch):
        loss = tinylm.loss(self.model, self.global_step)
        self.losses.append(loss.item())
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = tinylm.adamw(self.model)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


def _fit(folder, epochs, seed, plugin, resume=None):
    keeper = ModelCheckpoint(folder, monitor="loss", save_top_k=1, save_last=True)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        plugins=[reshard.LightningCheckpointIO()] if plugin else [],
        callbacks=[keeper],
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module := Module(seed), torch.utils.data.DataLoader([0, 1]), ckpt_path=resume)
    return module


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
