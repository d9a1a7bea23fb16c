"""The ties that a model's files leave unsaid, for the verbs that are about to end one."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reshard.core.equality import same
from reshard.core.errors import MismatchError, listing
from reshard.formats.hugging_face import ties
from reshard.naming import evidence
from reshard.translation import decoders
from reshard.translation.architecture import Architecture
from reshard.translation.merging import Adapter
from reshard.translation.records import HF, TRANSFORMERS
from reshard.translation.respelling import shapes_of
from reshard.translation.transformers_rules import Unavailable


def _of_class(weights: Mapping[str, Any], architecture: Architecture) -> dict[str, str]:
    """transformers is not asked where the config says all."""
    config = architecture.config
    is_own = config.get("model_type") and architecture.record.spelling in ("", HF, TRANSFORMERS)
    if is_own and not (ties.are_off(config) or decoders.expected(architecture)):
        with suppress(MismatchError):  # these are not its weights, and the verb will say so
            return architecture.ties(shapes_of(weights))
    return {}


def left_out(weights: Mapping[str, Any], architecture: Architecture) -> dict[str, Any]:
    """The tensors that a folder must add once its config no longer ties them."""
    said = evidence.of(weights)
    with suppress(Unavailable):
        said = replace(said, ties=_of_class(weights, architecture) | dict(said.ties))
    return said.implied(weights)


def for_merging(
    weights: dict[str, Any], architecture: Architecture, adapter: Adapter
) -> dict[str, Any]:
    """A name that is not stored keeps its old values only if its tie is known."""
    said = evidence.of(weights)
    known = ties.of_config(architecture.config, weights) | dict(said.ties)
    try:
        found = _of_class(weights, architecture)
    except Unavailable as error:
        _require_no_lone_embedding(weights, known, adapter, error)
        found = {}
    twins = {
        copy: weights[one]
        for copy, one in found.items()
        if copy in weights and adapter.trained.keys() & {copy, one}
        if same(weights[copy], weights[one], exact=True)
    }
    absent = {copy: one for copy, one in found.items() if copy not in weights}
    return replace(said, ties=absent | known).on(weights | twins)


def _require_no_lone_embedding(
    weights: Mapping[str, Any], known: Mapping[str, str], adapter: Adapter, error: Unavailable
) -> None:
    """Another tensor of its shape, or a declared copy, is taken for the head."""
    shapes = shapes_of(weights)
    sizes = list(shapes.values())
    changed = [*adapter.embeddings, *filter(ties.EMBEDDING.search, adapter.trained)]
    untied = (name for name in dict.fromkeys(changed) if name not in known.values())
    if lone := [name for name in untied if name in shapes and sizes.count(shapes[name]) == 1]:
        cause = (
            f"the adapter changes {listing(lone)}, and the files do not say which other layers "
            "share it."
        )
        raise MismatchError(
            [cause, error.cause],
            "Install a release of transformers that has this model. Or merge a checkpoint that "
            "holds the base and the adapter together.",
            adapter.where,
        ) from error
