"""`hf://` through the real client library, against a small Hub on 127.0.0.1."""

import json

import hub as imitation
import numpy as np
import pytest
import stored
import torch
from safetensors.numpy import save

import reshard

_URL = "hf://org/tiny"


@pytest.fixture
def hub(monkeypatch):
    with imitation.serving(monkeypatch) as served:
        yield served


def _sharded(seed, shards=12):
    random = np.random.default_rng(seed)
    weights = {f"layers.{n}.weight": random.random((256, 256), np.float32) for n in range(shards)}
    names = {key: f"model-{n:05}-of-{shards:05}.safetensors" for n, key in enumerate(weights, 1)}
    files = {names[key]: save({key: value}) for key, value in weights.items()}
    index = json.dumps({"weight_map": names}).encode()
    return weights, files | {"model.safetensors.index.json": index, "config.json": b"{}"}


def test_opening_downloads_no_weights_and_a_slice_only_itself(hub):
    weights, files = _sharded(0)
    hub.push(files)
    model = reshard.open(_URL, storage_options=hub.options).model
    assert {name: t.shape for name, t in model.items()} == dict.fromkeys(weights, (256, 256))
    assert hub.downloaded < 40_000 * len(weights)  # of 262,000 in each file
    hub.downloaded = 0
    assert np.array_equal(model["layers.3.weight"][8:10].numpy(), weights["layers.3.weight"][8:10])
    assert hub.downloaded == 2 * 256 * 4


def test_calls_to_the_api_do_not_grow_with_the_files(hub):
    calls = []
    for shards in (2, 12):
        weights, files = _sharded(0, shards)
        hub.push(files)
        hub.api_calls = 0
        assert stored.read(_URL, hub.options) == stored.flat(weights)
        calls.append(hub.api_calls)
    assert calls[1] < calls[0] + 5


def test_a_push_during_a_read_does_not_mix_in_and_the_next_open_sees_it(hub):
    (old, old_files), (new, new_files) = _sharded(0, 2), _sharded(1, 2)
    hub.push(old_files)
    first, opened = hub.head, reshard.open(_URL, storage_options=hub.options)
    hub.push(new_files)
    assert stored.flat(dict(opened)) == stored.flat(old)
    assert stored.read(_URL, hub.options) == stored.flat(new)
    assert stored.read(f"{_URL}@{first}", hub.options) == stored.flat(old)


def test_dcp_in_a_folder_of_a_repository(hub, tmp_path):
    stored.save(tmp_path / "step-1", stored.state(1))
    hub.push(stored.files(tmp_path))
    assert stored.read(f"{_URL}/step-1", hub.options) == stored.flat(stored.state(1))


@pytest.mark.parametrize("url", ["hf://org/absent", f"{_URL}/absent.safetensors"])
def test_what_is_not_there_is_named(hub, url):
    hub.push({"config.json": b"{}"})
    with pytest.raises(reshard.StorageError, match="absent"):
        reshard.open(url, storage_options=hub.options)


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr("reshard.storage.hub.sleep", (waited := []).append)
    return waited


@pytest.mark.parametrize("at", ["/api/models/org/tiny", "/resolve/"])
def test_too_many_requests_are_made_again_when_the_hub_says(hub, waits, at):
    weights, files = _sharded(0, 1)
    hub.push(files)
    hub.busy_at, hub.busy = at, [{"Retry-After": "7"}, {"RateLimit": '"api";r=0;t=9'}, {}]
    assert stored.read(_URL, hub.options) == stored.flat(weights)
    assert waits == [7, 9, 4]


@pytest.mark.parametrize("seconds", ["0", "200", "86400"])
def test_a_hub_that_stays_busy_is_given_up_on(hub, waits, seconds):
    hub.busy = [{"Retry-After": seconds}] * 50
    with pytest.raises(reshard.StorageError, match=r"(?s)429.*HF_TOKEN"):
        reshard.open(_URL, storage_options=hub.options)
    assert sum(waits) <= 330 and len(waits) < 9


def _load(url, options):
    target = {"w": torch.zeros(5, 3), "b": torch.zeros(3, dtype=torch.float64)}
    with pytest.MonkeyPatch.context() as patch:
        imitation.allow(patch)
        reshard.load(url, {"model": target}, storage_options=options, share_reads=False)
    return stored.flat({name: value.numpy() for name, value in target.items()})


def test_ranks_share_one_commit_and_its_listing(hub, ranks, tmp_path):
    for version in (1, 2):
        stored.save(tmp_path / f"{version}/c", stored.state(version))
    hub.push(stored.files(tmp_path / "1"))
    hub.api_calls = 0

    def push():  # once rank 0 has asked for the commit
        if hub.api_calls == 2:
            hub.push(stored.files(tmp_path / "2"))

    hub.after_call = push
    loaded = ranks(2).run(_load, f"{_URL}/c", hub.options)
    assert loaded == [stored.flat(stored.state(1)["model"])] * 2
    assert hub.api_calls == 4
