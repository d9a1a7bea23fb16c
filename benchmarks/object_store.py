"""reshard beside s3fs's own `put` and `get`, against a store with a delay and slow connections.

    python benchmarks/object_store.py [speed] [traffic] [--delay 0.03] [--rate 20] [--rounds 2]

s3fs moves the very files that reshard wrote, between the store and the page cache. On several
ranks, each moves its own. The traffic table has bytes and requests, and takes no time.
"""

import argparse
import json
import os
import tempfile
import urllib.request
from functools import partial
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist
from contest import contest, memory_of, on_ranks, remove, table, with_adam
from slow_store import serving
from torch import nn
from torch.distributed.tensor import Shard

import reshard

LAYOUTS = {"rows": Shard(0), "columns": Shard(1), "replicas": None}


def state_of(layout, layers, width=2000):
    """48 MB for each layer, with Adam's moments. Rows do not end where checksummed blocks do."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
    placement = LAYOUTS[layout]
    return with_adam(model, model if placement else (), lambda _: placement)


def speed(options, folder, layers, rounds):
    rank, size = dist.get_rank(), dist.get_world_size()
    fs, given = fsspec.filesystem("s3", **options), {"storage_options": options}
    state = state_of("rows" if size > 1 else "replicas", layers)
    local, out, url = Path(folder, "ckpt"), Path(folder, "out"), "s3://bucket/ckpt"
    reshard.save(local, state)
    reshard.save(url, state, **given)

    def own(paths):
        return [path for path in paths if f"/__{rank}_" in path or (".meta" in path and not rank)]

    files, keys = own(map(str, local.rglob("*"))), own(fs.find(url))

    def put(paths):
        fs.put(paths, [f"bucket/out/{number}.{rank}" for number in range(len(paths))])

    def get(paths):
        fs.get(paths, [f"{out}/{number}.{rank}" for number in range(len(paths))])

    def clear(_):
        remove(out)
        for key in [] if rank else fs.find("bucket/out"):
            fs.rm_file(key)

    def race(task, theirs, **ours):
        who = f"{size} ranks" if size > 1 else "one process"
        return contest(f"{who}: {task}", {"s3fs": theirs, **ours}, rounds, clear)

    def calls(source, dest, *verbs):
        return {verb: partial(getattr(reshard, verb), source, dest, **given) for verb in verbs}

    up, down = calls("s3://bucket/out", state, "save"), calls(url, state, "load")
    if size > 1:
        down["load into columns"] = calls(url, state_of("columns", layers), "load")["load"]
    else:
        up |= calls(local, "s3://bucket/out", "cp")
        down |= calls(url, out, "cp")
    rows = [race("up", partial(put, files), **up), race("down", partial(get, keys), **down)]
    if size == 1:
        reshard.convert(local, file := f"{folder}/all.pt")
        fs.put(file, key := "s3://bucket/all.pt")
        up = calls(file, "s3://bucket/out/all.pt", "convert", "cp")
        down = calls(key, out / "all.pt", "convert", "cp")
        rows.append(race("one file up", partial(put, [file]), **up))
        rows.append(race("one file down", partial(get, [key]), **down))
    return rows


def _requests(options):
    """Since the last call: the bytes, the requests, and the most of them in a row."""
    dist.barrier()
    if dist.get_rank():
        return None
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    log, depths = json.load(direct.open(f"{options['endpoint_url']}/log")), []
    for start, *_ in log:
        depths.append(1 + max((n for n, one in zip(depths, log) if one[1] <= start), default=0))
    return sum(one[2] for one in log), len(log), max(depths, default=0)


def traffic(options, layers, width):
    given, url = {"storage_options": options}, f"s3://bucket/{width}"
    rows, columns, replicas = (state_of(layout, layers, width) for layout in LAYOUTS)
    run = reshard.Checkpointer(f"{url}-run", keep_last=1, **given)
    tasks = {
        "save replicas (DDP)": lambda: reshard.save(f"{url}-ddp", replicas, **given),
        "save row shards (FSDP2)": lambda: reshard.save(url, rows, **given),
        "load row shards": lambda: reshard.load(url, rows, **given),
        "load column shards": lambda: reshard.load(url, columns, **given),
        "load replicas": lambda: reshard.load(url, replicas, **given),
        "load column shards, share_reads=False": lambda: reshard.load(
            url, columns, share_reads=False, **given
        ),
    }
    if dist.get_world_size() == 1:
        tasks = {
            "save": tasks["save replicas (DDP)"],
            "save over it": tasks["save replicas (DDP)"],
            "load": lambda: reshard.load(f"{url}-ddp", replicas, **given),
            "Checkpointer: first save": lambda: run.save(1, replicas).result(),
            "Checkpointer: save and prune": lambda: run.save(2, replicas).result(),
            "Checkpointer: resume": lambda: run.resume(replicas),
        }
    need = sum(tensor.nbytes for tensor in memory_of(replicas))
    _requests(options)
    return need, {task: (call(), _requests(options))[1] for task, call in tasks.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=["traffic", "speed"])
    parser.add_argument("--delay", type=float, default=0.03, help="seconds for each request")
    parser.add_argument("--rate", type=float, default=20, help="MB/s for each connection")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    if "traffic" in given.parts:
        with serving(0, 1e12) as options:
            need, tasks = on_ranks(4, traffic, options, 4, 2000)
        print("| task, on 4 ranks | MB moved | times the state | requests |\n|---|--:|--:|--:|")
        for task, (nbytes, count, _) in tasks.items():
            print(f"| {task} | {nbytes / 1e6:.1f} | {nbytes / need:.2f} | {count} |")
        with serving(0.1, 1e12) as options:  # a long delay, so that requests side by side overlap
            _, tasks = on_ranks(1, traffic, options, 4, 64)
        print("\n| task, with a small state | requests | in a row |\n|---|--:|--:|")
        for task, (_, count, depth) in tasks.items():
            print(f"| {task} | {count} | {depth} |", flush=True)
    for size in given.ranks if "speed" in given.parts else ():
        with serving(given.delay, given.rate * 1e6) as options, tempfile.TemporaryDirectory() as at:
            print(table(on_ranks(size, speed, options, at, given.layers, given.rounds)), flush=True)


if __name__ == "__main__":
    main()
