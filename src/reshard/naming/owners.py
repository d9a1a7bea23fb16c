"""Which of several like models a stored optimizer was saved with."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from reshard.naming import evidence, stored_models
from reshard.naming.names import is_within

# Words of a key that say what kind of thing it holds, and not whose that is.
_KINDS = {"model", "models", "module", "net", "nets", "network", "params", "weights"}
_KINDS |= {"state", "states", "dict", "sd"}


@dataclass(frozen=True)
class Twins:
    """Some stored models, and all that are like them. Only their names tell such models apart."""

    mine: Collection[str]
    labels: Collection[str]

    @staticmethod
    def of(root: Any, models: Mapping[str, Iterable[Any]]) -> Twins:
        """`models` has the tensors of each, by its label."""
        found = [one for own in models.values() for one in stored_models.copies_of(root, own)]
        return Twins(list(models), list(dict.fromkeys(found)))

    def owner(self, label: str, optimizer: Any) -> str | None:
        """As `save` recorded it, or as the keys say: `critic_optimizer` is the critic's."""
        if len(self.labels) < 2:
            return None
        if (recorded := evidence.of(optimizer).model) in self.labels and recorded:
            return recorded
        named = {
            one: words for one in self.labels if set() < (words := _words(one)) <= _words(label)
        }
        most = [
            one for one, words in named.items() if all(words >= other for other in named.values())
        ]
        return most[0] if len(most) == 1 else None

    def is_mine(self, owner: str | None) -> bool:
        return owner is not None and any(
            is_within(owner, one) or is_within(one, owner) for one in self.mine
        )

    def is_anothers(self, owner: str | None) -> bool:
        return owner is not None and not self.is_mine(owner)


def _words(label: str) -> set[str]:
    words = re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+", label)
    return {word.lower() for word in words} - _KINDS
