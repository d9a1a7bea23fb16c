"""The checkpoints of training frameworks, read without the frameworks."""

from __future__ import annotations

import re
from collections.abc import Sequence
from importlib import import_module

from reshard.core.errors import ReshardError, StorageError
from reshard.core.index import Index
from reshard.formats.frameworks.producers import CONSOLIDATED, annotate, other_folders
from reshard.storage.places import Entries, Place

__all__ = ["annotate", "read", "read_files", "would_claim"]

# Each module, and the names that make a folder worth showing to it. It is imported only then.
# accelerate comes before DeepSpeed because its folder can hold a DeepSpeed checkpoint.
_READERS = {
    "torchsnapshot": r"\.snapshot_metadata",
    "torch_checkpointing": r"metadata\.pkl",
    "megatron": r"metadata\.json|latest_checkpointed_iteration\.txt|mp_rank_\d+(_\d+)*",
    "bytecheckpoint": r"\.metadata|model|optimizer|latest_checkpointed_iteration\.txt",
    "accelerate": r"random_states_\d+\.pkl|trainer_state\.json|pytorch_model_fsdp.*",
    "deepspeed": r"latest(_universal)?|.*mp_rank_\d+_(model|optim)_states\.pt"
    r"|layer_\d+.*model_states\.pt|global_step\d+(_universal)?|checkpoint",
    "llama": CONSOLIDATED,
}
# What Mistral's servers read in preference to any other weights.
_PREFERRED = re.compile(r"consolidated(-\d+-of-\d+)?\.safetensors")


def read(place: Place, entries: Entries) -> Index | None:
    """The index of a folder that a framework wrote, or None if it is not one."""
    if (index := _by_names(place, entries)) is None and other_folders(entries):
        from reshard.formats.frameworks import deepspeed

        # A DeepSpeed tag can have any name, and `latest` is optional.
        return deepspeed.read(place, entries)
    return index


def _by_names(place: Place, entries: Entries) -> Index | None:
    for module, pattern in _READERS.items():
        if any(map(re.compile(pattern).fullmatch, entries)):
            index = import_module(f"{__name__}.{module}").read(place, entries)
            if index is not None:
                return index
    return None


def would_claim(folder: Place, entries: Entries, beside_dcp: bool) -> bool:
    """Whether a framework would read its own files here, whatever is written beside them."""
    is_stock_dcp = any(name.startswith("__") and name.endswith(".distcp") for name in entries)
    if any(map(_PREFERRED.fullmatch, entries)) or (is_stock_dcp and "meta.pt" in entries):
        return True
    if beside_dcp:
        from reshard.formats.frameworks import accelerate

        entries = accelerate.without_loose_state(entries)
    try:
        return _by_names(folder, entries) is not None
    except StorageError:
        raise
    except ReshardError:
        return True


def read_files(places: Sequence[Place]) -> Index | None:
    """The index of the files that a glob matched, if they are Llama-style slices."""
    folder = places[0].parent
    if not all(re.fullmatch(CONSOLIDATED, p.name) and p.parent.path == folder.path for p in places):
        return None
    from reshard.formats.frameworks import llama

    wanted = {place.name for place in places} | {"params.json", "checklist.chk"}
    return llama.read(folder, {n: size for n, size in folder.entries().items() if n in wanted})
