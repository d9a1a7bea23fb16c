"""Planning and metadata for many ranks, simulated in one process, beside stock DCP.

    python benchmarks/scale.py [--ranks 1024 16384] [--tensors 500] [--stock-up-to 1024]

Every tensor is sharded by rows over all ranks. A save is timed for what lies on its critical path
besides tensor data: one rank's own plan, and the coordinator's planning, metadata and commit. A
load is timed from opening the folder to one rank's list of reads. Both libraries run their real
planners on the other ranks' messages, which are made beforehand; sending them is not timed.
The coordinator's part of a shared read and of a vote includes unpacking and packing the messages.
Memory is the peak above the imports, with those messages, and is read from /proc.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import pickle
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import reshard
from reshard.core import lazy, pieces
from reshard.core.boxes import Box
from reshard.core.progress import Meter
from reshard.formats import registry
from reshard.formats.dcp import commit, contents, plan, writer
from reshard.storage.locating import locate

_ROWS, _COLUMNS = 8, 16  # of each rank's shard


def _memory(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


class _Watch:
    """Adds up the processor's seconds in its `with` blocks."""

    def __init__(self) -> None:
        self._resident, self._seconds = _memory("VmRSS"), 0.0

    def __enter__(self) -> None:
        self._seconds -= time.process_time()

    def __exit__(self, *_: object) -> None:
        self._seconds += time.process_time()

    def result(self) -> tuple[float, int]:
        return self._seconds, _memory("VmHWM") - self._resident


def _names(tensors: int) -> list[str]:
    return [f"layers.{number}.weight" for number in range(tensors)]


def _save_ours(folder: str, ranks: int, tensors: int) -> tuple[float, int]:
    """Rank 0 really writes. The others' files are links to its file, so the result can be read."""
    watch, place, shape = _Watch(), locate(folder), (ranks * _ROWS, _COLUMNS)
    model = {}
    for number, name in enumerate(_names(tensors)):
        shard = lazy.as_lazy(np.full((_ROWS, _COLUMNS), number, np.float32))
        model[name] = lazy.assemble(shape, shard.dtype, [((0, 0), shard)])
    leader = writer.Leader(commit.Attempt(place).begin, plan.SaveOptions())
    worker = writer.Worker(place, 0)
    with watch:
        schema_digest, _ = worker.describe({"model": model}, {}, False, False)
        schema, rows = worker.offer(True)
    step = np.array([0, 1, 1, 0]) * _ROWS * _COLUMNS
    offers = [(None if rank else schema, rows + rank * step) for rank in range(ranks)]
    digests = [(schema_digest, rank.to_bytes(32, "little")) for rank in range(ranks)]
    with watch:
        start = leader.begin(digests)[0]
        work = leader.plan(offers)[0]
    receipt, _ = worker.write(work, start, Meter())
    ((first, size),) = receipt.files
    results = [(receipt, [])]
    for rank in range(1, ranks):
        os.link(Path(folder, first), Path(folder, name := first.replace("__0_", f"__{rank}_")))
        copies = {key: getattr(receipt, key).copy() for key in ("written", "rows", "sums", "crcs")}
        results.append((receipt._replace(files=[(name, size)], **copies), []))
    with watch:
        leader.check(results)
        leader.commit([None] * ranks)
    return watch.result()


