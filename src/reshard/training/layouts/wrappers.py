"""Modules that only wrap another, known by their type, so that a real `module` keeps its name."""

from __future__ import annotations

from torch import nn

from reshard.naming.outlines import wrapper_of
from reshard.training.layouts.local import internals_of


def layers(module: nn.Module) -> list[nn.Module]:
    """The wrappers of a module from the outside in, and then the module itself."""
    cls: type = module.__class__
    if wrapper := wrapper_of(cls):
        with internals_of(wrapper[0]):
            return [module, *layers(getattr(module, wrapper[1]))]
    return [module]


def broadcasts_buffers(module: nn.Module) -> bool:
    return isinstance(module, nn.parallel.DistributedDataParallel) and module.broadcast_buffers
