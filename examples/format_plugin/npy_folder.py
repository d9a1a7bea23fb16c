"""A format for reshard: `NAME.npy` for each weight, beside a `run.json` of other values."""

import json
from pathlib import Path

import numpy as np


def read(path):
    folder = Path(path)
    if not (folder / "run.json").is_file() or not any(folder.glob("*.npy")):
        return None
    weights = {file.stem: np.load(file, mmap_mode="r") for file in sorted(folder.glob("*.npy"))}
    return {"model": weights, **json.loads((folder / "run.json").read_text())}
