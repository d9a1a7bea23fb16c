"""The verbs that write. Each imports what it needs only when it runs."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument

import reshard
from reshard.cli import arguments, terminal
from reshard.cli.options import (
    Adapter,
    AsIs,
    At,
    ConfigFrom,
    Dequantize,
    Despite,
    Drop,
    Dtype,
    Force,
    Json,
    Many,
    MaxMemory,
    MaxShardSize,
    Model,
    Only,
    OptimizerNames,
    Source,
    SourceSpelling,
    Spelling,
    SplitDims,
    Step,
    To,
    Units,
    option,
    used_as,
)
from reshard.core import secrecy


@used_as(
    "reshard convert run/step-900 model.safetensors --dtype bf16",
    "reshard convert run/step-900 export --to hf --config-from base-model",
    "reshard convert run/step-900 whole.pt",
    "reshard convert old.pt run/step-0 --model train:build",
    "torchrun --nproc-per-node 8 -m reshard convert global_step900 run/step-900",
)
def convert(
    source: Source,
    dest: Annotated[str, Argument(metavar="DST", help="A path or a URL.")],
    to: To = None,
    step: Step = None,
    at: At = None,
    only: Only = None,
    drop: Drop = None,
    flat: Annotated[bool, option("--flat", None, "The model alone, with no nesting.")] = False,
    as_is: AsIs = False,
    rename: Annotated[
        Many,
        option("--rename", "OLD=NEW", "Replace leading segments, or re:PATTERN=NEW. Repeatable."),
    ] = None,
    dtype: Dtype = None,
    optimizer_keys: Annotated[
        str | None, option("--optimizer-keys", "names|ids", "By default, names where known.")
    ] = None,
    model: Model = None,
    optimizer_names: OptimizerNames = None,
    units: Units = None,
    split_dims: SplitDims = None,
    despite: Despite = None,
    replicas: Annotated[
        str, option("--replicas", "equal|first", "first: the lowest rank's copy of what differs.")
    ] = "equal",
    spelling: Spelling = None,
    source_spelling: SourceSpelling = None,
    config_from: ConfigFrom = None,
    dequantize: Dequantize = False,
    adapter: Adapter = None,
    max_shard_size: MaxShardSize = None,
    max_memory: MaxMemory = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a checkpoint in another format."""
    options: dict[str, Any] = {"max_shard_size": max_shard_size, "max_memory": max_memory}
    options |= {"to": to, "at": arguments.at(at), "rename": arguments.rename(rename)}
    options |= arguments.hints(model, units, split_dims, despite)
    options |= {"optimizer_keys": optimizer_keys, "replicas": replicas}
    options["optimizer_names"] = arguments.optimizer_names(optimizer_names)
    options.update(spelling=spelling, source_spelling=source_spelling, config_from=config_from)
    options.update(dequantize=dequantize, adapter=adapter, step=arguments.step(step))
    options.update(only=only or None, drop=drop, flat=flat, as_is=as_is, dtype=dtype, force=force)
    _write(source, dest, as_json, **options)


def _write(source: object, dest: str, as_json: bool, **options: Any) -> None:
    from reshard.cli import launch, reports

    given = {key: value for key, value in options.items() if value is not None}
    with launch.team() as team, terminal.progress("converting", team.rank == 0) as progress:
        done = reshard.convert(source, dest, progress=progress, _team=team, **given)
    if team.rank == 0:
        terminal.report(as_json, asdict(done), reports.conversion(done, secrecy.shown(dest)))


@used_as(
    "reshard average run/step-800 run/step-900 mean.safetensors",
    "reshard average run export --last 5 --to hf",
)
def average(
    sources: Annotated[list[str], Argument(metavar="SRC...", help="Checkpoints, or one run.")],
    dest: Annotated[str, Argument(metavar="DST", help="A path or a URL.")],
    last: Annotated[int | None, option("--last", "N", "The newest N steps of the run.")] = None,
    weights: Annotated[
        list[float] | None, option("--weight", "X", "How much a source counts. One for each.")
    ] = None,
    at: At = None,
    despite: Despite = None,
    to: To = None,
    dtype: Dtype = None,
    config_from: ConfigFrom = None,
    max_shard_size: MaxShardSize = None,
    max_memory: MaxMemory = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write the mean of several checkpoints' weights."""
    given = sources[0] if len(sources) == 1 else sources
    mean = reshard.average(given, weights or None, last=last, at=arguments.at(at), despite=despite)
    limits = {"max_shard_size": max_shard_size, "max_memory": max_memory}
    _write(mean, dest, as_json, to=to, dtype=dtype, config_from=config_from, force=force, **limits)


@used_as(
    "reshard cp run/step-900 s3://bucket/run/step-900",
    "reshard cp s3://bucket/run run",
    "reshard cp run best --step best",
)
def cp(
    source: Source,
    dest: Annotated[str, Argument(metavar="DST", help="The copy's own path or URL.")],
    step: Annotated[str | None, option("--step", "N|best", "Only this step of a run.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Copy a checkpoint or a run byte for byte, checked. Run it again to go on."""
    from reshard.cli import reports

    with terminal.progress("copying") as progress:
        done = reshard.cp(source, dest, step=arguments.step(step), force=force, progress=progress)
    terminal.report(as_json, asdict(done), reports.copy(done, secrecy.shown(dest)))


@used_as("reshard drop run/step-900 optimizer")
def drop(
    source: Annotated[str, Argument(metavar="SRC", help="A path or a URL.")],
    entries: Annotated[list[str], Argument(metavar="ENTRY", help="As `inspect` names them.")],
    despite: Despite = None,
    as_json: Json = False,
) -> None:
    """Remove entries in place, atomically, and free their space."""
    from reshard.core import sizes

    freed = reshard.drop(source, *entries, despite=despite)
    line = (
        f"{secrecy.shown(source)}: dropped {', '.join(entries)}, which freed {sizes.shown(freed)}."
    )
    terminal.report(as_json, {"freed_bytes": freed}, [line])
