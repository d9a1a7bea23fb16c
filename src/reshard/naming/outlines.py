"""The outline of a torch module: its names, shapes and ties, read without importing torch."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from reshard.core.errors import MismatchError, UnsupportedError
from reshard.core.index import Outline, Weight
from reshard.naming.names import join

# Torch's wrapper classes, and the attribute in which each keeps the module that it wraps.
_WRAPPED = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


@lru_cache(maxsize=1024)
def wrapper_of(cls: type) -> tuple[str, str] | None:
    """For one of torch's wrappers, its name and attribute. A real `module` is thus no wrapper."""
    kinds = (base.__name__ for base in cls.__mro__ if base.__module__.startswith("torch."))
    return next(((kind, _WRAPPED[kind]) for kind in kinds if kind in _WRAPPED), None)


def outline_of(module: Any, optimizer: Any = None) -> Outline:
    """The outline of a module, with the groups of its optimizer if that is given."""
    if not hasattr(module, "_parameters"):
        raise UnsupportedError(
            f"Expected a torch module, not {type(module).__name__}.",
            "Pass the model, or a (model, optimizer) pair. It may be on the meta device.",
        )
    weights, classes = [], {}
    first: dict[int, str] = {}
    for prefix, owner in _submodules(module, ""):
        classes[prefix] = class_name(owner)
        for key, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is not None and key not in owner._non_persistent_buffers_set:
                name, is_parameter = join(prefix, key), key in owner._parameters
                trainable = is_parameter and tensor.requires_grad
                tied_to = first.get(id(tensor))
                weights.append(Weight(name, tuple(tensor.shape), is_parameter, trainable, tied_to))
                first.setdefault(id(tensor), name)
    return Outline(
        tuple(weights), classes, None if optimizer is None else _groups(optimizer, first)
    )


def _submodules(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    kind, attribute = wrapper_of(module.__class__) or ("", "")
    if kind == "FullyShardedDataParallel":
        raise UnsupportedError(
            f"{prefix or 'The model'} is wrapped by FSDP1, which hides its parameters' shapes.",
            "Pass the model as it is before wrapping. It may be on the meta device.",
        )
    if attribute:
        yield from _submodules(getattr(module, attribute), prefix)
        return
    yield prefix, module
    for key, child in module._modules.items():
        if child is not None:
            yield from _submodules(child, join(prefix, key))


def class_name(module: Any) -> str:
    """FSDP2 gives a module a subclass of its own making; this is the class underneath."""
    own = (
        cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch.distributed")
    )
    return next(own).__name__


def _groups(optimizer: Any, names: dict[int, str]) -> tuple[tuple[str, ...], ...]:
    if not hasattr(optimizer, "param_groups"):
        raise UnsupportedError(
            f"Expected a torch optimizer, not {type(optimizer).__name__}.",
            "Pass the model alone, or a (model, optimizer) pair.",
        )
    groups = [group["params"] for group in optimizer.param_groups]
    if not all(id(parameter) in names for group in groups for parameter in group):
        raise MismatchError(
            "The optimizer holds parameters that are not the model's.",
            "Pass an optimizer that was built from this model's own parameters.",
        )
    return tuple(tuple(names[id(parameter)] for parameter in group) for group in groups)
