"""Copies that differ between ranks, through every verb. The live state says what is expected."""

import warnings
from contextlib import contextmanager
from unittest import mock

import live
import pytest
import stored
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import reshard
from reshard.formats.dcp import data_files, holdings

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

_DIFFERENT = "each rank saved a different"


@contextmanager
def _quietly():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*buffers")
        yield


def _lowest():
    return live.warns_once("different buffers")


def _sharded(module):
    return fully_shard(module, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def _plain(node):
    """Tensors as lists, so that states compare with == and cross between processes."""
    if isinstance(node, DTensor):
        node = node.full_tensor()
    if isinstance(node, reshard.LazyTensor):
        node = node.numpy()
    if hasattr(node, "items"):
        return {key: _plain(value) for key, value in node.items()}
    if isinstance(node, list):
        return list(map(_plain, node))
    return node.tolist() if hasattr(node, "tolist") else node


def _held(state):
    model, optimizer = state["model"], state["optimizer"]
    moments = {name: optimizer.state.get(p, {}) for name, p in model.named_parameters()}
    return _plain({"model": model.state_dict(), "state": {k: v for k, v in moments.items() if v}})


def _train(state, steps, by_rank=True):
    for step in steps:
        seed = 10 * step + dist.get_rank() * by_rank
        batch = torch.randn(6, 4, generator=torch.Generator().manual_seed(seed))
        state["optimizer"].zero_grad()
        state["model"](batch).sin().mean().backward()
        state["optimizer"].step()
    return state


def _version(path):
    return (path / ".metadata").read_bytes()[15]


# Buffers


def _normed(seed, wrap=lambda model: model):
    torch.manual_seed(seed)
    model = wrap(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1)}


def _batch_norm(path):
    saved = _train(_normed(0, _sharded), range(3))
    expected = _held(saved)
    with _quietly():
        reshard.save(path / "saved", saved)
        reshard.save_async(path / "background", saved, overlap=True).result()
        sources = [path / "saved", path / "background", saved, reshard.open(path / "saved")]
        targets = [_normed(1, _sharded) for _ in sources]
        for source, target in zip(sources, targets):
            reshard.load(source, target, share_reads=True)
        weights = _normed(1, _sharded)["model"].state_dict()
        dcp.load({"model": weights}, storage_reader=reshard.StorageReader(path / "saved"))
        assert _plain(weights) == expected["model"]
        reshard.load(path / "saved", first := _normed(1, _sharded), replicas="first")
    with _lowest():
        gathered = reshard.state_dict(saved)["model"]
    # Rank 0 alone can read the files.
    with _quietly():
        reshard.load(None if dist.get_rank() else path / "saved", passed := _normed(1, _sharded))
    later = _held(_train(saved, range(3, 5)))
    for target in (*targets, passed):
        assert _held(target) == expected
        assert _held(_train(target, range(3, 5))) == later
    return expected["model"], _held(first)["model"], _plain(gathered)


def test_batch_norm_under_fsdp2(ranks, tmp_path):
    own, first, gathered = zip(*ranks(3).run(_batch_norm, tmp_path))
    assert own[0] != own[1] != own[2] and first == gathered == (own[0],) * 3
    path = tmp_path / "saved"
    assert _version(path) == 2 and reshard.verify(path).ok

    weights = _normed(1)["model"].state_dict()
    dcp.load({"model": weights}, checkpoint_id=path)
    assert _plain(weights) == own[0]
    with _lowest():
        reshard.load(path, target := _normed(1))
    assert _held(target)["model"] == own[0]
    for read in (lambda ckpt: ckpt.model, lambda ckpt: ckpt["model"]):
        with _lowest():
            assert _plain(read(reshard.open(path))) == own[0]
    with _lowest():
        reshard.convert(path, tmp_path / "model.safetensors", dtype="fp32")
    assert _plain(reshard.open(tmp_path / "model.safetensors").model) == own[0]
    with _quietly():
        reshard.convert(path, tmp_path / "first.pt", replicas="first")
        reshard.convert(path, tmp_path / "moments.pt", only="optimizer")
        assert reshard.open(path).optimizer


