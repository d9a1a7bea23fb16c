"""Keeping a CPU tensor's present values without copying them, by torch's copy-on-write storage.

Whatever asks torch for the storage's memory in order to write, through any view and from any
kernel, first moves the live tensor to a copy. If the keeper has gone by then, nothing is copied.
"""

from __future__ import annotations

import weakref
from functools import partial

import torch

_shared: list[weakref.ref[torch.UntypedStorage]] = []


def can_keep(view: torch.Tensor, exposed: set[int]) -> bool:
    """Whether torch alone knows the memory's address. `exposed` has the ids of other storages.

    numpy's arrays, in either direction, leave a storage that cannot be resized.
    """
    storage = view.untyped_storage()
    is_private = storage.resizable() and not storage.is_shared() and id(storage) not in exposed
    return is_private and not (torch.cuda.is_initialized() and view.is_pinned())


def keep(view: torch.Tensor) -> torch.Tensor | None:
    """The keeper: while it lives, the view's present memory is neither written nor freed."""
    try:
        keeper = torch._lazy_clone(view)
    except (AttributeError, RuntimeError):  # the memory is another allocator's
        return None
    reference = weakref.ref(storage := view.untyped_storage())
    # torch 2.13 breaks a storage that is resized before it has been reclaimed.
    vars(storage)["resize_"] = partial(_resize, reference)
    _shared.append(reference)
    return keeper


def reclaim() -> None:
    """Make the storages ordinary again. Not from the background: a write would race with this."""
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
