"""State that an optimizer or a scheduler keeps in attributes, and leaves out of its state dict."""

from __future__ import annotations

import inspect
import io
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from reshard.core import tree
from reshard.core.errors import UnsupportedError
from reshard.core.tree import Path
from reshard.training.live import caches, generators, objects, usage
from reshard.training.live.usage import Usage

#: The key under which such attributes are stored, beside the keys of the state dict.
KEY = "__attributes__"
# After a cache's key, this is the key of the fingerprint of its settings.
_SETTINGS = " (settings)"

_EDITABLE = (dict, list, set, deque, torch.Tensor, np.ndarray)


class References:
    """Parameters, and their `id()`s, as text that means the same in another process.

    Of the `stepped` tensors, those that no model has are values: fp32 masters, for example.
    """

    def __init__(self, stepped: Sequence[torch.Tensor], in_models: Collection[int]) -> None:
        known = [(at, p) for at, p in enumerate(stepped) if id(p) in in_models or not in_models]
        self._meant: dict[str, Any] = {f"<parameter {at}>": one for at, one in known}
        self._meant |= {f"<id of parameter {at}>": id(one) for at, one in known}
        self.stepped = stepped
        self._places, self._in_models = {id(one): at for at, one in known}, in_models

    def is_address(self, value: object) -> bool:
        return type(value) is int and value in self._places

    def is_value(self, value: object) -> bool:
        """Whether it is a tensor that no model saves."""
        is_parameter = id(value) in self._places or id(value) in self._in_models
        return isinstance(value, torch.Tensor | np.ndarray) and not is_parameter

    def written(self, node: Any) -> Any:
        if id(node) in self._places:
            return f"<parameter {self._places[id(node)]}>"
        if self.is_address(node):
            return f"<id of parameter {self._places[node]}>"
        return _mapped(node, self.written)

    def resolved(self, node: object) -> Any:
        return self._meant.get(node, node) if type(node) is str else _mapped(node, self.resolved)


def _mapped(node: object, function: Callable[[Any], Any]) -> Any:
    if type(node) is set:
        return set(map(function, node))
    if not tree.is_container(node):
        return node
    return tree.rebuilt(node, [(function(k), function(v)) for k, v in tree.children(node)])


@dataclass(frozen=True)
class Attribute:
    owner: object
    name: str
    #: False where it may as well be a cache, a constant or a flag, so that a file may lack it.
    is_needed: bool = True

    @property
    def value(self) -> Any:
        """As data. An attribute that the first step creates is None until then."""
        value = objects.attributes(self.owner).get(self.name)
        if isinstance(value, defaultdict) and not isinstance(value.default_factory, type):
            return dict(value)
        return generators.state_of(value) if generators.is_generator(value) else value

    def require_data(self) -> None:
        if isinstance(self.value, Iterator):
            raise UnsupportedError(
                f"{type(self.owner).__name__}.{self.name} is an iterator, whose position cannot "
                "be saved.",
                "Count with a number instead, or have state_dict and load_state_dict deal with it.",
            )

    def put(self, value: object) -> None:
        """A generator or a container stays the object that others may hold too."""
        old = objects.attributes(self.owner).get(self.name)
        if generators.is_generator(old) and not isinstance(value, type(old)):
            generators.restore(old, value)
        elif (new := objects.filled(old, value)) is not old or not hasattr(self.owner, self.name):
            object.__setattr__(self.owner, self.name, new)


