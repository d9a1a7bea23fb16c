"""A record that the ranks read most of between them is checked, and is not read again for that."""

import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import reshard
from reshard.storage.records import Record
from reshard.training.transport import sharing
from reshard.training.transport.teams import team_for

_ROWS, _COLUMNS = 701, 1001  # several of the engine's windows, and no rank count divides either
_MARK = -12345.0


def _views():
    """Three tensors in one storage, with padding between and after, as FSDP1 lays them out."""
    size = _ROWS * _COLUMNS
    flat = torch.arange(3.0 * size + 30)
    flat[size + 3 + size // 3] = _MARK
    return {f"w{n}": flat[n * (size + 3) :][:size].view(_ROWS, _COLUMNS) for n in range(3)}


def _write(path, producer):
    if producer == "views":
        torch.save(_views(), path)
    else:
        own = {name: view.clone() for name, view in _views().items()}
        save = {"torch": lambda: torch.save(own, path), "own": lambda: reshard.save(path, own)}
        save.get(producer, lambda: dcp.save(own, checkpoint_id=path, no_dist=True))()


def _flip(path):
    mark = torch.tensor(_MARK).numpy().tobytes()
    for file in [path] if path.is_file() else path.rglob("*.distcp"):
        data = bytearray(file.read_bytes())
        if (at := data.find(mark)) >= 0:
            data[at] ^= 1
            file.write_bytes(data)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checksums")
    for producer in ("views", "torch", "stock", "own"):
        _write(sound := folder / producer, producer)
        (shutil.copy if sound.is_file() else shutil.copytree)(sound, folder / f"{producer}-bad")
        _flip(folder / f"{producer}-bad")
    return folder


def _target(placement, dtype=torch.float32):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    zeros = torch.zeros(_ROWS, _COLUMNS, dtype=dtype)
    return {
        name: distribute_tensor(zeros.clone(), mesh, [placement], src_data_rank=None)
        for name in ("w0", "w1", "w2")
    }


def _through_dcp(path, target, group=None):
    try:
        dcp.load(target, storage_reader=reshard.StorageReader(path), process_group=group)
    except dcp.CheckpointException as error:
        raise error.failures[0][0] from None


def _load(path, way):
    if way == "rank 0":
        path = None if dist.get_rank() else path
    placement = {"columns": Shard(1), "shared": Replicate(), "shared columns": Shard(1)}.get(
        way, Shard(0)
    )
    target = _target(placement, torch.float64 if way == "cast" else torch.float32)
    with mock.patch.object(sharing, "_SLAB_BYTES", 1 << 19):
        if way == "StorageReader":
            _through_dcp(path, target)
        else:
            reshard.load(path, target, share_reads="shared" in way)
    return target


def _bytes_read(call):
    with mock.patch.object(Record, "read", autospec=True, side_effect=Record.read) as spy:
        result = call()
    return result, sum(len(one.args[3]) for one in spy.call_args_list)


def _sound_then_damaged(folder, producer, way):
    target, nbytes = _bytes_read(lambda: _load(folder / producer, way))
    for name, view in _views().items():
        assert torch.equal(target[name].full_tensor().float(), view)
    with pytest.raises(reshard.DamageError, match="CRC-32") as raised:
        _load(folder / f"{producer}-bad", way)
    return nbytes / (12 * _ROWS * _COLUMNS), str(raised.value)


@pytest.mark.parametrize(
    "way", ["rows", "columns", "cast", "shared", "shared columns", "rank 0", "StorageReader"]
)
@pytest.mark.parametrize(
    ("producer", "size"), [("views", 3), ("torch", 2), ("stock", 4), ("own", 2)]
)
def test_a_flipped_bit_stops_every_rank(ranks, files, producer, size, way):
    shares, messages = zip(*ranks(size).run(_sound_then_damaged, files, producer, way))
    assert len(set(messages)) == 1
    if producer != "own":  # whose blocks are each checked whole
        assert sum(shares) < (size if way == "columns" else 1) + 0.01


def _on_two_of_three_ranks(folder):
    group = dist.new_group([0, 2])
    if dist.get_rank() == 1:
        return
    mesh, zeros = DeviceMesh.from_group(group, "cpu"), torch.zeros(_ROWS, _COLUMNS)
    target = {"w1": distribute_tensor(zeros, mesh, [Shard(0)], src_data_rank=None)}
    with pytest.raises(reshard.DamageError, match="CRC-32"):
        _through_dcp(folder / "torch-bad", target, group)
    with pytest.raises(reshard.MismatchError, match="absent"):  # and the other rank does not hang
        _through_dcp(
            folder / "torch", target | {"absent": zeros} if dist.get_rank() else target, group
        )
    _through_dcp(folder / "torch", target, group)
    assert torch.equal(target["w1"].full_tensor(), _views()["w1"])


def test_storage_reader_finds_the_ranks_of_a_subgroup(ranks, files):
    ranks(3).run(_on_two_of_three_ranks, files)


def _one_view(path):
    target = {"w0": _target(Shard(0))["w0"]}
    _, nbytes = _bytes_read(lambda: reshard.load(path, target, strict=False))
    assert torch.equal(target["w0"].full_tensor(), _views()["w0"])
    return nbytes


def test_a_small_part_of_a_record_is_read_alone(ranks, files):
    assert sum(ranks(2).run(_one_view, files / "views-bad")) < 1.01 * 4 * _ROWS * _COLUMNS


def _rank_1_reads_a_flipped_bit(path):
    real = Record.read

    def read(record, read_into, start, buffer, label):
        def flipping(offset, part):
            read_into(offset, part)
            part[0] ^= dist.get_rank() == 1 and label == "w1"

        return real(record, flipping, start, buffer, label)

    with mock.patch.object(Record, "read", read), pytest.raises(reshard.DamageError):
        reshard.load(path, _target(Shard(1)))


def test_each_ranks_own_copy_is_checked_where_all_read_the_same_bytes(ranks, files):
    ranks(3).run(_rank_1_reads_a_flipped_bit, files / "torch")


def _convert(folder, dest, to):
    options = {"to": to, "as_is": True, "max_shard_size": "3MB", "_team": team_for(None, True)}
    reshard.convert(folder / "views", dest / "sound", **options)
    with pytest.raises(reshard.DamageError, match="CRC-32"):
        reshard.convert(folder / "views-bad", dest / "bad", **options)


@pytest.mark.parametrize("to", ["dcp", "torch", "safetensors", "hf"])
def test_convert_publishes_no_flipped_bit(ranks, files, tmp_path, to):
    ranks(3).run(_convert, files, tmp_path, to)
    assert [path.name for path in tmp_path.iterdir()] == ["sound"]


def test_diff_does_not_take_damage_for_a_difference(files):
    assert reshard.diff(files / "views", files / "torch").equal
    with pytest.raises(reshard.DamageError, match="CRC-32"):
        reshard.diff(files / "torch", files / "views-bad")
