"""Finding a model's names in a stored tree, at any depth and under any common prefix."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from reshard.core import tree
from reshard.core.errors import MismatchError, listing
from reshard.core.lazy import LazyTensor
from reshard.core.values import RankValues
from reshard.naming import names, optimizers
from reshard.naming.lookup import Found
from reshard.naming.names import EXTRA_STATE, WRAPPERS, Renamer, join

Segments = tuple[str, ...]


class Leaf(NamedTuple):
    owners: Segments  # the keys of the containers above it
    key: str  # its own, once renamed
    stored: str  # its dotted path, as stored
    value: Any
    #: Whether it belongs to a model, and is not a step count or the like that lies beside one.
    is_weight: bool
    renamed: bool = False

    @property
    def segments(self) -> Segments:
        return (*self.owners, *self.key.split("."))


@dataclass(frozen=True)
class Match:
    label: str  # where the names were found
    prefix: str  # the part of that which is in the flat keys themselves
    pairs: dict[str, Leaf]  # by live name
    rest: dict[str, Leaf]  # the other weights there, by their name
    renamed: dict[str, str]  # stored name to live name, where they differ
    #: The `_metadata` of the stored state dict: each module's version, by its plain name.
    versions: dict[str, Any]

    def module_order(self) -> dict[str, int]:
        """For each live name, where its module came in the saved model, if that was recorded."""
        order = {module: at for at, module in enumerate(self.versions)}
        found = {}
        for name, leaf in self.pairs.items():
            owner = names.plain(leaf.stored.removeprefix(f"{self.label}.")).rpartition(".")[0]
            if owner in order and names.plain(name) == name:
                found[name] = order[owner]
        return found


@dataclass(frozen=True)
class Search:
    where: str
    #: The live names. Tied ones have the same value, and either stands for both.
    wanted: Mapping[str, Hashable]
    rename: Renamer | None = None
    #: Dotted paths that serve other entries.
    taken: Collection[str] = ()
    #: Prefixes to take without looking further, if the names are there.
    expected: tuple[str, ...] = ("",)
    #: Whether every leaf counts as a name, as among the members of an optimizer.
    all_weights: bool = False

    def within(self, scope: Found, anywhere: bool = False) -> Match | None:
        """The names in `scope`. With `anywhere`, its top level is one candidate among others."""
        leaves = list(self._leaves(scope.node, (), scope.label))
        prefix = self._prefix(leaves, scope.label, anywhere)
        return None if prefix is None else self._match(scope, leaves, prefix)

    def at_top(self, scope: Found) -> Match:
        return self._match(scope, list(self._leaves(scope.node, (), scope.label)), ())

    def _leaves(self, node: Any, owners: Segments, above: str) -> Iterator[Leaf]:
        for key, child in tree.children(node) if not isinstance(node, RankValues) else ():
            key, stored = str(key), f"{above}.{key}" if above else str(key)
            if stored in self.taken:
                continue
            is_branch = tree.is_container(child) and not isinstance(child, RankValues)
            if is_branch and not key.endswith(EXTRA_STATE) and not self._is_value(key, child):
                if not optimizers.is_optimizer(child):
                    yield from self._leaves(child, (*owners, key), stored)
                continue
            leaf = Leaf(owners, key, stored, child, self.all_weights or _is_weight(key, child))
            new = self.rename(key) if self.rename and leaf.is_weight else key
            if new is not None:
                yield leaf if new == key else leaf._replace(key=new, renamed=True)

    def _is_value(self, key: str, node: Any) -> bool:
        """A module's hooks may save a container under one of its names."""
        return key in self.wanted and not any(
            name in self.wanted for name, _ in tree.children(node)
        )

    def _prefix(self, leaves: list[Leaf], label: str, anywhere: bool) -> Segments | None:
        everything = len(set(self.wanted.values()))
        top = {
            self.wanted[leaf.key] for leaf in leaves if not leaf.owners and leaf.key in self.wanted
        }
        if len(top) == everything and not anywhere and self.expected[0] == "":
            return ()
        votes = self._votes(leaves)
        if not votes:
            return None
        most = max(map(len, votes.values()))
        # Short of all the names, only a clear lead is evidence.
        least = most if most == everything else most // 2 + 1
        rivals = [prefix for prefix, found in votes.items() if len(found) >= least]
        for expected in () if anywhere else self.expected:
            if chosen := [prefix for prefix in rivals if join(*prefix) == expected]:
                return chosen[0]
        if len(rivals) > 1:
            labels = [f'"{join(label, *prefix)}"' for prefix in rivals]
            raise MismatchError(
                f"{self.where} could come from any of {listing(labels)}.",
                "Choose one with at=, which maps a key of the state to a path such as "
                f"{labels[0]}.",
            )
        return rivals[0]

    def _votes(self, leaves: list[Leaf]) -> dict[Segments, set[Hashable]]:
        """For each prefix, the wanted names that are found under it."""
        by_plain: dict[str, list[Hashable]] = {}
        for wanted, tie in self.wanted.items():
            by_plain.setdefault(names.plain(wanted), []).append(tie)
        votes: dict[Segments, set[Hashable]] = {}
        for leaf in leaves:
            segments, depth = leaf.segments, len(leaf.owners)
            for start in range(len(segments)):
                if start < depth and segments[start] in WRAPPERS:
                    continue  # a dict's key, as in DeepSpeed's "module", is no wrapper
                name: str | None = ".".join(segments[start:])
                if self.rename and start > depth and leaf.is_weight and not leaf.renamed:
                    name = _tentatively(self.rename, str(name))
                if name is not None and (ties := by_plain.get(names.plain(name))):
                    end = start
                    while end > depth and segments[end - 1] in WRAPPERS:
                        end -= 1
                    votes.setdefault(segments[:end], set()).update(ties)
        return votes

    def _match(self, scope: Found, leaves: list[Leaf], prefix: Segments) -> Match:
        label, named = join(scope.label, *prefix), self._under(leaves, prefix)
        paired = names.pair(named, self.wanted, self.where)
        pairs = {live: named[name] for live, name in paired.items()}
        depth = max((len(leaf.owners) for leaf in pairs.values()), default=len(prefix))
        # Beside flat names, a nested dict is another entry. Among nested ones, it is a layer.
        is_nested = depth > len(prefix)
        used = set(paired.values())
        rest = {
            name: leaf
            for name, leaf in named.items()
            if name not in used
            and leaf.is_weight
            and (is_nested or len(leaf.owners) <= len(prefix))
        }
        renamed = {}
        for live, leaf in pairs.items():
            if (old := leaf.stored.removeprefix(f"{label}.")) != live:
                renamed[old] = live
        flat = join(scope.prefix, *prefix[depth:])
        return Match(label, flat, pairs, rest, renamed, _versions(scope, prefix, depth))

    def _under(self, leaves: list[Leaf], prefix: Segments) -> dict[str, Leaf]:
        named: dict[str, Leaf] = {}
        for leaf in leaves:
            name: str | None = leaf.key
            if prefix or leaf.owners:
                segments = leaf.segments
                if segments[: len(prefix)] != prefix or len(segments) == len(prefix):
                    continue
                name = ".".join(segments[len(prefix) :])
            if self.rename and name != leaf.key and leaf.is_weight and not leaf.renamed:
                name = _tentatively(self.rename, str(name))
            if name is not None and named.setdefault(name, leaf) is not leaf:
                raise MismatchError(
                    f"{listing([named[name].stored, leaf.stored])} would both be {name}.",
                    "Rename one of them to None, with rename=.",
                    self.where,
                )
        return named


def _is_weight(key: str, value: Any) -> bool:
    value = value[0] if isinstance(value, RankValues) and value else value
    return isinstance(value, LazyTensor) or "." in key or key == EXTRA_STATE


def _tentatively(rename: Renamer, name: str) -> str | None:
    """A function that looks names up in a table need not know the ends of names as well."""
    try:
        return rename(name)
    except LookupError:
        return name


def _versions(scope: Found, prefix: Segments, depth: int) -> dict[str, Any]:
    node = scope.node
    for key in prefix[:depth]:
        node = {str(k): child for k, child in tree.children(node)}.get(key)
    start = names.plain(join(*prefix[depth:], "x")).removesuffix("x")
    stored = getattr(node, "_metadata", None) if isinstance(node, dict) else None
    found = {}
    for name, facts in stored.items() if isinstance(stored, dict) else ():
        if (owner := names.plain(join(str(name), "x"))).startswith(start):
            found[owner[len(start) : -1].rstrip(".")] = (
                facts  # a wrapper's comes before its module's
            )
    return found
