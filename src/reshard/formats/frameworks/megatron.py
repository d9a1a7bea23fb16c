"""Megatron Core's `torch_dist`: DCP with layers stacked, and the rest in `common.pt`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations, product
from math import prod
from typing import Any

from reshard.core import dtypes, lazy, limits, tree
from reshard.core.equality import all_same
from reshard.core.errors import (
    MismatchError,
    ReshardError,
    UnsupportedError,
    damaged,
    listing,
    parsing,
)
from reshard.core.index import Hints, Index, Masters, Outline
from reshard.core.lazy import LazyTensor
from reshard.core.values import Deferred
from reshard.formats import dcp, torch_save
from reshard.formats.codecs import json_reader
from reshard.formats.frameworks import common
from reshard.formats.frameworks.common import Entries
from reshard.naming import lookup, names, optimizers
from reshard.storage.places import Place
from reshard.translation import megatron
from reshard.translation.records import MEGATRON, Record

_OPTIMIZER = re.compile(r"(?:chained_\d+\.)*optimizer\.(?:state\.(\w+)\.(.+)|.*)", re.DOTALL)
_MASTERS = ("fp32_param", "param")
_FROM_MASTERS = "The weights are the optimizer's fp32 masters."
_NO_MEMBERS = (
    "Megatron does not record which group each parameter was in. "
    'Load this optimizer with hyperparameters="keep".'
)
_SHIFTED = (
    'Megatron Core 0.15 to 0.19 can save a "fully_reshardable" optimizer at wrong offsets; '
    "0.20.1 has the fix."
)

#: For a stacked tensor's key: where its leading indices go among the segments of a layer's name.
Stacking = Mapping[str, tuple[int, ...]]


def read(folder: Place, entries: Entries) -> Index | None:
    folder, entries = common.tracked(
        folder, entries, lambda tag: f"iter_{int(tag):07d}" if tag.isdecimal() else tag
    )
    if any(re.fullmatch(r"mp_rank_\d+(_\d+)*", name) for name in entries):
        raise UnsupportedError(
            "this is Megatron-LM's legacy format, with a folder for each rank.",
            "Convert it with Megatron's --ckpt-convert-format torch_dist. If there is only one "
            "rank, open the file in mp_rank_00 itself.",
            folder,
        )
    # Other tools write a metadata.json too, and theirs need not be valid.
    if not entries.get("metadata.json"):
        return None
    if b"sharded_backend" not in (folder / "metadata.json").head(1024):
        return None
    with parsing(folder, "Megatron checkpoint"):
        backend = json_reader.read(folder / "metadata.json")["sharded_backend"]
        if backend == "torch_dist":
            return _read(folder, entries)
    if ".metadata" in entries:
        return None
    raise UnsupportedError(
        f"Megatron's {backend} backend is not supported.",
        "Convert it with Megatron's --ckpt-convert-format torch_dist.",
        folder,
    )


def _read(folder: Place, entries: Entries) -> Index:
    stored = dcp.read(folder)
    if stored is None:
        raise common.unfinished(folder)
    items = dict(stored.tree)
    rest: dict[str, Any] = {}
    lost = None
    if "common.pt" in entries:
        rest = dict(torch_save.read_tree(folder / "common.pt"))
    elif shards := [key for key in items if key.startswith("common_state/")]:
        (rest,) = tree.fetched(items.pop(shards[0]))
    else:
        lost = damaged(folder, "common.pt is missing")
        stored = common.combined(stored, {"common": common.lost(lost)})
        rest["common"] = stored.tree["common"]
    weights, state, flat = {}, {}, []
    for key, value in items.items():
        if match := _OPTIMIZER.fullmatch(key):
            if match[1] and common.same_shape(value, items.get(match[2])):
                state[match[2], match[1]] = value
            else:
                flat.append(key)
        elif "/shard_" in key and not isinstance(value, LazyTensor):
            name, _, shard = key.rpartition("/")
            owner = rest.setdefault("extra_state", {}) if names.EXTRA_STATE in name else rest
            owner.setdefault(name, {})[shard] = value
        else:
            weights[key] = value
    notes = list(stored.notes)
    kept = {key[0]: state.pop(key) for key in list(state) if key[1] in _MASTERS}
    masters = {key: value for key, value in kept.items() if dtypes.is_float(value.dtype)}
    if masters:
        notes.append(_FROM_MASTERS)
    if len(masters) < len(kept):
        notes.append("The optimizer keeps only the low bits of its masters, which are not read.")
    own, weights = weights, weights | masters
    pairs = common.rounded_pairs(masters, own)
    settings, refusal = rest.pop("optimizer", None), _flat_buckets(folder, flat)
    if refusal:
        notes.append(refusal.summary)
    record = Record(MEGATRON, settings=megatron.settings_of(lookup.read(rest.get("args"))))
    base = replace(stored, format="megatron", producer="Megatron Core")

    def index(model: Outline | None) -> Index:
        stacking = _by_convention(weights) if model is None else _by_model(weights, model, folder)
        unknown = [k for k in weights if k not in stacking and _looks_stacked(weights[k])]
        error = _ask(folder, unknown) if unknown and model is None else None

        def by_layer(stacks: Mapping[str, Any]) -> dict[str, Any]:
            layers = {}
            for key, value in stacks.items():
                if error and key in unknown:
                    layers[key] = Deferred.failing(error)
                else:
                    layers.update(_unstacked(key, value, stacking))
            return record.on(layers) if megatron.WORDS in layers else layers

        found: dict[str, Any] = {"model": by_layer(weights)}
        if state or refusal:
            failure = refusal or error or lost
            found["optimizer"] = (
                common.unavailable(failure) if failure else _optimizer(state, settings, stacking)
            )
        more = ["Layers are stacked: pass model= (--model) to name them."] if error else []
        if state and not (refusal or error or lost) and len(found["optimizer"]["param_groups"]) > 1:
            more.append(_NO_MEMBERS)
        found |= {key: value for key, value in rest.items() if key not in found}
        said = _FROM_MASTERS, _NO_MEMBERS
        both = Masters(("model",), pairs, lambda: by_layer(own), _SHIFTED, said) if pairs else None
        return replace(base, tree=found, notes=(*notes, *more), refine=refine, masters=both)

    def refine(hints: Hints) -> Index:
        with parsing(folder, "Megatron checkpoint"):
            return index(hints.model)

    return index(None)


def _flat_buckets(folder: Place, keys: list[str]) -> ReshardError | None:
    if not keys:
        return None
    return UnsupportedError(
        f"the state of Megatron's distributed optimizer is in flat buckets (such as {keys[0]}), "
        "which do not say where each parameter lies.",
        'Load the model alone (--only model), or save again as "fully_reshardable". ' + _SHIFTED,
        folder,
    )


def _ask(folder: Place, keys: list[str]) -> ReshardError:
    return MismatchError(
        [
            "Megatron stacks layers along a new first dimension and does not mark it. "
            "These look stacked:",
            f"  {listing(keys)}",
        ],
        "Pass model= with the model, or on the command line --model package.module:factory.",
        folder,
    )


def _looks_stacked(value: object) -> bool:
    """Each layer is saved on its own, so every chunk of a stack is one deep."""
    if not isinstance(value, LazyTensor) or value.shape in ((), (1,)) or not value.nbytes:
        return False
    return all(piece.box.sizes[0] == 1 for piece in lazy.pieces_of(value))


def _by_convention(weights: Mapping[str, Any]) -> Stacking:
    """Megatron's own blocks file layer N of `decoder.layers.N.x` under `decoder.layers.x`."""
    found = {}
    for key, value in weights.items():
        match = re.match(r"(.*\.)?(en|de)coder\.layers\.(?!\d+\.)", key)
        if match and _looks_stacked(value):
            found[key] = (match[0].count("."),)
    return found


