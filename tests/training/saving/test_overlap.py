"""`overlap=True`: whatever the program does next, a save has the values of its call, or fails."""

import threading
import weakref
from contextlib import contextmanager
from unittest import mock

import live
import numpy as np
import pytest
import tinylm
import torch
from gates import held_up
from torch import nn

import reshard
from reshard.core import device_copies, torch_bridge
from reshard.training.live import fingerprints
from reshard.training.saving import in_flight, snapshot


def _build(seed=0, max_norm=None, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(300, 40, max_norm=max_norm), nn.Linear(40, 40))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), **options)}


def _backward(state, rows=range(300)):
    state["model"](torch.tensor(rows)).square().mean().backward()


def _trained(**options):
    _backward(state := _build(**options), range(100))
    state["optimizer"].step()
    return state


def _table(state):
    return state["model"][0].weight


def _moment(state):
    return state["optimizer"].state[_table(state)]["exp_avg"]


@contextmanager
def _saving(path, state):
    """The block runs before the background copy begins. The save must be right, or raise."""
    expected = live.values(state)
    with held_up(snapshot.Snapshot, "finish") as gate:
        future = reshard.save_async(path, state, overlap=True)
        yield gate
    future.result()
    reshard.load(path, target := _build(seed=1))
    live.assert_same(live.values(target), expected)


@contextmanager
def _on_device(free):
    """The path of an accelerator's tensors, apart from its streams."""
    with (
        mock.patch.object(torch_bridge, "is_addressable", lambda tensor: False),
        mock.patch.object(device_copies, "free_memory", lambda _: free),
        mock.patch.dict(snapshot._cloned, clear=True),
    ):
        yield


@pytest.fixture(params=["host", "roomy device", "full device"])
def where(request):
    if request.param == "host":
        yield request.param
    else:
        with _on_device(1 << 30 if request.param == "roomy device" else 0):
            yield request.param


def _swap_rows(state):
    _table(state).data[[7, 8]] = _table(state).data[[8, 7]]


def _offload_and_back(state):
    storage, values = _table(state).untyped_storage(), _table(state).detach().clone()
    storage.resize_(0)
    storage.resize_(values.nbytes)
    _table(state).data.copy_(values + 1)


_CHANGES = {
    "one element": lambda s: _table(s).data[7, 3].add_(1e-6),
    "one element of a moment": lambda s: _moment(s).data[7, 3].add_(1),
    "through numpy": lambda s: _table(s).detach().numpy()[7].fill(3),
    "two rows swapped": _swap_rows,
    "negated": lambda s: _table(s).data.neg_(),
    "clipped": lambda s: _table(s).data.clamp_(-3, 3),
    "averaged": lambda s: torch._foreach_lerp_([_table(s).data], [_moment(s)], 0.1),
    "load_state_dict": lambda s: s["model"].load_state_dict(_build(2)["model"].state_dict()),
    "offloaded and back": _offload_and_back,
}


@pytest.mark.parametrize("change", _CHANGES)
def test_a_change_outside_a_step_is_kept_out_or_fails_the_save(tmp_path, where, change):
    state, twin = _trained(), _trained()
    if where == "full device":
        refusal = pytest.raises(reshard.ReshardError, match=r"(?s)0\.weight.*overlap")
        with refusal, _saving(tmp_path, state):
            _CHANGES[change](state)
        assert not list(tmp_path.iterdir())
    else:
        with _saving(tmp_path, state):
            _CHANGES[change](state)
    _CHANGES[change](twin)
    live.assert_same(live.values(state), live.values(twin))


def test_a_change_that_is_undone_after_the_copy_fails_the_save(tmp_path):
    """As between a schedule-free optimizer's `eval()` and `train()`."""
    state, copy = _trained(), snapshot._copy

    def while_negated(copies, ready):
        is_live = threading.current_thread() is not threading.main_thread()
        _table(state).data.mul_(-1 if is_live else 1)
        copied = copy(copies, ready)
        _table(state).data.mul_(-1 if is_live else 1)
        return copied

    with _on_device(0), mock.patch.object(snapshot, "_copy", while_negated):
        future = reshard.save_async(tmp_path, state, overlap=True)
        assert "outside" in str(future.exception())


def _second_fused(state):
    torch.optim.Adam(state["model"].parameters(), 0.1, fused=True).step()


def _scaled(state):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(state["model"](torch.arange(9)).sum()).backward()
    scaler.step(state["optimizer"])


def _in_backward(state):
    own = torch.optim.SGD([_table(state)], 0.1)
    _table(state).register_post_accumulate_grad_hook(lambda _: own.step())
    _backward(state)


@pytest.mark.parametrize("step", [_second_fused, _scaled, _in_backward])
def test_every_optimizer_waits_for_the_copy_unless_there_is_a_clone(tmp_path, where, step):
    state = _trained(fused=True)
    address, before = _table(state).data_ptr(), _table(state).detach().clone()
    with _saving(tmp_path, state) as gate:
        if where != "roomy device":
            threading.Timer(0.1, gate.set).start()
        step(state)
        assert gate.is_set() == (where != "roomy device")
    assert _table(state).data_ptr() == address and not torch.equal(_table(state), before)


