"""Cutting a storage down to what the remaining tensors hold, once others in it have been dropped.

The tensors are records of a pickle that was read with nothing interpreted, and are edited in place.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from reshard.core import dtypes
from reshard.core.boxes import Shape, row_major
from reshard.core.values import Opaque, class_name
from reshard.formats.codecs.pickle_writer import Reference
from reshard.formats.torch_save import tensors
from reshard.storage import stream
from reshard.storage.places import Buffer
from reshard.storage.records import Record

# Each takes a storage, an offset, sizes and strides.
_REBUILDERS = {
    f"torch._utils._rebuild_{k}" for k in ("tensor", "tensor_v2", "tensor_v3", "qtensor")
}
# These take one of those, a class, and the former's arguments.
_TYPED = ("_rebuild_from_type", "_rebuild_from_type_v2")
# Several elements share a byte.
_PACKED = ("QUInt4x2Storage", "QUInt2x4Storage")
_COUNT = 4  # in a storage's persistent id


@dataclass(frozen=True)
class View:
    """A tensor in a storage. Those that are equal are tied."""

    call: Opaque = field(compare=False)
    dtype: np.dtype
    offset: int
    shape: Shape
    strides: Shape

    @staticmethod
    def of(call: Opaque) -> View | None:
        """None unless the call is known to use just these elements of its storage."""
        function, args = _rebuilder(call)
        if function not in _REBUILDERS or not isinstance(args[0], Reference):
            return None
        _, cls, _, _, _, *part = args[0].value
        if any(part) or class_name(cls) in _PACKED:
            return None
        dtype: np.dtype | None = tensors.storage_dtype(cls)
        if function.endswith("v3"):
            dtype = dtypes.BY_NAME.get(class_name(args[6]) or "")
        if dtype is None:
            return None
        sizes, strides = (tuple(getattr(one, "args", [one])[0]) for one in args[2:4])  # or a `Size`
        return View(call, dtype, args[1], sizes, strides)

    @property
    def key(self) -> str:
        return _rebuilder(self.call)[1][0].value[2]

    @property
    def span(self) -> range:
        """The bytes from its first element to its last."""
        last = self.offset + sum((n - 1) * step for n, step in zip(self.shape, self.strides))
        return range(self.offset * self.dtype.itemsize, (last + 1) * self.dtype.itemsize)

    @property
    def has_gaps(self) -> bool:
        reach = 1
        for step, size in sorted(zip(self.strides, self.shape)):
            if size > 1 and step > reach:
                return True
            reach += (size - 1) * step
        return False

    @property
    def distinct(self) -> Shape:
        """Its shape without the repeats that `expand` makes."""
        return tuple(size if step else 1 for size, step in zip(self.shape, self.strides))

    def move(self, start: int, strides: Shape, storage_bytes: int) -> None:
        _, (old, _, sizes, _, *rest) = _rebuilder(self.call)
        name = list(old.value)
        name[_COUNT] = storage_bytes // tensors.storage_dtype(name[1]).itemsize
        args = Reference(tuple(name)), start // self.dtype.itemsize, sizes, strides, *rest
        outer: Any = self.call.args
        self.call.args = (*outer[:2], args, *outer[3:]) if class_name(self.call) in _TYPED else args


def _rebuilder(call: Opaque) -> tuple[str, Any]:
    args: Any = call.args
    return (args[0].name, args[2]) if class_name(call) in _TYPED else (call.name, args)


@dataclass(frozen=True)
class Trimmed:
    """A storage's new content: ranges of the old bytes, and then copies of the views with gaps."""

    runs: dict[range, int]  # each with its new start
    copies: dict[View, int]
    nbytes: int

    def parts(self, old: Record, label: str) -> Iterator[Buffer]:
        """All of `old` is read, so that its checksum vouches for the new one."""
        waiting, at, done = list(self.runs.items())[::-1], 0, 0
        for part in old.parts(label):
            end = at + len(part)
            while waiting and waiting[-1][0].start < end:
                run, start = waiting[-1]
                if start > done:
                    yield bytes(start - done)
                yield part[max(run.start - at, 0) : run.stop - at]
                done = start + min(run.stop, end) - run.start
                if run.stop > end:
                    break
                waiting.pop()
            at = end
        storage = tensors.Storage(old.source, old.length, lambda: old)
        for view, start in self.copies.items():
            yield bytes(start - done)
            tensor = storage.view(view.dtype, view.offset, view.distinct, view.strides)
            with stream.reading([tensor]) as arrays:
                yield from map(dtypes.as_bytes, arrays)
            done = start + tensor.nbytes


def trim(views: Sequence[View]) -> Trimmed:
    """Move all the views of one storage together. Those that overlap without gaps still do."""
    filled = [view for view in views if all(view.shape)]
    unit = max(view.dtype.itemsize for view in views)
    runs, copies, size = dict[range, int](), dict[View, int](), 0
    for run in _joined([view.span for view in filled if not view.has_gaps]):
        runs[run] = size + (run.start - size) % unit
        size = runs[run] + len(run)
    ordered, places = list(runs), dict[View, tuple[int, Shape]]()
    for view in dict.fromkeys(filled):
        span = view.span
        before = bisect_right(ordered, span.start, key=lambda run: run.start)
        if before and span.stop <= (run := ordered[before - 1]).stop:
            places[view] = runs[run] + span.start - run.start, view.strides
        else:
            copies[view] = size + -size % unit
            size = copies[view] + prod(view.distinct) * view.dtype.itemsize
            steps = zip(row_major(view.distinct), view.strides)
            places[view] = copies[view], tuple(new if old else 0 for new, old in steps)
    for view in views:
        view.move(*places.get(view, (0, view.strides)), size)
    return Trimmed(runs, copies, size)


def _joined(spans: list[range]) -> list[range]:
    runs: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if runs and span.start <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(runs[-1].stop, span.stop))
        else:
            runs.append(span)
    return runs
