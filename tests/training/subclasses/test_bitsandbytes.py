"""bitsandbytes, whose scales lie beside the codes in state dicts."""

import pytest
import torch
from torch import nn

import reshard

bnb = pytest.importorskip("bitsandbytes")

X = torch.randn(2, 128, generator=torch.Generator().manual_seed(0))


def _four_bit(seed, kind="nf4", **options):
    torch.manual_seed(seed)
    return nn.Sequential(bnb.nn.Linear4bit(128, 64, quant_type=kind, **options)).to("cpu")


@pytest.mark.parametrize(("seed", "kind"), [(1, "nf4"), (2, "nf4"), (3, "nf4"), (1, "fp4")])
def test_a_4_bit_weight_comes_back_with_its_scales(tmp_path, seed, kind):
    reshard.save(tmp_path, _four_bit(0))
    reshard.load(tmp_path, fresh := _four_bit(seed, kind))
    assert torch.equal(fresh(X), _four_bit(0)(X))


@pytest.mark.parametrize("is_nested", [False, True])
def test_scales_that_are_quantised_themselves_are_not_cast(tmp_path, is_nested):
    reshard.save(tmp_path, saved := _four_bit(0, compress_statistics=is_nested))
    reshard.load(tmp_path, fresh := _four_bit(1, compress_statistics=not is_nested))
    assert torch.equal(fresh(X), saved(X))


def test_packed_codes_are_not_cast(tmp_path):
    reshard.save(tmp_path, _four_bit(0, quant_storage=torch.bfloat16))
    with pytest.raises(reshard.MismatchError, match="quant_storage"):
        reshard.load(tmp_path, _four_bit(1, quant_storage=torch.float16))


def test_codes_without_their_scales_are_refused():
    stored = {name: one for name, one in _four_bit(0).state_dict().items() if name.count(".") == 1}
    with pytest.raises(reshard.MismatchError):
        reshard.load(stored, fresh := _four_bit(1))
    assert torch.equal(fresh(X), _four_bit(1)(X))


def test_8_bit_adam_resumes(tmp_path):
    def state(seed):
        torch.manual_seed(seed)
        model = nn.Linear(128, 64)
        return {"model": model, "optimizer": bnb.optim.AdamW8bit(model.parameters())}

    def train(found):
        found["model"](X).square().sum().backward()
        found["optimizer"].step()
        found["optimizer"].zero_grad()
        return found

    reshard.save(tmp_path, saved := train(state(0)))
    reshard.load(tmp_path, fresh := state(1))
    assert torch.equal(train(fresh)["model"].weight, train(saved)["model"].weight)


@pytest.mark.parametrize("has_run", [False, True])
def test_an_8_bit_weight_comes_back_with_its_scales(tmp_path, has_run):
    def model(seed):
        torch.manual_seed(seed)
        return nn.Sequential(bnb.nn.Linear8bitLt(128, 64, has_fp16_weights=False)).to("cpu")

    saved, fresh = model(0), model(1)
    for one in (saved, fresh) if has_run else ():
        one(X.half())
    reshard.save(tmp_path, saved)
    reshard.load(tmp_path, fresh)
    assert torch.equal(fresh(X.half()), saved(X.half()))
