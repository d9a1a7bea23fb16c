"""The options that several verbs share, and the examples in their help."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

Verb = TypeVar("Verb", bound=Callable[..., None])

#: The end of each verb's help.
EPILOGS: dict[Callable[..., None], str] = {}


def option(flag: str, value: str | None, help: str) -> Any:
    return Option(flag, metavar=value, help=help, show_default=False)


SOURCE = "A file, a folder, a quoted glob of per-rank files, or a URL."
_AT = "Where the model lies, as in state.ema; or optimizer=PATH."
_MODEL = "A function that returns the model, or (model, optimizer), for files that lack names."
_UNIT = "A module that FSDP1 wrapped: a name, a glob or a class name. Repeatable."
_SPLIT = "How an unmarked tensor-parallel slice was cut. NAME may be a glob. Repeatable."
_DESPITE = "Pass an inferred problem that you know to be a false alarm. Repeatable."
_NAMES = "Whose each optimizer id is: the model's order, or a file with one name a line."
_SPELLING = "Translate to this spelling, such as hf or megatron. stored translates nothing."
_STORED_AS = "The source's spelling, where its files and names leave it open."
_CONFIG = "Take the config here, and for an export the tokenizer."
Source = Annotated[str, Argument(metavar="SRC", help=SOURCE)]
Many = list[str] | None
At = Annotated[Many, option("--at", "PATH", _AT)]
Only = Annotated[Many, option("--only", "NAME", "Only this entry, weight or glob. Repeatable.")]
Drop = Annotated[Many, option("--drop", "NAME", "Not this entry, weight or glob. Repeatable.")]
AsIs = Annotated[bool, option("--as-is", None, "Take the tree and its names as they are stored.")]
Model = Annotated[str | None, option("--model", "PKG.MOD:FACTORY", _MODEL)]
OptimizerNames = Annotated[str | None, option("--optimizer-names", "position|FILE", _NAMES)]
Units = Annotated[Many, option("--unit", "MODULE", _UNIT)]
SplitDims = Annotated[Many, option("--split-dim", "NAME=DIM", _SPLIT)]
Despite = Annotated[Many, option("--despite", "NAME", _DESPITE)]
Spelling = Annotated[str | None, option("--spelling", "NAME", _SPELLING)]
SourceSpelling = Annotated[str | None, option("--source-spelling", "NAME", _STORED_AS)]
ConfigFrom = Annotated[str | None, option("--config-from", "FOLDER", _CONFIG)]
Dequantize = Annotated[bool, option("--dequantize", None, "Undo FP8 or MXFP4 quantisation.")]
Adapter = Annotated[str | None, option("--adapter", "PATH", "Merge this LoRA adapter's folder.")]
To = Annotated[
    str | None,
    option("--to", "dcp|torch|safetensors|hf", "By default DST's suffix, and else dcp."),
]
Dtype = Annotated[
    str | None, option("--dtype", "DTYPE", "Cast floating-point weights: bf16, fp16, ...")
]
MaxShardSize = Annotated[str | None, option("--max-shard-size", "SIZE", "For hf. By default 5GB.")]
MaxMemory = Annotated[
    str | None, option("--max-memory", "SIZE", "Tensor data held at once. By default 128MiB.")
]
Force = Annotated[bool, option("--force", None, "Replace what is at DST.")]
Step = Annotated[str | None, option("--step", "N|best", "Of a run. By default the newest.")]
Json = Annotated[bool, option("--json", None, "Print the result as JSON.")]


def examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def used_as(*lines: str) -> Callable[[Verb], Verb]:
    def note(verb: Verb) -> Verb:
        EPILOGS[verb] = examples(*lines)
        return verb

    return note
