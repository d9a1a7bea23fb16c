"""Whether masters are what the weights beside them were rounded from, and what follows if not."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import dropwhile, islice
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from reshard.core import dtypes, findings, lazy, packing, tree
from reshard.core.boxes import Box, split
from reshard.core.errors import (
    MODEL_ALONE,
    DamageError,
    ReshardError,
    UnsupportedError,
    count,
    listing,
)
from reshard.core.findings import Finding
from reshard.core.index import Index, Masters
from reshard.core.lazy import LazyTensor
from reshard.core.progress import Meter
from reshard.core.values import Deferred
from reshard.storage import stream
from reshard.storage.engine import FileBlock
from reshard.storage.records import Record, crc_of
from reshard.storage.stream import Region
from reshard.storage.tally import Tally

# Elements from each end of a chunk. A wrong offset moves all that lies behind it, so few will do.
_END_ELEMENTS = 256
# What is read side by side. A small read counts as `_REQUEST_BYTES`, which bounds their number.
_BATCH_BYTES, _REQUEST_BYTES = 64 << 20, 64 << 10
# Hardware that flushes subnormals, and masters that are kept as scaled fp16, lose less than this.
_NEGLIGIBLE = 2.0**-30
# The elements that share a scale in MXFP8. The formats with other blocks show in as many.
_BLOCK = 32
# Remainders are spread evenly over int16, unless a chunk has never been updated.
_REMAINDER_CHUNKS = 64
_NAMES_SHOWN = 4
_UNREADABLE = DamageError, UnsupportedError


class Doubt(NamedTuple):
    """A master that cannot stand for its weight."""

    name: str
    fault: str = ""  # what kept the two from being compared. Without one, they differ


class _Spot(NamedTuple):
    """The same box of a master and of its copy."""

    master: Region
    copy: Region
    is_matrix: bool


def differing_at_ends(masters: Masters, rank: int = 0, ranks: int = 1) -> list[Doubt]:
    """The weights that differ at either end of a chunk, in one rank's share of the weights."""
    ends = (
        _Spot(master._replace(box=box), copy._replace(box=box), is_matrix)
        for master, copy, is_matrix in _chunks(islice(masters.pairs, rank, None, ranks))
        for box in _ends(master.box)
    )
    return _differing(ends, masters.are_named, Meter())


def differing_anywhere(masters: Masters, meter: Meter) -> list[Doubt]:
    chunks = list(_chunks(masters.pairs))
    meter.expect(sum(map(_nbytes, chunks)))
    return _differing(chunks, masters.are_named, meter)


def _chunks(pairs: Iterable[tuple[str, LazyTensor, LazyTensor]]) -> Iterator[_Spot]:
    for name, master, copy in pairs:
        with suppress(*_UNREADABLE):
            copies = _by_chunk(copy)
            is_matrix = any(sum(size > 1 for size in box.sizes) > 1 for box in copies)
            for box, part in _by_chunk(master).items():
                own = Region(copies.get(box, copy), box, name)
                yield _Spot(Region(part, box, name), own, is_matrix)


def _by_chunk(tensor: LazyTensor) -> dict[Box, LazyTensor]:
    """Each chunk alone, so that reading it does not search the thousands in a stack of experts."""
    parts = lazy.pieces_of(tensor)
    return {p.box: LazyTensor(tensor.shape, tensor.dtype, (p,)) for p in parts if p.box.volume}


def _ends(chunk: Box) -> list[Box]:
    if chunk.volume <= 2 * _END_ELEMENTS:
        return [chunk]
    first = next(split(chunk, _END_ELEMENTS))
    return [first, first.shifted([whole - size for whole, size in zip(chunk.sizes, first.sizes)])]


def _nbytes(spot: _Spot) -> int:
    return spot.master.nbytes + spot.copy.nbytes


