"""Naming optimizer ids by their position, which is the last resort.

torch numbers parameters through the groups. So an id is the live parameter in its place only if
the optimizer is built as it was, from a model whose parameters come in the order that they did.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from reshard.core.boxes import Shape
from reshard.core.errors import MismatchError, count, listing
from reshard.core.words import natural
from reshard.naming import evidence, optimizers, renaming
from reshard.naming.evidence import SORTED, Evidence
from reshard.naming.matching import Match
from reshard.naming.names import is_within, owner, plain
from reshard.naming.optimizers import StoredOptimizer
from reshard.naming.targets import WantedModel, WantedOptimizer

_NAMES = (
    "optimizer_names= (--optimizer-names) with the stored name of each saved parameter, in the "
    "order of the groups"
)
_REBUILD = f"Use an optimizer built as it was when saving, or pass {_NAMES}."
_VOUCH = f'Pass optimizer_names="position" if the order has not changed, or else {_NAMES}.'

GET_STATE_DICT = (
    "Build the state dict with torch's get_state_dict, which keys it by name, or pass the "
    "optimizer itself to reshard.load."
)

Keys = dict[Any, str]  # the name of each id


class OrderInDoubt(MismatchError):
    """The ids fit the live optimizer, but the checkpoint shows that they may be others'."""


class Home(NamedTuple):
    """A model that holds some of an optimizer's parameters, and where its weights were found."""

    entry: str
    model: WantedModel
    match: Match
    names: Mapping[str, str]  # the model's name for each of the optimizer's


def named(
    stored: StoredOptimizer, live: WantedOptimizer, homes: Sequence[Home], vouched: bool = False
) -> Keys:
    """Leaves out an id whose weight is not loaded. `vouched`: the order is said to be unchanged."""
    if live.groups is None:
        raise _refusal(
            stored,
            "each pipeline stage, or each optimizer of the list, has only some of the parameters",
            f"Pass {_NAMES}. Give optimizers that were saved apart a key each.",
        )
    keys = _in_order(stored, live.groups, live.frozen)
    for home in () if live.has_names else homes:
        _require_same_order(stored, home, vouched)
    homes = homes if live.has_names else ()
    fresh = [_fresh(keys, home) for home in homes]
    lost = {key for found in fresh for key in found if stored.state.get(key)}
    kept = {key: name for key, name in keys.items() if key not in lost}
    if cause := misfit(stored, kept, live.shapes):
        raise _refusal(stored, cause)
    if stored.state or len(stored.groups) > 1:
        _require_own_places(stored, homes)
        for home, found in zip(homes, fresh):
            _require_order(stored, keys, live, home, vouched)
            if found and not vouched:
                _require_predecessors(stored, found, home)
    return kept


def _refusal(stored: StoredOptimizer, cause: str, remedy: str = _REBUILD) -> MismatchError:
    cause = f"the optimizer state is keyed by position, and {cause}."
    return MismatchError(cause, remedy, stored.where)


def _doubt(stored: StoredOptimizer, cause: str, remedy: str = f"Pass {_NAMES}.") -> OrderInDoubt:
    return OrderInDoubt(_refusal(stored, cause).cause, remedy, stored.where)


def _in_order(
    stored: StoredOptimizer, groups: Sequence[Sequence[str]], frozen: Collection[str]
) -> Keys:
    if len(groups) != len(stored.groups):
        number = count(len(stored.groups), "group")
        raise _refusal(stored, f"it has {number} where this optimizer has {len(groups)}")
    keys: Keys = {}
    for at, (saved, members) in enumerate(zip(stored.groups, groups)):
        ids, trainable = saved.get("params", []), [name for name in members if name not in frozen]
        if len(ids) not in (len(members), len(trainable)):
            number = count(len(ids), "parameter")
            raise _refusal(
                stored, f"its group {at} has {number} where this optimizer's has {len(members)}"
            )
        keys.update(zip(ids, members if len(ids) == len(members) else trainable))
    if strays := [key for key in stored.state if key not in keys]:
        raise _refusal(stored, f"it holds state for ids that are in no group: {listing(strays)}")
    return keys


def misfit(stored: StoredOptimizer, keys: Keys, shapes: Mapping[str, Shape | None]) -> str | None:
    total = sum(prod(shape or ()) for shape in shapes.values())
    for key, name in keys.items():
        values = stored.state.get(key, {})
        if (kind := optimizers.misfit_of(stored, key, shapes[name], total)) is not None:
            whose = f"{name} has" if key == name else f"id {key} would be {name}, of"
            return f"{whose} shape {shapes[name]}, but its {kind} has shape {values[kind].shape}"
    return None


