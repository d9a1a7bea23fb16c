"""Box arithmetic, against masks and ranges of numpy."""

import random
from math import prod

import numpy as np
import pytest

from reshard.core.boxes import Box, flat_range, intersect, row_major, split, tiling_fault

seeded = pytest.mark.parametrize("seed", range(5))
ROUNDS = 200


def _shape(rng, least=1):
    return tuple(rng.randint(least, 6) for _ in range(rng.randint(0, 4)))


def _box(rng, shape):
    spans = [sorted(rng.sample(range(size + 1), 2)) for size in shape]
    return Box(tuple(low for low, _ in spans), tuple(high - low for low, high in spans))


def _counts(shape, boxes):
    counts = np.zeros(shape, int)
    for box in boxes:
        counts[box.slices()] += 1
    return counts


def _elements(shape, boxes):
    numbers = np.arange(prod(shape)).reshape(shape)
    return [number for box in boxes for number in numbers[box.slices()].ravel().tolist()]


def _tiles(rng, box):
    dims = [dim for dim, size in enumerate(box.sizes) if size > 1]
    if not dims or rng.random() < 0.25:
        return [box]
    dim = rng.choice(dims)
    start, size = box.offsets[dim], box.sizes[dim]
    cut = rng.randrange(1, size)
    halves = box.along(dim, start, cut), box.along(dim, start + cut, size - cut)
    return [tile for half in halves for tile in _tiles(rng, half)]


@seeded
def test_intersect_is_the_common_elements(seed):
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        shape = _shape(rng)
        a, b = _box(rng, shape), _box(rng, shape)
        common = intersect(a, b)
        expected = _counts(shape, [a, b]) == 2
        assert np.array_equal(_counts(shape, [common] if common else []), expected)
        assert (common.volume if common else 0) == expected.sum()


@seeded
def test_slices_within_another_box(seed):
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        shape = _shape(rng)
        outer = _box(rng, shape)
        inner = _box(rng, outer.sizes).shifted(outer.offsets)
        numbers = np.arange(prod(shape)).reshape(shape)
        assert inner.fits(shape)
        assert np.array_equal(numbers[outer.slices()][inner.slices(outer)], numbers[inner.slices()])


@seeded
def test_a_flat_range_is_a_few_boxes_in_order(seed):
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        shape = _shape(rng, least=0)
        start, stop = sorted(rng.randint(0, prod(shape)) for _ in range(2))
        boxes = flat_range(shape, start, stop)
        assert _elements(shape, boxes) == list(range(start, stop))
        assert len(boxes) <= max(2 * len(shape) - 1, 1)


@seeded
def test_split_keeps_the_order_and_the_limit(seed):
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        shape = _shape(rng)
        box, limit = _box(rng, shape), rng.randint(1, 40)
        parts = list(split(box, limit))
        assert _elements(shape, parts) == _elements(shape, [box])
        assert max(part.volume for part in parts) <= limit


@seeded
def test_a_tiling_covers_each_element_once(seed):
    rng, outcomes = random.Random(seed), set()
    for _ in range(ROUNDS):
        shape = _shape(rng)
        boxes, region = _tiles(rng, Box.whole(shape)), _box(rng, shape)
        rng.shuffle(boxes)
        boxes = boxes[rng.randint(0, 1) :] + [_box(rng, shape)] * rng.randint(0, 1)
        counts, fault = _counts(shape, boxes)[region.slices()], tiling_fault(region, boxes)
        kind = "overlaps" if counts.max() > 1 else "hole" if counts.min() == 0 else None
        assert fault is None if kind is None else kind in fault
        outcomes.add(kind)
    assert outcomes == {"overlaps", "hole", None}


@seeded
def test_row_major_strides(seed):
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        shape = _shape(rng)
        assert row_major(shape) == np.empty(shape, np.uint8).strides


@pytest.mark.parametrize("box", [Box((-1,), (2,)), Box((3,), (2,)), Box((0, 0), (1, 1))])
def test_boxes_that_do_not_fit(box):
    assert not box.fits((4,))
