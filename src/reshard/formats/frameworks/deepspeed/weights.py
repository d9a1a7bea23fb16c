"""A DeepSpeed model's state dict: masters where there are any, then frozen, tied and the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from reshard.core import lazy
from reshard.core.errors import damaged, listing
from reshard.core.lazy import LazyTensor
from reshard.core.values import Deferred
from reshard.formats.frameworks import common
from reshard.formats.frameworks.deepspeed import flat


def parameter_shapes(state: Mapping[str, Any]) -> list[flat.Shapes]:
    """The trainable parameters of each flat partition, in the order in which they lie there."""
    shapes = state.get("param_shapes") or []
    return [shapes] if isinstance(shapes, dict) else shapes


def state_dict(
    states: Sequence[Mapping[str, Any]], masters: Mapping[str, Any], stage3: bool, where: object
) -> tuple[dict[str, Any], list[str]]:
    """The weights in the module's own order, and what is wrong with them."""
    first = states[0]
    module = dict(first["module"] or {})
    whole = dict(masters)
    if stage3:
        for name, shape in (first.get("frozen_param_shapes") or {}).items():
            fragments = [state["frozen_param_fragments"][name] for state in states]
            whole |= flat.cut_parameters(fragments, {name: shape}, where, "frozen")
    for alias, name in _aliases(first, module, whole).items():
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
    return module | whole | dict.fromkeys(hollow, Deferred.failing(error)), [common.sentence(error)]


def _aliases(
    state: Mapping[str, Any], module: Mapping[str, Any], whole: Mapping[str, Any]
) -> dict[str, str]:
    """Tied names. Releases before 0.9 list none, but their tied copies share a storage."""
    if state.get("shared_params") is not None:
        return dict(state["shared_params"])
    views = {k: lazy.identity(v) for k, v in module.items() if isinstance(v, LazyTensor)}
    owners = {view: name for name, view in views.items() if name in whole}
    return {name: owners[view] for name, view in views.items() if view in owners}
