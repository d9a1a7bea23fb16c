"""`accelerate_state`. Only this module touches the private side of accelerate."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset, RandomSampler

from reshard.core import notices
from reshard.core.errors import MismatchError, UnsupportedError, count
from reshard.integrations import paces
from reshard.integrations.paces import Going
from reshard.training.live.companions import Companion, Stored
from reshard.training.live.per_rank import RNG, PerRank, resume_with_drawing, resume_without_drawing

_RANDOM = "random_states"
# What `_Loader` adds to a loader's own state.
_PLACE = "reshard"


def accelerate_state(accelerator: Any) -> dict[str, Any]:
    """Returns a dict of all that `accelerator.save_state` saves.

    Pass it as the state to `save`, `load` or a `Checkpointer`. Its keys are the names of
    accelerate's files, so the folders that `save_state` wrote load into it too.

    Args:
        accelerator: An `Accelerator`, after its `prepare` and `register_for_checkpointing`.
    """
    if (engine := accelerator.distributed_type.value) in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        raise UnsupportedError(
            f"Under {engine}, the training state is out of reshard's reach.",
            "Use accelerator.save_state.",
        )
    if not (accelerator._models or accelerator._optimizers):
        raise UnsupportedError(
            "The accelerator has nothing yet.", "Call accelerate_state after accelerator.prepare."
        )
    if accelerator._save_model_state_pre_hook or accelerator._load_model_state_pre_hook:
        notices.warn(
            "reshard does not call the hooks of save_state and load_state. Add whatever else "
            "they save, such as an EMA, to the state.",
            accelerator.process_index,
        )
    state = _numbered("model", accelerator._models)
    state |= _numbered("optimizer", accelerator._optimizers)
    state |= _numbered("scheduler", accelerator._schedulers)
    state |= {"scaler": accelerator.scaler} if accelerator.scaler is not None else {}
    state |= {f"custom_checkpoint_{n}": one for n, one in enumerate(accelerator._custom_objects)}
    for key, loader in _numbered("dl_state_dict", accelerator._dataloaders).items():
        if getattr(loader, "use_stateful_dataloader", False):
            _seed_first_epoch(loader)
            state[key] = PerRank(own := _Loader(loader), on_resize=own.at_another_size)
    return state | {_RANDOM: RNG(), "accelerator": _Counters(accelerator)}


def _numbered(key: str, found: Iterable[object]) -> dict[str, Any]:
    return {f"{key}_{number}" if number else key: one for number, one in enumerate(found)}


class _Counters(Companion):
    """The count towards gradient accumulation, and the pace of each scheduler."""

    def __init__(self, accelerator: Any) -> None:
        # A function, so that what the accelerator holds does not pass for this object's state.
        self._accelerator = lambda: accelerator

    def state_dict(self) -> dict[str, Any]:
        accelerator, schedulers = self._accelerator(), {}
        for key, wrapper in _numbered("scheduler", accelerator._schedulers).items():
            usual = _usual_pace(wrapper, accelerator.num_processes)
            pace = getattr(wrapper, "_reshard_pace", usual)
            curves = paces.curves(wrapper.scheduler, wrapper.state_dict(), pace)
            schedulers[key] = {"usual": usual, "pace": pace, "curves": curves}
        return {
            "step": accelerator.step,
            "accumulation": accelerator.gradient_accumulation_steps,
            "schedulers": schedulers,
            "loses_order": _loses_order(accelerator),
        }

    def plan(self, stored: Stored) -> Callable[[], None]:
        accelerator = self._accelerator()
        step = _accumulated(accelerator, stored)
        goings = [
            (wrapper, _going(accelerator, key, wrapper, stored))
            for key, wrapper in _numbered("scheduler", accelerator._schedulers).items()
            if stored.beside(key) is not None
        ]
        if stored.own and stored.own["loses_order"]:
            stored.warn(
                "a prepared loader shuffled in an order that cannot be repeated. Give the "
                "Accelerator a DataLoaderConfiguration with use_seedable_sampler=True, and call "
                "accelerate_state before the first batch."
            )

        def apply() -> None:
            accelerator.step = step
            for wrapper, going in goings:
                _set(wrapper, going, accelerator.num_processes)

        return apply


def _accumulated(accelerator: Any, stored: Stored) -> int:
    """`accelerator.step`. Under another accumulation, the next batch begins a step."""
    now = accelerator.gradient_accumulation_steps
    if stored.own:
        step, is_alike = stored.own["step"], stored.own["accumulation"] == now
    else:
        step = (stored.beside(_RANDOM) or {}).get("step", accelerator.step)
        is_alike = stored.world_size == accelerator.num_processes
    return step if is_alike else step - step % now


def _usual_pace(wrapper: Any, processes: int) -> int:
    return processes if wrapper.step_with_optimizer and not wrapper.split_batches else 1


def _going(accelerator: Any, key: str, wrapper: Any, stored: Stored) -> Going:
    state, usual = stored.beside(key), _usual_pace(wrapper, accelerator.num_processes)
    saved, is_sure = (stored.own or {}).get("schedulers", {}).get(key), True
    if saved is None:
        processes, is_sure = _saved_processes(accelerator, wrapper, state, stored)
        saved = dict.fromkeys(("usual", "pace"), _usual_pace(wrapper, processes)) | {"curves": None}
    if saved["usual"] == usual:
        return Going(saved["pace"])
    going = paces.continued(wrapper.scheduler, state, saved["pace"], usual, saved["curves"])
    if stored.keeps_settings:
        cause = 'With hyperparameters="keep", it is unclear at which step it should go on.'
    elif going is None and saved["curves"] is not None:
        cause = "Its schedule gives other learning rates than the saved job's, either way."
    elif going is None:
        cause = (
            "save_state stored only its last learning rate, which does not show whether the "
            "schedule's lengths depend on num_processes."
        )
    elif is_sure or going.position is not None:
        return going
    else:
        cause = "But that job may have had more processes, if only the first called save_state."
    raise MismatchError(
        f'accelerate stepped "{key}" {count(saved["pace"], "time")} for each optimizer step in the '
        f"saved job, and steps it {count(usual, 'time')} now. {cause}",
        "Resume with the saved number of processes, and save with accelerate_state. That "
        "checkpoint resumes at any size, if you multiply all of the schedule's lengths by "
        f'num_processes or none. To start the schedule again, leave "{key}" out of the state.',
    )


def _saved_processes(
    accelerator: Any, wrapper: Any, state: Any, stored: Stored
) -> tuple[int, bool]:
    """For another producer's checkpoint, and whether that is certain.

    Many programs call `save_state` on the first process alone, which then looks like the only one.
    """
    now, saved = accelerator.num_processes, stored.world_size or accelerator.num_processes
    if saved > 1 or now == 1 or not (ticks := state.get("last_epoch")):
        return saved, True
    optimizers = _numbered("optimizer", accelerator._optimizers).items()
    steps = next((stored.steps_of(key) for key, one in optimizers if one in wrapper.optimizers), 0)
    if steps and ticks % steps == 0:
        return ticks // steps, True
    return 1, ticks % now != 0


def _set(wrapper: Any, going: Going, processes: int) -> None:
    if going.position is not None:
        wrapper.scheduler.last_epoch = going.position
    for name in ("step", "_reshard_pace") if hasattr(wrapper, "_reshard_pace") else ():
        delattr(wrapper, name)
    if going.pace != _usual_pace(wrapper, processes):
        wrapper.step, wrapper._reshard_pace = partial(_step, wrapper), going.pace


def _step(wrapper: Any, *args: Any, **options: Any) -> None:
    """In place of the wrapper's own, which gives a single tick where batches are split."""
    scheduler, was_split = wrapper.scheduler, wrapper.split_batches
    is_due = wrapper.gradient_state.sync_gradients or not wrapper.step_with_optimizer
    wrapper.split_batches = True
    try:
        for _ in range(wrapper._reshard_pace if is_due else 1):
            is_over = (
                hasattr(scheduler, "total_steps") and scheduler._step_count > scheduler.total_steps
            )
            if not is_over:
                type(wrapper).step(wrapper, *args, **options)
    finally:
        wrapper.split_batches = was_split


def _is_iterated(loader: Any) -> bool:
    return any(one is loader for one in loader.gradient_state.dataloader_references)


def _loses_order(accelerator: Any) -> bool:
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


def _seed_first_epoch(loader: Any) -> None:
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


class _Loader:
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
                f"{count(len(saved), 'rank')} saved a data loader within an epoch, and there "
                "is another number now. Only one that accelerate_state has saved goes on then, "
                "with the same global batch, over a data set with an index.",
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
