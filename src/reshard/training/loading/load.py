"""`load`: describe the target, match it with the source, check, copy, finish."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple

import torch

from reshard.core import notices, tree
from reshard.core.collector import collector_paused
from reshard.core.errors import ReshardError, UnsupportedError
from reshard.core.index import Hints, Weight
from reshard.core.lazy import LazyTensor
from reshard.core.progress import Progress, phase
from reshard.core.revive import allowed_classes
from reshard.core.team import Team, agree, attempt
from reshard.core.tree import children, dotted, is_container
from reshard.naming import renaming
from reshard.naming.choices import Choices
from reshard.naming.copies import Reader, Replicas, takes_first
from reshard.naming.resolution import Resolution
from reshard.naming.targets import MODEL, Target
from reshard.offline import configs, respelt
from reshard.offline.opening import Despite
from reshard.offline.steps import Which, meant_together
from reshard.training.layouts.local import Device
from reshard.training.layouts.tensors import local_of
from reshard.training.live import capture, census, entries, peft_models, roles, transformers_models
from reshard.training.live.entries import Entries, Weights
from reshard.training.live.models import Shards
from reshard.training.live.objects import attributes
from reshard.training.loading import (
    narrowing,
    resizing,
    restore_objects,
    restore_subclasses,
    sources,
)
from reshard.training.loading.narrowing import Initial, Narrowed
from reshard.training.loading.plan import Plan
from reshard.training.loading.planning import Planner
from reshard.training.loading.report import Findings, LoadReport, Verdict, judge
from reshard.training.loading.sources import Given, Pooled
from reshard.training.saving import in_flight
from reshard.training.transport import comparing, devices, exchange, sharing, transfer
from reshard.training.transport.teams import Group
from reshard.training.transport.transfer import Want
from reshard.translation.loading import Translator


class Feed(NamedTuple):
    """A source that the target keeps up with, as in `transfer` and `follow`.

    Its load waits for no background save, and a narrower dtype is no loss to warn of.
    """

    source: object
    team: Team
    shards: Shards | None = None
    #: Is shown this rank's plan, before the checks.
    planned: Callable[[Plan, Pooled], None] = lambda *_: None


@collector_paused()
def load(
    source: object,
    state: object,
    *,
    step: Which = None,
    strict: bool = True,
    resize: Mapping[str, Literal["pad"]] | None = None,
    optional: str | Iterable[str] = (),
    at: str | Mapping[str, str] | None = None,
    rename: renaming.Rename | None = None,
    model: object = None,
    optimizer_names: object = None,
    adapter_name: str | None = None,
    spelling: str | None = None,
    source_spelling: str | None = None,
    config_from: object = None,
    hyperparameters: Literal["load", "keep"] = "load",
    device: Device | None = None,
    shards: Shards | None = None,
    replicas: Replicas = "equal",
    units: Sequence[str] | None = None,
    split_dims: Mapping[str, int | None] | None = None,
    allow: Iterable[Any] | None = None,
    despite: Despite = None,
    group: Group = None,
    collective: bool = True,
    share_reads: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> LoadReport:
    """Loads a checkpoint of any format into `state`, in place, and returns a `LoadReport`.

    Every rank calls it. Names, shapes, dtypes, missing shards, file lengths and tied weights are
    checked on all ranks before `state` changes, and one error lists every fault. A bad checksum or
    an overflow shows only during the copy, and the error then has `target_modified` set.

    Args:
        source: A file, a folder, a glob of per-rank files, a URL, or the result of `open`. It can
            also be in memory: another state, or a dict of torch, numpy or lazy tensors, `DTensor`s
            or `ShardedTensor`s. Ranks other than the first may pass `None`.
        state: What to fill: a module, or a dict of entries such as `{"model": model, "optimizer":
            optimizer, "step": None}`. Modules, optimizers, tensors and objects with a
            `load_state_dict` are filled in place. A plain value such as `step` is replaced in the
            dict.
        step: Which step to read, if the source is a run's folder: a number, or `"best"`. By default
            the newest.
        strict: `False` allows missing and unexpected names, as in `load_state_dict`. An entry that
            matches nothing at all is still an error.
        resize: Weights that may load into a larger or smaller tensor, as in
            `{"*.embed_tokens.weight": "pad"}`. The part that both have is filled, and the rest
            keeps the target's values. Tied weights are resized too, and so are the optimizer's
            moments, with zeros in the new part.
        optional: Keys of `state` that the checkpoint may lack, as in `["ema"]`. Such an entry stays
            as it is.
        at: Where the checkpoint has each entry, as in `{"model": "state.ema"}`. A single dotted
            path is the model's. By default, entries are found by their keys and their weights'
            names.
        rename: New names for stored weights: a function from the old name to the new, or a dict.
            Its keys are names, prefixes of whole segments, or compiled regular expressions, as in
            `{"encoder": "backbone"}`. A new name of `None` skips the weight. Optimizer state and
            EMA copies are renamed too.
        model: The module, or list of modules, that names the parameters of an optimizer whose model
            is not in `state`.
        optimizer_names: For optimizer state that is keyed by id: the stored name of each parameter,
            in the order of the saved groups. `"position"` says instead that the model's parameters
            are still in the saved order. For several optimizers, pass a dict of these by entry.
        adapter_name: Which of the model's PEFT adapters to load the stored adapter into.
        spelling: Which library's names and layout the target model has, such as `"torchtitan-0.4"`.
            A transformers model needs none. `"stored"` turns translation off.
        source_spelling: Which library's names and layout the source has, such as `"meta"`. It is
            needed only when the files and the names fit more than one.
        config_from: The folder or URL whose `config.json` gives the architecture to translate. A
            checkpoint or run that reshard saved of a transformers model will do too.
        hyperparameters: `"keep"` loads the optimizer's state but keeps the target's learning rate
            and other group settings. A scheduler keeps its settings too.
        device: Where to allocate a target that is on the meta device.
        shards: Declares plain tensors that you split by hand, as `{name: (full shape, this rank's
            offsets)}`. A parameter's optimizer state is taken to be split the same way.
        replicas: `"first"` takes the lowest rank's copy of tensors that differ between ranks. By
            default, parameters that differ are an error, and a save keeps each rank's buffers and
            optimizer state.
        units: The modules that FSDP1 wrapped, by name, glob or class name. It is needed only for
            flat parameters whose files do not record that.
        split_dims: For per-rank files of plain tensor-parallel slices: the dimension along which
            each was split, by name or glob, as in `{"*.wq.weight": 0}`. `None` marks a tensor that
            every rank holds in full.
        allow: The classes that may be rebuilt from the file's pickles, as in `[MyConfig]`. That
            runs their code.
        despite: Suspected problems that you know to be false alarms, as in `["mixed-saves"]`. The
            error gives the name to pass. Proven damage cannot be overridden.
        group: The process group whose ranks make the call together. By default all ranks, once
            `torch.distributed` is initialised.
        collective: `False` makes this rank act alone, without the others.
        share_reads: Whether data that several ranks need is read by one and sent to the others. By
            default it is for URLs only.
        storage_options: Passed to fsspec for a URL, such as credentials or an endpoint.
        progress: A function that is called with the bytes done and the bytes in all, for this rank.
            It may be called from any thread.
    """
    is_initial = isinstance(source, Initial)
    source = source.source if isinstance(source, Initial) else source
    feed = source if isinstance(source, Feed) else None
    source, team = feed[:2] if feed else (source, in_flight.team_after(group, collective))

    def describe() -> tuple[Entries, Target, Given]:
        if hyperparameters not in ("load", "keep"):
            raise UnsupportedError(
                f'hyperparameters must be "load" or "keep", not {hyperparameters!r}.'
            )
        takes_first(replicas)
        options: dict[str, Any] = {"despite": despite, "storage_options": storage_options}
        options["shards"] = feed and feed.shards
        described = entries.describe(state, model, shards)
        peft_models.require_unmerged(described.weights.values())
        own = census.target_of(described)
        named = {one.name for found in own.adapters.values() for one in found}
        named &= {adapter_name} if adapter_name else named
        return described, own, sources.open_source(source, team, adapters=named, **options)

    def narrow() -> tuple[Narrowed, Target]:
        is_needed = strict and (is_initial or not optional)  # or else what is missing decides
        part = narrowing.to_bases(target, is_initial, is_needed) if is_base else Narrowed(target)
        part = narrowing.to_models(part, found.index) if is_initial else part
        wanted = census.target_of(part.entries)
        return part, replace(wanted, adapters={}) if is_base else wanted

    def hints() -> Hints | None:
        said = Hints(census.outline(target), units, split_dims)
        return None if said == Hints() else said

    def translator(plan: Plan) -> Translator:
        opened = found.opened
        if config_from is not None:
            opened = replace(opened, config_from=configs.named(config_from, storage_options))
        opened = replace(opened, source_spelling=source_spelling or opened.source_spelling)
        models = {path: Weights(one) for one in target.given[:1] for path in target.optimizers}
        models |= target.weights
        hosts = {path: transformers_models.hosts(one) for path, one in models.items()}
        wanted = partial(transformers_models.wanted, models)
        later = partial(comparing.put_off, plan.readings)
        request = replace(respelt.request_for(opened, spelling), require=later)
        return Translator(request, hosts, wanted)

    def parameters(path: tree.Path) -> Sequence[Weight]:
        return (path in target.weights and census.weights_of(target.weights[path].models)) or ()

    def match() -> Plan:
        opened = found.opened
        plan = Plan(found.index.where, opened.allow | allowed_classes(allow), device, strict)
        plan.copies, plan.is_from_live = found.copies, agreed.is_live
        wanted = replace(own, models=everyone.models, optimizers=everyone.optimizers)
        wanted = replace(wanted, parameters=parameters)
        resizable = resizing.chosen(resize or {}, wanted)
        plan.resizable = resizing.keys_of(resizable, target)
        wanted = resizing.unshaped(wanted, resizable)
        only = dotted(target.paths[0]) if len(target.paths) == 1 else MODEL
        places = {only: at} if isinstance(at, str) else at or {}
        spare = (optional,) if isinstance(optional, str) else tuple(optional)
        spare += narrowed.optional
        choices = Choices(places, optimizer_names, rename, adapter_name, translator(plan), spare)
        index = restore_objects.unpickled(restore_subclasses.folded(found.index, wanted), target)
        placed = Resolution(index, opened.outline, opened.choices).onto(wanted, choices)
        keep = hyperparameters == "keep"
        Planner(plan, index, target, wanted, placed, keep, team, choices.is_optional).run()
        for entry, names in narrowed.missing.items():
            plan.findings.missing.setdefault(entry, []).extend(names)
        if rename and not placed.faults:
            names = placed.stored_names()
            plan.findings.idle, plan.findings.names = renaming.idle(rename, names), names[:3]
        plan.check_source(found.index.tree)
        if feed:
            plan.findings.narrowed.clear()
            feed.planned(plan, found)
        return plan

    with ExitStack() as modes:
        with phase("load: open"), notices.on_rank(team.rank):
            source = meant_together(source, step, storage_options, team)
            (target, own, given), (everyone, agreed) = agree(team, describe, _summary, _merge)
            modes.enter_context(_outside_inference(target))
            reader = Reader(
                team.rank, team.size, replicas == "first", True, roles.buffers_of(target)
            )
            found = sources.resolve(given, agreed, hints, _memory_of(target), team, reader)
            is_base, narrowed = bool(everyone.adapters and not adapter_name), Narrowed(target)
            is_base = is_base and narrowing.holds_no_adapter(target, found.index, rename, team)
            if is_base or is_initial:
                (narrowed, own), everyone = agree(
                    team, narrow, lambda made: _sent(made[1]), census.union
                )
                target = narrowed.entries
        with phase("load: check"), notices.on_rank(team.rank):
            plan = attempt(team, match)
            exchange.run(team, plan.check_batches(), found.offered)
            verdict = team.decide(
                lambda: (plan.findings, target.declared.unused),
                lambda ranks: [_judge(ranks, found, strict)] * team.size,
            )
            if verdict.warnings:  # where warnings are errors, they too leave the target untouched
                attempt(team, verdict.warn)
        shared = agreed.same_files and (agreed.remote if share_reads is None else share_reads)
        copy(plan.wants, found.offered, team, progress, shared)
        with _modifying(), phase("load: finish"):
            attempt(team, plan.finish)
        return verdict.report


def _summary(described: tuple[Entries, Target, Given]) -> tuple[Target, sources.Summary]:
    return _sent(described[1]), described[2].summary()


def _sent(target: Target) -> Target:
    """Other ranks learn only which entries have adapters."""
    adapted = {path: () for path, found in target.adapters.items() if found}
    return replace(target, lists={}, adapters=adapted)


def _merge(ranks: list[tuple[Target, sources.Summary]]) -> tuple[Target, sources.Agreement]:
    return census.union(one for one, _ in ranks), sources.compare([one for _, one in ranks])


def _judge(ranks: list[tuple[Findings, set[str]]], found: Pooled, strict: bool) -> Verdict:
    capture.require_used([unused for _, unused in ranks])
    index = found.index
    return judge([findings for findings, _ in ranks], index.where, strict, index.problems)


@contextmanager
def _outside_inference(target: Entries) -> Iterator[None]:
    """What is made in inference mode cannot be trained. Only there can it be written, though."""
    leaves = torch.is_inference_mode_enabled() and bool(
        target.optimizers
        or not any(one.is_inference() for one in chain(_memory_of(target), _held_by(target)))
    )
    with ExitStack() as modes:
        for mode in (torch.inference_mode(False), torch.no_grad()) if leaves else ():
            modes.enter_context(mode)
        yield


def _held_by(target: Entries) -> Iterator[torch.Tensor]:
    """The tensors that an object's own `load_state_dict` may write in place."""
    for holder in target.stateful.values():
        for value in attributes(holder.target).values():
            items = [item for _, item in children(value)] if is_container(value) else [value]
            yield from filter(torch.is_tensor, items)


