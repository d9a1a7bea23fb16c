"""`stream`: a model's whole tensors by name, one after another, from any layout or source."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from reshard.core import dtypes, lazy, notices, pieces
from reshard.core.boxes import Box, split
from reshard.core.collector import collector_paused
from reshard.core.errors import MismatchError, UnsupportedError
from reshard.core.index import fingerprint_of
from reshard.core.lazy import LazyTensor
from reshard.core.team import Team
from reshard.naming import evidence, stored_models
from reshard.naming.choices import At
from reshard.naming.copies import Reader, Replicas, takes_first
from reshard.naming.names import EXTRA_STATE
from reshard.naming.renaming import Rename
from reshard.offline import arrangement, checkpoint, computing, export, respelt
from reshard.offline.casting import Cast, float_type
from reshard.offline.checkpoint import Checkpoint
from reshard.offline.opening import Opened
from reshard.offline.renamed import renamed
from reshard.offline.selection import Patterns, Selection
from reshard.offline.steps import Which, meant_together
from reshard.storage.locating import is_path
from reshard.storage.stream import SLAB_BYTES
from reshard.training.live import entries, peft_models
from reshard.training.live.models import Shards
from reshard.training.loading import sources
from reshard.training.prefetching import Stream, spare_team
from reshard.training.saving import in_flight
from reshard.training.transport import exchange
from reshard.training.transport.teams import Group, agree, attempt, on_first, team_for
from reshard.translation import checking, merging, records
from reshard.translation.architecture import Architecture
from reshard.translation.records import HF, STORED, Config

Tensors = dict[str, LazyTensor]


def stream(
    source: object,
    *,
    spelling: str | None = None,
    dtype: Any = None,
    device: Any = "cpu",
    rank0_only: bool = False,
    step: Which = None,
    at: At = None,
    only: Patterns = None,
    drop: Patterns = None,
    rename: Rename | None = None,
    dequantize: bool = False,
    adapter_name: str | None = None,
    source_spelling: str | None = None,
    config_from: object = None,
    shards: Shards | None = None,
    replicas: Replicas = "equal",
    group: Group = None,
    collective: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Stream:
    """A context manager that iterates over pairs of a name and a whole tensor, which is new.

    Every rank of `group` calls it and iterates. `source` is a live model, or any source of `load`.
    The next tensors are fetched while these are used. docs/api.md has each argument.
    """
    team = (in_flight.team_after if is_path(source) else team_for)(group, collective)

    def describe() -> sources.Given:
        takes_first(replicas)
        given = sources.Split(source, shards)
        return sources.open_source(given, team, storage_options=storage_options)

    def choose() -> tuple[Tensors, dict[str, tuple[LazyTensor, LazyTensor]]]:
        opened = replace(found.opened, index=found.index, settled=True)
        hints: dict[str, Any] = {"source_spelling": source_spelling, "config_from": config_from}
        hints |= {"at": at, "storage_options": storage_options}
        opened = checkpoint.opened(Checkpoint(opened), **hints)
        opened = computing.applied(opened, dequantize, None, storage_options)
        opened = _merged(opened, adapter_name, config) if adapter_name else opened
        weights, ties = _weights(opened, Selection(only, drop), rename, spelling)
        for text in found.copies.warnings(weights.values()):
            notices.warn(text)
        cast = Cast(float_type(dtype), opened.names.root)
        cast.require_scales(weights, opened.index.where)
        copies = {name: (weights[name], weights[one]) for name, one in ties.items()}
        return {name: cast(name, tensor) for name, tensor in weights.items()}, copies

    with notices.on_rank(team.rank), collector_paused():
        source = meant_together(source, step, storage_options, team)
        on = attempt(team, lambda: torch.empty(0, device=device).device)
        config = _adapter_config(source, adapter_name, team) if adapter_name else {}
        given, agreed = agree(team, describe, sources.Given.summary, sources.compare)
        reader = Reader(first=replicas == "first", is_live=True)
        found = sources.resolve(given, agreed, lambda: None, (), team, reader)
        (weights, ties), _ = agree(team, choose, lambda chosen: _checked(chosen[0]), _require_alike)
    for name, pair in ties.items():
        if _are_equal(*pair, found.offered, team):
            del weights[name]
    fetchers = spare_team(team, group, collective)
    return Stream(weights, found.offered, fetchers, None if rank0_only and team.rank else on)


def _weights(
    source: Opened, selection: Selection, rename: Rename | None, spelling: str | None
) -> tuple[Tensors, Mapping[str, str]]:
    """As `convert` has them, and the names that a folder leaves out if they equal another."""
    found, where = source.names, source.index.where
    arranged = renamed(found, arrangement.arrange(found, selection), rename, whole=False)
    selection.require_used(where)
    source.require(arranged.weights)
    is_folder = records.of(arranged.weights, where).spelling == HF and not source.source_spelling
    if spelling not in (None, STORED):
        before = found.weights if rename else None
        arranged = respelt.arranged(arranged, respelt.request_for(source, spelling), False, before)
    members = stored_models.checked_weights(arranged.weights or {}, where).items()
    weights = evidence.of(arranged.weights).on(
        {name: one for name, one in members if _is_weight(name, one)}
    )
    if not weights:
        raise MismatchError("there are no weights to stream.", "Check at=, only= and drop=.", where)
    ties: Mapping[str, str] = {}
    if spelling == HF and not is_folder:
        weights, ties = _fitted(weights, where, bool(selection))
    elif spelling is not None or is_folder:
        weights = {name: one for name, one in weights.items() if name not in arranged.implied}
    return weights, ties


def _is_weight(name: str, value: object) -> bool:
    return isinstance(value, LazyTensor) and not name.endswith(EXTRA_STATE)


def _fitted(weights: Tensors, where: str, is_part: bool) -> tuple[Tensors, Mapping[str, str]]:
    """An engine passes over a name that it does not know, and keeps what it is not given."""
    if merging.holds_adapter(weights):
        raise MismatchError(
            'the model has a LoRA adapter, for which the "hf" spelling has no place.',
            "Merge it with adapter_name=, or from files with reshard.open(path, adapter=). For "
            'the tensors as they are, pass spelling="stored".',
            where,
        )
    weights, record = export.of_host(weights, where), records.of(weights, where)
    if is_part:
        return weights, {one: it for one, it in evidence.of(weights).ties.items() if one in weights}
    architecture, nothing = Architecture(where, record.config, record), checking.Base(dict, True)
    return weights, checking.require_fit(architecture, weights, nothing).ties


def _adapter_config(source: object, name: str, team: Team) -> Config:
    def own() -> Config | None:
        is_live = not (source is None or is_path(source) or isinstance(source, Checkpoint))
        models = entries.describe(source).weights.values() if is_live else ()
        return next(filter(None, (peft_models.config_to_merge(one, name) for one in models)), None)

    if not (config := next(filter(None, team.share(own)), None)):
        raise UnsupportedError(
            f"The source is no live PEFT model with an adapter {name!r:.80}.",
            'Its usual name is "default". To merge files, pass reshard.open(path, adapter=folder).',
        )
    return config


def _merged(source: Opened, name: str, config: Config) -> Opened:
    adapter, base = merging.parted(source.names.weights, config, source.index.where, name)
    return respelt.with_model(source, merging.merged(base, adapter), "")


def _checked(weights: Tensors) -> int:
    """What can be known to be unreadable raises before the first tensor has gone to an engine."""
    covers = ((name, lazy.cover(one, Box.whole(one.shape))) for name, one in weights.items())
    pieces.check((piece, name) for name, found in covers for piece in found)
    return fingerprint_of([(name, one.shape, one.dtype) for name, one in weights.items()])


def _require_alike(fingerprints: list[int]) -> None:
    if len(set(fingerprints)) > 1:
        raise MismatchError(
            "The ranks would stream different tensors.",
            "Pass the same source and arguments on all, or collective=False to act alone.",
        )


def _are_equal(a: LazyTensor, b: LazyTensor, offered: Sequence[LazyTensor], team: Team) -> bool:
    """Collective. Pipeline stages, and a sharded save, hold a tie as two copies."""
    is_equal = (a.shape, a.dtype) == (b.shape, b.dtype)

    def batches() -> Iterator[exchange.Batch]:
        nonlocal is_equal
        if team.rank or lazy.identity(a) == lazy.identity(b):
            return
        for box in split(Box.whole(a.shape), SLAB_BYTES // a.dtype.itemsize):
            if is_equal:
                first, second = np.empty(box.sizes, a.dtype), np.empty(box.sizes, a.dtype)
                yield [*lazy.into(a, first, box), *lazy.into(b, second, box)]
                is_equal = np.array_equal(dtypes.as_bits(first), dtypes.as_bits(second))

    exchange.run(team, batches(), offered)
    return on_first(team, lambda: is_equal)
