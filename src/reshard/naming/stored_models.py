"""Finding the model and the optimizer in a stored tree, when there is no target to match."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from reshard.core import dtypes, tree
from reshard.core.errors import (
    DamageError,
    MismatchError,
    ReshardError,
    UnsupportedError,
    listing,
)
from reshard.core.lazy import LazyTensor
from reshard.core.tree import Path
from reshard.core.values import Deferred, Opaque, RankValues
from reshard.naming import lookup, names, optimizers
from reshard.naming.copies import Copies, refusal
from reshard.naming.lookup import Found

# Keys under which people keep weights.
_MODEL_KEYS = frozenset({"model", "state_dict", "model_state_dict", "params", "weights"})


class SeveralModels(MismatchError):
    """No one entry is the model."""

    #: The dotted paths of those that could be.
    rivals: Sequence[str] = ()


class SeveralNetworks(SeveralModels):
    """One is larger than the others, as in a GAN, and nothing else says that it is the model."""


@dataclass(frozen=True)
class StoredModel:
    path: Path
    #: Each name as stored, with its path in the tree and its value, which is mostly a tensor.
    members: dict[str, tuple[Path, Any]]
    #: The leading segments that `at=` took off flat dotted keys.
    prefix: str = ""

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        """For one that differs by rank, the first rank's: it has a size, though no one value."""
        found = ((name, lookup.first_rank(value)) for name, (_, value) in self.members.items())
        return {name: value for name, value in found if isinstance(value, LazyTensor)}

    @property
    def label(self) -> str:
        return names.join(tree.dotted(self.path), self.prefix)


def opened(node: object) -> tree.Node:
    """The tree with those deferred values read that may hide a model or an optimizer.

    One that cannot be read stays deferred, to fail when it is needed.
    """
    if isinstance(node, Deferred):
        try:
            return opened(node.value())
        except ReshardError:
            return node
    if not _is_branch(node):
        return node
    pairs = tree.children(node)
    return tree.rebuilt(node, [(k, v if _is_extra_state(k) else opened(v)) for k, v in pairs])


def find_model(root: dict, at: str | None, where: str, needs_hints: bool) -> StoredModel:
    """The mapping of tensors that holds most of the bytes outside any optimizer."""
    if at is not None:
        return _model_at(root, at, where)
    found = [model for model in _mappings(root, ()) if model.tensors]
    sizes = _sizes(found)
    _raise_unreadable(root, hints=needs_hints, any_cause=not found)
    if not found:
        return StoredModel((), {})
    best = found[sizes.index(max(sizes))]
    outside = [m for m in found if m is not best and not _is_named(best) and _is_named(m)]
    rivals = [m for m in found if m is best or _is_copy(m, best.tensors.values())] + outside
    if len(rivals) > 1 or 2 * max(sizes) <= sum(sizes):
        raise _several(SeveralModels, rivals if rivals[1:] else found, where)
    _require_whole(best, found, where)
    networks = [model for model in found if _is_network(model)]
    if best.path or not _is_network(best):
        networks += [best] * (not _is_network(best))
        if (rivals := [m for m in networks if _is_named(m) == _is_named(best)])[1:]:
            raise _several(SeveralNetworks, rivals, where)
    return best


def _sizes(found: list[StoredModel]) -> list[int]:
    """Beside a network that is called the model, a queue or a history counts for nothing."""
    is_told = any(_is_named(model) and _is_network(model) for model in found)
    return [
        sum(map(_weight, model.tensors.values()))
        if not is_told or _is_named(model) or _is_network(model)
        else 0
        for model in found
    ]


def _several(kind: type[SeveralModels], rivals: list[StoredModel], where: str) -> SeveralModels:
    labels = list(dict.fromkeys(model.label for model in rivals))
    shown = [f'"{label}"' for label in labels]
    error = kind(
        f"several entries could be the model: {listing(shown)}.",
        f"Choose one with at={shown[0]} (--at on the command line), or keep all entries as they "
        "are stored (--as-is).",
        where,
    )
    error.rivals = labels
    return error


def _require_whole(best: StoredModel, found: list[StoredModel], where: str) -> None:
    """An entry that is called a model may hold several, or its parts: an encoder and a decoder."""
    depth = max((at + 1 for at, key in enumerate(best.path) if key in _MODEL_KEYS), default=0)
    whole = best.path[:depth]
    parts = [f'"{model.label}"' for model in found if model.path[:depth] == whole]
    if 0 < depth < len(best.path) and len(parts) > 1:
        raise MismatchError(
            f'"{tree.dotted(whole)}" holds weights in several parts: {listing(parts)}.',
            f'Take them all with at="{tree.dotted(whole)}" (--at on the command line), or choose '
            "one of them.",
            where,
        )


def networks(root: object, keys: Collection[str] = ()) -> list[StoredModel]:
    """Every mapping of weights, and any of tensors that has one of these keys."""
    found = (model for model in _mappings(root, ()) if model.tensors)
    return [model for model in found if _is_network(model) or model.label in keys]


