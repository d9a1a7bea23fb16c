"""Model surgery on a Llama-style checkpoint of any size, in bounded memory and without torch.

Each edit makes new lazy tensors, so nothing is read until `reshard.convert` or `reshard.load`.

    python examples/surgery.py SRC DST [--layers N] [--vocabulary N] [--fuse-qkv]
"""

import argparse
import re

import numpy as np

import reshard

_LAYER = re.compile(r"\blayers\.(\d+)\.")
_VOCABULARY = ("embed_tokens.weight", "lm_head.weight")


def keep_layers(weights, count):
    return {
        name: tensor
        for name, tensor in weights.items()
        if not (layer := _LAYER.search(name)) or int(layer[1]) < count
    }


def resize_vocabulary(weights, size):
    """Trim the last tokens, or add some that start as the mean of the first thousand."""

    def resized(table):
        added = size - table.shape[0]
        if added <= 0:
            return table[:size]
        mean = table[:1000].astype("float32").numpy().mean(0).astype(table.dtype)
        return reshard.concat([table, np.broadcast_to(mean, (added, *mean.shape))], 0)

    return {name: resized(t) if name.endswith(_VOCABULARY) else t for name, t in weights.items()}


def fuse_qkv(weights):
    """One `qkv_proj` in place of each `q_proj`, `k_proj` and `v_proj`."""
    fused = {}
    for name, tensor in weights.items():
        if ".q_proj." in name:
            parts = [weights[name.replace(".q_proj.", f".{part}_proj.")] for part in "qkv"]
            fused[name.replace(".q_proj.", ".qkv_proj.")] = reshard.concat(parts, 0)
        elif ".k_proj." not in name and ".v_proj." not in name:
            fused[name] = tensor
    return fused


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source")
    parser.add_argument("dest")
    parser.add_argument("--layers", type=int, help="keep the first N layers")
    parser.add_argument("--vocabulary", type=int, help="grow or trim to N tokens")
    parser.add_argument("--fuse-qkv", action="store_true")
    options = parser.parse_args(arguments)
    weights = reshard.open(options.source).model
    if options.layers is not None:
        weights = keep_layers(weights, options.layers)
    if options.vocabulary is not None:
        weights = resize_vocabulary(weights, options.vocabulary)
    if options.fuse_qkv:
        weights = fuse_qkv(weights)
    reshard.convert(weights, options.dest)


if __name__ == "__main__":
    main()
