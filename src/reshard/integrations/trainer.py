"""`TrainerMixin`. Only this module touches the private side of transformers' Trainer."""

from __future__ import annotations

import dataclasses
import json
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from reshard.core import notices
from reshard.core.errors import DamageError, MismatchError, UnsupportedError, listing
from reshard.core.team import Team, on_first
from reshard.formats.dcp import commit
from reshard.integrations import accelerate_loaders, trainer_adapters, trainer_folders
from reshard.integrations.accelerate_loaders import Order
from reshard.offline import checkpoint, opening
from reshard.offline.marks import Mark
from reshard.storage.locating import locate
from reshard.training.layouts import wrappers
from reshard.training.live.companions import Companion, Stored
from reshard.training.live.per_rank import RNG
from reshard.training.loading.load import load
from reshard.training.saving import background, in_flight
from reshard.training.saving.save import Job, prepare
from reshard.training.transport.teams import team_for

if TYPE_CHECKING:
    from transformers import TrainerState

    _Trainer = Any
else:
    _Trainer = object

T = TypeVar("T")

# The key under which the Trainer's own folders have the random state.
_RNG = "rng_state"
_BATCHES, _ORDER = "batches", "order"
_PLAIN = "Use the Trainer without TrainerMixin. reshard.load and convert read what that saves."


