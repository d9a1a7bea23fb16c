"""Bounds on what a file may claim, so that a bad one is refused quickly and not obeyed.

Each is several times what the largest real checkpoints need. docs/guarantees.md lists them.
Writers keep to them too, so that what is committed can be read back.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from reshard.core.errors import ReshardError, UnsupportedError

# A pickle, a zip directory or an index. Stock DCP's metadata is about 200 bytes a chunk.
HEADER_BYTES = 2 << 30
# A JSON header. The safetensors library stops at 100 MB.
JSON_BYTES = 256 << 20
# Containers inside containers. Training state is rarely ten deep.
NESTING = 100
# The same through objects, each of which is a record and the dict of its attributes.
OBJECT_NESTING = 2 * NESTING
# Tensors in one checkpoint. A large mixture of experts with its optimizer has about 500,000.
TENSORS = 5_000_000
# Values in one tree, counting a shared container each time it is reached.
VALUES = 50_000_000
# One compressed non-tensor value, once decompressed. A tensor is bounded by its own shape.
DECOMPRESSED_BYTES = 2 << 30
# Dimensions of a tensor, which is numpy's own bound.
DIMENSIONS = 32
# Bytes of one tensor.
TENSOR_BYTES = 1 << 46
# One pickled integer. Python refuses to print a longer one.
INTEGER_BYTES = 1_700
# Items that a pickle may copy for each of its bytes, by naming one value many times.
EXPANSION = 16
# Keys of one pickled dict or set that have the same hash.
COLLISIONS = 256


def check(where: object, what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise UnsupportedError(
            f"{what} is {amount:,}, over reshard's limit of {limit:,}.",
            "No real checkpoint is known to need that much, so the file is probably damaged. Copy "
            "it again, or save the state in smaller parts.",
            where,
        )


@contextmanager
def before_writing(where: object) -> Iterator[None]:
    """Around a reader's checks, when a writer applies them to what it is about to store."""
    try:
        yield
    except ReshardError as error:
        raise UnsupportedError(
            f"this could not be read back: {error.cause}",
            "Nothing was replaced. Leave this value out, or save it in a simpler form or in "
            "smaller parts.",
            where,
        ) from None
