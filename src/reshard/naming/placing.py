"""The result of placing a target's entries in a stored tree, and what is known on the way."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from reshard.core.errors import MismatchError, ReshardError, listing
from reshard.core.index import Index
from reshard.core.tree import Path, dotted
from reshard.naming import renaming
from reshard.naming.choices import Choices
from reshard.naming.lookup import Found
from reshard.naming.matching import Leaf, Match
from reshard.naming.names import join
from reshard.naming.optimizer_ids import Named
from reshard.naming.optimizers import StoredOptimizer
from reshard.naming.positions import Home
from reshard.naming.targets import MODEL, OPTIMIZER, Target, WantedOptimizer

#: Gives a stored optimizer, at a label, the names that were known before the target was.
Prepare = Callable[[StoredOptimizer, str, WantedOptimizer, list[Home]], StoredOptimizer]


class Absent(MismatchError):
    """The checkpoint has nothing for an entry."""


@dataclass(frozen=True)
class Placement:
    """Each entry of the target is in one of the first four."""

    models: dict[Path, Match] = field(default_factory=dict)
    #: With the stored label, for each optimizer of a list; or once, if they share a stored one.
    optimizers: dict[Path, list[tuple[str, Named]]] = field(default_factory=dict)
    others: dict[Path, Found] = field(default_factory=dict)
    faults: dict[Path, ReshardError] = field(default_factory=dict)
    #: The stored paths that each entry has taken.
    served: dict[Path, set[str]] = field(default_factory=dict)
    #: Those that were in force.
    choices: Choices = field(default_factory=Choices)

    def stored_names(self) -> list[str]:
        """All that a rule of `rename=` could have matched."""
        matches = self.models.values()
        stored = [(one.prefix, name) for one in matches for name in (one.translated or one).stored]
        found = [name for _, name in stored] + [join(*pair) for pair in stored]
        named = [one for chosen in self.optimizers.values() for _, one in chosen]
        return found + [name for one in named for name in one.spelt]


def paths_for(at: Mapping[str, str], target: Target) -> dict[Path, str]:
    """`at=` by entry. A key is an entry, what holds some, or the kind of one that is alone."""
    paths = list(dict.fromkeys([*target.paths, *target.models, *target.optimizers]))
    known = (
        {dotted(path[:n]): path[:n] for path in paths for n in range(len(path) + 1)} if at else {}
    )
    # A dict with one tensor in it, such as a random state, is seldom what "model" means.
    models = [path for path, one in target.models.items() if len(one.ties) > 1] or target.models
    for kind, found in ((MODEL, models), (OPTIMIZER, target.optimizers)):
        only = [path for path in found if len(found) == 1 or path[-1:] == (kind,)]
        if len(only) == 1:
            known.setdefault(kind, only[0])
    if strays := [key for key in at if str(key) not in known]:
        raise MismatchError(
            f"at= names {listing(strays)}, but the state has {listing(map(dotted, paths))}.",
            "Its keys are those of the state, and its values are paths in the checkpoint.",
        )
    given = {known[str(key)]: label for key, label in at.items()}
    return {
        path: join(given[path[:n]], dotted(path[n:]))
        for path in (paths if given else ())
        for n in range(len(path) + 1)
        if path[:n] in given
    }


def leaves_of(match: Match) -> Collection[Leaf]:
    """The stored weights that a match takes."""
    return (match.translated.stored if match.translated else match.pairs).values()


class Placing:
    """One placement, while it is being worked out."""

    def __init__(self, index: Index, target: Target, choices: Choices, prepare: Prepare) -> None:
        self.index, self.root, self.where = index, index.tree, index.where
        self.target, self.choices, self.prepare = target, choices, prepare
        self.at = paths_for(choices.at, target)
        self.rename = None if choices.rename is None else renaming.renamer(choices.rename)
        self.found: dict[Path, Found | None] = {}
        self.result = Placement(choices=choices)

    def taken(self, path: Path) -> set[str]:
        others = (served for other, served in self.result.served.items() if other != path)
        return set() if path in self.at else set().union(*others)

    def called(self, path: Path) -> str:
        return f'{self.where}: "{dotted(path)}"' if path else f"{self.where}: the target"

    def absent(self, path: Path, hint: str) -> Absent:
        what = f'"{dotted(path)}"' if path else "the target"
        return Absent(
            " ".join([f"nothing in the checkpoint matches {what}.", hint, *self.index.notes]),
            "Check that this is the right checkpoint. Say where the entry is with at=, give its "
            "stored names with rename=, or leave it out of the state.",
            self.where,
        )
