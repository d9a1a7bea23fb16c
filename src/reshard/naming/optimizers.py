"""Stored optimizer state, in whichever of its forms, and its keys: ids or names."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import permutations
from math import prod
from typing import Any

from reshard.core import tree
from reshard.core.boxes import Shape
from reshard.core.equality import same
from reshard.core.errors import MismatchError, count, parsing
from reshard.core.lazy import LazyTensor
from reshard.core.values import Deferred, Opaque, RankValues
from reshard.naming import evidence

#: The keys of a group that list its members and are not settings.
MEMBER_KEYS = ("params", "param_names")


@dataclass(frozen=True)
class StoredOptimizer:
    where: str
    state: dict[Any, dict[Any, Any]]  # by id or by name
    groups: list[dict[str, Any]]  # without "params" where the files do not say who belongs
    #: False if settings were stored for each parameter, so that the groups are a reconstruction.
    grouped: bool = True
    extras: dict[Any, Any] = field(default_factory=dict)  # beside "state" and "param_groups"
    loose: dict[Any, Any] = field(default_factory=dict)  # in "state", but under no parameter
    #: True if the groups have their members from a framework's rule, and not from the files.
    is_assumed: bool = False

    @property
    def members(self) -> list[Any]:
        listed = [key for group in self.groups for key in group.get("params", ())]
        return list(dict.fromkeys([*listed, *self.state]))

    @property
    def by_name(self) -> bool:
        return all(isinstance(key, str) for key in self.members)

    @property
    def has_lost_stages(self) -> bool:
        """Stock DCP keeps the state of all pipeline stages, and each group setting of only one."""
        listed = {key for group in self.groups for key in group.get("params", self.state)}
        return any(values and key not in listed for key, values in self.state.items())

    @cached_property
    def vectors(self) -> set[Any]:
        """The kinds of state that are a matrix for no parameter."""
        found = [pair for values in self.state.values() for pair in values.items()]
        return {k for k, _ in found} - {k for k, v in found if getattr(v, "ndim", 0) > 1}

    def rekeyed(self, keys: Mapping[Any, Any]) -> StoredOptimizer:
        """With each parameter under its new key. Those that `keys` lacks are dropped."""
        groups = []
        for group in self.groups:
            groups.append(dict(group))
            if "params" in group:
                kept = [at for at, key in enumerate(group["params"]) if key in keys]
                groups[-1]["params"] = new = [keys[group["params"][at]] for at in kept]
                if len(group.get("param_names", ())) == len(group["params"]) > 0:
                    old = [group["param_names"][at] for at in kept]
                    named = all(isinstance(key, str) for key in new)
                    groups[-1]["param_names"] = list(new) if named else old
        state = {keys[key]: values for key, values in self.state.items() if key in keys}
        return replace(self, state=state, groups=groups)

    def as_tree(self) -> dict[str, Any]:
        state = {key: unboxed(values) for key, values in self.state.items()}
        return {"state": state | self.loose, "param_groups": self.groups, **self.extras}


def boxed(state: object) -> Any:
    """A parameter's state as a dict, which it is unless an optimizer keeps one bare value."""
    return state if isinstance(state, (dict, Mapping)) else {"": state}


def unboxed(state: Mapping[Any, Any]) -> Any:
    return state[""] if "" in state and len(state) == 1 else state


def is_count(key: object, shape: Sequence[int]) -> bool:
    """Whether state is the one number that torch's `load_state_dict` knows by name and never casts.

    Its shape cannot tell it from the state of a parameter, or a slice of one, with one element.
    """
    return key == "step" and prod(shape) == 1


def settings(group: Mapping[str, object]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in MEMBER_KEYS}


def extras_of(saved: Mapping[Any, Any]) -> dict[Any, Any]:
    """What an optimizer's state dict has beside its state and its groups."""
    return {key: value for key, value in saved.items() if key not in ("state", "param_groups")}


