"""What every kind of store must do: be right, or refuse. docs/stores.md has the table."""

import pickle
import shutil
from contextlib import ExitStack

import command
import numpy as np
import pytest
import stored
import stores
import torch
from safetensors.numpy import save_file

import reshard
from reshard.storage.locating import locate

_KINDS = stores.WRITABLE | stores.READ_ONLY
every = pytest.mark.parametrize("store", _KINDS, indirect=True)
writable = pytest.mark.parametrize("store", stores.WRITABLE, indirect=True)


@pytest.fixture
def store(request):
    with ExitStack() as stack:
        yield _KINDS[request.param](stores.Setting(request, stack))


def _weights(version, size=64):
    random = np.random.default_rng(version)
    return {f"layers.{n}.weight": random.random(size, np.float32) for n in range(3)}


def _publish(store, tmp_path, version, size=64):
    """A DCP folder, a lone file and a folder of shards, whose sizes do not tell the version."""
    folder, weights = tmp_path / "published", _weights(version, size)
    shutil.rmtree(folder, ignore_errors=True)
    stored.save(folder / "dcp", stored.state(version))
    save_file(weights, folder / "one.safetensors")
    (folder / "shards").mkdir()
    for number, (name, value) in enumerate(_weights(version).items(), 1):
        save_file({name: value}, folder / f"shards/model-{number:05}-of-00003.safetensors")
    store.publish(folder)
    return stored.flat(weights)


def _read(store, name):
    return stored.read(store.url(name), store.options)


@every
def test_a_load_gives_what_is_there_now(store, tmp_path):
    for version in (1, 2):
        weights = _publish(store, tmp_path, version)
        assert _read(store, "dcp") == stored.flat(stored.state(version))
        assert _read(store, "one.safetensors") == _read(store, "shards") == weights
    tensor = reshard.open(store.url("shards"), storage_options=store.options)["layers.0.weight"]
    assert np.array_equal(pickle.loads(pickle.dumps(tensor)).numpy(), tensor.numpy())
    assert reshard.verify(store.url("dcp"), storage_options=store.options)
    with pytest.raises(reshard.StorageError, match="no such file"):
        _read(store, "absent")


@every
def test_a_file_is_read_by_several_threads(store, tmp_path):
    size = 3 << 19
    _publish(store, tmp_path, 1, size)
    opened = reshard.open(store.url("one.safetensors"), storage_options=store.options)
    expected = _weights(1, size)
    joined = reshard.concat([opened[name] for name in expected]).numpy()
    assert np.array_equal(joined, np.concatenate(list(expected.values())))


@every
def test_an_overtaken_reader_gets_the_old_values_or_an_error(store, tmp_path):
    _publish(store, tmp_path, 1)
    file = reshard.open(store.url("one.safetensors"), storage_options=store.options)
    folder = reshard.open(store.url("dcp"), storage_options=store.options)
    assert np.array_equal(file["layers.0.weight"].numpy(), _weights(1)["layers.0.weight"])
    _publish(store, tmp_path, 2)
    for tensor, old in (
        (file["layers.1.weight"], _weights(1)["layers.1.weight"]),
        (folder["model"]["w"], stored.state(1)["model"]["w"]),
    ):
        try:
            assert np.array_equal(tensor.numpy(), old)
        except reshard.ReshardError as error:
            assert "replaced" in str(error)


@writable
@pytest.mark.parametrize("to", ["dcp", "safetensors", "hf"])
def test_an_overwrite_is_whole_or_is_refused_by_name(store, tmp_path, to):
    url, options = store.url(f"run[1]/out.{to}"), {"storage_options": store.options}
    (tmp_path / "source").mkdir()
    (tmp_path / "source/config.json").write_text("{}")

    def write(version):
        save_file(_weights(version), tmp_path / "source/model.safetensors")
        reshard.convert(reshard.open(tmp_path / "source"), url, to=to, force=True, **options)

    def held():
        return stored.flat(dict(reshard.open(url, **options).model))

    write(1)
    assert held() == stored.flat(_weights(1))
    before = _sizes(locate(url, store.options).parent)
    if store.replaces:
        write(2)
    else:
        with pytest.raises(reshard.UnsupportedError, match="cannot rename"):
            write(2)
    assert held() == stored.flat(_weights(2 if store.replaces else 1))
    assert len(_sizes(locate(url, store.options).parent)) == len(before)


def _sizes(folder):
    found = folder.entries().items()
    return [n for name, size in found for n in (_sizes(folder / name) if size is None else [size])]


@writable
def test_a_run_is_pruned_and_rolled_back(store):
    url, options = store.url("run"), {"storage_options": store.options}
    root = locate(url, store.options)

    def state(value):
        return {"model": {"w": torch.full((4,), float(value))}}

    with reshard.Checkpointer(url, keep_last=2, **options) as run:
        for step in (1, 2, 3):
            run.save(step, state(step))
        run.wait()
        assert list(root.entries()) == ["step-2", "step-3"]
        run.rollback(2)
        assert list(root.entries()) == ["rolled-back", "step-2"]
        run.save(3, state(30))
    assert reshard.Checkpointer(url, **options).resume(resumed := state(0)) == 3
    assert resumed["model"]["w"].tolist() == [30] * 4
    assert reshard.open(f"{url}/rolled-back/step-3", **options)["model"]["w"].numpy()[0] == 3


@writable
def test_a_draft_that_was_removed_cannot_be_moved_and_a_broken_write_leaves_nothing(store):
    (folder := locate(store.url("f"), store.options)).make_folder()
    with (draft := folder / "draft").create() as write:
        write(b"new")
    (folder / "kept").touch()
    assert folder.entries() == {"draft": 3, "kept": 0} and draft.read() == b"new"
    (locate(store.url("f"), store.options) / "draft").remove()
    with pytest.raises(reshard.ReshardError):
        draft.move(folder / "target")
    with pytest.raises(KeyboardInterrupt), (folder / "half").create() as write:
        write(b"half")
        raise KeyboardInterrupt
    draft.remove()
    assert folder.entries() == {"kept": 0}


@pytest.mark.parametrize("store", stores.READ_ONLY, indirect=True)
def test_what_cannot_be_written_says_so(store, tmp_path):
    _publish(store, tmp_path, 1)
    with pytest.raises(reshard.UnsupportedError, match="can only be read"):
        stored.save(store.url("new"), stored.state(1), store.options)


@every
def test_a_copy_leaves_the_store_byte_for_byte(store, tmp_path):
    _publish(store, tmp_path, 1)
    reshard.cp(store.url("dcp"), tmp_path / "copy", storage_options=store.options)
    assert command.files(tmp_path / "copy") == command.files(tmp_path / "published/dcp")


@writable
def test_a_copy_enters_the_store_and_replaces_the_last_or_leaves_it_whole(store, tmp_path):
    for version in (1, 2):
        stored.save(source := tmp_path / f"source{version}", stored.state(version))
        try:
            reshard.cp(source, store.url("copy"), force=True, storage_options=store.options)
        except reshard.UnsupportedError:
            assert version == 2 and _read(store, "copy") == stored.flat(stored.state(1))
        else:
            assert _read(store, "copy") == stored.flat(stored.state(version))