def _by_model(weights: Mapping[str, Any], model: Outline, folder: Place) -> Stacking:
    """A key is a stack if it is one of the model's names without some of its numbers."""
    options: dict[str, set[tuple[tuple[int, ...], int]]] = {}
    for weight in model.weights:
        parts = weight.name.split(".")
        numbers = [at for at, part in enumerate(parts) if part.isdecimal()]
        for dropped in (c for n in range(len(numbers) + 1) for c in combinations(numbers, n)):
            key = ".".join(part for at, part in enumerate(parts) if at not in dropped)
            options.setdefault(key, set()).add((dropped, len(dropped) + len(weight.shape)))
    found = dict(_by_convention(weights))
    for key, value in weights.items():
        plain = names.plain(key)
        fitting = {at for at, ndim in options.get(plain, ()) if ndim == getattr(value, "ndim", -1)}
        if () in fitting:
            found.pop(key, None)
        elif len(fitting) > 1:
            raise MismatchError(
                f"the layers stacked in {key} could be numbered at more than one place in the "
                "model's names.",
                "Pass model= with a module whose names differ in more than their numbers.",
                folder,
            )
        elif fitting:
            wrappers = key.count(".") - plain.count(".")
            found[key] = tuple(at + wrappers for at in fitting.pop())
    return found


def _unstacked(key: str, value: Any, stacking: Stacking) -> Iterator[tuple[str, Any]]:
    """Every slice of a stack, so that layers which the model lacks are not overlooked."""
    if key not in stacking:
        yield key, value
        return
    places = stacking[key]
    counts = value.shape[: len(places)]
    limits.check(key, "the number of stacked layers", prod(counts), limits.TENSORS)
    for numbers in product(*map(range, counts)):
        parts = key.split(".")
        for at, number in zip(places, numbers):
            parts.insert(at, str(number))
        yield ".".join(parts), value[numbers]


def _optimizer(
    stacked: Mapping[tuple[str, str], LazyTensor], settings: object, stacking: Stacking
) -> dict[str, Any]:
    """State by name. The groups have lost their members, unless there is only one."""
    saved = [tree.get(settings, path) for path in optimizers.find(settings)]
    groups = [optimizers.settings(group) for one in saved for group in one["param_groups"]]
    steps = [one.get("state", {}).get("common_step") for one in saved]
    steps = [step for step in steps + [group.get("step") for group in groups] if step is not None]
    shared = steps and all_same(steps)
    state: dict[str, dict[str, Any]] = {}
    for (key, kind), value in stacked.items():
        for name, part in _unstacked(key, value, stacking):
            state.setdefault(name, {"step": steps[0]} if shared else {})[kind] = part
    if len(groups) == 1:
        groups[0]["params"] = list(state)
    return {"state": state, "param_groups": groups}