def _load_ours(folder: str, ranks: int, tensors: int) -> tuple[float, int]:
    watch, box = _Watch(), Box((ranks // 2 * _ROWS, 0), (_ROWS, _COLUMNS))
    out = np.empty((tensors, *box.sizes), np.float32)
    with watch:
        model, reads = registry.read(folder).tree["model"], []
        for name, shard in zip(_names(tensors), out):
            reads += lazy.reads(lazy.cover(model[name], box), box, shard, name)
        pieces.check((read.piece, read.label) for read in reads)
    result = watch.result()
    pieces.copy(reads)
    assert (out == np.arange(tensors)[:, None, None]).all()
    return result


def _coordinating(messages: list[Any], leader: Any, repeats: int = 1) -> tuple[float, int]:
    """The first rank's part of a step, from the bytes that its branches send to those they get."""
    from reshard.training.transport import branches, teams
    from reshard.training.transport.branches import Bundle

    watch, (_, below) = _Watch(), branches.position(0, len(messages))
    arrived = [
        Bundle.joined([Bundle.of(pickle.dumps(("", messages[rank]))) for rank in ranks]).packed()
        for ranks in (range(1), *below)
    ]
    with watch:
        for _ in range(repeats):
            answers = teams.lead(Bundle.joined(list(map(Bundle.unpacked, arrived))), leader)
            for ranks in below:
                answers.cut(ranks.start, ranks.stop).packed()
    seconds, nbytes = watch.result()
    return seconds / repeats, nbytes


def _choose_readers(folder: str, ranks: int, tensors: int, sharers: int) -> tuple[float, int]:
    from reshard.training.transport import readers

    groups = ranks // sharers
    rows = np.random.default_rng(0).integers(1 << 62, size=(groups, tensors, 3))  # as digests are
    rows[..., 2] = 1 << 20
    choose = partial(readers.choose, round_bytes=64 << 20)
    return _coordinating([rows[rank // sharers] for rank in range(ranks)], choose)


def _vote(folder: str, ranks: int, tensors: int) -> tuple[float, int]:
    from reshard.training import schedule

    class Voters:
        size = ranks

        def decide(self, step: Any, leader: Any) -> tuple[float, int]:
            return _coordinating([step()] * ranks, leader, repeats=20)

    return schedule._count(Voters(), schedule._Vote(False, False, False, 0))


def _stock_state(rank: int, ranks: int, tensors: int) -> dict[str, Any]:
    """Shards that describe themselves to DCP's planners, through the protocol that DTensor uses."""
    import torch
    from torch.distributed.checkpoint import metadata, planner

    class Shard(torch.Tensor):
        def size(self) -> torch.Size:
            return torch.Size((ranks * _ROWS, _COLUMNS))

        def __create_chunk_list__(self) -> list:
            offsets, sizes = torch.Size((rank * _ROWS, 0)), torch.Size((_ROWS, _COLUMNS))
            return [metadata.ChunkStorageMetadata(offsets, sizes)]

        def __create_write_items__(self, name: str, _: Any) -> list:
            (chunk,), size = self.__create_chunk_list__(), self.size()
            data = planner.TensorWriteData(chunk, metadata.TensorProperties(torch.float32), size)
            index = metadata.MetadataIndex(name, chunk.offsets)
            return [planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)]

    return {"model": {name: Shard() for name in _names(tensors)}}


def _save_stock(folder: str, ranks: int, tensors: int) -> tuple[float, int]:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo
    from torch.distributed.checkpoint.storage import WriteResult

    def local_plan(planner: Any, rank: int) -> Any:
        planner.set_up_planner(_stock_state(rank, ranks, tensors), is_coordinator=rank == 0)
        return planner.create_local_plan()

    watch, planner, storage = _Watch(), dcp.DefaultSavePlanner(), dcp.FileSystemWriter(folder)
    others = [local_plan(dcp.DefaultSavePlanner(), rank) for rank in range(1, ranks)]
    with watch:
        storage.set_up_storage_writer(True)
        own = storage.prepare_local_plan(local_plan(planner, 0))
        plans, metadata = planner.create_global_plan([own, *others])
        plans = storage.prepare_global_plan(plans)
    size, results = 2048, []
    for rank, one in enumerate(plans):
        file = f"__{rank}_0.distcp"
        items = enumerate(one.items)
        results.append(
            [WriteResult(i.index, size, _StorageInfo(file, n * size, size)) for n, i in items]
        )
    with watch:
        storage.finish(metadata, results)
    return watch.result()


def _load_stock(folder: str, ranks: int, tensors: int) -> tuple[float, int]:
    import torch.distributed.checkpoint as dcp

    watch, state = _Watch(), _stock_state(ranks // 2, ranks, tensors)
    planner, storage = dcp.DefaultLoadPlanner(), dcp.FileSystemReader(folder)
    with watch:
        metadata = storage.read_metadata()
        planner.set_up_planner(state, metadata)
        storage.set_up_storage_reader(metadata, False)
        reads = storage.prepare_local_plan(planner.create_local_plan()).items
    assert len(reads) == tensors
    return watch.result()


def _alone(function: Any, *args: Any) -> tuple[float, int]:
    """In a fresh process, so that no run inherits another's memory or cached plan."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[1024, 16384])
    parser.add_argument("--stock-up-to", type=int, default=1024, help="it takes 1.6 MB a rank")
    parser.add_argument("--tensors", type=int, default=500)
    options = parser.parse_args(arguments)
    print(
        f"| simulated, {options.tensors} tensors | ranks | reshard {reshard.__version__} ", end=""
    )
    print("| stock DCP | times as fast |\n|---|---:|---:|---:|---:|")
    steps = {
        "plan and write metadata": (_save_ours, _save_stock),
        "open and plan one rank's load": (_load_ours, _load_stock),
        "choose readers, with nothing to share": (partial(_choose_readers, sharers=1),),
        "choose readers, for 8 columns": (partial(_choose_readers, sharers=8),),
        "count a vote": (_vote,),
    }
    for ranks in options.ranks:
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as stock:
            for what, pair in steps.items():
                pair = pair if ranks <= options.stock_up_to else pair[:1]
                runs = [_alone(f, at, ranks, options.tensors) for f, at in zip(pair, (ours, stock))]
                cells = [f"{s:.4f} s, {nbytes / 1e6:.0f} MB" for s, nbytes in runs]
                cells += [f"{runs[1][0] / runs[0][0]:.0f}"] if runs[1:] else ["", ""]
                print(f"| {what} | {ranks} | {' | '.join(cells)} |", flush=True)
            header = contents.read_header(locate(ours) / contents.METADATA)
            sizes = f"{header.stock_start / 1e6:.0f} MB and {header.stock_bytes / 1e6:.0f} MB"
            print(f"| the index, and stock's part of .metadata | {ranks} | {sizes} | | |")


if __name__ == "__main__":
    main()