def copies_of(root: object, tensors: Iterable[object]) -> list[str]:
    """The labels of the mappings that have a twin for most of these tensors, their own included."""
    own = [tensor for tensor in tensors if isinstance(tensor, LazyTensor)]
    return [model.label for model in _mappings(root, ()) if _is_copy(model, own)]


def find_optimizers(root: dict, at: str | None, where: str) -> list[Path]:
    if at is None:
        return list(optimizers.find(root))
    place = lookup.by_dotted(root, at)
    if place and not place.prefix and (found := list(optimizers.find(place.node, place.path))):
        return found
    known = listing(f'"{tree.dotted(path)}"' for path in optimizers.find(root))
    raise MismatchError(
        f'there is no optimizer at "{at}".',
        (f"Choose one of {known}." if known else "The checkpoint has none; leave it out of at=."),
        where,
    )


def without(node: object, paths: list[Path]) -> tree.Node:
    """The tree less some of its nodes, and less the containers that this leaves empty."""
    if () in paths:
        return {}
    below: dict[Any, list[Path]] = {}
    for path in paths:
        below.setdefault(path[0], []).append(path[1:])
    pairs = [(k, without(v, below[k]) if k in below else v) for k, v in tree.children(node)]
    if not isinstance(node, dict) and any(k not in below or v for k, v in pairs):
        return tree.rebuilt(node, pairs)  # the others keep their positions
    return tree.rebuilt(node, [(k, v) for k, v in pairs if k not in below or v])


def _is_branch(node: object) -> bool:
    return tree.is_container(node) and not (
        isinstance(node, RankValues) or optimizers.is_optimizer(node)
    )


def _is_extra_state(key: object) -> bool:
    return isinstance(key, str) and key.endswith(names.EXTRA_STATE)


def _is_one_value(key: object, node: object) -> bool:
    """Whether a module saved this container under one name, as a metric does its samples."""
    if _is_extra_state(key):
        return True
    has_dicts = any(isinstance(item, dict) for _, item in tree.children(node))
    return isinstance(key, str) and "." in key and not (isinstance(node, dict) or has_dicts)


def _is_named(model: StoredModel) -> bool:
    return not _MODEL_KEYS.isdisjoint(model.path)


def _is_network(model: StoredModel) -> bool:
    """A table of results, or a batch of noise, is none."""
    tensors = model.tensors.items()
    return any(t.ndim > 1 and ("." in name or name.endswith("weight")) for name, t in tensors)


def _weight(tensor: LazyTensor) -> int:
    """A vector of bytes is a random generator's state, which can outweigh a small model."""
    return 1 if tensor.ndim == 1 and tensor.dtype == dtypes.UINT8 else max(tensor.nbytes, 2)


def _is_copy(other: StoredModel, best: Iterable[LazyTensor]) -> bool:
    """Whether `other` has a twin for most of `best`, whatever its dtypes and its prefix."""
    twins = Counter(tensor.shape for tensor in other.tensors.values())
    shared = total = 0
    for tensor in best:
        total += _weight(tensor)
        if twins[tensor.shape] > 0:
            twins[tensor.shape] -= 1
            shared += _weight(tensor)
    return 2 * shared > total


def _mappings(node: object, path: Path) -> Iterator[StoredModel]:
    if not _is_branch(node):
        return
    if path and path[-1] in _MODEL_KEYS and _is_nested_model(node):
        yield StoredModel(path, dict(_flattened(node, path, "")))
        return
    own = _own_members(node, path) if isinstance(node, dict) else {}
    yield StoredModel(path, own)
    for key, child in tree.children(node):
        if key not in own:
            yield from _mappings(child, (*path, key))


def _is_nested_model(node: object) -> bool:
    """Whether this is a model with one dict for each module, in place of dotted names."""
    return isinstance(node, dict) and all(
        isinstance(leaf, LazyTensor) and (len(path) == 1 or "." not in str(path[-1]))
        for path, leaf in tree.leaves(node)
    )


def _own_members(node: dict, path: Path) -> dict[str, tuple[Path, Any]]:
    """The weights in a dict that may hold other entries too, as torchtitan's root does."""

    is_bare = all(isinstance(value, LazyTensor | Deferred | RankValues) for value in node.values())

    def belongs(key: str, value: object) -> bool:
        if isinstance(value, LazyTensor) or _is_extra_state(key):
            return True
        if isinstance(value, Deferred | RankValues) and is_bare:  # `checked_weights` decides
            return True
        if isinstance(value, dict):
            return False
        is_record = isinstance(value, Opaque) and value.name.startswith("torch._utils.")
        return "." in key or is_record or (bool(path) and path[-1] in _MODEL_KEYS)

    return {k: ((*path, k), v) for k, v in node.items() if isinstance(k, str) and belongs(k, v)}


