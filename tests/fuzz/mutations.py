"""Seeded changes to a checkpoint's file. Most keep its checksums right, to get past them."""

import contextlib
import io
import json
import pickle
import pickletools
import struct
import zipfile
import zlib
from functools import lru_cache

from reshard.formats.dcp import contents

NUMBERS = [0, 1, 2, 3, -1, -7, 255, 1000, 10**6, 2**31 - 1, 2**32, 2**40, 2**63, -(2**63), 10**30]
TEXTS = ["", ".", "..", "../x", "/", "a\0b", "\x1b[2J", "\ud800", "0", "9" * 5000, "state", "²"]
VALUES = [
    None,
    True,
    0.5,
    float("nan"),
    float("inf"),
    [],
    [[]],
    {},
    {"": {}},
    [0] * 40,
    [2**40] * 2,
]
#: Calling or importing any of these is seen by the worker's audit hook.
NAMES = [b"os\nsystem", b"os\nmkdir", b"builtins\neval", b"subprocess\nPopen", b"this\ns"]
NAMES += [b"builtins\ngetattr", b"builtins\nrange", b"builtins\nbytes", b"numpy\ndtype"]
_NUMBER_OPS = {"BININT", "BININT1", "BININT2", "LONG1"}
_VALUE_OPS = {"BINUNICODE", "SHORT_BINUNICODE", "BINGET", "LONG_BINGET", "GLOBAL", "BINFLOAT"}
_VALUE_OPS |= _NUMBER_OPS | {"NONE", "NEWTRUE", "NEWFALSE", "EMPTY_TUPLE", "EMPTY_LIST"}


def mutated(data, rng):
    if rng.random() < 0.2:
        return _bytes(data, rng)
    if data[7:15] == b"\x93reshard":
        return _own_index(data, rng)
    if data.startswith(b"PK") and data.count(b"PK\5\6") == 1:
        with contextlib.suppress(zipfile.BadZipFile):
            return _zip(data, rng)
    if data[8:10] == b'{"':
        end = 8 + int.from_bytes(data[:8], "little")
        header = _json(data[8:end], rng)
        return struct.pack("<Q", len(header)) + header + data[end:]
    if data.startswith(b"\x80"):
        return _pickle(data, rng)
    return _json(data, rng) if data.startswith(b"{") else _bytes(data, rng)


def _bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        near = int(rng.expovariate(1 / 100))  # headers and directories lie at the ends
        at = rng.choice([near, -1 - near, rng.getrandbits(32)]) % (len(data) or 1)
        number = (rng.choice(NUMBERS) % 2**64).to_bytes(8, "little")[: rng.choice([1, 2, 4, 8])]
        stop, new = rng.choice(
            [(at + len(number), number)] * 4
            + [(at + 1, rng.randbytes(1))] * 4
            + [(len(data), b""), (at, number), (at + 9, b"")]
        )
        data[at:stop] = new
    return bytes(data)


def _value(rng):
    return rng.choice(rng.choice([NUMBERS, TEXTS, VALUES]))


def _slots(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from _slots(child)


def _json(text, rng):
    root = [json.loads(text)]
    slots = list(_slots(root))
    (node, key), (other, other_key) = rng.choice(slots), rng.choice(slots)
    roll = rng.random()
    if roll < 0.25 and node is not root:
        old = node.pop(key)
        if isinstance(node, dict) and roll < 0.1:
            node[rng.choice(TEXTS)] = old
    elif roll < 0.45:
        node[key] = json.loads(json.dumps(other[other_key]))
    else:
        node[key] = rng.choice(NUMBERS) if type(node[key]) is int and roll < 0.8 else _value(rng)
    return json.dumps(root[0]).encode()


@lru_cache(32)
def _opcodes(data):
    """The name and the bytes of each opcode of a row of pickles, and then whatever follows."""
    stream, starts, end = io.BytesIO(data), [], 0
    with contextlib.suppress(ValueError):
        while data[end : end + 1] == pickle.PROTO:
            starts += [(op.name, at) for op, _, at in pickletools.genops(stream)]
            end = stream.tell()
    stops = [at for _, at in starts[1:]] + [end]
    return [(name, data[at:stop]) for (name, at), stop in zip(starts, stops)] + [("", data[end:])]


def _pushing(value):
    pickler = pickle.Pickler(stream := io.BytesIO(), 3)
    pickler.fast = True  # which leaves the memo alone
    pickler.dump(value)
    return stream.getvalue()[2:-1]


def _pickle(data, rng):
    ops = _opcodes(data)
    parts = [code for _, code in ops]
    values = [at for at, (name, _) in enumerate(ops) if name in _VALUE_OPS] or [0]
    for _ in range(rng.choice([1, 1, 2, 4])):
        # A name that is spelt out once is referred to from all over, and most come early.
        at, roll = values[int(len(values) * rng.random() ** 2)], rng.random()
        if roll < 0.1:
            parts[rng.randrange(len(parts))] = rng.choice([b"", rng.choice(parts)])
        elif roll < 0.2:
            call = rng.choice([b"", b"(" + _pushing(_value(rng)) + b"tR"])
            parts[at] = b"c" + rng.choice(NAMES) + b"\n" + call
        elif roll < 0.45:
            parts[at] = parts[rng.choice(values)]
        else:
            number = ops[at][0] in _NUMBER_OPS and roll < 0.85
            parts[at] = _pushing(rng.choice(NUMBERS) if number else _value(rng))
    return b"".join(parts)


def _zip(data, rng):
    method = rng.choice([zipfile.ZIP_STORED] * 3 + [zipfile.ZIP_DEFLATED])
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        for name in old.namelist():
            member = _pickle(old.read(name), rng) if name.endswith(".pkl") else old.read(name)
            new.writestr(zipfile.ZipInfo(name), member, method)
    return _bytes(out.getvalue(), rng) if method and rng.random() < 0.3 else out.getvalue()


def _own_index(data, rng):
    header = contents.Header(*contents._HEADER.unpack_from(data))
    start = contents._HEADER_BYTES
    table = start + header.text_bytes
    text, rows = data[start:table], bytearray(data[table : header.stock_start])
    if rng.random() < 0.6:
        text = _json(text, rng)
    else:
        at = rng.randrange(0, header.table_bytes, 8)
        rows[at : at + 8] = (rng.choice(NUMBERS) % 2**64).to_bytes(8, "little")
    header = header._replace(text_bytes=len(text), index_crc=zlib.crc32(text + rows))
    packed = contents._HEADER.pack(*header)
    stock = data[len(data) - header.stock_bytes :]
    return packed + struct.pack("<L", zlib.crc32(packed)) + text + rows + stock
