import collections
import dataclasses
import enum
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
import zipfile

import corpus
import numpy as np
import pytest
import stored
import tinylm
import torch
import torch.distributed.checkpoint as dcp

import reshard
from reshard.core import lazy
from reshard.storage import records

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def _less(values, *paths):
    return {at: v for at, v in values.items() if not any(at[: len(p)] == p for p in paths)}


def test_an_entry_of_our_own_goes_and_no_other_file_is_touched(tmp_path):
    stored.save(tmp_path, stored.state(1))
    (tmp_path / "optimizer/notes.txt").write_text("mine")
    before = stored.files(tmp_path)
    freed = reshard.drop(tmp_path, "optimizer")
    after = stored.files(tmp_path)
    assert freed == sum(map(len, before.values())) - sum(map(len, after.values())) > 0
    assert [name for name in after if name.startswith("optimizer")] == ["optimizer/notes.txt"]
    assert all(before[name] == data for name, data in after.items() if name != ".metadata")
    assert stored.read(tmp_path) == _less(stored.flat(stored.state(1)), ("optimizer",))
    keys = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    assert set(keys) == {"model.w", "model.b", "step"}


def test_a_nested_entry_is_cut_out_of_the_file_that_it_shares(tmp_path):
    values = {"app": stored.state(1, rows=100_000), "other": 1}
    stored.save(tmp_path, values)
    before = stored.nbytes(tmp_path)
    freed = reshard.drop(tmp_path, "app.optimizer", "app.optimizer.m", "app.model.b")
    assert freed == before - stored.nbytes(tmp_path) > 1_200_000
    gone = ("app", "optimizer"), ("app", "model", "b")
    assert stored.read(tmp_path) == _less(stored.flat(values), *gone)
    target = {"app": {"model": {"w": torch.zeros(100_000, 3)}, "step": 0}}
    dcp.load(target, checkpoint_id=tmp_path)
    assert np.array_equal(target["app"]["model"]["w"], values["app"]["model"]["w"])
    assert target["app"]["step"] == 1


def test_a_tied_tensor_outlives_the_name_that_it_was_stored_under(tmp_path):
    shared = lazy.as_lazy(np.arange(6.0))
    stored.save(tmp_path, {"model": {"embed": shared, "head": shared}})
    reshard.drop(tmp_path, "model.embed")
    assert stored.read(tmp_path) == stored.flat({"model": {"head": np.arange(6.0)}})


def test_what_is_left_may_need_no_data_file(tmp_path):
    stored.save(tmp_path, {"model": {"w": np.ones(3)}, "empty": {}})
    reshard.drop(tmp_path, "model")
    assert dict(reshard.open(tmp_path)) == {"empty": {}}
    assert list(stored.files(tmp_path)) == [".metadata"]


def test_names_are_exact_keys_before_they_are_paths_or_prefixes(tmp_path):
    values = {"a": {"b": 1, "c": 2}, "a.b": 3, "ema.x": 4, "ema.y": 5, "emax": 6}
    stored.save(tmp_path, values)
    reshard.drop(tmp_path, "a.b", "ema")
    assert dict(reshard.open(tmp_path)) == {"a": {"b": 1, "c": 2}, "emax": 6}


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        (["optimizer"], 'Optimizer state is at "optim"'),
        (["x", "typo"], 'no entry "typo"'),
        (["x.a.b"], "could mean any of"),
        (["list.0"], 'no entry "list.0"'),
        (["x", "optim", "list"], "nothing would be left"),
        ([], "takes the names"),
        ([["x"]], "takes the names"),
    ],
)
def test_a_name_that_is_not_one_entry_changes_nothing(tmp_path, entries, words):
    optimizer = {"state": {}, "param_groups": [{"lr": 1.0}]}
    values = {"x": {"a.b": 1, "a": {"b": 2}}, "optim": optimizer, "list": [np.ones(1), np.ones(2)]}
    stored.save(tmp_path, values)
    before = stored.files(tmp_path)
    with pytest.raises(reshard.ReshardError, match=words):
        reshard.drop(tmp_path, *entries)
    assert stored.files(tmp_path) == before


def test_a_folder_that_was_deleted_by_hand_can_be_dropped_and_is_not_overlooked(tmp_path):
    stored.save(tmp_path, stored.state(1))
    shutil.rmtree(tmp_path / "optimizer")
    with pytest.raises(reshard.DamageError, match="optimizer/__0_0"):
        reshard.drop(tmp_path, "step")
    reshard.drop(tmp_path, "optimizer")
    assert stored.read(tmp_path) == _less(stored.flat(stored.state(1)), ("optimizer",))


