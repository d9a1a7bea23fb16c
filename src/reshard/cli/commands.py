"""The command line: its verbs, in the order of the help."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import click

import reshard
from reshard.cli import options, reading, terminal, writing
from reshard.core import secrecy


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _discreetly():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        with _discreetly():
            return super().invoke(ctx)


@contextmanager
def _discreetly() -> Iterator[None]:
    """A usage error quotes the argument, which may be a URL."""
    try:
        yield
    except click.ClickException as error:
        vars(error)["message"] = secrecy.redacted(error.message)
        raise


def _version(ctx: click.Context, _: click.Parameter, asked: bool) -> None:
    if asked:
        terminal.say([f"reshard {reshard.__version__}"])
        ctx.exit()


@click.group(
    cls=_Verbs,
    commands=[
        reading.ls,
        reading.inspect,
        writing.convert,
        writing.average,
        reading.diff,
        reading.verify,
        writing.cp,
        writing.drop,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=options.epilog(
        [
            "reshard ls run --stats",
            "reshard inspect run/step-900",
            "reshard convert run/step-900 model.safetensors --dtype bf16",
            "reshard diff run/step-900 model.safetensors --only model --atol 0.01",
        ]
    ),
)
@click.option(
    "--version", is_flag=True, callback=_version, is_eager=True, help="Print the version."
)
def app(version: bool) -> None:
    """Inspect, convert, compare, verify and copy PyTorch checkpoints, without torch.

    Exit status: 0 on success, 1 if differences or damage were found, 2 if the command failed.
    """
