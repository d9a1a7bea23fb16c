"""A Lightning plugin that saves checkpoints as DCP folders and resumes from any format.

Lightning hands over data and expects it back as `torch.load` would give it. So nothing in a
checkpoint is taken for live state, and torch's own unpickler reads its objects.
"""

from __future__ import annotations

import io
import pickle
import sys
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch

from reshard.core import lazy, limits, tree
from reshard.core.errors import UnsupportedError
from reshard.core.lazy import LazyTensor
from reshard.core.team import Alone
from reshard.core.values import Whole
from reshard.formats import torch_save
from reshard.formats.dcp import commit, writer
from reshard.formats.dcp.contents import METADATA
from reshard.formats.dcp.own import Pickle
from reshard.offline import checkpoint as checkpoints
from reshard.offline import destination
from reshard.offline.checkpoint import Checkpoint
from reshard.storage import drafts
from reshard.storage.local import LocalPlace
from reshard.storage.locating import locate
from reshard.storage.places import Bytes, Place, Source
from reshard.training.layouts.tensors import tie_key
from reshard.training.loading.load import load
from reshard.training.transport import devices

try:
    try:
        from lightning.fabric.plugins import TorchCheckpointIO
    except ImportError:  # `pip install pytorch-lightning` brings only this one
        from lightning_fabric.plugins import TorchCheckpointIO  # type: ignore[assignment]
except ImportError:  # looking at the package's names must not need Lightning

    class TorchCheckpointIO:  # type: ignore[no-redef]
        def __init__(self) -> None:
            raise UnsupportedError(
                "LightningCheckpointIO needs Lightning, which is not installed.",
                "Install it (pip install lightning).",
            )


# `AsyncCheckpointIO` saves on one thread, and removes and loads on another.
_turns: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
_turn_lookup = threading.Lock()


def _turn(place: Place) -> threading.Lock:
    with _turn_lookup:
        return _turns.setdefault(str(place), threading.Lock())


class LightningCheckpointIO(TorchCheckpointIO):
    """A Lightning plugin that saves and loads checkpoints with reshard.

    Use it as `Trainer(plugins=[reshard.LightningCheckpointIO()])`.

    Args:
        allow: The classes that may be rebuilt from the file's pickles, as in `[MyConfig]`. That
            runs their code.
        storage_options: Passed to fsspec for a URL, such as credentials or an endpoint.
    """

    def __init__(
        self,
        *,
        allow: Iterable[Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._allow, self._storage_options = list(allow or ()), storage_options
        if twin := sys.modules.get("lightning_fabric.plugins"):  # as `pytorch_lightning` has it
            twin.CheckpointIO.register(type(self))

    def save_checkpoint(self, checkpoint: dict, path: Any, storage_options: Any = None) -> None:
        place = locate(path, storage_options or self._storage_options)
        with _turn(place):
            # An older run's last.ckpt, or one that links to the best. Lightning replaces a link
            # and leaves what is behind it, and only a file can replace either in one step.
            if place.kind() == "file" or place.is_link():
                return _write_file(place, checkpoint)
            try:
                return _write_folder(place, checkpoint)
            except UnsupportedError:  # DCP has no place for a sparse, quantized or meta tensor
                if place.afresh().kind():
                    raise
            return _write_file(place, checkpoint)

    def load_checkpoint(
        self, path: object, map_location: object = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """The tensors come to the CPU, from where Lightning moves them."""
        place = locate(path, self._storage_options)
        with _turn(place):
            stored = checkpoints.opened(place, allow=self._allow, despite="empty-weights")
            unpickled = partial(self._unpickled, is_trusted=weights_only is False)
            if stored.index.format == "torch.save" and place.kind() == "file":
                torch_save.require_checksums(place)
                if found := unpickled(place):
                    return found.value
            root = tree.map_leaves(
                stored.index.tree, lambda v: (isinstance(v, Pickle) and unpickled(v.source())) or v
            )
            source = Checkpoint(replace(stored, index=replace(stored.index, tree=root)))
            load(source, checkpoint := dict.fromkeys(source), collective=False)
        return tree.map_leaves(checkpoint, lambda v: v.value if isinstance(v, Whole) else v)

    def _unpickled(self, source: Source, is_trusted: bool) -> Whole | None:
        """What `torch.load` gives. None if it refuses, and reshard may yet know the types."""
        if torch_save.has_stand_ins(source):
            return None
        file = source.path if isinstance(source, LocalPlace) else io.BytesIO(source.read())
        try:
            with self._allowing():
                return Whole(torch.load(file, "cpu", weights_only=not is_trusted))
        except pickle.UnpicklingError as error:
            if torch_save.holds_live_objects(source):
                raise UnsupportedError(
                    "it holds a pickled object such as a module, and loading that runs code from "
                    "the file.",
                    "If you trust the file, pass weights_only=False, or its classes in allow=.",
                    source,
                ) from error
        return None

    def _allowing(self) -> AbstractContextManager[None]:
        """On leaving, `safe_globals` would also forget a class that the program has added."""
        known = torch.serialization.get_safe_globals()
        return torch.serialization.safe_globals([one for one in self._allow if one not in known])

    def remove_checkpoint(self, path: object) -> None:
        place = locate(path, self._storage_options)
        with _turn(place):
            if place.kind() == "file" or place.is_link():  # as `save_last="link"` makes
                place.remove()
            else:
                commit.delete(place)

    def load_from_checkpoint(self, cls: Any, path: object, **arguments: Any) -> Any:
        """Replaces `cls.load_from_checkpoint(path)`, which cannot open the plugin's folders.

        Args:
            cls: The `LightningModule` or `LightningDataModule` class.
            path: A checkpoint that Lightning saved, with or without the plugin.
            **arguments: Passed to Lightning, such as `strict`, `weights_only` and hyperparameters
                to override.
        """
        checkpoint = self.load_checkpoint(path, weights_only=arguments.get("weights_only"))
        torch.save(checkpoint, file := io.BytesIO())
        file.seek(0)
        with self._allowing():
            return cls.load_from_checkpoint(file, **arguments)


def _write_file(place: Place, checkpoint: dict) -> None:
    torch.save(checkpoint, buffer := io.BytesIO())
    with limits.before_writing(place):
        torch_save.read_tree(Bytes(data := buffer.getvalue(), place))
    with drafts.whole_file(place) as write:
        write(data)


def _write_folder(place: Place, checkpoint: dict) -> None:
    ties: dict[Hashable, LazyTensor] = {}
    root = {key: _stored(value, ties) for key, value in checkpoint.items()}
    devices.synchronize()
    # Lightning takes any last.ckpt for a checkpoint, so a new one is named only once whole.
    with nullcontext(place) if place.kind() else drafts.new_folder(place, METADATA) as folder:
        writer.write(folder, root, Alone(), begin=partial(destination.begin_save, folder))


def _stored(node: object, ties: dict[Hashable, LazyTensor]) -> object:
    """Tensors are stored as such. An object, or a tensor that is trained, is one pickle."""
    if type(node) is torch.Tensor and not node.requires_grad:
        tensor = lazy.as_lazy(node)
        return ties.setdefault(tie_key(node, ""), tensor)
    pairs = list(tree.children(node))
    if type(node) in (dict, OrderedDict, list) and all(type(k) in (str, int) for k, _ in pairs):
        return tree.rebuilt(node, [(key, _stored(child, ties)) for key, child in pairs])
    return node if type(node) in (str, int, float, bool, type(None)) else Whole(node)
