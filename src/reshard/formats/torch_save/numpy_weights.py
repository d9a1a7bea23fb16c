"""Weights that were pickled as numpy arrays, as Detectron2's are, told from arrays in values."""

from __future__ import annotations

import numpy as np

from reshard.core import arrays, tree
from reshard.core.lazy import LazyTensor

_ARRAYS = (np.ndarray, np.generic)


def mark(root: object) -> None:
    """Put `Array`s in the place of the arrays in the tree's dicts of weights.

    Those are the dicts with a state dict's names. In a file that has neither dotted names nor
    tensors, so are the others that hold floats, which a random generator's state never does.
    """
    if not any(type(leaf) is np.ndarray for _, leaf in tree.leaves(root)):
        return
    held = [
        (path[:-1], path[-1], leaf)
        for path, leaf in tree.leaves(root)
        if path and isinstance(path[-1], str) and isinstance(leaf, (*_ARRAYS, LazyTensor))
    ]
    named = [(owner, key) for owner, key, leaf in held if _is_weight(key, leaf.ndim)]
    chosen = {owner for owner, _ in named}
    if not any(tree.tensors(root)) and not any("." in key for _, key in named):
        floats = {owner for owner, _, leaf in held if leaf.ndim and leaf.dtype.kind == "f"}
        chosen |= floats - {()} if named else floats
    made: dict[int, object] = {}
    for owner, key, leaf in held:
        is_array = type(leaf) is np.ndarray or (isinstance(leaf, np.generic) and "." in key)
        if owner in chosen and is_array:
            marked = arrays.wrapped(np.asarray(leaf))
            if isinstance(marked, LazyTensor):
                tree.get(root, owner)[key] = made.setdefault(id(leaf), marked)


def _is_weight(key: str, ndim: int) -> bool:
    return key.rpartition(".")[2] in ("weight", "bias") or ("." in key and ndim > 1)