def test_files_behind_a_linked_folder_stay(tmp_path):
    stored.save(tmp_path / "a", stored.state(1))
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("optimizer"))
    (tmp_path / "b/optimizer").symlink_to(tmp_path / "a/optimizer")
    reshard.drop(tmp_path / "b", "optimizer")
    assert stored.read(tmp_path / "a") == stored.flat(stored.state(1))


def _optimizer_entry(path):
    checkpoint = reshard.open(path)
    return next((key for key in checkpoint if str(key).startswith("optim")), None)


_SEVERAL_FILES = ("dcp-no-collectives", "dcp-hf-sharded")


@pytest.mark.parametrize("case", corpus.cases("dcp-", "save-"), ids=str)
def test_the_corpus_keeps_its_weights_and_loses_its_optimizer(case, tmp_path):
    path = case.copy(tmp_path)
    entry = "app.optim" if "stateful-app" in case.name else _optimizer_entry(path)
    if entry is None or case.name.startswith(_SEVERAL_FILES):
        before = stored.files(tmp_path)
        with pytest.raises(reshard.ReshardError, match=r"no entry|reshard convert"):
            reshard.drop(path, "optimizer")
        assert stored.files(tmp_path) == before
        return
    before = stored.nbytes(path)
    freed = reshard.drop(path, entry)
    assert freed == before - stored.nbytes(path)
    moments = sum(v.nbytes for key, v in case.truth().items() if key.startswith("optim/"))
    assert freed > moments / 2 > 0  # one case is compressed
    checkpoint = reshard.open(path)
    assert checkpoint.optimizer is None
    for name, expected in case.weights().items():
        corpus.assert_same_bits(checkpoint.model[name].numpy(), expected, name)


@pytest.mark.parametrize(
    "name", ["dcp-fsdp2-torch2.13-w3", "dcp-fsdp2-torch2.4-w3", "dcp-zstd-torch2.13-w2"]
)
def test_stock_dcp_reads_its_own_checkpoint_afterwards(name, tmp_path):
    case = corpus.Case(name)
    path = case.copy(tmp_path)
    reshard.drop(path, _optimizer_entry(path))
    target = {"model": tinylm.build(seed=9).state_dict()}
    dcp.load(target, checkpoint_id=path)
    for key, expected in case.weights().items():
        corpus.assert_same_bits(target["model"][key].numpy(), expected, key)
    keys = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    assert not any(key.startswith("optim") for key in keys)
    assert reshard.open(path)._source.index.world_size == int(name[-1])


def test_a_part_of_one_stored_value_is_refused(tmp_path):
    path = corpus.Case("dcp-ddp-raw-torch1.13-w2").copy(tmp_path)
    with pytest.raises(reshard.UnsupportedError, match="inside another value"):
        reshard.drop(path, f"{_optimizer_entry(path)}.state")


@pytest.mark.parametrize(
    "name", ["deepspeed-zero2-w2", "ranks-hsdp-torch2.13-w4", "megatron-torchdist-tp2"]
)
def test_other_formats_are_refused_with_the_remedy(name, tmp_path):
    path = corpus.Case(name).copy(tmp_path)
    before = stored.files(tmp_path)
    with pytest.raises(reshard.UnsupportedError, match="reshard convert"):
        reshard.drop(path, "optimizer")
    assert stored.files(tmp_path) == before


