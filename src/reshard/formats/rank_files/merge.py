"""Making one tree of the ranks' trees: shards join, replicas collapse, and the rest stays apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from reshard.core import lazy, tree
from reshard.core.errors import MODEL_ALONE, MismatchError, ReshardError, UnsupportedError, damaged
from reshard.core.findings import Finding
from reshard.core.lazy import LazyTensor
from reshard.core.values import Deferred, RankValues
from reshard.formats.frameworks import slices
from reshard.formats.frameworks.common import unavailable
from reshard.formats.rank_files.files import is_value
from reshard.formats.rank_files.numbering import grouped
from reshard.formats.rank_files.shards import Share
from reshard.formats.replicas import agreed, equal
from reshard.naming import evidence, groups, optimizers

#: What each rank has at one path, in the order of the ranks. A rank with nothing there is left out.
Held = Mapping[int, Any]


@dataclass(frozen=True)
class Parallelism:
    """What the weights, in whichever set of files, show about the job that saved them."""

    staged: bool = False  # the ranks hold different layers
    sharded: bool = False
    fsdp1: bool = False
    slots: int | None = None  # the number of ranks among which each weight is split
    by_rows: bool = True


@dataclass(frozen=True)
class Slices:
    """An optimizer whose state is each rank's slices of FSDP1's flat parameters."""

    nodes: list[dict]  # by rank
    where: str
    job: Parallelism
    doubt: str | None


def label(where: str, path: tree.Path) -> str:
    return f"{where}: {tree.dotted(path)}" if path else where


@dataclass
class Merger:
    where: str
    world: int
    job: Parallelism
    entry: tree.Path = ()  # where the merged tree will lie
    doubt: str | None = None
    #: What `split_dims=` says of plain tensors that the ranks cut by hand.
    dims: slices.Dims = field(default_factory=dict)
    problems: list[Finding] = field(default_factory=list)

    def merge(self, held: Held, path: tree.Path = ()) -> Any:
        values = list(held.values())
        if all(isinstance(value, Share) for value in values):
            return self._sharded(held, path)
        if all(isinstance(value, LazyTensor) for value in values):
            dim = self._split_dim(path) if len(values) > 1 and is_value(values[0]) else None
            if dim is None:
                return agreed(values) or RankValues(values)
            if self.doubt:
                raise MismatchError(
                    f"the order of the slices is unknown: {self.doubt}.",
                    "Name the files by rank alone.",
                    self.where,
                )
            return slices.concatenated(tree.dotted(path), values, dim, self.where)
        if all(_is_nested_optimizer(value) for value in values):
            return self._optimizer(held, path)
        stated = {rank: value for rank, value in held.items() if not _is_blank(value)}
        if 0 < len(stated) < len(held) and all(map(_has_values, stated.values())):
            return self.merge(stated, path)
        if _merge_by_key(values, path):
            return self._by_key(held, path)
        return self._whole(held, path)

    def _split_dim(self, path: tree.Path) -> int | None:
        """A moment lies at `state.NAME.KIND`, and is cut as its parameter is."""
        names = path[-2:-1] if path[-3:-2] == ("state",) else ()
        for name in (*names, *path[-1:]):
            if isinstance(name, str) and (said := slices.stated(name, self.dims)):
                return said[0]
        return None

    def _label(self, path: tree.Path) -> str:
        return label(self.where, (*self.entry, *path))

    def _fail(self, error: ReshardError) -> Deferred:
        self.problems.append(Finding(error))
        return Deferred.failing(error)

    def _by_key(self, held: Held, path: tree.Path) -> Any:
        merged = [(key, self.merge(found, (*path, key))) for key, found in _by_key(held).items()]
        node = tree.rebuilt(next(iter(held.values())), merged)
        if any(len(one) < len(node) for one in held.values()):  # stages, each with its own modules
            versions = {k: v for one in held.values() for k, v in evidence.of(one).metadata.items()}
            return evidence.Evidence(versions).on(node) if versions else node
        return node

    def _whole(self, held: Held, path: tree.Path) -> object:
        first, *others = held.values()
        if any(isinstance(leaf, Share) for v in held.values() for _, leaf in tree.leaves(v)):
            cause = "the ranks' files hold sharded tensors here, in structures that differ"
            return self._fail(damaged(self._label(path), cause))
        if all(equal(first, other) for other in others):
            return first
        return RankValues(held.get(rank) for rank in range(self.world))

    def _sharded(self, held: Mapping[int, Share], path: tree.Path) -> object:
        where = self._label(path)
        if fault := next((share.fault for share in held.values() if share.fault), None):
            return self._fail(UnsupportedError(*fault, where))
        members = [rank for rank, share in held.items() if share.slot is not None]
        wholes: dict[int, LazyTensor] = {}
        copies = []
        for ranks in _copies(held, members):
            first = held[ranks[0]]
            if len(ranks) != first.slots:
                raise damaged(
                    where,
                    f"rank {ranks[0]} holds one of {first.slots} shares of a tensor of shape "
                    f"{first.shape}, and the files have {len(ranks)} of them, so they are not all "
                    "from one save",
                )
            parts = [part for rank in ranks for part in held[rank].parts]
            copies.append(lazy.assemble(first.shape, first.dtype, parts, where))
            wholes.update(dict.fromkeys(ranks, copies[-1]))
        if not copies:
            return self._fail(
                damaged(
                    where, "none of the files was written by a rank in this tensor's device mesh"
                )
            )
        return agreed(copies) or RankValues(wholes[rank] for rank in members)

    def _optimizer(self, held: Held, path: tree.Path) -> object:
        where = self._label(path)
        stored = {rank: optimizers.read(node, where) for rank, node in held.items()}
        first = next(iter(stored.values()))
        alike = all(_members(one) == _members(first) for one in stored.values())
        if not all(one.by_name for one in stored.values()):
            if self.dims:
                return unavailable(
                    MismatchError(
                        "the optimizer state is keyed by position, so split_dims= does not say how "
                        "it was cut.",
                        MODEL_ALONE,
                        where,
                    )
                )
            if alike and not self.job.staged and self._is_sliced(list(stored.values())):
                return Slices(list(held.values()), where, self.job, self.doubt)
            if len(held) > 1 and (self.job.staged or not alike):
                return self._of_stages(stored, path)
        elif not alike:
            return self._of_stages(stored, path)
        return self._by_key(held, path)

    def _is_sliced(self, stored: Sequence[optimizers.StoredOptimizer]) -> bool:
        sized = [
            {
                (key, name): value
                for key, values in one.state.items()
                for name, value in values.items()
                if isinstance(value, LazyTensor | Share)
                and value.shape
                and not optimizers.is_count(name, value.shape)
            }
            for one in stored
        ]
        found = [value for one in sized for value in one.values()]
        if not found:
            return self.job.fsdp1 and self.job.sharded
        if not all(isinstance(value, LazyTensor) and value.ndim == 1 for value in found):
            return False
        return self.job.fsdp1 or not all(equal(sized[0], one) for one in sized[1:])

    def _of_stages(self, stored: Mapping[int, optimizers.StoredOptimizer], path: tree.Path) -> Any:
        """Optimizers over different parameters, which only names can bring together."""
        where = self._label(path)
        named = {}
        for rank, one in stored.items():
            names = None if one.by_name else optimizers.stated_names(one)
            if not one.by_name and names is None:
                return unavailable(
                    MismatchError(
                        "the ranks hold different parameters, and each keys its optimizer state "
                        "by position, so the state cannot be matched to parameter names.",
                        "Load the model alone, or save the optimizer by name, as reshard.save "
                        "does.",
                        where,
                    )
                )
            named[rank] = one.rekeyed(names) if names else one
        rest = {rank: {"state": one.state | one.loose, **one.extras} for rank, one in named.items()}
        placed = (group for one in named.values() for group in enumerate(one.groups))
        try:
            joined = groups.joined(placed, where, MODEL_ALONE)
        except MismatchError as error:
            return unavailable(error)
        return self._by_key(rest, path) | {"param_groups": joined}


def _merge_by_key(values: Sequence[Any], path: tree.Path) -> bool:
    """Whether containers are parts of one. A loader's positions by shard, say, are not."""
    first = values[0]
    if all(isinstance(value, dict) for value in values):
        alike = all(value.keys() == first.keys() for value in values)
        return alike or not path or any(map(_has_values, values))
    alike = all(type(value) is type(first) for value in values)
    return alike and _has_values(first) and len({len(value) for value in values}) == 1


