"""Pieces of another rank's tensor arrive right, however they were edited after pooling."""

from unittest import mock

import numpy as np
import torch.distributed as dist

from reshard.core import lazy
from reshard.core.boxes import Box
from reshard.storage.computed import elementwise
from reshard.training.transport import exchange, pooling
from reshard.training.transport.teams import team_for

_SQUARE, _FLAT = np.arange(144.0).reshape(12, 12), np.arange(60, dtype=np.int16)
_EDITS = [
    lambda t: t,
    lambda t: t.transpose(),  # the same box as the last, along other axes
    lambda t: t[2:9, 1:4].transpose(),
    lambda t: t[::-1, 1::5],
    lambda t: t[3],
    lambda t: t[4, 5, ...],
    lambda t: t[None, :, None, 7],
    lambda t: t[:, ::-3].astype(np.float32),
]


def _edited_after_pooling(round_bytes):
    team = team_for(None, True)
    held = {"square": lazy.as_lazy(_SQUARE.T.copy()).transpose(), "flat": _FLAT}
    root, offered = pooling.pool(team, lambda: None if dist.get_rank() else held)
    pairs = [(edit(root["square"]), edit(_SQUARE)) for edit in _EDITS]
    pairs.append((lazy.unflatten(root["flat"], (3, 4, 5))[:, 1:3], _FLAT.reshape(3, 4, 5)[:, 1:3]))
    doubled = elementwise(lambda a, b: 2 * a + b, root["square"], root["square"][0])
    pairs.append((doubled[1:5].transpose(), (2 * _SQUARE + _SQUARE[0])[1:5].T))
    outs, reads = [np.zeros(want.shape, want.dtype) for _, want in pairs], []
    for (tensor, _), out in zip(pairs, outs):
        box = Box.whole(tensor.shape)
        reads += lazy.reads(lazy.cover(tensor, box), box, out, "w")
    with mock.patch.object(exchange, "_ROUND_BYTES", round_bytes):
        exchange.run(team, [reads], offered)
    for (_, want), out in zip(pairs, outs):
        assert np.array_equal(out, want)


def test_transposed_strided_reshaped_and_computed_pieces_of_another_rank(ranks):
    for round_bytes in (128, 1 << 20):
        ranks(2).run(_edited_after_pooling, round_bytes)
