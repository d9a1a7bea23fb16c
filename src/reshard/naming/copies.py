"""Which copy counts, where ranks held different ones under one name. Every verb asks here.

| what differs | a save keeps | the rank that held it gets | any other reader gets |
|---|---|---|---|
| a buffer that DDP broadcasts | the lowest rank's | that one | that one |
| another buffer | each rank's | its own | the lowest rank's, with a warning |
| optimizer state | each rank's | its own | the one that changed since its load, or an error |
| anything else | nothing | an error | an error |

With `replicas="first"`, all get the lowest rank's.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from math import prod
from typing import Literal

from reshard.core import dtypes, lazy, tree
from reshard.core.boxes import Box, intersect
from reshard.core.errors import MismatchError, ReshardError, UnsupportedError, count, listing
from reshard.core.index import Outline
from reshard.core.lazy import LazyTensor
from reshard.core.tree import Node, Path, dotted
from reshard.core.values import RankValues
from reshard.naming import lookup, names, optimizers

Replicas = Literal["equal", "first"]
Role = Literal["", "broadcast", "buffer", "state"]
UNDECLARED: Role = ""
BROADCAST: Role = "broadcast"
BUFFER: Role = "buffer"
STATE: Role = "state"

_STATISTICS = frozenset({"running_mean", "running_var", "num_batches_tracked"})


def takes_first(replicas: object) -> bool:
    if replicas not in ("equal", "first"):
        raise UnsupportedError(f'replicas must be "equal" or "first", not {replicas!r}.')
    return replicas == "first"


def is_buffer(name: str, model: Mapping[str, bool]) -> bool:
    """For a name in a plain dict. `model` says of each of its names whether it is a buffer."""
    parts = names.plain(name).split(".")
    endings = (".".join(parts[at:]) for at in range(len(parts)))
    return next((model[end] for end in endings if end in model), parts[-1] in _STATISTICS)


def buffers_of(outline: Outline | None) -> dict[str, bool]:
    return {one.name: not one.is_parameter for one in outline.weights} if outline else {}


@dataclass(frozen=True, eq=False)
class Copies:
    """A leaf of a reader's tree, which no verb sees: a `Chooser` puts one copy in its place."""

    role: Role
    size: int  # the number of ranks that saved; 0 if the keys of `held` are not ranks
    #: By rank. Equal copies are one object, and a sharded one has only that rank's pieces.
    held: Mapping[int, Node]
    lowest: Node  # with the lowest holder's copy of each piece
    #: The ranks whose copy is not what a load left there.
    changed: Collection[int] = ()

    @property
    def latest(self) -> int | None:
        """A rank that has the only copy which has changed, and has all of it."""
        ranks = list({id(self.held[rank]): rank for rank in self.changed}.values())
        return ranks[0] if len(ranks) == 1 and _is_whole(self.held[ranks[0]]) else None

    def mapped(self, function: Callable[[Node], Node]) -> Copies:
        made = {id(value): value for value in self.held.values()}
        made = {key: function(value) for key, value in made.items()}
        held = {rank: made[id(value)] for rank, value in self.held.items()}
        return replace(self, held=held, lowest=function(self.lowest))


@dataclass(frozen=True)
class Reader:
    """Who asks. By default it is no rank of a job, as for the offline verbs."""

    rank: int = 0
    size: int | None = None
    first: bool = False
    #: Whether live state says what is a buffer, so that names need not.
    is_live: bool = False
    #: For each name of `model=`, whether it is a buffer.
    model: Mapping[str, bool] = field(default_factory=dict)


