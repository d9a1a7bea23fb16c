"""What the numbers in file names say: which files are a set, their order, and their count."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_NUMBER = re.compile(r"(\D*)(\d+)", re.ASCII)
_WORD = r"(?:^|(?<=[^a-z]))"
_GAP = r"[^a-z]*$"
# The words before a number that say what it counts. "ep" is left out, being both epoch and expert.
_MEANINGS = {
    "total": re.compile(rf"(?:world.?size|{_WORD}(?:of|ws|world|nprocs?)){_GAP}"),
    "rank": re.compile(
        rf"(?:(?:global|local|[dtpm]p)?.?rank(?<!lora.rank)|{_WORD}(?:r|shard|part|gpu|device|worker"
        rf"|proc|process|node|stage|replica|[dtpm]p)){_GAP}"
    ),
    "step": re.compile(rf"(?:epoch|step|{_WORD}(?:it|iter|iteration|ba|batch|update))s?{_GAP}"),
}


class Column(NamedTuple):
    """One number of a name pattern, across the files that have the pattern."""

    meaning: str | None  # a key of `_MEANINGS`
    word: str  # the text that gave it that meaning
    values: tuple[int, ...]

    @property
    def varies(self) -> bool:
        return len(set(self.values)) > 1


class Numbering(NamedTuple):
    numbers: list[tuple[int, ...]]  # of each file: those that tell it from the others
    word: str  # what the names call the number; "" if nothing that suggests a rank
    total: int | None


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def pattern(name: str) -> tuple[str, ...]:
    """The text around a name's numbers."""
    return tuple(re.split(r"[0-9]+", name))


def columns(names: Sequence[str]) -> list[Column]:
    """The numbers of names that share a pattern."""
    found = []
    for column in zip(*(_NUMBER.findall(name) for name in names)):
        meaning, word = _meaning(column[0][0])
        found.append(Column(meaning, word, tuple(int(digits) for _, digits in column)))
    return found


def _meaning(before: str) -> tuple[str | None, str]:
    for meaning, words in _MEANINGS.items():
        if match := words.search(before.lower()):
            return meaning, match[0]
    return None, ""


def divide(names: Sequence[str]) -> list[list[str]]:
    """Names of one pattern, in sets: `optimizer_0_rank*` is not the set of `optimizer_1_rank*`."""
    varying = [column for column in columns(names) if column.varies]
    ranks = [column.values for column in varying if column.meaning == "rank"]
    others = [column.values for column in varying if column.meaning in (None, "total")]
    steps = any(column.meaning == "step" for column in varying)
    if steps or not ranks or not others or len(set(zip(*ranks))) == len(names):
        return [list(names)]
    return grouped(names, dict(zip(names, zip(*others))).__getitem__)


def counts_steps(names: Sequence[str]) -> bool:
    return any(column.varies and column.meaning == "step" for column in columns(names))


def named_by_rank(names: Sequence[str]) -> bool:
    return len(set(map(pattern, names))) == 1 and bool(numbering(names).word)


def numbering(names: Sequence[str]) -> Numbering:
    """The numbers that order names of one pattern. One is enough if it differs in every name."""
    found = columns(names)
    totals = [max(column.values) for column in found if column.meaning == "total"]
    rest = [column for column in found if column.meaning != "total"]
    varying = [column for column in rest if column.varies]
    ranks = [column for column in varying or rest if column.meaning == "rank"]
    chosen = ranks or varying or (rest[-1:] if totals else [])
    chosen = [column for column in chosen if len(set(column.values)) == len(names)][-1:] or chosen
    word = re.sub("[^a-z]", "", ranks[-1].word) if ranks else "of" if totals and chosen else ""
    numbers = list(zip(*(column.values for column in chosen))) or [()] * len(names)
    return Numbering(numbers, word, max(totals, default=None))


def stem(names: Sequence[str]) -> str:
    """What names of one pattern say besides ranks: "model" for model_world_size_4_rank_0.pt."""
    kept, found = "", columns(names)
    for (before, digits), column in zip(_NUMBER.findall(names[0]), found):
        if column.varies or column.meaning in ("rank", "total"):
            kept += before[: len(before) - len(column.word)].rstrip("-_.") + "_"
        else:
            kept += before + digits
    text = kept + pattern(names[0])[-1]
    text = re.sub(r"(\.(pt|pth|bin|ckpt|pkl|tar|torch))+$", "", text)
    return re.sub(r"[-_./]{2,}|[./]", "_", text).strip("-_")
