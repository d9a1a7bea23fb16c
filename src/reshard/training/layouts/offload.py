"""accelerate's offloading: a hook keeps a module's values, and lends them for each forward pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import nn

from reshard.training.layouts.local import is_a

_STORES = "accelerate.utils.offload"


def kept(module: nn.Module) -> Iterator[tuple[nn.Module, str, torch.Tensor | None]]:
    """Each owner and attribute that this module's hook fills, with the tensor that it keeps.

    That is None for one on disk, which may be a published checkpoint's own file.
    """
    for hook in _offloading(module._hf_hook) if "_hf_hook" in vars(module) else ():
        options = {"recurse": hook.place_submodules, "remove_duplicate": False}
        buffers = module.named_buffers(**options) if hook.offload_buffers else ()
        for name, _ in chain(module.named_parameters(**options), buffers):
            owner, _, attribute = name.rpartition(".")
            yield module.get_submodule(owner), attribute, _in_memory(hook.weights_map, name)


def _offloading(hook: Any) -> list[Any]:
    inner = [found for one in getattr(hook, "hooks", ()) for found in _offloading(one)]
    is_aligning = is_a(hook, "accelerate.hooks", "AlignDevicesHook")
    return [hook] if is_aligning and hook.offload else inner


def _in_memory(store: Any, name: str) -> torch.Tensor | None:
    if is_a(store, _STORES, "PrefixedDataset"):
        return _in_memory(store.dataset, store.prefix + name)
    held: Mapping = store.state_dict if is_a(store, _STORES, "OffloadedWeightsLoader") else store
    # Another kind of mapping may make a new tensor each time that it is asked.
    return held.get(name) if isinstance(held, dict) else None
