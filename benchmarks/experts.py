"""Loading, exporting, dequantising, merging and averaging a mixture of experts of 1.5 GB.

    python benchmarks/experts.py [--scratch FOLDER] [--repeats N] [--layers N] [TASK ...]

The load is timed inside one process, and ends by reading every weight. The other tasks are whole
processes, beside the script that people would write. The page cache is warm.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers
from processes import RESHARD, alternate, rows_of, table

import reshard

EXPERTS, BLOCK = 64, 128
EXPORT = """
import sys, torch, transformers
import torch.distributed.checkpoint as dcp
source, base, out = sys.argv[1:]
config = transformers.AutoConfig.from_pretrained(base)
with torch.device("meta"):
    model = transformers.AutoModelForCausalLM.from_config(config)
dcp.load({"model": model.to_empty(device="cpu").state_dict()}, checkpoint_id=source)
model.save_pretrained(out)
"""
DEQUANTIZE = f"""
import sys
from safetensors.torch import load_file, save_file
weights = load_file(sys.argv[1] + "/model.safetensors")
for key in [key for key in weights if key.endswith("_scale_inv")]:
    scale, codes = weights.pop(key), weights[name := key.removesuffix("_scale_inv")]
    blocks = codes.float().view(len(scale), {BLOCK}, -1, {BLOCK}) * scale[:, None, :, None]
    weights[name] = blocks.view(codes.shape).bfloat16()
save_file(weights, sys.argv[2])
"""
MERGE = """
import sys, peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
peft.PeftModel.from_pretrained(base, sys.argv[2]).merge_and_unload().save_pretrained(sys.argv[3])
"""
AVERAGE = """
import sys
from safetensors.torch import load_file, save_file
models = [load_file(folder + "/model.safetensors") for folder in sys.argv[1:-1]]
mean = {k: (sum(m[k].double() for m in models) / len(models)).bfloat16() for k in models[0]}
save_file(mean, sys.argv[-1])
"""


def build(scratch, layers):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 384, "vocab_size": 32_000}
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=layers, num_experts=EXPERTS, num_attention_heads=8, **sizes
    )
    model = on_meta(config).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.data.uniform_(-0.1, 0.1)
    model.save_pretrained(scratch / "base")
    reshard.save(scratch / "step", {"model": model})
    targets = ["q_proj", "k_proj", "v_proj", "o_proj", "embed_tokens", "lm_head"]
    settings = peft.LoraConfig(r=16, target_modules=targets)
    adapted = peft.get_peft_model(model, settings)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.uniform_(-0.1, 0.1)
    adapted.save_pretrained(scratch / "lora", save_embedding_layers=False)


def on_meta(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def load(scratch, repeats):
    def ours():
        model = on_meta(transformers.AutoConfig.from_pretrained(scratch / "base"))
        reshard.load(scratch / "base", model, device="cpu")
        return model

    def theirs():
        return transformers.AutoModelForCausalLM.from_pretrained(scratch / "base")

    samples, sums = {"from_pretrained": [], "reshard": []}, set()
    for _ in range(repeats + 1):
        for taken, call in zip(samples.values(), (theirs, ours)):
            start, cpu = time.perf_counter(), time.process_time()
            model = call()
            sums.add(sum(p.detach().view(torch.int64).sum().item() for p in model.parameters()))
            taken.append((time.perf_counter() - start, time.process_time() - cpu, 0))
            del model
    assert len(sums) == 1
    rows = rows_of("load", {name: taken[1:] for name, taken in samples.items()})
    return [[*row[:5], "", row[6]] for row in rows]


def against(task, script, theirs, ours, out, repeats, *tolerance):
    """Time both, and check that they wrote the same."""
    commands = {"the usual script": [sys.executable, "-c", script, *theirs, out]}
    rows = rows_of(task, alternate(commands | {"reshard": [*RESHARD, *ours]}, out, repeats))
    kept = out.rename(out.with_stem("kept"))
    subprocess.run(commands["the usual script"], check=True, capture_output=True)
    subprocess.run([*RESHARD, "diff", kept, out, *tolerance], check=True, stdout=subprocess.DEVNULL)
    for path in (kept, out):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return rows


def export(scratch, repeats):
    step, out = scratch / "step", scratch / "out"
    ours = ["convert", step, out, "--to", "hf"]
    return against("export", EXPORT, [step, scratch / "base"], ours, out, repeats)


def dequantize(scratch, repeats):
    (source := scratch / "fp8").mkdir()
    weights = safetensors.torch.load_file(scratch / "base/model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.rand([size // BLOCK for size in weights[name].shape])
        weights[name] = (weights[name] * 4000).to(torch.float8_e4m3fn)
    safetensors.torch.save_file(weights, source / "model.safetensors")
    scheme = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (source / "config.json").write_text(json.dumps({"quantization_config": scheme}))
    ours = ["convert", source, out := scratch / "out.safetensors", "--dequantize"]
    return against("dequantise FP8", DEQUANTIZE, [source], ours, out, repeats)


def merge(scratch, repeats):
    base, lora, out = scratch / "base", scratch / "lora", scratch / "out"
    ours = ["convert", base, out, "--to", "hf", "--adapter", lora]
    return against("merge LoRA", MERGE, [base, lora], ours, out, repeats, "--atol", "0.004")


def average(scratch, repeats):
    sources, out = [scratch / "base"] * 3, scratch / "out.safetensors"
    return against("average three", AVERAGE, sources, ["average", *sources, out], out, repeats)


def main():
    tasks = {task.__name__: task for task in (load, export, dequantize, merge, average)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tasks", nargs="*", help=", ".join(tasks))
    parser.add_argument("--scratch", type=Path, help="where the checkpoints go, for the run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layers", type=int, default=9, help="157 MB each")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        build(Path(folder), options.layers)
        chosen = (tasks[name] for name in options.tasks or tasks)
        print(table([row for task in chosen for row in task(Path(folder), options.repeats)]))


if __name__ == "__main__":
    main()
