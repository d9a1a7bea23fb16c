"""Answering the nested state dict that a program hands to `dcp.load` from any stored tree."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from reshard.core import tree
from reshard.core.boxes import Shape
from reshard.core.errors import MismatchError, count, listing, printable
from reshard.core.index import Index
from reshard.core.lazy import LazyTensor
from reshard.core.tree import Path, dotted
from reshard.naming import lookup, names, optimizer_matching, optimizers
from reshard.naming.choices import At
from reshard.naming.lookup import Found
from reshard.naming.matching import Search
from reshard.naming.names import join
from reshard.naming.optimizer_matching import Named, Outlook
from reshard.naming.optimizers import StoredOptimizer
from reshard.training.layouts.tensors import tie_key


class Resolver:
    def __init__(self, index: Index, at: Mapping[str, str], opened_at: At) -> None:
        self._root, self._where, self._at = index.tree, printable(index.where), at
        self._defaults = {"model": opened_at} if isinstance(opened_at, str) else opened_at or {}
        self._answers: dict[Path, Found] = {}
        #: Leaves that rightly keep the program's value: a group's members, and how it steps.
        self.kept: set[Path] = set()
        self._taken: set[str] = set()
        self._prefixes: list[str] = []
        self._shapes: dict[str, Shape] = {}
        #: For each model, what holds it on either side. Its neighbours are looked for there.
        self._homes: list[tuple[Path, str]] = []

    def resolve(self, wanted: dict, leaves: Collection[Path]) -> dict[Path, Found]:
        """The stored value for each of the `leaves` of `wanted` that has one.

        A leaf may be a whole container: DCP asks so for what torch 2.3 and older stored so.
        """
        stepping = {path: tree.get(wanted, path) for path in optimizers.find(wanted)}
        models = list(_tensor_dicts(wanted, ()))
        self._shapes = {names.plain(n): tuple(t.shape) for _, ts in models for n, t in ts.items()}
        # Those that are there by name come first, so that no search takes their tensors.
        for path, tensors in [pair for pair in models if not self._by_name(*pair)]:
            self._search(path, tensors)
        for path in sorted(stepping, key=lambda path: not self._look_up(path)):
            self._optimizer(path, stepping[path])
        for path in [
            path for path in leaves if path not in self._answers and path not in self.kept
        ]:
            if not any(path[: len(p)] == p or p[: len(path)] == path for p in stepping):
                found = self._beside_a_model(path)
            else:
                found = self._assembled(path, tree.get(wanted, path))
            if found:
                self._answers[path] = found
        return self._answers

    def _assembled(self, path: Path, node: Any) -> Found | None:
        """A container in an optimizer, from the answers for its parts."""
        if path in self._answers or path in self.kept:
            return self._answers.get(path) or Found(dotted(path), node)
        if not tree.is_container(node):
            return None
        parts = {key: self._assembled((*path, key), child) for key, child in tree.children(node)}
        found = [(key, part.node) for key, part in parts.items() if part]
        return Found(dotted(path), tree.rebuilt(node, found)) if len(found) == len(parts) else None

    def lacking(self, keys: list[str]) -> MismatchError:
        return MismatchError(
            f"nothing in the checkpoint matches {count(len(keys), 'key')}: {listing(keys)}.",
            f"{lookup.contents(self._root)} Say where an entry is with at=, or pass "
            "planner=DefaultLoadPlanner(allow_partial_load=True) to leave these as they are.",
            self._where,
        )

    def _look_up(self, path: Path, kind: str = "") -> Found | None:
        for length in range(len(path), -1, -1):
            if (place := self._at.get(dotted(path[:length]))) is not None:
                return lookup.by_dotted(self._root, join(place, dotted(path[length:])))
        if kind in self._defaults:
            return lookup.by_dotted(self._root, self._defaults[kind])
        return lookup.by_key(self._root, path)

    def _is_placed(self, path: Path) -> bool:
        return any(dotted(path[:length]) in self._at for length in range(len(path) + 1))

    def _by_name(self, path: Path, tensors: dict[str, torch.Tensor]) -> bool:
        scope = self._look_up(path, "model" if len(tensors) > 1 else "")
        stored = {str(key): value for key, value in tree.children(scope.node)} if scope else {}
        if not scope or not all(name in stored for name in tensors):
            return False
        if names.pair(stored, tensors, self._where) != {name: name for name in tensors}:
            return False  # a wrapper has shifted the names
        found = {name: Found(join(scope.label, name), stored[name]) for name in tensors}
        self._settle(path, scope.label, scope.prefix, found)
        return True

    def _search(self, path: Path, tensors: dict[str, torch.Tensor]) -> None:
        where = f'{self._where}: "{dotted(path)}"'
        plain = names.plain_names(tensors, where)
        ties = {plain[name]: tie_key(tensor, name) for name, tensor in tensors.items()}
        search = Search(where, ties, taken=() if self._is_placed(path) else self._taken)
        scope = self._look_up(path, "model" if len(tensors) > 1 else "")
        match = scope and search.within(scope)
        if not match and path and not self._is_placed(path):
            match = search.within(Found("", self._root), anywhere=True)
        if match:
            by_tie = {ties[name]: leaf for name, leaf in match.pairs.items()}
            leaves = {n: match.pairs.get(p) or by_tie.get(ties[p]) for n, p in plain.items()}
            found = {n: Found(leaf.stored, leaf.value) for n, leaf in leaves.items() if leaf}
            self._settle(path, match.label, match.prefix, found)

    def _settle(self, path: Path, label: str, prefix: str, found: dict[str, Found]) -> None:
        self._answers |= {(*path, name): one for name, one in found.items()}
        self._taken |= {one.label for one in found.values()}
        self._prefixes.append(prefix)
        self._homes += [(path, label), (path[:-1], label.rpartition(".")[0])]

    def _beside_a_model(self, path: Path) -> Found | None:
        if (found := self._look_up(path)) or self._is_placed(path):
            return None if found and found.label in self._taken else found
        for home, label in self._homes:
            if path[: len(home)] == home:
                found = lookup.by_dotted(self._root, join(label, dotted(path[len(home) :])))
                if found and found.label not in self._taken:
                    return found
        return None

    def _optimizer(self, path: Path, node: dict) -> None:
        wanted = _as_asked(optimizers.read(node, dotted(path)))
        candidates = optimizer_matching.candidates(
            self._root, self._look_up(path, "optimizer"), self._is_placed(path), self._taken
        )
        if not candidates:
            return
        live = _outlook(wanted, self._shapes)
        label, named = optimizer_matching.choose(
            candidates,
            lambda label, stored: self._name(wanted, live, label, stored),
            live,
            f'{self._where}: "{printable(dotted(path))}"',
        )
        self._taken.add(label)
        answers = dict(_offered(named, wanted, label))
        for at, _ in flattened(node):
            key = dotted(at)
            if key in answers:
                self._answers[(*path, *at)] = answers[key]
            elif key.startswith("param_groups."):
                self.kept.add((*path, *at))

    def _name(self, wanted: StoredOptimizer, live: Outlook, label: str, node: dict) -> Named:
        stored = optimizers.read(node, join(self._where, label))
        if stored.state and not wanted.state:
            raise MismatchError(
                "the optimizer's state dict is empty, so it has no room for the stored state.",
                "Take it with get_state_dict, or load with reshard.load.",
                self._where,
            )
        if wanted.by_name:
            return optimizer_matching.name(stored, live, prefixes=self._prefixes)
        if stored.by_name:
            raise MismatchError(
                "the stored optimizer is keyed by name, and the state dict by position.",
                "Take it with get_state_dict, or load with reshard.load.",
                self._where,
            )
        keys = optimizers.names_by_position(stored, live.groups or (), live.shapes.__getitem__)
        return Named(stored.rekeyed(keys), {new: old for old, new in keys.items()}, [], True)


def flattened(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The leaves of a tree as DCP sees them: a list of plain values is one."""
    inner = (child for _, child in tree.children(node))
    if isinstance(node, dict) or any(isinstance(child, dict | LazyTensor) for child in inner):
        for key, child in tree.children(node):
            yield from flattened(child, (*path, key))
    else:
        yield path, node


