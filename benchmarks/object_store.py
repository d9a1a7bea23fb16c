"""Bytes and requests of a save and of loads on 4 ranks, against an S3 server on 127.0.0.1.

python benchmarks/object_store.py
"""

import os
import sys
from pathlib import Path

import torch
from contest import memory_of, on_ranks, with_adam
from torch import nn
from torch.distributed.tensor import Shard

import reshard

RANKS = 4
LAYOUTS = {"rows": Shard(0), "columns": Shard(1), "replicas": None}


def call(verb, layout, url, options):
    """Returns the bytes of one rank's state."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(4)))
    placement = LAYOUTS[layout]
    state = with_adam(model, model if placement else (), lambda _: placement)
    getattr(reshard, verb)(url, state, **options)
    return sum(tensor.nbytes for tensor in memory_of(state))


def main():
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))
    from s3 import Server

    server = Server()
    bucket = server.bucket()
    tasks = {
        "save replicas (DDP)": ("save", "replicas", {}),
        "save row shards (FSDP2)": ("save", "rows", {}),
        "load row shards": ("load", "rows", {}),
        "load column shards": ("load", "columns", {}),
        "load replicas, share_reads=False": ("load", "replicas", {"share_reads": False}),
        "load replicas": ("load", "replicas", {}),
    }
    print("| task | MB that the ranks hold | MB moved | requests |\n|---|--:|--:|--:|")
    for task, (verb, layout, options) in tasks.items():
        options = options | {"storage_options": bucket.options}
        with bucket.watching() as traffic:
            held = RANKS * on_ranks(RANKS, call, verb, layout, bucket.url("ckpt"), options)
        moved = traffic.sent + traffic.received
        print(f"| {task} | {held / 1e6:.1f} | {moved / 1e6:.1f} | {len(traffic)} |", flush=True)
    server.stop()


if __name__ == "__main__":
    main()
