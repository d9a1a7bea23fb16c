"""Calls under `torch.inference_mode()`, as in an evaluation hook, and sparse tensors."""

import pytest
import torch
from torch import nn

import reshard


def _job(seed, device="cpu"):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3, device=device), nn.BatchNorm1d(3, device=device))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "extra": None}


def _stepped(job):
    job["optimizer"].zero_grad()
    job["model"](torch.arange(6.0).view(2, 3)).pow(3).sum().backward()
    job["optimizer"].step()
    job["extra"] = torch.ones(2) if job["extra"] is None else job["extra"].add_(1)
    return job


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_training_goes_on_after_a_load_in_inference_mode(tmp_path, device):
    reshard.save(tmp_path, saved := _stepped(_job(0)))
    target = _job(1, device)
    with torch.inference_mode():
        reshard.load(tmp_path, target, device="cpu")
        assert torch.is_inference_mode_enabled()
    found, expected = (_stepped(one)["model"].state_dict() for one in (target, saved))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@torch.inference_mode()
def test_a_model_that_was_built_in_inference_mode_is_filled(tmp_path):
    reshard.save(tmp_path, saved := _job(0)["model"])
    target = _job(1)["model"]
    target[0].register_load_state_dict_pre_hook(lambda *_: None)
    reshard.load(tmp_path, target)
    assert torch.equal(target[0].weight, saved[0].weight)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_background_save_in_inference_mode_leaves_nothing_behind(tmp_path, overlap):
    job = _stepped(_job(0))
    with torch.inference_mode():
        reshard.save_async(tmp_path, job, overlap=overlap)
    reshard.save_async(tmp_path, _stepped(job), overlap=overlap).result()
    reshard.load(tmp_path, target := _job(1))
    assert torch.equal(target["model"][0].weight, job["model"][0].weight)


def test_a_sparse_tensor_is_named_with_a_remedy_that_works(tmp_path):
    with pytest.raises(reshard.UnsupportedError, match=r"(?s)graph is.*to_dense"):
        reshard.save(tmp_path, {"graph": torch.eye(2).to_sparse_csr()})
    model = nn.Embedding(4, 2, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    state, own = {"model": model, "optimizer": optimizer}, optimizer.state[model.weight]
    with pytest.raises(reshard.UnsupportedError, match=r"(?s)weight\.momentum_buffer.*to_dense"):
        reshard.save(tmp_path, state)
    sparse = own["momentum_buffer"]
    own["momentum_buffer"] = sparse.to_dense()
    optimizer.step()
    reshard.save(tmp_path, state)
    expected, own["momentum_buffer"] = own["momentum_buffer"], sparse
    reshard.load(tmp_path, state)
    assert torch.equal(optimizer.state[model.weight]["momentum_buffer"], expected)


class _Running:
    def __init__(self):
        self.mean = torch.rand(2)

    def state_dict(self):
        return {"mean": self.mean.clone()}

    def load_state_dict(self, state):
        self.mean.copy_(state["mean"])


def test_an_object_that_was_built_in_inference_mode_is_filled(tmp_path):
    reshard.save(tmp_path, saved := {"model": nn.Linear(2, 2), "running": _Running()})
    model = nn.Linear(2, 2)
    with torch.inference_mode():
        reshard.load(tmp_path, target := {"model": model, "running": _Running()})
    assert torch.equal(target["running"].mean, saved["running"].mean)
