"""Weights that were saved as empty placeholders, which a file of any format can hold."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from reshard.core import dtypes, findings, tree
from reshard.core.errors import count, listing
from reshard.core.findings import Finding
from reshard.core.lazy import LazyTensor
from reshard.naming import optimizers
from reshard.naming.names import is_within, join, owner

_NAMES_SHOWN = 4
_Tensors = dict[Any, LazyTensor]


def never_gathered(root: object, where: str) -> Iterator[Finding]:
    """ZeRO-3 and FSDP leave an empty vector in the place of a parameter that they have sharded."""
    groups = list(_groups(root, ()))
    for path, tensors in groups:
        if not (empty := [key for key, tensor in tensors.items() if tensor.shape == (0,)]):
            continue
        named = {str(key): tensor for key, tensor in tensors.items()}
        biases = {name: named.get(_bias_of(name)) for name in map(str, empty) if _bias_of(name)}
        weights = [n for n, bias in biases.items() if bias is not None or _last(n) == "weight"]
        # A layer with a bias has outputs, and so its weight has elements.
        proved = any(bias is not None and bias.nbytes for bias in biases.values())
        if not proved and (
            _is_pruned(named) or not (weights or _is_hollow(empty, tensors, groups))
        ):
            continue
        lone = len(weights) == 1 and _has_a_matrix(tensors)
        if lone:  # the others are then buffers, as a model may well have
            empty = [key for key in empty if is_within(str(key), owner(weights[0]))]
        inside = f' in "{tree.dotted(path)}"' if path else ""
        yield findings.inferred(
            findings.EMPTY_WEIGHTS,
            f"{len(empty)} of {count(len(tensors), 'tensor')}{inside} hold no elements: "
            f"{listing(empty, _NAMES_SHOWN)}.",
            "A ZeRO-3 or FSDP model that was saved without being gathered looks like this. Its "
            "weights are in the ranks' own checkpoint files: open their folder.",
            where,
            [(*path, key) for key in empty],
            refutable=(lone or not weights) and not proved and _has_a_matrix(tensors),
        )


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _bias_of(name: str) -> str:
    """What a weight's bias would be called, as `bias_ih_l0` is for `weight_ih_l0`."""
    return join(owner(name), _last(name).replace("weight", "bias")) * ("weight" in _last(name))


def _groups(node: object, path: tree.Path) -> Iterator[tuple[tree.Path, _Tensors]]:
    """The tensors of each dict outside the optimizers."""
    if optimizers.is_optimizer(node):
        return
    tensors = {}
    for key, child in tree.children(node):
        if isinstance(child, LazyTensor):
            tensors[key] = child
        elif tree.is_container(child):
            yield from _groups(child, (*path, key))
    if tensors:
        yield path, tensors


def _is_pruned(tensors: dict[str, LazyTensor]) -> bool:
    """Sharding empties no buffer and leaves no matrix, so this model has layers of no width."""
    return any(
        not tensor.nbytes and (tensor.ndim > 1 or name.endswith("running_mean"))
        for name, tensor in tensors.items()
    )


def _is_hollow(empty: list, tensors: _Tensors, groups: list[tuple[tree.Path, _Tensors]]) -> bool:
    """Parameters of other names than "weight" show only by their number.

    They are most of the tensors, and either no matrix is left or their modules hold nothing else.
    """
    floats = [str(key) for key in empty if dtypes.is_float(tensors[key].dtype)]
    if any(_has_a_matrix(others) for _, others in groups):
        filled = {owner(str(key)) for key, tensor in tensors.items() if tensor.nbytes}
        floats = [name for name in floats if owner(name) not in filled]
    return len(floats) > 1 and 2 * len(floats) > len(tensors) and "." in "".join(floats)


def _has_a_matrix(tensors: _Tensors) -> bool:
    return any(tensor.ndim > 1 for tensor in tensors.values())
