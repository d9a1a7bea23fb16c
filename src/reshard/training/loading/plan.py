"""`Plan`: all that a load will write and call, drawn up without touching the target."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from enum import IntEnum
from itertools import chain

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from reshard.core import dtypes, findings, lazy, pieces, torch_bridge, tree
from reshard.core.boxes import Box, Shape
from reshard.core.errors import MismatchError, ReshardError, UnsupportedError, listing, printable
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Read
from reshard.core.revive import Allowed, Reviver
from reshard.core.subclasses import packed
from reshard.core.values import Opaque, class_name
from reshard.naming import lookup, scales
from reshard.naming.copies import Chooser, Reader
from reshard.training.layouts import overlap, tensors
from reshard.training.layouts.local import Device, Local, memory_key, whole
from reshard.training.layouts.subclass import Wrapper
from reshard.training.live import layout_notes
from reshard.training.live.models import Slot
from reshard.training.loading import resizing, restore_subclasses, value_checks
from reshard.training.loading.own_tensors import OwnTensors
from reshard.training.loading.report import Findings
from reshard.training.transport import transfer
from reshard.training.transport.exchange import Batch
from reshard.training.transport.transfer import Want

Resize = Callable[[LazyTensor, Local], tuple[LazyTensor, Local]]

_UNINITIALISED = ("UninitializedParameter", "UninitializedBuffer")


class Stage(IntEnum):
    """The order of what happens once the tensors are in."""

    CONTEXT = -1  # tensor subclasses take the numbers that go with their inner tensors
    ALLOCATE = 0  # meta and lazy tensors take their new memory
    ADOPT = 1  # FSDP takes note of that
    MODEL = 2
    OPTIMIZER = 3
    OBJECTS = 4
    RANDOM = 5  # last, since restoring anything else may draw numbers


class _Collecting:
    """A class, since it is entered for each tensor, and a generator would cost five times more."""

    def __init__(self, found: Findings) -> None:
        self._found = found

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if isinstance(error, ReshardError):
            self._found.refuse(error)
        return isinstance(error, ReshardError)


class Plan:
    def __init__(
        self, where: str, allow: Allowed, device: Device | None = None, strict: bool = True
    ) -> None:
        self.where, self.device, self.strict = printable(where), device, strict
        self.revive = Reviver(allow, layout_notes.as_stored, strict=True)
        self.allow = allow
        #: Whether the source is the program's own state, so that no file has chosen its classes.
        self.is_from_live = False
        self.findings, self.own = Findings(), OwnTensors()
        self._collecting = _Collecting(self.findings)
        self.copies = Chooser(where, Reader())
        self.wants: list[Want] = []
        #: Wants for memory of our own that the checks need, and so are read before them.
        self.early: list[Want] = []
        #: Checks that read stored values.
        self.readings: list[Iterator[list[Read]]] = []
        self.checks: list[Callable[[], None]] = []
        self.steps: list[tuple[Stage, Callable[[], object]]] = []
        self._written: dict[Hashable, Want] = {}
        self._ties: list[tuple[Want, Want]] = []
        #: Wants of another kind of dtype, whose values must all survive, with the live name.
        self._conversions: list[tuple[Want, np.dtype, str]] = []
        #: The stored tensors that reach the target.
        self.reached: set[LazyTensor] = set()
        #: The stored tensor of each live one, by its `id`.
        self.stored_as: dict[int, object] = {}
        #: The keys of the slots that `resize=` names, and the stored shape of those that changed.
        self.resizable: set[Hashable] = set()
        self.resized: dict[Hashable, Shape] = {}
        #: Whether a subclass gets new attributes, which other wrappers of its memory do not share.
        self.sets_attributes = False
        self._allocated: dict[int, torch.Tensor] = {}
        self._readable = True
        self._source: object = None

    def collecting(self) -> AbstractContextManager[None]:
        """Note a failure and go on, so that one error can list them all."""
        return self._collecting

    def then(self, stage: Stage, step: Callable[[], object]) -> None:
        self.steps.append((stage, step))

    def afterwards(self, step: Callable[[], object] | None) -> None:
        """For a subclass whose inner tensors are filled."""
        if step:
            self.then(Stage.CONTEXT, step)

    def fill(
        self,
        target: Local,
        name: str,
        stored: object,
        label: str,
        common: bool = True,
        early: bool = False,
        resize: Resize | None = None,
    ) -> None:
        """Have live tensor `name` get the values of the stored one, which is called `label`."""
        try:
            source = findings.admit(self.tensor(stored, label), target.shape)
            if self.copies.is_own(source):
                source = self.copies.fitted(source, target.boxes)
                label = self.copies.told_apart(source, label)
            self.reached.add(source)
            if type(target) is Wrapper:
                restore_subclasses.fill(self, target, name, source, label)
                return
            dtype = torch_bridge.numpy_dtype(target.dtype)
            if source.shape != target.shape or source.dtype != dtype:
                source, target = self._reshaped(source, target, name, resize)
                if not self._fits(source, target, name):
                    return
            for part in target.parts:
                found = lazy.cover(source, part.box, f"{self.where}: {label}")
                want = Want(part, found, label, source if common else None)
                first = self._written.setdefault(_writable(part.view, name), want)
                if first is want:
                    (self.early if early else self.wants).append(want)
                elif first.found != want.found:
                    self._ties.append((first, want))
                if _is_conversion(source.dtype, dtype):
                    self._conversions.append((want, source.dtype, name))
        except ReshardError as error:
            self.findings.refuse(error)

    def _reshaped(
        self, source: LazyTensor, target: Local, name: str, resize: Resize | None
    ) -> tuple[LazyTensor, Local]:
        if (source.shape, target.shape) == ((1,), ()):  # torch 0.3 had no scalars
            return source[0], target
        if resize and source.shape != target.shape and source.ndim == len(target.shape):
            self.findings.resized[name] = source.shape, target.shape
            return resize(source, target)
        return source, target

    def fill_slot(self, slot: Slot, name: str, stored: object, label: str) -> None:
        """As `fill`, for a tensor that may have no memory yet. A lazy one takes its shape."""
        with self.collecting():
            slot.require_values()
            self.stored_as[id(slot.tensor)] = stored
            if not is_lazy(slot.tensor):
                self.afterwards(tensors.forgetting(slot.tensor))
                resize = self._resizing(slot, name, stored, label)
                self.fill(
                    slot.carve(self.memory_for(slot.tensor)), name, stored, label, resize=resize
                )
            elif class_name(lookup.read(stored)) not in _UNINITIALISED:
                memory = self.memory_for(slot.tensor, self.tensor(stored, label).shape)
                self.fill(slot.carve(memory), name, stored, label)

    def _resizing(self, slot: Slot, name: str, stored: object, label: str) -> Resize | None:
        if not self.resizable or slot.key not in self.resizable:
            return None
        shape = self.tensor(stored, label).shape
        if slot.tensor.is_meta and any(map(operator.gt, slot.shape or (), shape)):
            raise MismatchError(
                f"{name} is on the meta device, so the part that resize= adds would have no "
                "values.",
                "Give the model memory and initialise it, and then load with resize=.",
                self.where,
            )
        self.resized |= {slot.key: shape} if shape != slot.shape else {}
        return resizing.overlap

    def fresh(
        self, source: LazyTensor, label: str, device: Device = "cpu", early: bool = False
    ) -> torch.Tensor:
        """A new whole tensor, which will hold the stored one."""
        if packed.shown_in(shown := packed.opened(source)):
            self.reached.add(source)
            box = Box.whole(source.shape)
            found = restore_subclasses.shards_in(shown, box, label, look=True)
            return restore_subclasses.fresh(self, found, box, label, device, early)
        dtype = torch_bridge.torch_dtype(source.dtype)
        tensor = torch.empty(source.shape, dtype=dtype, device=device)
        self.fill(whole(tensor, label), label, source, label, common=False, early=early)
        return tensor

    def tensor(self, stored: object, label: str) -> LazyTensor:
        if not isinstance(stored, LazyTensor):
            stored = self.copies.one(lookup.read(stored), label)
        if isinstance(stored, LazyTensor):
            return stored
        if isinstance(stored, np.ndarray | np.generic | int | float):
            return lazy.as_lazy(np.asarray(stored))
        kind = stored.name if isinstance(stored, Opaque) else type(stored).__name__
        raise UnsupportedError(
            f"{label} is a {kind}, not a plain tensor.",
            "Save it as a plain tensor, or leave it out with rename= and strict=False.",
            self.where,
        )

    def memory_for(self, tensor: torch.Tensor, shape: Shape = ()) -> torch.Tensor:
        """The tensor to write into: itself, or the one that will replace a meta or lazy tensor."""
        if id(tensor) not in self._allocated and (tensor.is_meta or is_lazy(tensor)):
            like = (
                torch.empty(shape, dtype=tensor.dtype, device="meta") if is_lazy(tensor) else tensor
            )
            new = tensors.empty_like(like, self.device_of(tensor))
            self._allocated[id(tensor)] = new
            self.then(Stage.ALLOCATE, lambda: _take_over(tensor, new))
        return self.planned(tensor)

    def planned(self, tensor: torch.Tensor) -> torch.Tensor:
        """A live tensor as it will be once the load has given it memory, if it does."""
        return self._allocated.get(id(tensor), tensor)

    def device_of(self, tensor: torch.Tensor) -> Device:
        if not tensor.is_meta:
            return tensor.device
        if self.device is None:
            raise MismatchError(
                "the target is on the meta device, and so has no memory to load into.",
                'Pass device= ("cpu", "cuda"), or call to_empty on it first.',
                self.where,
            )
        return self.device

    def check_source(self, root: object) -> None:
        """Note files that are missing or too short. `root` is the whole tree, as it is stored."""
        self._source = root
        self.findings.warnings += self.copies.warnings(self.reached)
        wants = [*self.wants, *self.early, *(second for _, second in self._ties)]
        try:
            pieces.check((piece, want.label) for want in wants for piece in want.found)
        except ReshardError as error:
            self.findings.refuse(error)
            self._readable = False

    def check_batches(self) -> Iterator[Batch]:
        """The reads that the checks need, and then the checks."""
        if not self._readable:
            return
        lossy = set()  # any other read of these would raise
        for want, stored, name in self._conversions:
            if loss := (yield from value_checks.loss_in_conversion(want, stored, name)):
                dtype = torch_bridge.numpy_dtype(want.part.view.dtype)
                self._mistyped(name, dtype, stored, f", with values that {loss}")
                lossy.add(want.label)
        yield from transfer.batches([want for want in self.early if want.label not in lossy])
        for reading in chain(self._shared_memory(lossy), self.readings):
            with self.collecting():
                yield from reading
        for check in [*self.checks, self._check_scales]:
            with self.collecting():
                check()

    def _shared_memory(self, lossy: set[str]) -> Iterator[Iterator[list[Read]]]:
        """A check for each place in the target that several stored tensors would fill."""
        for first, second in self._ties:
            if lossy.isdisjoint((first.label, second.label)):
                yield value_checks.require_equal_copies(first, second, self.where)
        for group in overlap.groups([want.part.view for want in self.wants]):
            wants = [self.wants[at] for at in group]
            if lossy.isdisjoint(want.label for want in wants):
                yield value_checks.require_equal_overlaps(wants, self.where)

    def only_copies(self) -> bool:
        """Whether carrying out `wants` is all there is to it, whatever the values are."""
        rest = self.steps, self.early, self.readings, self._ties, self._conversions
        return not (any(rest) or overlap.groups([want.part.view for want in self.wants]))

    def finish(self) -> None:
        steps = sorted(self.steps, key=lambda pair: pair[0])
        self.steps, self.checks = [], []  # they refer to the plan, which would outlive the load
        with torch.no_grad():
            for _, step in steps:
                step()

    def _check_scales(self) -> None:
        if not any(map(dtypes.is_float8, {tensor.dtype for tensor in self.reached})):
            return
        stored = {tree.dotted(path): tensor for path, tensor in tree.tensors(self._source)}
        lost = [
            scale
            for name, found in scales.scaled(stored).items()
            if stored[name] in self.reached and dtypes.is_float8(stored[name].dtype)
            for scale in found
            if stored[scale] not in self.reached
        ]
        if lost:
            self.findings.lacks_scales = True
            raise MismatchError(
                "it holds float8 weights that mean nothing without their scales, and the target "
                f"does not take {listing(lost)}.",
                "Load reshard.open(path, dequantize=True), or load it into a float8 model that "
                "has these scales.",
                self.where,
            )

    def _mistyped(self, name: str, dtype: np.dtype, stored: np.dtype, cause: str = "") -> None:
        self.findings.mistyped.append(
            f"{name} is {dtypes.name_of(dtype)} here, and stored as {dtypes.name_of(stored)}{cause}"
        )

    def _fits(self, source: LazyTensor, target: Local, name: str) -> bool:
        found, dtype = self.findings, torch_bridge.numpy_dtype(target.dtype)
        if source.shape != target.shape:
            found.misshapen.append(f"{name} is {target.shape} here, and stored as {source.shape}")
            return False
        if source.dtype != dtype:
            if not (dtypes.is_castable(source.dtype) and dtypes.is_castable(dtype)):
                self._mistyped(name, dtype, source.dtype)
                return False
            found.cast[name] = dtypes.name_of(source.dtype), dtypes.name_of(dtype)
            if not _is_conversion(source.dtype, dtype) and dtypes.narrows(source.dtype, dtype):
                found.narrowed.append(name)
        return True


def _is_conversion(stored: np.dtype, live: np.dtype) -> bool:
    return stored != live and not (dtypes.is_float(stored) and dtypes.is_float(live))


def _writable(view: torch.Tensor, name: str) -> Hashable:
    if not view.is_contiguous() and any(n > 1 and not s for n, s in zip(view.shape, view.stride())):
        raise UnsupportedError(
            f"{name} is an expanded tensor, whose elements share memory.",
            "Make it contiguous before loading.",
        )
    return memory_key(view)


def _take_over(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """Give a tensor real memory. It stays the object that ties and optimizers refer to."""
    if is_lazy(tensor):
        tensor.materialize((0,))
    if not tensor.is_meta:
        tensor.data = new
        return
    cls, attributes = type(tensor), dict(vars(tensor))
    if isinstance(tensor, nn.Parameter):
        new = nn.Parameter(new, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, new)
    tensor.__class__ = cls
    vars(tensor).update(attributes | vars(tensor))
