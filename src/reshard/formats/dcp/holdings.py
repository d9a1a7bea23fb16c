"""What one rank has to save: its tree as a list of nodes, and the chunks that it holds of them."""

from __future__ import annotations

import hashlib
import marshal
from collections import deque
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from reshard.core import dtypes, lazy, limits, torch_bridge, tree
from reshard.core.arrays import Array
from reshard.core.boxes import Box, Shape, split
from reshard.core.errors import UnsupportedError
from reshard.core.lazy import LazyTensor
from reshard.core.subclasses import packed, recutting
from reshard.core.subclasses.packed import Packed
from reshard.core.tree import Path
from reshard.core.values import Elsewhere, RankValues
from reshard.formats.codecs import pickle_reader, pickle_writer
from reshard.formats.codecs.pickle_writer import Pickled
from reshard.formats.dcp.contents import SUBCLASS, Node, corners
from reshard.formats.torch_save import writer as torch_save_writer
from reshard.naming import lookup
from reshard.naming.copies import UNDECLARED, Role
from reshard.storage.stream import Region

# Stock DCP holds a whole chunk in memory, twice, to load any part of it.
CHUNK_BYTES = 128 << 20
# A record costs hundreds of bytes and its own read. In one container, more than this become one.
MOST_PLAIN_RECORDS = 10_000
_JSON_KEYS = (str, int, float, bool, type(None))


class Schema(NamedTuple):
    """A rank's tree without its boxes. Most ranks of a job have the same."""

    nodes: list[Node]
    #: For each tensor that is an earlier one under another name, the earlier one.
    ties: dict[int, int]
    #: The nodes whose copies may differ between ranks.
    roles: dict[int, Role]


@dataclass(frozen=True)
class Holdings:
    schema: Schema
    #: For each item: its node, its `first` and `last`, and its bytes (0 for a value).
    rows: np.ndarray
    items: list[Region | Pickled]
    #: The path and class name of each object that will read back as an `Opaque`.
    opaque: list[tuple[Path, str]]
    #: The same for each that other readers get as plain data.
    replaced: list[tuple[Path, str]]

    def digests(self) -> tuple[bytes, bytes]:
        """Of the schema and of the rows."""
        nodes, ties, roles = self.schema
        # Version 2 of marshal does not tell equal objects from identical ones.
        schema = marshal.dumps((list(map(tuple, nodes)), ties, roles), 2)
        return hashlib.sha256(schema).digest(), hashlib.sha256(self.rows.tobytes()).digest()


def describe(
    root: dict, roles: Mapping[Path, Role], whole: bool = False, plain: bool = False
) -> Holdings:
    """With `whole`, every tensor is taken to be all here, and reading it shows whether it is.

    With `plain`, other readers find in each value only what `weights_only=True` accepts.
    """
    walk = _Walk(roles, whole, plain)
    walk.visit(root, -1, None, (), UNDECLARED)
    rows = np.array(walk.rows, np.int64).reshape(-1, 4)
    return Holdings(walk.schema, rows, walk.items, list(dict.fromkeys(walk.opaque)), walk.replaced)


