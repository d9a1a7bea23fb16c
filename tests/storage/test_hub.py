"""`hf://` through the real client library, against a small Hub on 127.0.0.1."""

import hashlib
import json
import re
import threading

import numpy as np
import pytest
import stored
from huggingface_hub import HfFileSystem
from safetensors.numpy import save
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

import reshard

_URL = "hf://org/tiny"


class Hub:
    """One repository, `org/tiny`. Each commit is a dict of files."""

    def __init__(self):
        self.commits, self.api_calls, self.downloaded = {}, 0, 0
        self.server = make_server("127.0.0.1", 0, Request.application(self.answer), threaded=True)
        self.options = {"endpoint": f"http://127.0.0.1:{self.server.port}", "token": False}
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, files):
        self.head = f"{len(self.commits):040x}"
        self.commits[self.head] = files

    def _files(self, revision):
        return self.commits[self.head if revision == "main" else revision]

    def answer(self, request):
        if found := re.fullmatch("/org/tiny/resolve/([^/]+)/(.+)", request.path):
            data = self._files(found[1])[found[2]]
            part = data[slice(*request.range.ranges[0])] if request.range else data
            self.downloaded += len(part)
            return Response(part, 206 if request.range else 200)
        self.api_calls += 1
        if found := re.fullmatch("/api/models/org/tiny/tree/([^/]+)/?(.*)", request.path):
            listing = self._listing(self._files(found[1]), f"{found[2]}/".lstrip("/"))
            return Response(json.dumps(listing))
        if found := re.fullmatch("/api/models/org/tiny(?:/revision/(.+))?", request.path):
            sha = found[1] if found[1] in self.commits else self.head
            return Response(json.dumps({"id": "org/tiny", "sha": sha}))
        return Response("", 404, {"X-Error-Code": "RepoNotFound"})

    def _listing(self, files, folder):
        listed = {}
        for path in (path for path in files if path.startswith(folder)):
            name, is_folder, _ = path.removeprefix(folder).partition("/")
            listed[name] = {
                "type": "directory" if is_folder else "file",
                "path": folder + name,
                "size": len(files[path]),
                "oid": hashlib.sha1(files[path]).hexdigest(),
            }
        return list(listed.values())


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    made = Hub()
    made.push({})
    # No test may go on if this client would download from anywhere but here.
    download = HfFileSystem(**made.options).url("org/tiny/x")
    assert download.startswith(made.options["endpoint"])
    yield made
    made.server.shutdown()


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
