"""Sorting files into sets with one file for each rank, and proving each set complete."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, product
from math import prod

from reshard.core import tree
from reshard.core.errors import DamageError, ReshardError, count, listing
from reshard.core.lazy import LazyTensor
from reshard.formats.rank_files import numbering
from reshard.formats.rank_files.files import RankFile
from reshard.formats.rank_files.numbering import Numbering, grouped
from reshard.formats.replicas import agreed
from reshard.naming import optimizers

_NAMED_RANKS = 64


@dataclass(frozen=True)
class Namesakes:
    """Files that seem to belong together, in no order."""

    files: list[RankFile]
    stem: str
    named: Numbering

    @property
    def is_placed(self) -> bool:
        """Whether the content of the files says which rank wrote them."""
        return any(file.rank is not None for file in self.files)

    @property
    def has_weights(self) -> bool:
        return any(file.weights for file in self.files)

    @property
    def names(self) -> list[str]:
        return [file.name for file in self.files]


@dataclass
class Sorting:
    sets: list[Namesakes] = field(default_factory=list)
    shared: list[RankFile] = field(default_factory=list)  # written once, by any rank
    separate: list[Namesakes] = field(default_factory=list)  # checkpoints of different times


@dataclass(frozen=True)
class RankSet:
    files: list[RankFile]  # by rank
    world: int
    notes: tuple[str, ...] = ()
    #: Why the order of the files cannot be trusted, if it cannot.
    doubt: str | None = None


def sort_out(files: Mapping[str, RankFile]) -> Sorting:
    groups = [
        Namesakes(
            [files[name] for name in names], numbering.stem(names), numbering.numbering(names)
        )
        for alike in grouped(files, numbering.pattern)
        for names in numbering.divide(alike)
    ]
    sorting, unsure = Sorting(), []
    for group in groups:
        if _spans_time(group):
            sorting.separate.append(group)
        elif group.is_placed or group.named.word:
            sorting.sets.append(group)
        elif len(group.files) == 1:
            sorting.shared += group.files
        else:
            unsure.append(group)
    known = [set(group.named.numbers) for group in sorting.sets]
    for group in unsure:
        fits = any(set(group.named.numbers) <= numbers for numbers in known) or _is_one_job(group)
        (sorting.sets if fits else sorting.separate).append(group)
    sorting.sets = _pooled(sorting.sets)
    if any(len(group.files) > 1 for group in sorting.sets):
        once = [group for group in sorting.sets if _is_rank_zero_alone(group)]
        sorting.shared += [group.files[0] for group in once]
        sorting.sets = [group for group in sorting.sets if not _is_rank_zero_alone(group)]
    return sorting


def _spans_time(group: Namesakes) -> bool:
    if len(group.files) > 1 and all(file.world == 1 for file in group.files):
        return not group.named.word or numbering.counts_steps(group.names)
    if not numbering.counts_steps(group.names):
        return False
    # `step_0.pt`, `step_1.pt` are a set if their content says that the number is the rank.
    return bool(group.named.word) or [(file.rank,) for file in group.files] != group.named.numbers


def _is_rank_zero_alone(group: Namesakes) -> bool:
    return group.named.numbers == [(0,)] and not group.named.total and not group.is_placed


def _is_one_job(group: Namesakes) -> bool:
    """Whether files with bare numbers hold pipeline stages or replicas, and not a history."""
    first = min(group.named.numbers)
    if are_stages(group.files):
        return max(first) <= 1
    if any(first):
        return False
    for path, weight in group.files[0].weights.items():
        copies = [file.weights.get(path) for file in group.files]
        plain = [copy for copy in copies if isinstance(copy, LazyTensor)]
        # Vectors may differ, since the running statistics of replicas do.
        if len(weight.shape) > 1 and (len(plain) < len(copies) or agreed(plain) is None):
            return False
    return True


def are_stages(files: Sequence[RankFile]) -> bool:
    """Whether no file has all the names of weights, as under pipeline parallelism."""
    everything = {path for file in files for path in file.weights}
    return all(len(file.weights) < len(everything) for file in files)


def _pooled(groups: list[Namesakes]) -> list[Namesakes]:
    """Join groups that state their ranks and lack some, since their names follow no pattern."""
    partial = [group for group in groups if _lacks_ranks(group)]
    result = [group for group in groups if not _lacks_ranks(group)]
    for alike in grouped(partial, _outline):
        twins = [g for g in result if g.is_placed and _outline(g) == _outline(alike[0])]
        if len(alike) == len(alike[0].files) == len(twins) == 1:  # a stray copy of one file
            result.remove(twins[0])
            alike = [*twins, *alike]
        files = [file for group in alike for file in group.files]
        unnamed = Namesakes(files, "", Numbering([()] * len(files), "", None))
        result.append(alike[0] if len(alike) == 1 else unnamed)
    return result


def _lacks_ranks(group: Namesakes) -> bool:
    return len(group.files) < max(file.world for file in group.files)


def _outline(group: Namesakes) -> Hashable:
    root = next(file.tree for file in group.files if file.shares)
    nested = frozenset(key for key, child in tree.children(root) if tree.is_container(child))
    return nested, optimizers.is_optimizer(root)


def arrange(group: Namesakes, siblings: Sequence[Namesakes], where: str) -> RankSet:
    """Put a group's files in the order of their ranks. Raises unless each rank has exactly one."""
    for file in group.files:
        if file.error:
            raise file.error
    if group.is_placed:
        return _by_content(group, where)
    numbers = group.named.numbers
    guides = [g for g in siblings if g.is_placed and set(numbers) <= set(g.named.numbers)]
    stated = {n: file.rank for g in guides[:1] for n, file in zip(g.named.numbers, g.files)}
    ranks, world = _by_name(group, where)
    doubt = None
    if len(numbers[0]) > 1 and stated and None not in stated.values():
        ranks = [stated[number] or 0 for number in numbers]
    elif len(numbers[0]) > 1:
        doubt = (
            "two numbers vary in the files' names, and the files do not say how these combine "
            "into a rank"
        )
    elif any(stated.get(number) not in (None, rank) for number, rank in zip(numbers, ranks)):
        doubt = f"{listing(guides[0].names)} were not written by the ranks that their names give"
    namesakes = [g for g in siblings if g.named.word == group.named.word]
    known = max([group.named.total or 0, *(f.world for g in guides + namesakes for f in g.files)])
    world = max(world, known, *(len(g.files) for g in namesakes if not g.is_placed))
    files = _ordered(group, ranks, world, where)
    if known or world == 1:
        return RankSet(files, world, doubt=doubt)
    note = (
        f"Neither {listing(group.names[:1])} nor the other ranks' files record the number of "
        f"ranks. It is taken to be {world}, so shapes are inferred, and a missing last file would "
        "go unnoticed."
    )
    return RankSet(files, world, (note,), doubt)


