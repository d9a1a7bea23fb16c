"""Writing a safetensors file, streamed."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from reshard.core import dtypes, lazy, limits
from reshard.core.errors import UnsupportedError
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Tick
from reshard.formats.safetensors import ARCHITECTURE, DTYPES, HOST, VERSIONS
from reshard.naming import evidence
from reshard.storage import stream
from reshard.storage.places import Write
from reshard.storage.tally import Tally

_CODES = {name: code for code, name in DTYPES.items()}
_METADATA = "__metadata__"
_ALIGNMENT = 8
# The safetensors library reads no longer one.
_HEADER_BYTES = 100_000_000
_SCALARS = (str, int, float, bool, type(None))


def write(
    write: Write,
    tensors: Mapping[str, LazyTensor],
    tick: Tick,
    memory: int,
    metadata: Mapping[str, str],
    tally: Tally | None = None,
) -> None:
    # The widest types go first, which aligns every tensor without the gaps that readers refuse.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    header: dict[str, Any] = {_METADATA: {**metadata, "format": "pt"}}
    at = 0
    for name, tensor in ordered.items():
        header[name] = entry(name, tensor) | {"data_offsets": [at, at + tensor.nbytes]}
        at += tensor.nbytes
    data = json.dumps(header, separators=(",", ":")).encode()
    data += b" " * (-len(data) % _ALIGNMENT)
    with limits.before_writing("the safetensors file"):
        limits.check("", "the size of its header", len(data), _HEADER_BYTES)
    write(len(data).to_bytes(8, "little") + data)
    with stream.reading(ordered.values(), memory, tally=tally) as arrays:
        for array in arrays:
            write(dtypes.as_bytes(array))
            tick(array.nbytes)


def text(tensors: Mapping[str, LazyTensor]) -> dict[str, str]:
    """A header's free text for the evidence on a dict, which other readers pass over."""
    said = evidence.of(tensors)
    ties = {alias: said.ties[alias] for alias in said.implied(tensors)}
    versions = {
        module: {key: v for key, v in facts.items() if type(key) is str and type(v) in _SCALARS}
        for module, facts in said.metadata.items()
    }
    packed = json.dumps(versions, separators=(",", ":"))
    own = {ARCHITECTURE: said.architecture, HOST: said.architecture and said.host}
    own = {key: value for key, value in own.items() if value}
    return {**said.header, **ties, **own} | ({VERSIONS: packed} if any(versions.values()) else {})


def entry(name: str, tensor: LazyTensor) -> dict[str, Any]:
    """How a header describes a tensor. Raises if it cannot."""
    with limits.before_writing(name):
        lazy.checked_shape(tensor.shape, tensor.dtype, name)
    code, shape = _CODES.get(dtypes.name_of(tensor.dtype)), list(tensor.shape)
    if code is None or (code == "F4" and not shape):
        fault = f"has no type for {tensor!r}"
    elif name == _METADATA or name.encode(errors="replace").decode() != name:
        fault = "cannot hold a tensor of this name"
    else:
        if code == "F4":
            shape[-1] *= 2
        return {"dtype": code, "shape": shape}
    raise UnsupportedError(
        f"safetensors {fault}.", "Convert to torch or dcp, or leave the tensor out (--drop).", name
    )
