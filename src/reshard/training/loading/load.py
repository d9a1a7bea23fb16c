"""`load`: describe the target, match it with the source, check, copy, finish."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from reshard.core import notices, tree
from reshard.core.collector import collector_paused
from reshard.core.errors import ReshardError, UnsupportedError
from reshard.core.index import Hints, Weight
from reshard.core.lazy import LazyTensor
from reshard.core.progress import Progress, phase
from reshard.core.revive import allowed_classes
from reshard.core.team import Team
from reshard.core.tree import dotted
from reshard.naming import renaming
from reshard.naming.choices import Choices
from reshard.naming.copies import Reader, Replicas, takes_first
from reshard.naming.resolution import Resolution
from reshard.naming.targets import MODEL, Target
from reshard.offline import configs, respelt
from reshard.offline.opening import Despite
from reshard.offline.steps import Which, meant_together
from reshard.training.layouts.tensors import local_of
from reshard.training.live import capture, census, entries, roles, transformers_models
from reshard.training.live.entries import Entries, Weights
from reshard.training.live.models import Shards
from reshard.training.loading import resizing, restore_objects, restore_subclasses, sources
from reshard.training.loading.plan import Plan
from reshard.training.loading.planning import Planner
from reshard.training.loading.report import LoadReport, judge
from reshard.training.loading.sources import Given, Pooled
from reshard.training.saving import in_flight
from reshard.training.transport import comparing, devices, exchange, sharing, transfer
from reshard.training.transport.teams import Group, agree, attempt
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
    device: Any = None,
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
    """Load any checkpoint into `state`, in place, or raise with `state` untouched.

    Every rank of `group` calls it. `source` is a path, a URL, an opened checkpoint or state in
    memory, which ranks other than the first may give as None. docs/api.md has each argument.
    """
    feed = source if isinstance(source, Feed) else None
    source, team = feed[:2] if feed else (source, in_flight.team_after(group, collective))

    def describe() -> tuple[Entries, Target, Given]:
        if hyperparameters not in ("load", "keep"):
            raise UnsupportedError(f'hyperparameters is "load" or "keep", not {hyperparameters!r}.')
        takes_first(replicas)
        options: dict[str, Any] = {"despite": despite, "storage_options": storage_options}
        options["shards"] = feed and feed.shards
        described = entries.describe(state, model, shards)
        own = census.target_of(described)
        named = {one.name for found in own.adapters.values() for one in found}
        named &= {adapter_name} if adapter_name else named
        return described, own, sources.open_source(source, team, adapters=named, **options)

    def hints() -> Hints | None:
        said = Hints(
            census.outline(target), [units] if isinstance(units, str) else units, split_dims
        )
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
        plan.copies = found.copies
        wanted = replace(own, models=everyone.models, optimizers=everyone.optimizers)
        wanted = replace(wanted, parameters=parameters)
        resizable = resizing.chosen(resize or {}, wanted)
        plan.resizable = resizing.keys_of(resizable, target)
        wanted = resizing.unshaped(wanted, resizable)
        only = dotted(target.paths[0]) if len(target.paths) == 1 else MODEL
        places = {only: at} if isinstance(at, str) else at or {}
        spare = (optional,) if isinstance(optional, str) else tuple(optional)
        choices = Choices(places, optimizer_names, rename, adapter_name, translator(plan), spare)
        index = restore_objects.unpickled(restore_subclasses.folded(found.index, wanted), target)
        placed = Resolution(index, opened.outline, opened.choices).onto(wanted, choices)
        keep = hyperparameters == "keep"
        Planner(plan, index, target, wanted, placed, keep, team, choices.is_optional).run()
        if rename and not placed.faults:
            names = placed.stored_names()
            plan.findings.idle, plan.findings.names = renaming.idle(rename, names), names[:3]
        plan.check_source(found.index.tree)
        if feed:
            plan.findings.narrowed.clear()
            feed.planned(plan, found)
        return plan

    with phase("load: open"), notices.on_rank(team.rank):
        source = meant_together(source, step, storage_options, team)
        (target, own, given), (everyone, agreed) = agree(team, describe, _summary, _merge)
        reader = Reader(team.rank, team.size, replicas == "first", True, roles.buffers_of(target))
        found = sources.resolve(given, agreed, hints, _memory_of(target), team, reader)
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


def _summary(described: tuple[Entries, Target, Given]) -> tuple[Target, Any]:
    return replace(described[1], lists={}, adapters={}), described[2].summary()


def _merge(ranks: list[tuple[Target, Any]]) -> tuple[Target, sources.Agreement]:
    return census.union(one for one, _ in ranks), sources.compare([one for _, one in ranks])


def _judge(ranks: list[Any], found: Pooled, strict: bool) -> Any:
    capture.require_used([unused for _, unused in ranks])
    index = found.index
    return judge([findings for findings, _ in ranks], index.where, strict, index.problems)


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