def is_optimizer(node: object) -> bool:
    if not isinstance(node, dict):
        return False
    if "param_groups" in node:  # DCP drops the empty "state" of a fresh optimizer
        return isinstance(node["param_groups"], list | tuple | dict | Deferred)
    flat = ("state.", "param_groups.")
    return all(isinstance(key, str) and key.startswith(flat) for key in node) and any(
        key.startswith(flat[1]) for key in node
    )


def find(node: object, path: tree.Path = ()) -> Iterator[tree.Path]:
    """The path of every optimizer in a tree."""
    if is_optimizer(node):
        yield path
        return
    for key, child in tree.children(node):
        if tree.is_container(child):
            yield from find(child, (*path, key))


def state_in(root: object) -> Iterator[LazyTensor]:
    """The tensors of every optimizer in a tree, also of one that is flattened or has no groups.

    Such a one shows by its `state`: each name there has the same kinds, some of one matrix's shape.
    """
    for path in find(root):
        yield from (tensor for _, tensor in tree.tensors(tree.get(root, path)))
    tables: dict[str, dict[str, dict[str, LazyTensor]]] = {}
    for path, tensor in tree.tensors(root):
        holder, _, rest = f".{tree.dotted(path)}".rpartition(".state.")
        name, _, kind = rest.rpartition(".")
        if name and not rest.startswith("."):
            tables.setdefault(holder, {}).setdefault(name, {})[kind] = tensor
    for table in tables.values():
        matrices = ([one.shape for one in own.values() if one.ndim > 1] for own in table.values())
        has_moments = any(len(set(shapes)) < len(shapes) for shapes in matrices)
        if has_moments and len({frozenset(own) for own in table.values()}) == 1:
            yield from (tensor for own in table.values() for tensor in own.values())


def read(node: dict, where: str) -> StoredOptimizer:
    """Interpret a node for which `is_optimizer` holds."""
    node = tree.fetched(node)
    with parsing(where, "optimizer state dict"):
        if "param_groups" not in node:
            return _from_flat(node, where)
        groups = node["param_groups"]
        if isinstance(groups, RankValues) or isinstance(node.get("state"), RankValues):
            raise MismatchError(
                "each rank saved a different optimizer, and nothing says how they fit together.",
                'Load the model alone, or pass replicas="first" to take the lowest rank\'s.',
                where,
            )
        groups = [dict(group) for _, group in tree.children(groups)]
        for group in groups:
            group.update({key: list(group[key]) for key in MEMBER_KEYS if key in group})
            if not all(isinstance(name, str) for name in group.get("param_names", ())):
                raise TypeError("param_names holds more than names")
            if any(map(tree.is_container, group.get("params", ()))):
                raise TypeError("params holds more than ids and names")
        # DCP turns integer keys into strings, but leaves the ids in the groups alone.
        ids = {str(key): key for group in groups for key in group.get("params", ())}
        state = {ids.get(key, key): values for key, values in node.get("state", {}).items()}
        loose = _loose(state, set(ids.values()))
        state = {key: dict(boxed(v)) for key, v in state.items() if key not in loose}
        is_assumed = evidence.of(node).groups == evidence.ASSUMED
        return StoredOptimizer(where, state, groups, True, extras_of(node), loose, is_assumed)


def _loose(state: dict, listed: Collection[object]) -> dict:
    """What belongs to no parameter. Stock DCP leaves other stages' names out of the groups."""
    kinds = [
        values.keys() for key, values in state.items() if key in listed and isinstance(values, dict)
    ]
    by_name = all(isinstance(key, str) for key in listed)

    def is_parameters(key: object, values: object) -> bool:
        if not isinstance(values, dict) or key in listed or not listed:
            return isinstance(values, dict) or key in listed
        if not by_name:
            return not isinstance(key, str | tuple)
        return isinstance(key, str) and ("." in key or values.keys() in kinds)

    return {key: values for key, values in state.items() if not is_parameters(key, values)}


