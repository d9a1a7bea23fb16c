"""Finding the model and the optimizer in a stored tree, when there is no target to match."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from reshard.core import dtypes, names, optimizers, tree
from reshard.core.errors import DamageError, MismatchError, ReshardError, listing, printable
from reshard.core.lazy import LazyTensor
from reshard.core.tree import Path
from reshard.core.values import Deferred, Opaque, RankValues

# Keys under which people keep weights.
_MODEL_KEYS = frozenset({"model", "state_dict", "model_state_dict", "params", "weights"})


@dataclass(frozen=True)
class StoredModel:
    path: Path
    #: Each name as stored, with its path in the tree and its value, which is mostly a tensor.
    members: dict[str, tuple[Path, Any]]
    #: The leading segments that `at=` took off flat dotted keys.
    prefix: str = ""

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        found = self.members.items()
        return {name: value for name, (_, value) in found if isinstance(value, LazyTensor)}

    @property
    def label(self) -> str:
        return names.join(tree.dotted(self.path), self.prefix)


def opened(node: Any) -> Any:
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
    sizes = [sum(map(_weight, model.tensors.values())) for model in found]
    _raise_unreadable(root, hints=needs_hints, any_cause=not found)
    if not found:
        return StoredModel((), {})
    best = found[sizes.index(max(sizes))]
    outside = [m for m in found if m is not best and not _is_named(best) and _is_named(m)]
    rivals = [m for m in found if m is best or _is_copy(m, best)] + outside
    if len(rivals) > 1 or 2 * max(sizes) <= sum(sizes):
        labels = list(dict.fromkeys(f'"{m.label}"' for m in (rivals if rivals[1:] else found)))
        raise MismatchError(
            f"{printable(where)}: several entries could be the model: {listing(labels)}.\n"
            f"Choose one with at={labels[0]} (--at on the command line), or take the tree as "
            "stored (--as-is)."
        )
    return best


def find_optimizers(root: dict, at: str | None, where: str) -> list[Path]:
    if at is None:
        return list(optimizers.find(root))
    path, node, rest = _descend(root, at)
    if found := ([] if rest else list(optimizers.find(node, path))):
        return found
    known = listing(f'"{tree.dotted(path)}"' for path in optimizers.find(root))
    raise MismatchError(
        f'{printable(where)}: there is no optimizer at "{printable(at)}".\n'
        + (f"Choose one of {known}." if known else "The checkpoint has none; leave it out of at=.")
    )


def without(node: Any, paths: list[Path]) -> Any:
    """The tree less some of its nodes, and less the containers that this leaves empty."""
    if () in paths:
        return {}
    below: dict[Any, list[Path]] = {}
    for path in paths:
        below.setdefault(path[0], []).append(path[1:])
    pairs = [(k, without(v, below[k]) if k in below else v) for k, v in tree.children(node)]
    return tree.rebuilt(node, [(k, v) for k, v in pairs if k not in below or v])


def _is_branch(node: Any) -> bool:
    return tree.is_container(node) and not (
        isinstance(node, RankValues) or optimizers.is_optimizer(node)
    )


def _is_extra_state(key: Any) -> bool:
    return isinstance(key, str) and key.endswith(names.EXTRA_STATE)


def _is_named(model: StoredModel) -> bool:
    return not _MODEL_KEYS.isdisjoint(model.path)


def _weight(tensor: LazyTensor) -> int:
    """A vector of bytes is a random generator's state, which can outweigh a small model."""
    return 1 if tensor.ndim == 1 and tensor.dtype == dtypes.UINT8 else max(tensor.nbytes, 2)


def _is_copy(other: StoredModel, best: StoredModel) -> bool:
    """Whether `other` has a twin for most of `best`, whatever its dtypes and its prefix."""
    twins = Counter(tensor.shape for tensor in other.tensors.values())
    shared = total = 0
    for tensor in best.tensors.values():
        total += _weight(tensor)
        if twins[tensor.shape] > 0:
            twins[tensor.shape] -= 1
            shared += _weight(tensor)
    return 2 * shared > total


