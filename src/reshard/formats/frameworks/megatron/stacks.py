"""Megatron stores the layers of a block as one tensor. Which tensors are such stacks?"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import combinations, product
from math import prod
from typing import Any

from reshard.core import lazy, limits
from reshard.core.errors import MismatchError, ReshardError, listing
from reshard.core.index import Outline
from reshard.core.lazy import LazyTensor
from reshard.naming import names
from reshard.storage.places import Place
from reshard.translation.megatron import EXPERTS

#: For a stacked tensor's key: where its leading indices go among the segments of a layer's name.
Stacking = Mapping[str, tuple[int, ...]]


def ask(folder: Place, keys: list[str]) -> ReshardError:
    return MismatchError(
        [
            "Megatron stacks layers along a new first dimension and does not mark it. "
            "These look stacked:",
            f"  {listing(keys)}",
        ],
        "Pass model= with the model, or on the command line --model package.module:factory.",
        folder,
    )


def unexplained(weights: Mapping[str, Any], stacking: Stacking) -> list[str]:
    """A layer's experts are stacked too, and stay so."""
    others = (key for key in weights if key not in stacking and EXPERTS not in key)
    return [key for key in others if _looks_stacked(weights[key])]


def _looks_stacked(value: object) -> bool:
    """Each layer is saved on its own, so every chunk of a stack is one deep."""
    if not isinstance(value, LazyTensor) or value.shape in ((), (1,)) or not value.nbytes:
        return False
    return all(piece.box.sizes[0] == 1 for piece in lazy.pieces_of(value))


def by_convention(weights: Mapping[str, Any]) -> Stacking:
    """Megatron's own blocks file layer N of `decoder.layers.N.x` under `decoder.layers.x`."""
    found = {}
    for key, value in weights.items():
        match = re.match(r"(.*\.)?(en|de)coder\.layers\.(?!\d+\.)", key)
        if match and _looks_stacked(value):
            found[key] = (match[0].count("."),)
    return found


def by_model(weights: Mapping[str, Any], model: Outline, folder: Place) -> Stacking:
    """A key is a stack if it is one of the model's names without some of its numbers."""
    options: dict[str, set[tuple[tuple[int, ...], int]]] = {}
    for weight in model.weights:
        parts = weight.name.split(".")
        numbers = [at for at, part in enumerate(parts) if part.isdecimal()]
        for dropped in (c for n in range(len(numbers) + 1) for c in combinations(numbers, n)):
            key = ".".join(part for at, part in enumerate(parts) if at not in dropped)
            options.setdefault(key, set()).add((dropped, len(dropped) + len(weight.shape)))
    found = dict(by_convention(weights))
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


def by_layer(stacks: Mapping[str, Any], stacking: Stacking) -> dict[str, Any]:
    return dict(pair for key, value in stacks.items() for pair in _unstacked(key, value, stacking))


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
