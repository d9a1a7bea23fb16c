"""Saving and loading live state, beside the peers and the floors, in one run.

python benchmarks/training.py [--scratch FOLDER] [--repeats N] [PART ...]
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
from contest import contest, evict, memory_of, on_ranks, remove, small_tensors, table, transformer
from peers import CHECKED, FLOOR, LOADERS, SAVERS, STOCK
from torch.distributed.tensor import Shard

import reshard

SMALL = 4_000
MEMORY = Path("/dev/shm")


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

    folders = {name: scratch / (files or {CHECKED: FLOOR}.get(name, name)) for name in loaders}
    actions = {name: partial(load, folders[name], state) for name, load in loaders.items()}
    return contest(task, actions, repeats, prepare, check)


def _only(contenders, *names):
    return {name: contenders[name] for name in names}


def saves(scratch, repeats):
    """A disk is noisy, so this takes three times the rounds, and also leaves the disk out."""
    state, savers = transformer(), _only(SAVERS, STOCK, FLOOR, "reshard")
    yield saving("save", scratch, state, savers, 3 * repeats)
    in_memory = MEMORY / scratch.parent.name
    try:
        yield saving("save to a memory file system", in_memory, state, savers, 3 * repeats)
    finally:
        remove(in_memory)


def loads(scratch, repeats):
    state = transformer()
    for name, save in SAVERS.items():
        save(scratch / name, state)
    yield loading("load, warm", scratch, state, LOADERS, repeats)
    three = _only(LOADERS, STOCK, FLOOR, "reshard")
    yield loading("load, cold", scratch, state, three, repeats, lambda n: evict(scratch / n))
    both = _only(LOADERS, STOCK, "reshard")
    yield loading("load stock DCP's files", scratch, state, both, repeats, files=STOCK)
    forget = lambda name: state["optimizer"].state.clear()  # noqa: E731
    yield loading("load into a fresh optimizer", scratch, state, both, repeats, forget)
    state = transformer(placement=lambda parameter: Shard(parameter.ndim - 1))
    yield loading("load rows into columns", scratch, state, both, repeats)


def stall(scratch, repeats):
    state = transformer()
    starters = {
        STOCK: peers.stock_async,
        "stock DCP, kept stager": peers.stock_async_with_kept_buffers(),
        FLOOR: peers.memcpy(state),
        "reshard": peers.reshard_async,
    }
    actions = {name: partial(start, scratch / "async", state) for name, start in starters.items()}
    # A tensor that numpy has seen, as the peers' have, is copied at the call after all.
    actions["reshard, overlap=True"] = partial(
        peers.reshard_async, scratch / "async", transformer(), overlap=True
    )
    clear = lambda name: remove(scratch / "async")  # noqa: E731
    yield contest("stall of an async save", actions, repeats, clear, lambda _, wait: wait())


def small(scratch, repeats):
    state, task = small_tensors(SMALL), f"{SMALL:,} small DTensors"
    yield saving(f"{task}: save", scratch, state, _only(SAVERS, STOCK, "reshard"), repeats)
    yield loading(f"{task}: load", scratch, state, _only(LOADERS, STOCK, "reshard"), repeats)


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


PARTS = {part.__name__: (part, 2) for part in (saves, loads, stall, small)} | {
    "single": (single, 1)
}


def _rows(part, scratch, repeats):
    warnings.simplefilter("ignore")  # the peers' own
    logging.disable(logging.WARNING)
    rows = list(PARTS[part][0](scratch / part, repeats))
    dist.barrier()
    remove(scratch / part)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--scratch", type=Path, help="where the checkpoints go, for the run")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        for part in options.parts:
            rows += on_ranks(PARTS[part][1], _rows, part, Path(scratch), options.repeats)
    print(table(rows))


if __name__ == "__main__":
    main()