class TrainerMixin(_Trainer):
    """Makes the transformers Trainer save in the background, and resume at any world size.

    Put it first among the bases: `class Trainer(reshard.TrainerMixin, transformers.Trainer)`. It
    also resumes the checkpoints that the stock Trainer wrote.

    Attributes:
        wait_for_on_save: True by default: if a callback has an `on_save`, training waits for the
            save to finish before calling it. Set it to False in your class if no callback reads the
            checkpoint's folder.
    """

    wait_for_on_save = True

    _reshard_saving: Future[None] | None = None
    _reshard_adapter: list[str] | None = None
    _reshard_order: Order | None = None
    #: The epoch that training begins in, and the batches of it to skip.
    _reshard_place = 0, 0

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        before = cls.__mro__[: cls.__mro__.index(TrainerMixin)]
        if any(base.__module__ == "transformers.trainer" for base in before):
            raise UnsupportedError(
                f"{cls.__name__} has TrainerMixin after the Trainer, where it would do nothing.",
                f"Write class {cls.__name__}(reshard.TrainerMixin, transformers.Trainer).",
            )

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        """Trains as the Trainer does, and returns once the last save is committed.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the newest finished one in
                `output_dir`.
            *args: Passed to the Trainer.
            **options: Passed to the Trainer.
        """
        _require_supported(self, super())
        source = resume_from_checkpoint or None
        if source is True:
            source = _decided(partial(_newest, Path(self.args.output_dir)))
            if source is None:  # as the Trainer does, for programs that then start afresh
                raise ValueError(f"No valid checkpoint found in {self.args.output_dir}")
        elif source is not None:
            _decided(partial(_require_finished, Path(source)))
        self._reshard_adapter = None
        try:
            return super().train(source, *args, **options)
        except Exception:
            in_flight.wait()
            raise

    def _finalize_training(self, *args: Any, **options: Any) -> Any:
        """It loads the best model and removes folders, so the last save has to be over."""
        _wait(self)
        return super()._finalize_training(*args, **options)

    def _save_checkpoint(self, model: torch.nn.Module, trial: object) -> None:
        _wait(self)
        model = self.model_wrapped
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        run, step = Path(self._get_output_dir(trial=trial)), self.state.global_step
        best = self.state.best_model_checkpoint = _decided(partial(_best, run, self.state))
        if self._reshard_adapter is None:
            self._reshard_adapter = _decided(partial(trainer_adapters.names_in_file, model))
        folder, text = trainer_folders.folder(run, step), _state_as_json(self)
        limit = self.args.save_total_limit or 0

        def describe(team: Team) -> Job:
            names = self._reshard_adapter
            weights = trainer_adapters.to_save(model, set(names)) if names else model
            state: dict[str, Any] = {"model": weights, "step": step, _BATCHES: _batches(self)}
            state |= {} if self.args.save_only_model else _training_state(self) | {_RNG: RNG()}
            state |= {_ORDER: order.state_dict()} if (order := self._reshard_order) else {}
            if team.rank == 0:  # after peft, whose gathering needs every rank
                trainer_folders.begin(folder)
                _save_side_files(self, folder)
            job = prepare(folder, state, None, model if names else None, None, "equal", None, team)
            mark = _mark(self.state)
            return dataclasses.replace(job, facts=lambda: {"mark": mark.to_json()})

        def finish() -> None:
            trainer_folders.finish(folder, text)
            if limit > 0:
                trainer_folders.rotate(run, step, limit, best)

        afterwards = partial(on_first, work=finish)
        self._reshard_saving = background.start(
            describe, None, True, False, "equal", None, afterwards
        )
        is_pushed = self.args.push_to_hub and self.args.hub_strategy != "end"
        # Some callbacks are installed on the first rank alone, and a failure must reach all.
        if any(team_for(None, True).share(lambda: is_pushed or _is_awaited(self))):
            _wait(self)
        if is_pushed:
            self._finish_current_push()
            self.save_model(_internal_call=True)  # the Hub gets weights that from_pretrained reads
            self._push_from_checkpoint(str(folder))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Within `train`, the weights are loaded with the optimizer, once the model is wrapped."""
        if not self.is_in_train:
            _load(resume_from_checkpoint, self.model_wrapped if model is None else model, {})

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        stored, state = _decided(partial(_keys, checkpoint)), _training_state(self)
        if "optimizer" not in stored and not self.args.save_only_model:
            raise MismatchError(
                "it holds no optimizer state, so training cannot resume exactly.",
                "To resume with a new optimizer and schedule, set save_only_model=True. To start "
                "a run from these weights, call reshard.load(folder, model) and then train().",
                checkpoint,
            )
        if "optimizer" not in stored:
            state = {}
        elif "scaler" not in stored:
            state.pop("scaler", None)
        _load(checkpoint, self.model_wrapped, state)

    def _load_scaler(self, checkpoint: str | None) -> None:
        """It has come with the optimizer."""

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            load(checkpoint, {_RNG: RNG()}, optional=_RNG)

    def _load_best_model(self) -> None:
        _wait(self)
        _load(self.state.best_model_checkpoint, self.model_wrapped, {})

    def _init_training_state(
        self, max_steps: int, steps_in_epoch: int, epochs: int, source: str | None, trial: object
    ) -> Any:
        found = super()._init_training_state(max_steps, steps_in_epoch, epochs, source, trial)
        if source is not None and self.state.global_step >= max_steps:
            return epochs, 0  # within an epoch, the Trainer would take one more step
        if source is not None and not self.args.ignore_data_skip:
            is_counted = steps_in_epoch != max_steps or hasattr(self.train_dataset, "__len__")
            _require_same_place(self, source, steps_in_epoch if is_counted else None)
        self._reshard_place = found
        return found

    def _prepare_for_training(self, max_steps: int, loader: object, source: str | None) -> Any:
        order = accelerate_loaders.order_of(loader)
        self._reshard_order = order if order and order.is_random else None
        if source is not None and self._reshard_order:
            load(source, {_ORDER: _Shuffle(self._reshard_order, *self._reshard_place)})
        return super()._prepare_for_training(max_steps, loader, source)


class _Shuffle(Companion):
    """The order of a sampler that the Trainer does not seed, as that of `group_by_length`."""

    def __init__(self, order: Order, epoch: int, skipped: int) -> None:
        self._order, self._epoch, self._skipped = order, epoch, skipped

    def state_dict(self) -> None:
        return None

    def plan(self, stored: Stored) -> Callable[[], None]:
        # Of the Trainer's own folders, the first epoch is shuffled by the seed as it was then.
        is_within = bool(self._skipped and (stored.own or self._epoch))
        if repeat := self._order.plan(stored.own, is_within):
            return repeat
        raise MismatchError(
            "it was saved within an epoch whose order the sampler cannot repeat, so samples would "
            "be repeated or skipped.",
            "Set ignore_data_skip=True, to resume from the start of an epoch.",
        )


def _batches(trainer: Any) -> dict[str, int]:
    """The sizes that decide which samples a step has."""
    args = trainer.args
    is_grouped = args.train_sampling_strategy == "group_by_length"
    of_one = {"device": args.train_batch_size * args.gradient_accumulation_steps}
    return {"global": trainer.get_total_train_batch_size(args)} | (of_one if is_grouped else {})


def _require_same_place(trainer: Any, source: str, steps_in_epoch: int | None) -> None:
    """The Trainer finds its place in the data by the step's number alone."""
    step, epoch, now = trainer.state.global_step, trainer.state.epoch or 0, _batches(trainer)
    saved = _decided(partial(_saved_batches, source)) or now
    is_within_epoch = not steps_in_epoch or step % steps_in_epoch
    # The last step of an epoch may be a short one, so the two agree only to within a step.
    if steps_in_epoch and abs(epoch * steps_in_epoch - step) >= 1:
        cause = f"it was saved at epoch {epoch:.3g}, and an epoch now has {steps_in_epoch} steps"
    elif is_within_epoch and saved["global"] != now["global"]:
        cause = f"its global batch was {saved['global']}, and is {now['global']} now"
    elif is_within_epoch and saved != now:
        cause = "group_by_length orders the samples by the batch of one device, which has changed"
    else:
        return
    raise MismatchError(
        f"{cause}, so samples would be repeated or skipped after step {step}.",
        "Keep the data set and the global batch size (world size * per_device_train_batch_size * "
        "gradient_accumulation_steps) as they were. Or set ignore_data_skip=True, to resume from "
        "the start of an epoch.",
        source,
    )


