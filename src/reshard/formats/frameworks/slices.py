"""Tensor-parallel slices in files that do not say how they were cut: `split_dims=` says."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from reshard.core.errors import MismatchError, ReshardError, damaged, listing
from reshard.core.index import Hints, Outline
from reshard.core.lazy import LazyTensor, concat
from reshard.core.values import Deferred, RankValues
from reshard.formats.frameworks.common import agreed
from reshard.naming import names

Dims = Mapping[str, int | None]


@dataclass(frozen=True)
class Joined:
    weights: dict[str, Any]  # with a failing `Deferred` for each name that is not settled
    dims: dict[str, int | None]  # of the settled names; None for a replica
    error: ReshardError | None


def join(parts: Sequence[Mapping[str, Any]], where: str, hints: Hints, known: Dims) -> Joined:
    """Join each rank's state dict. `known` has the dimensions that need no hint.

    Equal slices prove nothing (a norm that is still all ones), so a tensor counts as a replica
    only if it is said to be one, or is left out of a `split_dims=` that was passed.
    """
    if not all(type(name) is str for part in parts for name in part):
        raise damaged(where, "a rank's weights are not keyed by name")
    if odd := [name for part in parts for name in part.keys() ^ parts[0].keys()]:
        raise damaged(where, f"some ranks' files lack {listing(sorted(set(odd)))}")
    weights: dict[str, Any] = {}
    dims: dict[str, int | None] = {}
    for name in parts[0]:
        held = [part[name] for part in parts]
        said = stated(name, hints.split_dims or {}) or stated(name, known)
        if not all(isinstance(one, LazyTensor) for one in held):
            weights[name] = agreed(held)
        elif said and said[0] is not None:
            weights[name], dims[name] = concatenated(name, held, said[0], where), said[0]
        elif said or hints.split_dims is not None or not held[0].shape:
            whole = agreed(held)
            if not isinstance(whole, RankValues):
                weights[name], dims[name] = whole, None
    unsettled = {name: parts[0][name] for name in parts[0] if name not in weights}
    if not unsettled:
        return Joined(weights, dims, None)
    error = _ask(where, unsettled, len(parts), hints)
    failing = Deferred.failing(error)
    return Joined({name: weights.get(name, failing) for name in parts[0]}, dims, error)


def stated(name: str, dims: Dims) -> list[int | None]:
    """What `dims` says of a name: its own entry, or else the first pattern's, or nothing."""
    forms = (name, names.plain(name))
    exact = [dims[form] for form in forms if form in dims]
    return exact or [dim for key, dim in dims.items() if any(fnmatchcase(f, key) for f in forms)]


def concatenated(name: str, held: list[LazyTensor], dim: int, where: str) -> LazyTensor:
    try:
        return concat(held, dim)
    except ReshardError as error:
        shapes = listing(dict.fromkeys(one.shape for one in held))
        raise MismatchError(
            f"the slices of {name}, of shape {shapes}, cannot be joined along dimension {dim!r}.",
            "Correct its entry in split_dims= (--split-dim).",
            where,
        ) from error


def _ask(where: str, unsettled: Mapping[str, LazyTensor], ranks: int, hints: Hints) -> ReshardError:
    if hints.split_dims is None:
        cause = f"{ranks} tensor-parallel ranks saved these, and nothing says how they were split"
    else:
        cause = "these differ between the ranks' files, and split_dims gives them no dimension"
    dims: Dims = _suggested(unsettled, hints.model)
    if dims:
        lead = "If each was cut into plain consecutive slices, the model's shapes call for"
        dims = {**(hints.split_dims or {}), **dims}
    else:
        lead = "Give the dimension of each split tensor, by name or glob pattern. For example,"
        if hints.model is None:
            lead = f"Pass model= (--model) to have the dimensions suggested. {lead}"
        example = max(unsettled, key=lambda name: (name.endswith("weight"), unsettled[name].ndim))
        dims = {_glob(example): 0}
    split = {key: dim for key, dim in dims.items() if dim is not None}
    flags = " ".join(f"--split-dim {shlex.quote(f'{key}={dim}')}" for key, dim in split.items())
    return MismatchError(
        [f"{cause}:", f"  {listing(dict.fromkeys(map(_glob, unsettled)))}"],
        [
            lead,
            f"  split_dims={json.dumps(split)}",
            "or, on the command line, --split-dim NAME=DIM:",
            f"  {flags}",
            "A tensor that is left out must be the same in every file.",
        ],
        where,
    )


def _suggested(unsettled: Mapping[str, LazyTensor], model: Outline | None) -> dict[str, int]:
    """The dimensions that would give the model's shapes.

    They are offered and not applied, because a fused projection has the right shape either way.
    """
    shapes = {weight.name: weight.shape for weight in model.weights} if model else {}
    by_glob: dict[str, dict[str, int | None]] = {}
    for name, part in unsettled.items():
        whole = shapes.get(names.plain(name), ())
        cut = [dim for dim, (a, b) in enumerate(zip(part.shape, whole)) if a != b]
        by_glob.setdefault(_glob(name), {})[name] = cut[0] if len(cut) == 1 else None
    found: dict[str, int | None] = {}
    for glob, members in by_glob.items():
        dims = {dim for some in by_glob.values() for n, dim in some.items() if fnmatchcase(n, glob)}
        found |= {glob: dims.pop()} if len(dims) == 1 else members
    return {key: dim for key, dim in found.items() if dim is not None}


def _glob(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
