"""Fine-tune a Hugging Face model in any layout. Run it again, in any other, and it carries on.

torchrun --nproc-per-node 2 examples/train.py runs/lm --layout fsdp2 --steps 4
torchrun --nproc-per-node 3 examples/train.py runs/lm --layout tp --steps 8
"""

import argparse
import hashlib
import os
import signal
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from huggingface_hub import hf_hub_download
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import reshard

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, LENGTH = 6, 32


def main(args):
    dist.init_process_group("gloo")
    published = download(args.model)
    model = build(published, args.layout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.25, total_iters=4)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    text = torch.tensor(AutoTokenizer.from_pretrained(published).encode(topics["types"][:20_000]))

    when = {"every_steps": args.save_every, "on_signals": [signal.SIGTERM]}
    with reshard.Checkpointer(args.run, keep_last=2, **when) as run:
        # With no step yet, each rank reads its own shards of the published weights.
        done = run.resume(state, initial=published, device="cpu")
        if done is None:
            say(f"loaded the published weights into {args.layout}")
        else:
            say(f"resumed step {done}, state {digest(model, optimizer)}")
        for step in range((done or 0) + 1, args.steps + 1):
            loss = backward(model, text, step, args.layout)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            say(f"step {step}, loss {loss:.4f}")
            if run.maybe_save(step, state, metrics={"loss": loss}):  # written in the background
                say(f"saving step {step}, state {digest(model, optimizer)}")
            if run.preempted:
                break
    dist.destroy_process_group()


def download(name):
    """A model's folder: one on disk, or a Hub repository that has its weights in one file."""
    if os.path.isdir(name):
        return name
    wanted = ["config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"]
    return os.path.commonpath([hf_hub_download(name, file) for file in wanted])


def build(published, layout):
    """The model, sharded while it is on the meta device, so that no rank ever holds all of it."""
    config = AutoConfig.from_pretrained(published)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    if layout == "tp":
        columns = ["self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"]
        plan = {name: ColwiseParallel() for name in columns}
        plan |= {name: RowwiseParallel() for name in ["self_attn.o_proj", "mlp.down_proj"]}
        for layer in model.model.layers:
            parallelize_module(layer, mesh, plan)
    else:
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=mesh)
    return model


def backward(model, text, step, layout):
    """Take the gradients of one global batch, which is the same in every layout."""
    random = torch.Generator().manual_seed(step)
    starts = torch.randint(len(text) - LENGTH, (BATCH, 1), generator=random)
    tokens = text[starts + torch.arange(LENGTH)]
    if layout == "fsdp2":
        tokens = tokens.chunk(dist.get_world_size())[dist.get_rank()]
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    dist.all_reduce(total := loss.detach().clone())
    return total.item() / dist.get_world_size()


def digest(model, optimizer):
    """A hash of every bit of the weights and the moments, taken without reshard."""
    summed = hashlib.sha256()
    for _, parameter in sorted(model.named_parameters()):
        for tensor in [parameter, *dict(sorted(optimizer.state[parameter].items())).values()]:
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            summed.update(whole.detach().contiguous().numpy())
    return summed.hexdigest()[:16]


def say(line):
    if dist.get_rank() == 0:
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", help="the folder or URL for this run's checkpoints")
    parser.add_argument("--model", default=MODEL, help="a Llama on the Hub, or in a folder")
    parser.add_argument("--layout", choices=["fsdp2", "tp"], default="fsdp2")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--save-every", type=int, default=4)
    main(parser.parse_args())
