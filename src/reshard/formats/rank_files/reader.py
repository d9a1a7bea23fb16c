"""From a folder, a list of files or a single file to one index."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from reshard.core import tree
from reshard.core.errors import MismatchError, ReshardError, UnsupportedError, listing, parsing
from reshard.core.findings import Finding
from reshard.core.index import Hints, Index, fingerprint_of
from reshard.core.values import Deferred, RankValues
from reshard.core.words import words
from reshard.formats import clocks
from reshard.formats.frameworks.common import unavailable
from reshard.formats.frameworks.slices import Dims
from reshard.formats.rank_files import files, flat, numbering, sets, shards, units
from reshard.formats.rank_files.files import RankFile
from reshard.formats.rank_files.merge import Merger, Parallelism
from reshard.formats.rank_files.sets import Namesakes, RankSet, Sorting
from reshard.formats.rank_files.shards import Share
from reshard.naming import optimizers
from reshard.storage.places import Place

FORMAT = "per-rank torch.save"
_SLICED = "The ranks saved different weights. If these are slices, pass split_dims= (--split-dim)."
# A model's file with such a word in its name is not of the last step, as the optimizer's is.
_CHOSEN = re.compile(r"(model|net|ckpt|checkpoint)?(best|ema)(model|net|ckpt|checkpoint|weights)?")


def read(place: Place) -> Index | None:
    """The per-rank files in a folder or in its subfolders, or the parts of one process's save."""
    if place.kind() != "folder":
        return None
    entries = place.entries()
    found = files.read_all(files.in_folder(place, entries))
    sorting = sets.sort_out(found)
    if not any(group.has_weights for group in sorting.sets + sorting.separate):
        below = sets.sort_out(files.read_all(files.in_subfolders(place, entries)))
        sorting.sets += below.sets
        sorting.separate += below.separate
    if sorting.sets or sorting.separate:
        return _index(sorting, str(place))
    if _are_parts(sorting.shared):
        return replace(_index(sorting, str(place)), format="torch.save")
    return None


def _are_parts(held: Sequence[RankFile]) -> bool:
    """Whether these are one model's file and its optimizers', as `model.pt` and `optimizer.pt`."""
    models = [file for file in held if file.weights]
    stepped = [file for file in held if list(optimizers.find(file.tree))]
    if len(models) != 1 or not stepped or models[0] in stepped or models[0].shares:
        return False
    # `model_10.pt` does not go with `optimizer_20.pt`, nor `best.pt` with the last optimizer.
    numbers = {tuple(re.findall("[0-9]+", file.name)) for file in models + stepped}
    return len(numbers) == 1 and not any(map(_CHOSEN.fullmatch, words(models[0].name)))


def read_files(places: Sequence[Place], where: str) -> Index:
    """The checkpoint that these files, or the files in these folders, make up."""
    folder = os.path.commonpath(["/" + place.parent.path for place in places]).strip("/")
    listed = files.expanded(places)
    found = files.read_all({p.path.lstrip("/")[len(folder) :].lstrip("/"): p for p in listed})
    if not found:
        raise UnsupportedError(
            "none of these files was written by torch.save.",
            "Pass the checkpoint's folder, or a glob that matches one file for each rank.",
            where,
        )
    sorting = sets.sort_out(found)
    if sum(bool(file.weights) for file in sorting.shared) > 1 and not sorting.sets:
        raise _separate([file.name for file in sorting.shared], where)
    return _index(sorting, where)


def read_sets(named: Mapping[str, Mapping[int, RankFile]], world: int, where: str) -> Index:
    """For a producer that says which file each of its `world` ranks wrote for each entry."""
    found = [
        Namesakes([*own.values()], name, numbering.Numbering([(r,) for r in own], "rank", world))
        for name, own in named.items()
    ]
    return _index(Sorting(found), where)


def complete(index: Index) -> Index:
    """The index of a single file or of a DCP folder, with its sharded and flat parts resolved."""
    sharded = any(shards.is_sharded(leaf) for _, leaf in tree.leaves(index.tree))
    if not sharded and not any(units.saved_units(node) for _, node in flat.dicts(index.tree)):
        return index
    file = files.describe(index.where.rpartition("/")[2], index.tree, index.where)
    group = Namesakes([file], "", numbering.Numbering([(0,)], "", None))
    ranked = sets.arrange(group, [], index.where)
    root, problems = _merged(ranked, _job([ranked]), index.where, ())
    return flat.offer(
        replace(
            index,
            tree=root,
            world_size=index.world_size or file.world or None,
            problems=(*index.problems, *problems),
            notes=(*index.notes, *ranked.notes),
        )
    )


def _separate(names: Sequence[str], where: str) -> MismatchError:
    return MismatchError(
        "these files are separate checkpoints, and not one for each rank of a job: "
        f"{listing(names)}.",
        "Pass one of them, or a glob that matches the files of one save. If they are from the "
        "ranks of one job, name them rank0.pt, rank1.pt and so on.",
        where,
    )


