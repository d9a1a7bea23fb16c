"""What is wrong with a checkpoint, as far as that shows without reading its tensors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from reshard.core import optimizers, tree
from reshard.core.errors import count, listing, printable
from reshard.core.lazy import LazyTensor
from reshard.offline.checkpoint import Checkpoint


def problems(checkpoint: Checkpoint) -> list[str]:
    found = [*checkpoint._index.problems, *_emptied(checkpoint._opened, checkpoint._index.where)]
    return list(dict.fromkeys(found))


def _emptied(node: Any, where: str, path: tree.Path = ()) -> Iterator[str]:
    """ZeRO-3 and FSDP leave an empty vector in the place of a parameter that they have sharded."""
    if optimizers.is_optimizer(node):
        return
    tensors = {str(k): v for k, v in tree.children(node) if isinstance(v, LazyTensor)}
    empty = [name for name, tensor in tensors.items() if tensor.shape == (0,)]
    # A model may well have an empty buffer, or an empty bias where it has none.
    named = any(name.rpartition(".")[2] == "weight" for name in empty)
    if named or (len(empty) > 1 and 2 * len(empty) > len(tensors) and "." in "".join(empty)):
        inside = f' in "{printable(tree.dotted(path))}"' if path else ""
        yield (
            f"{printable(where)}: {len(empty)} of {count(len(tensors), 'tensor')}{inside} hold no "
            f"elements: {listing(empty[:4])}{' and more' * (len(empty) > 4)}. A ZeRO-3 or FSDP "
            "model that was saved without being gathered looks like this; the weights are in the "
            "ranks' own checkpoint files."
        )
    for key, child in tree.children(node):
        if tree.is_container(child):
            yield from _emptied(child, where, (*path, key))
