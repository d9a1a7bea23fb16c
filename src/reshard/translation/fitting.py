"""`Misfit`: how some weights differ from those that an architecture has."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from reshard.core.errors import MismatchError, count, listing
from reshard.translation.edits import Shapes

_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")
_SHOWN = 8


@dataclass(frozen=True)
class Misfit:
    missing: Sequence[str] = ()
    foreign: Sequence[str] = ()
    #: For each name, what is wrong with its shape.
    misshapen: Mapping[str, str] = field(default_factory=dict)
    #: The architecture's, which are no fault.
    ties: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def of(
        found: Shapes, wanted: Shapes, ties: Mapping[str, str], optional: Collection[str] = ()
    ) -> Misfit:
        """Any one name of a tie stands for all."""
        filled = {ties.get(name, name) for name in found}
        return Misfit(
            [n for n in wanted if n not in ties and n not in filled and n not in optional],
            [name for name in found if name not in wanted],
            {
                n: f"{n} is {s} and not {wanted[n]}"
                for n, s in found.items()
                if wanted.get(n, s) != s
            },
            ties,
        )

    def __len__(self) -> int:
        return len(self.missing) + len(self.foreign) + len(self.misshapen)

    def lines(self) -> list[str]:
        kinds = [
            ("missing weight", self.missing),
            ("unexpected weight", self.foreign),
            ("wrong shape", list(self.misshapen.values())),
        ]
        return [f"  {count(len(found), kind)}: {some(found)}" for kind, found in kinds if found]


def some(names: Sequence[str]) -> str:
    return listing(names, _SHOWN)


def gaps(names: Iterable[str]) -> list[str]:
    """The names that a numbered series lacks: `experts.1.w`, beside `experts.0.w` and `.2.w`."""
    series: dict[tuple[str, str], set[int]] = {}
    for name in names:
        for match in list(_NUMBER.finditer(name))[-1:]:
            series.setdefault((name[: match.start()], name[match.end() :]), set()).add(
                int(match[0])
            )
    return [
        f"{head}{number}{tail}"
        for (head, tail), numbers in series.items()
        for number in range(len(numbers))
        if number not in numbers
    ]


def require_no_gaps(names: Collection[str]) -> None:
    """For tensors that are about to be joined, where a gap would move all that follow it."""
    layers = {match[0] for name in names for match in list(_NUMBER.finditer(name))[-1:]}
    if len(layers) > 1 and (absent := gaps(names)):
        raise MismatchError(
            f"{listing(absent)} is missing from a series of tensors that are joined into one.",
            "The checkpoint is incomplete. If some were removed on purpose, renumber the others "
            "with rename=.",
        )


def unconvertible(name: str, stored: Sequence[str], error: Exception) -> MismatchError:
    return MismatchError(
        f"transformers cannot make {name} of {some(stored)}: {error}",
        "Check that the config is this model's, and that no tensor is missing.",
    )