def _tensor_dicts(node: Any, path: Path) -> Iterator[tuple[Path, dict[str, torch.Tensor]]]:
    """The tensors that each dict outside an optimizer holds itself."""
    if not isinstance(node, dict) or optimizers.is_optimizer(node):
        return
    if own := {k: v for k, v in node.items() if isinstance(k, str) and torch.is_tensor(v)}:
        yield path, own
    for key, child in node.items():
        yield from _tensor_dicts(child, (*path, key))


def _as_asked(wanted: StoredOptimizer) -> StoredOptimizer:
    """With the flat form's settings for each parameter, since that is how it asks for them."""
    if wanted.grouped:
        return wanted
    return replace(wanted, groups=[{"params": [name]} for name in wanted.members])


def _outlook(wanted: StoredOptimizer, weights: Mapping[str, Shape]) -> Outlook:
    """A parameter has the shape of its largest piece of state, or else of its weight."""
    shapes = {}
    for name in wanted.members:
        held = filter(torch.is_tensor, wanted.state.get(name, {}).values())
        sizes = [tuple(tensor.shape) for tensor in held] or [weights.get(name, ())]
        shapes[name] = max(sizes, key=lambda shape: (len(shape), shape))
    groups = tuple(tuple(group.get("params", ())) for group in wanted.groups)
    idle = frozenset(name for name in shapes if name not in wanted.state)
    return Outlook(groups if wanted.grouped else None, shapes, idle, {})


def _offered(named: Named, wanted: StoredOptimizer, label: str) -> Iterator[tuple[str, Found]]:
    """The stored optimizer's values, under the dotted keys by which the program asks for them."""
    stored = named.stored
    for name, values in stored.state.items():
        for at, value in flattened(values):
            yield (
                dotted(("state", name, *at)),
                Found(join(label, "state", str(named.labels[name]), dotted(at)), value),
            )
    members = [group.get("params", []) for group in wanted.groups]
    sources = optimizer_matching.group_sources(stored, members)
    if sources is None:
        raise optimizer_matching.ungrouped(stored)
    for number, found in enumerate(sources):
        owner = number if wanted.grouped else members[number][0]
        for key, value in optimizer_matching.settings_of(stored, found, number).items():
            yield f"param_groups.{owner}.{key}", Found(join(label, "param_groups", key), value)
    for at, value in flattened(stored.extras | {"state": stored.loose}):
        yield dotted(at), Found(join(label, dotted(at)), value)
