"""Running the `reshard` command: in this process, or in a real one that cannot import torch."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from reshard.cli.main import run

NO_TORCH = "import sys; sys.modules['torch'] = None\n"
MAIN = "import runpy; runpy.run_module('reshard', run_name='__main__')"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def command(*arguments, status=0):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        outcome = Outcome(run(list(map(str, arguments))), out.getvalue(), err.getvalue())
    return _checked(outcome, status)


def argv(*arguments, prelude=""):
    return [sys.executable, "-c", NO_TORCH + prelude + MAIN, *map(str, arguments)]


def process(*arguments, status=0, prelude="", environment=None):
    env = os.environ | (environment or {})
    done = subprocess.run(
        argv(*arguments, prelude=prelude), capture_output=True, text=True, env=env
    )
    return _checked(Outcome(done.returncode, done.stdout, done.stderr), status)


def _checked(outcome, status):
    assert outcome.status == status and "Traceback" not in outcome.err, outcome
    return outcome


def files(folder):
    """All that is under a folder, hidden files included: a file's bytes, or None for a folder."""
    found = sorted(Path(folder).rglob("*"))
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in found}


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 0x10
    file.write_bytes(data)
