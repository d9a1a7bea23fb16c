"""Timing whole processes, for the benchmarks of the command line."""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
from functools import cache
from pathlib import Path

RESHARD = [sys.executable, "-m", "reshard"]
Samples = list[tuple[float, ...]]
# A process inherits its parent's peak memory, so a small one starts the one that is measured.
_METER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
seconds, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
print(seconds, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6)
"""


@cache
def _compile():
    """pip compiles what it installs, such as the peers, but leaves a checkout as it is."""
    compileall.compile_dir(Path(__file__).resolve().parents[1] / "src", quiet=1)


def measure(command, environment=None):
    """Seconds, CPU seconds and peak resident megabytes."""
    _compile()
    os.sync()  # none pays for what another left unwritten
    meter = [sys.executable, "-S", "-c", _METER, *command]
    done = subprocess.run(meter, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr}")
    return tuple(map(float, done.stdout.split()))


def alternate(commands: dict[str, list], out: Path, repeats: int) -> dict[str, Samples]:
    samples: dict[str, Samples] = {name: [] for name in commands}
    for _ in range(repeats + 1):  # the first round warms the caches
        for name, command in commands.items():
            shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
            samples[name].append(measure(command))
    return {name: taken[1:] for name, taken in samples.items()}


def median(samples: Samples) -> float:
    return statistics.median(seconds for seconds, *_ in samples)


def rows_of(task: str, samples: dict[str, Samples]) -> list[list[str]]:
    """The first tool is torch's, if there are several."""
    rows, baseline = [], None
    for tool, taken in samples.items():
        seconds, cpu, megabytes = zip(*taken)
        middle = median(taken)
        baseline = baseline or middle
        figures = [f"{middle:.2f}", f"{min(seconds):.2f} to {max(seconds):.2f}"]
        figures += [f"{statistics.median(cpu):.2f}", f"{max(megabytes):.0f}"]
        rows.append([task, tool, *figures, f"{baseline / middle:.1f}" if len(samples) > 1 else ""])
    return rows


def table(rows: list[list[str]]) -> str:
    lines = ["| task | tool | median s | range | CPU s | peak MB | times as fast as torch |"]
    lines += ["|---|---|--:|--:|--:|--:|--:|", *(f"| {' | '.join(row)} |" for row in rows)]
    return "\n".join(lines)
