"""ShardedTensor, which FSDP1's sharded state dicts and torchrec use."""

from __future__ import annotations

from typing import Any

from reshard.core.boxes import Box
from reshard.training.layouts.local import Local, Part, dense, internals_of, is_a

_HOME = "torch.distributed._shard.sharded_tensor"


def is_sharded_tensor(value: object) -> bool:
    return is_a(value, _HOME, "ShardedTensorBase")


def describe(tensor: Any, name: str) -> Local:
    with internals_of("ShardedTensor"):
        parts = tuple(part for part in _parts(tensor, name) if part.box.volume)
        facts = tensor.metadata()
        return Local(tuple(facts.size), facts.tensor_properties.dtype, parts, is_spread=True)


def _parts(tensor: Any, name: str) -> list[Part]:
    parts = []
    for shard in tensor.local_shards():
        offsets = tuple(shard.metadata.shard_offsets)
        if is_sharded_tensor(shard.tensor):  # FSDP1 nests its shards inside tensor parallelism's
            parts += [Part(box.shifted(offsets), view) for box, view in _parts(shard.tensor, name)]
        else:
            view = dense(shard.tensor, name)
            parts.append(Part(Box(offsets, tuple(view.shape)), view))
    return parts
