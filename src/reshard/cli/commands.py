"""The verbs and their options. Each imports what it needs only when it runs."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import asdict
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperGroup

import reshard
from reshard.cli import arguments, terminal
from reshard.cli.terminal import FINE, FOUND
from reshard.core import secrecy
from reshard.core.errors import DamageError


class _Verbs(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A usage error quotes the argument, which may be a URL."""
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = secrecy.redacted(message)
            raise


app = typer.Typer(
    cls=_Verbs,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _option(flag: str, value: str | None, help: str) -> Any:
    return Option(flag, metavar=value, help=help, show_default=False)


_SOURCE = "A file, a folder, a quoted glob of per-rank files, or a URL."
_AT = "Where the model lies, as in state.ema; or optimizer=PATH."
_MODEL = "A function that returns the model, or (model, optimizer), for files that lack names."
_UNIT = "A module that FSDP1 wrapped: a name, a glob or a class name. Repeatable."
_SPLIT = "How an unmarked tensor-parallel slice was cut. NAME may be a glob. Repeatable."
_DESPITE = "Pass an inferred problem that you know to be a false alarm. Repeatable."
_NAMES = "Whose each optimizer id is: the model's order, or a file with one name a line."
_SPELLING = "Translate to this spelling, such as hf or megatron. stored translates nothing."
_STORED_AS = "The source's spelling, where its files and names leave it open."
_CONFIG = "Take the config here, and for an export the tokenizer."
Source = Annotated[str, Argument(metavar="SRC", help=_SOURCE)]
Many = list[str] | None
At = Annotated[Many, _option("--at", "PATH", _AT)]
Only = Annotated[Many, _option("--only", "NAME", "Only this entry, weight or glob. Repeatable.")]
Drop = Annotated[Many, _option("--drop", "NAME", "Not this entry, weight or glob. Repeatable.")]
AsIs = Annotated[bool, _option("--as-is", None, "Take the tree and its names as they are stored.")]
Model = Annotated[str | None, _option("--model", "PKG.MOD:FACTORY", _MODEL)]
OptimizerNames = Annotated[str | None, _option("--optimizer-names", "position|FILE", _NAMES)]
Units = Annotated[Many, _option("--unit", "MODULE", _UNIT)]
SplitDims = Annotated[Many, _option("--split-dim", "NAME=DIM", _SPLIT)]
Despite = Annotated[Many, _option("--despite", "NAME", _DESPITE)]
Spelling = Annotated[str | None, _option("--spelling", "NAME", _SPELLING)]
SourceSpelling = Annotated[str | None, _option("--source-spelling", "NAME", _STORED_AS)]
ConfigFrom = Annotated[str | None, _option("--config-from", "FOLDER", _CONFIG)]
Dequantize = Annotated[bool, _option("--dequantize", None, "Undo FP8 or MXFP4 quantisation.")]
Adapter = Annotated[str | None, _option("--adapter", "PATH", "Merge this LoRA adapter's folder.")]
To = Annotated[
    str | None,
    _option("--to", "dcp|torch|safetensors|hf", "By default DST's suffix, and else dcp."),
]
Dtype = Annotated[
    str | None, _option("--dtype", "DTYPE", "Cast floating-point weights: bf16, fp16, ...")
]
MaxShardSize = Annotated[str | None, _option("--max-shard-size", "SIZE", "For hf. By default 5GB.")]
MaxMemory = Annotated[
    str | None, _option("--max-memory", "SIZE", "Tensor data held at once. By default 128MiB.")
]
Force = Annotated[bool, _option("--force", None, "Replace what is at DST.")]
Step = Annotated[str | None, _option("--step", "N|best", "Of a run. By default the newest.")]
Json = Annotated[bool, _option("--json", None, "Print the result as JSON.")]


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def _version(asked: bool) -> None:
    if asked:
        terminal.say([f"reshard {reshard.__version__}"])
        raise typer.Exit


@app.callback(
    epilog=_examples(
        "reshard inspect run/step-900",
        "reshard convert run/step-900 model.safetensors --dtype bf16",
        "reshard diff run/step-900 model.safetensors --only model --atol 0.01",
    )
)
def _root(
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Look into, convert, compare, check and slim PyTorch checkpoints, without torch.

    Exit status: 0 fine, 1 differences or damage found, 2 could not do it.
    """


@app.command(
    epilog=_examples(
        "reshard inspect run/step-900",
        "reshard inspect run/step-900 'layers.0.*'",
        "reshard inspect s3://bucket/step-900 --json",
    )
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


@app.command(
    epilog=_examples(
        "reshard convert run/step-900 model.safetensors --dtype bf16",
        "reshard convert run/step-900 export --to hf --config-from base-model",
        "reshard convert run/step-900 whole.pt",
        "reshard convert old.pt run/step-0 --model train:build",
        "torchrun --nproc-per-node 8 -m reshard convert global_step900 run/step-900",
    )
)
def convert(
    source: Source,
    dest: Annotated[str, Argument(metavar="DST", help="A path or a URL.")],
    to: To = None,
    step: Step = None,
    at: At = None,
    only: Only = None,
    drop: Drop = None,
    flat: Annotated[bool, _option("--flat", None, "The model alone, with no nesting.")] = False,
    as_is: AsIs = False,
    rename: Annotated[
        Many,
        _option("--rename", "OLD=NEW", "Replace leading segments, or re:PATTERN=NEW. Repeatable."),
    ] = None,
    dtype: Dtype = None,
    optimizer_keys: Annotated[
        str | None, _option("--optimizer-keys", "names|ids", "By default, names where known.")
    ] = None,
    model: Model = None,
    optimizer_names: OptimizerNames = None,
    units: Units = None,
    split_dims: SplitDims = None,
    despite: Despite = None,
    replicas: Annotated[
        str, _option("--replicas", "equal|first", "first: the lowest rank's copy of what differs.")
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
        _report(as_json, asdict(done), reports.conversion(done, secrecy.shown(dest)))


@app.command(
    epilog=_examples(
        "reshard average run/step-800 run/step-900 mean.safetensors",
        "reshard average run export --last 5 --to hf",
    )
)
def average(
    sources: Annotated[list[str], Argument(metavar="SRC...", help="Checkpoints, or one run.")],
    dest: Annotated[str, Argument(metavar="DST", help="A path or a URL.")],
    last: Annotated[int | None, _option("--last", "N", "The newest N steps of the run.")] = None,
    weights: Annotated[
        list[float] | None, _option("--weight", "X", "How much a source counts. One for each.")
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


@app.command(
    epilog=_examples(
        "reshard diff run/step-900 whole.pt",
        "reshard diff run/step-900 model.safetensors --only model --atol 0.01",
    )
)
def diff(
    a: Annotated[str, Argument(metavar="A", help=_SOURCE)],
    b: Annotated[str, Argument(metavar="B", help="The other checkpoint.")],
    step: Step = None,
    only: Only = None,
    drop: Drop = None,
    atol: Annotated[
        float | None, _option("--atol", "X", "Accept numbers this close. By default, bits count.")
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
    _report(as_json, facts, reports.comparison(found), FINE if found.equal else FOUND)


@app.command(epilog=_examples("reshard verify run/step-900", "reshard verify last.ckpt --finite"))
def verify(
    source: Source,
    finite: Annotated[bool, _option("--finite", None, "Also look for NaN and infinity.")] = False,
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
    _report(as_json, facts, lines, FINE if found.ok else FOUND)


@app.command(epilog=_examples("reshard drop run/step-900 optimizer"))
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
    _report(as_json, {"freed_bytes": freed}, [line])


def _report(as_json: bool, facts: dict[str, Any], lines: Iterable[str], status: int = FINE) -> None:
    if as_json:
        terminal.say_json(facts)
    else:
        terminal.say(lines)
    raise typer.Exit(status)
