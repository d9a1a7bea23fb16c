"""The verbs that change nothing. Each imports what it needs only when it runs."""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import Annotated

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
from reshard.cli.terminal import FINE, FOUND
from reshard.core import secrecy
from reshard.core.errors import DamageError


@used_as(
    "reshard inspect run/step-900",
    "reshard inspect run/step-900 'layers.0.*'",
    "reshard inspect s3://bucket/step-900 --json",
)
def inspect(
    source: Source,
    patterns: Annotated[
        Many, Argument(metavar="[PATTERN]...", help="List the tensors that match, one by one.")
    ] = None,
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
    try:
        facts = summary.summarize(
            checkpoint.opened(source, step=arguments.step(step), at=arguments.at(at), **hints),
            patterns or (),
        )
    except DamageError as error:
        facts = summary.of_unreadable(secrecy.shown(source), error)
    if as_json:
        terminal.say_json(facts)
    else:
        terminal.say(overview.lines(facts, patterns or ()))
    raise typer.Exit(FOUND if facts["problems"] else FINE)


@used_as(
    "reshard diff run/step-900 whole.pt",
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
    options.update(dequantize=dequantize, adapter=adapter, step=arguments.step(step))
    with terminal.progress("comparing") as progress:
        found = reshard.diff(
            a, b, only=only or None, drop=drop, atol=atol, as_is=as_is, progress=progress, **options
        )
    facts = {"equal": found.equal, **asdict(found)}
    for row in facts["differences"]:
        row["largest"] = "inf" if row["largest"] == math.inf else row["largest"]
    terminal.report(as_json, facts, reports.comparison(found), FINE if found.equal else FOUND)


@used_as("reshard verify run/step-900", "reshard verify last.ckpt --finite")
def verify(
    source: Source,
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
    with terminal.progress("verifying") as progress:
        found = reshard.verify(
            source, step=arguments.step(step), finite=finite, progress=progress, **hints
        )
    facts = {"ok": found.ok, **asdict(found)}
    lines = reports.verification(found, secrecy.shown(source))
    terminal.report(as_json, facts, lines, FINE if found.ok else FOUND)