def _saved_batches(folder: str) -> dict[str, int] | None:
    """The Trainer's own folders do not say."""
    return dict(checkpoint.open(folder)[_BATCHES]) if _BATCHES in _keys(folder) else None


def _require_supported(trainer: Any, base: object) -> None:
    hooks = [name for name, one in vars(TrainerMixin).items() if name[1] != "_" and callable(one)]
    if absent := [name for name in hooks if not hasattr(base, name)]:
        raise UnsupportedError(
            f"This Trainer has no {listing(absent)}, which TrainerMixin overrides.",
            "It is tested with transformers 5.27. Install that, or leave TrainerMixin out.",
        )
    if trainer.is_deepspeed_enabled:
        raise UnsupportedError("DeepSpeed keeps the training state in its own engine.", _PLAIN)
    if trainer.args.device.type == "xla":
        raise UnsupportedError("reshard does not save from XLA devices.", _PLAIN)


def _decided(work: Callable[[], T]) -> T:
    return on_first(in_flight.team_after(None, True), work)


def _wait(trainer: TrainerMixin) -> None:
    if saving := trainer._reshard_saving:
        saving.exception()  # if a signal interrupts this, the save is still pending
        trainer._reshard_saving = None
        saving.result()


def _is_awaited(trainer: Any) -> bool:
    from transformers import TrainerCallback

    callbacks = trainer.callback_handler.callbacks if trainer.wait_for_on_save else ()
    hooks = (getattr(type(one), "on_save", None) for one in callbacks)
    return not trainer.is_in_train or any(hook is not TrainerCallback.on_save for hook in hooks)


def _newest(run: Path) -> str | None:
    for _, path in trainer_folders.numbered(run):
        if trainer_folders.is_finished(path):
            return str(path)
        notices.warn(f"{path} is skipped, since its save never finished.")
    return None


def _require_finished(path: Path) -> None:
    if path.is_dir() and not (path / trainer_folders.STATE).is_file():
        raise DamageError(
            f"it has no {trainer_folders.STATE}, so it is not a Trainer checkpoint, or its save "
            "never finished.",
            "Pass resume_from_checkpoint=True for the newest finished one in output_dir.",
            path,
        )


def _best(run: Path, state: TrainerState) -> str | None:
    """The best evaluation may have been at a step without a save."""
    if step := state.best_global_step:
        path = trainer_folders.folder(run, step)
        if step == state.global_step or trainer_folders.is_finished(path):
            return str(path)
    return state.best_model_checkpoint


def _mark(state: TrainerState) -> Mark:
    """The last losses that were logged, for `ls` and `inspect`."""
    logged = {name: value for entry in state.log_history for name, value in entry.items()}
    losses = {name: logged[name] for name in ("loss", "eval_loss") if name in logged}
    return Mark(time.time(), {name: v for name, v in losses.items() if isinstance(v, float)})


def _state_as_json(trainer: Any) -> str:
    from transformers.trainer_callback import ExportableState

    state, callbacks = trainer.state, [*trainer.callback_handler.callbacks, trainer.control]
    exported = [one for one in callbacks if isinstance(one, ExportableState)]
    state.stateful_callbacks |= type(state)(stateful_callbacks=exported).stateful_callbacks
    return json.dumps(dataclasses.asdict(state), indent=2, sort_keys=True) + "\n"


def _save_side_files(trainer: Any, folder: Path) -> None:
    processor = trainer.processing_class
    if processor is None:
        processor = getattr(trainer.data_collator, "tokenizer", None)
    if processor is not None:
        processor.save_pretrained(str(folder))
    if trainer._reshard_adapter:
        trainer_adapters.save_config(wrappers.layers(trainer.model)[-1], folder)
    torch.save(trainer.args, folder / "training_args.bin")


def _training_state(trainer: Any) -> dict[str, Any]:
    state = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
    return state | ({"scaler": trainer.accelerator.scaler} if trainer.accelerator.scaler else {})


def _keys(folder: str) -> list[str]:
    return list(opening.read(folder, None).index.tree)


def _weight_names(folder: str) -> tuple[set[str], bool]:
    """And whether the mixin has saved them."""
    weights = opening.read(folder, None).index.tree.get("model")
    return set(weights if isinstance(weights, dict) else ()), commit.is_committed(locate(folder))


def _load(folder: str, model: torch.nn.Module, rest: dict[str, Any]) -> None:
    part, computed = trainer_adapters.to_load(model, *_decided(partial(_weight_names, folder)))
    if part:
        load(folder, {"model": part} | rest, model=model, rename=dict.fromkeys(computed) or None)
    else:
        load(folder, {"model": model} | rest)