def _index(sorting: Sorting, where: str, dims: Dims | None = None) -> Index:
    apart = [name for group in sorting.separate for name in group.names]
    has_weights = any(group.has_weights for group in sorting.sets)
    if apart and not has_weights:
        raise _separate(apart, where)
    # A consolidated copy beside the ranks' weights would be their rival for the name "model".
    sharded = any(file.shares for group in sorting.sets for file in group.files)
    rivals = [file for file in sorting.shared if sharded and _is_whole_model(file, sorting.sets)]
    shared = [file for file in sorting.shared if file not in rivals]
    apart += [file.name for file in rivals]
    arranged = [_arranged(group, sorting.sets, where) for group in sorting.sets]
    whole = [one for one in arranged if isinstance(one, RankSet)]
    if arranged and not whole and not any(file.weights for file in shared):
        raise next(one for one in arranged if isinstance(one, ReshardError))
    job = _job(whole)
    entries: dict[str, Any] = {}
    problems: list[Finding] = []
    models = [one.files[0] for one in whole if one.files[0].weights]
    for group, one in zip(sorting.sets, arranged):
        name = _unused(group.stem or _kind(group.files), entries)
        if isinstance(one, RankSet):
            at = (name,) if len(arranged) > 1 or (shared and not group.has_weights) else ()
            entries[name], found = _merged(one, job, where, at, dims)
            problems += found
            if len(models) == 1 and not group.has_weights:
                problems += clocks.out_of_step(models[0].tree, one.files[0].tree, where, at)
        else:
            entries[name] = _unreadable(one, group.files)
            problems.append(Finding(one))
    if len(whole) == len(entries) == 1 and (not shared or _has_entries(whole[0].files[0])):
        (entries,) = entries.values()
    for file in shared:
        name = _unused(numbering.stem([file.name]) or _kind([file]), entries)
        entries[name] = _unreadable(file.error, [file]) if file.error else file.tree
        problems += [Finding(file.error)] if file.error else []
    notes = [note for one in whole for note in one.notes][:1]
    notes += (
        [f"These files are no part of the ranks' checkpoint: {listing(apart)}."] if apart else []
    )
    used = [file for one in whole for file in one.files] + shared
    index = Index(
        entries,
        FORMAT,
        where,
        world_size=max((one.world for one in whole), default=None),
        fingerprint=fingerprint_of([(file.name, file.fingerprint) for file in used]),
        problems=tuple(problems),
        notes=tuple(notes),
    )
    if job.sharded or job.fsdp1 or dims or not _has_unequal_matrices(entries):
        return flat.offer(index)

    def refine(hints: Hints) -> Index:
        if hints.split_dims:
            return _index(sorting, where, hints.split_dims)
        return offered.refine(hints) if offered.refine else offered

    offered = flat.offer(replace(index, notes=(*notes, _SLICED)))
    return replace(offered, refine=refine)


def _has_unequal_matrices(root: object) -> bool:
    """Replicas differ at most in vectors, such as running statistics."""
    return any(
        isinstance(value, RankValues) and files.is_value(value[0]) and value[0].ndim > 1
        for _, node in flat.dicts(root)
        for value in node.values()
    )


def _is_whole_model(file: RankFile, groups: Sequence[Namesakes]) -> bool:
    """Whether a shared file's weights have names that the ranks saved too."""
    saved = {path[-1:] for group in groups for one in group.files for path in one.weights}
    return any(path[-1:] in saved for path in file.weights)


def _arranged(group: Namesakes, groups: Sequence[Namesakes], where: str) -> RankSet | ReshardError:
    """A fault in a set without weights is kept for whoever asks for that set."""
    try:
        return sets.arrange(group, [other for other in groups if other is not group], where)
    except ReshardError as error:
        if group.has_weights or all(file.error for file in group.files):
            raise
        return error


def _unreadable(error: ReshardError, held: Sequence[RankFile]) -> dict[str, Deferred] | Deferred:
    return unavailable(error) if _kind(held) == "optimizer" else Deferred.failing(error)


def _kind(held: Sequence[RankFile]) -> str:
    if any(file.weights for file in held):
        return "model"
    return "optimizer" if any(list(optimizers.find(file.tree)) for file in held) else "state"


def _unused(name: str, entries: dict) -> str:
    options = (name if number == 1 else f"{name}_{number}" for number in range(1, len(entries) + 2))
    return next(option for option in options if option not in entries)


def _has_entries(file: RankFile) -> bool:
    """Whether a file is a dict of entries, beside which others can go, and not one entry."""
    bare = any(len(path) <= 1 for path in file.weights) or optimizers.is_optimizer(file.tree)
    return isinstance(file.tree, dict) and bool(file.weights) and not bare


def _job(whole: Sequence[RankSet]) -> Parallelism:
    firsts = [one.files[0] for one in whole]
    shares = [w for file in firsts for w in file.weights.values() if isinstance(w, Share)]
    slots = {share.slots for share in shares}
    every = (w for one in whole for file in one.files for w in file.weights.values())
    return Parallelism(
        staged=any(sets.are_stages(one.files) for one in whole),
        sharded=bool(shares),
        fsdp1=any(units.saved_units(node) for file in firsts for _, node in flat.dicts(file.tree)),
        slots=slots.pop() if len(slots) == 1 else None,
        by_rows=all(weight.by_rows for weight in every if isinstance(weight, Share)),
    )


def _merged(
    ranked: RankSet, job: Parallelism, where: str, path: tree.Path, dims: Dims | None = None
) -> tuple[Any, list[Finding]]:
    merger = Merger(where, len(ranked.files), job, path, ranked.doubt, dims or {})
    with parsing(where, "set of per-rank files"):
        root = merger.merge(dict(enumerate(file.tree for file in ranked.files)))
    entry = () if any(file.weights for file in ranked.files) else path
    mixed = clocks.mixed_saves([file.tree for file in ranked.files], where, entry)
    return root, [*merger.problems, *mixed]
