"""`Plan`: all that a load will write and call, drawn up without touching the target."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import nn

from reshard.core import dtypes, lazy, pieces, torch_bridge
from reshard.core.boxes import Box, split
from reshard.core.errors import MismatchError, ReshardError, UnsupportedError, printable
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Read
from reshard.core.revive import Allowed, Reviver
from reshard.core.values import Opaque, RankValues
from reshard.naming import lookup
from reshard.training.layouts.local import Local, memory_key, whole
from reshard.training.loading.report import Findings
from reshard.training.transport import transfer
from reshard.training.transport.transfer import Want

_COMPARE_BYTES = 8 << 20


class Stage(IntEnum):
    """The order of what happens once the tensors are in."""

    ALLOCATE = 0  # meta tensors take their new memory
    ADOPT = 1  # FSDP takes note of that
    MODEL = 2
    OPTIMIZER = 3
    OBJECTS = 4
    RANDOM = 5  # last, since restoring anything else may draw numbers


class Plan:
    def __init__(self, where: str, allow: Allowed, device: Any = None, strict: bool = True) -> None:
        self.where, self.device, self.strict = printable(where), device, strict
        self.revive = Reviver(allow, LazyTensor.torch, strict=True)
        self.findings = Findings()
        self.wants: list[Want] = []
        #: Wants for memory of our own that the checks need, and so are read before them.
        self.early: list[Want] = []
        self.checks: list[Callable[[], None]] = []
        self.steps: list[tuple[Stage, Callable[[], Any]]] = []
        self._written: dict[Hashable, Want] = {}
        self._ties: list[tuple[Want, Want]] = []
        self._allocated: dict[int, torch.Tensor] = {}
        self._readable = True

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Note a failure and go on, so that one error can list them all."""
        try:
            yield
        except ReshardError as error:
            self.findings.refuse(error)

    def then(self, stage: Stage, step: Callable[[], Any]) -> None:
        self.steps.append((stage, step))

    def fill(
        self,
        target: Local,
        name: str,
        stored: Any,
        label: str,
        common: bool = True,
        early: bool = False,
    ) -> None:
        """Have live tensor `name` get the values of the stored one, which is called `label`."""
        try:
            source = self.tensor(stored, label)
            if not self._fits(source, target, name):
                return
            for part in target.parts:
                want = Want(
                    part, lazy.cover(source, part.box, f"{self.where}: {label}"), label, common
                )
                first = self._written.setdefault(_writable(part.view, name), want)
                if first is want:
                    (self.early if early else self.wants).append(want)
                elif first.found != want.found:
                    self._ties.append((first, want))
        except ReshardError as error:
            self.findings.refuse(error)

    def fresh(
        self, source: LazyTensor, label: str, device: Any = "cpu", early: bool = False
    ) -> torch.Tensor:
        """A new whole tensor, which will hold the stored one."""
        dtype = torch_bridge.torch_dtype(source.dtype)
        tensor = torch.empty(source.shape, dtype=dtype, device=device)
        self.fill(whole(tensor, label), label, source, label, common=False, early=early)
        return tensor

    def tensor(self, stored: Any, label: str) -> LazyTensor:
        stored = lookup.read(stored)
        if isinstance(stored, LazyTensor):
            return stored
        if isinstance(stored, np.ndarray | np.generic | int | float):
            return lazy.as_lazy(np.asarray(stored))
        if isinstance(stored, RankValues):
            raise self.differs_by_rank(label)
        kind = stored.name if isinstance(stored, Opaque) else type(stored).__name__
        raise UnsupportedError(
            f"{label} is a {kind}, and no plain tensor.",
            "Save it as a plain tensor, or leave it out with rename= and strict=False.",
            self.where,
        )

    def differs_by_rank(self, label: str) -> MismatchError:
        return MismatchError(
            f"each rank saved a different {label}, so no one of them is the value.",
            "Load it into a reshard.PerRank, or choose one through reshard.open.",
            self.where,
        )

    def memory_for(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor to write into: itself or, for a meta tensor, the one that will replace it."""
        if not tensor.is_meta:
            return tensor
        if id(tensor) not in self._allocated:
            new = self._allocated[id(tensor)] = torch.empty_like(
                tensor, device=self.device_of(tensor)
            )
            self.then(Stage.ALLOCATE, lambda: _take_over(tensor, new))
        return self._allocated[id(tensor)]

    def device_of(self, tensor: torch.Tensor) -> Any:
        if tensor.is_meta and self.device is None:
            raise MismatchError(
                "the target is on the meta device, and so has no memory to load into.",
                'Pass device= ("cpu", "cuda"), or call to_empty on it first.',
                self.where,
            )
        return self.device if tensor.is_meta else tensor.device

    def is_allocated(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_meta or id(tensor) in self._allocated

    def check_files(self) -> None:
        """Note files that are missing or too short for what is wanted of them."""
        wants = [*self.wants, *self.early, *(second for _, second in self._ties)]
        try:
            pieces.check((piece, want.label) for want in wants for piece in want.found)
        except ReshardError as error:
            self.findings.refuse(error)
            self._readable = False

    def check_batches(self) -> Iterator[list[Read]]:
        """The reads that the checks need, and then the checks."""
        if not self._readable:
            return
        yield from transfer.batches(self.early)
        for first, second in self._ties:
            yield from self._compare(first, second)
        for check in self.checks:
            with self.collecting():
                check()

    def finish(self) -> None:
        with torch.no_grad():
            for _, step in sorted(self.steps, key=lambda pair: pair[0]):
                step()

    def _compare(self, first: Want, second: Want) -> Iterator[list[Read]]:
        """One tensor has two stored copies. Loading both would let the later one win."""
        dtype = torch_bridge.numpy_dtype(first.part.view.dtype)
        for box in split(Box.whole(first.part.box.sizes), _COMPARE_BYTES // dtype.itemsize):
            a, b = np.empty(box.sizes, dtype), np.empty(box.sizes, dtype)
            sides = (first, a), (second, b)
            yield [r for w, out in sides for r in w.reads(box.shifted(w.part.box.offsets), out)]
            if dtypes.as_bytes(a) != dtypes.as_bytes(b):
                self.findings.refuse(
                    MismatchError(
                        f"{first.label} and {second.label} differ, but they are tied in the "
                        "target, which can hold only one.",
                        "Untie them in the model, or rename one of them to None with rename=.",
                        self.where,
                    )
                )
                return

    def _fits(self, source: LazyTensor, target: Local, name: str) -> bool:
        found, dtype = self.findings, torch_bridge.numpy_dtype(target.dtype)
        if source.shape != target.shape:
            found.misshapen.append(f"{name} is {target.shape} here, and stored as {source.shape}")
            return False
        if source.dtype != dtype:
            old, new = dtypes.name_of(source.dtype), dtypes.name_of(dtype)
            if not (dtypes.is_float(source.dtype) and dtypes.is_float(dtype)):
                found.mistyped.append(f"{name} is {new} here, and stored as {old}")
                return False
            found.cast[name] = old, new
            if dtypes.narrows(source.dtype, dtype):
                found.narrowed.append(name)
        return True


def _writable(view: torch.Tensor, name: str) -> Hashable:
    if not view.is_contiguous() and any(n > 1 and not s for n, s in zip(view.shape, view.stride())):
        raise UnsupportedError(
            f"{name} is an expanded tensor, whose elements share memory.",
            "Make it contiguous before loading.",
        )
    return memory_key(view)


def _take_over(meta: torch.Tensor, new: torch.Tensor) -> None:
    """Give a meta tensor real memory. It stays the object that ties and optimizers refer to."""
    cls, attributes = type(meta), dict(vars(meta))
    if isinstance(meta, nn.Parameter):
        new = nn.Parameter(new, meta.requires_grad)
    torch.utils.swap_tensors(meta, new)
    meta.__class__ = cls
    vars(meta).update(attributes | vars(meta))