def test_a_compiled_step_waits_too(tmp_path):
    state = _trained()
    step = torch.compile(lambda: state["optimizer"].step(), backend="eager")
    reshard.save_async(tmp_path, state, overlap=True).result()
    step()
    with _saving(tmp_path, state) as gate:
        threading.Timer(0.5, gate.set).start()
        step()
        assert gate.is_set()


def test_an_embedding_that_renormalises_its_rows(tmp_path, where):
    state = _trained(max_norm=1.0)
    with _saving(tmp_path, state):
        _backward(state, [200])


def test_a_step_that_may_be_a_replayed_graph(tmp_path, where):
    state = _trained()
    state["optimizer"].param_groups[0]["capturable"] = True
    with _saving(tmp_path, state):
        torch._foreach_add_([_table(state).data, _moment(state)], 1)


def test_the_parameters_get_a_devices_room_before_the_optimizers_state(tmp_path):
    state = dict(reversed(_trained().items()))
    weights = [parameter.data for parameter in state["model"].parameters()]
    with _on_device(2 * sum(one.nbytes for one in weights)), _saving(tmp_path, state):
        torch._foreach_add_(weights, 1)


def test_the_call_copies_only_scalars_of_what_an_optimizer_steps(tmp_path, where):
    with mock.patch.object(snapshot, "_copy", wraps=snapshot._copy) as spy:
        reshard.save_async(tmp_path, _trained() | {"t": torch.ones(1)}, overlap=True).result()
    assert [copy.label for copy in spy.call_args_list[0].args[0] if copy.out.ndim] == ["t"]


@pytest.mark.parametrize(
    "alias", [torch.Tensor.numpy, torch_bridge.to_numpy, lambda t: t.share_memory_().numpy()]
)
def test_memory_that_others_can_reach_is_copied_at_the_call_and_stays_in_place(tmp_path, alias):
    state = _trained()
    array = alias(_table(state).detach())
    with _saving(tmp_path, state):
        array[7, 3] = 5
        _table(state).data[8, 3] = 6
    assert _table(state)[7, 3] == 5 and array[8, 3] == 6


def test_a_sweeping_write_that_torch_does_not_hear_of_fails_the_save(tmp_path):
    state = _trained()
    array = np.from_dlpack(_table(state).detach())
    with pytest.raises(reshard.ReshardError, match="outside"), _saving(tmp_path, state):
        torch.from_numpy(array).add_(1)


def test_a_step_does_not_wait_for_a_save_that_ctrl_c_kept_from_starting(tmp_path):
    state = _trained()
    ctrl_c = mock.patch.object(in_flight, "_launch", side_effect=KeyboardInterrupt)
    with ctrl_c, pytest.raises(KeyboardInterrupt):
        reshard.save_async(tmp_path, state, overlap=True)
    state["optimizer"].step()
    with _saving(tmp_path, state):
        _table(state).data.zero_()


def test_accelerates_wrapped_optimizer(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    state = _trained()
    prepared = dict(zip(state, accelerate.Accelerator(cpu=True).prepare(*state.values())))
    with _saving(tmp_path, prepared) as gate:
        threading.Timer(0.1, gate.set).start()
        prepared["optimizer"].step()
        assert gate.is_set()


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64, torch.complex128])
def test_the_sums_show_any_one_element_and_ignore_strides(dtype):
    tensor = torch.zeros(3, 9, dtype=dtype).T
    noted = fingerprints.sums(tensor)
    assert torch.equal(fingerprints.sums(tensor.contiguous()), noted)
    for at in np.ndindex(*tensor.shape):
        (changed := tensor.clone())[at] = 1
        assert not torch.equal(fingerprints.sums(changed), noted)


def _in_layout(path, layout):
    state = live.trained(layout)
    for steps in (True, False):
        expected = live.values(state)
        with held_up(snapshot.Snapshot, "finish") as gate:
            future = reshard.save_async(path, state, overlap=True)
            tinylm.loss(state["model"], 2).backward()
            if steps:
                threading.Timer(0.2, gate.set).start()
                state["optimizer"].step()
            else:
                with torch.no_grad():
                    torch._foreach_mul_(parameters := list(state["model"].parameters()), 0.5)
                    for one in parameters:
                        (one.to_local() if layout == "fsdp2" else one.data).add_(1)
        future.result()
        reshard.load(path, target := live.build(layout, seed=1))
        live.assert_same(live.values(target), expected)


@pytest.mark.parametrize("layout", ["zero", "fsdp1", "fsdp1_flat", "fsdp2"])
def test_steps_and_other_writes_in_other_layouts(ranks, tmp_path, layout):
    ranks(2).run(_in_layout, tmp_path, layout)


def test_kept_memory_is_let_go_only_by_the_programs_thread(tmp_path, monkeypatch):
    """torch frees it without regard to a write on another thread, which corrupts the heap."""
    threads, clone = [], torch._lazy_clone

    def watched(view):
        weakref.finalize(keeper := clone(view), lambda: threads.append(threading.current_thread()))
        return keeper

    monkeypatch.setattr(torch, "_lazy_clone", watched)
    model = torch.nn.Linear(4, 4)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    reshard.save_async(tmp_path, state, overlap=True).result()
    assert threads == [threading.current_thread()] * 2
