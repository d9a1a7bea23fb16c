"""The opcodes that build torch's `Metadata` from our index, with no object made for any chunk.

Every chunk of a tensor pickles to the same opcodes around different integers, so numpy fills them
in for all chunks at once. The class paths are those of torch 2.1, which every later release reads.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pickle import BUILD, EMPTY_DICT, EMPTY_LIST, MARK, NEWFALSE, REDUCE, SETITEMS, TUPLE, TUPLE1

import numpy as np

from reshard.core.boxes import Shape
from reshard.formats.codecs.pickle_writer import call, integer, layout, name, text, tuple_of
from reshard.formats.dcp.contents import COPY, SUBCLASS, Contents, Node, box_between

_DCP = "torch.distributed.checkpoint"
_SHARDED = "torch.distributed._shard.sharded_tensor.metadata"
_FIELDS = ["offsets", "sizes", "fqn", "offset", "relative_path", "length"]
_FIELDS += ["properties", "size", "chunks"]
_CLASSES = ("ChunkStorageMetadata", "TensorStorageMetadata", "BytesStorageMetadata")
# The memo holds these first, then the file names, then the keys.
_COMMON = {
    **{field: text(field) for field in _FIELDS},
    **{kind: name(f"{_DCP}.metadata", kind) for kind in (*_CLASSES, "MetadataIndex")},
    "_StorageInfo": name(f"{_DCP}.filesystem", "_StorageInfo"),
    "Size": name("torch", "Size"),
}
_GET = {key: pickle.BINGET + bytes([number]) for number, key in enumerate(_COMMON)}
_NEW = pickle.EMPTY_TUPLE + pickle.NEWOBJ
_OPEN = {key: get + _NEW + EMPTY_DICT + MARK for key, get in _GET.items()}
_CLOSE = SETITEMS + BUILD

#: Opcodes that all rows share, or a matrix with each row's own.
_Part = bytes | np.ndarray


def opcodes(contents: Contents) -> list[bytes]:
    keyed = list(_keyed(contents.nodes))
    nodes = [node for node, _, _ in keyed]
    memo = [*_COMMON.values(), *(text(file) for file, _ in contents.files)]
    keys = len(memo) + np.arange(len(keyed))
    memo += [text(key) for _, key, _ in keyed]
    chunks, storage = _items(contents, nodes, keys)
    gets = [pickle.LONG_BINGET + struct.pack("<L", number) for number in keys.tolist()]
    return [
        MARK,
        *(item + pickle.LONG_BINPUT + struct.pack("<L", at) for at, item in enumerate(memo)),
        pickle.POP_MARK + name(f"{_DCP}.metadata", "Metadata") + _NEW + EMPTY_DICT + MARK,
        text("state_dict_metadata") + EMPTY_DICT + MARK,
        *(part for at, node in enumerate(nodes) for part in (gets[at], *_entry(node, chunks[at]))),
        SETITEMS + text("planner_data") + EMPTY_DICT + MARK,
        *(get + MARK + path + TUPLE for get, (_, _, path) in zip(gets, keyed)),
        SETITEMS + text("storage_data") + EMPTY_DICT + MARK,
        *storage,
        SETITEMS + _CLOSE,
    ]


def _keyed(nodes: Sequence[Node]) -> Iterator[tuple[Node, str, bytes]]:
    """Each node that stock DCP sees, its key there, and the opcodes for the parts of its path."""
    prefixes, taken = {0: ("", b"")}, set()
    for number, node in enumerate(nodes[1:], 1):
        if node.kind == COPY:
            continue
        key, path = prefixes[node.parent]
        key += (own := node.name)
        path += text(own) if nodes[node.parent].kind in ("dict", SUBCLASS) else integer(node.key)
        if node.kind in ("tensor", "value"):
            while key in taken:  # "a.b" beside {"a": {"b": ...}}
                key += "#"
                path = text(key)
            taken.add(key)
            yield node, key, path
        else:
            prefixes[number] = key + ".", path


def _entry(node: Node, chunks: bytes) -> tuple[bytes, ...]:
    if node.kind == "value":
        return (_GET["BytesStorageMetadata"] + _NEW,)
    return _before_chunks(node.form, node.shape), chunks, pickle.APPENDS + _CLOSE


@lru_cache(maxsize=4096)
def _before_chunks(dtype: str, shape: Shape) -> bytes:
    contiguous = call(name(_SHARDED, "MEM_FORMAT_ENCODING"), integer(0))
    state = tuple_of([name("torch", dtype), layout("strided"), NEWFALSE, contiguous, NEWFALSE])
    properties = _GET["properties"] + name(_SHARDED, "TensorProperties") + _NEW + state + BUILD
    size = _GET["size"] + call(_GET["Size"], tuple_of(map(integer, shape)))
    return _OPEN["TensorStorageMetadata"] + properties + size + _GET["chunks"] + EMPTY_LIST + MARK


def _items(
    contents: Contents, nodes: Sequence[Node], keys: np.ndarray
) -> tuple[list[bytes], list[bytes]]:
    """The list of chunks of each node, and the entries of `storage_data`."""
    alike: dict[int | None, list[int]] = {}
    for at, node in enumerate(nodes):
        alike.setdefault(len(node.shape) if node.kind == "tensor" else None, []).append(at)
    chunks, storage = [b""] * len(nodes), []
    for ndim, members in alike.items():
        starts, stops = np.array([(nodes[at].start, nodes[at].stop) for at in members]).T
        counts = stops - starts
        ends = counts.cumsum()
        rows = contents.table[np.repeat(stops - ends, counts) + np.arange(ends[-1])]
        index: list[_Part] = [_GET["fqn"], *_gets(np.repeat(keys[members], counts))]
        if ndim is not None:
            shapes = np.array([nodes[at].shape for at in members], np.int64)
            box = box_between(rows["first"], rows["last"], np.repeat(shapes, counts, 0).T)  # type: ignore[arg-type]
            offsets, sizes = _size(box.offsets), _size(box.sizes)
            index += [_GET["offset"], *offsets]
            fields = [_GET["offsets"], *offsets, _GET["sizes"], *sizes]
            listed = _filled(len(rows), [_OPEN["ChunkStorageMetadata"], *fields, _CLOSE])
            for at, low, high in zip(members, (ends - counts).tolist(), ends.tolist()):
                chunks[at] = listed[low:high].tobytes()
        parts = [_OPEN["MetadataIndex"], *index, _CLOSE, *_storage_info(rows)]
        storage.append(_filled(len(rows), parts).tobytes())
    return chunks, storage


def _storage_info(rows: np.ndarray) -> list[_Part]:
    return [
        _OPEN["_StorageInfo"] + _GET["relative_path"],
        *_gets(len(_COMMON) + rows["file"]),
        _GET["offset"],
        *_integers(rows["start"]),
        _GET["length"],
        *_integers(rows["size"] + rows["head"] + rows["tail"]),
        _CLOSE,
    ]


def _size(columns: Sequence) -> list[_Part]:
    numbers = [part for column in columns for part in _integers(column)]
    return [_GET["Size"] + MARK, *numbers, TUPLE + TUPLE1 + REDUCE]


def _integers(values: np.ndarray) -> list[_Part]:
    if values.max(initial=0) < 1 << 31:
        return [pickle.BININT, _bytes(values, "<i4")]
    return [pickle.LONG1 + b"\x08", _bytes(values, "<i8")]


def _gets(numbers: np.ndarray) -> list[_Part]:
    return [pickle.LONG_BINGET, _bytes(numbers, "<u4")]


def _bytes(values: np.ndarray, dtype: str) -> np.ndarray:
    return values.astype(dtype)[:, None].view(np.uint8)


def _filled(count: int, parts: Sequence[_Part]) -> np.ndarray:
    """A matrix of bytes with a row for each chunk."""
    blanks = [part if isinstance(part, bytes) else bytes(part.shape[1]) for part in parts]
    matrix = np.tile(np.frombuffer(b"".join(blanks), np.uint8), (count, 1))
    at = 0
    for part, blank in zip(parts, blanks):
        if not isinstance(part, bytes):
            matrix[:, at : at + len(blank)] = part
        at += len(blank)
    return matrix