def _memory_of(target: Entries) -> Iterator[torch.Tensor]:
    """The tensors that may be written in place."""
    live = [s.tensor for w in target.weights.values() for m in w.models for s in m.slots.values()]
    live += [slot.tensor for slot in target.tensors.values()]
    states = [s for found in target.optimizers.values() for one in found for _, s in one.states()]
    live += [leaf for _, leaf in tree.leaves([states, target.values]) if torch.is_tensor(leaf)]
    for tensor in live:
        try:
            yield from (part.view for part in local_of(tensor, "").parts)
        except UnsupportedError:  # it will be refused, or filled by its module's hooks
            continue


def copy(
    wants: Sequence[Want],
    offered: Sequence[LazyTensor],
    team: Team,
    progress: Progress | None,
    shared: bool = False,
) -> None:
    """Collective. With `shared`, one rank reads what several want."""
    with _modifying(), phase("load: copy", progress) as meter:

        def begin() -> None:
            devices.synchronize()
            meter.expect(sum(want.nbytes for want in wants))

        attempt(team, begin)
        if shared and team.size > 1:
            sharing.run(team, wants, meter.tick)
        else:
            exchange.run(team, transfer.batches(wants), offered, meter.tick)


@contextmanager
def _modifying() -> Iterator[None]:
    try:
        yield
    except ReshardError as error:
        error.target_modified = True
        raise
