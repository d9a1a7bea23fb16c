"""Real `torchrun` jobs on the loopback interface.

The agents and their workers are forked from a process that has torch imported, which saves
seconds for each. The tests of the demo and of the command line start theirs from nothing.
"""

import gc
import importlib
import os
import socket
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from ranks import started

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
# Far more than any job takes, so that only a hang reaches it.
_PATIENCE = 600


@contextmanager
def reserved_port():
    """A port that a job's store can listen on, and that the system gives to no one else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _agent(arguments, imports, log):
    from torch.distributed.run import main

    with open(log, "a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.path.insert(0, str(EXAMPLES))
    for module in imports:
        importlib.import_module(module)
    gc.freeze()
    main(["--start-method=fork", "--run-path", "--master-addr=127.0.0.1", *map(str, arguments)])


def torchrun(ranks, *arguments, nodes=1, imports=()):
    """Run one agent for each node, with `ranks` workers each. Returns what they printed.

    An agent imports the modules in `imports` once for all its workers.
    """
    with reserved_port() as port, tempfile.NamedTemporaryFile("r") as log:
        shape = [f"--master-port={port}", f"--nnodes={nodes}", f"--nproc-per-node={ranks}"]
        agents = [
            started(_agent, [*shape, f"--node-rank={node}", *arguments], imports, log.name)
            for node in range(nodes)
        ]
        try:
            for agent in agents:
                agent.join(_PATIENCE)
        finally:
            for agent in agents:
                agent.terminate()
        output = log.read()
    assert [agent.exitcode for agent in agents] == [0] * nodes, output
    return output