def _differing(spots: Iterable[_Spot], are_named: bool, meter: Meter) -> list[Doubt]:
    """A damaged copy is no evidence against a named master. An unnamed one needs it as proof."""
    found: list[_Spot] = []
    unread: list[Doubt] = []
    for batch in packing.batches(spots, lambda s: max(_nbytes(s), _REQUEST_BYTES), _BATCH_BYTES):
        try:
            found += _compare(batch)
        except _UNREADABLE:
            for spot in batch:
                try:
                    found += _compare([spot])
                except _UNREADABLE as error:
                    if not are_named or _is_readable(spot.copy):
                        unread.append(Doubt(spot.master.label, error.summary))
        meter.tick(sum(map(_nbytes, batch)))
    if are_named:  # once one copy has passed its checksum, the rest need not
        is_sound = cache(_is_sound)
        found = list(dropwhile(lambda s: not all(map(is_sound, _records_of(s.copy))), found))
    return list(dict.fromkeys([*(Doubt(spot.master.label) for spot in found), *unread]))


def _is_readable(region: Region) -> bool:
    with suppress(*_UNREADABLE), stream.reading([region], tally=Tally()) as arrays:
        return all(array.size for array in arrays)
    return False


def _records_of(region: Region) -> list[Record]:
    blocks = (piece.block for piece in lazy.cover(*region))
    return [block.locate(region.label).record for block in blocks if isinstance(block, FileBlock)]


def _is_sound(record: Record) -> bool:
    with suppress(DamageError):
        return record.crc is None or crc_of(record.parts("a weight")) == record.crc
    return False


def _compare(spots: list[_Spot]) -> list[_Spot]:
    widest = max(spot.master.tensor.dtype.itemsize for spot in spots)
    # The tallies are never settled, which would read the rest of a record for its checksum.
    with (
        stream.reading([spot.master for spot in spots], itemsize=widest, tally=Tally()) as masters,
        stream.reading([spot.copy for spot in spots], itemsize=widest, tally=Tally()) as copies,
    ):
        return [
            spot
            for spot in spots
            for values in stream.of(spot.master, masters)
            if not _is_rounded(values.ravel(), next(copies).ravel(), spot.is_matrix)
        ]


def _is_rounded(master: np.ndarray, copy: np.ndarray, may_be_quantized: bool) -> bool:
    """Either neighbour of a master will do, since some optimizers truncate or round at random."""
    with np.errstate(all="ignore"):
        nearest = master.astype(copy.dtype)
        at = np.flatnonzero(dtypes.as_bits(nearest) != dtypes.as_bits(copy))
        if not at.size:
            return True
        exact, stored, near = (values[at].astype(np.float64) for values in (master, copy, nearest))
        beyond = np.copysign(np.inf, exact - near).astype(copy.dtype)
        other = np.where(exact == near, near, np.nextafter(nearest[at], beyond).astype(np.float64))
        largest = float(ml_dtypes.finfo(copy.dtype).max)
        other = np.where(np.isinf(near), near.clip(-largest, largest), other)
        error = np.abs(exact - stored)
        off = ~((stored == other) | (error < _NEGLIGIBLE) | (np.isnan(exact) & np.isnan(stored)))
        return not off.any() or (may_be_quantized and _is_quantized(copy, at[off], error[off]))


