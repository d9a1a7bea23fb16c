"""The options that several verbs share, and how a function becomes a verb."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

#: Adds an argument or an option to a verb.
Parameter = Callable[[Any], Any]


def verb(*parameters: Parameter, examples: list[str]) -> Callable[[Callable], click.Command]:
    """The function's docstring is the help, which lists the parameters in this order."""

    def made(function: Callable) -> click.Command:
        for parameter in reversed(parameters):
            function = parameter(function)
        return click.command(epilog=epilog(examples))(function)

    return made


def epilog(examples: list[str]) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in examples)


def argument(name: str, shown: str) -> Parameter:
    """`shown` says how many it takes: SRC, SRC... or [SRC]..."""
    nargs = -1 if shown.endswith("...") else 1
    return click.argument(name, metavar=shown, nargs=nargs, required=not shown.startswith("["))


def option(flags: str, value: str, help: str, **more: Any) -> Parameter:
    """`flags` may go on with the name of the Python argument."""
    return click.option(*flags.split(), metavar=value, help=help, **more)


def repeatable(flags: str, value: str, help: str, **more: Any) -> Parameter:
    return option(flags, value, f"{help} Repeatable.", multiple=True, **more)


def switch(flags: str, help: str) -> Parameter:
    return click.option(*flags.split(), is_flag=True, help=help)


SOURCE, DEST = argument("source", "SRC"), argument("dest", "DST")
STEP = option(
    "--step",
    "N|best",
    "Which step to read, if the source is a run's folder. By default the newest.",
)
AT = repeatable(
    "--at",
    "PATH",
    "Where the model is in the checkpoint, as in state.ema. optimizer=PATH chooses the optimizer.",
)
ONLY = repeatable("--only", "NAME", "Keep only this entry, weight or glob.")
DROP = repeatable("--drop", "NAME", "Leave out this entry, weight or glob.")
AS_IS = switch("--as-is", "Take the entries and their names exactly as they are stored.")
OPTIMIZER_NAMES = option(
    "--optimizer-names",
    "position|FILE",
    "For optimizer state that is keyed by id. FILE has the stored name of each parameter, one a "
    "line, in the order of the saved groups. position says that the parameters of --model are "
    "still in the saved order.",
)
DESPITE = repeatable(
    "--despite",
    "NAME",
    "Go on despite a suspected problem that you know to be a false alarm. The error gives its "
    "name.",
)
#: For files that do not describe themselves.
HINTS = (
    option(
        "--model",
        "PKG.MOD:FACTORY",
        "A function that returns the model, or (model, optimizer), for files that lack names.",
    ),
    repeatable(
        "--unit units", "MODULE", "A module that FSDP1 wrapped: a name, a glob or a class name."
    ),
    repeatable(
        "--split-dim split_dims",
        "NAME=DIM",
        "For per-rank files of tensor-parallel slices: the dimension along which NAME was split, "
        "or none. NAME may be a glob.",
    ),
    DESPITE,
)
CONFIG_FROM = option(
    "--config-from",
    "FOLDER",
    "The folder with the model's config.json. An export to hf takes the tokenizer from there too.",
)
#: For another view of the weights than the stored one.
VIEWS = (
    option(
        "--spelling",
        "NAME",
        "Translate to this library's names and layout, such as hf or megatron. stored turns "
        "translation off.",
    ),
    option(
        "--source-spelling",
        "NAME",
        "Which library's names and layout the source has, if its files fit more than one.",
    ),
    CONFIG_FROM,
    switch("--dequantize", "Turn FP8, MXFP4 or torchao's quantised weights into plain floats."),
    option("--adapter", "PATH", "Merge the LoRA adapter in this folder into the weights."),
)
TO = option(
    "--to",
    "dcp|torch|safetensors|hf",
    "The format to write. By default the suffix of DST decides, and no suffix means dcp.",
)
DTYPE = option("--dtype", "DTYPE", "Cast the floating-point weights to this type, such as bf16.")
SIZES = (
    option("--max-shard-size", "SIZE", "The largest file of an export to hf. By default 5GB."),
    option("--max-memory", "SIZE", "The most tensor data to hold at once. By default 128MiB."),
)
FORCE = switch("--force", "Replace what is at DST.")
JSON = switch("--json as_json", "Print the result as JSON.")
