"""Which ranks connect, how much each sends, and what a rank's loss does to the others."""

import os
import pickle
import resource
import time
from collections import deque
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import reshard
from reshard.core import limits
from reshard.core.team import LostContact
from reshard.formats.dcp import data_files
from reshard.naming.targets import SentAlike
from reshard.training.transport import branches
from reshard.training.transport.teams import Ranks, team_for


def _descriptors():
    return len(os.listdir("/dev/fd"))


def _opened(path, size):
    group, environment = dist.new_group(list(range(size))), dict(os.environ)
    dist.barrier()
    before = _descriptors()
    if dist.get_rank() < size:
        reshard.save_async(path, state := {"t": torch.ones(9)}, group=group).result()
        reshard.load(path, state, group=group)
    assert os.environ == environment
    return _descriptors() - before


def test_the_descriptors_of_a_leaf_do_not_grow_with_the_ranks(ranks, tmp_path):
    _, few, many = (ranks(4).run(_opened, tmp_path, size) for size in (2, 2, 4))
    assert many[1:] == [few[1]] * 3


@pytest.mark.parametrize("size", [2, 9, 10, 100, 16_384])
def test_the_tree_reaches_each_rank_once_in_few_hops_and_connections(size):
    hops = {0: 0}
    for rank in range(size):
        above, below = branches.position(rank, size)
        assert len(below) <= 8 and hops[rank] == (0 if above is None else hops[above] + 1)
        for head in (ranks[0] for ranks in below):
            assert head not in hops
            hops[head] = hops[rank] + 1
    assert len(hops) == size and max(hops.values()) <= 5


def _deep_team(fan_out):
    with mock.patch.object(branches, "FAN_OUT", fan_out):
        return team_for(dist.new_group(), True)


def _relayed(fan_out):
    team, rank = _deep_team(fan_out), dist.get_rank()
    assert team.share(lambda: rank % 2) == [0, 1, 0, 1]
    assert team.decide(lambda: [rank] * rank, lambda lists: lists[::-1]) == [3 - rank] * (3 - rank)
    with pytest.raises(reshard.ReshardError, match=r"(?s)ZeroDivisionError.*on rank 3\b"):
        team.share(lambda: 1 / (3 - rank))
    with pytest.raises(reshard.ReshardError, match="different reshard calls"):
        team.share(dict if rank == 3 else list)
    assert team.share(lambda: rank) == [0, 1, 2, 3]


@pytest.mark.parametrize("fan_out", [1, 2])
def test_answers_and_failures_pass_through_other_ranks(ranks, fan_out):
    ranks(4).run(_relayed, fan_out)


def _leaving_the_tree(victim):
    def step():
        if dist.get_rank() == victim:
            raise KeyboardInterrupt

    team, began = _deep_team(1), time.monotonic()
    with pytest.raises(KeyboardInterrupt if dist.get_rank() == victim else LostContact):
        team.share(step)
    return time.monotonic() - began


@pytest.mark.parametrize("victim", [0, 2, 3])
def test_a_rank_that_leaves_frees_those_above_and_below_it(ranks, victim):
    assert max(ranks(4).run(_leaving_the_tree, victim)) < 100


def _at_the_limit(path):
    group, limits = dist.new_group(), resource.getrlimit(resource.RLIMIT_NOFILE)
    if dist.get_rank() == 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (_descriptors() + 4, limits[1]))
    with pytest.raises(reshard.UnsupportedError, match="ulimit -n"):
        reshard.save(path, {"n": 1}, group=group)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    reshard.save(path, {"n": 1}, group=group)


def test_too_few_descriptors_are_an_error_on_every_rank(ranks, tmp_path):
    ranks(4).run(_at_the_limit, tmp_path)


def _sent(path, size):
    sent, swap = [], Ranks.swap

    def counting(team, inbox, outbox):
        swap(team, inbox, (sent.append(len(message[1])) or message for message in outbox))

    with mock.patch.object(Ranks, "swap", counting):
        reshard.load(path, target := {"w": torch.zeros(size)}, share_reads=True)
    assert torch.equal(target["w"], torch.arange(float(size)))
    return sum(sent) / (4 * size)


