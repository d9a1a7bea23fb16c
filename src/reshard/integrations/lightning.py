"""A Lightning plugin that saves checkpoints as DCP folders and resumes from any format."""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from reshard.core.errors import UnsupportedError
from reshard.formats.dcp import commit
from reshard.formats.dcp.contents import METADATA
from reshard.offline.checkpoint import open as open_checkpoint
from reshard.storage import drafts
from reshard.storage.locating import locate
from reshard.training.loading.load import load
from reshard.training.saving.save import save

try:
    from lightning.fabric.plugins import TorchCheckpointIO
except ImportError:  # looking at the package's names must not need Lightning

    class TorchCheckpointIO:  # type: ignore[no-redef]
        def __init__(self) -> None:
            raise UnsupportedError(
                "LightningCheckpointIO needs Lightning, which is not installed.",
                "Install it (pip install lightning).",
            )


class LightningCheckpointIO(TorchCheckpointIO):
    """`Trainer(plugins=[reshard.LightningCheckpointIO()])`.

    `allow` lists the classes that may be rebuilt from a checkpoint, such as a hyperparameter's.
    """

    def __init__(
        self,
        *,
        allow: Iterable[Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._allow, self._storage_options = list(allow or ()), storage_options

    def save_checkpoint(self, checkpoint: dict, path: Any, storage_options: Any = None) -> None:
        place = locate(path, storage_options or self._storage_options)
        kind = place.kind()
        if kind == "file" or place.is_link():
            # An older run's last.ckpt, or one that links to the best. Lightning replaces a link
            # and leaves what is behind it, and only a file can replace either in one step.
            torch.save(checkpoint, buffer := io.BytesIO())
            with drafts.whole_file(place) as write:
                write(buffer.getbuffer())
            return
        # Lightning takes any last.ckpt for a checkpoint, so a new one is named only once whole.
        folder: Any
        with nullcontext(place) if kind else drafts.new_folder(place, METADATA) as folder:
            save(folder, checkpoint, collective=False)  # one rank calls it, with whole tensors

    def load_checkpoint(
        self, path: object, map_location: object = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """The tensors come to the CPU, from where Lightning moves them."""
        stored = open_checkpoint(path, allow=self._allow, storage_options=self._storage_options)
        checkpoint = dict.fromkeys(stored)
        load(stored, checkpoint, collective=False)
        return checkpoint

    def remove_checkpoint(self, path: object) -> None:
        place = locate(path, self._storage_options)
        if place.kind() == "file" or place.is_link():  # as `save_last="link"` makes
            place.remove()
        else:
            commit.delete(place)