def _is_quantized(copy: np.ndarray, at: np.ndarray, error: np.ndarray) -> bool:
    """Whether these errors are those of a weight that was trained in FP8 or FP4 and saved widened.

    Its values are a scale times one of at most 8 mantissas, where rounded ones have all sorts.
    """
    width = min(_BLOCK, copy.size)
    starts, which = np.unique(np.minimum(at - at % width, copy.size - width), return_inverse=True)
    blocks = np.abs(sliding_window_view(copy, width)[starts].astype(np.float32))
    changes = np.count_nonzero(np.diff(np.sort(np.frexp(blocks)[0])), axis=1)
    # A run may straddle two scales, and FP4's widest step is a third of its block's largest value.
    return bool((changes <= width // 2).all() and (error <= blocks.max(axis=1)[which] / 4).all())


def decided(index: Index) -> Index:
    """Of several readings of the files, the one whose masters agree with the weights."""
    if not (index.masters and index.masters.rivals):
        return index
    readings = [index, *index.masters.rivals]
    passing = [one for one in readings if one.masters and not differing_at_ends(one.masters)]
    if len(passing) == 1:
        return passing[0]
    refusal = UnsupportedError(
        "the files do not name the optimizer's state. Several orders of the parameters fit it, and "
        f"its master weights agree with the model's in {len(passing) or 'none'} of them. The "
        "model's own weights are read.",
        "If model= or the target has its parameters in another order than the saved model, convert "
        f"the checkpoint without model= first. {MODEL_ALONE}",
        index.where,
    )
    doubted = replace(index, notes=(*index.notes, refusal.summary), masters=None)
    return _rejected(doubted, index.masters, refusal)


def settled(index: Index, differing: list[Doubt], despite: Collection[str]) -> Index:
    """The index with the weights to read, given those that differ from their masters."""
    masters, index = index.masters, replace(index, masters=None)
    if not (masters and differing):
        return index
    if _are_remainders(masters):
        refusal = UnsupportedError(
            "the optimizer keeps only the low bits of its master weights, so reshard cannot check "
            "which parameter its state belongs to. The model's own weights are read.",
            f"{masters.advice} {MODEL_ALONE}",
            index.where,
        )
        return _rejected(replace(index, notes=(*index.notes, refusal.summary)), masters, refusal)
    found = _finding(masters, differing, index.where)
    index = replace(index, problems=(*index.problems, found))
    return index if found.name in despite else _rejected(index, masters, found.error)


def _are_remainders(masters: Masters) -> bool:
    """Whether the masters hold only their low 16 bits, each as an integer written as a float."""
    with suppress(*_UNREADABLE):
        narrow = (pair for pair in masters.pairs if pair[2].dtype.itemsize == 2)
        chunks = islice(_chunks(narrow), _REMAINDER_CHUNKS)
        with stream.reading(one._replace(box=_ends(one.box)[0]) for one, *_ in chunks) as arrays:
            sizes = [abs(float(value)) for array in arrays for value in array.flat]
        return all(map(float.is_integer, sizes)) and 1 << 14 < max(sizes, default=0) <= 1 << 15
    return False


def _finding(masters: Masters, doubts: list[Doubt], where: str) -> Finding:
    if differing := [doubt.name for doubt in doubts if not doubt.fault]:
        names = listing(differing, _NAMES_SHOWN)
        fault = f"disagree with {count(len(differing), 'tensor')} stored beside them ({names})"
        remedy = masters.advice
    else:
        fault = f"cannot be compared with the weights ({doubts[0].fault.rstrip('.')})"
        remedy = "Restore that file."
    return findings.inferred(
        findings.WRONG_MASTERS,
        f"the optimizer's master weights {fault}, so the model's own weights are read and the "
        "optimizer is refused.",
        f"{remedy} {MODEL_ALONE}",
        where,
        (),
        warns=True,
    )


def _rejected(index: Index, masters: Masters, error: ReshardError) -> Index:
    """The index with the model's own weights, and with no optimizer that can be read."""
    failing = Deferred.failing(error)
    *above, key = masters.path

    def visit(node: tree.Node, path: list[Any]) -> tree.Node:
        if path:
            return node | {path[0]: visit(node[path[0]], path[1:])}
        own = masters.own_weights()
        weights = tree.rebuilt(node[key], [(name, own.get(name, failing)) for name in node[key]])
        return node | {key: weights, "optimizer": {"state": failing, "param_groups": failing}}

    notes = tuple(note for note in index.notes if note not in masters.notes)
    return replace(index, tree=visit(index.tree, above), notes=notes)