def _by_key(held: Held) -> dict[Any, dict[int, Any]]:
    found: dict[Any, dict[int, Any]] = {}
    for rank, node in held.items():
        for key, child in tree.children(node):
            found.setdefault(key, {})[rank] = child
    return found


def _copies(held: Mapping[int, Share], ranks: Sequence[int]) -> list[list[int]]:
    """The ranks of each whole copy of a tensor. Copy n has the n-th holder of each slot."""
    seen: dict[Any, int] = {}

    def copy_of(rank: int) -> object:
        share = held[rank]
        kind = share.shape, share.dtype, share.slots
        seen[kind, share.slot] = number = seen.get((kind, share.slot), -1) + 1
        return kind, number

    return grouped(ranks, copy_of)


def _is_nested_optimizer(node: tree.Node) -> bool:
    return optimizers.is_optimizer(node) and "param_groups" in node


def _has_values(node: object) -> bool:
    return any(is_value(leaf) or "param_groups" in path for path, leaf in tree.leaves(node))


def _is_blank(node: object) -> bool:
    """What the other ranks save when one rank alone has gathered the state."""
    return node is None or (isinstance(node, dict) and not node)


def _members(stored: optimizers.StoredOptimizer) -> list:
    return [[group.get(key) for key in optimizers.MEMBER_KEYS] for group in stored.groups]


def joined_groups(by_rank: Sequence[Sequence[dict]]) -> list[dict]:
    """The groups of all stages. Those with the same position and settings become one."""
    return groups.joined((g for own in by_rank for g in enumerate(own)), "", "", first=True)
