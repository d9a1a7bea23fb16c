"""Writing a torch.save file, streamed and without torch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from reshard.core.pieces import Tick
from reshard.core.progress import Meter
from reshard.formats.codecs import pickle_writer, plain_records, zip_writer
from reshard.formats.codecs.pickle_writer import Pickled
from reshard.storage import stream
from reshard.storage.places import Buffer, Write


def write(
    write: Write,
    tree: object,
    *,
    meter: Meter | None = None,
    where: str = "the checkpoint",
    memory: int = stream.MEMORY_BYTES,
) -> plain_records.Replaced:
    """Write `tree` as `weights_only=True` accepts it. Returns what had to become plain records."""
    tree, replaced = plain_records.plain(tree, where)
    pickled, meter = pickle_writer.dumps(tree, where), meter or Meter()
    meter.expect(sum(tensor.nbytes for tensor in pickled.tensors))
    with stream.reading(pickled.tensors, memory) as arrays:
        write_pickled(write, pickled, arrays, meter.tick)
    return replaced


def write_pickled(write: Write, pickled: Pickled, arrays: Iterator[np.ndarray], tick: Tick) -> None:
    """`arrays` is a stream of the pickle's tensors."""

    def members() -> Iterator[tuple[str, int, Iterable[Buffer]]]:
        small = {"data.pkl": pickled.data, "byteorder": b"little", "version": b"3\n"}
        for name, data in small.items():
            yield f"archive/{name}", len(data), [data]
        for number, tensor in enumerate(pickled.tensors):
            yield f"archive/data/{number}", tensor.nbytes, stream.bytes_of(tensor, arrays, tick)

    zip_writer.write_archive(write, members())
