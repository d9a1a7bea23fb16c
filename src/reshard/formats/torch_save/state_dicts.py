"""Pickled modules, optimizers and dict subclasses, read as the state dicts that they hold."""

from __future__ import annotations

from argparse import Namespace
from types import SimpleNamespace
from typing import Any

from reshard.core import limits, tree
from reshard.core.lazy import LazyTensor
from reshard.core.values import Opaque, class_name, fields
from reshard.naming.evidence import Evidence
from reshard.naming.names import owner


def simplified(root: object, where: object) -> object:
    """The tree with those records replaced. Other records, and what is inside them, stay."""
    return _Simplifier(where).visit(root, 1)[0]


def hides_weights(leaf: object) -> bool:
    """Whether it is a record, such as a dataclass or an agent, with a module or a state dict."""
    if type(leaf) is Opaque:
        return any(map(_is_weights, (*fields(leaf).values(), *(leaf.args or ()))))
    is_plain = isinstance(leaf, Namespace | SimpleNamespace)
    return is_plain and any(map(_is_weights, vars(leaf).values()))


def _is_weights(value: object) -> bool:
    if type(value) is Opaque:
        return _is_module(_attributes(value))
    members = value.items() if isinstance(value, dict) else ()
    return any(type(v) is LazyTensor and str(key).endswith("weight") for key, v in members)


class _Simplifier:
    def __init__(self, where: object) -> None:
        self._where = where
        self._done: dict[int, tuple[Any, bool, Any]] = {}
        self._open: set[int] = set()
        self._modules: dict[Opaque, dict[str, Any]] = {}
        self._entries = 0

    def visit(self, node: tree.Node, depth: int) -> tuple[Any, bool]:
        """What `node` becomes, and whether there is a tensor in it."""
        is_record = type(node) is Opaque
        if not is_record and not tree.is_container(node):
            return node, type(node) is LazyTensor
        if id(node) not in self._done:
            if id(node) in self._open:  # records may refer to their owners
                return node, False
            limits.check(self._where, "the nesting of containers", depth, limits.NESTING)
            self._open.add(id(node))
            made, found = self._record(node, depth) if is_record else self._container(node, depth)
            self._done[id(node)] = made, found, node
        return self._done[id(node)][:2]

    def _container(self, node: object, depth: int) -> tuple[Any, bool]:
        changed, found = {}, False
        for key, child in tree.branches(node):
            made, has_tensor = self.visit(child, depth + 1)
            found |= has_tensor
            if made is not child:
                changed[key] = made
        if changed:
            node = tree.rebuilt(node, [(k, changed.get(k, v)) for k, v in tree.children(node)])
        return node, found

    def _record(self, record: Opaque, depth: int) -> tuple[Any, bool]:
        saved = _attributes(record)
        if _is_module(saved):
            weights = self._module(record, depth)
            # It shows the order of its submodules, as a state dict's `_metadata` does.
            order: dict[str, dict] = {name: {} for name in ("", *map(owner, weights))}
            return Evidence(order).on(weights), True
        if {"defaults", "state", "param_groups"} <= saved.keys() and not record._items:
            return _optimizer(saved), True
        items, found = self._container(record._items, depth)
        return (items, True) if found else (record, False)

    def _module(self, record: Opaque, depth: int) -> dict[str, Any]:
        limits.check(self._where, "the nesting of modules", depth, limits.NESTING)
        if record not in self._modules:
            saved = _attributes(record)
            skipped = saved.get("_non_persistent_buffers_set", ())
            own = {**saved["_parameters"], **saved["_buffers"]}
            state = {k: v for k, v in own.items() if v is not None and k not in skipped}
            for name, child in saved["_modules"].items():
                if child is not None:
                    inner = self._module(child, depth + 1)
                    self._entries += len(inner) * (1 + len(name) // limits.NESTING)
                    limits.check(self._where, "the number of names", self._entries, limits.TENSORS)
                    state.update({name + "." + key: value for key, value in inner.items()})
            self._modules[record] = state
        return self._modules[record]


def _attributes(record: Opaque) -> dict:
    """torch.compile's wrapper and fx's GraphModule pickle theirs as an argument, not as state."""
    first = record.args[0] if record.args and record.state is None else None
    if class_name(record) == "OptimizedModule" and type(first) is Opaque:
        return {"_parameters": {}, "_buffers": {}, "_modules": {"_orig_mod": first}}
    return first if isinstance(first, dict) and _is_module(first) else fields(record)


def _is_module(saved: dict) -> bool:
    return all(isinstance(saved.get(key), dict) for key in ("_parameters", "_buffers", "_modules"))


def _optimizer(saved: dict) -> dict:
    """As `Optimizer.state_dict`: parameters are numbered through the groups, in order."""
    ids: dict[int, int] = {}
    groups = [
        {**group, "params": [ids.setdefault(id(p), len(ids)) for p in group["params"]]}
        for group in saved["param_groups"]
    ]
    state = {ids.get(id(key), key): value for key, value in saved["state"].items()}
    return {"state": state, "param_groups": groups}
