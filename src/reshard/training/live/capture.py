"""Live state as the tree that is stored: this rank's parts of tensors, and values."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch import nn

from reshard.core import tree
from reshard.core.equality import same
from reshard.core.errors import MismatchError, UnsupportedError, listing
from reshard.core.lazy import LazyTensor
from reshard.core.team import Team
from reshard.core.tree import Path, dotted
from reshard.core.values import Elsewhere, RankValues
from reshard.naming import evidence, groups, optimizers
from reshard.naming.evidence import Evidence
from reshard.naming.names import join
from reshard.offline.checkpoint import Checkpoint
from reshard.training.layouts.local import Local, is_sparse
from reshard.training.layouts.subclass import Wrapper
from reshard.training.layouts.tensors import is_distributed, local_of, tie_key
from reshard.training.live import (
    census,
    layout_notes,
    objects,
    roles,
    shard_state,
    transformers_models,
)
from reshard.training.live.entries import Entries, Weights
from reshard.training.live.fingerprints import bits
from reshard.training.live.holders import Holder, Scope
from reshard.training.live.live_optimizers import LiveOptimizer, Parameter
from reshard.training.live.models import Slot
from reshard.training.live.objects import is_stateful
from reshard.training.live.per_rank import PerRank
from reshard.training.live.roles import Roles
from reshard.training.transport.teams import position_in

#: A rank's pickled `Shared`, and the names in `shards=` that it does not have.
Summary = tuple[bytes, set[str]]


@dataclass
class Shared:
    """What joins the tree once the ranks' have been merged, since each stage has only its own."""

    #: Each optimizer's groups. Until they are merged, each has its position in front.
    groups: dict[Path, list] = field(default_factory=dict)
    #: Each model's module versions, and each optimizer's model.
    evidence: dict[Path, Evidence] = field(default_factory=dict)

    def into(self, root: object, only: Shared | None = None) -> tree.Node:
        """The tree with these, or with those at the paths of `only`."""

        def as_lazy(value: object) -> object:
            return local_of(value, "a setting").lazy() if torch.is_tensor(value) else value

        for path in (only or self).groups:
            merged = tree.map_leaves(self.groups[path], as_lazy)
            root = tree.replaced(root, (*path, "param_groups"), merged)
        for path in (only or self).evidence:
            try:
                node = tree.get(root, path)
            except LookupError:  # only other ranks have the entry
                node = {}
            root = tree.replaced(root, path, self.evidence[path].on(node))
        return root


class Stepped(IntEnum):
    """What an optimizer changes. The lower, the likelier it is to change outside `step()` too."""

    UNANNOUNCED = 0  # known to: by a replayed CUDA graph, or in an embedding's forward pass
    PARAMETER = 1
    STATE = 2


@dataclass
class Captured:
    """Tensors in the tree are `Local`s until `to_lazy` has been applied."""

    tree: Any = None
    shared: Shared = field(default_factory=Shared)
    roles: Roles = field(default_factory=Roles)
    unused_shards: set[str] = field(default_factory=set)
    stepped: dict[Local, Stepped] = field(default_factory=dict)


def capture(entries: Entries, team: Team, is_source: bool = False) -> Captured:
    """The first rank records the architecture. It may lack a source, so of that all ranks do."""
    taking = _Capture(entries, team, is_source or team.rank == 0)
    # A data loader draws a seed if asking for its state is what starts it.
    with torch.random.fork_rng(devices=[]):
        before = torch.get_rng_state()
        found = {}
        for path in entries.paths:
            found[path] = taking.entry(path)
            if path in entries.stateful or path in entries.per_rank:
                torch.set_rng_state(before)
    root = _placed(entries.state, (), found)
    for path in sorted(entries.nested, key=len):
        root = tree.replaced(root, path, found[path])
    taking.result.tree, taking.result.roles = root, roles.of(entries, root)
    taking.result.unused_shards = entries.declared.unused
    return taking.result


