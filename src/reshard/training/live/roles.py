"""What in live state may differ between ranks, and whether a rank has changed it since a load."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from zlib_ng.zlib_ng import crc32

from reshard.core import torch_bridge, tree
from reshard.core.lazy import LazyTensor
from reshard.core.subclasses import packed
from reshard.core.tree import Node, Path, dotted
from reshard.naming import copies, optimizers
from reshard.naming.copies import BROADCAST, BUFFER, STATE, UNDECLARED, Role
from reshard.training.layouts.local import Local
from reshard.training.layouts.tensors import is_packed, local_of
from reshard.training.live import fingerprints, omitted
from reshard.training.live.entries import Entries, Weights
from reshard.training.live.live_optimizers import LiveOptimizer

#: For each key of a parameter's state, a checksum of what a load left there.
Loaded = dict[Hashable, int]

# A larger tensor is first summed where it lies, which spares a copy from its device.
_FEW_BYTES = 64 << 10
# By the id of each parameter, since torch cannot swap a tensor that has a weak reference.
_loaded: WeakKeyDictionary[Optimizer, dict[int, Loaded]] = WeakKeyDictionary()


@dataclass
class Roles:
    #: A role holds for all that lies under its path. What has none must be equal on all ranks.
    by_path: dict[Path, Role] = field(default_factory=dict)
    loaded: dict[Path, Loaded] = field(default_factory=dict)  # by the path of a parameter's state

    def state_in(self, root: Node) -> Iterator[LazyTensor]:
        """The tensors of the captured tree that are optimizer state."""
        for path, tensor in tree.tensors(root):
            if any(self.by_path.get(path[:n]) == STATE for n in range(len(path) + 1)):
                yield tensor

    def has_changed(self, root: Node, path: Path) -> bool:
        """For a path in the captured tree. What was never loaded counts as changed."""
        above = next((path[:n] for n in range(len(path) + 1) if path[:n] in self.loaded), None)
        if above is None:
            return True
        state = optimizers.boxed(tree.get(root, above))
        key = path[len(above)] if state.keys() != {""} and path != above else ""
        return key not in state or self.loaded[above].get(key) != _checksum(state[key])


def of(entries: Entries, root: Node) -> Roles:
    """`root` is the captured tree."""
    roles, given, says = Roles(), _given(entries), buffers_of(entries)
    by_path = roles.by_path
    for path in entries.paths:
        weights, node = entries.weights.get(path), tree.get(root, path)
        if weights and weights.mapping is None:
            by_path |= {(*path, name): role for name, role in _roles(weights).items() if role}
        elif path in entries.optimizers:
            by_path |= dict.fromkeys(_state_paths(node, path), STATE)
        elif path in entries.stateful and isinstance(entries.stateful[path].target, Optimizer):
            by_path[path] = STATE
        elif path not in entries.per_rank:
            for at in optimizers.find(node, path):
                by_path |= dict.fromkeys(_state_paths(tree.get(root, at), at), STATE)
            for at in _tensors(node, path):
                if copies.is_buffer(dotted(at), says):
                    by_path[at] = given.get(at[-1]) or BUFFER
    for path, top in entries.stateful.items():
        leaving = (at for at, one in top.family(path) if one.omitted.attributes)
        by_path |= {(*at, omitted.KEY): STATE for at in leaving}
    for path, found in entries.optimizers.items():
        for live in found:
            loaded = _loaded.get(live.stepper, {})
            for parameter in (one for one in live.parameters if one.has_state_here):
                paths = [(*path, "state", name) for name in parameter.slots]
                by_path |= dict.fromkeys(paths, STATE)
                if noted := loaded.get(id(parameter.tensor)):
                    roles.loaded |= dict.fromkeys(paths, noted)
    return roles


def buffers_of(entries: Entries) -> dict[str, bool]:
    """For each name of `model=`, whether it is a buffer."""
    return {name: bool(role) for name, role in _given(entries).items()}


def _given(entries: Entries) -> dict[str, Role]:
    return _roles(Weights([model for models in entries.given for model in models]))


def _roles(weights: Weights) -> dict[str, Role]:
    broadcast = {name for model in weights.models for name in model.broadcast}
    return {
        name: UNDECLARED if slot.is_parameter else BROADCAST if name in broadcast else BUFFER
        for name, slot in weights.slots()
    }


def _state_paths(optimizer: dict, path: Path) -> Iterator[Path]:
    for key, value in optimizer.items():
        if key == "state" and isinstance(value, dict):
            yield from ((*path, key, inner) for inner in value)
        elif not str(key).startswith("param_groups"):
            yield (*path, key)


def _tensors(node: Node, path: Path) -> Iterator[Path]:
    if isinstance(node, Local):
        yield path
    for key, child in tree.branches(node):
        yield from _tensors(child, (*path, key))


def note_load(live: LiveOptimizer, is_owner: Callable[[str, Hashable], bool]) -> None:
    """Remember the state that a load has left on this rank, as it may have on all others.

    A rank that never steps a parameter will still hold that at the next save, which can then tell
    it from the owner's. `is_owner` says of a name and a key that this rank has got its own back.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    noted = _loaded[live.stepper] = {}
    for parameter in live.parameters:
        name, slot = next(iter(parameter.slots.items()))
        state = {} if slot.is_split else live.stepper.state.get(parameter.tensor, {})
        pairs = optimizers.boxed(state).items()
        noted[id(parameter.tensor)] = {k: _checksum(v) for k, v in pairs if not is_owner(name, k)}


def _checksum(value: object) -> int:
    """The same for live tensors on any device, and for their captured copies."""
    crc = 0
    for _, leaf in tree.leaves(value):
        leaf = local_of(leaf, "").lazy() if torch.is_tensor(leaf) and is_packed(leaf) else leaf
        if isinstance(leaf, LazyTensor) and (shard := packed.shown_in(leaf)):
            crc = crc32(b"%d" % _checksum(dict(shard.inner)), crc)
            continue
        leaf = leaf.torch() if isinstance(leaf, LazyTensor) else leaf
        if isinstance(leaf, torch.Tensor) and torch_bridge.is_plain(leaf) and not leaf.is_meta:
            few = fingerprints.sums(leaf.detach()) if leaf.nbytes > _FEW_BYTES else leaf.detach()
            crc = crc32(torch_bridge.to_numpy(few.cpu().resolve_conj()).tobytes(), crc)
        else:
            crc = crc32(repr(leaf).encode(errors="replace"), crc)
    return crc
