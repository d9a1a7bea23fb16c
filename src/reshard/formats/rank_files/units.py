"""FSDP1's units: which parameters each flat parameter holds, and in what order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import combinations
from math import prod

from reshard.core.errors import MismatchError, listing
from reshard.core.index import Outline, Weight
from reshard.naming import names

FLAT_NAMES = ("flat_param", "_flat_param")
_WRAPPED = "_fsdp_wrapped_module"
# These have no `forward`, so FSDP cannot wrap them.
_CONTAINERS = ("ModuleList", "ModuleDict", "ParameterList", "ParameterDict")
# A wrapping policy that names more classes than this is left for the user to state.
_MOST_CLASSES = 3

#: The parameters of each unit that has any, by the unit's name, in the order of `parameters()`.
Units = dict[str, tuple[Weight, ...]]


@dataclass(frozen=True)
class SavedModel:
    """The user's model, lined up with the weights that were saved."""

    outline: Outline
    parameters: tuple[Weight, ...]  # in the order of the saved model; ties under each name
    prefix: str = ""  # what the saved names have before the model's
    stated: frozenset[str] | None = None  # the units, where the files name them

    def saved_name(self, name: str) -> str:
        return names.join(self.prefix, name)


def numel(weights: Iterable[Weight]) -> int:
    return sum(prod(weight.shape) for weight in weights)


def is_flat(key: object) -> bool:
    return isinstance(key, str) and key.rpartition(".")[2] in FLAT_NAMES


def _bare(module: str) -> str:
    return ".".join(part for part in module.split(".") if part not in names.WRAPPERS)


def _owner(name: str) -> str:
    return _bare(names.owner(name))


def _ancestors(module: str) -> Iterator[str]:
    """A module's name, and then those of the modules around it."""
    while module:
        yield module
        module = names.owner(module)
    yield ""


def saved_modules(weights: object) -> list[str]:
    """The saved model's modules in order, wrappers included, which `state_dict()` records."""
    recorded = getattr(weights, "_metadata", None)
    return [key for key in recorded if isinstance(key, str)] if isinstance(recorded, dict) else []


def saved_units(weights: Mapping) -> set[str]:
    wrapped = {_bare(name) for name in saved_modules(weights) if name.endswith(_WRAPPED)}
    return {_owner(key) for key in weights if is_flat(key)} or wrapped


def alone(outline: Outline) -> SavedModel:
    return SavedModel(outline, tuple(weight for weight in outline.weights if weight.is_parameter))


def line_up(outline: Outline, weights: Mapping, where: str) -> SavedModel | None:
    """The model as it lies in a dict of saved weights, or None if they are not this model's."""
    model = alone(outline)
    keys = [names.plain(key) for key in weights if isinstance(key, str)]
    prefix = _prefix(model, keys, saved_modules(weights))
    if prefix is None:
        return None
    model = replace(model, prefix=prefix)
    if found := saved_units(weights):
        model = replace(model, stated=frozenset(_inside(unit, prefix) for unit in found))
    return replace(model, parameters=_in_saved_order(model, keys, saved_modules(weights), where))


def _prefix(model: SavedModel, keys: Sequence[str], modules: Sequence[str]) -> str | None:
    wanted = {names.plain(weight.name) for weight in model.parameters if not weight.tied_to}
    owners = {_owner(name) for name in wanted}
    flat = {_owner(key) for key in keys if is_flat(key)}
    known = {module for owner in owners for module in _ancestors(owner)}
    saved = set(map(_bare, modules))
    for prefix in sorted({a for key in keys for a in _ancestors(_owner(key))}, key=len):
        if flat:
            allowed = {names.join(prefix, module) for module in known} | set(_ancestors(prefix))
            recorded = not saved or any(
                all(names.join(start, owner) in saved for owner in owners) for start in (prefix, "")
            )
            if flat <= allowed and recorded:
                return prefix
        elif {names.join(prefix, name) for name in wanted} <= set(keys):
            return prefix
    return None


def _in_saved_order(
    model: SavedModel, keys: Sequence[str], modules: Sequence[str], where: str
) -> tuple[Weight, ...]:
    """Sizes cannot tell two orders of the same parameters apart, so the files decide."""
    by_key = {key: at for at, key in enumerate(keys)}
    by_module = {name: at for at, name in enumerate(dict.fromkeys(map(_bare, modules)))}

    def key_position(weight: Weight) -> int:
        return by_key.get(model.saved_name(names.plain(weight.name)), -1)

    for start in (model.prefix, ""):
        owner = {w: by_module.get(names.join(start, _owner(w.name)), -1) for w in model.parameters}
        if -1 not in owner.values():
            return tuple(sorted(model.parameters, key=lambda w: (owner[w], key_position(w))))
    seen = [at for w in model.parameters if not w.tied_to and (at := key_position(w)) >= 0]
    if seen != sorted(seen):
        raise MismatchError(
            "the saved weights are in another order than this model's, so the order inside FSDP's "
            "flat parameters is not known.",
            "Pass model= with the model as it was defined when saving.",
            where,
        )
    return model.parameters


