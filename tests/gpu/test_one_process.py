"""Races between streams, CUDA graphs, and which device each tensor ends up on."""

import time
from functools import partial

import live
import pytest
import torch
from ranks import World
from torch import nn

import reshard
from reshard.core.device_copies import Page

_SAVES = {
    "save": reshard.save,
    "save_async": reshard.save_async,
    "overlap": partial(reshard.save_async, overlap=True),
}
each_save = pytest.mark.parametrize("save", _SAVES.values(), ids=_SAVES)


def _build(device, seed, kind=torch.optim.AdamW, **options):
    """On a card it has 600 MB, so that a copy lasts long enough to lose a race."""
    torch.manual_seed(seed)
    width = 2048 if device == "cuda" else 32
    blocks = [(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(0.1)) for _ in range(12)]
    model = nn.Sequential(*(layer for block in blocks for layer in block)).to(device)
    optimizer = kind(model.parameters(), 1e-3, **options)
    return {"model": model, "optimizer": optimizer, "rng": reshard.RNG()}


def _step(state, times=1):
    model, optimizer = state["model"], state["optimizer"]
    for _ in range(times):
        optimizer.zero_grad()
        batch = torch.randn(64, model[0].in_features, device=model[0].weight.device)
        loss = (model(batch) - 1).square().mean()
        loss.backward()
        optimizer.step()
    return loss.detach()


def _fall_behind(device):
    """Leave the stream about half a second behind the host."""
    if device == "cuda":
        torch.cuda._sleep(10**9)


def _finish(future):
    if future:
        future.result()


def _race(path, device, save, **options):
    _step(saved := _build(device, 0, **options), 2)
    _finish(save(path, saved))  # a process's first snapshot puts nothing off
    _fall_behind(device)
    _step(saved)
    expected = live.values(saved)
    future = save(path, saved)
    loss = _step(saved, 3)
    _finish(future)
    resumed = _build(device, 1, **options)
    _fall_behind(device)
    resumed["model"][0].weight.data.zero_()
    reshard.load(path, resumed)
    live.assert_same(live.values(resumed), expected)
    assert torch.equal(_step(resumed, 3), loss)


@each_save
@pytest.mark.parametrize("fused", [False, True])
def test_behind_a_busy_stream(tmp_path, device, save, fused):
    _race(tmp_path, device, save, fused=fused)


@each_save
def test_on_a_side_stream(tmp_path, card, save):
    with torch.cuda.stream(torch.cuda.Stream()):
        _race(tmp_path, "cuda", save)


def test_under_a_default_device(tmp_path, device):
    with torch.device(device):
        _race(tmp_path, device, reshard.save_async)


def _graphed(**options):
    state = _build("cuda", 0, capturable=True, **options)
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        _step(state, 3)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        _step(state)
    graph.replay()
    return state, graph


def test_a_captured_graph_stays_valid_after_a_load(tmp_path, card):
    state, graph = _graphed()
    reshard.save(tmp_path, state)
    graph.replay()
    expected = live.values(state)
    graph.replay()
    reshard.load(tmp_path, state)
    graph.replay()
    live.assert_same(live.values(state), expected)


def test_replayed_steps_do_not_reach_an_overlapped_save(tmp_path, card):
    state, graph = _graphed(fused=True)
    reshard.save_async(tmp_path, state).result()
    graph.replay()
    expected = live.values(state)
    future = reshard.save_async(tmp_path, state, overlap=True)
    for _ in range(20):
        graph.replay()
    future.result()
    reshard.load(tmp_path, state)
    live.assert_same(live.values(state), expected)


def test_a_background_save_does_not_break_a_capture(tmp_path, card):
    """torch.compile's reduce-overhead mode may capture at any step."""
    _step(state := _build("cuda", 0), 2)
    reshard.save_async(tmp_path, state).result()
    count, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    future = reshard.save_async(tmp_path, state, overlap=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            for _ in range(30):
                count.add_(1)
                time.sleep(0.005)
        finally:
            graph.capture_end()
    future.result()
    graph.replay()
    assert count.item() == 30


def _odd_tensors(device, seed):
    torch.manual_seed(seed)
    draw = partial(torch.randn, device=device)
    kinds = torch.bfloat16, torch.half, torch.float8_e4m3fn, torch.double, torch.int8
    return {str(kind): (draw(37, 5) * 9).to(kind) for kind in kinds} | {
        "bool": draw(37, 5) > 0,
        "channels last": draw(8, 3, 5, 5).to(memory_format=torch.channels_last),
        "transposed": draw(4000, 3000).t(),
        "scalar": draw(()),
        "empty": draw(0, 3),
    }


@each_save
def test_dtypes_and_strides(tmp_path, device, save):
    _finish(save(tmp_path, saved := _odd_tensors(device, 0)))
    reshard.load(tmp_path, target := _odd_tensors(device, 1))
    live.assert_same(*({k: v.double() for k, v in one.items()} for one in (target, saved)))


def test_a_torch_save_file_into_a_model_on_meta(tmp_path, device):
    _step(saved := _build(device, 0), 2)
    torch.save({key: saved[key].state_dict() for key in ("model", "optimizer")}, tmp_path / "a.pt")
    del (target := _build("meta", 1))["rng"]
    reshard.load(tmp_path / "a.pt", target, device=device)
    live.assert_same(live.values(target), live.values(saved))
    assert _step(target).isfinite()


def test_a_gradient_scaler(tmp_path, device):
    saved, target = (torch.amp.GradScaler(device, init_scale=scale) for scale in (512.0, 8.0))
    saved.scale(torch.ones((), device=device))
    reshard.save(tmp_path, {"scaler": saved})
    reshard.load(tmp_path, {"scaler": target})
    assert target.get_scale() == 512


class _Subclass(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, _Subclass])
@pytest.mark.parametrize("fused", [False, True])
def test_step_counts_lie_where_the_target_needs_them(tmp_path, device, kind, fused):
    _step(saved := _build(device, 0, fused=not fused), 2)
    reshard.save(tmp_path, saved)
    reshard.load(tmp_path, target := _build(device, 1, kind, fused=fused))
    homes = {one["step"].device.type for one in target["optimizer"].state.values()}
    assert homes == {device if fused else "cpu"}
    live.assert_same(*({k: v.cpu() for k, v in live.values(s).items()} for s in (target, saved)))
    assert _step(target).isfinite()


def _draw_after_load(path, expected):
    torch.manual_seed(1)
    assert not torch.cuda.is_initialized()
    reshard.load(path, {"rng": reshard.RNG()})
    assert torch.rand(5, device="cuda").tolist() == expected


def test_random_state_loaded_before_cuda_starts(tmp_path, card):
    torch.rand(5, device="cuda")
    reshard.save(tmp_path, {"rng": reshard.RNG()})
    expected = torch.rand(5, device="cuda").tolist()
    world = World(1)
    try:
        world.run(_draw_after_load, tmp_path, expected)
    finally:
        world.stop()


def test_torch_takes_a_page_for_pinned(card):
    page = Page(1 << 20, pinnable=True)
    tensor = torch.from_numpy(page.memory)
    page.pin(1 << 19, torch.device("cuda", torch.cuda.current_device()))
    assert tensor.is_pinned()
    del page
    assert not tensor.is_pinned()