class Chooser:
    """The choices of one call. It knows a chosen tensor by its label, which edits of it keep."""

    def __init__(self, where: str, reader: Reader, saved_by: int | None = None) -> None:
        self._where, self._reader, self._saved_by = where, reader, saved_by
        #: The tensors that are this rank's own: each with its name, and what it is a copy among.
        self._own: dict[str, tuple[LazyTensor, str, Copies]] = {}
        #: The tensors that stand for other ranks' buffers, with their names.
        self._standing_in: dict[str, str] = {}
        self._relabelled: dict[int, tuple[LazyTensor, LazyTensor]] = {}
        #: The names whose one changed copy this rank gets back, and all that they begin with.
        self.owned: set[str] = set()
        #: The names that no copy was chosen for. Each is a `RankValues` in the tree.
        self.undecided: list[str] = []

    def settled(self, node: Node, path: Path = (), role: Role = UNDECLARED) -> Node:
        """The tree with one copy in the place of several, wherever one can be chosen."""
        if isinstance(node, Copies):
            return self._chosen(node, dotted(path))
        if isinstance(node, RankValues):
            return self._of_files(node, dotted(path), role)
        role, chosen = STATE if optimizers.is_optimizer(node) else role, {}
        for key, child in tree.branches(node):
            may_differ = isinstance(child, Copies) or tree.is_container(child)
            if may_differ and (one := self.settled(child, (*path, key), role)) is not child:
                chosen[key] = one
        pairs = ((key, chosen.get(key, child)) for key, child in tree.children(node))
        return tree.rebuilt(node, pairs) if chosen else node

    def _of_files(self, values: RankValues, name: str, role: Role) -> Node:
        """Per-rank files do not say what a tensor is. A generator's bytes are no weight."""
        is_weight = not self._reader.is_live and all(
            isinstance(one, LazyTensor) and (one.ndim, one.dtype) != (1, dtypes.UINT8)
            for one in values
        )
        if role or (is_weight and (self._reader.first or is_buffer(name, self._reader.model))):
            return self._chosen(self._by_position(values, role or BUFFER), name)
        return values

    def _by_position(self, values: RankValues, role: Role) -> Copies:
        """Where only some ranks had the name, a position is no rank."""
        size = len(values) if self._saved_by in (None, 1, len(values)) else 0
        return Copies(role, size, dict(enumerate(values)), values[0])

    def weight(self, stored: Node, name: str, buffer: bool | None) -> Node:
        """What goes into a live buffer or parameter, or with None into a plain dict's tensor."""
        own = isinstance(stored, LazyTensor) and self._own.get(lazy.label_of(stored))
        if not (isinstance(stored, RankValues) or (own and own[2].role == UNDECLARED)):
            return stored
        if is_buffer(name, self._reader.model) if buffer is None else buffer:
            return stored if own else self._chosen(self._by_position(stored, BUFFER), name)
        if not self._reader.first:
            raise refusal(name, self._where)
        return stored[0]

    def one(self, stored: Node, name: str) -> Node:
        """A stored value, for a target that is no `PerRank`."""
        is_several = isinstance(stored, RankValues)
        return lookup.read(self.weight(stored, name, None)) if is_several else stored

    def is_own(self, stored: LazyTensor) -> bool:
        """Whether it is this rank's copy among several."""
        return lazy.label_of(stored) in self._own

    def fitted(self, stored: LazyTensor, boxes: Collection[Box]) -> LazyTensor:
        """A rank's own copy serves only a target that holds the very boxes which that rank did."""
        if (own := self._own.get(lazy.label_of(stored))) is None:
            return stored
        held = [piece.box for piece in lazy.pieces_of(stored)]
        common = (intersect(one, other) for one in held for other in boxes)
        if _volume(held) == _volume(boxes) == _volume(filter(None, common)):
            return stored
        tensor, name, copies = own
        if stored is not tensor or not isinstance(shared := self._shared(copies, name), LazyTensor):
            raise refusal(name, self._where)
        return shared

    def told_apart(self, stored: LazyTensor, label: str) -> str:
        """A label under which no other rank asks for other values."""
        return f"{label} of rank {self._reader.rank}" if self.is_own(stored) else label

    def warnings(self, used: Iterable[LazyTensor]) -> list[str]:
        labels = map(lazy.label_of, used if self._standing_in else ())
        found = sorted({self._standing_in[one] for one in labels if one in self._standing_in})
        text = (
            f"{self._where}: the ranks held different buffers, and the lowest rank's copy was "
            f"taken of {count(len(found), 'tensor')}: {listing(found)}."
        )
        return [text] if found else []

    def require_one_state(self, root: Node) -> None:
        """Refuse a tree with an optimizer whose state is still each rank's own."""
        root = tree.fetched(root) if self.undecided else None
        for path in optimizers.find(root):
            if name := _first_per_rank(tree.get(root, path), path):
                raise refusal(name, self._where)

    def require_all(self) -> None:
        if self.undecided:
            raise refusal(listing(self.undecided), self._where)

    def _chosen(self, copies: Copies, name: str) -> Node:
        rank, size, first = self._reader.rank, self._reader.size, self._reader.first
        if first or copies.role == BROADCAST:
            return copies.lowest
        if size != copies.size or rank not in copies.held:
            return self._shared(copies, name)
        own = self._labelled(copies.held[rank], f"{name} of rank {rank}")
        for _, tensor in tree.tensors(own):
            self._own[lazy.label_of(tensor)] = tensor, name, copies
        if rank in copies.changed and copies.latest is not None:
            self.owned.update(accumulate(name.split("."), names.join))
        return own

    def _shared(self, copies: Copies, name: str) -> Node:
        """For a reader that did not hold a copy."""
        if copies.role == BUFFER:
            lowest = self._labelled(copies.lowest, f"{name} of the lowest rank")
            self._standing_in |= {lazy.label_of(one): name for _, one in tree.tensors(lowest)}
            return lowest
        if copies.role == STATE and (latest := copies.latest) is not None:
            return copies.held[latest]
        self.undecided.append(name)
        return RankValues(copies.held.get(rank) for rank in range(copies.size or len(copies.held)))

    def _labelled(self, value: Node, label: str) -> Node:
        with suppress(ReshardError):  # it is raised again if the value is needed
            value = lookup.read(value)

        def labelled(leaf: object) -> object:
            if not isinstance(leaf, LazyTensor):
                return leaf
            made = type(leaf)(leaf.shape, leaf.dtype, lazy.pieces_of(leaf), lazy.StickyLabel(label))
            return self._relabelled.setdefault(id(leaf), (leaf, made))[1]  # a tie stays one

        return tree.map_leaves(value, labelled)


def refusal(name: str, where: str) -> MismatchError:
    return MismatchError(
        f"each rank saved a different {name}, so there is no single value to read.",
        "If it is optimizer state, load it with the ranks and layout that saved it. For "
        "tensor-parallel slices, pass shards= or split_dims=. For a buffer, pass model=. Load "
        'other state into a reshard.PerRank. replicas="first" (--replicas first) takes the lowest '
        "rank's copy.",
        where,
    )


def _volume(boxes: Iterable[Box]) -> int:
    return sum(box.volume for box in boxes)


def _is_whole(value: Node) -> bool:
    return not isinstance(value, LazyTensor) or prod(value.shape) == _volume(
        piece.box for piece in lazy.pieces_of(value)
    )


def _first_per_rank(node: Node, path: Path) -> str | None:
    if isinstance(node, RankValues):
        return dotted(path)
    found = (_first_per_rank(child, (*path, key)) for key, child in tree.branches(node))
    return next(filter(None, found), None)
