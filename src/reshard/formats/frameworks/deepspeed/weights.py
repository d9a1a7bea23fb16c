"""A DeepSpeed model's state dict: masters where there are any, then frozen, tied and the rest."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from reshard.core import lazy
from reshard.core.errors import UnsupportedError, damaged, listing
from reshard.core.findings import Finding
from reshard.core.lazy import LazyTensor
from reshard.core.values import Deferred
from reshard.formats.frameworks.common import same_shape
from reshard.formats.frameworks.deepspeed import flat
from reshard.naming import names

_QUANTIZED = "zero_quantized_nontrainable_weights"


def zero_setting(state: Mapping[str, object], key: str) -> object:
    return _setting(state, "zero_optimization", key)


def _setting(state: Mapping[str, object], *path: str) -> object:
    """One of the settings that were saved, or 0. The config may be a mere path."""
    node = state.get("ds_config")
    for key in path:
        node = node.get(key, 0) if isinstance(node, dict) else 0
    return node


def parameter_shapes(state: Mapping[str, Any]) -> list[flat.Shapes]:
    """The trainable parameters of each flat partition, in the order in which they lie there."""
    shapes = state.get("param_shapes") or []
    return [shapes] if isinstance(shapes, dict) else shapes


def state_dict(
    states: Sequence[Mapping[str, Any]], masters: Mapping[str, object], stage3: bool, where: object
) -> tuple[dict[str, Any], list[Finding]]:
    """The weights in the module's own order, and what is wrong with them."""
    first = states[0]
    module = dict(first["module"] or {})
    whole = dict(masters)
    if stage3:
        for name, shape in (first.get("frozen_param_shapes") or {}).items():
            fragments = [state["frozen_param_fragments"][name] for state in states]
            if fragments[0].dtype == np.int8 and zero_setting(first, _QUANTIZED):
                raise UnsupportedError(
                    "the frozen weights were saved as int8 codes without their scales "
                    f"({_QUANTIZED}).",
                    "Save again with a newer DeepSpeed, or without that setting.",
                    where,
                )
            whole |= flat.cut_parameters(fragments, {name: shape}, where, "frozen")
    key_of = _state_dict_keys(module)
    whole = {key_of(name): value for name, value in whole.items()}
    listed = dict(first.get("shared_params") or {})
    aliases = {key_of(alias): key_of(name) for alias, name in listed.items()}
    for alias, name in (_sharing_storage(module, whole) | aliases).items():
        if alias not in whole and name in whole and alias in module:
            whole[alias] = whole[name]
    hollow = [
        name
        for name, value in module.items()
        if stage3
        and name not in whole
        and isinstance(value, LazyTensor)
        and value.shape == (0,)
        and name not in first["buffer_names"]
        and not name.endswith("_extra_state")
    ]
    if not hollow:
        return module | whole, []
    error = damaged(where, f"ZeRO stage 3 saved only empty placeholders for {listing(hollow)}")
    return module | whole | dict.fromkeys(hollow, Deferred.failing(error)), [Finding(error)]


def rounded_copies(state: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    """The module's counterparts of `weights`, unless the run kept them apart by design.

    ZenFlow updates the two at different steps, and compression quantizes the module's in place.
    """
    quantizing = ("compression_training", "weight_quantization", "shared_parameters", "enabled")
    if zero_setting(state, "zenflow") not in (0, None) or _setting(state, *quantizing):
        return {}
    return {
        name: copy
        for name, copy in (state["module"] or {}).items()
        if copy is weights[name] or same_shape(copy, weights[name])
    }


def _state_dict_keys(module: Mapping[str, object]) -> Callable[[str], str]:
    """Activation checkpointing's wrapper is in a parameter's name, and not in its key."""
    keys = {names.plain(key): key for key in module}
    return lambda name: name if name in module else keys.get(names.plain(name), name)


def _sharing_storage(module: Mapping[str, object], whole: Mapping[str, object]) -> dict[str, str]:
    """Ties that go unlisted: all before release 0.9, and since then those within one module."""
    views = {k: lazy.identity(v) for k, v in module.items() if isinstance(v, LazyTensor)}
    owners = {view: name for name, view in views.items() if name in whole}
    return {name: owners[view] for name, view in views.items() if view in owners}
