"""What `reshard inspect` says about a checkpoint, as the plain data of its `--json`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import islice
from math import prod
from typing import Any

from reshard.core import dtypes, lazy, tree
from reshard.core.errors import DamageError, ReshardError
from reshard.core.findings import Finding
from reshard.core.lazy import LazyTensor
from reshard.core.progress import Meter
from reshard.core.subclasses import packed
from reshard.core.subclasses.packed import Packed
from reshard.core.values import Deferred, Opaque, RankValues
from reshard.naming import names, optimizers, stored_models
from reshard.offline import headline, statistics
from reshard.offline.marks import for_json
from reshard.offline.opening import Opened
from reshard.offline.remarks import Remarks
from reshard.offline.selection import Pattern

_LONGEST_TEXT = 200


def summarize(
    checkpoint: Opened, patterns: Sequence[str] = (), meter: Meter | None = None
) -> dict[str, Any]:
    """`patterns` choose what is listed. Only with a `meter` are tensors read, and measured."""
    index = checkpoint.index
    facts = _Facts(shown := replace(checkpoint, gated=False))
    model, found = facts.model(), facts.optimizers()
    tensors, values = facts.leaves()
    chosen = matching(tensors, patterns, model)
    stats = _measured(checkpoint, chosen, facts.remarks, meter) if meter else None
    return {
        "path": index.where,
        **headline.of(shown),
        "format": index.format,
        "producer": index.producer,
        "world_size": index.world_size,
        "bytes": sum(row["bytes"] for row in tensors if row["tied_to"] is None),
        "model": model,
        "optimizers": found,
        "entries": facts.entries(tensors),
        "tensors": chosen,
        "values": matching(values, patterns, model),
        "settings": matching(facts.settings, patterns, model),
        "stats": stats,
        "problems": list(facts.remarks.problems.values()),
        "notes": list(facts.remarks.notes),
    }


def of_unreadable(path: str, error: DamageError) -> dict[str, Any]:
    """The same keys, for a checkpoint that is too damaged to open."""
    facts = {"path": path, **headline.of_name("")}
    facts |= dict.fromkeys(("format", "producer", "world_size", "bytes", "model"))
    facts |= {key: [] for key in ("optimizers", "entries", "tensors", "values", "settings")}
    return facts | {"stats": None, "problems": [str(Finding(error))], "notes": []}


def _measured(opened: Opened, rows: list[dict], remarks: Remarks, meter: Meter) -> dict[str, Any]:
    """Each of `rows` gains its own figures."""
    found = statistics.measure(opened, remarks, meter, {row["name"] for row in rows})
    for row in rows:
        one = found.tensors.get(row["name"])
        row["stats"] = one and {key: for_json(value) for key, value in asdict(one).items()}
    return {
        "norms": {name: for_json(norm) for name, norm in found.norms.items()},
        "non_finite": [name for name, one in found.tensors.items() if not one.is_finite],
    }


def matching(rows: list[dict], patterns: Sequence[str], model: dict | None) -> list[dict]:
    compiled, start = list(map(Pattern, patterns)), f"{model['path']}." if model else ""

    def spellings(name: str) -> set[str]:
        return {name, name.removeprefix(start), names.plain(name.removeprefix(start))}

    return [
        row
        for row in rows
        if not compiled or any(p.matches(name) for name in spellings(row["name"]) for p in compiled)
    ]


class _Facts:
    def __init__(self, checkpoint: Opened) -> None:
        self._checkpoint = checkpoint
        self.remarks = Remarks(checkpoint)
        self.settings: list[dict[str, Any]] = []  # of the optimizers' groups
        self._tops: list[Any] = []  # the top-level key of each tensor

    def model(self) -> dict[str, Any] | None:
        try:
            names = self._checkpoint.names
            found = stored_models.checked_weights(names.weights, names.index.where).items()
            weights = {name: v for name, v in found if isinstance(v, LazyTensor)}
        except ReshardError as error:
            if "model" in self._checkpoint.choices.at and not isinstance(error, DamageError):
                raise
            self.remarks.meet(error)
            return None
        distinct = {_identity(tensor): tensor for tensor in weights.values()}.values()
        elements = sum(tensor.nbytes // tensor.dtype.itemsize for tensor in distinct)
        path = self._checkpoint.names.model.label
        return {"path": path, "tensors": len(weights), "elements": elements} if weights else None

    def optimizers(self) -> list[dict[str, Any]]:
        found = []
        for path in self._checkpoint.names.optimizer_paths:
            row: dict[str, Any] = {
                "path": tree.dotted(path),
                "keys": None,
                "groups": None,
                "state": [],
            }
            try:
                stored = self._checkpoint.names.optimizer(path)
            except ReshardError as error:
                self.remarks.meet(error)
            else:
                kinds = dict.fromkeys(str(key) for held in stored.state.values() for key in held)
                row["keys"] = "names" if stored.by_name else "ids"
                row |= {"groups": len(stored.groups), "state": list(kinds)}
                self.settings += [
                    _setting(tree.dotted((*path, "param_groups", number, key)), value)
                    for number, group in enumerate(stored.groups)
                    for key, value in optimizers.settings(group).items()
                ]
            found.append(row)
        return found

    def leaves(self) -> tuple[list[dict], list[dict]]:
        tensors, values = [], []
        first: dict[Hashable, str] = {}
        for path, leaf, in_optimizer in self._walk(self._checkpoint.names.root, (), False):
            name = tree.dotted(path)
            if isinstance(leaf, LazyTensor):
                earlier = name if in_optimizer else first.setdefault(_identity(leaf), name)
                tensors.append(_tensor(name, leaf, None if earlier == name else earlier))
                self._tops.append(path[0])
            elif not in_optimizer:
                values.append(_value(name, leaf) | self._by_rank(leaf))
        return tensors, values

    def _by_rank(self, leaf: object) -> dict[str, Any]:
        """Only the first rank's value is read. Of a dict, the plain items are given."""
        if not (isinstance(leaf, RankValues) and leaf):
            return {}
        first = self._read(leaf[0])
        if not isinstance(first, dict):
            return {"ranks": len(leaf), "first": _plain(first)}
        items = {str(key): _plain(value) for key, value in first.items()}
        return {"ranks": len(leaf), "first": {k: v for k, v in items.items() if v is not None}}

    def _read(self, node: object) -> object:
        try:
            return node.value() if isinstance(node, Deferred) else node
        except ReshardError as error:
            self.remarks.meet(error)
            return node

    def _walk(
        self, node: object, path: tree.Path, inside: bool
    ) -> Iterator[tuple[tree.Path, Any, bool]]:
        node = self._read(node)
        if (isinstance(node, dict) and node) or (tree.is_container(node) and _holds_more(node)):
            inside = inside or optimizers.is_optimizer(node)
            for key, child in tree.children(node):
                yield from self._walk(child, (*path, key), inside)
        elif path:
            yield path, node, inside

    def entries(self, tensors: list[dict]) -> list[dict[str, Any]]:
        """The top-level entries. Weights that lie at the top count as one, whose name is ""."""
        root = self._checkpoint.names.root
        owner = {key: "" if isinstance(v, LazyTensor) else str(key) for key, v in root.items()}
        held: dict[str, list[dict]] = {name: [] for name in owner.values()}
        for top, row in zip(self._tops, tensors):
            held[owner[top]].append(row)
        return [
            {
                "name": name,
                "tensors": len(rows),
                "bytes": sum(row["bytes"] for row in rows if row["tied_to"] is None),
                "dtypes": dict(Counter(row["dtype"] for row in rows).most_common()),
            }
            for name, rows in held.items()
        ]


