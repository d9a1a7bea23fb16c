"""Opens and reads mutated copies of some checkpoints, under caps on memory and time.

    python worker.py PLAN    # a pickle of ([(path, hints), ...], the rounds' numbers)

It prints how each round ended. Anything but a result or a ReshardError ends the process.
"""

import contextlib
import pickle
import random
import resource
import signal
import sys
from collections import Counter
from pathlib import Path

from mutations import mutated

import reshard
from reshard.core import tree
from reshard.offline.checkpoint import Checkpoint
from reshard.offline.opening import Opened

MEMORY_BYTES = 2 << 30
CPU_SECONDS = 20  # for each round
# A file may truly describe a huge tensor, with a stride of zero.
READ_BYTES = 1 << 20
_FORBIDDEN = {"os.system", "os.mkdir", "os.exec", "subprocess.Popen", "pickle.find_class"}


class Escape(BaseException):
    """Not an `Exception`, so that no parser can turn it into a refusal."""


def _audit(event, args):
    evaluated = event == "compile" and sys._getframe(1).f_globals["__name__"].startswith("reshard")
    if event in _FORBIDDEN or evaluated or (event == "import" and args[0] in ("this", "torch")):
        raise Escape(f"{event}{args}")


def _out_of_time(*_):
    raise Escape("out of time")


@contextlib.contextmanager
def _attempt(refusals):
    try:
        yield
    except reshard.ReshardError as error:
        if isinstance(error.__cause__, MemoryError):
            raise
        assert str(error).replace("\n", "").isprintable()
        refusals.append(error)


def _read(node, refusals):
    for _, tensor in tree.tensors(node):
        if tensor.nbytes <= READ_BYTES:
            with _attempt(refusals):
                assert tensor.numpy().shape == tensor.shape


def exercise(path, hints):
    refusals = []
    with _attempt(refusals):
        checkpoint = reshard.open(path)
        if hints and checkpoint._source.index.refine:
            checkpoint = Checkpoint(
                Opened(checkpoint._source.index.refine(hints), outline=hints.model)
            )
        repr(checkpoint)
        for key in checkpoint:
            with _attempt(refusals):
                _read(checkpoint[key], refusals)
        for part in ("model", "optimizer"):
            with _attempt(refusals):
                getattr(checkpoint, part)
    return "refused" if refusals else "read"


def run(number, path, hints):
    rng = random.Random(number)
    files = [path] if path.is_file() else sorted(f for f in path.rglob("*") if f.is_file())
    indexes = [file for file in files if "metadata" in file.name or file.suffix == ".json"]
    file = rng.choice(rng.choice([files, indexes or files]))
    original, roll = file.read_bytes(), rng.random()
    if roll < 0.03:
        file.unlink()
    else:
        file.write_bytes(rng.choice(files).read_bytes() if roll < 0.08 else mutated(original, rng))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        outcome = exercise(path, hints)
    except BaseException:
        print(f"Round {number} failed. Its input is {path}, with {file.name} changed.")
        raise
    file.write_bytes(original)
    return outcome


def main():
    samples, rounds = pickle.loads(Path(sys.argv[1]).read_bytes())
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, _out_of_time)
    sys.dont_write_bytecode = True
    sys.addaudithook(_audit)
    for sample in samples:
        assert exercise(*sample) == "read", sample[0]
    print(dict(Counter(run(number, *samples[number % len(samples)]) for number in rounds)))


if __name__ == "__main__":
    main()
