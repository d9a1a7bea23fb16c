"""Optimizer state that is keyed by name, under the edits that its parameters take."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from reshard.core import lazy
from reshard.core.equality import all_same
from reshard.core.errors import MismatchError, listing
from reshard.core.lazy import LazyTensor
from reshard.naming.optimizers import MEMBER_KEYS, StoredOptimizer, is_count
from reshard.translation.edits import Translation
from reshard.translation.terms import Replay, Term

LEAVE_OUT = 'Leave the optimizer out (only="model", --only model).'


def translated(stored: StoredOptimizer, translation: Translation) -> StoredOptimizer:
    """Names that the translation does not know are another module's, and stay."""
    members = {name: at for at, name in enumerate(stored.members)}
    group = {name: at for at, one in enumerate(stored.groups) for name in one.get("params", ())}
    made: dict[str, list[str]] = {}  # the new names, under the first of their sources
    state, replays = {}, _Replays(stored.state)
    for new, term in translation.made.items():
        old = list(dict.fromkeys(one.args[0] for one in term.sources()))
        if not any(name in members for name in old):
            continue
        kinds = {(n in members, group.get(n), frozenset(stored.state.get(n, ()))) for n in old}
        if len(kinds) > 1:
            raise _unlike(
                stored, new, old, "are not all in one group, with the same kinds of state"
            )
        # Of a tie, the result keeps one name.
        if original := translation.made.get(translation.ties.get(new, "")):
            is_stepped = any(source.name in members for source in original.sources())
            new = new if is_stepped and term != original else translation.ties[new]
        made.setdefault(min(old, key=members.__getitem__), []).append(new)
        if values := stored.state.get(old[0]):
            state[new] = {key: _piece(stored, new, term, old, key, replays) for key in values}
    known = {*translation.sources, *translation.ignored}
    made |= {name: [name] for name in members if name not in known}
    groups = []
    for one in stored.groups:
        listed = dict.fromkeys(new for old in one.get("params", ()) for new in made.get(old, ()))
        groups.append(one | {key: list(listed) for key in MEMBER_KEYS if key in one})
    others = {name: values for name, values in stored.state.items() if name not in known}
    return replace(stored, state=state | others, groups=groups)


class _Replays(dict[Any, Replay]):
    """For each key of the state, such as `exp_avg`."""

    def __init__(self, state: Mapping[str, Mapping[Any, Any]]) -> None:
        self._state = state

    def __missing__(self, key: object) -> Replay:
        tensors = {name: values[key] for name, values in self._state.items() if key in values}
        return self.setdefault(key, Replay(tensors, values=False))


def _piece(
    stored: StoredOptimizer, new: str, term: Term, old: list[str], key: object, replays: _Replays
) -> object:
    values = [stored.state[name][key] for name in old]
    if _keeps_places(term):
        return values[0]
    shapes = {one.args[0]: one.shape for one in term.sources()}
    is_shaped = all(
        isinstance(value, LazyTensor) and value.shape == shapes[name]
        for name, value in zip(old, values)
    )
    if is_shaped and not is_count(key, values[0].shape):
        return replays[key](term)
    if not all(_is_counter(stored, name, key) for name in old):
        raise MismatchError(
            f"the optimizer's {key} is not shaped like its parameter {old[0]}, and so cannot be "
            "cut or joined with it.",
            LEAVE_OUT,
            stored.where,
        )
    if not _agree(values):
        raise _unlike(stored, new, old, f"differ in their {key}")
    return lazy.untied(values[0]) if isinstance(values[0], LazyTensor) else values[0]


def _is_counter(stored: StoredOptimizer, name: str, key: object) -> bool:
    """A number that another parameter has too follows from the steps, unlike a gradient's norm."""
    shape = getattr(value := stored.state[name][key], "shape", ())
    if type(value) in (int, bool, str, type(None)) or is_count(key, shape):
        return True
    others = (own[key] for other, own in stored.state.items() if other != name and key in own)
    return not shape and any(_agree([value, other]) for other in others)


def _keeps_places(term: Term) -> bool:
    return bool(term.name) or (term.op == "changed" and _keeps_places(term.inputs[0]))


def _agree(values: list[Any]) -> bool:
    """Hundreds of experts each have a step count, so those are read together."""
    kinds = {(v.shape, v.dtype) if isinstance(v, LazyTensor) else None for v in values}
    if len(values) == 1 or None in kinds or len(kinds) > 1:
        return all_same(values)
    read = lazy.concat(value[None] for value in values).numpy()
    return bool((read == read[0]).all())


def _unlike(stored: StoredOptimizer, new: str, old: list[str], fault: str) -> MismatchError:
    cause = f"{new} is made of parameters that {fault}: {listing(old, 4)}."
    return MismatchError(cause, LEAVE_OUT, stored.where)
