"""Keeping a CPU tensor's present values without copying them, by torch's copy-on-write storage.

Whatever asks torch for the storage's memory in order to write, through any view and from any
kernel, first moves the live tensor to a copy. If the keeper has gone by then, nothing is copied.

torch frees what the two share without regard to a write on another thread. So a keeper is let go
only by the program's own thread, in `reclaim`, and never by the one that made the copy.
"""

from __future__ import annotations

import weakref
from functools import partial

import torch

_shared: list[weakref.ref[torch.UntypedStorage]] = []
_keepers: list[torch.Tensor] = []


def can_keep(view: torch.Tensor, exposed: set[int]) -> bool:
    """Whether torch alone knows the memory's address. `exposed` has the ids of other storages.

    numpy's arrays, in either direction, leave a storage that cannot be resized.
    """
    storage = view.untyped_storage()
    is_private = storage.resizable() and not storage.is_shared() and id(storage) not in exposed
    return is_private and not (torch.cuda.is_initialized() and view.is_pinned())


def keep(view: torch.Tensor) -> bool:
    """Whether the view's present memory will now be neither written nor freed until `reclaim`."""
    try:
        _keepers.append(torch._lazy_clone(view))
    except (AttributeError, RuntimeError):  # the memory is another allocator's
        return False
    reference = weakref.ref(storage := view.untyped_storage())
    # torch 2.13 breaks a storage that is resized before it has been reclaimed.
    vars(storage)["resize_"] = partial(_resize, reference)
    _shared.append(reference)
    return True


def reclaim() -> None:
    """Make the storages ordinary again. Call it once nothing reads the kept memory."""
    _keepers.clear()
    while _shared:
        if (storage := _shared.pop()()) is not None:
            _reclaim(storage)


def _reclaim(storage: torch.UntypedStorage) -> None:
    vars(storage).pop("resize_", None)
    storage.data_ptr()  # counts as a write


def _resize(reference: weakref.ref[torch.UntypedStorage], size: int) -> object:
    storage = reference()
    assert storage is not None
    _reclaim(storage)
    return storage.resize_(size)