def _require_own_places(stored: StoredOptimizer, homes: Sequence[Home]) -> None:
    """Where at= swaps models that share an optimizer, their ids may or may not have moved."""
    table = {home.match.label: home.entry for home in homes}
    spans = any(name != own for home in homes for name, own in home.names.items())
    if spans and (moved := renaming.displaced(table)):
        raise _doubt(stored, f"at= swaps the models {listing(moved)}")


def _require_same_order(stored: StoredOptimizer, home: Home, vouched: bool) -> None:
    """For a target that has only ids itself, so that any weight may be any id's."""
    match, live = home.match, {old: name for name, old in home.match.sources.items()}
    weights = {live[old]: leaf.value for old, leaf in match.stored.items() if old in live}
    then = shown_order(Evidence(match.modules, keys=match.keys).on(weights), vouched)
    now = {name: at for at, name in enumerate(home.model.ties)}
    if moved := swapped(then, now, weights, stored):
        cause = f"{listing(moved)} came in another order in the saved model"
        raise _doubt(stored, cause, GET_STATE_DICT)


def shown_order(weights: Mapping[str, object], vouched: bool) -> dict[str, int]:
    """The rank of each name in the saved model, as far as a dict of weights shows it."""
    said = evidence.of(weights)
    if vouched or is_imposed(weights, said.keys):
        return _by_module(weights, said.metadata)
    return {name: at for at, name in enumerate(weights)}


def swapped(
    first: Mapping[str, int],
    second: Mapping[str, int],
    weights: Mapping[str, object],
    stored: StoredOptimizer,
) -> list[str]:
    """Weights of one shape, which has state, that come in one order here and in another there."""
    alike: dict[Any, list[str]] = {}
    for name in (name for name in weights if name in first and name in second):
        alike.setdefault(getattr(weights[name], "shape", None), []).append(name)
    found = []
    for shape, names in alike.items():
        one = sorted(names, key=lambda name: (first[name], second[name]))
        other = sorted(names, key=lambda name: (second[name], first[name]))
        states = (key for key, values in stored.state.items() if values and one != other)
        if shape and any(optimizers.misfit_of(stored, key, shape) is None for key in states):
            found += [a for a, b in zip(one, other) if a != b]
    return found


def _require_order(
    stored: StoredOptimizer, keys: Keys, live: WantedOptimizer, home: Home, vouched: bool
) -> None:
    match, sources = home.match, home.match.sources
    now = {name: at for at, name in enumerate(home.model.ties)}
    imposed = is_imposed({name: leaf.value for name, leaf in match.stored.items()}, match.keys)
    saved = sorted(match.stored, key=natural) if imposed else match.stored
    by_key = {name: at for at, name in enumerate(saved)}
    by_name = {name: by_key[old] for name, old in sources.items() if not match.pairs[name].tied_to}
    reset = {plain(old): at for old, at in by_key.items() if match.stored[old].dropped}
    by_name = {name: at for name, at in reset.items() if name not in sources} | by_name
    owners = dict.fromkeys(map(owner, sorted(by_name, key=by_name.__getitem__)))
    recorded = _by_module(now, match.modules)

    table = dict.fromkeys(match.stored) | {old: name for name, old in sources.items()}
    if moved := sorted(
        set(renaming.displaced(table)).intersection(map(plain, home.names.values()))
    ):
        # Only a shift, as when a layer with no weights is put into a Sequential, moves no id.
        was = (recorded or _by_module(now, owners)) if imposed else by_name
        then = [was[name] for name in now if name in was]
        kept = len(sources) == len(match.stored) and now.keys() <= sources.keys()
        swaps_within = imposed and any(owner(sources[n]) == owner(n) for n in moved if n in sources)
        if not kept or then != sorted(then) or swaps_within:
            cause = f"rename= gives {listing(moved)} the names of other weights"
            raise _doubt(stored, cause)

    group = {key: at for at, one in enumerate(stored.groups) for key in one["params"]}
    ids = {name: key for key, name in keys.items()}
    by_group = [[keys[key] for key in one["params"]] for one in stored.groups]

    def rivals(ranks: Mapping[str, int]) -> Iterator[Keys]:
        """The ids that would be other parameters', had the optimizer followed these ranks."""
        ties, first = home.model.ties, {}
        for name in sorted(now.keys() & ranks.keys(), key=ranks.__getitem__, reverse=True):
            first[ties[name]] = ranks[name]  # a tied parameter comes where it is first met
        places = {
            name: (now[own], first[ties[own]])
            for name, own in home.names.items()
            if own in ties and ties[own] in first
        }
        # A program fills each group by a test, or else cuts one list into groups.
        for lists in (by_group, [list(keys.values())]):
            order = (name for members in lists for name in in_saved_order(members, places))
            if other := {
                key: name
                for key, name in zip(keys, order)
                if name != keys[key] and (stored.state.get(key) or group[key] != group[ids[name]])
            }:
                yield other

    for other in rivals(recorded):
        cause = f"{listing(other.values())} came in another order in the saved model"
        raise _doubt(stored, cause)
    # A dict may have been rebuilt, so the order of its keys counts only if the shapes bear it out.
    for ranks in () if imposed or vouched else (by_name, recorded or _by_module(now, owners)):
        for other in rivals(ranks):
            if not misfit(stored, other, live.shapes):
                cause = f"the stored weights have {listing(other.values())} in another order"
                raise _doubt(stored, f"{cause}, and the state's shapes fit both", _VOUCH)


