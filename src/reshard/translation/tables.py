"""`Table`: a spelling as a list of rules, each between one of its tensors and some of "hf"."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reshard.core.errors import MismatchError, listing
from reshard.naming.renaming import twice
from reshard.translation import fitting, terms
from reshard.translation.decoders import EMBEDDING, HEAD, Heads
from reshard.translation.edits import Shapes, Translation
from reshard.translation.terms import Term

_NUMBER = re.compile(r"(?<=\.)[0-9]{1,9}(?=\.)")


class Packing(NamedTuple):
    """How one tensor holds others."""

    split: Callable[[Term], Sequence[Term]]
    join: Callable[[Sequence[Term]], Term]

    def of(self, *inner: Packing) -> Packing:
        """With each part in a packing of its own, which holds one tensor."""
        return Packing(
            lambda term: [how.split(part)[0] for how, part in zip(inner, self.split(term))],
            lambda parts: self.join([how.join([part]) for how, part in zip(inner, parts)]),
        )


SAME = Packing(lambda term: [term], lambda parts: parts[0])
#: All of the first, and then all of the second.
HALVES = Packing(lambda term: term.split(0, [term.shape[0] // 2] * 2), terms.concat)
STACKED = Packing(Term.unstack, terms.stack)


def interleaved(head_dim: int) -> Packing:
    """Within each head, "hf" has the even rows and then the odd ones."""

    def swapped(term: Term, a: int, b: int) -> Term:
        rest = range(3, 2 + len(term.shape))
        return term.reshape(-1, a, b, *term.shape[1:]).permute(0, 2, 1, *rest).reshape(*term.shape)

    half = head_dim // 2
    return Packing(lambda term: [swapped(term, half, 2)], lambda parts: swapped(parts[0], 2, half))


def grouped(sizes: Heads) -> Packing:
    """For each group of heads in turn: its queries, its key and its value."""
    rows = [sizes.heads // sizes.kv_heads * sizes.head_dim, sizes.head_dim, sizes.head_dim]

    def split(term: Term) -> list[Term]:
        groups = term.reshape(sizes.kv_heads, sum(rows), *term.shape[1:])
        return [part.reshape(-1, *term.shape[1:]) for part in groups.split(1, rows)]

    def join(parts: Sequence[Term]) -> Term:
        groups = [one.reshape(sizes.kv_heads, n, *one.shape[1:]) for one, n in zip(parts, rows)]
        return terms.concat(groups, 1).reshape(-1, *parts[0].shape[1:])

    return Packing(split, join)


class Rule(NamedTuple):
    """`{}` stands for a number. A second one in "hf" is the expert's, which is a dimension here."""

    own: str
    hf: tuple[str, ...]
    packing: Packing = SAME


Rules = dict[str, tuple[str, Packing] | str]


def layer(own: str, rules: Rules) -> list[Rule]:
    """Rules within a layer. Spaces part the "hf" names, and a module stands for weight and bias."""
    found = []
    for name, rule in rules.items():
        theirs, packing = (rule, SAME) if isinstance(rule, str) else rule
        is_module = not theirs.endswith(("weight", "bias"))
        for end in (".weight", ".bias") if is_module else ("",):
            hf = tuple(f"model.layers.{{}}.{one}{end}" for one in theirs.split())
            found.append(Rule(f"{own}.{{}}.{name}{end}", hf, packing))
    return found


def pattern_of(name: str) -> tuple[str, list[str]]:
    return _NUMBER.sub("{}", name), _NUMBER.findall(name)