def to_lazy(
    root: object,
    convert: Callable[[Local, str], LazyTensor] = lambda local, label: local.lazy(label),
    skip_meta: bool = False,
) -> object:
    """The tree with lazy tensors for its `Local`s. A tie stays one object.

    A tensor on the meta device is an error, or with `skip_meta` one that other ranks hold.
    """
    made: dict[Local, LazyTensor] = {}

    def once(leaf: object, name: str) -> object:
        if not isinstance(leaf, Local):
            return leaf
        if (found := made.get(leaf)) is None:
            found = made[leaf] = convert(_with_data(leaf, name, skip_meta), name)
        return found

    return tree.map_named(root, once)


def _with_data(local: Local, name: str, skip_meta: bool) -> Local:
    if not (local.parts and local.parts[0].view.is_meta):
        return local
    if skip_meta:
        return Local(local.shape, local.dtype, (), local.is_spread)
    raise UnsupportedError(
        f"{name} is on the meta device, so it has no values.",
        "Load or initialise the model first.",
    )


def _placed(node: tree.Node, path: Path, found: dict[Path, Any]) -> object:
    if path in found:
        return found[path]
    node = node if tree.is_container(node) else dict(node)
    return tree.rebuilt(node, [(k, _placed(v, (*path, k), found)) for k, v in tree.children(node)])


