"""`rename=`: what its rules make of a name, and of all that hangs on a renamed weight."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import accumulate

from reshard.core import tree
from reshard.core.errors import MismatchError, listing
from reshard.naming import evidence, optimizers
from reshard.naming.names import heads, inside, is_within, join, owner, plain

Rename = Mapping[str, str | None] | Mapping[re.Pattern, str | None] | Callable[[str], str | None]
Renamer = Callable[[str], str | None]
#: What each name of a model becomes. None leaves it out.
Table = Mapping[str, str | None]

_GROUP_REFERENCE = re.compile(r"\\\d+|\\g<\w+>")


def renamer(rename: Rename) -> Renamer:
    """A `rename=` argument as a function. Its result is None for a name that is to be ignored.

    A key of a mapping is a whole name, its leading segments, or a compiled pattern. A rule is
    tried on the name as stored and then, if that changes nothing, on the plain name.
    """
    rule = rename if callable(rename) else _by_rules(rename)

    def apply(name: str) -> str | None:
        for form in dict.fromkeys([name, plain(name)]):
            if (new := rule(form)) != form:
                return new
        return name

    return apply


def _by_rules(rules: Mapping) -> Renamer:
    prefixes = {old.rstrip("."): new for old, new in rules.items() if isinstance(old, str)}
    patterns = [(old, new) for old, new in rules.items() if not isinstance(old, str)]

    def rule(name: str) -> str | None:
        parts = name.split(".")
        for length in range(len(parts), -1, -1):
            if (old := ".".join(parts[:length])) in prefixes:
                new = prefixes[old]
                return None if new is None else join(new.rstrip("."), *parts[length:])
        for pattern, new in patterns:
            if pattern.search(name):
                return None if new is None else pattern.sub(new, name)
        return name

    return rule


def tentatively(rename: Renamer, name: str) -> str | None:
    """A function that looks names up in a table need not know other forms of them as well."""
    try:
        return rename(name)
    except LookupError:
        return name


def reaching(rename: Renamer, wanted: Collection[str], copies: Collection[str]) -> Renamer:
    """`rename` for a module that keeps a model under each of `copies`, as an average does."""

    def apply(name: str) -> str | None:
        whole = tentatively(rename, name)
        if whole != name and whole in wanted:
            return whole
        for head in (head for head in copies if name.startswith(f"{head}.")):
            inner = name[len(head) + 1 :]
            if (new := tentatively(rename, inner)) != inner:
                return None if new is None else join(head, new)
        is_holders = "." not in name and name in wanted  # such as `n_averaged`
        return name if is_holders and whole is not None else whole

    return apply if copies else rename


def following(moves: Table, rename: Renamer | None) -> Renamer:
    """What became of a weight becomes of all that has its name, whatever wrappers that spells."""

    def apply(name: str) -> str | None:
        if plain(name) in moves:
            return moves[plain(name)]
        return rename(name) if rename else name

    return apply


def with_averages(rename: Renamer, names: Collection[str]) -> Renamer:
    """`rename` for a model that has an `AveragedModel` of itself, or of a part, as a submodule."""
    sources: dict[str, str] = {}
    bare = dict.fromkeys(map(plain, names))
    for holder in (owner(name) for name in bare if name.endswith(".n_averaged")):
        inner = [inside(name, holder) for name in bare if is_within(name, holder)]
        found = set(heads([name for name in inner if name != "n_averaged"], bare)) - {holder}
        sources |= {holder: found.pop()} if len(found) == 1 else {}

    def apply(name: str) -> str | None:
        new = rename(name)
        for holder, source in sources.items():
            if new == name and is_within(name, holder) and name != f"{holder}.n_averaged":
                to = tentatively(rename, twin := join(source, inside(plain(name), holder)))
                new = name if to == twin else to and join(holder, inside(to, source))
        return new

    return apply if sources else rename


def holders(wanted: Collection[str], models: Iterable[Collection[str]]) -> list[str]:
    """Where a module with these names keeps a whole model: one of `models`, or its `module`."""
    own = dict.fromkeys(wanted)
    found = [head for model in models for head in copies(dict.fromkeys(model), own) if head]
    return [*found, *["module"] * any(name.startswith("module.") for name in own)]


def copies(model: Mapping[str, object], others: Mapping[str, object]) -> list[str]:
    """The prefixes under which `others` repeats most of a model. Both map names to shapes."""
    votes: Counter[str] = Counter()
    for name, shape in others.items():
        parts = name.split(".")
        for at in range(len(parts)):
            if model.get(".".join(parts[at:]), ...) == shape:
                votes[".".join(parts[:at])] += 1

    def is_copy(head: str, number: int) -> bool:
        """An average may leave out the buffers, and then it has little but the model's names."""
        own = sum(is_within(name, head) for name in others)
        return 2 * number > min(len(model), max(2, own))

    most = max(votes.values(), default=0)
    return [head for head, number in votes.items() if number == most and is_copy(head, number)]


