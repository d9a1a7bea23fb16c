"""Optimizer state that belongs to one shard of a parameter, and is no part of a larger tensor.

Factors or blocks that a rank computes from its own shard are stored under a key that names the
shard, such as `__shard__[0:160, 0:128]`. They return to whichever rank holds that very shard.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property
from typing import TypeGuard

import torch
from zlib_ng.zlib_ng import crc32

from reshard.core import tree
from reshard.core.errors import MismatchError, listing
from reshard.naming.optimizers import is_count
from reshard.training.layouts.tensors import is_distributed
from reshard.training.live.live_optimizers import LiveOptimizer, Parameter
from reshard.training.live.models import Slot

_PREFIX = "__shard__"


def key_of(parameter: Parameter) -> str:
    boxes = {
        n: "".join(map(str, s.carve(parameter.tensor).boxes)) for n, s in parameter.slots.items()
    }
    # A flat parameter's shard is a range of many, too many to list.
    return _PREFIX + (
        f"[{crc32(repr(boxes).encode()):08x}]" if parameter.is_flat else min(boxes.values())
    )


class Keyer:
    """For one optimizer of sharded parameters."""

    def __init__(self, live: LiveOptimizer) -> None:
        self._live = live

    def __call__(
        self, value: tree.Node, key: Hashable, parameter: Parameter, slot: Slot
    ) -> tree.Node:
        """One key of a parameter's state, with each tensor of its shard in a dict of its own."""

        def keyed(one: object) -> object:
            if not _is_sized(one) or is_count(key, one.shape):
                return one
            # A lone number may be the one block of a short shard, or the same on every rank.
            is_own = not is_distributed(one) and (one.numel() != 1 or key in self._sized_keys)
            return {key_of(parameter): one} if slot.member or slot.declared or is_own else one

        return tree.map_leaves(value, keyed)

    @cached_property
    def _sized_keys(self) -> set[Hashable]:
        return {
            path[0]
            for parameter, state in self._live.states()
            for path, one in tree.leaves(dict(state))
            if is_distributed(parameter.tensor) and _is_sized(one)
            if one.numel() > 1 and not is_distributed(one)
        }


def _is_sized(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.ndim > 0


def is_keyed(node: object) -> TypeGuard[dict]:
    return isinstance(node, dict) and any(str(key).startswith(_PREFIX) for key in node)


def holds_any(node: tree.Node) -> bool:
    return is_keyed(node) or any(holds_any(child) for _, child in tree.branches(node))


def own(stored: dict, parameter: Parameter, label: str, where: str) -> object:
    if (key := key_of(parameter)) not in stored:
        shards = listing(str(one).removeprefix(_PREFIX) for one in stored)
        raise MismatchError(
            f"{label} is not shaped like its parameter. It was saved for the shards {shards}, and "
            f"this rank has the shard {key.removeprefix(_PREFIX)}.",
            "Load it in the layout that saved it, or leave the optimizer out of the state.",
            where,
        )
    return stored[key]