class _Capture:
    def __init__(self, entries: Entries, team: Team, describes: bool) -> None:
        self._entries, self._team, self._describes = entries, team, describes
        self._locals: dict[Hashable, Local] = {}
        self.result = Captured()

    def entry(self, path: Path) -> Any:
        entries = self._entries
        if path in entries.weights:
            return self._weights(entries.weights[path], path)
        if path in entries.optimizers:
            return self._optimizers(entries.optimizers[path], path)
        if path in entries.tensors:
            return self._slot(entries.tensors[path])
        if path in entries.stateful:
            return self._value(_state_of(entries.stateful[path]), path)
        return self._value(
            (entries.per_rank if path in entries.per_rank else entries.values)[path], path
        )

    def _slot(self, slot: Slot) -> Local:
        if (local := self._locals.get(key := (slot.key, slot.declared))) is None:
            local = self._locals[key] = slot.carve(slot.tensor)
        return local

    def _value(self, node: object, path: Path) -> tree.Node:
        """A copy of any value, so that later changes to it are not saved."""
        if isinstance(node, str | int | float | bytes | LazyTensor) or node is None:
            return node
        if isinstance(node, torch.Tensor):
            place = self._entries.declared.find(dotted(path[:-1]), str(path[-1]))
            return self._slot(Slot(dotted(path), node, declared=place))
        if isinstance(node, PerRank):
            return self._per_rank(node, path)
        if isinstance(node, Checkpoint):
            node = dict(node)
        if tree.is_flat(node):
            return copy.copy(node)
        if tree.is_container(node):
            pairs = [(key, self._value(child, (*path, key))) for key, child in tree.children(node)]
            return tree.rebuilt(node, pairs)
        try:
            return copy.deepcopy(node)
        except Exception as error:
            raise UnsupportedError(
                f"{dotted(path)} holds a {type(node).__name__} that cannot be pickled ({error}).",
                "Leave it out of the state, or save plain data in its place.",
            ) from error

    def _per_rank(self, marked: PerRank, path: Path) -> RankValues:
        rank, size = self._team.rank, self._team.size
        if marked.group is not None:
            rank, size = position_in(marked.group)
        holder = self._entries.marked.get(path)
        if holder is None and is_stateful(marked.value):  # it lies inside another's state dict
            holder = Holder(marked.value, Scope())
        value = marked.value if holder is None else holder.state_dict()
        if any(is_distributed(leaf) for _, leaf in tree.leaves(value)):
            raise UnsupportedError(
                f"The PerRank at {dotted(path)!r} holds a distributed tensor.",
                "Take it out of the PerRank: its shards are saved as one tensor.",
            )
        values = RankValues([Elsewhere] * size)
        values[rank] = self._value(value, path)
        return values

    def _weights(self, weights: Weights, path: Path) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for hooked in weights.hooked:
            hooked.require_whole()
        for name, item in weights.items():
            if isinstance(item, Slot):
                value = self._slot(item)
            else:
                value = item.get_extra_state() if isinstance(item, nn.Module) else item
                value = self._value(value, (*path, name))
            _put(found, name, value, path)
        versions = {name: facts for one in weights.models for name, facts in one.versions.items()}
        said = evidence.of(weights.mapping).stamped(versions)
        if self._describes:
            said = transformers_models.described(weights, said, self._entries.weights.values())
        self.result.shared.evidence[path] = said
        order = weights.mapping or [name for model in weights.models for name in model.slots]
        return {name: found[name] for name in order if name in found} | found

    def _optimizers(self, live: list[LiveOptimizer], path: Path) -> dict[str, Any]:
        found: dict[str, Any] = {"state": {}}
        self.result.shared.groups[path] = []
        if len(self._entries.weights) > 1 and len(homes := census.homes(live, self._entries)) == 1:
            self.result.shared.evidence[path] = Evidence(model=dotted(*homes))
        stepped, renormed = self.result.stepped, _renormed(self._entries)
        for one in live:
            keyed = shard_state.Keyer(one)
            is_graphed = any(group.get("capturable") for group in one.optimizer.param_groups)
            of_state = Stepped.UNANNOUNCED if is_graphed else Stepped.STATE
            for parameter, state in one.states():
                for name, slot in parameter.slots.items():
                    is_quiet = not is_graphed and slot not in renormed
                    stepped[self._slot(slot)] = (
                        Stepped.PARAMETER if is_quiet else Stepped.UNANNOUNCED
                    )
                    if state and parameter.has_state_here:
                        at = *path, "state", name
                        values = dict(self._state(keyed, parameter, slot, state, at))
                        _put(found["state"], name, optimizers.unboxed(values), path)
                        stepped |= {v: of_state for v in values.values() if isinstance(v, Local)}
            self.result.shared.groups[path] += enumerate(_groups(one))
            for key, value in _beside_parameters(one):
                holder = found["state"] if len(key) == 2 else found
                _put(holder, key[-1], self._value(value, (*path, *key)), path)
        return found

    def _state(
        self, keyed: shard_state.Keyer, parameter: Parameter, slot: Slot, state: Mapping, path: Path
    ) -> Iterator[tuple[Any, Any]]:
        for key, value in layout_notes.of_parameter(state, parameter.tensor).items():
            leaves = () if isinstance(value, torch.Tensor) else tree.leaves(value)
            if leaves and any(objects.holds_trained(leaf) for _, leaf in leaves):
                raise UnsupportedError(
                    f"{dotted((*path, key))} holds a module or an optimizer, which a load could "
                    "only replace with a copy.",
                    "Keep it in an attribute of the optimizer, where it is filled in place.",
                )
            if is_sparse(value):
                raise UnsupportedError(
                    f"{dotted((*path, key))} is a sparse tensor, which reshard cannot save.",
                    "Replace it in optimizer.state with its to_dense(). SGD keeps a dense "
                    "momentum dense, even with sparse gradients.",
                )
            is_alike = parameter.is_laid_out_alike(key, value)
            if not is_alike and getattr(value, "ndim", None) != 0 and slot.is_split:
                value = keyed(value, key, parameter, slot)
            if is_alike:
                local = slot.carve(value)
            elif isinstance(value, torch.Tensor):
                local = local_of(value, dotted((*path, key)))
                if parameter.is_flat:  # one step count for all of the unit's names
                    local = self._locals.setdefault(tie_key(value, slot.name), local)
            else:
                yield key, self._value(value, (*path, key))
                continue
            yield key, local


def _renormed(entries: Entries) -> set[Slot | None]:
    """The weights of embeddings with a `max_norm`, whose rows a forward pass rewrites."""
    return {
        model.slots.get(join(name, "weight"))
        for weights in entries.weights.values()
        for model in weights.models
        for name, module in model.modules.items()
        if vars(module).get("max_norm") is not None
    }


