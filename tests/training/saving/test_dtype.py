"""`dtype=` casts the weights of a save, and nothing else."""

from functools import partial

import live
import pytest
import tinylm
import torch
from torch import nn

import reshard


def _save_and_compare(folder, layout):
    state = live.trained(layout, steps=1, tied=layout == "fsdp2")
    before = live.values(state)
    reshard.save(folder / "now", state, dtype=torch.bfloat16)
    reshard.save_async(folder / "later", state, dtype="bf16", overlap=True).result()
    with reshard.Checkpointer(folder / "run") as run:
        run.save(1, state, dtype=torch.bfloat16)
    live.assert_same(live.values(state), before)
    for name in ("now", "later", "run"):
        stored = reshard.open(folder / name)
        for key, value in before.items():
            kind, weight, *moment = key.split("/")
            if kind == "model":
                assert torch.equal(found := stored.model[weight].torch(), value.bfloat16())
                assert found.dtype == torch.bfloat16
            else:
                assert torch.equal(stored.optimizer["state"][weight][moment[0]].torch(), value)


@pytest.mark.parametrize("layout", ["fsdp2", "fsdp1", "ddp", "pipeline"])
def test_the_weights_are_cast_and_the_moments_are_not(ranks, tmp_path, layout):
    ranks(2).run(_save_and_compare, tmp_path, layout)


class _WithMasters(torch.optim.SGD):
    def state_dict(self):
        return {"masters": [one.detach().clone() for one in self.param_groups[0]["params"]]}


@pytest.mark.parametrize(
    "kind", [partial(torch.optim.SGD, momentum=0.9), torch.optim.RMSprop, _WithMasters]
)
def test_optimizer_state_that_looks_like_a_copy_of_the_model_is_not_cast(tmp_path, kind):
    model = tinylm.build()
    optimizer = kind(model.parameters(), lr=0.1)
    tinylm.train(model, optimizer, range(1))
    reshard.save(tmp_path / "full", state := {"model": model, "more": {"optimizer": optimizer}})
    reshard.save(tmp_path / "cast", state, dtype=torch.bfloat16)
    changed = [one.name for one in reshard.diff(tmp_path / "full", tmp_path / "cast").differences]
    assert len(changed) == len(model.state_dict())
    assert all(name.startswith("model.") for name in changed)


def test_it_casts_what_convert_does(tmp_path):
    model = nn.Sequential(tinylm.build(tied=True), nn.BatchNorm1d(4))
    model.register_buffer("seen", torch.tensor(1001.0))
    average = [one.detach().clone() for one in model.parameters()]
    state = {"model": model, "average": average, "replay": torch.rand(3, 3), "rng": reshard.RNG()}
    reshard.save(tmp_path / "cast", state, dtype=torch.bfloat16)
    reshard.save(tmp_path / "full", state)
    reshard.convert(tmp_path / "full", tmp_path / "converted", dtype=torch.bfloat16)
    assert not reshard.diff(tmp_path / "cast", tmp_path / "converted").differences
    stored = reshard.open(tmp_path / "cast")
    assert stored["average"][0].torch().dtype == torch.bfloat16
    assert torch.equal(stored["replay"].torch(), state["replay"])
    assert stored.model["seen"].torch() == 1001
    assert stored.model["0.head.weight"] is stored.model["0.embed.weight"]


@pytest.mark.parametrize("state", [nn.Linear(2, 2), {"weight": torch.ones(2, 2)}])
def test_a_bare_model_and_plain_tensors(tmp_path, state):
    reshard.save(tmp_path, state, dtype=torch.float16)
    assert reshard.open(tmp_path).model["weight"].torch().dtype == torch.float16


def test_overflow_and_integers_are_refused_and_nothing_is_committed(tmp_path):
    state = {"model": {"a.weight": torch.full((2, 2), 1e6)}}
    with pytest.raises(reshard.MismatchError, match="overflows"):
        reshard.save(tmp_path, state, dtype=torch.float16)
    with pytest.raises(reshard.UnsupportedError, match="floating-point"):
        reshard.save(tmp_path, state, dtype=torch.int8)
    assert not (tmp_path / ".metadata").exists()
