"""How time and memory grow: with ten times the bytes, and over 100 background saves.

python benchmarks/growth.py [--scratch FOLDER]

It needs 16 GB of memory and of free space.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from contest import contest, evict, memory_of, on_ranks, remove, resident, table, transformer

import reshard

SAVES = 100


def sized(folder, times):
    state = transformer(times)
    size = f"{2 * sum(tensor.nbytes for tensor in memory_of(state)) / 1e9:.1f} GB"
    save, load = ({"reshard": partial(f, folder, state)} for f in (reshard.save, reshard.load))
    rows = [contest(f"save {size}", save, 3, lambda _: remove(folder))]
    rows += [contest(f"load {size}, cold", load, 3, lambda _: evict(folder))]
    remove(folder)
    return rows


def repeated(folder):
    state, seen = transformer(), []
    with reshard.Checkpointer(folder, keep_last=1) as checkpoints:
        for step in range(SAVES):
            checkpoints.save(step, state)
            checkpoints.wait()
            seen.append(resident())
    return seen


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scratch", type=Path, help="where the checkpoints go, for the run")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().scratch) as scratch:
        folder = Path(scratch, "checkpoint")
        print(table([row for times in (1, 10) for row in on_ranks(2, sized, folder, times)]))
        seen = on_ranks(2, repeated, folder)
    figures = ", ".join(f"{seen[n - 1]:.0f} MB after {n}" for n in (1, 10, 50, SAVES))
    print(f"\nRank 0's resident memory over background saves: {figures}.")


if __name__ == "__main__":
    main()
