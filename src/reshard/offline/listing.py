"""What `reshard ls` says about a folder of checkpoints, as the plain data of its `--json`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from reshard.core.errors import DamageError, ReshardError, listing
from reshard.core.findings import Finding
from reshard.core.progress import Meter, Progress, phase
from reshard.core.words import natural
from reshard.formats import diagnosis
from reshard.formats.commit_order import is_data
from reshard.formats.hugging_face import files
from reshard.offline import checkpoint, headline, series, statistics, steps
from reshard.offline.marks import for_json
from reshard.offline.remarks import Remarks
from reshard.offline.runs import ROLLED_BACK, STEP, Run
from reshard.offline.statistics import Measure
from reshard.storage import folders
from reshard.storage.globs import expand
from reshard.storage.locating import locate
from reshard.storage.places import Place

# Weights whose norm grows by more than this between two checkpoints are worth a look.
_JUMP = 2


@dataclass
class _Item:
    row: dict[str, Any]
    has_weights: bool = False
    #: The tensors that hold NaN or infinity, or None if it has not been measured.
    not_finite: dict[str, Measure] | None = None
    norms: dict[str, float] = field(default_factory=dict)


def listed(
    root: object, stats: bool = False, progress: Progress | None = None, **hints: Any
) -> dict[str, Any]:
    """One checkpoint at a time is open, and only its row is kept. `hints` are as for `open`."""
    place = locate(root).pinned()
    checkpoint.opened({}, despite=hints.get("despite"))  # a wrong name is no fault of any step
    with phase(f"list {place}", progress) as meter:
        survey = _Survey(place, hints, meter if stats else None)
        items = survey.items()
    facts: dict[str, Any] = {"path": str(place), "checkpoints": [item.row for item in items]}
    facts |= {"best": survey.best(), "first_bad": None, "jump": None, "notes": survey.notes}
    return facts | _diagnosis(items, survey.notes) if stats else facts


class _Survey:
    def __init__(self, root: Place, hints: dict[str, Any], meter: Meter | None) -> None:
        self._root, self._hints, self._meter = root, hints, meter
        self.notes: list[str] = []
        self._uncommitted: set[str] = set()

    def items(self) -> list[_Item]:
        root = self._root
        if root.kind() != "folder":
            if not (matches := expand(root)):
                raise diagnosis.missing(root)
            return [self._item(one) for one in matches]
        entries = root.entries()
        named = series.steps_among(entries)
        if not named and (itself := self._item(root, or_nothing=True)).row["format"]:
            return [itself]
        names = dict.fromkeys(map(series.of_all_ranks, self._of_the_run(named)))
        items = [self._item(root / name) for name in names]
        others = self._others({n: size for n, size in entries.items() if n not in named})
        is_part = not (named or any(item.row["status"] == "whole" for item in others))
        if is_part and itself.row["status"] == "damaged":
            return [itself]
        return _in_order(items, others)

    def _of_the_run(self, named: list[str]) -> list[str]:
        """Without the steps that have been rolled back, and with those behind a broken link."""
        run = Run(self._root)
        seen = run.overview()
        if aside := len(run.set_aside(seen)) + len(seen.abandoned):
            self.notes.append(
                f"Steps that were rolled back ({aside}) are not listed. They are kept in "
                f"{ROLLED_BACK}/."
            )
        for step in run.steps(seen):
            if step.is_unfinished:
                self._uncommitted.add(step.place.name)
        gone = {run.folder(number).name for number in seen.abandoned}
        return [n for n in (*named, *filter(STEP.fullmatch, seen.broken)) if n not in gone]

    def _others(self, entries: Mapping[str, int | None]) -> list[_Item]:
        """Such as `last.ckpt` or `final/`. What has no weights is a log, or the run's arguments."""
        names = [n for n, size in entries.items() if size is None or is_data(n)]
        names = [name for name in names if name[0] != "." and name != ROLLED_BACK]
        own = [name for name in names if files.WEIGHT_FILE.fullmatch(name)]
        names = [series.of_all_ranks(name) for name in names if name not in own]
        places = [self._root / name for name in sorted(set(names), key=natural)]
        places += [self._root] * (bool(own) and not steps.is_run(self._root))
        items = [self._item(place, or_nothing=True) for place in places]
        return [item for item in items if item.has_weights or item.row["status"] == "damaged"]

    def _item(self, place: Place, or_nothing: bool = False) -> _Item:
        """With `or_nothing`, the place may well be no checkpoint, and then is not read."""
        row = {"name": place.name, "path": str(place), **headline.of_name(place.name)}
        row |= dict.fromkeys(("format", "world_size", "bytes", "norms", "first_non_finite"))
        item = _Item(row | {"non_finite_tensors": None, "status": "whole", "problems": []})
        try:
            if place.name in self._uncommitted:
                item.row["status"] = "unfinished"
            else:
                self._fill(item, place, or_nothing)
        except ReshardError as error:
            status = "damaged" if isinstance(error, DamageError) else "unreadable"
            item.row |= {"status": status, "problems": [str(Finding(error))]}
        if item.row["format"] or not or_nothing:
            with suppress(ReshardError):
                item.row["bytes"] = _nbytes(place)
        return item

    def _fill(self, item: _Item, place: Place, or_nothing: bool) -> None:
        opened = checkpoint.opened(place, **self._hints)
        shown = replace(opened, gated=False)
        remarks = Remarks(shown)
        item.row |= {"format": opened.index.format, "world_size": opened.index.world_size}
        item.row |= headline.of(shown)
        item.has_weights = headline.has_network(shown)
        if self._meter and (item.has_weights or not or_nothing or place is self._root):
            found = statistics.measure(opened, remarks, self._meter)
            item.norms = found.norms
            item.not_finite = {n: one for n, one in found.tensors.items() if not one.is_finite}
            item.row["norms"] = {name: for_json(v) for name, v in found.norms.items()}
            self.notes += [n for n in remarks.notes if n.startswith(statistics.UNMEASURED)][:1]
        if remarks.problems:
            item.row |= {"status": "damaged", "problems": list(remarks.problems.values())}

    def best(self) -> int | None:
        with suppress(ReshardError):
            return steps.best(Run(self._root)) if steps.is_run(self._root) else None
        return None


