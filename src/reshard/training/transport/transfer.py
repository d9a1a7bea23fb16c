"""Filling live memory from stored pieces: in place, through a ring of buffers, or from a peer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from reshard.core import lazy, torch_bridge
from reshard.core.boxes import Box, intersect
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Piece, Read
from reshard.storage import engine
from reshard.storage.threads import thread_count
from reshard.training.layouts.local import Part
from reshard.training.transport import devices, exchange


class Want(NamedTuple):
    """A part of a live tensor, and the stored pieces that cover it."""

    part: Part
    found: list[Piece]
    label: str  # the stored tensor's name
    #: All of that tensor, if the same label means the same values on every rank.
    source: LazyTensor | None = None

    @property
    def common(self) -> bool:
        return self.source is not None

    @property
    def nbytes(self) -> int:
        return self.part.box.volume * self.part.view.element_size()

    def clip(self, box: Box) -> Want:
        if box == self.part.box:
            return self
        overlaps = ((piece, intersect(piece.box, box)) for piece in self.found)
        found = [piece.clip(common) for piece, common in overlaps if common]
        return self._replace(part=Part(box, self.part.view[box.slices(self.part.box)]), found=found)

    def reads(self, box: Box, out: np.ndarray) -> Iterator[Read]:
        return lazy.reads(self.clip(box).found, box, out, self.label)


def batches(wants: Sequence[Want]) -> Iterator[exchange.Batch]:
    """The reads of `wants`, for `exchange.run`."""
    direct: list[Read] = []
    staged: list[Want] = []
    from_peers: list[Want] = []
    for want in wants:
        box, view = want.part
        if torch_bridge.is_addressable(view):
            direct += lazy.reads(want.found, box, torch_bridge.to_numpy(view), want.label)
        elif exchange.is_elsewhere(want.found):
            from_peers.append(want)
        else:
            staged.append(want)
    yield direct
    if staged:
        threads = thread_count(any(engine.are_remote(want.found) for want in staged))
        yield partial(devices.on_threads, [(want.part, want.reads) for want in staged], threads)
    if from_peers:
        yield from devices.in_rounds([(want.part, want.reads) for want in from_peers])
    torch.autograd.graph.increment_version([want.part.view for want in wants])
