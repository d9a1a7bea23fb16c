"""What a load gives to a live average that is a list by position."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from reshard.core import tree
from reshard.core.errors import listing
from reshard.core.index import Weight
from reshard.naming import averages, lookup, renaming
from reshard.naming.averages import Average
from reshard.naming.choices import Choices
from reshard.naming.evidence import Evidence
from reshard.naming.lookup import Found
from reshard.naming.matching import Match
from reshard.naming.names import plain

#: In the place of a stored item: the live one stays, as its parameter does.
FRESH = object()
#: After the key of an average that is stored by name, that of its decay and its counter.
SETTINGS = "_settings"


class LiveModel(NamedTuple):
    weights: Sequence[Weight]
    #: None if it is not loaded.
    match: Match | None


@dataclass(frozen=True)
class Follower:
    root: object
    where: str
    models: Sequence[LiveModel]
    choices: Choices

    def __call__(self, found: Found, live: object) -> tuple[Any, list[str]]:
        """An entry's stored state with its lists in the live order, and the keys that it lacks."""
        node, lacking = lookup.read(found.node), list[str]()
        for own in averages.find(live):
            there, homes = lookup.by_key(node, own.path), self._homes(own)
            path = (*filter(None, [found.label]), *own.path)
            held = there.node if there else node
            if there and (stored := next(averages.find(held, self.where, path), None)):
                items = self._by_position(stored, own, homes) if stored.path == path else None
            elif own.path[-1:] == averages.KEYS[:1] and _are_weights(held):
                items = self._by_name(replace(own, path=path, where=self.where), held, homes)
                if not there:
                    node, lacking = self._settings(found.label, live, own)
            else:
                continue
            node = node if items is None else _with_list(node, own.path, items)
        return node, lacking

    def _homes(self, own: Average) -> list[LiveModel]:
        shapes = ([w.shape for w in one.weights if w.is_parameter] for one in self.models)
        shares = list(map(own.share_of, shapes))
        return [one for one, share in zip(self.models, shares) if share == max(shares) > 0]

    def _by_position(self, stored: Average, own: Average, homes: list[LiveModel]) -> list | None:
        given = self.choices.names_of_average(stored.path)
        found = [_moved(stored, own, one.weights, one.match, given) for one in homes if one.match]
        if len({tuple(map(id, items or stored.items)) for items in found}) > 1:
            raise stored.refusal(
                "it could belong to several models, whose weights are renamed or ordered "
                "differently"
            )
        return next(iter(found), None)

    def _settings(self, label: str, live: object, own: Average) -> tuple[dict, list[str]]:
        found = lookup.by_dotted(self.root, label + SETTINGS)
        said = tree.as_dict(found.node) if found else {}
        others = {key: value for key, value in tree.children(live) if key != own.path[0]}
        return others | said, [key for key in others if key not in said]

    def _by_name(self, own: Average, weights: Mapping[str, object], homes: list[LiveModel]) -> list:
        """diffusers saves an average as a model."""
        stored = {plain(name): value for name, value in weights.items()}
        found = [averages.in_model(own.shapes, one.weights) or () for one in homes]
        for names in found:
            if names and [getattr(stored.get(n), "shape", None) for n in names] == own.shapes:
                return [stored[name] for name in names]
        absent = [name for names in found[:1] for name in names if name not in stored]
        raise own.refusal(
            f"the stored one lacks {listing(absent)}"
            if absent
            else "no model in the state shows which stored weight belongs to each item",
            "Put the model that it averages in the state, or pass that as model=.",
        )


def _are_weights(node: object) -> bool:
    return isinstance(node, dict) and any(hasattr(value, "ndim") for value in node.values())


def _with_list(node: object, path: tree.Path, items: list[Any]) -> tree.Node:
    if not path:
        return items
    pairs = {str(key): (key, lookup.read(child)) for key, child in tree.children(node)}
    key, child = pairs.get(str(path[0]), (path[0], {}))
    return tree.replaced(node, (key,), _with_list(child, path[1:], items))


def _moved(
    stored: Average, own: Average, model: Sequence[Weight], match: Match, given: object
) -> list[Any] | None:
    """The items for the live list. None if they are to be taken as they are."""
    if (how := match.translated) and how.moves_values:
        before = [getattr(leaf.value, "shape", None) for leaf in how.stored.values()]
        if all(shape in before for shape in stored.shapes):
            raise stored.refusal(
                "the translation splits, fuses or permutes its parameters", "Leave it out."
            )
    sources = {live: old for live, old in match.sources.items() if old in match.stored}
    table = dict.fromkeys(match.stored) | {old: live for live, old in sources.items()}
    is_swap = averages.is_reordering({plain(old): new for old, new in table.items()})
    names = _stored_names(stored, model, match, is_swap, given)
    if names and (wanted := averages.in_model(own.shapes, model)):
        averaged = averages.as_model(stored, names, {n: v.value for n, v in match.stored.items()})
        return [averaged[sources[name]] if name in sources else FRESH for name in wanted]
    if is_swap:
        moved = listing(renaming.displaced(table))
        raise stored.refusal(f"rename= gives {moved} the names of other weights")
    is_same = all(table.values()) and all(w.name in match.pairs or w.tied_to for w in model)
    if stored.shapes != own.shapes and not is_same:
        raise stored.refusal("the model's parameters have changed since it was saved")
    return None


def _stored_names(
    stored: Average, model: Sequence[Weight], match: Match, is_swap: bool, given: object
) -> list[str] | None:
    """As the user says, as the file shows, or else by position in the live model."""
    values = {old: leaf.value for old, leaf in match.stored.items() if not leaf.tied_to}
    if names := averages.stated(stored, given, values):
        return names
    taken = set(match.sources.values())
    # A weight that is reset was where its namesake is.
    sources = {plain(old): old for old in values if old not in taken} | match.sources
    was = [replace(one, name=sources[one.name]) for one in model if sources.get(one.name) in values]
    modules = Evidence(match.modules).renamed(match.sources).metadata
    shown = averages.as_shown(stored.shapes, Evidence(modules, keys=match.keys).on(values), was)
    placed = None if is_swap else averages.in_model(stored.shapes, was)
    return averages.settled(stored, shown, placed, bool(modules), given)
