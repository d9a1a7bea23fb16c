"""`ls`'s table, and the next command to run for a run that diverged."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from typing import Any

from reshard.cli.reports import figure, figures, moment, remarks, table
from reshard.core import sizes

Row = dict[str, Any]

# What fits on a line beside the rest. --json has all.
_METRICS, _NORMS, _PROBLEMS = 3, 3, 6


def lines(facts: Row, stats: bool) -> Iterator[str]:
    rows = facts["checkpoints"]
    if not rows:
        yield f"{facts['path']}: no checkpoints."
    else:
        columns = {name: cells for name, cells in _columns(facts, stats).items() if any(cells)}
        left = ("name", "time", "first non-finite tensor", "")
        right = {at for at, name in enumerate(columns) if name not in left}
        yield from table([list(columns), *zip(*columns.values())], right)
    problems = [row["problems"][0] for row in rows if row["problems"]]
    found = [*remarks("Problem", problems, _PROBLEMS), *remarks("Note", facts["notes"], _PROBLEMS)]
    found += _advice(facts) if facts["first_bad"] or any(row["norms"] for row in rows) else ()
    yield from [""] * bool(found) + found


def _columns(facts: Row, stats: bool) -> dict[str, list[str]]:
    rows = facts["checkpoints"]
    columns = {
        "name": [row["name"] for row in rows],
        "step": ["" if row["step"] is None else str(row["step"]) for row in rows],
        "epoch": [figure(row["epoch"]) for row in rows],
        "time": [moment(row["time"]) for row in rows],
        "lr": [figures(row["learning_rates"]) for row in rows],
    }
    metrics = dict.fromkeys(name for row in rows for name in row["metrics"] if name not in columns)
    for name in sorted(metrics, key=lambda name: "loss" not in name)[:_METRICS]:
        columns[name] = [figure(row["metrics"].get(name)) for row in rows]
    if stats:
        for name in list(dict.fromkeys(n for row in rows for n in row["norms"] or ()))[:_NORMS]:
            title = f"|{name.removeprefix('optimizer.')}|"
            columns[title] = [figure((row["norms"] or {}).get(name)) for row in rows]
        columns["first non-finite tensor"] = list(map(_not_finite, rows))
    else:
        columns["size"] = [sizes.shown(row["bytes"]) if row["bytes"] else "" for row in rows]
        columns["ranks"] = [figure(row["world_size"]) for row in rows]
    best = f"step-{facts['best']}"
    columns[""] = [
        r["status"] if r["status"] != "whole" else "best" * (r["name"] == best) for r in rows
    ]
    return columns


def _not_finite(row: Row) -> str:
    more = (row["non_finite_tensors"] or 1) - 1
    return (row["first_non_finite"] or "") + f" (+{more:,})" * bool(more)


def _advice(facts: Row) -> Iterator[str]:
    if jump := facts["jump"]:
        between = f"from {jump['before']} to {jump['path']}"
        yield f"The weights grow {jump['factor']:.3g}-fold {between}. See which:"
        yield _command("diff", jump["before"], jump["path"], "--only", "model", "--top", "5")
    if bad := facts["first_bad"]:
        yield f"The first NaN or infinity is at {bad['path']}, in {bad['tensor']}. See all:"
        yield _command("inspect", bad["path"], "--stats")
        if bad["before"]:
            yield f"{bad['before']} is still finite, but it may have diverged already."
    else:
        yield "No tensor that was read holds NaN or infinity."


def _command(*words: str) -> str:
    return f"  reshard {shlex.join(words)}"
