"""`stream`: a model's whole tensors by name, one after another, from any layout or source."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch

from reshard.core import lazy, notices, pieces, tree
from reshard.core.boxes import Box
from reshard.core.collector import collector_paused
from reshard.core.errors import MismatchError, UnsupportedError
from reshard.core.index import fingerprint_of
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Read
from reshard.core.team import Team, agree, attempt, on_first
from reshard.naming import evidence, stored_models
from reshard.naming.choices import At
from reshard.naming.copies import Reader, Replicas, takes_first
from reshard.naming.names import EXTRA_STATE, inside, is_within, join, plain
from reshard.naming.renaming import Rename
from reshard.offline import arrangement, checkpoint, computing, export, respelt
from reshard.offline.casting import Cast, float_type
from reshard.offline.checkpoint import Checkpoint
from reshard.offline.opening import Opened
from reshard.offline.renamed import renamed
from reshard.offline.selection import Patterns, Selection
from reshard.offline.steps import Which, meant_together
from reshard.storage.locating import is_path
from reshard.training.layouts.local import Device
from reshard.training.live import entries, peft_models
from reshard.training.live.entries import Weights
from reshard.training.live.models import Shards
from reshard.training.live.watching import Watch
from reshard.training.loading import sources
from reshard.training.prefetching import Stream, spare_team
from reshard.training.saving import in_flight
from reshard.training.transport import comparing, exchange
from reshard.training.transport.teams import Group, team_for
from reshard.translation import checking, merging, records
from reshard.translation.architecture import Architecture
from reshard.translation.records import HF, STORED, Config

Tensors = dict[str, LazyTensor]
Scales = dict[str, float]
Readings = list[Iterator[list[Read]]]


def stream(
    source: object,
    *,
    spelling: str | None = None,
    dtype: object = None,
    device: Device = "cpu",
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
    """Yields a model's weights one by one as full tensors, for an inference engine to load.

    Every rank calls it, and iterates the `Stream` that it returns. The next tensor is fetched while
    you use this one.

    Args:
        source: A model in any layout, or anything that `load` reads. A rank that holds no part of
            it passes `None`.
        spelling: Yield the weights with this library's names and layout. `"hf"` gives the tensors
            that `save_pretrained` writes. By default they have the model's plain names.
        dtype: Cast the floating-point weights, and EMA copies of them, to this dtype, such as
            `torch.bfloat16` or `"bf16"`. Optimizer state, counters, and quantised weights with
            their scales are not cast. Overflow is an error.
        device: Where the tensors are put.
        rank0_only: `True` yields tensors on the first rank only. The others still iterate, to send
            their shards.
        step: Which step to read, if the source is a run's folder: a number, or `"best"`. By default
            the newest.
        at: Where the model is in the checkpoint, as a dotted path such as `"state.ema"`. It is
            needed when several entries could be the model. `{"model": ..., "optimizer": ...}`
            chooses the optimizer too.
        only: The entries, weights or globs to keep, as in `"model"` or `["layers.0", "*.bias"]`.
        drop: The entries, weights or globs to leave out, as in `"optimizer"` or `"value_head"`.
        rename: New names for stored weights: a function from the old name to the new, or a dict.
            Its keys are names, prefixes of whole segments, or compiled regular expressions, as in
            `{"encoder": "backbone"}`. A new name of `None` skips the weight. Optimizer state and
            EMA copies are renamed too.
        dequantize: `True` turns quantised weights into plain floats: FP8, MXFP4, and torchao's
            weights and optimizer moments.
        adapter_name: Merge this LoRA or DoRA adapter of a live PEFT model into the tensors. The
            model stays as it is.
        source_spelling: Which library's names and layout the source has, such as `"meta"`. It is
            needed only when the files and the names fit more than one.
        config_from: The folder or URL whose `config.json` gives the architecture to translate. A
            checkpoint or run that reshard saved of a transformers model will do too.
        shards: Declares plain tensors that you split by hand, as `{name: (full shape, this rank's
            offsets)}`. A parameter's optimizer state is taken to be split the same way.
        replicas: `"first"` takes the lowest rank's copy of tensors that differ between ranks. By
            default, parameters that differ are an error, and a save keeps each rank's buffers and
            optimizer state.
        group: The process group whose ranks make the call together. By default all ranks, once
            `torch.distributed` is initialised.
        collective: `False` makes this rank act alone, without the others.
        storage_options: Passed to fsspec for a URL, such as credentials or an endpoint.
    """
    team = (in_flight.team_after if is_path(source) else team_for)(group, collective)
    readings: Readings = []

    def describe() -> sources.Given:
        takes_first(replicas)
        return sources.open_source(source, team, shards, storage_options=storage_options)

    def choose() -> tuple[Tensors, dict[str, tuple[LazyTensor, LazyTensor]]]:
        opened = replace(found.opened, index=found.index, settled=True)
        hints: dict[str, Any] = {"source_spelling": source_spelling, "config_from": config_from}
        hints |= {"at": at, "storage_options": storage_options}
        opened = checkpoint.opened(Checkpoint(opened), **hints)
        opened = computing.applied(opened, dequantize, None, storage_options)
        opened = _merged(opened, adapter_name, config, scales) if adapter_name else opened
        weights, ties = _weights(opened, Selection(only, drop), rename, spelling, readings)
        for text in found.copies.warnings(weights.values()):
            notices.warn(text)
        cast = Cast(float_type(dtype), opened.names.root)
        cast.require_scales(weights, opened.index.where)
        copies = {name: (weights[name], weights[one]) for name, one in ties.items()}
        return {name: cast(name, tensor) for name, tensor in weights.items()}, copies

    with notices.on_rank(team.rank), collector_paused():
        source = meant_together(source, step, storage_options, team)
        on = attempt(team, lambda: torch.empty(0, device=device).device)
        given, agreed = agree(team, describe, sources.Given.summary, sources.compare)
        models = attempt(team, lambda: _live_models(source, shards))
        config, scales = _settings(models, adapter_name, team) if adapter_name else ({}, {})
        reader = Reader(first=replicas == "first", is_live=True)
        found = sources.resolve(given, agreed, lambda: None, (), team, reader)
        (weights, ties), _ = agree(team, choose, lambda chosen: _checked(chosen[0]), _require_alike)
    copies: list[str] = []

    def checks() -> Iterator[list[Read]]:
        yield from chain(*readings)
        for name, pair in ties.items():  # pipeline stages, and a sharded save, hold two copies
            if (yield from comparing.are_same(pair, exact=True)):
                copies.append(name)

    exchange.run(team, () if team.rank else checks(), found.offered)
    for name in on_first(team, lambda: copies):
        del weights[name]
    watch = attempt(team, lambda: Watch(models.values(), weights.values()))
    fetchers = spare_team(team, group, collective)
    is_serving = rank0_only and team.rank
    return Stream(weights, found.offered, watch, fetchers, None if is_serving else on)


def _weights(
    source: Opened,
    selection: Selection,
    rename: Rename | None,
    spelling: str | None,
    readings: Readings,
) -> tuple[Tensors, Mapping[str, str]]:
    """As `convert` has them, and the names that a folder leaves out if they equal another."""
    found, where = source.names, source.index.where
    arranged = renamed(found, arrangement.arrange(found, selection), rename, whole=False)
    selection.require_used(where)
    source.require(arranged.weights)
    is_folder = records.of(arranged.weights, where).spelling == HF and not source.source_spelling
    if spelling not in (None, STORED):
        before = found.weights if rename else None
        later = partial(comparing.put_off, readings)
        request = replace(respelt.request_for(source, spelling), require=later)
        arranged = respelt.arranged(arranged, request, False, before)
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
            'the model has a LoRA adapter, which spelling="hf" cannot express.',
            "Merge it with adapter_name=, or from files with reshard.open(path, adapter=). For "
            'the tensors as they are, pass spelling="stored".',
            where,
        )
    weights, record = export.of_host(weights, where), records.of(weights, where)
    if is_part:
        return weights, {one: it for one, it in evidence.of(weights).ties.items() if one in weights}
    architecture, nothing = Architecture(where, record.config, record), checking.Base(dict, True)
    return weights, checking.require_fit(architecture, weights, nothing).ties


def _live_models(source: object, shards: Shards | None) -> Mapping[tree.Path, Weights]:
    is_live = not (source is None or is_path(source) or isinstance(source, Checkpoint))
    return entries.describe(tree.plain(source), None, shards).weights if is_live else {}


def _settings(models: Mapping[tree.Path, Weights], name: str, team: Team) -> tuple[Config, Scales]:
    """An adapter's config, and its scales by the dotted path of each weight, over all ranks."""

    def own() -> tuple[Config | None, Scales]:
        configs = (peft_models.config_to_merge(one, name) for one in models.values())
        return next(filter(None, [*configs]), None), {
            join(tree.dotted(path), weight): scale
            for path, one in models.items()
            for weight, scale in peft_models.scales(one, name).items()
        }

    ranks = team.share(own)
    if not (config := next((config for config, _ in ranks if config), None)):
        raise UnsupportedError(
            f"The source is not a live PEFT model with an adapter {name!r:.80}.",
            'adapter_name= is usually "default". To merge files, pass reshard.open(path, '
            "adapter=folder).",
        )
    return config, {path: scale for _, own in ranks[::-1] for path, scale in own.items()}


def _merged(source: Opened, name: str, config: Config, scales: Scales) -> Opened:
    adapter, base = merging.parted(source.names.weights, config, source.index.where, name)
    label = plain(join(source.names.model.label, "weight")).rpartition(".")[0]
    own = {plain(path): scale for path, scale in scales.items()}
    adapter.scales = {
        merging.base_name(inside(path, label)): own[path] for path in own if is_within(path, label)
    }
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
