"""`Translation`: the terms that make each tensor of one spelling from those of another."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any

from reshard.core import dtypes, lazy
from reshard.core.boxes import Shape
from reshard.core.errors import MismatchError, ReshardError, UnsupportedError, listing
from reshard.core.values import Deferred
from reshard.naming.names import join
from reshard.translation import terms
from reshard.translation.terms import Term

Shapes = Mapping[str, Shape]


@dataclass(frozen=True)
class Translation:
    #: Every tensor of the result. A name that no term uses is left out.
    made: Mapping[str, Term]
    #: Names of the result that are other names of a tensor there. They need not be in `made`.
    ties: Mapping[str, str] = field(default_factory=dict)
    #: The names that are left out on purpose, since the result has no use for them.
    ignored: Collection[str] = ()

    @staticmethod
    def of(shapes: Shapes, made: Mapping[str, Term] | None = None, **more: Any) -> Translation:
        """`made`, and under its own name each tensor that is neither used nor `ignored`."""
        found = Translation(made or {}, **more)
        used = {*found.sources, *found.ignored}
        rest = {name: terms.named(name, s) for name, s in shapes.items() if name not in used}
        if twice := [name for name in rest if name in found.made]:
            others = [one.name for one in found.made[twice[0]].sources()]
            raise MismatchError(
                f"{twice[0]} is stored, and the translation would also make it from "
                f"{listing(others)}.",
                "Leave one of them out: rename it to None with rename=.",
            )
        return replace(found, made={**found.made, **rest})

    @cached_property
    def sources(self) -> dict[str, Shape]:
        return {one.args[0]: one.shape for term in self.made.values() for one in term.sources()}

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: term.shape for name, term in self.made.items()}

    @cached_property
    def renames(self) -> dict[str, str]:
        """The new name of each tensor that is taken over as it is."""
        return {term.name: name for name, term in self.made.items() if term.name}

    def under(self, old: str, new: str) -> Translation:
        """For a model that is the submodule `old` of another, and is to be `new`."""
        if not (old or new):
            return self
        inner = {name: terms.named(join(old, name), s) for name, s in self.sources.items()}
        made = Translation(inner).then(Translation(self.made)).made
        return Translation(
            {join(new, name): term for name, term in made.items()},
            {join(new, copy): join(new, one) for copy, one in self.ties.items()},
            [join(old, name) for name in self.ignored],
        )

    def on(self, shapes: Shapes) -> Translation:
        """For these tensors, which may be fewer or more than it was made for."""
        if shapes == self.sources and not self.ignored:
            return self
        made = {}
        for name, term in self.made.items():
            needed = {one.args[0]: one.shape for one in term.sources()}
            if term.name and term.name in shapes:
                made[name] = terms.named(term.name, shapes[term.name])
            elif odd := [old for old, shape in needed.items() if shapes.get(old) != shape]:
                if any(old in shapes for old in needed):
                    fault = f"has the shape {shapes[odd[0]]}" if odd[0] in shapes else "is missing"
                    raise MismatchError(
                        f"{name} is made of {odd[0]} in the shape {needed[odd[0]]}, which {fault}.",
                        'Check that the config is this model\'s, or pass spelling="stored".',
                    )
            else:
                made[name] = term
        ignored = [name for name in self.ignored if name in shapes]
        return Translation.of(shapes, made, ties=self.ties, ignored=ignored)

    def then(self, other: Translation) -> Translation:
        """This and then `other`, which was made for this one's `shapes`."""
        done: dict[int, Term] = {}

        def inlined(term: Term) -> Term:
            if term.name:
                return self.made[term.name]
            if id(term) not in done:
                done[id(term)] = terms.rebuilt(term, [inlined(one) for one in term.inputs])
            return done[id(term)]

        lost = [one.args[0] for name in other.ignored for one in self.made[name].sources()]
        made = {name: inlined(term) for name, term in other.made.items()}
        return Translation(made, other.ties, [*self.ignored, *dict.fromkeys(lost)])

    def inverse(self) -> Translation:
        """The way back. What a slice has cut off the end comes back as zeros."""
        found = _Inversion([(term, terms.named(n, term.shape)) for n, term in self.made.items()])
        old = {name: term.name for name, term in self.made.items() if term.name}
        ties = {old[a]: old[b] for a, b in self.ties.items() if a in old and b in old}
        return Translation(found.run(), ties)

    def apply(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """The result, read lazily. One that cannot be made fails when it is asked for."""
        replay, made = terms.Replay(tensors), dict[str, Any]()
        for name, term in self.made.items():
            try:
                made[name] = replay(term)
            except ReshardError as error:
                made[name] = Deferred.failing(error)
        return made

    def to_json(self) -> dict[str, Any]:
        made = {name: terms.to_json(term) for name, term in self.made.items()}
        return {"shapes": self.sources, "made": made, "ties": self.ties, "ignored": [*self.ignored]}

    @staticmethod
    def from_json(data: Any, where: str) -> Translation:
        """`data` may be anything, so call this inside `errors.parsing`."""
        sizes = data["shapes"].items()
        parse = terms.Parser({n: lazy.checked_shape(s, dtypes.UINT8, where) for n, s in sizes})
        made = {name: parse(term) for name, term in data["made"].items()}
        ties, ignored = dict(data["ties"].items()), list(data["ignored"])
        if not all(type(name) is str for name in (*ties.values(), *ignored)):
            raise ValueError("a name is not text")
        if sum(prod(term.shape) for term in made.values()) > parse.most:
            raise ValueError("the edits make more elements than there are")
        return Translation(made, ties, ignored)


class _Inversion:
    """Given what some terms are, works out what their inputs are, down to the named ones."""

    def __init__(self, known: Iterable[tuple[Term, Term]]) -> None:
        self._known = list(known)
        self._found: dict[str, Term] = {}
        #: For a term and a dimension: the slices that are known, by where they start.
        self._cuts: dict[tuple[Term, int], dict[int, Term]] = {}

    def run(self) -> dict[str, Term]:
        while self._known or self._cuts:
            known, self._known = self._known, []
            for term, value in known:
                self._undo(term, value)
            if not self._known and self._cuts:  # the outermost first, as it may be a slice itself
                depths = {key: _depth(key[0]) for key in self._cuts}
                deepest = max(depths.values())
                for key in (key for key, depth in depths.items() if depth == deepest):
                    self._join(*key, self._cuts.pop(key))
        return self._found

    def _undo(self, term: Term, value: Term) -> None:
        if term.name:
            self._found.setdefault(term.name, value)
            return
        inner, args = term.inputs[0], term.args
        if term.op == "cut":
            if args[3] != 1:
                raise _one_way(inner)
            self._cuts.setdefault((inner, args[0]), {})[args[1]] = value
        elif term.op == "concat":
            sizes = [one.shape[args[0]] for one in term.inputs]
            self._known += zip(term.inputs, value.split(args[0], sizes))
        elif term.op == "permute":
            self._known.append((inner, value.permute(*map(args.index, range(len(args))))))
        elif term.op == "reshape":
            self._known.append((inner, value.reshape(*inner.shape)))
        elif term.op == "padded":
            self._known.append((inner, value.cut(args[0], 0, inner.shape[args[0]])))
        else:
            self._known.append((inner, value.changed(*args[::-1])))

    def _join(self, term: Term, dim: int, parts: Mapping[int, Term]) -> None:
        end = 0
        for start in sorted(parts):
            if start != end:
                raise _one_way(term)
            end += parts[start].shape[dim]
        whole = terms.concat([parts[start] for start in sorted(parts)], dim)
        self._known.append((term, whole.padded(dim, term.shape[dim])))


def _depth(term: Term) -> int:
    return 1 + max(map(_depth, term.inputs), default=0)


def _one_way(term: Term) -> UnsupportedError:
    return UnsupportedError(f"{next(term.sources()).name} cannot be put together from its slices.")
