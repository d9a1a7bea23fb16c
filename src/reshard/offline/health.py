"""What is wrong with a checkpoint, as far as that shows without reading its tensors."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from reshard.core import tree
from reshard.core.errors import ReshardError, count, listing, printable
from reshard.core.lazy import LazyTensor
from reshard.formats import dcp
from reshard.formats.codecs import checksums
from reshard.naming import optimizers
from reshard.offline.opening import Opened

_ABOUT_A_FILE = re.compile(r".*?: (this file is missing|the file is cut short)")


def problems(checkpoint: Opened) -> list[str]:
    index, found = checkpoint.index, []
    if checkpoint.place and (index.producer or "").startswith("reshard"):
        found = checksums.file_problems(dcp.folder_of(checkpoint.place) or checkpoint.place)
    return list(
        dict.fromkeys([*index.problems, *found, *_emptied(checkpoint.names.root, index.where)])
    )


def cause(error: ReshardError) -> str:
    """An error's message without its last line, which is the remedy."""
    lines = str(error).split("\n")
    return " ".join(line.strip() for line in lines[:-1] or lines)


def is_known(error: ReshardError, known: Iterable[str]) -> bool:
    """Whether an error only repeats, for one more tensor, that a file is missing or cut short."""
    match = _ABOUT_A_FILE.match(str(error))
    return bool(match and any(problem.startswith(match[0]) for problem in known))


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
