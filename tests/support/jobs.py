"""Real `torchrun` jobs on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
_TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
# Far more than any job takes, so that only a hang reaches it.
_PATIENCE = 600


def torchrun(ranks, *arguments, nodes=1):
    """Run one agent for each node, with `ranks` workers each. Returns what they printed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shape = [f"--master-port={port}", f"--nnodes={nodes}", f"--nproc-per-node={ranks}"]
    paths = [EXAMPLES, Path(__file__).parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    agents = [
        subprocess.Popen(
            [*_TORCHRUN, *shape, f"--node-rank={node}", *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        )
        for node in range(nodes)
    ]
    try:
        output = "".join(agent.communicate(timeout=_PATIENCE)[0] for agent in agents)
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0] * nodes, output
    return output
