"""A dict of 100,000 numbers, as a sampler keeps, beside torch.save and torch.load.

python benchmarks/plain_values.py [--scratch FOLDER]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

import reshard

COUNT, ROUNDS = 100_000, 9
DICTS = {
    "text to integers": {f"sample-{n}": n for n in range(COUNT)},
    "integers to floats": {n: n / 7 for n in range(COUNT)},
}


def ratio(ours, theirs):
    """The two take turns, so that a busy machine slows both."""
    seconds = {ours: [], theirs: []}
    for _ in range(ROUNDS):
        for call, taken in seconds.items():
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    own, peer = map(statistics.median, seconds.values())
    return f"{own:.3f} s, {own / peer:.1f}x"


def row(name, values, scratch):
    folder, file, state = scratch / "checkpoint", scratch / "peer.pt", {"seen": values}
    saving = ratio(lambda: reshard.save(folder, state), lambda: torch.save(state, file))
    nbytes = sum(one.stat().st_size for one in folder.rglob("*") if one.is_file())
    loading = []
    for before in ({}, dict.fromkeys(values, 0)):

        def load(before=before):
            reshard.load(folder, target := {"seen": dict(before)})
            assert target == state

        loading.append(ratio(load, lambda: torch.load(file)))
    size = f"{nbytes / 1e6:.1f} MB, {nbytes / file.stat().st_size:.2f}x"
    return f"| {name} | {size} | {saving} | {' | '.join(loading)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scratch", type=Path, help="where the checkpoints go, for the run")
    print(
        "| dict | size | save | load into an empty dict | into a full one |\n|---|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory(dir=parser.parse_args().scratch) as scratch:
        for name, values in DICTS.items():
            print(row(name, values, Path(scratch)))


if __name__ == "__main__":
    main()
