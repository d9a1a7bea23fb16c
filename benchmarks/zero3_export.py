"""Exporting the weights of a ZeRO-3 checkpoint: `reshard convert` against `zero_to_fp32.py`.

DeepSpeed writes the checkpoint once, in an environment of its own. Both tools then run in turn as
whole processes, each writing the fp32 weights as safetensors, with the page cache warm.

    python benchmarks/zero3_export.py [--venv FOLDER] [--work FOLDER] [--repeats N]
"""

from __future__ import annotations

import argparse
import os
import shutil
import socket
import statistics
import subprocess
import sys
from pathlib import Path

from processes import measure

RUNS = Path(__file__).resolve().parents[1] / "runs"
RANKS = 2
# 24 layers of 2048 x 2048: 403 MB of fp32 masters, and twice that of Adam moments.
LAYERS, WIDTH = 24, 2048
ENVIRONMENT = os.environ | {"DS_ACCELERATOR": "cpu"}


def run(
    venv: Path = RUNS / "deepspeed-venv", work: Path = RUNS / "zero3-export", repeats: int = 5
) -> dict:
    python, checkpoint, out = _deepspeed_python(venv), work / "checkpoint", work / "out"
    if not (checkpoint / "latest").exists():
        _write_checkpoint(python, checkpoint)
    theirs, ours = out / "zero_to_fp32", out / "reshard.safetensors"
    script = checkpoint / "zero_to_fp32.py"
    commands = {
        "zero_to_fp32": [python, script, checkpoint, theirs, "--safe_serialization"],
        "reshard": [sys.executable, "-m", "reshard", "convert", checkpoint, ours],
    }
    samples: dict[str, list[tuple[float, ...]]] = {name: [] for name in commands}
    for _ in range(repeats + 1):  # the first round warms the caches
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        for name, command in commands.items():
            samples[name].append(measure(command, ENVIRONMENT))
    compare = [sys.executable, "-m", "reshard", "diff", theirs / "model.safetensors", ours]
    subprocess.run(compare, check=True, stdout=subprocess.DEVNULL)
    result = {name: _summary(taken[1:]) for name, taken in samples.items()}
    return result | {
        "checkpoint_gb": round(sum(f.stat().st_size for f in checkpoint.rglob("*.pt")) / 1e9, 2),
        "speedup": round(result["zero_to_fp32"]["median_s"] / result["reshard"]["median_s"], 2),
    }


def _summary(samples: list[tuple[float, ...]]) -> dict:
    seconds, _, megabytes = zip(*samples)
    return {
        "median_s": round(statistics.median(seconds), 3),
        "min_s": round(min(seconds), 3),
        "max_s": round(max(seconds), 3),
        "peak_rss_mb": round(max(megabytes)),
    }


def _deepspeed_python(venv: Path) -> Path:
    python = venv / "bin/python"
    if not (venv / "bin/deepspeed").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        install = [python, "-m", "pip", "install", "--quiet"]
        first = ["torch==2.13.0", "numpy", "safetensors", "huggingface_hub", "setuptools", "wheel"]
        subprocess.run([*install, *first], check=True)
        last = ["--no-build-isolation", "deepspeed==0.20.3"]
        subprocess.run([*install, *last], check=True, env=ENVIRONMENT)
    return python


def _write_checkpoint(python: Path, checkpoint: Path) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port}"
    command = [python, *launcher.split(), f"--nproc-per-node={RANKS}", __file__]
    subprocess.run(
        [*command, "--train", checkpoint], check=True, env=ENVIRONMENT, stdout=sys.stderr
    )


def _train(checkpoint: Path) -> None:
    """Runs on each rank, in DeepSpeed's environment."""
    import deepspeed
    import torch

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo, no compiling
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    zero = {"stage": 3, "reduce_bucket_size": 10_000_000}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(engine(torch.randn(1, WIDTH)).square().mean())
    engine.step()
    engine.save_checkpoint(str(checkpoint))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--venv", type=Path, help="DeepSpeed's environment; created if absent")
    parser.add_argument("--work", type=Path, help="where the checkpoint and the exports go")
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    if "train" in options:
        _train(options["train"])
        return
    result = run(**options)
    print(f"| {result['checkpoint_gb']} GB, {RANKS} ranks | median, s | range, s | peak MB |")
    print("|---|---|---|---|")
    for name in ("zero_to_fp32", "reshard"):
        row = "| {name} | {median_s:.2f} | {min_s:.2f} to {max_s:.2f} | {peak_rss_mb} |"
        print(row.format(name=name, **result[name]))
    print(f"\nreshard is {result['speedup']} times as fast.")


if __name__ == "__main__":
    main()
