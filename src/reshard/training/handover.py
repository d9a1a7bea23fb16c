"""`transfer`: a load from live state, whose plan is kept for the next one.

A kept plan holds no memory. It names tensors by address and layout, and serves only a call whose
states and arguments have the very same form on every rank. Anything else is planned anew.
"""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Callable, Hashable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from reshard.core import tree
from reshard.core.collector import collector_paused
from reshard.core.errors import ReshardError, UnsupportedError
from reshard.core.lazy import LazyTensor, Reblocking
from reshard.core.pieces import Block, MemoryBlock
from reshard.core.progress import Progress
from reshard.core.team import agree
from reshard.core.torch_bridge import DeviceBlock, block_of
from reshard.naming import evidence
from reshard.naming.renaming import Rename
from reshard.offline import configs
from reshard.storage.locating import is_path
from reshard.training.layouts.local import Part
from reshard.training.layouts.tensors import is_packed, shard_of
from reshard.training.live import entries, peft_models, transformers_models
from reshard.training.live.models import Shards, Slot
from reshard.training.loading import memory_copies
from reshard.training.loading.load import Feed, copy, load
from reshard.training.loading.memory_copies import Repeated
from reshard.training.loading.plan import Plan
from reshard.training.loading.report import LoadReport
from reshard.training.loading.sources import Pooled
from reshard.training.transport import devices
from reshard.training.transport.exchange import RemoteBlock
from reshard.training.transport.pooling import Inlined
from reshard.training.transport.teams import Group, fresh_name, team_for
from reshard.training.transport.transfer import Want

# Enough for a policy, a critic and a reference model, each going two ways.
_PLANS_KEPT = 8


class _Copies(NamedTuple):
    """What a rank does in a transfer."""

    wants: list[Want]
    offered: list[LazyTensor]
    repeated: Repeated

    def moved(self, view: Callable[[Any], Any], block: Callable[[Any], Any]) -> _Copies:
        """With something else for each view of the target, and each block of the source."""
        new = Reblocking(block)
        return _Copies(
            [
                Want(Part(box, view(memory)), new.pieces(want.found), want.label)
                for want in self.wants
                for box, memory in [want.part]
            ],
            list(map(new.tensor, self.offered)),
            {key: new.tensor(tensor) for key, tensor in self.repeated.items()},
        )


class _Address(NamedTuple):
    """Stands for a tensor's memory, and as a block has its dtype."""

    dtype: object
    layout: Hashable

    @staticmethod
    def of(block: Block) -> _Address:
        if isinstance(block, DeviceBlock):
            one = block.tensor
            layout = one.device, one.data_ptr(), one.shape, one.stride()
            return _Address(block.dtype, (*layout, one.is_conj(), one.is_neg()))
        if isinstance(block, MemoryBlock):
            array = block.array
            return _Address(block.dtype, (array.ctypes.data, array.shape, array.strides))
        return _Address(block.dtype, None)


class _Kept(NamedTuple):
    name: str  # the same on all the ranks that drew it up together
    form: object
    renamed: dict[str, str | None]
    copies: _Copies
    has_replicas: bool  # on any rank
    report: LoadReport


_kept: deque[_Kept] = deque(maxlen=_PLANS_KEPT)


def transfer(
    source: object,
    target: object,
    *,
    rename: Rename | None = None,
    shards: Shards | None = None,
    source_shards: Shards | None = None,
    group: Group = None,
    collective: bool = True,
    progress: Progress | None = None,
    **options: Any,
) -> LoadReport:
    """Copies one live state into another, whatever their layouts, and returns a `LoadReport`.

    Every rank that holds a part of either calls it. No file is written, and each rank receives only
    its own shards.

    Args:
        source: The module, or dict of entries, to copy from. A rank that holds none of it passes
            `None`.
        target: The module, or dict of entries, to fill. A rank that holds none of it passes `None`.
        rename: New names for stored weights: a function from the old name to the new, or a dict.
            Its keys are names, prefixes of whole segments, or compiled regular expressions, as in
            `{"encoder": "backbone"}`. A new name of `None` skips the weight. Optimizer state and
            EMA copies are renamed too.
        shards: Declares the target's plain tensors that you split by hand, as `{name: (full shape,
            this rank's offsets)}`.
        source_shards: The same, for the source.
        group: The process group whose ranks make the call together. By default all ranks, once
            `torch.distributed` is initialised.
        collective: `False` makes this rank act alone, without the others.
        progress: A function that is called with the bytes done and the bytes in all, for this rank.
            It may be called from any thread.
        **options: Passed to `load`, such as `strict=`, `at=` and `spelling=`.
    """
    team = team_for(group, collective)

    def describe() -> _Call:
        if is_path(source):
            raise UnsupportedError(
                "transfer takes live state as its source, such as a module, and not a path.",
                "Pass a path to reshard.load.",
            )
        call = _Call(rename)
        call.add_arguments(options | {"ranks": (team.rank, team.size)})
        call.add_state(source, source_shards, is_source=True)
        call.add_state(target, shards)
        devices.synchronize()
        return call

    def choose(ranks: list[tuple[bool, set[str]]]) -> str | None:
        if not any(has_target for has_target, _ in ranks):
            raise UnsupportedError(
                "The target is None on every rank.", "Pass it on at least one rank."
            )
        return min(set.intersection(*(names for _, names in ranks)), default=None)

    with collector_paused():
        call, name = agree(team, describe, lambda call: (target is not None, call.plans()), choose)
        if kept := next((one for one in _kept if one.name == name), None):
            wants, offered, repeated = call.bound(kept.copies)
            if not (kept.has_replicas and memory_copies.compare(team, repeated)[1]):
                copy(wants, offered, team, progress)
                return deepcopy(kept.report)
    options |= {"rename": call.renaming if callable(rename) else rename, "shards": shards}
    state = {} if target is None else target
    report = load(Feed(source, team, source_shards, call.note), state, progress=progress, **options)
    copies = None if kept else call.copies  # a plan that failed on its replicas is still there
    name, has_replicas = team.decide(lambda: copies and bool(copies.repeated), _naming)
    if name and copies:
        _kept.append(_Kept(name, call.form, call.renamed, copies, has_replicas, deepcopy(report)))
    return report


