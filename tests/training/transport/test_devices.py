"""What the paths for a GPU do that shows without one. tests/gpu has the checks that need a card."""

import os
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import live
import pytest
import torch

import reshard
from reshard.core import device_copies, torch_bridge
from reshard.formats.dcp import data_files
from reshard.storage import engine
from reshard.training.loading.plan import Plan
from reshard.training.saving import snapshot
from reshard.training.transport import devices

_PATIENCE = 30  # seconds, which only a failing test waits


class _Driver:
    """Stands in for CUDA beneath torch's own Python: each thread's device, and what is pinned."""

    def __init__(self):
        self.thread, self.contexts, self.pinned = threading.local(), set(), {}

    def current(self):
        return getattr(self.thread, "device", 0)

    def restore(self, index):
        before, self.thread.device = self.current(), index
        return before

    def select(self, index):
        self.contexts.add(index)
        return self.restore(index)

    def stream(self, on=None):
        on = on or torch.device("cuda", self.current())
        event = SimpleNamespace(device=on, synchronize=lambda: self.select(self.current()))
        return SimpleNamespace(device=on, record_event=lambda: event)

    def cudaHostRegister(self, address, nbytes, flags):
        assert address not in self.pinned
        self.pinned[address] = nbytes
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]


@pytest.fixture
def driver(monkeypatch):
    """Two devices, with CUDA not yet initialised."""
    driver = _Driver()
    in_cuda = {
        "_initialized": False,
        "_queued_calls": [],
        "_lazy_seed_tracker": torch._utils._LazySeedTracker(),
        "_cudart": driver,
        "_exchange_device": driver.select,
        "_maybe_exchange_device": driver.restore,
        "default_generators": (torch.Generator(), torch.Generator()),
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "synchronize": lambda: None,
        "check_error": lambda status: None,
        "current_stream": driver.stream,
        "set_stream": lambda stream: driver.select(stream.device.index),
    }
    in_c = {
        "_cuda_init": lambda: None,
        "_cuda_getDeviceCount": lambda: 2,
        "_cuda_getDevice": driver.current,
        "_cuda_setDevice": driver.select,
    }
    for module, names in ((torch.cuda, in_cuda), (torch._C, in_c)):
        for name, value in names.items():
            monkeypatch.setattr(module, name, value, raising=False)
    monkeypatch.setattr(device_copies, "_side_stream", driver.stream)
    with mock.patch.dict(snapshot._spare, clear=True):
        yield driver


@pytest.fixture
def staged(monkeypatch):
    """CPU tensors take the way of an accelerator's."""
    monkeypatch.setattr(torch_bridge, "is_addressable", lambda tensor: False)
    monkeypatch.setattr(devices, "_THREAD_BYTES", 1024)


def test_a_copy_on_a_new_thread_opens_no_context_on_device_0(driver):
    on_second = SimpleNamespace(is_cpu=False, is_cuda=True, device=torch.device("cuda", 1))
    copies = [(on_second, mock.Mock(is_cuda=False))]
    thread = threading.Thread(target=lambda: device_copies.wait(device_copies.start(copies, [])))
    thread.start()
    thread.join()
    assert driver.contexts == {1}


@pytest.mark.parametrize("device", [0, 1])
def test_a_background_save_runs_on_its_callers_device(tmp_path, driver, device):
    torch.cuda.init()
    driver.restore(device)
    seen = defaultdict(set)

    def progress(*_):
        seen[threading.current_thread().name].add(driver.current())

    reshard.save_async(tmp_path, {"step": 3}, progress=progress).result()
    assert seen["reshard-save"] == {device}
    assert 0 not in driver.contexts


@pytest.mark.parametrize("device", [0, 1])
def test_cudas_random_state_survives_a_load_before_cuda_starts(tmp_path, driver, device):
    generator = torch.cuda.default_generators[device]
    torch.cuda.init()
    torch.cuda.set_device(device)
    torch.rand(5, generator=generator)
    reshard.save(tmp_path, {"rng": reshard.RNG()})
    expected = torch.rand(5, generator=generator)

    torch.cuda._initialized = False
    driver.restore(0)
    torch.cuda.manual_seed_all(7)
    reshard.load(tmp_path, {"rng": reshard.RNG()})
    torch.cuda.init()
    assert torch.equal(torch.rand(5, generator=generator), expected)


def _reserve(sizes):
    pages = snapshot._Pages(torch.device("cuda", 1))
    arrays = [pages.take(torch.empty(size, dtype=torch.uint8, device="meta")) for size in sizes]
    pages.close()
    return arrays


@pytest.mark.parametrize("megabytes", [[257] * 3, [129] * 3, [1, 600, 2]])
def test_a_snapshot_pins_its_own_size(driver, megabytes):
    sizes = [count << 20 for count in megabytes]
    for array in _reserve(sizes):
        start = array.ctypes.data
        assert any(at <= start <= at + n - array.nbytes for at, n in driver.pinned.items())
    assert sum(driver.pinned.values()) == sum(sizes)
    assert driver.contexts == {1}


