"""One GPU: saving, loading and the training time lost to a save, beside the peers, in one run.

python benchmarks/gpu.py [--device cpu] [--scratch FOLDER] [--repeats N] [PART ...]

The state is a transformer of 0.6 billion parameters with Adam, 7.4 GB. `--device cpu` rehearses
the script with a tiny one, and its figures mean nothing.
"""

import argparse
import logging
import statistics
import tempfile
import warnings
from functools import partial
from pathlib import Path

import peers
import safetensors.torch
import torch
from contest import Row, contest, on_ranks, remove, table, timed, with_adam
from peers import STOCK
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from training import loading, saving

import reshard

#: The vocabulary, the width and the layers.
SIZES = {"cuda": (49_152, 1280, 28), "cpu": (100, 64, 2)}
#: Sequences in a step: one that is over before a snapshot's copy, and one that outlasts it.
BATCHES = {"cuda": (2, 48), "cpu": (1,)}
FILE = "model.safetensors"


def _model(device):
    vocabulary, width, layers = SIZES[device]
    with torch.device(device):
        blocks = [
            nn.TransformerEncoderLayer(width, 16, 4 * width, 0.0, batch_first=True)
            for _ in range(layers)
        ]
        return nn.Sequential(nn.Embedding(vocabulary, width), *blocks)


def _state(device):
    return with_adam(_model(device), (), device=device)


def floors(scratch, device, repeats):
    host = torch.ones(1 << 30 if device == "cuda" else 1 << 20, dtype=torch.uint8)
    host, card = host.pin_memory() if device == "cuda" else host, host.to(device, copy=True)
    copies = {"to the card": partial(card.copy_, host), "to the host": partial(host.copy_, card)}
    yield contest(f"copy {host.nbytes >> 20} MiB", copies, repeats)


def files(scratch, device, repeats):
    state, threaded = _state(device), partial(peers.stock_save, threads=8)
    savers = {STOCK: peers.stock_save, "stock DCP, 8 threads": threaded, "reshard": reshard.save}
    yield saving("save", scratch, state, savers, repeats)
    loaders = {STOCK: peers.stock_load, "reshard": reshard.load}
    yield loading("load, warm", scratch, state, loaders, repeats)
    yield loading("load stock DCP's files", scratch, state, loaders, repeats, files=STOCK)


def _safetensors(file, live, device):
    for name, tensor in safetensors.torch.load_file(file, device).items():
        live[name].copy_(tensor)


def _fastsafetensors(file, live):
    from fastsafetensors import fastsafe_open

    with fastsafe_open(filenames=[file], nogds=True, device="cuda:0") as opened:
        for name in live:
            live[name].copy_(opened.get_tensor(name))
        torch.cuda.synchronize()  # closing frees the tensors


def _runai(file, live):
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(file)
        for name, tensor in streamer.get_tensors():
            live[name].copy_(tensor)


def _instanttensor(file, live):
    from instanttensor import safe_open

    with safe_open(file, framework="pt", device=0) as opened:
        for name, tensor in opened.tensors():
            live[name].copy_(tensor)


def one_file(scratch, device, repeats):
    """The whole state as one safetensors file, into tensors that exist."""
    live = peers.by_name(state := _state(device))
    safetensors.torch.save_file(live, scratch / FILE)
    readers = {"safetensors": partial(_safetensors, device=device), "reshard": reshard.load}
    if device == "cuda":
        readers |= {
            "fastsafetensors": _fastsafetensors,
            "Run:ai streamer": _runai,
            "InstantTensor": _instanttensor,
        }
    loaders = {name: lambda file, _, f=f: f(str(file), live) for name, f in readers.items()}
    yield loading("load a safetensors file, warm", scratch, state, loaders, repeats, files=FILE)


def weights(scratch, device, repeats):
    model = _state(device)["model"]
    source = {name: value.clone() for name, value in model.state_dict().items()}
    safetensors.torch.save_file(source, file := scratch / FILE)

    def race(task, stock, stored):
        def check(name, _):
            for key, value in model.state_dict().items():
                assert torch.equal(value, source[key].to(value.dtype)), f"{name}: {key} differs"
                value.zero_()

        loaders = {"load_state_dict": stock, "reshard": partial(reshard.load, stored, model)}
        return contest(task, loaders, repeats, after=check)

    yield race("weights from the card", lambda: model.load_state_dict(source), source)
    model.bfloat16()
    read = partial(safetensors.torch.load_file, file, device)
    yield race("fp32 weights into bf16", lambda: model.load_state_dict(read()), file)


def _step(state, device, batch):
    tokens = torch.randint(SIZES[device][0], (batch, 512), device=device)
    with torch.autocast(device, torch.bfloat16):
        loss = state["model"](tokens)[..., 0].square().mean()
    loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def _time_lost(start, step):
    """The call, and what each step until the commit takes longer than usual."""
    usual = statistics.median(timed(step)[0] for _ in range(7))
    call, future = timed(start)
    steps = [timed(step)[0]]
    while not future.done():
        steps.append(timed(step)[0])
    future.result()
    return call + sum(steps) - usual * len(steps)


def stall(scratch, device, repeats):
    model, is_card = _model(device), device == "cuda"
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 1e-5, fused=True)}
    stager = DefaultStager(StagingOptions(is_card, False, False, is_card))
    starters = {
        STOCK: peers.stock_future,
        "stock DCP, kept pinned stager": partial(peers.stock_future, stager=stager),
        "reshard": reshard.save_async,
        "reshard, overlap=True": partial(reshard.save_async, overlap=True),
    }
    for batch in BATCHES[device]:
        step, lost = partial(_step, state, device, batch), {}
        actions = {
            name: partial(_time_lost, partial(start, scratch / "async", state), step)
            for name, start in starters.items()
        }
        whole = contest(
            f"training time lost to a save, batch {batch}",
            actions,
            repeats,
            before=lambda name: remove(scratch / "async"),
            after=lambda name, seconds, lost=lost: lost.setdefault(name, []).append(seconds),
        )
        yield Row(whole.task, {name: taken[1:] for name, taken in lost.items()}, whole.megabytes)


PARTS = {part.__name__: part for part in (floors, files, one_file, weights, stall)}


def _rows(part, *arguments):
    warnings.simplefilter("ignore")  # the peers' own
    logging.disable(logging.WARNING)
    return list(PARTS[part](*arguments))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--device", choices=SIZES, default="cuda")
    parser.add_argument("--scratch", type=Path, help="where the checkpoints go; it needs 25 GB")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. DEVICE=cpu (--device=cpu) rehearses without one.")
    for part in options.parts:
        with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
            rows = on_ranks(1, _rows, part, Path(scratch), options.device, options.repeats)
        print(table(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
