"""Answering the nested state dict that a program hands to `dcp.load` from any stored tree."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from reshard.core import tree
from reshard.core.boxes import Shape
from reshard.core.equality import same
from reshard.core.errors import MismatchError
from reshard.core.lazy import LazyTensor
from reshard.core.tree import Path, dotted
from reshard.naming import group_settings, lookup, names, optimizers
from reshard.naming.choices import Choices
from reshard.naming.lookup import Found
from reshard.naming.names import join
from reshard.naming.optimizer_ids import Named
from reshard.naming.optimizers import StoredOptimizer
from reshard.naming.placing import Absent, Placement
from reshard.naming.positions import GET_STATE_DICT
from reshard.naming.resolution import Resolution
from reshard.naming.targets import Target, WantedModel, WantedOptimizer
from reshard.training.layouts.tensors import is_view_of, tie_key

_Tensors = dict[str, torch.Tensor]


@dataclass
class Answers:
    found: dict[Path, Found] = field(default_factory=dict)
    #: Leaves that rightly keep the program's value: a group's members, and how it steps.
    kept: set[Path] = field(default_factory=set)

    def assembled(self, path: Path, node: object) -> Found | None:
        """A container in an optimizer, from the answers for its parts."""
        if path in self.found or path in self.kept:
            return self.found.get(path) or Found(dotted(path), node)
        if not tree.is_container(node):
            return None
        parts = {key: self.assembled((*path, key), child) for key, child in tree.children(node)}
        found = [(key, part.node) for key, part in parts.items() if part]
        return Found(dotted(path), tree.rebuilt(node, found)) if len(found) == len(parts) else None


def answer(source: Resolution, choices: Choices, wanted: dict, leaves: Collection[Path]) -> Answers:
    """The stored value for each of the `leaves` of `wanted` that has one.

    A leaf may be a whole container: DCP asks so for what torch 2.3 and older stored so.
    """
    asked = dict(_tensor_dicts(wanted, (), choices.at))
    plain = {path: names.plain_names(own, dotted(path)) for path, own in asked.items()}
    models = {path: {plain[path][n]: t for n, t in own.items()} for path, own in asked.items()}
    stepping = {path: _Asked.of(wanted, path, models) for path in optimizers.find(wanted)}
    inside = [p for p in leaves if any(p[: len(q)] == q or q[: len(p)] == p for q in stepping)]
    weights = {(*path, name) for path, own in asked.items() for name in own}.union(inside)
    target = Target(
        [*models, *stepping, *(path for path in leaves if path not in weights)],
        {p: WantedModel({n: tie_key(t, n) for n, t in own.items()}) for p, own in models.items()},
        {path: one.live for path, one in stepping.items()},
    )
    placed = source.onto(target, choices)
    for error in placed.faults.values():
        if not isinstance(error, Absent):
            raise error
    answers = Answers(dict(placed.others))
    for path, match in placed.models.items():
        ties = target.models[path].ties
        tied = {ties[name]: leaf for name, leaf in match.pairs.items()}
        views = match.views(models[path], is_view_of)
        for key, name in plain[path].items():
            if name in views:
                answers.kept.add((*path, key))
            elif leaf := match.pairs.get(name) or tied.get(ties[name]):
                answers.found[(*path, key)] = Found(leaf.stored, leaf.value)
    for path, ((label, named),) in placed.optimizers.items():
        offered = dict(stepping[path].offered(named, label))
        for at, _ in flattened(tree.get(wanted, path)):
            if dotted(at) in offered:
                answers.found[(*path, *at)] = offered[dotted(at)]
            elif dotted(at).startswith("param_groups."):
                answers.kept.add((*path, *at))
    taken = {one.label for one in answers.found.values()}
    for path in set(leaves) - answers.found.keys() - answers.kept:
        if path in inside:
            found = answers.assembled(path, tree.get(wanted, path))
        else:
            found = _beside_a_model(source.index.tree, placed, path, taken, choices.at)
        answers.found |= {path: found} if found else {}
    return answers


def _beside_a_model(
    root: object, placed: Placement, path: Path, taken: Collection[str], at: Collection[str]
) -> Found | None:
    """A step count or the like lies in a model's dict, or next to it, on both sides."""
    for home, match in () if dotted(path) in at else placed.models.items():
        for holder, label in ((home, match.label), (home[:-1], names.owner(match.label))):
            if path[: len(holder)] == holder:
                found = lookup.by_dotted(root, join(label, dotted(path[len(holder) :])))
                if found and found.label not in taken:
                    return found
    return None


