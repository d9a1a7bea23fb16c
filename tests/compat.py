"""Check reshard against other releases, each in an environment of its own.

  oldest       the whole suite, on the oldest torch that reshard supports
  2.9 to 2.12  the tests that depend on torch's release, on the last patch of that one
  newest       the whole suite, on the newest torch; its stock DCP reads reshard's files there
  floor        the lowest release of each dependency, and stock DCP of torch 2.4 as the reader

Outside the CPU index, each torch is a download of several gigabytes.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
PROJECT = (REPOSITORY / "pyproject.toml").read_text()
OLDEST = re.search(r'"torch>=([\d.]+)"', PROJECT)[1]
_REQUIRED = re.search(r"dependencies = \[(.*?)\n\]", PROJECT, re.DOTALL)[1]
FLOOR = [f"{name}=={release}" for name, release in re.findall(r'"([\w-]+)>=([\d.]+)', _REQUIRED)]

_WITHOUT_TRAINING = ["tests/formats/test_corpus.py", "tests/offline/test_corpus.py", "tests/core"]
# What touches torch's internals, its layouts, its optimizers, its casts or its file formats.
_BY_RELEASE = [
    "tests/core/test_casts.py",
    "tests/formats/dcp/test_stock_dcp.py",
    "tests/formats/dcp/test_stock_reader.py",
    "tests/formats/rank_files/test_flat.py",
    "tests/formats/torch_save/test_torch_save.py",
    "tests/integrations/test_storage_reader.py",
    "tests/training/layouts",
    "tests/training/loading/test_optimizers.py",
    "tests/training/saving",
    "tests/training/subclasses",
    "tests/training/test_data_position.py",
    "tests/training/test_preemption.py",
]
_BETWEEN = ("2.9", "2.10", "2.11", "2.12")
CHECKS = {
    "oldest": (f"torch=={OLDEST}.0", ["-e", ".[dev]"], []),
    **{minor: (f"torch=={minor}.*", ["-e", ".[dev]"], _BY_RELEASE) for minor in _BETWEEN},
    "newest": ("torch", ["-e", ".[dev]"], []),
    "floor": (
        "torch==2.4.1",
        ["-e", ".", "pytest", "safetensors", *FLOOR],
        ["tests/formats/dcp/test_stock_reader.py", *_WITHOUT_TRAINING],
    ),
}


def check(name, folder, reuse):
    torch, packages, tests = CHECKS[name]
    python = folder.resolve() / name / "bin/python"
    if not reuse:
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    for wanted in [["--no-deps", "-e", "."]] if reuse else [["--upgrade", torch], packages]:
        subprocess.run([python, "-m", "pip", "install", "-q", *wanted], cwd=REPOSITORY, check=True)
    # The newest torchao needs a recent torch, and transformers imports it wherever it is installed.
    if subprocess.run([python, "-c", "import torchao"], capture_output=True).returncode:
        subprocess.run([python, "-m", "pip", "uninstall", "-qy", "torchao"], check=True)
    release = [python, "-c", "import torch; print(torch.__version__, end='')"]
    print(f"{name}: torch {subprocess.check_output(release, text=True)}", flush=True)
    # Without bytecode, each process that the tests start would compile what it imports.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [python, "-m", "pytest", "-q", *tests]
    return subprocess.run(command, cwd=REPOSITORY, env=environment).returncode


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="the checks to run; all by default")
    parser.add_argument("--folder", type=Path, default=REPOSITORY / "runs/compat")
    parser.add_argument(
        "--reuse", action="store_true", help="install only reshard into FOLDER/NAME"
    )
    given = parser.parse_args()
    if unknown := set(given.names) - set(CHECKS):
        parser.error(f"there is no check {min(unknown)}; choose from {', '.join(CHECKS)}")
    failed = [name for name in given.names or CHECKS if check(name, given.folder, given.reuse)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
