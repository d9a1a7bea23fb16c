"""The verbs that change nothing. Each imports what it needs only when it runs."""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import Annotated, Any

import typer
from typer import Argument

import reshard
from reshard.cli import arguments, terminal
from reshard.cli.options import (
    SOURCE,
    Adapter,
    AsIs,
    At,
    ConfigFrom,
    Dequantize,
    Despite,
    Drop,
    Json,
    Many,
    Model,
    Only,
    OptimizerNames,
    Source,
    SourceSpelling,
    Spelling,
    SplitDims,
    Step,
    Units,
    option,
    used_as,
)
from reshard.cli.terminal import FAILED, FINE, FOUND
from reshard.core import secrecy
from reshard.core.errors import DamageError, ReshardError, UnsupportedError
from reshard.core.progress import Meter

Stats = Annotated[bool, option("--stats", None, "Read the tensors: norms, NaN and infinity.")]


@used_as("reshard ls run", "reshard ls s3://bucket/trainer-output --stats")
def ls(
    root: Annotated[str, Argument(metavar="RUN", help="A folder of checkpoints: a path or a URL.")],
    stats: Stats = False,
    model: Model = None,
    units: Units = None,
    split_dims: SplitDims = None,
    despite: Despite = None,
    as_json: Json = False,
) -> None:
    """List the checkpoints in a folder, and find where a run diverged."""
    from reshard.cli import history
    from reshard.offline import listing

    hints = arguments.hints(model, units, split_dims, despite)
    with terminal.progress("measuring", stats) as progress:
        facts = listing.listed(root, stats, progress, **hints)
    is_bad = facts["first_bad"] or any(row["status"] == "damaged" for row in facts["checkpoints"])
    terminal.report(as_json, facts, history.lines(facts, stats), FOUND if is_bad else FINE)


@used_as(
    "reshard inspect run/step-900",
    "reshard inspect run/step-900 --stats",
    "reshard inspect run/step-900 'layers.0.*'",
    "reshard inspect s3://bucket/step-900 --json",
)
def inspect(
    source: Source,
    patterns: Annotated[
        Many, Argument(metavar="[PATTERN]...", help="List the tensors that match, one by one.")
    ] = None,
    stats: Stats = False,
    as_json: Json = False,
    step: Step = None,
    at: At = None,
    model: Model = None,
    units: Units = None,
    split_dims: SplitDims = None,
    despite: Despite = None,
) -> None:
    """Show what a checkpoint holds, and what is wrong with it."""
    from reshard.cli import overview
    from reshard.offline import checkpoint, summary

    hints = arguments.hints(model, units, split_dims, despite)
    patterns = patterns or []
    try:
        opened = checkpoint.opened(source, step=arguments.step(step), at=arguments.at(at), **hints)
        if paths := list(filter(arguments.is_source, patterns)):
            _require_patterns(paths, summary.summarize(opened))
        with terminal.progress("measuring", stats) as progress:
            facts = summary.summarize(opened, patterns, Meter(progress) if stats else None)
    except DamageError as error:
        facts = summary.of_unreadable(secrecy.shown(source), error)
    is_bad = facts["problems"] or (facts["stats"] and facts["stats"]["non_finite"])
    terminal.report(as_json, facts, overview.lines(facts, patterns), FOUND if is_bad else FINE)


def _require_patterns(paths: list[str], facts: dict[str, Any]) -> None:
    """A folder called `model` may lie beside a checkpoint that has such an entry."""
    from reshard.offline.summary import matching

    rows = [*facts["tensors"], *facts["values"], *facts["settings"]]
    for path in paths:
        if not matching(rows, [path], facts["model"]):
            raise UnsupportedError(
                "inspect takes one checkpoint, and this is a path that names nothing inside it.",
                "For several, use `reshard ls`, `verify` or `diff`. Quote a pattern, so that the "
                "shell leaves it alone.",
                path,
            )


@used_as(
    "reshard diff run/step-900 whole.pt",
    "reshard diff run/step-800 run/step-900 --only model --top 5",
    "reshard diff run/step-900 model.safetensors --only model --atol 0.01",
)
def diff(
    a: Annotated[str, Argument(metavar="A", help=SOURCE)],
    b: Annotated[str, Argument(metavar="B", help="The other checkpoint.")],
    step: Step = None,
    only: Only = None,
    drop: Drop = None,
    atol: Annotated[
        float | None, option("--atol", "X", "Accept numbers this close. By default, bits count.")
    ] = None,
    top: Annotated[
        int | None, option("--top", "N", "Only the N tensors that differ most for their size.")
    ] = None,
    at: At = None,
    as_is: AsIs = False,
    model: Model = None,
    optimizer_names: OptimizerNames = None,
    units: Units = None,
    split_dims: SplitDims = None,
    despite: Despite = None,
    spelling: Spelling = None,
    source_spelling: SourceSpelling = None,
    config_from: ConfigFrom = None,
    dequantize: Dequantize = False,
    adapter: Adapter = None,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints by plain name, whatever their formats."""
    from reshard.cli import reports

    options = {"at": arguments.at(at), **arguments.hints(model, units, split_dims, despite)}
    options["optimizer_names"] = arguments.optimizer_names(optimizer_names)
    options.update(spelling=spelling, source_spelling=source_spelling, config_from=config_from)
    options.update(dequantize=dequantize, adapter=adapter, step=arguments.step(step), top=top)
    with terminal.progress("comparing") as progress:
        found = reshard.diff(
            a, b, only=only or None, drop=drop, atol=atol, as_is=as_is, progress=progress, **options
        )
    facts = {"equal": found.equal, **asdict(found)}
    for row in facts["differences"]:
        row |= {key: "inf" for key in ("largest", "relative") if row[key] == math.inf}
    terminal.report(as_json, facts, reports.comparison(found), FINE if found.equal else FOUND)


@used_as("reshard verify run/step-*", "reshard verify last.ckpt --finite")
def verify(
    sources: Annotated[list[str], Argument(metavar="SRC...", help=SOURCE)],
    finite: Annotated[bool, option("--finite", None, "Also look for NaN and infinity.")] = False,
    step: Step = None,
    model: Model = None,
    units: Units = None,
    split_dims: SplitDims = None,
    despite: Despite = None,
    as_json: Json = False,
) -> None:
    """Check that every tensor is all there, and every checksum holds."""
    from reshard.cli import reports

    hints = arguments.hints(model, units, split_dims, despite)
    which, each = arguments.step(step), []
    for source in sources:
        try:
            with terminal.progress("verifying") as progress:
                found = reshard.verify(
                    source, step=which, finite=finite, progress=progress, **hints
                )
        except ReshardError as error:
            terminal.complain(error)
            continue
        each.append({"path": secrecy.shown(source), "ok": found.ok, **asdict(found)})
        if not as_json:
            terminal.say(reports.verification(found, secrecy.shown(source)))
    if len(each) < len(sources):
        raise typer.Exit(FAILED)
    facts: dict[str, Any] = {"ok": all(one["ok"] for one in each)}
    facts |= {key: [text for one in each for text in one[key]] for key in ("problems", "notes")}
    facts |= {key: sum(one[key] for one in each) for key in ("checked_bytes", "unchecked_bytes")}
    terminal.report(as_json, facts | {"sources": each}, (), FINE if facts["ok"] else FOUND)
