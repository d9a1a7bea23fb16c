"""Files that `torch.save` writes, in the zip format and the older one."""

import argparse
import collections
import pickle
import struct
import warnings
import zipfile

import pytest
import tinylm
import torch
from samples import assert_read_as, every_dtype, views

import reshard
from reshard.core import lazy


@pytest.fixture(params=["zip", "legacy"])
def opened(request, tmp_path):
    def save_and_open(value, **options):
        is_zip = request.param == "zip"
        torch.save(value, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip, **options)
        return reshard.open(tmp_path / "a.pt")

    return save_and_open


def _rezipped(path, change=lambda name, data: data, zip64=False, **options):
    with zipfile.ZipFile(path) as old:
        members = {name: change(name, old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", **options) as new:
        new.comment = b"x" * 5000
        new.writestr("a/", b"")
        for name in sorted(members, reverse=True):
            if members[name] is not None:
                with new.open(name, "w", force_zip64=zip64) as member:
                    member.write(members[name])
    return path


@pytest.fixture
def file(tmp_path):
    torch.save(views(), tmp_path / "a.pt")
    return tmp_path / "a.pt"


def test_every_dtype(opened):
    assert_read_as(opened(every_dtype()), every_dtype())


@pytest.mark.parametrize("protocol", range(1, 6))
def test_views_of_one_storage(opened, protocol):
    checkpoint = opened(views(), pickle_protocol=protocol)
    assert_read_as(checkpoint, views())
    part = checkpoint["permuted"][1:, :, ::2].torch()
    assert torch.equal(part, views()["permuted"][1:, :, ::2])


def test_only_equal_views_are_ties(opened):
    weight = torch.randn(3, 3)
    checkpoint = opened({"a": weight, "b": weight.detach(), "c": weight.T, "d": weight.clone()})
    a, b, c, d = map(lazy.identity, checkpoint.values())
    assert a == b and len({a, c, d}) == 3


def test_parameters_and_tensors_with_attributes(opened):
    saved = {"a": torch.nn.Parameter(torch.randn(2)), "b": torch.randn(2)}
    saved["c"] = torch.nn.Parameter(torch.randn(2))
    saved["b"].note = saved["c"].note = "kept by the trainer"
    assert_read_as(opened(saved), saved)


def test_a_bare_tensor_or_list(opened):
    assert_read_as(opened(torch.ones(2)), {"value": torch.ones(2)})
    assert_read_as(opened([torch.ones(2), torch.zeros(1)]), {0: torch.ones(2), 1: torch.zeros(1)})


def test_a_pickled_module_and_optimizer_are_their_state_dicts(opened):
    model = torch.nn.Sequential(tinylm.build(tied=True), torch.nn.BatchNorm1d(3))
    model.register_buffer("cache", torch.ones(1), persistent=False)
    optimizer = tinylm.adamw(model[0])
    tinylm.train(model[0], optimizer, range(1))
    checkpoint, expected = opened({"model": model, "optimizer": optimizer}), optimizer.state_dict()
    assert_read_as(checkpoint.model, model.state_dict())
    assert checkpoint.optimizer["param_groups"] == expected["param_groups"]
    for key, values in expected["state"].items():
        assert_read_as(checkpoint.optimizer["state"][key], values)


@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("wrap", [torch.compile, torch.fx.symbolic_trace])
def test_a_pickled_module_that_was_compiled_or_traced(opened, wrap, is_inner):
    block = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.LayerNorm(3))
    outer = torch.nn.Sequential if is_inner else lambda module: module
    assert_read_as(opened(outer(wrap(block))).model, outer(block).state_dict())


Agent = collections.namedtuple("Agent", "actor")


@pytest.mark.parametrize("kind", [Agent, argparse.Namespace])
@pytest.mark.parametrize("as_state", [False, True])
def test_weights_inside_another_object_are_pointed_out(tmp_path, kind, as_state):
    model = torch.nn.Linear(2, 2)
    agent = kind(actor=model.state_dict() if as_state else model)
    torch.save({"agent": agent}, path := tmp_path / "agent.pt")
    with pytest.raises(reshard.MismatchError, match=r"inside these pickled objects.*agent"):
        reshard.load(path, target := torch.nn.Linear(2, 2))
    reshard.load(torch.load(path, weights_only=False)["agent"].actor, target)
    assert torch.equal(target.weight, model.weight)


class Settings(dict):
    pass


def test_weights_in_a_dict_subclass(opened):
    assert_read_as(opened({"model": Settings(w=torch.ones(2))}).model, {"w": torch.ones(2)})


class Scaled(torch.Tensor):
    pass


def _quantized():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.quantize_per_tensor(torch.ones(2, 2), 0.1, 0, torch.qint8)


UNUSUAL = {
    "sparse": lambda: torch.eye(2).to_sparse(),
    "quantized": _quantized,
    "subclass": lambda: torch.ones(2, 2).as_subclass(Scaled),
    "conjugated": lambda: torch.ones(2, 2, dtype=torch.complex64).conj(),
    "negated": lambda: torch.ones(2, 2)._neg_view(),
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_a_tensor_that_is_not_its_stored_values_is_refused(opened, kind):
    checkpoint = opened({"weight": UNUSUAL[kind](), "bias": torch.ones(2)})
    assert isinstance(checkpoint["weight"], reshard.Opaque)
    assert checkpoint["bias"].numpy().tolist() == [1, 1]
    with pytest.raises(reshard.ReshardError, match="weight"):
        reshard.load(checkpoint, torch.nn.Linear(2, 2), strict=False)


def test_a_meta_tensor_has_a_shape_and_no_values(opened):
    checkpoint = opened({"w": torch.empty(2, 3, device="meta")})
    assert checkpoint["w"].shape == (2, 3)
    assert "no data" in str(checkpoint._source.index.problems[0])
    with pytest.raises(reshard.DamageError, match=r"saved with no data.*: w\."):
        checkpoint["w"].numpy()


def test_a_pickle_longer_than_the_first_read(opened):
    saved = {"text": "x" * (5 << 20), "w": torch.ones(2)}
    checkpoint = opened(saved)
    assert (checkpoint["text"], checkpoint["w"].numpy().tolist()) == (saved["text"], [1, 1])


def test_every_cut_is_damage(opened, tmp_path):
    opened(views())
    data = (tmp_path / "a.pt").read_bytes()
    for length in range(20, len(data), 37):
        (tmp_path / "a.pt").write_bytes(data[:length])
        with pytest.raises(reshard.DamageError, match=r"a\.pt"):
            reshard.open(tmp_path / "a.pt")


def test_plain_pickle_dump(tmp_path):
    saved = collections.OrderedDict(views())
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(saved))
    assert_read_as(reshard.open(tmp_path / "a.pkl"), saved)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("zip64", [False, True])
def test_zipped_again(file, compression, zip64, monkeypatch):
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 8)
    _rezipped(file, zip64=zip64, compression=compression)
    assert (b"PK\6\6" in file.read_bytes()) == zip64
    assert_read_as(reshard.open(file), views())


