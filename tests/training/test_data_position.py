"""The truth is a stock loader that never stopped."""

import random
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
)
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


class _Buckets:
    """A batch sampler that shuffles as soon as it is asked for an iterator."""

    def __init__(self, generator=random):
        self.generator = generator

    def __iter__(self):
        order = self.generator.sample(range(20), 20)
        return iter([order[at : at + 4] for at in range(0, 20, 4)])


def _shuffled(sampler, **options):
    return StatefulDataLoader(range(20), 4, sampler=sampler, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: _shuffled(RandomSampler(range(20))),
        lambda: _shuffled(RandomSampler(range(20)), num_workers=1, persistent_workers=True),
        lambda: _shuffled(RandomSampler(range(20), generator=torch.Generator().manual_seed(1))),
        lambda: _shuffled(WeightedRandomSampler([1.0] * 20, 20, replacement=False)),
        lambda: StatefulDataLoader(
            torch.arange(20), None, sampler=BatchSampler(RandomSampler(range(20)), 4, False)
        ),
        lambda: StatefulDataLoader(range(20), batch_sampler=_Buckets()),
        lambda: StatefulDataLoader(range(20), batch_sampler=_Buckets(random.Random(1))),
    ],
)
@pytest.mark.parametrize("stop", [2, 5, 7])  # an epoch has 5 batches
def test_a_sampler_without_state_goes_on_in_its_order(tmp_path, make, stop):
    def job(steps, resume):
        state = {"data": reshard.DataPosition(make()), "rng": reshard.RNG()}
        random.seed(resume), torch.manual_seed(resume)
        if resume:
            reshard.load(tmp_path, state)
        seen = [batch.tolist() for batch in islice(state["data"].until(3), steps)]
        reshard.save(tmp_path, state)
        return seen

    seen = job(stop, False) + job(0, True) + job(1, True) + job(None, True)
    random.seed(0), torch.manual_seed(0)
    stock = make()
    assert seen == [batch.tolist() for _ in range(3) for batch in stock]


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


class _Permuted:
    def __init__(self, generator=np.random):
        self.generator = generator

    def __iter__(self):
        return iter(self.generator.permutation(20).tolist())


class _InPlace:
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        np.random.shuffle(self.indices)
        return iter(self.indices)


class _Counting:
    epochs = 0

    def __iter__(self):
        yield from np.random.default_rng(self.epochs).permutation(20).tolist()
        self.epochs += 1


class _ByBucket:
    """Each bucket is shuffled in place when its turn comes."""

    def __init__(self, generator):
        self.generator = generator
        self.buckets = {(at, 2.5): list(range(at, at + 10)) for at in (0, 10)}

    def __iter__(self):
        for bucket in self.buckets.values():
            self.generator.shuffle(bucket)
            yield from bucket


class _Regrouped(BatchSampler):
    def __init__(self):
        super().__init__(RandomSampler(range(20), generator=_seeded()), 4, False)
        self.generator = random.Random(1)

    def __iter__(self):
        return iter(self.generator.sample(list(super().__iter__()), 5))


class _Stream(IterableDataset):
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        yield from self.generator.sample(range(20), 20)


def _seeded():
    return torch.Generator().manual_seed(1)


_DRAWING = {
    "torch's": lambda **o: _shuffled(RandomSampler(range(20)), **o),
    "numpy's": lambda **o: _shuffled(_Permuted(), **o),
    "Python's": lambda **o: StatefulDataLoader(range(20), batch_sampler=_Buckets(), **o),
    "the sampler's": lambda **o: _shuffled(RandomSampler(range(20), generator=_seeded()), **o),
    "weighted": lambda **o: _shuffled(WeightedRandomSampler([1] * 20, 20, True, _seeded()), **o),
    "a Generator of numpy": lambda **o: _shuffled(_Permuted(np.random.default_rng(1)), **o),
    "a list in place": lambda **o: _shuffled(_InPlace(list(range(20))), **o),
    "an array in place": lambda **o: _shuffled(_InPlace(np.arange(20)), **o),
    "a count of passes": lambda **o: _shuffled(_Counting(), **o),
    "buckets": lambda **o: _shuffled(_ByBucket(random.Random(1)), **o),
    "two levels": lambda **o: StatefulDataLoader(range(20), batch_sampler=_Regrouped(), **o),
    "a stream": lambda **o: StatefulDataLoader(_Stream(random), 4),
    "a stream's own": lambda **o: StatefulDataLoader(_Stream(random.Random(1)), 4),
    "torchdata's": _own_state,
    "the loader's": lambda **o: _own_state(generator=_seeded(), **o),
    "for seeds": lambda **o: _loader(1, 0, 11, DataLoader, generator=_seeded(), **o),
}


