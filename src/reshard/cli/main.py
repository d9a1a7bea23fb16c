"""The `reshard` command: its entry point, its exit statuses, and what it does when interrupted."""

from __future__ import annotations

import gc
import io
import os
import signal
import sys
import traceback
import warnings
from typing import NoReturn

from reshard.cli import terminal
from reshard.cli.commands import app
from reshard.cli.terminal import FAILED
from reshard.core import secrecy
from reshard.core.errors import ReshardError


def main() -> NoReturn:
    # Nothing here multiplies matrices, and starting these threads is a tenth of a short command.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A stream that the shell has closed (`>&-`) is None.
    sys.stdout, sys.stderr = sys.stdout or io.StringIO(), sys.stderr or io.StringIO()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"reshard: warning: {message}\n"
    terminal.stop_on(signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    status = run(sys.argv[1:])
    gc.freeze()  # or leaving would first walk every object of a large index
    sys.exit(status)


def run(arguments: list[str]) -> int:
    """Carry out a command line, and return its exit status."""
    try:
        app(arguments, prog_name="reshard")
    except SystemExit as leaving:
        return int(leaving.code or 0)
    except terminal.Stopped as stopped:
        print("reshard: stopped.", file=sys.stderr)
        return 128 + stopped.number
    except ReshardError as error:
        terminal.complain(error)
    except Exception:
        print(secrecy.redacted(traceback.format_exc()), end="", file=sys.stderr)
        print("reshard: this is a fault in reshard. Please report it.", file=sys.stderr)
    return FAILED