def _queued(queue, name="queue"):
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    model.register_buffer(name, queue)
    return model


def _buffers(path):
    rank = dist.get_rank()
    cases = {
        "all differ": torch.full((3, 2), float(rank)),
        "one chunk of one rank": torch.tensor([1.0, 2, 3, 4, 5, 6 + (rank == 0)]),
        "lengths": torch.arange(float(rank)),
    }
    for name, queue in cases.items():
        saved = _queued(queue)
        saved.register_buffer("tied", queue)
        with mock.patch.object(holdings, "CHUNK_BYTES", 8):
            reshard.save(path / name, {"model": saved, "step": 3})
        if rank == 0:
            reshard.drop(path / name, "step")
        dist.barrier()
        for source in (path / name, {"model": saved}):
            target = _queued(torch.full_like(queue, -1))
            target.register_buffer("tied", torch.full_like(queue, -1))
            with _quietly():
                reshard.load(source, {"model": target}, share_reads=True)
            assert _plain(target.state_dict()) == _plain(saved.state_dict())
    return _plain(cases)


def test_a_buffer_returns_to_its_rank(ranks, tmp_path):
    for name, queue in ranks(3).run(_buffers, tmp_path)[0].items():
        assert reshard.verify(tmp_path / name).ok
        dcp.load(
            stock := {"model": {"tied": torch.tensor(queue) - 9}}, checkpoint_id=tmp_path / name
        )
        with _lowest():
            assert _plain(reshard.open(tmp_path / name).model["queue"]) == queue
        assert _plain(stock["model"]["tied"]) == queue


def _large(path):
    reshard.save(path, _queued(torch.full((1000,), dist.get_rank() + 1.0)))


def test_verify_reads_every_ranks_copy(ranks, tmp_path):
    ranks(2).run(_large, tmp_path)
    theirs = torch.full((1000,), 2.0).numpy().tobytes()
    (file,) = (one for one in tmp_path.glob("model/*") if theirs in one.read_bytes())
    file.write_bytes(file.read_bytes().replace(theirs, theirs[::-1]))
    assert "queue" in reshard.verify(tmp_path).problems[0]


def _second_round_fails(path):
    rank = dist.get_rank()
    reshard.save(path, _queued(torch.ones(2)))
    before, write = stored.files(path), data_files.write
    dist.barrier()

    def full_the_second_time(*args):
        receipt = write(*args)
        if rank == 1 and writing.call_count == 2:
            raise OSError("No space left on device")
        return receipt

    patched = mock.patch.object(data_files, "write", side_effect=full_the_second_time)
    with patched as writing, pytest.raises(reshard.ReshardError, match="No space"):
        reshard.save(path, _queued(torch.full((2,), rank + 2.0)))
    dist.barrier()
    assert stored.files(path) == before


def test_a_failure_while_copies_are_written_leaves_the_old_checkpoint(ranks, tmp_path):
    ranks(2).run(_second_round_fails, tmp_path)


def _ddp(path):
    rank = dist.get_rank()
    model = _queued(torch.zeros(2))
    model.register_buffer("broadcast", torch.zeros(2))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["queue"])
    wrapped = DistributedDataParallel(model)
    model.broadcast += rank + 1
    reshard.save(path / "equal", wrapped)
    model.queue += rank
    reshard.save(path / "module", wrapped)
    with pytest.raises(reshard.MismatchError, match="queue"):
        reshard.save(path / "dict", model.state_dict())
    reshard.save(path / "dict", model.state_dict(), model=wrapped)
    for name in ("module", "dict"):
        target = {key: torch.zeros_like(value) for key, value in model.state_dict().items()}
        with _quietly():
            reshard.load(path / name, target)
        assert (target["queue"].tolist(), target["broadcast"].tolist()) == ([rank] * 2, [1, 1])