@pytest.mark.parametrize(
    "workers",
    [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}],
    ids=["no workers", "workers", "persistent"],
)
@pytest.mark.parametrize("kind", _DRAWING)
@pytest.mark.parametrize("stop", [2, 5, 8, "after an epoch"])
def test_every_generator_goes_on_as_if_the_job_had_not_stopped(tmp_path, kind, workers, stop):
    def seeded(seed):
        loader = _DRAWING[kind](**workers)
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        return loader

    def listed(batches, loader):
        draws = torch.rand, lambda _: np.random.rand(), lambda _: random.random()
        own = [partial(torch.rand, generator=loader.generator)] * bool(loader.generator)
        return [(b.tolist(), [float(draw(1)) for draw in (*draws, *own)]) for b in batches]

    def job(epochs, steps=None, resume=True):
        state = {"data": reshard.DataPosition(loader := seeded(resume)), "rng": reshard.RNG()}
        if resume:
            reshard.load(tmp_path, state)
        seen = listed(islice(state["data"].until(epochs), steps), loader)
        reshard.save(tmp_path, state)
        return seen

    seen = job(1, None, False) if stop == "after an epoch" else job(3, stop, False)
    seen += job(0) + job(2) + job(3)
    stock = seeded(0)
    batches = _by_hand(stock, 0, 3) if kind == "for seeds" else (b for _ in "abc" for b in stock)
    assert seen == listed(batches, stock)


def test_an_order_that_cannot_be_repeated_is_refused(tmp_path):
    def start():
        return {"data": reshard.DataPosition(_shuffled(_ByBucket(random))), "rng": reshard.RNG()}

    random.seed(0)
    for _ in islice((state := start())["data"].until(1), 4):
        random.random()
    reshard.save(tmp_path, state)
    reshard.load(tmp_path, state := start())
    with pytest.raises(reshard.MismatchError, match="did not repeat the order"):
        next(state["data"].until(1))


class _SeededAnew(_Permuted):
    def set_epoch(self, epoch):
        self.generator = np.random.default_rng(epoch)


