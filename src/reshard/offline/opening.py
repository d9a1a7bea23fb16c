"""`Opened`: a source as every verb has it, and the gate between its problems and its readers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from reshard.core import findings, notices, tree
from reshard.core.errors import UnsupportedError, extended, listing
from reshard.core.findings import Finding
from reshard.core.index import Hints, Index, Outline
from reshard.core.revive import Allowed
from reshard.core.values import Deferred
from reshard.naming.choices import Choices
from reshard.naming.copies import Chooser, Reader, buffers_of
from reshard.naming.resolution import Resolution
from reshard.offline import masters, placeholders
from reshard.storage.locating import locate
from reshard.storage.places import Place

Despite = str | Iterable[str] | None

_PROBLEMS_SHOWN = 3


@dataclass(frozen=True)
class Opened:
    #: As the reader gave it. Tensors are read from `admitted`.
    index: Index
    place: Place | None = None
    choices: Choices = field(default_factory=Choices)
    outline: Outline | None = None  # of `model=`
    allow: Allowed = field(default_factory=dict)
    despite: frozenset[str] = frozenset()
    source_spelling: str | None = None
    config_from: Place | None = None  # the folder
    is_dequantized: bool = False
    adapter: Place | None = None  # the folder of the one that has been merged
    gated: bool = True  # False for `inspect`, which reads no tensor and shows how each is stored
    settled: bool = False  # whether `compared` made it, and so has given its warnings
    reader: Reader = field(default_factory=Reader)  # of copies that differ between ranks

    @property
    def remote(self) -> bool:
        return bool(self.place and self.place.remote)

    def with_at(self, at: Mapping[str, str]) -> Opened:
        return replace(self, choices=replace(self.choices, at=at))

    def with_tree(self, root: tree.Node, note: str = "") -> Opened:
        """The source with a tree that is made of the admitted one's leaves."""
        notes = (*self.admitted.notes, *filter(None, [note]))
        index = replace(self.admitted, tree=root, notes=notes, refine=None, masters=None)
        return replace(self, index=index, settled=True)

    def compared(self, differing: list[masters.Doubt], warn: bool = True) -> Opened:
        """The source, once it is known which weights differ from their masters."""
        index = masters.settled(self.index, differing, self.despite)
        for found in index.problems if warn else ():
            if found.warns and found.name not in self.despite:
                notices.warn(str(found))
        return replace(self, index=index, settled=True)

    @cached_property
    def sampled(self) -> Opened:
        """The source, once both ends of each chunk of its masters have been compared."""
        if self.settled or not self.gated:
            return replace(self)
        stored = self.index.masters
        return self.compared(masters.differing_at_ends(stored) if stored else [])

    @cached_property
    def _found(self) -> tuple[Finding, ...]:
        index = self.sampled.index
        return (*index.problems, *placeholders.never_gathered(index.tree, index.where))

    @cached_property
    def admitted(self) -> Index:
        """The index that a verb may read from: guarded, and with one of the ranks' copies."""
        return replace(self.guarded, tree=self.copies.settled(self.guarded.tree))

    @cached_property
    def copies(self) -> Chooser:
        reader = replace(self.reader, model=buffers_of(self.outline))
        return Chooser(self.index.where, reader, self.index.world_size)

    def warn_of_copies(self, node: object) -> None:
        """For a verb that takes `node`, which is made of the admitted tree's leaves."""
        for text in self.copies.warnings(tensor for _, tensor in tree.tensors(node)):
            notices.warn(text)

    @cached_property
    def guarded(self) -> Index:
        """The index in which the problems have become parts that raise."""
        standing = [one for one in self._found if self.gated and one.name not in self.despite]
        passed = [
            f"Ignored on request (despite=): {f.error.summary}"
            for f in self._found
            if f.name in self.despite
        ]
        index = self.sampled.index
        root, notes = findings.guarded(index.tree, standing), (*index.notes, *passed)
        return replace(index, tree=root, problems=tuple(standing), notes=notes)

    def entry(self, key: object) -> Any:
        """One entry of the admitted tree. Masters are compared only for those that they concern."""
        stored = self.index.masters
        apart = stored and key not in (stored.path[0], "optimizer")
        source = self._uncompared if apart else self
        source.warn_of_copies(found := source._entries[key])
        return found

    @cached_property
    def _uncompared(self) -> Opened:
        return self.compared([], warn=False)

    @cached_property
    def _entries(self) -> Mapping[Any, Any]:
        return tree.as_dict(self.admitted.tree)

    @cached_property
    def problems(self) -> tuple[Finding, ...]:
        """All that shows short of `verify`. This may list files, which a load need not."""
        from reshard.formats import dcp

        lengths = dcp.wrong_lengths(self.place) if self.index.is_own_dcp and self.place else ()
        return tuple(one for one in (*self._found, *lengths) if one.name not in self.despite)

    def require(self, node: object) -> None:
        """Raise unless all of `node`, which is made of the admitted tree's leaves, can be read."""
        if self.problems and (error := findings.damage_in(node)):
            # A hole shows in one tensor. Its cause, such as a missing file, is a finding.
            causes = [one for one in self.problems if not one.is_told_by(error)]
            raise extended(error, *causes[:_PROBLEMS_SHOWN])

    def for_others(self) -> object:
        """The guarded tree for ranks that cannot check its files: a damaged leaf says so."""

        def checked(leaf: object) -> Any:
            error = findings.damage_in(leaf)
            return Deferred.failing(error) if error else leaf

        root = self.guarded.tree
        return tree.map_leaves(root, checked) if self.problems else root

    @cached_property
    def names(self) -> Resolution:
        return Resolution(self.admitted, self.outline, self.choices)

    def hinted(self, hints: Hints) -> Opened:
        refine = self.index.refine
        return replace(self, index=masters.decided(refine(hints))) if refine else self

    def passing(self, despite: Despite) -> Opened:
        is_list = isinstance(despite, Iterable | None) and not isinstance(despite, str)
        named: list[Any] = list(despite or ()) if is_list else [despite]
        if unknown := [name for name in named if name not in findings.INFERENCES]:
            raise UnsupportedError(
                f"despite (--despite) does not accept {listing(map(repr, unknown))}.",
                "It accepts only problems that are suspected and not proven: "
                f"{listing(findings.INFERENCES)}.",
            )
        return replace(self, despite=self.despite.union(named))


def read(path: object, storage_options: Mapping[str, Any] | None) -> Opened:
    from reshard.formats import registry

    place = locate(path, storage_options).pinned()
    return Opened(masters.decided(registry.read(place, storage_options)), place)
