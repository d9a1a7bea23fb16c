"""State-dict hooks that a program has put on a wrapper, such as a compiled model or DDP.

They run as hooks of the module inside, and see the names that they would see on the wrapper.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from torch import nn

from reshard.training.layouts import fsdp2

#: A module's tables of state-dict hooks.
HOOK_TABLES = BEFORE_SAVE, AFTER_SAVE, BEFORE_LOAD, AFTER_LOAD = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def of(layers: Sequence[nn.Module], table: str) -> dict[Hashable, Callable]:
    """The hooks in one table of a module and of its wrappers, in torch's order, without FSDP's."""
    *outer, module = layers
    found: list[dict] = []
    for at, layer in enumerate(outer):
        inside = zip(outer[at:], layers[at + 1 :])
        # A wrapper that has a hook of torch's takes its own name out again.
        shown = [
            (a, b) for a, b in inside if not any(map(fsdp2.is_hook, a._state_dict_hooks.values()))
        ]
        heads = [name for a, b in shown for name, child in a._modules.items() if child is b]
        call = partial(_call, table, layer, heads)
        found.append({key: partial(call, hook) for key, hook in _own(layer, table).items()})
    found.append(_own(module, table))
    ordered = found if table in (BEFORE_SAVE, BEFORE_LOAD) else reversed(found)
    return {key: hook for hooks in ordered for key, hook in hooks.items()}


def _own(module: nn.Module, table: str) -> dict:
    return {key: hook for key, hook in getattr(module, table).items() if not fsdp2.is_hook(hook)}


def _call(table: str, wrapper: nn.Module, heads: list[str], hook: Callable, *args: Any) -> object:
    if table in (BEFORE_SAVE, AFTER_LOAD):
        return hook(wrapper, *args[1:])
    state, prefix = args[:2] if table == BEFORE_LOAD else args[1:3]
    head = "".join(f"{name}." for name in heads)
    added = _renamed(state, prefix, lambda name: head + name)
    result = hook(*args) if table == BEFORE_LOAD else hook(wrapper, *args[1:])
    # A hook may have taken the wrapper's name out, or put it in once more.
    back = added | {head + new: old for new, old in added.items()}
    _renamed(result or state, prefix, lambda name: back.get(name, name.removeprefix(head)))
    return result


def _renamed(state: dict, prefix: str, rename: Callable[[str], str]) -> dict[str, str]:
    """Rename the keys under `prefix` in place. Returns the old name of each new one."""
    own = {key[len(prefix) :]: state.pop(key) for key in list(state) if key.startswith(prefix)}
    state.update({prefix + rename(name): value for name, value in own.items()})
    return {rename(name): name for name in own}