def _mappings(node: Any, path: Path) -> Iterator[StoredModel]:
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


def _is_nested_model(node: Any) -> bool:
    """Whether this is a model with one dict for each module, in place of dotted names."""
    return isinstance(node, dict) and all(
        isinstance(leaf, LazyTensor) and (len(path) == 1 or "." not in str(path[-1]))
        for path, leaf in tree.leaves(node)
    )


def _own_members(node: dict, path: Path) -> dict[str, tuple[Path, Any]]:
    """The weights in a dict that may hold other entries too, as torchtitan's root does."""

    def belongs(key: str, value: Any) -> bool:
        if isinstance(value, LazyTensor) or _is_extra_state(key):
            return True
        if isinstance(value, dict):
            return False
        is_record = isinstance(value, Opaque) and value.name.startswith("torch._utils.")
        return "." in key or is_record or (bool(path) and path[-1] in _MODEL_KEYS)

    return {k: ((*path, k), v) for k, v in node.items() if isinstance(k, str) and belongs(k, v)}


def _flattened(node: Any, path: Path, prefix: str) -> Iterator[tuple[str, tuple[Path, Any]]]:
    for key, child in tree.children(node):
        name = names.join(prefix, str(key))
        if _is_branch(child) and not _is_extra_state(key) and any(tree.tensors(child)):
            yield from _flattened(child, (*path, key), name)
        elif not optimizers.is_optimizer(child):
            yield name, ((*path, key), child)


def _raise_unreadable(node: Any, hints: bool, any_cause: bool) -> None:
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
    path, node, prefix = _descend(root, at)
    if isinstance(node, Deferred):
        node = node.value()
    members = _own_members(node, ()) if not at else {}
    if not members and not optimizers.is_optimizer(node):
        flat = list(_flattened(node, path, ""))
        members = dict(flat)
        if len(members) < len(flat):
            twice = [name for name, n in Counter(name for name, _ in flat).items() if n > 1]
            raise MismatchError(
                f'{printable(where)}: in "{printable(at)}", both a dotted key and a nested one '
                f"are called {listing(twice)}.\nTake the tree as stored (--as-is)."
            )
    if prefix:
        members = _under(members, prefix, where)
    model = StoredModel(path, members, prefix)
    if not model.tensors:
        _raise_unreadable({name: value for name, (_, value) in members.items()}, True, True)
        known = listing(f'"{m.label}"' for m in _mappings(root, ()) if m.tensors)
        raise MismatchError(
            f'{printable(where)}: there are no weights at "{printable(at)}".\n'
            + (f"There are tensors at {known}." if known else "The checkpoint holds none.")
        )
    return model


def _under(members: dict[str, Any], prefix: str, where: str) -> dict[str, Any]:
    """The members whose names start with `prefix`, as stored or else without their wrappers."""
    start = f"{prefix}."
    if not any(name.startswith(start) for name in members):
        members = {new: members[old] for old, new in names.plain_names(members, where).items()}
    return {name[len(start) :]: v for name, v in members.items() if name.startswith(start)}


def _descend(node: Any, at: str) -> tuple[Path, Any, str]:
    """Follow a dotted path as far as it goes: the keys taken, the node reached, and the rest."""
    path: Path = ()
    while at:
        steps = [(k, v) for k, v in tree.children(node) if f"{at}.".startswith(f"{k}.")]
        steps = [(k, v) for k, v in steps if tree.is_container(v) or isinstance(v, Deferred)]
        if not steps:
            break
        key, node = max(steps, key=lambda step: len(str(step[0])))
        path, at = (*path, key), at[len(str(key)) + 1 :]
        node = node.value() if isinstance(node, Deferred) else node
    return path, node, at
