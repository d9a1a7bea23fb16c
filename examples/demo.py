"""Train a published model, be preempted, resume in another layout, export, and generate text.

python examples/demo.py [MODEL]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import train
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "The standard type hierarchy of Python"


def launch(ranks, *arguments, preempt_after=None):
    """Show what train.py prints, and return its lines as a dict: "step 5" to its loss."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", train.__file__]
    quiet = os.environ | {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // ranks, 1))}
    said = {}
    # torchrun answers a signal with a traceback, so its errors are shown only if it has failed.
    with tempfile.TemporaryFile("w+") as errors:
        streams = {"stdout": subprocess.PIPE, "stderr": errors, "text": True}
        with subprocess.Popen([*torchrun, *arguments], env=quiet, **streams) as job:
            for line in job.stdout:
                print("   ", line, end="", flush=True)
                said[event := line.partition(",")[0]] = line.split()[-1]
                if event == preempt_after:
                    print("    (the scheduler sends SIGTERM)", flush=True)
                    job.terminate()
        if not saved_step(said) or (job.returncode and not preempt_after):
            errors.seek(0)
            sys.exit(f"{errors.read()}\nThe training job failed.")
    return said


def saved_step(said):
    return max((int(event.split()[-1]) for event in said if event.startswith("saving")), default=0)


def command(folder, *arguments):
    print("\n$ reshard", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "reshard", *arguments], cwd=folder, check=True)


def generate(export):
    model, tokenizer = (x.from_pretrained(export) for x in (AutoModelForCausalLM, AutoTokenizer))
    tokens = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=24)
    return tokenizer.decode(tokens[0])


def main(name=train.MODEL):
    print(f"Getting {name}", flush=True)
    published = train.download(name)
    with tempfile.TemporaryDirectory() as folder:
        common = Path(folder, "run"), "--model", published
        print("\nFSDP2 on 2 ranks", flush=True)
        endless = "--steps=1000000", "--save-every=1000000"
        first = launch(2, *common, *endless, "--layout=fsdp2", preempt_after="step 2")
        step = saved_step(first)
        print("\nTensor parallelism on 3 ranks, from that checkpoint", flush=True)
        second = launch(
            3, *common, f"--steps={step + 2}", f"--save-every={step + 2}", "--layout=tp"
        )
        if second[f"resumed step {step}"] != first[f"saving step {step}"]:
            sys.exit("The resumed state is not the saved one.")
        print("\nThe state is identical, bit for bit.")
        command(folder, "ls", "run")
        command(folder, "inspect", "run")
        options = "--to", "hf", "--dtype", "bf16", "--config-from", published
        command(folder, "convert", "run", "export", *options)
        print(f"\ntransformers generates from the export:\n\n{generate(Path(folder, 'export'))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
