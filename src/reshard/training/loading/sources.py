"""A `source` argument as an index: a path, an opened checkpoint, or state in memory."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from reshard.core import lazy, torch_bridge, tree
from reshard.core.errors import StorageError, UnsupportedError
from reshard.core.findings import Finding
from reshard.core.index import Hints, Index, Masters, Outline
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Block, MemoryBlock
from reshard.core.team import Alone, Team, attempt
from reshard.core.torch_bridge import DeviceBlock
from reshard.formats.rank_files import flat, units
from reshard.naming.copies import Chooser, Reader, buffers_of
from reshard.offline import checkpoint, masters
from reshard.offline.checkpoint import Checkpoint
from reshard.offline.opening import Opened
from reshard.storage.locating import is_path
from reshard.training.layouts.local import Local
from reshard.training.live import capture, census, entries, holders, peft_models
from reshard.training.live.capture import Captured, Shared
from reshard.training.live.models import Shards
from reshard.training.loading import adapter_folders, memory_copies
from reshard.training.loading.memory_copies import Repeated
from reshard.training.transport import devices

_IN_MEMORY = "the source"
_FLAT = (
    "The source holds FSDP's flat parameters, which have no names or shapes. Pass the FSDP model "
    "and its optimizer themselves as the source."
)


class _Stamp(NamedTuple):
    """What a rank has opened."""

    where: str
    fingerprint: int
    #: If it is remote. URLs that differ only in their queries are shown alike.
    url: str
    adapter: str | None
    is_stored: bool

    @staticmethod
    def of(one: Opened) -> _Stamp:
        index, url = one.index, one.place.url if one.place and one.remote else ""
        adapter = one.adapter.url if one.adapter else None
        return _Stamp(index.where, index.fingerprint, url, adapter, index.format != "memory")


#: What a rank tells the first of its argument.
Summary = tuple[_Stamp | None, capture.Summary | None]


@dataclass(frozen=True)
class Given:
    """What one rank made of its argument. With neither field, it passed None."""

    opened: Opened | None = None
    captured: Captured | None = None

    def summary(self) -> Summary:
        stamp = _Stamp.of(self.opened) if self.opened else None
        return stamp, capture.summary(self.captured) if self.captured else None


@dataclass(frozen=True)
class Agreement:
    """What the ranks' arguments are, taken together."""

    where: str
    pooled: bool  # some rank has no files of its own to read
    same_files: bool  # and the same adapter, so that one name has the same values on every rank
    remote: bool
    shared: Shared
    is_live: bool  # no rank has opened a checkpoint


@dataclass(frozen=True)
class Pooled:
    index: Index
    #: What this rank's argument says about it.
    opened: Opened
    #: What chose among the ranks' copies, and will again once the target is known.
    copies: Chooser
    offered: list[LazyTensor] = field(default_factory=list)
    repeated: Repeated = field(default_factory=dict)


def open_source(
    source: object,
    team: Team,
    shards: Shards | None = None,
    adapters: Collection[str] = (),
    **options: Any,
) -> Given:
    """`adapters` names those of the target. `options` are those of `reshard.open`."""
    if source is None:
        return Given()
    if isinstance(source, Checkpoint) or is_path(source):
        look = adapters and is_path(source)
        found = adapter_folders.opened(source, adapters, options) if look else None
        return Given(found or checkpoint.opened(source, **options))
    state = tree.plain(source)
    if not (isinstance(state, dict | list | tuple) or holders.is_live(state)):
        raise UnsupportedError(
            f"The source must be a path, a URL, an opened checkpoint or a dict, not {source!r:.80}."
        )
    described = entries.describe(state, None, shards)
    peft_models.require_unmerged(described.weights.values() if adapters else ())
    return Given(captured=capture.capture(described, team, True))


def of_this_process(state: object) -> tuple[Any, Outline | None]:
    """Live state as a tree of lazy tensors, for a verb that is not collective.

    With it comes its `model=`, if it has one model and that model's optimizer.
    """
    described = entries.describe(state)
    peft_models.require_unmerged(described.weights.values())
    captured = capture.capture(described, Alone())
    devices.synchronize()

    def whole(local: Local, label: str) -> LazyTensor:
        if not local.is_whole:
            raise UnsupportedError(
                f"{label} is sharded, and other ranks hold some of it.",
                "Pass reshard.state_dict(state), which gathers it, or a save of it.",
            )
        return local.lazy(label)

    shared = capture.merge([capture.summary(captured)])
    model = census.outline(described)
    own = {weight.name for weight in model.weights} if model else set()
    is_one_pair = model and model.groups and all(own.issuperset(group) for group in model.groups)
    return shared.into(capture.to_lazy(captured.tree, whole)), model if is_one_pair else None