@pytest.mark.parametrize("size", [1 << 20, 5_000_003])
def test_the_ranks_send_alike_in_a_shared_read(ranks, tmp_path, size):
    reshard.save(tmp_path, {"w": torch.arange(float(size))})
    assert ranks(4).run(_sent, tmp_path, size) == pytest.approx([3 / 4] * 4, rel=0.1)


def _interrupted(path, method, patience):
    """Rank 2 leaves a shared read, on a group whose ranks have not swapped bytes before."""
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=patience))
    target, is_victim = {"w": torch.zeros(1 << 20)}, dist.get_rank() == 2
    fault = KeyboardInterrupt if is_victim else getattr(Ranks, method)

    def leaving(team, *arguments):
        if not is_victim:
            return fault(team, *arguments)
        with team._talking():
            raise fault

    began = time.monotonic()
    raises = pytest.raises(KeyboardInterrupt if is_victim else reshard.ReshardError)
    with mock.patch.object(Ranks, method, leaving), raises:
        reshard.load(path, target, share_reads=True, group=group)
    waited = time.monotonic() - began
    dist.barrier()
    reshard.load(path, target, share_reads=True, group=group)
    assert target["w"].eq(1).all()
    return waited


@pytest.mark.parametrize(
    ("method", "patience"), [("swap", 300), pytest.param("connect", 3, marks=pytest.mark.slow)]
)
def test_a_rank_that_leaves_a_swap_frees_the_others(ranks, tmp_path, method, patience):
    reshard.save(tmp_path, {"w": torch.ones(1 << 20)})
    assert max(ranks(4).run(_interrupted, tmp_path, method, patience)) < 100


def _held_by_one_rank(path):
    some, everyone = DeviceMesh("cpu", [1]), DeviceMesh("cpu", [0, 1])
    cases = [(3.0, some, Replicate()), ([3.0], everyone, Shard(0)), ([3.0], everyone, Replicate())]
    kinds = [list, tuple, lambda items: deque(items, 5), lambda items: ({"in": items[0]}, 2)]
    for value, mesh, placement in cases:
        for kind in kinds:
            saved, target = (
                {"best": kind([distribute_tensor(torch.tensor(value) * n, mesh, [placement]), 2])}
                for n in (1, 0)
            )
            reshard.save(path, saved)
            stored = reshard.open(path)["best"]
            assert type(stored) is type(saved["best"]) and stored[1] == 2
            assert getattr(stored, "maxlen", 5) == 5
            reshard.load(path, target)
            loaded = target["best"][0]
            loaded = loaded["in"] if isinstance(loaded, dict) else loaded
            assert dist.get_rank() != (mesh is some) or loaded.to_local().sum() == 3
    with pytest.raises(reshard.UnsupportedError, match=r"(?s)best.*DTensor.*dict, list"):
        reshard.save(path, {"best": SimpleNamespace(loss=loaded)})


def test_any_container_may_hold_a_tensor_that_one_rank_has_whole(ranks, tmp_path):
    ranks(2).run(_held_by_one_rank, tmp_path)


def test_a_targets_names_pickle_alike_in_any_order():
    """1 and 9 take one slot of a small set, so there the order of insertion shows."""
    assert pickle.dumps(frozenset([1, 9])) != pickle.dumps(frozenset([9, 1]))
    assert pickle.dumps(SentAlike([1, 9])) == pickle.dumps(SentAlike([9, 1]))
    assert pickle.loads(pickle.dumps(SentAlike([1, 9]))) == {1, 9}


def test_an_index_that_could_not_be_read_is_refused_before_any_data_is_written(tmp_path):
    state = {f"w{number}": torch.ones(number + 1) for number in range(100)}
    with (
        mock.patch.object(limits, "HEADER_BYTES", 5000),
        mock.patch.object(data_files, "write") as write,
        pytest.raises(reshard.UnsupportedError, match="the size of the index"),
    ):
        reshard.save(tmp_path, state)
    write.assert_not_called()
