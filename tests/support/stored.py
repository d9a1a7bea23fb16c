"""Small checkpoints written and read without torch, for tests of the storage and its faults."""

import os
from pathlib import Path

import numpy as np

import reshard
from reshard.core import lazy, tree
from reshard.core.team import Alone
from reshard.formats.dcp import writer
from reshard.storage.locating import locate


def state(version, rows=5):
    """A state in which every value tells which save it belongs to."""
    random = np.random.default_rng(version)
    return {
        "model": {"w": random.random((rows, 3), np.float32), "b": random.random(3)},
        "optimizer": {"m": random.random((rows, 3), np.float32), "lr": 1 / (version + 1)},
        "step": version,
    }


def save(path, values, options=None):
    lazily = tree.map_leaves(values, lambda v: lazy.as_lazy(v) if isinstance(v, np.ndarray) else v)
    writer.write(locate(path, options), lazily, Alone())


def flat(values):
    """By path, with each tensor as its dtype, shape and bytes, so that `==` compares bits."""

    def bits(value):
        value = value.numpy() if isinstance(value, reshard.LazyTensor) else value
        is_array = isinstance(value, np.ndarray)
        return (value.dtype, value.shape, value.tobytes()) if is_array else value

    return {path: bits(value) for path, value in tree.leaves(values)}


def read(path, options=None):
    return flat(dict(reshard.open(path, storage_options=options)))


def files(folder):
    """The content of each file under a local folder, by its path from there."""
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(found)}


def nbytes(path):
    return path.stat().st_size if path.is_file() else sum(map(len, files(path).values()))


def flip(file, at, mask=0x10):
    with file.open("r+b") as opened:
        changed = os.pread(opened.fileno(), 1, at)[0] ^ mask
        os.pwrite(opened.fileno(), bytes([changed]), at)