@dataclass(frozen=True)
class Search:
    covered: Collection[str]  # the names that the state dict deals with
    known: set[int]  # the ids of what is saved already
    references: References

    def owners(self, layer: object) -> Iterator[tuple[Path, object, Usage]]:
        """An optimizer or scheduler and its helper objects, each with the code that runs on it."""
        found: list[tuple[Path, object, Usage]]
        found = [] if is_torchs(layer) else [((), layer, usage.at_work(type(layer)))]
        for above, owner, code in found:
            yield above, owner, code
            for path, one in objects.held(owner):
                is_edited = path[0] in code.edited and len(path) > 1
                is_rebuilt = path[0] in code.assigned or is_edited or id(one) in self.known
                if not is_rebuilt and _is_helper(one, owner):
                    self.known.add(id(one))
                    called = usage.of_helper(type(one), code)
                    found.append(((*above, *self.references.written(path)), one, called))

    def attributes(self, owner: object, code: Usage, is_helper: bool) -> Iterator[Attribute]:
        covered = {*self.covered, "param_groups", "defaults"}
        reset = usage.of_method(type(owner), "load_state_dict").named
        carried = code.carried - usage.set_by_caller(type(owner))
        for name, value in objects.attributes(owner).items():
            leaves = [] if name in covered else [leaf for _, leaf in tree.leaves(value)]
            if name in covered or id(value) in self.known or any(map(_is_no_data, leaves)):
                continue
            tensors, is_used = list(filter(self.references.is_value, leaves)), name in code.used
            if generators.is_generator(value) or isinstance(value, Iterator):
                is_state = is_needed = is_used and not _has_ended(value)
            elif name in carried:
                is_log = not is_used and (tree.is_container(value) or isinstance(value, float))
                is_state = not is_log and (name in code.assigned or isinstance(value, _EDITABLE))
                is_needed = bool(tensors) or (name in code.advanced and is_used)
            else:
                is_state = not (is_helper or name in code.assigned) and self._move(tensors, owner)
                is_needed = tree.is_container(value)
            if is_state:
                is_flag = isinstance(value, bool)
                yield Attribute(owner, name, is_needed and not is_flag and name not in reset)

    def _move(self, tensors: list[Any], owner: object) -> bool:
        """Whether tensors that no method plainly changes are state, and no table of rates or data.

        Code may reach them through `zip`, or hand them to a function.
        """
        stepped = [one for one in self.references.stepped if not is_lazy(one)]
        if not {one.shape for one in stepped if one.ndim}.isdisjoint(t.shape for t in tensors):
            return True
        is_written = any(
            torch.is_tensor(one) and not one.is_inference() and one._version for one in tensors
        )
        return isinstance(owner, Optimizer) and (is_written or len(tensors) == len(stepped) > 1)


@dataclass
class Omitted:
    #: By their stored keys. Those of a wrapper begin with the name of its class.
    attributes: dict[str, Attribute] = field(default_factory=dict)
    _owners: dict[str, object] = field(default_factory=dict)

    def add(self, layer: object, search: Search, is_innermost: bool) -> None:
        prefix = () if is_innermost else (type(layer).__name__,)
        for path, owner, code in search.owners(layer):
            self._owners[tree.dotted((*prefix, *path))] = owner
            for one in search.attributes(owner, code, is_helper=bool(path)):
                self.attributes[tree.dotted((*prefix, *path, one.name))] = one

    def values(self) -> dict[str, Any]:
        """As they are stored."""
        found = {key: one.value for key, one in self.attributes.items()}
        return found | {key + _SETTINGS: n for key, _, n in self._caches() if key in found}

    def outdated(self, stored: dict[str, Any], keeps_groups: bool) -> set[str]:
        """The caches that were worked out from other settings than the target has now."""
        return {
            key
            for key, cache, now in self._caches()
            if stored.get(key + _SETTINGS, now) != now or (keeps_groups and cache.is_of_groups)
        }

    def _caches(self) -> Iterator[tuple[str, caches.Cache, int]]:
        for path, owner in self._owners.items():
            for name, cache in caches.of(owner).items():
                yield f"{path}.{name}" if path else name, cache, cache.fingerprint(owner)

    def at(self, key: str) -> Attribute | None:
        """Also one that does not exist yet, because the first step creates it."""
        path, _, name = key.rpartition(".")
        owner = self._owners.get(path)
        is_used = name in objects.attributes(owner) or name in usage.at_work(type(owner)).assigned
        return self.attributes.get(key) or (Attribute(owner, name) if is_used else None)


def covered(layer: object, saved: object, references: References) -> set[str]:
    """The attributes that a state dict deals with. `saved` is None if `layer` was not asked."""
    if saved is None:
        return {"state"}  # which the layer that was asked has too
    keys = {key for key, _ in tree.children(saved)} - {"state"}
    # Keys from `id()` mean nothing to `load_state_dict` in another process.
    if any(references.is_address(key) for path, _ in tree.leaves(saved) for key in path):
        return keys
    return keys | usage.of_method(type(layer), "state_dict").named


def is_torchs(value: object) -> bool:
    """torch's own optimizers and schedulers leave nothing out."""
    return type(value).__module__.startswith("torch.")


def _is_no_data(value: object) -> bool:
    if type(value) in weakref.ProxyTypes:
        return True
    return callable(value) or isinstance(value, io.IOBase) or objects.holds_trained(value)


def _has_ended(value: object) -> bool:
    """As `model.parameters()` has, once an optimizer is built from it."""
    return inspect.isgenerator(value) and value.gi_frame is None


def _is_helper(value: object, owner: object) -> bool:
    """Neither an object of another library, such as a logger, nor the trainer is its to save."""
    packages = {type(one).__module__.partition(".")[0] for one in (value, owner)}
    near = (one for _, one in objects.held(value))
    is_above = any(one is owner or isinstance(one, nn.Module) for one in near)
    return len(packages) == 1 and not is_above and not objects.is_trained(value)
