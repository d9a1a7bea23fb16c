"""Distributed tensors of awkward shapes, tensors split by hand, and how their bytes travel."""

import itertools
import tracemalloc
from unittest import mock

import live
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import reshard
from reshard.core import torch_bridge
from reshard.storage.records import Record
from reshard.training.transport import devices, exchange, teams


def _numbered(*shape):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape)


def _every_placement(path):
    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    choices = [Shard(0), Shard(1), Replicate()]
    places = [(line, [one]) for one in choices] + [(line, [_StridedShard(0, split_factor=2)])]
    places += [(grid, list(pair)) for pair in itertools.product(choices, repeat=2)]
    cases = list(itertools.product([(6, 1), (1, 5), (8, 3), (0, 2)], range(len(places))))
    cases = [(shape, n) for shape, n in cases if n != 3 or shape == (8, 3)]

    def state(shift, scale):
        turned = [
            n if 3 in (n, (n + shift) % len(places)) else (n + shift) % len(places)
            for _, n in cases
        ]
        return {
            str(key): distribute_tensor(_numbered(*shape) * scale, *places[n], src_data_rank=None)
            for key, ((shape, _), n) in enumerate(zip(cases, turned))
        }

    reshard.save(path, state(0, 1))
    for key, (shape, _) in enumerate(cases):
        assert torch.equal(reshard.open(path)[str(key)].torch(), _numbered(*shape))
    for source, shift in ((path, 5), (state(0, 1), 2)):
        reshard.load(source, target := state(shift, 0))
        for key, expected in state(shift, 1).items():
            assert torch.equal(target[key].to_local(), expected.to_local()), key


def test_empty_and_uneven_shards_in_every_placement(ranks, tmp_path):
    ranks(4).run(_every_placement, tmp_path)


def _odd_meshes(path):
    line = init_device_mesh("cpu", (3,))
    with pytest.raises(reshard.UnsupportedError, match="Partial"):
        reshard.save(path, {"t": DTensor.from_local(torch.ones(2), line, [Partial()])})
    some = dist.device_mesh.DeviceMesh("cpu", [2, 0])
    ones = distribute_tensor(torch.ones(6), line, [Shard(0)])
    reshard.save(path, {"t": distribute_tensor(_numbered(4), some, [Shard(0)]), "ones": ones})
    reshard.load(path, target := {"t": torch.zeros(4), "ones": torch.zeros(6)})
    live.assert_same(target, {"t": _numbered(4), "ones": torch.ones(6)})


def _unsorted_mesh(path):
    plain = live.build()["model"]
    sharded = fully_shard(live.build()["model"], mesh=dist.device_mesh.DeviceMesh("cpu", [2, 0, 1]))
    reshard.save(path, sharded)
    stored = {name: value.torch() for name, value in reshard.open(path).model.items()}
    live.assert_same(stored, plain.state_dict())


def test_fsdp2_on_a_mesh_whose_ranks_are_out_of_order(ranks, tmp_path):
    ranks(3).run(_unsorted_mesh, tmp_path)


def test_placements_decide_and_values_do_not(ranks, tmp_path):
    ranks(3).run(_odd_meshes, tmp_path)


def _sharded_tensors(path):
    def zeros(dim):
        spec = ChunkShardingSpec(dim, [f"rank:{rank}/cpu" for rank in range(3)])
        return sharded_tensor.zeros(spec, 2, 7)

    reshard.load({"t": _numbered(2, 7)}, rows := {"t": zeros(0)})
    reshard.save(path, rows)
    reshard.load(path, columns := {"t": zeros(1)})
    (shard,) = columns["t"].local_shards()
    assert torch.equal(shard.tensor, _numbered(2, 7).chunk(3, 1)[dist.get_rank()])

    old, new = live.trained("fsdp1"), live.build("tp", seed=1)
    with FSDP.state_dict_type(old["model"], StateDictType.SHARDED_STATE_DICT):
        source = {"model": old["model"].state_dict(), "optim": FSDP.optim_state_dict(*old.values())}
    reshard.load(source, new)
    live.assert_same(live.values(new), live.values(old))


def test_sharded_tensors_as_source_and_target(ranks, tmp_path):
    ranks(3).run(_sharded_tensors, tmp_path)


def _by_hand(path, saving):
    rank, size = dist.get_rank(), dist.get_world_size()
    mine = _numbered(7, 2).tensor_split(size)
    model = nn.ParameterDict({"experts": mine[rank] * saving})
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0, momentum=0.5)}
    shards = {"experts": ((7, 2), (sum(map(len, mine[:rank])), 0))}
    if saving:
        model["experts"].grad = -mine[rank]
        state["optimizer"].step()
        with pytest.raises(reshard.MismatchError, match="shards="):
            reshard.save(path, state)
        with pytest.raises(reshard.ReshardError, match=r"hole|overlap"):
            reshard.save(path, state, shards={"experts": ((9, 2), shards["experts"][1])})
        with pytest.raises(reshard.MismatchError, match="exports"):
            reshard.save(path, state, shards=shards | {"exports": ((7, 2), (0, 0))})
    (reshard.save if saving else reshard.load)(path, state, shards=shards)
    assert torch.equal(model["experts"], mine[rank])
    assert torch.equal(state["optimizer"].state[model["experts"]]["momentum_buffer"], -mine[rank])


