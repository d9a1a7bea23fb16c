"""How time and memory grow: with ten times the bytes or the tensors, and over 100 saves.

python benchmarks/growth.py [--scratch FOLDER] [--repeats N] [PART ...]

It needs 16 GB of memory, and 30 GB of free space.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import contest
import processes
from command_line import COPY
from contest import on_ranks, remove, resident, small_tensors, transformer
from peers import FLOOR, raw_write

import reshard

SAVES, TIMES, SMALL = 100, (1, 10), 4_000


def _saving(folder, make, size, savers, repeats):
    state = make(size)
    actions = {name: partial(save, folder, state) for name, save in savers.items()}
    row = contest.contest("", actions, repeats, lambda _: remove(folder))
    remove(folder)
    reshard.save(folder, state)
    return {name: row.median(name) for name in savers}


def tensors(folder, repeats):
    savers = {"reshard": reshard.save}
    saved = [on_ranks(2, _saving, folder, small_tensors, SMALL * n, savers, repeats) for n in TIMES]
    yield f"save {SMALL:,} small DTensors", saved


def size(folder, repeats):
    savers, out = {FLOOR: raw_write, "reshard": reshard.save}, folder.with_name("out.pt")
    commands = {
        FLOOR: [sys.executable, "-S", "-c", COPY, folder, out],
        "reshard": [*processes.RESHARD, "convert", folder, out],
    }
    saved, converted = [], []
    for times in TIMES:
        saved.append(on_ranks(2, _saving, folder, transformer, times, savers, repeats))
        samples = processes.alternate(commands, out, repeats)
        converted.append({name: processes.median(taken) for name, taken in samples.items()})
        out.unlink()
    yield "save 1.4 GB", saved
    yield "convert 1.4 GB", converted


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
    parser.add_argument("parts", nargs="*", default=["tensors", "size", "memory"])
    parser.add_argument("--scratch", type=Path, help="where the checkpoints go, for the run")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| task | contender | median s | ten times as much | growth |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        for part in (one for one in (tensors, size) if one.__name__ in options.parts):
            for task, (small, large) in part(Path(scratch, "checkpoint"), options.repeats):
                for name, seconds in small.items():
                    figures = f"{seconds:.2f} | {large[name]:.2f} | {large[name] / seconds:.1f}"
                    print(f"| {task} | {name} | {figures} |", flush=True)
        if "memory" in options.parts:
            seen = on_ranks(2, repeated, Path(scratch, "run"))
            figures = ", ".join(f"{seen[n - 1]:.0f} MB after {n}" for n in (1, 10, 50, SAVES))
            print(f"\nRank 0's resident memory over background saves: {figures}.")


if __name__ == "__main__":
    main()
