"""Named weights out of the flat parameters of FSDP1's `LOCAL_STATE_DICT`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from reshard.core import lazy
from reshard.core.errors import MismatchError, count
from reshard.core.index import Weight
from reshard.core.lazy import LazyTensor
from reshard.formats.rank_files import units
from reshard.formats.rank_files.units import SavedModel
from reshard.naming import names

# With use_orig_params=True each parameter starts at a multiple of 16 bytes, in the dtype of the
# forward pass, which no file records. These are the multiples in elements; 1 is torch 2.0's.
_ALIGNMENTS = (1, 2, 4, 8)
# What FSDP fills the gaps with.
_PADDING_VALUE = 42


def managed(model: SavedModel, weights: Mapping) -> SavedModel:
    """Without the parameters that FSDP was told to ignore, which are saved whole."""
    if _has_slices(model, weights):
        return model
    saved = by_plain_name(weights)
    kept = [w for w in model.parameters if model.saved_name(names.plain(w.name)) not in saved]
    return replace(model, parameters=tuple(kept))


def unflattened(
    weights: Mapping, model: SavedModel, hints: Sequence[str] | None, where: str
) -> dict:
    """`weights`, with each flat parameter replaced by the weights that it holds."""
    aligned = _has_slices(model, weights)
    model = managed(model, weights)
    found = units.named(model, hints, where) or {}
    flats = {units.unit_of(key, model): key for key in weights if units.is_flat(key)}
    if flats.keys() != found.keys():
        raise _misfit(
            where,
            f"it has {count(len(flats), 'flat parameter')}, and the model has parameters for "
            f"{count(len(found), 'unit')}: {units.describe(found)}",
        )
    cut = {}
    for unit, members in found.items():
        flat, label = weights[flats[unit]], f"{where}: {flats[unit]}"
        if not isinstance(flat, LazyTensor) or flat.ndim != 1:
            raise MismatchError(
                "this flat parameter does not say how the ranks' parts of it fit together.",
                "Save with StateDictType.SHARDED_STATE_DICT, or with reshard.save.",
                label,
            )
        cut.update(carve(flat, members, _starts(flat, members, aligned, label)))
    by_tie = {w.tied_to or w.name: cut[w.name] for w in model.parameters if w.name in cut}
    whole = {
        model.saved_name(w.name): cut.get(w.name) or by_tie[w.tied_to or w.name]
        for w in model.parameters
    }
    replaced = set(map(names.plain, whole))
    rest = {
        names.plain(key) if isinstance(key, str) else key: value
        for key, value in weights.items()
        if not units.is_flat(key)
    }
    return whole | {key: value for key, value in rest.items() if key not in replaced}


def carve(
    flat: LazyTensor, members: Sequence[Weight], starts: Sequence[int]
) -> dict[str, LazyTensor]:
    return {
        weight.name: lazy.unflatten(flat[start : start + prod(weight.shape)], weight.shape)
        for weight, start in zip(members, starts)
    }


def starts_of(members: Sequence[Weight], alignment: int = 1) -> tuple[int, ...]:
    starts, end = [], 0
    for weight in members:
        starts.append(end + -end % alignment)
        end = starts[-1] + prod(weight.shape)
    return tuple(starts)


def by_plain_name(weights: Mapping) -> dict[str, Any]:
    return {names.plain(key): value for key, value in weights.items() if isinstance(key, str)}


def _has_slices(model: SavedModel, weights: Mapping) -> bool:
    """Whether each parameter's slice is saved beside the flat one, as use_orig_params=True does."""
    saved = by_plain_name(weights)
    return all(model.saved_name(names.plain(w.name)) in saved for w in model.parameters)


def _starts(
    flat: LazyTensor, members: Sequence[Weight], aligned: bool, label: str
) -> Sequence[int]:
    (size,) = flat.shape
    ranks = max(len(lazy.pieces_of(flat)), 1)
    fitting = set()
    for alignment in _ALIGNMENTS if aligned else (1,):
        starts = starts_of(members, alignment)
        end = starts[-1] + prod(members[-1].shape)
        if size == (end + -end % ranks if alignment > 1 else end):
            fitting.add(starts)
    if len(fitting) > 1:
        # The widest gaps that all hold padding: narrower ones fit only by the slack at the end.
        padded = [starts for starts in fitting if _gaps_hold_padding(flat, members, starts)]
        fitting = set(sorted(padded, key=sum)[-1:])
    if not fitting:
        raise _misfit(
            label,
            f"it has {count(size, 'element')}, and the model's parameters for it, from "
            f"{members[0].name} to {members[-1].name}, have {units.numel(members):,}",
        )
    return fitting.pop()


def _gaps_hold_padding(flat: LazyTensor, members: Sequence[Weight], starts: Sequence[int]) -> bool:
    ends = [start + prod(weight.shape) for weight, start in zip(members, starts)]
    gaps = (flat[end:start].numpy() for end, start in zip(ends, starts[1:]) if start > end)
    return all((gap == _PADDING_VALUE).all() for gap in gaps)


def _misfit(where: str, cause: str) -> MismatchError:
    return MismatchError(
        f"{cause}.",
        "FSDP's flat parameters can be read only with the model that was saved: the same layers, "
        "sizes and ties. Pass that one as model=.",
        where,
    )