def compare(summaries: list[Summary]) -> Agreement:
    stamps = [stamp for stamp, _ in summaries if stamp]
    trees = [captured for _, captured in summaries if captured]
    if not stamps and not trees:
        raise UnsupportedError("The source is None on every rank.", "Pass it on at least rank 0.")
    seen: dict[str, int] = {}
    for where, fingerprint, url, *_ in stamps:
        if seen.setdefault(url or where, fingerprint) != fingerprint:
            raise StorageError(
                "the ranks see different checkpoints there.",
                "If a save replaced it just now, load again. Otherwise put it where all ranks "
                "share it.",
                where,
            )
    pooled = len(stamps) < len(summaries)
    where = stamps[0].where if stamps else _IN_MEMORY
    is_one = len(seen) == len({stamp.adapter for stamp in stamps}) == 1
    same_files = not pooled and is_one and all(stamp.is_stored for stamp in stamps)
    shared = capture.merge(trees) if trees else Shared()
    return Agreement(
        where, pooled, same_files, same_files and bool(stamps[0].url), shared, not stamps
    )


def resolve(
    given: Given,
    agreed: Agreement,
    hints: Callable[[], Hints | None],
    targets: Iterable[torch.Tensor],
    team: Team,
    reader: Reader,
) -> Pooled:
    """Collective. `targets` is the memory that the load will write, which the source may share."""

    def refined() -> Opened | None:
        one = given.opened
        one = one.hinted(said) if one and one.index.refine and (said := hints()) else one
        return one if one is None or (one.index.masters and agreed.same_files) else one.sampled

    opened = attempt(team, refined)
    if opened and opened.index.masters:
        opened = _sampled_together(opened, opened.index.masters, team)
    index = opened.guarded if opened else None

    def settled(found: Index) -> Pooled:
        source = given.opened or Opened(found)
        model = {**buffers_of(source.outline), **reader.model}
        copies = Chooser(found.where, replace(reader, model=model), found.world_size)
        return Pooled(replace(found, tree=copies.settled(found.tree)), source, copies)

    if index and not agreed.pooled and index.format != "memory":
        return settled(index)

    def own() -> Any:
        if given.captured is None:
            return opened and _apart_from(opened.for_others(), targets)
        devices.synchronize()
        root = capture.to_lazy(given.captured.tree, skip_meta=True)
        return _apart_from(agreed.shared.into(root, given.captured.shared), targets)

    root, offered, repeated = memory_copies.pool(team, own, (given.captured or Captured()).roles)
    base = index or Index(None, "memory", agreed.where, world_size=team.size)
    if not index and any(units.is_flat(key) for _, node in flat.dicts(root) for key in node):
        base = replace(base, problems=(Finding(UnsupportedError(_FLAT)),))
    return replace(settled(replace(base, tree=root)), offered=offered, repeated=repeated)


def _sampled_together(opened: Opened, stored: Masters, team: Team) -> Opened:
    """Collective. Ranks that read the same files each compare a share of the masters."""
    shares = team.share(lambda: masters.differing_at_ends(stored, team.rank, team.size))
    differing = list(dict.fromkeys(name for names in shares for name in names))
    return attempt(team, lambda: opened.compared(differing))


def _apart_from(root: object, targets: Iterable[torch.Tensor]) -> object:
    """The tree with a copy of each block that the load would overwrite while still reading it."""
    storages = (tensor.untyped_storage() for tensor in targets if not tensor.is_meta)
    spans = sorted((s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages)
    starts, ends = [start for start, _ in spans], list(accumulate((end for _, end in spans), max))

    def is_written(address: int) -> bool:
        return (at := bisect_right(starts, address)) > 0 and address < ends[at - 1]

    def safe(block: Block) -> Block:
        if isinstance(block, MemoryBlock) and is_written(block.array.ctypes.data):
            return MemoryBlock(block.array.copy())
        if isinstance(block, DeviceBlock) and is_written(block.tensor.data_ptr()):
            return torch_bridge.block_of(block.tensor.clone())
        return block

    def visit(leaf: object) -> object:
        if isinstance(leaf, np.ndarray):
            return leaf.copy() if is_written(leaf.ctypes.data) else leaf
        return moved.tensor(leaf) if isinstance(leaf, LazyTensor) else leaf

    moved = lazy.Reblocking(safe)
    return tree.map_leaves(root, visit)
