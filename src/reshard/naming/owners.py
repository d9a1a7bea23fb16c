"""Which of several like models a stored optimizer was saved with."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from reshard.core.words import WORD
from reshard.naming import evidence, stored_models
from reshard.naming.names import is_within, join

# Words of a key that say what kind of thing it holds, and not whose that is.
_KINDS = {"model", "models", "module", "net", "nets", "network", "params", "weights"}
_KINDS |= {"state", "states", "dict", "sd", "current"}
_OPTIMIZERS = {"optimizer", "optimizers", "optimiser", "optim", "opt"}


@dataclass(frozen=True)
class Twins:
    """Some stored models, and all that are like them. Only their names tell such models apart."""

    mine: Collection[str]
    labels: Collection[str]

    @staticmethod
    def of(root: object, models: Mapping[str, Iterable[object]]) -> Twins:
        """`models` has the tensors of each, by its label."""
        found = [one for own in models.values() for one in stored_models.copies_of(root, own)]
        return Twins(list(models), list(dict.fromkeys(found)))

    def owner(self, label: str, optimizer: object) -> str | None:
        """As `save` recorded it, or as the keys say: `critic_optimizer` is the critic's."""
        if recorded := evidence.of(optimizer).model:
            # The checkpoint may since have become an entry of a larger one.
            below = (join(*label.split(".")[:n], recorded) for n in range(label.count(".") + 1))
            return next((one for one in below if one in self.labels), recorded)
        if len(self.labels) < 2:
            return None
        own = _words(label)
        is_plain = all(word in _OPTIMIZERS or word.startswith("#") for word in own)
        every = {one: _words(one) for one in self.labels}
        named = {one: words for one, words in every.items() if words <= own and (words or is_plain)}
        most = [one for one, words in named.items() if all(words >= w for w in named.values())]
        return most[0] if len(most) == 1 else None

    def is_mine(self, owner: str | None) -> bool:
        return owner is not None and any(
            is_within(owner, one) or is_within(one, owner) for one in self.mine
        )

    def is_anothers(self, owner: str | None) -> bool:
        return owner is not None and not self.is_mine(owner)


def is_just_the_model(label: str | None) -> bool:
    """Whether a key, as `state_dict` does, says that it holds a model and not which."""
    return label is not None and not _words(label)


def _words(label: str) -> set[str]:
    """A place in a list counts from 0, and so is not the number in a key such as `model1`."""
    words = re.findall(rf"{WORD}|#?\d+", re.sub(r"\.(?=\d)", ".#", label))
    return {word.lower() for word in words} - _KINDS
