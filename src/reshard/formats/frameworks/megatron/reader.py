"""Megatron Core's `torch_dist`: DCP with layers stacked, and the rest in `common.pt`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from reshard.core import dtypes, lazy, tree
from reshard.core.boxes import Shape
from reshard.core.errors import DamageError, ReshardError, UnsupportedError, damaged, parsing
from reshard.core.index import Hints, Index, Masters, Outline
from reshard.core.lazy import LazyTensor
from reshard.core.values import Deferred
from reshard.formats import dcp, torch_save
from reshard.formats.codecs import json_reader
from reshard.formats.frameworks import common
from reshard.formats.frameworks.megatron import buckets, groups, orders, stacks
from reshard.naming import lookup, names
from reshard.storage.places import Entries, Place
from reshard.translation import megatron
from reshard.translation.records import MEGATRON, ModelRecord

_OPTIMIZER = re.compile(r"(?:chained_\d+\.)*optimizer\.(?:state\.(\w+)\.(.+)|.*)", re.DOTALL)
_MASTERS = {"fp32_param", buckets.MASTER}
_STACKED = (
    "Layers are stacked into one tensor: pass model= (--model) to get each under its own name."
)
_FROM_MASTERS = "The weights are the optimizer's fp32 masters."
_LOW_BITS = "The optimizer keeps only the low bits of its masters, which are not read."
_SHIFTED = (
    'Megatron Core 0.15 to 0.19 can save a "fully_reshardable" optimizer at wrong offsets; '
    "0.20.1 has the fix."
)
_OTHER_ORDER = (
    "Flat buckets do not name their parameters. If the model froze some, or is no GPTModel of "
    "Megatron's own layer specs, pass it as model= (--model)."
)

#: By the weight's name, and then by kind: its master, its moments.
_State = dict[str, dict[str, LazyTensor]]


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
    lost = None
    try:
        rest = _common_state(folder, entries, items)
    except DamageError as error:
        lost, stored = error, common.combined(stored, {"common": common.lost(error)})
        rest = {"common": stored.tree["common"]}
    base = replace(stored, format="megatron", producer="Megatron Core")
    contents = _Contents(folder, base, [rest.pop("optimizer", None)], rest, lost)
    for key, value in items.items():
        contents.add(key, value, items)
    return contents.index()


def _common_state(folder: Place, entries: Entries, items: dict[str, Any]) -> dict[str, Any]:
    """What is not sharded, such as `args`. Newer releases keep it in an item, which this takes."""
    if "common.pt" in entries:
        return dict(torch_save.read_tree(folder / "common.pt"))
    if shards := [key for key in items if key.startswith("common_state/")]:
        (rest,) = tree.fetched(items.pop(shards[0]))
        return rest
    raise damaged(folder, "common.pt is missing")


@dataclass
class _Contents:
    """The stored items, sorted by what they are. Layers are still stacked."""

    folder: Place
    base: Index
    settings: list[Any]  # whatever holds the optimizer's groups
    rest: dict[str, Any]
    lost: ReshardError | None
    models: tuple[Outline | None, ...] = (None,)  # as hints have given them
    weights: dict[str, Any] = field(default_factory=dict)
    state: _State = field(default_factory=dict)
    flat: dict[str, Any] = field(default_factory=dict)  # the optimizer's, under no weight's name

    def add(self, key: str, value: Any, items: Mapping[str, Any]) -> None:
        if match := _OPTIMIZER.fullmatch(key):
            if (shaped := _shaped_like(items.get(match[2]), value)) is not None:
                self.state.setdefault(match[2], {})[match[1]] = shaped
            else:
                self.flat[key] = value
                if (found := buckets.KEY.fullmatch(key)) and found["other"] == "optimizer":
                    self.settings.append(value)
        elif "/shard_" in key and not isinstance(value, LazyTensor):
            name, _, shard = key.rpartition("/")
            is_extra = names.EXTRA_STATE in name
            owner = self.rest.setdefault("extra_state", {}) if is_extra else self.rest
            owner.setdefault(name, {})[shard] = value
        else:
            self.weights[key] = value

    def refine(self, hints: Hints) -> Index:
        """The order that `model=` gave still counts when a load adds its target's."""
        with parsing(self.folder, "Megatron checkpoint"):
            return replace(self, models=(*self.models, hints.model)).index()

    def index(self) -> Index:
        weights, folder, model = self.weights, self.folder, self.models[-1]
        stacking = (
            stacks.by_model(weights, model, folder) if model else stacks.by_convention(weights)
        )
        unknown = stacks.unexplained(weights, stacking)
        own = stacks.by_layer(weights, stacking)
        pairs = common.rounded_pairs(_masters(self.state), weights)
        if unknown and model is None:
            error = stacks.ask(folder, unknown)
            own |= dict.fromkeys(unknown, Deferred.failing(error))
            masters = {k: v for k, v in _masters(self.state).items() if k not in unknown}
            state = {n: {buckets.MASTER: v} for n, v in stacks.by_layer(masters, stacking).items()}
            return self._index(own, state, pairs, error, _STACKED)
        if self.flat:
            return self._of_buckets(own)
        state = {}
        for key, kinds in self.state.items():
            for kind, value in kinds.items():
                for name, part in stacks.by_layer({key: value}, stacking).items():
                    state.setdefault(name, {})[kind] = part
        return self._index(own, state, pairs)

    def _of_buckets(self, own: dict[str, Any]) -> Index:
        """Under an order that fits. The gate compares its masters, and those of its rivals."""
        tensors = {name: value for name, value in own.items() if isinstance(value, LazyTensor)}
        stored, readings = buckets.Buckets(self.flat), []
        if self.state or not stored.are_readable:
            return self._refused(own, 'which are read only as "dp_reshardable" saves them')
        for layout in stored.layouts(
            tensors, orders.candidates(tensors, filter(None, self.models))
        ):
            state = buckets.named(layout, tensors)
            if len(pairs := common.rounded_pairs(_masters(state), own)) < len(state):
                return self._refused(
                    own,
                    "which lack the full fp32 master weights that would show which parameter "
                    "each part belongs to",
                )
            readings.append(self._index(own, state, pairs))
        if not readings or not (masters := readings[0].masters):
            return self._refused(
                own, "whose sizes fit no known order of the parameters", _OTHER_ORDER
            )
        return replace(readings[0], masters=replace(masters, rivals=readings[1:]))

    def _refused(self, own: dict[str, Any], fault: str, *remedies: str) -> Index:
        error = UnsupportedError(
            "the state of Megatron's distributed optimizer is in flat buckets (such as "
            f"{min(self.flat)}), {fault}.",
            [*remedies, 'Load the model alone (--only model), or save as "fully_reshardable".'],
            self.folder,
        )
        return self._index(own, {}, [], error, error.summary)

    def _index(
        self,
        own: dict[str, Any],
        state: _State,
        pairs: list[tuple[str, LazyTensor, LazyTensor]],
        failure: ReshardError | None = None,
        *notes: str,
    ) -> Index:
        args = lookup.read(self.rest.get("args"))
        record = ModelRecord(MEGATRON, settings=megatron.settings_of(args))

        def labelled(weights: dict[str, Any]) -> dict[str, Any]:
            return record.on(weights) if megatron.WORDS in weights else weights

        masters = _masters(state)
        has_low_bits = any(state[name].keys() & _MASTERS for name in state.keys() - masters.keys())
        said = [_FROM_MASTERS] * bool(masters) + [_LOW_BITS] * has_low_bits
        found: dict[str, Any] = {"model": labelled(own | masters)}
        moments = {n: {k: v for k, v in state[n].items() if k not in _MASTERS} for n in state}
        if (failure := failure or self.lost) and (self.state or self.flat):
            found["optimizer"] = common.unavailable(failure)
        elif any(moments.values()):
            found["optimizer"], more = groups.optimizer(moments, self.settings, args)
            said += more
        advice = _OTHER_ORDER if self.flat else _SHIFTED
        both = Masters(
            ("model",), pairs, lambda: labelled(own), advice, tuple(said), are_named=not self.flat
        )
        return replace(
            self.base,
            tree=found | {key: value for key, value in self.rest.items() if key not in found},
            notes=(*self.base.notes, *said, *notes),
            refine=self.refine,
            masters=both if pairs else None,
        )