class _Walk:
    def __init__(self, roles: Mapping[Path, Role], whole: bool, plain: bool) -> None:
        self._roles, self._whole, self._plain = roles, whole, plain
        self._seen: dict[Hashable, int] = {}
        self.schema = Schema([], {}, {})
        self.rows: list[tuple[int, int, int, int]] = []
        self.items: list[Region | Pickled] = []
        self.opaque: list[tuple[Path, str]] = []
        self.replaced: list[tuple[Path, str]] = []

    def visit(self, value: object, parent: int, key: object, path: Path, role: Role) -> None:
        nodes = self.schema.nodes
        number, value = len(nodes), value if isinstance(value, LazyTensor) else _resolved(value)
        if role := role or self._roles.get(path, UNDECLARED):
            self.schema.roles[number] = role
        shard = packed.shown_in(value) if isinstance(value, LazyTensor) else None
        if shard and shard.shape == value.shape and any(map(is_split, shard.inputs)):
            rest = shard.module, shard.qualname, dtypes.name_of(shard.dtype), dict(shard.context)
            form = pickle_writer.dumps(rest, tree.dotted(path)).data.hex()
            nodes.append(Node(parent, key, SUBCLASS, form, shard.shape))
            for name, inner in shard.inner.items():
                self.visit(inner, number, name, (*path, name), role)
        elif isinstance(value, LazyTensor):
            form, shape = dtypes.name_of(value.dtype), _readable_shape(value, path)
            nodes.append(Node(parent, key, "tensor", form, shape, 0, 0, type(value) is Array))
            self._tensor(value, number, path, bool(shard))
        elif type(value) is RankValues:
            nodes.append(Node(parent, key, "ranks", "", (len(value),)))
            for position, item in enumerate(value):
                if item is not Elsewhere:
                    self._value(item, number, position, path)
        elif path and _plain_records(value, path) > MOST_PLAIN_RECORDS:
            nodes.append(Node(parent, key, "value"))
            self._value(self._picklable(value, path), number, 0, path)
        elif _expands(value, path):
            if isinstance(value, dict):
                nodes.append(Node(parent, key, "dict", self._form(value, path)))
            elif isinstance(value, deque):
                empty = self._pickled(tree.rebuilt(value, ()), path).data.hex()
                nodes.append(Node(parent, key, "list", empty, (len(value),)))
            else:
                nodes.append(Node(parent, key, type(value).__name__, "", (len(value),)))
            for inner, child in tree.children(value):
                self.visit(child, number, self._key(inner, path), (*path, inner), role)
        else:
            nodes.append(Node(parent, key, "value"))
            self._value(value, number, 0, path)

    def _tensor(self, tensor: LazyTensor, number: int, path: Path, is_packed: bool) -> None:
        if (earlier := self._seen.setdefault(lazy.identity(tensor), number)) != number:
            self.schema.ties[number] = earlier
        held = None if self._whole else tuple([piece.box for piece in lazy.pieces_of(tensor)])
        label = lazy.label_of(tensor, "") or tree.dotted(path)
        held = self._shards(tensor, number, path) if is_packed else held
        for box, row in _chunks(tensor.shape, tensor.dtype.itemsize, held, CHUNK_BYTES):
            self.rows.append((number, *row))
            self.items.append(Region(tensor, box, label))

    def _shards(self, tensor: LazyTensor, number: int, path: Path) -> tuple[Box, ...]:
        """Each shard of a subclass is one archive, as in stock DCP. Returns the plain boxes."""
        plain, label = [], tree.dotted(path)
        for piece in lazy.pieces_of(tensor):
            if not isinstance(piece.block, Packed):
                plain.append(piece.box)
                continue
            shard = recutting.recut([piece], piece.box, label).shard.whole()
            pickled, replaced = torch_save_writer.pickle_of(shard, label, self._plain, path)
            self.rows.append((number, *corners(piece.box, tensor.shape), 0))
            self.items.append(pickled)
            self.replaced += replaced
        return tuple(plain)

    def _value(self, value: object, number: int, position: int, path: Path) -> None:
        self.rows.append((number, position, position, 0))
        pickled, replaced = torch_save_writer.pickle_of(value, tree.dotted(path), self._plain, path)
        self.items.append(pickled)
        self.replaced += replaced
        self.opaque += [(path, name) for name in _opaque_classes(pickled)]

    def _pickled(self, value: object, path: Path) -> Pickled:
        """For the index, which is read whole: one bad key would spoil the checkpoint."""
        pickled = pickle_writer.dumps(value, where := tree.dotted(path))
        with limits.before_writing(where):
            pickle_reader.unpickle(pickled.data, where)
        self.opaque += [(path, name) for name in _opaque_classes(pickled)]
        return pickled

    def _key(self, key: object, path: Path) -> object:
        if torch_bridge.is_tensor(key):
            raise UnsupportedError(
                "this dict has tensors as keys, and a tensor cannot be stored as a key.",
                "Key it by the parameters' names, or make a list of its values.",
                tree.dotted(path),
            )
        return key if type(key) in _JSON_KEYS else (str(key), self._pickled(key, path).data.hex())

    def _picklable(self, value: object, path: Path) -> Any:
        """A container whose dicts have the classes that they would keep if stored by item."""
        if isinstance(value, dict) and not self._form(value, path):
            value = dict(value)
        if not tree.is_container(value) or tree.is_flat(value):
            return value
        pairs = tree.children(value)
        return tree.rebuilt(value, [(k, self._picklable(v, (*path, k))) for k, v in pairs])

    def _form(self, mapping: dict, path: Path) -> str:
        """A subclass of dict is kept unless it cannot be pickled, or would hide tensors."""
        if type(mapping) is dict:
            return ""
        with suppress(Exception):
            empty = pickle_writer.dumps(tree.rebuilt(mapping, ()), tree.dotted(path))
            pickle_reader.unpickle(empty.data, path)
            classes = _opaque_classes(empty)
            if not (classes and (not path or any(tree.tensors(mapping)))):
                self.opaque += [(path, name) for name in classes]
                return empty.data.hex()
        return ""


