"""Modules that only wrap another, known by their type, so that a real `module` keeps its name."""

from __future__ import annotations

from torch import nn

from reshard.training.layouts.local import internals_of, is_a

_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel", "_fsdp_wrapped_module"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
)


def layers(module: nn.Module) -> list[nn.Module]:
    """The wrappers of a module from the outside in, and then the module itself."""
    for home, name, attribute in _WRAPPERS:
        if is_a(module, home, name):
            with internals_of(name):
                return [module, *layers(getattr(module, attribute))]
    return [module]


def broadcasts_buffers(module: nn.Module) -> bool:
    return isinstance(module, nn.parallel.DistributedDataParallel) and module.broadcast_buffers
