"""PEFT's files, which hold one adapter, without its name and without the base model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from reshard.core.errors import MismatchError, UnsupportedError, listing
from reshard.core.index import Index
from reshard.naming import lookup
from reshard.naming.lookup import Found
from reshard.naming.matching import Match, Search
from reshard.naming.names import inside, is_within, join
from reshard.naming.targets import WantedAdapter

#: The key of a stored tree under which the adapters of sub-folders lie, by name.
BY_NAME = "adapter_folders"
#: The adapter that `save_pretrained` writes to the folder itself.
_AT_TOP = "default"
#: What a PeftModel puts before the base model's names. Files have it or not, whoever wrote them.
START = "base_model.model."


class _Candidate(NamedTuple):
    adapter: WantedAdapter
    match: Match  # by live name
    fits: bool
    #: Stored names whose values peft works out as it saves.
    computed: list[str]


def find(
    search: Search,
    scope: Found,
    index: Index,
    adapters: Sequence[WantedAdapter],
    chosen: str | None,
) -> Match | None:
    """The stored adapters, if there are any, as a match that needs no other name of their model."""
    names = list(dict.fromkeys(one.name for one in adapters))

    def among(name: str | None, place: Found | None) -> Match | None:
        free = [one for one in adapters if name in (None, one.name)]
        rivals = [found for one in free if place and (found := _candidate(search, place, one))]
        return _one_of(rivals, search.where) if rivals else None

    if chosen is not None:
        own = lookup.by_key(index.tree, (BY_NAME, chosen))
        if chosen not in names or not (match := among(chosen, own or scope)):
            raise MismatchError(
                f"the checkpoint holds no adapter for adapter_name={chosen!r}.",
                f"Pass a folder that save_pretrained wrote, and one of {listing(names)}.",
                search.where,
            )
        return match
    by_name = {name: among(name, lookup.by_key(index.tree, (BY_NAME, name))) for name in names}
    if not any(by_name.values()):
        folder = re.split(r"[/\\]", re.sub(r"[/\\](adapter_model\.\w+)?$", "", index.where))[-1]
        return among(folder if folder in names else None, scope)
    by_name[_AT_TOP] = by_name.get(_AT_TOP) or among(_AT_TOP, scope)
    return _joined([match for match in by_name.values() if match])


def with_others(match: Match, plain: Match, adapters: Sequence[WantedAdapter]) -> Match:
    """With what is stored beside an adapter for the modules around the adapted one."""
    hosts = {one.host for one in adapters}
    pairs = {n: v for n, v in plain.pairs.items() if not any(is_within(n, h) for h in hosts)}
    if not pairs:
        return match
    own = {leaf.stored for leaf in match.stored.values()}
    rest = {name: leaf for name, leaf in plain.rest.items() if leaf.stored not in own}
    return replace(match, pairs=pairs | match.pairs, rest=rest | match.rest)


def _candidate(search: Search, scope: Found, adapter: WantedAdapter) -> _Candidate | None:
    own = adapter.spelling()
    hosted = [name for name in search.wanted if is_within(name, adapter.host)]
    needed = {name for name, _ in own.values()}
    # Base weights come along where they were trained or resized.
    live = {inside(n, adapter.host): n for n in hosted if n not in needed}
    live |= {spelt: name or spelt for spelt, (name, _) in own.items()}
    start = START if all(spelt.startswith(START) for spelt in own) else ""
    whole = {spelt.removeprefix(start): spelt for spelt in live if spelt.startswith(start)}
    match = replace(search, wanted={name: name for name in whole}).within(scope) if own else None
    if match is None:
        return None
    found = {whole[name]: leaf for name, leaf in match.pairs.items()}
    if found.keys() != own.keys() and not any(_is_sign(n, live[n], adapter) for n in found):
        return None
    pairs = {live[spelt]: leaf for spelt, leaf in found.items()}
    fits = not match.rest and all(
        spelt in found and getattr(found[spelt].value, "shape", None) == shape
        for spelt, (_, shape) in own.items()
    )
    match = replace(match, pairs=pairs, modules={}, spared=frozenset(hosted) - needed)
    return _Candidate(adapter, match, fits, [n for n in own if n in found and not own[n][0]])


def _is_sign(spelt: str, live: str, adapter: WantedAdapter) -> bool:
    """Whether only an adapter's file has this name. A trained copy is spelt as its original is."""
    return join(adapter.host, spelt) != live and ".modules_to_save." not in f".{live}"


def _one_of(rivals: list[_Candidate], where: str) -> Match:
    chosen, *others = [one for one in rivals if one.fits] or rivals
    if others:
        names = [join(one.adapter.host, one.adapter.name) for one in (chosen, *others)]
        raise MismatchError(
            f"the stored adapter has no name, and could be any of {listing(names)}.",
            "Say which with adapter_name=, or pass only the submodule that has it.",
            where,
        )
    if chosen.computed:
        raise UnsupportedError(
            f"the model has no tensor for {listing(chosen.computed)}, which peft converts as it "
            "saves and loads.",
            "Load this adapter with PeftModel.from_pretrained. To resume training, save the model "
            "with reshard.save.",
            where,
        )
    return chosen.match


def _joined(matches: list[Match]) -> Match:
    if len(matches) == 1:
        return matches[0]
    return Match(
        "",
        "",
        {name: leaf for match in matches for name, leaf in match.pairs.items()},
        {leaf.stored: leaf for match in matches for leaf in match.rest.values()},
        {leaf.stored: leaf for match in matches for leaf in match.stored.values()},
        spared=frozenset.intersection(*(match.spared for match in matches)),
    )