def test_what_ddp_broadcasts_is_the_first_ranks(ranks, tmp_path):
    ranks(2).run(_ddp, tmp_path)
    assert [_version(tmp_path / name) for name in ("equal", "module")] == [1, 2]


def _equal(path):
    state = _train(_normed(0), range(2), by_rank=False)
    reshard.save(path / "together", state)
    if dist.get_rank() == 0:
        reshard.save(path / "alone", state, collective=False)


def test_equal_copies_are_written_once_and_by_all_ranks(ranks, tmp_path):
    ranks(2).run(_equal, tmp_path)
    together, alone = (
        stored.files(tmp_path / name / "optimizer") for name in ("together", "alone")
    )
    assert len(together) == 2 and sum(map(len, together.values())) == sum(map(len, alone.values()))
    assert _version(tmp_path / "together") == 1


def _other_layouts(path):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))

    def spread(value, placement):
        return _queued(DTensor.from_local(torch.full((2,), float(value)), mesh, [placement]))

    reshard.save(path, spread(rank, Replicate()))
    with _quietly():
        reshard.load(path, same := spread(9, Replicate()))
    assert same.queue.to_local().tolist() == [rank, rank]
    cut = _queued(DTensor.from_local(torch.ones(1), mesh, [Shard(0)]))
    with _lowest():
        reshard.load(path, cut)
    assert cut.queue.full_tensor().tolist() == [0, 0]


def test_a_sharded_buffer_is_not_pieced_together_from_the_ranks_copies(ranks, tmp_path):
    ranks(2).run(_other_layouts, tmp_path)


# Optimizer state


class _Owned(torch.optim.Optimizer):
    """As Muon: one rank keeps a parameter's momentum, and sends the others the update."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for at, parameter in enumerate(self.param_groups[0]["params"]):
            owner, update = (at + 1) % dist.get_world_size(), torch.empty_like(parameter)
            if owner == dist.get_rank():
                state = self.state[parameter]
                update = state.setdefault("momentum", torch.zeros_like(parameter))
                update.data.lerp_(parameter.grad, 0.1)
                state["steps"] = state.get("steps", 0) + 1
                state.setdefault("norms", []).append(update.norm())
            dist.broadcast(update, owner)
            parameter.sub_(update, alpha=0.1)


class _Local(torch.optim.Optimizer):
    """Each rank keeps its own errors, in a size of its own, and the last keeps none."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        rank = dist.get_rank()
        for parameter in self.param_groups[0]["params"] if rank < 2 else ():
            state = self.state[parameter]
            state["error"] = state.get("error", 0) + parameter.grad
            state["slice"] = parameter.grad.flatten()[: rank + 1].clone()


def _job(kind, seed, wrap=lambda model: model):
    torch.manual_seed(seed)
    model = wrap(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3)))
    return {"model": model, "optimizer": kind(model.parameters())}


def _of_owners(held):
    names = ["0.weight", "0.bias", "2.weight", "2.bias"]
    return {name: held[(at + 1) % len(held)]["state"][name] for at, name in enumerate(names)}


def _resumed_often(path):
    unbroken, state = (_train(_job(_Owned, 0), range(2), by_rank=False) for _ in range(2))
    for turn in range(1, 4):
        reshard.save(path / "often", state)
        before = _held(state)["state"]
        reshard.load(path / "often", state := _job(_Owned, turn))
        assert before.items() <= _held(state)["state"].items()
        for one in (unbroken, state):
            _train(one, range(2 * turn, 2 * turn + 2), by_rank=False)
        assert _held(state)["model"] == _held(unbroken)["model"]
    reshard.save(path / "stepped", state)
    # With no step between a load and a save, the owners are still known.
    reshard.load(path / "stepped", state := _job(_Owned, 9))
    reshard.save_async(path / "again", state).result()
    gathered = _plain(reshard.state_dict(state)["optimizer"]["state"])
    # Each rank's slice of its own copy would be partly stale.
    reshard.load(path / "again", sharded := _job(_Owned, 9, _sharded))
    momenta = {name: one["momentum"] for name, one in _held(sharded)["state"].items()}
    return _held(unbroken), gathered, momenta


