"""Cutting ZeRO's flat partitions into parameters."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from math import prod

from reshard.core import lazy
from reshard.core.boxes import Shape
from reshard.core.errors import damaged
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Piece, PieceTable

Shapes = Mapping[str, Shape]


def cut_group(
    ranks: Sequence[LazyTensor], shapes: Shapes, gaps: Sequence[int], where: object, kind: str
) -> dict[str, LazyTensor]:
    """Stages 1 and 2: the ranks' partitions, end to end, are the parameters, end to end.

    `gaps` has the elements to skip after each. The whole is padded to twice the number of ranks.
    """
    whole, found, start = lazy.concat(ranks), {}, 0
    for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
        found[name] = _later(partial(_run, whole, start), shape, whole, f"{name} ({kind})")
        start += prod(shape) + gap
    if whole.ndim != 1 or not 0 <= whole.shape[0] - start < 2 * len(ranks):
        raise _misfit(where, kind, prod(whole.shape), start)
    return found


def cut_parameters(
    ranks: Sequence[LazyTensor], shapes: Shapes, where: object, kind: str
) -> dict[str, LazyTensor]:
    """Stage 3: each rank's partition holds an equal share of every parameter, padded."""
    found, start = {}, 0
    for name, shape in shapes.items():
        found[name] = _later(partial(_shares, ranks, start), shape, ranks[0], f"{name} ({kind})")
        start += -(-prod(shape) // len(ranks))
    for part in ranks:
        if part.shape != (start,) or part.dtype != ranks[0].dtype:
            raise _misfit(where, kind, prod(part.shape), start)
    return found


def _misfit(where: object, kind: str, held: int, needed: int) -> Exception:
    cause = f"a ZeRO partition of {kind} has {held:,} elements and should have {needed:,}"
    return damaged(where, f"{cause}, so the files are not all from one save")


def _run(whole: LazyTensor, start: int, length: int) -> LazyTensor:
    return whole[start : start + length]


def _shares(ranks: Sequence[LazyTensor], start: int, length: int) -> LazyTensor:
    share = -(-length // len(ranks))
    return lazy.concat(part[start : start + share] for part in ranks)[:length]


def _later(
    flat: Callable[[int], LazyTensor], shape: Shape, like: LazyTensor, label: str
) -> LazyTensor:
    shape = lazy.checked_shape(shape, like.dtype, label)
    return LazyTensor(shape, like.dtype, _Pieces(flat, shape), label)


class _Pieces(PieceTable):
    """Worked out when first needed: parameters times ranks can be millions, mostly never read."""

    def __init__(self, flat: Callable[[int], LazyTensor], shape: Shape) -> None:
        self._flat, self._shape = flat, shape

    @cached_property
    def _all(self) -> Collection[Piece]:
        return lazy.pieces_of(lazy.unflatten(self._flat(prod(self._shape)), self._shape))

    def __iter__(self) -> Iterator[Piece]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)
