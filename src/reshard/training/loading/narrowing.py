"""The part of a target that a published model fills: no adapter, and nothing of a training run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from reshard.core import tree
from reshard.core.errors import UnsupportedError
from reshard.core.index import Index
from reshard.core.team import Team
from reshard.core.tree import Path, dotted
from reshard.naming import lookup, renaming
from reshard.training.live import peft_bases
from reshard.training.live.entries import Entries
from reshard.training.live.holders import Holder


class Initial(NamedTuple):
    """The source of a new run, which needs to have only the weights of each model's base."""

    source: object


@dataclass(frozen=True)
class Narrowed:
    entries: Entries
    #: By entry, the live names that were left out and count as missing.
    missing: dict[str, list[str]] = field(default_factory=dict)
    #: The entries that the source need not have.
    optional: tuple[str, ...] = ()


def holds_no_adapter(
    entries: Entries, index: Index, rename: renaming.Rename | None, team: Team
) -> bool:
    """Collective. Whether the target has adapted layers, and the source only a base's weights."""

    def look() -> tuple[bool, bool]:
        marks = set().union(*map(peft_bases.marks, entries.weights.values()))
        paths = [path for path, _ in tree.tensors(index.tree)] if marks else []
        names = list(map(dotted, paths))
        wrapped = set().union(*map(peft_bases.wrapped_names, entries.weights.values()))
        ends = (name.split(".", n)[-1] for name in names for n in range(name.count(".")))
        if not wrapped.isdisjoint(ends):  # a PEFT model saved these, under its own names
            return True, True
        if rename is not None:
            renamer = renaming.renamer(rename)
            names += [renaming.tentatively(renamer, dotted(path[-1:])) or "" for path in paths]
        return bool(paths), any(not marks.isdisjoint(name.split(".")) for name in names)

    has_weights, has_adapter = map(any, zip(*team.share(look)))
    return has_weights and not has_adapter


def to_bases(entries: Entries, is_initial: bool, strict: bool) -> Narrowed:
    weights, missing = dict(entries.weights), {}
    for path, whole in entries.weights.items():
        if not (peft_bases.is_adapted(whole) and (parts := peft_bases.parted(whole, is_initial))):
            continue
        if strict and peft_bases.starts_from_base(whole):
            raise UnsupportedError(
                "The checkpoint has no adapter, and peft has worked out the first values of the "
                "model's from the weights that its base had then, as for DoRA and PiSSA.",
                "Load the base before you call get_peft_model or add_adapter.",
            )
        weights[path], own = parts
        missing[dotted(path)] = [n for n, s in own.items() if s.tensor.is_meta or not is_initial]
    return Narrowed(replace(entries, weights=weights), missing)


def to_models(narrowed: Narrowed, index: Index) -> Narrowed:
    """An object that holds a model stays out, unless the source has more of it than that model."""
    entries, gone = narrowed.entries, set()
    for top, holder in entries.stateful.items():
        inner = {path for path, (at, _) in entries.nested.items() if at == top}
        models = inner & entries.weights.keys()
        if models and not _is_stored(holder, top, models, index):
            gone |= {top} | inner - models
    entries = replace(
        entries,
        paths=[path for path in entries.paths if path not in gone],
        nested={path: one for path, one in entries.nested.items() if one[0] not in gone},
        optimizers={path: one for path, one in entries.optimizers.items() if path not in gone},
        stateful={path: one for path, one in entries.stateful.items() if path not in gone},
    )
    return replace(narrowed, entries=entries, optional=tuple(_beside_models(entries)))


def _is_stored(holder: Holder, top: Path, models: set[Path], index: Index) -> bool:
    """A state dict in it, such as an average, is required as any model is."""
    own = dict(tree.leaves(holder.own, top))
    if any(torch.is_tensor(one) and "." in str(path[-1]) for path, one in own.items()):
        return True
    found = {path: lookup.by_key(index.tree, path) for path in own}
    stored = {path for path, one in found.items() if one and not one.prefix}
    around_models = {path[:depth] for path in models for depth in range(len(path) + 1)}
    return stored == own.keys() or not stored <= around_models


def _beside_models(entries: Entries) -> Iterator[str]:
    with_models = {path[:depth] for path in entries.weights for depth in range(len(path) + 1)}
    return (dotted(path) for path in entries.paths if path not in with_models)