def distinct(weights: Iterable[Weight]) -> tuple[Weight, ...]:
    """Each parameter once, under the first of its names."""
    found: dict[str, Weight] = {}
    for weight in weights:
        found.setdefault(weight.tied_to or weight.name, weight)
    return tuple(found.values())


def assign(parameters: Sequence[Weight], wrapped: Collection[str]) -> Units:
    """Give each parameter to the innermost wrapped module around it. The root is always one."""
    members: dict[str, list[Weight]] = {"": []}
    for weight in parameters:
        around = [m for m in _ancestors(_owner(weight.name)) if m in wrapped or not m]
        for unit in reversed(around):  # an outer unit comes first, wherever its parameters lie
            members.setdefault(unit, [])
        members[around[0]].append(weight)
    return {unit: distinct(found) for unit, found in members.items() if found}


def _modules(model: SavedModel) -> dict[str, str]:
    """The class of each module that has parameters in it and could have been wrapped."""
    classes = {_bare(name): kind for name, kind in model.outline.modules.items()}
    around = (m for weight in model.parameters for m in _ancestors(_owner(weight.name)) if m)
    return {m: classes.get(m, "") for m in around if classes.get(m) not in _CONTAINERS}


def named(model: SavedModel, hints: Sequence[str] | None, where: str) -> Units | None:
    """The units according to `units=` and to the files, if either says. They must agree."""
    stated = None if model.stated is None else assign(model.parameters, model.stated)
    if hints is None:
        return stated
    wrapped, modules = set(), _modules(model)
    for hint in [hints] if isinstance(hints, str) else hints:
        found = {m for m, kind in modules.items() if _matches(hint, m, kind)}
        if not found and hint not in ("", model.outline.modules.get("")):
            raise MismatchError(
                f"{hint!r} in units= matches no module that has parameters.",
                "Give names, patterns, or classes out of "
                f"{listing(sorted(set(modules.values())))}.",
                where,
            )
        wrapped |= found
    given = assign(model.parameters, wrapped)
    if stated is not None and list(stated.values()) != list(given.values()):
        raise MismatchError(
            f"the files say that FSDP wrapped {describe(stated)}, and units= says "
            f"{describe(given)}.",
            "Leave units= out.",
            where,
        )
    return given


def _matches(hint: str, module: str, kind: str) -> bool:
    """A `*` stands for one segment, so "blocks.*" is the blocks and not all that is in them."""
    same_depth = hint.count(".") == module.count(".")
    by_class = bool(kind) and kind in (hint, f"FSDP{hint}")
    return by_class or (same_depth and fnmatchcase(module, _bare(hint)))


def describe(units: Units) -> str:
    return listing(unit or "the root" for unit in units)


def inferred(model: SavedModel, number: int, fits: Callable[[Units], bool]) -> list[Units]:
    """Every way found to make `number` flat parameters that `fits` accepts.

    Policies by class are tried, and then wrapping another module of a unit's size in its place.
    """
    modules = _modules(model)
    instances = Counter(modules.values())
    spare = sum(not weight.trainable for weight in model.parameters)
    found: dict[tuple, Units] = {}

    def consider(wrapped: Collection[str]) -> None:
        if fits(units := assign(model.parameters, wrapped)):
            found.setdefault(tuple(units.values()), units)

    for size in range(_MOST_CLASSES + 1):
        for kinds in combinations(instances, size):
            if number - 1 <= sum(instances[kind] for kind in kinds) <= number + spare:
                consider({module for module, kind in modules.items() if kind in kinds})
    if len(found) == 1:
        (units,) = found.values()
        sizes: Counter[str] = Counter()
        for weight in model.parameters:
            sizes.update(dict.fromkeys(_ancestors(_owner(weight.name)), prod(weight.shape)))
        for unit in units.keys() - {""}:
            for rival in modules.keys() - units.keys():
                if sizes[rival] == sizes[unit]:
                    consider(units.keys() - {unit} | {rival})
    return list(found.values())


def unit_of(key: str, model: SavedModel) -> str:
    """The unit whose flat parameter is saved as `key`. One around the whole model is its root."""
    return _inside(_owner(key), model.prefix)


def _inside(module: str, prefix: str) -> str:
    return module[len(prefix) :].lstrip(".") if prefix in _ancestors(module) else ""