@pytest.mark.parametrize("name", ["modèle v2.pt", "model.safetensors", "no-suffix", "a[1].pt"])
def test_the_name_of_the_file_does_not_matter(tmp_path, name):
    torch.save(views(), tmp_path / name)
    assert_read_as(reshard.open(tmp_path / name), views())
    assert_read_as(reshard.open(tmp_path), views())


def test_saved_without_checksums(file):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(views(), file)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_read_as(reshard.open(file), views())


def test_a_flipped_bit_is_caught(file):
    data = file.read_bytes().replace(struct.pack("<2f", 7, 8), struct.pack("<2f", 7, -8))
    file.write_bytes(data)
    with pytest.raises(reshard.DamageError, match=r"a\.pt.*whole.*CRC-32"):
        reshard.open(file)["whole"].numpy()


def test_a_storage_that_is_missing_or_short(file):
    for change, cause in [(lambda data: data[:-4], "outside"), (lambda _: None, "not in the file")]:
        _rezipped(file, lambda name, data, f=change: f(data) if name.endswith("data/0") else data)
        with pytest.raises(reshard.DamageError, match=cause):
            reshard.open(file)
        torch.save(views(), file)


def test_big_endian_is_refused(file):
    _rezipped(file, lambda name, data: b"big" if name.endswith("byteorder") else data)
    with pytest.raises(reshard.UnsupportedError, match="big-endian"):
        reshard.open(file)


def test_other_zip_files_are_named(file, tmp_path):
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.write(file, "run/a.pt")
    with pytest.raises(reshard.UnsupportedError, match=r"(?s)run/a\.pt.*unpack"):
        reshard.open(tmp_path / "b.zip")
    with pytest.raises(reshard.UnsupportedError, match="compressed"):
        reshard.open(_rezipped(file, compression=zipfile.ZIP_LZMA))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch writes no TorchScript")
def test_torchscript_is_refused_by_name(tmp_path):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(tmp_path / "a.pt")
    with pytest.raises(reshard.UnsupportedError, match="TorchScript"):
        reshard.open(tmp_path / "a.pt")
