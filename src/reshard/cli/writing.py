"""The verbs that write. Each imports what it needs only when it runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import reshard
from reshard.cli import arguments, terminal
from reshard.cli import options as shared
from reshard.cli.options import argument, option, repeatable, switch, verb
from reshard.core import secrecy


@verb(
    shared.SOURCE,
    shared.DEST,
    shared.TO,
    shared.STEP,
    shared.AT,
    shared.ONLY,
    shared.DROP,
    switch("--flat", "Write the model's state dict alone, and not under the key model."),
    shared.AS_IS,
    repeatable(
        "--rename",
        "OLD=NEW",
        "Replace the prefix OLD of weight names. re:PATTERN=NEW substitutes a regular expression.",
    ),
    shared.DTYPE,
    option(
        "--optimizer-keys",
        "names|ids",
        "Key the optimizer's state by parameter name or by id. By default by name, where the names "
        "are known.",
    ),
    shared.OPTIMIZER_NAMES,
    *shared.HINTS,
    option(
        "--replicas",
        "equal|first",
        "first takes the lowest rank's copy of tensors that differ between ranks.",
    ),
    *shared.VIEWS,
    *shared.SIZES,
    shared.FORCE,
    shared.JSON,
    examples=[
        "reshard convert run/step-900 model.safetensors --dtype bf16",
        "reshard convert run/step-900 export --to hf --config-from base-model",
        "reshard convert run/step-900 whole.pt",
        "reshard convert old.pt run/step-0 --model train:build",
        "torchrun --nproc-per-node 8 -m reshard convert global_step900 run/step-900",
    ],
)
def convert(source: str, dest: str, as_json: bool, **given: Any) -> None:
    """Write a checkpoint in another format.

    SRC is a file, a folder, a quoted glob of per-rank files, or a URL. DST is a path or a URL.
    """
    _write(source, dest, as_json, arguments.parsed(given))


def _write(source: object, dest: str, as_json: bool, options: dict[str, Any]) -> None:
    from reshard.cli import launch, reports

    with launch.team() as team, terminal.progress("converting", team.rank == 0) as progress:
        done = reshard.convert(source, dest, progress=progress, _team=team, **options)
    if team.rank == 0:
        terminal.report(as_json, asdict(done), reports.conversion(done, secrecy.shown(dest)))


@verb(
    argument("sources", "SRC..."),
    shared.DEST,
    option("--last", "N", "Average the newest N steps of the run SRC.", type=int),
    repeatable(
        "--weight weights",
        "X",
        "How much a source counts. Give one for each source, in order.",
        type=float,
    ),
    shared.AT,
    shared.DESPITE,
    shared.TO,
    shared.DTYPE,
    shared.CONFIG_FROM,
    *shared.SIZES,
    shared.FORCE,
    shared.JSON,
    examples=[
        "reshard average run/step-800 run/step-900 mean.safetensors",
        "reshard average run export --last 5 --to hf",
    ],
)
def average(sources: Sequence[str], dest: str, as_json: bool, **given: Any) -> None:
    """Write the mean of several checkpoints' weights.

    SRC is several checkpoints, or one run. DST is a path or a URL.
    """
    options = arguments.parsed(given)
    own = {key: options.pop(key, None) for key in ("weights", "last", "at", "despite")}
    mean = reshard.average(sources[0] if len(sources) == 1 else list(sources), **own)
    _write(mean, dest, as_json, options)


@verb(
    shared.SOURCE,
    shared.DEST,
    option("--step", "N|best", "Copy only this step of a run."),
    shared.FORCE,
    shared.JSON,
    examples=[
        "reshard cp run/step-900 s3://bucket/run/step-900",
        "reshard cp s3://bucket/run run",
        "reshard cp run best --step best",
    ],
)
def cp(source: str, dest: str, as_json: bool, **given: Any) -> None:
    """Copy a checkpoint or a run byte for byte, and check the copy.

    SRC and DST are paths or URLs. DST is the name of the copy, but a single file goes inside DST if
    that is a folder. After an interruption, run the command again to continue.
    """
    from reshard.cli import reports

    with terminal.progress("copying") as progress:
        done = reshard.cp(source, dest, progress=progress, **arguments.parsed(given))
    terminal.report(as_json, asdict(done), reports.copy(done, secrecy.shown(dest)))


@verb(
    shared.SOURCE,
    argument("entries", "ENTRY..."),
    shared.DESPITE,
    shared.JSON,
    examples=["reshard drop run/step-900 optimizer"],
)
def drop(source: str, entries: Sequence[str], as_json: bool, **given: Any) -> None:
    """Remove entries in place, atomically, and free their space.

    SRC is a path or a URL. Each ENTRY is named as `inspect` shows it.
    """
    from reshard.core import sizes

    freed = reshard.drop(source, *entries, **arguments.parsed(given))
    line = (
        f"{secrecy.shown(source)}: dropped {', '.join(entries)}, which freed {sizes.shown(freed)}."
    )
    terminal.report(as_json, {"freed_bytes": freed}, [line])
