"""FSDP2. Its parameters are DTensors; this keeps the modules around them in step."""

from __future__ import annotations

from typing import Any

from torch import nn

from reshard.training.layouts.local import is_a


def is_unit(module: nn.Module) -> bool:
    return is_a(module, "torch.distributed.fsdp", "FSDPModule")


def is_hook(hook: object) -> bool:
    """Whether a state-dict hook is FSDP's, of either generation, and not the module's own."""
    return home(hook).startswith("torch.distributed.")


def home(hook: object) -> str:
    """The Python module that defines a hook."""
    function = getattr(hook, "hook", hook)  # torch wraps the hooks that run before a load
    return str(getattr(function, "__module__", ""))


def reshard(module: Any) -> None:
    """After a forward pass with no backward, a gathered copy stands in place of each shard."""
    if is_unit(module):
        module.reshard()
    for hook in module._state_dict_pre_hooks.values():  # the unit may lie above what we were given
        if home(hook).startswith("torch.distributed.fsdp._fully_shard."):  # FSDP1's would gather
            hook(module, "", False)


def adopt_new_storage(module: Any) -> None:
    """Have each unit pad, and take note of, parameters with new memory or attributes."""
    for unit in module.modules():
        if is_unit(unit):
            unit._apply(lambda tensor: tensor, recurse=False)
