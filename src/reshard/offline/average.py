"""`average`: the mean of several checkpoints' weights, computed when it is read."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from math import fsum, isfinite
from numbers import Real
from typing import Any

import numpy as np

from reshard.core import lazy, tree
from reshard.core.boxes import Box
from reshard.core.errors import MismatchError, UnsupportedError, count, listing
from reshard.core.index import Index, fingerprint_of
from reshard.core.lazy import LazyTensor
from reshard.core.values import Deferred
from reshard.formats.hugging_face.files import ADAPTER_CONFIG
from reshard.naming import evidence, scales, stored_models
from reshard.naming.choices import At, Choices
from reshard.offline import checkpoint, configs, respelt, series
from reshard.offline.checkpoint import Checkpoint
from reshard.offline.opening import Despite, Opened
from reshard.offline.runs import Run
from reshard.offline.statistics import is_inexact
from reshard.offline.steps import of_another_program, whole_number
from reshard.storage import computed
from reshard.storage.computed import FLOAT64, Fetch
from reshard.storage.locating import is_path, locate
from reshard.storage.places import Place
from reshard.translation import dequantizing, merging, records

_ONE_BY_ONE = "List the checkpoints to average one by one, without last (--last)."


def average(
    sources: Any,
    weights: Iterable[float] | None = None,
    *,
    last: int | None = None,
    at: At = None,
    despite: Despite = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Returns the mean of several models' weights as a `Checkpoint`, for `convert` or `load`.

    The mean is taken in float64 when it is read. The sources may differ in format, wrappers and
    spelling. Tensors that are not floats, such as BatchNorm's count of batches, come from the last
    source. So do the tokenizer and the config. If the last source has no config, the newest stored
    one is used.

    Args:
        sources: A list of paths, URLs, opened checkpoints or state dicts. With `last=`, one run's
            folder.
        weights: How much each source counts, as in `[3, 1]`. They are divided by their sum. By
            default all count the same.
        last: Average this many of the run's newest steps. `weights=` then starts with the oldest.
        at: Where the model is in the checkpoint, as a dotted path such as `"state.ema"`. It is
            needed when several entries could be the model. `{"model": ..., "optimizer": ...}`
            chooses the optimizer too.
        despite: Suspected problems that you know to be false alarms, as in `["mixed-saves"]`. The
            error gives the name to pass. Proven damage cannot be overridden.
        storage_options: Passed to fsspec for a URL, such as credentials or an endpoint.
    """
    if last is not None:
        sources = _last_steps(sources, last, storage_options)
    if is_path(sources) or isinstance(sources, Mapping) or not (sources := list(sources)):
        raise UnsupportedError(
            "average takes a list of checkpoints, as in average([a, b]).",
            "To average the newest steps of a run's folder, pass last= (--last).",
        )
    shares = _shares(weights, len(sources))
    options: dict[str, Any] = {"at": at, "despite": despite, "storage_options": storage_options}
    found = [checkpoint.opened(one, **options) for one in sources]
    place = found[-1].place
    if has_parts := found[-1].index.has_parts and not found[-1].choices.at:
        root = {
            key: _averaged([checkpoint.opened(Checkpoint(one), at=key) for one in found], shares)
            for key in _parts(found[-1])
        }
    else:
        root = _averaged(found, shares)
        place = configs.of_entry(place, found[-1].names.model.label) or place
    where = f"the average of {listing(one.index.where for one in found)}"
    stamp = fingerprint_of([shares, *(one.index.fingerprint for one in found)])
    index = Index(root, "average", where, fingerprint=stamp, has_parts=has_parts)
    return Checkpoint(replace(found[-1], index=index, place=place, choices=Choices(), outline=None))


def _parts(source: Opened) -> list[str]:
    """The keys of all that have weights. One that is damaged raises."""
    root = source.names.root
    source.require([node for node in root.values() if isinstance(node, Deferred)])
    keys = [key for key, node in root.items() if evidence.of(node).part]
    return [model.label for model in stored_models.networks(root, keys)]


def _averaged(found: list[Opened], shares: list[float]) -> dict[str, Any]:
    found = _in_one_spelling(found)
    models = [_model(one) for one in found]
    models = [_with_tied_names(model, models) for model in models]
    for source, model in zip(found[:-1], models):
        _require_alike(model, models[-1], source.index.where, found[-1].index.where)
    if merging.holds_adapter(models[-1]):
        _require_one_scale(found)
    made: dict[Hashable, LazyTensor] = {}
    mean = {name: _mean([m[name] for m in models], shares, made) for name in models[-1]}
    said = evidence.of(found[-1].names.weights)
    ties = {copy: one for copy, one in said.ties.items() if mean.get(copy) is mean.get(one)}
    implied = ties.keys() - found[-1].names.weights.keys()
    stated = (evidence.of(one.names.weights) for one in reversed(found))
    told = next((one for one in stated if one.architecture), said)
    said = replace(said, ties=ties, architecture=told.architecture, host=told.host)
    return said.on({k: v for k, v in mean.items() if k not in implied})


