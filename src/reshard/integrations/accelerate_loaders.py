"""The data loaders that accelerate has prepared: their position, and their order of samples."""

from __future__ import annotations

from typing import Any

from torch.utils.data import IterableDataset, RandomSampler

from reshard.core.errors import MismatchError, count
from reshard.training.live.loaders import resume_with_drawing, resume_without_drawing

# What `Loader` adds to a loader's own state.
_PLACE = "reshard"


def _is_iterated(loader: Any) -> bool:
    return any(one is loader for one in loader.gradient_state.dataloader_references)


def loses_order(accelerator: Any) -> bool:
    """Whether a loader's order of samples follows from random state that has moved on since."""
    loaders = [*accelerator._dataloaders, accelerator.gradient_state.active_dataloader]
    return any(_is_order_lost(one) for one in loaders if hasattr(one, "iteration"))


def _sampler_of(loader: Any) -> Any:
    sampler = loader.batch_sampler
    while hasattr(sampler, "batch_sampler"):
        sampler = sampler.batch_sampler
    return getattr(sampler, "sampler", None)


def _starts_unseeded(loader: Any) -> bool:
    """`prepare` starts a stateful loader's workers before it gives it the seedable sampler."""
    is_started = loader.use_stateful_dataloader and loader.num_workers
    is_seedable = hasattr(_sampler_of(loader), "initial_seed")
    return bool(is_started and is_seedable) and not hasattr(loader, "_reshard_is_seeded")


def seed_first_epoch(loader: Any) -> None:
    """Have it start again, in the order that a resumed job will find."""
    state = loader.state_dict()
    if _starts_unseeded(loader) and not (_is_under_way(state) or state.get("_iterator_finished")):
        loader.load_state_dict({})
        resume_without_drawing(loader.base_dataloader)
        loader._reshard_is_seeded = True


def _is_order_lost(loader: Any) -> bool:
    if type(sampler := _sampler_of(loader)) is not RandomSampler:
        return _starts_unseeded(loader) and loader.iteration == 0 and _is_iterated(loader)
    return _is_iterated(loader) if sampler.generator is None else loader.iteration > 0


class Loader:
    """A loader that was prepared with `use_stateful_dataloader`."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def _global_batch(self) -> int | None:
        """None where the ranks do not take turns at one sequence of batches."""
        is_stream = isinstance(self._loader.dataset, IterableDataset)
        is_dispatched = hasattr(self._loader, "slice_fn")
        return None if is_stream or is_dispatched else self._loader.total_batch_size

    def state_dict(self) -> dict[str, Any]:
        loader = self._loader
        epoch = loader.iteration + (loader.end_of_dataloader and _is_iterated(loader))
        return loader.state_dict() | {_PLACE: {"epoch": epoch, "batch": self._global_batch()}}

    def at_another_size(self, saved: list[dict[str, Any]]) -> dict[str, Any]:
        first, batch = saved[0], self._global_batch()
        if not _is_under_way(first):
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
        goes_on = _is_under_way(own) or isinstance(loader.dataset, IterableDataset)
        loader.load_state_dict(own if goes_on else {})
        # The saved job had made its next iterator already, unless it was between two epochs.
        if loader.persistent_workers or own.get("_iterator_finished") is False:
            resume_without_drawing(loader.base_dataloader)
        else:
            resume_with_drawing(loader.base_dataloader)


def _is_under_way(state: dict[str, Any]) -> bool:
    taken = state.get("_num_yielded") or state.get("_steps_since_snapshot")
    taken = taken or state.get("_snapshot", {}).get("_snapshot_step")
    return bool(taken) and not state.get("_iterator_finished")