def _from_flat(node: dict[str, Any], where: str) -> StoredOptimizer:
    """`flatten_optimizer_state_dict`: keys are `state.NAME.KEY` and `param_groups.NAME.KEY`."""
    by_name: dict[str, dict[str, Any]] = {}
    for key, value in node.items():
        if key.startswith("param_groups."):
            name, _, setting = key.removeprefix("param_groups.").rpartition(".")
            by_name.setdefault(name, {})[setting] = value
    entries = []
    for key, value in node.items():
        if key.startswith("state."):
            parts = key.split(".")[1:]
            known = (n for n in range(len(parts) - 1, 0, -1) if ".".join(parts[:n]) in by_name)
            length = next(known, len(parts) - 1)
            entries.append(((".".join(parts[:length]), *parts[length:]), value))
    groups: list[dict[str, Any]] = []
    for name, values in by_name.items():
        group = next((g for g in groups if same(settings(g), settings(values))), None)
        if group is None:
            groups.append(group := settings(values) | {"params": []})
        group["params"].append(name)
    return StoredOptimizer(where, tree.nest(entries), groups, grouped=False)


def stated_names(stored: StoredOptimizer, given: Any = None) -> dict[Any, str] | None:
    """The name of each key according to itself, `optimizer_names=` or the file, if any says.

    `given` maps ids to names, or lists the names in the order of the ids, flat or by group.
    """
    ids = stored.members
    if stored.by_name:
        return {key: key for key in ids}
    if given is None:
        if not all(
            len(g.get("param_names", ())) == len(g.get("params", ())) for g in stored.groups
        ):
            return None
        given = [group.get("param_names", []) for group in stored.groups]
    if isinstance(given, Mapping):
        names = [given[key] for key in ids if key in given]
    else:
        names = [n for item in given for n in (item if tree.is_container(item) else [item])]
    names = [name for name in names if isinstance(name, str)]
    if not len(names) == len(set(names)) == len(ids):
        raise MismatchError(
            f"the optimizer has {count(len(ids), 'parameter')}, but "
            f"{count(len(set(names)), 'distinct name')} were given for them.",
            "Pass optimizer_names= with one name for each id, in the order of the saved groups.",
            stored.where,
        )
    return dict(zip(ids, names))


def misfit_of(
    stored: StoredOptimizer, key: Hashable, shape: Shape | None, total: int = 0
) -> Hashable | None:
    """A kind of state under `key` that shows it to belong to a parameter of another shape.

    What can be made of the parameter's shape is no such sign, and neither is anything beside a
    tensor of the right shape (a quantisation map), an object (a projector), two factors of low rank
    or a vector of the `total` size of all parameters (L-BFGS's direction).
    """
    values = stored.state.get(key, {})
    sized = {
        kind: value.shape
        for kind, value in values.items()
        if isinstance(value, LazyTensor) and value.shape and not is_count(kind, value.shape)
    }
    is_nested = any(tree.is_container(v) or isinstance(v, Opaque) for v in values.values())
    if shape is None or is_nested or {shape, (total,)} & set(sized.values()):
        return None
    matrices = [got for got in sized.values() if len(got) == 2]
    products = ((a[0], b[1]) for a, b in permutations(set(matrices), 2) if a[1] == b[0] > 1)
    if sorted((prod(shape[:1]), prod(shape[1:]))) in map(sorted, products):
        return None

    def fits(kind: Hashable, got: Shape) -> bool:
        is_reduced = len(got) == len(shape) and all(a in (1, b) for a, b in zip(got, shape))
        is_square = (
            len(got) == 2 and got[0] == got[1] and got[0] in shape and len(sized) == len(shape)
        )
        # The row and the column of a square matrix look just like the two moments of a vector.
        is_factored = len(set(sized.values())) > 1 or (len(sized) > 1 and kind in stored.vectors)
        is_factor = is_factored and len(shape) > 1 and got in (shape[:-1], shape[:-2] + shape[-1:])
        return is_reduced or is_square or is_factor or got == (prod(shape),)

    return next((kind for kind, got in sized.items() if not fits(kind, got)), None)
