"""The parts of a tree that need the model: withheld at first, and filled in by `Index.refine`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from reshard.core import tree
from reshard.core.errors import MismatchError, ReshardError, listing, parsing
from reshard.core.index import Hints, Index, Outline
from reshard.core.lazy import LazyTensor
from reshard.core.values import Deferred, RankValues
from reshard.formats.frameworks.common import unavailable
from reshard.formats.rank_files import flat_optimizer, flat_weights, units
from reshard.formats.rank_files.merge import Slices, label
from reshard.formats.rank_files.units import SavedModel
from reshard.naming import names, optimizers

_REMEDY = (
    "Pass the model: model= to reshard.open, --model on the command line, or the module itself "
    "to reshard.load."
)
_NOTE = f"FSDP's flat parameters are stored with no names or shapes. {_REMEDY}"


def dicts(node: object, path: tree.Path = ()) -> Iterator[tuple[tree.Path, dict]]:
    """Every dict of a tree that is not part of an optimizer."""
    if optimizers.is_optimizer(node) or isinstance(node, RankValues):
        return
    if isinstance(node, dict):
        yield path, node
    for key, child in tree.children(node):
        if tree.is_container(child):
            yield from dicts(child, (*path, key))


def offer(index: Index) -> Index:
    """`index`, with whatever is flat in it made to fail until it is refined."""
    flat, sliced = _flat_parts(index.tree)
    if not flat and not sliced:
        return index
    root = index.tree
    for path, slices in sliced.items():
        root = tree.replaced(root, path, unavailable(_needs_model(slices.where)))
    for path in flat:
        root = _withheld(root, path, _needs_model(label(index.where, path)))
    return replace(index, tree=root, notes=(*index.notes, _NOTE), refine=partial(_refined, index))


def _flat_parts(root: object) -> tuple[list[tree.Path], dict[tree.Path, Slices]]:
    flat = [path for path, node in dicts(root) if any(map(units.is_flat, node))]
    return flat, {path: leaf for path, leaf in tree.leaves(root) if isinstance(leaf, Slices)}


def _needs_model(where: str) -> MismatchError:
    return MismatchError(
        "this is stored as FSDP's flat parameters, which have no names or shapes.",
        _REMEDY,
        where,
    )


def _withheld(root: object, path: tree.Path, error: ReshardError) -> object:
    """The buffers go too, or they would pass for the whole model."""
    node = tree.get(root, path)
    kept = [
        (key, Deferred.failing(error) if isinstance(value, LazyTensor | RankValues) else value)
        for key, value in node.items()
    ]
    return tree.replaced(root, path, tree.rebuilt(node, kept))


def _refined(index: Index, hints: Hints) -> Index:
    if hints.model is None:
        return offer(index)
    flat, sliced = _flat_parts(index.tree)
    root = index.tree
    unsettled: list[ReshardError] = []
    for path, slices in sliced.items():
        try:
            with parsing(slices.where, "optimizer state dict"):
                named = flat_optimizer.by_name(slices, _model(index, hints.model), hints.units)
        except ReshardError as error:
            named = unavailable(error)
            unsettled.append(error)
        root = tree.replaced(root, path, named)
    failures = []
    for path in flat:
        try:
            weights = _weights(tree.get(root, path), hints.model, hints, label(index.where, path))
            root = tree.replaced(root, path, weights)
        except MismatchError as error:  # perhaps another model's, beside the one that fits
            root = _withheld(root, path, error)
            failures.append(error)
    if failures and len(failures) == len(flat):
        raise failures[0]
    notes = [str(error) for error in unsettled + failures]
    again = partial(_refined, index) if notes else None
    return replace(index, tree=root, notes=(*index.notes, *notes), refine=again)


def _weights(node: dict, outline: Outline, hints: Hints, where: str) -> dict:
    model = units.line_up(outline, node, where)
    if model is None:
        raise MismatchError(
            f"the flat parameters {listing(filter(units.is_flat, node))} are from a model whose "
            "modules differ from this one's.",
            "Pass the model that was saved as model=.",
            where,
        )
    return flat_weights.unflattened(node, model, hints.units, where)


def _model(index: Index, outline: Outline) -> SavedModel:
    """The model that an optimizer's slices are of, with what the saved weights add to it."""
    found = [(path, node) for path, node in dicts(index.tree) if _holds_weights(node)]
    for path, node in sorted(found, key=lambda item: not units.saved_units(item[1])):
        if model := units.line_up(outline, node, label(index.where, path)):
            if any(map(units.is_flat, node)):
                return flat_weights.managed(model, node)
            _check_shapes(model, node, label(index.where, path))
            return model
    if any(units.saved_units(node) or len(node) >= len(outline.weights) for _, node in found):
        raise MismatchError(
            "the saved weights do not have this model's names, so the flat optimizer state beside "
            "them is not this model's.",
            "Open the checkpoint with model= set to the model that was saved, and load from that.",
            index.where,
        )
    return units.alone(outline)


def _holds_weights(node: dict) -> bool:
    return any(isinstance(value, LazyTensor) for value in node.values())


def _check_shapes(model: SavedModel, node: dict, where: str) -> None:
    saved = flat_weights.by_plain_name(node)
    for weight in model.parameters:
        value = saved.get(model.saved_name(names.plain(weight.name)))
        if value is not None and getattr(value, "shape", None) != weight.shape:
            raise MismatchError(
                f"{weight.name} was not saved with this model's shape, {weight.shape}, so the flat "
                "optimizer state does not fit either.",
                "Pass the model that was saved as model=.",
                where,
            )
