"""The command line: its verbs, in the order of the help."""

from __future__ import annotations

from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperGroup

import reshard
from reshard.cli import options, reading, terminal, writing
from reshard.core import secrecy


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


def _version(asked: bool) -> None:
    if asked:
        terminal.say([f"reshard {reshard.__version__}"])
        raise typer.Exit


@app.callback(
    epilog=options.examples(
        "reshard ls run --stats",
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
    """Look into, convert, compare, check, copy and slim PyTorch checkpoints, without torch.

    Exit status: 0 fine, 1 differences or damage found, 2 could not do it.
    """


for verb in (
    reading.ls,
    reading.inspect,
    writing.convert,
    writing.average,
    reading.diff,
    reading.verify,
    writing.cp,
    writing.drop,
):
    app.command(epilog=options.EPILOGS[verb])(verb)