@lru_cache(maxsize=4096)  # a model repeats a few shapes
def _chunks(
    shape: Shape, itemsize: int, held: tuple[Box, ...] | None, most_bytes: int
) -> list[tuple[Box, tuple[int, int, int]]]:
    """What is stored of the boxes that a rank holds: each box, its corners and its bytes."""
    if held is None or sum(box.volume for box in held) == prod(shape):
        held = (Box.whole(shape),)
    parts = (part for box in held if box.volume for part in split(box, most_bytes // itemsize))
    return [(part, (*corners(part, shape), part.volume * itemsize)) for part in parts]


def _resolved(value: object) -> Any:
    value = lookup.read(value)
    return lazy.as_lazy(value) if torch_bridge.is_tensor(value) else value


def _readable_shape(tensor: LazyTensor, path: Path) -> Shape:
    shape = tuple(map(int, tensor.shape))
    if len(shape) > limits.DIMENSIONS or not 0 < tensor.nbytes <= limits.TENSOR_BYTES:
        with limits.before_writing(tree.dotted(path)):
            lazy.checked_shape(shape, tensor.dtype, "")
    return shape


def _is_all_here(tensor: LazyTensor) -> bool:
    return sum(piece.box.volume for piece in lazy.pieces_of(tensor)) == prod(tensor.shape)


def _expands(value: object, path: Path) -> bool:
    """Whether each child is stored on its own. As in stock DCP, wherever that can be right."""
    if len(path) > limits.NESTING:
        with limits.before_writing(tree.dotted(path[:3])):
            limits.check("", "the nesting of containers", len(path), limits.NESTING)
    if type(value) is list:
        return not tree.is_flat(value) and any(
            isinstance(child, LazyTensor | RankValues) or _expands(child, (*path, at))
            for at, child in enumerate(map(_resolved, value))
        )
    return isinstance(value, dict) or (type(value) in (tuple, deque) and is_split(value))


def _plain_records(value: tree.Node, path: Path) -> int:
    """How many records a value would be if stored by item. 0 if it has to be stored so."""
    # Stock DCP asks for an optimizer's groups by setting, however many there are.
    if isinstance(value, LazyTensor | RankValues) or "param_groups" in path:
        return 0
    if not _expands(value, path):
        return 1
    if tree.is_flat(value):
        return len(value) or 1
    total = 0
    for key, child in tree.children(value):
        if not (records := _plain_records(_resolved(child), (*path, key))):
            return 0
        total += 1 if records > MOST_PLAIN_RECORDS else records
    return total


def is_split(value: object) -> bool:
    """Whether other ranks hold part of this, so that it cannot be one pickle."""
    if isinstance(value, LazyTensor):
        if isinstance(value, lazy.Spread) or not _is_all_here(value):
            return True
        return bool(shard := packed.shown_in(value)) and is_split(shard and shard.inputs)
    return type(value) is RankValues or any(is_split(child) for _, child in tree.children(value))


def _opaque_classes(pickled: Pickled) -> list[str]:
    return [".".join(name) for name in pickled.names if not pickle_reader.rebuilds(*name)]
