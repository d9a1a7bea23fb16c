"""`PerRank` and `RNG`."""

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import reshard


class _Data:
    def __init__(self):
        self.loaders = {name: StatefulDataLoader(range(6), shuffle=True) for name in ("a", "b")}

    def state_dict(self):
        return self.loaders["a"].state_dict()

    def load_state_dict(self, state):
        self.loaders["a"].load_state_dict(state)


def test_a_loader_inside_a_stateful_object_does_not_shift_the_random_numbers(tmp_path):
    def rest(batches, data):
        return [(int(n), torch.rand(1).item()) for n in (*batches, next(iter(data.loaders["b"])))]

    saved, resumed = _Data(), _Data()
    next(batches := iter(saved.loaders["a"]))
    reshard.save(tmp_path, {"data": reshard.PerRank(saved), "rng": reshard.RNG()})
    expected = rest(batches, saved)
    reshard.load(tmp_path, {"data": reshard.PerRank(resumed), "rng": reshard.RNG()})
    found = rest(resumed.loaders["a"], resumed)
    assert found[:-1] == expected[:-1] and found[-1][1] == expected[-1][1]
