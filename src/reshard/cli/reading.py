"""The verbs that change nothing. Each imports what it needs only when it runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import reshard
from reshard.cli import arguments, terminal
from reshard.cli import options as shared
from reshard.cli.options import argument, option, switch, verb
from reshard.cli.terminal import FAILED, FINE, FOUND
from reshard.core import secrecy
from reshard.core.errors import DamageError, ReshardError, UnsupportedError
from reshard.core.progress import Meter

_STATS = switch("--stats", "Read the tensors, and report their norms, NaN and infinity.")


@verb(
    argument("root", "RUN"),
    _STATS,
    *shared.HINTS,
    shared.JSON,
    examples=["reshard ls run", "reshard ls s3://bucket/trainer-output --stats"],
)
def ls(root: str, stats: bool, as_json: bool, **given: Any) -> None:
    """List the checkpoints in a folder, and find where a run diverged.

    RUN is a folder of checkpoints: a path or a URL.
    """
    from reshard.cli import history
    from reshard.offline import listing

    hints = arguments.parsed(given)
    with terminal.progress("measuring", stats) as progress:
        facts = listing.listed(root, stats, progress, **hints)
    is_bad = facts["first_bad"] or any(row["status"] == "damaged" for row in facts["checkpoints"])
    terminal.report(as_json, facts, history.lines(facts, stats), FOUND if is_bad else FINE)


@verb(
    shared.SOURCE,
    argument("patterns", "[PATTERN]..."),
    _STATS,
    shared.STEP,
    shared.AT,
    *shared.HINTS,
    shared.JSON,
    examples=[
        "reshard inspect run/step-900",
        "reshard inspect run/step-900 --stats",
        "reshard inspect run/step-900 'layers.0.*'",
        "reshard inspect s3://bucket/step-900 --json",
    ],
)
def inspect(source: str, patterns: Sequence[str], stats: bool, as_json: bool, **given: Any) -> None:
    """Show what a checkpoint holds, and what is wrong with it.

    SRC is a file, a folder, a quoted glob of per-rank files, or a URL. The tensors that match a
    PATTERN are listed one by one.
    """
    from reshard.cli import overview
    from reshard.offline import checkpoint, summary

    hints = arguments.parsed(given)
    try:
        opened = checkpoint.opened(source, **hints)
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
                "inspect takes one checkpoint, and this looks like a second path. As a pattern, it "
                "matches nothing.",
                "For several, use `reshard ls`, `verify` or `diff`. Quote a pattern, so that the "
                "shell leaves it alone.",
                path,
            )


@verb(
    argument("a", "A"),
    argument("b", "B"),
    shared.STEP,
    shared.ONLY,
    shared.DROP,
    option(
        "--atol",
        "X",
        "Accept numbers within X of each other. By default they must be equal bit for bit.",
        type=float,
    ),
    option("--top", "N", "Show only the N tensors with the largest relative difference.", type=int),
    shared.AT,
    shared.AS_IS,
    shared.OPTIMIZER_NAMES,
    *shared.HINTS,
    *shared.VIEWS,
    shared.JSON,
    examples=[
        "reshard diff run/step-900 whole.pt",
        "reshard diff run/step-800 run/step-900 --only model --top 5",
        "reshard diff run/step-900 model.safetensors --only model --atol 0.01",
    ],
)
def diff(a: str, b: str, as_json: bool, **given: Any) -> None:
    """Compare two checkpoints by tensor name, whatever their formats.

    A and B are each a file, a folder, a quoted glob of per-rank files, or a URL.
    """
    from reshard.cli import reports

    options = arguments.parsed(given)
    with terminal.progress("comparing") as progress:
        found = reshard.diff(a, b, progress=progress, **options)
    facts = {"equal": found.equal, **asdict(found)}
    for row in facts["differences"]:
        row |= {key: "inf" for key in ("largest", "relative") if row[key] == math.inf}
    terminal.report(as_json, facts, reports.comparison(found), FINE if found.equal else FOUND)


@verb(
    argument("sources", "SRC..."),
    switch("--finite", "Also look for NaN and infinity."),
    shared.STEP,
    *shared.HINTS,
    shared.JSON,
    examples=["reshard verify run/step-*", "reshard verify last.ckpt --finite"],
)
def verify(sources: Sequence[str], as_json: bool, **given: Any) -> None:
    """Check for missing shards, short files and bad checksums.

    Each SRC is a file, a folder, a quoted glob of per-rank files, or a URL.
    """
    from reshard.cli import reports

    options, each = arguments.parsed(given), []
    for source in sources:
        try:
            with terminal.progress("verifying") as progress:
                found = reshard.verify(source, progress=progress, **options)
        except ReshardError as error:
            terminal.complain(error)
            continue
        each.append({"path": secrecy.shown(source), "ok": found.ok, **asdict(found)})
        if not as_json:
            terminal.say(reports.verification(found, _checked(source, options.get("step"))))
    if len(each) < len(sources):
        raise SystemExit(FAILED)
    facts: dict[str, Any] = {"ok": all(one["ok"] for one in each)}
    facts |= {key: [text for one in each for text in one[key]] for key in ("problems", "notes")}
    facts |= {key: sum(one[key] for one in each) for key in ("checked_bytes", "unchecked_bytes")}
    terminal.report(as_json, facts | {"sources": each}, (), FINE if facts["ok"] else FOUND)


def _checked(source: str, step: object) -> str:
    """A run stands for one of its steps, so the verdict must not seem to cover them all."""
    from reshard.offline import steps
    from reshard.storage.locating import locate

    if step is None and not steps.is_run(locate(source)):
        return secrecy.shown(source)
    return f"{secrecy.shown(source)}, {'newest step' if step is None else f'step {step}'}"
