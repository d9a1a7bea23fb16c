"""`resize=`: loading a weight, and its optimizer state, into a larger or smaller tensor."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from reshard.core import lazy
from reshard.core.boxes import Box, intersect
from reshard.core.errors import MismatchError, UnsupportedError, listing
from reshard.core.lazy import LazyTensor
from reshard.core.tree import Path, dotted
from reshard.naming.names import join
from reshard.naming.targets import Target, WantedOptimizer
from reshard.training.layouts.local import Local, Part
from reshard.training.live.entries import Entries

_PAD = "pad"

Names = Mapping[Path, Collection[str]]


def chosen(resize: Mapping[str, str], everyone: Target) -> Names:
    """Each model's names that may change size. A tie goes with any of its names."""
    if not isinstance(resize, Mapping) or set(resize.values()) - {_PAD}:
        remedy = 'Map names or globs to "pad", as in {"*.embed_tokens.weight": "pad"}.'
        raise UnsupportedError(f"resize cannot be {resize!r:.80}.", remedy)
    found, unused = {}, dict.fromkeys(resize)
    for path, model in everyone.models.items() if resize else ():
        ties = set()
        for name, tie in model.ties.items():
            for pattern in _matching(resize, name, dotted(path)):
                ties.add(tie)
                unused.pop(pattern, None)
        found[path] = {name for name, tie in model.ties.items() if tie in ties}
    if unused:
        cause = f"resize= names {listing(unused)}, which matches no weight of the state."
        raise MismatchError(cause, "Use the target's weight names, or globs over them.")
    return found


def keys_of(names: Names, entries: Entries) -> set[Hashable]:
    """Those of this rank's slots."""
    own = ((path, entries.weights[path]) for path in names if path in entries.weights)
    return {slot.key for path, one in own for name, slot in one.slots() if name in names[path]}


def unshaped(target: Target, names: Names) -> Target:
    """The live shape of such a parameter says nothing about whose a stored id is."""

    def relaxed(one: WantedOptimizer) -> WantedOptimizer:
        pairs = (
            pair
            for at, own in one.homes.items()
            for pair in own.items()
            if pair[1] in names.get(at, ())
        )
        return replace(one, shapes={**one.shapes, **dict.fromkeys(name for name, _ in pairs)})

    if not names:
        return target
    lists = {path: list(map(relaxed, found)) for path, found in target.lists.items()}
    return replace(
        target, optimizers={at: relaxed(one) for at, one in target.optimizers.items()}, lists=lists
    )


def _matching(patterns: Collection[str], name: str, entry: str) -> list[str]:
    """`*.embed.weight` is also the `embed.weight` of a model that is the whole state."""
    spellings = name, join(entry, name), f".{name}"
    return [one for one in patterns if any(fnmatchcase(it, one) for it in spellings)]


def overlap(source: LazyTensor, target: Local) -> tuple[LazyTensor, Local]:
    """Both, cut to the box that they have in common."""
    common = Box.whole(tuple(map(min, source.shape, target.shape)))
    kept = ((intersect(box, common), box, view) for box, view in target.parts)
    parts = tuple(Part(inner, view[inner.slices(box)]) for inner, box, view in kept if inner)
    return source[common.slices()], Local(common.sizes, target.dtype, parts, target.is_spread)


def with_zeros(source: LazyTensor, target: Local) -> tuple[LazyTensor, Local]:
    made = overlap(source, target)[0]
    for dim, size in enumerate(target.shape):
        made = lazy.padded(made, dim, size)
    return made, target
