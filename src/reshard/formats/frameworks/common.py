"""What the frameworks' readers share: numbered files, side files, and values held by each rank."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from reshard.core import dtypes, limits, tree
from reshard.core.equality import all_same
from reshard.core.errors import DamageError, ReshardError, damaged, listing, parsing
from reshard.core.findings import Finding
from reshard.core.index import Hints, Index, fingerprint_of
from reshard.core.lazy import LazyTensor
from reshard.core.values import Deferred, RankValues
from reshard.formats import torch_save
from reshard.storage.places import Entries, Place
from reshard.storage.threads import run_requests

# No job has this many ranks; a larger claim would only make the list of missing files endless.
MOST_RANKS = 1 << 20
_TRACKER = "latest_checkpointed_iteration.txt"


def numbered(names: Iterable[str], pattern: str) -> dict[int, str]:
    """The names that match, in the order of the number in the pattern's first group."""
    matches = filter(None, map(re.compile(pattern).fullmatch, names))
    return dict(sorted((int(match[1] or 0), match[0]) for match in matches))


def missing_ranks(
    folder: Place, found: Collection[int], name_of: Callable[[int], str], size: int | None = None
) -> DamageError | None:
    """The error for a set of files that lacks some ranks. The highest gives the default `size`."""
    size = max(found, default=0) + 1 if size is None else size
    limits.check(folder, "the number of ranks", size, MOST_RANKS)
    absent = [f"rank {rank} ({name_of(rank)})" for rank in range(size) if rank not in found]
    if not absent:
        return None
    return damaged(folder, f"of {size} ranks' files, these are missing: {listing(absent)}")


def rank_files(
    folder: Place, found: Mapping[int, str], name_of: Callable[[int], str], size: int | None = None
) -> list[Place]:
    """One file for each rank, in order. Raises if any is missing."""
    if error := missing_ranks(folder, found, name_of, size):
        raise error
    return [folder / found[rank] for rank in range(size or len(found))]


def rank_values(
    folder: Place, found: Mapping[int, str], name_of: Callable[[int], str], size: int | None = None
) -> Index:
    """Small torch.save files, one for each rank. A missing one spoils only its own item."""
    error = missing_ranks(folder, found, name_of, size)
    values = RankValues(
        Deferred.failing(error) if error and rank not in found else deferred(folder / found[rank])
        for rank in range(size or max(found) + 1)
    )
    problems = (Finding(error),) if error else ()
    return Index(values, "torch", str(folder), world_size=len(values), problems=problems)


def deferred(file: Place) -> Deferred:
    return Deferred(lambda: torch_save.read_tree(file), file.size())


def read_each(files: Sequence[Place]) -> list[Index]:
    return run_requests(torch_save.read_index, files, any(file.remote for file in files))


def read_tag(file: Place) -> str:
    """What a tracker file such as `latest` names."""
    with parsing(file, "tracker file"):
        return file.head(4096).decode("utf-8-sig").strip()


def tracked(
    folder: Place, entries: Entries, name_of: Callable[[str], str]
) -> tuple[Place, Entries]:
    """The step that a run's folder stands for, under Megatron's convention. Else the folder."""
    if _TRACKER in entries:
        latest = folder / name_of(read_tag(folder / _TRACKER))
        if latest.kind() == "folder":
            return latest, latest.entries()
    return folder, entries


def unfinished(folder: Place) -> DamageError:
    return damaged(folder, "the file .metadata is missing, so the save never finished")


def fingerprint(parts: Iterable[Index]) -> int:
    return fingerprint_of([part.fingerprint for part in parts])


def unavailable(error: ReshardError) -> dict[str, Deferred]:
    """Stands for an optimizer that cannot be read, so that the weights still can."""
    return {"state": Deferred.failing(error), "param_groups": Deferred.failing(error)}


def rounded_pairs(
    weights: Mapping[str, Any], own: Mapping[str, Any]
) -> list[tuple[str, LazyTensor, LazyTensor]]:
    """Each master among `weights` whose copy in `own` needs no scale to be compared with it."""
    return [
        (name, master, copy)
        for name, master in weights.items()
        if isinstance(copy := own.get(name), LazyTensor)
        and copy is not master
        and same_shape(master, copy)
        and all(dtypes.is_float(one.dtype) for one in (master, copy))
        and 1 < copy.dtype.itemsize <= master.dtype.itemsize
    ]


def same_shape(a: object, b: object) -> bool:
    return isinstance(a, LazyTensor) and isinstance(b, LazyTensor) and a.shape == b.shape


def lost(error: ReshardError) -> Index:
    """Stands for an entry whose file is gone, so that no copy of the rest passes for the whole."""
    return Index(Deferred.failing(error), "", error.where, problems=(Finding(error),))


def optional(load: Callable[[], Index], where: object) -> Index:
    """An optimizer that cannot be read leaves the weights readable."""
    try:
        return load()
    except ReshardError as error:
        return Index(unavailable(error), "", str(where), problems=(Finding(error),))


def combined(base: Index, parts: Mapping[str, Index]) -> Index:
    """`base`, with each part's tree as one more entry."""

    def refine(hints: Hints) -> Index:
        refined = dict(parts)
        for key, part in parts.items():
            if part.refine:
                load = partial(part.refine, hints)
                refined[key] = load() if key.startswith("model") else optional(load, base.where)
        return combined(base.refine(hints) if base.refine else base, refined)

    every = [base, *(part.under(key) for key, part in parts.items())]
    return replace(
        base,
        tree=base.tree | {key: part.tree for key, part in parts.items() if key not in base.tree},
        fingerprint=fingerprint(every),
        problems=tuple(problem for part in every for problem in part.problems),
        notes=tuple(dict.fromkeys(note for part in every for note in part.notes)),
        refine=refine if any(part.refine for part in every) else None,
    )


def agreed(values: Sequence[object]) -> object:
    """What every rank saved, if that is one value, and else what each did."""
    return values[0] if all_same(values, exact=True) else RankValues(values)


def agreed_later(values: RankValues) -> Deferred:
    """As `agreed`, for values that are read only when they are asked for."""
    return Deferred(lambda: agreed(tree.fetched(values)), sum(value.nbytes for value in values))
