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
STEP = option("--step", "N|best", "Of a run. By default the newest.")
AT = repeatable("--at", "PATH", "Where the model lies, as in state.ema; or optimizer=PATH.")
ONLY = repeatable("--only", "NAME", "Only this entry, weight or glob.")
DROP = repeatable("--drop", "NAME", "Not this entry, weight or glob.")
AS_IS = switch("--as-is", "Take the tree and its names as they are stored.")
OPTIMIZER_NAMES = option(
    "--optimizer-names",
    "position|FILE",
    "Whose each optimizer id is: the model's order, or a file with one name a line.",
)
DESPITE = repeatable(
    "--despite", "NAME", "Pass an inferred problem that you know to be a false alarm."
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
        "How an unmarked tensor-parallel slice was cut. NAME may be a glob.",
    ),
    DESPITE,
)
CONFIG_FROM = option(
    "--config-from", "FOLDER", "Take the config here, and for an export the tokenizer."
)
#: For another view of the weights than the stored one.
VIEWS = (
    option(
        "--spelling",
        "NAME",
        "Translate to this spelling, such as hf or megatron. stored translates nothing.",
    ),
    option(
        "--source-spelling",
        "NAME",
        "The source's spelling, where its files and names leave it open.",
    ),
    CONFIG_FROM,
    switch("--dequantize", "Turn quantised weights into the values that they stand for."),
    option("--adapter", "PATH", "Merge this LoRA adapter's folder."),
)
TO = option("--to", "dcp|torch|safetensors|hf", "By default DST's suffix, and else dcp.")
DTYPE = option("--dtype", "DTYPE", "Cast floating-point weights: bf16, fp16, ...")
SIZES = (
    option("--max-shard-size", "SIZE", "For hf. By default 5GB."),
    option("--max-memory", "SIZE", "Tensor data held at once. By default 128MiB."),
)
FORCE = switch("--force", "Replace what is at DST.")
JSON = switch("--json as_json", "Print the result as JSON.")
