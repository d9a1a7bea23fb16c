"""The truth is a stock loader that never stopped."""

from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import reshard

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'", "ignore:This DataLoader will create")

SAMPLES = 53


def _loader(ranks, rank, batch, cls=StatefulDataLoader, drop=False, samples=SAMPLES, **options):
    kind = StatefulDistributedSampler if ranks == 3 else DistributedSampler
    sampler = kind(range(samples), ranks, rank, seed=7, drop_last=drop)
    return cls(sampler.dataset, batch, sampler=sampler, **options)


def _by_hand(loader, first, epochs):
    for epoch in range(first, epochs):
        loader.sampler.set_epoch(epoch)
        yield from loader


def _batches(data, loader, way, epochs=2):
    return data.until(epochs) if way == "until" else _by_hand(loader, data.epoch, epochs)


def _joined(by_rank):
    """Each step's global batch."""
    return [sorted(torch.cat(parts).tolist()) for parts in zip(*by_rank, strict=True)]


@pytest.mark.parametrize("cls", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("way", ["until", "by hand"])
@pytest.mark.parametrize("stop", [0, 2, 4, 5, 7])  # an epoch has 4 full batches and one of 5
def test_another_size_sees_the_same_global_batches(tmp_path, stop, way, cls):
    def job(ranks, steps=None):
        seen = []
        for rank in range(ranks):
            data = reshard.DataPosition(loader := _loader(ranks, rank, 12 // ranks, cls))
            if steps is None:
                reshard.load(tmp_path, {"data": data})
            seen.append(list(islice(_batches(data, loader, way), steps)))
        reshard.save(tmp_path, {"data": data})
        return _joined(seen)

    straight = _joined(list(_by_hand(_loader(2, rank, 6), 0, 2)) for rank in range(2))
    assert job(2, stop) + job(3) == straight


@pytest.mark.parametrize("drop", [False, True])
def test_another_batch_size_repeats_and_skips_nothing_but_the_padding(tmp_path, drop):
    seen = []
    for ranks, batch, steps in (2, 5, 2), (3, 1, 3), (5, 4, None):
        for rank in range(ranks):
            data = reshard.DataPosition(_loader(ranks, rank, batch, drop=drop))
            if ranks > 2:
                reshard.load(tmp_path, {"data": data})
            seen += torch.cat(list(islice(data.until(1), steps))).tolist()
        reshard.save(tmp_path, {"data": data})
    assert (len(seen), len(set(seen))) == ((49, 49) if drop else (54, 53))


def _own_state(**options):
    torch.manual_seed(0)
    return StatefulDataLoader(range(20), 4, shuffle=True, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: _loader(1, 0, 11),
        lambda: _loader(1, 0, 11, num_workers=2, persistent_workers=True),
        lambda: _loader(1, 0, 11, DataLoader, num_workers=1),
        _own_state,
    ],
)
@pytest.mark.parametrize("stop", [3, 5, 7, "after an epoch"])
def test_the_same_size_leaves_the_random_state_as_it_was(tmp_path, make, stop):
    def job(epochs, steps=None, resume=False):
        state = {"data": reshard.DataPosition(make()), "rng": reshard.RNG()}
        torch.manual_seed(resume)
        if resume:
            reshard.load(tmp_path, state)
        seen = [(b.tolist(), torch.rand(1)) for b in islice(state["data"].until(epochs), steps)]
        reshard.save(tmp_path, state)
        return seen

    first = job(1) if stop == "after an epoch" else job(3, stop)
    job(0, resume=True)  # a job that is stopped before its first batch
    assert first + job(3, resume=True) == job(3)


def test_leaving_the_loop_and_looking_ahead_lose_nothing():
    straight = [batch.tolist() for batch in _by_hand(_loader(1, 0, 11), 0, 2)]
    data, seen = reshard.DataPosition(loader := _loader(1, 0, 11)), []
    next(iter(loader))
    while data.epoch < 2:
        seen += [batch.tolist() for batch in islice(data.until(2), 3)]
    assert seen == straight and len(loader) == 5 and reshard.DataPosition(loader).epoch == 2


def test_what_cannot_go_on_is_refused(tmp_path):
    with pytest.raises(reshard.UnsupportedError, match="DistributedSampler"):
        reshard.DataPosition(DataLoader(range(4), shuffle=True))
    list(islice((data := reshard.DataPosition(_loader(1, 0, 11))).until(2), 7))
    reshard.save(tmp_path, {"data": data})
    with pytest.raises(reshard.MismatchError, match="'length': 53"):
        reshard.load(tmp_path, {"data": reshard.DataPosition(_loader(1, 0, 11, samples=60))})
    reshard.load(tmp_path, {"data": reshard.DataPosition(loader := _loader(1, 0, 11))})
    with pytest.raises(reshard.MismatchError, match=r"set_epoch\(0\) goes back"):
        next(_by_hand(loader, 0, 2))


def _save_on_ranks(folder):
    resizable = _loader(2, dist.get_rank(), 6)
    state = {"data": reshard.DataPosition(resizable), "own": reshard.DataPosition(_own_state())}
    seen = [next(data.until(1)) for data in state.values()]
    reshard.save(folder, state)
    return seen[0]


def test_from_two_real_ranks_to_one(ranks, tmp_path):
    first = torch.cat(ranks(2).run(_save_on_ranks, tmp_path))
    reshard.load(tmp_path, {"data": (data := reshard.DataPosition(_loader(1, 0, 5)))})
    assert sorted(torch.cat([first, *data.until(1)]).tolist()) == list(range(SAMPLES))
    with pytest.raises(reshard.MismatchError, match="another number"):
        reshard.load(tmp_path, {"own": reshard.DataPosition(_own_state())})
