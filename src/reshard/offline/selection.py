"""`only=` and `drop=`: choosing parts of a tree by name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from fnmatch import translate
from typing import Any

from reshard.core import tree
from reshard.core.errors import MismatchError, ReshardError, listing
from reshard.core.lazy import LazyTensor
from reshard.core.values import Deferred
from reshard.naming import lookup, names, optimizers
from reshard.naming.stored_models import SeveralModels
from reshard.naming.targets import MODEL
from reshard.offline.opening import Opened

Patterns = str | Iterable[str] | None


class Pattern:
    """A dotted name or a glob. It matches a name, and everything below that name."""

    def __init__(self, text: str) -> None:
        self.text, self._glob = text, re.compile(f"{translate(text)}|{translate(f'{text}.*')}")

    def matches(self, name: str) -> bool:
        return f"{name}.".startswith(f"{self.text}.") or bool(self._glob.match(name))


def _patterns(given: Patterns) -> list[Pattern]:
    return [Pattern(text) for text in ([given] if isinstance(given, str) else given or ())]


class Selection:
    """It remembers which patterns have matched, over all the trees that it is applied to."""

    def __init__(self, only: Patterns = None, drop: Patterns = None) -> None:
        self._only, self._drop = _patterns(only), _patterns(drop)
        if only is not None and not self._only:
            raise MismatchError(
                "only= is empty.", "Name what to keep, or pass None for everything."
            )
        self._unused = dict.fromkeys([*self._only, *self._drop])
        self._heads: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._only or self._drop)

    def apply(self, root: dict, aliases: Mapping[Any, list[str]]) -> dict:
        """`aliases` gives other names for top-level keys. With "", its members need no prefix."""
        self._heads |= dict.fromkeys(str(key).partition(".")[0] for key in root)
        return self._within(root, [""], not self._only, aliases) if self else root

    def takes(self, label: str) -> bool:
        """Whether an entry, or some of it, is named by `only=` and not wholly by `drop=`."""
        is_named = any(p.matches(label) or p.text.startswith(f"{label}.") for p in self._only)
        return (is_named or not self._only) and not any(p.matches(label) for p in self._drop)

    def require_used(self, where: str) -> None:
        if self._unused:
            raise MismatchError(
                f"nothing matches {listing(p.text for p in self._unused)}.",
                f"The entries are {listing(self._heads)}; `reshard inspect` shows their names. "
                "Check only= (--only) and drop= (--drop).",
                where,
            )

    def _within(
        self, node: dict, labels: list[str], wanted: bool, aliases: Mapping[Any, list[str]]
    ) -> dict:
        pairs = []
        for key, child in node.items():
            own = [names.join(label, str(key)) for label in labels] + aliases.get(key, [])
            chosen = self._any(self._only, own) or wanted
            if self._any(self._drop, own):
                continue
            if self._leads_into(child, own) and isinstance(child := lookup.read(child), dict):
                was_empty, child = not child, self._within(child, own, chosen, {})
                chosen = bool(child) or (chosen and was_empty)
            if chosen:
                pairs.append((key, child))
        return tree.rebuilt(node, pairs)

    def _any(self, patterns: list[Pattern], labels: list[str]) -> bool:
        found = [p for p in patterns if any(label and p.matches(label) for label in labels)]
        for pattern in found:
            self._unused.pop(pattern, None)
        return bool(found)

    def _leads_into(self, node: object, labels: list[str]) -> bool:
        """An optimizer is taken apart, and a value read, only for a pattern that starts with it."""
        if isinstance(node, Deferred) or optimizers.is_optimizer(node):
            starts = tuple(f"{label}." for label in labels)
            return any(p.text.startswith(starts) for p in (*self._only, *self._drop))
        return not isinstance(node, LazyTensor)


def with_selected_model(source: Opened, selection: Selection) -> Opened:
    """Of several entries that could be the model, it is the one that the selection leaves."""
    try:
        _ = selection and source.names.model
    except SeveralModels as error:
        if len(left := list(filter(selection.takes, error.rivals))) == 1:
            return source.with_at({**source.choices.at, MODEL: left[0]})
    except ReshardError:  # for the verb to raise, if it needs the model
        pass
    return source
