"""`verify`: is every tensor all there, and does every checksum hold?"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from reshard.core import lazy, pieces, sizes, tree
from reshard.core.boxes import Box
from reshard.core.errors import DamageError, ReshardError, StorageError, count
from reshard.core.findings import Finding
from reshard.core.lazy import LazyTensor
from reshard.core.progress import Meter, Progress, phase
from reshard.formats import torch_save
from reshard.formats.dcp.contents import DATA_SUFFIX, METADATA
from reshard.naming import stored_models
from reshard.offline import checkpoint, checksums, masters, subclasses
from reshard.offline.opening import Despite, Opened
from reshard.offline.remarks import Remarks
from reshard.offline.statistics import is_inexact
from reshard.offline.steps import Which
from reshard.storage.engine import FileBlock
from reshard.storage.globs import expand
from reshard.storage.places import Place
from reshard.storage.records import Record
from reshard.storage.stream import slabs
from reshard.storage.tally import WHOLE_FILE
from reshard.storage.threads import R, T, run_all, thread_count

# What one thread reads at a time: one request to an object store, or what a CPU's cache holds.
_SPAN_BYTES, _LOCAL_SPAN_BYTES = 8 << 20, 1 << 20


@dataclass(frozen=True)
class Verification:
    """What `verify` returns. It is true if nothing is wrong.

    Attributes:
        problems: A sentence for each piece of damage.
        notes: Sentences on what is worth knowing but is not damage.
        checked_bytes: How many bytes were compared with a checksum.
        unchecked_bytes: How many bytes of tensor data have no checksum.
    """

    problems: list[str]
    notes: list[str]
    checked_bytes: int = 0
    unchecked_bytes: int = 0

    @property
    def ok(self) -> bool:
        """True if there are no problems."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(
    path: Any,
    *,
    step: Which = None,
    finite: bool = False,
    model: Any = None,
    units: Sequence[str] | None = None,
    split_dims: Mapping[str, int | None] | None = None,
    despite: Despite = None,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Verification:
    """Checks a checkpoint for damage, and returns a `Verification`.

    Damage is reported, not raised. It checks that no shard is missing, that the files have their
    lengths and checksums, and that fp32 master weights agree with the model's.

    Args:
        path: A file, a folder, a glob of per-rank files, a URL, or the result of `open`.
        step: Which step to read, if the source is a run's folder: a number, or `"best"`. By default
            the newest.
        finite: `True` also reports NaN and infinity in each floating-point tensor.
        model: The module, or `(module, optimizer)`, built as it was when saving. It gives names to
            FSDP1's flat parameters, stacked layers and optimizer ids. It may be on the meta device.
        units: The modules that FSDP1 wrapped, by name, glob or class name. It is needed only for
            flat parameters whose files do not record that.
        split_dims: For per-rank files of plain tensor-parallel slices: the dimension along which
            each was split, by name or glob, as in `{"*.wq.weight": 0}`. `None` marks a tensor that
            every rank holds in full.
        despite: Suspected problems that you know to be false alarms, as in `["mixed-saves"]`. The
            error gives the name to pass. Proven damage cannot be overridden.
        progress: A function that is called with the bytes done and the bytes in all, for this rank.
            It may be called from any thread.
        storage_options: Passed to fsspec for a URL, such as credentials or an endpoint.
    """
    hints = {"model": model, "units": units, "split_dims": split_dims, "despite": despite}
    try:
        opened = checkpoint.opened(path, step=step, storage_options=storage_options, **hints)
    except DamageError as error:
        return Verification([str(Finding(error))], [])
    with phase(f"verify {opened.index.where}", progress) as meter:
        stored = opened.index.masters
        differing = masters.differing_anywhere(stored, meter) if stored else []
        audit = _Audit(opened.compared(differing, warn=False))
        audit.find_tensors()
        audit.locate([(copy, name) for name, _, copy in stored.pairs] if stored else [])
        audit.find_other_checksums()
        audit.read(meter, finite)
    return audit.result()


