"""No fault in any file of a checkpoint that reshard wrote gives a wrong value."""

import os

import numpy as np
import pytest
import stored

import reshard
from reshard.storage.local import LocalPlace
from reshard.storage.records import BLOCK_BYTES

_EXPECTED = stored.flat(stored.state(1))


@pytest.fixture
def files(tmp_path):
    stored.save(tmp_path, stored.state(1))
    return {tmp_path / name: data for name, data in stored.files(tmp_path).items()}


def _is_refused(folder, file):
    """If the read goes through, it must be right."""
    try:
        assert stored.read(folder) == _EXPECTED
    except reshard.DamageError as error:
        assert file.name in str(error)
        return True
    return False


@pytest.mark.slow
def test_each_byte_flipped(tmp_path, files):
    """A byte that only stock DCP reads does not fail a load, and `verify` finds that too."""
    for file, data in files.items():
        refused = 0
        for at in range(len(data)):
            stored.flip(file, at, 1 << at % 8)
            if _is_refused(tmp_path, file):
                refused += 1
            else:
                assert file.name in "".join(reshard.verify(tmp_path).problems), (file, at)
            stored.flip(file, at, 1 << at % 8)
        assert refused


@pytest.mark.slow
def test_each_file_cut_at_each_length(tmp_path, files):
    for file, data in files.items():
        for length in reversed(range(len(data))):
            os.truncate(file, length)
            if not _is_refused(tmp_path, file):  # only the zip's directory is gone
                assert file.name in "".join(reshard.verify(tmp_path).problems), (file, length)
        file.write_bytes(data)


@pytest.mark.parametrize("fault", ["missing", "zeros", "a folder", "an older save's"])
def test_each_file_replaced(tmp_path, files, fault, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")
    stored.save(other, stored.state(2))
    for (file, data), older in zip(files.items(), stored.files(other).values()):
        if fault == "an older save's" and file.name == ".metadata":
            continue  # then it is the data files that are named, as missing
        file.unlink()
        if fault == "a folder":
            file.mkdir()
        elif fault != "missing":
            file.write_bytes(bytes(len(data)) if fault == "zeros" else older)
        assert _is_refused(tmp_path, file)
        if file.is_dir():
            file.rmdir()
        file.write_bytes(data)


@pytest.mark.parametrize("entries", [1, 20])
def test_a_lost_metadata_file_is_named_however_many_entries_there_are(tmp_path, entries):
    stored.save(tmp_path, {f"entry{n}": {"w": np.ones(2)} for n in range(entries)})
    (tmp_path / ".metadata").unlink()
    with pytest.raises(reshard.DamageError, match=r"no \.metadata"):
        reshard.open(tmp_path)


@pytest.mark.parametrize("block", [0, 1, 2])
def test_a_part_of_a_tensor_is_checked_by_the_blocks_that_it_touches(tmp_path, block):
    rows = BLOCK_BYTES // 1024
    values = np.random.default_rng(0).random((2 * rows + 7, 256), np.float32)
    stored.save(tmp_path, {"w": values})
    (file,) = (tmp_path / "w").iterdir()
    row = block * rows + 3
    stored.flip(file, file.read_bytes().index(values[row].tobytes()))
    tensor, sound = reshard.open(tmp_path)["w"], (block + 1) % 3 * rows
    for part in (tensor, tensor[row, :1], tensor[:, 0], tensor.transpose(), tensor.astype("bf16")):
        with pytest.raises(reshard.DamageError, match=f"{file.name}: the bytes of w fail"):
            part.numpy()
    assert np.array_equal(tensor[sound : sound + 5].numpy(), values[sound : sound + 5])


def test_a_tensor_inside_a_large_value_is_checked(tmp_path):
    values = np.random.default_rng(0).random(300_000)
    stored.save(tmp_path, {"pair": (values, 1)})
    assert np.array_equal(reshard.open(tmp_path)["pair"][0].numpy(), values)
    (file,) = (tmp_path / "pair").iterdir()
    stored.flip(file, file.read_bytes().index(values[150_000].tobytes()))
    with pytest.raises(reshard.DamageError, match=file.name):
        reshard.open(tmp_path)["pair"][0][150_000].numpy()


@pytest.fixture(params=["local", "s3"])
def where(request, tmp_path):
    if request.param == "local":
        return tmp_path, None
    s3 = request.getfixturevalue("s3")
    return s3.url("c"), s3.options


def test_a_reader_that_an_overwrite_overtakes_gets_an_error(where):
    path, options = where
    stored.save(path, stored.state(1), options)
    opened = reshard.open(path, storage_options=options)
    assert np.array_equal(opened["model"]["w"].numpy(), stored.state(1)["model"]["w"])
    stored.save(path, stored.state(2), options)
    for read in (opened["model"]["b"].numpy, lambda: opened["step"]):
        with pytest.raises(reshard.ReshardError, match="replaced by a newer save"):
            read()


def test_an_overwrite_at_each_read_of_a_reader(tmp_path, monkeypatch):
    real, outcomes, left = LocalPlace._reading, [], [-1]

    def reading(place):
        left[0] -= 1
        if left[0] == -1:
            stored.save(tmp_path, stored.state(2) | {"more": 1})
        return real(place)

    monkeypatch.setattr(LocalPlace, "_reading", reading)
    while left[0] < 0:
        stored.save(tmp_path, stored.state(1))
        left[0] = len(outcomes)
        try:
            outcomes.append(stored.read(tmp_path))
        except reshard.ReshardError as error:
            outcomes.append("replaced" in str(error) or str(error))
    newer = stored.flat(stored.state(2) | {"more": 1})
    assert [found for found in outcomes if found not in (True, _EXPECTED, newer)] == []
    assert True in outcomes and outcomes[-1] == _EXPECTED