@pytest.fixture
def classes(monkeypatch):
    """Classes of the user's own, in a module that pickle can find."""
    module = type(sys)("users_code")
    monkeypatch.setitem(sys.modules, "users_code", module)
    module.Config = dataclasses.make_dataclass("Config", ["lr", "kind"])
    module.Config.Kind = enum.Enum("Kind", "A B", module="users_code", qualname="Config.Kind")
    module.Config.__module__ = "users_code"
    return module


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_torch_save_file_keeps_all_else_as_it_was(tmp_path, classes, zipped, protocol):
    model, flat, path = tinylm.build(tied=True), torch.arange(12.0), tmp_path / "my file.pt"
    config = classes.Config(0.1, classes.Config.Kind.B)
    plain = {
        "config": config,
        "odd": [range(3), int, {1, 2}, b"", b"\xff", torch.bfloat16, 2**80],
        "counts": collections.defaultdict(list, a=[1]),
    }
    rest = {"module": model, "views": (flat[2:6], flat.view(3, 4).T), "array": np.arange(3)}
    nested = collections.OrderedDict(keep=1, big=torch.ones(50_000))
    torch.save(
        {"optimizer": torch.ones(100_000), "nested": nested, **plain, **rest},
        path,
        pickle_protocol=protocol,
        _use_new_zipfile_serialization=zipped,
    )
    path.chmod(0o600)
    before = stored.nbytes(path)
    assert reshard.drop(path, "optimizer", "nested.big") == before - stored.nbytes(path) > 580_000
    assert list(tmp_path.iterdir()) == [path] and path.stat().st_mode & 0o777 == 0o600
    got = torch.load(path, weights_only=False, mmap=zipped)
    assert list(got) == ["nested", *plain, *rest]
    assert {key: got[key] for key in plain} == plain and got["counts"].default_factory is list
    assert type(got["nested"]) is collections.OrderedDict and got["nested"] == {"keep": 1}
    assert got["module"].head.weight is got["module"].embed.weight
    assert tinylm.loss(got["module"], 0) == tinylm.loss(model, 0)
    first, second = got["views"]
    assert torch.equal(second, flat.view(3, 4).T) and first.data_ptr() == second.data_ptr() + 8
    assert np.array_equal(got["array"], np.arange(3))


def test_weights_only_still_accepts_the_file(tmp_path):
    model = tinylm.build()
    kept = {"model": model.state_dict(), "p": model.logit_scale, "s": {1}, "d": torch.device("cpu")}
    torch.save(kept | {"optimizer": tinylm.adamw(model).state_dict()}, tmp_path / "a.pt")
    reshard.drop(tmp_path / "a.pt", "optimizer")
    got = torch.load(tmp_path / "a.pt", weights_only=True)
    torch.testing.assert_close(got["model"], kept["model"], rtol=0, atol=0)
    assert got["model"]._metadata == kept["model"]._metadata and list(got) == list(kept)
    assert type(got["p"]) is torch.nn.Parameter and (got["s"], got["d"]) == ({1}, kept["d"])
    assert zipfile.ZipFile(tmp_path / "a.pt").testzip() is None


def test_a_dict_that_two_entries_share_loses_its_key_in_one(tmp_path):
    shared = {"a": 1, "b": 2}
    torch.save({"x": shared, "y": shared}, tmp_path / "a.pt")
    reshard.drop(tmp_path / "a.pt", "x.a")
    assert torch.load(tmp_path / "a.pt") == {"x": {"b": 2}, "y": shared}


def test_a_damaged_tensor_gets_no_fresh_checksum(tmp_path):
    path, weight = tmp_path / "a.pt", torch.arange(1000.0)
    torch.save({"model": weight, "optimizer": 1}, path)
    stored.flip(path, path.read_bytes().index(weight.numpy().tobytes()) + 50)
    before = stored.files(tmp_path)
    with pytest.raises(reshard.DamageError, match="CRC"):
        reshard.drop(path, "optimizer")
    assert stored.files(tmp_path) == before


def test_a_link_and_a_plain_pickle_are_refused(tmp_path):
    torch.save({"a": 1, "b": 2}, tmp_path / "real.pt")
    (tmp_path / "latest.pt").symlink_to("real.pt")
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps({"a": 1, "b": 2}))
    for name, words in (("latest.pt", r"pass .*real\.pt"), ("plain.pkl", "reshard convert")):
        with pytest.raises(reshard.UnsupportedError, match=words):
            reshard.drop(tmp_path / name, "a")


@pytest.mark.parametrize("kind", ["file", "stock"])
def test_memory_is_bounded_and_torch_is_not_needed(tmp_path, kind):
    values, path = {"model": torch.ones(16 << 20), "a": torch.ones(9), "b": 1}, tmp_path / "c"
    torch.save(values, path) if kind == "file" else dcp.save(values, checkpoint_id=path)
    tracemalloc.start()
    try:
        reshard.drop(path, "a")
        assert tracemalloc.get_traced_memory()[1] < values["model"].nbytes / 2
    finally:
        tracemalloc.stop()
    code = "import sys; sys.modules['torch'] = None; import reshard; reshard.drop(sys.argv[1], 'b')"
    subprocess.run([sys.executable, "-c", code, path], check=True)
    assert list(reshard.open(path)) == ["model"]
    assert (reshard.open(path)["model"].numpy() == 1).all()


