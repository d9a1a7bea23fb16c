"""Tensor names: seeing through wrappers, renaming, and pairing stored names with live ones."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping

from reshard.core.errors import MismatchError, listing

WRAPPERS = frozenset(
    {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_fpw_module"}
)
EXTRA_STATE = "_extra_state"

Rename = Mapping[str, str | None] | Mapping[re.Pattern, str | None] | Callable[[str], str | None]
Renamer = Callable[[str], str | None]


def join(*parts: str) -> str:
    return ".".join([part for part in parts if part])


def plain(name: str) -> str:
    """`name` without wrapper segments. The last segment is a tensor's, never a wrapper's."""
    if "mod" not in name:
        return name
    *owners, last = name.split(".")
    return ".".join([*(part for part in owners if part not in WRAPPERS), last])


def plain_names(names: Iterable[str], where: str) -> dict[str, str]:
    """Each stored name's plain name, when there is no model to say which segments are real."""
    found: dict[str, str] = {}
    for name in names:
        if found.setdefault(plain(name), name) != name:
            raise MismatchError(
                f"{listing([found[plain(name)], name])} are the same name without their wrapper "
                "segments.",
                "Read the tree as stored (--as-is), or choose one of them with at=.",
                where,
            )
    return {name: bare for bare, name in found.items()}


def renamer(rename: Rename | None) -> Renamer:
    """A `rename=` argument as a function. Its result is None for a name that is to be ignored.

    A key of a mapping is a whole name, its leading segments, or a compiled pattern. A rule is
    tried on the name as stored and then, if that changes nothing, on the plain name.
    """
    if rename is None:
        return lambda name: name
    rule = rename if callable(rename) else _by_table(rename)

    def apply(name: str) -> str | None:
        for form in dict.fromkeys([name, plain(name)]):
            if (new := rule(form)) != form:
                return new
        return name

    return apply


def _by_table(table: Mapping) -> Renamer:
    prefixes = {old.rstrip("."): new for old, new in table.items() if isinstance(old, str)}
    patterns = [(old, new) for old, new in table.items() if not isinstance(old, str)]

    def rule(name: str) -> str | None:
        parts = name.split(".")
        for length in range(len(parts), -1, -1):
            if (old := ".".join(parts[:length])) in prefixes:
                new = prefixes[old]
                return None if new is None else join(new.rstrip("."), *parts[length:])
        for pattern, new in patterns:
            if pattern.search(name):
                return None if new is None else pattern.sub(new, name)
        return name

    return rule


def pair(stored: Collection[str], live: Collection[str], where: str) -> dict[str, str]:
    """For each live name, the stored name that is it, exactly or but for wrapper segments."""
    if not all(name in stored for name in live):
        # A wrapper around a model that has a real `module` shifts every name, so that an exact
        # match can be the wrong one. If all names fit without that wrapper, that is what it was.
        heads = {name.partition(".")[0] for name in stored if "." in name}
        if len(heads) == 1 and heads <= WRAPPERS and all("." in name for name in stored):
            inner = {name.partition(".")[2]: name for name in stored}
            if all(name in inner for name in live) or not any(name in stored for name in live):
                return {name: inner[one] for name, one in pair(inner, live, where).items()}
    pairs = {name: name for name in live if name in stored}
    waiting: dict[str, list[str]] = {}
    for name in live:
        if name not in pairs:
            waiting.setdefault(plain(name), []).append(name)
    for name in [name for name in stored if pairs.get(name) != name]:
        fitting = [one for one in waiting.get(plain(name), ()) if _drops_to(name, one)]
        for one in fitting:
            if len(fitting) > 1 or pairs.setdefault(one, name) != name:
                rivals = [name, *fitting] if len(fitting) > 1 else [pairs[one], name]
                raise MismatchError(
                    f"these names collide once wrapper segments are dropped: {listing(rivals)}.",
                    "Say which is which with rename=.",
                    where,
                )
    return pairs


def _drops_to(stored: str, live: str) -> bool:
    """Whether dropping some segments of `stored` gives `live`. Their plain names are equal."""
    remaining = iter(stored.split("."))
    return all(part in remaining for part in live.split("."))
