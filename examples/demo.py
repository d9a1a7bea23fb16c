"""Run train.py under FSDP2 on 2 ranks, resume it under tensor parallelism on 3, and compare.

python examples/demo.py [MODEL]
"""

import os
import subprocess
import sys
import tempfile

import train


def launch(ranks, *arguments):
    """Show the lines that the job prints, and return them as a dict: "step 5" to its loss."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", train.__file__]
    threads = max((os.cpu_count() or 1) // ranks, 1)
    quiet = os.environ | {"OMP_NUM_THREADS": str(threads), "TRANSFORMERS_VERBOSITY": "error"}
    said = {}
    with subprocess.Popen([*torchrun, *arguments], stdout=subprocess.PIPE, env=quiet) as job:
        for line in map(bytes.decode, job.stdout):
            print("   ", line, end="", flush=True)
            said[line.partition(",")[0]] = line.split()[-1]
    if job.returncode:
        sys.exit("The training job failed.")
    return said


def main(name=train.MODEL):
    print(f"Getting {name}", flush=True)
    published = train.download(name)
    with tempfile.TemporaryDirectory() as run:
        common = run, "--model", published, "--steps=7", "--save-every=4"
        print("\nFSDP2 on 2 ranks", flush=True)
        first = launch(2, *common, "--layout=fsdp2")
        print("\nWhat it saved\n", flush=True)
        subprocess.run([sys.executable, "-m", "reshard", "inspect", "step-4"], cwd=run, check=True)
        print("\nTensor parallelism on 3 ranks, from that checkpoint", flush=True)
        second = launch(3, *common, "--layout=tp")

    if second["resumed step 4"] != first["saved step 4"]:
        sys.exit("The resumed state is not the saved one.")
    steps = ["step 5", "step 6", "step 7"]
    gap = max(abs(float(first[step]) - float(second[step])) for step in steps)
    if gap > 1e-3:  # the layouts add the same numbers in different orders
        sys.exit(f"The losses differ by {gap}.")
    print(f"\nThe state is identical, bit for bit, and the losses agree to within {gap:.4f}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
