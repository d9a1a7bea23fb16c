"""Modules that only wrap another, known by their type, so that a real `module` keeps its name."""

from __future__ import annotations

from functools import lru_cache

from torch import nn

from reshard.training.layouts.local import internals_of

# Torch's wrapper classes, and the attribute in which each keeps the module that it wraps.
_WRAPPED = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


@lru_cache(maxsize=1024)
def _wrapper_of(cls: type) -> tuple[str, str] | None:
    """For one of torch's wrappers, its name and attribute. A real `module` is thus no wrapper."""
    kinds = (base.__name__ for base in cls.__mro__ if base.__module__.startswith("torch."))
    return next(((kind, _WRAPPED[kind]) for kind in kinds if kind in _WRAPPED), None)


def own_class(module: nn.Module) -> type[nn.Module]:
    """FSDP2 gives a module a subclass of its own making; this is the class underneath."""
    return next(c for c in type(module).__mro__ if not c.__module__.startswith("torch.distributed"))


def class_name(module: nn.Module) -> str:
    return own_class(module).__name__


def layers(module: nn.Module) -> list[nn.Module]:
    """The wrappers of a module from the outside in, and then the module itself."""
    cls: type = module.__class__
    if wrapper := _wrapper_of(cls):
        with internals_of(wrapper[0]):
            return [module, *layers(getattr(module, wrapper[1]))]
    return [module]


def broadcast_buffers(module: nn.Module) -> set[int]:
    """The ids of the buffers that a DDP wrapper overwrites with its first rank's."""
    if not (isinstance(module, nn.parallel.DistributedDataParallel) and module.broadcast_buffers):
        return set()
    buffers = module.module.named_buffers()
    return {id(buffer) for name, buffer in buffers if name not in module.parameters_to_ignore}
