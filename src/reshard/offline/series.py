"""Which entries of a folder are the steps of a run, whichever program named them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from reshard.core.words import natural
from reshard.formats.commit_order import is_data
from reshard.formats.dcp.contents import METADATA
from reshard.formats.rank_files import numbering

#: A folder with one of these is one checkpoint, whatever its entries are called.
INDEXES = (METADATA, ".snapshot_metadata")

_COUNTED = re.compile(
    r"(?:^(?=\d+(?:\.\D|$))|(?:check_?point|ch?kpt|snapshot)[-_=.]?)(\d+)(?![^-_.])", re.I
)
_EPOCH = re.compile(r"(?:epochs?|(?<![a-z])ep)[-_=]?([0-9]+)", re.I)


class Position(NamedTuple):
    """What a name says of how far the run had come."""

    step: int | None = None
    epoch: int | None = None

    @property
    def order(self) -> tuple[int, int]:
        return -1 if self.epoch is None else self.epoch, -1 if self.step is None else self.step


def position(name: str) -> Position:
    """As in `checkpoint-100`, `global_step900`, `iter_0000100`, `ep1-ba3` or `epoch=3.ckpt`."""
    counts = [one for one in numbering.columns([name]) if one.meaning == "step"]
    steps = [one.values[0] for one in counts if "epoch" not in one.word]
    steps += map(int, _COUNTED.findall(name))
    epoch = _EPOCH.search(name)
    is_epoch = epoch and (steps or counts)  # by itself, "ep" may be an expert's rank
    return Position(steps[0] if steps else None, int(epoch[1]) if epoch and is_epoch else None)


def steps_among(entries: Mapping[str, int | None]) -> list[str]:
    """The folders and checkpoint files whose names count steps or epochs, oldest first."""
    if any(name in entries for name in INDEXES):
        return []
    names = [n for n, size in entries.items() if n[0] != "." and (size is None or is_data(n))]
    bare = {name for name in names if name.isdecimal()}
    if bare == set(map(str, range(len(bare)))):  # a folder for each rank
        names = [name for name in names if name not in bare]
    names = [name for name in names if position(name) != Position()]
    return sorted(names, key=lambda name: (position(name).order, natural(name)))


def is_one_series(names: list[str]) -> bool:
    """Whether the names differ only in their numbers, and no two are of the same step."""
    is_alike = len(set(map(numbering.pattern, names))) == 1
    return is_alike and len(set(map(position, names))) == len(names)


def of_all_ranks(name: str) -> str:
    """The name, with `*` for the number of a rank."""
    columns = iter(numbering.columns([name]))
    return re.sub("[0-9]+", lambda m: "*" if next(columns).meaning == "rank" else m[0], name)