def applied(table: Table, node: dict, where: str) -> dict:
    """A dict of weights, and its evidence, under their new names."""
    new = {name: to for name in node if (to := table.get(name, name)) is not None}
    old: dict[str, str] = {}
    for name, to in new.items():
        if old.setdefault(to, name) != name:
            raise MismatchError(
                f"renaming gives both {listing([old[to], name])} the name {to}.",
                "Change the rule, or drop one of them.",
                where,
            )
    said = evidence.of(node).renamed({str(name): str(to) for name, to in new.items()})
    return said.on({to: node[name] for name, to in new.items()})


def in_copies(node: tree.Node, table: Table, shapes: Mapping[str, object], where: str) -> tree.Node:
    """A tree in which each copy of a renamed model, such as its average, is renamed alike."""
    if not tree.is_container(node) or optimizers.is_optimizer(node):
        return node
    pairs = [(key, in_copies(child, table, shapes, where)) for key, child in tree.children(node)]
    if any(child is not node[key] for key, child in pairs):
        node = tree.rebuilt(node, pairs)
    own = {k: v.shape for k, v in tree.children(node) if type(k) is str and hasattr(v, "shape")}
    moves = {
        join(head, old): new and join(head, new)
        for head in copies(shapes, own)
        for old, new in table.items()
        if new != old
    }
    return applied(moves, node, where) if moves else node


def displaced(table: Table) -> list[str]:
    """The names that take another's old name, or give theirs to another: a swap, or a shift."""
    changed = {plain(old): new and plain(new) for old, new in table.items()}
    changed = {old: new for old, new in changed.items() if new != old}
    news = set(changed.values())
    return [new for old, new in changed.items() if new and (new in changed or old in news)]


def idle(rename: Rename | None, stored: Iterable[str]) -> list[str]:
    """The rules that match no stored name, and whose work is not done already."""
    if not isinstance(rename, Mapping):
        return []
    forms = {form for name in stored for form in (name, plain(name))}
    starts = {"", *(start for name in forms for start in accumulate(name.split("."), join))}
    found = []
    for old, new in rename.items():
        if isinstance(old, str):
            if old.rstrip(".") not in starts and (new is None or new.rstrip(".") not in starts):
                found.append(old)
        elif not any(old.search(name) or _has_result(name, new) for name in forms):
            found.append(f"re:{old.pattern}")
    return found


def _has_result(name: str, replacement: str | None) -> bool:
    return replacement is not None and all(p in name for p in _GROUP_REFERENCE.split(replacement))


def twice(name: str, stored: Iterable[str], where: str = "") -> MismatchError:
    remedy = "Rename one of them to None, with rename=."
    return MismatchError(f"{listing(stored)} would both be {name}.", remedy, where)


def unused(rules: Collection[str], stored: Iterable[str], where: str) -> MismatchError:
    return MismatchError(
        f"these rules of rename= (--rename) match no name: {listing(rules)}.",
        "A rule matches whole segments at the start of a weight's name within its model, such as "
        f"{listing(list(stored)[:3])}. For a pattern, use re.compile (re:PATTERN).",
        where,
    )