def test_a_generator_that_set_epoch_replaces(tmp_path):
    saved, loaded = (
        reshard.DataPosition(_shuffled(_SeededAnew(np.random.default_rng()))) for _ in "ab"
    )
    list(saved.until(1))
    reshard.save(tmp_path, {"data": saved})
    reshard.load(tmp_path, {"data": loaded})
    assert (
        _listed(loaded.until(2)) == np.random.default_rng(1).permutation(20).reshape(5, 4).tolist()
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_without_state_is_resumed_twice_in_one_epoch(tmp_path, workers):
    def job(steps, resume=True):
        torch.manual_seed(resume), random.seed(resume)
        loader = StatefulDataLoader(_Stream(random), 2, num_workers=workers)
        state = {"data": reshard.DataPosition(loader), "rng": reshard.RNG()}
        if resume:
            reshard.load(tmp_path, state)
        seen = _listed(islice(state["data"].until(2), steps))
        reshard.save(tmp_path, state)
        return seen

    assert job(3, False) + job(1) + job(3) + job(None) == job(None, False)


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
    with pytest.raises(reshard.MismatchError, match="world size has changed"):
        reshard.load(tmp_path, {"own": reshard.DataPosition(_own_state())})


_LOADERS = [
    lambda: _loader(1, 0, 11),
    lambda: _loader(1, 0, 11, DataLoader, num_workers=1, persistent_workers=True),
    _own_state,
]


def _listed(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("make", _LOADERS)
def test_a_resume_within_the_loop_goes_back(tmp_path, make):
    truth, seen = _listed(reshard.DataPosition(make()).until(2)), []
    state = {"data": reshard.DataPosition(make())}
    for batch in state["data"].until(2):
        seen.append(batch.tolist())
        if len(seen) == 2:
            reshard.save(tmp_path, state)
        if len(seen) == 7:
            reshard.load(tmp_path, state)
    assert seen[:10] == truth[:7] + truth[2:5] and len(seen) == 15


def test_an_iterator_from_before_the_resume_follows_it(tmp_path):
    truth = _listed(_by_hand(_loader(1, 0, 11), 0, 2))
    list(islice((data := reshard.DataPosition(_loader(1, 0, 11))).until(2), 7))
    reshard.save(tmp_path, {"data": data})
    data = reshard.DataPosition(loader := _loader(1, 0, 11))
    fresh, used = iter(loader), iter(loader)
    next(used)
    reshard.load(tmp_path, {"data": data})
    with pytest.raises(reshard.MismatchError, match="in a loop over epoch 0"):
        next(used)
    assert len(fresh) == 5 and _listed(fresh) == truth[7:] and data.epoch == 2


@pytest.mark.parametrize(
    ("make", "way", "look"),
    [*((make, "until", None) for make in _LOADERS), (_LOADERS[0], "by hand", 1)],
)
def test_a_look_from_within_the_loop_is_not_counted(tmp_path, make, way, look):
    truth = _listed(reshard.DataPosition(make()).until(1))
    data = reshard.DataPosition(loader := make())
    seen = _listed(islice(batches := _batches(data, loader, way, 1), 3))
    assert len(list(islice(loader, look))) == (look or 5)
    reshard.save(tmp_path, {"data": data})
    assert seen + _listed(batches) == truth and data.epoch == 1
    reshard.load(tmp_path, {"data": (data := reshard.DataPosition(make()))})
    assert _listed(data.until(1)) == truth[3:]


def test_a_program_may_pass_over_a_batch_that_raises(tmp_path):
    def collate(samples):
        if samples == truth[1]:
            raise OSError("unreadable")
        return torch.tensor(samples)

    truth = _listed(_loader(1, 0, 11))
    data = reshard.DataPosition(loader := _loader(1, 0, 11, DataLoader, collate_fn=collate))
    next(batches := iter(loader))
    with pytest.raises(OSError, match="unreadable"):
        next(batches)
    assert next(batches).tolist() == truth[2]
    reshard.save(tmp_path, {"data": data})
    reshard.load(tmp_path, {"data": (data := reshard.DataPosition(_loader(1, 0, 11)))})
    assert _listed(data.until(1)) == truth[3:]


def test_a_loader_that_is_in_the_state_too_skips_once(tmp_path):
    def state():
        loader = _loader(1, 0, 11)
        return {"data": reshard.DataPosition(loader), "loader": reshard.PerRank(loader)}

    list(islice((saved := state())["data"].until(1), 2))
    reshard.save(tmp_path, saved)
    reshard.load(tmp_path, resumed := state())
    assert _listed(resumed["data"].until(1)) == _listed(_loader(1, 0, 11))[2:]


@pytest.mark.parametrize("held", [lambda one: one, reshard.PerRank], ids=["bare", "PerRank"])
@pytest.mark.parametrize("kind", ["weighted", "random", "own generator", "torchdata", "in order"])
def test_a_loader_by_itself_resumes_its_order_or_is_refused(tmp_path, kind, held):
    data = torch.utils.data
    options = {
        "weighted": lambda: {"sampler": data.WeightedRandomSampler([1] * 12, 12, False)},
        "random": lambda: {"sampler": data.RandomSampler(range(12))},
        "own generator": lambda: {
            "sampler": data.RandomSampler(range(12), generator=torch.Generator())
        },
        "torchdata": lambda: {"shuffle": True},
        "in order": dict,
    }[kind]
    old, new = (StatefulDataLoader(range(12), 2, **options()) for _ in range(2))
    next(batches := iter(old))
    reshard.save(tmp_path / "within", {"data": held(old)})
    rest = [one.tolist() for one in batches]
    reshard.save(tmp_path / "after", {"data": held(old)})
    before = torch.get_rng_state()
    reshard.load(tmp_path / "after", {"data": held(new)})
    assert torch.equal(torch.get_rng_state(), before)
    if kind in ("weighted", "random"):
        with pytest.raises(reshard.MismatchError, match="DataPosition"):
            reshard.load(tmp_path / "within", {"data": held(new)})
    else:
        reshard.load(tmp_path / "within", {"data": held(new)})
        assert [one.tolist() for one in new] == rest


def test_a_loader_that_draws_with_replacement_finishes_its_epoch(tmp_path):
    sampler = torch.utils.data.WeightedRandomSampler([1] * 12, 12)
    old, new = (StatefulDataLoader(range(12), 2, sampler=sampler) for _ in range(2))
    next(iter(old))
    reshard.save(tmp_path, {"data": old})
    reshard.load(tmp_path, {"data": new})
    assert sum(1 for _ in new) == 5
