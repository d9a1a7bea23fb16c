"""Any PyTorch checkpoint loads into any layout in one call, exactly, or the call says why not.

Save under one wrapper and world size, and load under another. Every rank makes each call:

    state = {"model": model, "optimizer": optimizer, "step": step}
    reshard.save("ckpt", state)
    reshard.load("ckpt", state)  # in place; also DCP, torch.save, Hugging Face, DeepSpeed, Megatron

Read or export a checkpoint in one process, without building the model:

    reshard.open("ckpt").model["head.weight"].torch()
    reshard.convert("ckpt", "model.safetensors", dtype="bf16")

`help()` on each of these describes its arguments. Those marked * need no torch.

    Save and load     save, save_async, load, LoadReport, state_dict, rekey_optimizer, PerRank, RNG
    Training runs     Checkpointer, DataPosition, steps*
    Read and edit *   open, LazyTensor, Opaque, concat, elementwise, average
    Work on files *   convert, diff, verify, cp, drop
    Live weights      stream, transfer, follow
    Frameworks        TrainerMixin, accelerate_state, LightningCheckpointIO, StorageReader
    Errors *          ReshardError: StorageError, DamageError, MismatchError, UnsupportedError

`reshard --help` lists the commands of the command line.
"""

from __future__ import annotations

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from reshard.core.version import VERSION as _VERSION

__version__ = _VERSION

# Each name is imported on first use, so that the command line never waits for torch.
_HOMES = {
    "ReshardError": "core.errors",
    "DamageError": "core.errors",
    "MismatchError": "core.errors",
    "StorageError": "core.errors",
    "UnsupportedError": "core.errors",
    "LazyTensor": "core.lazy",
    "concat": "core.lazy",
    "elementwise": "storage.computed",
    "Opaque": "core.values",
    "average": "offline.average",
    "open": "verbs",
    "convert": "verbs",
    "cp": "offline.cp",
    "diff": "verbs",
    "drop": "offline.drop",
    "verify": "verbs",
    "steps": "offline.steps",
    "DataPosition": "training.data_position",
    "Checkpointer": "training.checkpointer",
    "load": "training.loading.load",
    "LoadReport": "training.loading.report",
    "PerRank": "training.live.per_rank",
    "RNG": "training.live.per_rank",
    "rekey_optimizer": "training.rekey",
    "save": "training.saving.save",
    "save_async": "training.saving.background",
    "state_dict": "training.gather",
    "stream": "training.streaming",
    "transfer": "training.handover",
    "follow": "training.following",
    "StorageReader": "integrations.storage_reader",
    "LightningCheckpointIO": "integrations.lightning",
    "TrainerMixin": "integrations.trainer",
    "accelerate_state": "integrations.accelerate",
}
__all__ = [
    "RNG",
    "Checkpointer",
    "DamageError",
    "DataPosition",
    "LazyTensor",
    "LightningCheckpointIO",
    "LoadReport",
    "MismatchError",
    "Opaque",
    "PerRank",
    "ReshardError",
    "StorageError",
    "StorageReader",
    "TrainerMixin",
    "UnsupportedError",
    "accelerate_state",
    "average",
    "concat",
    "convert",
    "cp",
    "diff",
    "drop",
    "elementwise",
    "follow",
    "load",
    "open",
    "rekey_optimizer",
    "save",
    "save_async",
    "state_dict",
    "steps",
    "stream",
    "transfer",
    "verify",
]

if TYPE_CHECKING:
    from reshard.core.errors import (
        DamageError,
        MismatchError,
        ReshardError,
        StorageError,
        UnsupportedError,
    )
    from reshard.core.lazy import LazyTensor, concat
    from reshard.core.values import Opaque
    from reshard.integrations.accelerate import accelerate_state
    from reshard.integrations.lightning import LightningCheckpointIO
    from reshard.integrations.storage_reader import StorageReader
    from reshard.integrations.trainer import TrainerMixin
    from reshard.offline.average import average
    from reshard.offline.cp import cp
    from reshard.offline.drop import drop
    from reshard.offline.steps import steps
    from reshard.storage.computed import elementwise
    from reshard.training.checkpointer import Checkpointer
    from reshard.training.data_position import DataPosition
    from reshard.training.following import follow
    from reshard.training.gather import state_dict
    from reshard.training.handover import transfer
    from reshard.training.live.per_rank import RNG, PerRank
    from reshard.training.loading.load import load
    from reshard.training.loading.report import LoadReport
    from reshard.training.rekey import rekey_optimizer
    from reshard.training.saving.background import save_async
    from reshard.training.saving.save import save
    from reshard.training.streaming import stream
    from reshard.verbs import convert, diff, open, verify
else:

    def _needs_torch(name: str) -> bool:
        return _HOMES[name].startswith(("training", "integrations"))

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'reshard' has no attribute {name!r}")
        if _needs_torch(name):
            _import_module("reshard.core.torch_bridge").require_torch()
        return getattr(_import_module(f"reshard.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        """`help()` fetches each of these, so they are only the names that can be imported."""
        has_torch = _import_module("importlib.util").find_spec("torch")
        return [*(name for name in __all__ if has_torch or not _needs_torch(name)), "__version__"]
