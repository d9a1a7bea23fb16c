"""The data loaders that accelerate has prepared: their position, and their order of samples."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import isgeneratorfunction
from typing import Any

from torch.utils.data import IterableDataset

from reshard.core import tree
from reshard.core.errors import MismatchError, count
from reshard.core.lazy import LazyTensor
from reshard.training.live import shuffles
from reshard.training.live.loaders import (
    is_under_way,
    keeps_order,
    resume_with_drawing,
    resume_without_drawing,
)
from reshard.training.live.per_rank import PerRank
from reshard.training.live.shuffles import Passes, Repeatable

# What `Loader` adds to a loader's own state.
_PLACE = "reshard"


def _is_iterated(loader: Any) -> bool:
    return any(one is loader for one in loader.gradient_state.dataloader_references)


def order_of(loader: Any) -> Order | None:
    """From the first call on, a prepared loader's shuffles are noted."""
    if not hasattr(loader, "base_dataloader"):
        return None
    if "_reshard_order" not in vars(loader):
        loader._reshard_order = Order(loader)
    return loader._reshard_order


def _sampler_of(loader: Any) -> Any:
    return shuffles.chain_of(loader._index_sampler)[-1]


class Order:
    """How a prepared loader has shuffled, where that does not follow from its epoch and a seed."""

    def __init__(self, loader: Any) -> None:
        base, self._gradients = loader.base_dataloader, loader.gradient_state
        *outer, sampler = shuffles.chain_of(base._index_sampler)
        is_noted = isinstance(sampler, Repeatable)
        self.is_random = is_noted or (not keeps_order(base) and shuffles.shuffles_anew(sampler))
        if is_noted:
            self._repeatable: Repeatable = sampler
        else:
            passes = Passes(sampler if self.is_random else None, base.generator)
            self._repeatable = Repeatable(sampler, passes, is_asked=False)
        self.passes = self._repeatable.passes
        for holder in outer[-1:] if self.is_random else ():
            key = "batch_sampler" if "batch_sampler" in vars(holder) else "sampler"
            setattr(holder, key, self._repeatable)
        if self.is_random and base.batch_sampler is sampler:
            vars(base)["batch_sampler"] = self._repeatable  # a loader refuses `setattr`
        # Where the first process deals out the batches, the others' samplers never run.
        self._is_idle = hasattr(loader, "slice_fn") and loader.state.process_index != 0
        # `prepare` starts a stateful loader, and gives it the seedable sampler only after that.
        is_unseeded = loader.num_workers and hasattr(sampler, "initial_seed")
        self._unseeded_epoch = None
        is_lazy = outer and isgeneratorfunction(type(outer[-1]).__iter__) and not base.num_workers
        if loader.use_stateful_dataloader and (is_unseeded or (self.is_random and not is_lazy)):
            if is_under_way(state := loader.state_dict()):
                self._unseeded_epoch = 0 if is_unseeded else None
            elif not state.get("_iterator_finished"):
                loader.load_state_dict({})
                resume_without_drawing(base)

    def state_dict(self) -> PerRank:
        """`skip_first_batches` makes another loader around the same sampler."""
        noted, active = self._repeatable, self._gradients.dataloader_references
        ids = id(noted), id(noted.whole)
        own = [one for one in active if one is not None and id(_sampler_of(one)) in ids]
        own = [one for one in own if not one.end_of_dataloader]
        place = {
            "is_under_way": self.passes.repeats or bool(own),
            "is_unseeded": any(one.iteration == self._unseeded_epoch for one in own),
        }
        return PerRank(place | self.passes.state(True))

    def plan(self, saved: Any, is_within_epoch: bool) -> Callable[[], None] | None:
        """None if the rest of the epoch would not have the samples that were still to come."""
        saved = tree.map_leaves(
            saved or {}, lambda v: v.torch() if isinstance(v, LazyTensor) else v
        )
        # accelerate gives the sampler a generator only where there are several processes.
        is_alike = saved.get("generators", {}).keys() == self.passes.generators.keys()
        can_repeat = self._is_idle or (bool(saved.get("draws")) and is_alike)
        if is_within_epoch and (saved.get("is_unseeded") or (self.is_random and not can_repeat)):
            return None
        return partial(self.passes.load, saved, is_within_epoch and self.is_random)


class Loader:
    """A loader that was prepared with `use_stateful_dataloader`."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def _global_batch(self) -> int | None:
        """None where the ranks do not take turns at one sequence of batches."""
        is_stream = isinstance(self._loader.dataset, IterableDataset)
        is_dispatched = hasattr(self._loader, "slice_fn")
        with suppress(AttributeError, TypeError):  # a batch sampler need not have one size
            return None if is_stream or is_dispatched else self._loader.total_batch_size
        return None

    def state_dict(self) -> dict[str, Any]:
        loader = self._loader
        epoch = loader.iteration + (loader.end_of_dataloader and _is_iterated(loader))
        return loader.state_dict() | {_PLACE: {"epoch": epoch, "batch": self._global_batch()}}

    def at_another_size(self, saved: list[dict[str, Any]]) -> dict[str, Any]:
        first, batch = saved[0], self._global_batch()
        if not is_under_way(first):
            return {key: first[key] for key in first.keys() & {_PLACE}}
        if batch is None or first.get(_PLACE, {}).get("batch") != batch:
            raise MismatchError(
                f"{count(len(saved), 'rank')} saved a data loader within an epoch, and the world "
                "size has changed. That needs the same global batch size, a map-style data set, "
                "and a checkpoint saved with accelerate_state.",
                "Leave dl_state_dict out of the state, and use accelerator.skip_first_batches.",
            )
        return first

    def load_state_dict(self, state: dict[str, Any]) -> None:
        loader, own = self._loader, {key: v for key, v in state.items() if key != _PLACE}
        loader.iteration = state.get(_PLACE, {}).get("epoch", loader.iteration)
        loader.dl_state_dict = own  # or else a save before the next batch would lose it
        # Running through a finished epoch again would move the sampler on by another.
        goes_on = is_under_way(own) or isinstance(loader.dataset, IterableDataset)
        loader.load_state_dict(own if goes_on else {})
        # The saved job had made its next iterator already, unless it was between two epochs.
        if loader.persistent_workers or own.get("_iterator_finished") is False:
            order = order_of(loader)
            resume_without_drawing(loader.base_dataloader, order.passes if order else None)
        else:
            resume_with_drawing(loader.base_dataloader)