def test_pinned_pages_are_kept_grown_and_given_back(driver):
    _reserve([1 << 20])
    with mock.patch.object(driver, "cudaHostRegister") as register:
        _reserve([1 << 20])
    register.assert_not_called()
    for sizes in ([1 << 20, 2 << 20], [300 << 20]):
        _reserve(sizes)
        assert list(driver.pinned.values()) == [sum(sizes)]
    with mock.patch.object(os, "getpid", lambda: -1):  # as in a forked child
        snapshot._spare.clear()
    assert driver.pinned


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        (torch.optim.AdamW, {"fused": True}, "meta"),
        (torch.optim.AdamW, {"capturable": True}, "meta"),
        (torch.optim.ASGD, {}, "meta"),
        (torch.optim.AdamW, {}, "cpu"),
    ],
)
def test_a_subclass_gets_its_step_count_where_torch_keeps_it(tmp_path, kind, options, expected):
    class Subclass(kind):
        def step(self, closure=None):
            return super().step(closure)

    saved, target = live.build(), live.build()
    saved["optimizer"] = kind(saved["model"].parameters())
    live.train(saved, range(1))
    reshard.save(tmp_path, saved)
    target["optimizer"] = Subclass(target["model"].parameters(), **options)
    # The meta device is the only other one that every machine has.
    with mock.patch.object(Plan, "device_of", lambda *_: torch.device("meta")):
        reshard.load(tmp_path, target)
    assert {one["step"].device.type for one in target["optimizer"].state.values()} == {expected}


def test_a_slow_read_holds_up_no_other_buffer(tmp_path, staged, monkeypatch):
    saved = torch.arange(256.0 * 40)
    reshard.save(tmp_path, {"w": saved})
    target, reads, overtaken = torch.zeros_like(saved), iter(range(1000)), threading.Event()
    start, copy = device_copies.start, engine.copy

    def slow_at_first(wanted, *rest):
        if wanted and next(reads) == 0:
            assert overtaken.wait(_PATIENCE)
        copy(wanted, *rest)

    def watched(*arguments):
        events = start(*arguments)
        if target[-1] == saved[-1]:
            overtaken.set()
        return events

    monkeypatch.setattr(engine, "copy", slow_at_first)
    monkeypatch.setattr(device_copies, "start", watched)
    reshard.load(tmp_path, {"w": target})
    assert overtaken.is_set() and torch.equal(target, saved)


def test_a_buffer_is_not_refilled_until_the_device_has_taken_it(tmp_path, staged, monkeypatch):
    saved, target = live.trained(), live.build(seed=1)
    reshard.save(tmp_path, saved)

    def as_late_as_can_be(copies, ready):
        def synchronize():
            for source, out in copies:
                out.copy_(source)

        return [SimpleNamespace(device=torch.device("cpu"), synchronize=synchronize)]

    monkeypatch.setattr(device_copies, "start", as_late_as_can_be)
    reshard.load(tmp_path, target)
    live.assert_same(live.values(target), live.values(saved))


def test_threads_fill_tensors_made_in_inference_mode(tmp_path, staged):
    reshard.save(tmp_path, {"w": (saved := torch.rand(256 * 400))})
    with torch.inference_mode():
        reshard.load(tmp_path, {"w": (target := torch.zeros_like(saved))})
    assert torch.equal(target, saved)


def test_a_save_copies_the_next_slab_while_it_writes_one(tmp_path, staged, monkeypatch):
    saved, copies = torch.rand(3 << 20), threading.Semaphore(0)
    start, write_item = device_copies.start, data_files._write_item

    def counted(*arguments):
        copies.release()
        return start(*arguments)

    def held_after_one(arrays):
        first = next(arrays)
        assert copies.acquire(timeout=_PATIENCE) and copies.acquire(timeout=_PATIENCE)
        yield first
        yield from arrays

    with monkeypatch.context() as patch:
        patch.setattr(device_copies, "start", counted)
        patch.setattr(
            data_files,
            "_write_item",
            lambda item, arrays, *rest: write_item(item, held_after_one(arrays), *rest),
        )
        reshard.save(tmp_path, {"w": saved})
    assert torch.equal(reshard.open(tmp_path)["w"].torch(), saved)


def test_a_save_needs_no_thread_to_read_ahead(tmp_path, staged):
    """As in an `atexit` handler."""
    with mock.patch.object(ThreadPoolExecutor, "submit", side_effect=RuntimeError):
        reshard.save(tmp_path, {"w": (saved := torch.rand(3 << 20))})
    assert torch.equal(reshard.open(tmp_path)["w"].torch(), saved)


def _from_files_and_peers(path):
    saved, target = live.trained("fsdp2"), live.build("ddp", seed=1)
    reshard.save(path, saved)
    with (
        mock.patch.object(torch_bridge, "is_addressable", lambda tensor: False),
        mock.patch.multiple(devices, _THREAD_BYTES=1024, _ROUND_BYTES=4096),
    ):
        reshard.load(path, target, share_reads=True)
        reshard.load(saved, other := live.build("tp", seed=2))
    for state in (target, other):
        live.assert_same(live.values(state), live.values(saved))


def test_what_comes_from_other_ranks_goes_through_the_ring_too(ranks, tmp_path):
    ranks(2).run(_from_files_and_peers, tmp_path)
