"""What a data loader's state leaves out: a seed that its iterator draws, and a sampler's order."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import torch

from reshard.core import tree
from reshard.core.errors import MismatchError
from reshard.naming import lookup
from reshard.training.live import shuffles
from reshard.training.live.objects import is_stateful
from reshard.training.live.sampler_memory import generators_of
from reshard.training.live.shuffles import Passes

# How far to look for data loaders inside a stateful object, which may also hold a whole data set.
_LOADER_DEPTH, _LOADER_BREADTH = 3, 100


def resume_without_drawing(value: object, passes: Passes | None = None) -> None:
    """Keep a restored data loader from drawing a seed that the saved run had already drawn.

    A loader draws from torch's generator whenever it makes an iterator. The saved run had its
    iterator, so making the one that takes its place would shift every later dropout mask.
    """
    for loader in _loaders_in(value, _LOADER_DEPTH):
        # An object may hold loaders that it does not restore, such as one for validation.
        if loader is value or getattr(loader, "next_iter_state", None):
            loader._get_iterator = partial(_first_iterator, loader, passes)


def resume_with_drawing(loader: object) -> None:
    """Undo `resume_without_drawing`, if the loader has made no iterator since."""
    vars(loader).pop("_get_iterator", None)


def _first_iterator(loader: Any, passes: Passes | None) -> object:
    """One that goes on from a state runs the sampler again. Any other begins a new pass."""
    del loader._get_iterator
    if not (state := getattr(loader, "next_iter_state", None)):
        with seed_undrawn(loader):
            return loader._get_iterator()
    with passes.unmoved() if passes else shuffles.undrawn({}):
        iterator = loader._get_iterator()
    # torchdata counts twice what it skips of a stream, so a second resume would skip too much.
    iterator._num_yielded = _batches_taken(state)
    return iterator


@contextmanager
def seed_undrawn(loader: Any) -> Iterator[None]:
    """The loader takes its workers' seed from a copy of its generator."""
    own = loader.generator
    loader.generator = (own or torch.default_generator).clone_state()
    try:
        yield
    finally:
        loader.generator = own


@contextmanager
def own_iterator(loader: Any) -> Iterator[None]:
    """`iter(loader)` makes a new iterator here, and leaves alone the one that the loader keeps."""
    kept, loader._iterator = loader._iterator, None
    try:
        yield
    finally:
        loader._iterator = kept


def _get(node: Any, key: str) -> Any:
    is_dict = isinstance(node, dict)
    return lookup.read(lookup.first_rank(lookup.read(node.get(key)))) if is_dict else None


def _batches_taken(state: Any) -> int:
    """With workers, torchdata counts up to its last snapshot and from there."""
    own = (_get(state, "_num_yielded"), _get(state, "_steps_since_snapshot"))
    return sum(filter(None, (*own, _get(_get(state, "_snapshot"), "_snapshot_step"))))


def is_under_way(state: Any) -> bool:
    """Whether torchdata's state is from within an epoch."""
    return bool(_batches_taken(state)) and not _get(state, "_iterator_finished")


def keeps_order(loader: Any) -> bool:
    """Whether it has no sampler, or one whose state is its own or the program's to save."""
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        return True
    *outer, sampler = shuffles.chain_of(loader._index_sampler)
    if not is_stateful(loader) or any(map(is_stateful, outer)):
        return any(map(is_stateful, (*outer, sampler)))
    is_asked = all(type(one).__iter__.__module__.startswith("torchdata.") for one in outer)
    return is_asked and (is_stateful(sampler) or shuffles.has_stateful_passes(sampler))


def require_order(value: object, stored: object, where: str) -> None:
    """Refuse to resume a loader within an epoch that it would shuffle anew."""
    found = (one for one in _loaders_in(value, _LOADER_DEPTH) if is_stateful(one))
    if not ((loaders := list(found)) and (states := list(_states_in(stored)))):
        return
    if any(map(_has_order, loaders)) or not any(map(is_under_way, states)):
        return
    raise MismatchError(
        "a data loader was saved within an epoch, and its sampler has no state. It would shuffle "
        "anew, so the rest of the epoch would repeat some samples and miss others.",
        "Leave this entry out, to start the epoch again. For later saves, put "
        "reshard.DataPosition(loader) in the state, which repeats the order.",
        where,
    )


def _has_order(loader: Any) -> bool:
    if hasattr(loader, "_reshard_position") or hasattr(loader, "_reshard_order"):
        return True  # a `DataPosition` or `accelerate_state` sees to it
    sampler = shuffles.chain_of(loader._index_sampler)[-1]
    # A generator of its own is the program's to seed for each epoch, and independent draws do
    # not take each sample once anyway.
    if generators_of(sampler) or getattr(sampler, "replacement", False):
        return True
    return keeps_order(loader) or not shuffles.shuffles_anew(sampler)


def _states_in(stored: object) -> Iterator[dict[str, Any]]:
    if isinstance(node := lookup.read(stored), dict) and "_iterator_finished" in node:
        yield node
    elif not tree.is_flat(node):
        for _, child in tree.children(node):
            yield from _states_in(child)


def _loaders_in(value: object, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.utils.data.DataLoader):
        yield value
    elif depth:
        held = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
        for inner in islice(held.values() if isinstance(held, dict) else held, _LOADER_BREADTH):
            yield from _loaders_in(inner, depth - 1)
