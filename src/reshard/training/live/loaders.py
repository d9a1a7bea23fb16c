"""When a data loader makes its iterator, and whether that draws a random number."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import torch

# How far to look for data loaders inside a stateful object, which may also hold a whole data set.
_LOADER_DEPTH, _LOADER_BREADTH = 3, 100


def resume_without_drawing(value: object) -> None:
    """Keep a restored data loader from drawing a seed that the saved run had already drawn.

    A loader draws from torch's generator whenever it makes an iterator. The saved run had its
    iterator, so making the one that takes its place would shift every later dropout mask.
    """
    for loader in _loaders_in(value, _LOADER_DEPTH):
        # An object may hold loaders that it does not restore, such as one for validation.
        if loader is value or getattr(loader, "next_iter_state", None):
            loader._get_iterator = partial(_first_iterator, loader)


def resume_with_drawing(loader: object) -> None:
    """Undo `resume_without_drawing`, if the loader has made no iterator since."""
    vars(loader).pop("_get_iterator", None)


def _first_iterator(loader: Any) -> object:
    del loader._get_iterator
    with torch.random.fork_rng(devices=[]):
        return loader._get_iterator()


@contextmanager
def own_iterator(loader: Any) -> Iterator[None]:
    """`iter(loader)` makes a new iterator here, and leaves alone the one that the loader keeps."""
    kept, loader._iterator = loader._iterator, None
    try:
        yield
    finally:
        loader._iterator = kept


def _loaders_in(value: object, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.utils.data.DataLoader):
        yield value
    elif depth:
        held = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
        for inner in islice(held.values() if isinstance(held, dict) else held, _LOADER_BREADTH):
            yield from _loaders_in(inner, depth - 1)
