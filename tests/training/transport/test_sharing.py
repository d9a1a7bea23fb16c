"""Stored bytes that several ranks need are fetched once, in bounded memory."""

import json
import tracemalloc
import warnings
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import reshard
from reshard.storage.records import Record
from reshard.training.transport import readers, sharing

_SHAPES = {"wide": (701, 1001), "small": (90, 70), "experts": (5, 66, 130), "tall": (3001, 17)}
_LAYOUTS = {
    "whole": ((4,), [Replicate()]),
    "rows": ((4,), [Shard(0)]),
    "columns": ((4,), [Shard(1)]),
    "grid": ((2, 2), [Shard(0), Shard(1)]),
    "replicated columns": ((2, 2), [Replicate(), Shard(1)]),
}
_meshes = {}


def _values(shapes=_SHAPES):
    random = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=random) for name, shape in shapes.items()}


def _laid_out(values, layout):
    shape, placements = _LAYOUTS[layout]
    mesh = _meshes[shape] = _meshes.get(shape) or init_device_mesh("cpu", shape)
    return {
        n: distribute_tensor(t, mesh, placements, src_data_rank=None) for n, t in values.items()
    }


def _loaded(source, layout, values, **options):
    """The share of the stored bytes that this rank read."""
    target = _laid_out({name: torch.zeros_like(t) for name, t in values.items()}, layout)
    with mock.patch.object(Record, "read", autospec=True, side_effect=Record.read) as spy:
        reshard.load(source, target, **options)
    for name, expected in _laid_out(values, layout).items():
        assert torch.equal(target[name].to_local(), expected.to_local()), name
    return sum(len(one.args[3]) for one in spy.call_args_list) / sum(
        4 * tensor.numel() for tensor in values.values()
    )


def _into_every_layout(path, stored):
    if stored in _LAYOUTS:
        reshard.save(path, _laid_out(_values(), stored))
    rounded = {name: tensor.bfloat16() for name, tensor in _values().items()}
    shares = [_loaded(path, layout, _values(), share_reads=True) for layout in _LAYOUTS]
    with mock.patch.object(sharing, "_ROUND_BYTES", 1 << 18), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the cast
        return [*shares, _loaded(path, "columns", rounded, share_reads=True)]


@pytest.mark.parametrize("stored", ["whole", "rows", "columns", "grid", "transposed"])
def test_any_layout_reads_each_stored_byte_about_once(ranks, tmp_path, stored):
    if stored == "transposed":
        torch.save({n: t.mT.contiguous().mT for n, t in _values().items()}, tmp_path / "c")
    totals = np.sum(ranks(4).run(_into_every_layout, tmp_path / "c", stored), axis=0)
    assert totals.min() >= 1 - 1e-9 and totals.max() <= 1.1, totals


def _columns_from(url, options):
    _loaded(url, "columns", _values(), storage_options=options)


def test_column_shards_fetch_from_s3_what_they_need(ranks, s3):
    reshard.save(s3.url("c"), _values(), storage_options=s3.options)
    with s3.watching() as traffic:
        ranks(4).run(_columns_from, s3.url("c"), s3.options)
    assert 1 <= traffic.received / sum(tensor.nbytes for tensor in _values().values()) <= 1.1


def _peak(path):
    target = _laid_out({"w": torch.zeros(4096, 4096)}, "columns")
    with mock.patch.multiple(sharing, _ROUND_BYTES=2 << 20, _SLAB_BYTES=1 << 20):
        tracemalloc.start()
        with mock.patch("reshard.training.transport.exchange._ROUND_BYTES", 1 << 20):
            reshard.load(path, target, share_reads=True)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert target["w"].to_local().eq(1).all()
    return peak


def test_a_reader_holds_one_round_and_not_its_whole_share(ranks, tmp_path):
    reshard.save(tmp_path, {"w": torch.ones(4096, 4096)})
    assert max(ranks(4).run(_peak, tmp_path)) < 10 << 20  # its share has 16 MiB


def _namesakes(path):
    target = {"a": {"b": torch.zeros(9)}} | ({} if dist.get_rank() else {"a.b": torch.zeros(9)})
    reshard.load(path, dict(reversed(target.items())), share_reads=True, strict=False)
    assert target["a"]["b"].eq(2).all() and target.get("a.b", torch.ones(9)).eq(1).all()


def test_tensors_with_one_label_are_kept_apart(ranks, tmp_path):
    reshard.save(tmp_path, {"a.b": torch.ones(9), "a": {"b": torch.full((9,), 2.0)}})
    ranks(2).run(_namesakes, tmp_path)


def _own_values(root):
    own = dist.get_rank() + 1.0
    merged = reshard.open(root / "base.safetensors", adapter=root / str(dist.get_rank()))
    for source, name in (merged, "l.weight"), (reshard.open({"w": torch.full((9, 9), own)}), "w"):
        reshard.load(source, target := {name: torch.zeros(9, 9)}, share_reads=True)
        assert target[name].eq(own).all()


def test_ranks_that_opened_other_values_under_one_name_keep_their_own(ranks, tmp_path):
    save_file({"l.weight": torch.zeros(9, 9)}, tmp_path / "base.safetensors")
    for rank in range(2):
        (folder := tmp_path / str(rank)).mkdir()
        factors = {"A": torch.ones(1, 9), "B": torch.full((9, 1), rank + 1.0)}
        named = {f"base_model.model.l.lora_{key}.weight": one for key, one in factors.items()}
        save_file(named, folder / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["l"]}
        (folder / "adapter_config.json").write_text(json.dumps(config))
    ranks(2).run(_own_values, tmp_path)


@pytest.mark.parametrize(("size", "copies"), [(3, 1), (64, 1), (65, 2), (1000, 16)])
def test_a_reader_serves_a_bounded_circle_and_all_read_alike(size, copies):
    slabs = [(name, 10) for name in range(256)]
    turns = readers.choose([readers.needs([(("own", r), 10), *slabs]) for r in range(size)], 20)
    read = [own.slab[own.reader == rank] for rank, own in enumerate(turns)]
    assert Counter(np.concatenate(read).tolist()) == dict.fromkeys(range(1, 257), copies)
    assert max(map(len, read)) - min(map(len, read)) <= 1
    for own in turns:
        assert len(set(own.reader.tolist())) <= 64 and own.round.max() < own.rounds
        assert [read[r][n] for r, n in zip(own.reader, own.number)] == own.slab.tolist()
        assert own.round.tolist() == (own.number // 2).tolist()
