"""`Opened`: a source as every verb has it, with what the user has said about it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from reshard.core.index import Hints, Index, Outline
from reshard.core.revive import Allowed
from reshard.naming.choices import Choices
from reshard.naming.resolution import Resolution
from reshard.storage.locating import locate
from reshard.storage.places import Place

Despite = str | Iterable[str] | None


@dataclass(frozen=True)
class Opened:
    #: As the reader gave it. Only `inspect` and `verify` look at its tree; others use `admitted`.
    index: Index
    place: Place | None = None
    choices: Choices = field(default_factory=Choices)
    outline: Outline | None = None  # of `model=`
    allow: Allowed = field(default_factory=dict)
    despite: frozenset[str] = frozenset()

    @property
    def remote(self) -> bool:
        return bool(self.place and self.place.remote)

    @cached_property
    def admitted(self) -> Index:
        """The index that a verb may read tensors from."""
        return self.index

    @cached_property
    def names(self) -> Resolution:
        return Resolution(self.admitted, self.outline, self.choices)

    def hinted(self, hints: Hints) -> Opened:
        return replace(self, index=self.index.refine(hints)) if self.index.refine else self

    def passing(self, despite: Despite) -> Opened:
        named = [despite] if isinstance(despite, str) else despite or ()
        return replace(self, despite=self.despite.union(named))


def read(path: Any, storage_options: Mapping[str, Any] | None) -> Opened:
    from reshard.formats import registry

    place = locate(path, storage_options)
    return Opened(registry.read(place, storage_options), place)
