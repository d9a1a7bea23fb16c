"""What the benchmarks of live state share: ranks, turns, clocks and tables."""

import gc
import os
import random
import shutil
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.distributed.fsdp import fully_shard

from reshard.training.transport import devices

# A transformer of 117 million parameters: 1.40 GB with Adam's moments.
VOCABULARY, WIDTH, LAYERS = 32_000, 768, 13


def on_ranks(size, function, *arguments):
    """Run `function` in `size` processes on gloo, and return rank 0's result."""
    os.environ.update(OMP_NUM_THREADS="1", LOCAL_WORLD_SIZE=str(size))  # as torchrun sets them
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.spawn(_rank, (size, Path(meeting), function, arguments), size)
        return torch.load(Path(meeting, "result"), weights_only=False)


def _rank(rank, size, meeting, function, arguments):
    dist.init_process_group("gloo", f"file://{meeting}/store", world_size=size, rank=rank)
    result = function(*arguments)
    if rank == 0:
        torch.save(result, meeting / "result")
    dist.barrier()
    dist.destroy_process_group()


def transformer(times=1, placement=None, sharded=True):
    """A model and its Adam optimizer with random state, as after some training."""
    with torch.device("meta"):
        blocks = [nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH) for _ in range(LAYERS * times)]
        model = nn.Sequential(*(nn.Embedding(VOCABULARY, WIDTH) for _ in range(times)), *blocks)
    return with_adam(model, model if sharded else (), placement)


def small_tensors(count):
    """About so many DTensors of 16 or 256 elements: parameters, and two moments of each."""
    with torch.device("meta"):
        blocks = [
            nn.Sequential(*(nn.Linear(16, 16) for _ in range(23)))
            for _ in range(round(count / 138))
        ]
    return with_adam(nn.Sequential(*blocks), blocks)


def with_adam(model, units, placement=None, device="cpu"):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*units, model] if units else ():
        fully_shard(module, mesh=mesh, shard_placement_fn=placement)
    model.to_empty(device=device)
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        moments = {key: torch.empty_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(3.0), **moments}
    state = {"model": model, "optimizer": optimizer}
    torch.manual_seed(0)
    for tensor in memory_of(state):
        tensor.uniform_(1, 2)
    return state


def memory_of(state):
    """This rank's parts of the weights and the moments."""
    found = []
    for parameter in state["model"].parameters():
        moments = [v for k, v in state["optimizer"].state[parameter].items() if k != "step"]
        found += [getattr(t, "_local_tensor", t).detach() for t in (parameter, *moments)]
    return found


def remove(folder):
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
    dist.barrier()


def evict(folder):
    """Take a folder's files out of the page cache."""
    os.sync()
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def resident():
    return _status("VmRSS")


@cache
def _referee():
    """Stock's background save uses the default group, and hangs if anything else does meanwhile."""
    return dist.new_group()


def timed(action):
    """The seconds that it takes, with what it leaves queued on a GPU, and its result."""
    devices.synchronize()
    start = time.perf_counter()
    result = action()
    devices.synchronize()
    return time.perf_counter() - start, result


def measure(action):
    """The slowest rank's seconds, the most megabytes that any took on top, and the result."""
    os.sync()  # none pays for what another left unwritten
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident()
    dist.barrier(_referee())
    seconds, result = timed(action)
    figures = torch.tensor([seconds, _status("VmHWM") - before])
    dist.all_reduce(figures, dist.ReduceOp.MAX, _referee())
    return *figures.tolist(), result


@dataclass
class Row:
    """One task. The first contender is the one that the others are compared with."""

    task: str
    seconds: dict[str, list[float]] = field(default_factory=dict)
    megabytes: dict[str, float] = field(default_factory=dict)

    def median(self, name):
        return statistics.median(self.seconds[name])

    def ratios(self, name, to=None):
        """How many times as fast as another it was in each round, where both met like noise."""
        theirs = self.seconds[to or next(iter(self.seconds))]
        return [other / own for other, own in zip(theirs, self.seconds[name])]

    def speedup(self, name, to=None):
        return statistics.median(self.ratios(name, to))


def contest(task, contenders, repeats, before=lambda name: None, after=lambda name, result: None):
    """Let the contenders take turns. The first round warms up, and counts only for memory.

    Each later round has an order of its own, so that none always follows the same one.
    """
    row, order = Row(task), list(contenders.items())
    for turn in range(repeats + 1):
        if turn:
            random.Random(turn).shuffle(order)
        for name, action in order:
            before(name)
            seconds, megabytes, result = measure(action)
            after(name, result)
            row.megabytes[name] = max(megabytes, row.megabytes.get(name, 0))
            row.seconds.setdefault(name, []).extend([seconds] if turn else [])
    return row


def table(rows):
    lines = ["| task | contender | median s | extra MB | times as fast | middle half of rounds |"]
    lines += ["|---|---|--:|--:|--:|--:|"]
    for row in rows:
        for number, name in enumerate(row.seconds):
            low, ratio, high = numpy.percentile(row.ratios(name), [25, 50, 75])
            cells = ["" if number else row.task, name, f"{row.median(name):.3f}"]
            cells += [f"{row.megabytes[name]:.0f}", f"{ratio:.2f}"]
            cells += [f"{low:.2f} to {high:.2f}" if number else ""]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
