"""Timing whole processes, for the benchmarks of the command line."""

import compileall
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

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