def flattened(node: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The leaves of a tree as DCP sees them: a list of plain values is one."""
    inner = (child for _, child in tree.children(node))
    if isinstance(node, dict) or any(isinstance(child, dict | LazyTensor) for child in inner):
        for key, child in tree.children(node):
            yield from flattened(child, (*path, key))
    else:
        yield path, node


def _tensor_dicts(node: object, path: Path, at: Collection[str]) -> Iterator[tuple[Path, _Tensors]]:
    """The tensors that each dict outside an optimizer holds itself, and `at` does not name."""
    if not isinstance(node, dict) or optimizers.is_optimizer(node):
        return
    own = {k: v for k, v in node.items() if isinstance(k, str) and torch.is_tensor(v)}
    if own := {key: v for key, v in own.items() if dotted((*path, key)) not in at}:
        yield path, own
    for key, child in node.items():
        yield from _tensor_dicts(child, (*path, key), at)


@dataclass(frozen=True)
class _Asked:
    """An optimizer's state dict, as the program asks for it."""

    state: StoredOptimizer
    live: WantedOptimizer
    keys: dict[str, Any]  # the key that it has for each name of `live`

    @staticmethod
    def of(wanted: dict, path: Path, models: Mapping[Path, _Tensors]) -> _Asked:
        state = optimizers.read(tree.get(wanted, path), dotted(path))
        weights = {n: tuple(t.shape) for own in models.values() for n, t in own.items()}
        shapes = {key: _shape(state.state.get(key, {}), weights.get(key)) for key in state.members}
        listed = [name for group in state.groups for name in group.get("param_names", ())]
        stated = optimizers.stated_names(state) if len(set(listed)) == len(listed) else None
        called = stated or {key: f"#{key}" for key in shapes}
        plain = names.plain_names(called.values(), state.where)
        called = {key: plain[name] for key, name in called.items()}
        groups = tuple(tuple(called[key] for key in g.get("params", ())) for g in state.groups)
        live = WantedOptimizer(
            groups if state.grouped else None,
            {called[key]: shape for key, shape in shapes.items()},
            frozenset(called[key] for key in shapes if key not in state.state),
            homes=_homes(called.values(), models),
            has_names=stated is not None,
        )
        return _Asked(state, live, {name: key for key, name in called.items()})

    def offered(self, named: Named, label: str) -> Iterator[tuple[str, Found]]:
        """The stored values, under the dotted keys by which the program asks for them."""
        stored = named.stored
        if stored.state and not self.state.state:
            cause = (
                "the optimizer's state dict is empty, and dcp.load fills only the tensors that it "
                "is given."
            )
            raise MismatchError(cause, GET_STATE_DICT, stored.where)
        for name, values in stored.state.items():
            for at, value in flattened(optimizers.unboxed(values)):
                found = Found(join(label, "state", str(named.labels[name]), dotted(at)), value)
                yield dotted(("state", self.keys[name], *at)), found
        owners: Any = range(len(self.state.groups))
        groups, members = self.state.groups, self.live.groups
        if members is None:  # the flat form asks for the settings of each parameter
            owners, members = self.keys.values(), tuple((name,) for name in self.keys)
            groups = [next(g for g in groups if key in g["params"]) for key in owners]
        if (sources := group_settings.group_sources(stored, members)) is None:
            raise group_settings.ungrouped(stored)
        group_settings.require_same_decay(stored, sources, groups)
        for number, (owner, own, saved) in enumerate(zip(owners, groups, sources)):
            settings = group_settings.settings_of(stored, saved, number)
            # No other stage can be asked, so only this one's own settings can show them alike.
            is_stage = named.has_lost_stages and named.unexpected
            if is_stage and settings and not same(_as_built(settings), _as_built(own, settings)):
                raise group_settings.lost_stages(stored)
            for key, value in settings.items():
                yield f"param_groups.{owner}.{key}", Found(join(label, "param_groups", key), value)
        for at, value in flattened(stored.extras | {"state": stored.loose}):
            yield dotted(at), Found(join(label, dotted(at)), value)


def _shape(state: Mapping[Any, Any], weight: Shape | None) -> Shape | None:
    """A parameter has the shape of its largest piece of state, or else of its weight."""
    sizes = [tuple(value.shape) for value in state.values() if torch.is_tensor(value)]
    return max(sizes, key=lambda shape: (len(shape), shape), default=weight)


def _homes(members: Collection[str], models: Mapping[Path, _Tensors]) -> dict[Path, dict[str, str]]:
    """Of twins, such as a model and its average, the state dict does not say which is trained."""
    found = {path: {name: name for name in members if name in own} for path, own in models.items()}
    most = max(map(len, found.values()), default=0)
    return {path: own for path, own in found.items() if own and len(own) == most}


def _as_built(group: Mapping[str, Any], like: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A group's settings before any scheduler changed its rate."""
    kept = {key: v for key, v in group.items() if key in (like or group) and key != "initial_lr"}
    return kept | {"lr": group.get("initial_lr", group.get("lr"))}
