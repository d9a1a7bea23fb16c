"""Saving and loading live state, beside the peers and the floors, in one run.

python benchmarks/training.py [--scratch FOLDER] [--repeats N] [--chart FILE] [PART ...]
"""

import argparse
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path

import peers
import torch
import torch.distributed as dist
from contest import contest, evict, memory_of, on_ranks, remove, table, transformer, with_adam
from peers import FLOOR, LOADERS, SAVERS, SNAPSHOT, STOCK
from torch import nn
from torch.distributed.tensor import Shard

import reshard

TINY_TENSORS = 20_000


def saving(task, scratch, state, savers, repeats):
    """Each contender's files stay in a folder of its name, for the loads."""
    actions = {name: partial(save, scratch / name, state) for name, save in savers.items()}
    return contest(task, actions, repeats, before=lambda name: remove(scratch / name))


def loading(task, scratch, state, loaders, repeats, before=lambda name: None, files=None):
    """Every load starts from zeros, and has to bring back the saved numbers."""
    expected = []

    def prepare(name):
        for tensor in memory_of(state):
            tensor.zero_()
        before(name)

    def check(name, _):
        found = [tensor.sum(dtype=torch.float64).item() for tensor in memory_of(state)]
        expected[:] = expected or found
        assert found == expected and min(found) > 0, f"{name} loaded other values in: {task}"

    actions = {n: partial(load, scratch / (files or n), state) for n, load in loaders.items()}
    return contest(task, actions, repeats, prepare, check)


def _only(contenders, *names):
    return {name: contenders[name] for name in names}


def large(scratch, repeats):
    state = transformer()
    yield saving("save", scratch, state, SAVERS, repeats)
    yield loading("load, warm", scratch, state, LOADERS, repeats)
    yield loading("load, cold", scratch, state, LOADERS, repeats, lambda n: evict(scratch / n))
    both = _only(LOADERS, STOCK, "reshard")
    yield loading("load stock DCP's files", scratch, state, both, repeats, files=STOCK)
    # TorchSnapshot cannot shard the state of a fresh optimizer.
    forget = lambda name: state["optimizer"].state.clear()  # noqa: E731
    yield loading("load into a fresh optimizer", scratch, state, both, repeats, forget)
    state = transformer(placement=lambda parameter: Shard(parameter.ndim - 1))
    three = _only(LOADERS, STOCK, SNAPSHOT, "reshard")
    yield loading("load rows into columns", scratch, state, three, repeats)


def stall(scratch, repeats):
    state = transformer()
    starters = {
        STOCK: peers.stock_async,
        "stock DCP, kept stager": peers.stock_async_with_kept_buffers(),
        SNAPSHOT: peers.snapshot_async,
        FLOOR: peers.memcpy(state),
        "reshard": peers.reshard_async,
        "reshard, overlap=True": partial(peers.reshard_async, overlap=True),
    }
    actions = {name: partial(start, scratch / "async", state) for name, start in starters.items()}
    clear = lambda name: remove(scratch / "async")  # noqa: E731
    yield contest("stall of an async save", actions, repeats, clear, lambda _, wait: wait())


def tiny(scratch, repeats):
    """Four tensors for each parameter: itself, two moments and a step count."""
    with torch.device("meta"):
        blocks = [
            nn.Sequential(*(nn.Linear(16, 16) for _ in range(25)))
            for _ in range(TINY_TENSORS // (4 * 2 * 25))
        ]
    state = with_adam(nn.Sequential(*blocks), blocks)
    names = STOCK, SNAPSHOT, "reshard"
    yield saving("20,000 tiny tensors: save", scratch, state, _only(SAVERS, *names), repeats)
    yield loading("20,000 tiny tensors: load", scratch, state, _only(LOADERS, *names), repeats)


def single(scratch, repeats):
    state = transformer(sharded=False)
    savers = {"torch.save": peers.torch_save, "safetensors": peers.safetensors_save}
    yield saving("one process: save", scratch, state, savers | {"reshard": reshard.save}, repeats)
    loaders = {"torch.save": peers.torch_load, "safetensors": peers.safetensors_load}
    loaders["reshard"] = reshard.load
    yield loading("one process: load, warm", scratch, state, loaders, repeats)
    yield loading(
        "one process: load, cold", scratch, state, loaders, repeats, lambda n: evict(scratch / n)
    )


PARTS = {"large": (large, 2), "stall": (stall, 2), "tiny": (tiny, 2), "single": (single, 1)}


def _rows(part, scratch, repeats):
    warnings.simplefilter("ignore")  # the peers' own
    logging.disable(logging.WARNING)
    rows = list(PARTS[part][0](scratch / part, repeats))
    dist.barrier()
    remove(scratch / part)
    return rows


def chart(rows, path):
    from matplotlib import pyplot

    rows = [row for row in rows if STOCK in row.seconds][::-1]
    colours = {"reshard": "#1f6feb", SNAPSHOT: "#d29922", FLOOR: "#b1bac4"}
    figure, axes = pyplot.subplots(figsize=(8, 5.5), layout="constrained")
    for place, (name, colour) in enumerate(colours.items()):
        shown = [(n, row.speedup(name)) for n, row in enumerate(rows) if name in row.seconds]
        heights, widths = [n - 0.27 * (place - 1) for n, _ in shown], [x for _, x in shown]
        axes.bar_label(axes.barh(heights, widths, 0.25, color=colour, label=name), fmt=" %.1f")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row.task for row in rows])
    axes.set_xlabel("times as fast as stock DCP (the vertical line)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--scratch", type=Path, help="where the checkpoints go, for the run")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="a PNG file to draw")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        for part in options.parts:
            rows += on_ranks(PARTS[part][1], _rows, part, Path(scratch), options.repeats)
    print(table(rows))
    if options.chart:
        chart(rows, options.chart)


if __name__ == "__main__":
    main()