def _in_order(named: list[_Item], others: list[_Item]) -> list[_Item]:
    """The others go among the named ones, if the stored counters agree with the names."""

    def order(item: _Item) -> tuple[float, float]:
        return item.row["epoch"] or 0, item.row["step"] or 0

    if named != sorted(named, key=order):
        return [*named, *others]
    counted = [item for item in others if order(item) != (0, 0)]
    return sorted([*named, *counted], key=order) + [one for one in others if one not in counted]


def _nbytes(place: Place) -> int:
    return sum(
        sum(folders.files(one).values()) if one.kind() == "folder" else one.size()
        for one in expand(place)
    )


def _diagnosis(items: list[_Item], notes: list[str]) -> dict[str, Any]:
    measured = [item for item in items if item.not_finite is not None]
    constant = _constant([item.not_finite or {} for item in measured])
    if constant:
        notes.append(
            f"{listing(constant, 1)}: the same number of infinite values in every checkpoint, as "
            "in a mask. They do not count as divergence."
        )
    first_bad = before = None
    for item in measured:
        bad = [name for name in item.not_finite or () if name not in constant]
        item.row |= {"first_non_finite": bad[0] if bad else None, "non_finite_tensors": len(bad)}
        if bad and not first_bad:
            first_bad = {"path": item.row["path"], "tensor": bad[0], "before": before}
        before = item.row["path"]
    return {"first_bad": first_bad, "jump": _jump(measured)}


def _constant(found: list[dict[str, Measure]]) -> list[str]:
    def counts(name: str) -> set[tuple[int, int] | None]:
        return {(one[name].nan, one[name].infinite) if name in one else None for one in found}

    first = found[0] if len(found) > 1 else {}
    return [name for name, one in first.items() if not one.nan and len(counts(name)) == 1]


def _jump(items: list[_Item]) -> dict[str, Any] | None:
    """The first checkpoint whose weights are finite, and much larger than those before."""
    for before, after in pairwise(items):
        old, new = before.norms.get("model"), after.norms.get("model")
        if old and new and _JUMP < new / old < math.inf:
            return {"path": after.row["path"], "factor": new / old, "before": before.row["path"]}
    return None