def _holds_more(node: object) -> bool:
    """Whether a list is worth taking apart. What ranks saved is one value, unless it is tensors."""
    if isinstance(node, RankValues):
        return any(tree.tensors(node))
    return any(
        isinstance(v, LazyTensor | Deferred | dict) or _holds_more(v)
        for _, v in tree.children(node)
    )


def _identity(tensor: LazyTensor) -> Hashable:
    return lazy.identity(tensor) if tensor.nbytes else object()


def _tensor(name: str, tensor: LazyTensor, tied_to: str | None) -> dict[str, Any]:
    parts = lazy.pieces_of(tensor)
    first = packed.revealed(islice(parts, 1))
    corner, shard = first[0].box.sizes if first else tensor.shape, packed.first_in(first)
    return {
        "name": name,
        "dtype": dtypes.name_of(tensor.dtype),
        "shape": list(tensor.shape),
        **({"subclass": shard.kind} if shard else {}),
        "bytes": _bytes(shard) * prod(tensor.shape) // prod(shard.shape)
        if shard
        else tensor.nbytes,
        "parts": len(parts),
        "split_dims": [dim for dim, size in enumerate(tensor.shape) if corner[dim] < size],
        "tied_to": tied_to,
    }


def _bytes(shard: Packed) -> int:
    return sum(_bytes(own) if (own := packed.shown_in(v)) else v.nbytes for v in shard.inputs)


def _value(name: str, value: object) -> dict[str, Any]:
    kinds = {Deferred: "unreadable", RankValues: "per-rank"}
    kind = next((word for cls, word in kinds.items() if isinstance(value, cls)), None)
    kind = kind or (value.name if isinstance(value, Opaque) else type(value).__name__)
    return {"name": name, "type": kind, "value": _plain(value)}


def _plain(value: object) -> object:
    """A finite number, a boolean or a short text. Anything else gives None."""
    is_short = type(value) is str and len(value) <= _LONGEST_TEXT
    is_number = type(value) in (bool, int) or (type(value) is float and value - value == 0)
    return value if is_short or is_number else None


def _setting(name: str, value: tree.Node) -> dict[str, Any]:
    """A rate may be a tensor, and `betas` is several numbers."""
    row, several = _value(name, value), isinstance(value, tuple | list)
    numbers = [headline.number(one) for one in (value if several else [value])]
    if row["value"] is None and numbers and None not in numbers:
        shown = [for_json(number) for number in numbers if number is not None]
        row["value"] = shown if several else shown[0]
    return row
