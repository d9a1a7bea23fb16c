"""`accelerate_state`. Only this and `accelerate_loaders` touch the private side of accelerate."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from reshard.core import notices
from reshard.core.errors import MismatchError, UnsupportedError, count
from reshard.integrations import accelerate_loaders, paces
from reshard.integrations.accelerate_loaders import Order
from reshard.integrations.paces import Going
from reshard.training.live.companions import Companion, Stored
from reshard.training.live.loaders import is_under_way
from reshard.training.live.per_rank import RNG, PerRank

_RANDOM = "random_states"


def accelerate_state(accelerator: Any, *, scaled_schedule: bool | None = None) -> dict[str, Any]:
    """Returns a dict of all that `accelerator.save_state` saves.

    Pass it as the state to `save`, `load` or a `Checkpointer`. Its keys are the names of
    accelerate's files, so the folders that `save_state` wrote load into it too.

    Args:
        accelerator: An `Accelerator`, after its `prepare` and `register_for_checkpointing`.
        scaled_schedule: `True` says that you multiply all of the scheduler's lengths by
            `num_processes`, and `False` that they are as in the saved job. It is needed only where
            a folder of `save_state` cannot show that, and the error then asks for it.
    """
    if (engine := accelerator.distributed_type.value) in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        raise UnsupportedError(
            f"Under {engine}, the engine keeps the training state, and reshard cannot save it.",
            "Use accelerator.save_state.",
        )
    if not (accelerator._models or accelerator._optimizers):
        raise UnsupportedError(
            "The accelerator has no model or optimizer yet.",
            "Call accelerate_state after accelerator.prepare.",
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
        accelerate_loaders.order_of(loader)
        if getattr(loader, "use_stateful_dataloader", False):
            state[key] = PerRank(
                own := accelerate_loaders.Loader(loader), on_resize=own.at_another_size
            )
    return state | {_RANDOM: RNG(), "accelerator": _Counters(accelerator, scaled_schedule)}


def _numbered(key: str, found: Iterable[object]) -> dict[str, Any]:
    return {f"{key}_{number}" if number else key: one for number, one in enumerate(found)}


class _Counters(Companion):
    """The count towards gradient accumulation, each scheduler's pace, each loader's order."""

    def __init__(self, accelerator: Any, is_scaled: bool | None) -> None:
        # A function, so that what the accelerator holds does not pass for this object's state.
        self._accelerator = lambda: accelerator
        self._is_scaled = is_scaled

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
            "orders": {key: one.state_dict() for key, one in _orders(accelerator).items()},
        }

    def plan(self, stored: Stored) -> Callable[[], None]:
        accelerator = self._accelerator()
        step = _accumulated(accelerator, stored)
        goings = [
            (wrapper, _going(accelerator, key, wrapper, stored, self._is_scaled))
            for key, wrapper in _numbered("scheduler", accelerator._schedulers).items()
            if stored.beside(key) is not None
        ]
        repeats = [_repeat(key, one, stored) for key, one in _orders(accelerator).items()]

        def apply() -> None:
            accelerator.step = step
            for repeat in filter(None, repeats):
                repeat()
            for wrapper, going in goings:
                _set(wrapper, going, accelerator.num_processes)

        return apply


def _orders(accelerator: Any) -> dict[str, Order]:
    loaders = _numbered("dl_state_dict", accelerator._dataloaders).items()
    return {key: order for key, one in loaders if (order := accelerate_loaders.order_of(one))}


def _repeat(key: str, order: Order, stored: Stored) -> Callable[[], None] | None:
    saved, position = (stored.own or {}).get("orders", {}).get(key), stored.beside(key)
    is_within = is_under_way(position) if position else bool(saved and saved["is_under_way"])
    if repeat := order.plan(saved, is_within):
        return repeat
    cause = "a prepared data loader was saved within an epoch whose order cannot be repeated."
    remedy = (
        "For later saves, call accelerate_state before the first batch. To change between one "
        "process and several, also use a DataLoaderConfiguration with use_seedable_sampler=True."
    )
    if position:
        raise MismatchError(cause, f'Leave "{key}" out of the state, to start it again. {remedy}')
    stored.warn(f"{cause} Skipping batches would repeat some samples and miss others. {remedy}")
    return None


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


def _going(
    accelerator: Any, key: str, wrapper: Any, stored: Stored, is_scaled: bool | None
) -> Going:
    state, usual = stored.beside(key), _usual_pace(wrapper, accelerator.num_processes)
    saved, is_sure = (stored.own or {}).get("schedulers", {}).get(key), True
    if saved is None:
        pace, is_sure = _saved_pace(accelerator, wrapper, state, stored)
        saved = {"usual": pace, "pace": pace, "curves": None}
    if saved["usual"] == usual:
        return Going(saved["pace"])
    old, curves = saved["pace"], saved["curves"]
    going = paces.continued(wrapper.scheduler, state, old, usual, curves, is_scaled)
    as_saved = f"with the lengths that it had in the saved job, as for num_processes={old}"
    remedy = (
        "If you multiply all of its lengths by num_processes, and it is a LambdaLR, pass "
        f"scaled_schedule=True to accelerate_state. Otherwise build it {as_saved}, and pass "
        "scaled_schedule=False."
    )
    if stored.keeps_settings:
        cause = 'With hyperparameters="keep", it is unclear at which step it should go on.'
        remedy = "Load without that."
    elif going is None and curves is not None:
        cause = "The schedule that it was built with cannot give the saved job's learning rates."
        remedy = f"Build it {as_saved}."
    elif going is None and is_scaled is not None:
        cause = f"With scaled_schedule={is_scaled}, it cannot give the saved job's last rate."
    elif going is None:
        cause = (
            "The checkpoint has only its last learning rate, which does not show whether the "
            "schedule's lengths depend on num_processes."
        )
    elif is_sure or going.position is not None or paces.is_constant(wrapper.scheduler, state):
        return going
    else:
        cause = "That is a guess, since perhaps only the first process called save_state."
        remedy = "Call accelerator.load_state at the saved size, and save with accelerate_state."
    raise MismatchError(
        f'"{key}" was stepped {count(old, "time")} for each optimizer step in the saved job, and '
        f"accelerate steps it {count(usual, 'time')} now. {cause}",
        f'{remedy} To start the schedule again, leave "{key}" out of the state.',
    )


def _saved_pace(accelerator: Any, wrapper: Any, state: Any, stored: Stored) -> tuple[int, bool]:
    """For a checkpoint that does not record it, and whether that is certain.

    Many programs call `save_state` on the first process alone, which then looks like the only one.
    """
    now, saved = accelerator.num_processes, stored.world_size or accelerator.num_processes
    if stored.producer == "transformers Trainer" or _usual_pace(wrapper, 2) == 1:
        return 1, True  # the Trainer steps its scheduler itself
    is_told = saved > 1 and stored.producer == "accelerate"
    if is_told or not (ticks := state.get("last_epoch")):
        return saved, True
    optimizers = _numbered("optimizer", accelerator._optimizers).items()
    steps = next((stored.steps_of(key) for key, one in optimizers if one in wrapper.optimizers), 0)
    if saved > 1:  # a loop without accelerate steps it once
        return (1 if ticks == steps else saved), True
    if steps and ticks % steps == 0:
        return ticks // steps, now > 1  # one process may have stepped it for each micro-batch
    return 1, now == 1 or ticks % now != 0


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
