"""Writing a torch.save file, streamed and without torch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from reshard.core import dtypes
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Tick
from reshard.formats import pickle_writer, plain_records, zip_writer
from reshard.formats.pickle_writer import Pickled
from reshard.storage.places import Buffer, Write
from reshard.storage.stream import slabs


def write(
    write: Write, tree: Any, *, tick: Tick | None = None, where: str = "the checkpoint"
) -> plain_records.Replaced:
    """Write `tree` as `weights_only=True` accepts it. Returns what had to become plain records."""
    tree, replaced = plain_records.plain(tree, where)
    write_pickled(write, pickle_writer.dumps(tree, where), tick)
    return replaced


def write_pickled(write: Write, pickled: Pickled, tick: Tick | None = None) -> None:
    def parts(tensor: LazyTensor) -> Iterator[Buffer]:
        for slab in slabs(tensor):
            yield dtypes.as_bytes(slab)
            if tick:
                tick(slab.nbytes)

    def members() -> Iterator[tuple[str, int, Iterable[Buffer]]]:
        small = {"data.pkl": pickled.data, "byteorder": b"little", "version": b"3\n"}
        for name, data in small.items():
            yield f"archive/{name}", len(data), [data]
        for number, tensor in enumerate(pickled.tensors):
            yield f"archive/data/{number}", tensor.nbytes, parts(tensor)

    zip_writer.write_archive(write, members())
