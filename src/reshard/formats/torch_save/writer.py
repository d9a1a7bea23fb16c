"""Writing a torch.save file, streamed and without torch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
from zlib_ng.zlib_ng import crc32

from reshard.core import limits, tree
from reshard.core.pieces import Tick
from reshard.core.progress import Meter
from reshard.core.tree import Path
from reshard.formats import torch_save
from reshard.formats.codecs import pickle_writer, plain_records, zip_writer
from reshard.formats.codecs.pickle_writer import Pickled
from reshard.formats.torch_save import originals
from reshard.storage import stream
from reshard.storage.places import Buffer, Write

# Such integers are short, and no two have one hash.
_SMALL = 1 << 60


def write(
    write: Write,
    root: object,
    *,
    meter: Meter | None = None,
    where: str = "the checkpoint",
    memory: int = stream.MEMORY_BYTES,
    world_size: int | None = None,
) -> plain_records.Replaced:
    """Write `root` as `weights_only=True` accepts it. Returns what had to become plain records."""
    (pickled, replaced), meter = pickle_of(root, where, plain=True), meter or Meter()
    meter.expect(sum(tensor.nbytes for tensor in pickled.tensors))
    with stream.reading(pickled.tensors, memory) as arrays:
        write_pickled(write, pickled, arrays, meter.tick, world_size)
    return replaced


def pickle_of(
    value: object, where: str, plain: bool, path: Path = ()
) -> tuple[Pickled, plain_records.Replaced]:
    """A pickle that is known to read back. With `plain`, `weights_only=True` accepts it too."""
    is_simple = _is_simple(value)
    if plain and not is_simple:
        pickled, replaced = plain_records.pickled(value, where, path)
    else:
        pickled, replaced = pickle_writer.dumps(value, where), []
    with limits.before_writing(where):
        limits.check(where, "the nesting of objects", pickled.depth, limits.OBJECT_NESTING)
        limits.check(where, "a pickle's size", len(pickled.data), limits.HEADER_BYTES)
    if not is_simple:
        torch_save.require_readable(pickled.original or pickled.data, where)
    return pickled, replaced


def _is_simple(value: tree.Node) -> bool:
    """Most values are a number or a list of them, which passes no limit unless one is huge."""
    items = value if type(value) in (list, tuple, dict) else [value]
    if len(items) >= limits.VALUES or not tree.is_flat(items):
        return False
    found = chain(items, items.values()) if isinstance(items, dict) else items
    return all(abs(item) < _SMALL for item in found if type(item) is int)


def write_pickled(
    write: Write,
    pickled: Pickled,
    arrays: Iterator[np.ndarray],
    tick: Tick,
    world_size: int | None = None,
) -> None:
    """`arrays` is a stream of the pickle's tensors."""

    def members() -> Iterator[tuple[str, int, Iterable[Buffer]]]:
        small = {"data.pkl": pickled.data, "byteorder": b"little", "version": b"3\n"}
        if pickled.original:
            small[originals.name_for(crc32(pickled.data))] = pickled.original
        if world_size:
            small[originals.WORLD_SIZE] = b"%d" % world_size
        for name, data in small.items():
            yield f"archive/{name}", len(data), [data]
        for number, tensor in enumerate(pickled.tensors):
            yield f"archive/data/{number}", tensor.nbytes, stream.bytes_of(tensor, arrays, tick)

    zip_writer.write_archive(write, members())