@pytest.mark.parametrize("name", ["dcp-fsdp2-torch2.13-w3", "save-model-optimizer-torch2.13"])
def test_on_s3(s3, name):
    case = corpus.Case(name)
    url, before = s3.upload(case.path, "c"), sum(s3.keys().values())
    freed = reshard.drop(url, _optimizer_entry(case.path), storage_options=s3.options)
    assert freed == before - sum(s3.keys().values()) > before / 2
    checkpoint = reshard.open(url, storage_options=s3.options)
    for key, expected in case.weights().items():
        corpus.assert_same_bits(checkpoint.model[key].numpy(), expected, key)


def test_the_optimizer_that_is_suggested_can_be_dropped(tmp_path):
    path = corpus.Case("lightning-trainer-ddp-w2").copy(tmp_path)
    with pytest.raises(reshard.MismatchError, match='is at "optimizer_states"'):
        reshard.drop(path, "optimizer")
    assert reshard.drop(path, "optimizer_states") > 0


_PRIVATE = 1234.5


def _views_of_one_storage():
    """Views of a storage whose other elements are `_PRIVATE`."""
    flat = torch.full((40_000,), _PRIVATE)
    table = flat[1000:21_000].view(200, 100)
    kept = {
        "run": flat[10:50],
        "overlapping": flat[40:60].view(4, 5).T,
        "inside": flat[12:30:3],
        "columns": table[:, 2:5],
        "tied": table[:, 2:5],
        "repeated": table[:, 7:8].expand(200, 3),
        "parameter": torch.nn.Parameter(flat[30_000:30_004]),
        "annotated": flat[39_990:],
        "empty": flat[500:500],
    }
    kept["annotated"].note = "mine"
    flat[10:60], flat[30_000:30_004], flat[39_990:] = torch.rand(50), torch.rand(4), torch.rand(10)
    table[:, 2:5], table[:, 7] = torch.rand(200, 3), torch.rand(200)
    return flat, kept


@pytest.mark.parametrize("zipped", [True, False])
def test_a_shared_storage_keeps_none_of_the_dropped_data(tmp_path, zipped, monkeypatch):
    monkeypatch.setattr(records, "_PART_BYTES", 104)
    (flat, kept), path = _views_of_one_storage(), tmp_path / "a.pt"
    torch.save({"model": kept, "optimizer": flat}, path, _use_new_zipfile_serialization=zipped)
    before = stored.nbytes(path)
    assert reshard.drop(path, "optimizer") == before - stored.nbytes(path) > 150_000
    assert np.float32(_PRIVATE).tobytes() not in path.read_bytes()
    got = torch.load(path, weights_only=False)["model"]
    torch.testing.assert_close(got, kept, rtol=0, atol=0)
    assert got["annotated"].note == "mine" and type(got["parameter"]) is torch.nn.Parameter
    assert got["tied"].data_ptr() == got["columns"].data_ptr()
    assert got["overlapping"].data_ptr() == got["run"][30:].data_ptr()
    for name, tensor in reshard.open(path).model.items():
        assert torch.equal(tensor.torch(), kept[name])


def test_damage_in_a_shared_storage_gets_no_fresh_checksum(tmp_path):
    (flat, kept), path = _views_of_one_storage(), tmp_path / "a.pt"
    torch.save({"model": kept["columns"], "optimizer": flat}, path)
    stored.flip(path, path.read_bytes().index(kept["columns"][0].numpy().tobytes()))
    with pytest.raises(reshard.DamageError, match="CRC"):
        reshard.drop(path, "optimizer")


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize("kind", ["own", "stock"])
def test_data_files_that_have_another_name_are_not_counted_as_freed(tmp_path, kind, link):
    values = {"model": torch.ones(9), "optimizer": torch.ones(50_000)}
    source = tmp_path / "a"
    reshard.save(source, values) if kind == "own" else dcp.save(values, checkpoint_id=source)
    shutil.copytree(source, tmp_path / "b", copy_function=link)
    assert reshard.drop(tmp_path / "b", "optimizer") == 0
    assert list(reshard.open(tmp_path / "b")) == ["model"]
    assert reshard.verify(source).ok


def test_a_file_that_has_another_name_frees_nothing(tmp_path):
    torch.save({"model": torch.ones(9), "optimizer": torch.ones(50_000)}, tmp_path / "a.pt")
    os.link(tmp_path / "a.pt", tmp_path / "b.pt")
    assert reshard.drop(tmp_path / "b.pt", "optimizer") == 0
