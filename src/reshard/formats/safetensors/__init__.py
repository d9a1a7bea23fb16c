"""safetensors files: a length, a JSON header, then the tensors' bytes with nothing between."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

from reshard.core import dtypes, lazy, limits
from reshard.core.boxes import row_major
from reshard.core.errors import UnsupportedError, damaged, parsing
from reshard.core.index import fingerprint_of
from reshard.core.lazy import LazyTensor
from reshard.formats.codecs import json_reader
from reshard.storage.engine import FileBlock, Stored
from reshard.storage.places import Source
from reshard.storage.records import Record

#: Keys of a header's free text, for the fields of `Evidence` that have these names.
ARCHITECTURE, HOST = "reshard_architecture", "reshard_host"
#: The key there for a state dict's `_metadata`.
VERSIONS = "torch_metadata"
#: The format's name for each dtype, and ours.
DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",  # a header counts its values, where torch counts pairs of them
    "C64": "complex64",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_LENGTH_BYTES = 8
# Enough for the header of most files, so that opening one in an object store is one request.
_FIRST_READ_BYTES = 32 << 10


def starts_like(first: bytes) -> bool:
    """Whether a file's first bytes are those of safetensors."""
    length = int.from_bytes(first[:_LENGTH_BYTES], "little")
    return length < 1 << 32 and first[_LENGTH_BYTES:].lstrip().startswith(b"{")


def read_tensors(source: Source, start: int = 0) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """The tensors and the metadata of the safetensors data at byte `start` of a source.

    A tensor whose bytes are past the end of a cut file is an error when it is read.
    """
    text = _header(source, start)
    body = start + _LENGTH_BYTES + len(text)
    with parsing(source, "safetensors file"):
        header = json_reader.parse(text)
        metadata = header.pop("__metadata__", None) or {}
        if not all(type(value) is str for value in metadata.values()):
            raise ValueError("its metadata is not text")
        tensors = {name: _tensor(source, body, name, entry) for name, entry in header.items()}
        end = 0
        for (low, high), name in sorted((e["data_offsets"], name) for name, e in header.items()):
            if low != end:
                fault = "overlaps another tensor" if low < end else "comes after a gap"
                raise damaged(source, f"the tensor {name!r} {fault}")
            end = high
    return tensors, metadata


def missing_bytes(source: Source, tensors: Mapping[str, LazyTensor]) -> int:
    """How much longer the file would have to be to hold all its tensors."""
    ends = (record.start + record.length for record in _records(tensors))
    return max(max(ends, default=0) - source.size(), 0)


def fingerprint(tensors: Mapping[str, LazyTensor]) -> int:
    return fingerprint_of([(name, t.shape, t.nbytes) for name, t in tensors.items()])


def _records(tensors: Mapping[str, LazyTensor]) -> list[Record]:
    blocks = [piece.block for tensor in tensors.values() for piece in lazy.pieces_of(tensor)]
    return [block.locate("").record for block in blocks if isinstance(block, FileBlock)]


def _header(source: Source, start: int) -> bytes:
    source.require(start, start + _LENGTH_BYTES)
    first = source.read(start, min(start + _FIRST_READ_BYTES, source.size()))
    if not starts_like(first):
        raise damaged(source, f"there is no safetensors header at byte {start:,}")
    end = _LENGTH_BYTES + int.from_bytes(first[:_LENGTH_BYTES], "little")
    limits.check(source, "the size of the header", end - _LENGTH_BYTES, limits.JSON_BYTES)
    if end > len(first):
        first += source.read(start + len(first), start + end)
    return first[_LENGTH_BYTES:end]


def _tensor(source: Source, body: int, name: str, entry: dict[str, Any]) -> LazyTensor:
    if entry["dtype"] not in DTYPES:
        raise UnsupportedError(
            f"the tensor {name!r} has the dtype {entry['dtype']!r:.40}, which torch does not have.",
            "Read it with the library that wrote it.",
            source,
        )
    dtype = dtypes.BY_NAME[DTYPES[entry["dtype"]]]
    shape = lazy.checked_shape(entry["shape"], dtype, source)
    nbytes, odd = prod(shape) * dtype.itemsize, 0
    if entry["dtype"] == "F4":
        pairs, odd = divmod(shape[-1], 2)
        shape, nbytes = (*shape[:-1], pairs), nbytes // 2
    low, high = entry["data_offsets"]
    if type(low) is not int or type(high) is not int or high - low != nbytes or odd:
        raise damaged(source, f"the bytes of {name!r} do not match its shape {shape} and dtype")
    strides = row_major(shape, dtype.itemsize)
    stored = Stored(Record(source, body + low, high - low), 0, strides)
    return lazy.over(FileBlock(dtype, source, stored), shape, name)