def _goes_on(path):
    reshard.load(path, state := _job(_Owned, 9))
    return _held(state)


def test_momentum_that_one_rank_keeps(ranks, tmp_path):
    held, gathered, momenta = zip(*ranks(3).run(_resumed_often, tmp_path))
    expected = _of_owners(held)
    assert gathered == (expected,) * 3
    assert momenta == ({name: one["momentum"] for name, one in expected.items()},) * 3
    for name in ("stepped", "again"):
        assert [one["state"] for one in ranks(2).run(_goes_on, tmp_path / name)] == [expected] * 2
        assert _plain(reshard.open(tmp_path / name).optimizer["state"]) == expected
    reshard.convert(tmp_path / "again", tmp_path / "a.pt")
    assert _plain(torch.load(tmp_path / "a.pt")["optimizer"]["state"]) == expected


def _local(path):
    rank, saved = dist.get_rank(), _train(_job(_Local, 0), range(2))
    reshard.save(path / "saved", saved)
    reshard.save(path / "first", saved, replicas="first")
    (path / "files").mkdir(exist_ok=True)
    for source in (path / "saved", saved)[: 2 if dist.get_world_size() == 2 else 1]:
        reshard.load(source, target := _job(_Local, 1), share_reads=True)
        assert rank == 2 or _held(target) == _held(saved)
    if dist.get_world_size() == 2:
        torch.save(
            {key: one.state_dict() for key, one in saved.items()}, path / f"files/rank{rank}"
        )
        dist.barrier()
        reshard.load(path / "files", target := _job(_Local, 1), share_reads=True)
        assert _held(target) == _held(saved)
    with pytest.raises(reshard.MismatchError, match=_DIFFERENT):
        reshard.state_dict(saved, rank0_only=True)
    with live.refused(sharded := _job(_Local, 1, _sharded), _DIFFERENT):
        reshard.load(path / "saved", sharded)
    return _held(saved), _plain(reshard.state_dict(saved, replicas="first")["optimizer"]["state"])


@pytest.mark.parametrize("size", [2, 3])
def test_state_that_several_ranks_change(ranks, tmp_path, size):
    (lowest, gathered), *_ = ranks(size).run(_local, tmp_path)
    assert gathered == lowest["state"] and _version(tmp_path / "first") == 1
    for path in [tmp_path / "saved", tmp_path / "files"][: 2 if size == 2 else 1]:
        with live.refused(target := _job(_Local, 1), _DIFFERENT, 'replicas="first"'):
            reshard.load(path, target)
        with pytest.raises(reshard.MismatchError, match=_DIFFERENT):
            reshard.open(path).optimizer  # noqa: B018
        with pytest.raises(reshard.MismatchError, match=_DIFFERENT):
            reshard.convert(path, tmp_path / "refused.pt")
        reshard.convert(path, tmp_path / "weights.safetensors", force=True)
        reshard.convert(path, tmp_path / "first.pt", replicas="first", force=True)
        for source, replicas in ((path, "first"), (tmp_path / "first.pt", "equal")):
            reshard.load(source, target := _job(_Local, 1), replicas=replicas)
            assert _held(target) == lowest


def _large_and_sharded(path):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2, 1), mesh_dim_names=("copy", "shard"))

    def job(wrap):
        model = wrap(_filled(1, 200))
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), momentum=0.5)}

    def momentum(state):
        found = state["optimizer"].state[state["model"].weight]["momentum_buffer"]
        return found.to_local() if isinstance(found, DTensor) else found

    for name, wrap in {"plain": lambda m: m, "hsdp": lambda m: fully_shard(m, mesh=mesh)}.items():
        state = job(wrap)
        weight = state["model"].weight
        state["optimizer"].state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        reshard.save(path / name, state)
        reshard.load(path / name, state)
        momentum(state).data[150, 7] = rank
        reshard.save(path / name, state)
        reshard.load(path / name, target := job(wrap))
        assert torch.equal(momentum(target), momentum(state))


