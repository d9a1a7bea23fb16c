"""Which stored weights are which part of a model in several, and the way back to one model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from reshard.core import tree
from reshard.core.errors import MismatchError, listing
from reshard.naming import evidence, lookup, renaming
from reshard.naming.evidence import SORTED, Evidence
from reshard.naming.names import inside, is_within, join, plain
from reshard.naming.targets import MODEL

Weights = dict[str, Any]
#: By the key of each part that the source has: the entry that it is from, and its weights.
Placed = dict[str, tuple[str, Weights]]

# Where sentence-transformers' module keeps its transformers model, by release.
_HOSTS = ("model", "auto_model")


@dataclass(frozen=True)
class WantedPart:
    key: str
    #: Its name in the whole model.
    module: str
    #: Reads weights that are known to be this part's. They may be none.
    example: Callable[[], Mapping[str, Any]]


@dataclass(frozen=True)
class Assigned:
    parts: Placed
    #: The entries that are another copy of such a part, and those that are like no part.
    copies: list[str]
    strangers: list[str]


def assign(
    entries: Mapping[str, Weights], wanted: Collection[WantedPart], chosen: str | None, where: str
) -> Assigned:
    """`entries` are by label. The one that `at=` has `chosen` goes first, and then keys count."""
    keyed = {
        label: part.key
        for label, weights in entries.items()
        for part in wanted
        if part.module in (evidence.of(weights).part, label.rpartition(".")[2])
        or label == part.key != MODEL
    }
    own = {key: entries[label] for label, key in keyed.items()}
    examples = {part.key: own.get(part.key) or part.example() for part in wanted}
    claims: dict[str, list[tuple[int, str, Weights]]] = {}
    strangers = []
    for label, weights in entries.items():
        rank = 0 if label == chosen else 1 if label in keyed else 2
        found = {keyed[label]: weights} if label in keyed else {}
        found = found or _recognised(label, weights, wanted, examples, where)
        if not found and (label in (chosen, MODEL) or len(entries) == 1):
            only = [part.key for part in wanted if part.key == MODEL or len(wanted) == 1]
            found = dict.fromkeys(only, weights)
        if rest := found.pop("", None if found else weights):
            strangers.append(label if rest is weights else join(label, _start(rest)))
        for key, piece in found.items():
            claims.setdefault(key, []).append((rank, label, piece))
    parts = {key: _first(key, rivals, where) for key, rivals in claims.items()}
    used = {label for label, _ in parts.values()}
    copies = [label for rivals in claims.values() for _, label, _ in rivals if label not in used]
    return Assigned(parts, list(dict.fromkeys(copies)), strangers)


def _start(weights: Weights) -> str:
    starts = list(dict.fromkeys(name.partition(".")[0] for name in weights))
    return starts[0] if len(starts) == 1 else f"{{{','.join(starts)}}}"


def _first(key: str, rivals: list[tuple[int, str, Weights]], where: str) -> tuple[str, Weights]:
    best = min(rank for rank, _, _ in rivals)
    found = {label: weights for rank, label, weights in rivals if rank == best}
    if len(found) > 1:
        labels = [f'"{label}"' for label in found]
        raise MismatchError(
            f"the part {key} could come from any of {listing(labels)}.",
            f"Choose one with at={labels[0]} (--at), or leave the others out (--drop).",
            where,
        )
    return found.popitem()


def _recognised(
    label: str,
    weights: Weights,
    wanted: Collection[WantedPart],
    examples: Mapping[str, Mapping[str, Any]],
    where: str,
) -> dict[str, Weights]:
    """One part by its names, several by their prefixes, or one that is respelt by its shapes."""
    alike = _most_alike(weights, examples, lambda name, value: (name, _shape(value)))
    if not alike and (pieces := _split(weights, wanted)):
        return pieces
    alike = alike or _most_alike(weights, examples, lambda _, value: _shape(value))
    # Of `transformer` and `transformer_2`, the entry `transformer_2_ema` is the second.
    alike = sorted((key for key in alike if key in label), key=len)[-1:] or alike
    if len(alike) > 1:
        raise MismatchError(
            f"the weights could be any of the parts {listing(alike)}.",
            f'Say which with rename={{"": "{alike[0]}"}} (--rename ={alike[0]}).',
            f"{where}: {label}" if label else where,
        )
    return dict.fromkeys(alike, weights)


def _most_alike(
    weights: Weights,
    examples: Mapping[str, Mapping[str, Any]],
    mark: Callable[[str, object], Hashable],
) -> list[str]:
    """The parts that have the largest share of their tensors in common, if that is most."""

    def marks(pairs: Iterable[tuple[str, object]]) -> Counter[Hashable]:
        return Counter(mark(*pair) for pair in pairs)

    own, theirs = marks(weights.items()), {key: marks(one.items()) for key, one in examples.items()}
    shares = {key: (own & one).total() / (own | one).total() for key, one in theirs.items()}
    most = max(shares.values())
    return [key for key, share in shares.items() if share == most > 0.5]


def _shape(value: object) -> Hashable:
    return getattr(value, "shape", None)


def _split(weights: Weights, wanted: Collection[WantedPart]) -> dict[str, Weights]:
    """The state dict of a whole model, by part. What is in none has the key ""."""
    found, rest, said = {}, dict(weights), evidence.of(weights)
    for part in sorted(wanted, key=lambda part: -len(part.module)):
        for head in dict.fromkeys([part.module, part.key] if part.key != MODEL else [part.module]):
            if own := [name for name in rest if is_within(name, head)]:
                head = join(head, _host([inside(name, head) for name in own], part))
                table = dict.fromkeys(weights) | {name: inside(name, head) for name in own}
                piece = renaming.applied(table, weights, "")
                if not (said.host and is_within(said.host, head)):  # the record is another part's
                    piece = replace(evidence.of(piece), architecture="", host="").on(piece)
                found[part.key], rest = piece, {n: v for n, v in rest.items() if table[n] is None}
    return found | {"": rest} if found and rest else found


def _host(names: Collection[str], part: WantedPart) -> str:
    hosts = _HOSTS if part.module != part.key else ()
    return next((host for host in hosts if all(is_within(name, host) for name in names)), "")


def is_of_an_embedder(weights: object) -> bool:
    """Whether these are one of a sentence-transformers model's numbered modules."""
    said = evidence.of(weights)
    holder, _, key = said.host.rpartition(".")
    return (holder.rpartition(".")[2] if key in _HOSTS else said.part).isdecimal()


def as_one(root: object, wanted: Collection[str]) -> Weights | None:
    """The parts in a tree under their names in the whole model, if `wanted` are those of that."""
    names = [plain(name) for name in wanted]
    stored = [
        (evidence.of(node), node) for _, node in tree.children(root) if evidence.of(node).part
    ]
    if not (stored and all(name.partition(".")[0] != name for name in names)):
        return None
    if not any(is_within(name, said.part) for said, _ in stored for name in names):
        return None
    whole: Weights = {}
    ties: dict[str, str] = {}
    record = Evidence()
    for said, node in stored:
        own = [inside(name, said.part) for name in names if is_within(name, said.part)]
        hosts = (host for host in _HOSTS if own and all(is_within(name, host) for name in own))
        head = join(said.part, next(hosts, "") if said.architecture else "")
        whole |= {join(head, name): lookup.read(value) for name, value in node.items()}
        ties |= {join(head, copy): join(head, one) for copy, one in said.ties.items()}
        if said.architecture and not record.architecture:
            record = Evidence(architecture=said.architecture, host=head)
    return replace(record, ties=ties, keys=SORTED).on(whole)
