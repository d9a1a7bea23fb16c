"""Optimizer state by name, out of the ranks' raw `optimizer.state_dict()`s under FSDP1.

With use_orig_params=False an id is a unit, and each rank has an equal, padded slice of it. With
True an id is a parameter, and each rank has what falls in its slice, which may be nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from reshard.core import lazy
from reshard.core.errors import MODEL_ALONE, MismatchError, count, damaged, printable
from reshard.core.index import Weight
from reshard.core.lazy import LazyTensor
from reshard.formats.rank_files import flat_weights, units
from reshard.formats.rank_files.merge import Slices
from reshard.formats.rank_files.units import SavedModel, Units
from reshard.formats.replicas import agreed, equal
from reshard.naming import names, optimizer_ids, optimizers, positions
from reshard.naming.optimizers import StoredOptimizer
from reshard.naming.targets import WantedOptimizer

#: The parameters that each id stands for.
Members = dict[Any, tuple[Weight, ...]]


def by_name(slices: Slices, model: SavedModel, hints: Sequence[str] | None) -> dict:
    where = slices.where
    if slices.doubt:
        raise _refusal(where, slices.doubt, "Name the files by rank alone, as they were written.")
    if not slices.job.by_rows:
        raise _refusal(
            where,
            "those were made of tensor-parallel shards whose layout the files do not record",
            "Load the model alone, or save the optimizer with get_state_dict or reshard.save.",
        )
    ranks = [optimizers.read(node, where) for node in slices.nodes]
    settings = [(one.groups, one.extras, one.loose) for one in ranks]
    if not all(equal(settings[0], other) for other in settings[1:]):
        raise damaged(
            where, "the ranks' param_groups differ, so their files are not all from one save"
        )
    failures, joined = [], []
    for copies in _arrangements(ranks, slices.job.slots):
        try:
            joined.append(_join(copies, model, hints))
        except MismatchError as error:
            failures.append(error)
    if not joined:
        raise failures[0]
    if len(joined) > 1 and not all(equal(joined[0], other) for other in joined[1:]):
        raise _refusal(
            where,
            "the slices fit more than one way of sharding",
            "Put the model's files beside the optimizer's, since they say how it was sharded.",
        )
    return joined[0]


def _refusal(where: str, cause: str, remedy: str) -> MismatchError:
    return MismatchError(
        f"the optimizer state is sliced as FSDP's flat parameters were, and {cause}.",
        remedy,
        where,
    )


def _arrangements(
    ranks: list[StoredOptimizer], slots: int | None
) -> Iterator[list[StoredOptimizer]]:
    """Each list of ranks that could be one whole copy, the others being proved replicas of it."""
    world, found = len(ranks), False
    for size in [slots] if slots and world % slots == 0 else range(world, 0, -1):
        if world % size:
            continue
        side_by_side = [ranks[slot::size] for slot in range(size)]
        interleaved = [ranks[slot * world // size :][: world // size] for slot in range(size)]
        for holders in (side_by_side, interleaved):
            shares = [_one_of(replicas) for replicas in holders]
            if all(shares):
                found = True
                yield [share for share in shares if share]
                break
    if not found:
        raise damaged(ranks[0].where, "ranks that held replicas saved different optimizer state")


def _one_of(replicas: Sequence[StoredOptimizer]) -> StoredOptimizer | None:
    first = replicas[0]
    keys = [{key: set(values) for key, values in one.state.items()} for one in replicas]
    if any(other != keys[0] for other in keys[1:]):
        return None
    state: dict[Any, dict] = {key: {} for key in first.state}
    for key, values in first.state.items():
        for name, value in values.items():
            copies = [one.state[key][name] for one in replicas]
            if all(isinstance(copy, LazyTensor) for copy in copies):
                if (value := agreed(copies)) is None:
                    return None
            elif not all(equal(value, copy) for copy in copies):
                return None
            state[key][name] = value
    return replace(first, state=state)


def _join(ranks: list[StoredOptimizer], model: SavedModel, hints: Sequence[str] | None) -> dict:
    first = ranks[0]
    ids = list(dict.fromkeys(key for one in ranks for key in one.members))
    state = {key: _concatenated(ranks, key) for key in ids}
    sizes = {key: _size(values, key, first.where) for key, values in state.items()}
    lengths = [[_size(one.state.get(key, {}), key, first.where) for one in ranks] for key in ids]
    parameters = units.distinct(model.parameters)
    counts = [len(parameters), sum(weight.trainable for weight in parameters)]
    counts.append(sum(map(len, model.outline.groups or ())))
    ragged = any(len(set(found)) > 1 for found in lengths)
    named = not any(
        map(units.is_flat, (optimizers.stated_names(first) or {0: "flat_param"}).values())
    )
    members = None
    if ragged or named or len(ids) in counts:
        try:
            members = _as_parameters(first, sizes, model)
        except MismatchError:
            if ragged or named or len(first.groups) > 1:
                raise
    members = members or _as_units(first, sizes, len(ranks), model, hints)
    return _named(first, state, members, model)


def _is_slice(name: object, value: object) -> bool:
    shape = value.shape if isinstance(value, LazyTensor) else ()
    return bool(shape) and not optimizers.is_count(name, shape)


def _concatenated(ranks: Sequence[StoredOptimizer], key: object) -> dict:
    held = [one.state[key] for one in ranks if one.state.get(key)]
    held = [v for v in held if _size(v, key, ranks[0].where) != 0] or held
    if any(values.keys() != held[0].keys() for values in held):
        raise damaged(
            ranks[0].where,
            f"the ranks hold different kinds of optimizer state for parameter id {key}",
        )
    joined = {}
    for name, value in held[0].items() if held else ():
        parts = [values[name] for values in held]
        if _is_slice(name, value):
            joined[name] = lazy.concat(parts)
        elif all(equal(value, part) for part in parts):
            joined[name] = value
        else:
            raise damaged(
                ranks[0].where,
                f"{printable(name)} of parameter id {key} differs by rank, so the files are not "
                "all from one save",
            )
    return joined


def _size(values: dict, key: object, where: str) -> int | None:
    sizes = {value.shape[0] for name, value in values.items() if _is_slice(name, value)}
    if len(sizes) > 1:
        raise _refusal(
            where,
            f"the state of parameter id {key} is not one number for each element",
            MODEL_ALONE,
        )
    return sizes.pop() if sizes else None


def _groups(stored: StoredOptimizer, model: SavedModel) -> list[list[Weight]]:
    """The parameters of each group, where the optimizer is known or has just one."""
    parameters = units.distinct(model.parameters)
    if model.outline.groups is None:
        if len(stored.groups) > 1:
            raise _refusal(
                stored.where,
                f"nothing says which parameters are in each of its {len(stored.groups)} groups",
                "Pass model= with the model and its optimizer, built as they were when saving.",
            )
        return [list(parameters)]
    known = {weight.name: weight for weight in model.parameters}
    saved = {weight.name: at for at, weight in enumerate(model.parameters)}
    own = enumerate(units.alone(model.outline).parameters)
    places = {weight.name: (at, saved[weight.name]) for at, weight in own if weight.name in saved}
    ordered = (positions.in_saved_order(group, places) for group in model.outline.groups)
    return [[known[name] for name in group if name in known] for group in ordered]


def _as_parameters(stored: StoredOptimizer, sizes: dict, model: SavedModel) -> Members:
    known = {model.saved_name(names.plain(w.name)): w for w in model.parameters}
    groups = None
    if optimizers.stated_names(stored := replace(stored, state={})) is None:
        called = {weight: name for name, weight in known.items()}
        groups = tuple(tuple(called[w] for w in group) for group in _groups(stored, model))
    frozen = frozenset(name for name, weight in known.items() if not weight.trainable)
    live = WantedOptimizer(groups, {name: weight.shape for name, weight in known.items()}, frozen)
    found = {key: known[name] for name, key in optimizer_ids.name(stored, live).labels.items()}
    for key, size in sizes.items():
        weight = found.get(key)
        if weight is None or size not in (None, prod(weight.shape)):
            would_be = f"{weight.name}, of shape {weight.shape}" if weight else "no parameter"
            raise _refusal(
                stored.where,
                f"parameter id {key} has {count(size or 0, 'element')}, but in this model it would "
                f"be {would_be}",
                "Pass model= with the model and optimizer that were saved, and every rank's file.",
            )
    return {key: (found[key],) for key in sizes}


def _as_units(
    stored: StoredOptimizer, sizes: dict, ranks: int, model: SavedModel, hints: Sequence[str] | None
) -> Members:
    groups = _groups(stored, model) if len(stored.groups) > 1 else None

    def match(found: Units) -> Members | None:
        trainable = [unit for unit in found.values() if any(w.trainable for w in unit)]
        for listed in (list(found.values()), trainable):
            by_group = [listed]
            if groups is not None:
                leaders = {unit[0].name: unit for unit in listed}
                by_group = [[leaders[w.name] for w in g if w.name in leaders] for g in groups]
            if [len(g) for g in by_group] == [len(g.get("params", ())) for g in stored.groups]:
                members = dict(zip(stored.members, (unit for g in by_group for unit in g)))
                padded = {k: (n := units.numel(unit)) + -n % ranks for k, unit in members.items()}
                if all(size in (None, padded.get(key)) for key, size in sizes.items()):
                    return members
        return None

    named = units.named(model, hints, stored.where)
    options = [named] if named else units.inferred(model, len(sizes), lambda u: bool(match(u)))
    if len(options) > 1:
        raise _refusal(
            stored.where,
            f"its sizes fit the units {units.describe(options[0])} as well as "
            f"{units.describe(options[1])}",
            "Pass units= with the modules that FSDP wrapped.",
        )
    if options and (members := match(options[0])):
        return members
    wrapping = f"the units {units.describe(named)}" if named else "any wrapping by module class"
    raise _refusal(
        stored.where,
        f"its {count(len(sizes), 'flat parameter')}, from {count(ranks, 'rank')}, do not have the "
        f"sizes that this model has with {wrapping}",
        "Pass model= with the model that was saved and units= with the modules that FSDP wrapped, "
        "and check that no rank's file is missing.",
    )


def _named(stored: StoredOptimizer, state: dict, members: Members, model: SavedModel) -> dict:
    named: dict[str, dict] = {}
    for key, values in state.items():
        starts = flat_weights.starts_of(members[key])
        for kind, value in values.items():
            cut = flat_weights.carve(value, members[key], starts) if _is_slice(kind, value) else {}
            for weight in members[key]:
                entry = named.setdefault(model.saved_name(weight.name), {})
                entry[kind] = cut.get(weight.name, value)
    position = {weight.name: at for at, weight in enumerate(model.parameters)}
    groups = []
    for group in stored.groups:
        found = [weight.name for key in group["params"] for weight in members[key]]
        if len(found) > len(group["params"]):  # list them as a plain optimizer would
            found.sort(key=position.__getitem__)
        groups.append(optimizers.settings(group) | {"params": list(map(model.saved_name, found))})
    return replace(stored, state=named, groups=groups).as_tree()