def test_tensors_split_by_hand(ranks, tmp_path):
    ranks(3).run(_by_hand, tmp_path, True)
    ranks(2).run(_by_hand, tmp_path, False)


def _bytes_read(path, placement, **options):
    mesh, read = init_device_mesh("cpu", (dist.get_world_size(),)), []
    target = {
        "big": distribute_tensor(torch.zeros(4096, 4096), mesh, [placement], src_data_rank=None)
    }
    original = Record.read

    def counting(record, read_into, start, buffer, label):
        read.append(len(buffer))
        original(record, read_into, start, buffer, label)

    with mock.patch.object(Record, "read", counting):
        reshard.load(path, target, **options)
    expected = distribute_tensor(_numbered(4096, 4096), mesh, [placement], src_data_rank=None)
    assert torch.equal(target["big"].to_local(), expected.to_local())
    return sum(read) / (4 * 4096 * 4096)


def test_a_rank_reads_only_its_own_bytes_and_replicas_can_share_a_read(ranks, tmp_path):
    reshard.save(tmp_path, {"big": _numbered(4096, 4096)})
    assert ranks(4).run(_bytes_read, tmp_path, Shard(0)) == [0.25] * 4
    assert ranks(4).run(_bytes_read, tmp_path, Replicate()) == [1] * 4
    assert ranks(4).run(_bytes_read, tmp_path, Replicate(), share_reads=True) == [0.25] * 4


def _shared(path, layout, expected):
    reshard.load(path, state := live.build(layout, seed=1), share_reads=True)
    live.assert_same(live.values(state), expected)


@pytest.mark.parametrize("layout", ["zero", "hsdp", "fsdp1_hybrid", "pipeline"])
def test_shared_reads_in_other_layouts(ranks, tmp_path, layout):
    reshard.save(tmp_path, saved := live.trained())
    ranks(4).run(_shared, tmp_path, layout, live.values(saved))


def _from_rank_0_in_rounds():
    mesh = init_device_mesh("cpu", (3,))
    source = None if dist.get_rank() else {"big": _numbered(3000, 1000)}
    target = {
        "big": distribute_tensor(torch.zeros(3000, 1000), mesh, [Shard(1)], src_data_rank=None)
    }
    with mock.patch.object(exchange, "_ROUND_BYTES", 100_000):
        tracemalloc.start()
        reshard.load(source, target)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert torch.equal(target["big"].full_tensor(), _numbered(3000, 1000))
    assert peak < 1_000_000


def test_a_tree_on_rank_0_travels_in_bounded_pieces(ranks):
    ranks(3).run(_from_rank_0_in_rounds)


def _others_pass(kind, path):
    saved, target = live.trained(), live.build("fsdp1_tp", seed=1)
    source = {key: value.state_dict() for key, value in saved.items()}
    if kind == "file" and dist.get_rank() == 0:
        torch.save(source, source := path / "a.pt")
    if dist.get_rank():
        meta = {"model": live.build()["model"].to("meta").state_dict()}
        source = {"empty": {}, "meta": meta, "same": source}.get(kind)
    reshard.load(source, target)
    live.assert_same(live.values(target), live.values(saved))


@pytest.mark.parametrize("kind", ["none", "empty", "meta", "same", "file"])
def test_a_full_state_on_rank_0_loads_into_fsdp1_with_tp(ranks, tmp_path, kind):
    ranks(4).run(_others_pass, kind, tmp_path)


def _collectives(path, layers):
    state = live.trained("fsdp2", layers=layers)
    with mock.patch.object(
        teams.Ranks, "decide", autospec=True, side_effect=teams.Ranks.decide
    ) as spy:
        reshard.save(path, state)
        saving = spy.call_count
        reshard.load(path, state)
    return saving, spy.call_count - saving


def test_the_number_of_collectives_does_not_grow_with_the_tensors(ranks, tmp_path):
    few, many = (ranks(2).run(_collectives, tmp_path / str(n), n)[0] for n in (1, 6))
    assert few == many and min(few) > 0


def test_memory_that_numpy_cannot_address_goes_through_the_ring_of_buffers(tmp_path):
    """The path of an accelerator's tensors, apart from its streams."""
    saved, target = live.trained(), live.build(seed=1)
    with (
        mock.patch.object(torch_bridge, "is_addressable", lambda tensor: False),
        mock.patch.multiple(devices, _THREAD_BYTES=1024, _ROUND_BYTES=1024),
    ):
        reshard.save(tmp_path / "now", saved)
        reshard.load(tmp_path / "now", target)
        reshard.save_async(tmp_path / "later", target).result()
    reshard.load(tmp_path / "later", last := live.build(seed=2))
    live.assert_same(live.values(last), live.values(saved))
