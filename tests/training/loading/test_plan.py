"""What a load converts, and what it must not: values that would change, and scaled codes."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import reshard

FP8 = torch.float8_e4m3fn
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:torch.distributed is")


def _holding(hook=None, **tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    if hook:
        module.register_load_state_dict_pre_hook(hook)
    return nn.ModuleDict({"up": module})


@pytest.fixture(params=["load", "hooks", "StorageReader"])
def load(request, tmp_path):
    """Loads into the tensors that it is given, and leaves spare names out."""

    def load(stored, **tensors):
        torch.save({f"up.{name}": value for name, value in stored.items()}, tmp_path / "a.pt")
        target = _holding((lambda *_: None) if request.param == "hooks" else None, **tensors)
        if request.param != "StorageReader":
            return reshard.load(tmp_path / "a.pt", target, strict=False)
        try:
            reader = reshard.StorageReader(tmp_path / "a.pt")
            dcp.load(target.state_dict(), storage_reader=reader, no_dist=True)
        except dcp.CheckpointException as error:
            raise error.failures[0][0] from None

    return load


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        (torch.eye(2, dtype=torch.uint8), torch.bool),
        (torch.eye(2, dtype=torch.bfloat16), torch.bool),
        (torch.eye(2, dtype=torch.bool), torch.float16),
        (torch.eye(2, dtype=torch.uint8), torch.float32),
        (torch.tensor([[-5, 1 << 30]]), torch.int32),
        (torch.tensor(700.0), torch.int64),
        (torch.tensor([3, 1 << 24]), torch.float32),
    ],
)
def test_a_conversion_that_loses_nothing(load, stored, dtype):
    load({"a": stored}, a=(target := torch.zeros_like(stored, dtype=dtype)))
    assert target.tolist() == stored.tolist()


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        (torch.tensor([1, 2], dtype=torch.uint8), torch.bool),
        (torch.tensor([0.0, -torch.inf]), torch.bool),
        (torch.tensor([1.0, 0.5]), torch.int64),
        (torch.tensor([1.0, torch.nan]), torch.int64),
        (torch.tensor([1, -1], dtype=torch.int8), torch.uint8),
        (torch.tensor([1, 1 << 31]), torch.int32),
        (torch.tensor([1, (1 << 24) + 1]), torch.float32),
        (torch.tensor([[1, -127]], dtype=torch.int8), torch.float32),
        (torch.tensor([1j]), torch.float32),
    ],
)
def test_one_that_would_change_a_value_leaves_the_target_alone(load, stored, dtype):
    first, second = torch.zeros(2), torch.zeros_like(stored, dtype=dtype)
    with pytest.raises(reshard.MismatchError, match=r"up\.b is .* here") as caught:
        load({"a": torch.ones(2), "b": stored}, a=first, b=second)
    assert not (first.any() or second.any() or caught.value.target_modified)


def _one_bad_shard():
    mesh = dist.init_device_mesh("cpu", (2,))
    mask = distribute_tensor(torch.zeros(4, dtype=torch.bool), mesh, [Shard(0)])
    with pytest.raises(reshard.MismatchError, match="would change"):
        reshard.load(None if dist.get_rank() else {"a": torch.tensor([1, 1, 1, 2])}, {"a": mask})
    assert not mask.full_tensor().any()
    reshard.load(None if dist.get_rank() else {"a": torch.tensor([1, 0, 0, 1])}, {"a": mask})
    assert mask.full_tensor().tolist() == [True, False, False, True]


def test_one_ranks_values_stop_all_ranks(ranks):
    ranks(2).run(_one_bad_shard)


def test_one_element_goes_into_a_scalar(load):
    load({"count": torch.tensor([7])}, count=(count := torch.tensor(0)))
    assert count.item() == 7
    with pytest.raises((reshard.MismatchError, ValueError), match="count"):
        load({"count": torch.tensor([8, 8])}, count=count)


CODES, SCALE = torch.tensor([[1.0, 2.0], [4.0, -8.0]]).to(FP8), torch.tensor([[0.25]])


@pytest.mark.parametrize("dtype", [torch.float32, FP8])
def test_float8_codes_are_not_loaded_without_their_scale(load, dtype):
    weight = torch.zeros(2, 2, dtype=dtype)
    with pytest.raises(reshard.MismatchError, match=r"does not take up\.weight_scale_inv"):
        load({"weight": CODES, "weight_scale_inv": SCALE}, weight=weight)
    assert not weight.float().any()


def test_a_plain_model_is_told_only_to_dequantize():
    stored = {"up.weight": CODES, "up.weight_scale": SCALE}
    with pytest.raises(reshard.MismatchError, match="without their scales") as caught:
        reshard.load(stored, _holding(weight=torch.zeros(2, 2)))
    assert "dequantize=True" in caught.value.remedy and "strict" not in str(caught.value)


def test_nor_when_the_scale_is_renamed_away():
    stored, target = _holding(weight=CODES, scale=SCALE), _holding(weight=torch.zeros(2, 2))
    with pytest.raises(reshard.MismatchError, match="without their scales"):
        reshard.load(stored.state_dict(), target, rename={"up.scale": None})


def test_they_load_with_it_or_when_they_have_none(load):
    weight, scale, wide = torch.zeros(2, 2, dtype=FP8), torch.zeros(1, 1), torch.zeros(2, 2)
    load({"weight": CODES, "scale": SCALE}, weight=weight, scale=scale)
    load({"weight": CODES, "input_scale": SCALE}, weight=wide)
    assert weight.tolist() == wide.tolist() == CODES.tolist() and scale == SCALE


def test_a_hook_may_apply_the_scale():
    def apply(module, state, prefix, *_):
        if state[prefix + "weight"].dtype == FP8:
            state[prefix + "weight"] = state[prefix + "weight"].float() * state.pop(
                prefix + "scale"
            )

    target = _holding(apply, weight=torch.zeros(2, 2))
    reshard.load(_holding(weight=CODES, scale=SCALE).state_dict(), target)
    assert torch.equal(target.up.weight, CODES.float() * SCALE)
