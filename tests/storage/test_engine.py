"""Random views of stored tensors against numpy, with blocks, jobs and windows made tiny."""

import random
from contextlib import nullcontext

import numpy as np
import pytest
from zlib_ng.zlib_ng import crc32

import reshard
from reshard.core import lazy
from reshard.storage import engine, stream
from reshard.storage.engine import FileBlock, Stored
from reshard.storage.locating import locate
from reshard.storage.records import BLOCK_BYTES, Record, Summer
from reshard.storage.tally import Tally

_BLOCK = 64


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    for name, size in {"JOB": 256, "WINDOW": 128, "GAP": 32, "TINY": 16}.items():
        monkeypatch.setattr(engine, f"_{name}_BYTES", size)


def _stored(file, values, sums, flipped=None):
    data = values.tobytes()
    running = [crc32(data[: at + _BLOCK]) for at in range(0, len(data), _BLOCK)]
    checks = {"blocks": {"running": running}, "whole": {"crc": running[-1]}, "none": {}}[sums]
    if flipped is not None:
        data = data[:flipped] + bytes([data[flipped] ^ 1]) + data[flipped + 1 :]
    file.unlink(missing_ok=True)
    file.write_bytes(b"head" + data + b"tail")
    record = Record(source := locate(file), 4, len(data), block=_BLOCK, **checks)
    return lazy.over(
        FileBlock(values.dtype, source, Stored(record, 0, values.strides)), values.shape
    )


def _cases(count):
    chance = random.Random(0)
    for _ in range(count):
        shape = [chance.randint(1, 12) for _ in range(chance.randint(1, 3))]
        values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        index = tuple(
            slice(chance.choice([None, chance.randrange(n)]), None, chance.choice([1, 1, 2, -1, 5]))
            for n in shape
        )
        order = chance.sample(range(len(shape)), len(shape))
        dtype = chance.choice([np.float32, np.float32, np.float64])
        yield chance, values, lambda t, i=index, o=order, d=dtype: t[i].transpose(o).astype(d)


@pytest.mark.parametrize("sums", ["blocks", "whole", "none"])
def test_any_view_is_read_exactly(tmp_path, sums):
    for chance, values, view in _cases(200):
        tensor = view(_stored(tmp_path / "f", values, sums))
        assert np.array_equal(tensor.numpy(), view(values))
        limit = chance.randint(8, 200)
        slabs = [slab.tobytes() for slab in stream.slabs(tensor, limit=limit)]
        assert b"".join(slabs) == view(values).tobytes() and max(map(len, slabs)) <= limit


def test_no_view_gets_a_flipped_bit_past_the_block_checksums(tmp_path):
    refused = 0
    for chance, values, view in _cases(400):
        tensor = _stored(tmp_path / "f", values, "blocks", chance.randrange(values.nbytes))
        try:
            assert np.array_equal(view(tensor).numpy(), view(values))
        except reshard.DamageError:
            refused += 1
    assert 100 < refused < 400


def test_one_checksum_for_a_whole_record_is_checked_over_many_jobs(tmp_path):
    for chance, values, _ in _cases(50):
        tensor = _stored(tmp_path / "f", values, "whole", chance.randrange(values.nbytes))
        with pytest.raises(reshard.DamageError, match="CRC"):
            tensor.numpy()


def test_no_view_of_most_of_a_record_gets_a_flipped_bit_past_its_one_checksum(tmp_path):
    most = [case for case in _cases(600) if 2 * case[2](case[1]).size > case[1].size]
    assert len(most) > 40
    for chance, values, view in most:
        tensor = view(_stored(tmp_path / "f", values, "whole", chance.randrange(values.nbytes)))
        with pytest.raises(reshard.DamageError, match="CRC"):
            tensor.numpy()
        with pytest.raises(reshard.DamageError, match="CRC"):
            list(stream.slabs(tensor, limit=chance.randint(8, 200)))


def test_half_of_a_record_is_read_without_the_rest(tmp_path):
    values = np.arange(1000.0)
    tensor = _stored(tmp_path / "f", values, "whole", values.nbytes - 1)
    for _ in range(2):
        assert np.array_equal(tensor[:500].numpy(), values[:500])


def test_each_of_any_overlapping_spans_is_held_to_the_checksum(tmp_path):
    chance, data = random.Random(0), random.Random(1).randbytes(40)
    (tmp_path / "f").write_bytes(data)
    for _ in range(100):
        edges = [(0, 21), *(sorted(chance.sample(range(1, 41), 2)) for _ in range(4))]
        # A chain of spans that makes up the whole record is proof enough by itself.
        edges = [(start, stop) for start, stop in edges if stop < 40]
        for wrong in (None, *range(len(edges))):
            tally, record = Tally(), Record(locate(tmp_path / "f"), 0, 40, crc32(data))
            for number, (start, stop) in enumerate(edges):
                tally.add(record, (start, stop, crc32(data[start:stop]) ^ (number == wrong)), "w")
            with nullcontext() if wrong is None else pytest.raises(reshard.DamageError):
                tally.settle()


def test_a_file_with_no_checksums_that_is_replaced_is_noticed(tmp_path):
    tensor = _stored(tmp_path / "f", np.arange(4.0), "none")
    tensor.numpy()
    (tmp_path / "f").write_bytes(bytes(100))
    with pytest.raises(reshard.StorageError, match="replaced"):
        tensor.numpy()


@pytest.mark.parametrize("length", [1, BLOCK_BYTES, 2 * BLOCK_BYTES + 1])
def test_running_checksums_do_not_depend_on_how_the_bytes_arrive(length):
    data, written = random.Random(0).randbytes(length), []
    summer = Summer(written.append)
    for at in range(0, length, 300_001):
        summer.add(data[at : at + 300_001])
    assert b"".join(written) == data
    assert summer.running == [
        crc32(data[: at + BLOCK_BYTES]) for at in range(0, length, BLOCK_BYTES)
    ]