def _by_module(names: Iterable[str], modules: Iterable[str]) -> dict[str, int]:
    order = {module: at for at, module in enumerate(modules)}
    return {name: order[owner(name)] for name in names if owner(name) in order}


def in_saved_order(members: Sequence[str], places: Mapping[str, tuple[int, int]]) -> list[str]:
    """What a program that lists these `members` today would have listed for the saved model.

    `places` has each one's rank today and then. A run of members that follows the model's order
    followed it then too. Between runs, the program chose the order itself.
    """
    known = [name for name in members if name in places]
    run, runs = 0, {}
    for before, name in zip([None, *known], known):
        run += before is not None and places[before][0] > places[name][0]
        runs[name] = run, places[name][1]
    ordered = iter(sorted(known, key=runs.__getitem__))
    return [next(ordered) if name in places else name for name in members]


def follows(live: WantedOptimizer, home: Home) -> bool:
    """Whether an optimizer lists its parameters in the order of the model."""
    own = [home.names.get(name) for group in live.groups or () for name in group]
    return own == list(filter(set(own).__contains__, home.model.ties))


def is_imposed(weights: Mapping[str, object], keys: str = "") -> bool:
    """Whether a writer sorted these names, as safetensors does within each dtype.

    `keys` is what a conversion has recorded of that.
    """
    if keys:
        return keys == SORTED
    by_dtype: dict[Any, list[str]] = {}
    for name, value in weights.items():
        by_dtype.setdefault(getattr(value, "dtype", None), []).append(name)
    orders: list[Callable[[str], Any]] = [str, natural, lambda name: name.split(".")]
    return any(
        list(weights)
        in (sorted(weights, key=key), [n for ns in by_dtype.values() for n in sorted(ns, key=key)])
        for key in orders
    )


def _fresh(keys: Keys, home: Home) -> Keys:
    """The ids of parameters that get no weight, with the model's names for them."""
    model = home.model
    filled = {model.ties[name] for name in home.match.pairs}
    held = {key: home.names[name] for key, name in keys.items() if name in home.names}
    return {
        key: own
        for key, own in held.items()
        if own in model.ties and model.ties[own] not in filled
        if not any(is_within(own, module) for module in model.hooked)
    }


def _require_predecessors(stored: StoredOptimizer, fresh: Keys, home: Home) -> None:
    """A new parameter shifts the ids of the others, unless it stands where an old one stood."""
    match, model = home.match, home.model
    live = {old: name for name, old in match.sources.items()}
    spare = Counter(_gaps(match.stored, live).values())
    gaps = _gaps(model.ties, {name: name for name in match.pairs})
    needed = Counter(gaps[name] for name in fresh.values())
    known = set(map(plain, match.stored))
    new = [
        name
        for key, name in fresh.items()
        if (spare or stored.state.get(key)) and spare[gaps[name]] < needed[gaps[name]]
        if plain(name) not in known and owner(name) not in match.modules
    ]
    if new:
        cause = f"{listing(new)} may be new, which would shift the ids of the other parameters"
        raise _doubt(stored, cause, _VOUCH)


def _gaps(names: Iterable[str], matched: Mapping[str, str]) -> dict[str, str | None]:
    """For each name that is not matched, the live name of the last one before it that is."""
    last, found = None, {}
    for name in names:
        if name in matched:
            last = matched[name]
        else:
            found[name] = last
    return found
