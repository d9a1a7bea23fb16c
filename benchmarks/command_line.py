"""`reshard convert` and `reshard inspect` against torch's own tools, as whole processes.

Stock DCP writes the checkpoints, from FSDP2 and AdamW on two ranks. The contenders then take turns,
with the page cache warm. reshard checks every CRC and syncs its output; torch does neither.

    python benchmarks/command_line.py [--scratch FOLDER] [--repeats N] [--layers N]
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from processes import RESHARD, alternate, rows_of, table

RANKS, WIDTH = 2, 2048
# 28 layers of 2048 x 2048 in fp32, with two moments each: 1.41 GB.
LAYERS = 28
STOCK_CONVERT = """
import sys
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
dcp_to_torch_save(*sys.argv[1:])
"""
STOCK_INSPECT = """
import sys
from torch.distributed.checkpoint import FileSystemReader
for key, item in FileSystemReader(sys.argv[1]).read_metadata().state_dict_metadata.items():
    print(key, getattr(item, "size", ""))
"""
# The floor: copy the same bytes into one file, and sync it.
COPY = """
import os, shutil, sys
from pathlib import Path
with open(sys.argv[2], "wb") as out:
    for name in sorted(Path(sys.argv[1]).rglob("*.distcp")):
        with open(name, "rb") as file:
            shutil.copyfileobj(file, out, 4 << 20)
    out.flush()
    os.fsync(out.fileno())
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--scratch", type=Path, help="where the checkpoints go, for the run")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--layers", type=int, default=LAYERS, help="50 MB each")
    options = parser.parse_args()
    if options.scratch:
        options.scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        rows = run(Path(folder), options.repeats, options.layers)
    print(table(rows))


def run(scratch: Path, repeats: int, layers: int) -> list[list[str]]:
    source, out = scratch / "checkpoint", scratch / "out.pt"
    convert = [*RESHARD, "convert", source, out]
    size = _save(source, layers)
    converters = {
        "dcp_to_torch_save": [sys.executable, "-c", STOCK_CONVERT, source, out],
        "copy and fsync": [sys.executable, "-S", "-c", COPY, source, out],
        "reshard": convert,
    }
    rows = rows_of(f"convert {size}", alternate(converters, out, repeats))
    subprocess.run([*RESHARD, "diff", source, out], check=True, stdout=subprocess.DEVNULL)
    inspectors = {
        "read_metadata": [sys.executable, "-c", STOCK_INSPECT, source],
        "reshard": [*RESHARD, "inspect", source],
    }
    rows += rows_of(f"inspect {size}", alternate(inspectors, out, repeats))
    size = _save(source, layers, in_one=True)
    rows += rows_of(f"convert {size} in one tensor", alternate({"reshard": convert}, out, 1))
    return rows


def _save(folder: Path, layers: int, in_one: bool = False) -> str:
    """Have stock DCP save the training state, or as many bytes in one tensor."""
    import torch.multiprocessing

    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.spawn(
            _rank, (f"file://{meeting}/store", folder, layers, in_one), RANKS
        )
    return f"{sum(file.stat().st_size for file in folder.iterdir()) / 1e9:.2f} GB"


def _rank(rank: int, store: str, folder: Path, layers: int, in_one: bool) -> None:
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", store, world_size=RANKS, rank=rank)
    torch.manual_seed(0)
    if not in_one:
        model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
        mesh = dist.init_device_mesh("cpu", (RANKS,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.randn(1, WIDTH)).square().mean().backward()
        optimizer.step()
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    else:
        state = {"model": {"table": torch.randn(3 * layers * WIDTH, WIDTH)}} if rank == 0 else {}
    dcp.save(state, checkpoint_id=folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
