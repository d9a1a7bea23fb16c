"""Loading one torch.save file of DTensors for each rank into a job of another size.

The saving job has 4 to 64 ranks, and each of its files is the same size, so linear time is a
constant time per file. The peer is the usual script: every rank loads every file and joins the
shards. Bytes are what the kernel counts for the process; the page cache is warm.

    python benchmarks/per_rank_files.py
"""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import reshard

FILES = (4, 8, 16, 32, 64)
LOADING_RANKS = 2
# Each file holds 100 shards of 32 x 1024 floats: 13 MB.
TENSORS, ROWS, COLUMNS = 100, 32, 1024
REPEATS = 3


def _rows(tensor: int, start: int, stop: int) -> torch.Tensor:
    """Values that say where they belong."""
    return (torch.arange(start * COLUMNS, stop * COLUMNS) + tensor).float().view(-1, COLUMNS)


def _sharded(rows: int, make: Callable[[int, int, int], torch.Tensor]) -> dict[str, DTensor]:
    mesh, start = init_device_mesh("cpu", (dist.get_world_size(),)), dist.get_rank() * rows
    return {
        f"layers.{n}.weight": DTensor.from_local(make(n, start, start + rows), mesh, [Shard(0)])
        for n in range(TENSORS)
    }


def _write(folder: Path, files: int) -> None:
    """Saving needs no communication, so one process plays each rank in turn."""
    folder.mkdir()
    for rank in range(files):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=files)
        torch.save({"model": _sharded(ROWS, _rows)}, folder / f"rank{rank}.pt")
        dist.destroy_process_group()


def _with_reshard(folder: Path, files: int, target: dict[str, DTensor]) -> None:
    reshard.load(folder, {"model": target})


def _with_torch(folder: Path, files: int, target: dict[str, DTensor]) -> None:
    saved = [torch.load(folder / f"rank{r}.pt", weights_only=False)["model"] for r in range(files)]
    for name, tensor in target.items():
        whole = torch.cat([one[name]._local_tensor for one in saved])
        tensor.to_local().copy_(whole.chunk(LOADING_RANKS)[dist.get_rank()])


def _bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def _measure(load: Callable, folder: Path, files: int) -> tuple[float, float]:
    """Median seconds, and the most that any rank read as a multiple of what it needed."""
    rows, samples = files * ROWS // LOADING_RANKS, []
    target = _sharded(rows, lambda *_: torch.empty(rows, COLUMNS))
    for _ in range(REPEATS + 1):  # the first round warms up
        for tensor in target.values():
            tensor.to_local().zero_()
        dist.barrier()
        read, start = _bytes_read(), time.perf_counter()
        load(folder, files, target)
        dist.barrier()
        samples.append(time.perf_counter() - start)
        read = _bytes_read() - read
    first = dist.get_rank() * rows
    for number, tensor in enumerate(target.values()):
        assert torch.equal(tensor.to_local(), _rows(number, first, first + rows))
    share = torch.tensor(read / (TENSORS * rows * COLUMNS * 4))
    dist.all_reduce(share, dist.ReduceOp.MAX)
    return statistics.median(samples[1:]), share.item()


def _rank(rank: int, work: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{work}/group", rank=rank, world_size=LOADING_RANKS)
    for files in FILES:
        folder = work / str(files)
        ours, our_share = _measure(_with_reshard, folder, files)
        theirs, their_share = _measure(_with_torch, folder, files)
        megabytes = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
        if rank == 0:
            print(
                f"| {files} | {megabytes:.0f} | {ours:.2f} | {ours / files * 1000:.1f} "
                f"| {our_share:.2f} | {theirs:.2f} | {their_share:.2f} |",
                flush=True,
            )
    dist.destroy_process_group()


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        for files in FILES:
            _write(Path(work, str(files)), files)
        print(
            "| files | MB | reshard, s | ms per file | bytes read / needed "
            "| torch.load, s | bytes read / needed |\n|---|---|---|---|---|---|---|",
            flush=True,
        )
        torch.multiprocessing.spawn(_rank, (Path(work),), LOADING_RANKS)


if __name__ == "__main__":
    main()
