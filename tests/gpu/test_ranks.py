"""Every layout as a source and as a target, over NCCL."""

from functools import partial

import live
import pytest
import tinylm
import torch
from layouts import LAYOUTS
from torch.distributed import fsdp

import reshard

_NAMES = list(LAYOUTS)
_SAVES = [reshard.save, reshard.save_async, partial(reshard.save_async, overlap=True)]
# How far down the list each layout's target is: far enough to be of another family.
_STRIDE = 7


def _build(name, device, seed):
    model = LAYOUTS[name].wrap(tinylm.build(seed).to(device))
    return {"model": model, "optimizer": LAYOUTS[name].optimizer(model)}


def _train(state, steps, device):
    return tinylm.train(*state.values(), steps, device=device)


def _save(path, name, device, save):
    _train(state := _build(name, device, 0), range(3), device)
    expected = live.values(state)
    future = save(path, state)
    losses = _train(state, range(3, 5), device)
    if future:
        future.result()
    return expected, losses


def _resume(path, name, device, expected, **options):
    reshard.load(path, state := _build(name, device, 1), **options)
    live.assert_same(live.values(state), expected)
    return _train(state, range(3, 5), device)


@pytest.mark.parametrize("source", _NAMES)
def test_a_layout_resumes_in_another(ranks, tmp_path, pytestconfig, device, source):
    number, most = _NAMES.index(source), pytestconfig.getoption("ranks")
    target = _NAMES[(number + _STRIDE) % len(_NAMES)]
    before, after = (
        [size for size in LAYOUTS[name].world_sizes if 2 <= size <= most]
        for name in (source, target)
    )
    if not (before and after):
        pytest.skip("needs more ranks")
    save = _SAVES[number % len(_SAVES)]
    expected, losses = ranks(max(before)).run(_save, tmp_path, source, device, save)[0]
    alike = LAYOUTS[source].groups == LAYOUTS[target].groups
    options = {"share_reads": number % 2 == 1, "hyperparameters": "load" if alike else "keep"}
    later = ranks(min(after)).run(_resume, tmp_path, target, device, expected, **options)[0]
    if alike:
        torch.testing.assert_close(later, losses, atol=1e-3, rtol=0)


def _change_layout(device):
    _train(source := _build("fsdp2", device, 0), range(2), device)
    reshard.load(source, target := _build("tp", device, 1))
    live.assert_same(live.values(target), live.values(source))


def test_a_live_change_of_layout(ranks, device):
    ranks(2).run(_change_layout, device)


def _offloaded(kind, seed):
    model = tinylm.build(seed)
    if kind == "fsdp2":
        precision = fsdp.MixedPrecisionPolicy(torch.bfloat16)
        for part in (*model.blocks, model):
            fsdp.fully_shard(part, offload_policy=fsdp.CPUOffloadPolicy(), mp_policy=precision)
    else:
        precision = fsdp.MixedPrecision(torch.bfloat16, torch.float32, torch.float32)
        wrap = LAYOUTS["fsdp1"].wrap
        model = wrap(model, cpu_offload=fsdp.CPUOffload(True), mixed_precision=precision)
    return {"model": model, "optimizer": tinylm.adamw(model)}


def _resume_offloaded(path, kind):
    _train(saved := _offloaded(kind, 0), range(3), "cuda")
    future = reshard.save_async(path, saved, overlap=True)
    losses = _train(saved, range(3, 6), "cuda")
    future.result()
    reshard.load(path, resumed := _offloaded(kind, 1))
    assert _train(resumed, range(3, 6), "cuda") == losses


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2"])
def test_cpu_offload_with_mixed_precision(ranks, tmp_path, card, kind):
    ranks(2).run(_resume_offloaded, tmp_path, kind)


def _cards_with_a_context(path):
    _train(state := _build("fsdp2", "cuda", 0), range(2), "cuda")

    def opened():
        return list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))

    before = opened()
    for save in (*_SAVES, _SAVES[-1]):  # only a later snapshot copies in the background
        if future := save(path, state):
            future.result()
    reshard.load(path, state)
    assert opened() == before


def test_no_rank_opens_a_context_on_anothers_card(ranks, tmp_path, card):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    ranks(2).run(_cards_with_a_context, tmp_path)