@dataclass(frozen=True)
class Table:
    #: Of several for the same "hf" tensor, the first is written, unless the target has another.
    rules: Sequence[Rule]
    #: Names on either side that the other has no use for.
    unused: Callable[[str], object]
    is_tied: bool
    #: Whether a tied head is a tensor of its own here.
    has_tied_head: bool = True

    def count(self, names: Shapes) -> int:
        """How many of these names are this spelling's."""
        own = {rule.own for rule in self.rules}
        return sum(pattern_of(name)[0] in own for name in names)

    def to_hf(self, shapes: Shapes) -> Translation:
        by_name, made = {rule.own: rule for rule in self.rules}, dict[str, Term]()
        ignored = [name for name in shapes if self.unused(name)]
        for name, shape in shapes.items():
            pattern, numbers = pattern_of(name)
            if (rule := by_name.get(pattern)) and not self.unused(name):
                for new, term in _unpacked(rule, terms.named(name, shape), numbers):
                    if made.setdefault(new, term) is not term:
                        raise twice(new, [next(made[new].sources()).args[0], name])
        return _whole(shapes, made, {HEAD: EMBEDDING} if self.is_tied else {}, ignored)

    def from_hf(self, shapes: Shapes, wanted: Shapes) -> Translation:
        """`wanted` is the target of a load."""
        ignored = [name for name in shapes if self.unused(name)]
        stored = {name: terms.named(name, shapes[name]) for name in shapes.keys() - {*ignored}}
        if self.is_tied and self.has_tied_head and EMBEDDING in stored:
            stored.setdefault(HEAD, stored[EMBEDDING])
        elif self.is_tied and HEAD in stored:
            del stored[HEAD]
            ignored.append(HEAD)
        preferred, by_name = {pattern_of(name)[0] for name in wanted}, dict[str, Rule]()
        for rule in sorted(self.rules, key=lambda rule: rule.own not in preferred):
            by_name |= dict.fromkeys(rule.hf if by_name.keys().isdisjoint(rule.hf) else (), rule)
        experts: dict[tuple[Rule, str], int] = {}
        for name in (name for name in (*shapes, HEAD) if name in stored):
            pattern, numbers = pattern_of(name)
            if pattern in by_name:
                key = by_name[pattern], "".join(numbers[:1])
                experts[key] = max([experts.get(key, 0), *(int(n) + 1 for n in numbers[1:])])
        made = {
            rule.own.format(at): _packed(rule, at, number, stored)
            for (rule, at), number in experts.items()
        }
        own = [by_name[name].own for name in (HEAD, EMBEDDING)]
        is_copy = own[0] in made and HEAD not in shapes
        return _whole(shapes, made, {own[0]: own[1]} if is_copy else {}, ignored)


def _unpacked(rule: Rule, term: Term, numbers: list[str]) -> Iterator[tuple[str, Term]]:
    has_experts = rule.hf[0].count("{}") > 1
    for expert, one in enumerate(term.unstack() if has_experts else [term]):
        if len(parts := rule.packing.split(one)) != len(rule.hf):
            raise MismatchError(
                f"{term.name}, in the shape {term.shape}, is not {listing(rule.hf)}."
            )
        yield from zip((name.format(*numbers, expert) for name in rule.hf), parts)


def _packed(rule: Rule, at: str, experts: int, stored: Mapping[str, Term]) -> Term:
    found = []
    for expert in range(experts or 1):
        names = [name.format(at, expert) for name in rule.hf]
        if lacking := [name for name in names if name not in stored]:
            raise MismatchError(
                f"{rule.own.format(at)} is made of {listing(lacking)}, which is missing.",
                "The checkpoint is incomplete, or not of this architecture.",
            )
        found.append(rule.packing.join([stored[name] for name in names]))
    return terms.stack(found) if experts else found[0]


def _whole(
    shapes: Shapes, made: dict[str, Term], ties: dict[str, str], ignored: list[str]
) -> Translation:
    """A head of the user's own passes. An unknown weight in a layer shows another architecture."""
    used = {*Translation(made).sources, *ignored}
    unknown = [name for name in shapes if name not in used]
    if strays := [name for name in unknown if not made or "layers.{}." in pattern_of(name)[0]]:
        raise MismatchError(
            f"the translation has no rule for {fitting.some(strays)}.",
            "Check spelling= and source_spelling=. Quantised weights need dequantize=. To leave "
            "these out, rename them to None or drop them.",
        )
    return Translation.of(shapes, made, ties=ties, ignored=ignored)
