"""Per-rank files from real producers, and the comparison of what is read with their truth."""

import warnings
from pathlib import Path

import layouts
import tinylm
import torch
import torch.distributed as dist
from corpus import assert_same_bits
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType

import reshard


def trained(model, optimizer):
    """Train a little, and return the truth as numpy arrays."""
    tinylm.train(model, optimizer, range(2))
    return {key: v.float().numpy() for key, v in layouts.gather(model, optimizer).items()}


def fsdp1_weights(model, kind):
    with (
        warnings.catch_warnings(),
        FSDP.state_dict_type(model, StateDictType[f"{kind}_STATE_DICT"]),
    ):
        warnings.simplefilter("ignore")
        return model.state_dict()


def save_rank(value, folder, name="rank{rank}.pt", **options):
    path = Path(folder, name.format(rank=dist.get_rank(), world=dist.get_world_size()))
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path, **options)


def produce(folder, layout, kind="RAW", name="rank{rank}.pt", sizes=None, **options):
    """On each rank: train in a layout, and save the model and optimizer in one file.

    `kind` is NAMED for `get_state_dict`, RAW for the objects' own `state_dict()`, or one of
    FSDP1's state dict types, which goes with the raw optimizer.
    """
    layout = layouts.LAYOUTS[layout]
    model = layout.wrap(tinylm.build(**sizes or {}))
    optimizer = layout.optimizer(model)
    truth = trained(model, optimizer)
    if kind == "NAMED":
        weights, moments = get_state_dict(model, optimizer)
    else:
        weights = model.state_dict() if kind == "RAW" else fsdp1_weights(model, kind)
        moments = optimizer.state_dict()
    save_rank({"model": weights, "optimizer": moments, "step": 2}, folder, name, **options)
    return truth


def target(groups=2, seed=1, **sizes):
    model = tinylm.build(seed, **sizes)
    return model, tinylm.adamw(model, groups)


def assert_weights(checkpoint, truth):
    wanted = {k.removeprefix("model/"): v for k, v in truth.items() if k.startswith("model/")}
    assert set(checkpoint.model) - {"head.weight"} == set(wanted) - {"head.weight"}
    for name, value in wanted.items():
        assert_same_bits(checkpoint.model[name].numpy(), value, name)


def assert_opens_as(checkpoint, truth):
    assert_weights(checkpoint, truth)
    state = checkpoint.optimizer["state"].items()
    got = {f"optim/{name}/{key}": v for name, values in state for key, v in values.items()}
    assert set(got) == {key for key in truth if key.startswith("optim/")}
    for key, value in got.items():
        assert_same_bits(value.numpy(), truth[key], key)


def assert_loads_as(source, model, optimizer, truth, **options):
    reshard.load(source, {"model": model, "optimizer": optimizer}, **options)
    got = {f"model/{name}": value for name, value in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        got |= {f"optim/{name}/{key}": v for key, v in optimizer.state.get(parameter, {}).items()}
    assert set(got) - {"model/head.weight"} == set(truth) - {"model/head.weight"}
    for key, value in truth.items():
        assert_same_bits(got[key].numpy(), value, key)
