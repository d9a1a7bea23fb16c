"""Boxes: the rectangular parts of a tensor that files and ranks hold."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from math import prod
from operator import add, sub
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    offsets: Shape
    sizes: Shape

    @staticmethod
    def whole(shape: Sequence[int]) -> Box:
        return Box((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return prod(self.sizes)

    def slices(self, within: Box | None = None) -> tuple:
        """The index that takes this box, as a view, out of an array that holds `within`."""
        starts = map(sub, self.offsets, within.offsets) if within else self.offsets
        return (*[slice(start, start + size) for start, size in zip(starts, self.sizes)], ...)

    def along(self, dim: int, offset: int, size: int) -> Box:
        """This box with one dimension replaced."""
        return Box(put(self.offsets, dim, offset), put(self.sizes, dim, size))

    def shifted(self, by: Sequence[int]) -> Box:
        return Box(tuple(map(add, self.offsets, by)), self.sizes)

    def fits(self, shape: Shape) -> bool:
        return len(self.offsets) == len(self.sizes) == len(shape) and all(
            o >= 0 and n >= 0 and o + n <= end for o, n, end in zip(self.offsets, self.sizes, shape)
        )

    def __str__(self) -> str:
        return "[" + ", ".join(f"{o}:{o + n}" for o, n in zip(self.offsets, self.sizes)) + "]"


def put(values: tuple, position: int, value: object) -> tuple:
    return (*values[:position], value, *values[position + 1 :])


def row_major(shape: Sequence[int], itemsize: int = 1) -> Shape:
    """The strides of a contiguous tensor: in elements or, given their size, in bytes."""
    strides, step = [], itemsize
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def intersect(a: Box, b: Box) -> Box | None:
    offsets, sizes = [], []
    for a_start, a_size, b_start, b_size in zip(a.offsets, a.sizes, b.offsets, b.sizes):
        start = max(a_start, b_start)
        size = min(a_start + a_size, b_start + b_size) - start
        if size <= 0:
            return None
        offsets.append(start)
        sizes.append(size)
    return Box(tuple(offsets), tuple(sizes))


def flat_range(shape: Shape, start: int, stop: int) -> list[Box]:
    """The boxes that elements [start, stop) of a flattened tensor make up.

    They come in row-major order, and each is one contiguous run of the flattened tensor.
    """
    if start >= stop:
        return []
    if len(shape) <= 1:
        return [Box((start,), (stop - start,)) if shape else Box((), ())]
    inner = prod(shape[1:])

    def within(row: int) -> list[Box]:
        base = row * inner
        parts = flat_range(shape[1:], max(start - base, 0), min(stop - base, inner))
        return [Box((row, *part.offsets), (1, *part.sizes)) for part in parts]

    first, last = -(-start // inner), stop // inner
    if first > last:
        return within(last)
    head = within(first - 1) if start % inner else []
    rows = [Box.whole(shape).along(0, first, last - first)] if last > first else []
    return head + rows + (within(last) if stop % inner else [])


def split(box: Box, limit: int) -> Iterator[Box]:
    """Cut a box, in row-major order, into boxes of at most `limit` elements."""
    if box.volume <= max(limit, 1):
        yield box
        return
    dim = next(d for d, size in enumerate(box.sizes) if size > 1)
    step = max(limit // prod(box.sizes[dim + 1 :]), 1)
    end = box.offsets[dim] + box.sizes[dim]
    for start in range(box.offsets[dim], end, step):
        yield from split(box.along(dim, start, min(step, end - start)), limit)


def tiling_fault(region: Box, boxes: Iterable[Box]) -> str | None:
    """Say why `boxes` do not cover each element of `region` exactly once, if they do not."""
    return _tiling_fault(region, tuple(boxes))


@lru_cache(maxsize=64)  # tensors of one shape are cut alike, and follow each other
def _tiling_fault(region: Box, boxes: tuple[Box, ...]) -> str | None:
    uncovered = [region] if region.volume else []
    for box in sorted(boxes):
        inside = intersect(box, region)
        if inside is None:
            continue
        rest, taken = [], 0
        for gap in uncovered:
            common = intersect(gap, inside)
            rest += _subtract(gap, common) if common else [gap]
            taken += common.volume if common else 0
        if taken != inside.volume:
            return f"the part {box} overlaps another"
        uncovered = rest
    return f"there is a hole at {min(uncovered)}, which no part covers" if uncovered else None


def _subtract(box: Box, inner: Box) -> list[Box]:
    rest = []
    for dim, (start, size) in enumerate(zip(inner.offsets, inner.sizes)):
        low, high = box.offsets[dim], box.offsets[dim] + box.sizes[dim]
        if low < start:
            rest.append(box.along(dim, low, start - low))
        if start + size < high:
            rest.append(box.along(dim, start + size, high - start - size))
        box = box.along(dim, start, size)
    return rest
