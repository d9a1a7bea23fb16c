"""Finding each entry of a target in a stored tree: `at=` first, then its key, then its names."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from reshard.core import tree
from reshard.core.errors import MismatchError, ReshardError, listing
from reshard.core.index import Index
from reshard.core.tree import Path, dotted
from reshard.naming import adapters, lookup, optimizer_placing, parts, renaming
from reshard.naming.choices import Choices
from reshard.naming.lookup import Found
from reshard.naming.matching import Match, Search
from reshard.naming.names import is_within, join, plain
from reshard.naming.placing import Absent, Placement, Placing, Prepare, leaves_of
from reshard.naming.targets import Target, WantedModel


def place(index: Index, target: Target, choices: Choices, prepare: Prepare) -> Placement:
    placing = Placing(index, target, choices, prepare)
    models, stepped = target.models, target.optimizers
    if choices.adapter_name is not None and not any(target.adapters.values()):
        raise MismatchError("adapter_name= is given, and the target has no PEFT adapter.")
    known = dict.fromkeys(map(dotted, (*target.paths, *models, *stepped)))
    optional = choices.optional
    if strays := [one for one in optional if not any(is_within(key, one) for key in known)]:
        cause = f"optional= names {listing(strays)}, but the state has {listing(known)}."
        raise MismatchError(cause, "It takes keys of the state.")
    choices.require_used(map(dotted, stepped), index.tree, index.where)
    for path in target.paths:
        with _noting(placing, path):
            _look_up(placing, path)
    # Optimizers follow the other entries. What has its own key goes before any search.
    order = sorted(placing.found, key=lambda p: (p in stepped, not placing.found[p]))
    for path in (path for path in order if path in models):
        with _noting(placing, path):
            _model(placing, path, placing.rename)
    for path in (path for path in order if path in models and placing.rename):
        with _noting(placing, path):
            _follow(placing, path)
    for path in (path for path in order if path not in models):
        with _noting(placing, path):
            if path in stepped:
                optimizer_placing.place(placing, path)
            else:
                _other(placing, path)
    return placing.result


@contextmanager
def _noting(placing: Placing, path: Path) -> Iterator[None]:
    try:
        yield
    except ReshardError as error:
        placing.result.faults[path] = error


def _look_up(placing: Placing, path: Path) -> None:
    if (label := placing.at.get(path)) is None:
        found = lookup.by_key(placing.root, path)
    elif (found := lookup.by_dotted(placing.root, label)) is None:
        kind = MismatchError if label in placing.choices.at.values() else Absent
        cause = f'at= names "{label}", and there is nothing there.'
        raise kind(cause, lookup.contents(placing.root), placing.where)
    placing.found[path] = found
    if found and found.label:
        inner = [join(found.label, key) for key in found.node] if found.prefix else []
        placing.result.served[path] = {found.label, *inner}


def _other(placing: Placing, path: Path) -> None:
    if (found := placing.found[path]) is None:
        places = lookup.places_of(placing.root, path[-1])
        hint = f"It may be {listing(places)}." if places else lookup.contents(placing.root)
        raise placing.absent(path, hint)
    for match in placing.result.models.values() if placing.rename else ():
        stored = match.stored.items()
        shapes = {plain(name): getattr(leaf.value, "shape", None) for name, leaf in stored}
        node = renaming.in_copies(found.node, match.moves, shapes, placing.where)
        if node is not found.node:
            found = found._replace(node=node)
            break
    placing.result.others[path] = found


def _follow(placing: Placing, path: Path) -> None:
    """A copy of a model is renamed alike, though the rule spells a wrapper that it lacks."""
    matches, ties = placing.result.models, placing.target.models[path].ties
    if path in matches and matches[path].moves:
        return
    for at, match in list(matches.items()):
        like = dict.fromkeys(placing.target.models[at].ties)
        if match.moves and renaming.copies(like, dict.fromkeys(ties)):
            _model(placing, path, renaming.following(match.moves, None))
            placing.result.faults.pop(path, None)
            return


def _model(placing: Placing, path: Path, rename: renaming.Renamer | None) -> None:
    wanted, found = placing.target.models[path], placing.found[path]
    ties = wanted.ties
    if rename:
        others = [one.ties for at, one in placing.target.models.items() if at != path]
        rename = renaming.reaching(rename, ties, renaming.holders(ties, others))
        rename = renaming.with_averages(rename, ties)
    search = Search(placing.called(path), ties, rename, {*placing.taken(path), adapters.BY_NAME})
    found, everything = found and _merged(found, wanted), Found("", placing.root)
    # An optional model must not be filled from some other that nobody asked for.
    may_search = bool(path) and path not in placing.at and not placing.choices.is_optional(path)
    is_asked = found or may_search or not path
    if is_asked and path not in placing.at and (whole := parts.as_one(placing.root, ties)):
        found, may_search = Found("", whole), False
    scopes = [found] if found else []
    scopes += [everything] * (may_search and not (found and not found.prefix))
    translator = placing.choices.translator or (lambda path, search, scopes, match: match)
    try:
        match = _as_stored(search, found, everything if may_search else None)
    except MismatchError:  # a few names may fit anywhere, where the others are spelt apart
        match = translator(path, search, scopes, None)
        if not match or match.rest:
            raise
    else:
        match = _adapter(placing, path, search, found or everything, match) or match
        match = translator(path, search, scopes, match)
    if not match and wanted.hooked:  # its hooks may know older names
        match = search.at_top(found or everything)
        match = match if any(is_within(n, m) for n in match.rest for m in wanted.hooked) else None
    if not match:
        stored = [dotted(at) for at, _ in tree.tensors((found or everything).node)]
        hint = f"It needs names such as {listing(list(ties)[:3])}"
        hint += f", and the checkpoint has names such as {listing(stored[:3])}." if stored else "."
        raise placing.absent(path, hint)
    placing.result.models[path] = match
    placing.result.served[path] = {leaf.stored for leaf in leaves_of(match)}


def _adapter(
    placing: Placing, path: Path, search: Search, at: Found, plain: Match | None
) -> Match | None:
    """PEFT's spelling counts where it finds all that the model's own does, and more."""
    live, chosen = placing.target.adapters.get(path), placing.choices.adapter_name
    known = plain.pairs if plain else {}
    if not live or (chosen is None and search.is_filled_by(known)):
        return None
    match = adapters.find(search, at, placing.index, live, chosen)
    if match and plain:
        match = adapters.with_others(match, plain, live)
    taken = {leaf.stored for leaf in match.pairs.values()} if match else ()
    return match if chosen or all(leaf.stored in taken for leaf in known.values()) else None


def _as_stored(search: Search, found: Found | None, everything: Found | None) -> Match | None:
    """A model's names at its own place, or else in `everything`."""
    ties = search.wanted
    match = found and search.within(found) if ties else search.at_top(found or Found("", {}))
    if everything and not match:
        return search.within(everything, anywhere=True)
    if everything and match and found and found.prefix and len(match.pairs) < len(ties):
        # The key only begins some flat names, so it may be a submodule's.
        wider = search.within(everything, anywhere=True)
        return wider if wider and len(wider.pairs) > len(match.pairs) else match
    return match


def _merged(found: Found, wanted: WantedModel) -> Found:
    """A list of modules is one model, whose names may have been saved as a list of state dicts."""
    items = [lookup.read(item) for _, item in tree.children(found.node)]
    is_parts = isinstance(found.node, list | tuple) and len(items) == wanted.parts > 1
    if is_parts and all(isinstance(item, dict) for item in items):
        merged = {name: value for item in items for name, value in item.items()}
        if len(merged) == sum(map(len, items)):
            return found._replace(node=merged)
    return found
