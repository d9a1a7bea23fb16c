"""The sockets of a rank, and what it asks of torch's store, on real ranks and in a huge group.

    python benchmarks/connections.py [--real 16] [--ranks 16 128 1024 16384]

Real ranks save, save in the background, vote and load. For a huge group, only one rank and its
neighbours are started, as threads, each with a real gloo group of the full size.
"""

import argparse
import multiprocessing
import os
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from contest import on_ranks
from torch.distributed.tensor import Shard, distribute_tensor

import reshard
from reshard.training.transport import branches, teams


class Counting(dist.Store):
    """What passes between one rank and a store."""

    def __init__(self, inner):
        super().__init__()
        self._inner, self.counts = inner, Counter()

    def _note(self, key, value=b""):
        self.counts.update(operations=1, nbytes=len(key) + len(value))
        return value

    def set(self, key, value):
        self._inner.set(key, self._note(key, value))

    def get(self, key):
        return self._note(key, self._inner.get(key))

    def wait(self, keys, *timeout):
        self._note("".join(keys))
        self._inner.wait(keys, *timeout)


def sockets():
    count = 0
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            count += os.readlink(f"/proc/self/fd/{number}").startswith("socket:")
    return count


def real(folder):
    """For each call, the most that any rank added: sockets, store operations and their bytes."""
    size, store = dist.get_world_size(), Counting(dist.distributed_c10d._get_default_store())
    mesh, whole = dist.init_device_mesh("cpu", (size,)), torch.arange(1e6).view(1000, 1000)
    rows, columns, expected = (
        {"w": distribute_tensor(whole * factor, mesh, [Shard(dim)], src_data_rank=None)}
        for factor, dim in ((1, 0), (0, 1), (1, 1))
    )
    run = reshard.Checkpointer(f"{folder}/run", every_seconds=1e6)
    calls = {
        "save": lambda: reshard.save(f"{folder}/c", rows),
        "load": lambda: reshard.load(f"{folder}/c", rows),
        "save in the background": lambda: reshard.save_async(f"{folder}/c", rows).result(),
        "100 votes": lambda: [run.maybe_save(step, rows) for step in range(100)],
        "shared read": lambda: reshard.load(f"{folder}/c", columns, share_reads=True),
    }
    found = {}
    with mock.patch.object(dist.distributed_c10d, "_get_default_store", lambda: store), run:
        for name, call in calls.items():
            before = sockets()
            store.counts.clear()
            call()
            added = [sockets() - before, store.counts["operations"], store.counts["nbytes"]]
            dist.all_reduce(added := torch.tensor(added), dist.ReduceOp.MAX)
            found[name] = added.tolist()
    assert torch.equal(columns["w"].to_local(), expected["w"].to_local())
    return found


def busiest(size):
    """The same figures for the rank with the most neighbours."""

    def neighbours(rank):
        above, below = branches.position(rank, size)
        return [ranks[0] for ranks in below] + ([] if above is None else [above])

    class Neighbour(teams.Line):
        def connect(self, peers):
            super().connect({rank} & set(peers))

    rank, shared = max(range(size), key=lambda one: len(neighbours(one))), dist.HashStore()
    store, name, timeout = Counting(shared), teams.fresh_name(), timedelta(minutes=1)
    others, before = neighbours(rank), sockets()
    with ThreadPoolExecutor(len(others)) as pool:
        theirs = dist.PrefixStore(name, shared)
        lines = [pool.submit(Neighbour, theirs, other, size, timeout) for other in others]
        lines.append(teams.Line(dist.PrefixStore(name, store), rank, size, timeout))
    # Each neighbour has a socket that listens, and its end of the connection.
    return sockets() - before - 2 * len(others), store.counts["operations"], store.counts["nbytes"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--real", type=int, default=16)
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 128, 1024, 16384])
    given = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        rows = {
            (f"{n}, simulated", "first call"): pool.submit(busiest, n).result() for n in given.ranks
        }
    if given.real:
        with tempfile.TemporaryDirectory() as folder:
            found = on_ranks(given.real, real, folder)
        rows |= {(f"{given.real}, real", call): figures for call, figures in found.items()}
    print("| ranks | call | new sockets | store operations | their bytes |\n|---|---|--:|--:|--:|")
    for names, figures in rows.items():
        print(f"| {' | '.join(map(str, (*names, *figures)))} |")


if __name__ == "__main__":
    main()
