"""Every benchmark in turn, each printing its table of docs/performance.md.

python benchmarks/run.py [NAME ...]

Checkpoints go to the temporary folder, which TMPDIR chooses. It needs 30 GB there.
"""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
BENCHMARKS = [
    "training",
    "scale",
    "connections",
    "growth",
    "object_store",
    "per_rank_files",
    "plain_values",
    "command_line",
    "zero3_export",
    "experts",
    "live_weights",
]

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        print(f"\n## {name}\n", flush=True)
        subprocess.run([sys.executable, HERE / f"{name}.py"], check=True)