def _naming(has_replicas: list[bool | None]) -> list[tuple[str, bool]]:
    """A plan gets a name only if every rank can keep it. One that cannot says None."""
    name = "" if None in has_replicas else fresh_name()
    return [(name, any(has_replicas))] * len(has_replicas)


@dataclass
class _Call:
    """One rank's side of a transfer."""

    rename: Any
    #: All that a plan depends on. What cannot be compared is an `object()`, which equals nothing.
    form: list[object] = field(default_factory=list)
    memory: dict[_Address, tuple[torch.Tensor, Block]] = field(default_factory=dict)
    #: What a function given as `rename=` answered. Another function may answer alike.
    renamed: dict[str, str | None] = field(default_factory=dict)
    copies: _Copies | None = None
    only_weights: bool = True

    def add_arguments(self, options: dict[str, Any]) -> None:
        rules = "a function" if callable(self.rename) else self.rename
        for path, value in tree.leaves(options | {"rename": rules}):
            is_plain = isinstance(value, str | int | os.PathLike | re.Pattern | torch.device | None)
            self.form.append((path, value if is_plain else object()))
        if (folder := options.get("config_from")) is not None:
            self.form.append(configs.given(configs.named(folder, options.get("storage_options"))))

    def add_state(self, state: object, shards: Shards | None, is_source: bool = False) -> None:
        self.form.append(state is None)
        if state is None:
            return
        try:
            described = entries.describe(state, None, shards)
            self.only_weights &= described.paths == list(described.weights)
            for path, weights in described.weights.items():
                self.only_weights &= not (weights.hooked or weights.holder)
                self.only_weights &= not (is_source and weights.has_copies)  # to compare anew
                self.form += path, evidence.of(weights.mapping), transformers_models.stamp(weights)
                self.form.append(peft_models.is_merged(weights))
                self.form += [(name, self._form_of(one)) for name, one in weights.items()]
        except ReshardError:  # the load will say so, or needs its other arguments for it
            self.only_weights = False

    def _form_of(self, slot: object) -> object:
        if not isinstance(slot, Slot) or is_packed(slot.tensor):  # more than memory makes these
            self.only_weights = False
            return None
        local = slot.carve(slot.tensor)
        held = [(view, block_of(view)) for _, view in local.parts]
        addresses = [_Address.of(block) for _, block in held]
        self.memory.update(zip(addresses, held))
        return type(shard_of(slot.tensor)), local.shape, local.dtype, local.boxes, addresses

    def plans(self) -> set[str]:
        """The names of those that fit this call."""
        fitting = (one for one in _kept if self.only_weights and one.form == self.form)
        return {
            one.name
            for one in fitting
            if all(self.rename(old) == new for old, new in one.renamed.items())
        }

    def renaming(self, name: str) -> str | None:
        self.renamed[name] = new = self.rename(name)
        return new

    def note(self, plan: Plan, found: Pooled) -> None:
        """Take the plan's copies, if they touch no other memory than that of the two states."""
        used: set[_Address] = set()

        def unbound(block: Block) -> _Address | RemoteBlock:
            if isinstance(block, Inlined | RemoteBlock):
                return block.remote if isinstance(block, Inlined) else block
            used.add(address := _Address.of(block))
            return address

        if self.only_weights and plan.only_copies():
            copies = _Copies(plan.wants, found.offered, found.repeated)
            copies = copies.moved(lambda view: unbound(block_of(view)), unbound)
            self.copies = copies if used <= self.memory.keys() else None

    def bound(self, copies: _Copies) -> _Copies:
        def block(kept: _Address | RemoteBlock) -> Block:
            return kept if isinstance(kept, RemoteBlock) else self.memory[kept][1]

        return copies.moved(lambda address: self.memory[address][0], block)
