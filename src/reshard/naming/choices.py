"""`Choices`: the arguments by which a user says whose tensor is which."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from reshard.core.errors import MismatchError, UnsupportedError, listing
from reshard.core.tree import Path, dotted
from reshard.naming import averages, optimizers
from reshard.naming.lookup import Found
from reshard.naming.matching import Match, Search
from reshard.naming.names import is_within
from reshard.naming.renaming import Rename

At = str | Mapping[str, str] | None
#: For an entry, its search, the places to look in and the match of the names as they are stored:
#: the match to take.
Translator = Callable[[Path, Search, Sequence[Found], Match | None], Match | None]
#: For `optimizer_names`: the model's parameters still come in the order that they did.
POSITION = "position"


@dataclass(frozen=True)
class Choices:
    #: Where each entry is stored, as a dotted path.
    at: Mapping[str, str] = field(default_factory=dict)
    optimizer_names: Any = None
    rename: Rename | None = None
    adapter_name: str | None = None
    translator: Translator | None = None
    #: The dotted paths of the target's entries that may be absent.
    optional: tuple[str, ...] = ()

    def is_optional(self, path: Path) -> bool:
        return any(is_within(dotted(path), one) for one in self.optional)

    def __post_init__(self) -> None:
        given = self.optimizer_names
        for names in given.values() if _is_by_entry(given) else [given]:
            if isinstance(names, str) and names != POSITION:
                raise UnsupportedError(
                    f"optimizer_names cannot be {names!r}.",
                    'Pass the name of each saved parameter in a list, or "position".',
                )

    def names_for(self, *keys: str) -> object:
        """`optimizer_names` for the optimizer that goes by any of these keys."""
        given = self.optimizer_names
        return next((given[k] for k in keys if k in given), None) if _is_by_entry(given) else given

    def names_of_average(self, path: Path) -> object:
        """For a list by position, under its path or its holder's. Bare names are an optimizer's."""
        given, keys = self.optimizer_names, map(dotted, (path, path[:-1]))
        return self.names_for(*keys) if _is_by_entry(given) or is_position(given) else None

    def require_used(self, entries: Iterable[str], root: object, where: str) -> None:
        """A key of `optimizer_names` is one of the target's `entries`, or a stored optimizer's."""
        if _is_by_entry(self.optimizer_names):
            known = dict.fromkeys([*entries, *map(dotted, optimizers.find(root))])
            alone = ["optimizer"] * (len(known) <= 2)
            lists = (one.path for one in averages.find(root))
            known |= dict.fromkeys(dotted(at) for path in lists for at in (path, path[:-1]) if at)
            if strays := [key for key in self.optimizer_names if key not in (*known, *alone)]:
                cause = f"optimizer_names= has {listing(strays)}, and there is no such optimizer."
                raise MismatchError(cause, f"Its keys can be {listing(known)}.", where)


def is_position(given: object) -> bool:
    return isinstance(given, str) and given == POSITION


def _is_by_entry(given: object) -> bool:
    """A dict has a list for each optimizer, or else a name for each id."""
    return isinstance(given, Mapping) and all(isinstance(key, str) for key in given)


def places(at: At) -> dict[str, str]:
    """The `at=` of a verb that has no target, and so knows only a model and an optimizer."""
    chosen = {} if at is None else dict(at) if isinstance(at, Mapping) else {"model": at}
    if not all(key in ("model", "optimizer") and isinstance(v, str) for key, v in chosen.items()):
        raise UnsupportedError(
            f"at={at!r} does not name a model or an optimizer.",
            'Pass a dotted path such as "state.ema", or {"model": ..., "optimizer": ...}.',
        )
    return chosen
