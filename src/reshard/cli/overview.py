"""`inspect`'s one screen."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

from reshard.cli.reports import figure, figures, moment, remarks, table
from reshard.core import sizes
from reshard.core.errors import count, listing

# What fits on a screen beside the rest. The largest are kept.
_TENSOR_ROWS, _ENTRY_ROWS, _VALUES, _REMARKS = 24, 8, 8, 6
_NUMBER = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,17})(?![^.])")

Row = dict[str, Any]


def lines(facts: Row, patterns: Sequence[str]) -> Iterator[str]:
    if facts["format"] is None:
        blocks = []
    elif patterns:
        blocks = [_listed(facts, patterns)]
    elif facts["stats"]:
        blocks = [_heading(facts), _norms(facts["stats"]), _extremes(facts)]
    else:
        blocks = [_heading(facts), _entries(facts), _folded(facts), _values(facts["values"])]
    found = [
        *remarks("Problem", facts["problems"], _REMARKS),
        *remarks("Note", facts["notes"], _REMARKS),
    ]
    for number, block in enumerate(filter(None, [*map(list, blocks), found])):
        yield from [""] * (number > 0) + block


def _heading(facts: Row) -> Iterator[str]:
    about = [facts["format"]]
    about += [f"written by {facts['producer']}"] if facts["producer"] else []
    about += [f"world size {facts['world_size']}"] if facts["world_size"] else []
    yield f"{facts['path']}: {', '.join(about)}"
    rows = [(name, text) for name, text in _headline(facts) if text]
    rows += [("size", f"{sizes.shown(facts['bytes'])} in {count(len(facts['tensors']), 'tensor')}")]
    if model := facts["model"]:
        held = f"{count(model['elements'], 'element')} in {count(model['tensors'], 'tensor')}"
        rows.append(("model", f"{_place(model)}: {held}"))
    for one in facts["optimizers"][:_ENTRY_ROWS]:
        held = "cannot be read"
        if one["keys"]:
            state = ", ".join(one["state"][:_VALUES]) or "no state"
            held = f"{count(one['groups'], 'group')}, keyed by {one['keys']}, with {state}"
        rows.append(("optimizer", f"{_place(one)}: {held}"))
    yield from table(rows)


def _headline(facts: Row) -> Iterator[tuple[str, str]]:
    yield "step", "" if facts["step"] is None else str(facts["step"])
    yield "epoch", figure(facts["epoch"])
    yield "time", moment(facts["time"])
    yield "lr", figures(facts["learning_rates"])
    names = sorted(facts["metrics"], key=lambda name: "loss" not in name)[:_VALUES]
    yield from ((name, figure(facts["metrics"][name])) for name in names)


def _norms(stats: Row) -> Iterator[str]:
    rows = [(name, figure(norm)) for name, norm in stats["norms"].items()][:_ENTRY_ROWS]
    yield from table([("", "norm"), *rows] if rows else [], right={1})


def _extremes(facts: Row) -> Iterator[str]:
    """The tensors that are not finite or, if all are, the weights with the largest elements."""
    measured = {row["name"]: row for row in facts["tensors"] if row["stats"]}
    if rows := [measured[name] for name in facts["stats"]["non_finite"]]:
        rows.sort(key=lambda row: not row["stats"]["nan"])  # a mask is infinite on purpose
        yield f"NaN or infinity is in {len(rows):,} of {count(len(measured), 'tensor')}:"
    elif measured:
        yield "No NaN or infinity. The largest elements are in:"
        rows = _outside_optimizers(facts, list(measured.values()))
        rows.sort(key=lambda row: -row["stats"]["largest"])
    yield from _measured_table(rows[:_TENSOR_ROWS])
    if len(rows) > _TENSOR_ROWS:
        yield f"... and {len(rows) - _TENSOR_ROWS:,} more. A pattern such as '*' lists all."


def _measured_table(rows: list[Row]) -> Iterator[str]:
    keys = ("norm", "largest", "nan", "infinite")
    cells = [
        (r["name"], r["dtype"], str(r["shape"]), *(figure((r["stats"] or {}).get(k)) for k in keys))
        for r in rows
    ]
    if cells:
        yield from table([("tensor", "dtype", "shape", *keys), *cells], right={3, 4, 5, 6})


def _outside_optimizers(facts: Row, rows: list[Row]) -> list[Row]:
    """All of them, if there is nothing else."""
    skipped = tuple(f"{one['path']}." for one in facts["optimizers"])
    return [row for row in rows if not row["name"].startswith(skipped)] or rows


def _place(found: Row) -> str:
    return f'at "{found["path"]}"' if found["path"] else "at the top level"


def _largest(rows: list[Row], most: int) -> list[Row]:
    """In their own order."""
    kept = sorted(range(len(rows)), key=lambda at: -rows[at]["bytes"])[:most]
    return [rows[at] for at in sorted(kept)]


def _entries(facts: Row) -> Iterator[str]:
    entries = [entry for entry in facts["entries"] if entry["tensors"]]
    if [entry["name"] for entry in entries] in ([], [""]):
        return
    rows = [
        (
            e["name"] or "(top level)",
            f"{e['tensors']:,}",
            sizes.shown(e["bytes"]),
            ", ".join(e["dtypes"]),
        )
        for e in _largest(entries, _ENTRY_ROWS)
    ]
    yield from table([("entry", "tensors", "size", "dtypes"), *rows], right={1, 2})
    if len(entries) > len(rows):
        yield f"... and {len(entries) - len(rows):,} smaller ones."


def _folded(facts: Row) -> Iterator[str]:
    """One line for all layers' copies of a tensor. An optimizer's state mirrors the model."""
    groups: dict[tuple, list[Row]] = {}
    for row in _outside_optimizers(facts, facts["tensors"]):
        texts = tuple(_NUMBER.split(row["name"])[::2])
        groups.setdefault((texts, _kind(row), *row["shape"], row["tied_to"]), []).append(row)
    rows = [_merged(key[0], group) for key, group in groups.items()]
    yield from _tensor_table(_largest(rows, _TENSOR_ROWS))
    if len(rows) > _TENSOR_ROWS:
        yield f"... and {len(rows) - _TENSOR_ROWS:,} smaller ones. A pattern such as '*' lists all."


def _merged(texts: tuple[str, ...], group: list[Row]) -> Row:
    columns = zip(*(map(int, _NUMBER.findall(row["name"])) for row in group))
    numbers = [*(_ranges(sorted(set(column))) for column in columns), ""]
    return group[0] | {
        "name": "".join(text + number for text, number in zip(texts, numbers)),
        "bytes": sum(row["bytes"] for row in group),
        "fewest": min(row["parts"] for row in group),
        "parts": max(row["parts"] for row in group),
        "split_dims": sorted({dim for row in group for dim in row["split_dims"]}),
    }


def _ranges(numbers: list[int]) -> str:
    first, last = numbers[0], numbers[-1]
    if len(numbers) == last - first + 1:
        return str(first) if first == last else f"{{{first}..{last}}}"
    if len(numbers) <= 4:
        return "{" + ",".join(map(str, numbers)) + "}"
    return f"{{{len(numbers)} of {first}..{last}}}"


def _tensor_table(rows: list[Row]) -> Iterator[str]:
    cells = [
        (row["name"], _kind(row), str(row["shape"]), sizes.shown(row["bytes"]), _stored(row))
        for row in rows
    ]
    if cells:
        yield from table([("tensor", "dtype", "shape", "size", "stored"), *cells], right={3})


def _kind(row: Row) -> str:
    inside = row.get("subclass") and f" as {row['subclass'].rpartition('.')[2]}"
    return row["dtype"] + (inside or "")


def _stored(row: Row) -> str:
    parts, dims = row["parts"], row["split_dims"]
    if row["tied_to"] is not None:
        return f"tied to {row['tied_to']}"
    if parts <= 1 and not dims:
        return "whole" if parts else "no data"
    fewest = f"{row['fewest']} to " if row.get("fewest", parts) < parts else ""
    along = f" along dim{'s' * (len(dims) > 1)} {', '.join(map(str, dims))}" if dims else ""
    return f"in {fewest}{count(parts, 'part')}{along}"


def _value(row: Row) -> str:
    if "ranks" in row:
        return _by_rank(row["ranks"], row["first"])
    if row["value"] is None:
        return "None" if row["type"] == "NoneType" else f"<{row['type']}>"
    return reprlib.repr(row["value"])


def _by_rank(ranks: int, first: object) -> str:
    shown = "" if first is None else reprlib.repr(first)
    if isinstance(first, dict):
        shown = listing((f"{key}={reprlib.repr(value)}" for key, value in first.items()), _VALUES)
    return f"saved per rank by {count(ranks, 'rank')}" + (shown and f"; the first has {shown}")


def _values(values: list[Row]) -> Iterator[str]:
    shown = sorted(values, key=lambda row: row["name"].count("."))[:_VALUES]
    if shown:
        yield from table([("value", ""), *((row["name"], _value(row)) for row in shown)])
    if len(values) > len(shown):
        yield f"... and {len(values) - len(shown):,} more."


def _listed(facts: Row, patterns: Sequence[str]) -> Iterator[str]:
    values = [*facts["values"], *facts["settings"]]
    yield from (_measured_table if facts["stats"] else _tensor_table)(facts["tensors"])
    yield from table((row["name"], _value(row)) for row in values)
    if not facts["tensors"] and not values:
        yield f"Nothing matches {', '.join(patterns)}. A pattern is a dotted name or a glob."
