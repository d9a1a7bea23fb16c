"""The one place that says which live parameter each key of a stored optimizer stands for.

A key is a name, or an id. An id has a name if the user or the file gives one, and else it has only
its position.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reshard.core.errors import MismatchError, listing
from reshard.naming import names, optimizers, positions, renaming
from reshard.naming.choices import is_position
from reshard.naming.lookup import Found
from reshard.naming.matching import Match, Search
from reshard.naming.names import inside, is_within, join, plain
from reshard.naming.optimizers import StoredOptimizer
from reshard.naming.positions import Home, Keys
from reshard.naming.renaming import Renamer, tentatively
from reshard.naming.targets import WantedOptimizer


@dataclass(frozen=True)
class Named:
    """A stored optimizer under the live names."""

    stored: StoredOptimizer
    labels: dict[str, Any]  # each name's key as stored
    unexpected: list[str]
    by_position: bool = False
    #: What the stored names had before the live ones.
    prefix: str = ""
    #: The names as stored, with and without that.
    spelt: Collection[str] = ()
    has_lost_stages: bool = False


@dataclass(frozen=True)
class _Key:
    key: Any


def name(
    stored: StoredOptimizer,
    live: WantedOptimizer,
    homes: Sequence[Home] = (),
    given: object = None,
    rename: Renamer | None = None,
) -> Named:
    """`given` is `optimizer_names=`. `homes` are the optimizer's models, where they are loaded."""
    vouched = is_position(given)
    given = None if vouched else given
    if not live.has_names and (given is not None or (stored.by_name and stored.members)):
        cause = "the stored optimizer has names, and the state dict is keyed by position."
        raise MismatchError(cause, positions.GET_STATE_DICT, stored.where)
    are_ends = given is None and not stored.by_name and _are_ends(stored, live, homes)
    if are_ends or not live.has_names or (spelt := optimizers.stated_names(stored, given)) is None:
        keys = positions.named(stored, live, homes, vouched)
        return Named(stored.rekeyed(keys), {n: key for key, n in keys.items()}, [], True)
    dropped: set[Any] = set()
    texts = dict(spelt)
    weights = {plain(old) for home in homes for old in home.match.stored}
    if any(one != own for home in homes for one, own in home.names.items()):
        (texts, dropped), rename, weights = _by_entry(spelt, homes), None, set()
    wanted = {one: one for one in live.shapes} | dict(live.aliases)
    if rename and len(homes) == 1:
        rename = renaming.following(_moves(homes[0].match), rename)
    if rename is None and weights.union(wanted).isdisjoint(map(plain, texts.values())):
        texts = _completed(texts, wanted) or texts
    places = [place for home in homes for place in (home.match.prefix, home.match.label) if place]
    if rename:
        rename = renaming.reaching(rename, wanted, renaming.holders(wanted, ()))
    search = Search(stored.where, wanted, rename, expected=(*places, ""), all_weights=True)
    match = search.within(Found("", {text: _Key(key) for key, text in texts.items()}))
    if match is None and spelt and live.shapes:
        raise MismatchError(
            "the stored optimizer has none of this optimizer's parameters. It has "
            f"{listing(spelt.values())}.",
            "Check that this is the right optimizer, or pass rename=.",
            stored.where,
        )
    if match is None:
        return Named(stored.rekeyed({}), {}, [spelt[k] for k in spelt if stored.state.get(k)])
    labels = _once_for_each_tie(stored, match, wanted)
    keys = {key: one for one, key in labels.items()}
    dropped |= {leaf.value.key for leaf in match.stored.values() if leaf.dropped}
    dropped |= {k for k, text in texts.items() if rename and tentatively(rename, text) is None}
    unexpected = [
        text
        for key, text in spelt.items()
        if key not in keys and key not in dropped and stored.state.get(key)
    ]
    forms = [*texts.values(), *match.stored]
    return Named(
        stored.rekeyed(keys), labels, unexpected, False, match.label, forms, stored.has_lost_stages
    )


def _moves(match: Match) -> dict[str, str | None]:
    """The state of a tied weight stays as long as one of its names does."""
    kept = {id(leaf.value): name for name, leaf in match.pairs.items()}
    dropped = ((plain(old), id(leaf.value)) for old, leaf in match.stored.items() if leaf.dropped)
    return match.moves | {old: kept[tie] for old, tie in dropped if tie in kept}


def _completed(texts: Keys, whole: Collection[str]) -> Keys | None:
    """The names that `model.head.named_parameters()` gives, if just one module has them all."""
    ends = {key: plain(text) for key, text in texts.items()}
    heads = names.heads(set(ends.values()), whole) if ends else []
    return {key: join(heads[0], end) for key, end in ends.items()} if len(heads) == 1 else None


def _are_ends(stored: StoredOptimizer, live: WantedOptimizer, homes: Sequence[Home]) -> bool:
    """Whether `param_names` only bear out the positions, since some of them are cut short."""
    stated = [group.get("param_names", ()) for group in stored.groups]
    if live.groups is None or list(map(len, stated)) != list(map(len, live.groups)):
        return False
    old: dict[str, str] = {}
    for home in homes:
        sources = home.match.sources
        old |= {one: sources[own] for one, own in home.names.items() if own in sources}
    short = [plain(one) for group in stated for one in group]
    whole = [plain(old.get(one, one)) for group in live.groups for one in group]
    # Whole names of other parameters would be the ones that are meant.
    are_whole = len(set(short)) == len(short) and set(short) <= set(whole)
    return not are_whole and all(f".{b}".endswith(f".{a}") for a, b in zip(short, whole))


def _by_entry(spelt: Keys, homes: Sequence[Home]) -> tuple[Keys, set[Any]]:
    """The live names, and the keys that are renamed to None, for an optimizer of several entries.

    Its names begin with their entry's key, so each follows the weight that it names.
    """
    places: dict[str, Home] = {}
    for home in sorted(homes, key=lambda home: -len(home.match.label)):
        parts = home.match.label.split(".")
        places = {".".join(parts[at:]): home for at in range(len(parts))} | places
    places |= {home.match.label: home for home in homes}
    tables = {
        home.entry: {plain(old): None for old, leaf in home.match.stored.items() if leaf.dropped}
        | {plain(old): one for one, old in home.match.sources.items()}
        for home in homes
    }
    texts, dropped = {}, set()
    for key, text in spelt.items():
        place = max((one for one in places if one and is_within(text, one)), key=len, default="")
        holding = [entry for entry, table in tables.items() if plain(text) in table]
        if place or len(holding) == 1:
            entry, inner = places[place].entry if place else holding[0], inside(text, place)
            if (new := tables[entry].get(plain(inner), inner)) is None:
                dropped.add(key)
            else:
                texts[key] = join(entry, new)
        elif not any(home.match.label and is_within(text, home.entry) for home in homes):
            texts[key] = text
    return texts, dropped


def _once_for_each_tie(
    stored: StoredOptimizer, match: Match, wanted: Mapping[str, str]
) -> dict[str, Any]:
    """The stored key of each live parameter. Of tied names, the one that has state counts."""
    labels: dict[str, Any] = {}
    keys = {one: leaf.value.key for one, leaf in match.pairs.items()}
    for one, key in sorted(keys.items(), key=lambda pair: not stored.state.get(pair[1])):
        if labels.setdefault(wanted[one], key) != key and stored.state.get(key):
            raise MismatchError(
                f"{listing([wanted[one], one])} each have optimizer state, but they are tied in "
                "the target.",
                "Untie them in the model, or rename one of them to None with rename=.",
                stored.where,
            )
    return labels