class _Audit:
    def __init__(self, opened: Opened) -> None:
        self._opened = opened
        self._remarks = Remarks(opened)
        #: The tensors that are all there, and the records to read, each with its label.
        self._tensors: dict[Hashable, tuple[LazyTensor, str]] = {}
        self._records: dict[Hashable, tuple[Record, str]] = {}
        self._files: dict[str, Place] = {}
        self._unchecked = 0

    def _note(self, error: ReshardError) -> None:
        self._remarks.meet(error, "The tensors in this part were not checked. ")

    def find_tensors(self) -> None:
        found: dict[Hashable, tuple[LazyTensor, str]] = {}
        for path, leaf in stored_models.contents(self._opened.guarded.tree, read=True):
            if isinstance(leaf, ReshardError):
                self._note(leaf)
            elif isinstance(leaf, LazyTensor) and leaf.nbytes:
                try:
                    for part in subclasses.plain_parts(leaf, tree.dotted(path)):
                        found.setdefault(lazy.identity(part[0]), part)
                except DamageError as error:
                    self._note(error)
        for key, records in zip(found, self._each(self._records_of, list(found.values()))):
            if records is not None:
                self._tensors[key] = found[key]
                self._add(records)
        bare = [record for record, _ in self._records.values() if not record.has_checksum]
        summed = {record.source for record in bare if record.source.crc is not None}
        self._add((Record.whole(source), WHOLE_FILE) for source in summed)
        self._unchecked = sum(record.length for record in bare if record.source not in summed)

    def locate(self, labelled: list[tuple[LazyTensor, str]]) -> None:
        """For stored tensors that are not in the tree, as the copies of masters are not."""
        self._each(self._records_of, labelled)

    def _records_of(self, labelled: tuple[LazyTensor, str]) -> list[tuple[Record, str]]:
        tensor, label = labelled
        found = lazy.cover(tensor, Box.whole(tensor.shape), label)
        pieces.check((piece, label) for piece in found)
        stored = [block for block in lazy.stored_blocks(found) if isinstance(block, FileBlock)]
        self._files.update({b.source.path: b.source for b in stored if isinstance(b.source, Place)})
        return [(block.locate(label).record, label) for block in stored]

    def _add(self, records: Iterable[tuple[Record, str]]) -> None:
        for record, label in records:
            source = record.source.path if isinstance(record.source, Place) else record.source
            self._records.setdefault((source, record.start, record.length), (record, label))

    def find_other_checksums(self) -> None:
        given, files = self._opened.place, dict(self._files)
        if given is None:
            return
        folders = {file.parent.path: file.parent for file in files.values()}
        if given.kind() == "folder":
            folders[given.path] = given
            for folder in folders.values():
                listed = [name for name, size in folder.entries().items() if size]
                found = (folder / n for n in listed if n.endswith(torch_save.ALL_SUFFIXES))
                files |= {file.path: file for file in found}
        else:
            files |= {file.path: file for file in expand(given) if file.kind() == "file"}
            folders = {self._opened.index.where: given.parent} if _is_dcp(given) else {}
        checks = [checksums.of_file(file) for file in files.values() if not _is_dcp(file)]
        for folder in folders.values():
            try:
                checks += checksums.of_dcp(folder)
            except ReshardError as error:
                self._note(error)
        for records in self._each(lambda check: check(), checks):
            self._add(records or ())

    def _each(
        self, function: Callable[[T], R], jobs: list[T], local_threads: int = 1
    ) -> list[R | None]:
        """The result for each job, or None where it found damage."""

        def attempt(job: T) -> R | ReshardError:
            try:
                return function(job)
            except ReshardError as error:
                if isinstance(error, StorageError):
                    raise
                return error

        threads = thread_count(remote=True) if self._opened.remote else local_threads
        results = run_all(attempt, jobs, threads)
        for result in results:
            if isinstance(result, ReshardError):
                self._note(result)
        return [None if isinstance(result, ReshardError) else result for result in results]

    def read(self, meter: Meter, finite: bool) -> None:
        summed = [pair for pair in self._records.values() if pair[0].has_checksum]
        jobs = [partial(_read_span, *span, meter) for pair in summed for span in _spans(*pair)]
        scanned = [pair for pair in self._tensors.values() if _needs_values(pair[0], finite)]
        meter.expect(sum(record.length for record, _ in summed) + sum(t.nbytes for t, _ in scanned))
        self._each(lambda job: job(), jobs, thread_count())
        for tensor, label in scanned:
            try:
                if bad := _count_not_finite(tensor, label, meter, finite):
                    cause = f"{label} holds {count(bad, 'NaN or infinite value')}."
                    raise DamageError(cause, where=self._opened.index.where)
            except StorageError:
                raise
            except ReshardError as error:  # replicas that differ are damage too
                self._remarks.blame(error)

    def result(self) -> Verification:
        checked = sum(record.length for record, _ in self._records.values() if record.has_checksum)
        if self._unchecked:
            self._remarks.notes[
                f"The files keep no checksums for {sizes.shown(self._unchecked)} of tensor data. "
                "All of it is there, but a changed byte in it would not show."
            ] = None
        problems, notes = list(self._remarks.problems.values()), list(self._remarks.notes)
        return Verification(problems, notes, checked, self._unchecked)


def _is_dcp(file: Place) -> bool:
    return file.name.endswith((DATA_SUFFIX, METADATA))


def _spans(record: Record, label: str) -> Iterator[tuple[Record, str, int, int]]:
    # A record of its own, so that what has been read of this one before does not count.
    fresh = Record(
        record.source, record.start, record.length, record.crc, record.running, record.block
    )
    step = _SPAN_BYTES if record.source.remote else _LOCAL_SPAN_BYTES
    step += -step % record.block
    for start in range(0, record.length, step):
        yield fresh, label, start, min(start + step, record.length)


def _read_span(record: Record, label: str, start: int, stop: int, meter: Meter) -> None:
    record.fetch(start, stop, label)
    meter.tick(stop - start)


def _needs_values(tensor: LazyTensor, finite: bool) -> bool:
    """Replicas without checksums are compared by reading them."""
    replicated = any(hasattr(piece.block, "blocks") for piece in lazy.pieces_of(tensor))
    return replicated or (finite and is_inexact(tensor.dtype))


def _count_not_finite(tensor: LazyTensor, label: str, meter: Meter, finite: bool) -> int:
    bad = 0
    for slab in slabs(tensor, label=label):
        if finite and is_inexact(tensor.dtype):
            with np.errstate(all="ignore"):
                bad += slab.size - int(np.count_nonzero(np.isfinite(slab)))
        meter.tick(slab.nbytes)
    return bad
