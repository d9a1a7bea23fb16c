"""A `.ckpt` made of a Lightning checkpoint keeps its entries where Lightning looks for them."""

from __future__ import annotations

from dataclasses import replace
from itertools import count

from reshard.formats.frameworks.producers import LIGHTNING_VERSION
from reshard.naming import evidence, lookup, names
from reshard.naming.resolution import Resolution
from reshard.naming.targets import MODEL, OPTIMIZER
from reshard.offline.opening import Opened
from reshard.storage.places import Place

_WEIGHTS, _OPTIMIZERS = "state_dict", "optimizer_states"


def is_wanted(source: Opened, dest: Place) -> bool:
    return dest.name.endswith(".ckpt") and LIGHTNING_VERSION in source.names.root


def with_model_chosen(source: Opened) -> Opened:
    """A callback may keep an average of the weights, which is no rival here."""
    own = {MODEL: _WEIGHTS} if source.names.root.get(_WEIGHTS) else {}
    return source.with_at(own | dict(source.choices.at))


def restored(arranged: dict, source: Resolution, is_renamed: bool) -> dict:
    """Lightning strips no wrapper from a name, so the stored names come back, unless renamed."""
    root = arranged | {LIGHTNING_VERSION: source.root[LIGHTNING_VERSION]}
    if MODEL in root:
        if _WEIGHTS in root:  # `at=` has chosen another
            spare = next(key for n in count(2) if (key := f"{_WEIGHTS}_{n}") not in root)
            root[spare] = root[_WEIGHTS]
        weights = root.pop(MODEL)
        plain = {} if is_renamed else names.plain_names(source.model.members, source.index.where)
        stored = {name: name for name in weights} | {new: old for old, new in plain.items()}
        said = evidence.of(weights).renamed(stored)
        root[_WEIGHTS] = said.on({stored[name]: value for name, value in weights.items()})
    if OPTIMIZER in root and _OPTIMIZERS not in root:
        optimizer = lookup.read(root.pop(OPTIMIZER))
        said = evidence.of(optimizer)
        root[_OPTIMIZERS] = [replace(said, model=said.model and _WEIGHTS).on(optimizer)]
    return root