def test_one_changed_element_shows_the_owner_and_hsdp_keeps_its_replicas(ranks, tmp_path):
    ranks(2).run(_large_and_sharded, tmp_path)
    momentum = reshard.open(tmp_path / "plain").optimizer["state"]["weight"]["momentum_buffer"]
    assert momentum.torch().nonzero().tolist() == [[150, 7]]


def test_settings_that_differ_between_per_rank_files(tmp_path):
    (folder := tmp_path / "files").mkdir()
    model = _filled(1)
    for rank in range(2):
        saved = torch.optim.SGD(model.parameters(), rank + 1.0).state_dict()
        torch.save({"model": model.state_dict(), "optimizer": saved}, folder / f"rank{rank}.pt")
    with pytest.raises(reshard.MismatchError, match=_DIFFERENT):
        reshard.convert(folder, tmp_path / "a.pt")
    reshard.convert(folder, tmp_path / "a.pt", replicas="first")
    assert torch.load(tmp_path / "a.pt")["optimizer"]["param_groups"][0]["lr"] == 1


# Anything else


def _filled(value, size=2):
    model = nn.Linear(size, size, bias=False)
    nn.init.constant_(model.weight, value)
    return model


def _parameters(path):
    rank = dist.get_rank()
    source = _filled(rank)
    torch.save(source.state_dict(), path / f"rank{rank}.pt")
    dist.barrier()
    with pytest.raises(reshard.MismatchError, match="weight"):
        reshard.save(path / "saved", source)
    with pytest.raises(reshard.MismatchError, match=_DIFFERENT):
        reshard.state_dict(source, rank0_only=True)
    assert not reshard.state_dict(source, replicas="first")["weight"].any()
    for given in (source, source.state_dict(), {"weight": source.weight.detach().numpy()}, path):
        for target in (_filled(9), _sharded(_filled(9)), _filled(9).state_dict()):
            with pytest.raises(reshard.MismatchError, match=_DIFFERENT):
                reshard.load(given, target)
            reshard.load(given, target, replicas="first")
            found = target if isinstance(target, dict) else target.state_dict()
            assert _plain(found["weight"]) == [[0, 0], [0, 0]]
    # What is no weight stays each rank's own, where each rank has brought it.
    reshard.load({"seen": torch.tensor(rank)}, target := {"seen": None})
    assert target["seen"] == rank


def test_parameters_that_differ_are_refused_in_every_verb(ranks, tmp_path):
    ranks(2).run(_parameters, tmp_path)
    for verb in (reshard.convert, lambda path, _: reshard.open(path).model):
        with pytest.raises(reshard.MismatchError, match=_DIFFERENT):
            verb(tmp_path, tmp_path / "saved/a.safetensors")
    reshard.convert(tmp_path, out := tmp_path / "saved/a.safetensors", replicas="first")
    assert _plain(reshard.open(out).model) == {"weight": [[0, 0], [0, 0]]}


def test_in_per_rank_files_a_model_says_what_is_a_buffer(tmp_path):
    (folder := tmp_path / "files").mkdir()
    for rank in range(2):
        torch.save(_queued(torch.full((2,), rank + 1.0)).state_dict(), folder / f"rank{rank}.pt")
    model = _queued(torch.zeros(2))
    with pytest.raises(reshard.ReshardError, match=r"(?s)queue.*model="):
        reshard.convert(folder, tmp_path / "a.pt")
    with pytest.raises(reshard.MismatchError, match=_DIFFERENT):
        reshard.load(folder, model.state_dict())
    with _lowest():
        reshard.convert(folder, tmp_path / "a.pt", model=model)
    with _lowest():
        reshard.load(folder, model.state_dict(), model=model)
    assert (
        torch.load(tmp_path / "a.pt")["model"]["queue"].tolist() == model.queue.tolist() == [1, 1]
    )
