"""`resize=`, as when a vocabulary grows."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import reshard

_PAD = {"*.embed.weight": "pad"}


def _state(words, width=3, seed=0, kind=torch.optim.Adam, sharded=False):
    torch.manual_seed(seed)
    model = nn.ModuleDict(
        {"embed": nn.Embedding(words, width), "head": nn.Linear(width, words, False)}
    )
    model.head.weight = model.embed.weight
    if sharded:
        model = nn.Sequential(model)
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
        model = model[0]
    return {"model": model, "optimizer": kind(model.parameters())}


def _trained(**options):
    state = _state(7, **options)
    state["model"].embed.weight.square().sum().backward()
    state["optimizer"].step()
    return state


def _check_resized(source, words, width, sharded=False):
    old, live = _trained(), _state(words, width, 1, sharded=sharded)
    expected, moment = (
        _state(words, width, 1)["model"].embed.weight.detach(),
        torch.zeros(words, width),
    )
    common = slice(min(words, 7)), slice(min(width, 3))
    expected[common] = (weight := old["model"].embed.weight).detach()[common]
    moment[common] = old["optimizer"].state[weight]["exp_avg"][common]
    report = reshard.load(source, live, resize=_PAD)
    found = (weight := live["model"].head.weight), live["optimizer"].state[weight]["exp_avg"]
    found = [one.full_tensor() if sharded else one for one in found]
    assert torch.equal(found[0], expected) and torch.equal(found[1], moment)
    assert report.resized["model.embed.weight"] == ((7, 3), (words, width))


@pytest.mark.parametrize(("words", "width"), [(11, 3), (4, 3), (9, 2)])
@pytest.mark.parametrize("by_id", [False, True])
def test_resize(tmp_path, words, width, by_id):
    if by_id:
        torch.save({key: one.state_dict() for key, one in _trained().items()}, tmp_path / "c")
    else:
        reshard.save(tmp_path / "c", _trained())
    _check_resized(tmp_path / "c", words, width)


def test_resize_under_fsdp2(ranks, tmp_path):
    reshard.save(tmp_path, _trained())
    ranks(3).run(_check_resized, tmp_path, 16, 3, True)


def test_what_cannot_be_resized_is_refused(tmp_path):
    reshard.save(tmp_path, _trained(kind=torch.optim.Adafactor))
    with pytest.raises(reshard.MismatchError, match="resize= cannot pad"):
        reshard.load(tmp_path, _state(9, kind=torch.optim.Adafactor), resize=_PAD)
    with pytest.raises(reshard.MismatchError, match="matches no weight"):
        reshard.load(tmp_path, _state(9)["model"], resize={"wte.weight": "pad"})
    with torch.device("meta"):
        empty = _state(9)["model"]
    with pytest.raises(reshard.MismatchError, match="would have no values"):
        reshard.load(tmp_path, empty, resize=_PAD, device="cpu")