def _groups(live: LiveOptimizer) -> Iterator[dict[str, Any]]:
    own = live.custom["param_groups"] if live.custom else live.optimizer.param_groups
    for group, names in zip(own, live.names):
        saved = tree.map_leaves(optimizers.settings(group), _on_host)
        yield saved | {key: list(names) for key in optimizers.MEMBER_KEYS if key in group}


def _on_host(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    return copy.deepcopy(value)


def _beside_parameters(live: LiveOptimizer) -> Iterator[tuple[Path, Any]]:
    """What some optimizers keep under no parameter: in their state, or next to it."""
    beside = optimizers.extras_of(live.holder.state_dict())
    beside = layout_notes.of_object({"state": live.loose} | beside, live.holder.parameters)
    yield from ((("state", key), value) for key, value in beside["state"].items())
    yield from (((key,), value) for key, value in beside.items() if key != "state")


def _state_of(holder: Holder) -> object:
    saved = holder.state_dict()
    return layout_notes.of_object(saved, holder.parameters) if holder.optimizers else saved


def _put(found: dict, name: object, value: object, path: Path) -> None:
    if name in found and not _are_copies(found[name], value):
        raise MismatchError(
            f"Two members of the list {dotted(path)!r} both have {name}, with different values.",
            "A list is merged by name, as pipeline chunks are. Keep the copies of a tied weight "
            "equal, and give independent models or optimizers a key each.",
        )
    found.setdefault(name, value)


def _are_copies(a: object, b: object) -> bool:
    """The first and the last chunk of a pipeline may each hold their own tied embedding."""
    if isinstance(a, Local) and isinstance(b, Local):
        return a is b or _hold_the_same(a, b)
    if not (tree.is_container(a) and tree.is_container(b)):
        return same(a, b)
    ours, theirs = dict(tree.children(a)), dict(tree.children(b))
    return ours.keys() == theirs.keys() and all(_are_copies(ours[k], theirs[k]) for k in ours)


def _hold_the_same(a: Local, b: Local) -> bool:
    """On this rank, bit for bit. Tensors on the meta device are dealt with by `to_lazy`."""
    if (type(a), a.shape, a.dtype, a.boxes) != (type(b), b.shape, b.dtype, b.boxes):
        return False
    if isinstance(a, Wrapper) and isinstance(b, Wrapper):
        return same(a.context, b.context) and _are_copies(a.inner, b.inner)
    return all(
        x.is_meta == y.is_meta and (x.is_meta or torch.equal(bits(x), bits(y).to(x.device)))
        for (_, x), (_, y) in zip(a.parts, b.parts)
    )


def summary(captured: Captured) -> Summary:
    """What rank 0 needs from each rank for `merge`."""
    return pickle.dumps(captured.shared), captured.unused_shards


def merge(summaries: list[Summary], replicas: str = "equal") -> Shared:
    require_used([unused for _, unused in summaries])
    merged = Shared()
    for packed in dict.fromkeys(packed for packed, _ in summaries):
        own: Shared = pickle.loads(packed)
        for path, found in own.groups.items():
            merged.groups.setdefault(path, []).extend(found)
        for path, said in own.evidence.items():
            merged.evidence[path] = merged.evidence.get(path, said).stamped(said.metadata)
    remedy = 'Keep the settings alike on all ranks, or pass replicas="first".'
    for path, found in merged.groups.items():
        merged.groups[path] = groups.joined(found, dotted(path), remedy, replicas == "first")
    return merged


def require_used(unused: list[set[str]]) -> None:
    """Refuse a name in `shards=` that is nobody's. A rank may be given other ranks' names too."""
    if strays := set.intersection(*unused):
        raise MismatchError(
            f"shards= names {listing(sorted(strays))}, which the state does not have.",
            "Use a tensor's name in its model, with or without the entry's key in front.",
        )