def _by_content(group: Namesakes, where: str) -> RankSet:
    stated = [file.rank for file in group.files]
    ranks = [rank for rank in stated if rank is not None]
    if len(ranks) < len(stated):
        ranks = _by_name(group, where)[0] if all(group.named.numbers) else ranks
        if len(ranks) < len(stated) or any(a not in (None, b) for a, b in zip(stated, ranks)):
            silent = [file.name for file in group.files if file.rank is None]
            raise _incomplete(where, f"nothing says which ranks wrote {listing(silent)}")
    world = max(max(ranks) + 1, *(file.world for file in group.files))
    if sorted(ranks) == list(range(len(ranks))) and _lacks_only_replicas(group.files, world):
        note = f"The files of {count(world - len(ranks), 'rank')} that held replicas are absent."
        return RankSet(_ordered(group, ranks, len(ranks), where), world, (note,))
    world = max(world, group.named.total or 0)
    return RankSet(_ordered(group, ranks, world, where), world)


def _lacks_only_replicas(files: Sequence[RankFile], world: int) -> bool:
    """Whether the files are whole replicas of a larger job, as when one HSDP group saves."""
    return (
        len(files) < world
        and all(
            share.peers == world and len(files) % share.slots == 0 and not share.fault
            for file in files
            for share in file.shares
        )
        and all(
            len({share.slot for share in alike}) == alike[0].slots
            for alike in zip(*(file.shares for file in files))
        )
    )


def _by_name(group: Namesakes, where: str) -> tuple[list[int], int]:
    """The rank of each file according to its name, and the number of ranks that implies."""
    numbers, word, total = group.named
    if len(numbers[0]) == 1:
        found = [number for (number,) in numbers]
        from_one = 0 not in found and (not word.endswith("rank") or total == max(found))
        return [number - from_one for number in found], max(found) + 1 - from_one
    axes = [range(min(min(values), 1), max(values) + 1) for values in zip(*numbers)]
    present = set(numbers)
    if prod(axis.stop - axis.start for axis in axes) > len(present):
        axes = [axis[: len(present) + 1] for axis in axes]
        absent = islice((n for n in product(*axes) if n not in present), _NAMED_RANKS)
        raise _incomplete(
            where,
            f"beside {listing(group.names[:1])}, the files numbered {listing(absent)} are missing",
        )
    position = {number: rank for rank, number in enumerate(sorted(present))}
    return [position[number] for number in numbers], len(present)


def _ordered(group: Namesakes, ranks: Sequence[int], world: int, where: str) -> list[RankFile]:
    by_rank: dict[int, list[RankFile]] = {}
    for rank, file in zip(ranks, group.files):
        by_rank.setdefault(rank, []).append(file)
    faults = [
        f"rank {rank} is duplicated, in {listing(file.name for file in files)}"
        for rank, files in sorted(by_rank.items())
        if len(files) > 1
    ][:_NAMED_RANKS]
    if absent := world - len(by_rank):
        faults.append(_missing(by_rank, world, absent, group.names[0]))
    if faults:
        raise _incomplete(where, "; ".join(faults))
    return [by_rank[rank][0] for rank in range(world)]


def _missing(present: Collection[int], world: int, absent: int, example: str) -> str:
    named = list(islice((f"rank {r}" for r in range(world) if r not in present), _NAMED_RANKS))
    more = f" and {absent - len(named):,} more" if absent > len(named) else ""
    return (
        f"{example} is one of a set of {world:,} files, one for each rank, and "
        f"{listing(named)}{more} {'is' if absent == 1 else 'are'} missing"
    )


def _incomplete(where: str, cause: str) -> ReshardError:
    return DamageError(
        f"{cause}.",
        "Pass the folder that holds each rank's file once, or a glob that matches just those "
        "files.",
        where,
    )
