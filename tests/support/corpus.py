"""The corpus: real checkpoints, each beside the tensors that its live model held.

The repository carries it as one archive. A `shared/corpus` beside the checkout takes its place.
"""

import json
import os
import shutil
import struct
import tarfile
import tempfile
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np

REPOSITORY = Path(__file__).resolve().parents[2]
_ARCHIVE = REPOSITORY / "tests/fixtures/corpus.tar.xz"
_DTYPES = {"F32": np.float32, "F64": np.float64, "I64": np.int64, "BF16": ml_dtypes.bfloat16}


@cache
def root():
    shared = REPOSITORY.parent / "shared/corpus/cases"
    if shared.is_dir():
        return shared
    name = f"reshard-corpus-{os.getuid()}-{zlib.crc32(_ARCHIVE.read_bytes()):08x}"
    unpacked = Path(tempfile.gettempdir(), name)
    if not unpacked.is_dir():
        with tempfile.TemporaryDirectory() as draft, tarfile.open(_ARCHIVE) as archive:
            archive.extractall(draft, filter="data")
            try:
                Path(draft, "cases").rename(unpacked)
            except OSError:
                if not unpacked.is_dir():  # otherwise another process was first
                    raise
    return unpacked


@dataclass(frozen=True)
class Case:
    name: str

    @property
    def facts(self):
        return json.loads((root() / self.name / "case.json").read_text())

    @property
    def path(self):
        """What to hand to a reader. Do not change the files: `copy` them."""
        return root() / self.name / self.facts["open"]

    def copy(self, folder):
        """A writable copy inside `folder`, and the path to open there."""
        target = Path(folder, self.name)
        shutil.copytree(root() / self.name, target, copy_function=shutil.copyfile)
        for path in [target, *target.rglob("*")]:
            path.chmod(0o755 if path.is_dir() else 0o644)
        return target / self.facts["open"]

    def truth(self):
        """`model/<name>` and `optim/<name>/<state>` as numpy arrays, read without reshard."""
        data = (root() / self.name / "truth.safetensors").read_bytes()
        (length,) = struct.unpack_from("<Q", data)
        header, body = json.loads(data[8 : 8 + length]), data[8 + length :]
        header.pop("__metadata__", None)
        return {
            key: np.frombuffer(body[slice(*entry["data_offsets"])], _DTYPES[entry["dtype"]])
            .reshape(entry["shape"])
            .copy()
            for key, entry in header.items()
        }

    def weights(self):
        found = self.truth().items()
        return {key.removeprefix("model/"): v for key, v in found if key.startswith("model/")}

    def __str__(self):
        return self.name


def cases(*prefixes):
    """All cases, or those whose names start with one of `prefixes`."""
    names = sorted(path.name for path in root().iterdir())
    return [Case(name) for name in names if name.startswith(prefixes or "")]


def assert_same_bits(got, expected, label=""):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), label
    assert got.tobytes() == expected.tobytes(), label
