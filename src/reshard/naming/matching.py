"""Finding a model's names in a stored tree, at any depth and under any common prefix."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from reshard.core import tree
from reshard.core.errors import MismatchError, listing
from reshard.core.lazy import LazyTensor
from reshard.core.values import RankValues
from reshard.naming import evidence, names, optimizers, renaming
from reshard.naming.lookup import Found, first_rank
from reshard.naming.names import EXTRA_STATE, WRAPPERS, inside, join, plain
from reshard.naming.optimizers import StoredOptimizer
from reshard.naming.renaming import Renamer

Segments = tuple[str, ...]


class Leaf(NamedTuple):
    owners: Segments  # the keys of the containers above it
    key: str  # its own, once renamed
    stored: str  # its dotted path, as stored
    value: Any
    #: Whether it belongs to a model, and is not a step count or the like that lies beside one.
    is_weight: bool
    renamed: bool = False
    dropped: bool = False
    #: For a name that the file only declares to be another's: the path of that other.
    tied_to: str | None = None

    @property
    def segments(self) -> Segments:
        return (*self.owners, *self.key.split("."))


class Translated(NamedTuple):
    """What was done to stored weights before they were matched. See `reshard.translation`."""

    note: str
    #: The names that the architecture's own loader passes over.
    ignored: list[str]
    #: The live name of each stored tensor that is taken as it is.
    renames: dict[str, str]
    #: `Match.stored`, from before the translation.
    stored: dict[str, Leaf]
    moves_values: bool
    #: For an optimizer, `optimizer_names=` and the model's entry: the state under the live names,
    #: or None if it is to be taken as stored.
    optimizer: Callable[[StoredOptimizer, object, str], StoredOptimizer | None]


@dataclass(frozen=True)
class Match:
    label: str  # where the names were found
    prefix: str  # the part of that which is in the flat keys themselves
    pairs: dict[str, Leaf]  # by live name
    rest: dict[str, Leaf]  # the other weights there, by their name
    #: Each weight there, in the stored order and by its stored name. It has those renamed to None.
    stored: dict[str, Leaf] = field(default_factory=dict)
    #: The `_metadata` of the stored state dict, in its order, under the live modules' names.
    modules: Mapping[str, dict] = field(default_factory=dict)
    #: Live names that such a file is not meant to have: beside an adapter, the base model's.
    spared: frozenset[str] = frozenset()
    #: `Evidence.keys` of the stored dict.
    keys: str = ""
    #: With this, the other fields are as if the weights had been stored in the target's spelling.
    translated: Translated | None = None

    @property
    def versions(self) -> dict[str, dict]:
        """A pickled module shows the order of its submodules, and not their versions."""
        return {name: facts for name, facts in self.modules.items() if facts}

    @property
    def sources(self) -> dict[str, str]:
        """The stored name of each live name."""
        return {live: inside(leaf.stored, self.label) for live, leaf in self.pairs.items()}

    @cached_property
    def moves(self) -> dict[str, str | None]:
        """What `rename=` has made of each plain stored name that it changed."""
        moved = {old: None for old, leaf in self.stored.items() if leaf.dropped}
        new = {old: name for name, old in self.sources.items() if self.pairs[name].renamed}
        return {plain(old): to for old, to in (moved | new).items() if plain(old) != to}

    def views(self, tensors: Mapping[str, object], lies_in: Callable[[Any, Any], bool]) -> set[str]:
        """Declared ties that the target has as a view of the other tensor, and fills through it.

        safetensors' `save_model` declares a slice just as it does a second name.
        """
        filled = {leaf.stored: tensors.get(name) for name, leaf in self.pairs.items()}
        tied = {name: leaf.tied_to for name, leaf in self.pairs.items() if leaf.tied_to}
        return {name for name, to in tied.items() if lies_in(tensors.get(name), filled.get(to))}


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
    #: Whether the first of several places that have the names will do.
    any_rival: bool = False

    def within(self, scope: Found, anywhere: bool = False) -> Match | None:
        """The names in `scope`. With `anywhere`, its top level is one candidate among others."""
        leaves = list(self._leaves(scope.node, (), scope.label))
        prefix = self._prefix(leaves, scope.label, anywhere)
        return None if prefix is None else self._match(scope, leaves, prefix)

    def at_top(self, scope: Found) -> Match:
        return self._match(scope, list(self._leaves(scope.node, (), scope.label)), ())

    def is_filled_by(self, found: Collection[str]) -> bool:
        return {self.wanted[name] for name in found} == set(self.wanted.values())

    def _leaves(self, node: object, owners: Segments, above: str) -> Iterator[Leaf]:
        held = dict(tree.children(node)) if not isinstance(node, RankValues) else {}
        if not self.all_weights and optimizers.is_optimizer(node):
            held.pop("state", None)
        ties = {alias: name for alias, name in evidence.of(node).ties.items() if name in held}
        held |= {alias: held[name] for alias, name in ties.items() if alias not in held}
        for key, child in held.items():
            key, stored = str(key), f"{above}.{key}" if above else str(key)
            tied_to = join(above, ties[key]) if key in ties else None
            if stored in self.taken or tied_to in self.taken:
                continue
            is_branch = tree.is_container(child) and not isinstance(child, RankValues)
            if is_branch and not key.endswith(EXTRA_STATE) and not self._is_value(key, child):
                if not optimizers.is_optimizer(child):
                    yield from self._leaves(child, (*owners, key), stored)
                continue
            is_weight = self.all_weights or _is_weight(key, child)
            new = self.rename(key) if self.rename and is_weight else key
            changes = new != key, new is None
            yield Leaf(owners, new or key, stored, child, is_weight, *changes, tied_to)

    def _is_value(self, key: str, node: object) -> bool:
        """A module's hooks may save a container under one of its names."""
        return key in self.wanted and not any(
            name in self.wanted for name, _ in tree.children(node)
        )

    def _prefix(self, leaves: list[Leaf], label: str, anywhere: bool) -> Segments | None:
        everything = len(set(self.wanted.values()))
        leaves = [leaf for leaf in leaves if not leaf.dropped]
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
        if len(rivals) > 1 and not self.any_rival:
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
                    name = renaming.tentatively(self.rename, str(name))
                if name is not None and (ties := by_plain.get(names.plain(name))):
                    end = start
                    while end > depth and segments[end - 1] in WRAPPERS:
                        end -= 1
                    votes.setdefault(segments[:end], set()).update(ties)
        return votes

    def _match(self, scope: Found, leaves: list[Leaf], prefix: Segments) -> Match:
        label, under = join(scope.label, *prefix), self._under(leaves, prefix)
        gone = {leaf.stored for _, leaf in under if leaf.dropped}
        named: dict[str, Leaf] = {}
        # A declared tie goes with its tensor, and gives way to any other of the same name.
        for name, leaf in sorted(under, key=lambda pair: pair[1].tied_to is not None):
            if leaf.dropped or leaf.tied_to in gone:
                continue
            if named.setdefault(name, leaf) is not leaf and leaf.tied_to is None:
                raise renaming.twice(name, [named[name].stored, leaf.stored], self.where)
        paired = names.pair(named, self.wanted, self.where)
        pairs = {live: named[name] for live, name in paired.items()}
        depth = max((len(leaf.owners) for leaf in pairs.values()), default=len(prefix))
        used = {leaf.stored: live for live, leaf in pairs.items()}
        # Beside flat names, a nested dict is another entry. Among nested ones, it is a layer.
        own = [
            (name, leaf)
            for name, leaf in under
            if leaf.stored in used
            or (leaf.is_weight and (depth > len(prefix) or len(leaf.owners) <= len(prefix)))
        ]
        rest = {n: v for n, v in own if not (v.stored in used or v.dropped or v.tied_to)}
        holder, node = join(scope.label, *prefix[:depth]), scope.node
        for key in prefix[:depth]:
            node = {str(k): child for k, child in tree.children(node)}.get(key)
        new = {inside(v.stored, holder): used.get(v.stored, n) for n, v in own if not v.dropped}
        return Match(
            label,
            join(scope.prefix, *prefix[depth:]),
            pairs,
            rest,
            {inside(leaf.stored, label): leaf for _, leaf in own},
            evidence.gathered(node).renamed(new).metadata,
            keys=evidence.of(node).keys,
        )

    def _under(self, leaves: list[Leaf], prefix: Segments) -> list[tuple[str, Leaf]]:
        """The leaves below a prefix, each with its name there."""
        found = []
        for leaf in leaves:
            name = leaf.key
            if prefix or leaf.owners:
                segments = leaf.segments
                if segments[: len(prefix)] != prefix or len(segments) == len(prefix):
                    continue
                name = ".".join(segments[len(prefix) :])
            if self.rename and name != leaf.key and leaf.is_weight and not leaf.renamed:
                new = renaming.tentatively(self.rename, name)
                name, leaf = new or name, leaf._replace(renamed=new != name, dropped=new is None)
            found.append((name, leaf))
        return found


def _is_weight(key: str, value: object) -> bool:
    return isinstance(first_rank(value), LazyTensor) or "." in key or key == EXTRA_STATE
