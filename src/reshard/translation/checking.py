"""Whether weights in the "hf" spelling are those that their config needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from reshard.core import lazy
from reshard.core.errors import MismatchError, listing
from reshard.core.lazy import LazyTensor
from reshard.naming import evidence
from reshard.translation import decoders, merging
from reshard.translation.architecture import Architecture
from reshard.translation.edits import Shapes
from reshard.translation.fitting import Misfit, gaps
from reshard.translation.respelling import shapes_of
from reshard.translation.transformers_rules import Unavailable

Weights = Mapping[str, LazyTensor]

_ON_PURPOSE = 'To write these tensors as they are, pass spelling="stored" (--spelling stored).'
_UNQUANTIZED = "The config is quantised. If the export is not, pass dequantize=True (--dequantize)."
# A config with none of these describes no model that a library would build.
_NAMING = ("model_type", "architectures", "_class_name")


@dataclass(frozen=True)
class Fit:
    #: The names that a folder leaves out if they equal another, and that other.
    ties: Mapping[str, str]
    notes: list[str]


@dataclass(frozen=True)
class Base:
    """The folder that the config comes from."""

    #: Reads its weights, if it has any.
    weights: Callable[[], Weights | None]
    #: Whether they are the ones that are exported, and so prove little.
    is_source: bool


def names_a_model(config: Mapping[str, object]) -> bool:
    return any(map(config.get, _NAMING))


def require_like(weights: Weights, base: Base, where: str) -> None:
    """For a config that names no model, as of sentence-transformers' `Dense`."""
    if (beside := base.weights()) and (m := Misfit.of(shapes_of(weights), shapes_of(beside), {})):
        cause = ["the weights do not match those in the config's folder:", *m.lines()]
        raise MismatchError(cause, _ON_PURPOSE, where)


def require_fit(architecture: Architecture, weights: Weights, base: Base) -> Fit:
    config, where = architecture.config, architecture.where
    if not names_a_model(config):
        return Fit({}, [])
    silent: list[Unavailable] = []
    last = [*[_UNQUANTIZED] * ("quantization_config" in config), _ON_PURPOSE]
    misfit = next(_verdicts(architecture, weights, base, silent), None)
    if misfit is None and "auto_map" in config:
        return Fit(
            {}, ["The config names custom code (auto_map), so the weights were not checked."]
        )
    if misfit is None:
        raise MismatchError(
            [
                "the weights cannot be checked against their config.",
                *(error.cause for error in silent),
            ],
            ["Name a folder that has the config and its weights (--config-from).", *last],
            where,
        )
    if misfit and merging.holds_adapter(weights):
        raise MismatchError(
            "the model has a LoRA adapter, for which a transformers model has no place.",
            [
                "Merge it with adapter= (--adapter), which names the folder that has its "
                "adapter_config.json.",
                _ON_PURPOSE,
            ],
            where,
        )
    unlike = architecture.unlike_the_saved(lacking=False) if architecture.recorded else []
    notes = [f"The config differs from the saved model's in {listing(unlike)}."] * bool(unlike)
    if misfit:
        raise MismatchError(
            ["the weights do not fit the config:", *misfit.lines(), *notes],
            [
                "Give this model's config with config_from= (--config-from), or correct the names "
                "with at=, rename= or drop=.",
                *last,
            ],
            where,
        )
    ties = misfit.ties.items()
    return Fit({copy: one for copy, one in ties if copy in weights and one in weights}, notes)


def _verdicts(
    architecture: Architecture, weights: Weights, base: Base, silent: list[Unavailable]
) -> Iterator[Misfit]:
    """Of those who know what the config needs, the surest first, and the cheapest among equals."""
    config, shapes, as_saved, as_base = architecture.config, shapes_of(weights), None, None
    if architecture.recorded:
        to_disk, optional = architecture.recorded
        as_saved = _less_copies(Misfit.of(shapes, to_disk.shapes, to_disk.ties, optional), weights)
        if not architecture.unlike_the_saved():
            yield as_saved
    if beside := base.weights():
        said = evidence.of(beside)
        wanted = dict(shapes_of({**beside, **said.implied(beside)}))
        wanted |= dict.fromkeys(gaps(name for name in wanted if ".experts." in name), ())
        as_base = _less_copies(Misfit.of(shapes, wanted, said.ties), weights)
        if not (as_base or base.is_source):
            yield as_base
    # transformers would build a quantised model unquantised.
    if config.get("model_type") and "quantization_config" not in config:
        as_known = None
        if expected := decoders.expected(architecture):
            as_known = _less_leftovers(_less_copies(Misfit.of(shapes, *expected), weights), beside)
            if not as_known:  # importing transformers takes seconds, and some hundred megabytes
                yield as_known
        try:
            misfit = _less_copies(_as_transformers(architecture, shapes), weights)
        except Unavailable as error:
            silent.append(error)
        else:
            misfit = _less_leftovers(misfit, beside)
            if not (misfit and "auto_map" in config):
                yield misfit
        if as_known is not None:
            yield as_known
    # A config of an older release lacks settings that the saved one spells out.
    is_alike = as_saved is not None and not architecture.unlike_the_saved(lacking=False)
    if as_saved is not None and is_alike and not (as_base and as_base.misshapen):
        yield as_saved
    if as_base is not None:
        yield as_base


def _as_transformers(architecture: Architecture, shapes: Shapes) -> Misfit:
    rules = architecture.rules(shapes)
    return rules.misfit(rules.to_memory(shapes))


def _less_leftovers(misfit: Misfit, beside: Weights | None) -> Misfit:
    """A published folder may hold more than its class takes, such as BERT's pooler."""
    return replace(misfit, foreign=[name for name in misfit.foreign if name not in (beside or ())])


def _less_copies(misfit: Misfit, weights: Weights) -> Misfit:
    """A second name of a tensor is not foreign. It is left out, as a tie."""
    foreign = {*misfit.foreign, *misfit.ties}
    own = {lazy.identity(one): name for name, one in weights.items() if name not in foreign}
    found = ((name, own.get(lazy.identity(weights[name]))) for name in misfit.foreign)
    copies = {name: one for name, one in found if one}
    left = [name for name in misfit.foreign if name not in copies]
    return replace(misfit, foreign=left, ties={**misfit.ties, **copies})
