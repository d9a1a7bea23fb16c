"""Check reshard against other releases, each in an environment of its own under runs/compat.

python tests/compat.py [oldest] [newest] [floor]

  oldest  the whole suite, on the oldest torch that reshard supports
  newest  the whole suite, on the newest torch; its stock DCP reads reshard's files there
  floor   the lowest release of each dependency, and stock DCP of torch 2.4 as the reader

Outside the CPU index, each torch is a download of several gigabytes.
"""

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
CHECKS = {
    "oldest": (f"torch=={OLDEST}.0", ["-e", ".[dev]"], []),
    "newest": ("torch", ["-e", ".[dev]"], []),
    "floor": (
        "torch==2.4.1",
        ["-e", ".", "pytest", "safetensors", *FLOOR],
        ["tests/formats/dcp/test_stock_reader.py", *_WITHOUT_TRAINING],
    ),
}


def check(name):
    torch, packages, tests = CHECKS[name]
    python = REPOSITORY / "runs/compat" / name / "bin/python"
    subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    for wanted in (["--upgrade", torch], packages):
        subprocess.run([python, "-m", "pip", "install", "-q", *wanted], cwd=REPOSITORY, check=True)
    release = [python, "-c", "import torch; print(torch.__version__, end='')"]
    print(f"{name}: torch {subprocess.check_output(release, text=True)}", flush=True)
    return subprocess.run([python, "-m", "pytest", "-q", *tests], cwd=REPOSITORY).returncode


if __name__ == "__main__":
    failed = [name for name in sys.argv[1:] or CHECKS if check(name)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