def _flattened(node: object, path: Path, prefix: str) -> Iterator[tuple[str, tuple[Path, Any]]]:
    for key, child in tree.children(node):
        name = names.join(prefix, str(key))
        if _is_branch(child) and not _is_one_value(key, child) and any(tree.tensors(child)):
            yield from _flattened(child, (*path, key), name)
        elif not optimizers.is_optimizer(child):
            yield name, ((*path, key), child)


def _raise_unreadable(node: object, hints: bool, any_cause: bool) -> None:
    """An unreadable value may be the model, and then no smaller mapping must pass for it."""
    for key, child in tree.children(node) if _is_branch(node) else ():
        if isinstance(child, Deferred) and not _is_extra_state(key):
            try:
                child.value()
            except ReshardError as error:
                if (
                    any_cause
                    or key in _MODEL_KEYS
                    or (hints and not isinstance(error, DamageError))
                ):
                    raise
        _raise_unreadable(child, hints, any_cause)


def _model_at(root: dict, at: str, where: str) -> StoredModel:
    found = lookup.by_dotted(root, at) or Found(at, {})
    members = _own_members(found.node, ()) if not at else {}
    if not members and _is_branch(found.node):
        stored = found.stored_keys or {}
        flat = [
            (name, ((*found.path, stored.get(key, key), *below), value))
            for name, ((key, *below), value) in _flattened(found.node, (), "")
        ]
        members = dict(flat)
        if len(members) < len(flat):
            twice = [name for name, n in Counter(name for name, _ in flat).items() if n > 1]
            raise MismatchError(
                f'in "{at}", both a dotted key and a nested one are called {listing(twice)}.',
                "Take the tree as stored (--as-is).",
                where,
            )
    model = StoredModel(found.path, members, found.prefix)
    if not model.tensors:
        _raise_unreadable({name: value for name, (_, value) in members.items()}, True, True)
        known = listing(f'"{m.label}"' for m in _mappings(root, ()) if m.tensors)
        raise MismatchError(
            f'there are no weights at "{at}".',
            (f"There are tensors at {known}." if known else "The checkpoint holds none."),
            where,
        )
    return model


def checked_weights(
    members: Mapping[str, object], where: str, records: bool = False
) -> dict[str, Any]:
    """A model's members, read. Raises for a weight that is not one plain tensor.

    With `records`, one that is an `Opaque`, as quantized tensors are, may stay so.
    """
    found = {k: v if _is_extra_state(k) else tree.fetched(v) for k, v in members.items()}
    for name, value in found.items():
        record = None if records else _record_in(value)
        if _is_extra_state(name) or not (record or isinstance(value, RankValues)):
            continue
        if not any(isinstance(v, LazyTensor) for _, v in contents(value)):
            continue
        if isinstance(value, RankValues) or record is None:
            raise refusal(name, where)
        raise UnsupportedError(
            f"the weight {name} is a {record.name}, and not a plain tensor.",
            "Read it by its stored key from reshard.open(path), or leave it out of a conversion "
            "with drop= (--drop).",
            where,
        )
    return found


def itemised(weights: Mapping[str, Any]) -> dict[str, Any]:
    """With a name for each tensor of a list, for a format that holds no lists."""
    found: dict[str, Any] = {}
    for name, value in weights.items():
        is_list = isinstance(value, list | tuple) and not _is_extra_state(name)
        items = tree.leaves(value) if is_list and any(tree.tensors(value)) else [((), value)]
        found |= {names.join(name, tree.dotted(path)): item for path, item in items}
    return found


def _record_in(value: object) -> Opaque | None:
    """A quantized layer keeps its weight and its bias in a tuple."""
    if isinstance(value, Opaque):
        return value
    records = (leaf for _, leaf in tree.leaves(value) if isinstance(leaf, Opaque))
    return next((record for record in records if record.name.startswith("torch._utils.")), None)


def contents(node: object, read: bool = False) -> Iterator[tuple[Path, Any]]:
    """Each leaf of a tree and, within each record, those of what it would be built from.

    With `read`, deferred values are read too, and one that cannot be gives its error as a leaf.
    """
    seen: set[int] = set()
    waiting: list[tuple[Path, Any]] = [((), node)]
    while waiting:
        path, node = waiting.pop()
        if isinstance(node, Deferred) and read:
            try:
                waiting.append((path, node.value()))
            except ReshardError as error:
                yield path, error
        elif isinstance(node, Copies):
            waiting += [(path, copy) for copy in dict.fromkeys(node.held.values())]
        elif tree.is_container(node):
            waiting += [((*path, key), child) for key, child in tree.children(node)][::-1]
        else:
            yield path, node
            if isinstance(node, Opaque | Namespace | SimpleNamespace) and id(node) not in seen:
                seen.add(id(node))
                waiting += [(path, part) for part in _parts(node)]


def _parts(record: object) -> list[Any]:
    if isinstance(record, Opaque):
        return [record.args, record.state, record._kwargs, record._items, record._elements]
    return [vars(record)]
