"""What a step function of `torch.optim` needs, learnt from one step on a tiny stand-in."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch.optim import Optimizer

from reshard.core.boxes import Shape
from reshard.naming.group_settings import TARGET_SETTINGS
from reshard.naming.optimizers import MEMBER_KEYS
from reshard.training.layouts.local import Device


def kind_of(optimizer: Optimizer) -> type[Optimizer] | None:
    """The class of torch's whose `step` it has, if any."""
    kind = next(cls for cls in type(optimizer).__mro__ if "step" in vars(cls))
    is_torchs = kind.__module__.startswith("torch.optim.") and kind is not Optimizer
    return kind if is_torchs else None


def count_device(optimizer: Optimizer, group: Mapping, of_parameter: Device) -> Device:
    """Where a step count has to lie, also for a subclass whose own `step` calls torch's."""
    is_near = group.get("fused") or group.get("capturable")
    return of_parameter if is_near or isinstance(optimizer, torch.optim.ASGD) else "cpu"


def lacking_settings(kind: type[Optimizer], stored: Mapping, live: Mapping) -> list[str]:
    """The numbers that show a stored group to be another kind's, which has others instead."""
    defaults = {name: one.default for name, one in inspect.signature(kind).parameters.items()}
    numbers = [name for name, value in defaults.items() if type(value) in (int, float, tuple)]
    is_foreign = any(name not in defaults and name not in live for name in stored)
    return [name for name in numbers if name in live and name not in stored and is_foreign]


def sample(kind: type[Optimizer], settings: Mapping[str, object], ndim: int) -> dict[str, object]:
    """The second parameter's state after one step. L-BFGS keeps none under any but the first.

    The parameter has at least one dimension, and each of size 2. Empty if no step can be taken.
    """
    plain = {k: v for k, v in settings.items() if k not in (*TARGET_SETTINGS, *MEMBER_KEYS)}
    pair = [torch.ones([2] * max(ndim, 1), device="cpu", dtype=torch.float32) for _ in range(2)]
    for as_gradient in (torch.Tensor.clone, torch.Tensor.to_sparse):
        with suppress(Exception), torch.no_grad():
            for parameter in pair:
                parameter.grad = as_gradient(parameter)
            stand_in = kind(pair)  # type: ignore[call-arg]
            stand_in.param_groups[0] |= {k: v for k, v in plain.items() if _is_known(v)}
            inspect.unwrap(kind.step)(stand_in, lambda: 0.0)  # without any hooks
            return stand_in.state[pair[1]]
    return {}


def _is_known(value: object) -> bool:
    """A stored tensor has no values yet."""
    return not any(map(torch.is_tensor, value if isinstance(value, tuple | list) else [value]))


def shape_for(sampled: torch.Tensor, shape: Shape) -> Shape:
    """The shape that a piece of a `sample` has, for a parameter of `shape`."""
    return tuple(size if real > 1 else 1 for real, size in zip(sampled.shape, shape))