def _last_steps(root: object, last: int, options: Mapping[str, Any] | None) -> list[Place]:
    last, place = whole_number("last (--last)", last, 1), locate(root, options)
    if names := of_another_program(place):
        if not series.is_one_series(names):
            cause = f"its numbered checkpoints are not one series: {listing(names)}."
            raise MismatchError(cause, _ONE_BY_ONE, place)
        found = [place / name for name in names[-last:]]
    else:
        run = Run(place)
        steps = list(islice((step for step in run.steps(run.overview()) if step.counts), last))
        for step in steps:
            step.require()
        found = [step.place for step in reversed(steps)]
    if not found:
        cause = "it holds no checkpoints that are named for their step or epoch."
        raise MismatchError(cause, ["Check the path.", _ONE_BY_ONE], place)
    if len(found) < last:
        raise MismatchError(
            f"the run has {count(len(found), 'step')}, and last (--last) asks for {last}.",
            "Ask for fewer, or keep more steps while training.",
            place,
        )
    return found


def _shares(weights: Iterable[float] | None, sources: int) -> list[float]:
    given = [1.0] * sources if weights is None else list(weights)
    are_numbers = all(isinstance(one, Real) and isfinite(one) for one in given)
    if len(given) != sources or not are_numbers or not fsum(given):
        raise UnsupportedError(
            f"weights (--weight) cannot be {given!r:.80}.",
            f"Give {count(sources, 'number')}, one for each source, whose sum is not 0.",
        )
    return list(map(float, given))


def _in_one_spelling(found: list[Opened]) -> list[Opened]:
    """The last source's, where the files state different ones."""
    said = [records.of(one.names.weights, one.index.where).spelling for one in found]
    wanted = next(filter(None, reversed(said)), "")
    return [
        respelt.view(one, wanted) if it not in ("", wanted) else one for one, it in zip(found, said)
    ]


def _model(source: Opened) -> dict[str, Any]:
    weights, where = source.names.weights, source.index.where
    weights = stored_models.checked_weights(weights, where, True)
    if not any(tree.tensors(weights)):
        raise MismatchError("there are no weights to average.", "Check the path.", where)
    if scales.scaled(weights) or dequantizing.scheme_of(
        records.of(source.names.weights, where).config
    ):
        raise UnsupportedError(
            "its weights are quantised, and quantised values cannot be averaged.",
            "Average reshard.open(path, dequantize=True), or convert it with --dequantize first.",
            where,
        )
    source.require(weights)
    source.warn_of_copies(weights)
    return weights | evidence.of(source.names.weights).implied(weights)


def _with_tied_names(model: dict[str, Any], others: list[dict[str, Any]]) -> dict[str, Any]:
    """A folder may leave out a tied name without saying so, where another source shows the tie."""
    found = dict(model)
    for other in (one for one in others if one.keys() - model.keys()):
        same = {n: lazy.identity(one) for n, one in other.items() if isinstance(one, LazyTensor)}
        own = {same[name]: model[name] for name in same if name in model}
        found |= {name: own[one] for name, one in same.items() if name not in model and one in own}
    return found


def _is_averaged(value: object) -> bool:
    return isinstance(value, LazyTensor) and is_inexact(value.dtype)


def _require_alike(
    model: Mapping[str, object], last: Mapping[str, object], where: str, other: str
) -> None:
    def form(value: object) -> object:
        return _is_averaged(value) and isinstance(value, LazyTensor) and value.shape

    odd = sorted(model.keys() ^ last.keys())
    if odd := odd or [name for name in last if form(model[name]) != form(last[name])]:
        raise MismatchError(
            f"it is not the same model as {other}. They differ in {listing(odd)}.",
            "If they only use different libraries' names, open each with the same spelling=.",
            where,
        )


def _require_one_scale(adapters: list[Opened]) -> None:
    """The mean gets one adapter_config.json, which must fit every source."""
    folders = (configs.own(one.place, one.names.model.label) for one in adapters)
    stated = zip(adapters, (configs.read(one, ADAPTER_CONFIG) for one in folders))
    known = [(one.index.where, merging.scaling(config)) for one, config in stated if config]
    for (where, own), (other, theirs) in pairwise(known):
        if odd := [key for key in own if own[key] != theirs[key]]:
            raise MismatchError(
                f"this adapter and {other} differ in {listing(odd)}, so their matrices are on "
                "different scales.",
                "Average the merged models: reshard.open(base, adapter=...) of each.",
                where,
            )


def _mean(values: list[Any], shares: list[float], made: dict[Hashable, LazyTensor]) -> object:
    """What is no float, such as a count of batches, comes from the last source."""
    if not _is_averaged(values[-1]):
        return values[-1]
    dtype = computed.common([one.dtype for one in values])
    formula = partial(_weighted, shares, computed.wide(FLOAT64, dtype))
    mean = computed.tensor(values[-1].shape, dtype, values, formula)
    return made.setdefault(tuple(map(lazy.identity, values)), mean)


def _weighted(shares: Sequence[float], dtype: np.dtype, box: Box, fetch: Fetch) -> np.ndarray:
    """A source with no share is not read, so that its infinities make no NaN."""
    counted = [(number, share) for number, share in enumerate(shares) if share]
    terms = (fetch(n, box, dtype) if s == 1 else fetch(n, box, dtype) * s for n, s in counted)
    total = next(terms)
    for term in terms:
        total += term
    total /= fsum(shares)
    return total
