"""Real processes on gloo that start once and run many checks, since starting them takes seconds.

def _check(path):            # module level, in the test's own file
    ...
def test_it(ranks, tmp_path):
    results = ranks(3).run(_check, tmp_path)
"""

import importlib.util
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["preloaded"])
# Far more than any check takes, so that only a hang reaches it.
_PATIENCE = 400


def started(function, *args):
    """A new process that has torch imported already, and calls `function`."""
    # The fork server of Python 3.11 and older ignores `sys.path` while it preloads.
    support = os.path.dirname(__file__)
    paths = [support, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(paths))
    process = _CONTEXT.Process(target=function, args=args)
    process.start()
    return process


def _function(file, name):
    module = "on_rank_" + os.path.splitext(file)[0].replace(os.sep, "_").replace(".", "_")
    if module not in sys.modules:
        spec = importlib.util.spec_from_file_location(module, file)
        sys.modules[module] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[module])
    return getattr(sys.modules[module], name)


def _take_card(rank, size):
    """NCCL refuses two ranks of one host on a card, so ranks that share one pose as hosts."""
    import torch

    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", GLOO_SOCKET_IFNAME="lo")
    if size > torch.cuda.device_count():
        os.environ["NCCL_HOSTID"] = f"host{rank}"
    torch.cuda.set_device(rank % torch.cuda.device_count())


def _serve(rank, size, backend, rendezvous, pipe):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    timeout = timedelta(seconds=_PATIENCE)
    if backend == "nccl":
        _take_card(rank, size)
    dist.init_process_group(backend, f"file://{rendezvous}", timeout, size, rank)
    while True:
        try:
            file, name, args, kwargs = pickle.loads(pipe.recv_bytes())
        except EOFError:
            os._exit(0)
        try:
            answer = pickle.dumps((True, _function(file, name)(*args, **kwargs)))
        except BaseException:
            answer = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(answer)


class World:
    def __init__(self, size, backend="gloo"):
        self.size, self._backend, self._pipes, self._processes = size, backend, [], []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            mine, theirs = _CONTEXT.Pipe()
            rendezvous = os.path.join(self._folder.name, "rendezvous")
            args = rank, self.size, self._backend, rendezvous, theirs
            self._processes.append(started(_serve, *args))
            self._pipes.append(mine)
            theirs.close()

    def run(self, function, *args, **kwargs):
        """Call `function` on every rank, and return the results in the order of the ranks."""
        if not self._processes:
            self._start()
        call = pickle.dumps((function.__code__.co_filename, function.__name__, args, kwargs))
        results, deadline = {}, time.monotonic() + _PATIENCE
        try:
            for pipe in self._pipes:
                pipe.send_bytes(call)
            while waiting := [p for rank, p in enumerate(self._pipes) if rank not in results]:
                ready = wait(waiting, max(deadline - time.monotonic(), 0))
                assert ready, f"only ranks {sorted(results)} of {self.size} finished"
                for pipe in ready:
                    fine, result = pickle.loads(pipe.recv_bytes())
                    assert fine, f"rank {self._pipes.index(pipe)} of {self.size}:\n{result}"
                    results[self._pipes.index(pipe)] = result
        except BaseException:
            self.stop()  # the others may be waiting in a collective
            raise
        return [results[rank] for rank in range(self.size)]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._pipes, self._processes = [], []