def _masters(state: _State) -> dict[str, LazyTensor]:
    kept = ((name, kinds[k]) for name, kinds in state.items() for k in kinds.keys() & _MASTERS)
    return {name: value for name, value in kept if dtypes.is_float(value.dtype)}


def _shaped_like(weight: object, value: object) -> LazyTensor | None:
    """`fully_sharded_model_space` stores a grid of the weight's tiles, each of them flattened."""
    if not (isinstance(weight, LazyTensor) and isinstance(value, LazyTensor)):
        return None
    if value.shape == weight.shape:
        return value
    grid = value.shape[:-1]
    if len(grid) != weight.ndim or not all(grid):
        return None
    tile = tuple(size // tiles for size, tiles in zip(weight.shape, grid))
    if prod(tile) != value.shape[-1] or prod(value.shape) != prod(weight.shape):
        return None
    chunks: dict[Shape, list] = {}
    for piece in lazy.pieces_of(value):
        chunks.setdefault(piece.box.offsets[:-1], []).append(piece)
    parts = [
        (
            tuple(at * size for at, size in zip(place, tile)),
            lazy.unflatten(LazyTensor(value.shape, value.dtype, own)[place], tile),
        )
        for place, own in chunks.items()
    ]
    return lazy.assemble(weight.shape, value.dtype, parts, lazy.label_of(value))
